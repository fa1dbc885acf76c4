//! Which layers' KV goes into which pages.
//!
//! A sequence has two tables of pages, which are all of one size. Its *KV table* has a page for each 16 positions, with
//! a part for each layer that sees them all. Its *state* has the rest, and stops growing: first the heads of delta
//! nets, then each [`crate::History`], and then the *rings* of layers with a sliding window. A ring has as many layers as
//! fit in a page, and a *slot* for each of the last few pages of positions.

use std::ops::Range;

use half::f16;

use crate::layout::{BLOCK, PAGE, SEGMENT};
use crate::{Attention, Graph, KvType, Op, Place, Run};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// The heads of all delta nets, the bytes of each, and how many a page has.
    pub heads: usize,
    pub head_bytes: usize,
    pub heads_a_page: usize,
    pub history_pages: usize,
    pub rings: usize,
    pub window: usize,
}

impl State {
    pub fn is_none(&self) -> bool {
        !self.is_recurrent() && self.rings == 0
    }

    /// Whether steps overwrite some of it for good, so that a sequence cannot go back.
    pub fn is_recurrent(&self) -> bool {
        self.recurrent_pages() > 0
    }

    /// The pages of heads and of histories.
    pub fn recurrent_pages(&self) -> usize {
        self.head_pages() + self.history_pages
    }

    fn head_pages(&self) -> usize {
        self.heads.div_ceil(self.heads_a_page.max(1))
    }

    /// How many heads the page with this index has.
    fn heads_in(&self, index: usize) -> usize {
        self.heads_a_page.min(self.heads.saturating_sub(index * self.heads_a_page))
    }

    /// The slots of a ring: one more than a sliding window can touch, so that a step of up to 16 tokens overwrites
    /// nothing that it reads.
    pub fn slots(&self) -> usize {
        self.window.saturating_sub(1).div_ceil(PAGE) + 2
    }

    /// The pages that a sequence of this length has.
    pub fn pages(&self, positions: usize) -> usize {
        positions.min(1) * self.recurrent_pages() + self.rings * positions.div_ceil(PAGE).min(self.slots())
    }

    /// The index of the page that has a ring's part of the page of positions with this number.
    pub fn index(&self, ring: usize, page: usize) -> usize {
        self.recurrent_pages() + page % self.slots() * self.rings + ring
    }

    /// The inverse of [`Self::index`], in a sequence of this length. A recurrent page has neither.
    pub fn ring_and_page(&self, index: usize, positions: usize) -> Option<(usize, usize)> {
        let index = index.checked_sub(self.recurrent_pages())?;
        let last = (positions - 1) / PAGE;
        Some((index % self.rings, last - (last - index / self.rings) % self.slots()))
    }

    /// A full ring's oldest page is in no window, and tokens that were taken back may have overwritten it. For its
    /// index this gives that of the next page, and any other it leaves.
    pub fn stand_in(&self, index: usize, positions: usize) -> usize {
        let is_oldest = |&(_, page): &(usize, usize)| page + self.slots() == positions.div_ceil(PAGE);
        self.ring_and_page(index, positions).filter(is_oldest).map_or(index, |(ring, page)| self.index(ring, page + 1))
    }

    /// The most tokens that a sequence may have written, and still go back to after the first of them.
    pub fn most_undone(&self) -> usize {
        if self.rings > 0 { PAGE + 1 } else { usize::MAX }
    }

    /// The pages that a step over these positions writes to, in order.
    pub fn written(&self, positions: Range<usize>) -> Vec<usize> {
        let is_written = |&index: &usize| {
            self.ring_and_page(index, positions.end).is_none_or(|(_, page)| page >= positions.start / PAGE)
        };
        (0..self.pages(positions.end)).filter(is_written).collect()
    }

    /// Where a head is among the pages of a state.
    pub fn head(&self, pages: &[Place], head: usize) -> Place {
        pages[head / self.heads_a_page].after(head % self.heads_a_page * self.head_bytes)
    }
}

/// How one run's step uses the rings. A new page whose slot the step still reads waits in a staging buffer, which has
/// one layer's part of each such page, until that layer's attention has ended.
#[derive(Clone, Copy, Debug)]
pub struct RingStep {
    /// The segments that no query sees are left out, and the run's positions count from this page.
    base: usize,
    /// The first page that a query sees, and the first that goes to the staging buffer, with its row there.
    first: usize,
    first_staged: usize,
    row: usize,
    end: usize,
}

/// A staged page that goes into its ring when a layer's attention has ended.
pub struct WriteBack {
    /// The page's row in the staging buffer.
    pub row: usize,
    /// The number of the page of positions.
    pub page: usize,
}

/// Where a page of a sliding window is during a step.
pub enum RingPlace {
    /// In the ring, with the number of the page of positions.
    Ring(usize),
    Staging(usize),
}

impl RingStep {
    /// The most rows of the staging buffer that a step takes.
    pub fn staging_rows(tokens: usize) -> usize {
        tokens / PAGE
    }

    /// Each run's use of the rings, and the run as layers with a sliding window see it.
    pub fn all<'a>(state: &State, runs: &[Run<'a>]) -> (Vec<Self>, Vec<Run<'a>>) {
        let mut rows = 0;
        let ring_step = |run: &Run<'a>| {
            let seen = (run.start + 1).saturating_sub(state.window);
            let base = seen / SEGMENT * SEGMENT;
            let first = seen / PAGE;
            let end = (run.start + run.tokens).div_ceil(PAGE);
            let ring_step = Self { base: base / PAGE, first, first_staged: first + state.slots(), row: rows, end };
            rows += end.saturating_sub(ring_step.first_staged);
            (ring_step, Run { start: run.start - base, pages: &[], ..*run })
        };
        runs.iter().map(ring_step).unzip()
    }

    pub fn pages(&self) -> usize {
        self.end - self.base
    }

    /// Where one of those pages is. Those that no query sees repeat the first that one does.
    pub fn locate(&self, index: usize) -> RingPlace {
        let page = self.first.max(self.base + index);
        page.checked_sub(self.first_staged).map_or(RingPlace::Ring(page), |row| RingPlace::Staging(self.row + row))
    }

    /// The rows of the staging buffer that go into the ring afterwards, each with the number of its page.
    pub fn write_backs(self, state: &State) -> impl Iterator<Item = WriteBack> + use<> {
        let pages = self.first_staged.max(self.end.saturating_sub(state.slots()))..self.end;
        pages.map(move |page| WriteBack { row: self.row + page - self.first_staged, page })
    }
}

impl Graph {
    /// Lays out the pages, with keys and values stored as these types. A graph needs this before it runs.
    pub fn with_kv_types(mut self, types: [KvType; 2]) -> Self {
        let mut state = State::default();
        let mut kv_bytes = 0;
        let mut longest = Place::GRANULE;
        for op in &mut self.ops {
            if let Op::Recur(net) = op {
                let bytes = net.heads.state_floats() * size_of::<f32>();
                assert!([0, bytes].contains(&state.head_bytes));
                (net.first_head, state.head_bytes, longest) = (state.heads, bytes, longest.max(bytes));
                state.heads += net.heads.values;
            } else if let Op::CacheLines(cache) = op {
                cache.offset = kv_bytes;
                kv_bytes += cache.bytes().next_multiple_of(Place::GRANULE);
            } else if let Op::Attend(layer) = op {
                // A latent is stored as keys are.
                layer.types = if layer.heads.latent.is_some() { [types[0]; 2] } else { types };
                layer.offset = kv_bytes;
                assert!(layer.format().is_plain() || layer.heads.size.is_multiple_of(BLOCK));
                longest = longest.max(layer.bytes());
                kv_bytes += if layer.appended.is_some() && layer.heads.window.is_none() { layer.bytes() } else { 0 };
            }
        }
        assert!(self.line_caches().next().is_none() || self.full_attentions().next().is_none());
        let rows = self.histories().map(|history| history.row_bytes.next_multiple_of(Place::GRANULE));
        self.page_bytes = rows.fold(kv_bytes.max(longest), usize::max);
        state.heads_a_page = self.page_bytes.checked_div(state.head_bytes).unwrap_or(0);
        state.history_pages = self.lay_out_histories(state.head_pages());
        let mut used = self.page_bytes;
        for index in 0..self.ops.len() {
            let Op::Attend(mut layer) = self.ops[index] else { continue };
            if layer.appended.is_none() {
                (layer.ring, layer.offset) = (self.layer(layer.owner).ring, self.layer(layer.owner).offset);
            } else if let Some(window) = layer.heads.window {
                assert!([0, window].contains(&std::mem::replace(&mut state.window, window)));
                if used + layer.bytes() > self.page_bytes {
                    (state.rings, used) = (state.rings + 1, 0);
                }
                (layer.ring, layer.offset) = (Some(state.rings - 1), used);
                used += layer.bytes();
            }
            self.ops[index] = Op::Attend(layer);
        }
        Self { state, ..self }
    }

    /// The types of its keys and of its values. Sparse attention has only f16s.
    pub fn kv_types(&self) -> [KvType; 2] {
        self.attentions().next().map_or([KvType::F16; 2], |layer| layer.types)
    }

    /// The longest part that one layer has of a page of KV.
    pub fn layer_page_bytes(&self) -> usize {
        self.full_attentions().map(Attention::bytes).max().unwrap_or(0)
    }

    /// Writes all of a page of KV or of a ring but the `kept` positions, which are its first. `row` gives a key or a
    /// value of some size. Bytes that no layer has become zeros.
    pub fn fill_page<'a>(
        &self,
        page: &mut [u8],
        ring: Option<usize>,
        kept: Range<usize>,
        mut row: impl FnMut(usize) -> &'a [f16],
    ) {
        let mut end = 0;
        for layer in self.attentions().filter(|layer| layer.ring == ring && layer.appended.is_some()) {
            let format = layer.format();
            end = layer.offset + layer.bytes();
            for head in page[layer.offset..end].chunks_mut(format.bytes()) {
                for (side, position) in
                    (0..format.sides()).flat_map(|side| (kept.len()..PAGE).map(move |at| (side, at)))
                {
                    let put = |at: usize, bytes: &[u8]| head[at..][..bytes.len()].copy_from_slice(bytes);
                    format.store(side, position, row(format.size), put);
                }
            }
        }
        for cache in self.line_caches().filter(|_| ring.is_none()) {
            page[end..cache.offset].fill(0);
            end = cache.offset + cache.bytes();
            let lines = kept.clone().take(PAGE).filter_map(|position| cache.written_at(position));
            let written: Vec<usize> = lines.map(|line| cache.locate(line).1.start / cache.line_bytes).collect();
            for (index, line) in page[cache.offset..end].chunks_mut(cache.line_bytes).enumerate() {
                for block in line.chunks_mut(BLOCK * size_of::<f16>()).filter(|_| !written.contains(&index)) {
                    block.copy_from_slice(bytemuck::cast_slice(row(BLOCK)));
                }
            }
        }
        page[end..].fill(0);
    }

    /// Zeros what a sequence of this length does not use of one of its state's recurrent pages.
    pub fn clear_recurrent_page(&self, page: &mut [u8], index: usize, positions: usize) {
        let mut end = self.state.heads_in(index) * self.state.head_bytes;
        for history in self.histories() {
            let rows = (0..history.slots.min(positions)).map(|slot| history.locate(slot));
            for (_, bytes) in rows.filter(|(own, _)| *own == index) {
                page[end..bytes.start].fill(0);
                end = bytes.end;
            }
        }
        page[end..].fill(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn tokens_that_are_taken_back_overwrite_only_a_page_that_has_a_stand_in() {
        for (window, start) in (17..70).flat_map(|window| (1..150).map(move |start| (window, start))) {
            let state = State { rings: 1, window, ..State::default() };
            let kept = start + 1;
            let last = (start + state.most_undone() - 1) / PAGE;
            for index in 0..state.pages(kept) {
                let (_, page) = state.ring_and_page(index, kept).unwrap();
                let is_overwritten = page + state.slots() <= last;
                let is_seen = (page + 1) * PAGE + window > kept + 1;
                assert!(if state.stand_in(index, kept) == index { !is_overwritten } else { !is_seen });
            }
        }
    }

    #[test]
    fn a_step_finds_each_page_of_its_window_and_leaves_the_last_ones_in_the_ring() {
        let mut random = Random(1);
        for _ in 0..300 {
            let state = State { rings: 1, window: 17 + random.below(300), ..State::default() };
            let mut ring = vec![usize::MAX; state.slots()];
            let mut start = 0;
            for _ in 0..20 {
                let tokens = 1 + [random.below(17), random.below(700)][random.below(2)];
                let (ring_steps, runs) = RingStep::all(
                    &state,
                    &[Run {
                        start,
                        tokens,
                        outputs: 0,
                        tentative: 0,
                        mask: Default::default(),
                        capture: None,
                        draws: &[],
                        pages: &[],
                        state: &[],
                    }],
                );
                let ring_step = ring_steps[0];
                let base = (start - runs[0].start) / PAGE;
                let end = start + tokens;
                let mut staging = vec![usize::MAX; RingStep::staging_rows(tokens)];
                let before = ring.clone();
                for page in start / PAGE..end.div_ceil(PAGE) {
                    match ring_step.locate(page - base) {
                        RingPlace::Ring(number) => ring[state.index(0, number)] = page,
                        RingPlace::Staging(row) => staging[row] = page,
                    }
                }
                for page in (start + 1).saturating_sub(state.window) / PAGE..end.div_ceil(PAGE) {
                    match ring_step.locate(page - base) {
                        RingPlace::Ring(number) => assert_eq!(ring[state.index(0, number)], page),
                        RingPlace::Staging(row) => {
                            assert!(staging[row] == page && page > start / PAGE && tokens > PAGE)
                        }
                    }
                }
                ring_step
                    .write_backs(&state)
                    .for_each(|WriteBack { row, page }| ring[state.index(0, page)] = staging[row]);
                for index in 0..state.pages(end) {
                    assert_eq!(state.ring_and_page(index, end), Some((0, ring[index])));
                    assert!(ring[index] == before[index] || state.written(start..end).contains(&index));
                }
                start = end;
            }
        }
    }
}
