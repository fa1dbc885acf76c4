//! Each API as a translation: its request to a [`GenerationRequest`], and a [`RequestOutput`] to its response or its
//! stream.

mod chat;
mod common;
mod completions;
mod history;
mod infill;
mod items;
mod messages;
mod parts;
mod responses;
mod thinking;
mod tools;
mod unread;

use std::sync::Arc;

use serde_json::{Value, json};

pub(crate) use self::chat::{Chat, apply_template};
pub(crate) use self::common::token_ids;
pub(crate) use self::completions::Completions;
pub use self::history::{SavedMessages, read_messages};
pub(crate) use self::infill::Infill;
pub(crate) use self::messages::{Messages, count_tokens};
pub(crate) use self::responses::Responses;
pub(crate) use self::unread::refuse_unless;
use crate::ServerState;
use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::field::Field;
use crate::generation_request::GenerationRequest;
use crate::output::{Logprob, Reply, ReplyChange, RequestOutput};

/// A value of this type holds what its response needs to know of its request.
pub(crate) trait Api: Sized + Send + Sync + 'static {
    const ERROR_FORMAT: ErrorFormat = ErrorFormat::OpenAi;
    /// Whether a stream's last events have the logprobs that it has sent before.
    const REPEATS_LOGPROBS: bool = false;

    /// Reads the fields that this API uses.
    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)>;

    /// Reads a request, and refuses it if a field that would change its answer is left unread.
    fn read(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        let read = Self::read_own(body, state)?;
        unread::check_and_log(body, state)?;
        Ok(read)
    }

    fn shows_reasoning(&self) -> bool {
        true
    }

    /// The bytes that this value keeps of its request.
    fn held_bytes(&self) -> usize {
        0
    }

    /// How much of its request a response repeats.
    fn echoed_bytes(&self) -> usize {
        0
    }

    fn full_response(&self, output: &RequestOutput) -> Value;

    /// Opens a stream, before the request has started.
    fn start(&self, output: &RequestOutput, out: &mut SseBuffer);

    fn change(&self, output: &RequestOutput, choice: usize, change: ReplyChange, out: &mut SseBuffer);

    /// Closes a stream, after every choice has finished.
    fn end(&self, output: &RequestOutput, out: &mut SseBuffer);

    fn fail(&self, _: &RequestOutput, failure: &ApiError, out: &mut SseBuffer) {
        out.data(failure.body(Self::ERROR_FORMAT));
    }

    fn ping(&self, out: &mut SseBuffer) {
        out.text += ": ping\n\n";
    }
}

/// Server-sent events that have yet to go out.
#[derive(Default)]
pub(crate) struct SseBuffer {
    text: String,
    /// The number of events so far, sent or not.
    count: usize,
}

impl SseBuffer {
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

/// Logprobs as chat completions and responses list them.
fn logprobs(output: &RequestOutput, logprobs: &[Arc<Logprob>]) -> Value {
    output.deferred.list(logprobs, |output, Logprob { id, logprob, top, .. }| {
        let entry = |&(id, logprob): &(u32, f32)| {
            let bytes = output.token_bytes(id);
            json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
        };
        merged(entry(&(*id, *logprob)), json!({"top_logprobs": top.iter().map(entry).collect::<Value>()}))
    })
}

/// vLLM's `prompt_logprobs`, as an object with that one field, if the request has asked for it.
fn prompt_logprobs(output: &RequestOutput, reply: &Reply) -> Value {
    let by_id = |output: &RequestOutput, own: &Logprob| {
        let entry = |id: u32, logprob: f32, rank: Option<u32>| {
            let token = String::from_utf8_lossy(output.token_bytes(id));
            (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": token}))
        };
        let top = own.top.iter().take(output.scoring.listed.unwrap_or(0)).zip(1..);
        let top = top.map(|(&(id, logprob), rank)| entry(id, logprob, Some(rank)));
        if own.is_scored() {
            [entry(own.id, own.logprob, own.rank)].into_iter().chain(top).collect()
        } else {
            Value::Null
        }
    };
    output
        .scoring
        .listed
        .map(|_| json!({"prompt_logprobs": output.deferred.list(&reply.prompt_logprobs, by_id)}))
        .into()
}

/// The `usage` object of chat completions and plain completions.
fn usage(output: &RequestOutput) -> Value {
    let usage = output.usage();
    json!({
        "prompt_tokens": output.prompt_tokens,
        "completion_tokens": usage.tokens,
        "total_tokens": output.prompt_tokens + usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}
