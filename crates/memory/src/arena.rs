//! Slabs, and the extents that are cut from them.

use std::collections::BTreeMap;

use outcore_ops::{MemoryId, Place, SlabId, SlabOwner, Tier};

use crate::accounts::PlanAccounts;
use crate::{Account, Budgets, Bytes, Entry, OverBudget, Usage};

/// A size that every driver allows.
const MAX_SLAB: Bytes = Bytes::mib(1024);

/// Each group numbers its own slabs, so that those of one can stay while another's are made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlabGroup {
    /// Vectors, and the memory that steps work in.
    Steps,
    /// Blocks of dense rows in VRAM.
    RowBlocks,
    /// The same blocks in RAM, once KV has taken their VRAM.
    CededRowBlocks,
    /// The dense rows that VRAM never holds.
    RowsInRam,
    /// Blocks of slots in VRAM, each for one class of experts.
    ExpertBlocks,
    ExpertsInRam,
    /// The page pool's slabs.
    Pages,
    /// Copies in RAM of a layout's slabs of VRAM.
    Parked,
}

impl SlabGroup {
    const ALL: [Self; 8] = [
        Self::Steps,
        Self::RowBlocks,
        Self::CededRowBlocks,
        Self::RowsInRam,
        Self::ExpertBlocks,
        Self::ExpertsInRam,
        Self::Pages,
        Self::Parked,
    ];

    pub fn slab(self, owner: SlabOwner, index: usize) -> SlabId {
        owner.slab((index * Self::ALL.len() + self as usize) as u32)
    }

    pub fn of(slab: SlabId) -> Self {
        Self::ALL[slab.index as usize % Self::ALL.len()]
    }

    /// A slab's index in its group.
    pub fn index(slab: SlabId) -> usize {
        slab.index as usize / Self::ALL.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slab {
    pub id: SlabId,
    pub memory: MemoryId,
    pub bytes: usize,
}

impl Slab {
    /// Whether the slab is RAM that holds nothing but experts.
    pub fn holds_experts(&self) -> bool {
        SlabGroup::of(self.id) == SlabGroup::ExpertsInRam
    }

    /// The RAM that stands in for one of a layout's slabs of VRAM, while that has been given back.
    pub fn parked(self, host: MemoryId) -> Self {
        Self { id: SlabGroup::Parked.slab(self.id.owner, self.id.index as usize), memory: host, ..self }
    }

    pub fn is_parked(&self) -> bool {
        SlabGroup::of(self.id) == SlabGroup::Parked
    }

    /// The slab that a parked one stands in for.
    pub fn unparked(self, device: MemoryId) -> Self {
        Self { id: self.id.owner.slab(SlabGroup::index(self.id) as u32), memory: device, ..self }
    }
}

/// All of one model's memory, as planned. Extents are whole granules.
#[derive(Clone, Debug)]
pub struct Arena {
    pub(crate) budgets: Budgets,
    accounts: PlanAccounts,
    slab_limit: usize,
    slabs: BTreeMap<SlabId, Slab>,
    /// The slabs of [`SlabGroup::Steps`] and [`SlabGroup::RowsInRam`], which grow by their extents.
    growing: Vec<SlabId>,
}

pub(crate) fn granules(bytes: usize) -> usize {
    bytes.next_multiple_of(Place::GRANULE)
}

impl Arena {
    pub fn new(budgets: Budgets) -> Self {
        let slab_limit = budgets.max_allocation.min(MAX_SLAB).as_usize() / Place::GRANULE * Place::GRANULE;
        Self { budgets, accounts: PlanAccounts::new(budgets), slab_limit, slabs: BTreeMap::new(), growing: Vec::new() }
    }

    pub fn usage(&self) -> Usage {
        let of = |tier| self.accounts.sum(|memory, _| memory.tier() == tier);
        Usage { vram: of(Tier::Vram), ram: of(Tier::Ram), disk: Bytes::ZERO }
    }

    /// The pinned part of the usage of RAM.
    pub fn pinned(&self) -> Bytes {
        self.accounts.sum(|memory, _| memory == MemoryId::Pinned)
    }

    /// The weights and KV that a GPU cannot address.
    pub(crate) fn pageable(&self) -> Bytes {
        let is_gpu = self.budgets.memories.device.is_some();
        self.accounts.sum(|memory, account| is_gpu && memory == MemoryId::Pageable && account.is_in_slabs())
    }

    pub fn accounts(&self) -> Vec<Entry> {
        self.accounts.entries().collect()
    }

    /// The memory that one of the arena's extents is in.
    pub fn memory(&self, place: Place) -> MemoryId {
        self.slabs[&place.slab].memory
    }

    /// The planned slabs. The page pool allocates and tracks its own.
    pub fn slabs(&self) -> impl Iterator<Item = Slab> {
        self.slabs.values().copied()
    }

    pub(crate) fn slab(&self, id: SlabId) -> Option<Slab> {
        self.slabs.get(&id).copied()
    }

    pub fn slab_bytes(&self, tier: Tier) -> Bytes {
        self.slabs().filter(|slab| slab.memory.tier() == tier).map(|slab| Bytes::of(slab.bytes)).sum()
    }

    /// The longest slab, and so the longest extent.
    pub fn slab_limit(&self) -> usize {
        self.slab_limit
    }

    /// The most that can still be charged to a memory.
    pub(crate) fn room(&self, memory: MemoryId) -> usize {
        self.accounts.room(memory).as_usize()
    }

    /// How much more may be pinned, if less than all RAM can be.
    pub(crate) fn unspent_pinned(&self) -> Option<usize> {
        self.budgets.limits_pinning().then(|| self.accounts.unspent_pinned().as_usize())
    }

    /// What the budget of VRAM has left, if there is one. Where VRAM is taken from RAM, RAM may allow less.
    pub(crate) fn unspent_vram(&self) -> Option<usize> {
        self.budgets.vram.and(self.budgets.memories.device).map(|device| self.accounts.unspent(device).as_usize())
    }

    /// Charges for memory outside the planned slabs.
    pub(crate) fn charge(&mut self, memory: MemoryId, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        self.accounts.charge(memory, account, bytes)
    }

    /// Plans a whole slab of a group that holds weights, and returns its start.
    pub(crate) fn add_block(
        &mut self,
        group: SlabGroup,
        index: usize,
        memory: MemoryId,
        bytes: usize,
    ) -> Result<Place, OverBudget> {
        let holds_experts = matches!(group, SlabGroup::ExpertBlocks | SlabGroup::ExpertsInRam);
        self.charge(memory, if holds_experts { Account::Experts } else { Account::Weights }, Bytes::of(bytes))?;
        let id = group.slab(self.budgets.owner, index);
        self.slabs.insert(id, Slab { id, memory, bytes });
        Ok(Place { slab: id, offset: 0 })
    }

    /// Plans an extent for vectors, or for steps to work in.
    pub(crate) fn append(&mut self, memory: MemoryId, account: Account, bytes: usize) -> Result<Place, OverBudget> {
        self.append_in(SlabGroup::Steps, memory, account, bytes)
    }

    pub(crate) fn append_rows_in_ram(&mut self, memory: MemoryId, bytes: usize) -> Result<Place, OverBudget> {
        self.append_in(SlabGroup::RowsInRam, memory, Account::Weights, bytes)
    }

    /// Plans an extent at the end of a slab, or in a new one. Slabs are as long as their extents.
    fn append_in(
        &mut self,
        group: SlabGroup,
        memory: MemoryId,
        account: Account,
        bytes: usize,
    ) -> Result<Place, OverBudget> {
        let bytes = granules(bytes.max(1));
        if bytes > self.slab_limit {
            return Err(OverBudget);
        }
        self.accounts.charge(memory, account, Bytes::of(bytes))?;
        let of_group = || self.growing.iter().copied().filter(|&id| SlabGroup::of(id) == group);
        let has_room = |id: &SlabId| self.slabs[id].memory == memory && self.slabs[id].bytes + bytes <= self.slab_limit;
        let id = of_group().rfind(has_room).unwrap_or_else(|| group.slab(self.budgets.owner, of_group().count()));
        let slab = self.slabs.entry(id).or_insert_with(|| {
            self.growing.push(id);
            Slab { id, memory, bytes: 0 }
        });
        slab.bytes += bytes;
        Ok(Place { slab: id, offset: slab.bytes - bytes })
    }
}
