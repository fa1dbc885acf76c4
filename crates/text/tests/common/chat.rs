//! A template that writes all that it is given, and a conversation with tools for it.

use outcore_text::{Conversation, Message, Tool, ToolCall};
use serde_json::json;

use super::conversations::object;

/// Writes all that it is given.
pub const WITH_TOOLS: &str = "{# <tool_call> #}{{ tools | tojson }}{{ style }}\
    {% for message in messages %}<|im_start|>\
    {% for key in ['role', 'content', 'reasoning_content', 'tool_calls', 'tool_call_id', 'name'] if key in message %}\
    {{ message[key] | tojson }}{% endfor %}<|im_end|>{% endfor %}";

pub fn round_trip(text: &str) -> Conversation {
    let function = object(json!({"name": "tide", "description": text, "parameters": {"z": 1.0, text: []}}));
    let call = |id: &str| ToolCall { id: id.into(), name: "tide".into(), arguments: object(json!({"at": text})) };
    let result = |id: &str| Message { tool_call_id: id.into(), ..Message::new("tool", format!("{id} {text}")) };
    let calls =
        Message { reasoning: text.into(), tool_calls: vec![call("a"), call("b")], ..Message::new("assistant", "") };
    Conversation {
        messages: vec![Message::new("user", "when?"), calls, result("b"), result("a")],
        tools: vec![Tool { function, strict: false, allowed: true }],
        variables: object(json!({"style": text})),
        ..Conversation::default()
    }
}
