//! Reads the keywords of one schema, and tells which of them constrain.

use serde_json::{Map, Value};

use crate::Error;

pub(super) const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
pub(super) const CHOICES: [&str; 2] = ["anyOf", "oneOf"];
/// The keywords that constrain by themselves, but for references and choices. The specification ignores unknown ones.
const ASSERTIONS: [&str; 32] = [
    "type",
    "enum",
    "const",
    "not",
    "if",
    "$dynamicRef",
    "$recursiveRef",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
    "unevaluatedItems",
    "properties",
    "patternProperties",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "required",
    "minProperties",
    "maxProperties",
    "dependencies",
];
pub(super) const DEPENDENCIES: [&str; 3] = ["dependencies", "dependentRequired", "dependentSchemas"];

/// One of the schemas that a value must meet.
#[derive(Clone, Copy)]
pub(super) struct Subschema<'a> {
    pub schema: &'a Map<String, Value>,
    /// For each of [`CHOICES`], whether an option has been chosen.
    pub chosen: [bool; 2],
    /// Whether all other parts come from its own references and choices.
    pub is_outermost: bool,
}

/// A schema's address, and which of its choices have been made.
pub(super) type Identity = (*const Map<String, Value>, [bool; 2]);

impl<'a> Subschema<'a> {
    /// Serializers write null for a keyword that is not set.
    pub fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.schema.get(keyword).filter(|value| !value.is_null() || keyword == "const")
    }

    pub fn read<T>(&self, keyword: &str, kind: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>, Error> {
        let wrong = || Error::grammar(format!("{keyword} must be {kind}"));
        self.get(keyword).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn count(&self, keyword: &str) -> Result<Option<u64>, Error> {
        let whole = |value: &Value| value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u64);
        self.read(keyword, "a whole number", whole)
    }

    pub fn list(&self, keyword: &str) -> Result<&'a [Value], Error> {
        Ok(self.read(keyword, "a list", Value::as_array)?.map_or(&[], |list| list))
    }

    pub fn map(&self, keyword: &str) -> Result<Option<&'a Map<String, Value>>, Error> {
        self.read(keyword, "an object", Value::as_object)
    }

    pub fn open_choice(&self) -> Option<usize> {
        (0..CHOICES.len()).find(|&at| !self.chosen[at] && self.get(CHOICES[at]).is_some())
    }

    pub fn constrains(&self) -> bool {
        self.open_choice().is_some() || self.schema.keys().any(|keyword| is_assertion(keyword))
    }

    pub fn identity(&self) -> Identity {
        (self.schema, self.chosen)
    }
}

fn is_assertion(keyword: &str) -> bool {
    ASSERTIONS.contains(&keyword) || DEPENDENCIES.contains(&keyword)
}

/// Whether a schema plainly allows every value.
pub(super) fn allows_all(schema: &Value) -> bool {
    let applies = |keyword: &str| is_assertion(keyword) || matches!(keyword, "$ref" | "allOf" | "anyOf" | "oneOf");
    *schema == true || schema.as_object().is_some_and(|fields| !fields.keys().any(|keyword| applies(keyword)))
}

pub(super) fn unenforceable(keyword: &str) -> Error {
    Error::grammar(format!("no grammar can hold an answer to {keyword}"))
}

/// The tightest of the parts' bounds on a count. A maximum that no answer could reach is left out.
pub(super) fn bound(
    parts: &[Subschema],
    min_keyword: &str,
    max_keyword: &str,
    lowered: &mut Value,
) -> Result<(), Error> {
    for part in parts {
        if let Some(count) =
            part.count(min_keyword)?.filter(|&count| count > lowered[min_keyword].as_u64().unwrap_or(0))
        {
            lowered[min_keyword] = count.into();
        }
        let tightest = lowered[max_keyword].as_u64().unwrap_or(i32::MAX as u64);
        if let Some(count) = part.count(max_keyword)?.filter(|&count| count < tightest) {
            lowered[max_keyword] = count.into();
        }
    }
    Ok(())
}

/// The schema for all that no part describes. Only the outermost part sees what every other evaluates.
pub(super) fn unevaluated<'a>(parts: &[Subschema<'a>], keyword: &str) -> Result<Option<&'a Value>, Error> {
    let mut inner = parts.iter().filter(|part| !part.is_outermost).filter_map(|part| part.get(keyword));
    if inner.any(|schema| !allows_all(schema)) {
        return Err(unenforceable(&format!("{keyword} in one of several schemas for a value")));
    }
    Ok(parts.iter().filter(|part| part.is_outermost).find_map(|part| part.get(keyword)))
}

/// Leaves the types that `part` allows, and refuses its keywords that hold for every type and cannot be enforced.
pub(super) fn narrow_types(part: &Subschema, types: &mut Vec<&str>) -> Result<(), Error> {
    if let Some(allowed) = part.get("type").map(listed_types).transpose()? {
        types.retain(|kind| allowed.contains(kind));
    }
    match part.get("not") {
        None | Some(Value::Bool(false)) => {}
        Some(schema) if allows_all(schema) => types.clear(),
        Some(Value::Object(only)) if only.len() == 1 && only.contains_key("type") => {
            let forbidden = listed_types(&only["type"])?;
            types.retain(|kind| !forbidden.contains(kind));
            if forbidden.contains(&"integer") && types.contains(&"number") {
                return Err(unenforceable("not"));
            }
        }
        Some(_) => return Err(unenforceable("not")),
    }
    let has_branch = ["then", "else"].into_iter().filter_map(|keyword| part.get(keyword)).any(|it| !allows_all(it));
    if part.get("if").is_some() && has_branch {
        return Err(unenforceable("if, then and else"));
    }
    let dynamic = ["$dynamicRef", "$recursiveRef"].into_iter().find(|keyword| part.get(keyword).is_some());
    dynamic.map_or(Ok(()), |keyword| Err(unenforceable(keyword)))
}

/// The types that a `type` keyword lists. Numbers include integers.
fn listed_types(given: &Value) -> Result<Vec<&'static str>, Error> {
    let mut types = Vec::new();
    for name in given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice) {
        let known = TYPES.into_iter().find(|kind| name == kind);
        types.push(known.ok_or_else(|| Error::grammar(format!("{:.40} is not a type", name.to_string())))?);
        types.extend((name == "number").then_some("integer"));
    }
    Ok(types)
}

pub(crate) fn has_type(value: &Value, kind: &str) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => {
            kind == "number" || (kind == "integer" && number.as_f64().is_some_and(|it| it.fract() == 0.0))
        }
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}
