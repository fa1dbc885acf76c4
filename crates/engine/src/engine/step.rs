//! One step over the running requests: take what is cached, schedule, draft, run the model, and sample.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_memory::PagePool;
use outcore_text::Tokenizer;

use super::state::Engine;
use crate::error::{Error, cause_of};
use crate::generate::logits::threads_for;
use crate::generate::{ActiveRequest, Event, Generation, Request, Speculation, StepOutput};
use crate::kv::{PlannedCapture, is_crowded_out};
use crate::notice::Notice;
use crate::runner::{LayerPermits, SequenceInput};
use crate::scheduler::{self, Action, Candidate, CheckpointPlan, Phase, StepLimits};
use crate::sequence::{Sequence, SequenceId};
use crate::speculative::{StepSize, Verified};

/// How long steps wait for other processes' spill files to leave room: each, and all in a row.
const DISK_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_DISK_WAIT: Duration = Duration::from_secs(600);

type Events = Vec<(SequenceId, Event)>;

fn phase(sequence: &Sequence) -> Phase {
    if sequence.decodes() { Phase::Decode } else { Phase::Prefill }
}

/// A sequence whose request has tokens to compute.
struct Running<'a> {
    id: SequenceId,
    sequence: &'a mut Sequence,
    /// See [`Candidate::is_restoring`].
    is_restoring: bool,
}

impl Running<'_> {
    fn candidate(&self) -> Candidate<'_> {
        let sequence = &*self.sequence;
        Candidate {
            phase: phase(sequence),
            is_restoring: self.is_restoring,
            arrival: sequence.arrival,
            length: sequence.ids.len(),
            computed: sequence.computed,
            first_unscored: sequence.first_unscored(),
            keys: &sequence.keys,
            checkpoints: (!sequence.origin.state.is_none()).then(|| CheckpointPlan {
                next: sequence.next_stop(),
                earliest: sequence.earliest_checkpoint(),
                is_awaiting_leader: sequence.checkpoints.awaited.is_some(),
            }),
        }
    }
}

/// A sequence's part of a step.
struct Part<'a> {
    id: SequenceId,
    sequence: &'a mut Sequence,
    /// The first `scheduled` are the sequence's own tokens, and the rest are drafts.
    ids: Vec<u32>,
    scheduled: usize,
    /// The tokens that the sequence had before the step.
    known: usize,
    /// See [`Sequence::first_output`].
    first_output: usize,
    capture: Option<PlannedCapture>,
    counts: Speculation,
    events: Vec<Event>,
}

impl<'a> Part<'a> {
    fn new(
        id: SequenceId,
        sequence: &'a mut Sequence,
        mut scheduled: usize,
        may_capture: bool,
        pool: &mut PagePool,
    ) -> Self {
        let capture = sequence.plan_capture(&mut scheduled, may_capture, pool);
        let ids = sequence.ids[sequence.computed..][..scheduled].to_vec();
        Self {
            id,
            known: sequence.ids.len(),
            first_output: sequence.first_output(),
            sequence,
            ids,
            scheduled,
            capture,
            counts: Speculation::default(),
            events: Vec::new(),
        }
    }

    /// Its rows of logits.
    fn outputs(&self) -> usize {
        (self.sequence.computed + self.ids.len()).saturating_sub(self.first_output)
    }

    fn decodes(&self) -> bool {
        self.outputs() > 0 && self.sequence.request.as_ref().is_some_and(ActiveRequest::decodes)
    }

    fn input(&mut self) -> SequenceInput<'_> {
        let outputs = self.outputs();
        let Sequence { ids, computed, pages, origin, .. } = &mut *self.sequence;
        let later = ids.get(*computed + self.ids.len()..).unwrap_or_default();
        let input = SequenceInput::new(&ids[..*computed], &self.ids, *computed, outputs, pages, origin.adapter);
        SequenceInput { tentative: self.ids.len() - self.scheduled, capture: self.capture.as_mut(), later, ..input }
    }

    fn sample(&mut self, logits: &[f32], vocabulary: usize, tokenizer: &Tokenizer) {
        let end = self.sequence.end();
        let Sequence { ids, computed, request, .. } = &mut *self.sequence;
        let request = request.as_mut().expect("only requests are scheduled");
        self.counts = request.stepped(*computed..*computed + self.scheduled, self.ids.len() - self.scheduled);
        self.events.extend(request.computed(*computed + self.scheduled));
        let logits = request.score(logits, vocabulary, ids);
        if !logits.is_empty() {
            let output = StepOutput { logits, drafts: &self.ids[self.scheduled..] };
            self.counts += request.check(output, ids, tokenizer, end, &mut self.events);
        }
    }
}

impl Engine {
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

    /// Takes one step over the running requests. Each that decodes gets a token, with any drafts that were right and
    /// any tokens that its grammar then forces. Chunks of prompts take the room that is left.
    ///
    /// After an error no request has lost a token, though one with a state goes back to a checkpoint. While other
    /// processes' spilled context has the room on disk that a step needs, it pauses and computes nothing.
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Event)>, Error> {
        let mut events = Vec::new();
        self.runner.kv.close_empty_spill();
        let since = self.crowded_out.take();
        let scheduled = self.wake(None).and_then(|()| self.schedule(&mut events));
        match scheduled.and_then(|scheduled| self.run_batch(&scheduled, &mut events)) {
            Err(error) if is_crowded_out(&error) && since.is_none_or(|since| since.elapsed() < LONGEST_DISK_WAIT) => {
                self.runner.notices.extend(since.is_none().then_some(Notice::WaitingForDisk));
                self.crowded_out = since.or(Some(Instant::now()));
                std::thread::sleep(DISK_PAUSE);
            }
            result => result?,
        }
        Ok(events)
    }

    /// A step that uses one of the `permits` for each layer.
    pub(super) fn step_with(&mut self, permits: Option<&Arc<LayerPermits>>) -> Result<Events, Error> {
        self.set_permits(permits);
        let events = self.step();
        self.set_permits(None);
        events
    }

    fn set_permits(&mut self, permits: Option<&Arc<LayerPermits>>) {
        self.draft_runner().into_iter().for_each(|draft| draft.permits = permits.cloned());
        self.runner.permits = permits.cloned();
    }

    /// Gives prompts what has been computed already, and then asks the scheduler. Returns the tokens that each sequence
    /// is to compute, if it has any.
    fn schedule(&mut self, events: &mut Events) -> Result<BTreeMap<SequenceId, usize>, Error> {
        if let Some(speculator) = &mut self.speculator {
            if self.runner.vram_pressure.take_overdrawn() && speculator.make_way(self.sequences.keys().copied()) {
                self.runner.vram_pressure.retry();
            }
            speculator.trade_memory(self.sequences.keys().copied(), &mut self.runner);
        }
        self.make_room()?;
        let running =
            self.sequences.iter_mut().filter(|(_, sequence)| sequence.pending() > 0 && !sequence.is_waiting());
        let mut running: Vec<Running> =
            running.map(|(&id, sequence)| Running { id, sequence, is_restoring: false }).collect();
        let phases: Vec<Phase> = running.iter().map(|it| phase(it.sequence)).collect();
        let from_disk = scheduler::restore_quota(&phases, self.runner.pages_at_once());
        for Running { sequence, .. } in &running {
            self.runner.kv.pool.touch(&sequence.pages.kv);
            self.runner.kv.pool.touch(&sequence.pages.state);
        }
        let could_reuse = |it: &&mut Running| it.sequence.computed < it.sequence.first_output();
        for Running { id, sequence, is_restoring } in running.iter_mut().filter(could_reuse) {
            let before = sequence.computed;
            *is_restoring = sequence.take_cached(sequence.first_output(), from_disk, &mut self.runner)?;
            if let Some(request) = sequence.request.as_mut().filter(|_| sequence.computed > before) {
                events.extend(request.reused(before..sequence.computed).map(|event| (*id, event)));
            }
        }
        self.runner.follow_vram_pressure()?;
        self.runner.prepare_layout()?;

        let candidates: Vec<Candidate> = running.iter().map(Running::candidate).collect();
        let mut scheduled = BTreeMap::new();
        let plan = self.runner.plan();
        let limits = StepLimits { tokens: plan.ubatch, outputs: plan.layout.decode.limits.outputs };
        for (index, action) in scheduler::schedule(&candidates, limits).into_iter().enumerate() {
            let checkpoints = &mut running[index].sequence.checkpoints;
            match action {
                Action::Compute(tokens) => drop(scheduled.insert(running[index].id, tokens)),
                Action::Wait => {}
                Action::Follow { leader, position } => {
                    checkpoints.awaited = Some(position);
                    running[leader].sequence.checkpoints.wanted.insert(position);
                }
                Action::RetryPrefixLookup => {
                    checkpoints.awaited = None;
                    checkpoints.none_before = 0;
                }
            }
        }
        Ok(scheduled)
    }

    fn run_batch(&mut self, scheduled: &BTreeMap<SequenceId, usize>, events: &mut Events) -> Result<(), Error> {
        let Self { runner, sequences, speculator, speculation, .. } = self;
        let model = runner.model.clone();
        let tokenizer = model.tokenizer()?;
        let may_capture = runner.plan().layout.has_room_for_captures();
        let pool = &mut runner.kv.pool;
        let parts = sequences
            .iter_mut()
            .filter_map(|(&id, sequence)| Some(Part::new(id, sequence, *scheduled.get(&id)?, may_capture, pool)));
        let mut batch: Vec<Part> = parts.collect();
        if batch.is_empty() {
            return Ok(());
        }
        let only_decodes = batch.iter().all(Part::decodes);
        if let Some(speculator) = speculator {
            batch.iter().for_each(|part| speculator.clear_drafts(part.id));
            let tokens = batch.iter().map(|part| part.scheduled).sum();
            let step = StepSize { tokens, outputs: batch.iter().map(Part::outputs).sum(), only_decodes };
            let decoding = batch.iter_mut().filter(|part| part.decodes());
            speculator.draft(decoding.map(|part| (part.id, &mut *part.sequence)), step, runner);
            batch.iter_mut().for_each(|part| part.ids.extend(speculator.drafts(part.id)));
        }

        // Sequences with a shared prefix become adjacent, so that attention reads it once.
        batch.sort_by(|a, b| a.sequence.pages.kv.pages().cmp(b.sequence.pages.kv.pages()));
        let io_pool = runner.runtime.io_pool().clone();
        let threads = runner.options.threads();
        let ubatch = runner.plan().ubatch;
        let started = Instant::now();
        let results = match runner.step(&mut batch.iter_mut().map(Part::input).collect::<Vec<_>>()) {
            Ok(results) => results,
            Err(error) => {
                for Part { sequence, capture, .. } in batch {
                    capture.into_iter().for_each(|mut capture| runner.kv.pool.release(&mut capture.table));
                    // A full disk fails before anything is computed, so nothing needs rewinding.
                    if !is_crowded_out(&error) {
                        sequence.rewind(&mut runner.kv.pool);
                    }
                }
                return Err(error);
            }
        };
        let tokens: usize = batch.iter().map(|part| part.ids.len()).sum();
        let forward_time = started.elapsed();

        let width = model.graph.exported_width();
        let (mut hidden, mut logits) = results.split_at(tokens * width);
        let threads = threads_for(logits, threads.min(batch.len()));
        let tasks = batch.iter_mut().map(|part| (logits.split_off(..part.outputs() * model.vocabulary()), part));
        let Ok(()) = io_pool.share(
            threads,
            tasks,
            |(logits, part)| {
                part.sample(logits.expect("each output has its row"), model.vocabulary(), tokenizer);
                Ok::<_, Infallible>(())
            },
            &mut || Ok(()),
        );
        if let Some(speculator) = speculator {
            for Part { id, sequence, ids, scheduled, known, counts, .. } in &batch {
                let own = hidden.split_off(..ids.len() * width).expect("each token has its row");
                let positions = sequence.computed..sequence.computed + scheduled + counts.accepted;
                let verified = Verified { id: *id, sequence, hidden: &own[..positions.len() * width], positions };
                speculator.learn(&verified, *known, ubatch);
            }
        }
        let started = Instant::now();
        let keeping = runner.keep_drafts(&batch.iter().map(|part| part.counts.accepted).collect::<Vec<_>>());
        speculator.iter_mut().for_each(|it| it.timed(tokens, forward_time + started.elapsed(), only_decodes, runner));
        // The step's tokens are right, so no request fails for this.
        runner.notices.extend(keeping.as_ref().err().map(|error| Notice::DraftsNotKept { cause: cause_of(error) }));
        for Part { id, sequence, scheduled, capture, counts, events: own, .. } in batch {
            *speculation += counts;
            events.extend(own.into_iter().map(|event| (id, event)));
            if keeping.is_err() && counts.accepted > 0 {
                capture.into_iter().for_each(|mut capture| runner.kv.pool.release(&mut capture.table));
                sequence.rewind(&mut runner.kv.pool);
                continue;
            }
            sequence.advance(sequence.computed + scheduled + counts.accepted, &mut runner.kv);
            capture.into_iter().for_each(|capture| sequence.seal_capture(capture, &mut runner.kv));
            sequence.checkpoint_if_due(&mut runner.kv);
            sequence.checkpoint_recent(&mut runner.kv);
        }
        events.sort_by_key(|(id, _)| *id);
        Ok(())
    }
}
