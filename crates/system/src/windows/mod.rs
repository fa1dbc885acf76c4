//! Windows's side of this crate. It has the names of Linux's side, but for those that only `wrap` uses.
#![allow(unsafe_code)]

mod console;
mod files;
mod folders;
mod heap;
mod locks;
mod mapping;
mod memory;
mod names;
mod permissions;
mod positioned;
mod process;
#[cfg(feature = "signals")]
mod signals;
mod sockets;
mod stdin;

use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{FromRawHandle, OwnedHandle};

pub use console::{HAS_BRACKETED_PASTE, leave_terminal, stderr_takes_escapes, unbracketed_paste_goes_on};
#[cfg(feature = "unnamed-files")]
pub use files::unnamed_file;
pub use files::{
    allow_holes, file_id, file_stamp, for_threads, free_space, open_watched, reopen_direct, retry_while_busy,
    symlink_file, touch,
};
pub use folders::{TEMPORARY_FOLDER_VARIABLE, cache_folder, config_folder, state_folder};
pub use heap::{HeapTrimmer, share_one_heap};
pub use locks::{try_lock, try_lock_shared};
pub use mapping::{Mapping, prefer_huge_pages};
pub use memory::{address_room, peak_resident, ram};
pub use names::{is_file_name, path_from_bytes};
pub use permissions::{private_file, private_folder};
pub use positioned::{read_at, read_some_at, write_at};
pub use process::{ask_to_end, run_main, spawn_lasting};
pub use sockets::{allow_many_connections, listen, set_send_timeout};
pub use stdin::{NULL_DEVICE, StandardInput};
use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::core::BOOL;

/// The outcome of a call that gives zero on failure.
fn check(result: BOOL) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The outcome of a call that opens a handle.
///
/// # Safety
/// Nothing else may close the handle.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and the caller gives it up.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// The number that Windows gave for this error, or 0.
fn code(error: &io::Error) -> u32 {
    error.raw_os_error().map_or(0, i32::cast_unsigned)
}

/// UTF-16 with a terminator.
fn wide(text: impl AsRef<std::ffi::OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// The size of a struct, as calls take it.
const fn size<T>() -> u32 {
    size_of::<T>() as u32
}
