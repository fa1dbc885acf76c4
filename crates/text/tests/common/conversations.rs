//! Conversations from a word for each turn.

use outcore_text::{ChatTemplate, Conversation, Error, Message, Tokenizer, Tool, ToolCall};
use serde_json::{Map, Value, json};

pub fn object(value: Value) -> Map<String, Value> {
    value.as_object().unwrap().clone()
}

pub fn tool(function: Value) -> Tool {
    Tool { function: object(function), strict: false, allowed: true }
}

/// From a word for each turn: a role, `silence` for an empty answer, `call`, `calls`, `text+call`, `thought+call`,
/// `thought+assistant` or `result`. Each text, call and result has a word of its own, which starts with `word`.
pub fn conversation(turns: &str, with_tools: bool) -> Conversation {
    let mut unanswered = Vec::new();
    let message = |(at, turn): (usize, &str)| {
        let text = format!("word{at:04}t: café \"<b>\",\n  it's");
        let call = |letter: char| ToolCall {
            id: format!("call{at:04}{letter}"),
            name: "tide".into(),
            arguments: object(
                json!({"port": format!("word{at:04}{letter}"), "items": [1.5, "é'", null], "on": {"z": true}}),
            ),
        };
        let mut message = match turn.trim_start_matches("thought+") {
            "silence" => Message::new("assistant", ""),
            "call" => Message { tool_calls: vec![call('a')], ..Message::new("assistant", "") },
            "calls" => Message { tool_calls: vec![call('a'), call('b')], ..Message::new("assistant", "") },
            "text+call" => Message { tool_calls: vec![call('a')], ..Message::new("assistant", text) },
            "result" => Message { tool_call_id: unanswered.pop().unwrap_or_default(), ..Message::new("tool", text) },
            role => Message::new(role, text),
        };
        message.reasoning.extend(turn.starts_with("thought+").then_some("Let me see."));
        if message.role == "assistant" {
            unanswered = message.tool_calls.iter().rev().map(|call| call.id.clone()).collect();
        }
        message
    };
    let port = json!({"type": "string", "description": "Its name", "enum": ["Brest", "Cádiz"], "default": "Brest"});
    let properties =
        json!({"port": port, "items": {"type": "array", "items": {"type": "number"}, "description": "Days"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["port"]});
    let tide = tool(json!({"name": "tide", "description": "wordlisted: \"High\" water", "parameters": parameters}));
    let messages = turns.split(' ').enumerate().map(message).collect();
    Conversation { messages, tools: Vec::from_iter(with_tools.then_some(tide)), ..Conversation::default() }
}

pub fn text(template: &ChatTemplate, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<String, Error> {
    Ok(tokenizer.decode(&template.prompt(tokenizer, conversation)?.ids))
}
