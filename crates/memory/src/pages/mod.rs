//! KV pages: who holds them, what is promised, and the prefix tree that finds them again.
//!
//! A full page is *sealed* under a [`Key`] that stands for all tokens up to its end, and never changes again. The
//! tree is the map of those keys, so a page's parent is implicit. A sealed page that nobody holds stays *cached* until
//! its room is wanted. A table that is to write to a sealed or shared page gets a copy first.
//!
//! A table's first pages are *pinned*: each counts once against the pool, however many tables pin it. The rest lie in
//! the table's *reservation*, which counts whole, used or not. So a table can always grow to the end of that.

mod frames;
mod moves;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use outcore_ops::{Page, Tier};

use self::frames::{Frames, level};
pub use self::frames::{PageSlabs, Room, Storage};
use crate::Bytes;

/// Names the bits of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub const MARK: [u8; 4] = [0; 4];

    /// `identity` must differ whenever the same tokens could give other bits.
    pub fn root(identity: &[u8]) -> Self {
        Self(blake3::derive_key("outcore prefix tree 1", identity))
    }

    /// Another root, which shares no page with this one. Each `purpose` and `secret` give their own.
    pub fn narrowed(&self, purpose: &str, secret: &[u8]) -> Self {
        let parts = [&self.0[..], purpose.as_bytes(), &[0], secret];
        Self(blake3::derive_key("outcore narrowed prefix tree 1", &parts.concat()))
    }

    /// The key of the next page, which holds `ids`.
    pub fn child(&self, ids: &[u32]) -> Self {
        let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }

    /// The key of one of the pages of a checkpoint that follows these tokens. It starts with [`Self::MARK`].
    pub fn of_checkpoint(&self, index: usize) -> Self {
        // No list of ids has an odd number of bytes.
        let mut key: [u8; 32] = blake3::keyed_hash(&self.0, &[&(index as u64).to_le_bytes()[..], &[0]].concat()).into();
        key[..Self::MARK.len()].copy_from_slice(&Self::MARK);
        Self(key)
    }
}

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

    /// The pages that it can grow to.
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
struct Entry {
    at: Page,
    key: Option<Key>,
    holders: u32,
    pins: u32,
    /// Its index in its tables.
    depth: usize,
    /// The last step that wanted it, and the last round of moves that must leave it in memory.
    used: u64,
    locked: u64,
}

/// A page is never older than those after it, so the least of these is a leaf of the tree.
type Age = (u64, Reverse<usize>, PageId);

#[derive(Debug)]
pub struct PagePool {
    frames: Frames,
    total: usize,
    /// Pinned pages, and all reservations.
    promised: usize,
    /// Those in `unused` have no frame.
    entries: Vec<Entry>,
    unused: Vec<PageId>,
    tree: HashMap<Key, PageId>,
    /// In VRAM and in RAM.
    cached: [BTreeSet<Age>; 2],
    /// Likewise, the held pages from the youngest on, if this round of moves has needed them.
    held: [Option<Vec<Age>>; 2],
    shared: usize,
    step: u64,
    round: u64,
    touched: usize,
}

impl PagePool {
    /// `room` must hold the pages that are held; and with any on disk, one more, and in memory all that one step writes to.
    pub fn new(slabs: PageSlabs, total: usize, room: Room) -> Self {
        let (frames, (entries, unused, tree, cached, held)) = (Frames::new(slabs, room), <_>::default());
        Self {
            frames,
            total,
            promised: 0,
            entries,
            unused,
            tree,
            cached,
            held,
            shared: 0,
            step: 1,
            round: 0,
            touched: 0,
        }
    }

    pub fn counts(&self) -> PageCounts {
        let cached = self.cached.iter().map(BTreeSet::len).sum();
        PageCounts { total: self.total, free: self.total - self.promised, shared: self.shared, cached }
    }

    /// The pages that tables have.
    pub fn held(&self) -> usize {
        self.entries.len() - self.unused.len() - self.counts().cached
    }

    /// The room that memory has for cached pages.
    pub fn spare(&self) -> usize {
        self.frames.in_memory().saturating_sub(self.held())
    }

    /// The pages in the spill file.
    pub fn spilled(&self) -> usize {
        self.frames.spilled()
    }

    /// Lets the spill file, which must hold no page, start again with no length.
    pub fn restart_spill(&mut self) {
        self.frames.restart_spill();
    }

    /// Its room in pages, if that could be too little once `more` are held.
    pub fn outgrown(&self, more: usize) -> Option<usize> {
        Some(self.frames.capacity()).filter(|&capacity| capacity < self.total.min(self.held() + more))
    }

    /// The bytes of the slabs that have been made in a tier.
    pub fn slab_bytes(&self, tier: Tier) -> Bytes {
        Bytes::of(self.frames.slab_bytes(tier))
    }

    /// Whether the driver has refused VRAM for pages.
    pub fn demoted(&self) -> bool {
        self.frames.demoted
    }

    pub fn find(&self, key: &Key) -> Option<PageId> {
        self.tree.get(key).copied()
    }

    /// It holds until the next moves.
    pub fn page(&self, id: PageId) -> Page {
        self.entries[id.0 as usize].at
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
            known if known == own => self.entry(own).key = Some(key),
            known => self.put(table, index, known),
        }
    }

    /// Takes a page out of the tree. Its frame is free at once, or when its holders let it go.
    pub fn discard(&mut self, key: &Key) {
        match self.find(key) {
            Some(id) if self.entries[id.0 as usize].holders == 0 => {
                let frame = self.drop_cached(id);
                self.frames.give_back(frame);
            }
            Some(id) => self.unseal(id),
            None => {}
        }
    }

    /// Notes that a table is in use in this step, so that others' pages make way for its.
    pub fn touch(&mut self, table: &PageTable) {
        for id in &table.pages {
            let used = &mut self.entries[id.0 as usize].used;
            self.touched += usize::from(std::mem::replace(used, self.step) < self.step);
        }
    }

    /// Returns how many pages the step had in use.
    pub fn end_step(&mut self) -> usize {
        self.step += 1;
        self.frames.refusals = Default::default();
        std::mem::take(&mut self.touched)
    }

    fn entry(&mut self, id: PageId) -> &mut Entry {
        &mut self.entries[id.0 as usize]
    }

    fn age(&self, id: PageId) -> Age {
        let Entry { used, depth, .. } = self.entries[id.0 as usize];
        (used, Reverse(depth), id)
    }

    fn promise(&mut self, old: &PageTable, new: &PageTable) {
        for &id in &new.pages[..new.pinned] {
            self.entry(id).pins += 1;
            self.promised += usize::from(self.entry(id).pins == 1);
        }
        for &id in &old.pages[..old.pinned] {
            self.entry(id).pins -= 1;
            self.promised -= usize::from(self.entry(id).pins == 0);
        }
        self.promised = self.promised + new.reserved - old.reserved;
    }

    fn hold(&mut self, id: PageId) {
        let (age, step) = (self.age(id), self.step);
        let entry = self.entry(id);
        (entry.holders, entry.used) = (entry.holders + 1, entry.used.max(step - 1));
        match (entry.holders, level(entry.at)) {
            (1, level) => drop(self.cached[level].remove(&age)),
            (2, _) => self.shared += 1,
            _ => {}
        }
    }

    /// The spill file keeps nothing that nobody holds.
    fn let_go(&mut self, id: PageId) {
        let (age, entry) = (self.age(id), self.entry(id));
        entry.holders -= 1;
        match (entry.holders, entry.key, entry.at) {
            (0, Some(_), at @ Page::Memory(_)) => drop(self.cached[level(at)].insert(age)),
            (0, _, at) => {
                self.forget(id);
                self.frames.give_back(at);
            }
            (1, ..) => self.shared -= 1,
            _ => {}
        }
    }

    fn unseal(&mut self, id: PageId) {
        self.entry(id).key.take().and_then(|key| self.tree.remove(&key));
    }

    /// Returns its frame.
    fn drop_cached(&mut self, id: PageId) -> Page {
        let (at, age) = (self.page(id), self.age(id));
        self.cached[level(at)].remove(&age);
        self.forget(id);
        at
    }

    fn forget(&mut self, id: PageId) {
        self.unseal(id);
        self.unused.push(id);
    }
}
