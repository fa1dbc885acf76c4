//! OpenAI's and Anthropic's HTTP APIs over an outcore [`Engine`].
//!
//! A request passes `access` and `admission`, and in `preprocessing` its module in `api` turns it into a
//! `GenerationRequest`. Its choices wait in the `queue`, and the `worker` runs them on the engine's own thread. The
//! worker's updates add up to a `RequestOutput`, and the same module in `api` writes that, whole or as it grows. Each
//! phase charges what it holds to its part of the `budget`.

mod access;
mod admission;
mod api;
mod budget;
mod connection_limiter;
mod connections;
mod error;
mod field;
mod footprint;
mod generation;
mod generation_request;
mod line_limits;
mod markdown;
mod metrics;
mod operations;
mod outgoing;
mod output;
mod page;
mod pool;
mod preprocessing;
mod queue;
mod routes;
mod scoring;
mod timed_writes;
mod worker;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use outcore::{Account, Bytes, ChatTemplate, Engine, Model, Sampling, Statistics, Tokenizer};
use tokio::sync::{Semaphore, oneshot};

pub use crate::api::{SavedMessages, read_messages};
use crate::budget::Budget;
use crate::error::ApiError;
use crate::metrics::{Metrics, Snapshot};
use crate::queue::QueuedRequest;
use crate::worker::Worker;

/// How long connections get for their last bytes, and how long `/health` tells of a fatal error.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// Templates and schemas are walked by recursion.
const STACK_BYTES: usize = 16 << 20;

pub struct Settings {
    /// The name that the model is listed under. A request may name any model.
    pub name: String,
    /// Without a template, only plain completions work.
    pub template: Option<ChatTemplate>,
    /// The adapter of a request whose `model` is none of the `named_adapters`. Both are indexes into
    /// [`outcore::Options::adapters`].
    pub adapter: Option<usize>,
    pub named_adapters: Vec<(String, usize)>,
    /// The defaults for what a request leaves out. Without a `seed`, each request gets a new one.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    /// The engine's [`outcore::Options::parallel`], and how many more requests may wait.
    pub parallel: usize,
    pub queue: usize,
    pub api_key: Option<String>,
    /// Other origins whose web pages may use the server. `*` is all.
    pub origins: Vec<String>,
    /// Whether an `x-anthropic-billing-header` block stays in the prompt, where it defeats the cache.
    pub keep_billing_header: bool,
    pub idle_sleep: Option<Duration>,
    /// The time between pings on a stream that has nothing to say.
    pub ping: Duration,
    /// How long requests may go on after a stop.
    pub drain: Duration,
    /// The function that is given each line of the log. No line has a user's or a model's text.
    pub log: fn(&str),
}

impl Settings {
    fn queue_permits(&self) -> usize {
        self.parallel.saturating_add(self.queue).min(Semaphore::MAX_PERMITS)
    }
}

/// Why a server ended without being asked to.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] outcore::Error),
    #[error("cannot start the server: {0}\n  check the limits on this user's threads and files")]
    Start(#[from] io::Error),
}

/// What the worker and the handlers share.
struct ServerState {
    settings: Settings,
    model: Model,
    context: usize,
    device: String,
    started: u64,
    requests: mpsc::Sender<QueuedRequest>,
    /// One permit for each request that may run or wait.
    queue_permits: Arc<Semaphore>,
    budget: Budget,
    stopping: AtomicBool,
    /// Why the engine can answer no more.
    fatal: OnceLock<ApiError>,
    snapshot: Mutex<Snapshot>,
    metrics: Metrics,
}

impl ServerState {
    fn log(&self, line: impl AsRef<str>) {
        (self.settings.log)(line.as_ref());
    }

    /// The engine reports the account for requests as full. This snapshot has what requests hold now.
    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.snapshot.lock().expect("the worker panicked").clone();
        let Statistics { accounts, bytes, .. } = &mut snapshot.statistics;
        if let Some(entry) = accounts.iter_mut().find(|entry| entry.account == Account::Requests) {
            let held = Bytes::of(self.budget.held());
            bytes.ram = bytes.ram - std::mem::replace(&mut entry.bytes, held) + held;
        }
        snapshot
    }

    fn tokenizer(&self) -> &Tokenizer {
        self.model.tokenizer().expect("it was read before the server started")
    }

    fn check_health(&self) -> Result<(), ApiError> {
        if let Some(failure) = self.fatal.get() {
            return Err(failure.clone());
        }
        if self.stopping.load(Ordering::Relaxed) { Err(ApiError::stopping()) } else { Ok(()) }
    }
}

/// Runs `engine`, which was loaded from `model`, on this thread, until `stop` says so. It then finishes the requests
/// that it has, and saves the cache. The engine should have been planned with [`outcore::RequestRam::Ample`].
pub fn serve(
    listener: TcpListener,
    model: Model,
    mut engine: Engine,
    settings: Settings,
    stop: &dyn Fn() -> bool,
) -> Result<(), Error> {
    model.tokenizer()?;
    let (requests, inbox) = mpsc::channel();
    let state = Arc::new(ServerState {
        model,
        context: engine.plan().context,
        device: engine.device(),
        started: unix_seconds(),
        requests,
        queue_permits: Arc::new(Semaphore::new(settings.queue_permits())),
        budget: Budget::of(engine.plan()),
        stopping: AtomicBool::new(false),
        fatal: OnceLock::new(),
        snapshot: Mutex::new(Snapshot::new(engine.statistics())),
        metrics: Metrics::new(),
        settings,
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(preprocessing::THREADS).thread_stack_size(STACK_BYTES);
    let runtime = runtime.thread_keep_alive(Duration::MAX).build()?;
    // Once the runtime has one thread that stays, a request never fails for want of another.
    drop(runtime.spawn_blocking(|| ()));
    connections::configure(&listener)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let (close, closed) = oneshot::channel::<()>();
    let (end, ended) = mpsc::channel();
    let http = connections::serve(listener, routes::router(state.clone()), state.budget.connections, closed);
    thread::Builder::new().name("http".into()).spawn(move || {
        runtime.block_on(http);
        end.send(())
    })?;

    let result = Worker::new(engine, &state).run(inbox, stop);
    if result.is_err() {
        thread::sleep(SHUTDOWN_GRACE);
    }
    drop(close);
    // A client that does not read is not waited for.
    ended.recv_timeout(SHUTDOWN_GRACE).ok();
    Ok(result?)
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// A name for a response or a part of one.
fn new_id() -> String {
    format!("{:016x}{:08x}", random(), random() as u32)
}
