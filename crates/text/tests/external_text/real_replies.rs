//! Models' real replies, from llama.cpp's `tests/test-chat.cpp`, under the real templates that it names.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use outcore_text::{ChatTemplate, Conversation, Message, Piece, Tokenizer, Tool, ToolCall};
use serde_json::{Value, json};

use crate::common::reading::{Reply, characters, follows};
use crate::fixtures::*;

/// Matches the templates of the families that have a notation.
const FAMILIES: &str = concat!(
    r"Qwen(-|3\.|3-Coder)|gpt-oss|google-gemma-4|meta-llama|[Mm]istral|[Rr]1|granite-3|Hermes",
    r"|Nemotron-3|DeepSeek-V|GLM-|Kimi-K2|MiniMax-M2|muse-glimmer",
);
const LEAST_CASES: usize = 247;

const RAW_REASONING: &str = "it asks for reasoning to stay in the text, marks and all, which no API of ours offers";
const FENCED_JSON: &str = "its JSON is in a code block, which our grammar for the schema does not let a model write";

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn parsed(json: &Value) -> Value {
    serde_json::from_str(text(json)).unwrap()
}

fn conversation(case: &Value) -> Conversation {
    let tool = |tool: &Value| {
        let function = json!({"name": tool[0], "description": tool[1], "parameters": parsed(&tool[2])});
        Tool { function: function.as_object().unwrap().clone(), strict: false, allowed: true }
    };
    let call = |call: &Value| ToolCall {
        id: text(&call[2]).into(),
        name: text(&call[0]).into(),
        arguments: ToolCall::parse_arguments(text(&call[1])),
    };
    let message = |message: &Value| Message {
        reasoning: text(&message["reasoning"]).into(),
        tool_calls: list(&message["calls"]).map(call).collect(),
        tool_call_id: text(&message["tool_call_id"]).into(),
        ..Message::new(text(&message["role"]), text(&message["content"]))
    };
    let greeting = json!([{"role": "user", "content": "Hello"}]);
    // llama.cpp turns reasoning on unless a case turns it off.
    let variables = json!({"enable_thinking": case["enable_thinking"] != false});
    Conversation {
        messages: list(case.get("messages").unwrap_or(&greeting)).map(message).collect(),
        tools: list(&case["tools"]).map(tool).collect(),
        must_call: text(&case["tool_choice"]).ends_with("REQUIRED"),
        schema: case.get("json_schema").map(parsed),
        variables: variables.as_object().unwrap().clone(),
        continues: case.get("continue_final_message").is_some(),
        ..Conversation::default()
    }
}

/// Gives the reason if the case is left out.
fn check(case: &Value, template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<&'static str> {
    let conversation = conversation(case);
    let reply = text(&case["reply"]);
    let label = format!("{} {reply:?}", case["template"]);
    let prompt = template.prompt(tokenizer, &conversation).unwrap_or_else(|error| panic!("{label}: {error}"));
    let expect = &case["expect"];
    let parts_reasoning = case.get("reasoning_format").is_some_and(|format| !text(format).ends_with("NONE"));
    if !parts_reasoning && text(&expect["content"]).contains("thinking") {
        return Some(RAW_REASONING);
    } else if conversation.schema.is_some() && reply.contains("```json") {
        assert!(!follows(&prompt, tokenizer, reply), "{label}");
        return Some(FENCED_JSON);
    }

    let is_cut = case["is_partial"] == true;
    let mut found = Reply::read(prompt.parser.clone(), [reply], is_cut);
    assert_eq!(Reply::read(prompt.parser.clone(), characters(reply), is_cut), found, "{label}");
    // llama.cpp repeats the start of a reply that it was given. We have it in the prompt, and return the rest.
    if let Some(given) = conversation.messages.last().filter(|_| conversation.continues) {
        found.text.insert_str(0, &given.content);
        if tokenizer.decode(&prompt.ids).contains(&given.reasoning) {
            found.reasoning.insert_str(0, &given.reasoning);
        }
    }
    // It compares texts without the white space at their ends. The calls' ids are the server's own here.
    assert_eq!(found.reasoning.trim(), text(&expect["reasoning"]).trim(), "{label}");
    assert_eq!(found.text.trim(), text(&expect["content"]).trim(), "{label}");
    // A call that is cut short has the text that has come of its arguments.
    if let Some(call) = list(&expect["calls"]).find(|call| serde_json::from_str::<Value>(text(&call[1])).is_err()) {
        let [.., Piece::Call(name), Piece::Arguments(json)] = &found.pieces[..] else { panic!("{label}") };
        assert!(
            is_cut && call[0] == *name && json.trim_end_matches(':') == text(&call[1]).trim_end_matches([':', ' ']),
            "{label}"
        );
        return None;
    }
    let calls: Vec<Value> = list(&expect["calls"]).map(|call| json!([call[0], parsed(&call[1])])).collect();
    assert_eq!(found.calls(), json!(calls), "{label}");
    None
}

#[test]
fn real_replies_parse_to_what_llama_cpp_expects_streamed_and_whole() {
    let source = oracle("OUTCORE_TEST_LLAMA_SOURCE");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/external_text/llama_cpp_cases.py");
    let mut python = Command::new(oracle("OUTCORE_TEST_PYTHON"));
    let cases = json_output(python.arg(script).arg(source.join("tests/test-chat.cpp")).arg(FAMILIES));
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let mut templates = BTreeMap::new();
    let mut left_out = Vec::new();
    let mut passes = BTreeMap::<&str, usize>::new();
    for case in list(&cases) {
        let name = text(&case["template"]);
        let load = || ChatTemplate::new(&fs::read_to_string(source.join(name)).unwrap(), &tokenizer).unwrap();
        if let Some(reason) = check(case, templates.entry(name).or_insert_with(load), &tokenizer) {
            println!("left out, since {reason}: {name} {}", case["reply"]);
            left_out.push(reason);
        } else {
            *passes.entry(name).or_default() += 1;
        }
    }
    let passed = list(&cases).count() - left_out.len();
    println!("{passed} cases pass, under these templates: {passes:#?}");
    let count = |reason| left_out.iter().filter(|&&it| it == reason).count();
    assert_eq!([RAW_REASONING, FENCED_JSON].map(count), [5, 4]);
    assert!(passed >= LEAST_CASES, "only {passed} cases were found");
}
