//! Publishers' own templates, from llama.cpp's archive and from the folder in `OUTCORE_TEST_TEMPLATES`, if that is set.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use outcore_formats::ModelFile;
use outcore_text::{ChatTemplate, Conversation, Message, Tokenizer, ToolCall};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::common::conversations::{conversation, object, text, tool};
use crate::common::notations::DEEPSEEK_V4;
use crate::fixtures::*;

/// Parts of the names that the archive gives to the templates of the families that have a notation.
const FAMILIES: [&str; 21] = [
    "Qwen-",
    "Qwen3-Coder",
    "Qwen3.5",
    "gpt-oss",
    "google-gemma-4",
    "meta-llama",
    "Mistral-",
    "Ministral",
    "Devstral",
    "R1-Distill",
    "granite-3",
    "Hermes",
    "DeepSeek-V",
    "GLM-",
    "Kimi-K2",
    "Laguna",
    "MiniMax-M2",
    "muse-glimmer",
    "Nemotron-3",
    "SmolLM3",
    "llama-cpp-deepseek",
];

const TRANSFORMERS: &str = "
import json, sys
from transformers import PreTrainedTokenizerFast
tokenizer, given = PreTrainedTokenizerFast.from_pretrained(sys.argv[1]), json.load(open(sys.argv[2]))
def render(template, case):
    try:
        return tokenizer.apply_chat_template(chat_template=template, tokenize=False, add_generation_prompt=True, **case)
    except Exception:
        return None
print(json.dumps([[render(template, case) for case in given['cases']] for template in given['templates']]))
";

/// The name and the source of each.
pub fn templates() -> Vec<(String, String)> {
    let read = |folder: PathBuf| {
        let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
        let files = files.filter(|path| path.extension().is_some_and(|it| it == "jinja"));
        files.map(|path| (path.file_stem().unwrap().to_string_lossy().into_owned(), fs::read_to_string(path).unwrap()))
    };
    let archive = read(oracle("OUTCORE_TEST_LLAMA_SOURCE").join("models/templates"));
    let mut all: Vec<_> = archive.filter(|(name, _)| FAMILIES.iter().any(|family| name.contains(family))).collect();
    assert!(all.len() >= 35, "the archive has only {} of them", all.len());
    all.extend(env::var_os("OUTCORE_TEST_TEMPLATES").into_iter().flat_map(|folder| read(folder.into())));
    all.sort();
    all
}

/// A conversation for each of the tools that agents send, and that templates were not written for.
pub fn with_odd_tools() -> Vec<Conversation> {
    let properties = [
        json!({"a": {"$ref": "#/$defs/Port"}, "b": {"anyOf": [{"$ref": "#/$defs/Port"}, {"type": "null"}], "default": null}}),
        json!({"a": {"type": ["string", "null"]}, "b": {"type": "array", "items": {"type": ["integer", "string"]}}}),
        json!({"a": {"type": "integer", "enum": [1, 2], "default": 2}, "b": {"enum": [true, null], "default": null}}),
        json!({"a": {"oneOf": [{"type": "number", "default": 1e-7}, {"type": "string"}], "default": 0.5}}),
        json!({"a": {"type": "object", "additionalProperties": false}, "b": {"type": "array"}, "c": {}}),
        json!({"a": true, "b": {"type": "array", "items": true}, "c": {"type": "array", "items": [{"type": "string"}]}}),
        json!({"type": {"type": "string", "examples": ["it's", 1]}, "get": {"type": "object", "properties": {"keys": {}}}}),
        json!({}),
        json!(null),
    ];
    let definitions = json!({"Port": {"type": "string"}});
    let parameters = properties.map(|it| json!({"type": "object", "properties": it, "$defs": definitions}));
    let described = parameters.into_iter().chain([json!({"type": "object"}), json!({})]);
    let described = described.map(|it| json!({"name": "wordlisted", "description": "Tides", "parameters": it}));
    let bare = [json!({"name": "wordlisted"}), json!({"name": "wordlisted", "description": "Tides"})];
    described.chain(bare).map(|it| Conversation { tools: vec![tool(it)], ..conversation("user", false) }).collect()
}

/// The words of a conversation that its prompt lacks.
pub fn lost_words(conversation: &Conversation, prompt: &str) -> Vec<String> {
    let all = format!("{:?}{:?}", conversation.messages, conversation.tools);
    let words = all.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| word.starts_with("word"));
    words.filter(|word| !prompt.contains(word)).map(String::from).collect()
}

/// The arguments of `apply_chat_template`.
fn for_transformers(conversation: &Conversation) -> Value {
    let call = |call: &ToolCall| json!({"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.arguments}});
    let message = |message: &Message| {
        let mut entry = json!({"role": message.role, "content": message.content});
        if !message.reasoning.is_empty() {
            entry["reasoning_content"] = json!(message.reasoning);
        }
        if !message.tool_calls.is_empty() {
            entry["tool_calls"] = message.tool_calls.iter().map(call).collect();
        }
        if message.role == "tool" {
            entry["tool_call_id"] = json!(message.tool_call_id);
            entry["name"] = "tide".into();
        }
        entry
    };
    let mut case = Value::Object(conversation.variables.clone());
    if let Some(effort) = conversation.variables.get("reasoning_effort") {
        // Muse has another name for it.
        case["reasoning_strength"] = effort.clone();
    }
    case["conversation"] = conversation.messages.iter().map(message).collect();
    if !conversation.tools.is_empty() {
        case["tools"] =
            conversation.tools.iter().map(|it| json!({"type": "function", "function": it.function})).collect();
    }
    case
}

/// Whether a prompt has the conversation's words, and its turns in their order.
fn is_whole(conversation: &Conversation, prompt: &str) -> bool {
    let places = conversation.messages.iter().filter_map(|message| prompt.find(message.content.get(..9)?));
    lost_words(conversation, prompt).is_empty() && places.is_sorted()
}

/// Kimi's templates get its own form of each call's id.
fn with_kimis_ids(conversation: &Conversation, prompt: &str) -> String {
    let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls).enumerate();
    calls.fold(prompt.into(), |prompt, (number, call)| prompt.replace(&call.id, &format!("functions.tide:{number}")))
}

pub fn cases() -> Vec<Conversation> {
    let chats = ["user", "system user", "user assistant user", "system user thought+assistant user", "user user"];
    let rounds = [
        "system user call result",
        "user thought+call result",
        "user calls result result",
        "user call result thought+call result",
        "system user thought+call result thought+assistant user",
        "user text+call result assistant user",
        "user call result user",
        "user assistant system user",
        "system call result",
    ];
    let mut cases = with_odd_tools();
    cases.extend(chats.iter().flat_map(|turns| [false, true].map(|with_tools| conversation(turns, with_tools))));
    cases.extend(rounds.map(|turns| conversation(turns, true)));
    for turns in ["user", "user thought+call result"] {
        for variables in [
            json!({"enable_thinking": true}),
            json!({"enable_thinking": true, "reasoning_effort": "medium"}),
            json!({"enable_thinking": false, "reasoning_effort": "low"}),
        ] {
            cases.push(Conversation { variables: object(variables), ..conversation(turns, true) });
        }
    }
    cases
}

#[test]
fn a_folder_of_deepseek_v4_gets_the_prompts_of_llama_cpps_template() {
    let fixture = Fixture::new(SMOLLM2);
    fixture.edit("tokenizer_config.json", |json| json["chat_template"] = Value::Null);
    // The weights are opened as Llama's, and the tokenizer reads the folder's files again.
    let model = ModelFile::open(fixture.folder()).unwrap();
    fixture.edit("config.json", |json| json["model_type"] = "deepseek_v4".into());
    let tokenizer = Tokenizer::load(&model).unwrap();
    let ours = ChatTemplate::of_model(&tokenizer).unwrap();
    let theirs = ChatTemplate::new(&template_source(&DEEPSEEK_V4), &tokenizer).unwrap();
    let mut without_arguments = conversation("user call result", true);
    without_arguments.messages[1].tool_calls[0].arguments.clear();
    for mut case in cases().into_iter().chain([without_arguments]) {
        for more in [
            json!({}),
            json!({"enable_thinking": true, "reasoning_effort": "high"}),
            json!({"reasoning_effort": "max", "drop_thinking": false}),
        ] {
            case.variables.extend(object(more));
            assert_eq!(text(&ours, &tokenizer, &case).unwrap(), text(&theirs, &tokenizer, &case).unwrap());
        }
    }
}

#[test]
fn each_renders_as_in_transformers_unless_that_fails_or_loses_text() {
    let cases = cases();
    let (names, sources): (Vec<_>, Vec<_>) = templates().into_iter().unzip();
    let fixture = Fixture::new(SMOLLM2);
    let given = json!({"templates": sources, "cases": Vec::from_iter(cases.iter().map(for_transformers))});
    let mut python = Command::new(oracle("OUTCORE_TEST_PYTHON"));
    python.args(["-c", TRANSFORMERS]).arg(real_folder(SMOLLM2)).arg(fixture.write("given.json", given.to_string()));
    let expected = json_output(&mut python);

    let tokenizer = load(fixture.folder()).unwrap();
    let mut faults = Vec::new();
    let mut same = 0;
    for ((name, source), expected) in names.iter().zip(&sources).zip(expected.as_array().unwrap()) {
        let template = ChatTemplate::new(source, &tokenizer).unwrap();
        let earlier = same;
        for (case, expected) in cases.iter().zip(expected.as_array().unwrap()) {
            let found = text(&template, &tokenizer, case).unwrap_or_else(|error| error.to_string());
            // Where a template opens reasoning that was turned off, the prompt closes it.
            let is_off = case.variables.get("enable_thinking") == Some(&json!(false));
            let expected = expected.as_str().unwrap_or_default();
            let expected = if name.contains("Kimi") { &with_kimis_ids(case, expected) } else { expected };
            let added = found.strip_prefix(expected);
            let is_same = added.is_some_and(|added| added.is_empty() || is_off && added.trim() == "</think>");
            same += usize::from(is_same);
            if !is_same && (is_whole(case, expected) || !lost_words(case, &found).is_empty()) {
                let common = found.chars().zip(expected.chars()).take_while(|(ours, theirs)| ours == theirs).count();
                let [ours, theirs] = [&*found, expected]
                    .map(|it| String::from_iter(it.chars().skip(common.saturating_sub(30)).take(160)));
                let roles = Vec::from_iter(case.messages.iter().map(|message| &message.role));
                faults.push(format!("{name} {roles:?}\n  ours:   {ours:?}\n  theirs: {theirs:?}"));
            }
        }
        println!("{name}: {} of {}", same - earlier, cases.len());
    }
    let count = names.len() * cases.len();
    println!("{same} of {count} prompts of {} templates are the same", names.len());
    assert!(faults.is_empty() && same > count * 2 / 3, "{same} of {count} are the same:\n{}", faults.join("\n"));
}

#[test]
fn each_takes_turns_in_any_order_and_loses_none() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let kinds = &[
        "system",
        "developer",
        "user",
        "assistant",
        "narrator",
        "silence",
        "call",
        "calls",
        "text+call",
        "result",
        "result",
    ];
    let turns = proptest::collection::vec(select(kinds), 1..8);
    for (name, source) in templates() {
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        let check = |(turns, with_tools, has_ids): (Vec<&str>, bool, bool)| {
            let mut conversation = conversation(&turns.join(" "), with_tools);
            for message in conversation.messages.iter_mut().filter(|_| !has_ids) {
                message.tool_call_id.clear();
                message.tool_calls.iter_mut().for_each(|call| call.id.clear());
            }
            let prompt =
                text(&template, &tokenizer, &conversation).map_err(|it| TestCaseError::fail(it.to_string()))?;
            // For gpt-oss, text beside a call is reasoning, which its template drops once an answer has followed.
            for message in
                conversation.messages.iter_mut().filter(|it| name.contains("gpt-oss") && !it.tool_calls.is_empty())
            {
                message.content.clear();
            }
            prop_assert_eq!(lost_words(&conversation, &prompt), [""; 0], "{}", prompt);
            Ok(())
        };
        let config =
            ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
        TestRunner::new(config).run(&(&turns, any::<bool>(), any::<bool>()), check).expect(&name);
    }
}

#[test]
fn each_takes_any_effort() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    for (name, source) in templates() {
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        for effort in ["none", "minimal", "low", "medium", "high", "xhigh", "max", "unheard"] {
            for thinks in [false, true] {
                let variables = object(json!({"reasoning_effort": effort, "enable_thinking": thinks}));
                let prompt = text(&template, &tokenizer, &Conversation { variables, ..conversation("user", false) });
                assert!(!prompt.expect(&name).contains("unheard"), "{name}");
            }
        }
    }
}

#[test]
fn text_beside_a_call_comes_before_it_and_changes_nothing_else() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    for (name, source) in templates() {
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        for thinks in [false, true] {
            let prompt = |turns: &str| {
                let variables = object(json!({"enable_thinking": thinks}));
                text(&template, &tokenizer, &Conversation { variables, ..conversation(turns, true) }).unwrap()
            };
            let [silent, spoken] = ["user call result", "user text+call result"].map(prompt);
            assert!(spoken.find("word0001t").unwrap() < spoken.find("word0001a").unwrap(), "{name}: {spoken}");
            // So the model's turn is as open as it is without the text.
            assert_eq!(spoken.split_once("word0001a").unwrap().1, silent.split_once("word0001a").unwrap().1, "{name}");
            let keeps_prefix = prompt("user call result call result").starts_with(&silent);
            assert!(!keeps_prefix || prompt("user text+call result text+call result").starts_with(&spoken), "{name}");
        }
    }
}
