//! The engine's thread: it starts choices as their turns come, steps them together, and sleeps when there are none.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use outcore::{Engine, Error, Piece, ReplyParser, SequenceId, Stop};

use crate::Shared;
use crate::answer::{Event, Logprob, Outcome, Reason};
use crate::error::Failure;
use crate::field::Read;
use crate::metrics::{Progress, Snapshot};
use crate::order::{Choice, Growth};
use crate::queue::{Queue, Task, Turn};

/// How often an idle worker looks for a stop, and a busy one takes the engine's statistics.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks for the memory that a choice waits for, while nothing runs.
const MEMORY_POLL: Duration = Duration::from_millis(5);

struct Running {
    turn: Turn,
    parser: ReplyParser,
    logprobs: Option<usize>,
    growth: Growth,
    progress: Progress,
    reasoning_tokens: usize,
    characters: usize,
    /// Whether its last piece was reasoning.
    reasons: bool,
    last_token: Option<Instant>,
    /// Once its parser has ended it, or its reply has run out of memory.
    stopped: Option<Read<Reason>>,
}

pub(crate) struct Worker<'a> {
    engine: Engine,
    shared: &'a Shared,
    queue: Queue,
    running: BTreeMap<SequenceId, Running>,
    published: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(engine: Engine, shared: &'a Shared) -> Self {
        Self { engine, shared, queue: Queue::default(), running: BTreeMap::new(), published: Instant::now() }
    }

    /// Fails only when the engine can answer no more.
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
                Err(error) if error.is_fatal() => break Err(error),
                Err(error) => {
                    self.shared.log(format!("error: {error}"));
                    self.fail_running(&Failure::of_engine(&error));
                    last_work = Instant::now();
                }
                Ok(()) => {}
            }
            self.publish(false);
            self.shared.budget.trim_if_due();
        };
        let failure = match &result {
            Ok(()) => Failure::stopping(),
            Err(error) => self.shared.fatal.get_or_init(|| Failure::of_engine(error)).clone(),
        };
        self.fail_running(&failure);
        self.queue.extend(inbox.try_iter());
        self.queue.fail_all(&failure);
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
        let metrics = &self.shared.metrics;
        let left = self.take(|_, _, it| it.turn.client_has_left());
        metrics.cancelled.inc_by((self.queue.drop_abandoned() + left.len()) as u64);
        left.into_iter().for_each(|(id, _)| self.release(id));

        if self.engine.is_asleep() && !self.queue.is_empty() {
            let started = Instant::now();
            if let Err(error) = self.engine.wake(None) {
                // Another worker may have the memory, and this one may have it later.
                let failure = Failure::unavailable(format_args!("the model cannot wake: {error}"));
                self.queue.fail_all(&failure);
                return Err(error);
            }
            metrics.wake_seconds.observe(started.elapsed().as_secs_f64());
            self.shared.log(format!("awake after {:.2} s", started.elapsed().as_secs_f64()));
        }
        while self.running.len() < self.shared.settings.parallel
            && let Some((turn, choice)) = self.queue.next_turn(!self.running.is_empty())
        {
            self.start(turn, choice);
        }
        if self.running.is_empty() {
            if !self.queue.is_empty() {
                std::thread::sleep(MEMORY_POLL);
            }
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

    fn start(&mut self, turn: Turn, Choice { request, parser, adapter, logprobs, growth }: Choice) {
        let progress = Progress { prompt: request.prompt.len(), read: 0, written: 0 };
        let engine = &mut self.engine;
        let started = engine.sequence().and_then(|id| {
            let submitted = engine.set_adapter(id, adapter).and_then(|()| engine.submit(id, request));
            submitted.map(|()| id).inspect_err(|_| engine.release(id))
        });
        let id = match started {
            Ok(id) => id,
            Err(error) => return turn.end(Err(Failure::of_engine(&error))),
        };
        self.shared.metrics.queue_seconds.observe(turn.client.arrived.elapsed().as_secs_f64());
        let running = Running {
            turn,
            parser,
            logprobs,
            growth,
            progress,
            reasoning_tokens: 0,
            characters: 0,
            reasons: false,
            last_token: None,
            stopped: None,
        };
        self.running.insert(id, running);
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
            None => metrics.first_token_seconds.observe(running.turn.client.arrived.elapsed().as_secs_f64()),
        }
        metrics.generated_tokens.inc();
        let (at, ends) = (running.progress.written, self.shared.tokenizer().is_end(token));
        running.progress.written += 1;
        let mut logprob = None;
        if let Some(count) = running.logprobs.filter(|_| !ends) {
            let answer = self.engine.answer(id)?;
            let best = answer.top_logprobs[at].iter().take(count).copied().collect();
            logprob = Some(Logprob { id: token, logprob: answer.logprobs[at], best, offset: running.characters });
        }
        if let Err(failure) = running.add_token(&text, logprob) {
            running.stopped = Some(Err(failure));
        }
        Ok(())
    }

    /// Answers first, since finishing may wait for the cache on disk.
    fn end(&mut self, id: SequenceId, mut running: Running) {
        let (stop, cached_tokens) =
            self.engine.answer(id).map_or((Stop::Cancelled, 0), |it| (it.stop, it.cached_tokens));
        // After a lost piece, the rest would make a wrong text.
        if !matches!(running.stopped, Some(Err(_))) {
            let pieces = if matches!(stop, Stop::End) { running.parser.finish() } else { running.parser.cut_short() };
            if let Err(failure) = running.tell(pieces) {
                running.stopped = Some(Err(failure));
            }
        }
        let Running { turn, progress, reasoning_tokens, stopped, .. } = running;
        let reason = match (stopped, stop) {
            (Some(reason), _) => reason,
            (_, Stop::End) => Ok(Reason::End),
            (_, Stop::Length) => Ok(Reason::Length),
            (_, Stop::ContextFull) => Ok(Reason::ContextFull),
            (_, Stop::Cancelled) => {
                Err(Failure::of_engine(&self.engine.finish(id).err().unwrap_or(Error::Interrupted)))
            }
        };
        let (Progress { prompt, written: tokens, .. }, metrics) = (progress, &self.shared.metrics);
        let seconds = turn.client.arrived.elapsed().as_secs_f64();
        metrics.prompt_tokens.inc_by(prompt as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
        metrics.request_seconds.observe(seconds);
        self.shared.log(match &reason {
            Ok(_) => format!("read {prompt} tokens ({cached_tokens} cached) and wrote {tokens} in {seconds:.2} s"),
            Err(failure) if failure.status.is_server_error() => format!("error: {}", failure.message),
            Err(_) => "an answer passed the limits of its grammar, or of its memory".into(),
        });
        self.publish(true);
        turn.end(reason.map(|reason| Event::Finished(Outcome { reason, cached_tokens, tokens, reasoning_tokens })));
        self.release(id);
    }

    /// What it has computed stays in the cache.
    fn release(&mut self, id: SequenceId) {
        self.engine.finish(id).ok();
        self.engine.release(id);
    }

    fn fail_running(&mut self, failure: &Failure) {
        for (id, running) in std::mem::take(&mut self.running) {
            running.turn.end(Err(failure.clone()));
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
        (snapshot.waiting, snapshot.asleep) = (self.queue.waiting(), self.engine.is_asleep());
    }
}

impl Running {
    fn add_token(&mut self, text: &str, logprob: Option<Logprob>) -> Read<()> {
        let tokens = self.progress.written;
        self.turn.hold(self.growth.bytes(tokens, text.len()) - self.growth.bytes(tokens - 1, 0))?;
        logprob.into_iter().try_for_each(|logprob| self.turn.tell(Event::Logprob(logprob)))?;
        self.characters += text.chars().count();
        let pieces = self.parser.push(text);
        self.tell(pieces)?;
        self.reasoning_tokens += usize::from(self.reasons);
        Ok(())
    }

    fn tell(&mut self, pieces: Vec<Piece>) -> Read<()> {
        for piece in pieces {
            self.reasons = matches!(piece, Piece::Reasoning(_));
            match piece {
                Piece::Stop(at) => self.stopped = Some(Ok(at.map_or(Reason::End, Reason::StopString))),
                piece => self.turn.tell(Event::Piece(piece))?,
            }
        }
        Ok(())
    }
}
