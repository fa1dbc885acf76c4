//! Sequences, and the loop that moves their requests forward together.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use outcore_memory::PageTable;

use crate::executor::{Executor, Feed};
use crate::generation::Job;
use crate::{Error, Event, Generation, Notice, Plan, Request, Usage, scheduler};

/// Names one of an engine's sequences. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

#[derive(Default)]
struct Sequence {
    ids: Vec<u32>,
    /// How many of `ids` have their keys and values in `pages`.
    computed: usize,
    pages: PageTable,
    job: Option<Job>,
}

impl Sequence {
    fn pending(&self) -> usize {
        if self.job.as_ref().is_some_and(Job::is_running) { self.ids.len() - self.computed } else { 0 }
    }
}

/// A loaded model.
///
/// [`Self::generate`] answers one request. To answer several at once, [`Self::submit`] each on its own sequence, call
/// [`Self::step`] while any [`Self::is_running`], and [`Self::finish`] them. Each gets the bits that it gets alone.
pub struct Engine {
    executor: Executor,
    sequences: BTreeMap<SequenceId, Sequence>,
    next_id: u64,
}

impl Engine {
    pub(crate) fn new(executor: Executor) -> Self {
        Self { executor, sequences: BTreeMap::new(), next_id: 0 }
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.executor.setup.device()
    }

    pub fn plan(&self) -> &Plan {
        self.executor.setup.plan()
    }

    /// The notices since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.executor.setup.take_notices()
    }

    /// The VRAM that has been allocated, and the whole process's peak resident size as the system reports it.
    pub fn peak_bytes(&self) -> Usage {
        self.executor.peak_bytes()
    }

    /// Starts an empty sequence. The plan has room for [`crate::Options::parallel`] full ones.
    pub fn sequence(&mut self) -> Result<SequenceId, Error> {
        if self.sequences.len() == self.executor.setup.options.parallel {
            return Err(Error::NoFreeSequence(self.sequences.len()));
        }
        self.next_id += 1;
        self.sequences.insert(SequenceId(self.next_id), Sequence::default());
        Ok(SequenceId(self.next_id))
    }

    /// Ends a sequence, with its request, and frees its pages.
    pub fn release(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            self.executor.truncate(&mut sequence.pages, 0);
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

    /// Starts a request, in place of any that the sequence has. The history that its prompt starts with is kept.
    pub fn submit(&mut self, id: SequenceId, mut request: Request) -> Result<(), Error> {
        let setup = &self.executor.setup;
        setup.check_prompt(&request.prompt)?;
        request.sampling.check()?;
        let (tokenizer, sequence) = (setup.model.tokenizer()?, self.sequences.get_mut(&id).ok_or(Error::Released)?);
        let prompt = std::mem::take(&mut request.prompt);
        // The last token is always computed, for its logits.
        let common = sequence.ids[..sequence.computed].iter().zip(&prompt[..prompt.len() - 1]);
        sequence.computed = common.take_while(|(old, new)| old == new).count();
        sequence.job = Some(Job::new(request, prompt.len(), sequence.computed, tokenizer));
        sequence.ids = prompt;
        self.executor.truncate(&mut sequence.pages, sequence.computed);
        Ok(())
    }

    pub fn is_running(&self, id: SequenceId) -> bool {
        self.sequences.get(&id).is_some_and(|sequence| sequence.pending() > 0)
    }

    /// Takes one step over the running requests: a token for each that decodes, and chunks of prompts in the room that
    /// is left. After an error no request has moved.
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Event)>, Error> {
        let (model, context) = (self.executor.setup.model.clone(), self.plan().context);
        let pending: Vec<usize> = self.sequences.values().map(Sequence::pending).collect();
        let shares = scheduler::pack(&pending, self.plan().ubatch);
        let mut batch: Vec<_> = self.sequences.iter_mut().zip(shares).filter(|&(_, share)| share > 0).collect();
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        for ((_, sequence), share) in &mut batch {
            self.executor.extend(&mut sequence.pages, sequence.computed + *share)?;
        }
        let feeds = batch.iter().map(|((_, sequence), share)| Feed {
            ids: &sequence.ids[sequence.computed..][..*share],
            start: sequence.computed,
            outputs: usize::from(*share == sequence.pending()),
            pages: &sequence.pages,
        });
        let tokenizer = model.tokenizer()?;
        let mut rows = self.executor.step(&feeds.collect::<Vec<_>>())?.chunks(model.vocabulary());

        let mut events = Vec::new();
        for ((&id, Sequence { ids, computed, job, .. }), share) in batch {
            let job = job.as_mut().expect("only requests get a share");
            *computed += share;
            let prefill = job.computed(*computed);
            let logits = if *computed == ids.len() { rows.next() } else { None };
            let token = logits.and_then(|logits| job.advance(logits, ids, tokenizer, context));
            events.extend(prefill.into_iter().chain(token).map(|event| (id, event)));
        }
        Ok(events)
    }

    /// Takes a request's answer, and cancels it if it still runs.
    pub fn finish(&mut self, id: SequenceId) -> Result<Generation, Error> {
        self.sequences.get_mut(&id).ok_or(Error::Released)?.job.take().ok_or(Error::Idle)?.finish()
    }
}
