//! Sealed pages on disk, which outlast the process. Any number of processes may share the folder.
//!
//! `context-1/ROOT/KEY` is a page: a header with its checksum, and its bytes. ROOT is the key that the tree of one model
//! and one owner starts from, and `about.json` beside the pages describes it. A file's time is its page's last use.
//! [`super::ledger`] and [`super::claims`] keep the quota.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outcore_memory::Key;
use outcore_ops::layout::PAGE;
use outcore_system as system;
use serde::{Deserialize, Serialize};

use super::folder::{self, BLOCK, for_each_page, name, remove};
use super::ledger::{self, Ledger, low_water};
use super::{Identity, claims};
use crate::checksum::checksum;
use crate::{Bytes, Error};

const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"OCPAGE\0\0";
const HEADER: usize = 32;
const ABOUT: &str = "about.json";
/// How long deleting waits for a writer. Without the lock it deletes all the same, and leaves the count too high.
const DELETING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default, Serialize, Deserialize)]
struct About {
    version: u32,
    model: String,
    variant: String,
    /// Each path under which a model has written here: copies of a model share a tree, and a drafter's has the prompts
    /// of the models that it drafted for.
    #[serde(default)]
    paths: BTreeSet<String>,
}

impl About {
    /// A record that is missing or damaged is empty.
    fn of(tree: &Path) -> Self {
        fs::read(tree.join(ABOUT)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }
}

/// A path as it was given, and with its links followed.
fn spellings(path: &Path) -> impl Iterator<Item = String> + use<> {
    [std::path::absolute(path), fs::canonicalize(path)].into_iter().flatten().map(|path| path.display().to_string())
}

/// What the cache on disk has of one model, for one owner and one choice of KV types and arithmetic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedContext {
    /// The model's file. This and `variant` are empty if their record is damaged.
    pub model: String,
    pub variant: String,
    pub tokens: usize,
    pub bytes: Bytes,
    pub last_used: SystemTime,
}

/// Lists the context that is kept under [`crate::Options::cache_dir`], from the last used.
pub fn list_cache(cache_dir: &Path) -> Result<Vec<CachedContext>, Error> {
    let checkpoint_mark = Key::MARK.map(|byte| format!("{byte:02x}")).concat();
    let list = |tree: &PathBuf| {
        let About { model, variant, .. } = About::of(tree);
        let mut own =
            CachedContext { model, variant, tokens: 0, bytes: Bytes::ZERO, last_used: SystemTime::UNIX_EPOCH };
        for_each_page(tree, |page| {
            if !page.entry.file_name().as_encoded_bytes().starts_with(checkpoint_mark.as_bytes()) {
                own.tokens += PAGE;
            }
            own.bytes += Bytes(page.bytes);
            own.last_used = own.last_used.max(page.last_used);
            Ok(())
        })?;
        Ok(own)
    };
    let found = folder::trees(&folder::under(cache_dir)).and_then(|trees| trees.iter().map(list).collect());
    let mut found: Vec<CachedContext> = found.map_err(Error::cache(cache_dir))?;
    found.retain(|it| it.bytes > Bytes::ZERO);
    found.sort_by_key(|it| std::cmp::Reverse(it.last_used));
    Ok(found)
}

/// Deletes all context that is kept under [`crate::Options::cache_dir`], and returns its size. Running engines go on.
pub fn clear_cache(cache_dir: &Path) -> Result<Bytes, Error> {
    delete_trees(&folder::under(cache_dir), |_| true).map_err(Error::cache(cache_dir))
}

/// Deletes all context that is kept under [`crate::Options::cache_dir`] for the model at this path, or for any in this
/// folder, whoever owns it. Returns its size. Call it before the files are deleted, so that links to them are followed.
pub fn forget_model(cache_dir: &Path, model: &Path) -> Result<Bytes, Error> {
    let named: Vec<String> = spellings(model).collect();
    let is_model = |tree: &Path| {
        let About { model, paths, .. } = About::of(tree);
        let mut paths = spellings(model.as_ref()).chain(paths);
        paths.any(|path| named.iter().any(|named| Path::new(&path).starts_with(named)))
    };
    delete_trees(&folder::under(cache_dir), is_model).map_err(Error::cache(cache_dir))
}

fn delete_trees(folder: &Path, chosen: impl Fn(&Path) -> bool) -> io::Result<Bytes> {
    let mut freed = Bytes::ZERO;
    if !folder.exists() {
        return Ok(freed);
    }
    let ledger = Ledger::lock(folder, DELETING_PATIENCE)?;
    for tree in folder::trees(folder)?.iter().filter(|tree| chosen(tree)) {
        for_each_page(tree, |page| remove(&page.entry.path()).map(|()| freed += Bytes(page.bytes)))?;
    }
    if let Some(ledger) = ledger {
        ledger.remove_incoming()?;
        ledger.recount(u64::MAX)?;
    }
    Ok(freed)
}

/// What all models' pages take, as far as it can be told at once.
pub(crate) fn bytes(cache_dir: &Path) -> Bytes {
    Bytes(ledger::count(&folder::under(cache_dir)))
}

/// What all processes' spill files take.
pub(crate) fn spilled_bytes(cache_dir: &Path) -> Bytes {
    claims::claimed(&folder::under(cache_dir)).map_or(Bytes::ZERO, |claimed| Bytes(claimed.used))
}

/// One model's pages in the cache.
#[derive(Clone)]
pub(crate) struct Store {
    folder: PathBuf,
    tree: PathBuf,
    about: About,
    file_bytes: u64,
    /// For all models' pages and all spill files together.
    budget: Bytes,
}

impl Store {
    /// `target` is the model that prompts are sent to, which is another only for a drafter.
    pub fn open(
        cache_dir: &Path,
        budget: Bytes,
        identity: &Identity,
        model: &Path,
        target: &Path,
        page_bytes: usize,
    ) -> io::Result<Self> {
        let folder = folder::under(cache_dir);
        folder::create(&folder)?;
        let about = About {
            version: VERSION,
            model: std::path::absolute(model)?.display().to_string(),
            variant: identity.variant.clone(),
            paths: spellings(model).chain(spellings(target)).collect(),
        };
        let file_bytes = ((HEADER + page_bytes) as u64).next_multiple_of(BLOCK);
        Ok(Self { tree: folder.join(name(&identity.root)), folder, about, file_bytes, budget })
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
        self.has(key) && File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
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
        let Some(ledger) = Ledger::lock(&self.folder, patience)? else { return Ok(false) };
        let spilled = Bytes(claims::claimed(&self.folder)?.used);
        if self.most_pages(spilled) == 0 {
            return Ok(true);
        }
        ledger.add(self.file_bytes, (self.budget - spilled).0)?;
        let mut about = About::of(&self.tree);
        if !about.paths.is_superset(&self.about.paths) {
            about.paths.extend(spellings(about.model.as_ref()).chain(self.about.paths.iter().cloned()));
            let about = About { paths: about.paths, ..self.about.clone() };
            system::private_folder(&self.tree)?;
            ledger.put(&self.tree.join(ABOUT), &[&serde_json::to_vec(&about)?])?;
        }
        ledger.put(&self.path(key), &[&header, page]).map(|()| true)
    }
}

/// The checksum covers the key, so that a page under another's name is refused too.
fn header(key: &Key, page: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &(page.len() as u32).to_le_bytes(), &checksum(&[&key.0, page])].concat()
}
