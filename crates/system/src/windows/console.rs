//! The console, which is Windows's terminal.

use std::io;
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::System::Console::{
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, FreeConsole, GetConsoleMode, INPUT_RECORD, KEY_EVENT, PeekConsoleInputW,
    SetConsoleMode,
};

/// Whether a terminal can mark where a paste starts and ends. A program that reads a console's keys gets only keys.
pub const HAS_BRACKETED_PASTE: bool = false;

/// Whether the key that was just read is within a paste that has no marks: whether more keys are waiting already.
pub fn unbracketed_paste_goes_on() -> bool {
    // The release of the last key, and a few events of the window, may come before the next press.
    let mut events = [INPUT_RECORD::default(); 16];
    let mut count = 0;
    // SAFETY: the call refuses a handle that is not a console's, and it is told how many events have room.
    unsafe { PeekConsoleInputW(io::stdin().as_raw_handle(), events.as_mut_ptr(), events.len() as u32, &mut count) };
    events[..count as usize].iter().any(|event| {
        // SAFETY: the event's type says that the union holds a key's event.
        u32::from(event.EventType) == KEY_EVENT && unsafe { event.Event.KeyEvent.bKeyDown } != 0
    })
}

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
