//! This process and others.

use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::process::{Child, Command};
use std::{io, panic, thread};

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, FALSE, HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::System::Threading::{
    CREATE_BREAKAWAY_FROM_JOB, EVENT_MODIFY_STATE, GetCurrentProcess, OpenEventW, OpenProcess,
    PROCESS_POWER_THROTTLING_CURRENT_VERSION, PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE,
    PROCESS_QUERY_LIMITED_INFORMATION, ProcessPowerThrottling, QueryFullProcessImageNameW, SetEvent,
    SetProcessInformation,
};

use super::{check, code, owned, size, wide};

/// What Linux gives a main thread. Windows gives it 1 or 2 MiB.
const MAIN_STACK_BYTES: usize = 8 << 20;

/// Runs a program's work with a stack of the usual size, and at full speed even if it has no window in front.
pub fn run_main<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let unthrottled = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let bytes = size::<PROCESS_POWER_THROTTLING_STATE>();
    // SAFETY: the struct is the one for this class. A Windows that refuses it throttles nothing.
    unsafe {
        SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, (&raw const unthrottled).cast(), bytes)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(MAIN_STACK_BYTES).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// Starts a program that will outlast this one.
pub fn spawn_lasting(command: &mut Command) -> io::Result<Child> {
    // It would inherit these beside its own, and whoever reads our output to its end would wait for that program's.
    for stream in [io::stdin().as_raw_handle(), io::stdout().as_raw_handle(), io::stderr().as_raw_handle()] {
        // SAFETY: it changes only a flag, and refuses a stream that is not there.
        unsafe { SetHandleInformation(stream, HANDLE_FLAG_INHERIT, 0) };
    }
    // A launcher or an SSH session ends all processes of its job. Some jobs let none leave.
    match command.creation_flags(CREATE_BREAKAWAY_FROM_JOB).spawn() {
        Err(error) if code(&error) == ERROR_ACCESS_DENIED => command.creation_flags(0).spawn(),
        started => started,
    }
}

/// Windows has no SIGTERM, so a process that catches it waits for this event. The name holds in all sessions.
pub(super) fn terminate_event_name(pid: u32) -> Vec<u16> {
    wide(format!(r"Global\outcore-terminate-{pid}"))
}

/// Asks a process that catches [`Terminate`](crate::Signal::Terminate) to finish its work and end. It does not wait for
/// that.
pub fn ask_to_end(pid: u32) -> io::Result<()> {
    // SAFETY: the name has a terminator, and the new handle is ours.
    unsafe {
        let event = owned(OpenEventW(EVENT_MODIFY_STATE, FALSE, terminate_event_name(pid).as_ptr()))?;
        check(SetEvent(event.as_raw_handle()))
    }
}

/// The path of the program that a process runs.
pub(super) fn program(pid: u32) -> io::Result<String> {
    let mut path = vec![0; 1 << 15];
    let mut length = path.len() as u32;
    // SAFETY: the new handle is ours, and the path has room for the length that is given.
    unsafe {
        let process = owned(OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, FALSE, pid))?;
        check(QueryFullProcessImageNameW(process.as_raw_handle(), 0, path.as_mut_ptr(), &mut length))?;
    }
    Ok(String::from_utf16_lossy(&path[..length as usize]))
}
