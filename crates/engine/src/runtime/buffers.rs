//! A fixed number of buffers that threads borrow, so that their RAM has a bound.

use std::sync::{Condvar, Mutex, PoisonError};

pub(crate) struct Buffers<T> {
    free: Mutex<Vec<T>>,
    returned: Condvar,
    count: usize,
}

/// Gives its buffer back, after a panic too.
struct Borrowed<'a, T: Default> {
    buffers: &'a Buffers<T>,
    buffer: T,
}

impl<T: Default> Buffers<T> {
    pub fn new(count: usize) -> Self {
        Self { free: Mutex::new((0..count).map(|_| T::default()).collect()), returned: Condvar::new(), count }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Waits for a buffer. `work` must not borrow a second.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let mut free = self.returned.wait_while(free, |free| free.is_empty()).unwrap_or_else(PoisonError::into_inner);
        let mut borrowed = Borrowed { buffers: self, buffer: free.pop().expect("one is free") };
        drop(free);
        work(&mut borrowed.buffer)
    }
}

impl<T: Default> Drop for Borrowed<'_, T> {
    fn drop(&mut self) {
        self.buffers.free.lock().unwrap_or_else(PoisonError::into_inner).push(std::mem::take(&mut self.buffer));
        self.buffers.returned.notify_one();
    }
}
