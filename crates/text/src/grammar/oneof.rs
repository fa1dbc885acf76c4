//! A grammar can only offer options, so `oneOf` holds where no value meets two of them.

use serde_json::Value;

use super::keywords::{has_type, unenforceable};
use super::schema::resolve;
use crate::Error;

/// The most comparisons for a whole schema, which is enough for a `oneOf` of a thousand options.
const MAX_COMPARISONS: usize = 2_000_000;
/// How far into their properties two options are compared.
const MAX_DEPTH: usize = 6;

/// Refuses unless the lowered options in each list exclude one another.
pub(super) fn check(lists: &[Vec<Value>], definitions: &[Value]) -> Result<(), Error> {
    let mut comparer = Comparer { definitions, comparisons: 0 };
    for options in lists {
        for (at, one) in options.iter().enumerate() {
            if !options[..at].iter().all(|other| comparer.are_disjoint(one, other, 0)) {
                return Err(unenforceable("a oneOf whose options may overlap, unlike an anyOf"));
            }
        }
    }
    Ok(())
}

/// A text that is the same for values that JSON Schema calls equal, such as 1 and 1.0.
pub(super) fn canonical_text(value: &Value) -> String {
    value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string())
}

struct Comparer<'a> {
    definitions: &'a [Value],
    comparisons: usize,
}

impl Comparer<'_> {
    /// Whether no value meets both schemas. False where that is not plain to see.
    fn are_disjoint(&mut self, one: &Value, other: &Value, depth: usize) -> bool {
        self.comparisons += 1;
        let one = resolve(one, self.definitions);
        let other = resolve(other, self.definitions);
        if *one == false || *other == false {
            return true;
        } else if depth > MAX_DEPTH || self.comparisons > MAX_COMPARISONS {
            return false;
        } else if let (Some(ours), Some(theirs)) = (one["enum"].as_array(), other["enum"].as_array()) {
            self.comparisons += ours.len() * theirs.len() / 16;
            let are_equal = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
            return !ours.iter().any(|value| theirs.iter().any(|it| are_equal(value, it)));
        }
        for (one, other) in [(one, other), (other, one)] {
            if let Some(options) = one["anyOf"].as_array() {
                return options.iter().all(|option| self.are_disjoint(option, other, depth + 1));
            } else if let (Some(values), Some(kind)) = (one["enum"].as_array(), other["type"].as_str()) {
                return !values.iter().any(|value| has_type(value, kind));
            }
        }
        match (one["type"].as_str(), other["type"].as_str()) {
            (Some("object"), Some("object")) => {
                let required = [one, other].into_iter().filter_map(|it| it["required"].as_array()).flatten();
                required.filter_map(Value::as_str).any(|key| {
                    self.comparisons <= MAX_COMPARISONS
                        && self.are_disjoint(property(one, key), property(other, key), depth + 1)
                })
            }
            (Some("integer" | "number"), Some("integer" | "number")) => false,
            (Some(ours), Some(theirs)) => ours != theirs,
            _ => false,
        }
    }
}

/// A schema that the value of `key` meets, or null where none is known.
fn property<'a>(object: &'a Value, key: &str) -> &'a Value {
    match object["properties"].get(key) {
        None if object.get("patternProperties").is_none() => &object["additionalProperties"],
        named => named.unwrap_or(&Value::Null),
    }
}
