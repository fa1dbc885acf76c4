//! Finds as much of a schema as can be enforced, by leaving out the keywords that are refused and no others.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::Grammar;

/// The keywords that are tried first, so that they are the last to be given up, in a conflict or when the budget runs
/// out.
const ESSENTIAL: [&str; 5] = ["$ref", "type", "required", "enum", "const"];
const ANNOTATIONS: [&str; 6] = ["description", "title", "default", "examples", "$schema", "$comment"];
/// What a trial costs at least, however small its schema is.
const TRIAL_BYTES: usize = 8 << 10;

/// The bytes of schemas that may still be tried, which bounds the work for one request.
pub(super) struct TrialBudget(usize);

impl Default for TrialBudget {
    fn default() -> Self {
        Self(2 << 20)
    }
}

/// A keyword with its value. It is kept or left out wherever the schema has it.
type Keyword<'a> = (&'a str, &'a Value);

/// What `accept` makes of the largest part of an object's `schema` that it takes, if it takes any.
pub(super) fn loosen<T>(schema: &Value, budget: &mut TrialBudget, accept: impl Fn(&Value) -> Option<T>) -> Option<T> {
    let mut seen = HashSet::new();
    let mut keywords = Vec::new();
    let accept = |mut part: Value| {
        part.as_object_mut()?.insert("type".into(), "object".into());
        accept(&part)
    };
    let skeleton = filtered(schema, &mut |keyword| {
        keywords.extend(seen.insert(keyword).then_some(keyword));
        false
    });
    keywords.sort_by_key(|(name, _)| ESSENTIAL.iter().position(|it| it == name).unwrap_or(ESSENTIAL.len()));
    let mut best = accept(skeleton)?;

    // A group that is refused is tried again as two halves.
    let cost = Grammar::schema_len(schema).max(TRIAL_BYTES);
    let mut kept = HashSet::new();
    let mut groups = vec![&keywords[..]];
    while let Some((group, left)) = groups.pop().zip(budget.0.checked_sub(cost)) {
        budget.0 = left;
        let tried: HashSet<Keyword> = group.iter().copied().collect();
        match accept(filtered(schema, &mut |keyword| kept.contains(&keyword) || tried.contains(&keyword))) {
            Some(accepted) => {
                best = accepted;
                kept.extend(tried);
            }
            None if group.len() > 1 => {
                let (first, second) = group.split_at(group.len() / 2);
                groups.extend([second, first]);
            }
            None => {}
        }
    }
    Some(best)
}

/// `schema` with all the schemas inside it, and with those of their other keywords that `keeps` picks.
fn filtered<'a>(schema: &'a Value, keeps: &mut dyn FnMut(Keyword<'a>) -> bool) -> Value {
    let Value::Object(fields) = schema else { return (*schema != false).into() };
    let mut kept = Map::new();
    for (name, value) in fields.iter().filter(|(name, _)| !ANNOTATIONS.contains(&name.as_str())) {
        let value = match (name.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.iter().map(|(key, own)| (key.clone(), filtered(own, keeps))).collect()
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) if !listed.is_empty() => {
                listed.iter().map(|own| filtered(own, keeps)).collect()
            }
            ("items" | "additionalProperties", Value::Object(_)) => filtered(value, keeps),
            _ if keeps((name, value)) => value.clone(),
            _ => continue,
        };
        // Options that may overlap are still options.
        let name = if name == "oneOf" && !keeps((name, &fields[name])) { "anyOf" } else { name };
        kept.insert(name.into(), value);
    }
    // Without the patterns, `additionalProperties` would also hold for the keys that they match.
    if fields.contains_key("patternProperties") && !kept.contains_key("patternProperties") {
        kept.shift_remove("additionalProperties");
    }
    kept.into()
}
