//! The console, which is Windows's terminal.

use std::io;
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::System::Console::{
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, FreeConsole, GetConsoleMode, SetConsoleMode,
};

/// Whether stderr is a terminal that acts on ANSI's escape sequences. A console does once it has been asked to.
pub fn stderr_takes_escapes() -> bool {
    let console = io::stderr().as_raw_handle();
    let mut mode = 0;
    // SAFETY: both calls refuse a handle that is not a console's, and `mode` outlives the first.
    unsafe {
        GetConsoleMode(console, &mut mode) != 0
            && SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0
    }
}

/// Detaches this process from its terminal, whose Ctrl-C and closing then no longer reach it.
pub fn leave_terminal() {
    // SAFETY: it closes only the console's handles, which no `File` owns.
    unsafe { FreeConsole() };
}
