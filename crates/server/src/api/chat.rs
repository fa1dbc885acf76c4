//! `/v1/chat/completions`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::history::History;
use super::reading::{self, MAX_LOGPROBS, Names};
use super::thinking::{self, Thinks};
use super::tools::{CallForms, Custom, Tools, custom_input};
use super::{Api, Frames, logprobs, merged, usage};
use crate::Shared;
use crate::answer::{Answer, Block, Change, Kind, Reply};
use crate::field::{Field, Read};
use crate::order::{Order, Source};
use crate::outgoing::Computed;
use crate::preparation::Allowance;

const NAMES: Names =
    Names { prompt: "messages", schema: "response_format", max_tokens: "max_completion_tokens", hottest: 2.0 };

pub(crate) struct Chat {
    usage: StreamUsage,
    forms: CallForms,
    shows_reasoning: bool,
}

/// Whether a stream ends with its usage. Each chunk before that one then has a null for it.
pub(super) struct StreamUsage(bool);

impl StreamUsage {
    pub fn read(body: &Field) -> Read<Self> {
        body.get("stream_options").section()?.get("include_usage").flag(false).map(Self)
    }

    pub fn chunk(&self, chunk: Value, out: &mut Frames) {
        out.data(merged(chunk, self.0.then(|| json!({"usage": null})).into()));
    }

    pub fn end(&self, answer: &Answer, envelope: Value, out: &mut Frames) {
        if self.0 {
            out.data(merged(envelope, json!({"usage": usage(answer)})));
        }
        out.data("[DONE]");
    }
}

/// Whether the last message is the start of the reply.
fn continues(body: &Field, history: &History) -> Read<bool> {
    let field = body.get("continue_final_message");
    if !field.flag(false)? {
        return Ok(false);
    } else if body.get("add_generation_prompt").flag(false)? {
        return Err(field.fails("add_generation_prompt would start a new message; set one of them"));
    }
    match history.messages.last() {
        Some(last) if last.role == "assistant" && last.tool_calls.is_empty() => Ok(true),
        _ => Err(field.fails("the last message must be the assistant's, with no calls")),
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

fn envelope(answer: &Answer, object: &str, choices: Value) -> Value {
    let id = format!("chatcmpl-{}", answer.id);
    json!({"id": id, "object": object, "created": answer.created, "model": answer.model, "choices": choices})
}

fn chunk(answer: &Answer, index: usize, delta: Value, rest: Value) -> Value {
    let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
    envelope(answer, "chat.completion.chunk", json!([merged(choice, rest)]))
}

/// The prompt that a request would get, as llama.cpp's `/apply-template` gives it.
pub(crate) fn apply_template(body: &Field, shared: &Arc<Shared>, allowance: &Allowance) -> Read<Computed> {
    let prompts = Chat::read(body, shared)?.1.prompts(shared, allowance)?;
    Ok(json!({"prompt": allowance.decode(shared.tokenizer(), &prompts[0].ids)?}).into())
}

impl Api for Chat {
    fn read_own(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        let mut history = History::new(Tools::read(body, Custom::FreeText)?);
        history.add_messages(&body.get("messages"))?;
        let continues = continues(body, &history)?;
        let (conversation, forms) = reading::conversation(body, history, Thinks::AsTemplateSays, continues)?;
        let best = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let order = Order {
            choices: reading::choices(body)?,
            logprobs: (body.get("logprobs").flag(false)? || best > 0).then_some(best),
            ..reading::order(body, shared, &NAMES, Source::Chat(conversation))?
        };
        Ok((Self { usage: StreamUsage::read(body)?, forms, shows_reasoning: thinking::is_shown(body)? }, order))
    }

    fn shows_reasoning(&self) -> bool {
        self.shows_reasoning
    }

    fn held_bytes(&self) -> usize {
        self.forms.held_bytes()
    }

    fn whole(&self, answer: &Answer) -> Value {
        let choice = |(index, reply): (usize, &Reply)| {
            let calls = reply.calls().map(|(name, call)| self.call(name, call, &call.text));
            let (calls, text): (Vec<Value>, _) = (calls.collect(), reply.joined(&Kind::Text));
            let content = (!text.is_empty() || calls.is_empty()).then_some(text);
            let mut message = json!({"role": "assistant", "content": content});
            match reply.joined(&Kind::Reasoning) {
                reasoning if reasoning.is_empty() => {}
                reasoning => message["reasoning_content"] = reasoning.into(),
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let logprobs = answer.has_logprobs.then(|| json!({"content": logprobs(answer, &reply.logprobs)}));
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(reply)})
        };
        let choices = answer.replies.iter().enumerate().map(choice).collect();
        merged(envelope(answer, "chat.completion", choices), json!({"usage": usage(answer)}))
    }

    fn start(&self, answer: &Answer, out: &mut Frames) {
        let first = |index| chunk(answer, index, json!({"role": "assistant", "content": ""}), Value::Null);
        (0..answer.replies.len()).for_each(|index| self.usage.chunk(first(index), out));
    }

    fn change(&self, answer: &Answer, choice: usize, change: Change, out: &mut Frames) {
        let reply = &answer.replies[choice];
        let call = |fields| json!({"tool_calls": [merged(json!({"index": reply.calls().count() - 1}), fields)]});
        let new = Some(reply.new_logprobs()).filter(|new| !new.is_empty());
        let new = json!({"logprobs": new.map(|new| json!({"content": logprobs(answer, new)}))});
        let (delta, rest) = match (change, reply.blocks.last().map(|block| (&block.kind, block))) {
            (Change::Opened, Some((Kind::Call(name), block))) => (call(self.call(name, block, "")), Value::Null),
            // A custom tool's input is known only once the arguments that hold it have ended.
            (Change::Grew(_), Some((Kind::Call(name), _))) if self.forms.is_custom(name) => (json!({}), new),
            (Change::Closed, Some((Kind::Call(name), block))) if self.forms.is_custom(name) => {
                (call(json!({"custom": {"input": custom_input(&block.text)}})), Value::Null)
            }
            (Change::Grew(text), Some((Kind::Call(_), _))) => (call(json!({"function": {"arguments": text}})), new),
            (Change::Grew(text), Some((Kind::Reasoning, _))) => (json!({"reasoning_content": text}), new),
            (Change::Grew(text), _) => (json!({"content": text}), new),
            (Change::Finished, _) => (json!({}), merged(new, json!({"finish_reason": finish_reason(reply)}))),
            (Change::Opened | Change::Closed, _) => return,
        };
        self.usage.chunk(chunk(answer, choice, delta, rest), out);
    }

    fn end(&self, answer: &Answer, out: &mut Frames) {
        self.usage.end(answer, envelope(answer, "chat.completion.chunk", json!([])), out);
    }
}
