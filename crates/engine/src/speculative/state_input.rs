//! The input of a drafter that takes the target's states: a token's embedding, beside a hidden state.
//!
//! The target's states are the input's last columns. After a guess, the row that the drafter has exported stands in for
//! them, in the columns after the embedding. A multi-token block has the same columns for both.

use std::ops::Range;

use outcore_ops::{Norm, scalar};

use crate::error::Error;
use crate::model::Model;

#[derive(Clone, Copy)]
pub(super) enum HiddenState<'a> {
    /// It counts as zeros.
    None,
    OfTarget(&'a [f32]),
    Own(&'a [f32]),
}

/// The norm before the target's logits, with its weights. The target applies it only to the rows that give logits.
struct LastNorm {
    norm: Norm,
    weights: Vec<f32>,
}

pub(super) struct StateInput {
    draft: Model,
    last_norm: Option<LastNorm>,
}

impl StateInput {
    /// See [`outcore_models::HiddenDrafter::takes_normed`].
    pub fn new(draft: &Model, target: &Model, takes_normed: bool) -> Result<Self, Error> {
        let last_norm = || {
            let (_, norm) = target.graph.hidden().expect("such a model ends with a norm");
            target.vector(norm.weight).map(|weights| LastNorm { norm, weights })
        };
        Ok(Self { draft: draft.clone(), last_norm: takes_normed.then(last_norm).transpose()? })
    }

    pub fn row_width(&self) -> usize {
        self.draft.graph.input_width()
    }

    /// Adds one token's row. Without an id, its embedding is zeros.
    pub fn push_row(&self, id: Option<u32>, state: HiddenState, rows: &mut Vec<f32>) -> Result<(), Error> {
        let start = rows.len();
        let end = start + self.row_width();
        rows.resize(start + self.draft.graph.embedding.width, 0.0);
        id.map(|id| self.draft.input(id, std::iter::empty(), None, &mut rows[start..])).transpose()?;
        match state {
            HiddenState::None => {}
            HiddenState::Own(row) => rows.extend(row),
            HiddenState::OfTarget(row) => {
                rows.resize(end - row.len(), 0.0);
                rows.extend(row);
                let added = &mut rows[end - row.len()..];
                self.last_norm.iter().for_each(|LastNorm { norm, weights }| scalar::norm(added, weights, *norm));
            }
        }
        rows.resize(end, 0.0);
        Ok(())
    }
}

/// The target's states at consecutive positions: those that were kept from earlier steps, and then a step's own.
#[derive(Clone, Copy)]
pub(super) struct KnownStates<'a> {
    first: usize,
    width: usize,
    parts: [&'a [f32]; 2],
}

impl<'a> KnownStates<'a> {
    pub fn positions(self) -> Range<usize> {
        self.first..self.first + (self.parts[0].len() + self.parts[1].len()) / self.width
    }

    pub fn at(self, position: usize) -> &'a [f32] {
        let start = (position - self.first) * self.width;
        match start.checked_sub(self.parts[0].len()) {
            Some(start) => &self.parts[1][start..][..self.width],
            None => &self.parts[0][start..][..self.width],
        }
    }
}

/// The target's states that one sequence's drafter has yet to take.
pub(super) struct KeptStates {
    first: usize,
    width: usize,
    rows: Vec<f32>,
}

impl KeptStates {
    pub fn new(width: usize) -> Self {
        Self { first: 0, width, rows: Vec::new() }
    }

    /// Its rows that lead up to the position `start`, with the `fresh` ones from there on.
    pub fn followed_by<'a>(&'a self, start: usize, fresh: &'a [f32]) -> KnownStates<'a> {
        let before = start.checked_sub(self.first).and_then(|count| self.rows.get(..count * self.width));
        let first = before.map_or(start, |_| self.first);
        KnownStates { first, width: self.width, parts: [before.unwrap_or_default(), fresh] }
    }

    pub fn clear(&mut self) {
        self.rows.clear();
    }

    pub fn known(&self) -> KnownStates<'_> {
        KnownStates { first: self.first, width: self.width, parts: [&self.rows, &[]] }
    }

    /// Becomes what [`Self::followed_by`] gives, without the rows before the position `needed`.
    pub fn keep(&mut self, start: usize, fresh: &[f32], needed: usize) {
        let known = self.followed_by(start, fresh).positions();
        let first = needed.clamp(known.start, known.end);
        self.rows.truncate((start - known.start) * self.width);
        self.rows.drain(..(first.min(start) - known.start) * self.width);
        self.rows.extend(&fresh[first.saturating_sub(start) * self.width..]);
        self.first = first;
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    #[test]
    fn kept_states_are_those_of_their_positions_and_lead_up_to_the_last_step() {
        let mut random = Random(1);
        let mut kept = KeptStates::new(2);
        let mut expected = 0..0;
        for _ in 0..2000 {
            let start = [expected.end, random.below(expected.end + 9)][random.below(2)];
            let end = start + 1 + random.below(9);
            let fresh: Vec<f32> = (2 * start..2 * end).map(|value| value as f32).collect();
            let first = if (expected.start..=expected.end).contains(&start) { expected.start } else { start };
            let is_right = |known: KnownStates| known.positions().all(|at| known.at(at)[1] == (2 * at + 1) as f32);
            assert!(
                kept.followed_by(start, &fresh).positions() == (first..end)
                    && is_right(kept.followed_by(start, &fresh))
            );
            let needed = random.below(end + 2);
            kept.keep(start, &fresh, needed);
            expected = needed.clamp(first, end)..end;
            assert!(kept.known().positions() == expected && is_right(kept.known()));
        }
    }
}
