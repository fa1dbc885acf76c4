//! The lock on the cache's folder, and its count of cached bytes.
//!
//! A writer holds a lock on `usage`, counts its page there first, and renames it into place. Pages may be deleted
//! without the lock. So the count is too high at worst, and the pages are counted afresh whenever it reaches the quota.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use outcore_system as system;

use super::eviction::evict;
use super::folder::{self, remove};

const USAGE: &str = "usage";
const INCOMING: &str = "incoming";

/// Room is made a tenth at a time, so that counting costs little for each page.
pub(super) fn low_water(quota: u64) -> u64 {
    quota - quota / 10
}

/// What all models' pages take, as far as it can be told at once.
pub(super) fn count(folder: &Path) -> u64 {
    File::open(folder.join(USAGE)).ok().and_then(|file| folder::read_count(&file, 0)).unwrap_or(0)
}

pub(super) struct Quota<'a> {
    folder: &'a Path,
    file: File,
}

impl<'a> Quota<'a> {
    /// Gives `None` if another process keeps the lock for longer than `patience`.
    pub fn lock(folder: &'a Path, patience: Duration) -> io::Result<Option<Self>> {
        folder::create(folder)?;
        let file = system::private_file().create(true).open(folder.join(USAGE))?;
        let started = Instant::now();
        loop {
            match system::try_lock(&file) {
                Ok(()) => return Ok(Some(Self { folder, file })),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if started.elapsed() >= patience => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Counts so many more `bytes`, once old pages have made room for them.
    pub fn add(&self, bytes: u64, quota: u64) -> io::Result<()> {
        let count = match folder::read_count(&self.file, 0).filter(|count| count.saturating_add(bytes) <= quota) {
            Some(count) => count,
            None => self.recount(low_water(quota).min(quota.saturating_sub(bytes)))?,
        };
        folder::write_count(&self.file, 0, count + bytes)
    }

    /// Evicts pages until at most `most` bytes are left, and returns how many are.
    pub fn recount(&self, most: u64) -> io::Result<u64> {
        let count = evict(self.folder, most)?;
        for tree in folder::trees(self.folder)? {
            if !folder::has_pages(&tree)? {
                folder::unless_gone(system::retry_while_busy(|| fs::remove_dir_all(&tree)))?;
            }
        }
        folder::write_count(&self.file, 0, count).map(|()| count)
    }

    /// Deletes the page that a killed writer may have left.
    pub fn remove_incoming(&self) -> io::Result<()> {
        remove(&self.folder.join(INCOMING))
    }

    /// Writes a file that appears whole or not at all.
    pub fn put(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        let incoming = self.folder.join(INCOMING);
        let mut file = system::private_file().create(true).truncate(true).open(&incoming)?;
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        // The system's own clock for files is too coarse to order them.
        let dated = written.and_then(|()| file.set_modified(SystemTime::now()));
        let placed = dated.and_then(|()| system::retry_while_busy(|| fs::rename(&incoming, path)));
        placed.inspect_err(|_| drop(remove(&incoming)))
    }
}
