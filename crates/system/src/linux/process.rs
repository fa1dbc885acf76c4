//! This process and others.

use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

/// Runs a program's work. On Linux the main thread needs nothing more.
pub fn run_main<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    Ok(work())
}

/// Starts a program that will outlast this one.
pub fn spawn_lasting(command: &mut Command) -> io::Result<Child> {
    command.spawn()
}

/// Asks a process to finish its work and end, even if it is suspended. It does not wait for that.
pub fn ask_to_end(pid: u32) -> io::Result<()> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    kill_process(pid, Signal::TERM)?;
    // A suspended process takes the first signal only after this one.
    Ok(kill_process(pid, Signal::CONT)?)
}

/// The short name of the program that a process runs.
pub fn process_name(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(&name).trim_end().to_owned())
}

/// Whether stderr is a terminal that acts on ANSI's escape sequences.
pub fn stderr_takes_escapes() -> bool {
    io::stderr().is_terminal()
}

/// Detaches this process from its terminal, whose Ctrl-C and closing then no longer reach it.
pub fn leave_terminal() {
    rustix::process::setsid().ok();
}

/// Runs `command` in place of this program, under the same process id. It returns only if that fails.
pub fn replace_process(command: &mut Command) -> io::Error {
    command.exec()
}
