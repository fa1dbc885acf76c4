//! The console's events as flags. Windows itself keeps Ctrl-C from a process that was started to ignore it.

use std::os::windows::io::AsRawHandle;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, process, ptr, thread};

use windows_sys::Win32::Foundation::{ERROR_ALREADY_EXISTS, FALSE, GetLastError, TRUE, WAIT_OBJECT_0};
use windows_sys::Win32::System::Console::{
    CTRL_BREAK_EVENT, CTRL_C_EVENT, CTRL_CLOSE_EVENT, CTRL_SHUTDOWN_EVENT, SetConsoleCtrlHandler,
};
use windows_sys::Win32::System::Threading::{CreateEventW, INFINITE, WaitForSingleObject};
use windows_sys::core::BOOL;

use super::process::terminate_event_name;
use super::{check, owned};
use crate::Signal;

struct Catcher {
    signal: Signal,
    flag: Arc<AtomicBool>,
    only_first: bool,
}

static CATCHERS: Mutex<Vec<Catcher>> = Mutex::new(Vec::new());

fn catchers() -> MutexGuard<'static, Vec<Catcher>> {
    CATCHERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Signal {
    /// From now on the signal sets `flag`, and does not end the process.
    pub fn catch(self, flag: &Arc<AtomicBool>) -> io::Result<()> {
        add(Catcher { signal: self, flag: flag.clone(), only_first: false })
    }

    /// As [`catch`](Self::catch), but the signal ends the process if `flag` is already set.
    pub fn catch_first(self, flag: &Arc<AtomicBool>) -> io::Result<()> {
        add(Catcher { signal: self, flag: flag.clone(), only_first: true })
    }

    /// For tests that a script has started in the background: lets this process and its children catch the signal.
    #[doc(hidden)]
    pub fn stop_ignoring(self) -> io::Result<()> {
        // SAFETY: with no handler, it only changes whether Ctrl-C is ignored. No other signal can be.
        if self == Self::CtrlC { check(unsafe { SetConsoleCtrlHandler(None, FALSE) }) } else { Ok(()) }
    }

    /// Sends the signal to this process.
    pub fn raise(self) -> io::Result<()> {
        if self.deliver() { Ok(()) } else { process::exit(1) }
    }

    /// Sets the flags that wait for this signal, and returns whether the process goes on.
    fn deliver(self) -> bool {
        let catchers = catchers();
        let own = || catchers.iter().filter(|catcher| catcher.signal == self);
        let is_repeated = own().any(|catcher| catcher.only_first && catcher.flag.load(Ordering::SeqCst));
        own().for_each(|catcher| catcher.flag.store(true, Ordering::SeqCst));
        own().next().is_some() && !is_repeated
    }
}

fn add(new: Catcher) -> io::Result<()> {
    let mut catchers = catchers();
    if catchers.is_empty() {
        // SAFETY: the handler may run on any thread at any time.
        check(unsafe { SetConsoleCtrlHandler(Some(on_console_event), TRUE) })?;
    }
    if new.signal == Signal::Terminate && !catchers.iter().any(|catcher| catcher.signal == Signal::Terminate) {
        await_terminate_event()?;
    }
    catchers.push(new);
    Ok(())
}

/// Windows calls this on a new thread, and ends the process if it returns false.
extern "system" fn on_console_event(event: u32) -> BOOL {
    let signal = match event {
        CTRL_C_EVENT => Signal::CtrlC,
        CTRL_BREAK_EVENT | CTRL_SHUTDOWN_EVENT => Signal::Terminate,
        CTRL_CLOSE_EVENT => Signal::HangUp,
        _ => return FALSE,
    };
    let is_caught = signal.deliver();
    // After these two, any return ends the process. Until then it has about 5 seconds in which to end by itself.
    if is_caught && matches!(event, CTRL_CLOSE_EVENT | CTRL_SHUTDOWN_EVENT) {
        loop {
            thread::park();
        }
    }
    is_caught.into()
}

fn await_terminate_event() -> io::Result<()> {
    let name = terminate_event_name(process::id());
    // SAFETY: the name has a terminator, and the new handle is ours. By default only this user can set the event.
    let (event, outcome) = unsafe { (owned(CreateEventW(ptr::null(), FALSE, FALSE, name.as_ptr()))?, GetLastError()) };
    if outcome == ERROR_ALREADY_EXISTS {
        return Err(io::Error::other(
            "another program has the event that would stop this one\n  run the command again",
        ));
    }
    thread::Builder::new().name("outcore stop".into()).spawn(move || {
        // SAFETY: this thread owns the event.
        while unsafe { WaitForSingleObject(event.as_raw_handle(), INFINITE) } == WAIT_OBJECT_0 {
            Signal::Terminate.raise().ok();
        }
    })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_ctrl_c_is_left_to_end_the_process() {
        assert_eq!(on_console_event(CTRL_C_EVENT), FALSE);
        let flag = Arc::default();
        Signal::CtrlC.catch_first(&flag).unwrap();
        assert_eq!(
            [CTRL_CLOSE_EVENT, CTRL_C_EVENT, CTRL_C_EVENT].map(|event| on_console_event(event)),
            [FALSE, TRUE, FALSE]
        );
        assert!(flag.swap(false, Ordering::SeqCst));
        assert_eq!(on_console_event(CTRL_C_EVENT), TRUE);
    }
}
