//! Which chunks are in VRAM, on drivers that can move them.
//!
//! A model scans its weights in a cycle, on which any order by recency evicts what is needed next. So chunks have a fixed
//! rank: those of small allocations first, since activations and history are used most for their size, and then the
//! oldest. Once the best are in VRAM, nothing moves until the allocations or the room change.

use std::time::Duration;

use outcore_system::Bytes;

use super::{AllocationId, CardId, ChunkId, Place, Residency};
use crate::{Block, Error, Result, Tier, Transfer};

/// A chunk takes the place of one whose allocation is at least so many times as large.
const OUTRANKS: u64 = 2;
/// Room that was freed less than this ago is left for the program's next allocation.
const CALM: Duration = Duration::from_secs(1);
/// The most that one pause in the background moves.
const MOST_A_PAUSE: Bytes = Bytes::mib(2048);

type Move = (ChunkId, Tier);

impl Residency {
    /// Gives way to the cap and to other programs, and takes room that has returned.
    pub(crate) fn balance(&mut self, patience: Duration) -> Result<()> {
        let is_calm = self.last_free.is_none_or(|time| time.elapsed() >= CALM);
        for card in self.moving_cards() {
            self.survey(card)?;
            let plan = |this: &Self| if this.is_pressed(card) { this.demotion(card) } else { this.gain(card, is_calm) };
            self.carry_out(card, patience, MOST_A_PAUSE, plan)?;
        }
        Ok(())
    }

    /// Returns when this process is within the new cap, or with the old one in force.
    pub(crate) fn set_cap(&mut self, cap: Bytes, patience: Duration) -> Result<()> {
        let cards = self.moving_cards();
        let movable = cards.iter().flat_map(|&card| self.movable(card, Tier::Vram)).map(|it| self.chunk(it).size).sum();
        let stuck = self.cards.keys().filter(|&&card| !self.moves(card)).flat_map(|&card| self.stored(card));
        let fixed = self.held.vram - movable + stuck.map(|chunk| self.chunk(chunk).size).sum();
        if fixed > cap {
            return Err(Error::CannotMove(fixed.rounded_up()));
        }
        let needed = self.held.vram + self.owed;
        let room = cap + self.ram_room() + self.store.size().in_ram;
        if cap < self.cap && needed > room {
            return Err(Error::NoRoom(needed - room));
        }
        let old = std::mem::replace(&mut self.cap, cap);
        let shed = |card| {
            let plan = |this: &Self| (this.spent(Tier::Vram).0 > cap).then(|| this.demotion(card))?;
            self.carry_out(card, patience, Bytes(u64::MAX), plan)
        };
        let mut result = cards.into_iter().try_for_each(shed);
        if self.held.vram > cap {
            (self.cap, result) = (old, result.and(Err(Error::NoRoom(self.held.vram - cap))));
        }
        self.publish();
        result
    }

    /// Moves chunks out until the VRAM has so much room, if they can make it.
    pub(super) fn make_room(&mut self, card: CardId, size: Bytes, patience: Duration) -> Result<()> {
        let room = self.room(card, Tier::Vram);
        if room >= size || !self.moves(card) {
            return Ok(());
        }
        if room + self.movable(card, Tier::Vram).map(|chunk| self.chunk(chunk).size).sum() < size {
            return Err(Error::NoRoom(size));
        }
        let plan = |this: &Self| (this.room(card, Tier::Vram) < size).then(|| this.demotion(card))?;
        self.carry_out(card, patience, Bytes(u64::MAX), plan)
    }

    /// Pins an allocation of one chunk in VRAM, so that it can be exported. The program must be awake.
    pub fn pin_in_vram(&mut self, id: AllocationId, patience: Duration) -> Result<Block> {
        let card = self.allocations[&id].card;
        let size = self.allocations[&id].size;
        if self.allocations[&id].chunks.len() != 1 {
            return Err(Error::CannotMove(size));
        }
        self.back(id, Bytes::ZERO, size)?;
        let is_out = |this: &Self| this.block((id, 0)).is_some_and(|block| block.tier == Tier::Ram);
        if is_out(self) {
            if self.chunk((id, 0)).is_pinned() {
                return Err(Error::StaysInRam);
            }
            self.survey(card)?;
            self.make_room(card, size, patience)?;
            self.carry_out(card, patience, size, |this| is_out(this).then_some(((id, 0), Tier::Vram)))?;
        }
        self.keep_in_place(id)?;
        Ok(self.block((id, 0)).expect("it was just backed"))
    }

    fn moving_cards(&self) -> Vec<CardId> {
        self.cards.keys().copied().filter(|&card| self.moves(card) && self.chunks(card).next().is_some()).collect()
    }

    /// The lower, the sooner in VRAM.
    pub(super) fn rank(&self, chunk: ChunkId) -> (Bytes, ChunkId) {
        (self.allocations[&chunk.0].size, chunk)
    }

    /// Chunks come in while the headroom is free, and leave when half of it is gone, so two programs do not take turns.
    fn is_pressed(&self, card: CardId) -> bool {
        let (used, cap) = self.spent(Tier::Vram);
        used > cap || self.cards[&card].free.0 < self.settings.headroom.0 / 2
    }

    fn demotion(&self, card: CardId) -> Option<Move> {
        let last = self.movable(card, Tier::Vram).max_by_key(|&chunk| self.rank(chunk))?;
        (self.chunk(last).size <= self.ram_room()).then_some((last, Tier::Ram))
    }

    /// A move that brings the best chunk in RAM nearer to VRAM.
    fn gain(&self, card: CardId, is_calm: bool) -> Option<Move> {
        let could_fit = |&chunk: &ChunkId| self.chunk(chunk).size <= self.cap;
        let best = self.movable(card, Tier::Ram).filter(could_fit).min_by_key(|&chunk| self.rank(chunk))?;
        let outranked = |chunk| self.rank(chunk).0.0 >= OUTRANKS * self.rank(best).0.0;
        let could_displace = self.movable(card, Tier::Vram).any(outranked);
        if self.chunk(best).size <= self.room(card, Tier::Vram) {
            return (is_calm || could_displace).then_some((best, Tier::Vram));
        }
        self.demotion(card).filter(|_| could_displace)
    }

    /// Pauses the program only if the plan has a move.
    fn carry_out(
        &mut self,
        card: CardId,
        patience: Duration,
        most: Bytes,
        plan: impl Fn(&Self) -> Option<Move>,
    ) -> Result<()> {
        if self.asleep || plan(self).is_none() {
            return Ok(());
        }
        let driver = self.cards[&card].driver.clone();
        self.pause(patience, |this| {
            let mut copier = driver.copier()?;
            let mut moved = Bytes::ZERO;
            while let Some((chunk, tier)) = plan(this).filter(|_| moved < most) {
                if tier == Tier::Vram {
                    // A card that others have overfilled has gained less than has left it.
                    this.survey(card)?;
                }
                let old = this.block(chunk).expect("only held chunks move");
                let new = this.obtain(chunk, &[tier])?;
                copier.copy(Transfer::whole(old, new)).inspect_err(|_| this.discard(card, new))?;
                driver.unbind(&this.bindings(&[chunk]));
                this.set_place(chunk, Place::Held(new));
                this.loose.insert(chunk);
                moved += new.size;
            }
            Ok(())
        })
    }
}
