//! Memory that the program reaches by its block and not through a view, so that the block must stay.
//!
//! Every byte of an allocation is in one block, whatever reaches it. A pinned range that crosses chunks therefore joins
//! them: their bytes are copied into one block, and their views are bound to that. A chunk that has pins itself keeps its
//! block, and gives up only the end that the range needs.

use std::ops::Range;
use std::time::Duration;

use outcore_system::Bytes;

use super::{Allocation, AllocationId, CHUNK, Chunk, ChunkId, Place, Residency};
use crate::{Block, Error, Result, Tier, Transfer};

/// A range of an allocation that is to lie in one block, and what it needs of that block.
#[derive(Clone, Debug)]
pub struct Pin {
    pub range: Range<Bytes>,
    /// The range's offset in the block is a multiple of this power of two.
    pub alignment: Bytes,
    /// Views are bound in pages of this size, so chunks end only between two.
    pub page: Bytes,
    /// The tiers that the block may be in, the best first.
    pub tiers: Vec<Tier>,
    /// Whether later pins may overlap this one. A pinned block cannot grow, so it then takes in the chunks around it.
    pub leaves_room: bool,
}

impl Pin {
    fn pages(&self) -> Range<Bytes> {
        round_down(self.range.start, self.page)..Bytes(self.range.end.0.next_multiple_of(self.page.0))
    }
}

fn round_down(offset: Bytes, unit: Bytes) -> Bytes {
    Bytes(offset.0 - offset.0 % unit.0)
}

fn overlap(a: &Range<Bytes>, b: &Range<Bytes>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Chunk {
    pub(super) fn is_pinned(&self) -> bool {
        !self.pins.is_empty()
    }

    fn add_pin(&mut self, range: &Range<Bytes>) {
        *self.pins.entry((range.start, range.end)).or_default() += 1;
        self.is_blank = false;
    }

    fn has_pin_in(&self, range: &Range<Bytes>) -> bool {
        self.pins.keys().any(|&(start, end)| overlap(&(start..end), range))
    }

    fn suits(&self, pin: &Pin) -> bool {
        let is_aligned = (pin.range.start - self.origin).0.is_multiple_of(pin.alignment.0);
        is_aligned && matches!(self.place, Place::Held(block) if pin.tiers.contains(&block.tier))
    }
}

impl Allocation {
    /// The chunks under a range, and their neighbours up to the first that has a pin or serves a view apart from the range.
    fn around(&self, range: &Range<Bytes>) -> Range<usize> {
        let views = self.views.values().map(|view| view.offset..view.offset + view.size);
        let apart: Vec<_> = views.filter(|view| !overlap(view, range)).collect();
        let is_spare = |chunk: &&Chunk| !chunk.is_pinned() && !apart.iter().any(|view| overlap(view, &chunk.range));
        let mut chunks = self.under(range.start, range.end - range.start);
        if !self.chunks[chunks.start].is_pinned() {
            chunks.start -= self.chunks[..chunks.start].iter().rev().take_while(is_spare).count();
        }
        if !self.chunks[chunks.end - 1].is_pinned() {
            chunks.end += self.chunks[chunks.end..].iter().take_while(is_spare).count();
        }
        chunks
    }

    /// What one block for these chunks would stand for: all of each, but only the `pages` of one that has pins.
    fn joined_range(&self, chunks: Range<usize>, pages: Range<Bytes>) -> Result<Range<Bytes>> {
        let parts = &self.chunks[chunks];
        let first = &parts[0];
        let last = &parts[parts.len() - 1];
        let start = if first.is_pinned() { pages.start } else { first.range.start };
        let end = if last.is_pinned() { pages.end } else { last.range.end };
        let would_split = parts.len() == 1 && first.is_pinned();
        if would_split || parts.iter().any(|part| part.has_pin_in(&(start..end))) {
            return Err(Error::CannotJoin);
        }
        Ok(start..end)
    }
}

impl Residency {
    /// Hands over the one block behind a range, and the range's offset in it. That block then neither moves nor sleeps.
    /// The program must be awake. It is paused if bytes have to be copied, and a failure changes none.
    pub fn pin(&mut self, id: AllocationId, pin: &Pin, patience: Duration) -> Result<(Block, Bytes)> {
        let allocation = &self.allocations[&id];
        if pin.range.is_empty() || pin.range.end > allocation.size || pin.tiers.is_empty() {
            return Err(Error::CannotJoin);
        }
        let least = |this: &Self| this.allocations[&id].under(pin.range.start, pin.range.end - pin.range.start);
        let wanted = if pin.leaves_room { allocation.around(&pin.range) } else { least(self) };
        let united = match self.unite(id, wanted.clone(), pin, patience) {
            Err(Error::NoRoom(_)) if wanted != least(self) => self.unite(id, least(self), pin, patience),
            united => united,
        };
        let allocation = &self.allocations[&id];
        if !self.moves(allocation.card) {
            // Such a card keeps its promise by holding the VRAM. What a failed join has freed is taken again.
            self.back(id, Bytes::ZERO, allocation.size).ok();
        }
        let index = united?;
        let block = self.block((id, index)).expect("it was just backed");
        let chunk = &mut self.allocation(id).chunks[index];
        chunk.add_pin(&pin.range);
        Ok((block, pin.range.start - chunk.origin))
    }

    /// Undoes one pin of this range.
    pub fn unpin(&mut self, id: AllocationId, range: Range<Bytes>) {
        let allocation = self.allocation(id);
        let index = allocation.under(range.start, range.end - range.start).start;
        let pins = &mut allocation.chunks[index].pins;
        let key = (range.start, range.end);
        let count = pins.get_mut(&key).expect("the range was pinned");
        *count -= 1;
        if *count == 0 {
            pins.remove(&key);
        }
    }

    /// Leaves each chunk of an allocation in its block until the allocation is freed. The program must be awake.
    pub fn keep_in_place(&mut self, id: AllocationId) -> Result<()> {
        self.back(id, Bytes::ZERO, self.size(id))?;
        self.allocation(id).chunks.iter_mut().for_each(|chunk| chunk.add_pin(&chunk.range.clone()));
        Ok(())
    }

    /// Makes one chunk of these, in a block that suits the pin, and returns its index.
    fn unite(&mut self, id: AllocationId, chunks: Range<usize>, pin: &Pin, patience: Duration) -> Result<usize> {
        if chunks.len() == 1 {
            self.back(id, pin.range.start, pin.range.end - pin.range.start)?;
            if self.chunk((id, chunks.start)).suits(pin) {
                return Ok(chunks.start);
            }
        }
        let range = self.allocations[&id].joined_range(chunks.clone(), pin.pages())?;
        // The block starts at a round offset, so that it suits the alignments of later pins too.
        let origin = round_down(range.start, pin.alignment.max(self.chunk_size.min(CHUNK.start)));
        let mut joined = Chunk { origin, size: range.end - origin, ..Chunk::new(range) };
        let (blank, used): (Vec<ChunkId>, Vec<ChunkId>) =
            chunks.clone().map(|index| (id, index)).partition(|&chunk| self.chunk(chunk).is_blank);
        blank.into_iter().for_each(|chunk| self.set_place(chunk, Place::Unbacked));
        let block = self.obtain_joined(id, joined.size, &pin.tiers, patience)?;
        joined.place = Place::Held(block);
        joined.is_blank = used.is_empty();
        if joined.is_blank {
            let index = self.replace(id, chunks, joined);
            return self.resume().map(|()| index);
        }
        let mut is_in_place = false;
        let index = self.pause(patience, |this| {
            this.gather(&used, &joined, block)?;
            is_in_place = true;
            Ok(this.replace(id, chunks, joined))
        });
        if !is_in_place {
            self.discard(self.allocations[&id].card, block);
        }
        index
    }

    fn obtain_joined(&mut self, id: AllocationId, size: Bytes, tiers: &[Tier], patience: Duration) -> Result<Block> {
        let Allocation { card, recipe, .. } = self.allocations[&id];
        self.survey(card)?;
        if tiers[0] == Tier::Vram {
            // Without it the next tier serves, or the lack of room is the error.
            self.make_room(card, size, patience).ok();
            // Loose chunks are known by their indices, which the join changes.
            self.resume()?;
            // A card that others have overfilled has gained less than has left it.
            self.survey(card)?;
        }
        let driver = self.driver_of(id);
        self.take(card, size, tiers, |tier| driver.create(size, tier, recipe)).map(|(block, _)| block)
    }

    /// Copies the bytes that `joined` is to stand for from the chunks that have them into its block.
    fn gather(&self, parts: &[ChunkId], joined: &Chunk, block: Block) -> Result<()> {
        let driver = self.driver_of(parts[0].0);
        let mut copier = driver.copier()?;
        for &part in parts {
            let chunk = self.chunk(part);
            let start = chunk.range.start.max(joined.range.start);
            copier.copy(Transfer {
                from: self.block(part).expect("a chunk that was used has a block while the program is awake"),
                source_offset: start - chunk.origin,
                to: block,
                target_offset: start - joined.origin,
                size: chunk.range.end.min(joined.range.end) - start,
            })?;
        }
        Ok(())
    }

    /// Puts `joined` in the place of these chunks, and returns its index. Those with pins stay, with what they have left.
    fn replace(&mut self, id: AllocationId, chunks: Range<usize>, joined: Chunk) -> usize {
        let parts: Vec<ChunkId> = chunks.clone().map(|index| (id, index)).collect();
        self.driver_of(id).unbind(&self.bindings(&parts));
        for part in parts {
            if !self.chunk(part).is_pinned() {
                self.remove_chunk(part);
            }
        }
        let all = &mut self.allocation(id).chunks;
        let mut kept: Vec<Chunk> = all.drain(chunks.clone()).filter(Chunk::is_pinned).collect();
        let before = kept.partition_point(|chunk| chunk.range.start < joined.range.start);
        kept[..before].iter_mut().for_each(|chunk| chunk.range.end = joined.range.start);
        kept[before..].iter_mut().for_each(|chunk| chunk.range.start = joined.range.end);
        kept.insert(before, joined);
        let changed = chunks.start..chunks.start + kept.len();
        all.splice(chunks.start..chunks.start, kept);
        self.loose.extend(changed.map(|index| (id, index)));
        chunks.start + before
    }
}
