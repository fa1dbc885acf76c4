//! Anthropic's `/v1/messages`, and its `count_tokens`.

use std::sync::Arc;

use outcore::{Message, ToolCall};
use serde_json::{Value, json};

use super::history::History;
use super::reading::{self, Names};
use super::thinking::{self, Thinks};
use super::tools::{Custom, Tools};
use super::{Api, Frames, merged, parts, unread};
use crate::Shared;
use crate::answer::{Answer, Block, Change, Kind, Reason};
use crate::error::{Failure, Shape};
use crate::field::{Field, Read};
use crate::order::{Order, Source};
use crate::outgoing::Computed;
use crate::preparation::Allowance;

const NAMES: Names =
    Names { prompt: "messages", schema: "output_config.format", max_tokens: "max_tokens", hottest: 1.0 };
/// Claude Code starts its system prompt with this line, which differs in each request.
const BILLING: &str = "x-anthropic-billing-header:";

pub(crate) struct Messages {
    thinks: bool,
    /// Its blocks of thinking are empty.
    omits: bool,
}

fn system(field: &Field, shared: &Shared) -> Read<Option<Message>> {
    let text = parts::text(field)?;
    let dropped = text.starts_with(BILLING) && !shared.settings.keep_billing_header;
    let text = if dropped { text.split_once('\n').map_or("", |(_, rest)| rest) } else { &text };
    Ok((!text.is_empty()).then(|| Message::new("system", text)))
}

fn read(body: &Field, shared: &Shared) -> Read<(Messages, Order)> {
    let mut history = History::new(Tools::read(body, Custom::Function)?);
    history.messages.extend(system(&body.get("system"), shared)?);
    history.add_messages(&body.get("messages"))?;
    let continues = history.messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
    let (conversation, _) = reading::conversation(body, history, Thinks::OnlyIfAsked, continues)?;
    let thinks = thinking::is_shown(body)? && conversation.variables["enable_thinking"] == true;
    let omits = body.get("thinking").get("display").text_or_empty()? == "omitted";
    Ok((Messages { thinks, omits }, reading::order(body, shared, &NAMES, Source::Chat(conversation))?))
}

pub(crate) fn count_tokens(body: &Field, shared: &Arc<Shared>, allowance: &Allowance) -> Read<Computed> {
    let (_, order) = read(body, shared)?;
    unread::judge(body, shared)?;
    let prompts = order.prompts(shared, allowance)?;
    Ok(json!({"input_tokens": prompts[0].ids.len()}).into())
}

fn content_block(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            let input = ToolCall::parse_arguments(text);
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}

fn ending(answer: &Answer) -> Value {
    let reply = &answer.replies[0];
    let (reason, sequence) = match reply.reason() {
        None => (None, None),
        Some(Reason::Length) => (Some("max_tokens"), None),
        Some(Reason::ContextFull) => (Some("model_context_window_exceeded"), None),
        Some(_) if reply.calls().next().is_some() => (Some("tool_use"), None),
        Some(Reason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
        Some(Reason::End) => (Some("end_turn"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here the input does not include what was cached.
fn usage(answer: &Answer) -> Value {
    let usage = answer.usage();
    json!({
        "input_tokens": answer.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.tokens,
    })
}

impl Messages {
    fn hides(&self, block: &Block) -> bool {
        self.omits && block.kind == Kind::Reasoning
    }
}

impl Api for Messages {
    const SHAPE: Shape = Shape::Anthropic;

    fn read_own(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        let limit = reading::limit(body, &NAMES);
        limit.count(0, usize::MAX)?.ok_or_else(|| limit.wants("a whole number"))?;
        read(body, shared)
    }

    fn shows_reasoning(&self) -> bool {
        self.thinks
    }

    fn whole(&self, answer: &Answer) -> Value {
        let shown = |block| content_block(block, if self.hides(block) { "" } else { &block.text });
        let content: Value = answer.replies[0].blocks.iter().map(shown).collect();
        let (id, model, usage) = (format!("msg_{}", answer.id), &answer.model, usage(answer));
        let message = json!({
            "id": id, "type": "message", "role": "assistant", "model": model, "content": content, "usage": usage,
        });
        merged(message, ending(answer))
    }

    fn start(&self, answer: &Answer, out: &mut Frames) {
        out.named("message_start", json!({"message": self.whole(answer)}));
    }

    fn change(&self, answer: &Answer, _: usize, change: Change, out: &mut Frames) {
        let blocks = &answer.replies[0].blocks;
        let Some((index, block)) = blocks.iter().enumerate().next_back() else { return };
        match change {
            Change::Opened => {
                out.named("content_block_start", json!({"index": index, "content_block": content_block(block, "")}))
            }
            Change::Grew(_) if self.hides(block) => {}
            Change::Grew(text) => {
                let delta = match block.kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                out.named("content_block_delta", json!({"index": index, "delta": delta}));
            }
            Change::Closed => out.named("content_block_stop", json!({"index": index})),
            Change::Finished => {}
        }
    }

    fn end(&self, answer: &Answer, out: &mut Frames) {
        out.named("message_delta", json!({"delta": ending(answer), "usage": usage(answer)}));
        out.named("message_stop", Value::Null);
    }

    fn fail(&self, _: &Answer, failure: &Failure, out: &mut Frames) {
        out.named("error", failure.body(Shape::Anthropic));
    }

    fn ping(&self, out: &mut Frames) {
        out.named("ping", Value::Null);
    }
}
