//! The pages of all sequences, in every tier: the pool, the memory behind it, the spill file and the cache on disk.

mod backlog;
mod claims;
mod eviction;
mod folder;
mod identity;
mod ledger;
mod owner;
mod spill;
pub mod store;
mod tables;
mod weights;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use outcore_memory::{Key, PagePool, PageTable, Room, Storage};
use outcore_ops::layout::PAGE;
use outcore_ops::{Backend, Error, Move, Page, SlabId, Tier, Writer};

use self::backlog::{Backlog, Obstacle, Written};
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
    backlog: Backlog,
    /// A copy that the pool counts on has failed, so no page can be trusted any more.
    lost: bool,
    threads: usize,
}

/// Gathers copies within memory, so that they go in one submission.
struct Mover<'a> {
    backend: &'a mut dyn Backend,
    spill: &'a mut Spill,
    store: Option<&'a Store>,
    backlog: &'a mut Backlog,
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

    fn evicting(&mut self, key: &Key, page: Page) -> Result<(), Error> {
        let Some(store) = self.store.filter(|store| self.backlog.wants(key) && !store.has(key)) else { return Ok(()) };
        self.flush()?;
        let mut buffer = vec![0; self.bytes];
        self.spill.read_page(&*self.backend.writer(), page, &mut buffer)?;
        self.backlog.rescue(store, key, &buffer);
        Ok(())
    }
}

impl Context {
    pub fn new(plan: &Plan, options: &Options, page_bytes: usize) -> Self {
        Self {
            pool: plan.layout.pool(),
            spill: Spill::new(
                options.cache_dir.clone().unwrap_or_default(),
                page_bytes,
                plan.budgets.disk,
                plan.layout.room.disk,
            ),
            page_bytes,
            store: None,
            backlog: Backlog::default(),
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
        let Self { spill, store, backlog, lost, .. } = self;
        let mut mover =
            Mover { backend, spill, store: store.as_ref(), backlog, bytes: self.page_bytes, moves: Vec::new(), lost };
        // The pool counts on the copies that it has asked for, even if a later one failed.
        let result = moves(&mut self.pool, &mut mover);
        let result = mover.flush().and(result);
        if self.lost {
            self.store = None;
            self.backlog = Backlog::default();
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
        self.spill.room = self.spill.room.max(room.disk);
        self.moving(backend, |pool, mover| pool.refit(room, mover))?;
        self.spill.room = room.disk;
        Ok(())
    }

    /// Gives an empty spill file's room back to the cache, and to other processes.
    pub fn close_empty_spill(&mut self) {
        if self.pool.spilled() == 0 {
            self.pool.restart_spill();
            self.spill.close();
        }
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

    /// The most pages of one sequence that the store can keep.
    pub fn most_kept(&self) -> usize {
        self.store.as_ref().map_or(0, |store| store.most_pages(self.spill.bytes()))
    }

    /// Has the store keep the pages with these keys, which are a sequence's from the one at `first` on. The first
    /// of them will count as the last used, so that the end of a prompt goes before its start.
    pub fn keep(&mut self, first: usize, keys: &[Key]) {
        let kept = keys.iter().take(self.most_kept().saturating_sub(first));
        self.backlog.extend(kept.rev().copied(), 4 * self.pool.counts().total);
    }

    /// Comes before pages are sealed that may be [discarded](Self::discard). Those that are known already never are.
    pub fn add_provisional(&mut self, keys: &[Key]) {
        keys.iter().filter(|key| self.pool.find(key).is_none()).for_each(|&key| self.backlog.add_provisional(key));
    }

    /// Makes provisional pages ordinary ones.
    pub fn confirm(&mut self, keys: &[Key]) {
        for key in keys {
            self.backlog.take_provisional(key);
        }
    }

    /// Forgets a page, if it is still provisional.
    pub fn discard(&mut self, key: &Key) {
        let Some(provisional) = self.backlog.take_provisional(key) else { return };
        self.pool.discard(key);
        self.store.iter().filter(|_| provisional.on_disk).for_each(|store| store.remove(key));
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.backlog.notices)
    }

    /// Does `work`, during which no page moves, while a thread writes pages to the store.
    pub fn saving_beside<'a, T>(
        &mut self,
        backend: &'a mut dyn Backend,
        work: impl FnOnce(&'a mut dyn Backend, &Spill) -> T,
    ) -> T {
        if self.backlog.is_empty() {
            return work(backend, &self.spill);
        }
        let writer = backend.writer();
        let ended = AtomicBool::new(false);
        let mut written = Written::default();
        let result = thread::scope(|scope| {
            let save = || written = self.save(&*writer, Duration::ZERO, &ended);
            // Without a thread the pages wait for a later step.
            thread::Builder::new().spawn_scoped(scope, save).ok();
            let result = work(backend, &self.spill);
            ended.store(true, Ordering::Relaxed);
            result
        });
        self.record(written);
        result
    }

    /// Writes all pages that wait for it, unless another process keeps the cache locked for longer than `patience`, or
    /// than a request can wait. They then go on waiting.
    pub fn flush(&mut self, backend: &mut dyn Backend, patience: Option<Duration>) {
        let patience = patience.unwrap_or(self.backlog.patience());
        let mut blocked = false;
        while !self.backlog.is_empty() && !blocked {
            let written = self.save(&*backend.writer(), patience, &AtomicBool::new(false));
            blocked = written.obstacle.is_some();
            self.record(written);
        }
    }

    fn save(&self, writer: &dyn Writer, patience: Duration, ended: &AtomicBool) -> Written {
        let store = self.store.as_ref().expect("only a store has pages waiting");
        let mut buffer = Vec::new();
        let mut pages = 0;
        for key in self.backlog.keys().take(SAVES_A_STEP).take_while(|_| !ended.load(Ordering::Relaxed)) {
            if !store.touch(key)
                && let Some(id) = self.pool.find(key)
            {
                buffer.resize(self.page_bytes, 0);
                let read = self.spill.read_page(writer, self.pool.page(id), &mut buffer);
                let read = read.map_err(|error| Obstacle::Failed(std::io::Error::other(error)));
                if let Err(obstacle) = read.and_then(|()| backlog::write(store, key, &buffer, patience)) {
                    return Written { pages, obstacle: Some(obstacle) };
                }
            }
            pages += 1;
        }
        Written { pages, obstacle: None }
    }

    fn record(&mut self, written: Written) {
        self.backlog.record(self.store.as_ref().expect("only a store has pages waiting"), written);
    }
}
