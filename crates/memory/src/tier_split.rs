//! How much of everything each tier holds, once the step's limits are chosen.
//!
//! VRAM goes first to scratch and vectors, then to the pages that come before weights, then to dense matrices, which
//! every token reads, then to experts, and then to the rest of the KV. RAM goes to what is left, in the order of KV,
//! dense matrices and experts; but KV that is not expected comes last, if it can spill. Weights that fit in neither
//! stay on disk.
//!
//! Where weights leave VRAM, large steps have a scratch of their own and a double buffer to stage weights in. These are
//! the *prefill workspace*: VRAM that holds copies of weights while the steps are small.

use outcore_ops::{Limits, Place};

use crate::arena::granules;
use crate::blocks::{Blocks, Home};
use crate::footprint::{ExpertClass, Footprint};
use crate::kv_needs::{KvNeeds, decode_kv_staging};
use crate::rows::{Pieces, RowsOnDisk, cut_evenly, cut_largest};
use crate::streaming::route_first_tokens;
use crate::{Arena, Demand};

/// Up to this many tokens, kernels read each weight once, and a step uses too few experts to stream them all.
const DECODE_TOKENS: usize = 64;
/// Where only experts leave VRAM, a step moves only those that it chooses, and so needs no prefill workspace, while it has
/// at most [`route_first_tokens`]. The scratch of such steps takes at most one part in this many of VRAM.
const ROUTED_SCRATCH_SHARE: usize = 32;
/// In steps of up to this many tokens, the CPU takes a share of the weights.
const CPU_SHARE_TOKENS: usize = 16;
/// A staging buffer for weights takes at most one part in this many of VRAM.
const WEIGHT_STAGING_SHARE: usize = 8;
/// Copies of routers take at most one part in this many of the RAM that experts have beyond the least.
const ROUTER_COPY_SHARE: usize = 8;

/// The bytes of the prefill workspace's parts.
#[derive(Clone, Copy)]
pub(crate) struct PrefillWorkspace {
    pub scratch: usize,
    /// Each of the two staging buffers for weights. It may be 0.
    pub weight_staging: usize,
}

/// The memory that steps work in.
pub(crate) struct StepMemory {
    /// The limits of the steps that need no prefill workspace.
    pub decode: Limits,
    /// The bytes of those steps' scratch, and of every step's inputs and logits.
    pub scratch: usize,
    pub exchange: usize,
    pub prefill_workspace: Option<PrefillWorkspace>,
}

impl StepMemory {
    /// `vram` is what the vectors leave, if there is such a tier.
    pub fn new(
        demand: &Demand,
        footprint: &Footprint,
        limits: Limits,
        kv: KvNeeds,
        vram: Option<usize>,
        slab_limit: usize,
    ) -> Self {
        let prefill_needs = (demand.needs)(limits);
        let prefill_scratch = granules(prefill_needs.scratch.max(1));
        let one_phase = Self {
            decode: limits,
            scratch: prefill_scratch,
            exchange: prefill_needs.exchange,
            prefill_workspace: None,
        };
        let Some(vram) = vram else { return one_phase };
        let room = vram.saturating_sub(prefill_scratch);
        if footprint.matrix_bytes() + kv.bytes_before_weights(room, footprint.page_bytes) <= room {
            return one_phase;
        }

        let cpu_tokens = if demand.rates.cpu.is_some() { CPU_SHARE_TOKENS } else { 0 };
        let decode_with = |tokens: usize| {
            let decode = Limits { tokens: limits.tokens.min(tokens.max(limits.outputs)), cpu_tokens, ..limits };
            if decode.tokens < limits.tokens {
                Limits { kv_offload: decode_kv_staging(decode), ..decode }
            } else {
                decode
            }
        };
        let dense_rows_stay = footprint.dense_bytes + kv.bytes_before_weights(room, footprint.page_bytes) <= room;
        let routed_tokens = if dense_rows_stay { route_first_tokens(&footprint.expert_layers) } else { 0 };
        let halves = std::iter::successors(Some(routed_tokens.min(limits.tokens / 2)), |tokens| Some(tokens / 2));
        let is_modest = |decode: &Limits| (demand.needs)(*decode).scratch <= vram / ROUTED_SCRATCH_SHARE;
        let routed = halves.take_while(|&tokens| tokens > DECODE_TOKENS).map(decode_with).find(is_modest);
        let decode = routed.unwrap_or(decode_with(DECODE_TOKENS));
        let has_larger_steps = decode.tokens < limits.tokens;
        let decode_needs = (demand.needs)(decode);
        let scratch = granules(decode_needs.scratch.max(1));
        let exchange = decode_needs.exchange.max(prefill_needs.exchange);
        if !has_larger_steps {
            return if scratch <= vram {
                Self { decode, scratch, exchange, prefill_workspace: None }
            } else {
                one_phase
            };
        }

        let Some(room) = room.checked_sub(scratch) else { return one_phase };
        let products = footprint.products.iter().filter(|product| product.takes_all_tokens).map(Pieces::total);
        let layers = footprint.expert_layers.iter().map(|layer| layer.experts.len() * layer.bytes);
        let largest_load = products.chain(layers).max().unwrap_or(0);
        let staging = largest_load.min(slab_limit).min(vram / WEIGHT_STAGING_SHARE).min(room / 2);
        let workspace =
            PrefillWorkspace { scratch: prefill_scratch, weight_staging: staging - staging % Place::GRANULE };
        Self { decode, scratch, exchange, prefill_workspace: Some(workspace) }
    }

    pub fn prefill_workspace_bytes(&self) -> usize {
        self.prefill_workspace.map_or(0, |workspace| workspace.scratch + 2 * workspace.weight_staging)
    }
}

/// What VRAM holds beside the memory that steps work in.
pub(crate) struct InVram {
    pub home: Home,
    pub blocks: Blocks,
    /// The slots of each class outside the prefill workspace.
    pub experts: Vec<usize>,
    pub pages: usize,
    /// The bytes of the blocks that have not been ceded.
    pub weight_bytes: usize,
}

impl InVram {
    /// `room` is what the prefill workspace leaves. Weights fill what pages leave of it, as a new home or as the part of
    /// a given one that fits.
    pub fn new(footprint: &Footprint, kv: KvNeeds, home: Option<&Home>, arena: &Arena, workspace_bytes: usize) -> Self {
        let Footprint { products, page_bytes, dense_bytes, .. } = footprint;
        let room = arena.unspent_vram().unwrap_or(0);
        let for_weights = room.saturating_sub(kv.bytes_before_weights(room + workspace_bytes, *page_bytes));
        let home = home.cloned().unwrap_or_else(|| {
            let decode_rows = cut_largest(products, for_weights + workspace_bytes);
            let rows = cut_evenly(products, &decode_rows, for_weights);
            let experts =
                footprint.experts_fitting(&footprint.expert_counts(), for_weights.saturating_sub(*dense_bytes));
            Home { rows, decode_rows, experts }
        });
        let mut blocks = Blocks::of(footprint, &home, arena.slab_limit());
        blocks.cede(footprint, for_weights);
        let weight_bytes = blocks.held_bytes(footprint);
        let pages = kv.most_in_vram.min((room - weight_bytes) / page_bytes);
        Self { home, experts: blocks.expert_slots(), blocks, pages, weight_bytes }
    }
}

/// The weights that RAM holds.
pub(crate) struct InRam {
    /// RAM has the dense rows that are neither in VRAM nor among these.
    pub on_disk: RowsOnDisk,
    /// The slots of each class.
    pub experts: Vec<usize>,
    /// Whether some experts have a slot in neither memory.
    pub lacks_experts: bool,
    /// The room for the copies of routers that guess which of those to read ahead.
    pub router_copy_bytes: usize,
    /// The bytes of the dense blocks that VRAM has ceded.
    ceded_bytes: usize,
}

impl InRam {
    /// Takes the least that runs, if `room` is less than that.
    pub fn new(footprint: &Footprint, vram: &InVram, room: usize, slab_limit: usize) -> Self {
        let ceded_bytes = vram.blocks.ceded_row_bytes();
        let room = room.saturating_sub(ceded_bytes);
        // Experts without host copies need a slot each outside VRAM, and one more to trade through.
        let enough = |(class, &in_vram): (&ExpertClass, &usize)| match class.members - in_vram {
            0 => 0,
            outside => class.members.min(outside + 1),
        };
        let enough: Vec<usize> = footprint.classes.iter().zip(&vram.experts).map(enough).collect();
        let least: Vec<usize> =
            footprint.classes.iter().zip(&enough).map(|(class, &all)| class.most_in_a_layer.min(all)).collect();
        let spare = room.saturating_sub(footprint.bytes_of_experts(&least));
        let on_disk = RowsOnDisk::new(&footprint.products, &vram.home.rows, spare, slab_limit);
        let host_copies_fit = on_disk.ram_bytes + footprint.expert_bytes <= room;
        let lacking: Vec<usize> = enough.iter().zip(&least).map(|(enough, least)| enough - least).collect();
        let for_more = spare.saturating_sub(on_disk.ram_bytes);
        let router_copy_bytes = match footprint.bytes_of_experts(&lacking) > for_more && !host_copies_fit {
            true => footprint.router_copy_bytes.min(for_more / ROUTER_COPY_SHARE),
            false => 0,
        };
        // A model that is at home in VRAM takes RAM only for the experts that it has ceded.
        let experts: Vec<usize> = if vram.home.experts != footprint.expert_counts() && host_copies_fit {
            footprint.expert_counts()
        } else {
            let more = footprint.experts_fitting(&lacking, for_more - router_copy_bytes);
            least.iter().zip(more).map(|(least, more)| least + more).collect()
        };
        let lacks_experts = experts.iter().zip(&enough).any(|(slots, enough)| slots < enough);
        Self { on_disk, experts, lacks_experts, router_copy_bytes, ceded_bytes }
    }

    /// Whether a step may overwrite slots of VRAM. Each expert needs a host copy, and no failed read may end the step.
    pub fn allows_fetching(&self, footprint: &Footprint) -> bool {
        self.experts == footprint.expert_counts() && self.on_disk.disk_staging_bytes == 0
    }

    pub fn bytes(&self, footprint: &Footprint) -> usize {
        self.ceded_bytes + self.on_disk.ram_bytes + self.router_copy_bytes + footprint.bytes_of_experts(&self.experts)
    }
}
