//! Files and disks.

use std::fs::{self, File, OpenOptions};
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, RawHandle};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{io, ptr, thread};

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_DELETE_PENDING, ERROR_SHARING_VIOLATION};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, FILE_GENERIC_READ,
    FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_WRITE_ATTRIBUTES, FileBasicInfo, GetDiskFreeSpaceExW,
    GetFileInformationByHandle, GetFileInformationByHandleEx, ReOpenFile,
};
use windows_sys::Win32::System::IO::DeviceIoControl;
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

use super::positioned::complete;
use super::{check, code, owned, size, wide};
use crate::{Bytes, FileId, FileStamp};

/// Others may read, rename or delete a watched file.
const WATCHED_SHARING: u32 = FILE_SHARE_READ | FILE_SHARE_DELETE;
/// Windows counts times in steps of 100 ns from 1601.
const TICKS_A_SECOND: i64 = 10_000_000;
const SECONDS_BEFORE_1970: i64 = 11_644_473_600;
const BUSY_PATIENCE: Duration = Duration::from_secs(2);

/// The free space of the disk that has this folder, or would have it.
pub fn free_space(folder: &Path) -> Option<Bytes> {
    std::path::absolute(folder).ok()?.ancestors().find_map(|folder| {
        // A share's name must end with a backslash.
        let name = wide(folder.join(""));
        let mut free = 0;
        // SAFETY: the name has a terminator, and the counts that are not wanted may be null.
        let found = unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &mut free, ptr::null_mut(), ptr::null_mut()) };
        check(found).ok().map(|()| Bytes(free))
    })
}

/// Lets threads use the file at once, where Windows would have them take turns. It then has no cursor, so only
/// [`read_at`](crate::read_at) and its like may read or write it.
pub fn for_threads(options: &mut OpenOptions) -> &mut OpenOptions {
    options.custom_flags(FILE_FLAG_OVERLAPPED)
}

/// Opens a file to read, [`for_threads`], so that no write to it escapes [`file_stamp`]. Windows may change a file's times
/// only when its writer closes it, so writers are kept out.
pub fn open_watched(path: &Path) -> io::Result<File> {
    retry_while_busy(|| for_threads(File::options().read(true).share_mode(WATCHED_SHARING)).open(path))
}

/// Opens a watched file again, whatever its name is by now, for aligned reads that bypass the page cache.
pub fn reopen_direct(file: &File) -> io::Result<File> {
    let flags = FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED;
    // SAFETY: the file is open, and the new handle is ours.
    unsafe { owned(ReOpenFile(file.as_raw_handle(), FILE_GENERIC_READ, WATCHED_SHARING, flags)) }.map(File::from)
}

/// A new file in `folder`, [`for_threads`], that nothing else can open and that ends when it is closed.
#[cfg(feature = "unnamed-files")]
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    let flags = FILE_FLAG_OVERLAPPED | windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;
    let mut options = File::options();
    options.read(true).write(true).create_new(true).share_mode(0).custom_flags(flags);
    Ok(tempfile::Builder::new().disable_cleanup(true).make_in(folder, |path| options.open(path))?.into_file())
}

/// Lets the parts of a file that are never written take no room, if its file system can do that.
pub fn allow_holes(file: &File) {
    let handle = file.as_raw_handle();
    // SAFETY: the file is open, and this request needs no buffers.
    let request = |overlapped| unsafe {
        DeviceIoControl(handle, FSCTL_SET_SPARSE, ptr::null(), 0, ptr::null_mut(), 0, &mut 0, overlapped)
    };
    complete(file, 0, request).ok();
}

/// Of the file that `path` leads to.
pub fn file_id(path: &Path) -> io::Result<FileId> {
    id_of(File::options().access_mode(0).open(path)?.as_raw_handle())
}

pub(super) fn id_of(file: RawHandle) -> io::Result<FileId> {
    let mut about = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: it refuses a handle that is not a file's.
    check(unsafe { GetFileInformationByHandle(file, &mut about) })?;
    let number = u64::from(about.nFileIndexHigh) << 32 | u64::from(about.nFileIndexLow);
    Ok(FileId { disk: about.dwVolumeSerialNumber.into(), number })
}

pub fn file_stamp(file: &File) -> io::Result<FileStamp> {
    let mut times = FILE_BASIC_INFO::default();
    // SAFETY: the file is open, and the struct is the one for this class.
    check(unsafe {
        let out = (&raw mut times).cast();
        GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, out, size::<FILE_BASIC_INFO>())
    })?;
    let time = |ticks: i64| [ticks / TICKS_A_SECOND - SECONDS_BEFORE_1970, ticks % TICKS_A_SECOND * 100];
    // FAT keeps no time of change.
    let changed = if times.ChangeTime == 0 { times.LastWriteTime } else { times.ChangeTime };
    Ok(FileStamp { len: file.metadata()?.len(), written: time(times.LastWriteTime), changed: time(changed) })
}

/// Makes now the time of a file's last write.
pub fn touch(path: &Path) -> io::Result<()> {
    File::options().access_mode(FILE_WRITE_ATTRIBUTES).open(path)?.set_modified(SystemTime::now())
}

/// Opens, renames or deletes a file that another program may have for a moment. Windows refuses that while a virus
/// scanner reads the file, and denies access to a file that another process is deleting.
pub fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let busy = [ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_DELETE_PENDING];
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if busy.contains(&code(&error)) && started.elapsed() < BUSY_PATIENCE => {}
            result => return result,
        }
        thread::sleep(Duration::from_millis(1) + started.elapsed() / 4);
    }
}

/// Makes `link` a symbolic link to the file `target`. Most users may do that only in Developer Mode.
pub fn symlink_file(target: &Path, link: &Path) -> io::Result<()> {
    // The target is stored as it is given, and only backslashes separate its parts.
    std::os::windows::fs::symlink_file(target.components().collect::<PathBuf>(), link)?;
    // A policy may forbid following a link that could be made, and Wine makes none without saying so.
    fs::metadata(link).map(drop).inspect_err(|_| drop(fs::remove_file(link)))
}
