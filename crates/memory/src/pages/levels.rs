//! The levels that pages live in: each memory from the fastest, and then the spill file.
//!
//! A *frame* is the room of one page. A level allocates slabs of frames only as they are needed.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use outcore_ops::{Error, Memories, MemoryId, Page, Place, SlabId, SlabOwner, SpillSlot, Tier};

use super::{EvictionRank, Key};
use crate::arena::{Slab, SlabGroup};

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

/// A pool's budgets, in pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub vram: usize,
    /// In the RAM that the back end can address, and in the RAM beyond that, which only a GPU has.
    pub ram: usize,
    pub pageable: usize,
    pub disk: usize,
    /// How many more pages RAM may take: if VRAM is refused, or if it has slabs for them from an earlier plan.
    pub spare_ram: usize,
}

impl Room {
    fn of(self, medium: Medium) -> usize {
        match medium {
            Medium::Memory(MemoryId::Device(_)) => self.vram,
            Medium::Memory(_) => self.ram,
            Medium::Pageable => self.pageable,
            Medium::SpillFile => self.disk,
        }
    }
}

/// What a level keeps its pages in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Medium {
    /// A memory that kernels can address.
    Memory(MemoryId),
    /// RAM that they cannot.
    Pageable,
    SpillFile,
}

impl Medium {
    fn tier(self) -> Option<Tier> {
        match self {
            Self::Memory(memory) => Some(memory.tier()),
            Self::Pageable => Some(Tier::Ram),
            Self::SpillFile => None,
        }
    }
}

/// Names a level. A faster level's id is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LevelId(usize);

impl LevelId {
    pub const FASTEST: Self = Self(0);

    pub fn next_slower(self) -> Self {
        Self(self.0 + 1)
    }
}

/// The room of one page.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    pub level: LevelId,
    /// The position of the frame's slab among its level's.
    slab: usize,
    pub address: Page,
}

#[derive(Debug)]
pub(super) struct Level {
    medium: Medium,
    /// The most frames that the level may have.
    room: usize,
    /// The count of frames in each slab. In the spill file, each frame is a slab.
    slabs: Vec<usize>,
    /// The sum of `slabs`.
    allocated: usize,
    free: Vec<Frame>,
    /// The frames of its next slab, if that has been announced.
    announced: Option<usize>,
    /// The system's refusal of a slab in this step, after which the level does not ask again.
    refusal: Option<Error>,
    /// The level's cached pages. The first is the next to leave.
    pub cached: BTreeSet<EvictionRank>,
    /// The level's held pages, once this round of moves has needed them. The last is the next to leave.
    pub held: Vec<EvictionRank>,
}

/// What is left of a level without the slabs that a smaller room has no place for.
struct Fit {
    /// How many slabs stay, unless all do.
    kept_slabs: Option<usize>,
    /// The level's room until the other slabs are released.
    room: usize,
}

impl Level {
    fn new(medium: Medium, room: usize) -> Self {
        Self {
            medium,
            room,
            slabs: Vec::new(),
            allocated: 0,
            free: Vec::new(),
            announced: None,
            refusal: None,
            cached: BTreeSet::new(),
            held: Vec::new(),
        }
    }

    pub fn has_frames(&self) -> bool {
        self.allocated > 0
    }

    fn fit(&self, room: usize) -> Fit {
        if self.allocated <= room {
            return Fit { kept_slabs: None, room };
        }
        let mut slabs = self.slabs.len();
        let mut frames = self.allocated;
        while frames > room {
            slabs -= 1;
            frames -= self.slabs[slabs];
        }
        Fit { kept_slabs: Some(slabs), room: frames }
    }
}

#[derive(Debug)]
pub(super) struct Levels {
    page_slabs: PageSlabs,
    /// The memories from the fastest, and last the spill file.
    levels: Vec<Level>,
    /// See [`Room::spare_ram`].
    spare_ram: usize,
    /// Whether the driver has refused a slab of VRAM.
    pub vram_refused: bool,
}

/// A change of room that is under way: the slabs beyond the new room are being emptied.
pub(super) struct Closing {
    levels: Vec<ClosingLevel>,
    spare_ram_before: usize,
    /// The empty frames of those slabs.
    pub vacated: Vec<Frame>,
}

struct ClosingLevel {
    id: LevelId,
    /// See [`Fit::kept_slabs`].
    kept_slabs: Option<usize>,
    room_before: usize,
}

impl ClosingLevel {
    fn closes(&self, frame: Frame) -> bool {
        frame.level == self.id && self.kept_slabs.is_some_and(|kept| frame.slab >= kept)
    }
}

impl Closing {
    /// Whether a frame's slab is to be released.
    pub fn closes(&self, frame: Frame) -> bool {
        self.levels.iter().any(|level| level.closes(frame))
    }
}

impl Index<LevelId> for Levels {
    type Output = Level;

    fn index(&self, id: LevelId) -> &Level {
        &self.levels[id.0]
    }
}

impl IndexMut<LevelId> for Levels {
    fn index_mut(&mut self, id: LevelId) -> &mut Level {
        &mut self.levels[id.0]
    }
}

impl Levels {
    pub fn new(page_slabs: PageSlabs, room: Room) -> Self {
        let Memories { device, host } = page_slabs.memories;
        let addressable = device.into_iter().chain([host]).map(Medium::Memory);
        let media = addressable.chain(device.map(|_| Medium::Pageable)).chain([Medium::SpillFile]);
        let levels = media.map(|medium| Level::new(medium, room.of(medium))).collect();
        Self { page_slabs, levels, spare_ram: room.spare_ram, vram_refused: false }
    }

    /// All levels, from the fastest.
    pub fn all(&self) -> impl Iterator<Item = LevelId> + use<> {
        (0..self.levels.len()).map(LevelId)
    }

    /// The levels that are memories, from the fastest.
    pub fn memories(&self) -> impl DoubleEndedIterator<Item = LevelId> + use<> {
        (0..self.spill_file().0).map(LevelId)
    }

    /// The memories that kernels can address, and so write pages in, from the fastest.
    pub fn addressable(&self) -> impl DoubleEndedIterator<Item = LevelId> + use<> {
        (0..=self.host().0).map(LevelId)
    }

    pub fn spill_file(&self) -> LevelId {
        LevelId(self.levels.len() - 1)
    }

    /// The level of RAM that [`Room::spare_ram`] is for.
    fn host(&self) -> LevelId {
        let host = Medium::Memory(self.page_slabs.memories.host);
        self.memories().find(|&id| self[id].medium == host).expect("the host's memory is a level")
    }

    pub fn room_in(&self, tier: Tier) -> usize {
        self.levels.iter().filter(|level| level.medium.tier() == Some(tier)).map(|level| level.room).sum()
    }

    pub fn slab_bytes(&self, tier: Tier) -> usize {
        let of_tier = self.levels.iter().filter(|level| level.medium.tier() == Some(tier));
        of_tier.map(|level| level.allocated * self.page_slabs.page_bytes).sum()
    }

    /// The frames that have been allocated in the RAM that kernels can address.
    pub fn frames_in_host(&self) -> usize {
        self[self.host()].allocated
    }

    /// How many pages all levels can hold. Pages that kernels cannot address need a spare frame, to trade through.
    pub fn capacity(&self) -> usize {
        let all: usize = self.levels.iter().map(|level| level.room).sum();
        all - usize::from(all > self.addressable_room())
    }

    fn addressable_room(&self) -> usize {
        self.addressable().map(|id| self[id].room).sum()
    }

    pub fn room_in_memory(&self) -> usize {
        self.memories().map(|id| self[id].room).sum()
    }

    pub fn cached_pages(&self) -> usize {
        self.levels.iter().map(|level| level.cached.len()).sum()
    }

    pub fn spilled_pages(&self) -> usize {
        let file = &self[self.spill_file()];
        file.allocated - file.free.len()
    }

    /// Hands out the spill file's frames from its start again. None may be in use.
    pub fn restart_spill(&mut self) {
        assert_eq!(self.spilled_pages(), 0);
        let file = self.spill_file();
        self[file] = Level::new(Medium::SpillFile, self[file].room);
    }

    /// Takes the refusal of the slowest level that has met one.
    pub fn take_refusal(&mut self) -> Option<Error> {
        self.levels.iter_mut().rev().find_map(|level| level.refusal.take())
    }

    /// Lets every level ask for slabs again.
    pub fn forget_refusals(&mut self) {
        self.levels.iter_mut().for_each(|level| level.refusal = None);
    }

    /// A free frame of a level, from a new slab if the level has room for one.
    pub fn take_free(&mut self, id: LevelId, storage: &mut dyn Storage) -> Result<Option<Frame>, Error> {
        let level = &self[id];
        if level.free.is_empty() && level.allocated < level.room && level.refusal.is_none() {
            self.grow(id, storage)?;
        }
        Ok(self[id].free.pop())
    }

    pub fn give_back(&mut self, frame: Frame) {
        self[frame.level].free.push(frame);
    }

    /// The id of the slab at a position of a level. The levels take ids by turns.
    fn slab_id(&self, level: LevelId, position: usize) -> SlabId {
        SlabGroup::Pages.slab(self.page_slabs.owner, position * self.levels.len() + level.0)
    }

    /// The slab that a level with room to grow makes next.
    fn next_slab(&self, id: LevelId, memory: MemoryId) -> Slab {
        let Level { room, allocated, announced, .. } = self[id];
        let PageSlabs { page_bytes, slab_limit, .. } = self.page_slabs;
        let growth = (allocated * page_bytes / 4).clamp(LEAST_GROWTH, MOST_GROWTH).min(slab_limit);
        let frames = announced.unwrap_or(growth / page_bytes).clamp(1, room - allocated);
        Slab { id: self.slab_id(id, self[id].slabs.len()), memory, bytes: frames * page_bytes }
    }

    /// The next slab of RAM, if pages have begun to move down there from VRAM.
    pub fn upcoming_slab(&self) -> Option<Slab> {
        let host = self.host();
        let grows = host != LevelId::FASTEST && self[host].has_frames() && self[host].allocated < self[host].room;
        grows.then(|| self.next_slab(host, self.page_slabs.memories.host))
    }

    /// That slab, if RAM is low on free frames. With a `reserve`, it is as long as it takes to have so many.
    pub fn announce_slab(&mut self, reserve: usize) -> Option<Slab> {
        let host = self.host();
        let PageSlabs { page_bytes, slab_limit, .. } = self.page_slabs;
        self[host].announced = None;
        let usual = self.upcoming_slab()?.bytes / page_bytes;
        let lacking = usual.max(reserve).checked_sub(self.free_in_ram()).filter(|&lacking| lacking > 0)?;
        self[host].announced = Some(lacking.clamp(usual, slab_limit / page_bytes));
        self.upcoming_slab()
    }

    /// Makes the upcoming slab now.
    pub fn grow_early(&mut self, storage: &mut dyn Storage) -> Result<(), Error> {
        if self.upcoming_slab().is_some() { self.grow(self.host(), storage) } else { Ok(()) }
    }

    /// The free frames that pages in VRAM could move down to.
    pub fn free_in_ram(&self) -> usize {
        let host = self.host();
        if host == LevelId::FASTEST { 0 } else { self[host].free.len() }
    }

    /// The frames that a level has free, or can still allocate.
    pub fn unused(&self, id: LevelId) -> usize {
        self[id].free.len() + self[id].room.saturating_sub(self[id].allocated)
    }

    /// Adds a slab to a level, or notes that the system has refused it.
    fn grow(&mut self, id: LevelId, storage: &mut dyn Storage) -> Result<(), Error> {
        let Level { medium, allocated, .. } = self[id];
        let (memory, page): (_, fn(Place) -> Page) = match medium {
            Medium::Memory(memory) => (memory, Page::Memory),
            Medium::Pageable => (MemoryId::Pageable, Page::Pageable),
            Medium::SpillFile => {
                self.add_slab(id, 1, |_| Page::Disk(SpillSlot(allocated as u32)));
                return Ok(());
            }
        };
        let page_bytes = self.page_slabs.page_bytes;
        let next @ Slab { id: slab, bytes, .. } = self.next_slab(id, memory);
        self[id].announced = None;
        match storage.allocate(next) {
            Ok(()) => self.add_slab(id, bytes / page_bytes, |index| page(Place { slab, offset: index * page_bytes })),
            Err(refusal @ Error::OutOfMemory { .. }) => {
                self[id].refusal = Some(refusal);
                if memory.tier() == Tier::Vram {
                    self.vram_refused = true;
                    self.move_room_to_host(id);
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn add_slab(&mut self, id: LevelId, frames: usize, address: impl Fn(usize) -> Page) {
        let level = &mut self[id];
        let slab = level.slabs.len();
        level.free.extend((0..frames).rev().map(|index| Frame { level: id, slab, address: address(index) }));
        level.slabs.push(frames);
        level.allocated += frames;
    }

    /// Gives RAM the room that a level has not allocated, as far as RAM has any to spare.
    fn move_room_to_host(&mut self, from: LevelId) {
        let host = self.host();
        let moved = self.spare_ram.min(self[from].room - self[from].allocated);
        self[from].room -= moved;
        self[host].room += moved;
        self.spare_ram -= moved;
    }

    /// Widens `room` so that RAM keeps the slabs that it has, as far as there is RAM to spare.
    fn widened(&self, room: Room) -> Room {
        let excess = self[self.host()].allocated.saturating_sub(room.ram).min(room.spare_ram);
        Room { ram: room.ram + excess, spare_ram: room.spare_ram - excess, ..room }
    }

    /// How many pages the levels can hold between [`Self::close`] and [`Self::finish_closing`].
    pub fn capacity_while_closing(&self, room: Room) -> usize {
        let room = self.widened(room);
        self.levels.iter().map(|level| level.fit(room.of(level.medium)).room).sum()
    }

    /// Stops handing out the frames that `room` has no place for.
    pub fn close(&mut self, room: Room) -> Closing {
        let room = self.widened(room);
        // A level that is closing must not grow, whatever is refused meanwhile.
        let spare_ram_before = std::mem::take(&mut self.spare_ram);
        let mut closing = Closing { levels: Vec::new(), spare_ram_before, vacated: Vec::new() };
        for id in self.all() {
            let level = &mut self[id];
            let fit = level.fit(room.of(level.medium));
            let closing_level = ClosingLevel { id, kept_slabs: fit.kept_slabs, room_before: level.room };
            level.room = fit.room;
            closing.vacated.extend(level.free.extract_if(.., |frame| closing_level.closes(*frame)));
            closing.levels.push(closing_level);
        }
        closing
    }

    /// Undoes [`Self::close`].
    pub fn reopen(&mut self, closing: Closing) {
        self.spare_ram = closing.spare_ram_before;
        closing.levels.iter().for_each(|level| self[level.id].room = level.room_before);
        closing.vacated.into_iter().for_each(|frame| self.give_back(frame));
    }

    /// Releases the closed slabs, which must be empty.
    pub fn finish_closing(&mut self, closing: Closing, room: Room, storage: &mut dyn Storage) -> Result<(), Error> {
        let room = self.widened(room);
        self.spare_ram = room.spare_ram;
        self.levels.iter_mut().for_each(|level| level.room = room.of(level.medium));
        for ClosingLevel { id, kept_slabs, .. } in closing.levels {
            let Some(kept) = kept_slabs else { continue };
            for position in (kept..self[id].slabs.len()).rev() {
                let level = &mut self[id];
                level.allocated -= level.slabs.remove(position);
                if level.medium != Medium::SpillFile {
                    storage.release(self.slab_id(id, position))?;
                }
            }
        }
        Ok(())
    }
}
