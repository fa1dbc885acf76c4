//! Reads and writes at an offset. Unlike the standard library's, they also work on a file that threads use at once.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::windows::io::AsRawHandle;
use std::ptr;

use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING, TRUE};
use windows_sys::Win32::Storage::FileSystem::{ReadFile, WriteFile};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0, OVERLAPPED_0_0};
use windows_sys::Win32::System::Threading::CreateEventW;
use windows_sys::core::BOOL;

use super::{check, code, owned};

/// A count has 32 bits, and that of a direct read must be whole sectors.
const MOST_AT_ONCE: usize = 1 << 30;

pub(super) fn at(offset: u64) -> OVERLAPPED {
    let halves = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
    OVERLAPPED { Anonymous: OVERLAPPED_0 { Anonymous: halves }, ..OVERLAPPED::default() }
}

/// Has `start` begin an operation on `file`, waits for its end, and returns how many bytes it moved.
pub(super) fn complete(file: &File, offset: u64, start: impl FnOnce(*mut OVERLAPPED) -> BOOL) -> io::Result<usize> {
    // Without an event of its own, the wait would end with any thread's operation on this file.
    // SAFETY: an event needs no attributes and no name, and the new handle is ours.
    let event = unsafe { owned(CreateEventW(ptr::null(), TRUE, 0, ptr::null())) }?;
    let mut operation = OVERLAPPED { hEvent: event.as_raw_handle(), ..at(offset) };
    let operation = &raw mut operation;
    if let Err(error) = check(start(operation))
        && code(&error) != ERROR_IO_PENDING
    {
        return Err(error);
    }
    let mut count = 0;
    // SAFETY: the operation is this file's, and the call returns only when it has ended.
    check(unsafe { GetOverlappedResult(file.as_raw_handle(), operation, &mut count, TRUE) })?;
    Ok(count as usize)
}

/// Reads once, and returns how many bytes came. The file's cursor may move.
pub fn read_some_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    let count = out.len().min(MOST_AT_ONCE) as u32;
    // SAFETY: `out` has room for the count, and is borrowed until the operation has ended.
    let read =
        |operation| unsafe { ReadFile(file.as_raw_handle(), out.as_mut_ptr(), count, ptr::null_mut(), operation) };
    match complete(file, offset, read) {
        Err(error) if code(&error) == ERROR_HANDLE_EOF => Ok(0),
        result => result,
    }
}

/// Fills `out`, or fails. The file's cursor may move.
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match read_some_at(file, offset + done as u64, &mut out[done..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// The file's cursor may move.
pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let rest = &bytes[done..];
        let count = rest.len().min(MOST_AT_ONCE) as u32;
        // SAFETY: `rest` has so many bytes, and is borrowed until the operation has ended.
        let write =
            |operation| unsafe { WriteFile(file.as_raw_handle(), rest.as_ptr(), count, ptr::null_mut(), operation) };
        match complete(file, offset + done as u64, write)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}
