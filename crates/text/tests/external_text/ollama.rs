//! Vocabularies as Ollama's converters write them, and the chat templates that such files are given.

use std::fs;

use outcore_formats::Settings;
use outcore_text::{ChatTemplate, Conversation, Message, Tokenizer};
use serde_json::json;

use crate::common::conversations::{conversation, text, tool};
use crate::fixtures::*;
use crate::real_templates::{cases, lost_words, with_odd_tools};

const TEMPLATE: &str = "tokenizer.chat_template";
const GEMMA3_SIGN: &str = "tokenizer.ggml.add_padding_token";

/// A tokenizer with these control tokens, from a file that has the signs of Ollama's converter and no template.
fn ollamas(architecture: &str, controls: &str, change: impl FnOnce(&mut Settings)) -> Tokenizer {
    let fixture = Fixture::new(SMOLLM2);
    fixture.add_controls(controls);
    let gguf = fixture.gguf(|settings| {
        settings.insert("general.architecture", architecture);
        settings.insert("tokenizer.ggml.scores", vec![0.0, 1.0, 2.0]);
        settings.insert(GEMMA3_SIGN, false);
        settings.remove(TEMPLATE);
        change(settings);
    });
    load(&gguf).unwrap()
}

fn publishers(name: &str) -> String {
    fs::read_to_string(oracle("OUTCORE_TEST_LLAMA_SOURCE").join(format!("models/templates/{name}.jinja"))).unwrap()
}

fn with_nested_tool() -> Conversation {
    let stop = json!({"type": "object", "required": ["port"], "properties": {
        "port": {"type": "string", "nullable": true}, "days": {"type": "integer", "description": "How long"},
    }});
    let properties = json!({
        "first": stop,
        "later": {"type": "array", "items": stop},
        "flags": {"type": "array", "items": {"type": "boolean"}, "default": [true]},
        "when": {"oneOf": [{"type": "number", "description": "Hours", "default": 1}, {"type": "string"}]},
    });
    let parameters = json!({"type": "object", "properties": properties});
    let mut nested = conversation("user", true);
    nested.tools.push(tool(json!({"name": "route", "description": "Plans", "parameters": parameters})));
    nested
}

/// `adapt` changes each conversation first, where the two templates are meant to differ on it.
fn assert_prompts_of(source: &str, tokenizer: &Tokenizer, adapt: fn(&mut Conversation)) {
    let ours = ChatTemplate::of_model(tokenizer).unwrap();
    let theirs = ChatTemplate::new(source, tokenizer).unwrap();
    // Publishers' templates fail on some of these tools, and garble others.
    let odd = with_odd_tools();
    for case in &odd {
        assert_eq!(lost_words(case, &text(&ours, tokenizer, case).unwrap()), [""; 0]);
    }
    for mut case in cases().into_iter().skip(odd.len()).chain([with_nested_tool()]) {
        adapt(&mut case);
        assert_eq!(text(&ours, tokenizer, &case).unwrap(), text(&theirs, tokenizer, &case).unwrap());
    }
}

#[test]
fn gemma_gets_googles_prompts() {
    // Gemma 2's template lacks only the system prompt. That then joins the user's first turn, as it does in Gemma 3's.
    let with_first_turn = |case: &mut Conversation| {
        if case.messages[0].role == "system" {
            case.messages.insert(1, Message::new("user", "Hello"));
        }
    };
    let tokenizer = ollamas("gemma3", "<start_of_turn> <end_of_turn>", |_| ());
    assert_prompts_of(&publishers("google-gemma-2-2b-it"), &tokenizer, with_first_turn);

    let controls = r#"<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>"#;
    assert_prompts_of(&publishers("google-gemma-4-31B-it"), &ollamas("gemma4", controls, |_| ()), |_| ());
    let small = ollamas("gemma4", controls, |all| drop(all.insert("gemma4.embedding_length_per_layer_input", 256)));
    let prompt = ChatTemplate::of_model(&small).unwrap().render(&[Message::new("user", "When?")]).unwrap();
    assert!(prompt.ends_with("When?<turn|>\n<|turn>model\n"), "{prompt}");
}

#[test]
fn gpt_oss_gets_openais_prompts() {
    let controls = "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>";
    // Midnight must not fall between two prompts.
    let undated = |source: &str| source.replace("%Y-%m-%d", "today");
    let supplied = ChatTemplate::of_model(&ollamas("gptoss", controls, |_| ())).unwrap();
    let tokenizer = ollamas("gptoss", controls, |all| drop(all.insert(TEMPLATE, undated(supplied.source()))));
    assert_prompts_of(&undated(&publishers("openai-gpt-oss-120b")), &tokenizer, |_| ());
}

#[test]
fn qwen35_gets_qwens_prompts() {
    assert_prompts_of(&publishers("Qwen3.5-4B"), &ollamas("qwen35", "<think> </think>", |_| ()), |_| ());
}

#[test]
fn mistral_gets_its_prompts_but_for_the_default_system_prompt() {
    let with_system = |case: &mut Conversation| case.messages.insert(0, Message::new("system", "Be brief."));
    let controls = "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID]";
    let small = ollamas("mistral3", controls, |_| ());
    assert_prompts_of(&publishers("Mistral-Small-3.2-24B-Instruct-2506"), &small, with_system);
    let ministral = ollamas("mistral3", controls, |all| drop(all.insert("mistral3.rope.scaling_beta", 0.1)));
    assert_prompts_of(&publishers("mistralai-Ministral-3-14B-Reasoning-2512"), &ministral, with_system);
}

#[test]
fn no_template_is_supplied_to_another_converters_file_or_to_a_model_with_other_marks() {
    let others = ollamas("gemma3", "<start_of_turn>", |all| drop(all.remove(GEMMA3_SIGN)));
    let function_gemma = ollamas("gemma3", "<start_of_turn> <start_function_call>", |_| ());
    for tokenizer in [others, function_gemma] {
        assert_refused(ChatTemplate::of_model(&tokenizer), "--chat-template-file");
    }
}

#[test]
fn gemma3s_symbols_are_taken_whole_although_they_are_filed_as_normal_pieces() {
    const USER_DEFINED: i64 = 4;
    const NORMAL: i32 = 1;
    let fixture = Fixture::family("gemma3");
    let text = "the</s>tide";
    let ids = |is_ollamas: bool| {
        let gguf = fixture.gguf(|settings| {
            let tokens = settings.strings("tokenizer.ggml.tokens").unwrap().unwrap();
            let symbol = tokens.iter().position(|token| token == "</s>").unwrap();
            let types = settings.integers("tokenizer.ggml.token_type").unwrap().unwrap();
            assert_eq!(types[symbol], USER_DEFINED);
            let mut types: Vec<i32> = types.into_iter().map(|kind| kind as i32).collect();
            types[symbol] = NORMAL;
            settings.insert("tokenizer.ggml.token_type", types);
            settings.insert("general.architecture", if is_ollamas { "gemma3" } else { "llama" });
            settings.insert(GEMMA3_SIGN, false);
        });
        load(&gguf).unwrap().encode(text).unwrap()
    };
    let expected = load(fixture.folder()).unwrap().encode(text).unwrap();
    assert_eq!(ids(true), expected);
    assert_ne!(ids(false), expected);
}
