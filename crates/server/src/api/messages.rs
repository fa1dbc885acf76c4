//! Anthropic's `/v1/messages`, and its `count_tokens`.

use std::sync::Arc;

use outcore::{Message, ToolCall};
use serde_json::{Value, json};

use super::common::{self, FieldNames};
use super::history::History;
use super::thinking::{self, ThinkingDefault};
use super::tools::{CustomToolKind, Tools};
use super::{Api, SseBuffer, merged, parts, unread};
use crate::ServerState;
use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::field::Field;
use crate::generation_request::{GenerationRequest, PromptSource};
use crate::outgoing::JsonBody;
use crate::output::{Block, BlockKind, FinishReason, ReplyChange, RequestOutput};
use crate::preprocessing::ScratchBudget;

const NAMES: FieldNames =
    FieldNames { prompt: "messages", schema: "output_config.format", max_tokens: "max_tokens", max_temperature: 1.0 };
/// Claude Code starts its system prompt with this line, which differs in each request.
const BILLING: &str = "x-anthropic-billing-header:";

pub(crate) struct Messages {
    shows_thinking: bool,
    /// Whether the response's thinking blocks are sent empty.
    omits_thinking: bool,
}

fn system(field: &Field, state: &ServerState) -> ApiResult<Option<Message>> {
    let text = parts::text(field)?;
    let dropped = text.starts_with(BILLING) && !state.settings.keep_billing_header;
    let text = if dropped { text.split_once('\n').map_or("", |(_, rest)| rest) } else { &text };
    Ok((!text.is_empty()).then(|| Message::new("system", text)))
}

fn read(body: &Field, state: &ServerState) -> ApiResult<(Messages, GenerationRequest)> {
    let mut history = History::new(Tools::read(body, CustomToolKind::Function)?);
    history.messages.extend(system(&body.get("system"), state)?);
    history.add_messages(&body.get("messages"))?;
    let continues = history.messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
    let (conversation, _) = common::conversation(body, history, ThinkingDefault::OnlyIfAsked, continues)?;
    let shows_thinking = thinking::is_shown(body)? && conversation.variables["enable_thinking"] == true;
    let omits_thinking = body.get("thinking").get("display").text_or_empty()? == "omitted";
    Ok((
        Messages { shows_thinking, omits_thinking },
        common::generation_request(body, state, &NAMES, PromptSource::Chat(conversation))?,
    ))
}

pub(crate) fn count_tokens(body: &Field, state: &Arc<ServerState>, scratch: &ScratchBudget) -> ApiResult<JsonBody> {
    let (_, request) = read(body, state)?;
    unread::check_and_log(body, state)?;
    let prompts = request.prompts(state, scratch)?;
    Ok(json!({"input_tokens": prompts[0].ids.len()}).into())
}

fn content_block(block: &Block, text: &str) -> Value {
    match &block.kind {
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call(name) => {
            let input = ToolCall::parse_arguments(text);
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}

fn ending(output: &RequestOutput) -> Value {
    let reply = &output.replies[0];
    let (reason, sequence) = match reply.reason() {
        None => (None, None),
        Some(FinishReason::Length) => (Some("max_tokens"), None),
        Some(FinishReason::ContextFull) => (Some("model_context_window_exceeded"), None),
        Some(_) if reply.calls().next().is_some() => (Some("tool_use"), None),
        Some(FinishReason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
        Some(FinishReason::End) => (Some("end_turn"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Anthropic's `usage` object, whose input does not include what was cached.
fn usage(output: &RequestOutput) -> Value {
    let usage = output.usage();
    json!({
        "input_tokens": output.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.tokens,
    })
}

impl Messages {
    fn hides(&self, block: &Block) -> bool {
        self.omits_thinking && block.kind == BlockKind::Reasoning
    }
}

impl Api for Messages {
    const ERROR_FORMAT: ErrorFormat = ErrorFormat::Anthropic;

    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        let limit = common::limit(body, &NAMES);
        limit.count(0, usize::MAX)?.ok_or_else(|| limit.expected("a whole number"))?;
        read(body, state)
    }

    fn shows_reasoning(&self) -> bool {
        self.shows_thinking
    }

    fn full_response(&self, output: &RequestOutput) -> Value {
        let shown = |block| content_block(block, if self.hides(block) { "" } else { &block.text });
        let content: Value = output.replies[0].blocks.iter().map(shown).collect();
        let id = format!("msg_{}", output.id);
        let model = &output.model;
        let usage = usage(output);
        let message = json!({
            "id": id, "type": "message", "role": "assistant", "model": model, "content": content, "usage": usage,
        });
        merged(message, ending(output))
    }

    fn start(&self, output: &RequestOutput, out: &mut SseBuffer) {
        out.named("message_start", json!({"message": self.full_response(output)}));
    }

    fn change(&self, output: &RequestOutput, _: usize, change: ReplyChange, out: &mut SseBuffer) {
        let blocks = &output.replies[0].blocks;
        let Some((index, block)) = blocks.iter().enumerate().next_back() else { return };
        match change {
            ReplyChange::Opened => {
                out.named("content_block_start", json!({"index": index, "content_block": content_block(block, "")}))
            }
            ReplyChange::Grew(_) if self.hides(block) => {}
            ReplyChange::Grew(text) => {
                let delta = match block.kind {
                    BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    BlockKind::Text => json!({"type": "text_delta", "text": text}),
                    BlockKind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                out.named("content_block_delta", json!({"index": index, "delta": delta}));
            }
            ReplyChange::Closed => out.named("content_block_stop", json!({"index": index})),
            ReplyChange::Finished => {}
        }
    }

    fn end(&self, output: &RequestOutput, out: &mut SseBuffer) {
        out.named("message_delta", json!({"delta": ending(output), "usage": usage(output)}));
        out.named("message_stop", Value::Null);
    }

    fn fail(&self, _: &RequestOutput, failure: &ApiError, out: &mut SseBuffer) {
        out.named("error", failure.body(ErrorFormat::Anthropic));
    }

    fn ping(&self, out: &mut SseBuffer) {
        out.named("ping", Value::Null);
    }
}
