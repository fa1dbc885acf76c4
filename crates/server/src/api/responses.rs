//! OpenAI's `/v1/responses`, with nothing stored: each request carries its whole conversation.

use outcore::Message;
use serde_json::{Value, json};

use super::history::History;
use super::reading::{self, MAX_LOGPROBS, Names};
use super::thinking::{self, Thinks};
use super::tools::{CallForms, Custom, Tools, custom_input};
use super::{Api, Frames, items, logprobs, merged};
use crate::Shared;
use crate::answer::{Answer, Block, Change, Kind, Reason};
use crate::error::Failure;
use crate::field::{Field, Read};
use crate::footprint::Footprint;
use crate::order::{Order, Source};

const NAMES: Names = Names { prompt: "input", schema: "text.format", max_tokens: "max_output_tokens", hottest: 2.0 };
const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];

pub(crate) struct Responses {
    /// The request's settings, which a response repeats.
    echo: Value,
    forms: CallForms,
    shows_reasoning: bool,
}

fn own_logprobs(answer: &Answer, block: &Block) -> Value {
    logprobs(answer, &answer.replies[0].logprobs[block.logprobs.clone()])
}

fn part(answer: &Answer, block: &Block) -> Value {
    match block.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": block.text}),
        _ => {
            let logprobs = own_logprobs(answer, block);
            json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
        }
    }
}

impl Responses {
    fn is_custom_call(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call(name) if self.forms.is_custom(name))
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call(_) if self.is_custom_call(block) => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}", block.id)
    }

    /// A call of the tool that the model knows as `name`, in the form that the tool was given in.
    fn call(&self, name: &str, block: &Block) -> Value {
        let form = self.forms.get(name);
        let mut call = match self.is_custom_call(block) {
            true => json!({"type": "custom_tool_call", "input": custom_input(&block.text)}),
            false => json!({"type": "function_call", "arguments": block.text}),
        };
        call["call_id"] = format!("call_{}", block.id).into();
        call["name"] = form.map_or(name, |form| &form.name).into();
        if let Some(form) = form.filter(|form| !form.namespace.is_empty()) {
            call["namespace"] = form.namespace.as_str().into();
        }
        call
    }

    fn item(&self, answer: &Answer, block: &Block, closed: bool) -> Value {
        let reply = &answer.replies[0];
        let cut = reply.last().id == block.id && reply.reason().is_some_and(Reason::is_cut_short);
        let status = if !closed {
            "in_progress"
        } else if cut {
            "incomplete"
        } else {
            "completed"
        };
        let content = Vec::from_iter(closed.then(|| part(answer, block)));
        let fields = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(name) => self.call(name, block),
        };
        merged(json!({"id": self.item_id(block), "status": status}), fields)
    }
}

fn event(out: &mut Frames, name: &str, fields: Value) {
    out.named(&format!("response.{name}"), merged(fields, json!({"sequence_number": out.count})));
}

impl Api for Responses {
    const REPEATS_LOGPROBS: bool = true;

    fn held_bytes(&self) -> usize {
        Footprint::of_value(&self.echo).bytes() + self.forms.held_bytes()
    }

    fn echoed_bytes(&self) -> usize {
        2 * Footprint::of_value(&self.echo).text
    }

    fn read_own(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        if let Some(field) = Some(body.any(&STORED)).filter(|field| !field.is_absent()) {
            return Err(field.fails("this server stores nothing; send the whole conversation as input"));
        }
        let mut history = History::new(Tools::read(body, Custom::FreeText)?);
        history.messages.extend(body.get("instructions").optional(Field::text)?.map(|it| Message::new("system", it)));
        let takes_messages = body.peek("input").is_absent() && !body.peek("messages").is_absent();
        items::add_input(&mut history, &body.get(if takes_messages { "messages" } else { "input" }))?;
        let (conversation, forms) = reading::conversation(body, history, Thinks::AsTemplateSays, false)?;
        let best = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let listed = body.get("include").list()?.any(|it| it.value == "message.output_text.logprobs");
        let listed = body.get("logprobs").flag(false)? || listed;
        let order = reading::order(body, shared, &NAMES, Source::Chat(conversation))?;

        let is_read = |tool: &&Value| ["function", "custom", "namespace"].iter().any(|kind| tool["type"] == *kind);
        let mut echo = json!({"parallel_tool_calls": true, "tool_choice": "auto", "store": false});
        echo["tools"] = body.get("tools").list()?.map(|it| it.value).filter(is_read).cloned().collect();
        let repeated =
            "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text tool_choice top_p";
        for key in repeated.split(' ').filter(|&key| !body.value[key].is_null()) {
            echo[key] = body.value[key].clone();
        }
        Ok((
            Self { echo, forms, shows_reasoning: thinking::is_shown(body)? },
            Order { logprobs: (listed || best > 0).then_some(best), ..order },
        ))
    }

    fn shows_reasoning(&self) -> bool {
        self.shows_reasoning
    }

    fn whole(&self, answer: &Answer) -> Value {
        let (reply, usage) = (&answer.replies[0], answer.usage());
        let (status, details) = match reply.reason() {
            None => ("in_progress", None),
            Some(reason) if reason.is_cut_short() => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let usage = answer.is_finished().then(|| {
            json!({
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + usage.tokens,
            })
        });
        let response = json!({
            "id": format!("resp_{}", answer.id), "object": "response", "created_at": answer.created,
            "model": answer.model, "status": status, "incomplete_details": details, "error": null, "usage": usage,
            "output": reply.blocks.iter().map(|block| self.item(answer, block, true)).collect::<Value>(),
        });
        merged(response, self.echo.clone())
    }

    fn start(&self, answer: &Answer, out: &mut Frames) {
        ["created", "in_progress"]
            .into_iter()
            .for_each(|name| event(out, name, json!({"response": self.whole(answer)})));
    }

    fn change(&self, answer: &Answer, _: usize, change: Change, out: &mut Frames) {
        let reply = &answer.replies[0];
        let Some((index, block)) = reply.blocks.iter().enumerate().next_back() else { return };
        let (stream, key, has_part) = match block.kind {
            Kind::Reasoning => ("reasoning_text", "text", true),
            Kind::Text => ("output_text", "text", true),
            Kind::Call(_) if self.is_custom_call(block) => ("custom_tool_call_input", "input", false),
            Kind::Call(_) => ("function_call_arguments", "arguments", false),
        };
        let whole = |closed| json!({"output_index": index, "item": self.item(answer, block, closed)});
        let within = |fields| {
            let place = merged(json!({"item_id": self.item_id(block), "output_index": index}), fields);
            merged(place, has_part.then(|| json!({"content_index": 0})).into())
        };
        let of_text =
            |logprobs: &dyn Fn() -> Value| (block.kind == Kind::Text).then(|| json!({"logprobs": logprobs()})).into();
        match change {
            Change::Opened => {
                event(out, "output_item.added", whole(false));
                if has_part {
                    event(out, "content_part.added", within(json!({"part": part(answer, block)})));
                }
            }
            // A custom tool's input is known only once the arguments that hold it have ended.
            Change::Grew(_) if self.is_custom_call(block) => {}
            Change::Closed if self.is_custom_call(block) => {
                let input = custom_input(&block.text);
                event(out, &format!("{stream}.delta"), within(json!({"delta": input})));
                event(out, &format!("{stream}.done"), within(json!({key: input})));
                event(out, "output_item.done", whole(true));
            }
            Change::Grew(text) => {
                let fields = merged(json!({"delta": text}), of_text(&|| logprobs(answer, reply.new_logprobs())));
                event(out, &format!("{stream}.delta"), within(fields));
            }
            Change::Closed => {
                let fields = merged(json!({key: block.text}), of_text(&|| own_logprobs(answer, block)));
                event(out, &format!("{stream}.done"), within(fields));
                if has_part {
                    event(out, "content_part.done", within(json!({"part": part(answer, block)})));
                }
                event(out, "output_item.done", whole(true));
            }
            Change::Finished => {}
        }
    }

    fn end(&self, answer: &Answer, out: &mut Frames) {
        let cut = answer.replies[0].reason().is_some_and(Reason::is_cut_short);
        event(out, if cut { "incomplete" } else { "completed" }, json!({"response": self.whole(answer)}));
    }

    fn fail(&self, answer: &Answer, failure: &Failure, out: &mut Frames) {
        let code = match failure.status.as_u16() {
            429 => "rate_limit_exceeded",
            500.. => "server_error",
            _ => "invalid_prompt",
        };
        let failed = json!({"status": "failed", "error": {"code": code, "message": failure.message}});
        event(out, "failed", json!({"response": merged(self.whole(answer), failed)}));
    }
}
