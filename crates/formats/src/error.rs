//! What can go wrong with a model's files.

use std::io;
use std::path::{Path, PathBuf};

/// Each message has the cause on its first line, and the way out on its second.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {path}: {cause}\n  check the path and its permissions")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {path}: {cause}\n  check that its folder exists, is writable and has room")]
    Write { path: PathBuf, cause: io::Error },
    /// A file that is damaged, foreign, or uses something that is not supported.
    #[error("{path}: {cause}\n  {way_out}")]
    Refused { path: PathBuf, cause: String, way_out: String },
    #[error("outcore reads the model's setting {key} as {expected}, and it is {found}\n  {OTHER_LAYOUT}")]
    Setting { key: String, expected: &'static str, found: String },
    #[error(
        "{path}: the file changed while it was in use\n  wait until nothing writes to it, then load the model again"
    )]
    Changed { path: PathBuf },
    /// The caller's progress function asked to stop.
    #[error("interrupted; nothing was written")]
    Interrupted,
}

const DAMAGED: &str = "the file is damaged or incomplete: download or convert it again";
const OTHER_LAYOUT: &str = "outcore does not read this layout: use another conversion of the model";

impl Error {
    pub(crate) fn read(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { path: path.into(), cause }
    }

    pub(crate) fn write(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }

    pub(crate) fn refused(path: &Path, cause: impl Into<String>, way_out: impl Into<String>) -> Self {
        Self::Refused { path: path.into(), cause: cause.into(), way_out: way_out.into() }
    }

    /// The error for a file that is whole, and that another program may well read.
    pub(crate) fn layout(path: &Path, cause: impl Into<String>) -> Self {
        Self::refused(path, cause, OTHER_LAYOUT)
    }

    /// The error for a file that breaks the rules of its format.
    pub(crate) fn damaged(path: &Path, cause: impl Into<String>) -> Self {
        Self::refused(path, cause, DAMAGED)
    }
}
