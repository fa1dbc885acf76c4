//! The pages of all sequences, in every tier: the pool, the memory behind it, the spill file and the cache on disk.

mod identity;
mod owner;
mod spill;
pub mod store;
mod tables;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use outcore_memory::{Key, PagePool, PageTable, Room, Storage};
use outcore_ops::layout::PAGE;
use outcore_ops::{Backend, Error, Move, Page, SlabId, Tier, Writer};

pub(crate) use self::identity::Identity;
pub use self::owner::CacheOwner;
pub(crate) use self::spill::Spill;
use self::store::Store;
pub(crate) use self::tables::{Pages, Tables};
use crate::loader::MAX_THREADS;
use crate::{Bytes, Notice, Options, Plan, workers};

/// The most pages that one step looks at for the cache on disk.
const SAVES_A_STEP: usize = 4096;

/// The RAM for pages on their way: one for each thread that reads, one for the cache's writer and one for the spill.
pub(crate) fn buffer_bytes(threads: usize, page_bytes: usize) -> Bytes {
    Bytes::of((threads.min(MAX_THREADS) + 2) * page_bytes)
}

pub(crate) struct Context {
    pub pool: PagePool,
    pub spill: Spill,
    pub page_bytes: usize,
    pub store: Option<Store>,
    /// Sealed pages that the store should have, and count as just used. Those that leave the pool first are dropped.
    unsaved: VecDeque<Key>,
    store_failed: bool,
    /// A copy that the pool counts on has failed, so no page can be trusted any more.
    lost: bool,
    threads: usize,
}

/// Gathers copies within memory, so that they go in one submission.
struct Mover<'a> {
    backend: &'a mut dyn Backend,
    spill: &'a mut Spill,
    bytes: usize,
    moves: Vec<Move>,
    lost: &'a mut bool,
}

impl Mover<'_> {
    fn flush(&mut self) -> Result<(), Error> {
        if self.moves.is_empty() {
            return Ok(());
        }
        let moves = std::mem::take(&mut self.moves);
        self.backend.start_moves(&moves).and_then(|()| self.backend.start_moves(&[])).inspect_err(|_| *self.lost = true)
    }
}

impl Storage for Mover<'_> {
    fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error> {
        self.backend.allocate(slab, tier, bytes)
    }

    fn release(&mut self, slab: SlabId) -> Result<(), Error> {
        self.flush().map(|()| self.backend.release(slab))
    }

    fn copy(&mut self, from: Page, to: Page) -> Result<(), Error> {
        if let (Page::Memory(from), Page::Memory(to)) = (from, to) {
            self.moves.push(Move { from, to, bytes: self.bytes });
            return Ok(());
        }
        self.flush()?;
        let (writer, mut buffer) = (self.backend.writer(), vec![0; self.bytes]);
        self.spill.read_page(&*writer, from, &mut buffer)?;
        match to {
            Page::Memory(place) => writer.write(place, &buffer),
            Page::Disk(slot) => self.spill.write(slot, &buffer),
        }
    }
}

impl Context {
    pub fn new(plan: &Plan, options: &Options, page_bytes: usize) -> Self {
        Self {
            pool: plan.layout.pool(),
            spill: Spill::new(options.cache_dir.clone().unwrap_or_default(), page_bytes, plan.budgets.disk),
            page_bytes,
            store: None,
            unsaved: VecDeque::new(),
            store_failed: false,
            lost: false,
            threads: options.threads().min(MAX_THREADS),
        }
    }

    fn moving(
        &mut self,
        backend: &mut dyn Backend,
        moves: impl FnOnce(&mut PagePool, &mut Mover) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.check()?;
        let (spill, lost) = (&mut self.spill, &mut self.lost);
        let mut mover = Mover { backend, spill, bytes: self.page_bytes, moves: Vec::new(), lost };
        // The pool counts on the copies that it has asked for, even if a later one failed.
        let result = moves(&mut self.pool, &mut mover);
        let result = mover.flush().and(result);
        if self.lost {
            (self.store, self.unsaved) = Default::default();
        }
        self.check().and(result)
    }

    /// Comes before a page is read.
    pub fn check(&self) -> Result<(), Error> {
        if self.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    /// Makes the tables ready to be written to at these positions, with their pages as high up as they can be.
    pub fn prepare(
        &mut self,
        backend: &mut dyn Backend,
        writes: &mut [(&mut PageTable, Range<usize>)],
        states: &mut [(&mut PageTable, Vec<usize>)],
    ) -> Result<(), Error> {
        self.moving(backend, |pool, mover| {
            pool.prepare(writes, states, mover)?;
            writes.iter().try_for_each(|(table, _)| pool.promote(table, mover))
        })
    }

    pub fn refit(&mut self, backend: &mut dyn Backend, room: Room) -> Result<(), Error> {
        self.pool.end_step();
        if !self.pool.can_refit(room) {
            return Err(Error::OutOfMemory { tier: Tier::Ram, bytes: self.page_bytes });
        }
        self.moving(backend, |pool, mover| pool.refit(room, mover))
    }

    /// Fills a table's pages from `source`, which is given an index and a buffer, and says whether it had that page.
    /// They must fit in memory together. Returns the index of the first that it had not.
    pub fn import(
        &mut self,
        backend: &mut dyn Backend,
        table: &mut PageTable,
        pages: Range<usize>,
        source: impl Fn(usize, &mut [u8]) -> bool + Sync,
    ) -> Result<usize, Error> {
        self.prepare(backend, &mut [(&mut *table, pages.start * PAGE..pages.end * PAGE)], &mut [])?;
        let (writer, mut states) = (backend.writer(), vec![(Vec::new(), pages.end); self.threads.min(pages.len())]);
        let fill = |(buffer, missing): &mut (Vec<u8>, usize), index: usize| {
            buffer.resize(self.page_bytes, 0);
            if *missing < index || !source(index, buffer) {
                *missing = index.min(*missing);
                return Ok(());
            }
            writer.write(self.pool.page(table.pages()[index]).place().expect("it is to be written"), buffer)
        };
        workers::share(&mut states, pages.clone(), fill, &mut || Ok(()))?;
        Ok(states.iter().map(|&(_, missing)| missing).fold(pages.end, usize::min))
    }

    /// Whether the pool or the store has a page.
    pub fn has(&self, key: &Key) -> bool {
        self.pool.find(key).is_some() || self.store.as_ref().is_some_and(|store| store.has(key))
    }

    /// Puts the pages with these keys in a table, from the index `first` on: those that the pool has, and at most
    /// `from_disk` that only the store has. Returns how many it has put, and whether the next was damaged.
    pub fn fetch(
        &mut self,
        backend: &mut dyn Backend,
        table: &mut PageTable,
        (first, keys): (usize, &[Key]),
        mut from_disk: usize,
    ) -> Result<(usize, bool), Error> {
        let mut done = 0;
        loop {
            while let Some(id) = keys.get(done).and_then(|key| self.pool.find(key)) {
                self.pool.put(table, first + done, id);
                done += 1;
            }
            let only_on_disk = |key: &&Key| self.pool.find(key).is_none() && self.has(key);
            let count = keys[done..].iter().take(from_disk).take_while(only_on_disk).count();
            let Some(store) = self.store.clone().filter(|_| count > 0) else { return Ok((done, false)) };
            let read = |index: usize, page: &mut [u8]| store.read(&keys[index - first], page);
            let reached = self.import(backend, table, first + done..first + done + count, read)? - first;
            (done..reached).for_each(|index| self.pool.seal(table, first + index, keys[index]));
            self.keep(first + done, &keys[done..reached]);
            if reached < done + count {
                return Ok((reached, true));
            }
            (done, from_disk) = (reached, from_disk - count);
        }
    }

    /// Has the store keep the pages with these keys, which are a sequence's from the one at `first` on. The first
    /// of them will count as the last used, so that the end of a prompt goes before its start.
    pub fn keep(&mut self, first: usize, keys: &[Key]) {
        let Some(store) = &self.store else { return };
        self.unsaved.extend(keys.iter().take(store.most_pages(self.spill.rest()).saturating_sub(first)).rev());
        self.unsaved.drain(..self.unsaved.len().saturating_sub(4 * self.pool.counts().total));
    }

    /// Does `work`, during which no page moves, while a thread writes pages to the store.
    pub fn saving_beside<'a, T>(
        &mut self,
        backend: &'a mut dyn Backend,
        notices: &mut Vec<Notice>,
        work: impl FnOnce(&'a mut dyn Backend, &Spill) -> T,
    ) -> T {
        if self.unsaved.is_empty() {
            return work(backend, &self.spill);
        }
        let (writer, ended, mut saved) = (backend.writer(), AtomicBool::new(false), (0, Ok(())));
        let result = thread::scope(|scope| {
            let save = || saved = self.save(&*writer, Some(&ended));
            // Without a thread the pages wait for a later step.
            thread::Builder::new().spawn_scoped(scope, save).ok();
            let result = work(backend, &self.spill);
            ended.store(true, Ordering::Relaxed);
            result
        });
        self.note(saved, notices);
        result
    }

    /// Writes all pages that wait for it.
    pub fn flush(&mut self, backend: &mut dyn Backend, notices: &mut Vec<Notice>) {
        while !self.unsaved.is_empty() {
            let saved = self.save(&*backend.writer(), None);
            self.note(saved, notices);
        }
    }

    /// Returns how many of the waiting pages it has dealt with. It waits for other processes only if it has no end.
    fn save(&self, writer: &dyn Writer, ended: Option<&AtomicBool>) -> (usize, std::io::Result<()>) {
        let store = self.store.as_ref().expect("only a store has pages waiting");
        let (mut buffer, mut count) = (Vec::new(), 0);
        let goes_on = |_: &_| ended.is_none_or(|ended| !ended.load(Ordering::Relaxed));
        for key in self.unsaved.iter().take(SAVES_A_STEP).take_while(goes_on) {
            if let Some(id) = self.pool.find(key).filter(|_| !store.touch(key)) {
                buffer.resize(self.page_bytes, 0);
                let read = self.spill.read_page(writer, self.pool.page(id), &mut buffer).map_err(std::io::Error::other);
                match read.and_then(|()| store.write(key, &buffer, self.spill.rest(), ended.is_none())) {
                    Ok(true) => {}
                    written => return (count, written.map(drop)),
                }
            }
            count += 1;
        }
        (count, Ok(()))
    }

    fn note(&mut self, (count, result): (usize, std::io::Result<()>), notices: &mut Vec<Notice>) {
        self.unsaved.drain(..count);
        let (Err(cause), Some(store)) = (result, &self.store) else { return };
        self.unsaved.clear();
        if !std::mem::replace(&mut self.store_failed, true) {
            notices.push(Notice::ContextNotKept { folder: store.folder().into(), cause: cause.to_string() });
        }
    }
}
