//! Drafts with Gemma 4's assistant, which attends over the target's own pages and writes to none.
//!
//! All guesses of a chain are made at the position of the sequence's last token. Only the token and the hidden state that
//! go in tell them apart.

use std::collections::BTreeMap;

use super::drafter::{Chain, Drafter, Verified};
use super::mtp::{HiddenStates, MtpInput};
use crate::error::Error;
use crate::runner::{ModelRunner, SequenceInput};
use crate::sequence::SequenceId;

pub(super) struct Assistant {
    runner: ModelRunner,
    input: MtpInput,
    /// Of the target's hidden states, each sequence keeps only the last.
    hidden: BTreeMap<SequenceId, HiddenStates>,
}

/// One chain's part of a step.
struct Part<'a, 'b> {
    chain: &'a mut Chain<'b>,
    id: [u32; 1],
    row: Vec<f32>,
}

impl Assistant {
    pub fn new(runner: ModelRunner, target: &ModelRunner) -> Result<Self, Error> {
        Ok(Self { input: MtpInput::new(&runner.model, &target.model, true)?, runner, hidden: BTreeMap::new() })
    }
}

impl Drafter for Assistant {
    fn extend(&mut self, chains: &mut [&mut Chain], target: &mut ModelRunner) -> Result<(), Error> {
        self.runner.prepare_layout()?;
        let width = self.input.hidden_width();
        let mut parts = Vec::new();
        for chain in chains {
            let length = chain.sequence.ids.len();
            // The target must have computed all but the last token, and the last of those in this request.
            let is_ready = |states: &&HiddenStates| chain.sequence.pending() == 1 && states.end(width) + 1 == length;
            let Some(states) = self.hidden.get(&chain.id).filter(is_ready) else {
                chain.close();
                continue;
            };
            let id = [chain.guesses.last().map_or(chain.sequence.ids[length - 1], |guess| guess.id)];
            let row = self.input.rows(states, length, length - 1 + chain.guesses.len(), &id)?;
            parts.push(Part { chain, id, row });
        }
        if parts.is_empty() {
            return Ok(());
        }
        let inputs = parts.iter_mut().map(|Part { chain, id, row }| SequenceInput {
            embeddings: Some(row),
            ..SequenceInput::new(&[], id, chain.sequence.computed, 1, &mut chain.sequence.pages, None)
        });
        let mut inputs: Vec<SequenceInput> = inputs.collect();
        let batch = target.prepare_batch(&mut inputs)?.seeing_only_earlier();
        if batch.has_spilled_pages() {
            // Reading spilled KV for each guess would cost more than it saves.
            parts.into_iter().for_each(|part| part.chain.close());
            return Ok(());
        }
        let tokenizer = target.model.tokenizer()?;
        let (hidden, logits) = self.runner.forward(&batch)?.split_at(parts.len() * width);
        let rows = hidden.chunks(width).zip(logits.chunks(target.model.vocabulary()));
        for (Part { chain, .. }, (hidden, logits)) in parts.into_iter().zip(rows) {
            self.hidden.get_mut(&chain.id).expect("it was ready").set_own(chain.guesses.len(), hidden);
            chain.draw(logits, |id| tokenizer.is_end(id));
        }
        Ok(())
    }

    fn learn(&mut self, Verified { id, positions, hidden, .. }: &Verified, _: usize) -> Result<(), Error> {
        let width = self.input.hidden_width();
        if let Some((position, row)) = positions.clone().zip(hidden.chunks(width)).next_back() {
            self.hidden.insert(*id, HiddenStates { rows: row.to_vec(), first: position, ..HiddenStates::default() });
        }
        Ok(())
    }

    fn restart(&mut self, id: SequenceId) {
        self.release(id);
    }

    fn release(&mut self, id: SequenceId) {
        self.hidden.remove(&id);
    }

    fn runner(&mut self) -> &mut ModelRunner {
        &mut self.runner
    }
}
