//! Holds a step's thread between layers, until it is allowed more of them.

use std::sync::{Condvar, Mutex, MutexGuard};

#[derive(Clone, Copy)]
pub(crate) struct Permits {
    /// The layers that the step may still run.
    pub layers: usize,
    pub step_has_ended: bool,
}

pub(crate) struct LayerPermits {
    permits: Mutex<Permits>,
    changed: Condvar,
}

impl LayerPermits {
    pub fn new(layers: usize) -> Self {
        Self { permits: Mutex::new(Permits { layers, step_has_ended: false }), changed: Condvar::new() }
    }

    pub fn now(&self) -> Permits {
        *self.lock()
    }

    pub fn allow(&self, more: usize) {
        self.change(|permits| permits.layers = permits.layers.saturating_add(more));
    }

    pub fn wait_until_still(&self) {
        self.wait_while(|permits| permits.layers > 0 && !permits.step_has_ended);
    }

    /// The step calls this between two layers.
    pub fn use_one(&self) {
        self.change(|permits| permits.layers -= 1);
        self.wait_while(|permits| permits.layers == 0);
    }

    pub fn end(&self) {
        self.change(|permits| permits.step_has_ended = true);
    }

    fn lock(&self) -> MutexGuard<'_, Permits> {
        self.permits.lock().expect("nothing panics with the lock")
    }

    fn change(&self, change: impl FnOnce(&mut Permits)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_while(&self, condition: impl Fn(Permits) -> bool) {
        drop(self.changed.wait_while(self.lock(), |permits| condition(*permits)));
    }
}
