//! How processes tell each other what their spill files take of `--disk`, with no lock to wait for.
//!
//! Each has a file `spill-*` in the cache's folder, which it keeps locked. One that is not locked is a dead process's.
//! A process writes its own claim and then reads all, so of two that claim at once, at least one sees the other.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use outcore_system as system;

use super::folder::{self, read_count, write_count};

const PREFIX: &str = "spill-";
/// The indexes of a claim's two counts.
const RESERVED: u64 = 0;
const USED: u64 = 1;

pub(super) struct Claim {
    path: PathBuf,
    file: File,
}

impl Claim {
    /// A claim of nothing.
    pub fn new(folder: &Path) -> io::Result<Self> {
        folder::create(folder)?;
        // It gets its name once it is locked, or another process could take it for dead.
        let create = |path: &Path| system::private_file().create_new(true).open(path);
        let mut draft = tempfile::Builder::new().prefix("").rand_bytes(16).make_in(folder, create)?;
        system::try_lock(draft.as_file())?;
        let path = folder.join(format!("{PREFIX}{}", draft.path().file_name().unwrap_or_default().display()));
        [RESERVED, USED].into_iter().try_for_each(|index| write_count(draft.as_file(), index, 0))?;
        system::retry_while_busy(|| fs::rename(&draft, &path))?;
        draft.disable_cleanup(true);
        Ok(Self { file: draft.into_file(), path })
    }

    /// The room that other spill files must leave it.
    pub fn set_reserved(&self, bytes: u64) -> io::Result<()> {
        write_count(&self.file, RESERVED, bytes)
    }

    /// The room that cached pages must leave it.
    pub fn set_used(&self, bytes: u64) -> io::Result<()> {
        write_count(&self.file, USED, bytes)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        folder::remove(&self.path).ok();
    }
}

/// The sums of all living processes' claims.
#[derive(Default)]
pub(super) struct Claimed {
    pub reserved: u64,
    pub used: u64,
}

pub(super) fn claimed(folder: &Path) -> io::Result<Claimed> {
    let mut sums = Claimed::default();
    for entry in folder::entries(folder)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            continue;
        }
        let Some(file) = folder::unless_gone(system::retry_while_busy(|| File::open(entry.path())))? else { continue };
        match system::try_lock_shared(&file) {
            Ok(()) => drop(folder::remove(&entry.path())),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {
                // A read that overlaps its owner's write looks damaged.
                let read = |index| (0..3).find_map(|_| read_count(&file, index)).unwrap_or(0);
                sums.reserved = sums.reserved.saturating_add(read(RESERVED));
                sums.used = sums.used.saturating_add(read(USED));
            }
        }
    }
    Ok(sums)
}
