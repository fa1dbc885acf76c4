//! How one step reaches the lines of sparse attention, and the tables that say so.
//!
//! Kernels read lines where they are, so placement changes no result. Two kinds of copy make that quicker or possible.
//! A long run has its pages in RAM staged, as far as there is room, since its tokens read each many times. Pages that
//! kernels cannot address are read by the host into pinned RAM, for a *group* of runs at a time.

use std::ops::Range;

use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Limits, Page, Run};

use super::plan::{AttentionPlanner, STAGED};
use crate::compile::batch::BatchTables;
use crate::driver::Slabs;

/// The most tokens of a small step. Such a step fetches only the lines that its tokens chose.
pub const SMALL_STEP: usize = 16;
/// Marks an address in the table of pages that is a cache's part already.
const PART: u64 = 2;

/// What recorded commands depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SparseShape {
    /// The length of the longest run's sequence, rounded up.
    pub positions: usize,
    /// Whether kernels read some of the pages over PCIe.
    pub is_over_pcie: bool,
    /// A graph without sparse attention has none.
    pub groups: Vec<RunGroup>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunGroup {
    pub tokens: Range<usize>,
    pub has_staged_pages: bool,
    /// Whether the host must read some of its pages first.
    pub from_host: bool,
}

/// A page that the host reads. Its index in its group's list is its row in pinned RAM.
pub struct HostPage {
    pub run: usize,
    pub index: usize,
}

impl SparseShape {
    /// One of each form that chooses other kernels.
    pub fn forms(limits: Limits, tokens: usize) -> [Self; 2] {
        [false, limits.kv_offload.staging_pages > 0].map(|is_offloaded| Self {
            positions: limits.context,
            is_over_pcie: is_offloaded,
            groups: vec![RunGroup {
                tokens: 0..tokens,
                has_staged_pages: is_offloaded && tokens > SMALL_STEP,
                from_host: false,
            }],
        })
    }
}

/// The pages of which a step's staging buffer holds a cache's part.
pub fn staged_line_pages(limits: Limits) -> usize {
    2 * limits.kv_offload.staging_pages
}

impl AttentionPlanner {
    /// Writes each token's entry, as `history.glsl` reads it, and points the table of pages at their copies. Returns each
    /// group's pages that the host reads too.
    pub(super) fn write_sparse(
        &self,
        graph: &Graph,
        runs: &[Run],
        slabs: &Slabs,
        out: &mut [u8],
    ) -> (SparseShape, Vec<Vec<HostPage>>) {
        if !BatchTables::has_token_runs(graph) {
            return Default::default();
        }
        let BatchTables { pages, staged, starts, cpu_rows, token_runs, state, .. } = self.tables;
        let [pages, sources, starts, entries] =
            out.get_disjoint_mut([pages..staged, staged..starts, starts..cpu_rows, token_runs..state]).unwrap();
        let [pages, sources] = [pages, sources].map(bytemuck::cast_slice_mut::<u8, u64>);
        let starts: &mut [u32] = bytemuck::cast_slice_mut(starts);
        let entries: &mut [[u32; 4]] = bytemuck::cast_slice_mut(entries);

        let part_bytes = graph.line_cache_page_bytes();
        let mut shape = SparseShape::default();
        let mut host_pages: Vec<Vec<HostPage>> = Vec::new();
        let mut first_page = 0;
        let mut first_token = 0;
        // The rows of the table of sources that are the open group's.
        let mut staged = 0..0;
        for (number, run) in runs.iter().enumerate() {
            let own = run.kv_pages();
            let spilled = own.iter().filter(|page| page.place().is_none()).count();
            if host_pages.last().is_none_or(|rows| rows.len() + spilled > self.limits.spilled_line_pages()) {
                shape.groups.push(RunGroup { tokens: first_token..first_token, ..RunGroup::default() });
                host_pages.push(Vec::new());
                staged = staged.end..staged.end;
            }
            let group = shape.groups.len() - 1;
            let rows = &mut host_pages[group];
            for (index, &page) in own.iter().enumerate().filter(|_| part_bytes > 0) {
                let (entry, source) = match page {
                    Page::Memory(place) if self.works_in_ram || !slabs.is_in_ram(place) => continue,
                    Page::Memory(place) => (slabs.address(place), slabs.address(place)),
                    Page::Pageable(_) | Page::Disk(_) => {
                        let row = slabs.address(self.host_staging.after(rows.len() * part_bytes));
                        rows.push(HostPage { run: number, index });
                        (row | PART, row | STAGED)
                    }
                };
                let is_staged =
                    run.tokens > SMALL_STEP && !self.works_in_ram && staged.len() < staged_line_pages(self.limits);
                pages[first_page + index] = if is_staged { (staged.len() as u64) << 32 | STAGED } else { entry };
                shape.is_over_pcie |= !is_staged && !self.works_in_ram;
                if is_staged {
                    sources[staged.end] = source;
                    staged.end += 1;
                }
            }
            for index in 0..run.tokens {
                entries[first_token + index] = [first_page, run.start + index, number, index].map(|word| word as u32);
            }
            first_page += own.len();
            first_token += run.tokens;
            let tokens = shape.groups[group].tokens.start..first_token;
            shape.groups[group] =
                RunGroup { tokens, has_staged_pages: !staged.is_empty(), from_host: !rows.is_empty() };
            if self.limits.kv_offload.staging_pages > 0 && part_bytes > 0 {
                starts[group..group + 2].copy_from_slice(&[staged.start as u32, staged.end as u32]);
            }
        }
        let longest = runs.iter().map(|run| run.kv_pages().len() * PAGE).max().unwrap_or(0);
        shape.positions = longest.next_power_of_two().max(1024).min(self.limits.context);
        (shape, host_pages)
    }
}
