//! A ragged batch as kernels see it: a shape, which picks the recorded commands, and tables, which fill in the rest.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Graph, Limits, Place, Run};

use crate::history::{Itinerary, Pass};
use crate::items::ItemKernel;
use crate::state::StateTables;

/// Where history is split among workgroups, their results are folded whenever there are this many; but each token has
/// room for at least a short round of them.
const ROUND_SLOTS: usize = 2048;
pub const LEAST_ROUND: usize = 16;
/// A step may be split among so many items for each segment, however few its sequences.
const SPLIT_ITEMS: usize = 16;

/// Room for attention's results: one for each token, or when history is split, for each token and segment of a round.
pub fn result_slots(limits: Limits) -> usize {
    let decoding = limits.context.div_ceil(SEGMENT) * limits.runs();
    limits.tokens.max(decoding.min(ROUND_SLOTS.max(LEAST_ROUND * limits.runs())))
}

/// The most work items in a step.
pub fn item_room(limits: Limits) -> usize {
    limits.tokens.max(limits.runs().max(SPLIT_ITEMS).min(limits.tokens) * limits.context.div_ceil(SEGMENT))
}

/// All that recorded commands depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub outputs: usize,
    pub full: Walk,
    /// Rounded up, as the passes' counts are, so that a growing sequence seldom changes its shape.
    pub pages: usize,
    /// For layers with a window.
    pub windowed: Walk,
    pub state: StateTables,
    /// Whether the host has a say between layers.
    pub sliced: bool,
}

/// How some layers of attention go through history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Walk {
    pub kernel: ItemKernel,
    /// If each segment has a result of its own: the most segments in an item. Otherwise that takes a whole window.
    pub split: Option<usize>,
    /// One for each window of history.
    pub passes: Vec<Pass>,
}

/// The offsets of a batch's tables. Rotations come first.
#[derive(Clone, Copy, Debug)]
pub struct Tables {
    pub tokens: usize,
    pub picks: usize,
    pub items: usize,
    pub pages: usize,
    /// The pages that go into bays, and where each pass's start in that list.
    pub staged: usize,
    pub starts: usize,
    /// The slot of each row that the CPU attends for.
    pub helped: usize,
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

impl Tables {
    pub fn new(graph: &Graph, limits: Limits) -> Self {
        let (segments, stages) = (limits.context.div_ceil(SEGMENT), usize::from(limits.far.staging_pages > 0));
        // There is at most one pass for each segment.
        let padded = |count: usize| count + count / 8 + 4 * segments;
        let mut end = 0;
        let mut after = |bytes: usize| {
            end += bytes.next_multiple_of(Place::GRANULE);
            end
        };
        Self {
            tokens: after(limits.tokens * graph.rotation_width() * 4),
            picks: after(limits.tokens * 16),
            items: after(limits.outputs * 4),
            pages: after(padded(item_room(limits)) * 16),
            staged: after(page_room(limits) * 8),
            starts: after(stages * page_room(limits) * 8),
            helped: after(stages * (segments + 1) * 4),
            state: after(limits.far.helped.min(1) * padded(limits.far.helped * segments) * 4),
            bytes: after(StateTables::room(graph.state, limits).bytes()),
        }
    }

    /// Writes the tokens' entries, as `heads.comp` reads them, and the picks.
    pub fn write_tokens(&self, runs: &[Run], itinerary: &Itinerary, address: impl Fn(Place) -> u64, out: &mut [u8]) {
        let [entries, picks] = out.get_disjoint_mut([self.tokens..self.picks, self.picks..self.items]).unwrap();
        let (entries, picks): (&mut [[u32; 4]], &mut [u32]) =
            (bytemuck::cast_slice_mut(entries), bytemuck::cast_slice_mut(picks));
        let (mut token, mut pick) = (0, 0);
        for run in runs {
            for position in run.start..run.start + run.tokens {
                let own = address(run.history()[position / PAGE].place().expect("a page that is written is near"));
                entries[token] = [own as u32, (own >> 32) as u32, position as u32, itinerary.slots[token] as u32];
                token += 1;
            }
            picks[pick..].iter_mut().zip(token - run.outputs..token).for_each(|(entry, token)| *entry = token as u32);
            pick += run.outputs;
        }
    }
}
