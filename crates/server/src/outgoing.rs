//! Text on its way to a client. Logprobs take a hundred times their memory as JSON values, so a response has a
//! placeholder in place of each list of them, and the list is written a chunk at a time as the client reads.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::task::yield_now;

use crate::admission::ConnectionGuard;
use crate::error::{ApiResult, MemoryUse};
use crate::new_id;
use crate::output::{Logprob, RequestOutput};
use crate::pool::{Charge, PoolAccount};

/// A chunk ends once it is this long.
pub(crate) const CHUNK_BYTES: usize = 8 << 10;

/// Writes one entry of a list.
pub(crate) type Entry = fn(&RequestOutput, &Logprob) -> Value;

/// The lists of a request's output that have a placeholder, and have yet to be written.
pub(crate) struct DeferredLogprobs {
    /// What each placeholder starts with. It is random and never sent, so no text can pass for a placeholder.
    secret: String,
    lists: Mutex<Vec<List>>,
}

struct List {
    logprobs: Vec<Arc<Logprob>>,
    entry: Entry,
}

impl DeferredLogprobs {
    pub fn new() -> Self {
        Self { secret: new_id(), lists: Mutex::default() }
    }

    /// A value that goes out as the list of an `entry` for each of `logprobs`.
    pub fn list(&self, logprobs: &[Arc<Logprob>], entry: Entry) -> Value {
        if logprobs.is_empty() {
            return Value::Array(Vec::new());
        }
        let mut lists = self.lists.lock().expect("a writer panicked");
        lists.push(List { logprobs: logprobs.into(), entry });
        format!("{}{}", self.secret, lists.len() - 1).into()
    }
}

/// A response, or some events of a stream.
pub(crate) struct Outgoing {
    text: String,
    sent: usize,
    /// How a placeholder starts, with the quote that opens its string.
    placeholder: String,
    lists: Vec<List>,
    /// Where the list that is being written goes on.
    cursor: Option<Cursor>,
    _charge: Charge,
}

#[derive(Clone, Copy)]
struct Cursor {
    list: usize,
    entry: usize,
}

impl Outgoing {
    /// Takes over the lists that `text` has placeholders for.
    pub fn new(mut text: String, output: &RequestOutput, account: &PoolAccount) -> ApiResult<Self> {
        text.shrink_to_fit();
        let charge = account.charge(text.len()).map_err(MemoryUse::Reply.error())?;
        let lists = std::mem::take(&mut *output.deferred.lists.lock().expect("a writer panicked"));
        Ok(Self {
            text,
            sent: 0,
            placeholder: format!("\"{}", output.deferred.secret),
            lists,
            cursor: None,
            _charge: charge,
        })
    }

    /// The length in bytes, unless deferred lists leave it unknown.
    pub fn length(&self) -> Option<usize> {
        self.lists.is_empty().then_some(self.text.len())
    }

    pub fn next_chunk(&mut self, output: &RequestOutput) -> Option<String> {
        let mut chunk = String::new();
        while chunk.len() < CHUNK_BYTES && (self.cursor.is_some() || self.sent < self.text.len()) {
            match self.cursor.take() {
                Some(cursor) => self.write_entry(cursor, output, &mut chunk),
                None => self.write_text(&mut chunk),
            }
        }
        Some(chunk).filter(|chunk| !chunk.is_empty())
    }

    /// Writes up to a chunk of text, or opens the list whose placeholder comes next.
    fn write_text(&mut self, chunk: &mut String) {
        let rest = &self.text[self.sent..];
        if let Some((number, after)) = rest.strip_prefix(&self.placeholder).and_then(|rest| rest.split_once('"')) {
            self.cursor = Some(Cursor { list: number.parse().expect("a mark ends with its list's index"), entry: 0 });
            self.sent = self.text.len() - after.len();
            return chunk.push('[');
        }
        let next_placeholder =
            start_of(rest, CHUNK_BYTES + self.placeholder.len() + size_of::<char>()).find(&self.placeholder);
        let end = next_placeholder.unwrap_or(start_of(rest, CHUNK_BYTES).len());
        *chunk += &rest[..end];
        self.sent += end;
    }

    fn write_entry(&mut self, cursor: Cursor, output: &RequestOutput, chunk: &mut String) {
        let list = &self.lists[cursor.list];
        let Some(logprob) = list.logprobs.get(cursor.entry) else { return chunk.push(']') };
        let separator = if cursor.entry == 0 { "" } else { "," };
        write!(chunk, "{separator}{}", (list.entry)(output, logprob)).expect("a string takes all that is written");
        self.cursor = Some(Cursor { entry: cursor.entry + 1, ..cursor });
    }
}

/// The JSON that a route which needs no engine answers with.
pub(crate) struct JsonBody {
    pub chunks: Box<dyn Iterator<Item = String> + Send>,
    /// The bytes of the data that the chunks are made from.
    pub held_bytes: usize,
    pub length: Option<usize>,
}

impl From<Value> for JsonBody {
    fn from(value: Value) -> Self {
        Self::of_text(value.to_string())
    }
}

impl JsonBody {
    /// A body from JSON that has been written already.
    pub fn of_text(text: String) -> Self {
        let held_bytes = text.capacity();
        let length = Some(text.len());
        let mut sent = 0;
        let chunks = std::iter::from_fn(move || {
            let chunk = start_of(&text[sent..], CHUNK_BYTES);
            sent += chunk.len();
            (!chunk.is_empty()).then(|| chunk.into())
        });
        Self { chunks: Box::new(chunks), held_bytes, length }
    }
}

/// The first so many `bytes` of `text`, and the rest of a character that they end in.
fn start_of(text: &str, bytes: usize) -> &str {
    (bytes..text.len()).find_map(|end| text.get(..end)).unwrap_or(text)
}

/// A JSON response whose `chunks` are made as the client reads them. The iterator lives as long as the body does.
pub(crate) fn chunked_json(
    chunks: impl Iterator<Item = String> + Send + 'static,
    length: Option<usize>,
    connection_guard: Arc<ConnectionGuard>,
) -> Response {
    let chunks = stream::iter(chunks).then(move |text| {
        let chunk = guarded_chunk(text, &connection_guard);
        async {
            // A client that reads quickly would otherwise keep the thread from `/health`.
            yield_now().await;
            Ok::<_, Infallible>(chunk)
        }
    });
    let length = length.map(|length| [(header::CONTENT_LENGTH, length)]);
    ([(header::CONTENT_TYPE, "application/json")], length, Body::from_stream(chunks)).into_response()
}

/// A chunk that keeps its connection open and charged until it has been written.
pub(crate) fn guarded_chunk(text: String, connection_guard: &Arc<ConnectionGuard>) -> Bytes {
    struct GuardedChunk {
        text: String,
        _connection_guard: Arc<ConnectionGuard>,
    }

    impl AsRef<[u8]> for GuardedChunk {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }

    Bytes::from_owner(GuardedChunk { text, _connection_guard: connection_guard.clone() })
}
