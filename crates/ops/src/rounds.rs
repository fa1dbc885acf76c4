//! A drafter's step of several *rounds*, between which a GPU does not wait for the host.
//!
//! Each round but the last ends with a [`Draw`] for each run. The next round is then a step with one token for each run,
//! whose input is the drawn token's embedding, then the row that its output has exported, and then zeros.

use std::iter::repeat_n;

use crate::{Graph, Matrix, MatrixId, Rows, Run};

/// How a token is drawn from a shortlist. [`crate::scalar::draw`] defines that, but devices may round differently.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Draw {
    /// At least 1.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// It is finite.
    pub inverse_temperature: f32,
    /// From 0 to 1.
    pub uniform: f32,
    adjusted: u32,
    padding: [u32; 2],
    adjustments: [Adjustment; Draw::MOST_ADJUSTMENTS],
}

/// What happens to one token's logit before a draw, in this order.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub id: u32,
    pub bias: f32,
    /// Divides a positive logit, and multiplies a negative one.
    pub repeat_penalty: f32,
    pub subtracted: f32,
}

impl Draw {
    /// `draw.comp` has this too.
    const MOST_ADJUSTMENTS: usize = 128;

    /// Takes the best candidate.
    pub fn greedy() -> Self {
        Self { top_k: 1, top_p: 1.0, inverse_temperature: 1.0, ..bytemuck::Zeroable::zeroed() }
    }

    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments[..self.adjusted as usize]
    }

    /// A token's adjustment, which changes nothing at first; or `None` if there is no room for another.
    pub fn adjustment(&mut self, id: u32) -> Option<&mut Adjustment> {
        let known = self.adjustments().iter().position(|adjustment| adjustment.id == id);
        let index = known.unwrap_or(self.adjusted as usize);
        let adjustment = self.adjustments.get_mut(index)?;
        if known.is_none() {
            *adjustment = Adjustment { id, bias: 0.0, repeat_penalty: 1.0, subtracted: 0.0 };
            self.adjusted += 1;
        }
        Some(adjustment)
    }
}

/// What a drafter's step gives for one output. Such a graph exports rows only for its outputs.
#[derive(Clone, Copy)]
pub struct DraftOutput<'a> {
    pub exported: &'a [f32],
    /// The graph's last value.
    pub logits: &'a [f32],
    /// The token that the next round has taken, if there is one.
    pub drawn: Option<u32>,
}

impl Graph {
    /// Whether one table gives its embeddings, and steps that are taken back leave nothing behind.
    pub fn suits_rounds(&self) -> bool {
        self.side_embeddings.is_empty()
            && self.embedding.ngrams.is_none()
            && self.input_width() >= self.embedding.width + self.exported_width()
            && self.exports.iter().all(|&value| self.shape(value).rows == Rows::Outputs)
            && !self.state.is_recurrent()
    }

    /// Lets a graph that ends with a shortlist take [`Run::draws`]. `table` has its embeddings.
    pub fn allow_rounds(&mut self, table: MatrixId) {
        let Matrix { columns, rows, .. } = self.matrices[table.0];
        assert!(self.suits_rounds() && self.final_shortlist().is_some());
        assert_eq!((columns, rows), (self.embedding.width, self.embedding.vocabulary));
        self.embedding_table = Some(table);
    }

    /// Whether each round is at the next position. Those of a graph that only reads another's KV stay at one.
    pub fn rounds_advance(&self) -> bool {
        self.attentions().next().is_none() || self.attentions().any(|layer| layer.appended.is_some())
    }

    /// A run's part of the round after its own.
    pub fn next_round<'a>(&self, run: &Run<'a>) -> Run<'a> {
        assert!(run.outputs == 1 && (self.rounds_advance() || run.tokens == 1));
        let start = run.start + if self.rounds_advance() { run.tokens } else { 0 };
        Run { start, tokens: 1, tentative: 0, capture: None, draws: &run.draws[1..], ..*run }
    }

    /// Cuts up the results of a drafter's step, whose runs have so many `outputs` in each round. Gives each run's in order.
    pub fn draft_outputs<'a>(&self, mut results: &'a [f32], outputs: &[usize]) -> Vec<Vec<DraftOutput<'a>>> {
        let exported_width = self.exported_width();
        let logit_width = self.shape(self.logits()).width;
        let runs: Vec<usize> = outputs.iter().enumerate().flat_map(|(run, &count)| repeat_n(run, count)).collect();
        let mut by_run = vec![Vec::new(); outputs.len()];
        while !results.is_empty() {
            let (exported, rest) = results.split_at(runs.len() * exported_width);
            let (logits, rest) = rest.split_at(runs.len() * logit_width);
            let (drawn, rest) = rest.split_at(runs.len().min(rest.len()));
            results = rest;
            for (row, &run) in runs.iter().enumerate() {
                by_run[run].push(DraftOutput {
                    exported: &exported[row * exported_width..][..exported_width],
                    logits: &logits[row * logit_width..][..logit_width],
                    drawn: drawn.get(row).map(|id| id.to_bits()),
                });
            }
        }
        by_run
    }
}
