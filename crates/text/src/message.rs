//! One turn of a conversation.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// One turn of a conversation. In JSON, `content` is a string or a list of text parts, and other fields are ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(expecting = "a message with a role and a content")]
pub struct Message {
    /// Usually `system`, `developer`, `user`, `assistant` or `tool`.
    #[serde(deserialize_with = "role")]
    pub role: String,
    #[serde(deserialize_with = "content")]
    pub content: String,
    /// Who speaks, where several have one role.
    #[serde(skip)]
    pub name: String,
    /// What an assistant thought first.
    #[serde(skip)]
    pub reasoning: String,
    #[serde(skip)]
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result a tool's message is.
    #[serde(skip)]
    pub tool_call_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: serde_json::Map<String, Value>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

/// Templates compare roles with lower-case names, and some drop a message whose role they do not know.
fn role<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(String::deserialize(deserializer)?.trim().to_lowercase())
}

fn content<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    fn text(part: &Value) -> Result<&str, String> {
        part["text"].as_str().ok_or_else(|| format!("a part of type {} has no text, and only text works", part["type"]))
    }
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Array(parts) => {
            Ok(parts.iter().map(text).collect::<Result<Vec<_>, _>>().map_err(D::Error::custom)?.join("\n"))
        }
        _ => Err(D::Error::custom("content must be a string or a list of text parts")),
    }
}
