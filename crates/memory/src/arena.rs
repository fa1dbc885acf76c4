//! Slabs, and the extents that are cut from them.

use outcore_ops::{MemoryId, Place, SlabId, SlabOwner, Tier};

use crate::ledger::Ledger;
use crate::{Account, Budgets, Bytes, Entry, OverBudget, Usage};

/// A size that every driver allows.
const MAX_SLAB: Bytes = Bytes::mib(1024);

/// Each group numbers its own slabs, so that those of one can stay while another's are made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Group {
    Layout,
    ExpertsInRam,
    VramPages,
    RamPages,
    /// Copies in RAM of the first group's slabs of VRAM.
    Parked,
}

impl Group {
    const ALL: [Self; 5] = [Self::Layout, Self::ExpertsInRam, Self::VramPages, Self::RamPages, Self::Parked];

    pub fn slab(self, owner: SlabOwner, index: usize) -> SlabId {
        owner.slab((index * Self::ALL.len() + self as usize) as u32)
    }

    /// With the slab's index in it.
    pub fn of(SlabId { index: id, .. }: SlabId) -> (Self, usize) {
        (Self::ALL[id as usize % Self::ALL.len()], id as usize / Self::ALL.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slab {
    pub id: SlabId,
    pub memory: MemoryId,
    pub bytes: usize,
}

impl Slab {
    /// Whether it is RAM that holds nothing but experts.
    pub fn holds_experts(&self) -> bool {
        Group::of(self.id).0 == Group::ExpertsInRam
    }

    /// The RAM that stands in for one of a layout's slabs of VRAM, while that has been given back.
    pub fn parked(self, host: MemoryId) -> Self {
        Self { id: Group::Parked.slab(self.id.owner, Group::of(self.id).1), memory: host, ..self }
    }

    pub fn is_parked(&self) -> bool {
        Group::of(self.id).0 == Group::Parked
    }

    /// The slab that a parked one stands in for.
    pub fn unparked(self, device: MemoryId) -> Self {
        Self { id: Group::Layout.slab(self.id.owner, Group::of(self.id).1), memory: device, ..self }
    }
}

/// All memory under a pair of budgets, as planned. Extents are whole granules.
#[derive(Clone, Debug)]
pub struct Arena {
    pub(crate) budgets: Budgets,
    ledger: Ledger,
    slab_limit: usize,
    /// Of the first two groups.
    slabs: [Vec<Slab>; 2],
}

pub(crate) fn granules(bytes: usize) -> usize {
    bytes.next_multiple_of(Place::GRANULE)
}

impl Arena {
    pub fn new(budgets: Budgets) -> Self {
        let slab_limit = budgets.max_allocation.min(MAX_SLAB).as_usize() / Place::GRANULE * Place::GRANULE;
        Self { budgets, ledger: Ledger::new(budgets), slab_limit, slabs: Default::default() }
    }

    pub fn usage(&self) -> Usage {
        Usage { vram: self.ledger.used(Tier::Vram), ram: self.ledger.used(Tier::Ram), disk: Bytes::ZERO }
    }

    pub fn accounts(&self) -> Vec<Entry> {
        self.ledger.entries().collect()
    }

    pub fn tier(&self, place: Place) -> Tier {
        let (group, index) = Group::of(place.slab);
        self.slabs[group as usize][index].memory.tier()
    }

    /// All but those of pages.
    pub fn slabs(&self) -> impl Iterator<Item = Slab> {
        self.slabs.iter().flatten().copied()
    }

    pub fn slab_bytes(&self, tier: Tier) -> Bytes {
        self.slabs().filter(|slab| slab.memory.tier() == tier).map(|slab| Bytes::of(slab.bytes)).sum()
    }

    /// The longest slab, and so the longest extent.
    pub fn slab_limit(&self) -> usize {
        self.slab_limit
    }

    /// What a tier's budget has left.
    pub(crate) fn room(&self, tier: Tier) -> usize {
        self.ledger.room(tier).as_usize()
    }

    /// Charges for memory outside the slabs.
    pub(crate) fn charge(&mut self, tier: Tier, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        self.ledger.charge(tier, account, bytes)
    }

    /// Plans an extent at the end of a slab, or in a new one. Slabs are as long as their extents.
    pub(crate) fn append(&mut self, tier: Tier, account: Account, bytes: usize) -> Result<Place, OverBudget> {
        let bytes = granules(bytes.max(1));
        if bytes > self.slab_limit {
            return Err(OverBudget);
        }
        self.ledger.charge(tier, account, Bytes::of(bytes))?;
        let group = if (tier, account) == (Tier::Ram, Account::Experts) { Group::ExpertsInRam } else { Group::Layout };
        let slabs = &mut self.slabs[group as usize];
        let memory = self.budgets.memories.of(tier);
        let open = slabs.iter().rposition(|slab| slab.memory == memory && slab.bytes + bytes <= self.slab_limit);
        let index = open.unwrap_or_else(|| {
            slabs.push(Slab { id: group.slab(self.budgets.owner, slabs.len()), memory, bytes: 0 });
            slabs.len() - 1
        });
        slabs[index].bytes += bytes;
        Ok(Place { slab: slabs[index].id, offset: slabs[index].bytes - bytes })
    }
}
