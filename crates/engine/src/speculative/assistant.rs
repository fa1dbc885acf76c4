//! Drafts with Gemma 4's assistant, which attends over the target's own pages and writes to none.
//!
//! All guesses of a chain are made at the position of the sequence's last token. Only the token and the hidden state that
//! go in tell them apart.

use std::collections::BTreeMap;

use outcore_ops::Draw;

use super::draft_vocabulary::DraftVocabulary;
use super::drafter::{Chain, Drafter, Verified};
use super::state_input::{HiddenState, StateInput};
use crate::error::Error;
use crate::runner::{ModelRunner, SequenceInput};
use crate::sequence::SequenceId;

pub(super) struct Assistant {
    runner: ModelRunner,
    input: StateInput,
    vocabulary: DraftVocabulary,
    hidden: BTreeMap<SequenceId, LastStates>,
}

struct LastStates {
    /// The last position that the target has computed, and its hidden state there.
    position: usize,
    of_target: Vec<f32>,
    /// The assistant's, from which it made its last guess.
    own: Vec<f32>,
}

/// One chain's part of a step.
struct Part<'a, 'b> {
    chain: &'a mut Chain<'b>,
    id: [u32; 1],
    row: Vec<f32>,
    draws: Vec<Draw>,
}

impl Assistant {
    pub fn new(runner: ModelRunner, target: &ModelRunner) -> Result<Self, Error> {
        Ok(Self {
            input: StateInput::new(&runner.model, &target.model, true)?,
            vocabulary: DraftVocabulary::new(&runner.model, &target.model, None, None),
            runner,
            hidden: BTreeMap::new(),
        })
    }
}

impl Drafter for Assistant {
    fn extend(&mut self, chains: &mut [&mut Chain], target: &mut ModelRunner) -> Result<(), Error> {
        self.runner.prepare_layout()?;
        let mut parts = Vec::new();
        for chain in chains {
            let length = chain.sequence.ids.len();
            // The target must have computed all but the last token, and the last of those in this request.
            let is_ready = |states: &&LastStates| chain.sequence.pending() == 1 && states.position + 2 == length;
            let Some(states) = self.hidden.get(&chain.id).filter(is_ready) else {
                chain.close();
                continue;
            };
            let id = [chain.token(chain.length() - 1)];
            let state = match chain.guesses.is_empty() {
                true => HiddenState::OfTarget(&states.of_target),
                false => HiddenState::Own(&states.own),
            };
            let mut row = Vec::new();
            self.input.push_row(Some(id[0]), state, &mut row)?;
            parts.push(Part { chain, id, row, draws: Vec::new() });
        }
        if parts.is_empty() {
            return Ok(());
        }
        let graph = self.runner.model.graph.clone();
        let rounds = Chain::rounds(&parts.iter().map(|part| &*part.chain).collect::<Vec<_>>(), &self.runner);
        parts.iter_mut().for_each(|part| part.draws = part.chain.draws(rounds - 1));
        let inputs = parts.iter_mut().map(|Part { chain, id, row, draws }| SequenceInput {
            draws,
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
        let results = self.runner.forward(&batch)?;
        let outputs = graph.draft_outputs(results, &vec![1; parts.len()]);
        for (Part { chain, .. }, outputs) in parts.into_iter().zip(outputs) {
            for output in outputs {
                if chain.is_open() {
                    self.hidden.get_mut(&chain.id).expect("it was ready").own = output.exported.to_vec();
                    self.vocabulary.draw(chain, output)?;
                }
            }
        }
        Ok(())
    }

    fn learn(&mut self, Verified { id, positions, hidden, .. }: &Verified, _: usize) -> Result<(), Error> {
        let width = self.runner.model.graph.exported_width();
        if let Some((position, row)) = positions.clone().zip(hidden.chunks(width)).next_back() {
            self.hidden.insert(*id, LastStates { position, of_target: row.to_vec(), own: Vec::new() });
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
