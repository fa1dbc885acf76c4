//! Drafts with a model that has KV of its own: a smaller model, or a multi-token block.
//!
//! Each of the target's sequences has a [`DraftSequence`] with the same tokens in the draft model's pool. Those share
//! and cache their pages as the target's do.

use std::collections::BTreeMap;

use outcore_memory::Bytes;
use outcore_ops::layout::PAGE;

use super::draft_model::{DraftKind, DraftRunner, MOST_BEHIND};
use super::drafter::{Chain, Drafter, Unseen, Verified};
use super::mtp::{HiddenStates, MtpInput};
use crate::error::Error;
use crate::generate::Positions;
use crate::kv::Purpose;
use crate::model::Model;
use crate::notice::Notice;
use crate::runner::{ModelRunner, SequenceInput};
use crate::sequence::{Origin, Sequence, SequenceId};

/// A draft sequence reserves room for so many positions at a time.
const STRIDE: usize = 256;

pub(super) struct DraftSequences {
    runner: ModelRunner,
    origin: Origin,
    target: Model,
    mtp: Option<MtpInput>,
    sequences: BTreeMap<SequenceId, DraftSequence>,
    has_lacked_room: bool,
}

struct DraftSequence {
    sequence: Sequence,
    hidden: HiddenStates,
}

impl DraftSequence {
    /// The draft model's input for `ids` from the position `start` on, if that does not follow from the ids.
    fn embeddings(&self, mtp: Option<&MtpInput>, start: usize, ids: &[u32]) -> Result<Option<Vec<f32>>, Error> {
        mtp.map(|mtp| mtp.rows(&self.hidden, self.sequence.ids.len(), start, ids)).transpose()
    }
}

/// One chain's part of a draft model's step.
struct Part<'a, 'b> {
    chain: &'a mut Chain<'b>,
    unseen: Unseen,
    embeddings: Option<Vec<f32>>,
}

impl DraftSequences {
    pub fn new(DraftRunner { kind, mut runner }: DraftRunner, target: &ModelRunner) -> Result<Self, Error> {
        let key = runner.cache_key(Purpose::Drafts)?;
        // Its pages are cached beside the target's, unless those need the disk's whole budget to spill to.
        if target.plan().bytes.disk == Bytes::ZERO {
            runner.use_disk_cache(&key, &target.model);
        }
        let mtp = match kind {
            DraftKind::Mtp { takes_normed } => Some(MtpInput::new(&runner.model, &target.model, takes_normed)?),
            _ => None,
        };
        let origin = Origin::of(&runner, key.root);
        Ok(Self {
            runner,
            origin,
            target: target.model.clone(),
            mtp,
            sequences: BTreeMap::new(),
            has_lacked_room: false,
        })
    }

    /// Gives a sequence's draft sequence its tokens, of which the last is not computed, and room for `more` after them.
    /// Returns false, and leaves it none, if the draft model cannot take them.
    fn join(&mut self, id: SequenceId, target: &Sequence, more: usize) -> Result<bool, Error> {
        let ids = &target.ids;
        let origin = Origin { salt: target.origin.salt, ..self.origin };
        let fresh = || DraftSequence { sequence: Sequence::new(origin), hidden: HiddenStates::default() };
        let DraftSequence { sequence: own, hidden } = self.sequences.entry(id).or_insert_with(fresh);
        let goes_on = own.computed < ids.len() && !own.ids.is_empty() && ids.starts_with(&own.ids);
        let new_ids = &ids[if goes_on { own.ids.len() } else { 0 }..];
        let end = ids.len() + more;
        let positions = Positions { least: end, most: end.next_multiple_of(STRIDE).min(origin.context) };
        let pool = &mut self.runner.kv.pool;
        let mut fits = end <= origin.context && self.runner.model.check_ids(new_ids).is_ok();
        if fits && goes_on {
            own.ids.extend(new_ids);
            own.add_keys();
            fits = end <= own.pages.kv.room() * PAGE && own.pages.state.room() >= origin.state.pages(end)
                || own.reserve(positions.most, pool).is_ok();
        } else if fits {
            let start = own.continued(ids.to_vec(), ids.len() - 1, pool);
            fits = start.admit_into(&mut own.pages, positions, pool).map(|admitted| *own = admitted.sequence).is_ok();
            hidden.rows.clear();
        }
        if !fits {
            self.release(id);
            if !std::mem::replace(&mut self.has_lacked_room, true) {
                self.runner.notices.push(Notice::DrafterFull { context: origin.context });
            }
        } else if new_ids.len() > MOST_BEHIND {
            own.plan_checkpoints(self.target.tokenizer()?);
        }
        Ok(fits)
    }

    /// The tokens that a chain needs computed for its next guess, if they fit in `room`.
    fn unseen(&mut self, chain: &mut Chain, room: usize) -> Result<Option<Unseen>, Error> {
        if chain.guesses.is_empty() {
            chain.most = chain.most.min(self.origin.state.most_undone() - 1);
            if !self.join(chain.id, chain.sequence, chain.most - 1)? {
                return Ok(None);
            }
        }
        let DraftSequence { sequence, hidden } = &self.sequences[&chain.id];
        let length = chain.sequence.ids.len();
        let has_states = self.mtp.as_ref().is_none_or(|mtp| hidden.end(mtp.hidden_width()) + 1 >= length);
        let is_ready = length - sequence.computed <= room && has_states;
        let unseen = is_ready.then(|| chain.unseen(sequence.computed, self.origin.state.is_recurrent()));
        Ok(unseen.filter(|unseen| unseen.ids.len() <= room))
    }
}

impl Drafter for DraftSequences {
    fn extend(&mut self, chains: &mut [&mut Chain], _: &mut ModelRunner) -> Result<(), Error> {
        self.runner.prepare_layout()?;
        let mut room = self.runner.plan().ubatch;
        let mut parts = BTreeMap::new();
        for chain in chains {
            let Some(unseen) = self.unseen(chain, room)? else {
                chain.close();
                continue;
            };
            let embeddings = self.sequences[&chain.id].embeddings(self.mtp.as_ref(), unseen.start, &unseen.ids)?;
            room -= unseen.ids.len();
            parts.insert(chain.id, Part { chain, unseen, embeddings });
        }
        if parts.is_empty() {
            return Ok(());
        }
        let in_step = self.sequences.iter_mut().filter(|(id, _)| parts.contains_key(id));
        let mut in_step: Vec<&mut DraftSequence> = in_step.map(|(_, own)| own).collect();
        let inputs =
            in_step.iter_mut().zip(parts.values()).map(|(own, Part { chain, unseen, embeddings })| SequenceInput {
                tentative: if chain.guesses.is_empty() { 0 } else { unseen.ids.len() },
                embeddings: embeddings.as_deref(),
                ..SequenceInput::new(
                    chain.sequence.ids.get(..unseen.start).unwrap_or_default(),
                    &unseen.ids,
                    unseen.start,
                    1,
                    &mut own.sequence.pages,
                    None,
                )
            });
        let width = self.runner.model.graph.exported_width();
        let vocabulary = self.runner.model.vocabulary();
        let tokenizer = self.target.tokenizer()?;
        let results = self.runner.step(&mut inputs.collect::<Vec<_>>())?;
        let (mut hidden, logits) = results.split_at(results.len() - parts.len() * vocabulary);
        for ((own, part), logits) in in_step.iter_mut().zip(parts.into_values()).zip(logits.chunks(vocabulary)) {
            own.hidden.set_own(part.chain.guesses.len(), hidden.split_off(..width).expect("each output has its row"));
            part.chain.draw(&logits[..vocabulary.min(self.target.vocabulary())], |id| tokenizer.is_end(id));
        }
        for DraftSequence { sequence, .. } in in_step {
            sequence.advance(sequence.ids.len(), &mut self.runner.kv);
        }
        Ok(())
    }

    fn learn(
        &mut self,
        Verified { id, sequence, positions, hidden }: &Verified,
        mut tokens: usize,
    ) -> Result<(), Error> {
        if !self.join(*id, sequence, 0)? {
            return Ok(());
        }
        let runner = &mut self.runner;
        let own = self.sequences.get_mut(id).expect("it has joined");
        let end = positions.end.min(sequence.ids.len() - 1);
        let width = self.mtp.as_ref().map_or(runner.model.graph.embedding.width, MtpInput::hidden_width);
        own.hidden.insert(positions.start, hidden, width);

        // What a request's end leaves is cached for the next one.
        let is_due = sequence.pending() == 0 || end >= own.sequence.computed + MOST_BEHIND;
        while is_due && tokens > 0 && own.sequence.computed < end {
            if own.sequence.take_cached(end, usize::MAX, runner)? || own.sequence.computed == end {
                continue;
            }
            let start = own.sequence.computed;
            let stop = end.min(own.sequence.next_checkpoint().unwrap_or(end)).min(start + runner.plan().ubatch);
            let ids = &sequence.ids[start..stop];
            let embeddings = own.embeddings(self.mtp.as_ref(), start, ids)?;
            let input = SequenceInput::new(&sequence.ids[..start], ids, start, 0, &mut own.sequence.pages, None);
            runner.step(&mut [SequenceInput { embeddings: embeddings.as_deref(), ..input }])?;
            own.sequence.advance(stop, &mut runner.kv);
            own.sequence.checkpoint_if_due(&mut runner.kv);
            tokens = tokens.saturating_sub(ids.len());
        }
        // A block that is far behind makes do without the states between.
        own.hidden.forget_before(own.sequence.computed.max(end.saturating_sub(MOST_BEHIND)).saturating_sub(1), width);
        Ok(())
    }

    fn release(&mut self, id: SequenceId) {
        if let Some(DraftSequence { mut sequence, .. }) = self.sequences.remove(&id) {
            sequence.end_request(&mut self.runner.kv);
            sequence.pages.release(&mut self.runner.kv.pool);
        }
    }

    fn runner(&mut self) -> &mut ModelRunner {
        &mut self.runner
    }
}
