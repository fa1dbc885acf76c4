//! The engine's thread: it starts choices as their turns come, steps them together, and sleeps when there are none.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use outcore::{Engine, Error, Piece, ReplyParser, SequenceId, Stop};

use crate::ServerState;
use crate::error::{ApiError, ApiResult};
use crate::generation_request::{Choice, ChoiceGrowth};
use crate::line_limits::{Allowed, LineLimits};
use crate::metrics::{Progress, Snapshot};
use crate::output::{ChoiceOutcome, Event, FinishReason, Logprob};
use crate::queue::{ChoiceHandle, Queue, QueuedRequest};
use crate::scoring::PromptCursor;

/// How often an idle worker looks for a stop, and a busy one takes the engine's statistics.
const TICK: Duration = Duration::from_millis(100);
/// How often the worker looks for the memory that a choice waits for, while nothing runs.
const MEMORY_POLL: Duration = Duration::from_millis(5);

struct RunningChoice {
    handle: ChoiceHandle,
    parser: ReplyParser,
    growth: ChoiceGrowth,
    line_limits: LineLimits,
    /// Set if the prompt is scored.
    prompt_cursor: Option<PromptCursor>,
    /// Whether an end token has a logprob in the reply. Clients that score an echo drop the last entry unseen.
    lists_end_token: bool,
    progress: Progress,
    reasoning_tokens: usize,
    characters: usize,
    /// Whether the choice's last piece was reasoning.
    in_reasoning: bool,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
    /// Set once the parser has ended the choice, or its reply has run out of memory.
    stopped: Option<ApiResult<FinishReason>>,
}

pub(crate) struct Worker<'a> {
    engine: Engine,
    state: &'a ServerState,
    queue: Queue,
    running: BTreeMap<SequenceId, RunningChoice>,
    published: Instant,
    /// Whether a choice has ended since the disk cache last had all that was computed.
    has_unwritten_pages: bool,
}

impl<'a> Worker<'a> {
    pub fn new(engine: Engine, state: &'a ServerState) -> Self {
        Self {
            engine,
            state,
            queue: Queue::default(),
            running: BTreeMap::new(),
            published: Instant::now(),
            has_unwritten_pages: false,
        }
    }

    /// Fails only when the engine can answer no more.
    pub fn run(mut self, inbox: Receiver<QueuedRequest>, stop: &dyn Fn() -> bool) -> Result<(), Error> {
        let ServerState { settings, queue_permits, stopping, .. } = self.state;
        let mut last_work = Instant::now();
        let mut stopped = None;
        let total_permits = settings.queue_permits();
        let result = loop {
            if stopped.is_none() && stop() {
                stopping.store(true, Ordering::Relaxed);
                stopped = Some(Instant::now());
                self.state.log(format!(
                    "stopping, with {} requests to finish",
                    total_permits - queue_permits.available_permits()
                ));
            }
            if stopped.is_some_and(|since| {
                queue_permits.available_permits() == total_permits || since.elapsed() > settings.drain
            }) {
                break Ok(());
            }
            if self.has_unwritten_pages && self.running.is_empty() {
                self.write_pages_until_a_request(&inbox);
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
            self.engine.take_notices().iter().for_each(|notice| self.state.log(format!("note: {notice}")));
            match done {
                Err(error) if error.is_fatal() => break Err(error),
                Err(error) => {
                    self.state.log(format!("error: {error}"));
                    self.fail_running(&ApiError::of_engine(&error));
                    last_work = Instant::now();
                }
                Ok(()) => {}
            }
            self.publish(false);
            self.state.budget.trim_if_due();
        };
        let failure = match &result {
            Ok(()) => ApiError::stopping(),
            Err(error) => self.state.fatal.get_or_init(|| ApiError::of_engine(error)).clone(),
        };
        self.fail_running(&failure);
        self.queue.extend(inbox.try_iter());
        self.queue.fail_all(&failure);
        result
    }

    /// What is left when a request comes is written beside its steps.
    fn write_pages_until_a_request(&mut self, inbox: &Receiver<QueuedRequest>) {
        self.engine.flush_cache_while(&mut || {
            self.queue.extend(inbox.try_iter());
            self.queue.is_empty()
        });
        self.has_unwritten_pages = !self.queue.is_empty();
    }

    fn sleep(&mut self) -> Result<(), Error> {
        if !self.engine.is_asleep() {
            self.engine.sleep()?;
            self.publish(true);
            self.state.log("asleep");
        }
        Ok(())
    }

    fn work(&mut self) -> Result<(), Error> {
        let metrics = &self.state.metrics;
        let left = self.take(|_, _, it| it.handle.client_has_left());
        metrics.cancelled.inc_by((self.queue.drop_abandoned() + left.len()) as u64);
        left.into_iter().for_each(|(id, _)| self.release(id));

        if self.engine.is_asleep() && !self.queue.is_empty() {
            let started = Instant::now();
            if let Err(error) = self.engine.wake(None) {
                // Another worker may have the memory, and this one may have it later. Of a fatal error, no client
                // hears before `/health` tells of it too.
                if !error.is_fatal() {
                    self.queue.fail_all(&ApiError::unavailable(format_args!("the model cannot wake: {error}")));
                }
                return Err(error);
            }
            metrics.wake_seconds.observe(started.elapsed().as_secs_f64());
            self.state.log(format!("awake after {:.2} s", started.elapsed().as_secs_f64()));
            self.publish(false);
        }
        while self.running.len() < self.state.settings.parallel
            && let Some((handle, choice)) = self.queue.next_choice(!self.running.is_empty())
        {
            self.start(handle, choice);
        }
        if self.running.is_empty() {
            if !self.queue.is_empty() {
                std::thread::sleep(MEMORY_POLL);
            }
            return Ok(());
        }
        self.publish(false);
        for (id, event) in self.engine.step()? {
            self.handle_event(id, event)?;
        }
        let ended = self.take(|engine, id, it| it.stopped.is_some() || !engine.is_running(id));
        ended.into_iter().for_each(|(id, running)| self.end(id, running));
        Ok(())
    }

    fn take(&mut self, which: fn(&Engine, SequenceId, &RunningChoice) -> bool) -> Vec<(SequenceId, RunningChoice)> {
        let ids: Vec<_> =
            self.running.iter().filter(|&(&id, it)| which(&self.engine, id, it)).map(|it| *it.0).collect();
        ids.iter().filter_map(|id| self.running.remove_entry(id)).collect()
    }

    fn start(&mut self, handle: ChoiceHandle, choice: Choice) {
        let Choice { request, parser, adapter, growth, line_limits, echo_characters } = choice;
        let characters = echo_characters.unwrap_or(0);
        let prompt_cursor =
            request.prompt_logprobs.map(|_| PromptCursor::new(&request.prompt, characters, self.state.tokenizer()));
        let progress = Progress { prompt: request.prompt.len(), prefilled: 0, generated: 0 };
        let engine = &mut self.engine;
        let started = engine.sequence().and_then(|id| {
            let submitted = engine.set_adapter(id, adapter).and_then(|()| engine.submit(id, request));
            submitted.map(|()| id).inspect_err(|_| engine.release(id))
        });
        let id = match started {
            Ok(id) => id,
            Err(error) => return handle.end(Err(ApiError::of_engine(&error))),
        };
        self.state.metrics.queue_seconds.observe(handle.client.arrived.elapsed().as_secs_f64());
        let running = RunningChoice {
            handle,
            parser,
            growth,
            line_limits,
            prompt_cursor,
            lists_end_token: echo_characters.is_some(),
            progress,
            reasoning_tokens: 0,
            characters,
            in_reasoning: false,
            first_token: None,
            last_token: None,
            stopped: None,
        };
        self.running.insert(id, running);
    }

    fn handle_event(&mut self, id: SequenceId, event: outcore::Event) -> Result<(), Error> {
        let Some(running) = self.running.get_mut(&id).filter(|it| it.stopped.is_none()) else { return Ok(()) };
        let (token, text) = match event {
            outcore::Event::Prefill { done, .. } => {
                running.progress.prefilled = done;
                if let Some(cursor) = &mut running.prompt_cursor {
                    let ids = self.engine.tokens(id)?;
                    let scores = &self.engine.answer(id)?.prompt_logprobs;
                    let mut new = std::iter::from_fn(|| cursor.advance(ids, scores, self.state.tokenizer()));
                    let sent = new.try_for_each(|logprob| running.handle.emit(Event::PromptLogprob(logprob)));
                    running.stopped = sent.err().map(Err);
                }
                return Ok(());
            }
            outcore::Event::Token { id, text } => (id, text),
        };
        let metrics = &self.state.metrics;
        match running.last_token.replace(Instant::now()) {
            Some(last) => metrics.token_seconds.observe(last.elapsed().as_secs_f64()),
            None => metrics.first_token_seconds.observe(running.handle.client.arrived.elapsed().as_secs_f64()),
        }
        metrics.generated_tokens.inc();
        let at = running.progress.generated;
        let answer = self.engine.answer(id)?;
        let ends = answer.stop == Stop::End && at + 1 == answer.tokens.len();
        running.progress.generated += 1;
        let mut logprob = None;
        if let Some(count) = running.growth.logprobs.filter(|_| !ends || running.lists_end_token) {
            let top = answer.top_logprobs[at].iter().take(count).copied().collect();
            logprob =
                Some(Logprob { id: token, logprob: answer.logprobs[at], rank: None, top, offset: running.characters });
        }
        if let Err(failure) = running.add_token(&text, logprob) {
            running.stopped = Some(Err(failure));
        }
        Ok(())
    }

    /// Sends the choice's last update before it releases the sequence, since that may wait for the disk.
    fn end(&mut self, id: SequenceId, mut running: RunningChoice) {
        let generation = self.engine.answer(id).ok();
        let stop = generation.map_or(Stop::Cancelled, |it| it.stop);
        let cached_tokens = generation.map_or(0, |it| it.cached_tokens);
        let prefill_time = generation.map_or(Duration::ZERO, |it| it.prefill_time);
        let decode_time = generation.map_or(Duration::ZERO, |it| it.decode_time);
        // After a lost piece, the rest would make a wrong text.
        if !matches!(running.stopped, Some(Err(_))) {
            let pieces = if matches!(stop, Stop::End) { running.parser.finish() } else { running.parser.cut_short() };
            if let Err(failure) = running.emit(pieces) {
                running.stopped = Some(Err(failure));
            }
        }
        let RunningChoice { handle, progress, reasoning_tokens, stopped, .. } = running;
        let reason = match (stopped, stop) {
            (Some(reason), _) => reason,
            (_, Stop::End) => Ok(FinishReason::End),
            (_, Stop::Length) => Ok(FinishReason::Length),
            (_, Stop::ContextFull) => Ok(FinishReason::ContextFull),
            (_, Stop::Cancelled) => {
                Err(ApiError::of_engine(&self.engine.finish(id).err().unwrap_or(Error::Interrupted)))
            }
        };
        let Progress { prompt, generated: tokens, .. } = progress;
        let metrics = &self.state.metrics;
        let seconds = handle.client.arrived.elapsed().as_secs_f64();
        metrics.prompt_tokens.inc_by(prompt as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
        metrics.request_seconds.observe(seconds);
        self.state.log(match &reason {
            Ok(_) => format!("read {prompt} tokens ({cached_tokens} cached) and wrote {tokens} in {seconds:.2} s"),
            Err(failure) if failure.status.is_server_error() => format!("error: {}", failure.message),
            Err(_) => "an answer passed the limits of its grammar, or of its memory".into(),
        });
        self.publish(true);
        let outcome =
            |reason| ChoiceOutcome { reason, prefill_time, decode_time, cached_tokens, tokens, reasoning_tokens };
        handle.end(reason.map(outcome).map(Event::Finished));
        self.release(id);
    }

    /// Frees a sequence. What it has computed stays in the cache.
    fn release(&mut self, id: SequenceId) {
        self.engine.release(id);
        self.has_unwritten_pages = true;
    }

    fn fail_running(&mut self, failure: &ApiError) {
        for (id, running) in std::mem::take(&mut self.running) {
            running.handle.end(Err(failure.clone()));
            self.release(id);
        }
    }

    fn publish(&mut self, at_once: bool) {
        let statistics = (at_once || self.published.elapsed() >= TICK).then(|| self.engine.statistics());
        let mut snapshot = self.state.snapshot.lock().expect("a handler panicked");
        if let Some(statistics) = statistics {
            *snapshot = Snapshot::new(statistics);
            self.published = Instant::now();
        }
        snapshot.running = self.running.values().map(|it| it.progress).collect();
        snapshot.waiting = self.queue.waiting();
        snapshot.asleep = self.engine.is_asleep();
    }
}

impl RunningChoice {
    fn add_token(&mut self, text: &str, logprob: Option<Logprob>) -> ApiResult<()> {
        let tokens = self.progress.generated;
        self.handle.hold(self.growth.bytes(tokens, text.len()) - self.growth.bytes(tokens - 1, 0))?;
        logprob.into_iter().try_for_each(|logprob| self.handle.emit(Event::Logprob(logprob)))?;
        self.characters += text.chars().count();
        let elapsed = self.first_token.get_or_insert_with(Instant::now).elapsed();
        let Allowed { text, is_last } = self.line_limits.push(text, elapsed);
        self.stopped = is_last.then_some(Ok(FinishReason::Length));
        let pieces = self.parser.push(text);
        self.emit(pieces)?;
        self.reasoning_tokens += usize::from(self.in_reasoning);
        Ok(())
    }

    fn emit(&mut self, pieces: Vec<Piece>) -> ApiResult<()> {
        for piece in pieces {
            self.in_reasoning = matches!(piece, Piece::Reasoning(_));
            match piece {
                Piece::Stop(at) => self.stopped = Some(Ok(at.map_or(FinishReason::End, FinishReason::StopString))),
                piece => self.handle.emit(Event::Piece(piece))?,
            }
        }
        Ok(())
    }
}
