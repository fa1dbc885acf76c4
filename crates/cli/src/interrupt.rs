//! Signals as a request to stop, which long work checks between its steps. A signal that the process was started to
//! ignore, as `nohup` does with SIGHUP, stays ignored.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use outcore_system::Signal;

#[derive(Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Catches Ctrl-C. A second one, before [`clear`](Self::clear), ends the process at once.
    pub fn on_ctrl_c() -> Result<Self> {
        let interrupt = Self::default();
        Signal::CtrlC.catch_first(&interrupt.0)?;
        Ok(interrupt)
    }

    /// Catches every polite way to end a process, for work that must clean up after itself.
    pub fn on_any_signal() -> Result<Self> {
        Self::default().catching(&[Signal::CtrlC, Signal::Terminate, Signal::HangUp])
    }

    /// The same, for work whose cleaning up may be long: a second Ctrl-C ends the process at once.
    pub fn on_any_signal_until_repeated() -> Result<Self> {
        Self::on_ctrl_c()?.catching(&[Signal::Terminate, Signal::HangUp])
    }

    fn catching(self, signals: &[Signal]) -> Result<Self> {
        for signal in signals {
            signal.catch(&self.0)?;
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
