//! Keeps a program's GPU calls out while its memory changes places. An open gate costs a call two atomic operations.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const CLOSED: usize = 1 << (usize::BITS - 1);

#[derive(Default)]
pub(crate) struct CallGate {
    /// The calls that are inside, and `CLOSED`.
    state: AtomicUsize,
    captures: AtomicUsize,
    used: AtomicBool,
}

/// One admitted call. While the guard lives, memory stays where it is, and its thread must not ask for the residency.
pub struct CallGuard<'a>(&'a CallGate);

/// Keeps the gate open from one call to a later one, as a stream's capture needs.
pub struct CaptureGuard<'a>(&'a CallGate);

impl CallGate {
    pub fn enter(&self) -> Option<CallGuard<'_>> {
        let state = self.state.fetch_add(1, SeqCst);
        let guard = CallGuard(self);
        self.touch();
        (state & CLOSED == 0).then_some(guard)
    }

    pub fn touch(&self) {
        self.used.store(true, Relaxed);
    }

    /// Whether the program has made a call since this was last asked.
    pub fn was_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }

    pub fn is_capturing(&self) -> bool {
        self.captures.load(SeqCst) > 0
    }

    /// Waits for the calls that are inside. The gate is closed afterwards even if that fails.
    pub fn close(&self, deadline: Instant) -> Result<()> {
        self.state.fetch_or(CLOSED, SeqCst);
        while self.state.load(SeqCst) != CLOSED {
            if self.is_capturing() || Instant::now() > deadline {
                return Err(Error::Busy);
            }
            thread::sleep(Duration::from_micros(100));
        }
        if self.is_capturing() { Err(Error::Busy) } else { Ok(()) }
    }

    pub fn open(&self) {
        self.state.fetch_and(!CLOSED, SeqCst);
    }
}

impl<'a> CallGuard<'a> {
    pub fn begin_capture(&self) -> CaptureGuard<'a> {
        self.0.captures.fetch_add(1, SeqCst);
        CaptureGuard(self.0)
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, SeqCst);
    }
}

impl Drop for CaptureGuard<'_> {
    fn drop(&mut self) {
        self.0.captures.fetch_sub(1, SeqCst);
    }
}
