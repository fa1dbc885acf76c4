//! Gives each extent its slab, once `tier_split` has said how much each tier holds.

mod transition;
mod weights;

use outcore_ops::{ExpertLayer, Graph, Limits, MemoryId, Misses, Move, PageableWeights, Place, Placement, Tier};

pub use self::transition::{Earlier, Transition};
use self::weights::{WeightPlacer, WorkspacePlaces, cpu_takes_experts, place_tables};
use crate::blocks::Home;
use crate::experts::Slots;
use crate::footprint::Footprint;
use crate::kv_needs::{KvNeeds, written_pages};
use crate::pinning::{PinnedStaging, WeightsToPin, weights_allowance};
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
    /// The RAM for the host's copies of routers, where experts are on disk.
    pub router_copy_bytes: usize,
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
    arena.charge(MemoryId::Pageable, Account::Process, Bytes::of(positions * SEQUENCE_BYTES_A_POSITION))?;
    arena.charge(MemoryId::Pageable, Account::Requests, Bytes::of(positions * REQUEST_BYTES_A_POSITION))?;
    for entry in demand.overhead {
        let memory = if entry.tier == Tier::Ram { MemoryId::Pageable } else { budgets.memories.of(entry.tier) };
        arena.charge(memory, entry.account, entry.bytes)?;
    }
    Ok(arena)
}

/// Plans the pinned buffers, once all weights have their slabs.
fn pageable_weights(arena: &mut Arena, staging: PinnedStaging) -> Result<PageableWeights, OverBudget> {
    let PinnedStaging { buffers, bytes_each } = staging;
    let host = arena.budgets.memories.host;
    let is_out_of_reach = |memory: MemoryId| memory == MemoryId::Pageable && memory != host;
    let slabs = arena.slabs().filter(|slab| is_out_of_reach(slab.memory)).map(|slab| slab.id).collect();
    let pinned_staging =
        (0..buffers).map(|_| arena.append(host, Account::PinnedStaging, bytes_each)).collect::<Result<_, _>>()?;
    Ok(PageableWeights { slabs, pinned_staging, bytes_each })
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
        let tables = place_tables(footprint, &mut arena)?;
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
        let least_pinned_pages = step_pages.saturating_sub(vram.pages).min(pages_outside_vram);
        let least_ram_pages = pages_outside_vram.saturating_sub(may_spill).max(least_pinned_pages);

        // Then the expected pages come before all but the least weights that run.
        let shared_vram = if budgets.vram_is_ram { vram.weight_bytes + page_bytes_in_vram } else { 0 };
        let ram_room = match ram_use {
            RamUse::Least => 0,
            RamUse::Full => arena.room(MemoryId::Pageable).saturating_sub(shared_vram),
        };
        let least_weight_bytes = InRam::new(footprint, &vram, 0, slab_limit).bytes(footprint);
        let pages_that_fit = ram_room.saturating_sub(least_weight_bytes) / page_bytes;
        let pages_before_weights = kv.expected.saturating_sub(vram.pages).min(pages_that_fit).max(least_ram_pages);
        let ram_for_weights = ram_room.saturating_sub(pages_before_weights.saturating_mul(page_bytes));
        // The staging buffers for pageable weights take their RAM from weights, which may change what they must hold.
        let has_cpu_share = steps.decode.cpu_tokens > 0;
        let may_split_misses = has_cpu_share && demand.rates.link.is_some() && cpu_takes_experts(demand, footprint);
        let mut staging_bytes = 0;
        let (ram, pinning) = loop {
            let ram = InRam::new(footprint, &vram, ram_for_weights.saturating_sub(staging_bytes), slab_limit);
            let allowance = arena.unspent_pinned().map_or(usize::MAX, |unspent| {
                let unspent = unspent.saturating_sub(2 * ram.on_disk.disk_staging_bytes);
                let kv_bytes = (kv.total + kv.checkpoints).saturating_mul(page_bytes);
                weights_allowance(budgets.pinned.as_usize(), unspent, kv_bytes, least_pinned_pages * page_bytes)
            });
            let cpu_takes_misses = may_split_misses && ram.allows_fetching(footprint);
            let weights =
                WeightsToPin { footprint, vram: &vram, ram: &ram, steps: &steps, cpu_takes_misses, slab_limit };
            let pinning = weights.pin(allowance);
            if pinning.staging.bytes() <= staging_bytes {
                break (ram, pinning);
            }
            staging_bytes = pinning.staging.bytes();
        };

        arena.charge(MemoryId::Pageable, Account::Loader, Bytes::of(ram.router_copy_bytes))?;
        let mut placer = WeightPlacer {
            demand,
            footprint,
            vram: &vram,
            ram: &ram,
            pinning: &pinning,
            has_cpu_share,
            arena: &mut arena,
            workspace: workspace.as_ref().map(WorkspacePlaces::free_list).unwrap_or_default(),
        };
        let runs = placer.dense_runs(&tables)?;
        let slots = placer.expert_slots()?;
        let misses = placer.misses(&slots);
        let route_first_tokens = |stages_experts: bool| if stages_experts { usize::MAX } else { 0 };
        let placement = Placement {
            misses,
            route_first_tokens: route_first_tokens(pinning.decode_stages_experts),
            pageable: pageable_weights(&mut arena, pinning.staging)?,
            experts_on_disk: ram.lacks_experts,
            cpu_keeps: (0..=steps.decode.cpu_tokens).map(|tokens| demand.rates.cpu_keeps(tokens)).collect(),
            ..Placement::fixed(runs.decode, vectors, scratch, exchange)
        };
        let prefill = workspace.map(|WorkspacePlaces { scratch, weight_staging, .. }| {
            let misses = if placement.misses == Misses::None { Misses::None } else { Misses::InPlace };
            let route_first_tokens = route_first_tokens(pinning.prefill_stages_experts);
            let placement =
                Placement { matrices: runs.prefill, scratch, misses, route_first_tokens, ..placement.clone() };
            Phase { limits, placement, weight_staging }
        });

        // Pages get what the weights have left of RAM, and the rest spill.
        arena.charge(fastest, Account::Context, Bytes::of(page_bytes_in_vram))?;
        let ram_pages = match ram_use {
            RamUse::Least => least_ram_pages,
            RamUse::Full => (arena.room(MemoryId::Pageable) / page_bytes)
                .clamp(least_ram_pages, pages_outside_vram + kv.checkpoints),
        };
        let pinnable = arena.unspent_pinned().map_or(usize::MAX, |unspent| unspent / page_bytes);
        // Without KV staging, steps cannot reach pageable pages.
        let least_pinned_pages = if limits.kv_offload.spills { least_pinned_pages } else { least_ram_pages };
        let pinned_pages = ram_pages.min(pinnable).max(least_pinned_pages);
        let spilled = pages_outside_vram.saturating_sub(ram_pages);
        // The slowest level has a spare page, to trade through.
        let needs_spare = ram_pages > pinned_pages && ram_pages == pages_outside_vram;
        let pageable_pages =
            if limits.kv_offload.spills { ram_pages - pinned_pages + usize::from(needs_spare) } else { 0 };
        arena.charge(host, Account::Context, Bytes::of(pinned_pages.saturating_mul(page_bytes)))?;
        arena.charge(MemoryId::Pageable, Account::Context, Bytes::of(pageable_pages.saturating_mul(page_bytes)))?;
        let room = Room {
            vram: vram.pages,
            ram: pinned_pages,
            pageable: pageable_pages,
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
            router_copy_bytes: ram.router_copy_bytes,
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

    /// Whether kernels can address the pages of a step that also captures its sequences' states. Where they cannot address
    /// all pages, they are sure of only those that a step without captures writes.
    pub fn has_room_for_captures(&self) -> bool {
        let Room { vram, ram, pageable, disk, .. } = self.room;
        pageable + disk == 0 || 2 * (vram + ram) >= 3 * self.step_pages
    }

    /// The share of the experts' slots in RAM that are pageable.
    pub fn pageable_expert_share(&self) -> f64 {
        let in_ram = || self.slots.iter().flat_map(|slots| &slots.ram);
        let pageable = in_ram().filter(|&&slot| self.decode.placement.pageable.holds(slot));
        pageable.count() as f64 / in_ram().count().max(1) as f64
    }

    pub fn has_weights_on_disk(&self) -> bool {
        self.on_disk > 0
    }

    pub(crate) fn is_in_ram(&self, place: Place) -> bool {
        self.arena.memory(place).tier() == Tier::Ram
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
        self.room.ram + self.room.pageable > 0 && self.room.vram < self.kv.total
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
