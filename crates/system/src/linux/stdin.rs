//! What standard input is connected to.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{iter, thread};

use super::procfs::{number, status};

/// What to redirect standard input from, to give none.
pub const NULL_DEVICE: &str = "/dev/null";

pub struct StandardInput(Metadata);

impl StandardInput {
    pub fn inspect() -> io::Result<Self> {
        File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata().map(Self)
    }

    pub fn is_file(&self) -> bool {
        self.0.is_file()
    }

    /// Whether it is a pipe or a socket.
    pub fn is_stream(&self) -> bool {
        self.0.file_type().is_fifo() || self.0.file_type().is_socket()
    }

    /// Whether `path` leads to standard input, as `/dev/stdin` does.
    pub fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| found.dev() == self.0.dev() && found.ino() == self.0.ino())
    }

    /// Whether the stream has a byte, or ends, within this time. The byte stays to be read.
    pub fn starts_within(&self, time: Duration) -> io::Result<bool> {
        let (started, wait) = mpsc::channel();
        thread::Builder::new().spawn(move || started.send(io::stdin().lock().fill_buf().is_ok()))?;
        Ok(wait.recv_timeout(time).is_ok())
    }

    /// Whether the stream's writer is a program that started this one, and not an earlier command of a pipeline.
    pub fn is_from_ancestor(&self) -> bool {
        // Shells join commands with pipes. A socket comes from a program such as Node.js.
        self.0.file_type().is_socket() || ancestors().any(|pid| self.is_writable_by(pid))
    }

    fn is_writable_by(&self, pid: u64) -> bool {
        // A descriptor's link has the owner's permission to write if it was opened for that.
        const WRITABLE: u32 = 0o200;
        let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.any(|link| link.metadata().is_ok_and(|own| own.mode() & WRITABLE != 0) && self.is_at(&link.path()))
    }
}

/// The ids of the parent process, of its parent, and so on.
fn ancestors() -> impl Iterator<Item = u64> {
    iter::successors(Some(std::os::unix::process::parent_id().into()), |pid: &u64| number(&status(pid)?, "PPid:"))
}
