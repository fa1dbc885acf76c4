//! Which of the weights in RAM are pinned, where a driver pins only a part of RAM. The rest are pageable.
//!
//! The CPU computes from pageable RAM in place, and a prefill's loads copy from it to VRAM. Kernels get any other
//! pageable weight through staging buffers in pinned RAM. Dense rows are pinned first, since every token reads them.
//!
//! The weights' allowance does not follow the context's length, so that a trade with KV moves no slab between the two.

use outcore_ops::{Limits, Place};

use crate::footprint::{ExpertClass, Footprint};
use crate::rows::Pieces;
use crate::tier_split::{InRam, InVram, StepMemory};

/// KV gets at most one part in this many of pinned RAM before weights get any, beyond what one step writes.
const KV_SHARE: usize = 4;
/// The weights' allowance is a multiple of one part in this many of the limit, and so outlasts small changes.
const ALLOWANCE_STEPS: usize = 32;
/// Dense rows are staged in pieces of at most these bytes, and of one part in so many of the weights' allowance.
const ROW_STAGING_BYTES: usize = 64 << 20;
const ROW_STAGING_SHARE: usize = 4;

/// The pinned RAM that weights may take, of the `unspent` part of a `limit`.
pub(crate) fn weights_allowance(limit: usize, unspent: usize, kv_bytes: usize, least_kv_bytes: usize) -> usize {
    let allowance = unspent.saturating_sub(kv_bytes.min(unspent / KV_SHARE).max(least_kv_bytes));
    allowance - allowance % (limit / ALLOWANCE_STEPS).max(1)
}

/// The weights of a layout, and how its steps deal with missed experts.
pub(crate) struct WeightsToPin<'a> {
    pub footprint: &'a Footprint<'a>,
    pub vram: &'a InVram,
    pub ram: &'a InRam,
    pub steps: &'a StepMemory,
    /// Whether the CPU can take the pageable misses of every step outside prefill.
    pub cpu_takes_misses: bool,
    pub slab_limit: usize,
}

pub(crate) struct Pinning {
    /// For each product, its first pinned piece. The pieces in RAM before that are pageable.
    pub first_pinned: Vec<usize>,
    /// For each block of dense rows, whether it is pageable. Only a ceded block can be.
    pub pageable_blocks: Vec<bool>,
    /// How many of each class's slots in RAM are pageable.
    pub pageable_experts: Vec<usize>,
    pub staging: PinnedStaging,
    /// Whether the steps of each phase stage experts. Each layer must then wait for its routing.
    pub decode_stages_experts: bool,
    pub prefill_stages_experts: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PinnedStaging {
    pub buffers: usize,
    pub bytes_each: usize,
}

impl PinnedStaging {
    pub fn bytes(self) -> usize {
        self.buffers * self.bytes_each
    }
}

impl Pinning {
    pub fn has_pageable_experts(&self) -> bool {
        self.pageable_experts.iter().any(|&slots| slots > 0)
    }
}

impl WeightsToPin<'_> {
    /// Pins as much as the `allowance` holds. The staging buffers are as large as they must be, even beyond it.
    pub fn pin(&self, allowance: usize) -> Pinning {
        let all_dense = self.rows_in_ram().sum::<usize>();
        let all_experts = self.footprint.bytes_of_experts(&self.ram.experts);
        let ceded = self.vram.blocks.ceded_row_bytes();
        let fits = all_dense + all_experts + ceded <= allowance;

        let for_rows = if fits || all_dense + ceded == 0 { 0 } else { self.row_staging_bytes(allowance) };
        let experts_fit = all_experts == 0 || fits || for_rows + all_dense + all_experts <= allowance;
        let classes = self.footprint.classes.iter().zip(&self.ram.experts).filter(|_| !experts_fit);
        let staged: Vec<StagedExperts> = classes.map(|(class, &slots)| self.staged_experts(class, slots)).collect();
        let staging = self.staging(for_rows, &staged);

        let mut left = allowance.saturating_sub(staging.bytes());
        let first_pinned = self.first_pinned(left, all_dense);
        left = left.saturating_sub(all_dense);
        let pinned_experts = self.footprint.experts_fitting(&self.ram.experts, left);
        left = left.saturating_sub(all_experts);
        let mut pageable_blocks = vec![false; self.vram.blocks.rows.len()];
        for index in self.vram.blocks.ceding_order() {
            let block = &self.vram.blocks.rows[index];
            pageable_blocks[index] = block.is_ceded && block.bytes > left;
            left = left.saturating_sub(block.bytes);
        }
        Pinning {
            first_pinned,
            pageable_blocks,
            pageable_experts: self.ram.experts.iter().zip(pinned_experts).map(|(all, pinned)| all - pinned).collect(),
            staging,
            decode_stages_experts: staged.iter().any(|it| it.in_decode > 0),
            prefill_stages_experts: staged.iter().any(|it| it.in_prefill > 0),
        }
    }

    /// The bytes of each product that RAM holds for good.
    fn rows_in_ram(&self) -> impl Iterator<Item = usize> {
        let cuts = self.vram.home.rows.iter().zip(&self.ram.on_disk.starts);
        self.footprint.products.iter().zip(cuts).map(|(product, (&first, &end))| product.bytes(first..end))
    }

    /// Each product pins the same share, from its end. Its start is what the prefill workspace holds during decode.
    fn first_pinned(&self, room: usize, all_dense: usize) -> Vec<usize> {
        let share = |bytes: usize| (bytes as u128 * room.min(all_dense) as u128 / all_dense.max(1) as u128) as usize;
        let ends = self.footprint.products.iter().zip(&self.ram.on_disk.starts);
        ends.zip(self.rows_in_ram()).map(|((product, &end), bytes)| product.tail(end, share(bytes))).collect()
    }

    fn row_staging_bytes(&self, allowance: usize) -> usize {
        let longest_piece = self.footprint.products.iter().map(Pieces::longest).max().unwrap_or(0);
        let bytes = ROW_STAGING_BYTES.min(allowance / ROW_STAGING_SHARE).min(self.slab_limit);
        (bytes - bytes % Place::GRANULE).max(longest_piece)
    }

    fn staged_experts(&self, class: &ExpertClass, slots_in_ram: usize) -> StagedExperts {
        let of_a_layer = class.most_in_a_layer.min(slots_in_ram);
        let used = self.footprint.expert_layers.iter().map(|layer| layer.used).max().unwrap_or(0);
        let Limits { tokens, .. } = self.steps.decode;
        StagedExperts {
            bytes: class.bytes,
            in_decode: if self.cpu_takes_misses { 0 } else { of_a_layer.min(tokens * used) },
            in_prefill: (self.steps.prefill_workspace)
                .map_or(0, |workspace| of_a_layer.saturating_sub(workspace.weight_staging / class.bytes)),
        }
    }

    fn staging(&self, for_rows: usize, staged: &[StagedExperts]) -> PinnedStaging {
        let in_one_slab = |it: &StagedExperts| {
            let slabs = it.count().div_ceil(self.slab_limit / it.bytes);
            it.count().div_ceil(slabs.max(1)) * it.bytes
        };
        let bytes_each = staged.iter().map(in_one_slab).fold(for_rows, usize::max);
        let needed = staged.iter().filter(|it| it.count() > 0).map(|it| it.count().div_ceil(bytes_each / it.bytes));
        PinnedStaging { buffers: needed.fold(usize::from(for_rows > 0), usize::max), bytes_each }
    }
}

/// The most experts of one class that a layer stages in pinned RAM, in each phase.
struct StagedExperts {
    /// Of one expert.
    bytes: usize,
    in_decode: usize,
    in_prefill: usize,
}

impl StagedExperts {
    fn count(&self) -> usize {
        self.in_decode.max(self.in_prefill)
    }
}
