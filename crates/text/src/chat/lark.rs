//! Writes a grammar in `llguidance`'s Lark, rule by rule. Each method returns what stands for its part in a rule.

use serde_json::Value;

use crate::{Error, Grammar, Tokenizer};

pub(super) const ANY: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    lines: Vec<String>,
    /// The bytes of all lines.
    bytes: usize,
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// The condition that a terminal has nothing that matches `pattern`.
pub(super) fn lacking(pattern: &str) -> String {
    format!("& ~({ANY} {pattern} {ANY})")
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, lines: Vec::new(), bytes: 0 }
    }

    pub fn source(&self, start: &str) -> String {
        format!("start: {start}\n{}", self.lines.join("\n"))
    }

    pub fn check_size(&self) -> Result<(), Error> {
        Grammar::check_size(self.bytes)
    }

    pub fn is_control(&self, mark: &str) -> bool {
        self.tokenizer.control(mark).is_some()
    }

    /// The text before the first control token in `mark`, and the rest, if it has one.
    pub fn split_at_control<'m>(&self, mark: &'m str) -> Option<(&'m str, &'m str)> {
        self.tokenizer.controls.find(mark).map(|found| mark.split_at(found.start()))
    }

    /// A notation's `marks`, with each control token in them as that token.
    pub fn marks(&self, marks: &str) -> String {
        self.around(marks, "", "")
    }

    /// A user's `text`, which stays text, between marks. Neighbouring text is one lexeme.
    pub fn around(&self, before: &str, text: &str, after: &str) -> String {
        let mut parts = Vec::new();
        let mut plain = String::new();
        for (marks, then) in [(before, text), (after, "")] {
            let mut taken = 0;
            for found in self.tokenizer.controls.find_iter(marks) {
                let Some(id) = self.tokenizer.control(&marks[found.range()]) else { continue };
                plain += &marks[taken..found.start()];
                parts.extend((!plain.is_empty()).then(|| quoted(&std::mem::take(&mut plain))));
                parts.push(format!("<[{id}]>"));
                taken = found.end();
            }
            plain.extend([&marks[taken..], then]);
        }
        parts.extend((!plain.is_empty()).then(|| quoted(&plain)));
        parts.join(" ")
    }

    /// Any text that meets `conditions`, up to the first `mark`, and that.
    pub fn until(&mut self, mark: &str, conditions: &str) -> String {
        if let Some((before, rest)) = self.split_at_control(mark) {
            // The control token ends the lexeme, which therefore takes the start of the mark too.
            let text = if before.is_empty() { ANY.into() } else { format!("({ANY} {})", quoted(before)) };
            let text = self.terminal(format!("{text} {} {conditions}", lacking(&quoted(mark))));
            return format!("{text} {}", self.marks(rest));
        }
        self.lazy(format!("({ANY} {}) {conditions}", quoted(mark)))
    }

    /// As [`Self::until`] with `then` after it, or text that ends the reply before any `mark`.
    pub fn until_or_end(&mut self, mark: &str, then: &str) -> String {
        let text = self.terminal(format!("{ANY} {}", lacking(&quoted(mark))));
        if self.is_control(mark) {
            return format!("{text} ({} {then})?", self.marks(mark));
        }
        format!("({text} | {} {then})", self.until(mark, ""))
    }

    /// Any text up to the first `mark` that starts the text or follows `padding`, and that.
    pub fn until_padded(&mut self, padding: &str, mark: &str) -> String {
        if padding.is_empty() || self.is_control(mark) {
            return self.until(mark, "");
        }
        self.lazy(format!("({ANY} {})? {}", quoted(padding), quoted(mark)))
    }

    fn lazy(&mut self, pattern: String) -> String {
        let text = self.terminal(pattern);
        self.add("rule", "[lazy]", text)
    }

    pub fn rule(&mut self, body: String) -> String {
        self.add("rule", "", body)
    }

    /// A name for the next rule with this stem.
    pub fn name(&self, stem: &str) -> String {
        format!("{stem}_{}", self.lines.len())
    }

    /// Adds a rule whose name was needed before its body was known.
    pub fn define(&mut self, name: &str, body: String) {
        self.bytes += body.len();
        self.lines.push(format!("{name}: {body}"));
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.add("TEXT", "", body)
    }

    fn add(&mut self, stem: &str, options: &str, body: String) -> String {
        let name = self.name(stem);
        self.define(&format!("{name}{options}"), body);
        name
    }
}
