//! The regular expressions of a schema.

use llguidance::regex_to_lark;
use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::keywords::unenforceable;
use super::lookahead;
use super::memory::CompileBudget;
use super::scalar::MAX_MIN_COUNT;
use super::schema::resolve;
use crate::Error;

/// The heap that compiling takes for each byte of a pattern, and for each class such as `\p{L}`.
const PATTERN_BYTES: usize = 200;
const PROPERTY_BYTES: usize = 192 << 10;
/// The heap for a lexer's state. A pattern that leaves no choice makes one for each byte at once.
const STATE_BYTES: usize = 600;
const MAX_REGEX_BYTES: usize = 1 << 20;

pub(super) fn invalid_pattern(source: &str, cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
    Error::grammar(format!("the pattern {source:.80} is no regex that a grammar can follow: {cause}"))
}

/// Patterns without lookaheads that together mean the same as `source`.
pub(super) fn lower(source: &str, budget: &mut CompileBudget) -> Result<Vec<String>, Error> {
    charge(source, budget)?;
    let plain = in_rust_syntax(source);
    let patterns = if has_lookahead(&plain) { lookahead::split(&plain, budget)? } else { vec![plain] };
    for pattern in &patterns {
        let parsed = regex_syntax::parse(pattern).map_err(|cause| invalid_pattern(source, cause))?;
        let shortest = parsed.properties().minimum_len().unwrap_or(0);
        if shortest as u64 > MAX_MIN_COUNT {
            return Err(invalid_pattern(
                source,
                format!("its shortest match is past the limit of {MAX_MIN_COUNT} bytes"),
            ));
        } else if parsed.properties().look_set().contains_word() {
            return Err(invalid_pattern(source, "it has a word boundary"));
        }
        // Digits and other classes leave a choice, so short patterns take no states in advance.
        budget.spend(shortest.saturating_sub(256) * STATE_BYTES)?;
    }
    Ok(patterns)
}

pub(super) fn charge(source: &str, budget: &mut CompileBudget) -> Result<(), Error> {
    let properties = source.matches(r"\p").count() + source.matches(r"\P").count();
    budget.spend(source.len() * PATTERN_BYTES + properties * PROPERTY_BYTES)
}

fn has_lookahead(source: &str) -> bool {
    source.contains("(?=") || source.contains("(?!")
}

/// JavaScript's `\d` and `\w` are ASCII, `[^]` is any character, and in its classes `[`, `&` and `~` are plain.
fn in_rust_syntax(source: &str) -> String {
    let mut plain = String::new();
    let mut in_class = false;
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        let escaped = rest.chars().nth(1).filter(|_| first == '\\');
        let length = if !in_class && rest.starts_with("[^]") { 3 } else { first.len_utf8() };
        let (piece, after) = rest.split_at(length + escaped.map_or(0, char::len_utf8));
        match piece {
            "[^]" => plain += r"[\s\S]",
            "[" | "&" | "~" if in_class => plain.extend(['\\', first]),
            r"\s" | r"\S" if in_class && after.starts_with('-') => plain.extend(["[", piece, "]"]),
            r"\<" | r"\>" => plain.extend(escaped),
            _ => plain += piece,
        }
        in_class = (in_class || piece == "[") && piece != "]";
        rest = after;
    }
    regex_to_lark(&plain, "dw")
}

/// One pattern for the keys of an object.
pub(super) struct KeyPattern {
    pub source: String,
    regex: Regex,
}

impl KeyPattern {
    pub fn all_of(sources: &[&str], budget: &mut CompileBudget) -> Result<Self, Error> {
        let mut patterns = Vec::new();
        for source in sources {
            patterns.extend(lower(source, budget)?);
        }
        Self::of_lowered(patterns, budget)
    }

    fn of_lowered(mut patterns: Vec<String>, budget: &mut CompileBudget) -> Result<Self, Error> {
        let source = if patterns.len() == 1 { patterns.remove(0) } else { lookahead::join(&patterns, budget)? };
        let regex = RegexBuilder::new(&source).size_limit(MAX_REGEX_BYTES).dfa_size_limit(0).build();
        let regex = regex.map_err(|cause| invalid_pattern(&source, cause))?;
        budget.spend(64 << 10)?;
        Ok(Self { source, regex })
    }

    pub fn matches(&self, key: &str) -> bool {
        self.regex.is_match(key)
    }
}

/// The keys that `propertyNames` allows.
pub(super) enum Keys {
    Any,
    Listed(Vec<String>),
    Matching(KeyPattern),
}

impl Keys {
    /// Reads the lowered schema of `propertyNames`, in which only strings count.
    pub fn of(lowered: &Value, definitions: &[Value], budget: &mut CompileBudget) -> Result<Self, Error> {
        let lowered = resolve(lowered, definitions);
        let options = lowered["anyOf"].as_array().map_or(std::slice::from_ref(lowered), Vec::as_slice);
        let mut listed = Vec::new();
        let mut open = Vec::new();
        for option in options.iter().map(|option| resolve(option, definitions)) {
            match option["enum"].as_array() {
                Some(values) if option.get("type").is_none() => listed.extend(values.iter().filter_map(Value::as_str)),
                _ if *option == false || option["type"].as_str().is_some_and(|kind| kind != "string") => {}
                _ => open.push(option),
            }
        }
        match open[..] {
            [] if lowered.get("enum").is_none() || options.len() == 1 => {
                Ok(Self::Listed(listed.into_iter().map(String::from).collect()))
            }
            [Value::Bool(true)] => Ok(Self::Any),
            [string] if listed.is_empty() && string["type"] == "string" && string.get("enum").is_none() => {
                Self::of_string(string, budget)
            }
            _ => Err(unenforceable("propertyNames with such a choice")),
        }
    }

    fn of_string(lowered: &Value, budget: &mut CompileBudget) -> Result<Self, Error> {
        let conditions = lowered["allOf"].as_array().map_or(&[][..], Vec::as_slice);
        let mut patterns: Vec<String> =
            conditions.iter().filter_map(|it| Some(it["pattern"].as_str()?.into())).collect();
        // zod spells out each format in a pattern beside it.
        match conditions.iter().find_map(|it| it["format"].as_str()).filter(|_| patterns.is_empty()) {
            None => {}
            Some("uuid") => patterns.push("^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$".into()),
            Some("date") => patterns.push("^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$".into()),
            Some(format) => return Err(unenforceable(&format!("propertyNames of the format {format}"))),
        }
        if lowered.get("minLength").or(lowered.get("maxLength")).is_some() {
            let least = lowered["minLength"].as_u64().unwrap_or(0);
            let most = lowered["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            patterns.push(format!("^(?s:.){{{least},{most}}}$"));
        }
        Ok(if patterns.is_empty() { Self::Any } else { Self::Matching(KeyPattern::of_lowered(patterns, budget)?) })
    }

    pub fn listed(&self) -> impl Iterator<Item = &str> {
        let listed = if let Self::Listed(keys) = self { &keys[..] } else { &[] };
        listed.iter().map(String::as_str)
    }

    pub fn allow(&self, key: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Listed(keys) => keys.iter().any(|it| it == key),
            Self::Matching(pattern) => pattern.matches(key),
        }
    }
}
