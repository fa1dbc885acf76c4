//! Text on standard input, beside a prompt that a flag gives.
//!
//! A pipeline's earlier command may take minutes to write, and its text must not be lost. But a program that starts
//! outcore often gives it a pipe that it never writes to or closes, and waiting for that would never end.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use outcore_system::{NULL_DEVICE, StandardInput};

use crate::{input, terminal};

/// How long a program that starts outcore has to write its first byte, beside `-p`.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// The same wait beside a file, which is seldom followed by piped text.
pub const GLANCE: Duration = Duration::from_millis(200);

/// All that is piped or redirected to standard input. That is nothing if it is a terminal or another device, or one of
/// the `files` that flags name, as with `/dev/stdin`. Only a pipeline is waited for beyond the `patience`.
pub fn text(files: &[&Path], patience: Duration, notes: &mut Vec<String>) -> Result<String> {
    let stdin = StandardInput::inspect().map_err(unreadable)?;
    if !(stdin.is_stream() || stdin.is_file()) || files.iter().any(|path| stdin.is_at(path)) {
        return Ok(String::new());
    }
    if stdin.is_stream() && !stdin.starts_within(patience).map_err(unreadable)? {
        let advice = format!("add <{NULL_DEVICE} if there is none");
        if stdin.is_from_ancestor() {
            notes.push(format!("no piped input came within {patience:?}, so none is used; {advice}"));
            return Ok(String::new());
        }
        terminal::notices([format!("waiting for piped input; {advice}")]);
    }
    input::standard_input()
}

fn unreadable(error: io::Error) -> anyhow::Error {
    anyhow!("cannot read standard input: {error}\n  give the text with -f FILE, and add <{NULL_DEVICE}")
}
