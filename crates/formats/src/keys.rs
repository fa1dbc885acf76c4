//! How a reader accounts for every key of a file.
//!
//! A reader logs each key that it asks for. What is left afterwards must match its patterns of harmless keys, or is
//! refused by name. So a key that nobody has thought of stops a model, and does not change its answers.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value as Json;

/// The keys, or the names of tensors, that a reader has accounted for.
#[derive(Debug, Default)]
pub struct KeyLog(RefCell<HashSet<String>>);

impl KeyLog {
    pub fn note(&self, key: &str) {
        self.0.borrow_mut().insert(key.into());
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.borrow().contains(key)
    }
}

/// Patterns with white space between them. A `*` at either end of one stands for any text.
#[derive(Clone, Copy, Debug)]
pub struct KeyPatterns(pub &'static str);

impl KeyPatterns {
    pub const ALL: Self = Self("*");
    pub const NONE: Self = Self("");

    pub fn matches(self, key: &str) -> bool {
        self.0.split_whitespace().any(|pattern| {
            let text = pattern.trim_matches('*');
            match (pattern.starts_with('*'), pattern.ends_with('*')) {
                (true, true) => key.contains(text),
                (true, false) => key.ends_with(text),
                (false, true) => key.starts_with(text),
                (false, false) => key == text,
            }
        })
    }
}

/// Which of the unread keys of a JSON file stand in the way.
///
/// transformers and PEFT keep any key that a trainer leaves in such a file, and act only on those that they know. They
/// know more with each release, so a key counts as theirs if its name speaks of the computation and it is switched on.
#[derive(Clone, Copy, Debug)]
pub struct JsonKeys {
    /// Names that speak of the computation.
    pub significant: KeyPatterns,
    /// The significant names that are known to change nothing.
    pub harmless: KeyPatterns,
}

impl JsonKeys {
    pub fn refuses(self, key: &str, value: &Json) -> bool {
        let key = key.to_lowercase();
        self.significant.matches(&key) && !self.harmless.matches(&key) && !is_off(value)
    }
}

fn is_off(value: &Json) -> bool {
    match value {
        Json::Null => true,
        Json::Bool(flag) => !flag,
        Json::Number(number) => number.as_f64() == Some(0.0),
        Json::String(text) => text.is_empty() || text == "none",
        Json::Array(items) => items.is_empty(),
        Json::Object(fields) => fields.is_empty(),
    }
}
