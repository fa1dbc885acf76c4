//! Puts a conversation's messages into a shape that its template accepts, and loses no text on the way.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::{Dialect, Tool};
use crate::{Message, ToolCall};

/// What a template renders. Others raise an exception, or drop the message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerance {
    pub system: bool,
    pub late_system: bool,
    /// Two messages of one role in a row.
    pub repeats: bool,
    /// A turn of the assistant's before any of the user's.
    pub assistant_first: bool,
}

impl Tolerance {
    pub fn of(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let keeps = |roles: &[&str]| {
            let text = |index: usize| format!("message {index}");
            let messages = roles.iter().enumerate().map(|(index, role)| json!({"role": role, "content": text(index)}));
            render(messages.collect()).is_some_and(|prompt| (0..roles.len()).all(|index| prompt.contains(&text(index))))
        };
        let system = keeps(&["system", "user"]);
        Self {
            system,
            late_system: keeps(&["system", "user", "assistant", "system", "user"]),
            repeats: keeps(&["user", "user"]),
            assistant_first: keeps(&["assistant", "user"]) && (!system || keeps(&["system", "assistant", "user"])),
        }
    }
}

/// The `tools` that a template gets.
pub(crate) fn tools(tools: &[Tool], dialect: Dialect) -> Vec<Value> {
    let entry = |tool: &Tool| {
        let mut function = tool.function.clone();
        // gpt-oss's template fails without one.
        if dialect.is_harmony() {
            function.entry("description").or_insert("".into());
        }
        json!({"type": "function", "function": function})
    };
    tools.iter().map(entry).collect()
}

/// The `messages` that a template gets. What is done to one depends only on those before it, so that a longer
/// conversation keeps its prefix.
pub(crate) fn messages(given: &[Message], offered: &[Tool], dialect: Dialect, tolerance: Tolerance) -> Vec<Value> {
    let taught =
        (!dialect.lists_tools && !offered.is_empty()).then(|| Message::new("system", dialect.instructions(offered)));
    let opening = given.iter().take_while(|message| is_system(message)).count();
    let mut kept: Vec<Message> = Vec::new();
    let mut has_turn = false;
    for (index, message) in given[..opening].iter().chain(&taught).chain(&given[opening..]).enumerate() {
        let (mut message, last) = (without_reasoning(message, dialect), kept.last().map_or("", |it| &it.role));
        let mut joins = !tolerance.repeats;
        if is_system(&message) {
            let late = index >= opening + usize::from(taught.is_some());
            let stays = if late { tolerance.late_system } else { tolerance.system };
            // A user's turn after a result would end the model's own, and its template would drop its reasoning.
            message.role = if late && last == "tool" && !stays {
                "tool"
            } else if stays {
                "system"
            } else {
                "user"
            }
            .into();
            joins |= !late || message.role == "tool";
        } else if !dialect.has_tools {
            joins |= message.role == "tool" && kept.last().is_some_and(|it| !it.tool_call_id.is_empty());
            spell_out(&mut message, dialect);
        } else {
            joins &= message.role != "tool";
        }
        if message.role == "assistant" && !tolerance.assistant_first && !has_turn {
            kept.push(Message::new("user", ""));
        }
        has_turn |= !is_system(&message);
        match kept.last_mut().filter(|last| joins && last.role == message.role && last.tool_calls.is_empty()) {
            Some(last) => {
                if !message.name.is_empty() && message.name != last.name {
                    message.content.insert_str(0, &format!("{}: ", message.name));
                }
                add_paragraph(&mut last.content, &message.content);
                last.tool_calls = message.tool_calls;
            }
            None => kept.push(message),
        }
    }
    if dialect.notation.separator.is_none() {
        kept = one_call_each(kept);
    }
    let mut names = HashMap::new();
    let entries = kept.iter().map(|message| {
        if message.role != "tool" {
            names = message.tool_calls.iter().rev().map(|call| (&call.id, &*call.name)).collect();
        }
        entry(message, names.get(&message.tool_call_id).copied(), dialect)
    });
    entries.collect()
}

fn is_system(message: &Message) -> bool {
    matches!(&*message.role, "system" | "developer")
}

fn add_paragraph(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

/// An answer may come back as it was generated. gpt-oss's template would refuse its reasoning, and Gemma 4's could
/// not drop it once its control tokens were text.
fn without_reasoning(message: &Message, dialect: Dialect) -> Message {
    let mut message = message.clone();
    if let (Some([open, close]), "assistant") = (dialect.reasoning_controls(), &*message.role) {
        message.content = message.content.split(close).filter_map(|part| part.split(open).next()).collect();
        message.reasoning = message.reasoning.replace(open, " ").replace(close, " ");
    }
    message
}

/// Writes calls and results as text, for a template that has no place for them.
fn spell_out(message: &mut Message, dialect: Dialect) {
    if message.role == "tool" {
        message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
        message.role = "user".into();
    }
    for ToolCall { name, arguments, .. } in std::mem::take(&mut message.tool_calls) {
        let call = dialect.write_calls([(&*name, &Value::Object(arguments))]);
        message.content += &if message.content.is_empty() { call } else { format!("\n{call}") };
    }
}

/// gpt-oss's template writes only a message's first call, and gives each result to the last call before it. Llama 3's
/// refuses a second call.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let (mut rest, mut out) = (messages.into_iter().peekable(), Vec::new());
    while let Some(message) = rest.next() {
        if message.tool_calls.is_empty() {
            out.push(message);
            continue;
        }
        let mut results: Vec<_> = std::iter::from_fn(|| rest.next_if(|it| it.role == "tool")).map(Some).collect();
        let mut places = HashMap::<String, VecDeque<usize>>::new();
        for (at, result) in results.iter().flatten().enumerate() {
            places.entry(result.tool_call_id.clone()).or_default().push_back(at);
        }
        let mut reasoning = message.reasoning;
        add_paragraph(&mut reasoning, &message.content);
        for call in message.tool_calls {
            let result = places.get_mut(&call.id).and_then(VecDeque::pop_front).and_then(|at| results[at].take());
            let (reasoning, name) = (std::mem::take(&mut reasoning), message.name.clone());
            out.push(Message { reasoning, name, tool_calls: vec![call], ..Message::new("assistant", "") });
            out.extend(result);
        }
        out.extend(results.into_iter().flatten());
    }
    out
}

/// Templates ask whether a key is there, so those without a value are left out.
fn entry(message: &Message, tool: Option<&str>, dialect: Dialect) -> Value {
    let mut entry = json!({"role": message.role, "content": message.content});
    if !message.name.is_empty() {
        entry["name"] = message.name.as_str().into();
    }
    if !message.reasoning.is_empty() {
        let key = if dialect.is_harmony() { "thinking" } else { "reasoning_content" };
        entry[key] = message.reasoning.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        let call = |ToolCall { id, name, arguments }: &ToolCall| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"type": "function", "id": dialect.call_id(id), "function": function})
        };
        entry["tool_calls"] = message.tool_calls.iter().map(call).collect();
    }
    if message.role == "tool" {
        entry["tool_call_id"] = dialect.call_id(&message.tool_call_id).into();
        tool.into_iter().for_each(|name| entry["name"] = name.into());
    }
    entry
}
