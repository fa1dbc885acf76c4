//! Live pages that memory has no room for. Their file is made for the first, and given up with the last.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use outcore_memory::Bytes;
use outcore_ops::{Backend, Error, Page, SpillSlot};
use outcore_system as system;

use crate::disk_cache::{DiskCache, SpillFile};
use crate::runtime::{DISK_QUEUE, IoPool};

const HAS_FOLDER: &str = "only a plan with a disk cache spills";

/// Whether an error says that other processes' spill files have the quota for now. No page has been lost.
pub(crate) fn is_crowded_out(error: &crate::error::Error) -> bool {
    matches!(error, crate::error::Error::Backend(Error::Spill { cause, .. }) if cause.kind() == ErrorKind::WouldBlock)
}

pub(super) struct Spill {
    disk_cache: Option<DiskCache>,
    page_bytes: usize,
    /// The pages that the plan may put here.
    pub room: usize,
    file: Option<SpillFile>,
}

impl Spill {
    pub fn new(disk_cache: Option<DiskCache>, page_bytes: usize, room: usize) -> Self {
        Self { disk_cache, page_bytes, room, file: None }
    }

    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    pub fn bytes(&self) -> Bytes {
        self.file.as_ref().map_or(Bytes::ZERO, SpillFile::bytes)
    }

    /// Gives up the file, with its pages.
    pub fn close(&mut self) {
        self.file = None;
    }

    pub fn write(&mut self, slot: SpillSlot, page: &[u8]) -> Result<(), Error> {
        self.try_write(slot, page)
            .map_err(|cause| failed(self.disk_cache.as_ref().expect(HAS_FOLDER).cache_dir(), cause))
    }

    fn try_write(&mut self, SpillSlot(slot): SpillSlot, page: &[u8]) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => self.file.insert(file),
            None => self.file.insert(self.disk_cache.as_ref().expect(HAS_FOLDER).spill_file()?),
        };
        let start = u64::from(slot) * self.page_bytes as u64;
        file.extend_to(start + page.len() as u64, (self.room * self.page_bytes) as u64)?;
        system::write_at(&file.file, start, page)
    }

    pub fn reader(&self, memory: Arc<dyn Backend>) -> PageReader {
        let spilled = |(file, cache): (&SpillFile, &DiskCache)| (file.file.clone(), cache.cache_dir().into());
        PageReader {
            memory,
            page_bytes: self.page_bytes,
            spilled: self.file.as_ref().zip(self.disk_cache.as_ref()).map(spilled),
        }
    }
}

/// Reads pages wherever they are, on any thread, for as long as none moves.
pub(crate) struct PageReader {
    memory: Arc<dyn Backend>,
    page_bytes: usize,
    /// The spill file, and the folder that its errors name.
    spilled: Option<(Arc<File>, Box<Path>)>,
}

impl PageReader {
    pub fn read(&self, page: Page, out: &mut [u8]) -> Result<(), Error> {
        self.read_part(page, 0, out)
    }

    /// Reads the same part of many pages.
    pub fn read_parts(&self, io_pool: &IoPool, offset: usize, parts: Vec<(Page, &mut [u8])>) -> Result<(), Error> {
        let threads = parts.len().div_ceil(DISK_QUEUE).min(DISK_QUEUE);
        io_pool.share(threads, parts.into_iter(), |(page, out)| self.read_part(page, offset, out), &mut || Ok(()))
    }

    fn read_part(&self, page: Page, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        match page {
            Page::Memory(place) | Page::Pageable(place) => self.memory.read(place.after(offset), out),
            Page::Disk(slot) => self.read_spilled(slot, offset, out),
        }
    }

    fn read_spilled(&self, SpillSlot(slot): SpillSlot, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        let (file, folder) = self.spilled.as_ref().expect("a page is written before it is read");
        let start = u64::from(slot) * self.page_bytes as u64 + offset as u64;
        system::read_at(file, start, out).map_err(|cause| failed(folder, cause))
    }
}

fn failed(folder: &Path, cause: io::Error) -> Error {
    Error::Spill { folder: folder.into(), cause }
}
