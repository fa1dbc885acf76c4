//! OpenAI's `/v1/responses`, with nothing stored: each request carries its whole conversation.

use outcore::Message;
use serde_json::{Value, json};

use super::common::{self, FieldNames, MAX_LOGPROBS};
use super::history::History;
use super::thinking::{self, ThinkingDefault};
use super::tools::{CallForms, CustomToolKind, Tools, custom_input};
use super::{Api, SseBuffer, items, logprobs, merged};
use crate::ServerState;
use crate::error::{ApiError, ApiResult};
use crate::field::Field;
use crate::footprint::Footprint;
use crate::generation_request::{GenerationRequest, PromptSource};
use crate::output::{Block, BlockKind, FinishReason, ReplyChange, RequestOutput};

const NAMES: FieldNames =
    FieldNames { prompt: "input", schema: "text.format", max_tokens: "max_output_tokens", max_temperature: 2.0 };
const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];

pub(crate) struct Responses {
    /// The request's settings, which a response repeats.
    echo: Value,
    forms: CallForms,
    shows_reasoning: bool,
}

fn block_logprobs(output: &RequestOutput, block: &Block) -> Value {
    logprobs(output, &output.replies[0].logprobs[block.logprobs.clone()])
}

fn part(output: &RequestOutput, block: &Block) -> Value {
    match block.kind {
        BlockKind::Reasoning => json!({"type": "reasoning_text", "text": block.text}),
        _ => {
            let logprobs = block_logprobs(output, block);
            json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
        }
    }
}

impl Responses {
    fn is_custom_call(&self, block: &Block) -> bool {
        matches!(&block.kind, BlockKind::Call(name) if self.forms.is_custom(name))
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call(_) if self.is_custom_call(block) => "ctc",
            BlockKind::Call(_) => "fc",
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

    fn item(&self, output: &RequestOutput, block: &Block, closed: bool) -> Value {
        let reply = &output.replies[0];
        let cut = reply.last().id == block.id && reply.reason().is_some_and(FinishReason::is_cut_short);
        let status = if !closed {
            "in_progress"
        } else if cut {
            "incomplete"
        } else {
            "completed"
        };
        let content = Vec::from_iter(closed.then(|| part(output, block)));
        let fields = match &block.kind {
            BlockKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::Call(name) => self.call(name, block),
        };
        merged(json!({"id": self.item_id(block), "status": status}), fields)
    }
}

fn event(out: &mut SseBuffer, name: &str, fields: Value) {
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

    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        if let Some(field) = Some(body.any(&STORED)).filter(|field| !field.is_absent()) {
            return Err(field.invalid("this server stores nothing; send the whole conversation as input"));
        }
        let mut history = History::new(Tools::read(body, CustomToolKind::FreeText)?);
        history.messages.extend(body.get("instructions").optional(Field::text)?.map(|it| Message::new("system", it)));
        let takes_messages = body.peek("input").is_absent() && !body.peek("messages").is_absent();
        items::add_input(&mut history, &body.get(if takes_messages { "messages" } else { "input" }))?;
        let (conversation, forms) = common::conversation(body, history, ThinkingDefault::AsTemplateSays, false)?;
        let top = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let listed = body.get("include").list()?.any(|it| it.value == "message.output_text.logprobs");
        let listed = body.get("logprobs").flag(false)? || listed;
        let request = common::generation_request(body, state, &NAMES, PromptSource::Chat(conversation))?;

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
            GenerationRequest { logprobs: (listed || top > 0).then_some(top), ..request },
        ))
    }

    fn shows_reasoning(&self) -> bool {
        self.shows_reasoning
    }

    fn full_response(&self, output: &RequestOutput) -> Value {
        let reply = &output.replies[0];
        let usage = output.usage();
        let (status, details) = match reply.reason() {
            None => ("in_progress", None),
            Some(reason) if reason.is_cut_short() => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let usage = output.is_finished().then(|| {
            json!({
                "input_tokens": output.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": output.prompt_tokens + usage.tokens,
            })
        });
        let response = json!({
            "id": format!("resp_{}", output.id), "object": "response", "created_at": output.created,
            "model": output.model, "status": status, "incomplete_details": details, "error": null, "usage": usage,
            "output": reply.blocks.iter().map(|block| self.item(output, block, true)).collect::<Value>(),
        });
        merged(response, self.echo.clone())
    }

    fn start(&self, output: &RequestOutput, out: &mut SseBuffer) {
        ["created", "in_progress"]
            .into_iter()
            .for_each(|name| event(out, name, json!({"response": self.full_response(output)})));
    }

    fn change(&self, output: &RequestOutput, _: usize, change: ReplyChange, out: &mut SseBuffer) {
        let reply = &output.replies[0];
        let Some((index, block)) = reply.blocks.iter().enumerate().next_back() else { return };
        let has_part = !matches!(block.kind, BlockKind::Call(_));
        let stream = match block.kind {
            BlockKind::Reasoning => "reasoning_text",
            BlockKind::Text => "output_text",
            BlockKind::Call(_) if self.is_custom_call(block) => "custom_tool_call_input",
            BlockKind::Call(_) => "function_call_arguments",
        };
        let key = match block.kind {
            BlockKind::Reasoning | BlockKind::Text => "text",
            BlockKind::Call(_) if self.is_custom_call(block) => "input",
            BlockKind::Call(_) => "arguments",
        };
        let whole = |closed| json!({"output_index": index, "item": self.item(output, block, closed)});
        let within = |fields| {
            let place = merged(json!({"item_id": self.item_id(block), "output_index": index}), fields);
            merged(place, has_part.then(|| json!({"content_index": 0})).into())
        };
        let of_text = |logprobs: &dyn Fn() -> Value| {
            (block.kind == BlockKind::Text).then(|| json!({"logprobs": logprobs()})).into()
        };
        match change {
            ReplyChange::Opened => {
                event(out, "output_item.added", whole(false));
                if has_part {
                    event(out, "content_part.added", within(json!({"part": part(output, block)})));
                }
            }
            // A custom tool's input is known only once the arguments that hold it have ended.
            ReplyChange::Grew(_) if self.is_custom_call(block) => {}
            ReplyChange::Closed if self.is_custom_call(block) => {
                let input = custom_input(&block.text);
                event(out, &format!("{stream}.delta"), within(json!({"delta": input})));
                event(out, &format!("{stream}.done"), within(json!({key: input})));
                event(out, "output_item.done", whole(true));
            }
            ReplyChange::Grew(text) => {
                let fields = merged(json!({"delta": text}), of_text(&|| logprobs(output, reply.new_logprobs())));
                event(out, &format!("{stream}.delta"), within(fields));
            }
            ReplyChange::Closed => {
                let fields = merged(json!({key: block.text}), of_text(&|| block_logprobs(output, block)));
                event(out, &format!("{stream}.done"), within(fields));
                if has_part {
                    event(out, "content_part.done", within(json!({"part": part(output, block)})));
                }
                event(out, "output_item.done", whole(true));
            }
            ReplyChange::Finished => {}
        }
    }

    fn end(&self, output: &RequestOutput, out: &mut SseBuffer) {
        let cut = output.replies[0].reason().is_some_and(FinishReason::is_cut_short);
        event(out, if cut { "incomplete" } else { "completed" }, json!({"response": self.full_response(output)}));
    }

    fn fail(&self, output: &RequestOutput, failure: &ApiError, out: &mut SseBuffer) {
        let code = match failure.status.as_u16() {
            429 => "rate_limit_exceeded",
            500.. => "server_error",
            _ => "invalid_prompt",
        };
        let failed = json!({"status": "failed", "error": {"code": code, "message": failure.message}});
        event(out, "failed", json!({"response": merged(self.full_response(output), failed)}));
    }
}
