//! Turns a draft model's row of logits into a guess among the target's tokens.

use std::sync::Arc;

use outcore_formats::Tensor;
use outcore_models::Selector;

use super::drafter::Chain;
use crate::error::Error;
use crate::generate::logits::{Candidate, best};
use crate::model::Model;

pub(super) struct DraftVocabulary {
    draft: Model,
    target: Model,
    /// See [`outcore_models::LayerDrafter::token_map`].
    token_map: Option<Arc<[u32]>>,
    selector: Option<Selector>,
    /// A row of the target's logits, in which no token is possible. A guess lends it some for a while.
    spread: Vec<f32>,
}

impl DraftVocabulary {
    pub fn new(draft: &Model, target: &Model, token_map: Option<Arc<[u32]>>, selector: Option<Selector>) -> Self {
        let is_sparse = token_map.is_some() || selector.is_some();
        let spread = vec![f32::NEG_INFINITY; if is_sparse { target.vocabulary() } else { 0 }];
        Self { draft: draft.clone(), target: target.clone(), token_map, selector, spread }
    }

    /// Adds a guess to the chain, or closes it. `exported` is the row that the drafter has given beside these logits.
    pub fn draw(&mut self, chain: &mut Chain, logits: &[f32], exported: &[f32]) -> Result<(), Error> {
        let tokenizer = self.target.tokenizer()?;
        let is_end = |id| tokenizer.is_end(id);
        let candidates = match (&self.selector, &self.token_map) {
            (Some(selector), _) => self.select(selector, chain, logits, exported)?,
            (None, Some(ids)) => ids.iter().copied().zip(logits.iter().copied()).collect(),
            (None, None) => {
                chain.draw(&logits[..logits.len().min(self.target.vocabulary())], is_end);
                return Ok(());
            }
        };
        candidates.iter().for_each(|&(id, logit)| self.spread[id as usize] = logit);
        chain.draw(&self.spread, is_end);
        candidates.iter().for_each(|&(id, _)| self.spread[id as usize] = f32::NEG_INFINITY);
        Ok(())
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
        let score = |(index, logit): Candidate| {
            let id = self.token_map.as_ref().map_or(index, |ids| ids[index as usize]);
            let own = row_of(&selector.successors, id)?;
            let affinity: f32 =
                own.iter().zip(&before).zip(gate).map(|((own, before), gate)| own * before * gate).sum();
            Ok((id, logit + affinity))
        };
        best(logits, selector.candidates).into_iter().flatten().map(score).collect()
    }
}
