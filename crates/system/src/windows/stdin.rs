//! What standard input is connected to.

use std::os::windows::io::{AsRawHandle, RawHandle};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE, FILE_TYPE_DISK, FILE_TYPE_PIPE, GetFileType};
use windows_sys::Win32::System::Pipes::{GetNamedPipeServerProcessId, PeekNamedPipe};

use super::check;
use super::files::{file_id, id_of};
use super::process::program;

/// What to redirect standard input from, to give none.
pub const NULL_DEVICE: &str = "NUL";
const SHELLS: [&str; 8] = ["cmd", "powershell", "pwsh", "bash", "sh", "zsh", "fish", "nu"];
const POLL: Duration = Duration::from_millis(5);

pub struct StandardInput {
    handle: RawHandle,
    kind: FILE_TYPE,
}

impl StandardInput {
    pub fn inspect() -> io::Result<Self> {
        let handle = io::stdin().as_raw_handle();
        // SAFETY: it takes any handle. A process with no standard input gets the type for unknown.
        Ok(Self { handle, kind: unsafe { GetFileType(handle) } })
    }

    pub fn is_file(&self) -> bool {
        self.kind == FILE_TYPE_DISK
    }

    /// Whether it is a pipe or a socket.
    pub fn is_stream(&self) -> bool {
        self.kind == FILE_TYPE_PIPE
    }

    /// Whether `path` leads to standard input.
    pub fn is_at(&self, path: &Path) -> bool {
        self.is_file() && file_id(path).is_ok_and(|found| id_of(self.handle).is_ok_and(|own| own == found))
    }

    /// Whether the stream has a byte, or ends, within this time. The byte stays to be read.
    pub fn starts_within(&self, time: Duration) -> io::Result<bool> {
        // A thread that waited in a read would block all else that asks about this pipe, as a driver that loads does.
        let started = Instant::now();
        loop {
            let mut waiting = 0;
            // SAFETY: it copies no bytes, and the counts that are not wanted may be null.
            let is_open = unsafe {
                PeekNamedPipe(self.handle, ptr::null_mut(), 0, ptr::null_mut(), &mut waiting, ptr::null_mut())
            };
            if is_open == 0 || waiting > 0 {
                return Ok(true);
            }
            if started.elapsed() >= time {
                return Ok(false);
            }
            thread::sleep(POLL);
        }
    }

    /// Whether the stream's writer is a program that started this one, and not an earlier command of a pipeline. Windows
    /// tells only who made the pipe, and a shell makes one only for a pipeline.
    pub fn is_from_ancestor(&self) -> bool {
        let mut maker = 0;
        // SAFETY: it refuses a handle that is not a pipe's.
        let found = check(unsafe { GetNamedPipeServerProcessId(self.handle, &mut maker) });
        let is_shell =
            |path: &Path| path.file_stem().is_some_and(|name| SHELLS.iter().any(|it| name.eq_ignore_ascii_case(it)));
        found.and_then(|()| program(maker)).is_ok_and(|path| !is_shell(path.as_ref()))
    }
}
