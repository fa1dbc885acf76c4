//! Sequences, and the loop that moves their requests forward together.

mod checkpoints;
mod prefixes;
mod saved;
pub(crate) mod scheduler;
mod sequence;

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;

use outcore_memory::Key;
use outcore_ops::layout::PAGE;

pub use self::prefixes::PrefixId;
pub use self::saved::{Restored, StateError};
use self::sequence::{Origin, Sequence};
use crate::context::Identity;
use crate::executor::{Executor, Feed};
use crate::generation::Job;
use crate::{Error, Event, Generation, Notice, PageCounts, Plan, Request, Sampling, Usage, workers};

/// Names one of an engine's sequences. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// A loaded model.
///
/// [`Self::generate`] answers one request. To answer several at once, [`Self::submit`] each on its own sequence, call
/// [`Self::step`] while any [`Self::is_running`], and [`Self::finish`] them. Each gets the bits that it gets alone.
/// What any sequence has computed serves every later request that starts with the same tokens.
pub struct Engine {
    pub(crate) executor: Executor,
    identity: Identity,
    sequences: BTreeMap<SequenceId, Sequence>,
    prefixes: BTreeMap<PrefixId, Sequence>,
    next_id: u64,
}

impl Engine {
    pub(crate) fn new(mut executor: Executor) -> Result<Self, Error> {
        let identity = Identity::of(&executor.setup)?;
        executor.open_store(&identity);
        Ok(Self { executor, identity, sequences: BTreeMap::new(), prefixes: BTreeMap::new(), next_id: 0 })
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.executor.setup.device()
    }

    /// Where everything is now. Weights and pages trade VRAM as the context in use grows and shrinks.
    pub fn plan(&self) -> &Plan {
        self.executor.setup.plan()
    }

    /// The notices since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.executor.setup.take_notices()
    }

    /// The most VRAM that has been allocated, the whole process's peak resident size as the system reports it, and what
    /// spilled and cached context takes on disk.
    pub fn peak_bytes(&self) -> Usage {
        self.executor.peak_bytes()
    }

    pub fn pages(&self) -> PageCounts {
        self.executor.context.pool.counts()
    }

    /// How many adapters are loaded.
    pub fn adapters(&self) -> usize {
        self.executor.setup.model.adapters.each.len()
    }

    /// Starts an empty sequence. Up to [`crate::Options::parallel`] may exist at once.
    pub fn sequence(&mut self) -> Result<SequenceId, Error> {
        self.sequence_with(None, None)
    }

    /// A sequence's prompt, and its answer so far.
    pub fn tokens(&self, id: SequenceId) -> Result<&[u32], Error> {
        Ok(&self.get(id)?.ids)
    }

    /// The settings of a sequence's last request. With its tokens they are all of the sampler's state.
    pub fn sampling(&self, id: SequenceId) -> Result<Sampling, Error> {
        Ok(self.get(id)?.sampling)
    }

    /// Ends a sequence, with its request. Its pages stay cached until their room is wanted.
    pub fn release(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            if sequence.job.is_some() {
                sequence.checkpoint_unless_near(&mut self.executor.context);
            }
            sequence.pages.release(&mut self.executor.context.pool);
        }
    }

    /// Answers a request, telling `listener` as it goes. If that breaks, the answer so far is returned, and the
    /// sequence keeps what was computed. Other sequences' requests move on too, and their events are dropped.
    pub fn generate(
        &mut self,
        id: SequenceId,
        request: Request,
        listener: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Generation, Error> {
        self.submit(id, request)?;
        let mut cancelled = false;
        while self.is_running(id) && !cancelled {
            let events = self.step().inspect_err(|_| drop(self.finish(id)))?;
            for (_, event) in events.into_iter().filter(|(owner, _)| *owner == id) {
                cancelled |= listener(event).is_break();
            }
        }
        self.finish(id)
    }

    /// Starts a request, in place of any that the sequence has. It is admitted only if the pool has room for it to
    /// finish, and a refusal changes nothing.
    pub fn submit(&mut self, id: SequenceId, mut request: Request) -> Result<(), Error> {
        let Executor { setup, context, .. } = &mut self.executor;
        setup.check_prompt(&request.prompt)?;
        request.check(&setup.model)?;
        let (tokenizer, sequence) = (setup.model.tokenizer()?, self.sequences.get_mut(&id).ok_or(Error::Released)?);
        let (prompt, longest) = (std::mem::take(&mut request.prompt), setup.plan.context);
        let length = prompt.len();
        if let Some(budget) = sequence.budget {
            let needed = length.saturating_add(request.max_tokens.unwrap_or(1));
            if !prompt.starts_with(&sequence.ids[..budget.prefix]) {
                return Err(Error::LeavesPrefix { prefix: budget.prefix });
            } else if needed > budget.end() {
                return Err(Error::PastBudget { needed: needed - budget.prefix, budget: budget.tokens });
            }
        }
        // The last token is always computed, for its logits.
        let mut start = sequence.continued(prompt, length - 1, &context.pool);
        start.0.sampling = request.sampling;
        let job = Job::new(request, length, start.0.computed, tokenizer);
        let [least, most] = job.needs(length, longest);
        *sequence = start.admit_into(&mut sequence.pages, [least, most, longest], &mut context.pool)?.0;
        sequence.job = Some(job);
        sequence.plan_checkpoints(tokenizer);
        Ok(())
    }

    pub fn is_running(&self, id: SequenceId) -> bool {
        self.sequences.get(&id).is_some_and(|sequence| sequence.pending() > 0)
    }

    /// A request's answer so far. Its `stop` is [`crate::Stop::Cancelled`] while it runs, and it has no digest yet.
    pub fn answer(&self, id: SequenceId) -> Result<&Generation, Error> {
        self.get(id)?.job.as_ref().map(Job::answer).ok_or(Error::Idle)
    }

    /// Takes one step over the running requests: a token for each that decodes, with any that its grammar then forces,
    /// and chunks of prompts in the room that is left.
    ///
    /// After an error no request has lost a token, though one with a state goes back to a checkpoint.
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Event)>, Error> {
        let (model, longest) = (self.executor.setup.model.clone(), self.plan().context);
        let mut events = Vec::new();
        let shares = self.schedule(&mut events)?;
        let mut batch: Vec<_> = self.sequences.iter_mut().zip(shares).filter(|&(_, share)| share > 0).collect();
        if batch.is_empty() {
            return Ok(events);
        }
        // Neighbours read the pages that they share together.
        batch.sort_by(|((_, a), _), ((_, b), _)| a.pages.history.pages().cmp(b.pages.history.pages()));
        let feeds = batch.iter_mut().map(|((_, sequence), share)| Feed {
            outputs: usize::from(*share == sequence.pending()),
            ids: &sequence.ids[sequence.computed..][..*share],
            start: sequence.computed,
            pages: &mut sequence.pages,
            adapter: sequence.origin.adapter,
        });
        let (tokenizer, threads) = (model.tokenizer()?, self.executor.threads);
        let mut rows = match self.executor.step(&mut feeds.collect::<Vec<_>>()) {
            Ok(logits) => logits.chunks(model.vocabulary()),
            Err(error) => {
                batch.into_iter().for_each(|((_, sequence), _)| sequence.rewind(&mut self.executor.context.pool));
                return Err(error);
            }
        };

        let mut news = vec![Vec::new(); batch.len()];
        let tasks = batch.iter_mut().zip(&mut news).map(|(((id, sequence), share), news)| {
            let logits = if *share == sequence.pending() { rows.next() } else { None };
            (**id, &mut **sequence, *share, logits, news)
        });
        let Ok(()) = workers::each(threads, tasks.collect(), |(id, sequence, share, logits, news)| {
            let Sequence { ids, computed, job, budget, pages, .. } = sequence;
            // The last token of an answer needs no room.
            let longest = longest.min(pages.history.room() * PAGE + 1);
            let job = job.as_mut().expect("only requests get a share");
            let (prefill, end) = (job.computed(*computed + share), budget.map_or(longest, |budget| budget.end()));
            let tokens = logits.map_or(Vec::new(), |logits| job.advance(logits, ids, tokenizer, end));
            news.extend(prefill.into_iter().chain(tokens).map(|event| (id, event)));
            Ok::<_, Infallible>(())
        });
        events.extend(news.into_iter().flatten());
        for ((_, sequence), share) in batch {
            sequence.advance(sequence.computed + share, &mut self.executor.context);
            sequence.checkpoint_if_due(&mut self.executor.context);
        }
        events.sort_by_key(|(id, _)| *id);
        Ok(events)
    }

    /// Gives prompts what has been computed already, and returns each sequence's share of the next step.
    fn schedule(&mut self, events: &mut Vec<(SequenceId, Event)>) -> Result<Vec<usize>, Error> {
        let decoding = self.sequences.values().any(|sequence| sequence.pending() == 1);
        let from_disk = scheduler::restored(self.executor.pages_at_once(), decoding);
        for sequence in self.sequences.values().filter(|sequence| sequence.pending() > 0) {
            [&sequence.pages.history, &sequence.pages.state]
                .into_iter()
                .for_each(|it| self.executor.context.pool.touch(it));
        }
        let (mut pending, mut claimed) = (Vec::new(), HashSet::new());
        for (&id, sequence) in &mut self.sequences {
            let (before, most, mut waits) = (sequence.computed, sequence.ids.len().saturating_sub(1), false);
            if sequence.pending() > 1 {
                // Of prompts that have come to the same page, one computes it, and the others then find it.
                waits = sequence.catch_up(most, from_disk, &mut self.executor)?
                    || sequence.origin.state.is_none()
                        && sequence.next_key(most).is_some_and(|key| !claimed.insert(*key));
            }
            if let Some(job) = sequence.job.as_mut().filter(|_| sequence.computed > before) {
                events.extend(job.reused(before..sequence.computed).map(|event| (id, event)));
            }
            pending.push(if waits { 0 } else { sequence.pending() });
        }
        let followers = checkpoints::followers(&mut self.sequences);
        for (pending, (id, sequence)) in pending.iter_mut().zip(&self.sequences) {
            *pending = if followers.contains(id) { 0 } else { sequence.until_checkpoint().min(*pending) };
        }
        self.executor.change_layout()?;
        let prompts = self.sequences.values().zip(&pending).enumerate().filter(|(_, (_, tokens))| **tokens > 1);
        let oldest = prompts.min_by_key(|(_, (sequence, _))| sequence.job.as_ref().map(|job| job.started));
        Ok(scheduler::share(&pending, oldest.map(|(index, _)| index), self.plan().ubatch))
    }

    /// Takes a request's answer, and cancels it if it still runs. If no other runs, it waits until the cache on disk
    /// has all that was computed.
    pub fn finish(&mut self, id: SequenceId) -> Result<Generation, Error> {
        let (Executor { setup, context, .. }, sequence) = (&mut self.executor, self.sequences.get_mut(&id));
        let sequence = sequence.ok_or(Error::Released)?;
        let job = sequence.job.take().ok_or(Error::Idle)?;
        sequence.checkpoint_unless_near(context);
        sequence.resize([0, setup.plan.context], &mut context.pool);
        context.keep(0, &sequence.keys[..sequence.computed / PAGE]);
        if self.sequences.values().all(|sequence| sequence.pending() == 0) {
            self.executor.flush();
        }
        job.finish()
    }

    fn origin(&self, adapter: Option<usize>) -> Result<Origin, Error> {
        let (model, root) = (&self.executor.setup.model, self.identity.root);
        let own = |index: usize| {
            let own = model.adapters.each.get(index).ok_or(Error::NoAdapter { index, count: self.adapters() })?;
            Ok::<_, Error>(Key::root(&[&root.0, own.fingerprint.as_bytes()].concat()))
        };
        Ok(Origin { root: adapter.map_or(Ok(root), own)?, adapter, state: model.graph.state })
    }

    fn get(&self, id: SequenceId) -> Result<&Sequence, Error> {
        self.sequences.get(&id).ok_or(Error::Released)
    }

    fn check_sequence_room(&self) -> Result<(), Error> {
        let count = self.sequences.len();
        if count < self.executor.setup.options.parallel { Ok(()) } else { Err(Error::NoFreeSequence(count)) }
    }

    fn add_sequence(&mut self, sequence: Sequence) -> SequenceId {
        self.next_id += 1;
        self.sequences.insert(SequenceId(self.next_id), sequence);
        SequenceId(self.next_id)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.executor.flush();
        }
    }
}
