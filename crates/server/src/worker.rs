//! The engine's thread: it admits tasks in their order, steps them together, and sleeps when there are none.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use outcore::{Engine, Error, Piece, SequenceId, Stop};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::Shared;
use crate::answer::{Event, Logprob, Outcome, Reason, Update};
use crate::error::Failure;
use crate::metrics::{Progress, Snapshot};
use crate::order::Choice;

/// How often an idle worker looks for a stop, and a busy one takes the engine's statistics.
const TICK: Duration = Duration::from_millis(100);

/// One choice of a request.
pub(crate) struct Task {
    pub index: usize,
    pub choice: Choice,
    /// It closes when the client leaves.
    pub updates: UnboundedSender<Update>,
    pub arrived: Instant,
    /// The request's place in the queue, which its last task frees.
    pub place: Arc<OwnedSemaphorePermit>,
}

struct Running {
    task: Task,
    progress: Progress,
    reasoning_tokens: usize,
    characters: usize,
    /// Whether its last piece was reasoning.
    reasons: bool,
    last_token: Option<Instant>,
    /// Once its parser has ended it.
    stopped: Option<Reason>,
}

pub(crate) struct Worker<'a> {
    engine: Engine,
    shared: &'a Shared,
    queue: VecDeque<Task>,
    running: BTreeMap<SequenceId, Running>,
    published: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(engine: Engine, shared: &'a Shared) -> Self {
        Self { engine, shared, queue: VecDeque::new(), running: BTreeMap::new(), published: Instant::now() }
    }

    /// Fails only when the device is lost.
    pub fn run(mut self, inbox: Receiver<Task>, stop: &dyn Fn() -> bool) -> Result<(), Error> {
        let Shared { settings, places, stopping, .. } = self.shared;
        let (mut last_work, mut stopped, all) = (Instant::now(), None, settings.places());
        let result = loop {
            if stopped.is_none() && stop() {
                stopping.store(true, Ordering::Relaxed);
                stopped = Some(Instant::now());
                self.shared.log(format!("stopping, with {} requests to finish", all - places.available_permits()));
            }
            if stopped.is_some_and(|since| places.available_permits() == all || since.elapsed() > settings.drain) {
                break Ok(());
            }
            let idle = self.running.is_empty() && self.queue.is_empty();
            self.queue
                .extend(idle.then(|| inbox.recv_timeout(TICK).ok()).flatten().into_iter().chain(inbox.try_iter()));
            let done = if !idle || !self.queue.is_empty() {
                self.work().inspect(|()| last_work = Instant::now())
            } else if settings.idle_sleep.is_some_and(|limit| last_work.elapsed() >= limit) {
                self.sleep()
            } else {
                Ok(())
            };
            self.engine.take_notices().iter().for_each(|notice| self.shared.log(format!("note: {notice}")));
            match done {
                Err(error) if error.is_device_lost() => break Err(error),
                Err(error) => {
                    self.shared.log(format!("error: {error}"));
                    self.fail_running(&Failure::of_engine(&error));
                    last_work = Instant::now();
                }
                Ok(()) => {}
            }
            self.publish(false);
        };
        self.shared.lost.store(result.is_err(), Ordering::Relaxed);
        let failure = result.as_ref().err().map_or_else(Failure::stopping, Failure::of_engine);
        self.fail_running(&failure);
        self.queue.drain(..).chain(inbox.try_iter()).for_each(|task| task.send(Err(failure.clone())));
        result
    }

    fn sleep(&mut self) -> Result<(), Error> {
        if !self.engine.is_asleep() {
            self.engine.sleep()?;
            self.publish(true);
            self.shared.log("asleep");
        }
        Ok(())
    }

    fn work(&mut self) -> Result<(), Error> {
        let (waiting, metrics) = (self.queue.len(), &self.shared.metrics);
        self.queue.retain(|task| !task.updates.is_closed());
        let left = self.take(|_, _, it| it.task.updates.is_closed());
        metrics.cancelled.inc_by((waiting - self.queue.len() + left.len()) as u64);
        left.into_iter().for_each(|(id, _)| self.release(id));

        if self.engine.is_asleep() && !self.queue.is_empty() {
            let started = Instant::now();
            if let Err(error) = self.engine.wake(None) {
                // Another worker may have the memory, and this one may have it later.
                let failure = Failure::unavailable(format_args!("the model cannot wake: {error}"));
                self.queue.drain(..).for_each(|task| task.send(Err(failure.clone())));
                return Err(error);
            }
            metrics.wake_seconds.observe(started.elapsed().as_secs_f64());
            self.shared.log(format!("awake after {:.2} s", started.elapsed().as_secs_f64()));
        }
        while self.running.len() < self.shared.settings.parallel
            && let Some(task) = self.queue.pop_front()
        {
            self.start(task);
        }
        if self.running.is_empty() {
            return Ok(());
        }
        self.publish(false);
        for (id, event) in self.engine.step()? {
            self.pass_on(id, event)?;
        }
        let ended = self.take(|engine, id, it| it.stopped.is_some() || !engine.is_running(id));
        ended.into_iter().for_each(|(id, running)| self.end(id, running));
        Ok(())
    }

    fn take(&mut self, which: fn(&Engine, SequenceId, &Running) -> bool) -> Vec<(SequenceId, Running)> {
        let ids: Vec<_> =
            self.running.iter().filter(|&(&id, it)| which(&self.engine, id, it)).map(|it| *it.0).collect();
        ids.iter().filter_map(|id| self.running.remove_entry(id)).collect()
    }

    fn start(&mut self, task: Task) {
        let engine = &mut self.engine;
        let started = engine.sequence().and_then(|id| {
            let submitted =
                engine.set_adapter(id, task.choice.adapter).and_then(|()| engine.submit(id, task.choice.request()));
            submitted.map(|()| id).inspect_err(|_| engine.release(id))
        });
        let id = match started {
            Ok(id) => id,
            Err(error) => return task.send(Err(Failure::of_engine(&error))),
        };
        self.shared.metrics.queue_seconds.observe(task.arrived.elapsed().as_secs_f64());
        let progress = Progress { prompt: task.choice.prompt_tokens(), read: 0, written: 0 };
        let (reasoning_tokens, characters, reasons, last_token, stopped) = Default::default();
        self.running.insert(id, Running { task, progress, reasoning_tokens, characters, reasons, last_token, stopped });
    }

    fn pass_on(&mut self, id: SequenceId, event: outcore::Event) -> Result<(), Error> {
        let Some(running) = self.running.get_mut(&id).filter(|it| it.stopped.is_none()) else { return Ok(()) };
        let (token, text) = match event {
            outcore::Event::Prefill { done, .. } => {
                running.progress.read = done;
                return Ok(());
            }
            outcore::Event::Token { id, text } => (id, text),
        };
        let metrics = &self.shared.metrics;
        match running.last_token.replace(Instant::now()) {
            Some(last) => metrics.token_seconds.observe(last.elapsed().as_secs_f64()),
            None => metrics.first_token_seconds.observe(running.task.arrived.elapsed().as_secs_f64()),
        }
        metrics.generated_tokens.inc();
        let (at, ends) = (running.progress.written, self.shared.tokenizer().is_end(token));
        running.progress.written += 1;
        if let Some(count) = running.task.choice.logprobs.filter(|_| !ends) {
            let answer = self.engine.answer(id)?;
            let best = answer.top_logprobs[at].iter().take(count).copied().collect();
            let offset = running.characters;
            running.task.tell(Event::Logprob(Logprob { id: token, logprob: answer.logprobs[at], best, offset }));
        }
        running.characters += text.chars().count();
        let pieces = running.task.choice.parser.push(&text);
        running.tell(pieces);
        running.reasoning_tokens += usize::from(running.reasons);
        Ok(())
    }

    /// Answers first, since finishing may wait for the cache on disk.
    fn end(&mut self, id: SequenceId, mut running: Running) {
        let (stop, cached_tokens) =
            self.engine.answer(id).map_or((Stop::Cancelled, 0), |it| (it.stop, it.cached_tokens));
        let parser = &mut running.task.choice.parser;
        let pieces = if matches!(stop, Stop::End) { parser.finish() } else { parser.cut_short() };
        running.tell(pieces);
        let Running { task, progress, reasoning_tokens, stopped, .. } = running;
        let reason = match (stopped, stop) {
            (Some(reason), _) => Ok(reason),
            (_, Stop::End) => Ok(Reason::End),
            (_, Stop::Length) => Ok(Reason::Length),
            (_, Stop::ContextFull) => Ok(Reason::ContextFull),
            (_, Stop::Cancelled) => Err(self.engine.finish(id).err().unwrap_or(Error::Interrupted)),
        };
        let (Progress { prompt, written: tokens, .. }, metrics) = (progress, &self.shared.metrics);
        let seconds = task.arrived.elapsed().as_secs_f64();
        metrics.prompt_tokens.inc_by(prompt as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
        metrics.request_seconds.observe(seconds);
        let outcome = reason.map(|reason| Outcome { reason, cached_tokens, tokens, reasoning_tokens });
        let update = outcome.map(|it| (task.index, Event::Finished(it))).map_err(|error| Failure::of_engine(&error));
        self.shared.log(match &update {
            Ok(_) => format!("read {prompt} tokens ({cached_tokens} cached) and wrote {tokens} in {seconds:.2} s"),
            Err(failure) if failure.status.is_server_error() => format!("error: {}", failure.message),
            Err(_) => "an answer passed the limits of its grammar".into(),
        });
        self.publish(true);
        task.send(update);
        self.release(id);
    }

    /// What it has computed stays in the cache.
    fn release(&mut self, id: SequenceId) {
        self.engine.finish(id).ok();
        self.engine.release(id);
    }

    fn fail_running(&mut self, failure: &Failure) {
        for (id, running) in std::mem::take(&mut self.running) {
            running.task.send(Err(failure.clone()));
            self.release(id);
        }
    }

    fn publish(&mut self, at_once: bool) {
        let statistics = (at_once || self.published.elapsed() >= TICK).then(|| self.engine.statistics());
        let mut snapshot = self.shared.snapshot.lock().expect("a handler panicked");
        if let Some(statistics) = statistics {
            (*snapshot, self.published) = (Snapshot::new(statistics), Instant::now());
        }
        snapshot.running = self.running.values().map(|it| it.progress).collect();
        (snapshot.waiting, snapshot.asleep) = (self.queue.len(), self.engine.is_asleep());
    }
}

impl Task {
    fn tell(&self, event: Event) {
        self.updates.send(Ok((self.index, event))).ok();
    }

    /// Its last update. The place is free before the client can ask again.
    fn send(self, update: Update) {
        drop(self.place);
        self.updates.send(update).ok();
    }
}

impl Running {
    fn tell(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            self.reasons = matches!(piece, Piece::Reasoning(_));
            match piece {
                Piece::Stop(at) => self.stopped = Some(at.map_or(Reason::End, Reason::StopString)),
                piece => self.task.tell(Event::Piece(piece)),
            }
        }
    }
}
