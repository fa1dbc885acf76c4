//! Whether arguments that no grammar has held are valid under a tool's lowered schema.

use serde_json::Value;

use super::signature::Signature;
use crate::grammar::has_type;

/// Choices within choices multiply the work, so it has a limit.
const MAX_STEPS: usize = 100_000;

/// True only if the `arguments` are certainly valid. A keyword that is not checked here, such as `pattern`, counts as
/// broken.
pub(super) fn is_valid(signature: &Signature, arguments: &str) -> bool {
    let mut validation = Validation { signature, steps: 0 };
    serde_json::from_str(arguments).is_ok_and(|value| validation.meets(signature.lowered(), &value))
}

struct Validation<'a> {
    signature: &'a Signature,
    steps: usize,
}

impl<'a> Validation<'a> {
    fn meets(&mut self, schema: &'a Value, value: &Value) -> bool {
        self.steps += 1;
        self.steps < MAX_STEPS && self.signature.options([schema]).into_iter().any(|it| self.meets_option(it, value))
    }

    fn meets_option(&mut self, option: &'a Value, value: &Value) -> bool {
        let Some(keywords) = option.as_object() else { return *option == true };
        keywords.iter().all(|(keyword, own)| self.holds(keyword, own, option, value))
    }

    /// `own` is the keyword's value in `option`.
    fn holds(&mut self, keyword: &str, own: &'a Value, option: &Value, value: &Value) -> bool {
        let items = value.as_array().into_iter().flatten();
        let mut fields = value.as_object().into_iter().flatten();
        let mut listed = own.as_array().into_iter().flatten();
        let bounded = |holds: fn(&f64, &f64) -> bool| size(value).zip(own.as_f64()).is_some_and(|(a, b)| holds(&a, &b));
        match keyword {
            "$defs" => true,
            "type" => own.as_str().is_some_and(|kind| has_type(value, kind)),
            "enum" => listed.any(|allowed| allowed == value),
            "required" => listed.all(|key| key.as_str().is_some_and(|key| value.get(key).is_some())),
            "properties" => fields.all(|(key, field)| own.get(key).is_none_or(|schema| self.meets(schema, field))),
            "additionalProperties" => {
                fields.all(|(key, field)| option["properties"].get(key).is_some() || self.meets(own, field))
            }
            "prefixItems" => listed.zip(items).all(|(schema, item)| self.meets(schema, item)),
            "items" => items.skip(option["prefixItems"].as_array().map_or(0, Vec::len)).all(|it| self.meets(own, it)),
            "minimum" | "minLength" | "minItems" | "minProperties" => bounded(f64::ge),
            "maximum" | "maxLength" | "maxItems" | "maxProperties" => bounded(f64::le),
            "exclusiveMinimum" => bounded(f64::gt),
            "exclusiveMaximum" => bounded(f64::lt),
            _ => false,
        }
    }
}

/// The number that the bounds of the value's type apply to.
fn size(value: &Value) -> Option<f64> {
    match value {
        Value::Number(number) => number.as_f64(),
        Value::String(text) => Some(text.chars().count() as f64),
        Value::Array(items) => Some(items.len() as f64),
        Value::Object(fields) => Some(fields.len() as f64),
        Value::Null | Value::Bool(_) => None,
    }
}
