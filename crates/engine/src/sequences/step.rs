//! One step over the running requests.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drafting::Lesson;
use super::scheduler::Work;
use super::sequence::Sequence;
use super::{Engine, SequenceId, checkpoints, scheduler};
use crate::context::Spill;
use crate::executor::Feed;
use crate::gate::Gate;
use crate::{Error, Event, Notice, Speculation, workers};

/// How long steps wait for other processes' spill files to leave room: each, and all in a row.
const DISK_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_DISK_WAIT: Duration = Duration::from_secs(600);

fn is_crowded_out(error: &Error) -> bool {
    matches!(error, Error::Backend(error) if Spill::is_crowded_out(error))
}

/// A sequence's part of a step.
struct Part<'a> {
    id: SequenceId,
    sequence: &'a mut Sequence,
    /// Its share of the sequence's own tokens, and then its drafts.
    ids: Vec<u32>,
    share: usize,
    /// The tokens that the sequence had before the step.
    known: usize,
    counts: Speculation,
    events: Vec<Event>,
}

impl Part<'_> {
    fn outputs(&self) -> usize {
        if self.sequence.computed + self.share == self.known { 1 + self.ids.len() - self.share } else { 0 }
    }
}

impl Engine {
    /// Takes one step over the running requests. Each that decodes gets a token, with any drafts that were right and
    /// any tokens that its grammar then forces. Chunks of prompts take the room that is left.
    ///
    /// After an error no request has lost a token, though one with a state goes back to a checkpoint. While other
    /// processes' spilled context has the room on disk that a step needs, it pauses and computes nothing.
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Event)>, Error> {
        let mut events = Vec::new();
        self.executor.context.close_empty_spill();
        let since = self.crowded_out.take();
        match self.try_step(&mut events) {
            Err(error) if is_crowded_out(&error) && since.is_none_or(|since| since.elapsed() < LONGEST_DISK_WAIT) => {
                self.executor.setup.notices.extend(since.is_none().then_some(Notice::WaitingForDisk));
                self.crowded_out = since.or(Some(Instant::now()));
                std::thread::sleep(DISK_PAUSE);
            }
            result => result?,
        }
        Ok(events)
    }

    fn try_step(&mut self, events: &mut Vec<(SequenceId, Event)>) -> Result<(), Error> {
        let (model, longest) = (self.executor.setup.model.clone(), self.plan().context);
        let shares = self.schedule(events)?;
        let Self { executor, sequences, speculator, .. } = self;
        let shared = sequences.iter_mut().zip(shares).filter(|&(_, share)| share > 0);
        let parts = shared.map(|((&id, sequence), share)| {
            let (ids, known) = (sequence.ids[sequence.computed..][..share].to_vec(), sequence.ids.len());
            sequence.clear_drafts();
            Part { id, sequence, ids, share, known, counts: Speculation::default(), events: Vec::new() }
        });
        let mut batch: Vec<Part> = parts.collect();
        if batch.is_empty() {
            return Ok(());
        }
        let decodes = |part: &Part| part.outputs() > 0 && part.sequence.job.as_ref().is_some_and(|job| job.decodes());
        let only_decodes = batch.iter().all(decodes);
        if let Some(speculator) = speculator.as_mut().filter(|_| only_decodes) {
            speculator.draft(batch.iter_mut().map(|part| (part.id, &mut *part.sequence)), executor);
            for Part { sequence, ids, .. } in &mut batch {
                ids.extend(sequence.job.iter().flat_map(|job| job.drafts.checked()));
            }
        }

        // Neighbours read the pages that they share together.
        batch.sort_by(|a, b| a.sequence.pages.history.pages().cmp(b.sequence.pages.history.pages()));
        let feeds = batch.iter_mut().map(|part| {
            let (outputs, Sequence { computed, pages, origin, .. }) = (part.outputs(), &mut *part.sequence);
            Feed {
                tentative: outputs.saturating_sub(1),
                ..Feed::new(&part.ids, *computed, outputs, pages, origin.adapter)
            }
        });
        let (tokenizer, threads, ubatch) = (model.tokenizer()?, executor.threads, executor.setup.plan.ubatch);
        let (started, width) = (Instant::now(), model.graph.exported_width());
        let results = match executor.step(&mut feeds.collect::<Vec<_>>()) {
            Ok(results) => results,
            // That comes before anything is computed.
            Err(error) if is_crowded_out(&error) => return Err(error),
            Err(error) => {
                batch.into_iter().for_each(|part| part.sequence.rewind(&mut executor.context.pool));
                return Err(error);
            }
        };
        let tokens: usize = batch.iter().map(|part| part.ids.len()).sum();
        speculator.iter_mut().for_each(|it| it.timed(tokens, started.elapsed(), only_decodes));

        let (mut hidden, mut logits) = results.split_at(tokens * width);
        let tasks = batch.iter_mut().map(|part| (logits.split_off(..part.outputs() * model.vocabulary()), part));
        let Ok(()) = workers::each(threads, tasks.collect(), |(logits, part)| {
            let (end, Sequence { ids, computed, job, .. }) = (part.sequence.end(longest), &mut *part.sequence);
            let job = job.as_mut().expect("only requests get a share");
            part.events.extend(job.computed(*computed + part.share));
            if let Some(logits) = logits.filter(|logits| !logits.is_empty()) {
                part.counts = job.check(logits, (ids, &part.ids[part.share..]), (tokenizer, end), &mut part.events);
            }
            Ok::<_, Infallible>(())
        });
        if let Some(speculator) = speculator {
            for Part { id, sequence, ids, share, known, counts, .. } in &batch {
                let own = hidden.split_off(..ids.len() * width).expect("each token has its row");
                let positions = sequence.computed..sequence.computed + share + counts.accepted;
                let lesson = Lesson { id: *id, sequence, hidden: &own[..positions.len() * width], positions };
                speculator.learn(&lesson, *known, ubatch);
            }
        }
        for Part { id, sequence, share, counts, events: own, .. } in batch {
            // Delta nets have kept no draft, so those that were right go through the next step again.
            let kept = if sequence.origin.state.heads > 0 { 0 } else { counts.accepted };
            executor.counters.speculation += counts;
            sequence.advance(sequence.computed + share + kept, &mut executor.context);
            sequence.checkpoint_if_due(&mut executor.context);
            sequence.follow_answer(&mut executor.context);
            events.extend(own.into_iter().map(|event| (id, event)));
        }
        events.sort_by_key(|(id, _)| *id);
        Ok(())
    }

    /// A step that passes a gate between layers.
    pub(crate) fn step_through(&mut self, gate: Option<&Arc<Gate>>) -> Result<Vec<(SequenceId, Event)>, Error> {
        let set = |engine: &mut Self, gate: Option<&Arc<Gate>>| {
            engine.guest().into_iter().for_each(|guest| guest.gate = gate.cloned());
            engine.executor.gate = gate.cloned();
        };
        set(self, gate);
        let events = self.step();
        set(self, None);
        events
    }

    /// Gives prompts what has been computed already, and returns each sequence's share of the next step.
    fn schedule(&mut self, events: &mut Vec<(SequenceId, Event)>) -> Result<Vec<usize>, Error> {
        let decoding = self.sequences.values().any(Sequence::decodes);
        let prompts = self.sequences.values().filter(|sequence| sequence.pending() > 0 && !sequence.decodes()).count();
        let from_disk = scheduler::restored(self.executor.pages_at_once(), decoding).div_ceil(prompts.max(1));
        for sequence in self.sequences.values().filter(|sequence| sequence.pending() > 0) {
            [&sequence.pages.history, &sequence.pages.state]
                .into_iter()
                .for_each(|it| self.executor.context.pool.touch(it));
        }
        let (mut work, mut claimed) = (Vec::new(), HashSet::new());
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
            work.push(Work { tokens: if waits { 0 } else { sequence.pending() }, decodes: sequence.decodes() });
        }
        let followers = checkpoints::followers(&mut self.sequences);
        for (work, (id, sequence)) in work.iter_mut().zip(&self.sequences) {
            work.tokens = if followers.contains(id) { 0 } else { sequence.until_checkpoint().min(work.tokens) };
        }
        self.executor.change_layout()?;
        let prompts =
            self.sequences.values().zip(&work).enumerate().filter(|(_, (_, it))| it.tokens > 0 && !it.decodes);
        let oldest = prompts.min_by_key(|(_, (sequence, _))| sequence.job.as_ref().map(|job| job.started));
        Ok(scheduler::share(&work, oldest.map(|(index, _)| index), self.plan().ubatch))
    }
}
