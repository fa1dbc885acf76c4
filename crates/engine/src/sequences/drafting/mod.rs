//! Speculation: a drafter guesses the next tokens, and one step checks them all.
//!
//! A guess is accepted when it equals the token that the sampler draws from the model's own logits, so no drafter can
//! change a bit of the output. Only the time that it takes depends on what is here.

mod copy;
mod follower;
mod ngram;
mod pacer;

use std::ops::Range;
use std::time::{Duration, Instant};

use outcore_ops::layout::PAGE;

use self::pacer::{Batch, KINDS, Outlook, PRIORS, PRIORS_OF_A_COPY, Pacer};
use super::SequenceId;
use super::sequence::Sequence;
use crate::draft::Role;
use crate::executor::Executor;
use crate::logits::best;
use crate::{Error, Notice};

/// The gap between a drafter's best two logits that makes its guess one kind likelier.
const GAP_A_KIND: f32 = 0.6;

/// The part of a request that serves its drafts.
#[derive(Default)]
pub(crate) struct Drafts {
    index: ngram::Index,
    /// For the last step, which checked the first so many.
    guesses: Vec<Guess>,
    checked: usize,
}

impl Drafts {
    pub fn checked(&self) -> Vec<u32> {
        self.guesses[..self.checked].iter().map(|guess| guess.id).collect()
    }
}

#[derive(Clone, Copy)]
struct Guess {
    id: u32,
    /// Below [`KINDS`].
    kind: usize,
}

/// One sequence's guesses for the next step.
struct Chain<'a> {
    id: SequenceId,
    sequence: &'a mut Sequence,
    guesses: Vec<Guess>,
    most: usize,
}

/// What a step has found out about a sequence.
pub(super) struct Lesson<'a> {
    pub id: SequenceId,
    pub sequence: &'a Sequence,
    /// The positions that it computed with the right tokens, and if the graph exports them, their hidden states.
    pub positions: Range<usize>,
    pub hidden: &'a [f32],
}

trait Drafter: Send + Sync {
    /// Adds at least one guess to each chain, or closes it.
    fn extend(&mut self, chains: &mut [&mut Chain], host: &mut Executor) -> Result<(), Error>;

    /// It may compute up to so many `tokens`, to keep up with the sequence.
    fn learn(&mut self, _: &Lesson, _tokens: usize) -> Result<(), Error> {
        Ok(())
    }

    fn release(&mut self, _: SequenceId) {}

    fn guest(&mut self) -> Option<&mut Executor> {
        None
    }
}

impl Chain<'_> {
    fn close(&mut self) {
        self.most = self.guesses.len();
    }

    /// The position and the tokens of a model's next step, when it has `computed` so many of the sequence's own.
    /// One that `replays` has kept no guess in its state, so it takes them all again.
    fn unseen(&self, computed: usize, replays: bool) -> (usize, Vec<u32>) {
        let (ids, guesses) = (&self.sequence.ids, self.guesses.iter().map(|guess| guess.id));
        match self.guesses.last().filter(|_| !replays) {
            Some(last) => (ids.len() + self.guesses.len() - 1, vec![last.id]),
            None => (computed, ids[computed..].iter().copied().chain(guesses).collect()),
        }
    }

    /// Draws from a drafter's logits as the sequence will from its own.
    fn draw(&mut self, logits: &[f32], is_end: impl Fn(u32) -> bool) {
        let Sequence { ids, job, .. } = &mut *self.sequence;
        let known = ids.len();
        ids.extend(self.guesses.iter().map(|guess| guess.id));
        let drawn = job.as_ref().and_then(|job| job.guess(logits, ids));
        ids.truncate(known);
        match (drawn.filter(|&id| !is_end(id)), best(logits, 2).as_deref()) {
            (Some(id), Some(&[(first, high), (_, low)])) => {
                let kind = if id == first { 1 + ((high - low) / GAP_A_KIND) as usize } else { 0 };
                self.guesses.push(Guess { id, kind: kind.min(KINDS - 1) });
            }
            _ => self.close(),
        }
    }
}

pub(super) struct Speculator {
    drafter: Box<dyn Drafter>,
    pacer: Pacer,
    /// From the options.
    least: usize,
    most: usize,
    pub notices: Vec<Notice>,
}

impl Speculator {
    pub fn new(host: &Executor, guest: Option<(Role, Executor)>) -> Result<Self, Error> {
        let priors = if matches!(guest, Some((Role::Copy, _))) { PRIORS_OF_A_COPY } else { PRIORS };
        let drafter: Box<dyn Drafter> = match guest {
            None => Box::new(ngram::Ngram),
            Some((Role::Copy, guest)) => Box::new(copy::Copy(guest)),
            Some((role, guest)) => Box::new(follower::Followers::new(role, guest, &host.setup.model)?),
        };
        let (options, pacer) = (&host.setup.options, Pacer::new(host.setup.model.graph.state.heads > 0, priors));
        Ok(Self { drafter, pacer, least: options.draft_min, most: options.draft_max, notices: Vec::new() })
    }

    /// Makes the drafts of a step in which every sequence decodes. Each request then has its own.
    pub fn draft<'a>(&mut self, sequences: impl Iterator<Item = (SequenceId, &'a mut Sequence)>, host: &mut Executor) {
        let (limits, longest) = (host.setup.plan.layout.decode.limits, host.setup.plan.context);
        let chain = |(id, sequence): (SequenceId, &'a mut Sequence)| {
            let end = sequence.job.as_ref().map_or(0, |job| job.end()).min(sequence.end(longest) - 1);
            let end = end.min(sequence.pages.history.room() * PAGE);
            let end = end.min(sequence.computed.saturating_add(sequence.origin.state.most_undone()));
            Chain { id, most: self.most.min(end.saturating_sub(sequence.ids.len())), sequence, guesses: Vec::new() }
        };
        let mut chains: Vec<Chain> = sequences.map(chain).collect();
        let (sequences, tokens) = (chains.len(), chains.iter().map(|chain| chain.sequence.pending()).sum());
        let room = limits.tokens.saturating_sub(tokens).min(limits.outputs.saturating_sub(sequences));
        let (batch, least) = (Batch { sequences, tokens, room }, self.least.min(room / sequences));
        chains.iter_mut().for_each(|chain| chain.most = chain.most.min(room));

        let outlooks = |chains: &[Chain]| -> Vec<Outlook> {
            let kinds = |chain: &Chain| chain.guesses.iter().map(|guess| guess.kind).collect();
            chains.iter().map(|chain| Outlook { kinds: kinds(chain), most: chain.most }).collect()
        };
        let mut rounds = 0;
        while chains.iter().any(|chain| chain.guesses.len() < chain.most)
            && (rounds < least || self.pacer.wants_more(batch, &outlooks(&chains), rounds))
        {
            let mut open: Vec<&mut Chain> = chains.iter_mut().filter(|it| it.guesses.len() < it.most).collect();
            let started = Instant::now();
            if let Err(error) = self.drafter.extend(&mut open, host) {
                return self.give_up(&error);
            }
            self.pacer.drafted(started.elapsed().as_secs_f64());
            rounds += 1;
        }
        let (lengths, mut spare) = (self.pacer.lengths(batch, &outlooks(&chains), rounds), room - least * sequences);
        for (Chain { sequence, guesses, .. }, length) in chains.into_iter().zip(lengths) {
            let more = length.saturating_sub(least).min(spare);
            spare -= more;
            let drafts = &mut sequence.job.as_mut().expect("only requests draft").drafts;
            (drafts.checked, drafts.guesses) = (guesses.len().min(least + more), guesses);
        }
    }

    pub fn timed(&mut self, tokens: usize, time: Duration, only_decodes: bool) {
        let note = if only_decodes { Pacer::stepped } else { Pacer::prompted };
        note(&mut self.pacer, tokens, time.as_secs_f64());
    }

    /// Comes after each step. `known` is how many tokens the sequence had before it.
    pub fn learn(&mut self, lesson: &Lesson, known: usize, ubatch: usize) {
        let drafts = &lesson.sequence.job.as_ref().expect("only requests take steps").drafts;
        for (guess, &id) in drafts.guesses.iter().zip(&lesson.sequence.ids[known..]) {
            self.pacer.judged(guess.kind, guess.id == id);
            if guess.id != id {
                break;
            }
        }
        if let Err(error) = self.drafter.learn(lesson, 2 * ubatch) {
            self.give_up(&error);
        }
    }

    pub fn release(&mut self, id: SequenceId) {
        self.drafter.release(id);
    }

    pub fn guest(&mut self) -> Option<&mut Executor> {
        self.drafter.guest()
    }

    /// A drafter's failure is no request's.
    fn give_up(&mut self, error: &Error) {
        self.notices.push(Notice::DrafterFailed { cause: crate::device::cause_of(error) });
        (self.drafter, self.pacer) = (Box::new(ngram::Ngram), self.pacer.anew());
    }
}

impl Sequence {
    /// Forgets the last step's drafts.
    pub(super) fn clear_drafts(&mut self) {
        if let Some(job) = &mut self.job {
            (job.drafts.guesses, job.drafts.checked) = (Vec::new(), 0);
        }
    }
}
