//! Operations that read a value's rows at the last few positions.
//!
//! Rows from before a step come from a *history*: a ring in the sequence's [`crate::State`], with a slot for each of so
//! many positions. A step writes its own rows there after the operation has read it.

use std::ops::Range;

use crate::{Graph, Op, Place, Rows, Run, Value, VectorId};

/// A value, and the ring of its earlier rows. [`Graph::with_kv_types`] sets where that is.
#[derive(Clone, Copy, Debug)]
pub struct History {
    pub input: Value,
    pub slots: usize,
    pub row_bytes: usize,
    /// The page of the state in which the ring starts, and its first row if that page is cut into rows.
    pub first_page: usize,
    pub first_row: usize,
    pub rows_a_page: usize,
}

impl History {
    pub const MAX_SLOTS: usize = 4096;

    pub(crate) fn new(input: Value, slots: usize, row_bytes: usize) -> Self {
        assert!((1..=Self::MAX_SLOTS).contains(&slots) && row_bytes.is_multiple_of(16));
        Self { input, slots, row_bytes, first_page: 0, first_row: 0, rows_a_page: 1 }
    }

    /// The page of the state that has a position's row, and the row's bytes in it.
    pub fn locate(&self, position: usize) -> (usize, Range<usize>) {
        let row = self.first_row + position % self.slots;
        let start = row % self.rows_a_page * self.row_bytes;
        (self.first_page + row / self.rows_a_page, start..start + self.row_bytes)
    }

    pub fn place(&self, state: &[Place], position: usize) -> Place {
        let (page, bytes) = self.locate(position);
        state[page].after(bytes.start)
    }

    /// The positions that the ring holds in a sequence of this length.
    pub fn held(&self, length: usize) -> Range<usize> {
        length.saturating_sub(self.slots)..length
    }

    /// The positions of a run that go into the ring.
    pub fn remembered(&self, run: &Run) -> Range<usize> {
        let held = self.held(run.start + run.tokens - run.tentative);
        held.start.max(run.start)..held.end
    }
}

/// A causal convolution of each column alone, and then SiLU.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub rows: History,
    /// For each column, the weights of its taps, from the oldest input's.
    pub weights: VectorId,
    pub taps: usize,
    /// The positions from one tap to the next.
    pub dilation: usize,
}

/// What weighs the members of a [`Pooling`], by a softmax for each column.
#[derive(Clone, Copy, Debug)]
pub struct PoolGates {
    pub rows: History,
    /// A row for each position of a group.
    pub biases: VectorId,
}

/// Gives the token that ends a group of positions a weighted mean of the group's rows. Other tokens get zeros.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub rows: History,
    /// Without gates, the weights are equal.
    pub gates: Option<PoolGates>,
    pub group: usize,
    /// Whether rows have two halves: the second for their own group, and the first for the next.
    pub overlaps: bool,
}

/// One of the rows that are pooled.
#[derive(Clone, Copy, Debug)]
pub struct PoolMember {
    pub position: usize,
    /// Which half of its row counts, if groups overlap.
    pub half: usize,
}

impl Pooling {
    /// The rows that are pooled at a position, from the oldest.
    pub fn members(&self, position: usize) -> impl Iterator<Item = PoolMember> + use<> {
        let Self { group, overlaps, .. } = *self;
        let end = position + 1;
        let positions = if end.is_multiple_of(group) { self.rows.held(end) } else { 0..0 };
        positions
            .map(move |member| PoolMember { position: member, half: usize::from(overlaps && member + group >= end) })
    }
}

impl Graph {
    fn history_of_floats(&self, input: Value, slots: usize) -> History {
        assert_eq!(self.shape(input).rows, Rows::Tokens);
        History::new(input, slots, self.shape(input).width * size_of::<f32>())
    }

    pub fn convolve(&mut self, input: Value, weights: VectorId, dilation: usize) -> Value {
        let width = self.shape(input).width;
        let taps = self.vectors[weights.0].length / width;
        let rows = self.history_of_floats(input, ((taps - 1) * dilation).max(1));
        self.push(Op::Convolve(Convolution { rows, weights, taps, dilation }), Rows::Tokens, width)
    }

    /// `gates` are a value as wide as the input, and their biases.
    pub fn pool(&mut self, input: Value, gates: Option<(Value, VectorId)>, group: usize, overlaps: bool) -> Value {
        let halves = 1 + usize::from(overlaps);
        let width = self.shape(input).width;
        let gates = gates.map(|(gates, biases)| {
            assert!(self.shape(gates).width == width && self.vectors[biases.0].length == group * width);
            PoolGates { rows: self.history_of_floats(gates, halves * group), biases }
        });
        let rows = self.history_of_floats(input, halves * group);
        self.push(Op::Pool(Pooling { rows, gates, group, overlaps }), Rows::Tokens, width / halves)
    }

    pub fn histories(&self) -> impl Iterator<Item = History> {
        self.ops.iter().flat_map(Op::histories)
    }

    /// Puts the rings one after another, from this page of the state on. Returns how many pages they take.
    pub(crate) fn lay_out_histories(&mut self, first_page: usize) -> usize {
        let mut page = first_page;
        let mut used: usize = 0;
        for history in self.ops.iter_mut().flat_map(Op::histories_mut) {
            history.rows_a_page = self.page_bytes / history.row_bytes;
            history.first_page = page;
            history.first_row = used.div_ceil(history.row_bytes).min(history.rows_a_page);
            let (last_page, last_row) = history.locate(history.slots - 1);
            (page, used) = (last_page, last_row.end);
        }
        page - first_page + usize::from(used > 0)
    }
}

impl Op {
    pub fn histories(&self) -> Vec<History> {
        { *self }.histories_mut().into_iter().map(|history| *history).collect()
    }

    pub(crate) fn histories_mut(&mut self) -> Vec<&mut History> {
        match self {
            Self::Convolve(Convolution { rows, .. }) => vec![rows],
            Self::Pool(Pooling { rows, gates, .. }) => {
                [rows].into_iter().chain(gates.as_mut().map(|gates| &mut gates.rows)).collect()
            }
            Self::AttendSparse(layer) => layer.window.iter_mut().collect(),
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{Embedding, Random};

    #[test]
    fn no_two_slots_share_a_byte_and_all_are_inside_the_pages() {
        let mut random = Random(1);
        for _ in 0..200 {
            let mut graph = Graph::new(Embedding::new(String::new(), 64, 1), None, 1);
            for _ in 0..1 + random.below(6) {
                let input = graph.slice(Graph::INPUT, 0..8 * (1 + random.below(8)));
                graph.pool(input, None, 1 + random.below(9), random.below(2) == 0);
            }
            graph.page_bytes = 256 * (1 + random.below(3));
            let pages = graph.lay_out_histories(2);
            let mut taken = HashSet::new();
            for history in graph.histories() {
                for (page, bytes) in (0..history.slots).map(|slot| history.locate(slot)) {
                    assert!((2..2 + pages).contains(&page) && bytes.end <= graph.page_bytes);
                    assert!(bytes.into_iter().all(|byte| taken.insert((page, byte))));
                }
            }
        }
    }
}
