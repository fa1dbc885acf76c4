//! Which tier each page is in. Pages in use go as high as they can, over cached ones first and then over idle ones.

use std::ops::Range;

use outcore_ops::layout::PAGE;
use outcore_ops::{Error, Page};

use super::frames::{Closing, DISK, Level, RAM, level};
use super::{Entry, PageId, PagePool, PageTable, Room, Storage};

/// Whose frame may be taken.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Victims {
    Cached,
    Idle,
    /// All but those that are about to be written.
    Any,
}

impl PagePool {
    /// Gives each table pages of its own, in memory, for the positions that it is to write. They must lie in its
    /// reservation. Tables of `states` come with the indexes that they are to write: all of a state's pages come into
    /// memory, and go above any others. After a failure every page still has its bytes.
    pub fn prepare(
        &mut self,
        writes: &mut [(&mut PageTable, Range<usize>)],
        states: &mut [(&mut PageTable, Vec<usize>)],
        storage: &mut dyn Storage,
    ) -> Result<(), Error> {
        self.begin_round();
        let indexes = |positions: &Range<usize>| positions.start / PAGE..positions.end.div_ceil(PAGE);
        let locked = writes.iter().map(|(table, positions)| (table, indexes(positions)));
        for (table, indexes) in locked.chain(states.iter().map(|(table, _)| (table, 0..usize::MAX))) {
            self.touch(table);
            for &id in table.pages.iter().take(indexes.end).skip(indexes.start) {
                self.entry(id).locked = self.round;
            }
        }
        for (table, written) in states.iter_mut() {
            written.iter().try_for_each(|&index| self.make_writable(table, index, storage))?;
        }
        for (table, positions) in writes.iter_mut() {
            indexes(positions).try_for_each(|index| self.make_writable(table, index, storage))?;
        }
        for (table, _) in states {
            self.raise(table, Victims::Any, storage)?;
            if table.pages.iter().any(|&id| level(self.page(id)) == DISK) {
                return Err(self.refusal());
            }
        }
        Ok(())
    }

    /// Moves a table's pages up, as far as cached and idle ones make way.
    pub fn promote(&mut self, table: &PageTable, storage: &mut dyn Storage) -> Result<(), Error> {
        self.raise(table, Victims::Idle, storage)
    }

    fn raise(&mut self, table: &PageTable, victims: Victims, storage: &mut dyn Storage) -> Result<(), Error> {
        let mut highest = 0;
        for &id in &table.pages {
            while highest < level(self.page(id)) {
                match self.vacate(highest, victims, storage)? {
                    Some(frame) => self.relocate(id, frame, storage).map(|old| self.frames.give_back(old))?,
                    None => highest += 1,
                }
            }
        }
        Ok(())
    }

    /// Whether [`Self::refit`] has room for the pages that are held.
    pub fn can_refit(&self, room: Room) -> bool {
        self.held() <= self.frames.while_closing(room)
    }

    /// Moves pages until each tier is within `room`, and frees the slabs beyond it. After a failure it must
    /// be fitted again, to the old room or the new.
    pub fn refit(&mut self, room: Room, storage: &mut dyn Storage) -> Result<(), Error> {
        assert!(self.can_refit(room));
        self.begin_round();
        let mut closing = self.frames.close(room);
        match self.evacuate(&mut closing, storage) {
            Ok(()) => self.frames.finish(closing, room, storage),
            Err(error) => {
                self.frames.reopen(closing);
                Err(error)
            }
        }
    }

    fn evacuate(&mut self, closing: &mut Closing, storage: &mut dyn Storage) -> Result<(), Error> {
        for level in [0, RAM] {
            let cached = self.cached[level].iter().rev().map(|age| age.2);
            for id in cached.filter(|&id| closing.has(self.page(id))).collect::<Vec<_>>() {
                let free = self.frames.take(RAM - level, storage)?;
                let old =
                    if let Some(frame) = free { self.relocate(id, frame, storage)? } else { self.evict(id, storage)? };
                closing.vacated.push(old);
            }
        }
        let held = self.ids().filter(|&id| self.entries[id.0 as usize].holders > 0 && closing.has(self.page(id)));
        for id in held.collect::<Vec<_>>() {
            let frame = self.first_frame(&[0, RAM, DISK].map(|level| (level, Victims::Cached)), storage)?;
            let frame = frame.ok_or_else(|| self.refusal())?;
            closing.vacated.push(self.relocate(id, frame, storage)?);
        }
        Ok(())
    }

    fn ids(&self) -> impl Iterator<Item = PageId> + use<> {
        (0..self.entries.len() as u32).map(PageId)
    }

    fn begin_round(&mut self) {
        (self.round, self.held) = (self.round + 1, Default::default());
    }

    fn make_writable(&mut self, table: &mut PageTable, index: usize, storage: &mut dyn Storage) -> Result<(), Error> {
        assert!(index >= table.pinned);
        let old = table.pages.get(index).map(|&id| (id, &self.entries[id.0 as usize]));
        let old = old.map(|(id, entry)| (id, entry.at, entry.holders == 1, entry.key.is_some()));
        if matches!(old, Some((_, Page::Memory(_), true, false))) {
            return Ok(());
        }
        let ways = [(0, Victims::Idle), (RAM, Victims::Idle), (RAM, Victims::Any), (0, Victims::Any)];
        let Some(at) = self.first_frame(&ways, storage)? else {
            // A full pool gives up a sealed page's old bytes, if nobody else holds it.
            let Some((id, Page::Memory(_), true, _)) = old else { return Err(self.refusal()) };
            self.announce_eviction(id, storage)?;
            self.unseal(id);
            return Ok(());
        };
        if let Some((_, from, ..)) = old {
            storage.copy(from, at).inspect_err(|_| self.frames.give_back(at))?;
        }
        let entry = Entry { at, key: None, holders: 0, pins: 0, depth: index, used: self.step, locked: self.round };
        let id = self.unused.pop().unwrap_or(PageId(self.entries.len() as u32));
        match self.entries.get_mut(id.0 as usize) {
            Some(unused) => *unused = entry,
            None => self.entries.push(entry),
        }
        self.touched += usize::from(old.is_none());
        self.put(table, index, id);
        Ok(())
    }

    /// A pool has room for all that it has promised, unless the system refuses it.
    fn refusal(&mut self) -> Error {
        self.frames.refusals.iter_mut().rev().find_map(Option::take).expect("a promised page has room")
    }

    fn first_frame(&mut self, ways: &[(Level, Victims)], storage: &mut dyn Storage) -> Result<Option<Page>, Error> {
        ways.iter().find_map(|&(level, victims)| self.vacate(level, victims, storage).transpose()).transpose()
    }

    /// A frame of a level: a free one, or that of the oldest victim, which moves down.
    fn vacate(&mut self, level: Level, victims: Victims, storage: &mut dyn Storage) -> Result<Option<Page>, Error> {
        let free = self.frames.take(level, storage)?;
        if free.is_some() || level == DISK {
            return Ok(free);
        }
        if let Some(&(.., id)) = self.cached[level].first() {
            let below = if level == RAM { None } else { self.vacate(RAM, Victims::Cached, storage)? };
            return if let Some(frame) = below { self.relocate(id, frame, storage) } else { self.evict(id, storage) }
                .map(Some);
        }
        let Some(id) = self.oldest_held(level, victims) else { return Ok(None) };
        let Some(frame) = self.first_frame(&[(RAM, Victims::Idle), (DISK, victims)][level..], storage)? else {
            return Ok(None);
        };
        self.relocate(id, frame, storage).map(Some)
    }

    fn oldest_held(&mut self, of: Level, victims: Victims) -> Option<PageId> {
        if victims == Victims::Cached || self.frames.is_empty(of) {
            return None;
        }
        let movable = |pool: &Self, id: PageId| {
            let entry = &pool.entries[id.0 as usize];
            entry.holders > 0 && entry.locked < pool.round && level(entry.at) == of
        };
        let mut ages = self.held[of].take().unwrap_or_default();
        while ages.pop_if(|age| !movable(self, age.2) || *age != self.age(age.2)).is_some() {}
        if ages.is_empty() {
            ages = self.ids().filter(|&id| movable(self, id)).map(|id| self.age(id)).collect();
            ages.sort_unstable_by(|a, b| b.cmp(a));
        }
        let &(used, _, id) = self.held[of].insert(ages).last()?;
        (used < self.step || victims == Victims::Any).then_some(id)
    }

    /// Returns the frame that the page has left.
    fn relocate(&mut self, id: PageId, to: Page, storage: &mut dyn Storage) -> Result<Page, Error> {
        let (from, age) = (self.page(id), self.age(id));
        storage.copy(from, to).inspect_err(|_| self.frames.give_back(to))?;
        self.entry(id).at = to;
        if self.entry(id).holders == 0 {
            self.cached[level(from)].remove(&age);
            self.cached[level(to)].insert(age);
        }
        Ok(from)
    }

    /// Drops a cached page, and returns its frame.
    fn evict(&mut self, id: PageId, storage: &mut dyn Storage) -> Result<Page, Error> {
        self.announce_eviction(id, storage).map(|()| self.drop_cached(id))
    }

    fn announce_eviction(&self, id: PageId, storage: &mut dyn Storage) -> Result<(), Error> {
        let Entry { key, at, .. } = &self.entries[id.0 as usize];
        key.as_ref().map_or(Ok(()), |key| storage.evicting(key, *at))
    }
}
