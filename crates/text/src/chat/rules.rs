//! The grammar of a reply, for a conversation that limits it. Reasoning stays free.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::arguments::is_plain_text;
use super::{Calls, Conversation, Dialect, GEMMA_QUOTE, Opening, Tool};
use crate::grammar::json_rule;
use crate::{Error, Grammar, Tokenizer};

const ANY: &str = "/(?s:.*)/";

/// With the grammar comes, for each tool, whether it holds the tool's calls to its parameters.
pub(crate) fn grammar(
    tokenizer: &Tokenizer,
    dialect: Dialect,
    opening: Opening,
    conversation: &Conversation,
) -> Result<(Option<Grammar>, Vec<bool>), Error> {
    let Conversation { tools, must_call, schema, continues, .. } = conversation;
    let mut enforced: Vec<bool> = tools.iter().map(|tool| tool.allowed && (*must_call || tool.strict)).collect();
    if !must_call && schema.is_none() && tools.iter().all(|tool| tool.allowed && !tool.strict) {
        return Ok((None, enforced));
    } else if *continues && (*must_call || schema.is_some()) {
        return Err(Error::grammar("the reply has been started already"));
    }
    // A forced call leaves the schema out of the grammar, and it must still be one.
    schema.iter().filter(|_| *must_call).try_for_each(|schema| Grammar::json(tokenizer, schema).map(drop))?;
    let compile = |start: &dyn Fn(&mut Rules) -> Result<String, Error>| {
        let mut rules = Rules { tokenizer, dialect, lines: Vec::new(), bytes: 0 };
        let start = start(&mut rules)?;
        let source = format!("start: {start}\n{}", rules.lines.join("\n"));
        Grammar::for_schemas(tokenizer, &source, conversation.schema_len())
    };
    if let Ok(grammar) = compile(&|rules| rules.reply(opening, conversation, &enforced)) {
        return Ok((Some(grammar), enforced));
    }
    // Each tool is compiled alone, to find those that are at fault.
    for (tool, enforced) in tools.iter().zip(&mut enforced).filter(|(_, enforced)| **enforced) {
        match compile(&|rules| rules.call(tool, true)) {
            Err(Error::Grammar(cause)) if tool.strict => {
                return Err(Error::Grammar(format!("in the strict tool {}, {cause}", tool.name())));
            }
            alone => *enforced = alone.is_ok(),
        }
    }
    let grammar = compile(&|rules| rules.reply(opening, conversation, &enforced))?;
    Ok((Some(grammar), enforced))
}

/// Whether an object's schema has `properties`, and asks for no key that they lack.
fn lists_all_keys(schema: &Value) -> bool {
    const ADDING: [&str; 5] = ["$ref", "allOf", "anyOf", "oneOf", "minProperties"];
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    schema.get("properties").is_some_and(|listed| required.all(|key| listed.get(key).is_some()))
        && ADDING.into_iter().all(|keyword| schema.get(keyword).is_none())
}

struct Rules<'a> {
    tokenizer: &'a Tokenizer,
    dialect: Dialect,
    lines: Vec<String>,
    /// Of all lines.
    bytes: usize,
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl Rules<'_> {
    fn reply(&mut self, opening: Opening, conversation: &Conversation, enforced: &[bool]) -> Result<String, Error> {
        let Conversation { tools, must_call, one_call, schema, .. } = conversation;
        let allowed = tools.iter().zip(enforced).filter(|(tool, _)| tool.allowed);
        let calls = allowed.map(|(tool, &strict)| self.call(tool, strict)).collect::<Result<Vec<_>, _>>()?;
        let call = (!calls.is_empty()).then(|| self.rule(calls.join(" | ")));
        if *must_call && call.is_none() {
            return Err(Error::grammar("a call is required, and no tool is allowed"));
        }
        let json = schema.as_ref().map(|schema| Ok::<_, Error>(self.rule(json_rule(schema)?))).transpose()?;
        if self.dialect.calls() == Calls::Harmony {
            return Ok(self.harmony(opening, call, (!must_call).then(|| json.unwrap_or(ANY.into()))));
        }

        let ([open, close], gemma) = (self.dialect.call_marks(), self.dialect.calls() == Calls::Gemma);
        let [thinks, answers] = self.dialect.reasoning_marks();
        let (line, gap) = if gemma { ("", "") } else { ("\"\\n\"", "\"\\n\\n\"") };
        // Free text must not take in the reasoning.
        let unless = if thinks.is_empty() { String::new() } else { format!("& ~(/\\s*/ {} {ANY})", quoted(thinks)) };
        let mut ways = Vec::new();
        if let Some(call) = call {
            let rest = self.rule(format!("{line} {call} {line} {}", self.mark(close)));
            let first = if *must_call || json.is_some() { self.mark(open) } else { self.until_with(open, &unless) };
            let more = if *one_call { String::new() } else { format!("({line} {} {rest})*", self.mark(open)) };
            ways.push(format!("{first} {rest} {more}"));
        }
        ways.extend((!must_call).then(|| json.clone().unwrap_or_else(|| self.without(open, &unless))));
        let answer = self.rule(ways.join(" | "));
        Ok(match opening {
            Opening::Answer => answer,
            Opening::Reasoning => format!("{} {gap} {answer}", self.until(answers)),
            Opening::Free => format!("({} {} {gap})? {answer}", self.mark(thinks), self.until(answers)),
        })
    }

    fn harmony(&mut self, opening: Opening, call: Option<String>, text: Option<String>) -> String {
        if opening == Opening::Answer {
            return text.unwrap_or_default();
        }
        let [channel, message, start] = ["<|channel|>", "<|message|>", "<|start|>"].map(|mark| self.mark(mark));
        let call = call.map(|call| format!("\"commentary to=functions.\" {call}"));
        let ways: Vec<String> =
            call.into_iter().chain(text.map(|text| format!("\"final\" {message} {text}"))).collect();
        let reasoning = format!("\"analysis\" {message} {} {start} \"assistant\" {channel}", self.until("<|end|>"));
        format!("{channel} ({reasoning})? ({})", ways.join(" | "))
    }

    /// One tool's call, inside the marks that all calls have.
    fn call(&mut self, tool: &Tool, strict: bool) -> Result<String, Error> {
        let mut schema = match tool.parameters() {
            Value::Null => json!({"properties": {}, "additionalProperties": false}),
            Value::Object(_) if !strict => json!({}),
            Value::Object(fields) => Value::Object(fields.clone()),
            _ => return Err(Error::grammar("a tool's parameters must be a JSON object")),
        };
        let closed = lists_all_keys(&schema);
        let fields = schema.as_object_mut().expect("it is an object");
        fields.insert("type".into(), "object".into());
        // A function takes the parameters that it lists.
        if closed {
            fields.entry("additionalProperties").or_insert(false.into());
        }
        let name = tool.name();
        Ok(match self.dialect.calls() {
            Calls::Json => {
                let head = quoted(&format!("{{\"name\": {}, \"arguments\": ", quoted(name)));
                format!("{head} {} \"}}\"", self.rule(json_rule(&schema)?))
            }
            Calls::Harmony => {
                let [constrain, message] = ["<|constrain|>", "<|message|>"].map(|mark| self.mark(mark));
                let arguments = self.rule(json_rule(&schema)?);
                format!("{} {constrain} \"json\" {message} {arguments}", quoted(&format!("{name} ")))
            }
            Calls::Xml => {
                let arguments = if strict {
                    format!("{} \"</function>\"", self.fields(&schema)?)
                } else {
                    self.until("</function>")
                };
                format!("{} {arguments}", quoted(&format!("<function={name}>\n")))
            }
            Calls::Gemma => {
                let arguments = if strict { format!("{} \"}}\"", self.fields(&schema)?) } else { self.loose_gemma() };
                format!("{} {arguments}", quoted(&format!("call:{name}{{")))
            }
        })
    }

    fn loose_gemma(&mut self) -> String {
        let bare = self.terminal("/[^<]+/".into());
        format!("({bare} | {} {})*", self.mark(GEMMA_QUOTE), self.until(GEMMA_QUOTE))
    }

    /// An object's properties, in Qwen's or Gemma's notation. Values other than plain strings are written as JSON.
    fn fields(&mut self, schema: &Value) -> Result<String, Error> {
        const UNWRITABLE: [&str; 10] =
            ["$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "minProperties", "maxProperties"];
        if let Some(keyword) = UNWRITABLE.into_iter().find(|keyword| schema.get(keyword).is_some()) {
            return Err(Error::grammar(format!(
                "this model's calls cannot have {keyword} at the top of the parameters"
            )));
        }
        // What the rules below leave out must still be a schema.
        Grammar::json(self.tokenizer, schema)?;
        let gemma = self.dialect.calls() == Calls::Gemma;
        let required: Vec<&str> =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let needed = BTreeSet::from_iter(&required);
        let mut fields: Vec<(&str, &Value)> =
            schema["properties"].as_object().into_iter().flatten().map(|(key, value)| (&**key, value)).collect();
        let unlisted = required.iter().filter(|&&key| schema["properties"].get(key).is_none());
        fields.extend(unlisted.map(|&key| (key, &Value::Bool(true))));
        if gemma {
            fields.sort_by_key(|(key, _)| key.to_lowercase());
        }
        // From each field on: with none before it, and after one.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, own) in fields.into_iter().rev() {
            let (field, optional) = (self.field(key, own, schema)?, !needed.contains(&key));
            let [with, after] = ["", if gemma { "\",\"" } else { "" }].map(|comma| format!("{comma} {field} {later}"));
            [first, later] = [(with, first), (after, later)].map(|(with, without)| match optional {
                true if without.is_empty() => self.rule(format!("({with})?")),
                true => self.rule(format!("{with} | {without}")),
                false => self.rule(with),
            });
        }
        Ok(first)
    }

    fn field(&mut self, key: &str, own: &Value, whole: &Value) -> Result<String, Error> {
        let gemma = self.dialect.calls() == Calls::Gemma;
        let (head, tail) = match gemma {
            true => (quoted(&format!("{key}:")), ""),
            false => (quoted(&format!("<parameter={key}>\n")), "\"\\n</parameter>\\n\""),
        };
        let quote = if gemma { self.mark(GEMMA_QUOTE) } else { String::new() };
        let body = match own["enum"].as_array() {
            Some(words) if is_plain_text(own) => {
                let words: Vec<String> = words.iter().filter_map(Value::as_str).map(quoted).collect();
                format!("{quote} ({}) {quote} {tail}", words.join(" | "))
            }
            None if is_plain_text(own) && gemma => format!("{quote} {}", self.until(GEMMA_QUOTE)),
            None if is_plain_text(own) => format!("{} \"\\n\"", self.until("</parameter>")),
            _ => {
                let (refers, mut own) =
                    (own.to_string().contains("\"$ref\""), own.as_object().cloned().unwrap_or_default());
                let shared = ["$defs", "definitions"].into_iter().filter(|_| refers);
                own.extend(shared.filter_map(|key| Some((key.into(), whole.get(key)?.clone()))));
                format!("{} {tail}", self.rule(json_rule(&Value::Object(own))?))
            }
        };
        // Each field may have a copy of the definitions, so the source could grow far past its limit.
        Grammar::check_size(self.bytes)?;
        Ok(self.rule(format!("{head} {body}")))
    }

    fn mark(&self, mark: &str) -> String {
        self.tokenizer.control(mark).map_or_else(|| quoted(mark), |id| format!("<[{id}]>"))
    }

    /// Any text that does not spell `mark`, and meets a `condition`.
    fn without(&mut self, mark: &str, condition: &str) -> String {
        self.terminal(format!("{ANY} & ~({ANY} {} {ANY}) {condition}", quoted(mark)))
    }

    /// Any text up to the first `mark`, and that.
    fn until(&mut self, mark: &str) -> String {
        self.until_with(mark, "")
    }

    fn until_with(&mut self, mark: &str, condition: &str) -> String {
        if self.tokenizer.control(mark).is_some() {
            return format!("{} {}", self.without(mark, condition), self.mark(mark));
        }
        let text = self.terminal(format!("({ANY} {}) {condition}", quoted(mark)));
        self.add("rule", "[lazy]", text)
    }

    fn rule(&mut self, body: String) -> String {
        self.add("rule", "", body)
    }

    fn terminal(&mut self, body: String) -> String {
        self.add("TEXT", "", body)
    }

    fn add(&mut self, stem: &str, options: &str, body: String) -> String {
        let name = format!("{stem}_{}", self.lines.len());
        self.bytes += body.len();
        self.lines.push(format!("{name}{options}: {body}"));
        name
    }
}
