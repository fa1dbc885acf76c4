//! KV pages: who holds them, what is promised, and the prefix tree that finds them again.
//!
//! A full page is *sealed* under a [`Key`] that stands for all tokens up to its end, and never changes again. The
//! tree is the map of those keys, so a page's parent is implicit. A sealed page that nobody holds stays *cached* until
//! its room is wanted. A table that is to write to a sealed or shared page gets a copy first.
//!
//! A table's first pages are *pinned*: each counts once against the pool, however many tables pin it. The rest lie in
//! the table's *reservation*, which counts whole, used or not. So a table can always grow to the end of that.
//! Both are terms of accounting: a pinned page may still move between memories.
//!
//! `levels` has the frames that pages live in, `moves` moves pages between them, and `eviction` chooses which make way.

mod eviction;
mod key;
mod levels;
mod moves;

use std::collections::HashMap;

use outcore_ops::{Error, Page, Tier};

use self::eviction::EvictionRank;
pub use self::key::Key;
use self::levels::{Frame, Levels};
pub use self::levels::{PageSlabs, Room, Storage};
pub use self::moves::{KvWrite, StateWrite};
use crate::{Bytes, Slab};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(u32);

/// One sequence's pages, in order. They go back to the pool through [`PagePool::release`].
#[derive(Debug, Default)]
pub struct PageTable {
    pages: Vec<PageId>,
    pinned: usize,
    reserved: usize,
}

impl PageTable {
    /// What to ask [`PagePool::assign_all`] for.
    pub fn wanted(pages: Vec<PageId>, pinned: usize, reserved: usize) -> Self {
        assert!(pinned <= pages.len() && pages.len() <= pinned + reserved);
        Self { pages, pinned, reserved }
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The pages that the table can grow to.
    pub fn room(&self) -> usize {
        self.pinned + self.reserved
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this needs {needed} more pages of context, and {free} of the pool's {total} are free\n  \
     release a sequence or a prefix, or make a larger pool"
)]
pub struct PoolFull {
    pub needed: usize,
    pub free: usize,
    pub total: usize,
}

/// A page holds 16 positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    pub total: usize,
    /// Neither held nor reserved. Cached pages count as free.
    pub free: usize,
    /// Held by more than one sequence or prefix.
    pub shared: usize,
    /// Held by none, and kept in case their tokens come again.
    pub cached: usize,
}

#[derive(Debug)]
struct PageEntry {
    frame: Frame,
    key: Option<Key>,
    /// How many tables have the page, and how many of those pin it.
    holders: u32,
    pins: u32,
    /// The page's index in its tables.
    depth: usize,
    /// The last step that used the page.
    last_used: u64,
    /// The last round of moves that must leave the page in memory.
    locked_round: u64,
}

#[derive(Debug)]
pub struct PagePool {
    levels: Levels,
    total: usize,
    /// Pinned pages, and all reservations.
    promised: usize,
    /// The pages by id. The entries of `unused_ids` mean nothing.
    entries: Vec<PageEntry>,
    unused_ids: Vec<PageId>,
    tree: HashMap<Key, PageId>,
    /// How many pages have more than one holder.
    shared: usize,
    step: u64,
    round: u64,
    /// How many pages this step has used.
    touched: usize,
}

impl PagePool {
    /// `room` must hold the pages that are held. If any are on disk, it needs one more, and memory for all that
    /// one step writes to.
    pub fn new(slabs: PageSlabs, total: usize, room: Room) -> Self {
        Self {
            levels: Levels::new(slabs, room),
            total,
            promised: 0,
            entries: Vec::new(),
            unused_ids: Vec::new(),
            tree: HashMap::new(),
            shared: 0,
            step: 1,
            round: 0,
            touched: 0,
        }
    }

    pub fn counts(&self) -> PageCounts {
        let cached = self.levels.cached_pages();
        PageCounts { total: self.total, free: self.total - self.promised, shared: self.shared, cached }
    }

    /// The pages that tables have.
    pub fn held(&self) -> usize {
        self.entries.len() - self.unused_ids.len() - self.levels.cached_pages()
    }

    /// The room that memory has for cached pages.
    pub fn spare(&self) -> usize {
        self.levels.room_in_memory().saturating_sub(self.held())
    }

    /// The frames that have been allocated in the RAM that kernels can address.
    pub fn frames_in_host(&self) -> usize {
        self.levels.frames_in_host()
    }

    /// The pages in the spill file.
    pub fn spilled(&self) -> usize {
        self.levels.spilled_pages()
    }

    /// Lets the spill file, which must hold no page, start again with no length.
    pub fn restart_spill(&mut self) {
        self.levels.restart_spill();
    }

    /// The pool's room in pages, if that could be too little once `more` are held.
    pub fn outgrown(&self, more: usize) -> Option<usize> {
        Some(self.levels.capacity()).filter(|&capacity| capacity < self.total.min(self.held() + more))
    }

    /// The bytes of the slabs that have been made in a tier.
    pub fn slab_bytes(&self, tier: Tier) -> Bytes {
        Bytes::of(self.levels.slab_bytes(tier))
    }

    /// The slab of RAM that the pool will ask for next, if pages have begun to move down there from VRAM.
    pub fn upcoming_slab(&self) -> Option<Slab> {
        self.levels.upcoming_slab()
    }

    /// That slab, if RAM is low on free frames or has fewer than a `reserve`, so that it can be allocated ahead.
    pub fn announce_slab(&mut self, reserve: usize) -> Option<Slab> {
        self.levels.announce_slab(reserve)
    }

    /// Takes the upcoming slab now.
    pub fn grow_early(&mut self, storage: &mut dyn Storage) -> Result<(), Error> {
        self.levels.grow_early(storage)
    }

    /// The most pages that a tier may have.
    pub fn room_in(&self, tier: Tier) -> usize {
        self.levels.room_in(tier)
    }

    /// Whether the driver has refused VRAM for pages.
    pub fn vram_refused(&self) -> bool {
        self.levels.vram_refused
    }

    pub fn find(&self, key: &Key) -> Option<PageId> {
        self.tree.get(key).copied()
    }

    /// A page's address, which is valid until the next moves.
    pub fn page(&self, id: PageId) -> Page {
        self.entry(id).frame.address
    }

    /// Makes `pages` the table's, of which it pins the first `pinned`, with a reservation of `reserved` after those.
    /// Each must be held or cached. A refusal changes nothing.
    pub fn assign(
        &mut self,
        table: &mut PageTable,
        pages: Vec<PageId>,
        pinned: usize,
        reserved: usize,
    ) -> Result<(), PoolFull> {
        self.assign_all([(table, PageTable::wanted(pages, pinned, reserved))])
    }

    /// As [`Self::assign`], for all of some tables or for none.
    pub fn assign_all<const COUNT: usize>(
        &mut self,
        changes: [(&mut PageTable, PageTable); COUNT],
    ) -> Result<(), PoolFull> {
        let before = self.promised;
        changes.iter().for_each(|(table, new)| self.promise(table, new));
        if self.promised > self.total {
            let refusal = PoolFull { needed: self.promised - before, free: self.total - before, total: self.total };
            changes.iter().for_each(|(table, new)| self.promise(new, table));
            return Err(refusal);
        }
        changes.iter().flat_map(|(_, new)| &new.pages).for_each(|&id| self.hold(id));
        for (table, new) in changes {
            std::mem::replace(table, new).pages.into_iter().for_each(|id| self.let_go(id));
        }
        Ok(())
    }

    pub fn release(&mut self, table: &mut PageTable) {
        self.assign(table, Vec::new(), 0, 0).expect("the table asks for nothing");
    }

    /// Puts a page that is held or cached at `index`: in the reservation, and at most one past the end.
    pub fn put(&mut self, table: &mut PageTable, index: usize, id: PageId) {
        assert!((table.pinned..table.pinned + table.reserved).contains(&index) && index <= table.pages.len());
        self.hold(id);
        match table.pages.get_mut(index) {
            Some(old) => self.let_go(std::mem::replace(old, id)),
            None => table.pages.push(id),
        }
    }

    /// Enters a full page in the tree. If that has such a page already, the table takes it instead. A page keeps the
    /// first key that it is given.
    pub fn seal(&mut self, table: &mut PageTable, index: usize, key: Key) {
        let own = table.pages[index];
        if self.entry(own).key.is_some() {
            return;
        }
        match *self.tree.entry(key).or_insert(own) {
            known if known == own => self.entry_mut(own).key = Some(key),
            known => self.put(table, index, known),
        }
    }

    /// Takes a page out of the tree. Its frame is free at once, or when its holders let it go.
    pub fn discard(&mut self, key: &Key) {
        match self.find(key) {
            Some(id) if self.entry(id).holders == 0 => {
                let frame = self.drop_cached(id);
                self.levels.give_back(frame);
            }
            Some(id) => self.unseal(id),
            None => {}
        }
    }

    /// Notes that a table is in use in this step, so that others' pages make way for its.
    pub fn touch(&mut self, table: &PageTable) {
        for &id in &table.pages {
            self.touched += usize::from(self.entry(id).last_used < self.step);
            self.entry_mut(id).last_used = self.step;
        }
    }

    /// Returns how many pages the step had in use.
    pub fn end_step(&mut self) -> usize {
        self.step += 1;
        self.levels.forget_refusals();
        std::mem::take(&mut self.touched)
    }

    fn entry(&self, id: PageId) -> &PageEntry {
        &self.entries[id.0 as usize]
    }

    fn entry_mut(&mut self, id: PageId) -> &mut PageEntry {
        &mut self.entries[id.0 as usize]
    }

    fn add_entry(&mut self, entry: PageEntry) -> PageId {
        if let Some(id) = self.unused_ids.pop() {
            *self.entry_mut(id) = entry;
            return id;
        }
        self.entries.push(entry);
        PageId(self.entries.len() as u32 - 1)
    }

    /// All ids, with the unused ones, which have no holders.
    fn ids(&self) -> impl Iterator<Item = PageId> + use<> {
        (0..self.entries.len() as u32).map(PageId)
    }

    fn is_in_memory(&self, id: PageId) -> bool {
        self.entry(id).frame.level != self.levels.spill_file()
    }

    fn is_addressable(&self, id: PageId) -> bool {
        self.page(id).place().is_some()
    }

    /// Counts the pins and the reservation of `new` in place of those of `old`.
    fn promise(&mut self, old: &PageTable, new: &PageTable) {
        for &id in &new.pages[..new.pinned] {
            self.entry_mut(id).pins += 1;
            self.promised += usize::from(self.entry(id).pins == 1);
        }
        for &id in &old.pages[..old.pinned] {
            self.entry_mut(id).pins -= 1;
            self.promised -= usize::from(self.entry(id).pins == 0);
        }
        self.promised = self.promised + new.reserved - old.reserved;
    }

    fn hold(&mut self, id: PageId) {
        let rank = self.rank(id);
        let previous_step = self.step - 1;
        let entry = self.entry_mut(id);
        entry.holders += 1;
        entry.last_used = entry.last_used.max(previous_step);
        let level = entry.frame.level;
        match entry.holders {
            1 => _ = self.levels[level].cached.remove(&rank),
            2 => self.shared += 1,
            _ => {}
        }
    }

    /// A page that loses its last holder stays cached if it is sealed and in memory. The spill file caches nothing.
    fn let_go(&mut self, id: PageId) {
        self.entry_mut(id).holders -= 1;
        let PageEntry { holders, key, frame, .. } = *self.entry(id);
        match holders {
            0 if key.is_some() && self.is_in_memory(id) => {
                let rank = self.rank(id);
                self.levels[frame.level].cached.insert(rank);
            }
            0 => {
                self.forget(id);
                self.levels.give_back(frame);
            }
            1 => self.shared -= 1,
            _ => {}
        }
    }

    fn unseal(&mut self, id: PageId) {
        if let Some(key) = self.entry_mut(id).key.take() {
            self.tree.remove(&key);
        }
    }

    /// Takes a cached page out of the pool, and returns its frame.
    fn drop_cached(&mut self, id: PageId) -> Frame {
        let frame = self.entry(id).frame;
        let rank = self.rank(id);
        self.levels[frame.level].cached.remove(&rank);
        self.forget(id);
        frame
    }

    fn forget(&mut self, id: PageId) {
        self.unseal(id);
        self.unused_ids.push(id);
    }
}
