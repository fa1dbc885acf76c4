//! Locks on files that others can still read. Windows keeps everyone else from the bytes that a lock covers, and the
//! standard library's covers them all. These cover one byte that no file reaches. A lock ends when its file is closed.

use std::fs::{File, TryLockError};
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION;
use windows_sys::Win32::Storage::FileSystem::{LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx};

use super::positioned::at;
use super::{check, code};

const LOCKED_BYTE: u64 = 1 << 62;

pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    lock(file, LOCKFILE_EXCLUSIVE_LOCK)
}

pub fn try_lock_shared(file: &File) -> Result<(), TryLockError> {
    lock(file, 0)
}

fn lock(file: &File, kind: u32) -> Result<(), TryLockError> {
    let flags = kind | LOCKFILE_FAIL_IMMEDIATELY;
    // SAFETY: the file is open. A call that may not wait has ended when it returns, so the offset outlives it.
    let locked = check(unsafe { LockFileEx(file.as_raw_handle(), flags, 0, 1, 0, &mut at(LOCKED_BYTE)) });
    locked.map_err(|error| match code(&error) {
        ERROR_LOCK_VIOLATION => TryLockError::WouldBlock,
        _ => TryLockError::Error(error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wine lets anyone read what is locked, so a second lock stands in for the read.
    #[test]
    fn a_lock_covers_none_of_the_contents() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let other = File::open(&file).unwrap();
        try_lock(file.as_file()).unwrap();
        let flags = LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY;
        // SAFETY: as in `lock`.
        check(unsafe { LockFileEx(other.as_raw_handle(), flags, 0, 0, 1 << 20, &mut at(0)) }).unwrap();
    }
}
