//! A ragged batch as kernels see it: a shape, which picks the recorded commands, and tables, which fill in the rest.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Graph, Limits, Op, PageClass, Place, Run};

/// History is split among workgroups while a batch would otherwise have fewer than this many for each KV head.
const ENOUGH_ITEMS: usize = 64;

/// Room for attention's results: one for each token, or when history is split, for each token and segment.
pub fn result_slots(limits: Limits) -> usize {
    let decoding = limits.context.div_ceil(SEGMENT) * limits.sequences.min(limits.tokens);
    limits.tokens.max(decoding.min(8192))
}

/// All that recorded commands depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub outputs: usize,
    /// The query rows in one of attention's work items.
    pub item_rows: usize,
    pub split: bool,
    /// These three are rounded up, so that a growing sequence seldom changes its shape.
    pub items: usize,
    pub pages: usize,
    /// The longest history that one item covers.
    pub depth: usize,
}

/// The offsets of a batch's tables. Rotations come first.
#[derive(Clone, Copy, Debug)]
pub struct Tables {
    pub tokens: usize,
    pub picks: usize,
    pub items: usize,
    pub pages: usize,
    pub bytes: usize,
}

/// The most query heads that read one KV head.
pub fn sharers(graph: &Graph) -> usize {
    let of = |op: &Op| if let Op::Attend(layer) = op { layer.heads.queries / layer.heads.kv } else { 1 };
    graph.ops.iter().map(of).fold(1, usize::max)
}

/// Rounds up by at most an eighth, or to 4.
fn bucket(count: usize) -> usize {
    count.next_multiple_of((count.next_power_of_two() / 16).max(4))
}

impl Tables {
    pub fn new(graph: &Graph, limits: Limits) -> Self {
        let mut end = 0;
        let mut after = |bytes: usize| {
            end += bytes.next_multiple_of(Place::GRANULE);
            end
        };
        Self {
            tokens: after(limits.tokens * graph.rope.width() * 4),
            picks: after(limits.tokens * 16),
            items: after(limits.outputs * 4),
            pages: after(bucket(result_slots(limits)) * 16),
            bytes: after((limits.sequences * limits.context.div_ceil(PAGE)).next_power_of_two() * 8),
        }
    }
}

/// Cuts batches into attention's work items.
pub struct Batcher {
    pub limits: Limits,
    pub tables: Tables,
    pub sharers: usize,
    /// The row counts that the attention kernel comes in, ascending.
    pub item_rows: Vec<usize>,
}

impl Batcher {
    /// Writes all tables but the rotations into `out`, as `heads.comp` and `attention.glsl` read them.
    pub fn write(&self, runs: &[Run], address: impl Fn(Place) -> u64, out: &mut [u8]) -> Shape {
        let sum = |count: &dyn Fn(&Run) -> usize| runs.iter().map(count).sum::<usize>();
        let (tokens, outputs) = (sum(&|run| run.tokens), sum(&|run| run.outputs));
        let longest = runs.iter().map(|run| run.start + run.tokens).max().unwrap_or(0);
        let Limits { sequences, context, .. } = self.limits;
        assert!(
            tokens <= self.limits.tokens
                && outputs <= self.limits.outputs
                && runs.len() <= sequences
                && longest <= context
        );

        let wanted = runs.iter().map(|run| run.tokens * self.sharers).max().unwrap_or(0);
        let item_rows = *self.item_rows.iter().find(|&&rows| rows >= wanted).or(self.item_rows.last()).unwrap();
        let item_tokens = (item_rows / self.sharers).max(1);
        let segments = |position: usize| position / SEGMENT + 1;
        let split = sum(&|run| run.tokens.div_ceil(item_tokens)) < ENOUGH_ITEMS
            && sum(&|run| run.tokens * segments(run.start + run.tokens - 1)) <= result_slots(self.limits);
        let parts = |position: usize| if split { segments(position) } else { 1 };

        let Tables { tokens: entries, picks, items, pages, bytes } = self.tables;
        let [entries, picks, items, pages] =
            out.get_disjoint_mut([entries..picks, picks..items, items..pages, pages..bytes]).unwrap();
        let [entries, items] = [entries, items].map(bytemuck::cast_slice_mut::<u8, [u32; 4]>);
        let (picks, pages): (&mut [u32], &mut [u64]) =
            (bytemuck::cast_slice_mut(picks), bytemuck::cast_slice_mut(pages));
        let (mut token, mut pick, mut item, mut page, mut slot) = (0, 0, 0, 0, 0);
        for run in runs {
            let (end, table) = (run.start + run.tokens, run.pages[PageClass::Full]);
            let used = &table[..end.div_ceil(PAGE)];
            pages[page..].iter_mut().zip(used).for_each(|(entry, place)| *entry = address(*place));
            for (entry, position) in entries[token..].iter_mut().zip(run.start..end) {
                let own = pages[page + position / PAGE];
                *entry = [own as u32, (own >> 32) as u32, position as u32, slot as u32];
                slot += parts(position);
            }
            let wanted = token + run.tokens - run.outputs..token + run.tokens;
            picks[pick..].iter_mut().zip(wanted).for_each(|(entry, token)| *entry = token as u32);
            // The longest items start first, so that the device is busy to the end.
            for first in (0..run.tokens).step_by(item_tokens).rev() {
                let count = item_tokens.min(run.tokens - first);
                for segment in 0..parts(run.start + first + count - 1) {
                    items[item] = [(token + first) | count << 24, run.start + first, page, segment].map(|x| x as u32);
                    item += 1;
                }
            }
            (token, pick, page) = (token + run.tokens, pick + run.outputs, page + used.len());
        }
        items[item..bucket(item)].fill([0; 4]);
        let depth = if split { SEGMENT } else { longest.next_power_of_two() };
        let room = (sequences * context.div_ceil(PAGE)).next_power_of_two();
        Shape {
            tokens,
            outputs,
            item_rows,
            split,
            items: bucket(item),
            pages: page.next_power_of_two().max(256).min(room),
            depth,
        }
    }
}
