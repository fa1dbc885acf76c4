//! The disk cache: sealed KV pages that outlast the process, and spill files, under one quota for all processes.

mod claims;
mod eviction;
mod folder;
mod known_weights;
mod listing;
mod page_tree;
mod quota;
mod spill_file;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use outcore_memory::Bytes;
use outcore_system as system;

pub use self::listing::{CachedContext, clear_cache, forget_model, list_cache};
pub(crate) use self::page_tree::{PageTree, TreeName};
pub(crate) use self::spill_file::SpillFile;
use crate::error::Error;
use crate::model::Model;
use crate::notice::Notice;
use crate::progress::Progress;

/// What one runtime's models may use of the folder that [`crate::Options::cache_dir`] names.
#[derive(Clone)]
pub(crate) struct DiskCache {
    cache_dir: PathBuf,
    /// For all processes' cached pages and spill files together.
    pub budget: Bytes,
    /// Its writers take turns here, so that only another process can keep one from the folder's lock.
    writing: Arc<Mutex<()>>,
}

impl DiskCache {
    /// Touches no file. `asked` is [`crate::Options::disk`].
    pub fn new(cache_dir: &Path, asked: Option<Bytes>, notices: &mut Vec<Notice>) -> Self {
        let mut cache = Self { cache_dir: cache_dir.into(), budget: Bytes::ZERO, writing: Arc::default() };
        if let Some(free) = system::free_space(cache_dir) {
            let spilled = claims::claimed(&folder::under(cache_dir)).map_or(0, |claimed| claimed.used);
            cache.budget = disk_quota(asked, Bytes(free.0.saturating_add(spilled)), cache.bytes(), notices);
        }
        cache
    }

    pub fn cache_dir(&self) -> &Path {
        &self.cache_dir
    }

    /// What all models' pages take, as far as it can be told at once.
    pub fn bytes(&self) -> Bytes {
        Bytes(quota::count(&folder::under(&self.cache_dir)))
    }

    pub fn tree(&self, name: &TreeName, page_bytes: usize) -> io::Result<PageTree> {
        PageTree::open(&self.cache_dir, self.budget, self.writing.clone(), name, page_bytes)
    }

    pub fn spill_file(&self) -> io::Result<SpillFile> {
        SpillFile::create(&self.cache_dir, self.budget)
    }

    /// The stamps that the bytes of a model's files had when the cache first saw them. It may read all of the files.
    pub fn first_stamps(&self, model: &Model, progress: Progress) -> Result<Vec<i64>, Error> {
        known_weights::first_stamps(&self.cache_dir, model, progress)
    }
}

/// What the cache takes counts as free, or its quota would shrink as it fills.
fn disk_quota(asked: Option<Bytes>, free: Bytes, cached: Bytes, notices: &mut Vec<Notice>) -> Bytes {
    let free = Bytes(free.0.saturating_add(cached.0));
    let Some(asked) = asked else {
        let quota = system::default_disk(free);
        notices.extend((cached > quota).then_some(Notice::CacheCut { cached, quota }));
        return quota;
    };
    notices.extend((asked > free).then_some(Notice::DiskLowered { asked, free }));
    asked.min(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_quota_counts_the_cache_as_free_and_a_cut_gets_a_note() {
        let with = |free, cached| {
            let mut notices = Vec::new();
            (disk_quota(None, Bytes::mib(free), Bytes::mib(cached), &mut notices), notices)
        };
        assert_eq!([with(1000, 0), with(900, 100)], [(); 2].map(|()| (Bytes::mib(100), vec![])));
        let cut = Notice::CacheCut { cached: Bytes::mib(100), quota: Bytes::mib(12) };
        assert_eq!(with(20, 100), (Bytes::mib(12), vec![cut]));
    }
}
