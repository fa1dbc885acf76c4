//! The two threads on which bodies become prompts, each with a fixed amount of working memory.
//!
//! A request starts in the small lane, and starts again in the large one if it outgrows that. So heavy requests wait
//! only for each other, in their order, and nobody holds memory while waiting for more.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use axum::http::StatusCode;
use outcore::{HeapTrimmer, TextError, Tokenizer};
use tokio::sync::Mutex;

use crate::error::{Failure, Need};
use crate::field::{self, Field, Read};
use crate::footprint::{Footprint, escaped_length};
use crate::pool::Shortage;
use crate::{Shared, admission};

pub(crate) const THREADS: usize = 2;
/// The small lane has one part in this many of the working memory, up to what is prepared in a few milliseconds.
const SMALL_SHARE: usize = 6;
const SMALL_MOST: usize = 8 << 20;
/// A reader copies what it keeps, and a response repeats some of it.
const READ_COPIES: usize = 2;
/// Decoded text grows in a string, is copied to a value, and grows again as JSON.
const DECODED_COPIES: usize = 5;

pub(crate) struct Lanes([Lane; THREADS]);

struct Lane {
    bytes: usize,
    turn: Arc<Mutex<()>>,
}

impl Lanes {
    pub fn new(bytes: usize) -> Self {
        let small = (bytes / SMALL_SHARE).min(SMALL_MOST);
        Self([small, bytes - small].map(|bytes| Lane { bytes, turn: Arc::default() }))
    }
}

/// A lane's working memory, as one request uses it up. Each stage takes its most before it starts.
pub(crate) struct Allowance {
    bytes: usize,
    taken: Cell<usize>,
    /// It ends when the client leaves.
    client: Weak<()>,
}

impl Allowance {
    pub fn take(&self, bytes: usize) -> Read<()> {
        if self.client.strong_count() == 0 {
            return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the client has left"));
        }
        self.taken.set(self.taken.get().saturating_add(bytes));
        if self.taken.get() <= self.bytes { Ok(()) } else { Err(self.exceeded()) }
    }

    /// For a stage that keeps to a limit by itself.
    pub fn left(&self) -> usize {
        self.bytes.saturating_sub(self.taken.get())
    }

    /// For an error of such a stage, which the field `param` has caused.
    pub fn failure(&self, param: &str, error: TextError) -> Failure {
        match error {
            TextError::Memory { needed } => {
                self.taken.set(self.taken.get().saturating_add(needed).max(self.bytes + 1));
                self.exceeded()
            }
            error => Failure::of_input(param, error),
        }
    }

    /// The text of `ids`, which may be a hundred times as large as they are, with room to write it as JSON.
    pub fn decode(&self, tokenizer: &Tokenizer, ids: &[u32]) -> Read<String> {
        let length = |&id: &u32| escaped_length(&String::from_utf8_lossy(tokenizer.bytes(id)));
        self.take(DECODED_COPIES * ids.iter().map(length).sum::<usize>())?;
        Ok(tokenizer.decode(ids))
    }

    fn exceeded(&self) -> Failure {
        Failure::of_shortage(Need::Reading, Shortage::TooLarge { needed: self.taken.get(), most: self.bytes })
    }
}

/// Parses a request's body and gives it to `work`, which may therefore run twice.
pub(crate) async fn prepare<T: Send + 'static>(
    shared: &Arc<Shared>,
    body: admission::Body,
    work: impl Fn(&Field, &Arc<Shared>, &Allowance) -> Read<T> + Send + Sync + 'static,
) -> Read<T> {
    let [small, large] = &shared.budget.lanes.0;
    let fits_small = (1 + READ_COPIES) * body.bytes.len() < small.bytes;
    let (job, client) = (Arc::new((body, work)), Arc::new(()));
    let run_in = async |lane: &Lane| {
        let turn = lane.turn.clone().lock_owned().await;
        let allowance = Allowance { bytes: lane.bytes, taken: Cell::new(0), client: Arc::downgrade(&client) };
        let (job, shared, heavy) = (job.clone(), shared.clone(), small.bytes);
        let run = move || {
            let (body, work) = &*job;
            let result = read(&body.bytes, &shared, &allowance, |body| work(body, &shared, &allowance));
            drop((allowance.taken.get() > heavy).then(|| HeapTrimmer));
            drop(turn);
            (result, allowance.taken.get() > allowance.bytes)
        };
        let panicked = Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be read; report this");
        tokio::task::spawn_blocking(run).await.map_err(|_| panicked)
    };
    if fits_small && let (result, false) = run_in(small).await? {
        return result;
    }
    run_in(large).await?.0
}

fn read<T>(body: &[u8], shared: &Shared, allowance: &Allowance, work: impl FnOnce(&Field) -> Read<T>) -> Read<T> {
    field::check_values(body, shared.context)?;
    allowance.take(Footprint::of_unparsed(body).bytes())?;
    let json = field::parse(body)?;
    allowance.take(READ_COPIES * Footprint::of_reading(&json).bytes())?;
    work(&Field::body(&json)?)
}
