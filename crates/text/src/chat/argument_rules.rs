//! The grammar of one call's arguments, in each way to write them.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::lark::{Lark, quoted};
use super::notation::{Arguments, Elements, MalformedEnds, Notation, TypeMarks};
use super::signature::{Signature, is_plain, plain_values};
use crate::Error;
use crate::grammar::lowered_rule;

/// The pattern of a key, for an object that lists no properties.
const FREE_KEY: &str = r"/[A-Za-z_][A-Za-z0-9_.\-]*/";
/// Values that lie deeper are written as JSON, which the parser reads too.
const MAX_QUOTED_DEPTH: usize = 16;

pub(super) struct ArgumentRules<'a, 't> {
    pub lark: Lark<'t>,
    notation: &'a Notation,
    /// The rule that each schema has been given in Gemma's notation.
    written: HashMap<*const Value, String>,
    depth: usize,
    /// The rules for a bare string, once a value has needed them.
    string_rules: Option<StringRules>,
}

/// The rules for an element's bare string, one for each way to end it.
#[derive(Clone)]
struct StringRules {
    closed: String,
    malformed: Option<MalformedEnds>,
}

/// The rule for one key of an object with its value.
struct EntryRule {
    rule: String,
    is_required: bool,
}

/// The rules for what follows an element, to the end of the call.
struct Rest {
    whole: String,
    /// The same rules without the mark that opens a key, if a key may follow.
    from_key: Option<String>,
    is_optional: bool,
}

impl<'a, 't> ArgumentRules<'a, 't> {
    pub fn new(lark: Lark<'t>, notation: &'a Notation) -> Self {
        Self { lark, notation, written: HashMap::new(), depth: 0, string_rules: None }
    }

    /// The arguments, any `id` that follows them, and the marks that close their function and call. With no
    /// signature, the arguments may be any.
    pub fn arguments(&mut self, signature: Option<&Signature>, id: &str) -> Result<String, Error> {
        let close = self.notation.function.close;
        let call_close = self.lark.marks(self.notation.call.close);
        let arguments = match (self.notation.arguments, signature) {
            (Arguments::Json, None) => self.lark.rule(lowered_rule(json!({"type": "object"}))),
            (Arguments::Json, Some(signature)) => self.lark.rule(lowered_rule(signature.lowered().clone())),
            (Arguments::Quoted(quote), None) => {
                let bare = self.lark.terminal("/[^<]+/".into());
                format!("\"{{\" ({bare} | {})*", self.quoted_string(quote))
            }
            (Arguments::Quoted(quote), Some(signature)) => self.quoted_value(quote, signature, signature.lowered())?,
            (Arguments::Elements(marks), None) if self.notation.malformed_ends(marks).is_some() => {
                return Ok(format!("{} {call_close}", self.lark.until_padded("\n", close)));
            }
            (Arguments::Elements(marks), None) => {
                let key = self.lark.until(&[marks.key.close, marks.value.open].concat(), "");
                format!("({} {key} {})*", self.lark.marks(marks.key.open), self.string_rules(marks).closed)
            }
            (Arguments::Elements(marks), Some(signature)) => {
                let objects = signature.objects().into_iter().map(|object| self.elements(marks, signature, object));
                let objects = objects.collect::<Result<Vec<_>, _>>()?;
                self.lark.check_size()?;
                return self.choice(objects);
            }
        };
        self.lark.check_size()?;
        Ok(format!("{arguments} {id} {} {call_close}", self.lark.marks(close)))
    }

    fn choice(&mut self, options: Vec<String>) -> Result<String, Error> {
        if options.is_empty() {
            return Err(Error::grammar("it allows no value"));
        }
        let options = options.iter().map(|option| if option.trim().is_empty() { "\"\"" } else { option });
        Ok(self.lark.rule(options.collect::<Vec<_>>().join(" | ")))
    }

    fn json(&mut self, signature: &Signature, schema: &Value) -> Result<String, Error> {
        let mut own = if schema.is_object() { schema.clone() } else { json!({}) };
        if own.to_string().contains("\"$ref\"") {
            own["$defs"] = signature.lowered()["$defs"].clone();
        }
        let name = self.lark.rule(lowered_rule(own));
        // Each value may have a copy of the definitions, so the source could grow far past its limit.
        self.lark.check_size()?;
        Ok(name)
    }

    /// An object's entries in order, each required or optional, with commas between them.
    fn entries(&mut self, entries: Vec<EntryRule>) -> String {
        // From each entry on: with none before it, and after one.
        let mut first = String::new();
        let mut later = String::new();
        for EntryRule { rule: entry, is_required } in entries.into_iter().rev() {
            let mut rule = |with: String, without: &str| match (is_required, without) {
                (true, _) => self.lark.rule(with),
                (false, "") => self.lark.rule(format!("({with})?")),
                (false, _) => self.lark.rule(format!("{with} | {without}")),
            };
            first = rule(format!("{entry} {later}"), &first);
            later = rule(format!("\",\" {entry} {later}"), &later);
        }
        first
    }

    /// An object's elements, and the marks that close their function and call. A value may end with those.
    fn elements(&mut self, marks: Elements, signature: &Signature, object: &Value) -> Result<String, Error> {
        if let Some(keyword) = unwritable(object) {
            return Err(Error::grammar(format!(
                "this model's calls cannot have {keyword} at the top of the parameters"
            )));
        }
        let Elements { key, value, types } = marks;
        let key_close = if types.is_some() { String::new() } else { [key.close, value.open].concat() };
        let end = self.call_end();
        if let Some(schema) = free_entries(object) {
            let from_key = self.lark.name("entries");
            let whole = self.lark.rule(format!("{} {from_key} | {end}", self.lark.marks(key.open)));
            let rest = Rest { whole, from_key: Some(from_key.clone()), is_optional: true };
            let element = self.element(marks, signature, "", schema, &rest)?;
            self.lark.define(&from_key, format!("{FREE_KEY} {} {element}", self.lark.marks(&key_close)));
            return Ok(rest.whole);
        }
        let mut rest = Rest { whole: end, from_key: None, is_optional: true };
        for Property { name, schema, is_required } in properties(object).into_iter().rev() {
            let element = self.element(marks, signature, name, schema, &rest)?;
            let mut rule = |open: &str, later: Option<String>| {
                let skipped = later.filter(|_| !is_required).map(|later| format!("| {later}")).unwrap_or_default();
                self.lark.rule(format!("{} {element} {skipped}", self.lark.around(open, name, &key_close)))
            };
            rest = Rest {
                whole: rule(key.open, Some(rest.whole)),
                from_key: Some(rule("", rest.from_key)),
                is_optional: rest.is_optional && !is_required,
            };
        }
        Ok(rest.whole)
    }

    fn call_end(&self) -> String {
        let Notation { function, call, .. } = self.notation;
        format!("{} {}", self.lark.marks(function.close), self.lark.marks(call.close))
    }

    /// An element's value, the mark that closes it, and the `rest`.
    fn element(
        &mut self,
        marks: Elements,
        signature: &Signature,
        key: &str,
        schema: &Value,
        rest: &Rest,
    ) -> Result<String, Error> {
        if let Some(types) = marks.types {
            return self.typed_element(marks, types, signature, schema, rest);
        }
        let close = marks.value.close;
        let options = signature.options([schema]);
        let value = if !signature.is_bare(key) {
            format!("{} {}", self.json(signature, schema)?, self.lark.marks(close))
        } else if options.iter().any(|option| is_plain(option, "string")) {
            return Ok(self.bare_string(marks, rest));
        } else {
            let values = options.iter().flat_map(|option| plain_values(option).unwrap_or(&[Value::Null]));
            let words = values.map(|value| self.lark.around("", value.as_str().unwrap_or("null"), close));
            self.choice(words.collect())?
        };
        Ok(self.lark.rule(format!("{value} {}", rest.whole)))
    }

    /// As [`Self::element`], after the mark that closes the key and tells a bare string from JSON.
    fn typed_element(
        &mut self,
        marks: Elements,
        types: TypeMarks,
        signature: &Signature,
        schema: &Value,
        rest: &Rest,
    ) -> Result<String, Error> {
        let Elements { value, .. } = marks;
        let [string_open, json_open] = [types.string, types.json].map(|mark| [mark, value.open].concat());
        let options = signature.options([schema]);
        let mut choices = Vec::new();
        if options.iter().any(|option| is_plain(option, "string") || **option == true) {
            choices.push(format!("{} {}", self.lark.marks(&string_open), self.string_rules(marks).closed));
        } else {
            let words = options.iter().filter_map(|option| plain_values(option)).flatten().filter_map(Value::as_str);
            choices.extend(words.map(|word| self.lark.around(&string_open, word, value.close)));
        }
        let is_bare = |option: &&Value| {
            is_plain(option, "string") || plain_values(option).is_some_and(|values| values.iter().all(Value::is_string))
        };
        if !options.iter().all(is_bare) {
            let json = self.json(signature, schema)?;
            choices.push(format!("{} {json} {}", self.lark.marks(&json_open), self.lark.marks(value.close)));
        }
        let value = self.choice(choices)?;
        Ok(self.lark.rule(format!("{value} {}", rest.whole)))
    }

    /// A string and the `rest`. Each of its ends is always allowed, since a string that read on past one would never
    /// end. Where the schema does not allow what the model has started, the grammar writes what it needs after that.
    fn bare_string(&mut self, marks: Elements, rest: &Rest) -> String {
        let Elements { key, value, .. } = marks;
        let StringRules { closed, malformed } = self.string_rules(marks);
        let Some(MalformedEnds { before_key, before_close, unclosed }) = malformed else {
            return self.lark.rule(format!("{closed} {}", rest.whole));
        };
        let from_key = rest
            .from_key
            .clone()
            .unwrap_or_else(|| format!("{} {}", self.lark.marks(&[key.close, value.open].concat()), self.call_end()));
        let required = format!("{} {}", quoted("\n"), rest.whole);
        let call_close = self.lark.marks(self.notation.call.close);
        let after_function = if rest.is_optional { &call_close } else { &required };
        let after_call = if rest.is_optional { "" } else { &required };
        self.lark.rule(format!(
            "{closed} {} | {before_key} {from_key} | {before_close} {after_function} | {unclosed} {after_call}",
            rest.whole
        ))
    }

    fn string_rules(&mut self, marks: Elements) -> StringRules {
        let close = marks.value.close;
        let (padding, after) = close.split_once(close.trim()).unwrap_or_default();
        let malformed = self.notation.malformed_ends(marks);
        let lark = &mut self.lark;
        let rules = self.string_rules.get_or_insert_with(|| StringRules {
            closed: format!("{} {}", lark.until_padded(padding, close.trim()), lark.marks(after)),
            malformed: malformed.map(|ends| MalformedEnds {
                before_key: lark.until(&ends.before_key, ""),
                before_close: lark.until(&ends.before_close, ""),
                unclosed: lark.until_padded(padding, &ends.unclosed),
            }),
        });
        rules.clone()
    }

    fn quoted_string(&mut self, quote: &str) -> String {
        format!("{} {}", self.lark.marks(quote), self.lark.until(quote, ""))
    }

    /// A value in Gemma's notation. What that cannot hold to its schema, such as a string with a pattern, is JSON.
    fn quoted_value(&mut self, quote: &str, signature: &Signature, schema: &Value) -> Result<String, Error> {
        let mut options = Vec::new();
        for option in signature.options([schema]) {
            let address = std::ptr::from_ref(option);
            if !self.written.contains_key(&address) {
                // A schema may refer to itself, so its rule is named first.
                let name = format!("value_{}", self.written.len());
                self.written.insert(address, name.clone());
                self.depth += 1;
                let body = self.quoted_option(quote, signature, option)?;
                self.depth -= 1;
                self.lark.define(&name, body);
                self.lark.check_size()?;
            }
            options.push(self.written[&address].clone());
        }
        self.choice(options)
    }

    fn quoted_option(&mut self, quote: &str, signature: &Signature, option: &Value) -> Result<String, Error> {
        let nests = self.depth < MAX_QUOTED_DEPTH;
        if is_plain(option, "string") {
            Ok(self.quoted_string(quote))
        } else if let Some(values) = plain_values(option) {
            let word = |value: &Value| match value {
                Value::String(text) => self.lark.around(quote, text, quote),
                other => quoted(&other.to_string()),
            };
            let words = values.iter().map(word).collect();
            self.choice(words)
        } else if nests && *option == true {
            let anything = self.quoted_value(quote, signature, &ANYTHING)?;
            let scalar = self.json(signature, &json!({"type": ["number", "boolean", "null"]}))?;
            let entry = format!("{FREE_KEY} \":\" {anything}");
            let list = format!("\"[\" ({anything} (\",\" {anything})*)? \"]\"");
            Ok(format!("{} | {scalar} | {list} | \"{{\" ({entry} (\",\" {entry})*)? \"}}\"", self.quoted_string(quote)))
        } else if nests && option["type"] == "object" && unwritable(option).is_none() {
            Ok(format!("\"{{\" {} \"}}\"", self.quoted_entries(quote, signature, option)?))
        } else if nests && is_plain_list(option) {
            let item = self.quoted_value(quote, signature, option.get("items").unwrap_or(&ANYTHING))?;
            let min_items = option["minItems"].as_u64().unwrap_or(0);
            let more = match option["maxItems"].as_u64() {
                Some(1) => String::new(),
                Some(max_items) => format!("(/, ?/ {item}){{{},{}}}", min_items.saturating_sub(1), max_items - 1),
                None => format!("(/, ?/ {item}){{{},}}", min_items.saturating_sub(1)),
            };
            Ok(format!("\"[\" ({item} {more}){} \"]\"", if min_items == 0 { "?" } else { "" }))
        } else {
            self.json(signature, option)
        }
    }

    fn quoted_entries(&mut self, quote: &str, signature: &Signature, object: &Value) -> Result<String, Error> {
        if let Some(schema) = free_entries(object) {
            let entry = format!("{FREE_KEY} \":\" {}", self.quoted_value(quote, signature, schema)?);
            return Ok(format!("({entry} (\",\" {entry})*)?"));
        }
        let mut listed = properties(object);
        listed.sort_by_key(|property| property.name.to_lowercase());
        let mut entries = Vec::new();
        for Property { name, schema, is_required } in listed {
            let is_word = !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_-.$@".contains(it));
            let key =
                if is_word { quoted(&format!("{name}:")) } else { self.lark.around(quote, name, &format!("{quote}:")) };
            let value = self.quoted_value(quote, signature, schema)?;
            entries.push(EntryRule { rule: self.lark.rule(format!("{key} {value}")), is_required });
        }
        Ok(self.entries(entries))
    }
}

/// The schema that allows every value.
static ANYTHING: Value = Value::Bool(true);

struct Property<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

/// The properties that a lowered object lists and allows.
fn properties(object: &Value) -> Vec<Property<'_>> {
    let required: HashSet<&str> =
        object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let listed = object["properties"].as_object().into_iter().flatten();
    let all = listed.map(|(name, schema)| Property { name, schema, is_required: required.contains(name.as_str()) });
    all.filter(|property| property.is_required || *property.schema != false).collect()
}

/// The schema of each value, if a lowered object has keys of the model's choice and none of its own.
fn free_entries(object: &Value) -> Option<&Value> {
    let is_free = object.get("properties").is_none() && object.get("patternProperties").is_none();
    Some(object.get("additionalProperties").unwrap_or(&ANYTHING)).filter(|schema| is_free && **schema != false)
}

/// A keyword of a lowered object that rules for its entries cannot enforce.
fn unwritable(object: &Value) -> Option<&'static str> {
    let has_only_patterns = object.get("patternProperties").is_some() && object.get("properties").is_none();
    let counted = ["enum", "minProperties", "maxProperties"].into_iter().find(|keyword| object.get(keyword).is_some());
    counted.or(has_only_patterns.then_some("patternProperties"))
}

/// Whether a lowered schema is of a list whose items are all alike, and may be there.
fn is_plain_list(schema: &Value) -> bool {
    let is_special = ["prefixItems", "enum"].into_iter().any(|keyword| schema.get(keyword).is_some());
    schema["type"] == "array" && !is_special && schema["items"] != false && schema["maxItems"] != 0
}
