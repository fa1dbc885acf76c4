//! One model's pool of pages, with the memory and the files behind it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use outcore_memory::{Bytes, Key, KvWrite, PagePool, PageTable, Room, Slab, StateWrite, Storage};
use outcore_ops::layout::PAGE;
use outcore_ops::{Backend, Error, Fence, MemoryId, Move, Page, SlabId};

use super::slab_ahead::SlabAhead;
use super::spill::{PageReader, Spill};
use super::write_back::WriteBack;
use crate::disk_cache::PageTree;
use crate::notice::Notice;
use crate::runtime::{Buffers, IoPool, OwnedSlabs, Runtime};

pub(crate) struct KvCache {
    pub pool: PagePool,
    pub page_bytes: usize,
    /// It ends before the slabs and the file that it reads.
    write_back: Option<WriteBack>,
    /// Pages of checkpoints that will likely be discarded soon. They go to disk only if memory has no room for them.
    provisional: HashSet<Key>,
    spill: Spill,
    slabs: OwnedSlabs,
    slab_ahead: Option<SlabAhead>,
    /// The copies of [`Self::make_way`].
    in_flight: Option<Fence>,
    backend: Arc<dyn Backend>,
    io_pool: IoPool,
    /// The most pages that are read at once.
    readers: usize,
    /// A copy that the pool counts on has failed, so no page can be trusted any more.
    lost: bool,
}

/// What [`KvCache::fetch`] has found.
pub(crate) struct Fetched {
    pub pages: usize,
    /// Whether the disk cache seemed to have the next page, and had not.
    pub next_is_damaged: bool,
}

/// Carries out the pool's decisions. It gathers copies within memory, so that they go in one submission.
struct PageMover<'a> {
    backend: &'a Arc<dyn Backend>,
    slabs: &'a mut OwnedSlabs,
    slab_ahead: &'a mut Option<SlabAhead>,
    spill: &'a mut Spill,
    write_back: Option<&'a mut WriteBack>,
    provisional: &'a HashSet<Key>,
    page_bytes: usize,
    moves: Vec<Move>,
    lost: &'a mut bool,
}

impl PageMover<'_> {
    fn flush(&mut self) -> Result<(), Error> {
        let moves = std::mem::take(&mut self.moves);
        self.backend.copy(&moves).and_then(Fence::wait).inspect_err(|_| *self.lost = true)
    }

    fn read(&mut self, page: Page) -> Result<Vec<u8>, Error> {
        self.flush()?;
        let mut bytes = vec![0; self.page_bytes];
        self.spill.reader(self.backend.clone()).read(page, &mut bytes)?;
        Ok(bytes)
    }
}

impl Storage for PageMover<'_> {
    fn allocate(&mut self, slab: Slab) -> Result<(), Error> {
        let ahead = self.slab_ahead.take_if(|ahead| ahead.slab.memory == slab.memory);
        match ahead.and_then(|ahead| ahead.take(slab)) {
            Some(owned) => self.slabs.merge(owned),
            None => self.slabs.allocate(slab)?,
        }
        Ok(())
    }

    fn release(&mut self, id: SlabId) -> Result<(), Error> {
        self.flush().map(|()| self.slabs.release(|slab| slab.id == id))
    }

    fn copy(&mut self, from: Page, to: Page) -> Result<(), Error> {
        if let (Some(from), Some(to)) = (from.place_in_any_memory(), to.place_in_any_memory()) {
            self.moves.push(Move { from, to, bytes: self.page_bytes });
            return Ok(());
        }
        let bytes = self.read(from)?;
        match to {
            Page::Memory(place) | Page::Pageable(place) => self.backend.write(place, &bytes),
            Page::Disk(slot) => {
                // The file may take room from cached pages, which must then have been counted.
                self.write_back.iter_mut().for_each(|write_back| write_back.finish());
                self.spill.write(slot, &bytes)
            }
        }
    }

    /// A page that leaves memory before its turn on disk has come is written now, or it would be computed again.
    fn evicting(&mut self, key: &Key, page: Page) -> Result<(), Error> {
        let is_provisional = self.provisional.contains(key);
        if self.write_back.as_ref().is_some_and(|write_back| write_back.wants(key, is_provisional)) {
            let bytes = self.read(page)?;
            self.write_back.iter_mut().for_each(|write_back| write_back.rescue(key, &bytes, is_provisional));
        }
        Ok(())
    }
}

impl KvCache {
    /// It allocates nothing until the pool needs room.
    pub fn new(
        runtime: &Runtime,
        backend: Arc<dyn Backend>,
        pool: PagePool,
        page_bytes: usize,
        spill_pages: usize,
    ) -> Self {
        Self {
            pool,
            page_bytes,
            write_back: None,
            provisional: HashSet::new(),
            spill: Spill::new(runtime.disk_cache().cloned(), page_bytes, spill_pages),
            slabs: OwnedSlabs::new(backend.clone()),
            slab_ahead: None,
            in_flight: None,
            backend,
            io_pool: runtime.io_pool().clone(),
            readers: runtime.piece_buffers().count(),
            lost: false,
        }
    }

    /// From now on, sealed pages are looked for in this tree of the disk cache, and written to it.
    pub fn use_disk_cache(&mut self, tree: PageTree) {
        self.write_back = Some(WriteBack::new(tree, self.page_bytes));
    }

    pub fn has_disk_cache(&self) -> bool {
        self.write_back.is_some()
    }

    pub fn slab_bytes(&self, memory: MemoryId) -> Bytes {
        self.slabs.bytes(|slab| slab.memory == memory)
    }

    pub fn spilled_bytes(&self) -> Bytes {
        self.spill.bytes()
    }

    fn move_pages(
        &mut self,
        moves: impl FnOnce(&mut PagePool, &mut PageMover) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.finish_moves();
        self.check()?;
        self.write_back.iter().for_each(WriteBack::pause);
        let mut mover = PageMover {
            backend: &self.backend,
            slabs: &mut self.slabs,
            slab_ahead: &mut self.slab_ahead,
            spill: &mut self.spill,
            write_back: self.write_back.as_mut(),
            provisional: &self.provisional,
            page_bytes: self.page_bytes,
            moves: Vec::new(),
            lost: &mut self.lost,
        };
        // The pool counts on the copies that it has asked for, even if a later one failed.
        let result = moves(&mut self.pool, &mut mover);
        let result = mover.flush().and(result);
        if self.lost {
            self.lose_pages();
        }
        self.check().and(result)
    }

    fn check(&self) -> Result<(), Error> {
        if self.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    /// It serves until pages next move.
    pub fn reader(&mut self) -> Result<PageReader, Error> {
        self.finish_moves();
        self.check().map(|()| self.spill.reader(self.backend.clone()))
    }

    /// Makes the tables ready to be written to at these positions, with their pages as high up as they can be.
    pub fn prepare(&mut self, writes: &mut [KvWrite], states: &mut [StateWrite]) -> Result<(), Error> {
        self.move_pages(|pool, mover| {
            pool.prepare(writes, states, mover)?;
            writes.iter().try_for_each(|write| pool.promote(write.table, mover))
        })
    }

    /// Fails if `room` cannot take the pages that are held.
    pub fn check_fit(&self, room: Room) -> Result<(), Error> {
        let lacking = Error::OutOfMemory { memory: self.backend.memories().host, bytes: self.page_bytes };
        if self.pool.can_refit(room) { Ok(()) } else { Err(lacking) }
    }

    /// Moves pages until each memory is within `room`.
    pub fn refit(&mut self, room: Room) -> Result<(), Error> {
        self.pool.end_step();
        self.check_fit(room)?;
        self.spill.room = self.spill.room.max(room.disk);
        self.move_pages(|pool, mover| pool.refit(room, mover))?;
        self.spill.room = room.disk;
        self.slab_ahead.take_if(|ahead| Some(ahead.slab) != self.pool.upcoming_slab());
        Ok(())
    }

    /// Works toward a `reserve` of free frames. A driver takes no commands while it pins memory, so this is for a time
    /// when none are sent: beside a step that has been submitted whole, or while no request runs.
    pub fn build_reserve(&mut self, reserve: usize) -> Result<(), Error> {
        if self.slab_ahead.is_some() {
            self.move_pages(|pool, mover| pool.grow_early(mover))?;
        }
        self.allocate_ahead(reserve);
        Ok(())
    }

    /// Has the pool's next slab of RAM allocated in the background, if RAM is low on free frames or short of a `reserve`.
    pub fn allocate_ahead(&mut self, reserve: usize) {
        if self.slab_ahead.is_none() {
            let start = |slab| SlabAhead::start(slab, self.backend.clone(), &self.io_pool);
            self.slab_ahead = self.pool.announce_slab(reserve).map(start);
        }
    }

    /// Frees so many frames of VRAM beside the next step, which must have its pages already. Returns whether pages are on
    /// their way. Whatever next moves or reads a page waits for them.
    pub fn make_way(&mut self, frames: usize) -> Result<bool, Error> {
        if self.pool.unused_in_vram() >= frames {
            return Ok(false);
        }
        let mut moves = Vec::new();
        self.move_pages(|pool, mover| {
            pool.make_way(frames, mover).inspect(|()| moves = std::mem::take(&mut mover.moves))
        })?;
        if !moves.is_empty() {
            self.in_flight = Some(self.backend.copy(&moves).inspect_err(|_| self.lose_pages())?);
        }
        Ok(self.in_flight.is_some())
    }

    fn finish_moves(&mut self) {
        if self.in_flight.take().is_some_and(|fence| fence.wait().is_err()) {
            self.lose_pages();
        }
    }

    fn lose_pages(&mut self) {
        self.lost = true;
        self.write_back = None;
    }

    /// Leaves the cache only the slabs that its pool counts.
    pub fn free_slab_ahead(&mut self) {
        self.slab_ahead = None;
    }

    /// Gives an empty spill file's room back to the disk cache, and to other processes.
    pub fn close_empty_spill(&mut self) {
        if self.pool.spilled() > 0 {
            return;
        }
        self.pool.restart_spill();
        if self.spill.is_open() {
            self.write_back.iter_mut().for_each(WriteBack::finish);
            self.spill.close();
        }
    }

    /// Fills a table's pages from `source`, which is given an index and a buffer, and says whether it had that page.
    /// They must fit in memory together. Returns the index of the first that it had not.
    pub fn import(
        &mut self,
        table: &mut PageTable,
        pages: Range<usize>,
        source: impl Fn(usize, &mut [u8]) -> bool + Sync,
    ) -> Result<usize, Error> {
        self.prepare(&mut [KvWrite { table: &mut *table, positions: pages.start * PAGE..pages.end * PAGE }], &mut [])?;
        let threads = self.readers.min(pages.len());
        let buffers = Buffers::<Vec<u8>>::new(threads);
        let first_missing = AtomicUsize::new(pages.end);
        let fill = |index: usize, buffer: &mut Vec<u8>| {
            buffer.resize(self.page_bytes, 0);
            if first_missing.load(Ordering::Relaxed) < index || !source(index, buffer) {
                first_missing.fetch_min(index, Ordering::Relaxed);
                return Ok(());
            }
            self.backend.write(self.pool.page(table.pages()[index]).place().expect("it is to be written"), buffer)
        };
        self.io_pool.share(threads, pages, |index| buffers.with(|buffer| fill(index, buffer)), &mut || Ok(()))?;
        Ok(first_missing.into_inner())
    }

    /// Whether the pool or the disk cache has a page.
    pub fn has(&self, key: &Key) -> bool {
        self.pool.find(key).is_some() || self.write_back.as_ref().is_some_and(|write_back| write_back.tree().has(key))
    }

    /// Puts the pages with these keys in a table, from the index `first` on: those that the pool has, and at most
    /// `from_disk` that only the disk cache has.
    pub fn fetch(
        &mut self,
        table: &mut PageTable,
        first: usize,
        keys: &[Key],
        mut from_disk: usize,
    ) -> Result<Fetched, Error> {
        let mut done = 0;
        loop {
            while let Some(id) = keys.get(done).and_then(|key| self.pool.find(key)) {
                self.pool.put(table, first + done, id);
                done += 1;
            }
            let only_on_disk = |key: &&Key| self.pool.find(key).is_none() && self.has(key);
            let count = keys[done..].iter().take(from_disk).take_while(only_on_disk).count();
            let Some(tree) = self.write_back.as_ref().filter(|_| count > 0).map(|it| it.tree().clone()) else {
                return Ok(Fetched { pages: done, next_is_damaged: false });
            };
            let read = |index: usize, page: &mut [u8]| tree.read(&keys[index - first], page);
            let reached = self.import(table, first + done..first + done + count, read)? - first;
            (done..reached).for_each(|index| self.pool.seal(table, first + index, keys[index]));
            self.keep(first + done, &keys[done..reached]);
            if reached < done + count {
                return Ok(Fetched { pages: reached, next_is_damaged: true });
            }
            done = reached;
            from_disk -= count;
        }
    }

    /// The most pages of one sequence that the disk cache can keep.
    pub fn most_kept(&self) -> usize {
        self.write_back.as_ref().map_or(0, |write_back| write_back.tree().most_pages(self.spill.bytes()))
    }

    /// Has the disk cache keep the pages with these keys, which are a sequence's from the one at `first` on. The first
    /// of them will count as the last used, so that the end of a prompt goes before its start.
    pub fn keep(&mut self, first: usize, keys: &[Key]) {
        let kept = keys.iter().take(self.most_kept().saturating_sub(first));
        if let Some(write_back) = &mut self.write_back {
            write_back.backlog.extend(kept.rev().copied(), 4 * self.pool.counts().total);
        }
    }

    /// Comes before pages are sealed that may be [discarded](Self::discard). Those that are known already never are.
    pub fn add_provisional(&mut self, keys: &[Key]) {
        self.provisional.extend(keys.iter().filter(|key| self.pool.find(key).is_none()));
    }

    /// Makes provisional pages ordinary ones.
    pub fn confirm(&mut self, keys: &[Key]) {
        for key in keys.iter().filter(|key| self.provisional.remove(key)) {
            self.write_back.iter_mut().for_each(|write_back| write_back.confirm(key));
        }
    }

    /// Forgets a page, if it is still provisional.
    pub fn discard(&mut self, key: &Key) {
        if self.provisional.remove(key) {
            self.pool.discard(key);
            self.write_back.iter_mut().for_each(|write_back| write_back.discard(key));
        }
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.write_back.as_mut().map(|write_back| std::mem::take(&mut write_back.notices)).unwrap_or_default()
    }

    /// Has pages written to the disk cache in the background, until they next move.
    pub fn write_in_background(&mut self) {
        self.finish_moves();
        if let Some(write_back) = &mut self.write_back {
            write_back.resume(&self.io_pool, &self.pool, || self.spill.reader(self.backend.clone()));
        }
    }

    pub fn flush(&mut self, patience: Option<Duration>) {
        self.flush_while(patience, &mut || true);
    }

    /// See [`WriteBack::flush`].
    pub fn flush_while(&mut self, patience: Option<Duration>, go_on: &mut dyn FnMut() -> bool) {
        self.finish_moves();
        if let Some(write_back) = &mut self.write_back {
            write_back.flush(&self.pool, || self.spill.reader(self.backend.clone()), patience, go_on);
        }
    }
}
