//! A ragged batch as kernels see it: a shape, which selects the recorded commands, and tables, which fill in the rest.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Graph, Limits, Op, Place, Run};

use crate::attention::{AttentionPlan, AttentionShape, SMALL_STEP, SparseShape, StateTables};

/// In a split step, the workgroups' results are folded whenever there are this many. Each token still has room for a
/// round of `LEAST_ROUND` segments.
const ROUND_SLOTS: usize = 2048;
pub const LEAST_ROUND: usize = 16;
/// A split step may have this many work items for each segment, however few its sequences are.
const SPLIT_ITEMS: usize = 16;
/// The items of a split step with one chunk are padded to a multiple of this. Each count has its own recording for each
/// length of draft, and an empty item costs next to nothing.
pub const ITEM_PADDING: usize = 16;

/// Room for attention's results: one for each token, or when KV is split, for each token and segment of a round.
pub fn result_slots(limits: Limits) -> usize {
    let segments = limits.context.div_ceil(SEGMENT);
    let decoding = (segments * limits.runs()).min(ROUND_SLOTS.max(LEAST_ROUND * limits.runs()));
    // A step with drafts that could not be split would go through all of its KV on a few workgroups.
    let verifying = segments.min(LEAST_ROUND) * limits.outputs.min(SMALL_STEP);
    limits.tokens.max(decoding).max(verifying)
}

/// The most work items in a step.
pub fn item_room(limits: Limits) -> usize {
    limits.tokens.max(limits.runs().max(SPLIT_ITEMS).min(limits.tokens) * limits.context.div_ceil(SEGMENT))
}

/// All that recorded commands depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchShape {
    pub tokens: usize,
    pub outputs: usize,
    pub full: AttentionShape,
    /// The length of the page table. It is rounded up, as the chunks' counts are, so that a growing sequence seldom
    /// changes its shape.
    pub pages: usize,
    /// The shape of the sliding-window layers' attention.
    pub sliding: AttentionShape,
    pub sparse: SparseShape,
    pub state: StateTables,
    /// Whether the host is called between layers.
    pub sliced: bool,
}

/// The offsets of a batch's tables. Rotations come first.
#[derive(Clone, Copy, Debug)]
pub struct BatchTables {
    pub tokens: usize,
    pub output_tokens: usize,
    /// If the graph places or convolves outputs: each token's output, and each output's rank in its run.
    pub token_outputs: usize,
    pub output_ranks: usize,
    /// For masked layers of each kind: entries as in `tokens`, with the last position that each token sees.
    pub seen_in_full: usize,
    pub seen_in_windows: usize,
    pub items: usize,
    pub pages: usize,
    /// The pages that are copied to the KV staging buffers, and where each chunk's pages start in that list.
    pub staged: usize,
    pub starts: usize,
    /// The slot of each row that the CPU attends for.
    pub cpu_rows: usize,
    /// Each token's run and position, if the graph needs them.
    pub token_runs: usize,
    pub state: usize,
    pub bytes: usize,
}

/// Rounds up by at most an eighth, or to 4.
pub fn bucket(count: usize) -> usize {
    count.next_multiple_of((count.next_power_of_two() / 16).max(4))
}

pub fn page_room(limits: Limits) -> usize {
    (limits.sequences * limits.context.div_ceil(PAGE)).next_power_of_two()
}

impl BatchTables {
    pub fn new(graph: &Graph, limits: Limits) -> Self {
        let segments = limits.context.div_ceil(SEGMENT);
        let has_staging = usize::from(limits.kv_offload.staging_pages > 0);
        // There is at most one chunk for each segment.
        let padded = |count: usize| count + count / 8 + 4 * segments;
        let maps_outputs = graph.ops.iter().any(|op| matches!(op, Op::PlaceRows { .. } | Op::ConvolveOutputs { .. }));
        let mut end = 0;
        let mut after = |bytes: usize| {
            end += bytes.next_multiple_of(Place::GRANULE);
            end
        };
        Self {
            tokens: after(limits.tokens * graph.rotation_width() * 4),
            output_tokens: after(limits.tokens * 16),
            token_outputs: after(limits.outputs * 4),
            output_ranks: after(usize::from(maps_outputs) * limits.tokens * 4),
            seen_in_full: after(usize::from(maps_outputs) * limits.outputs * 4),
            seen_in_windows: after(usize::from(graph.masked_layers.full) * limits.tokens * 16),
            items: after(usize::from(graph.masked_layers.sliding) * limits.tokens * 16),
            pages: after((padded(item_room(limits)) + ITEM_PADDING) * 16),
            staged: after(page_room(limits) * 8),
            starts: after(has_staging * page_room(limits) * 8),
            cpu_rows: after(has_staging * (segments.max(limits.runs()) + 1) * 4),
            token_runs: after(
                limits.kv_offload.cpu_tokens.min(1) * padded(limits.kv_offload.cpu_tokens * segments) * 4,
            ),
            state: after(usize::from(Self::has_token_runs(graph)) * limits.tokens * 16),
            bytes: after(StateTables::room(graph.state, limits).bytes()),
        }
    }

    pub fn has_token_runs(graph: &Graph) -> bool {
        graph.state.history_pages > 0 || graph.line_caches().next().is_some()
    }

    pub fn has_token_outputs(&self) -> bool {
        self.token_outputs < self.seen_in_full
    }

    /// Writes the tokens' entries, as `heads.comp` reads them, and the tokens whose logits are wanted.
    pub fn write_tokens(
        &self,
        runs: &[Run],
        attention_plan: &AttentionPlan,
        address: impl Fn(Place) -> u64,
        out: &mut [u8],
    ) {
        let parts = [
            self.tokens..self.output_tokens,
            self.output_tokens..self.token_outputs,
            self.token_outputs..self.output_ranks,
            self.output_ranks..self.seen_in_full,
        ];
        let [entries, output_tokens, token_outputs, output_ranks] = out.get_disjoint_mut(parts).unwrap();
        let entries: &mut [[u32; 4]] = bytemuck::cast_slice_mut(entries);
        let output_tokens: &mut [u32] = bytemuck::cast_slice_mut(output_tokens);
        let mut token = 0;
        let mut output = 0;
        for run in runs {
            for position in run.start..run.start + run.tokens {
                let own =
                    address(run.kv_pages()[position / PAGE].place().expect("a page that is written is in memory"));
                entries[token] = [own as u32, (own >> 32) as u32, position as u32, attention_plan.slots[token] as u32];
                token += 1;
            }
            output_tokens[output..]
                .iter_mut()
                .zip(token - run.outputs..token)
                .for_each(|(entry, token)| *entry = token as u32);
            output += run.outputs;
        }
        if self.has_token_outputs() {
            let token_outputs: &mut [u32] = bytemuck::cast_slice_mut(token_outputs);
            token_outputs[..token].fill(u32::MAX);
            (0..).zip(&output_tokens[..output]).for_each(|(output, &token)| token_outputs[token as usize] = output);
            let output_ranks: &mut [u32] = bytemuck::cast_slice_mut(output_ranks);
            let ranks = runs.iter().flat_map(|run| 0..run.outputs as u32);
            output_ranks.iter_mut().zip(ranks).for_each(|(entry, rank)| *entry = rank);
        }
    }
}
