//! Anthropic's `/v1/messages`, and its `count_tokens`.

use outcore::{Conversation, Message, ToolCall};
use serde_json::{Map, Value, json};

use super::reading::{self, Names, refuse_unless};
use super::{Api, Frames, merged};
use crate::Shared;
use crate::answer::{Answer, Block, Change, Kind, Reason};
use crate::error::{Failure, Shape};
use crate::field::{Field, Read};
use crate::order::{Order, Source};

const NAMES: Names = Names {
    prompt: "messages",
    schema: "output_config.format",
    max_tokens: "max_tokens",
    stop: "stop_sequences",
    hottest: 1.0,
};
/// Claude Code starts its system prompt with this line, which differs in each request.
const BILLING: &str = "x-anthropic-billing-header:";
/// The thinking budgets from which the effort is medium, and high.
const BUDGETS: [usize; 2] = [4096, 16384];

pub(crate) struct Messages {
    thinks: bool,
    /// Its blocks of thinking are empty.
    omits: bool,
}

fn system(field: &Field, shared: &Shared) -> Read<Option<Message>> {
    let text = reading::content(field)?;
    let dropped = text.starts_with(BILLING) && !shared.settings.keep_billing_header;
    let text = if dropped { text.split_once('\n').map_or("", |(_, rest)| rest) } else { &text };
    Ok((!text.is_empty()).then(|| Message::new("system", text)))
}

/// Results of tools become messages of their own, before the rest of their turn.
fn add_turn(field: &Field, messages: &mut Vec<Message>) -> Read<()> {
    let (role, content) = (field.get("role").one_of(&["user", "assistant", "system"])?, field.get("content"));
    let (mut message, mut texts, before) = (Message::new(role, ""), Vec::new(), messages.len());
    let blocks = match content.value {
        Value::Array(_) => content.objects()?,
        _ => content.text().map(|text| texts.push(text)).map(|()| Vec::new())?,
    };
    for block in &blocks {
        match block.get("type").text()? {
            "thinking" => message.reasoning += block.get("thinking").text()?,
            "redacted_thinking" | "server_tool_use" => {}
            // The results of another provider's own tools, which are skipped.
            kind if kind.ends_with("_tool_result") => {}
            "tool_use" => {
                message.tool_calls.push(reading::tool_call(&block.get("id"), &block.get("name"), &block.get("input"))?)
            }
            "tool_result" => {
                let mut result = reading::tool_result(&block.get("tool_use_id"), &block.get("content"))?;
                if block.get("is_error").flag(false)? || block.value["status"] == "failed" {
                    result.content.insert_str(0, "Error: ");
                }
                messages.push(result);
            }
            _ => texts.push(reading::text_part(block)?),
        }
    }
    message.content = texts.join("\n");
    if messages.len() == before || !texts.is_empty() {
        messages.push(message);
    }
    Ok(())
}

/// As at Anthropic, a model thinks only when it is asked to.
fn variables(body: &Field, thinking: &Field) -> Read<Map<String, Value>> {
    let kind = thinking.optional(|it| it.get("type").one_of(&["enabled", "adaptive", "between_tools", "disabled"]))?;
    let mut variables = reading::variables(body, &body.get("output_config").get("effort"))?;
    if let Some(budget) = thinking.get("budget_tokens").count(0, usize::MAX)? {
        let effort = ["low", "medium", "high"][BUDGETS.partition_point(|&least| least <= budget)];
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    if body.get("chat_template_kwargs").get("enable_thinking").is_absent() {
        variables.insert("enable_thinking".into(), kind.is_some_and(|kind| kind != "disabled").into());
    }
    Ok(variables)
}

fn read(body: &Field, shared: &Shared) -> Read<(Messages, Order)> {
    refuse_unless(body, &[("container", "null"), ("mcp_servers", "[]")])?;
    let (turns, mut messages) = (body.get("messages").objects()?, Vec::from_iter(system(&body.get("system"), shared)?));
    if turns.is_empty() {
        return Err(body.get("messages").fails("give at least one message"));
    }
    turns.iter().try_for_each(|turn| add_turn(turn, &mut messages))?;
    let custom = |tool: &Field| match tool.get("type").text_or_empty()? {
        "" | "custom" => Ok(vec![reading::tool(tool, "input_schema")?]),
        _ => Ok(Vec::new()),
    };
    let (format, thinking) = (body.get("output_config").section()?.get("format"), body.get("thinking").section()?);
    let schema = reading::format(&if format.is_absent() { body.get("output_format") } else { format })?;
    let mut conversation = Conversation {
        continues: messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty()),
        messages,
        tools: reading::tools(body, shared, custom)?,
        schema: schema.or(reading::response_format(body)?),
        variables: variables(body, &thinking)?,
        ..Conversation::default()
    };
    let choice = body.get("tool_choice").section()?;
    conversation.one_call = choice.get("disable_parallel_tool_use").flag(false)?;
    match choice.optional(|it| it.get("type").one_of(&["auto", "any", "tool", "none"]))? {
        Some("none") => reading::allow_only(&mut conversation, &[])?,
        Some("any") => reading::require_call(&mut conversation, &choice)?,
        Some("tool") => {
            reading::allow_only(&mut conversation, &[choice.get("name")])?;
            (conversation.must_call, conversation.one_call) = (true, true);
        }
        _ => {}
    }
    let (thinks, omits) = (conversation.variables["enable_thinking"] == true, thinking.value["display"] == "omitted");
    Ok((Messages { thinks, omits }, reading::order(body, shared, &NAMES, Source::Chat(conversation))?))
}

pub(crate) fn count_tokens(body: &Field, shared: &Shared) -> Read<Value> {
    let prompts = read(body, shared)?.1.prompts(shared)?;
    Ok(json!({"input_tokens": prompts[0].ids.len()}))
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

    fn read(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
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
