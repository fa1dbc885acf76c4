//! The order in which a step goes through history: what its runs share, and what must be brought near first.
//!
//! Attention folds segments from the left, and can stop and go on between any two. So a step takes all its runs'
//! history in *windows* of consecutive segments, each with no more far pages than a bay holds.

use std::ops::Range;

use half::f16;

use crate::layout::{PAGE, SEGMENT};
use crate::{Attention, Page, Run};

pub const SEGMENT_PAGES: usize = SEGMENT / PAGE;

impl<'a> Run<'a> {
    /// The pages that the step reads.
    pub fn history(&self) -> &'a [Page] {
        &self.pages[..(self.start + self.tokens).div_ceil(PAGE)]
    }

    pub fn segments(&self) -> usize {
        (self.start + self.tokens).div_ceil(SEGMENT)
    }

    pub fn segment(&self, segment: usize) -> &'a [Page] {
        self.history().chunks(SEGMENT_PAGES).nth(segment).unwrap_or(&[])
    }
}

/// Which neighbouring runs read the same pages.
pub struct Sharing {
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

impl Sharing {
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

#[derive(Clone, Debug, Default)]
pub struct Window {
    pub segments: Range<usize>,
    /// What goes into the bay, in order.
    pub staged: Vec<Staged>,
}

impl Window {
    /// Where the bay has a run's page, which must be staged.
    pub fn position(&self, run: usize, index: usize) -> usize {
        let order = |index: usize, run: usize| (index / SEGMENT_PAGES, run, index);
        let is_before = |it: &Staged| order(it.index, run.clamp(it.runs.start, it.runs.end - 1)) < order(index, run);
        self.staged.partition_point(is_before)
    }
}

/// One page of the bay, and where it stands in the tables of the runs that read it.
#[derive(Clone, Debug)]
pub struct Staged {
    pub page: Page,
    pub runs: Range<usize>,
    pub index: usize,
}

/// Cuts a step's history into windows, also before each segment that `cuts` names. `stages` is given a run, a segment
/// and one of its pages. The bay must hold a segment of each run, if any page is staged.
pub fn windows(
    runs: &[Run],
    sharing: &Sharing,
    staging_pages: usize,
    cuts: impl Fn(usize) -> bool,
    stages: Option<&dyn Fn(usize, usize, Page) -> bool>,
) -> Vec<Window> {
    let (mut windows, mut open, mut staged) = (Vec::new(), Window::default(), Vec::new());
    for segment in 0..runs.iter().map(Run::segments).max().unwrap_or(0) {
        for (stages, readers) in stages.iter().flat_map(|it| sharing.readers(runs, segment).map(move |by| (it, by))) {
            let pages = (segment * SEGMENT_PAGES..).zip(runs[readers.runs.start].segment(segment));
            let pages = pages.filter(|&(_, &page)| stages(readers.runs.start, segment, page));
            staged.extend(pages.map(|(index, &page)| Staged { page, runs: readers.runs.clone(), index }));
        }
        assert!(staged.len() <= staging_pages);
        // A first window that waits for nothing can run while the second is brought in.
        let first_to_wait = windows.is_empty() && open.staged.is_empty() && !staged.is_empty();
        if segment > 0 && (cuts(segment) || first_to_wait || open.staged.len() + staged.len() > staging_pages) {
            windows.push(std::mem::replace(&mut open, Window { segments: segment..segment, staged: Vec::new() }));
        }
        open.segments.end = segment + 1;
        open.staged.append(&mut staged);
    }
    windows.push(open);
    windows
}

/// Whole segments of one layer's history in RAM, which a GPU leaves to the CPU.
pub struct AttentionTask<'a> {
    pub layer: &'a Attention,
    /// Prepared, as `[token][head][size]`.
    pub queries: &'a [f16],
    /// Tokens, each range with the layer's part of every page of its segments.
    pub parts: Vec<(Range<usize>, Vec<&'a [u8]>)>,
    /// Both have a row for each part, segment and token, in that order: of each head's vector, and of its maximum
    /// and sum.
    pub vectors: &'a mut [f32],
    pub states: &'a mut [f32],
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;
    use crate::SpillSlot;

    #[test]
    fn windows_cover_every_segment_and_stage_each_far_page_once() {
        let mut random = Random(1);
        for _ in 0..300 {
            let (mut tables, mut next) = (vec![(0, Vec::new())], 0..);
            for _ in 0..1 + random.below(5) {
                let (start, before) = &tables[tables.len() - 1];
                let mut table = before[..random.below(start / PAGE + 1)].to_vec();
                let start = table.len() * PAGE + random.below(900);
                table.resize_with((start + 3).div_ceil(PAGE), || Page::Disk(SpillSlot(next.next().unwrap())));
                tables.push((start, table));
            }
            let run = |(start, table): &'static (usize, Vec<Page>)| Run {
                tentative: 0,
                start: *start,
                tokens: 3,
                outputs: 0,
                pages: table,
                state: &[],
            };
            let runs: Vec<Run> = tables.leak()[1..].iter().map(run).collect();
            let (sharing, bay) = (Sharing::of(&runs, true), SEGMENT_PAGES * runs.len() + random.below(30));
            let far = |_, _, page| matches!(page, Page::Disk(SpillSlot(slot)) if slot % 3 > 0);
            let windows = windows(&runs, &sharing, bay, |segment| segment % 4 == 0, Some(&far));

            let longest = runs.iter().map(Run::segments).max().unwrap();
            assert!(windows.iter().flat_map(|window| window.segments.clone()).eq(0..longest));
            let mut reached: Vec<Vec<usize>> = runs.iter().map(|run| vec![0; run.history().len()]).collect();
            for window @ Window { segments, staged } in &windows {
                assert!(staged.len() <= bay && segments.start / 4 == (segments.end - 1) / 4);
                for (run, it) in staged.iter().flat_map(|it| it.runs.clone().map(move |run| (run, it))) {
                    assert!(runs[run].history()[it.index] == it.page && segments.contains(&(it.index / SEGMENT_PAGES)));
                    assert_eq!(staged[window.position(run, it.index)].page, it.page);
                    reached[run][it.index] += 1;
                }
            }
            for (run, reached) in runs.iter().zip(reached) {
                assert!(run.history().iter().map(|&page| usize::from(far(0, 0, page))).eq(reached));
            }
            let together = |pair: &[Run]| pair[0].segment(0) == pair[1].segment(0);
            assert_eq!(
                sharing.readers(&runs, 0).count(),
                runs.len() - runs.windows(2).filter(|it| together(it)).count()
            );
        }
    }
}
