//! Text on its way to a client. Logprobs take a hundred times their memory as JSON values, so a response has a mark in
//! place of each list of them, and the list is written a chunk at a time as the client reads.

use std::fmt::Write;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use serde_json::Value;

use crate::admission::Seat;
use crate::answer::{Answer, Logprob};
use crate::error::{Failure, Need};
use crate::field::Read;
use crate::new_id;
use crate::pool::{Account, Charge};

/// A chunk ends once it is this long.
pub(crate) const CHUNK_BYTES: usize = 8 << 10;

/// Writes one entry of a list.
pub(crate) type Entry = fn(&Answer, &Logprob) -> Value;

/// The lists of an answer that have a mark, and have yet to be written.
pub(crate) struct Deferred {
    /// What each mark starts with. It is random and never sent, so no text can pass for a mark.
    secret: String,
    lists: Mutex<Vec<List>>,
}

struct List {
    logprobs: Vec<Arc<Logprob>>,
    entry: Entry,
}

impl Deferred {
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
    /// How a mark starts, with the quote that opens its string.
    mark: String,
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
    /// Takes over the lists that `text` has marks for.
    pub fn new(mut text: String, answer: &Answer, account: &Account) -> Read<Self> {
        text.shrink_to_fit();
        let charge = account.charge(text.len()).map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))?;
        let lists = std::mem::take(&mut *answer.deferred.lists.lock().expect("a writer panicked"));
        Ok(Self { text, sent: 0, mark: format!("\"{}", answer.deferred.secret), lists, cursor: None, _charge: charge })
    }

    /// Its length, unless it has lists.
    pub fn length(&self) -> Option<usize> {
        self.lists.is_empty().then_some(self.text.len())
    }

    pub fn next_chunk(&mut self, answer: &Answer) -> Option<String> {
        let mut chunk = String::new();
        while chunk.len() < CHUNK_BYTES && (self.cursor.is_some() || self.sent < self.text.len()) {
            match self.cursor.take() {
                Some(cursor) => self.write_entry(cursor, answer, &mut chunk),
                None => self.write_text(&mut chunk),
            }
        }
        Some(chunk).filter(|chunk| !chunk.is_empty())
    }

    /// Writes up to a chunk of text, or opens the list whose mark comes next.
    fn write_text(&mut self, chunk: &mut String) {
        let rest = &self.text[self.sent..];
        if let Some((number, after)) = rest.strip_prefix(&self.mark).and_then(|rest| rest.split_once('"')) {
            self.cursor = Some(Cursor { list: number.parse().expect("a mark ends with its list's index"), entry: 0 });
            self.sent = self.text.len() - after.len();
            return chunk.push('[');
        }
        let next_mark = start_of(rest, CHUNK_BYTES + self.mark.len() + size_of::<char>()).find(&self.mark);
        let end = next_mark.unwrap_or(start_of(rest, CHUNK_BYTES).len());
        *chunk += &rest[..end];
        self.sent += end;
    }

    fn write_entry(&mut self, cursor: Cursor, answer: &Answer, chunk: &mut String) {
        let list = &self.lists[cursor.list];
        let Some(logprob) = list.logprobs.get(cursor.entry) else { return chunk.push(']') };
        let separator = if cursor.entry == 0 { "" } else { "," };
        write!(chunk, "{separator}{}", (list.entry)(answer, logprob)).expect("a string takes all that is written");
        self.cursor = Some(Cursor { entry: cursor.entry + 1, ..cursor });
    }
}

/// The JSON that a route which needs no engine answers with.
pub(crate) struct Computed {
    pub chunks: Box<dyn Iterator<Item = String> + Send>,
    /// What the chunks are made from.
    pub held_bytes: usize,
    pub length: Option<usize>,
}

impl From<Value> for Computed {
    fn from(value: Value) -> Self {
        let text = value.to_string();
        let (held_bytes, length, mut sent) = (text.capacity(), Some(text.len()), 0);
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

/// A chunk that keeps its connection's seat until it has been written.
pub(crate) fn seated(text: String, seat: &Arc<Seat>) -> Bytes {
    struct Seated {
        text: String,
        _seat: Arc<Seat>,
    }

    impl AsRef<[u8]> for Seated {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }

    Bytes::from_owner(Seated { text, _seat: seat.clone() })
}
