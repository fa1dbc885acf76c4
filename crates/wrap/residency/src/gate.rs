//! Keeps a program's GPU calls out while its memory changes places. An open gate costs a call two atomic operations.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const CLOSED: usize = 1 << (usize::BITS - 1);

#[derive(Default)]
pub(crate) struct Gate {
    /// The calls that are inside, and `CLOSED`.
    state: AtomicUsize,
    holds: AtomicUsize,
    used: AtomicBool,
}

/// While it lives, memory stays where it is. Its thread must not ask for the residency.
pub struct Pass<'a>(&'a Gate);

/// Keeps the gate open from one call to a later one, as a stream's capture needs.
pub struct Hold<'a>(&'a Gate);

impl Gate {
    pub fn enter(&self) -> Option<Pass<'_>> {
        let (state, pass) = (self.state.fetch_add(1, SeqCst), Pass(self));
        self.touch();
        (state & CLOSED == 0).then_some(pass)
    }

    pub fn touch(&self) {
        self.used.store(true, Relaxed);
    }

    /// Whether the program has made a call since this was last asked.
    pub fn was_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }

    pub fn is_held(&self) -> bool {
        self.holds.load(SeqCst) > 0
    }

    /// Waits for the calls that are inside. The gate is closed afterwards even if that fails.
    pub fn close(&self, deadline: Instant) -> Result<()> {
        self.state.fetch_or(CLOSED, SeqCst);
        while self.state.load(SeqCst) != CLOSED {
            if self.is_held() || Instant::now() > deadline {
                return Err(Error::Busy);
            }
            thread::sleep(Duration::from_micros(100));
        }
        if self.is_held() { Err(Error::Busy) } else { Ok(()) }
    }

    pub fn open(&self) {
        self.state.fetch_and(!CLOSED, SeqCst);
    }
}

impl<'a> Pass<'a> {
    pub fn hold(&self) -> Hold<'a> {
        self.0.holds.fetch_add(1, SeqCst);
        Hold(self.0)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, SeqCst);
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, SeqCst);
    }
}
