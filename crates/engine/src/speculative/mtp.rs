//! The input of a multi-token block, or of Gemma 4's assistant: each token's embedding, beside the target's hidden state
//! at the token before.

use outcore_ops::{Norm, scalar};

use crate::error::Error;
use crate::model::Model;

/// The hidden states that one sequence's block has yet to take.
#[derive(Default)]
pub(super) struct HiddenStates {
    /// The target's, from the position `first` on.
    pub rows: Vec<f32>,
    pub first: usize,
    /// The block's own, from which it made each guess of the present chain. They stand in for the target's.
    pub own: Vec<f32>,
}

impl HiddenStates {
    /// The position after the last row.
    pub fn end(&self, width: usize) -> usize {
        self.first + self.rows.len() / width
    }

    /// Puts in the rows from the position `start` on. It keeps earlier rows only if they lead up to these.
    pub fn insert(&mut self, start: usize, rows: &[f32], width: usize) {
        if !(self.first..=self.end(width)).contains(&start) {
            self.first = start;
        }
        self.rows.truncate((start - self.first) * width);
        self.rows.extend(rows);
    }

    /// Notes the block's own state, from which it makes the guess with this index.
    pub fn set_own(&mut self, guess: usize, row: &[f32]) {
        self.own.truncate(guess * row.len());
        self.own.extend(row);
    }

    pub fn forget_before(&mut self, position: usize, width: usize) {
        let count = position.min(self.end(width)).saturating_sub(self.first);
        self.rows = self.rows[count * width..].to_vec();
        self.first += count;
    }
}

/// The norm before the target's logits, with its weights. The target applies it only to the rows that give logits.
struct LastNorm {
    norm: Norm,
    weights: Vec<f32>,
}

pub(super) struct MtpInput {
    block: Model,
    last_norm: Option<LastNorm>,
}

impl MtpInput {
    /// See [`outcore_models::HiddenDrafter::takes_normed`].
    pub fn new(block: &Model, target: &Model, takes_normed: bool) -> Result<Self, Error> {
        let last_norm = || {
            let (_, norm) = target.graph.hidden().expect("such a model ends with a norm");
            target.vector(norm.weight).map(|weights| LastNorm { norm, weights })
        };
        Ok(Self { block: block.clone(), last_norm: takes_normed.then(last_norm).transpose()? })
    }

    pub fn hidden_width(&self) -> usize {
        self.block.graph.exported_width()
    }

    /// The rows for `ids` from the position `start` on, in a sequence that has `length` tokens before its guesses. A
    /// hidden state that is not known counts as zeros.
    pub fn rows(&self, states: &HiddenStates, length: usize, start: usize, ids: &[u32]) -> Result<Vec<f32>, Error> {
        let input_width = self.block.graph.input_width();
        let width = self.hidden_width();
        let mut rows = vec![0.0; ids.len() * input_width];
        for ((position, &id), row) in (start..).zip(ids).zip(rows.chunks_mut(input_width)) {
            self.block.input(id, std::iter::empty(), None, row)?;
            let hidden = &mut row[input_width - width..];
            let known = position.checked_sub(states.first + 1).and_then(|at| states.rows.chunks(width).nth(at));
            if let Some(guess) = position.checked_sub(length) {
                hidden.copy_from_slice(&states.own[guess * width..][..width]);
            } else if let Some(known) = known {
                hidden.copy_from_slice(known);
                self.last_norm.iter().for_each(|LastNorm { norm, weights }| scalar::norm(hidden, weights, *norm));
            }
        }
        Ok(rows)
    }
}
