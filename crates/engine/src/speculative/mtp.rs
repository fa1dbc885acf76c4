//! The input of a multi-token block: each token's embedding, beside the target's hidden state at the token before.

use outcore_ops::{Norm, scalar};

use crate::error::Error;
use crate::model::Model;

/// A norm that the host applies, with its weights.
struct HostNorm {
    norm: Norm,
    weights: Vec<f32>,
}

impl HostNorm {
    fn new(model: &Model, norm: Norm) -> Result<Self, Error> {
        Ok(Self { norm, weights: model.vector(norm.weight)? })
    }

    /// The norm before a model's logits.
    fn last(model: &Model) -> Result<Self, Error> {
        let (_, norm) = model.graph.hidden().expect("a model ends with a norm");
        Self::new(model, norm)
    }

    fn apply(&self, row: &mut [f32]) {
        scalar::norm(row, &self.weights, self.norm);
    }
}

/// The hidden states that one sequence's block has yet to take.
#[derive(Default)]
pub(super) struct HiddenStates {
    /// The target's, from the position `first` on.
    pub rows: Vec<f32>,
    pub first: usize,
    /// The block's own after its last step, which stands in for the target's after a guess.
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

    pub fn forget_before(&mut self, position: usize, width: usize) {
        let count = position.min(self.end(width)).saturating_sub(self.first);
        self.rows = self.rows[count * width..].to_vec();
        self.first += count;
    }
}

pub(super) struct MtpInput {
    block: Model,
    embedding_norm: HostNorm,
    hidden_norm: HostNorm,
    after_target: HostNorm,
    after_block: HostNorm,
}

impl MtpInput {
    pub fn new(block: &Model, target: &Model, embedding_norm: Norm, hidden_norm: Norm) -> Result<Self, Error> {
        Ok(Self {
            block: block.clone(),
            embedding_norm: HostNorm::new(block, embedding_norm)?,
            hidden_norm: HostNorm::new(block, hidden_norm)?,
            after_target: HostNorm::last(target)?,
            after_block: HostNorm::last(block)?,
        })
    }

    /// The rows for `ids` from the position `start` on, in a sequence that has `length` tokens before its guesses. A
    /// hidden state that is not known counts as zeros.
    pub fn rows(&self, states: &HiddenStates, length: usize, start: usize, ids: &[u32]) -> Result<Vec<f32>, Error> {
        let width = self.block.graph.embedding.width;
        let mut rows = vec![0.0; ids.len() * 2 * width];
        for ((position, &id), row) in (start..).zip(ids).zip(rows.chunks_mut(2 * width)) {
            self.block.input(id, std::iter::empty(), None, row)?;
            let (embedding, hidden) = row.split_at_mut(width);
            let known = position.checked_sub(states.first + 1).and_then(|at| states.rows.chunks(width).nth(at));
            let before = match position < length {
                true => known.map(|known| (known, &self.after_target)),
                false => Some((&states.own[..], &self.after_block)),
            };
            if let Some((state, norm)) = before {
                hidden.copy_from_slice(state);
                norm.apply(hidden);
            }
            self.embedding_norm.apply(embedding);
            self.hidden_norm.apply(hidden);
        }
        Ok(rows)
    }
}
