//! How one step's attention goes through history: in which passes, by which work items, and from where.
//!
//! A step of many tokens gives each workgroup some queries and a whole window, and it goes on from the last window's
//! results. A step of few is *split*: a workgroup takes a few segments, for all runs that share them, and
//! leaves a result for each. A kernel folds those after each *round* of windows.

use std::ops::Range;

use outcore_ops::history::{self, Readers, Sharing, Window};
use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{FarKv, Graph, Host, KvRoute, Limits, Page, Place, Run};

use crate::batch::{LEAST_ROUND, Shape, Tables, Walk, bucket, item_room, page_room, result_slots};
use crate::driver::{SUBMISSION_WORK, Slabs};
use crate::items::{ItemKernel, ItemKernels};
use crate::state::StateTables;

/// An item of a split step takes up to this many segments, while that leaves so many workgroups in a round.
const MOST_SPAN: usize = 16;
const ENOUGH_GROUPS: usize = 256;
/// A window is never cut to fewer segments than this for the sake of short submissions.
const LEAST_WINDOW: usize = 8;
/// The low bit of an address in the tables. A page with it is in a bay, and a source with it is one layer's part.
pub const STAGED: u64 = 1;

/// What commands need to know of a window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    /// If the step is split: from the segment of each token's first slot, to the end of the round.
    pub segments: Range<usize>,
    pub items: Range<usize>,
    pub stages: bool,
    /// Whether it stages pages from disk.
    pub supplied: bool,
    /// If it ends a round: the rows that the CPU gives, as entries of their table.
    pub helped: Option<Range<usize>>,
}

/// Segments of one run that the CPU attends over.
pub struct CpuPart {
    pub run: usize,
    pub tokens: Range<usize>,
    pub segments: Vec<usize>,
}

pub struct Itinerary {
    pub shape: Shape,
    pub windows: Vec<Window>,
    /// For each pass.
    pub cpu_parts: Vec<Vec<CpuPart>>,
    /// Each token's first slot of results.
    pub slots: Vec<usize>,
}

/// The way of layers with a window, which is one pass.
pub struct Tour {
    pub walk: Walk,
    pub slots: Vec<usize>,
}

/// What stays the same from step to step.
pub struct Planner {
    pub limits: Limits,
    pub tables: Tables,
    /// For layers without a window, and with one.
    pub kernels: [ItemKernels; 2],
    /// Where pages from disk are put, and whether kernels work in RAM, so that it is no further than anything else.
    pub ram_bay: Place,
    pub works_in_ram: bool,
    pub shares_reads: bool,
}

/// One step's choices.
struct Course<'a> {
    runs: &'a [Run<'a>],
    sharing: Sharing,
    kernel: ItemKernel,
    /// The segments in a round, if the step is split.
    round: Option<usize>,
    /// The most segments in one of its items.
    span: usize,
    /// Whether queries see only a window, so that an item needs its tokens' own positions.
    masks: bool,
    /// For each run and segment, or for none.
    by_cpu: Vec<Vec<bool>>,
    first_pages: Vec<usize>,
}

impl Planner {
    /// Writes the tables of items and pages into `out`, as `attention.glsl` and `stage.comp` read them.
    pub fn write(&self, graph: &Graph, runs: &[Run], slabs: &Slabs, host: &dyn Host, out: &mut [u8]) -> Itinerary {
        let sum = |count: &dyn Fn(&Run) -> usize| runs.iter().map(count).sum::<usize>();
        let (tokens, outputs, limits) = (sum(&|run| run.tokens), sum(&|run| run.outputs), self.limits);
        assert!(tokens <= limits.tokens && outputs <= limits.outputs && runs.len() <= limits.sequences);
        assert!(runs.iter().all(|run| run.start + run.tokens <= limits.context));

        let sharers = graph.full_attentions().map(|layer| layer.heads.queries / layer.heads.kv).fold(1, usize::max);
        let mut course = self.course(runs, sharers, false);
        let Course { kernel, round, .. } = course;

        let pages: &mut [u64] = bytemuck::cast_slice_mut(&mut out[self.tables.pages..self.tables.staged]);
        let is_far = |page: Page| page.place().is_none_or(|place| !self.works_in_ram && slabs.is_in_ram(place));
        let mut far_pages = 0;
        for (run, &first) in runs.iter().zip(&course.first_pages) {
            for (entry, &page) in pages[first..].iter_mut().zip(run.history()) {
                *entry = page.place().map_or(0, |place| slabs.address(place));
                far_pages += usize::from(is_far(page));
            }
        }
        let longest = runs.iter().map(Run::segments).max().unwrap_or(0);
        let in_round = |segments: usize| segments.min(round.unwrap_or(0));
        let units = (sum(&|run| run.tokens * in_round(run.segments())) / kernel.tokens).max(in_round(longest));
        let kv = graph.full_attentions().map(|layer| layer.heads.kv).fold(1, usize::max);
        course.span = 1 << (units * kv / ENOUGH_GROUPS).clamp(1, MOST_SPAN).ilog2();
        let any_far = far_pages > 0 && graph.layer_page_bytes() > 0;
        let far_kv = FarKv {
            runs,
            is_in_ram: &|page| page.place().is_some() && is_far(page),
            pages: course.first_pages[runs.len()],
            far_pages,
            layer_bytes: graph.layer_page_bytes(),
            reads_once: round.is_some()
                && most_readers(&course.sharing, runs) * sharers <= kernel.rows
                && graph.full_attentions().all(|it| it.format().is_plain()),
            cpu_can_attend: round.is_some() && tokens <= limits.far.helped && course.sharing.is_none(),
        };
        let KvRoute { in_place, by_cpu } = if any_far { host.route_kv(&far_kv) } else { KvRoute::default() };
        course.by_cpu = by_cpu;
        let stages = |run, segment, page: Page| match page {
            Page::Memory(_) => !in_place && is_far(page) && !course.is_by_cpu(run, segment),
            Page::Disk(_) => true,
        };
        let width = graph.full_attentions().map(|layer| layer.heads.queries * layer.heads.size).fold(1, usize::max);
        let work = bucket(kernel.items(runs)) * kernel.work() * kernel.parts(sharers) * width / sharers;
        let period = round.unwrap_or((SUBMISSION_WORK as usize / (SEGMENT * work)).max(LEAST_WINDOW));
        // Runs whose segments are not split each have their own items, but their pages still cross once.
        let stages = (any_far && limits.far.staging_pages > 0).then_some(&stages as _);
        let windows = history::windows(runs, &course.sharing, limits.far.staging_pages, |at| at % period == 0, stages);

        let slots = course.slots();
        if stages.is_some() {
            self.write_staged(&course, &windows, graph.layer_page_bytes(), slabs, out);
        }
        let (passes, cpu_parts) = self.write_passes(&course, &windows, [period, longest], &slots, out);
        let pages = course.first_pages[runs.len()].next_power_of_two().max(256).min(page_room(limits));
        let full = Walk { kernel, split: round.map(|_| course.span), passes };
        let (tour, out) = (
            |runs: &[Run], items: &mut _| self.tour(graph, runs, items),
            &mut out[self.tables.state..self.tables.bytes],
        );
        let (state, windowed) = StateTables::write(graph.state, runs, tour, |place| slabs.address(place), out);
        Itinerary {
            shape: Shape { tokens, outputs, full, pages, windowed, state, sliced: host.is_sliced() },
            windows,
            cpu_parts,
            slots,
        }
    }

    /// Decides whether history is split, for layers with so many query heads to a KV head.
    fn course<'a>(&self, runs: &'a [Run<'a>], sharers: usize, masks: bool) -> Course<'a> {
        let (sharing, mut first_pages) = (Sharing::of(runs, self.shares_reads && !masks), vec![0]);
        runs.iter().for_each(|run| {
            first_pages.push(first_pages[first_pages.len() - 1] + (run.start + run.tokens).div_ceil(PAGE))
        });
        let (readers, shared) = (most_readers(&sharing, runs), !sharing.is_none());
        let (kernel, splits) = self.kernels[usize::from(masks)].choose(runs, sharers, readers, shared);
        let splits = splits && kernel.reads(runs) <= item_room(self.limits);
        let slots = result_slots(self.limits);
        let round = splits.then(|| round(runs, slots)).flatten().filter(|&round| !masks || round == slots);
        Course { runs, sharing, kernel, round, span: 1, masks, by_cpu: Vec::new(), first_pages }
    }

    /// Writes the items of layers with a window.
    fn tour(&self, graph: &Graph, runs: &[Run], items: &mut [[u32; 4]]) -> Tour {
        let layers = graph.attentions().filter(|layer| layer.ring.is_some());
        let sharers = layers.map(|layer| layer.heads.queries / layer.heads.kv).fold(1, usize::max);
        let (course, mut table) = (self.course(runs, sharers, true), Table { entries: items, end: 0 });
        let longest = runs.iter().map(Run::segments).max().unwrap_or(0);
        let items = match course.round {
            Some(_) => table.add(course.split_items(0..longest).into_iter(), [0; 4]),
            None => table.add(course.whole_items(), [0; 4]),
        };
        let pass =
            Pass { segments: 0..longest.next_power_of_two(), items, stages: false, supplied: false, helped: None };
        Tour {
            walk: Walk { kernel: course.kernel, split: course.round.map(|_| 1), passes: vec![pass] },
            slots: course.slots(),
        }
    }

    /// Passes take the two bays by turns.
    fn write_staged(&self, course: &Course, windows: &[Window], bytes: usize, slabs: &Slabs, out: &mut [u8]) {
        let Tables { pages, staged, starts, helped, .. } = self.tables;
        let [pages, sources, starts] = out.get_disjoint_mut([pages..staged, staged..starts, starts..helped]).unwrap();
        let [pages, sources] = [pages, sources].map(bytemuck::cast_slice_mut::<u8, u64>);
        let starts: &mut [u32] = bytemuck::cast_slice_mut(starts);
        starts[0] = 0;
        for (pass, window) in windows.iter().enumerate() {
            starts[pass + 1] = starts[pass] + window.staged.len() as u32;
            for (row, staged) in window.staged.iter().enumerate() {
                sources[starts[pass] as usize + row] = match staged.page {
                    Page::Memory(place) => slabs.address(place),
                    Page::Disk(_) => slabs.address(self.ram_bay.after(row * bytes)) | STAGED,
                };
                let entry = ((pass % 2 * self.limits.far.staging_pages + row) as u64) << 32 | STAGED;
                staged.runs.clone().for_each(|run| pages[course.first_pages[run] + staged.index] = entry);
            }
        }
    }

    fn write_passes(
        &self,
        course: &Course,
        windows: &[Window],
        [period, longest]: [usize; 2],
        slots: &[usize],
        out: &mut [u8],
    ) -> (Vec<Pass>, Vec<Vec<CpuPart>>) {
        let Tables { items, pages, helped, state, .. } = self.tables;
        let [items, helped] = out.get_disjoint_mut([items..pages, helped..state]).unwrap();
        let mut items = Table { entries: bytemuck::cast_slice_mut(items), end: 0 };
        let mut helped = Table { entries: bytemuck::cast_slice_mut(helped), end: 0 };
        let whole = course.round.is_none().then(|| items.add(course.whole_items(), [0; 4]));
        let pass = |Window { segments, staged }: &Window| {
            let (first, is_last) = (segments.start / period * period, segments.end == longest);
            let supplied = staged.iter().any(|staged| staged.page.slot().is_some());
            let pass = |segments, items, helped| Pass { segments, items, stages: !staged.is_empty(), supplied, helped };
            if let Some(items) = whole.clone() {
                let end = if is_last { longest.next_power_of_two().min(first + period) } else { segments.end };
                return (pass(segments.start..end, items, None), Vec::new());
            }
            // After the first round, a token's first slot holds all that has been folded.
            let round = first.saturating_sub(1)..first + period;
            let items = items.add(course.split_items(segments.clone()).into_iter(), [0; 4]);
            if !is_last && segments.end < round.end {
                return (pass(round, items, None), Vec::new());
            }
            let parts = course.cpu_parts(first..segments.end);
            let rows = parts.iter().flat_map(|part| part.segments.iter().map(move |segment| (part, segment)));
            let rows = rows.flat_map(|(part, at)| slots[part.tokens.clone()].iter().map(move |slot| slot + at));
            let rows = helped.add(rows.map(|slot| (slot - round.start) as u32), u32::MAX);
            (pass(round, items, Some(rows)), parts)
        };
        windows.iter().map(pass).unzip()
    }
}

/// The most tokens that read a segment together.
fn most_readers(sharing: &Sharing, runs: &[Run]) -> usize {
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

struct Table<'a, T> {
    entries: &'a mut [T],
    end: usize,
}

impl<T: Copy> Table<'_, T> {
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

impl Course<'_> {
    /// Each token's first slot of results.
    fn slots(&self) -> Vec<usize> {
        let mut next = 0;
        let room = |position: usize| self.round.map_or(1, |round| (position / SEGMENT + 1).min(round + 1));
        let positions = self.runs.iter().flat_map(|run| run.start..run.start + run.tokens);
        positions.map(|at| (next, next += room(at)).0).collect()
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

    /// `position` gives the position of a token, by its index among `tokens`. The longest items come first, so that
    /// the device is busy to the end.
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
            (position(first) + count > segments.start * SEGMENT).then(|| item.map(|word| word as u32))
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

    fn split_items(&self, window: Range<usize>) -> Vec<[u32; 4]> {
        let (mut items, segments): (_, Vec<usize>) = (Vec::new(), window.collect());
        for span in segments.chunk_by(|_, &next| !next.is_multiple_of(self.span) && !self.sharing.changes_at(next)) {
            for readers in self.sharing.readers(self.runs, span[0]) {
                let (run, span) = (readers.runs.start, span[0]..span[0] + span.len());
                let Run { start, .. } = self.runs[run];
                let own = span.clone().take_while(|&at| at < self.runs[run].segments());
                if !self.masks && span.end <= start / SEGMENT && !own.clone().any(|at| self.is_by_cpu(run, at)) {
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
