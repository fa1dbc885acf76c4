//! `/v1/chat/completions`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::common::{self, FieldNames, MAX_LOGPROBS};
use super::history::History;
use super::thinking::{self, ThinkingDefault};
use super::tools::{CallForms, CustomToolKind, Tools, custom_input};
use super::{Api, SseBuffer, logprobs, merged, prompt_logprobs, usage};
use crate::ServerState;
use crate::error::ApiResult;
use crate::field::Field;
use crate::generation_request::{GenerationRequest, PromptSource};
use crate::outgoing::JsonBody;
use crate::output::{Block, BlockKind, Reply, ReplyChange, RequestOutput};
use crate::preprocessing::ScratchBudget;
use crate::scoring::Scoring;

const NAMES: FieldNames = FieldNames {
    prompt: "messages",
    schema: "response_format",
    max_tokens: "max_completion_tokens",
    max_temperature: 2.0,
};

pub(crate) struct Chat {
    usage: StreamUsage,
    forms: CallForms,
    shows_reasoning: bool,
}

/// Whether a stream ends with its usage. Each chunk before that one then has a null for it.
pub(super) struct StreamUsage(bool);

impl StreamUsage {
    pub fn read(body: &Field) -> ApiResult<Self> {
        body.get("stream_options").section()?.get("include_usage").flag(false).map(Self)
    }

    pub fn chunk(&self, chunk: Value, out: &mut SseBuffer) {
        out.data(merged(chunk, self.0.then(|| json!({"usage": null})).into()));
    }

    pub fn end(&self, output: &RequestOutput, envelope: Value, out: &mut SseBuffer) {
        if self.0 {
            out.data(merged(envelope, json!({"usage": usage(output)})));
        }
        out.data("[DONE]");
    }
}

/// Whether the last message is the start of the reply.
fn continues(body: &Field, history: &History) -> ApiResult<bool> {
    let field = body.get("continue_final_message");
    if !field.flag(false)? {
        return Ok(false);
    } else if body.get("add_generation_prompt").flag(false)? {
        return Err(field.invalid("add_generation_prompt would start a new message; set one of them"));
    }
    match history.messages.last() {
        Some(last) if last.role == "assistant" && last.tool_calls.is_empty() => Ok(true),
        _ => Err(field.invalid("the last message must be the assistant's, with no calls")),
    }
}

impl Chat {
    /// A call of the tool `name` with these `arguments`, in the form that the tool was given in.
    fn call(&self, name: &str, block: &Block, arguments: &str) -> Value {
        let id = format!("call_{}", block.id);
        if self.forms.is_custom(name) {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}})
        } else {
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        }
    }
}

pub(super) fn finish_reason(reply: &Reply) -> Option<&'static str> {
    let calls = reply.calls().next().is_some();
    reply.reason().map(|reason| {
        if reason.is_cut_short() {
            "length"
        } else if calls {
            "tool_calls"
        } else {
            "stop"
        }
    })
}

fn envelope(output: &RequestOutput, object: &str, choices: Value) -> Value {
    let id = format!("chatcmpl-{}", output.id);
    json!({"id": id, "object": object, "created": output.created, "model": output.model, "choices": choices})
}

fn chunk(output: &RequestOutput, index: usize, delta: Value, rest: Value) -> Value {
    let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
    envelope(output, "chat.completion.chunk", json!([merged(choice, rest)]))
}

/// The prompt that a request would get, as llama.cpp's `/apply-template` gives it.
pub(crate) fn apply_template(body: &Field, state: &Arc<ServerState>, scratch: &ScratchBudget) -> ApiResult<JsonBody> {
    let (_, request) = Chat::read(body, state)?;
    let prompts = request.prompts(state, scratch)?;
    Ok(json!({"prompt": scratch.decode(state.tokenizer(), &prompts[0].ids)?}).into())
}

impl Api for Chat {
    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        let mut history = History::new(Tools::read(body, CustomToolKind::FreeText)?);
        history.add_messages(&body.get("messages"))?;
        let continues = continues(body, &history)?;
        let (conversation, forms) = common::conversation(body, history, ThinkingDefault::AsTemplateSays, continues)?;
        let top = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let request = GenerationRequest {
            choices: common::choices(body)?,
            logprobs: (body.get("logprobs").flag(false)? || top > 0).then_some(top),
            scoring: Scoring { echoed: None, listed: common::prompt_logprobs(body)? },
            ..common::generation_request(body, state, &NAMES, PromptSource::Chat(conversation))?
        };
        Ok((Self { usage: StreamUsage::read(body)?, forms, shows_reasoning: thinking::is_shown(body)? }, request))
    }

    fn shows_reasoning(&self) -> bool {
        self.shows_reasoning
    }

    fn held_bytes(&self) -> usize {
        self.forms.held_bytes()
    }

    fn full_response(&self, output: &RequestOutput) -> Value {
        let choice = |(index, reply): (usize, &Reply)| {
            let calls = reply.calls().map(|(name, call)| self.call(name, call, &call.text));
            let calls: Vec<Value> = calls.collect();
            let text = reply.joined(&BlockKind::Text);
            let content = (!text.is_empty() || calls.is_empty()).then_some(text);
            let mut message = json!({"role": "assistant", "content": content});
            match reply.joined(&BlockKind::Reasoning) {
                reasoning if reasoning.is_empty() => {}
                reasoning => message["reasoning_content"] = reasoning.into(),
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let logprobs = output.has_logprobs.then(|| json!({"content": logprobs(output, &reply.logprobs)}));
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(reply)})
        };
        let choices = output.replies.iter().enumerate().map(choice).collect();
        let response = merged(envelope(output, "chat.completion", choices), json!({"usage": usage(output)}));
        merged(response, prompt_logprobs(output, &output.replies[0]))
    }

    fn start(&self, output: &RequestOutput, out: &mut SseBuffer) {
        let first = |index| chunk(output, index, json!({"role": "assistant", "content": ""}), Value::Null);
        (0..output.replies.len()).for_each(|index| self.usage.chunk(first(index), out));
    }

    fn change(&self, output: &RequestOutput, choice: usize, change: ReplyChange, out: &mut SseBuffer) {
        let reply = &output.replies[choice];
        let call = |fields| json!({"tool_calls": [merged(json!({"index": reply.calls().count() - 1}), fields)]});
        let new = Some(reply.new_logprobs()).filter(|new| !new.is_empty());
        let new = json!({"logprobs": new.map(|new| json!({"content": logprobs(output, new)}))});
        let (delta, rest) = match (change, reply.blocks.last().map(|block| (&block.kind, block))) {
            (ReplyChange::Opened, Some((BlockKind::Call(name), block))) => {
                (call(self.call(name, block, "")), Value::Null)
            }
            // A custom tool's input is known only once the arguments that hold it have ended.
            (ReplyChange::Grew(_), Some((BlockKind::Call(name), _))) if self.forms.is_custom(name) => (json!({}), new),
            (ReplyChange::Closed, Some((BlockKind::Call(name), block))) if self.forms.is_custom(name) => {
                (call(json!({"custom": {"input": custom_input(&block.text)}})), Value::Null)
            }
            (ReplyChange::Grew(text), Some((BlockKind::Call(_), _))) => {
                (call(json!({"function": {"arguments": text}})), new)
            }
            (ReplyChange::Grew(text), Some((BlockKind::Reasoning, _))) => (json!({"reasoning_content": text}), new),
            (ReplyChange::Grew(text), _) => (json!({"content": text}), new),
            (ReplyChange::Finished, _) => (json!({}), merged(new, json!({"finish_reason": finish_reason(reply)}))),
            (ReplyChange::Opened | ReplyChange::Closed, _) => return,
        };
        self.usage.chunk(chunk(output, choice, delta, rest), out);
    }

    fn end(&self, output: &RequestOutput, out: &mut SseBuffer) {
        self.usage.end(output, envelope(output, "chat.completion.chunk", json!([])), out);
    }
}
