//! The file for live history that memory has no room for. It has no name, so it ends with the process.
//!
//! Before its first page it reserves all that the plan may spill, so that processes under one quota never each hold a
//! part of what they need. Cached pages give way only as it grows. Once it is empty, it gives everything back.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outcore_ops::{Error, Page, SpillSlot, Writer};
use outcore_system as system;

use super::claims::{Claim, claimed};
use super::eviction::evict;
use super::folder;
use super::ledger::{self, Ledger, low_water};
use crate::{Bytes, workers};

/// So many reads at once keep a disk busy.
const READERS: usize = 8;

pub(crate) struct Spill {
    cache_dir: PathBuf,
    page_bytes: usize,
    /// For all processes' spill files and the cache together.
    budget: Bytes,
    /// The pages that the plan may put here.
    pub(super) room: usize,
    open: Option<SpillFile>,
}

struct SpillFile {
    /// It closes before its claim ends.
    file: File,
    claim: Claim,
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
    fn create(cache_dir: &Path) -> io::Result<Self> {
        let claim = Claim::new(&folder::under(cache_dir))?;
        Ok(Self { file: tempfile::tempfile_in(cache_dir)?, claim, reserved: 0, bytes: 0, uncounted: None })
    }

    fn reserve(&mut self, bytes: u64, folder: &Path, budget: u64) -> io::Result<()> {
        self.claim.set_reserved(bytes)?;
        let sum = claimed(folder).map(|claimed| claimed.reserved);
        if sum.as_ref().is_ok_and(|&sum| sum <= budget.max(bytes)) {
            self.reserved = bytes;
            return Ok(());
        }
        self.claim.set_reserved(self.reserved).and(sum)?;
        Err(io::Error::new(ErrorKind::WouldBlock, "other processes' spilled context has the room that --disk allows"))
    }

    /// Evicts the cached pages that are in the way, and waits for no lock.
    fn grow(&mut self, bytes: u64, folder: &Path, budget: u64) -> io::Result<()> {
        self.claim.set_used(bytes)?;
        let quota = budget.saturating_sub(claimed(folder)?.used);
        let count = ledger::count(folder);
        if self.uncounted.filter(|it| it.count == count).map_or(count, |it| it.left) > quota {
            self.uncounted = match Ledger::lock(folder, Duration::ZERO)? {
                Some(ledger) => ledger.recount(low_water(quota)).map(|_| None)?,
                None => Some(Uncounted { count, left: evict(folder, low_water(quota))? }),
            };
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Spill {
    pub fn new(cache_dir: PathBuf, page_bytes: usize, budget: Bytes, room: usize) -> Self {
        Self { cache_dir, page_bytes, budget, room, open: None }
    }

    /// Tries whether a spill file can be made.
    pub fn probe(cache_dir: &Path) -> io::Result<()> {
        SpillFile::create(cache_dir).map(drop)
    }

    /// Whether an error says that other processes have the quota for now. No page has been lost.
    pub fn is_crowded_out(error: &Error) -> bool {
        matches!(error, Error::Spill { cause, .. } if cause.kind() == ErrorKind::WouldBlock)
    }

    pub fn bytes(&self) -> Bytes {
        Bytes(self.open.as_ref().map_or(0, |open| open.bytes))
    }

    /// Gives up the file, with its pages.
    pub(super) fn close(&mut self) {
        self.open = None;
    }

    pub fn write(&mut self, slot: SpillSlot, page: &[u8]) -> Result<(), Error> {
        let start = self.start(slot);
        let written = self.reach(start + page.len() as u64).and_then(|file| system::write_at(file, start, page));
        written.map_err(|cause| self.failed(cause))
    }

    /// The file, with the right to be so long.
    fn reach(&mut self, end: u64) -> io::Result<&File> {
        let open = match self.open.take() {
            Some(open) => self.open.insert(open),
            None => self.open.insert(SpillFile::create(&self.cache_dir)?),
        };
        let folder = folder::under(&self.cache_dir);
        if end > open.reserved {
            open.reserve(end.max((self.room * self.page_bytes) as u64), &folder, self.budget.0)?;
        }
        if end > open.bytes {
            open.grow(end, &folder, self.budget.0)?;
        }
        Ok(&open.file)
    }

    /// Reads a page from whichever tier has it.
    pub fn read_page(&self, memory: &dyn Writer, page: Page, out: &mut [u8]) -> Result<(), Error> {
        match page {
            Page::Memory(place) => memory.read(place, out),
            Page::Disk(slot) => self.read(slot, 0, out),
        }
    }

    /// Reads the same part of many pages.
    pub fn read_parts(&self, offset: usize, parts: Vec<(SpillSlot, &mut [u8])>) -> Result<(), Error> {
        let threads = &mut [(); READERS][..parts.len().div_ceil(READERS).clamp(1, READERS)];
        workers::share(threads, parts.into_iter(), |(), (slot, out)| self.read(slot, offset, out), &mut || Ok(()))
    }

    fn read(&self, slot: SpillSlot, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        system::read_at(self.file(), self.start(slot) + offset as u64, out).map_err(|cause| self.failed(cause))
    }

    fn start(&self, SpillSlot(slot): SpillSlot) -> u64 {
        u64::from(slot) * self.page_bytes as u64
    }

    fn file(&self) -> &File {
        &self.open.as_ref().expect("a page is written before it is read").file
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Spill { folder: self.cache_dir.clone(), cause }
    }
}
