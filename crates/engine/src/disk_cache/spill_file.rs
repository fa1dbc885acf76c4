//! The file for live KV that memory has no room for. Nothing else can open it, and it ends with the process.
//!
//! Before its first page it reserves all that the plan may spill, so that processes under one quota never each hold a
//! part of what they need. Cached pages give way only as it grows.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use outcore_memory::Bytes;

use super::claims::{Claim, claimed};
use super::eviction::evict;
use super::folder;
use super::quota::{self, Quota, low_water};

pub(crate) struct SpillFile {
    /// It closes before its claim ends.
    pub file: Arc<File>,
    claim: Claim,
    folder: PathBuf,
    /// For all processes' spill files and the cache together.
    budget: u64,
    reserved: u64,
    bytes: u64,
    /// The last eviction, if another process had the cache's lock, so that its count could not be lowered.
    uncounted: Option<Uncounted>,
}

#[derive(Clone, Copy)]
struct Uncounted {
    count: u64,
    left: u64,
}

impl SpillFile {
    pub(super) fn create(cache_dir: &Path, Bytes(budget): Bytes) -> io::Result<Self> {
        let folder = folder::under(cache_dir);
        let claim = Claim::new(&folder)?;
        let file = Arc::new(outcore_system::unnamed_file(cache_dir)?);
        Ok(Self { file, claim, folder, budget, reserved: 0, bytes: 0, uncounted: None })
    }

    pub fn bytes(&self) -> Bytes {
        Bytes(self.bytes)
    }

    /// Gets the right to be `length` bytes long, of the `planned` bytes that it may come to. It fails with
    /// [`ErrorKind::WouldBlock`] while other processes have the quota.
    pub fn extend_to(&mut self, length: u64, planned: u64) -> io::Result<()> {
        if length > self.reserved {
            self.reserve(length.max(planned))?;
        }
        if length > self.bytes { self.grow(length) } else { Ok(()) }
    }

    fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        self.claim.set_reserved(bytes)?;
        let sum = claimed(&self.folder).map(|claimed| claimed.reserved);
        if sum.as_ref().is_ok_and(|&sum| sum <= self.budget.max(bytes)) {
            self.reserved = bytes;
            return Ok(());
        }
        self.claim.set_reserved(self.reserved).and(sum)?;
        Err(io::Error::new(ErrorKind::WouldBlock, "other processes' spilled context has the room that --disk allows"))
    }

    /// Evicts the cached pages that are in the way, and waits for no lock.
    fn grow(&mut self, bytes: u64) -> io::Result<()> {
        self.claim.set_used(bytes)?;
        let room = self.budget.saturating_sub(claimed(&self.folder)?.used);
        let count = quota::count(&self.folder);
        if self.uncounted.filter(|it| it.count == count).map_or(count, |it| it.left) > room {
            self.uncounted = match Quota::lock(&self.folder, Duration::ZERO)? {
                Some(lock) => lock.recount(low_water(room)).map(|_| None)?,
                None => Some(Uncounted { count, left: evict(&self.folder, low_water(room))? }),
            };
        }
        self.bytes = bytes;
        Ok(())
    }
}
