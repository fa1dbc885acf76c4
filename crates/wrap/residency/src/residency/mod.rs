//! A process's allocations, as chunks, and the block behind each.

mod budget;
mod moves;
mod pins;
mod sleep;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_system::Bytes;

pub use self::budget::Charge;
pub(crate) use self::budget::Machine;
pub use self::pins::Pin;
use crate::gate::CallGate;
use crate::store::{Key, SnapshotStore};
use crate::{Ability, Binding, Block, Driver, Error, Result, Settings, Tier, Usage, View};

/// Chunks are a power of two within these, and smaller under a small cap so that they can fill it.
const CHUNK: Range<Bytes> = Bytes::mib(2)..Bytes::mib(32);
const CHUNKS_IN_A_CAP: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CardId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllocationId(u64);

type ChunkId = (AllocationId, usize);

struct Card {
    driver: Arc<dyn Driver>,
    /// As the driver last gave it, less what was taken since.
    free: Bytes,
}

enum Place {
    /// Nothing reaches it yet.
    Unbacked,
    Held(Block),
    Stored(Vec<Key>),
}

struct Chunk {
    /// The bytes of the allocation that it stands for.
    range: Range<Bytes>,
    /// Where in the allocation its block starts, and the block's size. Only after a join is that more than the range.
    origin: Bytes,
    size: Bytes,
    place: Place,
    /// How many of the program's objects have the block itself, by the start and the end of their bytes.
    pins: BTreeMap<(Bytes, Bytes), usize>,
    /// Whether no view and no pin has ever reached it, so that it has no bytes to keep.
    is_blank: bool,
}

impl Chunk {
    fn new(range: Range<Bytes>) -> Self {
        let size = range.end - range.start;
        Self { origin: range.start, range, size, place: Place::Unbacked, pins: BTreeMap::new(), is_blank: true }
    }
}

struct Allocation {
    card: CardId,
    size: Bytes,
    recipe: u64,
    /// In order, and without gaps.
    chunks: Vec<Chunk>,
    views: BTreeMap<u64, View>,
}

impl Allocation {
    fn under(&self, offset: Bytes, size: Bytes) -> Range<usize> {
        let first = self.chunks.partition_point(|chunk| chunk.range.end <= offset);
        first..self.chunks.partition_point(|chunk| chunk.range.start < offset + size)
    }

    fn binding(&self, index: usize, view: View) -> Option<Binding> {
        let chunk = &self.chunks[index];
        let Place::Held(block) = chunk.place else { return None };
        let start = chunk.range.start.max(view.offset);
        let end = chunk.range.end.min(view.offset + view.size);
        (start < end).then(|| Binding {
            view,
            in_view: start - view.offset,
            block,
            in_block: start - chunk.origin,
            size: end - start,
        })
    }

    fn bindings_of(&self, view: View) -> Vec<Binding> {
        self.under(view.offset, view.size).filter_map(|index| self.binding(index, view)).collect()
    }
}

pub struct Residency {
    settings: Settings,
    cap: Bytes,
    chunk_size: Bytes,
    machine: Box<dyn Machine>,
    gate: Arc<CallGate>,
    cards: BTreeMap<CardId, Card>,
    allocations: BTreeMap<AllocationId, Allocation>,
    last_id: u64,
    /// Blocks and charges. The store counts its own.
    held: Usage,
    /// What allocations have been promised and do not hold, asleep or not yet backed.
    owed: Bytes,
    store: SnapshotStore,
    asleep: bool,
    /// Chunks whose views do not reach their block. The gate stays closed while there are any.
    loose: BTreeSet<ChunkId>,
    last_free: Option<Instant>,
}

impl Residency {
    pub(crate) fn new(settings: Settings, cap: Bytes, machine: Box<dyn Machine>, gate: Arc<CallGate>) -> Self {
        let share = Bytes(settings.vram.0 / CHUNKS_IN_A_CAP).clamp(CHUNK.start, CHUNK.end);
        let chunk_size = Bytes(1 << share.0.ilog2());
        let store = SnapshotStore::new(settings.snapshots.clone());
        let (cards, allocations, last_id, held, owed, asleep, loose, last_free) = Default::default();
        let residency = Self {
            settings,
            cap,
            chunk_size,
            machine,
            gate,
            cards,
            allocations,
            last_id,
            held,
            owed,
            store,
            asleep,
            loose,
            last_free,
        };
        residency.publish();
        residency
    }

    pub fn attach(&mut self, driver: Arc<dyn Driver>) -> CardId {
        self.last_id += 1;
        self.cards.insert(CardId(self.last_id), Card { driver, free: Bytes::ZERO });
        CardId(self.last_id)
    }

    /// Frees what the card still has. Its charges are the caller's to refund first.
    pub fn detach(&mut self, card: CardId) {
        let own = self.allocations.iter().filter(|(_, allocation)| allocation.card == card);
        own.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.free(id));
        self.cards.remove(&card);
    }

    pub fn size(&self, id: AllocationId) -> Bytes {
        self.allocations[&id].size
    }

    /// Promises memory, which views then back. Where RAM cannot stand behind a chunk it is all VRAM, at once, and after
    /// `NoRoom` the caller may [`charge`](Self::charge) RAM as a whole. One with a `recipe` is one chunk.
    pub fn allocate(&mut self, card: CardId, size: Bytes, recipe: u64) -> Result<AllocationId> {
        let moves = self.moves(card);
        let fits = match moves {
            true => size <= self.unpromised(self.cards[&card].driver.free_vram()?),
            false => self.suits_vram(card, size)?,
        };
        if !fits {
            return Err(Error::NoRoom(size));
        }
        let chunk_size = if recipe == 0 && self.cards[&card].driver.takes_chunks() { self.chunk_size } else { size };
        let chunk = |start| Chunk::new(Bytes(start)..size.min(Bytes(start) + chunk_size));
        let chunks = (0..size.0).step_by(chunk_size.as_usize()).map(chunk).collect();
        (self.last_id, self.owed) = (self.last_id + 1, self.owed + size);
        let id = AllocationId(self.last_id);
        self.allocations.insert(id, Allocation { card, size, recipe, chunks, views: BTreeMap::new() });
        if !moves {
            self.back(id, Bytes::ZERO, size).inspect_err(|_| self.free(id))?;
        }
        Ok(id)
    }

    /// Gives blocks to the chunks of a range that have none. The program must be awake.
    pub fn back(&mut self, id: AllocationId, offset: Bytes, size: Bytes) -> Result<()> {
        let allocation = &self.allocations[&id];
        let unbacked = |&index: &usize| matches!(allocation.chunks[index].place, Place::Unbacked);
        let (card, wanted): (_, Vec<_>) = (allocation.card, allocation.under(offset, size).filter(unbacked).collect());
        if !wanted.is_empty() {
            self.survey(card)?;
        }
        for index in wanted {
            let block = self.obtain((id, index), self.tiers(card))?;
            self.set_place((id, index), Place::Held(block));
        }
        Ok(())
    }

    /// Makes a range of an allocation reachable. The program must be awake.
    pub fn add_view(&mut self, id: AllocationId, view: View) -> Result<()> {
        self.back(id, view.offset, view.size)?;
        let driver = self.driver_of(id);
        let bindings = self.allocations[&id].bindings_of(view);
        driver.bind(&bindings).inspect_err(|_| driver.unbind(&bindings))?;
        let allocation = self.allocation(id);
        allocation.under(view.offset, view.size).for_each(|index| allocation.chunks[index].is_blank = false);
        allocation.views.insert(view.target, view);
        Ok(())
    }

    pub fn remove_view(&mut self, id: AllocationId, target: u64) {
        if let Some(view) = self.forget_view(id, target) {
            self.driver_of(id).unbind(&self.allocations[&id].bindings_of(view));
        }
    }

    /// For a view whose target ends anyway. The allocation may have been freed.
    pub fn forget_view(&mut self, id: AllocationId, target: u64) -> Option<View> {
        self.allocations.get_mut(&id)?.views.remove(&target)
    }

    /// What later bindings of a view carry.
    pub fn access(&mut self, id: AllocationId, target: u64) -> &mut u64 {
        &mut self.allocation(id).views.get_mut(&target).expect("the view was added").access
    }

    /// No work may still use it.
    pub fn free(&mut self, id: AllocationId) {
        let allocation = &self.allocations[&id];
        let bindings: Vec<Binding> = allocation.views.values().flat_map(|&view| allocation.bindings_of(view)).collect();
        self.driver_of(id).unbind(&bindings);
        (0..allocation.chunks.len()).for_each(|index| self.remove_chunk((id, index)));
        self.allocations.remove(&id);
        self.loose.retain(|chunk| chunk.0 != id);
        self.last_free = Some(Instant::now());
    }

    fn allocation(&mut self, id: AllocationId) -> &mut Allocation {
        self.allocations.get_mut(&id).expect("an id lives until its allocation is freed")
    }

    fn driver_of(&self, id: AllocationId) -> Arc<dyn Driver> {
        self.cards[&self.allocations[&id].card].driver.clone()
    }

    fn moves(&self, card: CardId) -> bool {
        self.cards[&card].driver.ability() == Ability::Moves
    }

    fn tiers(&self, card: CardId) -> &'static [Tier] {
        if self.moves(card) { &[Tier::Vram, Tier::Ram] } else { &[Tier::Vram] }
    }

    fn chunk(&self, (id, index): ChunkId) -> &Chunk {
        &self.allocations[&id].chunks[index]
    }

    fn block(&self, chunk: ChunkId) -> Option<Block> {
        if let Place::Held(block) = self.chunk(chunk).place { Some(block) } else { None }
    }

    fn chunks(&self, card: CardId) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        let own = self.allocations.iter().filter(move |(_, allocation)| allocation.card == card);
        own.flat_map(|(&id, allocation)| allocation.chunks.iter().enumerate().map(move |(index, it)| ((id, index), it)))
    }

    /// The chunks in a tier that may leave it.
    fn movable(&self, card: CardId, tier: Tier) -> impl Iterator<Item = ChunkId> {
        let is_there = move |chunk: &Chunk| matches!(chunk.place, Place::Held(block) if block.tier == tier);
        self.chunks(card).filter(move |(_, chunk)| is_there(chunk) && !chunk.is_pinned()).map(|(id, _)| id)
    }

    fn bindings(&self, chunks: &[ChunkId]) -> Vec<Binding> {
        let of = |&(id, index): &ChunkId| {
            let allocation = &self.allocations[&id];
            allocation.views.values().filter_map(move |&view| allocation.binding(index, view))
        };
        chunks.iter().flat_map(of).collect()
    }

    /// A block for a chunk, which the budgets count.
    fn obtain(&mut self, chunk: ChunkId, tiers: &[Tier]) -> Result<Block> {
        let &Allocation { card, recipe, .. } = &self.allocations[&chunk.0];
        let size = self.chunk(chunk).size;
        let driver = self.driver_of(chunk.0);
        self.take(card, size, tiers, |tier| driver.create(size, tier, recipe)).map(|(block, _)| block)
    }

    fn discard(&mut self, card: CardId, block: Block) {
        self.cards[&card].driver.destroy(block);
        self.refund(Charge { card, tier: block.tier, size: block.size });
    }

    /// Releases what the chunk had.
    fn set_place(&mut self, (id, index): ChunkId, place: Place) {
        let chunk = self.chunk((id, index));
        let owed = |place: &Place| if matches!(place, Place::Held(_)) { Bytes::ZERO } else { chunk.size };
        self.owed = self.owed + owed(&place) - owed(&chunk.place);
        match std::mem::replace(&mut self.allocation(id).chunks[index].place, place) {
            Place::Unbacked => {}
            Place::Held(block) => self.discard(self.allocations[&id].card, block),
            Place::Stored(keys) => {
                self.store.release(&keys);
                self.publish();
            }
        }
    }

    /// Releases what a chunk has and what it was promised. The caller takes it out of its allocation.
    fn remove_chunk(&mut self, chunk: ChunkId) {
        self.set_place(chunk, Place::Unbacked);
        self.owed -= self.chunk(chunk).size;
    }

    /// Runs `change` when no work is on any card and none can start.
    fn pause<T>(&mut self, patience: Duration, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + patience;
        let drain = |card: &Card| card.driver.drain(deadline.saturating_duration_since(Instant::now()));
        let quiet = self.gate.close(deadline).and_then(|()| self.cards.values().try_for_each(drain));
        let result = quiet.and_then(|()| change(self));
        self.resume().and(result)
    }

    /// Binds the loose chunks, and opens the gate unless the program sleeps.
    fn resume(&mut self) -> Result<()> {
        while let Some(&(first, _)) = self.loose.first() {
            let card = self.allocations[&first].card;
            let driver = self.driver_of(first);
            let own: Vec<_> = self.loose.iter().copied().filter(|it| self.allocations[&it.0].card == card).collect();
            let bindings = self.bindings(&own);
            driver.bind(&bindings).inspect_err(|_| driver.unbind(&bindings))?;
            self.loose.retain(|chunk| self.allocations[&chunk.0].card != card);
        }
        if !self.asleep {
            self.gate.open();
        }
        Ok(())
    }
}
