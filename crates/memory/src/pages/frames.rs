//! Room for pages in VRAM, RAM and the spill file. Slabs are made only as they are needed.

use outcore_ops::{Error, Memories, Page, Place, SlabId, SlabOwner, SpillSlot, Tier};

use super::Key;
use crate::arena::{Group, Slab};

/// A level grows by a quarter of its size, within these bounds, so that a long context takes few slabs.
const LEAST_GROWTH: usize = 32 << 20;
const MOST_GROWTH: usize = 256 << 20;

/// What a pool does to real memory. Copies happen in the order of the calls.
pub trait Storage {
    fn allocate(&mut self, slab: Slab) -> Result<(), Error>;
    fn release(&mut self, slab: SlabId) -> Result<(), Error>;
    fn copy(&mut self, from: Page, to: Page) -> Result<(), Error>;

    /// The last chance to read a sealed page that leaves the tree for lack of room.
    fn evicting(&mut self, _: &Key, _: Page) -> Result<(), Error> {
        Ok(())
    }
}

/// The slabs that a pool makes.
#[derive(Clone, Copy, Debug)]
pub struct PageSlabs {
    pub memories: Memories,
    pub owner: SlabOwner,
    pub page_bytes: usize,
    /// The bytes of the longest slab.
    pub slab_limit: usize,
}

/// How many pages each tier may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub vram: usize,
    pub ram: usize,
    pub disk: usize,
    /// How many more RAM could take: if VRAM is refused, or if it has made room for them under an earlier plan.
    pub spare_ram: usize,
}

/// An index into arrays over the tiers, from the fastest.
pub(crate) type Level = usize;
pub(crate) const RAM: Level = 1;
pub(crate) const DISK: Level = 2;
const GROUPS: [Group; 2] = [Group::VramPages, Group::RamPages];

pub(crate) fn level(page: Page) -> Level {
    page.place().map_or(DISK, |place| usize::from(Group::of(place.slab).0 == GROUPS[RAM]))
}

#[derive(Debug)]
pub(crate) struct Frames {
    kind: PageSlabs,
    room: [usize; 3],
    spare_ram: usize,
    /// The frames in each slab. On disk, each frame is one.
    slabs: [Vec<usize>; 3],
    made: [usize; 3],
    free: [Vec<Page>; 3],
    /// The refusal that a level has met in this step, after which it does not ask again.
    pub refusals: [Option<Error>; 3],
    pub demoted: bool,
}

/// Slabs that are being emptied.
pub(crate) struct Closing {
    /// How many of each level's stay.
    kept: [usize; 3],
    before: [usize; 3],
    spare_ram: usize,
    pub vacated: Vec<Page>,
}

impl Closing {
    pub fn has(&self, page: Page) -> bool {
        let slab = match page {
            Page::Memory(place) => Group::of(place.slab).1,
            Page::Disk(slot) => slot.0 as usize,
        };
        slab >= self.kept[level(page)]
    }
}

impl Frames {
    pub fn new(kind: PageSlabs, Room { vram, ram, disk, spare_ram }: Room) -> Self {
        let (slabs, made, free, refusals) = Default::default();
        Self { kind, room: [vram, ram, disk], spare_ram, slabs, made, free, refusals, demoted: false }
    }

    pub fn slab_bytes(&self, tier: Tier) -> usize {
        self.made[tier as usize] * self.kind.page_bytes
    }

    /// How many pages it can hold. The spill file's spare one is not counted.
    pub fn capacity(&self) -> usize {
        self.in_memory() + self.room[DISK].saturating_sub(1)
    }

    pub fn in_memory(&self) -> usize {
        self.room[0] + self.room[RAM]
    }

    pub fn spilled(&self) -> usize {
        self.made[DISK] - self.free[DISK].len()
    }

    /// Hands out the spill file's frames from its start again. None may be in use.
    pub fn restart_spill(&mut self) {
        assert_eq!(self.spilled(), 0);
        self.made[DISK] = 0;
        self.slabs[DISK].clear();
        self.free[DISK].clear();
    }

    pub fn is_empty(&self, level: Level) -> bool {
        self.made[level] == 0
    }

    pub fn take(&mut self, level: Level, storage: &mut dyn Storage) -> Result<Option<Page>, Error> {
        if self.free[level].is_empty() && self.made[level] < self.room[level] && self.refusals[level].is_none() {
            self.grow(level, storage)?;
        }
        Ok(self.free[level].pop())
    }

    pub fn give_back(&mut self, page: Page) {
        self.free[level(page)].push(page);
    }

    fn grow(&mut self, level: Level, storage: &mut dyn Storage) -> Result<(), Error> {
        let (made, bytes) = (self.made[level], self.kind.page_bytes);
        let mut count = 1;
        if level == DISK {
            self.free[DISK].push(Page::Disk(SpillSlot(made as u32)));
        } else {
            let growth = (made * bytes / 4).clamp(LEAST_GROWTH, MOST_GROWTH).min(self.kind.slab_limit);
            count = (growth / bytes).clamp(1, self.room[level] - made);
            let slab = GROUPS[level].slab(self.kind.owner, self.slabs[level].len());
            let memory = self.kind.memories.of([Tier::Vram, Tier::Ram][level]);
            match storage.allocate(Slab { id: slab, memory, bytes: count * bytes }) {
                Err(refusal @ Error::OutOfMemory { .. }) => {
                    let moved = if level == RAM { 0 } else { self.spare_ram.min(self.room[level] - made) };
                    (self.room[0], self.room[RAM]) = (self.room[0] - moved, self.room[RAM] + moved);
                    (self.spare_ram, self.demoted) = (self.spare_ram - moved, self.demoted || level != RAM);
                    self.refusals[level] = Some(refusal);
                    return Ok(());
                }
                result => result?,
            }
            self.free[level].extend((0..count).rev().map(|index| Page::Memory(Place { slab, offset: index * bytes })));
        }
        self.slabs[level].push(count);
        self.made[level] += count;
        Ok(())
    }

    /// RAM keeps the slabs that it has, if its budget allows.
    fn widened(&self, room: Room) -> Room {
        let excess = self.made[RAM].saturating_sub(room.ram).min(room.spare_ram);
        Room { ram: room.ram + excess, spare_ram: room.spare_ram - excess, ..room }
    }

    /// How many of each level's slabs fit in `room`, and how many frames it has until the others are freed.
    fn fitting(&self, room: Room) -> [(usize, usize); 3] {
        let Room { vram, ram, disk, .. } = self.widened(room);
        [(0, vram), (RAM, ram), (DISK, disk)].map(|(level, room)| {
            let (mut slabs, mut frames) = (self.slabs[level].len(), self.made[level]);
            while frames > room {
                slabs -= 1;
                frames -= self.slabs[level][slabs];
            }
            (slabs, if frames < self.made[level] { frames } else { room })
        })
    }

    pub fn while_closing(&self, room: Room) -> usize {
        self.fitting(room).iter().map(|(_, frames)| frames).sum()
    }

    /// Stops handing out the frames that `room` has no place for.
    pub fn close(&mut self, room: Room) -> Closing {
        let fitting = self.fitting(room);
        // A level that is closing must not grow, whatever is refused meanwhile.
        let spare_ram = std::mem::take(&mut self.spare_ram);
        let mut closing = Closing { kept: [usize::MAX; 3], before: self.room, spare_ram, vacated: Vec::new() };
        for (level, (slabs, frames)) in fitting.into_iter().enumerate() {
            closing.kept[level] = if slabs < self.slabs[level].len() { slabs } else { usize::MAX };
            self.room[level] = frames;
            let closed: Vec<Page> = self.free[level].extract_if(.., |page| closing.has(*page)).collect();
            closing.vacated.extend(closed);
        }
        closing
    }

    pub fn reopen(&mut self, closing: Closing) {
        (self.room, self.spare_ram) = (closing.before, closing.spare_ram);
        closing.vacated.into_iter().for_each(|page| self.give_back(page));
    }

    /// Frees the slabs, which must be empty.
    pub fn finish(&mut self, closing: Closing, room: Room, storage: &mut dyn Storage) -> Result<(), Error> {
        let room = self.widened(room);
        (self.room, self.spare_ram) = ([room.vram, room.ram, room.disk], room.spare_ram);
        for (level, kept) in closing.kept.into_iter().enumerate() {
            while self.slabs[level].len() > kept {
                self.made[level] -= self.slabs[level].pop().unwrap_or(0);
                GROUPS
                    .get(level)
                    .map_or(Ok(()), |group| storage.release(group.slab(self.kind.owner, self.slabs[level].len())))?;
            }
        }
        Ok(())
    }
}
