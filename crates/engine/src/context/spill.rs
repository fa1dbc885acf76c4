//! The file for live history that memory has no room for. It has no name, so it ends with the process. As it
//! grows, cached pages give way to it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use outcore_ops::{Error, Page, SpillSlot, Writer};
use outcore_system as system;

use super::store;
use crate::{Bytes, workers};

/// So many reads at once keep a disk busy.
const READERS: usize = 8;

pub(crate) struct Spill {
    folder: PathBuf,
    page_bytes: usize,
    /// For the file and the cache together.
    budget: Bytes,
    file: Option<File>,
    bytes: Bytes,
}

impl Spill {
    pub fn new(folder: PathBuf, page_bytes: usize, budget: Bytes) -> Self {
        Self { folder, page_bytes, budget, file: None, bytes: Bytes::ZERO }
    }

    pub fn create(folder: &Path) -> io::Result<File> {
        std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// What it leaves of the budget.
    pub fn rest(&self) -> Bytes {
        self.budget.saturating_sub(self.bytes)
    }

    pub fn write(&mut self, slot: SpillSlot, page: &[u8]) -> Result<(), Error> {
        let end = Bytes(self.start(slot) + page.len() as u64);
        if end > self.bytes {
            store::trim(&self.folder, self.budget.saturating_sub(end)).map_err(|cause| self.failed(cause))?;
            self.bytes = end;
        }
        if self.file.is_none() {
            self.file = Some(Self::create(&self.folder).map_err(|cause| self.failed(cause))?);
        }
        system::write_at(self.file(), self.start(slot), page).map_err(|cause| self.failed(cause))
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
        self.file.as_ref().expect("a page is written before it is read")
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Spill { folder: self.folder.clone(), cause }
    }
}
