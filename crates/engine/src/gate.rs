//! Holds a step's thread between layers.

use std::sync::{Condvar, Mutex, MutexGuard};

pub(crate) struct Gate {
    state: Mutex<(usize, bool)>,
    changed: Condvar,
}

impl Gate {
    pub fn new(layers: usize) -> Self {
        Self { state: Mutex::new((layers, false)), changed: Condvar::new() }
    }

    /// The layers that the step may still run, and whether it has ended.
    pub fn state(&self) -> (usize, bool) {
        *self.lock()
    }

    pub fn allow(&self, more: usize) {
        self.change(|(layers, _)| *layers = layers.saturating_add(more));
    }

    pub fn wait_until_still(&self) {
        self.wait_while(|layers, ended| layers > 0 && !ended);
    }

    /// The step calls it between two layers.
    pub fn pass(&self) {
        self.change(|(layers, _)| *layers -= 1);
        self.wait_while(|layers, _| layers == 0);
    }

    pub fn end(&self) {
        self.change(|(_, ended)| *ended = true);
    }

    fn lock(&self) -> MutexGuard<'_, (usize, bool)> {
        self.state.lock().expect("nothing panics with the lock")
    }

    fn change(&self, change: impl FnOnce(&mut (usize, bool))) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_while(&self, condition: impl Fn(usize, bool) -> bool) {
        drop(self.changed.wait_while(self.lock(), |&mut (layers, ended)| condition(layers, ended)));
    }
}
