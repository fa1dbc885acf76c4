//! What the systems have in common.

use std::env;
use std::path::PathBuf;

use crate::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total: Bytes,
    /// What this process could take without swapping, or passing the limit of a control group or a job.
    pub available: Bytes,
}

impl Ram {
    /// What is left to the rest of the machine, where no budget is given.
    pub fn floor(self) -> Bytes {
        Bytes(self.available.0 / 16)
    }

    /// Under a `limit` of which so much is `held`.
    pub(crate) fn within(self, limit: Bytes, held: Bytes) -> Self {
        Self { total: self.total.min(limit), available: self.available.min(limit.saturating_sub(held)) }
    }
}

/// A file's length, and its times as seconds and nanoseconds since 1970.
pub struct FileStamp {
    pub len: u64,
    pub written: [i64; 2],
    /// The last change of any kind, which programs that restore a file's times leave alone.
    pub changed: [i64; 2],
}

/// Tells files apart. All names of one file give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    pub(crate) disk: u64,
    pub(crate) number: u64,
}

/// The polite ways to end a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    CtrlC,
    /// From another process, as by [`ask_to_end`](crate::ask_to_end).
    Terminate,
    /// The terminal has closed.
    HangUp,
}

/// A relative path counts as none.
pub(crate) fn folder_in_variable(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}
