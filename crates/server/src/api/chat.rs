//! `/v1/chat/completions`.

use outcore::{Conversation, Message};
use serde_json::{Value, json};

use super::reading::{self, MAX_LOGPROBS, Names, refuse_unless};
use super::{Api, Frames, logprobs, merged, usage};
use crate::Shared;
use crate::answer::{Answer, Change, Kind, Reply};
use crate::field::{Field, Read};
use crate::order::{MAX_CHOICES, Order, Source};

const NAMES: Names = Names {
    prompt: "messages",
    schema: "response_format",
    max_tokens: "max_completion_tokens",
    stop: "stop",
    hottest: 2.0,
};
const UNSUPPORTED: &[(&str, &str)] = &[
    ("audio", "null"),
    ("echo", "false"),
    ("function_call", "null"),
    ("functions", "[]"),
    ("modalities", "[\"text\"]"),
    ("verbosity", "\"medium\""),
    ("web_search_options", "null"),
];

pub(crate) struct Chat {
    usage: StreamUsage,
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

fn message(field: &Field) -> Read<Message> {
    let content = field.get("content");
    let role = field.get("role").one_of(&["system", "developer", "user", "assistant", "tool"])?;
    if role != "assistant" && content.is_absent() {
        return Err(content.wants("a string or a list of parts"));
    } else if role == "tool" {
        return reading::tool_result(&field.get("tool_call_id"), &content);
    }
    let call = |call: &Field| {
        let function = call.get("function");
        reading::tool_call(&call.get("id"), &function.get("name"), &function.get("arguments"))
    };
    let texts = [reading::content(&content)?, field.get("refusal").text_or_empty()?.into()];
    let texts: Vec<String> = texts.into_iter().filter(|text| !text.is_empty()).collect();
    Ok(Message {
        name: field.get("name").text_or_empty()?.into(),
        reasoning: field.any(&["reasoning_content", "reasoning"]).text_or_empty()?.into(),
        tool_calls: field.get("tool_calls").objects()?.iter().map(call).collect::<Read<_>>()?,
        ..Message::new(role, texts.join("\n"))
    })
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
pub(crate) fn apply_template(body: &Field, shared: &Shared) -> Read<Value> {
    let prompts = Chat::read(body, shared)?.1.prompts(shared)?;
    Ok(json!({"prompt": shared.tokenizer().decode(&prompts[0].ids)}))
}

impl Api for Chat {
    fn read(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        refuse_unless(body, UNSUPPORTED)?;
        let function = |tool: &Field| {
            tool.get("type").optional(|it| it.one_of(&["function"]))?;
            Ok(vec![reading::tool(&tool.get("function"), "parameters")?])
        };
        let mut conversation = Conversation {
            messages: body.get("messages").objects()?.iter().map(message).collect::<Read<_>>()?,
            tools: reading::tools(body, shared, function)?,
            schema: reading::response_format(body)?,
            variables: reading::variables(body, &body.get("reasoning_effort"))?,
            continues: body.get("continue_final_message").flag(false)?,
            ..Conversation::default()
        };
        match conversation.messages.last() {
            None => return Err(body.get("messages").fails("give at least one message")),
            Some(last) if conversation.continues && last.role != "assistant" => {
                return Err(body.get("continue_final_message").fails("the last message must be the assistant's"));
            }
            _ if !conversation.continues => refuse_unless(body, &[("add_generation_prompt", "true")])?,
            _ => {}
        }
        reading::tool_choice(body, &mut conversation)?;
        let best = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let order = Order {
            choices: body.get("n").count(1, MAX_CHOICES)?.unwrap_or(1),
            logprobs: (body.get("logprobs").flag(false)? || best > 0).then_some(best),
            ..reading::order(body, shared, &NAMES, Source::Chat(conversation))?
        };
        Ok((Self { usage: StreamUsage::read(body)? }, order))
    }

    fn whole(&self, answer: &Answer) -> Value {
        let choice = |(index, reply): (usize, &Reply)| {
            let calls = reply.calls().map(|(name, call)| {
                let function = json!({"name": name, "arguments": call.text});
                json!({"id": format!("call_{}", call.id), "type": "function", "function": function})
            });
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
        let (delta, rest) = match (change, reply.blocks.last().map(|block| (&block.kind, &block.id))) {
            (Change::Opened, Some((Kind::Call(name), id))) => {
                let function = json!({"name": name, "arguments": ""});
                (call(json!({"id": format!("call_{id}"), "type": "function", "function": function})), Value::Null)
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
