//! The file for live history that memory has no room for. It has no name, so it ends with the process.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use outcore_ops::{Error, Page, SpillSlot, Writer};

use crate::{Bytes, system, workers};

/// So many reads at once keep a disk busy.
const READERS: usize = 8;

pub(crate) struct Spill {
    folder: PathBuf,
    page_bytes: usize,
    file: Option<File>,
    bytes: Bytes,
}

impl Spill {
    pub fn new(folder: PathBuf, page_bytes: usize) -> Self {
        Self { folder, page_bytes, file: None, bytes: Bytes::ZERO }
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Takes the disk's blocks now, so that no later write finds it full.
    pub fn reserve(&mut self, bytes: Bytes) -> Result<(), Error> {
        if bytes <= self.bytes {
            return Ok(());
        }
        if self.file.is_none() {
            let made = std::fs::create_dir_all(&self.folder).and_then(|()| tempfile::tempfile_in(&self.folder));
            self.file = Some(made.map_err(|cause| self.failed(cause))?);
        }
        system::reserve(self.file(), bytes).map_err(|cause| self.failed(cause))?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn write(&self, slot: SpillSlot, page: &[u8]) -> Result<(), Error> {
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
        self.file.as_ref().expect("a layout that spills has reserved its file")
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Spill { folder: self.folder.clone(), cause }
    }
}
