//! Has a drafter guess before a step, for as long as the length policy expects that to pay, and tells both the outcome.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outcore_ops::layout::PAGE;

use super::draft_model::{DraftKind, DraftRunner};
use super::draft_sequences::DraftSequences;
use super::drafter::{Chain, Drafter, Guess, Verified};
use super::length_policy::{Batch, DraftLengthPolicy, Outlook, PRIORS, PRIORS_OF_A_COPY};
use super::ngram::Ngram;
use super::self_draft::SelfDraft;
use crate::error::{Error, cause_of};
use crate::generate::ActiveRequest;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::sequence::{Sequence, SequenceId};

/// A sequence's guesses for its last step, which checked the first so many.
struct Drafts {
    guesses: Vec<Guess>,
    checked: usize,
}

pub(crate) struct Speculator {
    drafter: Box<dyn Drafter>,
    policy: DraftLengthPolicy,
    /// The fewest and the most drafts for one sequence in a step, from the options.
    least: usize,
    most: usize,
    drafts: BTreeMap<SequenceId, Drafts>,
    pub notices: Vec<Notice>,
}

impl Speculator {
    /// Without a draft model, which must have been loaded, it drafts from n-grams.
    pub fn new(target: &ModelRunner, draft: Option<DraftRunner>) -> Result<Self, Error> {
        let is_copy = draft.as_ref().is_some_and(|draft| matches!(draft.kind, DraftKind::Copy));
        let drafter: Box<dyn Drafter> = match draft {
            None => Box::new(Ngram::default()),
            Some(draft) if is_copy => Box::new(SelfDraft(draft.runner)),
            Some(draft) => Box::new(DraftSequences::new(draft, target)?),
        };
        Ok(Self {
            drafter,
            policy: DraftLengthPolicy::new(
                target.model.graph.state.is_recurrent(),
                if is_copy { PRIORS_OF_A_COPY } else { PRIORS },
            ),
            least: target.options.draft_min,
            most: target.options.draft_max,
            drafts: BTreeMap::new(),
            notices: Vec::new(),
        })
    }

    /// The drafts that a sequence's step is to check, or has last checked.
    pub fn drafts(&self, id: SequenceId) -> impl Iterator<Item = u32> {
        self.drafts.get(&id).into_iter().flat_map(|drafts| &drafts.guesses[..drafts.checked]).map(|guess| guess.id)
    }

    /// Comes before each step that a sequence is in.
    pub fn clear_drafts(&mut self, id: SequenceId) {
        self.drafts.remove(&id);
    }

    /// Makes the drafts of a step in which every sequence decodes.
    pub fn draft<'a>(
        &mut self,
        sequences: impl Iterator<Item = (SequenceId, &'a mut Sequence)>,
        target: &mut ModelRunner,
    ) {
        let limits = target.plan().layout.decode.limits;
        let chain = |(id, sequence): (SequenceId, &'a mut Sequence)| {
            let end = sequence.request.as_ref().map_or(0, ActiveRequest::end).min(sequence.end() - 1);
            let end = end.min(sequence.pages.kv.room() * PAGE);
            let end = end.min(sequence.computed.saturating_add(sequence.origin.state.most_undone()));
            Chain { id, most: self.most.min(end.saturating_sub(sequence.ids.len())), sequence, guesses: Vec::new() }
        };
        let mut chains: Vec<Chain> = sequences.map(chain).collect();
        let sequences = chains.len();
        let tokens = chains.iter().map(|chain| chain.sequence.pending()).sum();
        let room = limits.tokens.saturating_sub(tokens).min(limits.outputs.saturating_sub(sequences));
        let batch = Batch { sequences, tokens, room };
        let least = self.least.min(room / sequences);
        chains.iter_mut().for_each(|chain| chain.most = chain.most.min(room));

        let outlooks = |chains: &[Chain]| -> Vec<Outlook> {
            let kinds = |chain: &Chain| chain.guesses.iter().map(|guess| guess.kind).collect();
            chains.iter().map(|chain| Outlook { kinds: kinds(chain), most: chain.most }).collect()
        };
        let mut rounds = 0;
        while chains.iter().any(|chain| chain.guesses.len() < chain.most)
            && (rounds < least || self.policy.wants_more(batch, &outlooks(&chains), rounds))
        {
            let mut open: Vec<&mut Chain> = chains.iter_mut().filter(|it| it.guesses.len() < it.most).collect();
            let started = Instant::now();
            if let Err(error) = self.drafter.extend(&mut open, target) {
                return self.give_up(&error);
            }
            self.policy.drafted(started.elapsed().as_secs_f64());
            rounds += 1;
        }
        let lengths = self.policy.lengths(batch, &outlooks(&chains), rounds);
        let mut spare = room - least * sequences;
        for (Chain { id, guesses, .. }, length) in chains.into_iter().zip(lengths) {
            let more = length.saturating_sub(least).min(spare);
            spare -= more;
            self.drafts.insert(id, Drafts { checked: guesses.len().min(least + more), guesses });
        }
    }

    pub fn timed(&mut self, tokens: usize, time: Duration, only_decodes: bool) {
        let note = if only_decodes { DraftLengthPolicy::stepped } else { DraftLengthPolicy::prompted };
        note(&mut self.policy, tokens, time.as_secs_f64());
    }

    /// Comes after each step. `known` is how many tokens the sequence had before it.
    pub fn learn(&mut self, verified: &Verified, known: usize, ubatch: usize) {
        let guesses = self.drafts.get(&verified.id).into_iter().flat_map(|drafts| &drafts.guesses);
        for (guess, &id) in guesses.zip(&verified.sequence.ids[known..]) {
            self.policy.judged(guess.kind, guess.id == id);
            if guess.id != id {
                break;
            }
        }
        if let Err(error) = self.drafter.learn(verified, 2 * ubatch) {
            self.give_up(&error);
        }
    }

    /// Comes when a sequence gets a request.
    pub fn restart(&mut self, id: SequenceId) {
        self.clear_drafts(id);
        self.drafter.restart(id);
    }

    /// What a draft model has computed for the sequence stays cached.
    pub fn release(&mut self, id: SequenceId) {
        self.clear_drafts(id);
        self.drafter.release(id);
    }

    pub fn runner(&mut self) -> Option<&mut ModelRunner> {
        self.drafter.runner()
    }

    /// A drafter's failure is no request's. Its lease goes back to the runtime.
    pub fn give_up(&mut self, error: &Error) {
        self.notices.push(Notice::DrafterFailed { cause: cause_of(error) });
        self.drafter = Box::new(Ngram::default());
        self.policy = self.policy.anew();
    }
}
