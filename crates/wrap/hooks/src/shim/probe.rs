//! What a driver's virtual memory functions really do, found by trying them before the card's first allocation.
//!
//! Each release of HIP falls short of its header in another way, and distributions patch them, so no version is read.

use outcore_residency::{Ability, Block, Driver, Error, Result, Tier, note};
use outcore_system::Bytes;

use super::Maker;
use super::card::{Card, GRANULE, NON_BLOCKING, access_of};
use super::runtime::*;

/// The mappings of a trial. The first is the smaller, so that no run from the start is as long as the second.
const MAPPINGS: [Bytes; 2] = [GRANULE, Bytes(2 * GRANULE.0)];
const TRIAL_SIZE: u64 = MAPPINGS[0].0 + MAPPINGS[1].0;
/// Other processes change the free VRAM too, so trials are repeated until two in a row agree.
const MOST_TRIALS: usize = 6;
const DEVICE_TO_HOST: u64 = 2;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Workarounds {
    /// HIP checks 2-D and 3-D copies and fills against the mapping in which they start, and 6.1 checks all of them so.
    /// An allocation is then a single chunk.
    pub copies_stay_in_one_mapping: bool,
    /// HIP 7.0 to 7.2 set access only for a size that the first mappings of the reservation add up to. An allocation is
    /// then a single chunk, and the program's own mappings stay, since we could not open one again.
    pub access_counts_from_the_start: bool,
}

/// When the VRAM of a block that was unmapped and released is free again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freed {
    AtOnce,
    /// When the addresses at which it was mapped are freed, as in HIP 7.2.
    WithAddresses,
    /// As in HIP 6.4.0, and for a block of RAM.
    Never,
}

#[derive(Clone, Copy)]
pub struct Findings {
    pub ability: Ability,
    pub workarounds: Workarounds,
    pub freed: Freed,
}

impl Findings {
    pub fn plain(ability: Ability) -> Self {
        Self { ability, workarounds: Workarounds::default(), freed: Freed::AtOnce }
    }

    fn only_places(reason: &str) -> Self {
        note(format_args!("{reason}, so memory stays where it is first placed: it cannot move or sleep"));
        Self::plain(Ability::Places)
    }
}

/// The card's context must be current.
pub fn probe(card: &Card) -> Findings {
    // SAFETY: it takes where to put a size, the properties, and which size.
    let least = unsafe { card.api.get::<u64>(&GRANULARITY, &[pointer(&card.properties(Tier::Vram, 0)), 0]) };
    if !least.is_ok_and(|least| GRANULE.0.is_multiple_of(least)) {
        return Findings::only_places("this driver has no virtual memory functions");
    }
    match card.api.maker {
        Maker::Nvidia => Findings::plain(if maps_ram(card) { Ability::Moves } else { Ability::Sleeps }),
        Maker::Amd => probe_hip(card),
    }
}

fn maps_ram(card: &Card) -> bool {
    let Ok(block) = card.create(GRANULE, Tier::Ram, 0) else { return false };
    let maps = card.with_mapped(block, |_| Ok(())).is_ok();
    card.destroy(block);
    maps
}

fn probe_hip(card: &Card) -> Findings {
    let Some(in_vram) = agreed_outcome(card, Tier::Vram) else {
        return Findings::only_places("a trial of this runtime's virtual memory functions failed");
    };
    if in_vram.freed != Freed::AtOnce {
        return Findings {
            freed: in_vram.freed,
            ..Findings::only_places("this runtime does not free the VRAM that it unmaps")
        };
    }
    // HIP 7.1 and 7.2 accept the host as a location, and give VRAM.
    let is_ram = |it: Outcome| it.freed == Freed::Never && it.workarounds == in_vram.workarounds;
    let ability = if agreed_outcome(card, Tier::Ram).is_some_and(is_ram) { Ability::Moves } else { Ability::Sleeps };
    if ability == Ability::Moves && in_vram.workarounds != Workarounds::default() {
        note("this runtime cannot use an allocation that is cut into chunks, so each is in VRAM or in RAM as a whole");
    }
    Findings { ability, workarounds: in_vram.workarounds, freed: Freed::AtOnce }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Outcome {
    workarounds: Workarounds,
    freed: Freed,
}

fn agreed_outcome(card: &Card, tier: Tier) -> Option<Outcome> {
    let mut last = None;
    for _ in 0..MOST_TRIALS {
        let outcome = Trial::new(card, tier).and_then(Trial::run).ok()?;
        if outcome.is_some() && outcome == last {
            return outcome;
        }
        last = outcome;
    }
    None
}

/// Two mappings side by side in one reservation, as an allocation's chunks are.
struct Trial<'a> {
    card: &'a Card,
    start: u64,
    /// Each block, and its address.
    mapped: Vec<(Block, u64)>,
}

impl<'a> Trial<'a> {
    fn new(card: &'a Card, tier: Tier) -> Result<Self> {
        // SAFETY: it takes where to put an address, a size, and no alignment, hint or flags.
        let start = unsafe { card.api.get(&RESERVE, &[TRIAL_SIZE, 0, 0, 0]) }?;
        let mut trial = Self { card, start, mapped: Vec::new() };
        let mut address = start;
        for size in MAPPINGS {
            let block = card.create(size, tier, 0)?;
            // SAFETY: the range is ours, and not yet mapped.
            unsafe { card.api.call(&MAP, &[address, size.0, 0, block.handle, 0]) }
                .inspect_err(|_| card.destroy(block))?;
            trial.mapped.push((block, address));
            address += size.0;
        }
        Ok(trial)
    }

    /// None if another process has changed the free VRAM meanwhile.
    fn run(mut self) -> Result<Option<Outcome>> {
        // SAFETY: each range that it is given is mapped.
        let open =
            |address, size| unsafe { self.card.api.open(address, size, access_of(self.card.device, READ_WRITE)) };
        let opens_each = self.mapped.iter().all(|&(block, address)| open(address, block.size).is_ok());
        if !opens_each {
            open(self.start, Bytes(TRIAL_SIZE))?;
        }
        let workarounds = Workarounds {
            copies_stay_in_one_mapping: !self.copies_across()?,
            access_counts_from_the_start: !opens_each,
        };
        let card = self.card;
        let mapped = card.free_vram()?;
        self.release();
        let released = card.free_vram()?;
        drop(self);
        let unreserved = card.free_vram()?;
        // The free VRAM may be rounded down to a granule.
        let has_gained = |now: Bytes, size: u64| now.0.abs_diff(mapped.0 + size) <= GRANULE.0;
        let gains =
            [(Freed::AtOnce, TRIAL_SIZE, TRIAL_SIZE), (Freed::WithAddresses, 0, TRIAL_SIZE), (Freed::Never, 0, 0)];
        let seen =
            gains.into_iter().find(|&(_, first, in_all)| has_gained(released, first) && has_gained(unreserved, in_all));
        Ok(seen.map(|(freed, ..)| Outcome { workarounds, freed }))
    }

    /// Whether a plain copy, a 2-D fill and a 2-D copy give the right bytes where they cross into the second mapping.
    fn copies_across(&self) -> Result<bool> {
        const ROW: u64 = 256;
        const ROWS: u64 = 4;
        const FILL: u8 = 0xff;
        let api = self.card.api;
        let first_row = self.start + MAPPINGS[0].0 - ROW;
        let mut expected: [u8; (ROWS * ROW) as usize] = std::array::from_fn(|at| (at % 251) as u8);
        let mut found = [0; (ROWS * ROW) as usize];
        // SAFETY: the rows are mapped, and both arrays live until the stream has finished.
        let copied = unsafe {
            let stream = api.get(&CREATE_STREAM, &[NON_BLOCKING])?;
            let copied = api
                .call(&TO_DEVICE, &[first_row, pointer(&expected), ROWS * ROW, stream])
                .and_then(|()| api.call(&FILL_ROWS, &[first_row, ROW, FILL.into(), ROW / 2, ROWS, stream]))
                .and_then(|()| {
                    api.call(&COPY_ROWS, &[out(&mut found), ROW, first_row, ROW, ROW, ROWS, DEVICE_TO_HOST, stream])
                });
            api.call(&FINISH_STREAM, &[stream]).and(api.call(&DESTROY_STREAM, &[stream]))?;
            copied
        };
        expected.chunks_mut(ROW as usize).for_each(|row| row[..ROW as usize / 2].fill(FILL));
        match copied {
            Err(error @ Error::NoRoom(_)) => Err(error),
            copied => Ok(copied.is_ok() && found == expected),
        }
    }

    /// Does what a sleep does, so the addresses stay reserved.
    fn release(&mut self) {
        for (block, address) in self.mapped.drain(..) {
            // SAFETY: the mapping is ours, and idle.
            unsafe { self.card.api.call(&UNMAP, &[address, block.size.0]) }.ok();
            self.card.destroy(block);
        }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.release();
        // SAFETY: the range is ours, and has no mapping left.
        unsafe { self.card.api.call(&UNRESERVE, &[self.start, TRIAL_SIZE]) }.ok();
    }
}
