//! How one step's attention reads the KV: in which chunks, by which work items, and from where.
//!
//! A step of many tokens gives each workgroup some queries and a whole chunk, and it goes on from the last chunk's
//! results. A step of few is *split*: a workgroup takes a few segments, for all runs that share them, and leaves a
//! result for each. A kernel folds those results after each *round* of chunks.

use std::ops::Range;

use outcore_ops::kv_chunks::{self, KvChunk, Readers, SharedPrefixes};
use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Graph, Host, JournalEntry, KvRoute, Limits, OffloadedKv, Page, Place, Run};

use super::{HostPage, ItemKernel, ItemKernels, StateTables};
use crate::compile::batch::{
    BatchShape, BatchTables, ITEM_PADDING, LEAST_ROUND, bucket, item_room, page_room, result_slots,
};
use crate::driver::Slabs;

/// An item of a split step takes up to this many segments, while that leaves so many workgroups in a round.
const MOST_SPAN: usize = 16;
const ENOUGH_GROUPS: usize = 256;
/// A chunk is never cut to fewer segments than this for the sake of short submissions.
const LEAST_CHUNK: usize = 8;
/// The low bit of an address in the tables. A page with it is in a staging buffer, and a source with it is one layer's
/// part.
pub const STAGED: u64 = 1;

/// What the recorded commands of the full layers, or of the sliding-window ones, depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AttentionShape {
    pub kernel: ItemKernel,
    /// In a split step, the most segments in a work item. In any other, an item takes a whole chunk.
    pub split: Option<usize>,
    pub chunks: Vec<ChunkShape>,
    /// The share of the pages that kernels read over PCIe, with no staging. It is rounded up.
    pub sixteenths_over_pcie: usize,
}

/// What recorded commands need to know of one chunk of KV.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChunkShape {
    /// If the step is split: from the segment of each token's first slot, to the end of the round.
    pub segments: Range<usize>,
    pub items: Range<usize>,
    /// Whether some of its pages are copied to the KV staging buffer first.
    pub has_staged_pages: bool,
    /// Whether the host must read some of the staged pages first, from pageable RAM or from disk.
    pub from_host: bool,
    /// If the chunk ends a round: the rows of results that the CPU gives, as entries of their table.
    pub cpu_rows: Option<Range<usize>>,
}

/// Segments of one run that the CPU attends over.
pub struct CpuPart {
    pub run: usize,
    pub tokens: Range<usize>,
    pub segments: Vec<usize>,
}

/// All that one step's attention does, beside the tables that have been written for it.
pub struct AttentionPlan {
    pub shape: BatchShape,
    pub chunks: Vec<KvChunk>,
    /// The CPU's segments, for each chunk.
    pub cpu_parts: Vec<Vec<CpuPart>>,
    /// Each token's first slot of results.
    pub slots: Vec<usize>,
    /// For each group of runs in sparse attention.
    pub host_pages: Vec<Vec<HostPage>>,
}

/// The plan of the sliding-window layers, which have one chunk.
pub struct SlidingPlan {
    pub shape: AttentionShape,
    pub slots: Vec<usize>,
}

/// Makes each step's [`AttentionPlan`], from what stays the same between steps.
pub struct AttentionPlanner {
    pub limits: Limits,
    pub tables: BatchTables,
    /// The kernels that full layers can take, and those that sliding-window layers can.
    pub full_kernels: ItemKernels,
    pub sliding_kernels: ItemKernels,
    /// The pinned RAM that the host reads pages into.
    pub host_staging: Place,
    /// Whether scratch memory is in RAM, so that pages in RAM need no staging.
    pub works_in_ram: bool,
    pub shares_reads: bool,
    /// The most multiply-adds in one submission.
    pub submission_work: u64,
}

/// How one step's attention is split into work items.
struct WorkSplit<'a> {
    runs: &'a [Run<'a>],
    sharing: SharedPrefixes,
    kernel: ItemKernel,
    /// The segments in a round, if the step is split.
    round: Option<usize>,
    /// The most segments in a work item of a split step.
    span: usize,
    /// Whether queries see only a sliding window, so that an item needs its tokens' own positions.
    is_sliding: bool,
    /// For each run and segment, whether the CPU attends over it. It is empty if the CPU takes none.
    by_cpu: Vec<Vec<bool>>,
    first_pages: Vec<usize>,
    /// The last position that each token sees.
    last_seen: Vec<usize>,
}

impl AttentionPlanner {
    /// Writes the tables of items and pages into `out`, as `attention.glsl` and `stage_kv.comp` read them.
    pub fn write(
        &self,
        graph: &Graph,
        runs: &[Run],
        journaled: &[JournalEntry],
        slabs: &Slabs,
        host: &dyn Host,
        out: &mut [u8],
    ) -> AttentionPlan {
        let sum = |count: &dyn Fn(&Run) -> usize| runs.iter().map(count).sum::<usize>();
        let tokens = sum(&|run| run.tokens);
        let outputs = sum(&|run| run.outputs);
        let limits = self.limits;
        assert!(tokens <= limits.tokens && outputs <= limits.outputs && runs.len() <= limits.sequences);
        assert!(runs.iter().all(|run| run.start + run.tokens <= limits.context));

        let gqa_ratio = graph.full_attentions().map(|layer| layer.heads.queries / layer.heads.kv).fold(1, usize::max);
        let mut work_split = self.work_split(graph, runs, gqa_ratio, false);
        let WorkSplit { kernel, round, .. } = work_split;

        let pages: &mut [u64] = bytemuck::cast_slice_mut(&mut out[self.tables.pages..self.tables.staged]);
        let is_offloaded = |page: Page| page.place().is_none_or(|place| !self.works_in_ram && slabs.is_in_ram(place));
        let mut offloaded_pages = 0;
        for (run, &first) in runs.iter().zip(&work_split.first_pages) {
            for (entry, &page) in pages[first..].iter_mut().zip(run.kv_pages()) {
                *entry = page.place().map_or(0, |place| slabs.address(place));
                offloaded_pages += usize::from(is_offloaded(page));
            }
        }
        let longest = runs.iter().map(Run::segments).max().unwrap_or(0);
        let in_round = |segments: usize| segments.min(round.unwrap_or(0));
        let units = (sum(&|run| run.tokens * in_round(run.segments())) / kernel.tokens).max(in_round(longest));
        let kv = graph.full_attentions().map(|layer| layer.heads.kv).fold(1, usize::max);
        work_split.span = 1 << (units * kv / ENOUGH_GROUPS).clamp(1, MOST_SPAN).ilog2();
        let any_offloaded = offloaded_pages > 0 && graph.layer_page_bytes() > 0;
        let offloaded_kv = OffloadedKv {
            runs,
            is_in_ram: &|page| page.place_in_any_memory().is_some() && is_offloaded(page),
            pages: work_split.first_pages[runs.len()],
            offloaded_pages,
            layer_bytes: graph.layer_page_bytes(),
            reads_once: round.is_some()
                && most_readers(&work_split.sharing, runs) * gqa_ratio <= kernel.rows
                && graph.full_attentions().all(|it| it.format().is_plain() && kernel.reads_once(&it.heads)),
            cpu_can_attend: round.is_some() && tokens <= limits.kv_offload.cpu_tokens && work_split.sharing.is_none(),
        };
        let KvRoute { in_place, by_cpu } =
            if any_offloaded { host.route_kv(&offloaded_kv) } else { KvRoute::default() };
        work_split.by_cpu = by_cpu;
        let is_staged = |run, segment, page: Page| match page {
            Page::Memory(_) => !in_place && is_offloaded(page) && !work_split.is_by_cpu(run, segment),
            Page::Pageable(_) => !work_split.is_by_cpu(run, segment),
            Page::Disk(_) => true,
        };
        let width = graph.full_attentions().map(|layer| layer.heads.queries * layer.heads.size).fold(1, usize::max);
        let work = bucket(kernel.items(runs)) * kernel.work() * kernel.parts(gqa_ratio) * width / gqa_ratio;
        let period = round.unwrap_or((self.submission_work as usize / (SEGMENT * work)).max(LEAST_CHUNK));
        // Runs whose segments are not split each have their own items, but their pages still cross once.
        let is_staged = (any_offloaded && limits.kv_offload.staging_pages > 0).then_some(&is_staged as _);
        let chunks = kv_chunks::cut(
            runs,
            &work_split.sharing,
            limits.kv_offload.staging_pages,
            |at| at % period == 0,
            is_staged,
        );

        let slots = work_split.slots();
        if is_staged.is_some() {
            self.write_staged(&work_split, &chunks, graph.layer_page_bytes(), slabs, out);
        }
        let (shapes, cpu_parts) = self.write_chunks(&work_split, &chunks, period, &slots, out);
        let pages = work_split.first_pages[runs.len()].next_power_of_two().max(256).min(page_room(limits));
        let over_pcie = if any_offloaded && (in_place || is_staged.is_none()) { offloaded_pages } else { 0 };
        let sixteenths_over_pcie = (16 * over_pcie).div_ceil(work_split.first_pages[runs.len()]);
        let full = if graph.full_attentions().next().is_some() {
            AttentionShape { kernel, split: round.map(|_| work_split.span), chunks: shapes, sixteenths_over_pcie }
        } else {
            // What no layer reads must not tell two recordings apart.
            AttentionShape { chunks: vec![ChunkShape::default()], ..AttentionShape::default() }
        };
        let (sparse, host_pages) = self.write_sparse(graph, runs, slabs, out);
        let BatchTables { seen_in_full, seen_in_windows, items, state, bytes, .. } = self.tables;
        work_split.write_last_seen(&mut out[seen_in_full..seen_in_windows]);
        let [seen, out] = out.get_disjoint_mut([seen_in_windows..items, state..bytes]).unwrap();
        let plan_sliding = |runs: &[Run], items: &mut _| self.plan_sliding(graph, runs, items, seen);
        let (state, sliding) =
            StateTables::write(graph.state, runs, journaled, plan_sliding, |place| slabs.address(place), out);
        AttentionPlan {
            shape: BatchShape { tokens, outputs, full, pages, sliding, sparse, state, sliced: host.is_sliced() },
            host_pages,
            chunks,
            cpu_parts,
            slots,
        }
    }

    /// Decides whether KV is split, for layers with so many query heads to a KV head.
    fn work_split<'a>(&self, graph: &Graph, runs: &'a [Run<'a>], gqa_ratio: usize, is_sliding: bool) -> WorkSplit<'a> {
        let sharing = SharedPrefixes::of(runs, self.shares_reads && !is_sliding);
        let mut first_pages = vec![0];
        runs.iter().for_each(|run| {
            first_pages.push(first_pages[first_pages.len() - 1] + (run.start + run.tokens).div_ceil(PAGE))
        });
        let readers = most_readers(&sharing, runs);
        let shared = !sharing.is_none();
        let kernels = if is_sliding { &self.sliding_kernels } else { &self.full_kernels };
        let (kernel, splits) = kernels.choose(runs, gqa_ratio, readers, shared);
        let splits = splits && kernel.reads(runs) <= item_room(self.limits);
        let slots = result_slots(self.limits);
        let round = splits.then(|| round(runs, slots)).flatten().filter(|&round| !is_sliding || round == slots);
        let is_masked = if is_sliding { graph.masked_layers.sliding } else { graph.masked_layers.full };
        let last_seen = runs.iter().flat_map(|run| run.last_seen(is_masked)).collect();
        WorkSplit { runs, sharing, kernel, round, span: 1, is_sliding, by_cpu: Vec::new(), first_pages, last_seen }
    }

    /// Writes the items of layers with a sliding window.
    fn plan_sliding(&self, graph: &Graph, runs: &[Run], items: &mut [[u32; 4]], seen: &mut [u8]) -> SlidingPlan {
        let layers = graph.attentions().filter(|layer| layer.ring.is_some());
        let gqa_ratio = layers.map(|layer| layer.heads.queries / layer.heads.kv).fold(1, usize::max);
        let work_split = self.work_split(graph, runs, gqa_ratio, true);
        work_split.write_last_seen(seen);
        let mut table = TableWriter { entries: items, end: 0 };
        let longest = runs.iter().map(Run::segments).max().unwrap_or(0);
        let items = match work_split.round {
            Some(_) => table.add(work_split.split_items(0..longest).into_iter(), [0; 4]),
            None => table.add(work_split.whole_items(), [0; 4]),
        };
        let chunk_shape = ChunkShape {
            segments: 0..longest.next_power_of_two(),
            items,
            has_staged_pages: false,
            from_host: false,
            cpu_rows: None,
        };
        SlidingPlan {
            shape: AttentionShape {
                kernel: work_split.kernel,
                split: work_split.round.map(|_| 1),
                chunks: vec![chunk_shape],
                sixteenths_over_pcie: 0,
            },
            slots: work_split.slots(),
        }
    }

    /// Writes the table of staged pages, and points their runs at the copies. Chunks take the two KV staging buffers by
    /// turns.
    fn write_staged(&self, work_split: &WorkSplit, chunks: &[KvChunk], bytes: usize, slabs: &Slabs, out: &mut [u8]) {
        let BatchTables { pages, staged, starts, cpu_rows, .. } = self.tables;
        let [pages, sources, starts] = out.get_disjoint_mut([pages..staged, staged..starts, starts..cpu_rows]).unwrap();
        let [pages, sources] = [pages, sources].map(bytemuck::cast_slice_mut::<u8, u64>);
        let starts: &mut [u32] = bytemuck::cast_slice_mut(starts);
        starts[0] = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            starts[index + 1] = starts[index] + chunk.staged.len() as u32;
            for (row, staged) in chunk.staged.iter().enumerate() {
                sources[starts[index] as usize + row] = match staged.page {
                    Page::Memory(place) => slabs.address(place),
                    Page::Pageable(_) | Page::Disk(_) => slabs.address(self.host_staging.after(row * bytes)) | STAGED,
                };
                let entry = ((index % 2 * self.limits.kv_offload.staging_pages + row) as u64) << 32 | STAGED;
                staged.runs.clone().for_each(|run| pages[work_split.first_pages[run] + staged.index] = entry);
            }
        }
    }

    fn write_chunks(
        &self,
        work_split: &WorkSplit,
        chunks: &[KvChunk],
        period: usize,
        slots: &[usize],
        out: &mut [u8],
    ) -> (Vec<ChunkShape>, Vec<Vec<CpuPart>>) {
        let longest = work_split.runs.iter().map(Run::segments).max().unwrap_or(0);
        let BatchTables { items, pages, cpu_rows, token_runs, .. } = self.tables;
        let [items, cpu_rows] = out.get_disjoint_mut([items..pages, cpu_rows..token_runs]).unwrap();
        let mut items = TableWriter { entries: bytemuck::cast_slice_mut(items), end: 0 };
        let mut cpu_rows = TableWriter { entries: bytemuck::cast_slice_mut(cpu_rows), end: 0 };
        let whole = work_split.round.is_none().then(|| items.add(work_split.whole_items(), [0; 4]));
        let chunk_shape = |KvChunk { segments, staged }: &KvChunk| {
            let first = segments.start / period * period;
            let is_last = segments.end == longest;
            let from_host = staged.iter().any(|staged| staged.page.place().is_none());
            let shape_with = |segments, items, cpu_rows| ChunkShape {
                segments,
                items,
                has_staged_pages: !staged.is_empty(),
                from_host,
                cpu_rows,
            };
            if let Some(items) = whole.clone() {
                let end = if is_last { longest.next_power_of_two().min(first + period) } else { segments.end };
                return (shape_with(segments.start..end, items, None), Vec::new());
            }
            // After the first round, a token's first slot holds all that has been folded.
            let round = first.saturating_sub(1)..first + period;
            let mut own = work_split.split_items(segments.clone());
            if chunks.len() == 1 {
                own.resize(own.len().next_multiple_of(ITEM_PADDING), [0; 4]);
            }
            let items = items.add(own.into_iter(), [0; 4]);
            if !is_last && segments.end < round.end {
                return (shape_with(round, items, None), Vec::new());
            }
            let parts = work_split.cpu_parts(first..segments.end);
            let rows = parts.iter().flat_map(|part| part.segments.iter().map(move |segment| (part, segment)));
            let rows = rows.flat_map(|(part, at)| slots[part.tokens.clone()].iter().map(move |slot| slot + at));
            let rows = cpu_rows.add(rows.map(|slot| (slot - round.start) as u32), u32::MAX);
            (shape_with(round, items, Some(rows)), parts)
        };
        chunks.iter().map(chunk_shape).unzip()
    }
}

/// The most tokens that read a segment together.
fn most_readers(sharing: &SharedPrefixes, runs: &[Run]) -> usize {
    sharing.readers(runs, 0).map(|readers| readers.tokens.len()).max().unwrap_or(0)
}

/// The segments in a round, such that the results fit in `slots`. One round for all has the same length in each step.
fn round(runs: &[Run], slots: usize) -> Option<usize> {
    let fits = |each: usize| runs.iter().map(|run| run.tokens * run.segments().min(each)).sum::<usize>() <= slots;
    if fits(usize::MAX) {
        return Some(slots);
    }
    let lengths: Vec<usize> = (LEAST_ROUND - 4..slots).step_by(4).collect();
    lengths[..lengths.partition_point(|round| fits(round + 1))].last().copied()
}

/// A table in exchange memory, which is filled from its start.
struct TableWriter<'a, T> {
    entries: &'a mut [T],
    end: usize,
}

impl<T: Copy> TableWriter<'_, T> {
    /// Adds entries, and fills up to their bucket.
    fn add(&mut self, entries: impl Iterator<Item = T>, empty: T) -> Range<usize> {
        let start = self.end;
        for entry in entries {
            self.entries[self.end] = entry;
            self.end += 1;
        }
        let end = start + bucket(self.end - start);
        self.entries[std::mem::replace(&mut self.end, end)..end].fill(empty);
        start..end
    }
}

impl WorkSplit<'_> {
    /// Each token's first slot of results.
    fn slots(&self) -> Vec<usize> {
        let mut next = 0;
        let room = |position: usize| self.round.map_or(1, |round| (position / SEGMENT + 1).min(round + 1));
        let first_slot = |position| {
            let first = next;
            next += room(position);
            first
        };
        self.last_seen.iter().copied().map(first_slot).collect()
    }

    /// The table is empty unless these layers are masked.
    fn write_last_seen(&self, table: &mut [u8]) {
        if !table.is_empty() {
            let entries: &mut [[u32; 4]] = bytemuck::cast_slice_mut(table);
            for (entry, (&last, slot)) in entries.iter_mut().zip(self.last_seen.iter().zip(self.slots())) {
                *entry = [0, 0, last as u32, slot as u32];
            }
        }
    }

    fn is_by_cpu(&self, run: usize, segment: usize) -> bool {
        self.by_cpu.get(run).is_some_and(|segments| segments[segment])
    }

    fn cpu_parts(&self, segments: Range<usize>) -> Vec<CpuPart> {
        let part = |Readers { runs, tokens }| {
            let own = segments.start..segments.end.min(self.runs[runs.start].segments());
            CpuPart { run: runs.start, tokens, segments: own.filter(|&at| self.is_by_cpu(runs.start, at)).collect() }
        };
        self.sharing.readers(self.runs, 0).map(part).filter(|part| !part.segments.is_empty()).collect()
    }

    /// The work items of some readers, packed as `find_item` in `attention.glsl` reads them. `position` gives the
    /// position of a token, by its index among `tokens`. The longest items come first, so that the device is busy to
    /// the end.
    fn items(
        &self,
        Readers { runs, tokens }: Readers,
        segments: Range<usize>,
        position: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = [u32; 4]> {
        let item_tokens = self.kernel.tokens;
        (0..tokens.len()).step_by(item_tokens).rev().filter_map(move |first| {
            let count = item_tokens.min(tokens.len() - first);
            let item = [
                (tokens.start + first) | count << 24,
                position(first),
                self.first_pages[runs.start],
                segments.start | segments.len() << 24,
            ];
            let last_seen = self.last_seen[tokens.start + first + count - 1];
            (last_seen >= segments.start * SEGMENT).then(|| item.map(|word| word as u32))
        })
    }

    fn whole_items(&self) -> impl Iterator<Item = [u32; 4]> {
        let mut end = 0;
        self.runs.iter().enumerate().flat_map(move |(index, run)| {
            end += run.tokens;
            self.items(Readers { runs: index..index + 1, tokens: end - run.tokens..end }, 0..0, |token| {
                run.start + token
            })
        })
    }

    fn split_items(&self, segments: Range<usize>) -> Vec<[u32; 4]> {
        let segments: Vec<usize> = segments.collect();
        let mut items = Vec::new();
        for span in segments.chunk_by(|_, &next| !next.is_multiple_of(self.span) && !self.sharing.changes_at(next)) {
            for readers in self.sharing.readers(self.runs, span[0]) {
                let run = readers.runs.start;
                let span = span[0]..span[0] + span.len();
                let Run { start, .. } = self.runs[run];
                let own = span.clone().take_while(|&at| at < self.runs[run].segments());
                if !self.is_sliding && span.end <= start / SEGMENT && !own.clone().any(|at| self.is_by_cpu(run, at)) {
                    // Each token sees all of these segments, so any later position stands for its own.
                    items.extend(self.items(readers, span.clone(), |_| span.end * SEGMENT));
                    continue;
                }
                for at in own.filter(|&at| !self.is_by_cpu(run, at)) {
                    items.extend(self.items(readers.clone(), at..at + 1, |token| start + token));
                }
            }
        }
        items
    }
}
