//! The order in which a step reads the KV: what its runs share, and what must be staged first.
//!
//! Attention folds segments from the left, and can stop and go on between any two. So a step takes all its runs' KV in
//! *chunks* of consecutive segments, each with no more offloaded pages than a staging buffer holds.

use std::ops::Range;

use half::f16;

use crate::layout::{PAGE, SEGMENT};
use crate::{Attention, Page, Run};

pub const SEGMENT_PAGES: usize = SEGMENT / PAGE;

impl<'a> Run<'a> {
    /// The pages that the step reads.
    pub fn kv_pages(&self) -> &'a [Page] {
        &self.pages[..(self.start + self.tokens).div_ceil(PAGE)]
    }

    pub fn segments(&self) -> usize {
        (self.start + self.tokens).div_ceil(SEGMENT)
    }

    pub fn segment(&self, segment: usize) -> &'a [Page] {
        self.kv_pages().chunks(SEGMENT_PAGES).nth(segment).unwrap_or(&[])
    }
}

/// Which neighbouring runs read the same pages.
pub struct SharedPrefixes {
    /// For each run, how many of its first segments are those of the run before. The step writes to none of them.
    segments: Vec<usize>,
    /// The first token of each run, and then their count.
    firsts: Vec<usize>,
}

/// Consecutive runs that read a segment as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readers {
    pub runs: Range<usize>,
    pub tokens: Range<usize>,
}

impl SharedPrefixes {
    pub fn of(runs: &[Run], allowed: bool) -> Self {
        let common = |pair: &[Run]| {
            let equal = pair[0].pages.iter().zip(pair[1].pages).take_while(|(a, b)| allowed && a == b).count();
            (equal * PAGE).min(pair[0].start).min(pair[1].start) / SEGMENT
        };
        let mut firsts = vec![0];
        runs.iter().for_each(|run| firsts.push(firsts[firsts.len() - 1] + run.tokens));
        Self { segments: [0].into_iter().chain(runs.windows(2).map(common)).collect(), firsts }
    }

    pub fn is_none(&self) -> bool {
        self.segments.iter().all(|&segments| segments == 0)
    }

    /// Whether a segment has other readers than the one before it.
    pub fn changes_at(&self, segment: usize) -> bool {
        self.segments.contains(&segment)
    }

    /// Leaves out the runs that end before the segment.
    pub fn readers(&self, runs: &[Run], segment: usize) -> impl Iterator<Item = Readers> {
        let starts =
            (0..runs.len()).filter(move |&run| self.segments[run] <= segment && segment < runs[run].segments());
        starts.map(move |first| {
            let end = (first + 1..runs.len()).find(|&run| self.segments[run] <= segment).unwrap_or(runs.len());
            Readers { runs: first..end, tokens: self.firsts[first]..self.firsts[end] }
        })
    }
}

/// Consecutive segments of all runs, which attention takes in one go.
#[derive(Clone, Debug, Default)]
pub struct KvChunk {
    pub segments: Range<usize>,
    /// The pages that go into the staging buffer, in order.
    pub staged: Vec<StagedPage>,
}

impl KvChunk {
    /// The row of the staging buffer that has a run's page, which must be staged.
    pub fn staging_row(&self, run: usize, index: usize) -> usize {
        let order = |index: usize, run: usize| (index / SEGMENT_PAGES, run, index);
        let is_before =
            |it: &StagedPage| order(it.index, run.clamp(it.runs.start, it.runs.end - 1)) < order(index, run);
        self.staged.partition_point(is_before)
    }
}

/// One page of the staging buffer, and where it stands in the tables of the runs that read it.
#[derive(Clone, Debug)]
pub struct StagedPage {
    pub page: Page,
    pub runs: Range<usize>,
    pub index: usize,
}

/// Cuts a step's KV into chunks, also before each segment that `cuts` names. `is_staged` is given a run, a segment and
/// one of its pages. The staging buffer must hold a segment of each run, if any page is staged.
pub fn cut(
    runs: &[Run],
    sharing: &SharedPrefixes,
    staging_pages: usize,
    cuts: impl Fn(usize) -> bool,
    is_staged: Option<&dyn Fn(usize, usize, Page) -> bool>,
) -> Vec<KvChunk> {
    let mut chunks = Vec::new();
    let mut open = KvChunk::default();
    let mut staged = Vec::new();
    for segment in 0..runs.iter().map(Run::segments).max().unwrap_or(0) {
        for (is_staged, readers) in
            is_staged.iter().flat_map(|it| sharing.readers(runs, segment).map(move |by| (it, by)))
        {
            let pages = (segment * SEGMENT_PAGES..).zip(runs[readers.runs.start].segment(segment));
            let pages = pages.filter(|&(_, &page)| is_staged(readers.runs.start, segment, page));
            staged.extend(pages.map(|(index, &page)| StagedPage { page, runs: readers.runs.clone(), index }));
        }
        assert!(staged.len() <= staging_pages);
        // A first chunk that waits for nothing can run while the second is brought in.
        let first_to_wait = chunks.is_empty() && open.staged.is_empty() && !staged.is_empty();
        if segment > 0 && (cuts(segment) || first_to_wait || open.staged.len() + staged.len() > staging_pages) {
            chunks.push(std::mem::replace(&mut open, KvChunk { segments: segment..segment, staged: Vec::new() }));
        }
        open.segments.end = segment + 1;
        open.staged.append(&mut staged);
    }
    chunks.push(open);
    chunks
}

/// Whole segments of one layer's KV in RAM, which a GPU leaves to the CPU.
pub struct AttentionTask<'a> {
    pub layer: &'a Attention,
    /// The prepared queries, as `[token][head][size]`.
    pub queries: &'a [f16],
    pub parts: Vec<AttentionPart<'a>>,
    /// Both have a row for each part, segment and token, in that order: of each head's vector, and of its maximum
    /// and sum.
    pub vectors: &'a mut [f32],
    pub states: &'a mut [f32],
}

/// One run's share of an [`AttentionTask`].
pub struct AttentionPart<'a> {
    pub tokens: Range<usize>,
    /// The layer's part of every page of the segments that the CPU takes.
    pub pages: Vec<&'a [u8]>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;
    use crate::SpillSlot;

    #[test]
    fn chunks_cover_every_segment_and_stage_each_offloaded_page_once() {
        let mut random = Random(1);
        for _ in 0..300 {
            let mut tables = vec![(0, Vec::new())];
            let mut next = 0..;
            for _ in 0..1 + random.below(5) {
                let (start, before) = &tables[tables.len() - 1];
                let mut table = before[..random.below(start / PAGE + 1)].to_vec();
                let start = table.len() * PAGE + random.below(900);
                table.resize_with((start + 3).div_ceil(PAGE), || Page::Disk(SpillSlot(next.next().unwrap())));
                tables.push((start, table));
            }
            let run = |(start, table): &'static (usize, Vec<Page>)| Run {
                tentative: 0,
                mask: Default::default(),
                capture: None,
                draws: &[],
                start: *start,
                tokens: 3,
                outputs: 0,
                pages: table,
                state: &[],
            };
            let runs: Vec<Run> = tables.leak()[1..].iter().map(run).collect();
            let sharing = SharedPrefixes::of(&runs, true);
            let staging = SEGMENT_PAGES * runs.len() + random.below(30);
            let is_offloaded = |_, _, page| matches!(page, Page::Disk(SpillSlot(slot)) if slot % 3 > 0);
            let chunks = cut(&runs, &sharing, staging, |segment| segment % 4 == 0, Some(&is_offloaded));

            let longest = runs.iter().map(Run::segments).max().unwrap();
            assert!(chunks.iter().flat_map(|chunk| chunk.segments.clone()).eq(0..longest));
            let mut reached: Vec<Vec<usize>> = runs.iter().map(|run| vec![0; run.kv_pages().len()]).collect();
            for chunk @ KvChunk { segments, staged } in &chunks {
                assert!(staged.len() <= staging && segments.start / 4 == (segments.end - 1) / 4);
                for (run, it) in staged.iter().flat_map(|it| it.runs.clone().map(move |run| (run, it))) {
                    assert!(
                        runs[run].kv_pages()[it.index] == it.page && segments.contains(&(it.index / SEGMENT_PAGES))
                    );
                    assert_eq!(staged[chunk.staging_row(run, it.index)].page, it.page);
                    reached[run][it.index] += 1;
                }
            }
            for (run, reached) in runs.iter().zip(reached) {
                assert!(run.kv_pages().iter().map(|&page| usize::from(is_offloaded(0, 0, page))).eq(reached));
            }
            let together = |pair: &[Run]| pair[0].segment(0) == pair[1].segment(0);
            assert_eq!(
                sharing.readers(&runs, 0).count(),
                runs.len() - runs.windows(2).filter(|it| together(it)).count()
            );
        }
    }
}
