//! Files and disks.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::StatVfsMountFlags;

use crate::{Bytes, FileId, FileStamp};

/// The free space of the disk that has this folder, or would have it.
pub fn free_space(folder: &Path) -> Option<Bytes> {
    let disk = std::path::absolute(folder).ok()?.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    Some(Bytes(disk.f_bavail.saturating_mul(disk.f_frsize)))
}

/// Makes a folder that only this user can enter. One that is another's is refused, since its files could be forged.
pub fn private_folder(folder: &Path) -> io::Result<()> {
    const MODE: u32 = 0o700;
    DirBuilder::new().recursive(true).mode(MODE).create(folder)?;
    match fs::metadata(folder)? {
        found if found.uid() != rustix::process::geteuid().as_raw() => Err(io::Error::other("it is another user's")),
        found if found.mode() & 0o077 != 0 => fs::set_permissions(folder, Permissions::from_mode(MODE)),
        _ => Ok(()),
    }
}

/// Options to read and write a file that, if it is new, only this user can open.
pub fn private_file() -> OpenOptions {
    File::options().read(true).write(true).mode(0o600).clone()
}

/// Lets threads use the file at once. Only [`read_at`] and its like may then read or write it, for other systems' sake.
pub fn for_threads(options: &mut OpenOptions) -> &mut OpenOptions {
    options
}

/// Opens a file to read, [`for_threads`], so that no write to it escapes [`file_stamp`].
pub fn open_watched(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Fills `out`, or fails.
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Reads once, and returns how many bytes came.
pub fn read_some_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    file.read_at(out, offset)
}

/// Opens a watched file again, whatever its name is by now, for aligned reads that bypass the page cache.
pub fn reopen_direct(file: &File) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// A new file in `folder`, [`for_threads`], that nothing else can open and that ends when it is closed.
#[cfg(feature = "unnamed-files")]
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder)
}

/// On Linux, the parts of a file that are never written take no room already.
pub fn allow_holes(_file: &File) {}

/// Of the file that `path` leads to.
pub fn file_id(path: &Path) -> io::Result<FileId> {
    fs::metadata(path).map(|file| FileId { disk: file.dev(), number: file.ino() })
}

pub fn file_stamp(file: &File) -> io::Result<FileStamp> {
    let file = file.metadata()?;
    let written = [file.mtime(), file.mtime_nsec()];
    Ok(FileStamp { len: file.len(), written, changed: [file.ctime(), file.ctime_nsec()] })
}

/// Makes now the time of a file's last write.
pub fn touch(path: &Path) -> io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}

/// Opens, renames or deletes a file that another program may have for a moment. On Linux that is in nobody's way.
pub fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    attempt()
}

/// Locks a file that others can still read, until it is closed.
pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    file.try_lock()
}

pub fn try_lock_shared(file: &File) -> Result<(), TryLockError> {
    file.try_lock_shared()
}

/// Makes `link` a symbolic link to the file `target`.
pub fn symlink_file(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Whether `name` means a file of just that name, in the folder that it is joined to.
pub fn is_file_name(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(['/', '\0'])
}

/// The path that a C program means by these bytes. On Linux, any bytes are one.
pub fn path_from_bytes(bytes: &[u8]) -> Option<PathBuf> {
    Some(OsStr::from_bytes(bytes).into())
}

/// Whether programs and libraries can be loaded from the disk that has this folder.
pub fn allows_execution(folder: &Path) -> io::Result<bool> {
    Ok(!rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC))
}
