//! Upper estimates of the heap that a request's JSON takes, before and after it is parsed.

use std::iter::Sum;
use std::ops::Add;

use outcore::{Conversation, Message, Tool};
use serde_json::{Map, Value};

/// A value in a list, with its share of the list's unused end.
const ITEM_BYTES: usize = 96;
/// A key and its entry in an object's table, beside its value.
const KEY_BYTES: usize = 96;
/// The least that a list or an object allocates.
const CONTAINER_BYTES: usize = 256;
/// What the allocator adds to a string.
const STRING_BYTES: usize = 32;
/// The most that a template indents each level of JSON by.
const INDENT: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// The bytes of the text, as it would be written out.
    pub text: usize,
    /// The bytes of the values that hold that text.
    pub structure: usize,
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { text: self.text + other.text, structure: self.structure + other.structure }
    }
}

impl Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// The length of `text` inside a JSON string.
pub(crate) fn escaped_length(text: &str) -> usize {
    let length = |byte| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..0x20 => 6,
        _ => 1,
    };
    text.bytes().map(length).sum()
}

/// The base64 of the images and files in a history, which a reader replaces with a line.
fn media_bytes(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(media_bytes).sum(),
        Value::Object(_) if value["type"] == "tool_use" => 0,
        Value::Object(fields) => {
            let field = |(key, field): (&String, &Value)| match (&**key, field) {
                ("data", Value::String(data)) if value["type"] != "text" => data.len(),
                ("url" | "image_url" | "file_data", Value::String(url)) => url.len(),
                ("arguments", _) => 0,
                _ => media_bytes(field),
            };
            fields.iter().map(field).sum()
        }
        _ => 0,
    }
}

/// What one pass over unparsed JSON tells of it.
pub(crate) struct JsonScan {
    /// About how many values the JSON has.
    pub values: usize,
    /// What parsing would allocate. The text includes the buffer in which a string with escapes is built.
    pub footprint: Footprint,
}

impl JsonScan {
    pub fn of(json: &[u8]) -> Self {
        let mut values = 0;
        let mut structure = 0;
        let mut quoted = false;
        let mut escaped = false;
        let mut string_start = 0;
        let mut has_escape = false;
        let mut buffer = 0;
        let mut may_have_surrogate = false;
        for (at, &byte) in json.iter().enumerate() {
            if !quoted {
                values += usize::from(matches!(byte, b',' | b'[' | b'{'));
                structure += match byte {
                    b',' => ITEM_BYTES,
                    b':' => KEY_BYTES,
                    b'[' | b'{' => CONTAINER_BYTES + ITEM_BYTES,
                    b'"' => STRING_BYTES,
                    _ => 0,
                };
                string_start = at;
                has_escape = false;
            } else if has_escape {
                buffer = buffer.max(at - string_start);
            }
            may_have_surrogate |=
                byte == b'\\' && json.get(at + 1..at + 3).is_some_and(|next| next.eq_ignore_ascii_case(b"ud"));
            quoted ^= byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            has_escape |= escaped;
        }
        // Half of a surrogate pair is repaired in a copy.
        let copies = 1 + usize::from(may_have_surrogate);
        Self { values, footprint: Footprint { text: copies * json.len() + buffer, structure } }
    }
}

impl Footprint {
    pub fn bytes(self) -> usize {
        self.text + self.structure
    }

    pub fn of_value(value: &Value) -> Self {
        Self::at_depth(value, 0)
    }

    fn of_text(text: &str) -> Self {
        Self { text: escaped_length(text), structure: STRING_BYTES }
    }

    fn at_depth(value: &Value, depth: usize) -> Self {
        let own = Self { text: INDENT * (depth + 1), structure: ITEM_BYTES };
        own + match value {
            Value::String(text) => Self::of_text(text),
            Value::Array(items) => Self::container(depth) + items.iter().map(|it| Self::at_depth(it, depth + 1)).sum(),
            Value::Object(fields) => Self::of_fields(fields, depth),
            Value::Null | Value::Bool(_) | Value::Number(_) => Self { text: 8, structure: 0 },
        }
    }

    fn container(depth: usize) -> Self {
        Self { text: INDENT * (depth + 1), structure: CONTAINER_BYTES }
    }

    fn of_fields(fields: &Map<String, Value>, depth: usize) -> Self {
        let entry = Self { text: 0, structure: KEY_BYTES };
        let field = |(key, value): (&String, &Value)| entry + Self::of_text(key) + Self::at_depth(value, depth + 1);
        Self::container(depth) + fields.iter().map(field).sum()
    }

    /// What a reader makes of a parsed `body`: a copy, with each call's arguments parsed, token ids as numbers, and
    /// no images.
    pub fn of_reading(body: &Value) -> Self {
        let field = |(key, value): (&String, &Value)| match &**key {
            "prompt" | "tokens" => Self::of_prompts(value),
            "messages" | "input" => {
                let all = Self::of_value(value) + Self::of_arguments_in(value);
                Self { text: all.text - media_bytes(value), ..all }
            }
            _ => Self::of_value(value),
        };
        body.as_object().into_iter().flatten().map(field).sum()
    }

    fn of_prompts(prompts: &Value) -> Self {
        match prompts {
            Value::Array(items) => Self::container(0) + items.iter().map(Self::of_prompts).sum(),
            Value::Number(_) => Self { text: 0, structure: size_of::<u32>() },
            other => Self::of_value(other),
        }
    }

    fn of_arguments_in(value: &Value) -> Self {
        let field = |(key, value): (&String, &Value)| match (&**key, value) {
            ("arguments" | "input", Value::String(json)) => Self { text: 0, ..JsonScan::of(json.as_bytes()).footprint },
            _ => Self::of_arguments_in(value),
        };
        match value {
            Value::Array(items) => items.iter().map(Self::of_arguments_in).sum(),
            Value::Object(fields) => fields.iter().map(field).sum(),
            _ => Self::default(),
        }
    }

    pub fn of_tools(tools: &[Tool]) -> Self {
        tools.iter().map(|tool| Self::of_fields(&tool.function, 1)).sum()
    }

    /// The footprint of a conversation as a template gets it.
    pub fn of_conversation(conversation: &Conversation) -> Self {
        let object = Self { text: 0, structure: CONTAINER_BYTES + 2 * KEY_BYTES };
        let message = |message: &Message| {
            let Message { role, content, name, reasoning, tool_calls, tool_call_id } = message;
            let texts = [role, content, name, reasoning, tool_call_id].into_iter().filter(|text| !text.is_empty());
            let calls = tool_calls.iter().map(|call| {
                object
                    + object
                    + Self::of_text(&call.id)
                    + Self::of_text(&call.name)
                    + Self::of_fields(&call.arguments, 0)
            });
            object + texts.map(|text| Self::of_text(text)).sum() + calls.sum()
        };
        let messages: Self = conversation.messages.iter().map(message).sum();
        messages + Self::of_tools(&conversation.tools) + Self::of_fields(&conversation.variables, 0)
    }
}
