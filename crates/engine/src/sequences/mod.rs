//! Sequences, and the loop that moves their requests forward together.

mod checkpoints;
mod drafting;
mod prefixes;
mod recent;
mod saved;
pub(crate) mod scheduler;
mod sequence;
mod step;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use outcore_cpu::HeapTrimmer;
use outcore_memory::Key;

pub(crate) use self::drafting::Drafts;
use self::drafting::Speculator;
pub use self::prefixes::PrefixId;
pub use self::saved::{Restored, StateError};
use self::sequence::{Origin, Sequence};
use crate::context::Identity;
use crate::draft::Role;
use crate::executor::Executor;
use crate::generation::Job;
use crate::{Error, Event, Generation, Notice, PageCounts, Plan, Request, Sampling, Usage};

/// How long an engine that ends waits for another process's lock on the cache. Its pages have no later chance.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

/// Names one of an engine's sequences. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// Ids go to and from numbers for other languages' sake. None is 0, and no sequence has a prefix's.
macro_rules! as_number {
    ($($id:ident),*) => {$(
        impl From<u64> for $id {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$id> for u64 {
            fn from(id: $id) -> Self {
                id.0
            }
        }
    )*};
}
as_number!(SequenceId, PrefixId);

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
    speculator: Option<Speculator>,
    next_id: u64,
    /// Since when other processes' spill files have kept every step from starting.
    crowded_out: Option<Instant>,
    /// It is dropped last.
    _trimmer: HeapTrimmer,
}

impl Engine {
    pub(crate) fn new(mut executor: Executor, guest: Option<(Role, Executor)>) -> Result<Self, Error> {
        let identity = Identity::of(&executor.setup)?;
        executor.open_store(&identity, None);
        let speculator = executor.setup.options.drafts().then(|| Speculator::new(&executor, guest)).transpose()?;
        Ok(Self {
            executor,
            identity,
            sequences: BTreeMap::new(),
            prefixes: BTreeMap::new(),
            speculator,
            next_id: 0,
            crowded_out: None,
            _trimmer: HeapTrimmer,
        })
    }

    /// What a drafter has computed for the sequence stays cached.
    fn stop_drafting(&mut self, id: SequenceId) {
        self.speculator.iter_mut().for_each(|speculator| speculator.release(id));
    }

    /// A drafter with weights.
    pub(crate) fn guest(&mut self) -> Option<&mut Executor> {
        self.speculator.as_mut()?.guest()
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
        let mut notices = self.executor.take_notices();
        notices.extend(self.guest().into_iter().flat_map(Executor::take_notices));
        notices.extend(self.speculator.iter_mut().flat_map(|speculator| speculator.notices.drain(..)));
        notices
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
                sequence.end_request(&mut self.executor.context);
            }
            self.save_spilled();
            sequence.pages.release(&mut self.executor.context.pool);
            self.executor.context.close_empty_spill();
            self.stop_drafting(id);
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
        request.grammar = request.grammar.map(|grammar| grammar.with(tokenizer)).transpose()?;
        let (prompt, longest) = (std::mem::take(&mut request.prompt), setup.plan.context);
        let length = prompt.len();
        let salt = request.cache_salt.take().map(|salt| blake3::derive_key("outcore cache salt 1", salt.as_bytes()));
        let resalted = salt != sequence.origin.salt;
        if let Some(budget) = sequence.budget {
            let needed = length.saturating_add(request.max_tokens.unwrap_or(1));
            if !prompt.starts_with(&sequence.ids[..budget.prefix]) {
                return Err(Error::LeavesPrefix { prefix: budget.prefix });
            } else if needed > budget.end() {
                return Err(Error::PastBudget { needed: needed - budget.prefix, budget: budget.tokens });
            } else if resalted && budget.prefix > 0 {
                return Err(Error::option("cache_salt", "changed after a budget's prefix", "the prefix's own"));
            }
        }
        // The last token is always computed, for its logits.
        let blank = Sequence { budget: sequence.budget, ..Sequence::new(Origin { salt, ..sequence.origin }) };
        let mut start = if resalted { &blank } else { &*sequence }.continued(prompt, length - 1, &context.pool);
        start.0.sampling = request.sampling;
        let job = Job::new(request, length, start.0.computed, tokenizer);
        let [least, most] = job.needs(length, longest);
        let next = start.admit_into(&mut sequence.pages, [least, most, longest], &mut context.pool)?.0;
        std::mem::replace(sequence, next).settle_recent(context);
        sequence.job = Some(job);
        sequence.plan_checkpoints(tokenizer);
        if resalted {
            self.stop_drafting(id);
        }
        Ok(())
    }

    pub fn is_running(&self, id: SequenceId) -> bool {
        self.sequences.get(&id).is_some_and(|sequence| sequence.pending() > 0)
    }

    /// A request's answer so far. Its `stop` is [`crate::Stop::Cancelled`] while it runs, and it has no digest yet.
    pub fn answer(&self, id: SequenceId) -> Result<&Generation, Error> {
        self.get(id)?.job.as_ref().map(Job::answer).ok_or(Error::Idle)
    }

    /// For tests: the drafts that a request's last step checked.
    #[doc(hidden)]
    pub fn drafts(&self, id: SequenceId) -> Result<Vec<u32>, Error> {
        self.get(id)?.job.as_ref().map(|job| job.drafts.checked()).ok_or(Error::Idle)
    }

    /// Takes a request's answer, and cancels it if it still runs. If no other runs, it writes all that was computed
    /// to the cache on disk, unless another process keeps that locked.
    pub fn finish(&mut self, id: SequenceId) -> Result<Generation, Error> {
        let (Executor { setup, context, .. }, sequence) = (&mut self.executor, self.sequences.get_mut(&id));
        let sequence = sequence.ok_or(Error::Released)?;
        if sequence.job.is_some() {
            sequence.end_request(context);
        }
        let job = sequence.job.take().ok_or(Error::Idle)?;
        sequence.resize([0, setup.plan.context], &mut context.pool);
        self.stop_drafting(id);
        if self.sequences.values().all(|sequence| sequence.pending() == 0) {
            self.crowded_out = None;
            self.flush(None);
        }
        job.finish()
    }

    fn flush(&mut self, patience: Option<Duration>) {
        self.executor.flush(patience);
        self.guest().into_iter().for_each(|guest| guest.flush(patience));
    }

    /// Comes before a sequence lets its pages go, since the spill file keeps none that nobody holds.
    fn save_spilled(&mut self) {
        if self.executor.context.pool.spilled() > 0 {
            self.executor.flush(None);
        }
    }

    fn origin(&self, adapter: Option<usize>) -> Result<Origin, Error> {
        let (model, root) = (&self.executor.setup.model, self.identity.root);
        let own = |index: usize| {
            let own = model.adapters.each.get(index).ok_or(Error::NoAdapter { index, count: self.adapters() })?;
            Ok::<_, Error>(Key::root(&[&root.0, own.fingerprint.as_bytes()].concat()))
        };
        Ok(Origin { unsalted: adapter.map_or(Ok(root), own)?, salt: None, adapter, state: model.graph.state })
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
            self.flush(Some(LAST_PATIENCE));
        }
    }
}
