//! Which page gives up its frame when a level is full, and where that page goes.
//!
//! Cached pages leave first, then idle ones, and in each group the least recently used. A cached page moves to a
//! slower memory, or is evicted if there is none with room. A held page is never evicted: it moves down, as far as the
//! spill file. [`PagePool::take_frame`] makes these choices. In `moves`, `evacuate` also evicts when the pool shrinks,
//! and `make_writable` overwrites a sealed page when the pool is full.

use std::cmp::Reverse;

use outcore_ops::Error;

use super::levels::{Frame, LevelId};
use super::{PageId, PagePool, Storage};

/// The order in which pages give up their frames: the least goes first. A page is never less recently used than those
/// after it in a sequence, so the least is a leaf of the prefix tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EvictionRank {
    last_used: u64,
    depth: Reverse<usize>,
    pub page: PageId,
}

/// The pages whose frames may be taken. Each includes those before it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Victims {
    /// Pages that nobody holds.
    Cached,
    /// Held pages that this step does not use.
    Idle,
    /// All pages but those that are about to be written.
    Any,
}

impl PagePool {
    pub(super) fn rank(&self, page: PageId) -> EvictionRank {
        let entry = self.entry(page);
        EvictionRank { last_used: entry.last_used, depth: Reverse(entry.depth), page }
    }

    /// Finds an empty frame in a level: a free one, or else that of the first victim.
    pub(super) fn take_frame(
        &mut self,
        level: LevelId,
        victims: Victims,
        storage: &mut dyn Storage,
    ) -> Result<Option<Frame>, Error> {
        let spill_file = self.levels.spill_file();
        let free = self.levels.take_free(level, storage)?;
        if free.is_some() || level == spill_file {
            return Ok(free);
        }
        let slower_memories = self.levels.memories().filter(|&other| other > level);
        if let Some(&EvictionRank { page, .. }) = self.levels[level].cached.first() {
            let below = self.take_frame_in_any(slower_memories, Victims::Cached, storage)?;
            return self.relocate_or_evict(page, below, storage).map(Some);
        }
        let Some(page) = self.held_victim(level, victims) else { return Ok(None) };
        let below = match self.take_frame_in_any(slower_memories, Victims::Idle, storage)? {
            Some(frame) => Some(frame),
            None => self.levels.take_free(spill_file, storage)?,
        };
        below.map(|frame| self.relocate(page, frame, storage)).transpose()
    }

    /// Finds an empty frame in the first of `levels` that can give one.
    pub(super) fn take_frame_in_any(
        &mut self,
        mut levels: impl Iterator<Item = LevelId>,
        victims: Victims,
        storage: &mut dyn Storage,
    ) -> Result<Option<Frame>, Error> {
        levels.find_map(|level| self.take_frame(level, victims, storage).transpose()).transpose()
    }

    /// The least recently used of a level's held pages, if it is among the `victims`.
    fn held_victim(&mut self, level: LevelId, victims: Victims) -> Option<PageId> {
        if victims == Victims::Cached || !self.levels[level].has_frames() {
            return None;
        }
        // The sorted list lasts for the round. Pages that have moved or been used since are skipped.
        let mut held = std::mem::take(&mut self.levels[level].held);
        let is_movable = |page: PageId| {
            let entry = self.entry(page);
            entry.holders > 0 && entry.locked_round < self.round && entry.frame.level == level
        };
        while held.pop_if(|rank| !is_movable(rank.page) || *rank != self.rank(rank.page)).is_some() {}
        if held.is_empty() {
            held = self.ids().filter(|&page| is_movable(page)).map(|page| self.rank(page)).collect();
            held.sort_unstable_by(|a, b| b.cmp(a));
        }
        let first = held.last().copied();
        self.levels[level].held = held;
        first.filter(|rank| rank.last_used < self.step || victims == Victims::Any).map(|rank| rank.page)
    }

    /// Moves a cached page to a frame, or evicts it if there is none. Returns the frame that the page has left.
    pub(super) fn relocate_or_evict(
        &mut self,
        page: PageId,
        to: Option<Frame>,
        storage: &mut dyn Storage,
    ) -> Result<Frame, Error> {
        match to {
            Some(frame) => self.relocate(page, frame, storage),
            None => self.announce_eviction(page, storage).map(|()| self.drop_cached(page)),
        }
    }

    /// Lets the storage save a sealed page before its bytes are lost.
    pub(super) fn announce_eviction(&self, page: PageId, storage: &mut dyn Storage) -> Result<(), Error> {
        let entry = self.entry(page);
        entry.key.as_ref().map_or(Ok(()), |key| storage.evicting(key, entry.frame.address))
    }
}
