//! An engine's sequences, and the admission and the end of their requests.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outcore_memory::{Key, PageCounts, Plan, Usage};

use crate::error::Error;
use crate::generate::{ActiveRequest, Generation, Request, Sampling, Speculation};
use crate::kv::Purpose;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::sequence::{Origin, PrefixId, Sequence, SequenceId};
use crate::speculative::{DraftRunner, Speculator};

/// How long an engine that ends waits for another process's lock on the cache. Its pages have no later chance.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

/// A loaded model.
///
/// [`Self::generate`] answers one request. To answer several at once, [`Self::submit`] each on its own sequence, call
/// [`Self::step`] while any [`Self::is_running`], and [`Self::finish`] them. Each gets the bits that it gets alone.
/// What any sequence has computed serves every later request that starts with the same tokens.
pub struct Engine {
    pub(super) sequences: BTreeMap<SequenceId, Sequence>,
    pub(super) prefixes: BTreeMap<PrefixId, Sequence>,
    pub(crate) speculator: Option<Speculator>,
    /// Over all requests.
    pub(crate) speculation: Speculation,
    /// The root of the model's prefix tree.
    root: Key,
    /// How many ids have been given out, and how many requests have come.
    ids_given: u64,
    arrivals: u64,
    /// Since when other processes' spill files have kept every step from starting.
    pub(super) crowded_out: Option<Instant>,
    pub(crate) runner: ModelRunner,
}

impl Engine {
    /// The runners must have been loaded. `leave_out` says what becomes of a draft model's failure.
    pub(crate) fn new(
        mut runner: ModelRunner,
        draft: Option<DraftRunner>,
        leave_out: impl FnOnce(Error) -> Result<Notice, Error>,
    ) -> Result<Self, Error> {
        let key = runner.cache_key(Purpose::Answers)?;
        runner.use_disk_cache(&key, &runner.model.clone());
        let speculator = match runner.options.drafts().then(|| Speculator::new(&runner, draft)).transpose() {
            Ok(speculator) => speculator,
            Err(error) => {
                runner.notices.push(leave_out(error)?);
                runner.take_up_spare_memory();
                Some(Speculator::new(&runner, None)?)
            }
        };
        Ok(Self {
            sequences: BTreeMap::new(),
            prefixes: BTreeMap::new(),
            speculator,
            speculation: Speculation::default(),
            root: key.root,
            ids_given: 0,
            arrivals: 0,
            crowded_out: None,
            runner,
        })
    }

    pub(super) fn stop_drafting(&mut self, id: SequenceId) {
        self.speculator.iter_mut().for_each(|speculator| speculator.release(id));
    }

    pub(super) fn draft_runner(&mut self) -> Option<&mut ModelRunner> {
        self.speculator.as_mut()?.runner()
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.runner.device_name()
    }

    /// Where everything is now. Weights and pages trade VRAM as the context in use grows and shrinks.
    pub fn plan(&self) -> &Plan {
        self.runner.plan()
    }

    /// The notices since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        let mut notices = self.runner.take_notices();
        notices.extend(self.draft_runner().into_iter().flat_map(ModelRunner::take_notices));
        notices.extend(self.speculator.iter_mut().flat_map(|speculator| speculator.notices.drain(..)));
        notices
    }

    /// The most VRAM that has been allocated, the whole process's peak resident size as the system reports it, and what
    /// spilled and cached context takes on disk.
    pub fn peak_bytes(&self) -> Usage {
        self.runner.peak_bytes()
    }

    pub fn pages(&self) -> PageCounts {
        self.runner.kv.pool.counts()
    }

    /// How many adapters are loaded.
    pub fn adapters(&self) -> usize {
        self.runner.model.adapters.each.len()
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
            if sequence.request.is_some() {
                sequence.end_request(&mut self.runner.kv);
            }
            self.save_spilled();
            sequence.pages.release(&mut self.runner.kv.pool);
            self.runner.kv.close_empty_spill();
            self.stop_drafting(id);
        }
    }

    /// Starts a request, in place of any that the sequence has. It is admitted only if the pool has room for it to
    /// finish, and a refusal changes nothing. In a [shared pool](crate::Options::shared_pool) it waits for room instead.
    pub fn submit(&mut self, id: SequenceId, mut request: Request) -> Result<(), Error> {
        let context = self.plan().context;
        let model = &self.runner.model.clone();
        let kv = &mut self.runner.kv;
        model.check_prompt(&request.prompt, context)?;
        request.check(model)?;
        let tokenizer = model.tokenizer()?;
        let sequence = self.sequences.get_mut(&id).ok_or(Error::Released)?;
        request.grammar = request.grammar.map(|grammar| grammar.with(tokenizer)).transpose()?;
        let prompt = std::mem::take(&mut request.prompt);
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
            } else if request.prompt_logprobs.is_some() && budget.prefix > 0 {
                return Err(Error::option(
                    "prompt_logprobs",
                    "set after a budget's prefix",
                    "None, or use a sequence with no budget",
                ));
            }
        }
        let blank = Sequence { budget: sequence.budget, ..Sequence::new(Origin { salt, ..sequence.origin }) };
        let sampling = request.sampling;
        let request = if sequence.shares_pool() {
            // It gets its room before a step, and finds its pages in the cache.
            let request = ActiveRequest::new(request, length, 0, tokenizer);
            self.preempt(id);
            let mut waiting = Sequence { ids: prompt, ..blank };
            waiting.add_keys();
            self.sequences.insert(id, waiting);
            request
        } else {
            // The tokens that give logits are always computed.
            let first_output = if request.prompt_logprobs.is_some() { 0 } else { length - 1 };
            let start = if resalted { &blank } else { &*sequence }.continued(prompt, first_output, &kv.pool);
            let request = ActiveRequest::new(request, length, start.sequence.computed, tokenizer);
            let admitted = start.admit_into(&mut sequence.pages, request.needs(length, context), &mut kv.pool)?;
            std::mem::replace(sequence, admitted.sequence).settle_recent(kv);
            request
        };
        let sequence = self.sequences.get_mut(&id).ok_or(Error::Released)?;
        sequence.sampling = sampling;
        sequence.request = Some(request);
        sequence.arrival = self.arrivals;
        sequence.plan_checkpoints(tokenizer);
        self.arrivals += 1;
        self.speculator.iter_mut().for_each(|speculator| speculator.restart(id));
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
        self.get(id)?.request.as_ref().map(ActiveRequest::answer).ok_or(Error::Idle)
    }

    /// For tests: how many kernels a GPU has compiled.
    #[doc(hidden)]
    pub fn compiled_kernels(&self) -> usize {
        self.runner.device.gpu.as_ref().map_or(0, |gpu| gpu.compiled_kernels())
    }

    /// For tests: has memory change hands before the next step, as if so many positions were in use.
    #[doc(hidden)]
    pub fn rebalance_for(&mut self, positions: usize) {
        self.runner.rebalance_for(positions);
    }

    /// For tests: the drafts that a request's last step checked.
    #[doc(hidden)]
    pub fn drafts(&self, id: SequenceId) -> Result<Vec<u32>, Error> {
        self.answer(id).map(|_| self.speculator.iter().flat_map(|speculator| speculator.drafts(id)).copied().collect())
    }

    /// Takes a request's answer, and cancels it if it still runs. If no other runs, it writes all that was computed
    /// to the disk cache, unless another process keeps that locked.
    pub fn finish(&mut self, id: SequenceId) -> Result<Generation, Error> {
        let sequence = self.sequences.get_mut(&id).ok_or(Error::Released)?;
        if sequence.request.is_some() {
            sequence.end_request(&mut self.runner.kv);
        }
        let request = sequence.request.take().ok_or(Error::Idle)?;
        sequence.shrink(0, &mut self.runner.kv.pool);
        self.stop_drafting(id);
        if self.sequences.values().all(|sequence| sequence.pending() == 0) {
            self.flush_cache_while(&mut || true);
        }
        request.finish()
    }

    /// Writes all that was computed to the disk cache, for as long as it is told to `go_on`. This is for a front end that
    /// releases its sequences without finishing them, so that the next request need not wait for the disk.
    #[doc(hidden)]
    pub fn flush_cache_while(&mut self, go_on: &mut dyn FnMut() -> bool) {
        self.crowded_out = None;
        self.flush(None, go_on);
        if go_on() {
            self.runner.keep_habits(false);
            // A failure here is the next step's too.
            if !self.runner.is_asleep() {
                self.runner.reserve_ram_for_checkpoints().ok();
            }
        }
    }

    fn flush(&mut self, patience: Option<Duration>, go_on: &mut dyn FnMut() -> bool) {
        self.runner.kv.flush_while(patience, go_on);
        self.draft_runner().into_iter().for_each(|draft| draft.kv.flush_while(patience, go_on));
    }

    /// Comes before a sequence lets its pages go, since the spill file keeps none that nobody holds.
    pub(super) fn save_spilled(&mut self) {
        if self.runner.kv.pool.spilled() > 0 {
            self.runner.kv.flush(None);
        }
    }

    pub(super) fn origin(&self, adapter: Option<usize>) -> Result<Origin, Error> {
        let root_of = |index: usize| {
            let own =
                self.runner.model.adapters.each.get(index).ok_or(Error::NoAdapter { index, count: self.adapters() })?;
            Ok::<_, Error>(Key::root(&[&self.root.0, own.fingerprint.as_bytes()].concat()))
        };
        Ok(Origin { adapter, ..Origin::of(&self.runner, adapter.map_or(Ok(self.root), root_of)?) })
    }

    pub(super) fn get(&self, id: SequenceId) -> Result<&Sequence, Error> {
        self.sequences.get(&id).ok_or(Error::Released)
    }

    pub(super) fn check_sequence_room(&self) -> Result<(), Error> {
        let count = self.sequences.len();
        if count < self.runner.options.parallel { Ok(()) } else { Err(Error::NoFreeSequence(count)) }
    }

    pub(super) fn new_id<Id: From<u64>>(&mut self) -> Id {
        self.ids_given += 1;
        self.ids_given.into()
    }

    /// A sequence that has been restored may bring a request.
    pub(super) fn add_sequence(&mut self, sequence: Sequence) -> SequenceId {
        let id = self.new_id();
        self.sequences.insert(id, Sequence { arrival: self.arrivals, ..sequence });
        self.arrivals += 1;
        id
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.flush(Some(LAST_PATIENCE), &mut || true);
            self.runner.keep_habits(true);
        }
    }
}
