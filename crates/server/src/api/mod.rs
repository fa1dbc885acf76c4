//! Each API as a translation: its request to an [`Order`], and an [`Answer`] to its response or its stream.

mod chat;
mod completions;
mod history;
mod items;
mod messages;
mod parts;
mod reading;
mod responses;
mod thinking;
mod tools;
mod unread;

use std::sync::Arc;

use serde_json::{Value, json};

pub(crate) use self::chat::{Chat, apply_template};
pub(crate) use self::completions::Completions;
pub use self::history::{SavedMessages, read_messages};
pub(crate) use self::messages::{Messages, count_tokens};
pub(crate) use self::reading::token_ids;
pub(crate) use self::responses::Responses;
pub(crate) use self::unread::refuse_unless;
use crate::Shared;
use crate::answer::{Answer, Change, Logprob};
use crate::error::{Failure, Shape};
use crate::field::{Field, Read};
use crate::order::Order;

/// A value of this type holds what its response needs to know of its request.
pub(crate) trait Api: Sized + Send + Sync + 'static {
    const SHAPE: Shape = Shape::OpenAi;
    /// Whether a stream's last events have the logprobs that it has sent before.
    const REPEATS_LOGPROBS: bool = false;

    /// Reads the fields that this API uses.
    fn read_own(body: &Field, shared: &Shared) -> Read<(Self, Order)>;

    /// Reads a request, and refuses it if a field that would change its answer is left unread.
    fn read(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        let read = Self::read_own(body, shared)?;
        unread::judge(body, shared)?;
        Ok(read)
    }

    fn shows_reasoning(&self) -> bool {
        true
    }

    /// What it keeps of its request.
    fn held_bytes(&self) -> usize {
        0
    }

    /// How much of its request a response repeats.
    fn echoed_bytes(&self) -> usize {
        0
    }

    fn whole(&self, answer: &Answer) -> Value;

    /// Opens a stream, before the request has started.
    fn start(&self, answer: &Answer, out: &mut Frames);

    fn change(&self, answer: &Answer, choice: usize, change: Change, out: &mut Frames);

    /// After every choice has finished.
    fn end(&self, answer: &Answer, out: &mut Frames);

    fn fail(&self, _: &Answer, failure: &Failure, out: &mut Frames) {
        out.data(failure.body(Self::SHAPE));
    }

    fn ping(&self, out: &mut Frames) {
        out.text += ": ping\n\n";
    }
}

/// Server-sent events that have yet to go out.
#[derive(Default)]
pub(crate) struct Frames {
    text: String,
    /// Of all so far.
    count: usize,
}

impl Frames {
    fn data(&mut self, data: impl std::fmt::Display) {
        self.text += &format!("data: {data}\n\n");
        self.count += 1;
    }

    /// An event whose data says its `type` again.
    fn named(&mut self, name: &str, fields: Value) {
        self.text += &format!("event: {name}\n");
        self.data(merged(json!({"type": name}), fields));
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// As chat completions and responses list them.
fn logprobs(answer: &Answer, logprobs: &[Arc<Logprob>]) -> Value {
    answer.deferred.list(logprobs, |answer, Logprob { id, logprob, best, .. }| {
        let entry = |&(id, logprob): &(u32, f32)| {
            let bytes = answer.token_bytes(id);
            json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
        };
        merged(entry(&(*id, *logprob)), json!({"top_logprobs": best.iter().map(entry).collect::<Value>()}))
    })
}

/// Of chat completions and plain ones.
fn usage(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": usage.tokens,
        "total_tokens": answer.prompt_tokens + usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}
