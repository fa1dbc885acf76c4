//! Drafts with a 4-bit copy of the target, on batches of the target's own pages. Checking overwrites what it adds.

use super::drafter::{Chain, Drafter, Unseen};
use crate::error::Error;
use crate::runner::{ModelRunner, SequenceInput};

pub(super) struct SelfDraft(pub ModelRunner);

impl Drafter for SelfDraft {
    fn extend(&mut self, chains: &mut [&mut Chain], target: &mut ModelRunner) -> Result<(), Error> {
        let Self(draft) = self;
        draft.prepare_layout()?;
        let mut room = draft.plan().ubatch;
        let mut steps = Vec::new();
        for chain in chains {
            let unseen = chain.unseen(chain.sequence.computed, target.model.graph.state.is_recurrent());
            if unseen.ids.len() <= room && unseen.start + unseen.ids.len() <= draft.plan().context {
                room -= unseen.ids.len();
                steps.push((chain, unseen));
            } else {
                chain.close();
            }
        }
        if steps.is_empty() {
            return Ok(());
        }
        let inputs = steps.iter_mut().map(|(chain, Unseen { start, ids })| {
            let adapter = chain.sequence.origin.adapter;
            // Only a model with a recurrent state reads earlier ids, and its guesses all follow those that are known.
            let earlier = chain.sequence.ids.get(..*start).unwrap_or_default();
            SequenceInput {
                tentative: ids.len(),
                ..SequenceInput::new(earlier, ids, *start, 1, &mut chain.sequence.pages, adapter)
            }
        });
        let mut inputs: Vec<SequenceInput> = inputs.collect();
        let batch = target.prepare_batch(&mut inputs)?;
        if batch.has_spilled_pages() {
            // Reading spilled KV for each guess would cost more than it saves.
            steps.into_iter().for_each(|(chain, _)| chain.close());
            return Ok(());
        }
        let tokenizer = target.model.tokenizer()?;
        let rows = draft.forward(&batch)?.chunks(target.model.vocabulary());
        steps.into_iter().zip(rows).for_each(|((chain, _), logits)| chain.draw(logits, |id| tokenizer.is_end(id)));
        Ok(())
    }

    fn runner(&mut self) -> &mut ModelRunner {
        &mut self.0
    }
}
