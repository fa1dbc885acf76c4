//! What a tool's schema allows for each argument. The parser and the grammar both ask here, so they agree on which
//! values are written as bare text.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Tool;
use super::call_prefix::ARGUMENT_KEYS;
use super::json::{JsonReader, literal};
use super::loosen::{TrialBudget, loosen};
use crate::Error;
use crate::grammar::{has_type, lower, resolve};

/// A tool's parameters, lowered so that each schema in them is one reference, one choice or one type. The default
/// says nothing of any argument.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signature {
    lowered: Arc<Value>,
    is_enforced: bool,
}

/// The schema of a tool's arguments.
pub(super) fn arguments_schema(tool: &Tool) -> Result<Value, Error> {
    let mut schema = match tool.parameters() {
        Value::Null => json!({"properties": {}}),
        Value::Object(fields) => Value::Object(fields.clone()),
        _ => return Err(Error::grammar("a tool's parameters must be a JSON object")),
    };
    schema["type"] = "object".into();
    // A function takes the parameters that it lists.
    if lists_all_keys(&schema) && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    Ok(schema)
}

/// Whether an object's schema has `properties`, and asks for no key that they lack.
fn lists_all_keys(schema: &Value) -> bool {
    const ADDING: [&str; 5] = ["$ref", "allOf", "anyOf", "oneOf", "minProperties"];
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    schema.get("properties").is_some_and(|listed| required.all(|key| listed.get(key).is_some()))
        && ADDING.into_iter().all(|keyword| schema.get(keyword).is_none())
}

/// Whether a lowered schema asks for this type and for nothing more.
pub(super) fn is_plain(option: &Value, kind: &str) -> bool {
    option["type"] == kind && option.as_object().is_some_and(|fields| fields.len() == 1)
}

/// The values that a lowered schema lists, if it asks for nothing more.
pub(super) fn plain_values(option: &Value) -> Option<&[Value]> {
    let is_alone = option.as_object()?.len() == 1;
    option["enum"].as_array().filter(|_| is_alone).map(Vec::as_slice)
}

impl Signature {
    /// The signature for calls that a grammar holds to `schema`.
    pub(super) fn enforced(schema: &Value) -> Result<Self, Error> {
        Ok(Self { lowered: lower(schema)?.into(), is_enforced: true })
    }

    /// The signature for calls that the model writes freely.
    pub(super) fn of(tool: &Tool) -> Self {
        let schema = arguments_schema(tool).unwrap_or_default();
        let lower_part = |schema: &Value| lower(schema).ok();
        let lowered = lower_part(&schema).or_else(|| loosen(&schema, &mut TrialBudget::default(), lower_part));
        Self { lowered: lowered.unwrap_or_default().into(), is_enforced: false }
    }

    pub(super) fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    pub(super) fn lowered(&self) -> &Value {
        &self.lowered
    }

    /// The schemas of which a value must meet one, with no reference among them. A schema that lists values stays
    /// whole.
    pub(super) fn options<'a>(&'a self, schemas: impl IntoIterator<Item = &'a Value>) -> Vec<&'a Value> {
        let definitions = self.lowered["$defs"].as_array().map_or(&[][..], Vec::as_slice);
        let mut unread = Vec::from_iter(schemas);
        let mut seen = HashSet::<*const Value>::new();
        let mut options = Vec::new();
        while let Some(schema) = unread.pop().map(|schema| resolve(schema, definitions)) {
            match schema["anyOf"].as_array() {
                _ if *schema == false || !seen.insert(schema) => {}
                Some(choices) if schema.get("enum").is_none() => unread.extend(choices.iter().rev()),
                _ => options.push(schema),
            }
        }
        options
    }

    /// The forms that the arguments may have together. Most tools have one.
    pub(super) fn objects(&self) -> Vec<&Value> {
        self.options([self.lowered()])
    }

    /// The options for the value of `key`. There are none where the schema says nothing of it.
    fn options_of(&self, key: &str) -> Vec<&Value> {
        let mut schemas = Vec::new();
        for object in self.objects() {
            match object["properties"].get(key) {
                Some(own) => schemas.push(own),
                None => {
                    schemas.extend(object["patternProperties"].as_object().into_iter().flat_map(|it| it.values()));
                    schemas.extend(object.get("additionalProperties"));
                }
            }
        }
        self.options(schemas)
    }

    pub(super) fn lists(&self, key: &str) -> bool {
        self.objects().iter().any(|object| object["properties"].get(key).is_some())
    }

    /// Whether `key` is an argument where a call's JSON object has it beside the arguments.
    pub(super) fn claims(&self, key: &str) -> bool {
        !["name", "id", "type"].contains(&key) && !ARGUMENT_KEYS.contains(&key) && self.lists(key)
    }

    /// Whether a call may well have `key`: it is listed, or none is.
    pub(super) fn accepts(&self, key: &str) -> bool {
        self.lists(key) || self.objects().iter().all(|object| object.get("properties").is_none())
    }

    /// The key for arguments that the model has written as one bare value.
    pub(super) fn main_key(&self) -> &str {
        let object = self.objects().first().copied().unwrap_or(&Value::Null);
        let only_listed = object["properties"].as_object().filter(|it| it.len() == 1).and_then(|it| it.keys().next());
        let only_required = object["required"].as_array().filter(|it| it.len() == 1).and_then(|it| it[0].as_str());
        only_listed.map(String::as_str).or(only_required).unwrap_or("input")
    }

    /// Whether a grammar of elements writes the value of `key` as bare text. It writes other values as JSON.
    pub(super) fn is_bare(&self, key: &str) -> bool {
        let is_word = |value: &Value| value.is_string() || value.is_null();
        let is_text = |option: &&Value| {
            is_plain(option, "string")
                || is_plain(option, "null")
                || plain_values(option).is_some_and(|values| values.iter().all(is_word))
        };
        let options = self.options_of(key);
        !options.is_empty() && options.iter().all(is_text)
    }

    /// Whether `value` has a type that `key` takes, or is one that it lists.
    pub(super) fn allows(&self, key: &str, value: &Value) -> bool {
        self.options_of(key).iter().any(|option| match (option["enum"].as_array(), option["type"].as_str()) {
            (Some(values), _) => values.contains(value),
            (_, Some(kind)) => has_type(value, kind),
            _ => true,
        })
    }

    /// Whether the value of `key` may be a string.
    pub(super) fn takes_string(&self, key: &str) -> bool {
        let takes = |option: &&Value| match option["enum"].as_array() {
            Some(values) => values.iter().any(Value::is_string),
            None => option.get("type").is_none_or(|kind| kind == "string"),
        };
        let options = self.options_of(key);
        options.is_empty() || options.iter().any(takes)
    }

    /// Whether an element's text that starts with `first` is the value of `key` as it stands, however it goes on.
    pub(super) fn is_string(&self, key: &str, first: char) -> bool {
        let options = self.options_of(key);
        let is_only_string = !options.is_empty() && options.iter().all(|option| option["type"] == "string");
        let may_be_literal = first.is_whitespace() || first.is_ascii_digit() || "-{[\"tfnTFN".contains(first);
        (!self.is_enforced || self.is_bare(key)) && (is_only_string || !may_be_literal)
    }

    /// The JSON for an element's whole `text`. It is a string, with any quotation marks that it has, unless it spells a
    /// value of another type that the schema allows.
    pub(super) fn typed(&self, key: &str, text: &str) -> String {
        let options = self.options_of(key);
        let allows = |value: &Value| self.allows(key, value);
        let string = Value::from(text);
        let is_listed = options.iter().any(|option| option["enum"].as_array().is_some_and(|it| it.contains(&string)));
        let takes = |kind: &str| options.iter().any(|option| option["type"] == kind);
        let lists_only_strings =
            |option: &&Value| plain_values(option).is_some_and(|it| it.iter().all(Value::is_string));
        let is_text = takes("string") || options.iter().any(lists_only_strings);
        let json = match literal(text.trim()) {
            Some((json, _)) if self.is_enforced && !self.is_bare(key) => Some(json.into()),
            _ if is_listed => None,
            Some((json, value)) if value.is_string() => (!allows(&string) && allows(&value)).then(|| json.into()),
            Some((json, value)) => (!is_text || allows(&value)).then(|| json.into()),
            None if !is_text && (takes("object") || takes("array")) => JsonReader::mend(text),
            None => None,
        };
        json.unwrap_or_else(|| string.to_string())
    }
}
