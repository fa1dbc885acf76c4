//! Sealed pages on disk, which outlast the process. Any number of processes may share the folder.
//!
//! `context-1/ROOT/KEY` is a page: a header with its checksum, and its bytes. ROOT is the key that the tree of one model
//! and one owner starts from, and `about.json` beside the pages describes it. A file's time is its page's last use.
//! [`super::quota`] and [`super::claims`] keep the quota.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use outcore_memory::{Bytes, Key};
use outcore_system as system;
use serde::{Deserialize, Serialize};

use super::claims;
use super::folder::{self, BLOCK, name, remove};
use super::quota::{Quota, low_water};
use crate::checksum::checksum;
use crate::json_file;

const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"OCPAGE\0\0";
const HEADER: usize = 32;
const ABOUT: &str = "about.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct About {
    version: u32,
    pub model: String,
    pub variant: String,
    /// Each path under which a model has written here: copies of a model share a tree, and a drafter's has the prompts
    /// of the models that it drafted for.
    #[serde(default)]
    pub paths: BTreeSet<String>,
}

impl About {
    /// A record that is missing or damaged is empty.
    pub fn of(tree: &Path) -> Self {
        json_file::read(&tree.join(ABOUT)).unwrap_or_default()
    }
}

/// A path as it was given, and with its links followed.
pub(super) fn spellings(path: &Path) -> impl Iterator<Item = String> + use<> {
    [std::path::absolute(path), fs::canonicalize(path)].into_iter().flatten().map(|path| path.display().to_string())
}

/// Which tree a model's pages are in, and how `outcore cache list` shows it.
pub(crate) struct TreeName<'a> {
    pub root: Key,
    pub variant: &'a str,
    pub model: &'a Path,
    /// The model that prompts are sent to, which is another only for a draft model.
    pub target: &'a Path,
}

/// One model's pages in the disk cache.
pub(crate) struct PageTree {
    folder: PathBuf,
    tree: PathBuf,
    about: About,
    file_bytes: u64,
    /// For all models' pages and all spill files together.
    budget: Bytes,
    writing: Arc<Mutex<()>>,
}

impl PageTree {
    pub(super) fn open(
        cache_dir: &Path,
        budget: Bytes,
        writing: Arc<Mutex<()>>,
        tree: &TreeName,
        page_bytes: usize,
    ) -> io::Result<Self> {
        let TreeName { root, variant, model, target } = *tree;
        let folder = folder::under(cache_dir);
        folder::create(&folder)?;
        let about = About {
            version: VERSION,
            model: std::path::absolute(model)?.display().to_string(),
            variant: variant.into(),
            paths: spellings(model).chain(spellings(target)).collect(),
        };
        let file_bytes = ((HEADER + page_bytes) as u64).next_multiple_of(BLOCK);
        Ok(Self { tree: folder.join(name(&root)), folder, about, file_bytes, budget, writing })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The longest sequence that can be kept whole, beside spill files of so many bytes.
    pub fn most_pages(&self, spilled: Bytes) -> usize {
        (low_water(self.budget.saturating_sub(spilled).0) / self.file_bytes) as usize
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.tree.join(name(key))
    }

    pub fn has(&self, key: &Key) -> bool {
        self.path(key).is_file()
    }

    /// Marks a page as just used, if it is there.
    pub fn touch(&self, key: &Key) -> bool {
        self.has(key) && system::touch(&self.path(key)).is_ok()
    }

    pub fn remove(&self, key: &Key) {
        remove(&self.path(key)).ok();
    }

    /// Returns whether `out` has the page. A damaged one is deleted, so that it is written again.
    pub fn read(&self, key: &Key, out: &mut [u8]) -> bool {
        let mut found = [0; HEADER];
        let read =
            File::open(self.path(key)).and_then(|mut it| it.read_exact(&mut found).and_then(|()| it.read_exact(out)));
        let sound = read.is_ok() && found[..] == header(key, out);
        if !sound && read.err().is_none_or(|error| error.kind() == ErrorKind::UnexpectedEof) {
            self.remove(key);
        }
        sound
    }

    /// Returns false, with nothing done, if another process keeps the lock for longer than `patience`.
    pub fn write(&self, key: &Key, page: &[u8], patience: Duration) -> io::Result<bool> {
        let header = header(key, page);
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(lock) = Quota::lock(&self.folder, patience)? else { return Ok(false) };
        let spilled = Bytes(claims::claimed(&self.folder)?.used);
        if self.most_pages(spilled) == 0 {
            return Ok(true);
        }
        lock.add(self.file_bytes, (self.budget - spilled).0)?;
        let mut about = About::of(&self.tree);
        if !about.paths.is_superset(&self.about.paths) {
            about.paths.extend(spellings(about.model.as_ref()).chain(self.about.paths.iter().cloned()));
            let about = About { paths: about.paths, ..self.about.clone() };
            system::private_folder(&self.tree)?;
            lock.put(&self.tree.join(ABOUT), &[&serde_json::to_vec(&about)?])?;
        }
        lock.put(&self.path(key), &[&header, page]).map(|()| true)
    }
}

/// The checksum covers the key, so that a page under another's name is refused too.
fn header(key: &Key, page: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &(page.len() as u32).to_le_bytes(), &checksum(&[&key.0, page])].concat()
}
