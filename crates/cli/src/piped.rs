//! Text on standard input, beside a prompt that a flag gives.
//!
//! A pipeline's earlier command may take minutes to write, and its text must not be lost. But a program that starts
//! outcore often gives it a pipe that it never writes to or closes, and waiting for that would never end.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{iter, thread};

use anyhow::{Result, anyhow};

use crate::{input, terminal};

/// How long a program that starts outcore has to write its first byte, beside `-p`.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// The same beside a file, which is seldom followed by piped text.
pub const GLANCE: Duration = Duration::from_millis(200);

/// All that is piped or redirected to standard input. That is nothing if it is a terminal or another device, or one of
/// the `files` that flags name, as with `/dev/stdin`. Only a pipeline is waited for beyond the `patience`.
pub fn text(files: &[&Path], patience: Duration, notes: &mut Vec<String>) -> Result<String> {
    let stdin = io::stdin().as_fd().try_clone_to_owned().and_then(|stdin| File::from(stdin).metadata());
    let stdin = stdin.map_err(unreadable)?;
    let is_stream = stdin.file_type().is_fifo() || stdin.file_type().is_socket();
    if !(is_stream || stdin.is_file()) || files.iter().any(|path| leads_to(path, &stdin)) {
        return Ok(String::new());
    }
    if is_stream && !starts_within(patience).map_err(unreadable)? {
        let advice = "add </dev/null if there is none";
        // Shells join commands with pipes. A socket comes from a program such as Node.js.
        if stdin.file_type().is_socket() || ancestors().any(|process| can_write_to(process, &stdin)) {
            notes.push(format!("no piped input came within {patience:?}, so none is used; {advice}"));
            return Ok(String::new());
        }
        terminal::notices([format!("waiting for piped input; {advice}")]);
    }
    input::standard_input()
}

fn unreadable(error: io::Error) -> anyhow::Error {
    anyhow!("cannot read standard input: {error}\n  give the text with -f FILE, and add </dev/null")
}

fn leads_to(path: &Path, file: &Metadata) -> bool {
    fs::metadata(path).is_ok_and(|found| (found.dev(), found.ino()) == (file.dev(), file.ino()))
}

/// Whether standard input has a byte, or ends, within this time. The byte stays in its buffer.
fn starts_within(time: Duration) -> io::Result<bool> {
    let (started, wait) = mpsc::channel();
    thread::Builder::new().spawn(move || started.send(io::stdin().lock().fill_buf().is_ok()))?;
    Ok(wait.recv_timeout(time).is_ok())
}

/// The ids of the parent process, of its parent, and so on.
fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    iter::successors(Some(std::os::unix::process::parent_id()), parent)
}

fn can_write_to(process: u32, pipe: &Metadata) -> bool {
    // A descriptor's link has the owner's permission to write if it was opened for that.
    const WRITABLE: u32 = 0o200;
    let mut descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors.any(|link| link.metadata().is_ok_and(|own| own.mode() & WRITABLE != 0) && leads_to(&link.path(), pipe))
}
