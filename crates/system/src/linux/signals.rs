//! Signals as flags. A signal that the process was started to ignore, as `nohup` does with SIGHUP, stays ignored.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::procfs::{field, status};
use crate::Signal;

impl Signal {
    /// From now on the signal sets `flag`, and does not end the process.
    pub fn catch(self, flag: &Arc<AtomicBool>) -> io::Result<()> {
        if !self.is_ignored() {
            signal_hook::flag::register(self.number(), flag.clone())?;
        }
        Ok(())
    }

    /// As [`catch`](Self::catch), but the signal ends the process if `flag` is already set.
    pub fn catch_first(self, flag: &Arc<AtomicBool>) -> io::Result<()> {
        if !self.is_ignored() {
            signal_hook::flag::register_conditional_default(self.number(), flag.clone())?;
        }
        self.catch(flag)
    }

    /// For tests that a script has started in the background: lets this process and its children catch the signal.
    #[doc(hidden)]
    pub fn stop_ignoring(self) -> io::Result<()> {
        if self.is_ignored() {
            signal_hook::flag::register(self.number(), Arc::default())?;
        }
        Ok(())
    }

    /// Sends the signal to this process.
    pub fn raise(self) -> io::Result<()> {
        signal_hook::low_level::raise(self.number())
    }

    fn number(self) -> i32 {
        match self {
            Self::CtrlC => SIGINT,
            Self::Terminate => SIGTERM,
            Self::HangUp => SIGHUP,
        }
    }

    fn is_ignored(self) -> bool {
        let mask = status("self").and_then(|status| u64::from_str_radix(field(&status, "SigIgn:")?, 16).ok());
        mask.is_some_and(|mask| mask >> (self.number() - 1) & 1 == 1)
    }
}
