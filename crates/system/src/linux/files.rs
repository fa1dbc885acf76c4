//! Files and disks.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

use crate::Bytes;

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

/// Opens the same file again, whatever its name is by now, for aligned reads that bypass the page cache.
pub fn reopen_direct(file: &File) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// A file's times, each as seconds and nanoseconds since 1970.
pub struct FileTimes {
    pub written: [i64; 2],
    /// The last change of any kind, which no program can set.
    pub changed: [i64; 2],
}

pub fn file_times(file: &Metadata) -> FileTimes {
    FileTimes { written: [file.mtime(), file.mtime_nsec()], changed: [file.ctime(), file.ctime_nsec()] }
}

/// Makes `link` a symbolic link to the file `target`.
pub fn symlink_file(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// The path that a C program means by these bytes.
pub fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// Whether programs and libraries can be loaded from the disk that has this folder.
pub fn allows_execution(folder: &Path) -> io::Result<bool> {
    Ok(!rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC))
}
