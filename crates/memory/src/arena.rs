//! Slabs, and the extents that are cut from them.

use std::collections::BTreeMap;

use outcore_ops::{Error, Place, SlabId, Tier};

use crate::ledger::Ledger;
use crate::{Account, Budgets, Bytes, Entry, OverBudget, Usage};

/// Allocates a slab, as [`outcore_ops::Backend::allocate`] does.
pub type Maker<'a> = &'a mut dyn FnMut(SlabId, Tier, usize) -> Result<(), Error>;

/// A size that every driver allows.
const MAX_SLAB: Bytes = Bytes::mib(1024);

#[derive(Clone, Debug)]
struct Slab {
    tier: Tier,
    bytes: usize,
    /// Whether it has been allocated. Until then it can be lengthened.
    made: bool,
    /// Adds up to `bytes`.
    holders: BTreeMap<Account, usize>,
}

/// All memory under a pair of budgets. Extents are whole granules, so room that one account gives back serves any other.
#[derive(Clone, Debug)]
pub struct Arena {
    ledger: Ledger,
    slab_limit: usize,
    slabs: Vec<Slab>,
    /// The length of each free extent. No two touch.
    free: BTreeMap<Place, usize>,
    demoted: bool,
}

pub(crate) fn granules(bytes: usize) -> usize {
    bytes.next_multiple_of(Place::GRANULE)
}

impl Arena {
    pub fn new(budgets: Budgets) -> Self {
        let slab_limit = budgets.max_allocation.min(MAX_SLAB).as_usize() / Place::GRANULE * Place::GRANULE;
        Self { ledger: Ledger::new(budgets), slab_limit, slabs: Vec::new(), free: BTreeMap::new(), demoted: false }
    }

    pub fn usage(&self) -> Usage {
        Usage { vram: self.ledger.used(Tier::Vram), ram: self.ledger.used(Tier::Ram), disk: Bytes::ZERO }
    }

    pub fn accounts(&self) -> Vec<Entry> {
        self.ledger.entries().collect()
    }

    pub fn tier(&self, place: Place) -> Tier {
        self.slabs[place.slab.0 as usize].tier
    }

    /// The bytes of a tier's slabs.
    pub fn slab_bytes(&self, tier: Tier) -> Bytes {
        self.slabs.iter().filter(|slab| slab.tier == tier).map(|slab| Bytes::of(slab.bytes)).sum()
    }

    /// The longest slab, and so the longest extent.
    pub fn slab_limit(&self) -> usize {
        self.slab_limit
    }

    /// Whether any slab is in RAM because the driver refused it VRAM.
    pub fn demoted(&self) -> bool {
        self.demoted
    }

    /// Makes the slabs that are only planned so far.
    pub fn make_slabs(&mut self, maker: Maker) -> Result<(), Error> {
        for (index, slab) in self.slabs.iter_mut().enumerate().filter(|(_, slab)| !slab.made) {
            maker(SlabId(index as u32), slab.tier, slab.bytes)?;
            slab.made = true;
        }
        Ok(())
    }

    /// What a tier's budget has left.
    pub(crate) fn room(&self, tier: Tier) -> usize {
        self.ledger.room(tier).as_usize()
    }

    /// Charges for memory outside the slabs.
    pub(crate) fn charge(&mut self, tier: Tier, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        self.ledger.charge(tier, account, bytes)
    }

    /// Plans an extent at the end of a slab that is not yet made, or in a new one. Slabs are as long as their extents.
    pub(crate) fn append(&mut self, tier: Tier, account: Account, bytes: usize) -> Result<Place, OverBudget> {
        let bytes = granules(bytes.max(1));
        if bytes > self.slab_limit {
            return Err(OverBudget);
        }
        self.ledger.charge(tier, account, Bytes::of(bytes))?;
        let open = |slab: &Slab| slab.tier == tier && !slab.made && slab.bytes + bytes <= self.slab_limit;
        let index = self.slabs.iter().rposition(open).unwrap_or_else(|| {
            self.slabs.push(Slab { tier, bytes: 0, made: false, holders: BTreeMap::new() });
            self.slabs.len() - 1
        });
        let slab = &mut self.slabs[index];
        *slab.holders.entry(account).or_default() += bytes;
        slab.bytes += bytes;
        Ok(Place { slab: SlabId(index as u32), offset: slab.bytes - bytes })
    }

    /// Makes one more slab, all of it free. The budget must have room. If it is refused VRAM it goes to RAM, where
    /// that budget has room. A failure changes nothing.
    pub(crate) fn grow(&mut self, tier: Tier, bytes: usize, maker: Maker) -> Result<(), Error> {
        self.make_slabs(maker)?;
        let mut grown = self.clone();
        let place = grown.append(tier, Account::Spare, bytes).expect("the caller has looked at the room");
        match grown.make_slabs(maker) {
            Err(Error::OutOfMemory { .. }) if tier == Tier::Vram && self.room(Tier::Ram) >= bytes => {
                return self.grow(Tier::Ram, bytes, maker).map(|()| self.demoted = true);
            }
            result => result?,
        }
        grown.free.insert(place, granules(bytes));
        *self = grown;
        Ok(())
    }

    /// Takes the first free extent of a tier that is long enough.
    pub(crate) fn take(&mut self, tier: Tier, account: Account, bytes: usize) -> Option<Place> {
        let bytes = granules(bytes);
        let (&place, &length) =
            self.free.iter().find(|(place, length)| **length >= bytes && self.tier(**place) == tier)?;
        self.free.remove(&place);
        if length > bytes {
            self.free.insert(place.after(bytes), length - bytes);
        }
        self.hand_over(place, Account::Spare, account, bytes);
        Some(place)
    }

    pub(crate) fn give_back(&mut self, place: Place, account: Account, bytes: usize) {
        let bytes = granules(bytes);
        self.hand_over(place, account, Account::Spare, bytes);
        let length = bytes + self.free.remove(&place.after(bytes)).unwrap_or(0);
        match self.free.range_mut(..place).next_back() {
            Some((before, joined)) if before.after(*joined) == place => *joined += length,
            _ => drop(self.free.insert(place, length)),
        }
    }

    fn hand_over(&mut self, place: Place, from: Account, to: Account, bytes: usize) {
        let slab = &mut self.slabs[place.slab.0 as usize];
        *slab.holders.entry(from).or_default() -= bytes;
        *slab.holders.entry(to).or_default() += bytes;
        self.ledger.transfer(slab.tier, from, to, Bytes::of(bytes));
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::probe::Random;

    use super::*;

    #[test]
    fn room_changes_hands_without_overlap_or_loss() {
        const SLAB: usize = 64 << 10;
        let budgets = Budgets { vram: None, ram: Bytes::mib(1), vram_is_ram: false, max_allocation: Bytes::of(SLAB) };
        for seed in 0..50 {
            let (mut random, mut arena) = (Random(seed), Arena::new(budgets));
            (0..3).for_each(|_| arena.grow(Tier::Ram, SLAB, &mut |_, _, _| Ok(())).unwrap());
            let mut held: Vec<(Place, Account, usize)> = Vec::new();
            for _ in 0..300 {
                if random.below(5) < 2 && !held.is_empty() {
                    let (place, account, bytes) = held.swap_remove(random.below(held.len()));
                    arena.give_back(place, account, bytes);
                    continue;
                }
                let (account, bytes) = ([Account::Context, Account::Experts][random.below(2)], 1 + random.below(9000));
                let Some(place) = arena.take(Tier::Ram, account, bytes) else { continue };
                assert!(place.offset.is_multiple_of(Place::GRANULE) && place.offset + bytes <= SLAB);
                assert!(
                    held.iter().all(|&(other, _, length)| other.after(length) <= place || place.after(bytes) <= other)
                );
                held.push((place, account, bytes));
                let charged = arena.accounts().into_iter().find(|entry| entry.account == account).unwrap();
                let own = held.iter().filter(|extent| extent.1 == account).map(|extent| granules(extent.2));
                assert_eq!((charged.bytes, arena.usage().ram), (Bytes::of(own.sum()), Bytes::of(3 * SLAB)));
            }
            held.into_iter().for_each(|(place, account, bytes)| arena.give_back(place, account, bytes));
            assert!((0..3).all(|_| arena.take(Tier::Ram, Account::Scratch, SLAB).is_some()), "free extents join up");
        }
    }
}
