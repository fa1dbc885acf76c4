//! What KV asks of a layout: pages, and staging buffers through which steps read the pages that are outside VRAM.

use outcore_ops::kv_chunks::SEGMENT_PAGES;
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, KvOffload, Limits};

use crate::{Budgets, Demand, Plan};

/// The positions that most conversations stay within. Their pages come before weights.
pub(crate) const EARLY_POSITIONS: usize = 6144;
/// A staging buffer for KV takes at most these bytes, and one part in so many of its memory.
const KV_STAGING_BYTES: usize = 64 << 20;
const KV_STAGING_SHARE: usize = 64;
/// In steps of up to this many tokens, the CPU takes a share of attention.
const CPU_ATTENTION_TOKENS: usize = 4;
/// Spare RAM keeps so many checkpoints of each sequence's state.
const CHECKPOINTS: usize = 4;

/// Counts of pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KvNeeds {
    /// The pages that sequences may hold.
    pub total: usize,
    /// The pages that steps are expected to read.
    pub expected: usize,
    /// The pages that VRAM holds, whatever weights must leave it for them.
    pub least_in_vram: usize,
    pub most_in_vram: usize,
    /// The pages of one sequence's state, which are among the expected.
    pub state: usize,
    /// The pages beyond the total that spare RAM may hold, for cached checkpoints.
    pub checkpoints: usize,
}

impl KvNeeds {
    pub fn new(demand: &Demand, limits: Limits, least_in_vram: usize) -> Self {
        // One state more has room for the last checkpoint, or for a prefix.
        let state = demand.graph.state.pages(limits.context);
        let total = demand.pages.unwrap_or(demand.contexts * (limits.context.div_ceil(PAGE) + state) + state);
        let expected = Plan::expects(demand.expected).div_ceil(PAGE) + state;
        Self {
            total,
            expected: expected.min(demand.pages.unwrap_or_else(|| total - state)),
            least_in_vram,
            most_in_vram: demand.vram_pages.map_or(total, |most| most.min(total)),
            state,
            checkpoints: if demand.pages.is_some() { 0 } else { CHECKPOINTS * demand.contexts * state },
        }
    }

    /// The expected pages among those of one state and the early positions.
    pub fn early(&self) -> usize {
        self.expected.min(EARLY_POSITIONS / PAGE + self.state)
    }

    /// The bytes of the pages that come before weights in `room`. The early positions take at most a quarter of it, as
    /// does a state.
    pub fn bytes_before_weights(&self, room: usize, page_bytes: usize) -> usize {
        let quarter = room / 4 / page_bytes;
        let early = (EARLY_POSITIONS / PAGE).min(quarter) + self.state.min(quarter);
        self.expected.min(early).max(self.least_in_vram).min(self.most_in_vram) * page_bytes
    }
}

/// The most pages that one step writes to or copies.
pub(crate) fn written_pages(graph: &Graph, limits: Limits) -> usize {
    limits.tokens / PAGE + (3 + 2 * graph.state.pages(limits.context)) * limits.runs()
}

fn least_staging_pages(limits: Limits) -> usize {
    SEGMENT_PAGES * limits.runs()
}

/// The smallest KV staging with which a step within `limits` can read spilled pages.
pub(crate) fn least_kv_staging(limits: Limits) -> KvOffload {
    KvOffload { staging_pages: least_staging_pages(limits), spills: true, cpu_tokens: 0 }
}

/// The KV staging that a step within `limits` should have, if the budgets allow.
pub(crate) fn ample_kv_staging(demand: &Demand, budgets: Budgets, limits: Limits, spills: bool) -> KvOffload {
    // A model whose KV in VRAM has a bound leaves the rest of the budget to others, so its own size counts.

    let room = demand.vram_pages.map_or(budgets.of(budgets.fastest()).as_usize(), |_| demand.graph.weight_bytes());
    let bytes = KV_STAGING_BYTES.min(room / KV_STAGING_SHARE);
    let part_bytes = demand.graph.layer_page_bytes().max(demand.graph.line_cache_page_bytes());
    let pages = (bytes / part_bytes.max(1)).min(KvNeeds::new(demand, limits, 0).total);
    let cpu_attends = demand.cpu_attends && demand.rates.cpu.is_some() && budgets.vram.is_some();
    let cpu_tokens = if cpu_attends && demand.graph.line_cache_page_bytes() == 0 { CPU_ATTENTION_TOKENS } else { 0 };
    KvOffload { staging_pages: pages.max(least_staging_pages(limits)), spills, cpu_tokens }
}

/// The KV staging of decode steps: a quarter of prefill's, which `limits` has, since decode's never holds weights.
pub(crate) fn decode_kv_staging(limits: Limits) -> KvOffload {
    let prefill_pages = limits.kv_offload.staging_pages;
    KvOffload {
        staging_pages: (prefill_pages / 4).max(least_staging_pages(limits)).min(prefill_pages),
        ..limits.kv_offload
    }
}
