//! The two threads on which bodies become prompts, each with a fixed amount of working memory.
//!
//! A request starts in the small lane, and starts again in the large one if it outgrows that. So heavy requests wait
//! only for each other, in their order, and nobody holds memory while waiting for more.

use std::cell::Cell;
use std::sync::{Arc, OnceLock, Weak};

use axum::http::StatusCode;
use outcore::{HeapTrimmer, TextError, Tokenizer};
use tokio::sync::Mutex;

use crate::error::{ApiError, ApiResult, MemoryUse};
use crate::field::{self, Field};
use crate::footprint::{Footprint, JsonScan, escaped_length};
use crate::pool::Shortage;
use crate::{ServerState, admission};

pub(crate) const THREADS: usize = 2;
/// The small lane has one part in this many of the working memory, up to what is preprocessed in a few milliseconds.
const SMALL_SHARE: usize = 6;
const MAX_SMALL_BYTES: usize = 8 << 20;
/// A reader copies what it keeps, and a response repeats some of it.
const READ_COPIES: usize = 2;
/// Decoded text grows in a string, is copied to a value, and grows again as JSON.
const DECODED_COPIES: usize = 5;
/// The most JSON values in a body, beside an id for each position of the context. A value takes about a hundred bytes
/// once it is parsed, however short it is.
const MAX_VALUES: usize = 1 << 18;

pub(crate) struct Lanes {
    small: Lane,
    large: Lane,
}

struct Lane {
    bytes: usize,
    lock: Arc<Mutex<()>>,
}

impl Lanes {
    pub fn new(bytes: usize) -> Self {
        let small = (bytes / SMALL_SHARE).min(MAX_SMALL_BYTES);
        let lane = |bytes| Lane { bytes, lock: Arc::default() };
        Self { small: lane(small), large: lane(bytes - small) }
    }
}

/// A lane's working memory, as one request uses it up. Each step takes its peak before it starts.
pub(crate) struct ScratchBudget {
    bytes: usize,
    taken: Cell<usize>,
    /// The last strong reference is dropped when the client leaves.
    client: Weak<()>,
    /// Whether a request that exceeds this budget is refused, and not tried again in the large lane.
    pub is_final: bool,
}

impl ScratchBudget {
    pub fn take(&self, bytes: usize) -> ApiResult<()> {
        if self.client.strong_count() == 0 {
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the client has left"));
        }
        self.taken.set(self.taken.get().saturating_add(bytes));
        if self.taken.get() <= self.bytes { Ok(()) } else { Err(self.exceeded()) }
    }

    /// The bytes that remain, for a step that keeps to a limit by itself.
    pub fn left(&self) -> usize {
        self.bytes.saturating_sub(self.taken.get())
    }

    /// Converts an error of such a step, which the field `param` has caused.
    pub fn failure(&self, param: &str, error: TextError) -> ApiError {
        match error {
            TextError::Memory { needed } => {
                self.taken.set(self.taken.get().saturating_add(needed).max(self.bytes + 1));
                self.exceeded()
            }
            error => ApiError::of_input(param, error),
        }
    }

    /// The text of `ids`, which may be a hundred times as large as they are, with room to write it as JSON.
    pub fn decode(&self, tokenizer: &Tokenizer, ids: &[u32]) -> ApiResult<String> {
        let length = |&id: &u32| escaped_length(&String::from_utf8_lossy(tokenizer.bytes(id)));
        self.take(DECODED_COPIES * ids.iter().map(length).sum::<usize>())?;
        Ok(tokenizer.decode(ids))
    }

    fn exceeded(&self) -> ApiError {
        ApiError::of_shortage(
            MemoryUse::Preprocessing,
            Shortage::TooLarge { needed: self.taken.get(), limit: self.bytes },
        )
    }
}

/// What a request's attempts in the two lanes share.
struct Job<W> {
    body: admission::Body,
    /// The scan of the body, which the first attempt makes.
    scan: OnceLock<JsonScan>,
    work: W,
}

/// How an attempt in one lane has ended.
struct Attempt<T> {
    result: ApiResult<T>,
    outgrew_lane: bool,
}

/// Parses a request's body and gives it to `work`, which may therefore run twice.
pub(crate) async fn preprocess<T: Send + 'static>(
    state: &Arc<ServerState>,
    body: admission::Body,
    work: impl Fn(&Field, &Arc<ServerState>, &ScratchBudget) -> ApiResult<T> + Send + Sync + 'static,
) -> ApiResult<T> {
    let Lanes { small, large } = &state.budget.lanes;
    let fits_small = (1 + READ_COPIES) * body.bytes.len() < small.bytes;
    let job = Arc::new(Job { body, scan: OnceLock::new(), work });
    let client = Arc::new(());
    let run_in = async |lane: &Lane, is_final: bool| {
        let lock = lane.lock.clone().lock_owned().await;
        let scratch =
            ScratchBudget { bytes: lane.bytes, taken: Cell::new(0), client: Arc::downgrade(&client), is_final };
        let job = job.clone();
        let state = state.clone();
        let trim_threshold = small.bytes;
        let run = move || {
            let Job { body, scan, work } = &*job;
            let scan = scan.get_or_init(|| JsonScan::of(&body.bytes));
            let result = read(&body.bytes, scan, &state, &scratch, |body| work(body, &state, &scratch));
            drop((scratch.taken.get() > trim_threshold).then(|| HeapTrimmer));
            drop(lock);
            Attempt { result, outgrew_lane: scratch.taken.get() > scratch.bytes }
        };
        let panicked = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be read; report this");
        tokio::task::spawn_blocking(run).await.map_err(|_| panicked)
    };
    if fits_small && let Attempt { result, outgrew_lane: false } = run_in(small, false).await? {
        return result;
    }
    run_in(large, true).await?.result
}

fn read<T>(
    body: &[u8],
    scan: &JsonScan,
    state: &ServerState,
    scratch: &ScratchBudget,
    work: impl FnOnce(&Field) -> ApiResult<T>,
) -> ApiResult<T> {
    let max_values = MAX_VALUES + state.context;
    if scan.values > max_values {
        return Err(ApiError::invalid("body", format_args!("it has over {max_values} values; send less")));
    }
    scratch.take(scan.footprint.bytes())?;
    let json = field::parse(body)?;
    scratch.take(READ_COPIES * Footprint::of_reading(&json).bytes())?;
    work(&Field::body(&json)?)
}
