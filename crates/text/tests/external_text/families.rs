//! The small vocabularies of `vocabularies.py`, which have the forms of those that are too large to keep here.

use outcore_formats::{Array, Value};
use outcore_text::{ChatTemplate, Decoder, Message, Tokenizer};

use crate::fixtures::*;

/// The families that a GGUF describes exactly.
const EXACT: [&str; 7] = ["llama2-model", "llama2", "internlm2", "gemma3", "gemma4", "qwen35", "gpt-oss"];
/// A GGUF cannot say that only some parts of a text get a leading space.
const MISTRAL: [&str; 2] = ["mistral", "mistral-legacy"];

/// The families that have the name of their pre-tokenizer.
const NAMED: [&str; 7] = ["deepseek-v3", "glm4", "kimi-k2", "laguna", "llama4", "minimax-m2", "tekken-num3"];

fn cases(fixture: &Fixture) -> Vec<(String, Vec<u32>)> {
    serde_json::from_value(fixture.json("expected.json")).unwrap()
}

fn all_texts(fixture: &Fixture) -> String {
    cases(fixture).into_iter().map(|(text, _)| text).collect()
}

fn both(name: &str) -> [Tokenizer; 2] {
    let fixture = Fixture::family(name);
    [load(fixture.folder()).unwrap(), load(&fixture.gguf(|_| ())).unwrap()]
}

#[test]
fn ids_match_each_familys_library() {
    for name in EXACT.into_iter().chain(MISTRAL).chain(NAMED).chain(["no-bytes"]) {
        let [folder, gguf] = both(name);
        for (text, expected) in cases(&Fixture::family(name)) {
            assert_eq!(folder.encode(&text).unwrap(), expected, "{name}: {text:?}");
            let is_plain = !text.starts_with([' ', '▁']) && !text.contains("</s>") && !text.contains("[INST]");
            if is_plain || !MISTRAL.contains(&name) {
                assert_eq!(gguf.encode(&text).unwrap(), expected, "{name} as GGUF: {text:?}");
            }
        }
    }
}

#[test]
fn llama_cpp_tokenizes_our_gguf_alike() {
    for name in EXACT.into_iter().chain(MISTRAL) {
        let fixture = Fixture::family(name);
        // llama.cpp does not compose characters, and this build of it cuts gpt-oss's words at their vowel signs.
        let text = all_texts(&fixture).replace('\u{301}', "");
        let text = if name == "gpt-oss" { text.replace("नमस्ते", "") } else { text };
        let gguf = fixture.gguf(|_| ());
        let ours = load(if MISTRAL.contains(&name) { &gguf } else { fixture.folder() }).unwrap();
        assert!(ours.encode_prompt(&text).unwrap() == llama_cpp_ids(&fixture, &gguf, &text), "{name}");
    }
}

#[test]
fn each_name_that_the_converter_writes_gives_its_familys_ids_and_no_others() {
    let aliases = [("deepseek-v3", "joyai-llm"), ("glm4", "glm5"), ("glm4", "smaug-bpe")];
    let mut distinct = Vec::new();
    for (family, name) in NAMED.map(|name| (name, name)).into_iter().chain(aliases) {
        let fixture = Fixture::family(family);
        let gguf = fixture.gguf(|settings| drop(settings.insert("tokenizer.ggml.pre", name)));
        let tokenizer = load(&gguf).unwrap();
        for (text, expected) in cases(&fixture) {
            assert_eq!(tokenizer.encode_prompt(&text).unwrap(), expected, "{name}: {text:?}");
        }
        // All have one vocabulary, so only their pre-tokenizers part them.
        let ids = tokenizer.encode(&all_texts(&Fixture::family("llama2-model"))).unwrap();
        distinct.extend((!distinct.contains(&ids)).then_some(ids));
    }
    assert_eq!(distinct.len(), NAMED.len());
}

#[test]
fn equal_scores_merge_from_the_left_as_in_llama_cpp() {
    let fixture = Fixture::family("llama2-model");
    let scores = Value::Array(Array::F32((0..EMBEDDING_ROWS).map(|id| (id % 3) as f32).collect()));
    let (gguf, text) = (fixture.gguf(|all| drop(all.insert("tokenizer.ggml.scores", scores))), all_texts(&fixture));
    let ours = load(&gguf).unwrap().encode_prompt(&text).unwrap();
    assert!(ours == llama_cpp_ids(&fixture, &gguf, &text));
    assert!(ours != load(fixture.folder()).unwrap().encode_prompt(&text).unwrap());
}

#[test]
fn a_prompt_decodes_to_its_text_after_one_bos() {
    let text = "the  tide\n\n🥞 <0x41>\t";
    for (name, bos) in [("llama2-model", "<s>"), ("mistral", "<s>"), ("internlm2", "<s>"), ("gemma4", "<bos>")] {
        for tokenizer in both(name) {
            let ids = tokenizer.encode_prompt(text).unwrap();
            assert_eq!(tokenizer.decode(&ids), format!("{bos}{text}"), "{name}");
            assert_eq!(tokenizer.encode_prompt(bos).unwrap(), ids[..1], "{name}");
        }
    }
}

#[test]
fn a_continuation_keeps_its_space_and_gets_whole_characters() {
    for tokenizer in both("llama2-model") {
        let mut decoder = Decoder::default();
        let ids = tokenizer.encode("🥞").unwrap();
        assert_eq!(ids.iter().map(|&id| decoder.push(&tokenizer, id)).collect::<Vec<_>>(), [" ", "", "", "", "🥞"]);
    }
}

#[test]
fn each_family_ends_an_answer_with_its_own_tokens() {
    for (name, expected) in [
        ("llama2-model", "</s>"),
        ("internlm2", "</s><|im_end|>"),
        ("gemma3", "<eos><end_of_turn>"),
        ("gemma4", "<eos><turn|><|tool_response>"),
        ("qwen35", "<|endoftext|><|im_end|>"),
        ("gpt-oss", "<|return|><|call|>"),
        ("deepseek-v3", "<｜end▁of▁sentence｜>"),
        ("glm4", "<|endoftext|><|user|><|observation|>"),
        ("kimi-k2", "[EOS]<|im_end|>[EOT]"),
        ("laguna", "〈|EOS|〉</assistant>"),
        ("llama4", "<|end_of_text|><|eot|>"),
        ("minimax-m2", "[e~["),
    ] {
        for tokenizer in both(name) {
            let ends: Vec<u32> = (0..tokenizer.vocabulary_size() as u32).filter(|&id| tokenizer.is_end(id)).collect();
            assert_eq!(tokenizer.decode(&ends), expected);
        }
    }
}

#[test]
fn a_message_that_spells_a_control_token_stays_text() {
    for (name, control) in [
        ("llama2", "</s>"),
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<|channel>"),
        ("gpt-oss", "<|end|>"),
        ("deepseek-v3", "<｜User｜>"),
        ("kimi-k2", "<|tool_call_begin|>"),
        ("laguna", "</assistant>"),
    ] {
        for tokenizer in both(name) {
            let template = ChatTemplate::new(&format!("{{{{ messages[0].content }}}}{control}"), &tokenizer).unwrap();
            let ids = template.encode(&tokenizer, &[Message::new("user", format!("the {control} tide"))]).unwrap();
            let id = tokenizer.encode(control).unwrap()[0];
            assert_eq!(ids.iter().position(|&each| each == id), Some(ids.len() - 1), "{name}");
            assert_eq!(tokenizer.decode(&ids).trim_start(), format!("the {control} tide{control}"));
        }
    }
}

#[test]
fn an_answer_goes_back_to_the_template_without_its_reasoning() {
    let harmony = ["<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"];
    for (name, [open, close, between]) in [("gpt-oss", harmony), ("gemma4", ["<|channel>", "<channel|>", "\n"])] {
        let [tokenizer, _] = both(name);
        let source = format!("{{{{ messages | map(attribute='content') | join('/') }}}}{open}{close}");
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        let answers = [format!("{open}hm{between}{close}the"), format!("{open}cut short"), format!("{close}tide")];
        let ids = template.encode(&tokenizer, &answers.map(|answer| Message::new("assistant", answer))).unwrap();
        assert_eq!(ids, tokenizer.encode(&format!("the//tide{open}{close}")).unwrap());
    }
}

#[test]
fn a_token_for_images_that_has_no_row_is_left_out_of_a_gguf() {
    let fixture = Fixture::family("gemma3");
    fixture.edit("tokenizer.json", |json| json["added_tokens"][3]["id"] = EMBEDDING_ROWS.into());
    assert_eq!(load(&fixture.gguf(|_| ())).unwrap().vocabulary_size(), EMBEDDING_ROWS);
}

#[test]
fn a_text_of_many_stretches_has_the_ids_of_its_parts() {
    for (name, control) in [("qwen35", "<|im_end|>"), ("gemma4", "<turn|>"), ("llama2", "</s>")] {
        let (fixture, [tokenizer, _]) = (Fixture::family(name), both(name));
        let (end, mut text, mut expected) = (tokenizer.encode(control).unwrap(), String::new(), Vec::<u32>::new());
        for (part, ids) in cases(&fixture).iter().cycle().take(12_000) {
            text += &format!("{part}{control}");
            expected.extend(ids.iter().chain(&end));
        }
        assert!(text.len() > 300_000 && tokenizer.encode(&text).unwrap() == expected, "{name}");
    }
}

/// A cost that grew with the square of a word's length would take hours here.
#[test]
fn a_word_of_a_megabyte_is_encoded_like_a_short_one() {
    for name in ["internlm2", "gemma4", "gpt-oss"] {
        let tokenizer = load(Fixture::family(name).folder()).unwrap();
        for unit in [" ", "HARBOUR"] {
            let text = unit.repeat(1_100_000 / unit.len()) + "\nit's 1234567";
            let (ids, tail) = (tokenizer.encode(&text).unwrap(), tokenizer.encode("it's 1234567").unwrap());
            assert!(tokenizer.decode(&ids) == text && ids.ends_with(&tail), "{name}");
        }
    }
}
