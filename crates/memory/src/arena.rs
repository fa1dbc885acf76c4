//! Slabs, and the extents that are cut from them.

use outcore_ops::{MemoryId, Place, SlabId, SlabOwner, Tier};

use crate::accounts::PlanAccounts;
use crate::footprint::ExpertClass;
use crate::{Account, Budgets, Bytes, Entry, OverBudget, Usage};

/// A size that every driver allows.
const MAX_SLAB: Bytes = Bytes::mib(1024);
/// The longest block of experts. A trade fills one block of each class again, and drivers round each up by some MiB.
const MAX_BLOCK: Bytes = Bytes::mib(256);

/// Each group numbers its own slabs, so that those of one can stay while another's are made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlabGroup {
    /// All of a layout's slabs but those of the next two groups.
    Layout,
    ExpertsInRam,
    /// The slots of VRAM, in *blocks*: slabs of one class each, which come and go while the others stay.
    ExpertBlocks,
    /// The page pool's slabs.
    Pages,
    /// Copies in RAM of a layout's slabs of VRAM.
    Parked,
}

impl SlabGroup {
    const ALL: [Self; 5] = [Self::Layout, Self::ExpertsInRam, Self::ExpertBlocks, Self::Pages, Self::Parked];

    pub fn slab(self, owner: SlabOwner, index: usize) -> SlabId {
        owner.slab((index * Self::ALL.len() + self as usize) as u32)
    }

    fn of(slab: SlabId) -> Self {
        Self::ALL[slab.index as usize % Self::ALL.len()]
    }

    /// A slab's index in its group.
    fn index(slab: SlabId) -> usize {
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

    /// Whether the slab is VRAM that holds nothing but experts.
    pub fn is_expert_block(&self) -> bool {
        SlabGroup::of(self.id) == SlabGroup::ExpertBlocks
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
    /// The slabs of [`SlabGroup::Layout`], in whichever memory, and those of the next two groups.
    layout_slabs: Vec<Slab>,
    expert_slabs: Vec<Slab>,
    expert_blocks: Vec<Slab>,
}

pub(crate) fn granules(bytes: usize) -> usize {
    bytes.next_multiple_of(Place::GRANULE)
}

impl Arena {
    pub fn new(budgets: Budgets) -> Self {
        let slab_limit = budgets.max_allocation.min(MAX_SLAB).as_usize() / Place::GRANULE * Place::GRANULE;
        let accounts = PlanAccounts::new(budgets);
        Self {
            budgets,
            accounts,
            slab_limit,
            layout_slabs: Vec::new(),
            expert_slabs: Vec::new(),
            expert_blocks: Vec::new(),
        }
    }

    pub fn usage(&self) -> Usage {
        let of = |tier| self.accounts.entries().filter(|entry| entry.tier == tier).map(|entry| entry.bytes).sum();
        Usage { vram: of(Tier::Vram), ram: of(Tier::Ram), disk: Bytes::ZERO }
    }

    pub fn accounts(&self) -> Vec<Entry> {
        self.accounts.entries().collect()
    }

    /// The memory that one of the arena's extents is in.
    pub fn memory(&self, place: Place) -> MemoryId {
        match SlabGroup::of(place.slab) {
            SlabGroup::ExpertsInRam => self.budgets.memories.host,
            SlabGroup::ExpertBlocks => self.budgets.fastest(),
            _ => self.layout_slabs[SlabGroup::index(place.slab)].memory,
        }
    }

    /// The planned slabs. The page pool allocates and tracks its own.
    pub fn slabs(&self) -> impl Iterator<Item = Slab> {
        self.layout_slabs.iter().chain(&self.expert_slabs).chain(&self.expert_blocks).copied()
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

    /// What the budget of VRAM has left, if there is one. Where VRAM is taken from RAM, RAM may allow less.
    pub(crate) fn unspent_vram(&self) -> Option<usize> {
        self.budgets.vram.and(self.budgets.memories.device).map(|device| self.accounts.unspent(device).as_usize())
    }

    /// Charges for memory outside the planned slabs.
    pub(crate) fn charge(&mut self, memory: MemoryId, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        self.accounts.charge(memory, account, bytes)
    }

    /// Plans so many slots of VRAM for each class of experts. A class's first slots have the same places in any plan.
    pub(crate) fn append_expert_blocks(
        &mut self,
        classes: &[ExpertClass],
        counts: &[usize],
    ) -> Result<Vec<Vec<Place>>, OverBudget> {
        let memory = self.budgets.fastest();
        let mut slots_of_classes = Vec::new();
        for (index, (class, &count)) in classes.iter().zip(counts).enumerate() {
            let bytes = granules(class.bytes);
            self.charge(memory, Account::Experts, Bytes::of(count * bytes))?;
            let in_full_block = (MAX_BLOCK.as_usize().min(self.slab_limit) / bytes).max(1);
            let mut slots = Vec::new();
            for block in 0..count.div_ceil(in_full_block) {
                let id = SlabGroup::ExpertBlocks.slab(self.budgets.owner, block * classes.len() + index);
                let in_block = in_full_block.min(count - slots.len());
                self.expert_blocks.push(Slab { id, memory, bytes: in_block * bytes });
                slots.extend((0..in_block).map(|slot| Place { slab: id, offset: slot * bytes }));
            }
            slots_of_classes.push(slots);
        }
        Ok(slots_of_classes)
    }

    /// Plans an extent at the end of a slab, or in a new one. Slabs are as long as their extents.
    pub(crate) fn append(&mut self, memory: MemoryId, account: Account, bytes: usize) -> Result<Place, OverBudget> {
        let bytes = granules(bytes.max(1));
        if bytes > self.slab_limit {
            return Err(OverBudget);
        }
        self.accounts.charge(memory, account, Bytes::of(bytes))?;
        let (group, slabs) = if memory == self.budgets.memories.host && account == Account::Experts {
            (SlabGroup::ExpertsInRam, &mut self.expert_slabs)
        } else {
            (SlabGroup::Layout, &mut self.layout_slabs)
        };
        let open = slabs.iter().rposition(|slab| slab.memory == memory && slab.bytes + bytes <= self.slab_limit);
        let index = open.unwrap_or_else(|| {
            slabs.push(Slab { id: group.slab(self.budgets.owner, slabs.len()), memory, bytes: 0 });
            slabs.len() - 1
        });
        slabs[index].bytes += bytes;
        Ok(Place { slab: slabs[index].id, offset: slabs[index].bytes - bytes })
    }
}
