//! What the context asks of a layout, and the ways in which steps can reach the part of it that VRAM does not hold.

use outcore_ops::kv_chunks::SEGMENT_PAGES;
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, KvOffload, Limits};

use crate::division::ATTENDED_TOKENS;
use crate::{Budgets, Demand, Plan};

/// The positions that most conversations stay within. Their pages come before weights.
pub(crate) const EARLY_POSITIONS: usize = 6144;
/// A bay of history takes at most this, and one part in so many of its tier. A small step's takes a quarter of that.
const BAY_BYTES: usize = 64 << 20;
const BAY_SHARE: usize = 64;
/// Spare RAM keeps so many checkpoints of each sequence's state.
const CHECKPOINTS: usize = 4;

/// Counts of pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub total: usize,
    /// Those that steps are expected to read.
    pub expected: usize,
    /// Those that VRAM holds whatever must leave it for them.
    pub reserved: usize,
    /// The most that VRAM may hold.
    pub most_in_vram: usize,
    /// Those of one sequence's state, which are among the expected.
    pub state: usize,
    /// Beyond the total, for cached pages only.
    pub spare: usize,
}

impl Wanted {
    pub fn new(demand: &Demand, limits: Limits, reserved: usize) -> Self {
        // One state more has room for the last checkpoint, or for a prefix.
        let state = demand.graph.state.pages(limits.context);
        let total = demand.pages.unwrap_or(limits.sequences * (limits.context.div_ceil(PAGE) + state) + state);
        let spare = if demand.pages.is_some() { 0 } else { CHECKPOINTS * limits.sequences * state };
        let expected = Plan::expects(demand.expected).div_ceil(PAGE) + state;
        let expected = expected.min(demand.pages.unwrap_or_else(|| total - state));
        Self {
            total,
            expected,
            reserved,
            most_in_vram: demand.vram_pages.map_or(total, |most| most.min(total)),
            state,
            spare,
        }
    }

    /// How many pages come before weights in `room`. The early ones take at most a quarter of it, as does a state.
    pub fn first(&self, room: usize, page_bytes: usize) -> usize {
        let [early, state] = [EARLY_POSITIONS / PAGE, self.state].map(|pages| pages.min(room / 4 / page_bytes));
        self.expected.min(early + state).max(self.reserved).min(self.most_in_vram)
    }
}

/// The most pages that one step writes to or copies.
pub(crate) fn written_pages(graph: &Graph, limits: Limits) -> usize {
    limits.tokens / PAGE + (3 + 2 * graph.state.pages(limits.context)) * limits.runs()
}

pub(crate) fn least_bay(limits: Limits) -> usize {
    SEGMENT_PAGES * limits.runs()
}

/// What a step within `limits` should have, if the budgets allow.
pub(crate) fn far(demand: &Demand, budgets: Budgets, limits: Limits, spills: bool) -> KvOffload {
    let bytes = BAY_BYTES.min(budgets.of(budgets.fastest()).as_usize() / BAY_SHARE);
    let pages = (bytes / demand.graph.layer_page_bytes().max(1)).min(Wanted::new(demand, limits, 0).total);
    let helps = demand.cpu_attends && demand.rates.cpu.is_some() && budgets.vram.is_some();
    KvOffload {
        staging_pages: pages.max(least_bay(limits)),
        spills,
        cpu_tokens: if helps { ATTENDED_TOKENS } else { 0 },
    }
}

/// The same for a small step, whose scratch is never lent.
pub(crate) fn far_when_small(small: Limits) -> KvOffload {
    KvOffload {
        staging_pages: (small.kv_offload.staging_pages / 4).max(least_bay(small)).min(small.kv_offload.staging_pages),
        ..small.kv_offload
    }
}
