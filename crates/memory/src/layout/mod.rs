//! Gives each extent its slab, once `tier_split` has said how much each tier holds.

mod transition;
mod weights;

use outcore_ops::{ExpertLayer, Graph, Limits, Misses, Move, Place, Placement};

pub use self::transition::{Earlier, Transition};
use self::weights::{WeightPlacer, WorkspacePlaces};
use crate::blocks::Home;
use crate::experts::Slots;
use crate::footprint::Footprint;
use crate::kv_needs::{KvNeeds, written_pages};
use crate::tier_split::{InRam, InVram, StepMemory};
use crate::{
    Account, Arena, Budgets, Bytes, Demand, DoubleBuffer, ExpertCache, OverBudget, PagePool, PageSlabs, Room, Usage,
};

/// What a sequence keeps for each position: its id and its text.
const SEQUENCE_BYTES_A_POSITION: usize = 48;
/// Each position's share of reading and tokenizing a prompt, of logprobs, and of writing an answer.
const REQUEST_BYTES_A_POSITION: usize = 208;

/// What steps of some sizes are bound with.
#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    pub limits: Limits,
    /// The placement's runs are where the weights stay. [`Layout::streamed`] says where steps read them.
    pub placement: Placement,
    pub weight_staging: Option<DoubleBuffer>,
}

/// Where everything goes, and the memory that holds it. No slab has been made yet.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The phase of the steps within its limits.
    pub decode: Phase,
    /// The phase of larger steps, which take the prefill workspace from weights.
    pub prefill: Option<Phase>,
    /// The moves that put dense rows back into the prefill workspace after prefill.
    pub refill: Vec<Move>,
    pub(crate) home: Home,
    expert_layers: Vec<ExpertLayer>,
    /// For each class of experts.
    slots: Vec<Slots>,
    /// Whether VRAM is a cache of experts from the start, and RAM lacks room for a copy of each.
    lacks_host_copies: bool,
    /// The arena's accounts include the KV's, as it will be when the pool is full.
    pub arena: Arena,
    pub room: Room,
    pub(crate) kv: KvNeeds,
    /// The pool's pages. If `room` holds fewer, another layout must come before they are all held.
    pub(crate) promised: usize,
    pub page_bytes: usize,
    /// The most pages that one step adds.
    pub step_pages: usize,
    pub(crate) expert_capacity: ExpertCapacity,
    /// The bytes of the weights that are not always in VRAM.
    pub(crate) outside_vram: usize,
    /// The bytes of the weights that memory has no room for.
    pub(crate) on_disk: usize,
}

/// The bytes of the experts that have slots while the model decodes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertCapacity {
    pub vram: usize,
    pub vram_and_ram: usize,
}

/// How much RAM a layout gives to weights, and to KV that can spill.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RamUse {
    /// The least that runs.
    Least,
    /// As much as they can use and the budget has.
    Full,
}

/// What a lack of RAM costs the weights. The lesser is the better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RamShortage {
    bytes_on_disk: usize,
    experts_lack_host_copies: bool,
}

impl RamShortage {
    pub const NONE: Self = Self { bytes_on_disk: 0, experts_lack_host_copies: false };
}

/// An arena that is charged with all that lies outside a model's slabs.
fn arena_with_overhead(demand: &Demand, budgets: Budgets, limits: Limits) -> Result<Arena, OverBudget> {
    let mut arena = Arena::new(budgets);
    let positions = demand.contexts * limits.context;
    arena.charge(budgets.memories.host, Account::Process, Bytes::of(positions * SEQUENCE_BYTES_A_POSITION))?;
    arena.charge(budgets.memories.host, Account::Requests, Bytes::of(positions * REQUEST_BYTES_A_POSITION))?;
    for entry in demand.overhead {
        arena.charge(budgets.memories.of(entry.tier), entry.account, entry.bytes)?;
    }
    Ok(arena)
}

impl Layout {
    /// Each piece of the footprint must fit in a slab.
    pub(crate) fn new(
        demand: &Demand,
        footprint: &Footprint,
        budgets: Budgets,
        limits: Limits,
        kv: KvNeeds,
        home: Option<&Home>,
        ram_use: RamUse,
    ) -> Result<Self, OverBudget> {
        let fastest = budgets.fastest();
        let host = budgets.memories.host;
        let page_bytes = footprint.page_bytes;
        let mut arena = arena_with_overhead(demand, budgets, limits)?;
        let slab_limit = arena.slab_limit();

        // First comes what no step can do without.
        let vectors = footprint.vectors.iter().map(|&bytes| arena.append(fastest, Account::Weights, bytes));
        let vectors = vectors.collect::<Result<Vec<Place>, _>>()?;
        let steps = StepMemory::new(demand, footprint, limits, kv, arena.unspent_vram(), slab_limit);
        let scratch = arena.append(fastest, Account::Scratch, steps.scratch)?;
        let exchange = arena.append(host, Account::Exchange, steps.exchange)?;
        let workspace = steps.prefill_workspace.map(|sizes| WorkspacePlaces::append(&mut arena, sizes)).transpose()?;

        // Weights and pages share the rest of VRAM.
        let vram = InVram::new(footprint, kv, home, &arena, steps.prefill_workspace_bytes());
        let page_bytes_in_vram = vram.pages * page_bytes;
        let pages_outside_vram = kv.total - vram.pages;

        // RAM must have the pages that cannot spill. The spill file has a spare page, to trade through.
        let may_spill =
            if limits.kv_offload.spills { (budgets.disk.as_usize() / page_bytes).saturating_sub(1) } else { 0 };
        let step_pages = written_pages(demand.graph, limits);
        let least_ram_pages = pages_outside_vram
            .saturating_sub(may_spill)
            .max(step_pages.saturating_sub(vram.pages))
            .min(pages_outside_vram);

        // Then the expected pages come before all but the least weights that run.
        let shared_vram = if budgets.vram_is_ram { vram.weight_bytes + page_bytes_in_vram } else { 0 };
        let ram_room = match ram_use {
            RamUse::Least => 0,
            RamUse::Full => arena.room(host).saturating_sub(shared_vram),
        };
        let least_weight_bytes = InRam::new(footprint, &vram, 0, slab_limit).bytes(footprint);
        let pages_that_fit = ram_room.saturating_sub(least_weight_bytes) / page_bytes;
        let pages_before_weights = kv.expected.saturating_sub(vram.pages).min(pages_that_fit).max(least_ram_pages);
        let ram_for_weights = ram_room.saturating_sub(pages_before_weights.saturating_mul(page_bytes));
        let ram = InRam::new(footprint, &vram, ram_for_weights, slab_limit);

        let mut placer = WeightPlacer {
            demand,
            footprint,
            vram: &vram,
            ram: &ram,
            has_cpu_share: steps.decode.cpu_tokens > 0,
            arena: &mut arena,
            workspace: workspace.as_ref().map(WorkspacePlaces::free_list).unwrap_or_default(),
        };
        let runs = placer.dense_runs()?;
        let slots = placer.expert_slots()?;
        let placement = Placement {
            misses: placer.misses(&slots),
            experts_on_disk: ram.lacks_experts,
            cpu_keeps: (0..=steps.decode.cpu_tokens).map(|tokens| demand.rates.cpu_keeps(tokens)).collect(),
            ..Placement::fixed(runs.decode, vectors, scratch, exchange)
        };
        let prefill = workspace.map(|WorkspacePlaces { scratch, weight_staging, .. }| {
            let misses = if placement.misses == Misses::None { Misses::None } else { Misses::InPlace };
            let placement = Placement { matrices: runs.prefill, scratch, misses, ..placement.clone() };
            Phase { limits, placement, weight_staging }
        });

        // Pages get what the weights have left of RAM, and the rest spill.
        arena.charge(fastest, Account::Context, Bytes::of(page_bytes_in_vram))?;
        let ram_pages = match ram_use {
            RamUse::Least => least_ram_pages,
            RamUse::Full => (arena.room(host) / page_bytes).clamp(least_ram_pages, pages_outside_vram + kv.checkpoints),
        };
        arena.charge(host, Account::Context, Bytes::of(ram_pages.saturating_mul(page_bytes)))?;
        let spilled = pages_outside_vram.saturating_sub(ram_pages);
        let room = Room {
            vram: vram.pages,
            ram: ram_pages,
            disk: spilled + usize::from(spilled > 0),
            spare_ram: arena.room(host) / page_bytes,
        };

        let expert_bytes_in = |count: fn(&Slots) -> usize| -> usize {
            slots
                .iter()
                .zip(&footprint.classes)
                .map(|(slots, class)| count(slots).min(class.members) * class.bytes)
                .sum()
        };
        Ok(Self {
            decode: Phase { limits: steps.decode, placement, weight_staging: None },
            prefill,
            refill: runs.refill,
            arena,
            room,
            kv,
            promised: kv.total,
            page_bytes,
            step_pages,
            expert_capacity: ExpertCapacity {
                vram: expert_bytes_in(|slots| slots.vram.len() + slots.workspace.len()),
                vram_and_ram: expert_bytes_in(|slots| slots.vram.len() + slots.workspace.len() + slots.ram.len()),
            },
            outside_vram: footprint.matrix_bytes() - vram.weight_bytes,
            on_disk: runs.bytes_on_disk + footprint.expert_bytes
                - expert_bytes_in(|slots| slots.vram.len() + slots.ram.len()),
            lacks_host_copies: vram.home.experts != footprint.expert_counts()
                && ram.experts != footprint.expert_counts(),
            home: vram.home,
            expert_layers: footprint.expert_layers.clone(),
            slots,
        })
    }

    /// A cache of this layout's slots, which are all free.
    pub fn empty_expert_cache(&self) -> ExpertCache {
        ExpertCache::new(self.expert_layers.clone(), self.slots.clone())
    }

    /// The phase of the largest steps. Its runs are the weights' own places, and not copies.
    pub fn largest(&self) -> &Phase {
        self.prefill.as_ref().unwrap_or(&self.decode)
    }

    /// The placement that a phase's steps run with.
    pub fn streamed(&self, phase: &Phase, graph: &Graph) -> Placement {
        let mut placement = phase.placement.clone();
        if let Some(staging) = phase.weight_staging {
            staging.stream(graph, &mut placement, |place| self.is_in_ram(place));
        }
        placement
    }

    /// This layout for a pool of more pages than it has room for.
    pub(crate) fn promising(self, pages: usize) -> Self {
        Self { promised: pages, ..self }
    }

    pub fn pool(&self) -> PagePool {
        let Budgets { memories, owner, .. } = self.arena.budgets;
        let slabs = PageSlabs { memories, owner, page_bytes: self.page_bytes, slab_limit: self.arena.slab_limit() };
        PagePool::new(slabs, self.promised, self.room)
    }

    /// Whether room could change hands between weights and KV: some of either is outside the fastest tier.
    pub fn is_elastic(&self) -> bool {
        self.room.disk > 0
            || self.on_disk > 0
            || self.uses_vram() && (self.has_offloaded_pages() || self.outside_vram > 0)
    }

    /// Whether a full pool would send weights or pages to a slower path, for lack of RAM.
    pub fn is_crowded(&self) -> bool {
        self.promised > self.kv.total || self.room.disk > 0 || self.ram_shortage() != RamShortage::NONE
    }

    pub fn has_weights_on_disk(&self) -> bool {
        self.on_disk > 0
    }

    pub(crate) fn is_in_ram(&self, place: Place) -> bool {
        self.arena.memory(place) == self.arena.budgets.memories.host
    }

    pub fn uses_vram(&self) -> bool {
        self.arena.usage().vram > Bytes::ZERO
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage { disk: Bytes::of(self.room.disk * self.page_bytes), ..self.arena.usage() }
    }

    /// Whether all weights are in VRAM, with the KV that comes before them.
    pub(crate) fn is_resident(&self) -> bool {
        self.outside_vram == 0 && self.room.vram >= self.kv.early().max(self.kv.least_in_vram)
    }

    /// Whether VRAM lacks room for some of the pages that sequences may hold.
    pub(crate) fn has_offloaded_pages(&self) -> bool {
        self.room.ram > 0 && self.room.vram < self.kv.total
    }

    pub(crate) fn ram_shortage(&self) -> RamShortage {
        RamShortage { bytes_on_disk: self.on_disk, experts_lack_host_copies: self.lacks_host_copies }
    }

    /// Whether some weights take a slow path here that none take in `other`.
    pub(crate) fn adds_slow_path_to(&self, other: &Self) -> bool {
        let leaves_vram = self.outside_vram > 0 && other.outside_vram == 0;
        let loses_host_copies = self.lacks_host_copies && !other.lacks_host_copies;
        let reaches_disk = self.on_disk > 0 && other.on_disk == 0;
        leaves_vram || loses_host_copies || reaches_disk
    }
}
