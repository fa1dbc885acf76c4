//! The items of a request to `/v1/responses`, as messages.

use outcore::{Message, ToolCall};
use serde_json::Value;

use super::history::{FAILED, History, custom_call, function_call, result};
use super::parts::{self, Content};
use super::tools::qualified_name;
use crate::error::ApiResult;
use crate::field::Field;

/// The fields of a built-in tool's call that are not its arguments.
const BOOKKEEPING: [&str; 6] = ["call_id", "caller", "execution", "id", "status", "type"];

pub(super) fn add_input<'a>(history: &mut History<'a>, input: &Field<'a>) -> ApiResult<()> {
    match input.value {
        Value::String(text) => history.messages.push(Message::new("user", text)),
        Value::Array(items) if !items.is_empty() => {
            for item in input.list()? {
                item.object()?;
                add_item(history, &item)?;
                join_replies(&mut history.messages);
            }
        }
        _ => return Err(input.expected("a string, or a list with at least one item")),
    }
    Ok(())
}

fn add_item<'a>(history: &mut History<'a>, item: &Field<'a>) -> ApiResult<()> {
    let is_reference = item.value["role"].is_null() && item.value["id"].is_string();
    let untyped = if is_reference { "item_reference" } else { "message" };
    let call_id = item.get("call_id");
    match item.get("type").optional(Field::text)?.unwrap_or(untyped) {
        "message" => history.add_message(item)?,
        "reasoning" => {
            let whole = parts::text(&item.get("content"))?;
            let reasoning = if whole.is_empty() { parts::text(&item.get("summary"))? } else { whole };
            if !reasoning.is_empty() {
                history.messages.push(Message { reasoning, ..Message::new("assistant", "") });
            }
        }
        "function_call" => add_call(history, item, function_call(&call_id, item, &item.get("arguments"))?)?,
        "custom_tool_call" => add_call(history, item, custom_call(&call_id, item)?)?,
        "function_call_output" | "custom_tool_call_output" => {
            item.get("namespace").text_or_empty()?;
            history.add_result(&call_id, &item.get("name"), &item.get("output"))?;
        }
        "item_reference" => {
            return Err(item.invalid(
                "an item_reference needs a stored response, and this server stores nothing; set store: false, so that \
                 the client sends whole items",
            ));
        }
        "additional_tools" => {
            item.get("role").text_or_empty()?;
            history.tools.add_list(&item.get("tools"))?;
        }
        "tool_search_output" => {
            let found = item.get("tools");
            history.tools.add_list(&found)?;
            let names: Value = found.list()?.map(|tool| tool.value["name"].clone()).collect();
            let result = Message::new("tool", format!("Found these tools: {names}"));
            if let Some(id) = call_id.optional(Field::text)? {
                history.messages.push(Message { tool_call_id: id.into(), ..result });
            }
            item.get("execution").text_or_empty()?;
        }
        "configuration_update" => {
            let effort = item.get("reasoning").section()?.get("effort");
            if !effort.is_absent() {
                history.effort = Some(effort);
            }
        }
        "current_time_reminder" => {
            let time = item.get("current_time").text()?;
            history.messages.push(Message::new("system", format!("The time is {time}.")));
        }
        // Codex passes what one of its agents tells another in this form.
        "agent_message" => {
            let message = Message { name: item.get("author").text_or_empty()?.into(), ..Message::new("user", "") };
            history.messages.push(Message { content: parts::text(&item.get("content"))?, ..message });
            item.use_all();
        }
        "compaction" => {
            let mut content = Content::default();
            content.add_unsupported(item, "compaction", item);
            history.messages.push(Message::new("user", content.text));
        }
        // What another provider's servers did. Their tools are skipped, and so is their part in a history.
        "program" | "program_output" | "reasoning_deadline" => item.skip(),
        kind if kind.starts_with("mcp_") || (kind.ends_with("_call") && call_id.is_absent()) => item.skip(),
        // A built-in tool that the client ran, such as `shell`, is no longer offered. What it did still counts.
        kind if kind.ends_with("_call") => {
            let fields = item.use_all().as_object().into_iter().flatten();
            let arguments = fields.filter(|(key, _)| !BOOKKEEPING.contains(&key.as_str()));
            let call = ToolCall {
                id: call_id.text()?.into(),
                name: kind.trim_end_matches("_call").into(),
                arguments: arguments.map(|(key, value)| (key.clone(), value.clone())).collect(),
            };
            add_call(history, item, call)?;
        }
        kind if kind.ends_with("_call_output") => add_built_in_result(history, item)?,
        _ => return Err(item.get("type").expected("message, reasoning, or a tool's call or output")),
    }
    Ok(())
}

fn add_call(history: &mut History, item: &Field, call: ToolCall) -> ApiResult<()> {
    let name = qualified_name(item.get("namespace").text_or_empty()?, &call.name);
    history.messages.push(Message { tool_calls: vec![ToolCall { name, ..call }], ..Message::new("assistant", "") });
    Ok(())
}

fn add_built_in_result(history: &mut History, item: &Field) -> ApiResult<()> {
    let id = item.any(&["call_id", "id"]);
    let output = item.any(&["output", "status"]);
    let kind = item.get("type").text()?;
    item.use_all();
    let mut message = match output.value {
        Value::Object(_) if ["computer_call_output", "video_read_call_output"].contains(&kind) => {
            let mut content = Content::default();
            content.add_unsupported(item, output.value["type"].as_str().unwrap_or(kind), item);
            Message { tool_call_id: id.text_or_empty()?.into(), ..Message::new("tool", content.text) }
        }
        _ => result(&id, &output)?,
    };
    if item.value["status"] == "failed" {
        message.content.insert_str(0, FAILED);
    }
    history.messages.push(message);
    Ok(())
}

/// The items of one of the model's turns become one message: its reasoning, its text and then its calls.
fn join_replies(messages: &mut Vec<Message>) {
    let [.., earlier, later] = &mut messages[..] else { return };
    let is_one_turn = !later.tool_calls.is_empty() || earlier.content.is_empty() || !earlier.tool_calls.is_empty();
    if earlier.role != "assistant" || later.role != "assistant" || !is_one_turn {
        return;
    }
    for (text, more) in [(&mut earlier.reasoning, &later.reasoning), (&mut earlier.content, &later.content)] {
        text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
    }
    earlier.tool_calls.append(&mut later.tool_calls);
    messages.pop();
}
