//! Which JSON a schema's grammar lets through, and which schemas are refused.

use std::sync::LazyLock;

use outcore_text::{Grammar, Tokenizer};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Map, Value, json};

use crate::fixtures::*;

/// On each line is the schema that zod 4.6, zod 3 with zod-to-json-schema, or pydantic 2.14 writes for a field of one
/// type, with a value that the same library accepts and one that it rejects.
pub const GENERATED: &str = include_str!("schemas.jsonl");

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(any_tokenizer);

/// With the spaces that a grammar wants.
pub fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields: Vec<_> =
                fields.iter().map(|(key, value)| format!("{}: {}", json!(key), spaced(value))).collect();
            format!("{{{}}}", fields.join(", "))
        }
        other => other.to_string(),
    }
}

fn accepts(grammar: &Grammar, value: &Value) -> bool {
    let mut constraint = grammar.start();
    let mut logits = vec![0.0; TOKENIZER.vocabulary_size()];
    constraint.accept(&TOKENIZER.encode(&spaced(value)).unwrap()).is_ok()
        && constraint.mask(&mut logits).is_ok()
        && (0..).zip(logits).any(|(id, logit)| logit == 0.0 && TOKENIZER.is_end(id))
}

/// What is wrong with the schema's grammar.
fn fault(schema: &Value, valid: &Value, invalid: Option<&Value>) -> Option<String> {
    match Grammar::json(&TOKENIZER, schema) {
        Err(error) => Some(format!("{schema}: {error}")),
        Ok(grammar) if !accepts(&grammar, valid) => Some(format!("{schema} forbids {valid}")),
        Ok(grammar) => invalid.filter(|it| accepts(&grammar, it)).map(|it| format!("{schema} allows {it}")),
    }
}

#[test]
fn what_zod_and_pydantic_write_is_enforced() {
    let cases: Vec<Value> = GENERATED.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let faults: Vec<_> = cases.iter().filter_map(|it| fault(&it["schema"], &it["valid"], it.get("invalid"))).collect();
    assert!(cases.len() > 100 && faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_keyword_that_constrains_nothing_is_no_reason_to_refuse() {
    let harmless = [
        json!({"uniqueItems": false}),
        json!({"uniqueItems": true, "maxItems": 1}),
        json!({"contains": {"type": "null"}, "minContains": 0}),
        json!({"maxContains": 1, "then": false, "else": false}),
        json!({"if": {"minItems": 1}, "then": {"title": "any"}}),
        json!({"not": false, "unevaluatedItems": true}),
        json!({"not": {"type": "null"}}),
        json!({"propertyNames": {"pattern": "a"}, "dependentRequired": {"a": ["b"]}, "format": "path"}),
        json!({"required": true, "description": null, "maxItems": null, "minItems": 1.0}),
        json!({"maxItems": u64::MAX, "$schema": "https://example.org/own", "x-guidance": 1}),
    ];
    for mut schema in harmless {
        schema["type"] = "array".into();
        schema["items"] = json!({"type": "integer"});
        assert_eq!(fault(&schema, &json!([1]), Some(&json!(["a"]))), None);
    }
}

#[test]
fn schemas_that_meet_are_merged() {
    let node =
        json!({"properties": {"next": {"$ref": "#/$defs/a~1b%20c", "type": "object"}, "n": {"type": "integer"}}});
    let cases = [
        (json!({"$defs": {"a/b c": node}, "$ref": "#/$defs/a~1b%20c"}), json!({"next": {"n": 1}}), json!({"next": 1})),
        (json!({"allOf": [{"enum": [1, 2, "a"]}, {"enum": [2.0, "a"]}], "type": "number"}), json!(2), json!(1)),
        (json!({"enum": ["a", "bb"], "minLength": 2}), json!("bb"), json!("a")),
        (json!({"type": ["string", "null"], "enum": ["a", null]}), json!(null), json!("b")),
        (json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true, "maximum": 1e30}), json!(2), json!(1)),
        (json!({"type": "string", "format": "date", "pattern": "^2024"}), json!("2024-01-02"), json!("2024")),
        (json!({"type": "string", "pattern": r"^[^][[\s-~]$"}), json!("\n["), json!("\na")),
        (
            json!({"allOf": [{"properties": {"a": {"type": "null"}}}], "unevaluatedProperties": false}),
            json!({"a": null}),
            json!({"a": null, "b": 1}),
        ),
        (
            json!({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
            json!({"b": 1}),
            json!({}),
        ),
        (
            json!({"properties": {"xa": {"minimum": 1}}, "patternProperties": {"^x": {"type": "integer"}}}),
            json!({"xa": 1, "xb": 0}),
            json!({"xa": 1.5}),
        ),
        (json!({"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 4}}), json!({"abcd": 1}), json!({"abcde": 1})),
    ];
    let faults: Vec<_> =
        cases.iter().filter_map(|(schema, valid, invalid)| fault(schema, valid, Some(invalid))).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn lookaheads_match_what_a_backtracking_engine_matches() {
    let patterns = [
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)",
        r"^(?=.*a)(?!.*\.\.).{2,}$",
        r"a(?!é)",
        r"^1(?=a)|é$",
    ];
    for pattern in patterns {
        let grammar = Grammar::json(&TOKENIZER, &json!({"type": "string", "pattern": pattern})).unwrap();
        let expected = fancy_regex::Regex::new(pattern).unwrap();
        let config = ProptestConfig {
            cases: 150,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let characters =
            proptest::collection::vec(proptest::sample::select(&['0', '1', '1', '.', '-', 'a', 'é']), 0..6);
        let check = |characters: Vec<char>| {
            let text = String::from_iter(characters);
            prop_assert_eq!(accepts(&grammar, &json!(text)), expected.is_match(&text).unwrap(), "{}", pattern);
            Ok(())
        };
        TestRunner::new(config).run(&characters, check).unwrap();
    }
}

pub fn optional_properties(count: usize) -> Value {
    let properties: Map<_, _> = (0..count).map(|at| (format!("field_{at}"), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// Schemas that are small, and would take without end.
pub fn explosive() -> Vec<(Value, &'static str)> {
    let choices: Vec<_> =
        (0..40).map(|at| json!({"anyOf": [{"required": [format!("a{at}")]}, {"minProperties": 0}]})).collect();
    let chain: Map<_, _> =
        (0..500).map(|at| (format!("{at}"), json!({"items": {"$ref": format!("#/$defs/{}", at + 1)}}))).collect();
    let mut counted = optional_properties(900);
    counted["minProperties"] = 1.into();
    let string = |pattern: String| json!({"type": "string", "pattern": pattern});
    vec![
        (optional_properties(8000), "1000 may be optional"),
        (json!({"type": "object", "allOf": choices}), "MiB"),
        (json!({"$defs": chain, "$ref": "#/$defs/0"}), "100 schemas"),
        (counted, "MiB"),
        (json!({"type": "array", "items": {"const": 1}, "minItems": 1_000_000_000}), "minItems"),
        (string("^((a{1000}){1000}){1000}$".into()), "65536"),
        (string("^a{60000}$".into()), "MiB"),
        (string(r"\pL".repeat(2000)), "MiB"),
        (string("^(?!.*a.{30}$)".into()), "too intricate"),
    ]
}

#[test]
fn what_cannot_be_enforced_or_is_past_a_limit_is_refused_by_name() {
    let unenforceable = [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"contains": {"const": 1}}), "contains"),
        (json!({"allOf": [{"unevaluatedProperties": false}, {"properties": {"a": {}}}]}), "unevaluatedProperties"),
        (json!({"not": {"const": 1}}), "not"),
        (json!({"if": {"type": "string"}, "then": {"minLength": 1}}), "then"),
        (json!({"dependentRequired": {"a": ["b"]}}), "dependentRequired"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"oneOf": [{"enum": [1, "a"]}, {"const": 1.0}]}), "oneOf"),
        (json!({"pattern": r"(?<=a)b"}), "(?<=a)b"),
        (json!({"pattern": r"\bword"}), "word boundary"),
        (json!({"$ref": "https://example.org/other.json"}), "other.json"),
    ];
    for (schema, cause) in unenforceable.into_iter().chain(explosive()) {
        let error = Grammar::json(&TOKENIZER, &schema).map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{error} does not name {cause}");
    }
}
