//! A call's arguments, from the model's notation to JSON, as they arrive.

use serde_json::Value;

use super::scanner::Scanner;
use super::{GEMMA_QUOTE, escaped};

/// Reads one object. JSON passes as it is, and Gemma's bare keys and quotation marks become JSON's.
#[derive(Clone, Debug, Default)]
pub(super) struct Object {
    depth: usize,
    within: Within,
    /// A bare key, a number or a literal.
    word: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Within {
    #[default]
    Nothing,
    String,
    Escape,
    GemmaString,
}

impl Object {
    /// Adds to `out`, and returns whether the object has ended.
    pub fn read(&mut self, input: &mut Scanner, out: &mut String) -> bool {
        while let Some(next) = input.text.chars().next() {
            match (self.within, next) {
                (Within::GemmaString, _) => {
                    let (text, mark) = input.until(&[GEMMA_QUOTE]);
                    *out += &escaped(&text);
                    if mark.is_none() {
                        return false;
                    }
                    out.push('"');
                    self.within = Within::Nothing;
                    continue;
                }
                (Within::Nothing, '<') => {
                    let Some(quotes) = input.strip(0, GEMMA_QUOTE) else { return false };
                    self.end_word(next, out);
                    // Any other mark ends an object that the model has left open.
                    if !quotes {
                        return true;
                    }
                    out.push('"');
                    self.within = Within::GemmaString;
                    continue;
                }
                (Within::Nothing, '{' | '[' | '}' | ']' | ',' | ':' | '"') => {
                    self.end_word(next, out);
                    out.push(next);
                    match next {
                        '{' | '[' => self.depth += 1,
                        '}' | ']' => self.depth = self.depth.saturating_sub(1),
                        '"' => self.within = Within::String,
                        _ => {}
                    }
                    if self.depth == 0 {
                        input.take(1);
                        return true;
                    }
                }
                (Within::Nothing, _) if self.word.is_empty() && next.is_whitespace() => out.push(next),
                (Within::Nothing, _) => self.word.push(next),
                (Within::String, _) if next < ' ' => *out += &escaped(&next.to_string()),
                (within, _) => {
                    out.push(next);
                    self.within = match (within, next) {
                        (Within::String, '\\') => Within::Escape,
                        (Within::String, '"') => Within::Nothing,
                        _ => Within::String,
                    };
                }
            }
            input.take(next.len_utf8());
        }
        false
    }

    fn end_word(&mut self, next: char, out: &mut String) {
        let word = std::mem::take(&mut self.word);
        let (word, space) = word.split_at(word.trim_end().len());
        match literal(word).filter(|_| next != ':') {
            Some((json, _)) => *out += json,
            None if word.is_empty() => {}
            None => *out += &Value::from(word).to_string(),
        }
        *out += space;
    }
}

/// Reads Qwen's `<parameter=KEY>` elements, up to the end of their function.
#[derive(Clone, Debug, Default)]
pub(super) struct Parameters {
    /// The function's.
    schema: Value,
    /// Whether a grammar holds the call to that, so that all but plain strings are written as JSON.
    enforced: bool,
    count: usize,
    at: At,
}

#[derive(Clone, Debug, Default)]
enum At {
    #[default]
    Between,
    Key,
    /// Before the line end that follows a key.
    Start(String),
    Text,
    /// A value that needs its whole text to be understood, with its key.
    Whole(String, String),
}

const PARAMETER: &str = "<parameter=";
const PARAMETER_ENDS: [&str; 2] = ["\n</parameter>", "</parameter>"];

impl Parameters {
    pub fn new(schema: Value, enforced: bool) -> Self {
        Self { schema, enforced, ..Self::default() }
    }

    /// Whether all that have started have ended.
    pub fn are_whole(&self) -> bool {
        matches!(self.at, At::Between)
    }

    /// Adds to `out`, which has the opening brace. Once they have ended, returns the mark that ended them.
    pub fn read(&mut self, input: &mut Scanner, out: &mut String) -> Option<&'static str> {
        loop {
            self.at = match &mut self.at {
                At::Between => match input.until(&[PARAMETER, "</function>", "</tool_call>"]).1 {
                    Some(PARAMETER) => At::Key,
                    mark => return mark.inspect(|_| out.push('}')),
                },
                At::Key => {
                    let key = input.through(">")?.trim().to_owned();
                    *out += &format!("{}{}: ", if self.count == 0 { "" } else { ", " }, Value::from(&*key));
                    self.count += 1;
                    At::Start(key)
                }
                At::Start(key) => {
                    input.strip(0, "\n")?;
                    let own = &self.schema["properties"][&*key];
                    if is_plain_text(own) || !self.enforced && own["type"] == "string" {
                        out.push('"');
                        At::Text
                    } else {
                        At::Whole(std::mem::take(key), String::new())
                    }
                }
                At::Text => {
                    let (text, mark) = input.until(&PARAMETER_ENDS);
                    *out += &escaped(&text);
                    mark?;
                    out.push('"');
                    At::Between
                }
                At::Whole(key, whole) => {
                    let (text, mark) = input.until(&PARAMETER_ENDS);
                    *whole += &text;
                    mark?;
                    *out += &typed(whole, &self.schema["properties"][&*key], self.enforced);
                    At::Between
                }
            };
        }
    }
}

/// Whether a schema asks for a string, and for nothing more than one of a list.
pub(super) fn is_plain_text(schema: &Value) -> bool {
    const NEUTRAL: [&str; 6] = ["type", "enum", "description", "title", "default", "examples"];
    schema["type"] == "string" && schema.as_object().is_some_and(|it| it.keys().all(|key| NEUTRAL.contains(&&**key)))
}

/// A value's JSON. Unless a grammar wrote it as JSON, it is a string, with any quotation marks that it has, or
/// something else that its schema allows.
fn typed(text: &str, schema: &Value, is_json: bool) -> String {
    let branches = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten().chain([schema]);
    let listed = branches.flat_map(|it| it["type"].as_array().map_or(std::slice::from_ref(&it["type"]), |all| all));
    let types: Vec<&str> = listed.filter_map(Value::as_str).collect();
    let allowed = |value: &Value| match value {
        Value::Null => types.contains(&"null"),
        Value::Bool(_) => types.contains(&"boolean"),
        Value::Number(_) => types.contains(&"number") || types.contains(&"integer"),
        _ => types.iter().any(|&kind| kind != "string" && kind != "null") || schema.to_string().contains("$ref"),
    };
    match literal(text.trim()) {
        Some((json, _)) if is_json => json.into(),
        Some((json, value)) if !value.is_string() && (!types.contains(&"string") || allowed(&value)) => json.into(),
        _ => Value::from(text).to_string(),
    }
}

/// JSON, or one of the Python words that templates write in its place.
fn literal(text: &str) -> Option<(&str, Value)> {
    let json = match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        text => text,
    };
    Some((json, serde_json::from_str(json).ok()?))
}
