//! One turn of a conversation.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::parse_json;

/// One turn of a conversation. In JSON it is as OpenAI's chat completions have it, with text only.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(expecting = "a message with a role and a content")]
pub struct Message {
    /// Usually `system`, `developer`, `user`, `assistant` or `tool`.
    #[serde(deserialize_with = "role")]
    pub role: String,
    #[serde(deserialize_with = "content")]
    pub content: String,
    /// Who speaks, where several have one role.
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    /// What an assistant thought first.
    #[serde(default, alias = "reasoning_content", deserialize_with = "or_default")]
    pub reasoning: String,
    #[serde(default, deserialize_with = "or_default")]
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result a tool's message is.
    #[serde(default, deserialize_with = "or_default")]
    pub tool_call_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// Arguments that are no JSON object, as those of a reply that was cut short, stay as text.
    pub fn parse_arguments(text: &str) -> Map<String, Value> {
        let text = text.trim();
        match parse_json(text.as_bytes()) {
            Ok(Value::Object(arguments)) => arguments,
            _ if text.is_empty() => Map::new(),
            _ => Map::from_iter([("input".into(), text.into())]),
        }
    }
}

impl<'de> Deserialize<'de> for ToolCall {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let call = Value::deserialize(deserializer)?;
        let name =
            call["function"]["name"].as_str().ok_or(D::Error::custom("a tool call needs a function with a name"))?;
        let arguments = match &call["function"]["arguments"] {
            Value::Object(fields) => fields.clone(),
            other => Self::parse_arguments(other.as_str().unwrap_or_default()),
        };
        Ok(Self { id: call["id"].as_str().unwrap_or_default().into(), name: name.into(), arguments })
    }
}

/// Each role, with the other names that data sets and libraries have for it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human"]),
    ("assistant", &["ai", "bot", "gpt", "model"]),
    ("tool", &["function", "ipython", "observation"]),
];

impl Message {
    /// The role that templates know for this `name`, in any letter case: `user` for `Human`, and so on.
    pub fn known_role(name: &str) -> Option<&'static str> {
        let is_named = |own: &&str| own.eq_ignore_ascii_case(name.trim());
        ROLES.into_iter().find(|(role, others)| is_named(role) || others.iter().any(is_named)).map(|(role, _)| role)
    }

    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Templates compare roles with lower-case names, and some drop a message whose role they do not know.
fn role<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    Ok(Message::known_role(&name).map_or_else(|| name.trim().to_lowercase(), String::from))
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
