//! Lists and deletes what the disk cache holds. It needs no engine, and running ones go on.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outcore_memory::{Bytes, Key};
use outcore_ops::layout::PAGE;

use super::folder::{self, for_each_page, remove};
use super::page_tree::{About, spellings};
use super::quota::Quota;
use crate::derived_file::Kind;
use crate::error::Error;

/// How long deleting waits for a writer. Without the lock it deletes all the same, and leaves the count too high.
const DELETING_PATIENCE: Duration = Duration::from_secs(2);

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
    std::fs::remove_dir_all(Kind::ExpertHabits.folder(cache_dir)).ok();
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
    let lock = Quota::lock(folder, DELETING_PATIENCE)?;
    for tree in folder::trees(folder)?.iter().filter(|tree| chosen(tree)) {
        for_each_page(tree, |page| remove(&page.entry.path()).map(|()| freed += Bytes(page.bytes)))?;
    }
    if let Some(lock) = lock {
        lock.remove_incoming()?;
        lock.recount(u64::MAX)?;
    }
    Ok(freed)
}
