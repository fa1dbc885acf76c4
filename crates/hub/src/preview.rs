//! A stand-in for a model that has not been downloaded, in a temporary folder.
//!
//! It has the model's small files, and each file of weights as its header and a hole. Opening it runs the same checks
//! as loading does, so what would be refused after the download is refused before it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use outcore_system::{TEMPORARY_FOLDER_VARIABLE, allow_holes, write_at};
use tempfile::TempDir;

use crate::header;
use crate::remote::{Entry, Remote};

const PREFIX: &str = "outcore-";
/// The largest tokenizers and indexes take about 50 MB.
const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

pub struct Preview<'a> {
    remote: &'a Remote<'a>,
    folder: TempDir,
}

impl<'a> Preview<'a> {
    /// The cache's `root` serves where nothing else is writable, as in some containers. It is the second choice because
    /// its file system may have no holes.
    pub fn new(remote: &'a Remote, root: &Path) -> Result<Self> {
        let in_root = |_| fs::create_dir_all(root).and_then(|()| TempDir::with_prefix_in(PREFIX, root));
        Ok(Self { remote, folder: TempDir::with_prefix(PREFIX).or_else(in_root).map_err(unwritable)? })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Where `file` is, if it has been added.
    pub fn copy_of(&self, file: &Entry) -> Option<PathBuf> {
        Some(self.folder().join(&file.path)).filter(|path| path.exists())
    }

    /// Adds all of `file`, from the `cached` copy if there is one, and gives its path.
    pub fn add_whole(&self, file: &Entry, cached: Option<PathBuf>) -> Result<PathBuf> {
        if let Some(path) = self.copy_of(file) {
            return Ok(path);
        }
        if file.size > MAX_SMALL_FILE_BYTES {
            let cause = format!("{} takes {} bytes, and the limit is {MAX_SMALL_FILE_BYTES}", file.path, file.size);
            return Err(anyhow!("{cause}\n  use another repository of this model"));
        }
        let cached = cached.and_then(|cached| fs::read(cached).ok());
        let bytes = cached.map_or_else(|| self.remote.read(file, 0..file.size), Ok)?;
        let path = self.folder().join(&file.path);
        create(&path, &bytes).map_err(unwritable)?;
        Ok(path)
    }

    /// Adds the headers of `files`, which hold weights, and gives the path of the first.
    pub fn add_headers(&self, files: &[Entry]) -> Result<PathBuf> {
        files.iter().filter(|file| self.copy_of(file).is_none()).try_for_each(|file| self.add_header(file))?;
        Ok(files.first().map(|first| self.folder().join(&first.path)).unwrap_or_default())
    }

    fn add_header(&self, file: &Entry) -> Result<()> {
        let header = header::read(file.size, &|range| self.remote.read(file, range))?;
        let copy = create(&self.folder().join(&file.path), &header.bytes).map_err(unwritable)?;
        allow_holes(&copy);
        if let Some(range) = header.rope_divisors {
            write_at(&copy, range.start, &self.remote.read(file, range.clone())?).map_err(unwritable)?;
        }
        copy.set_len(file.size).map_err(unwritable)
    }

    /// A refusal of the stand-in, with the repository's name for the folder's.
    pub fn rename_in(&self, error: anyhow::Error, id: &str) -> anyhow::Error {
        anyhow!(error.to_string().replace(&*self.folder().to_string_lossy(), id))
    }
}

fn create(path: &Path, contents: &[u8]) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::create(path)?;
    file.write_all(contents)?;
    Ok(file)
}

fn unwritable(error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write a temporary file: {error}\n  set {TEMPORARY_FOLDER_VARIABLE} to a folder that you can write to"
    )
}
