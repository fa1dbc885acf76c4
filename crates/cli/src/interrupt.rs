//! Signals as a request to stop, which long work checks between its steps. A signal that the process was started to
//! ignore, as `nohup` does with SIGHUP, stays ignored.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use outcore_system::ignores_signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

#[derive(Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Catches Ctrl-C. A second one, before [`clear`](Self::clear), ends the process at once.
    pub fn on_ctrl_c() -> Result<Self> {
        let interrupt = Self::default();
        if !ignores_signal(SIGINT) {
            flag::register_conditional_default(SIGINT, interrupt.0.clone())?;
        }
        interrupt.catching(&[SIGINT])
    }

    /// Catches every polite way to end a process, for work that must clean up after itself.
    pub fn on_any_signal() -> Result<Self> {
        Self::default().catching(&[SIGINT, SIGTERM, SIGHUP])
    }

    /// The same, for work whose cleaning up may be long: a second Ctrl-C ends the process at once.
    pub fn on_any_signal_until_repeated() -> Result<Self> {
        Self::on_ctrl_c()?.catching(&[SIGTERM, SIGHUP])
    }

    fn catching(self, signals: &[i32]) -> Result<Self> {
        for &signal in signals.iter().filter(|&&signal| !ignores_signal(signal)) {
            flag::register(signal, self.0.clone())?;
        }
        Ok(self)
    }

    pub fn check(&self) -> ControlFlow<()> {
        if self.0.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// For a signal that came after the work's last check.
    pub fn as_error(&self) -> Result<(), outcore::Error> {
        if self.check().is_break() { Err(outcore::Error::Interrupted) } else { Ok(()) }
    }

    pub fn clear(&self) {
        self.0.store(false, Ordering::Relaxed);
    }
}
