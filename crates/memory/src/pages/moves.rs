//! The moves of pages between levels: before a step writes, up towards VRAM, and into a new room.
//!
//! Each asks `eviction` for the frames that it needs.

use std::ops::Range;

use outcore_ops::Error;
use outcore_ops::layout::PAGE;

use super::eviction::Victims;
use super::levels::{Closing, Frame, LevelId};
use super::{PageEntry, PageId, PagePool, PageTable, Room, Storage};

/// The positions of KV that a step is to write to a table.
pub struct KvWrite<'a> {
    pub table: &'a mut PageTable,
    pub positions: Range<usize>,
}

/// The pages of a recurrent or sliding-window state that a step is to write.
pub struct StateWrite<'a> {
    pub table: &'a mut PageTable,
    pub page_indexes: Vec<usize>,
}

impl PagePool {
    /// Gives each table pages of its own, in kernels' reach, for the positions that it is to write. They must lie in its
    /// reservation. All of a state's pages come into that reach, and go above any others. After a failure every page still
    /// has its bytes.
    pub fn prepare(
        &mut self,
        writes: &mut [KvWrite],
        states: &mut [StateWrite],
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        self.begin_round();
        let indexes = |positions: &Range<usize>| positions.start / PAGE..positions.end.div_ceil(PAGE);
        let locked = writes.iter().map(|KvWrite { table, positions }| (table, indexes(positions)));
        for (table, indexes) in locked.chain(states.iter().map(|StateWrite { table, .. }| (table, 0..usize::MAX))) {
            self.touch(table);
            for &id in table.pages.iter().take(indexes.end).skip(indexes.start) {
                self.entry_mut(id).locked_round = self.round;
            }
        }
        for StateWrite { table, page_indexes } in states.iter_mut() {
            page_indexes.iter().try_for_each(|&index| self.make_writable(table, index, storage))?;
        }
        for KvWrite { table, positions } in writes.iter_mut() {
            indexes(positions).try_for_each(|index| self.make_writable(table, index, storage))?;
        }
        for StateWrite { table, .. } in states {
            self.promote_over(table, Victims::Any, storage)?;
            if !table.pages.iter().all(|&id| self.is_addressable(id)) {
                return Err(self.refusal());
            }
        }
        Ok(())
    }

    /// Moves a table's pages up, as far as cached and idle ones make way.
    pub fn promote(&mut self, table: &PageTable, storage: &mut dyn Storage) -> Result<(), Error> {
        self.promote_over(table, Victims::Idle, storage)
    }

    fn promote_over(&mut self, table: &PageTable, victims: Victims, storage: &mut dyn Storage) -> Result<(), Error> {
        let mut target = LevelId::FASTEST;
        for &id in &table.pages {
            while target < self.entry(id).frame.level {
                match self.take_frame(target, victims, storage)? {
                    Some(frame) => self.relocate(id, frame, storage).map(|left| self.levels.give_back(left))?,
                    None => target = target.next_slower(),
                }
            }
        }
        Ok(())
    }

    /// The frames that VRAM has for new pages.
    pub fn unused_in_vram(&self) -> usize {
        self.levels.unused(LevelId::FASTEST)
    }

    /// Moves cached pages from VRAM down to free frames of RAM, until VRAM has so many frames for new pages.
    pub fn make_way(&mut self, frames: usize, storage: &mut dyn Storage) -> Result<(), Error> {
        let vram = LevelId::FASTEST;
        for _ in 0..frames.saturating_sub(self.unused_in_vram()).min(self.levels.free_in_ram()) {
            let Some(page) = self.levels[vram].cached.first().map(|rank| rank.page) else { break };
            let Some(below) = self.levels.take_free(vram.next_slower(), storage)? else { break };
            self.relocate(page, below, storage).map(|left| self.levels.give_back(left))?;
        }
        Ok(())
    }

    /// Whether [`Self::refit`] has room for the pages that are held.
    pub fn can_refit(&self, room: Room) -> bool {
        self.held() <= self.levels.capacity_while_closing(room)
    }

    /// Moves pages until each level is within `room`, and frees the slabs beyond it. After a failure the pool must
    /// be fitted again, to the old room or the new.
    pub fn refit(&mut self, room: Room, storage: &mut dyn Storage) -> Result<(), Error> {
        assert!(self.can_refit(room));
        self.begin_round();
        let mut closing = self.levels.close(room);
        match self.evacuate(&mut closing, storage) {
            Ok(()) => self.levels.finish_closing(closing, room, storage),
            Err(error) => {
                self.levels.reopen(closing);
                Err(error)
            }
        }
    }

    /// Empties the closed slabs. Their cached pages get only the free frames of other memories, the most recently used
    /// first, and the rest are evicted. Their held pages take the frames of cached ones too.
    fn evacuate(&mut self, closing: &mut Closing, storage: &mut dyn Storage) -> Result<(), Error> {
        for level in self.levels.memories() {
            let cached = self.levels[level].cached.iter().rev().map(|rank| rank.page);
            for id in cached.filter(|&id| closing.closes(self.entry(id).frame)).collect::<Vec<_>>() {
                let mut others = self.levels.memories().filter(|&other| other != level);
                let free = others.find_map(|other| self.levels.take_free(other, storage).transpose()).transpose()?;
                closing.vacated.push(self.relocate_or_evict(id, free, storage)?);
            }
        }
        let held = self.ids().filter(|&id| self.entry(id).holders > 0 && closing.closes(self.entry(id).frame));
        for id in held.collect::<Vec<_>>() {
            let frame = self.take_frame_in_any(self.levels.all(), Victims::Cached, storage)?;
            let frame = frame.ok_or_else(|| self.refusal())?;
            closing.vacated.push(self.relocate(id, frame, storage)?);
        }
        Ok(())
    }

    /// A round is one call of `prepare` or `refit`. Locks and the levels' lists of held pages last until the next.
    fn begin_round(&mut self) {
        self.round += 1;
        self.levels.all().for_each(|level| self.levels[level].held.clear());
    }

    /// Gives a table a page at `index` that is addressable, unsealed, and its alone: a new one, or a copy of its old one.
    fn make_writable(&mut self, table: &mut PageTable, index: usize, storage: &mut dyn Storage) -> Result<(), Error> {
        assert!(index >= table.pinned);
        let old = table.pages.get(index).copied();
        let unshared_in_reach = old.filter(|&id| self.entry(id).holders == 1 && self.is_addressable(id));
        if unshared_in_reach.is_some_and(|id| self.entry(id).key.is_none()) {
            return Ok(());
        }
        // The old page is locked, so it stays where it is while a frame is found.
        let Some(frame) = self.frame_to_write(storage)? else {
            // A full pool gives up a sealed page's old bytes, if nobody else holds it.
            let id = unshared_in_reach.ok_or_else(|| self.refusal())?;
            self.announce_eviction(id, storage)?;
            self.unseal(id);
            return Ok(());
        };
        match old {
            Some(id) => storage.copy(self.page(id), frame.address).inspect_err(|_| self.levels.give_back(frame))?,
            None => self.touched += 1,
        }
        let id = self.add_entry(PageEntry {
            frame,
            key: None,
            holders: 0,
            pins: 0,
            depth: index,
            last_used: self.step,
            locked_round: self.round,
        });
        self.put(table, index, id);
        Ok(())
    }

    /// A frame in the fastest addressable memory where idle pages make way, or else in the slowest where pages in use do.
    fn frame_to_write(&mut self, storage: &mut dyn Storage) -> Result<Option<Frame>, Error> {
        match self.take_frame_in_any(self.levels.addressable(), Victims::Idle, storage)? {
            Some(frame) => Ok(Some(frame)),
            None => self.take_frame_in_any(self.levels.addressable().rev(), Victims::Any, storage),
        }
    }

    /// Why a page has found no frame. A pool has room for all that it has promised, unless the system refuses a slab.
    fn refusal(&mut self) -> Error {
        self.levels.take_refusal().expect("a promised page has room")
    }

    /// Moves a page to an empty frame, and returns the frame that it has left.
    pub(super) fn relocate(&mut self, id: PageId, to: Frame, storage: &mut dyn Storage) -> Result<Frame, Error> {
        let from = self.entry(id).frame;
        storage.copy(from.address, to.address).inspect_err(|_| self.levels.give_back(to))?;
        self.entry_mut(id).frame = to;
        if self.entry(id).holders == 0 {
            let rank = self.rank(id);
            self.levels[from.level].cached.remove(&rank);
            self.levels[to.level].cached.insert(rank);
        }
        Ok(from)
    }
}
