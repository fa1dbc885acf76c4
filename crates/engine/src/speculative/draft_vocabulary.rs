//! Turns a draft model's row of logits, or its shortlist, into a guess among the target's tokens.

use std::sync::Arc;

use outcore_formats::Tensor;
use outcore_models::Selector;
use outcore_ops::{Candidate, DraftOutput};

use super::drafter::Chain;
use crate::error::Error;
use crate::generate::logits::best;
use crate::model::Model;

pub(super) struct DraftVocabulary {
    draft: Model,
    target: Model,
    /// See [`outcore_models::LayerDrafter::token_map`].
    token_map: Option<Arc<[u32]>>,
    selector: Option<Selector>,
    /// A row of the target's logits, in which only the tokens of a reduced vocabulary are possible.
    spread: Vec<f32>,
}

impl DraftVocabulary {
    pub fn new(draft: &Model, target: &Model, token_map: Option<Arc<[u32]>>, selector: Option<Selector>) -> Self {
        Self { draft: draft.clone(), target: target.clone(), token_map, selector, spread: Vec::new() }
    }

    /// Adds a guess to the chain, or closes it.
    pub fn draw(&mut self, chain: &mut Chain, output: DraftOutput) -> Result<(), Error> {
        let DraftOutput { exported, logits, drawn } = output;
        let tokenizer = self.target.tokenizer()?;
        let vocabulary = self.target.vocabulary();
        let is_end = |id: u32| id as usize >= vocabulary || tokenizer.is_end(id);
        match (&self.selector, self.shortlist(logits), &self.token_map) {
            (Some(selector), ..) => match &self.select(selector, chain, logits, exported)?[..] {
                [] => chain.close(),
                candidates => chain.draw_among(candidates, None, is_end),
            },
            (None, Some(candidates), _) => chain.draw_among(candidates, drawn, is_end),
            (None, None, Some(ids)) => {
                self.spread.resize(vocabulary, f32::NEG_INFINITY);
                ids.iter().zip(logits).for_each(|(&id, &logit)| self.spread[id as usize] = logit);
                chain.draw(&self.spread, is_end);
            }
            (None, None, None) => chain.draw(&logits[..logits.len().min(vocabulary)], is_end),
        }
        Ok(())
    }

    /// The candidates in a row of the graph's last value, unless that has all logits.
    fn shortlist<'a>(&self, row: &'a [f32]) -> Option<&'a [Candidate]> {
        self.draft.graph.final_shortlist().map(|_| bytemuck::cast_slice(row))
    }

    /// The `count` best tokens of such a row, or none if its logits are not finite.
    fn best_tokens(&self, row: &[f32], count: usize) -> Vec<Candidate> {
        let best_of = |logits: &[f32]| best(logits, count).into_iter().flatten();
        if let Some(candidates) = self.shortlist(row) {
            let logits: Vec<f32> = candidates.iter().map(|candidate| candidate.logit).collect();
            return best_of(&logits).map(|(index, _)| candidates[index as usize]).collect();
        }
        let id = |index: u32| self.token_map.as_ref().map_or(index, |ids| ids[index as usize]);
        best_of(row).map(|(index, logit)| Candidate { id: id(index), logit }).collect()
    }

    /// The best few tokens, scored as [`Selector`] says.
    fn select(
        &self,
        selector: &Selector,
        chain: &Chain,
        logits: &[f32],
        gate: &[f32],
    ) -> Result<Vec<Candidate>, Error> {
        let row_of = |table: &Tensor, id: u32| {
            let mut row = vec![0.0; table.columns];
            self.draft.file.read_f32(table, id as usize..id as usize + 1, &mut row).map(|()| row)
        };
        let before = row_of(&selector.predecessors, chain.token(chain.length() - 1))?;
        let score = |Candidate { id, logit }| {
            let own = row_of(&selector.successors, id)?;
            let affinity: f32 =
                own.iter().zip(&before).zip(gate).map(|((own, before), gate)| own * before * gate).sum();
            Ok(Candidate { id, logit: logit + affinity })
        };
        self.best_tokens(logits, selector.candidates).into_iter().map(score).collect()
    }
}
