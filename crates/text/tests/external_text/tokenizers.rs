use outcore_formats::ModelFile;
use outcore_text::{Decoder, gguf_settings};
use serde_json::{Value, json};

use crate::fixtures::*;

fn cases(name: &str) -> Vec<Value> {
    reference(&format!("{name}-tokenizer"))["cases"].as_array().unwrap().clone()
}

/// All the reference's texts in one, for programs that are slow to start.
fn all_texts(name: &str) -> String {
    cases(name).iter().map(|case| format!("{} ", case["text"].as_str().unwrap())).collect()
}

#[test]
fn ids_and_text_match_transformers() {
    for name in [SMOLLM2, GRANITE] {
        for tokenizer in both_formats(name) {
            for case in cases(name) {
                let (text, expected) = (case["text"].as_str().unwrap(), ids(&case["ids"]));
                assert_eq!(tokenizer.encode(text).unwrap(), expected, "{name}: {text:?}");
                assert_eq!(tokenizer.encode_prompt(text).unwrap(), expected, "{name} adds no BOS");
                assert_eq!(tokenizer.decode(&expected), case["decoded"].as_str().unwrap_or(text), "{name}");
            }
        }
    }
}

#[test]
fn llama_cpp_tokenizes_our_gguf_as_the_original() {
    for name in [SMOLLM2, GRANITE] {
        let fixture = Fixture::new(name);
        let text = all_texts(name);
        let original = load(&real_folder(name)).unwrap().encode(&text).unwrap();
        assert_eq!(llama_cpp_ids(&fixture, &fixture.gguf(|_| ()), &text), original, "{name}");
    }
}

#[test]
fn every_named_splitting_matches_llama_cpp() {
    // The real vocabularies have no tokens that tell the patterns apart, so these are added.
    let fixture = Fixture::new(GRANITE);
    fixture.edit("tokenizer.json", |json| {
        let merges = [["1", "2"], ["12", "3"], ["123", "4"], ["Ġ", "4"], ["'", "LL"], ["b", "Q"]];
        for (id, merge) in (49_160..).zip(merges) {
            json["model"]["vocab"][merge.concat()] = json!(id);
            json["model"]["merges"].as_array_mut().unwrap().push(json!(merge));
        }
        json["model"]["vocab"]["Ġunmergeable"] = json!(49_159);
    });
    // llama.cpp does not compose characters, as Qwen's own tokenizer does.
    let text = all_texts(GRANITE).replace('\u{301}', "") + "aBbQq unmergeable.\n/usr";
    let mut distinct = Vec::new();
    for name in ["gpt-2", "smollm", "refact", "starcoder", "llama-bpe", "dbrx", "qwen2", "stablelm2", "tekken"] {
        let gguf = fixture.gguf(|settings| drop(settings.insert("tokenizer.ggml.pre", name)));
        let ours = load(&gguf).unwrap().encode_prompt(&text).unwrap();
        assert_eq!(ours, llama_cpp_ids(&fixture, &gguf, &text), "{name}");
        distinct.extend((!distinct.contains(&ours)).then_some(ours));
    }
    assert_eq!(distinct.len(), 6);
}

#[test]
fn a_folder_like_qwens_keeps_its_splitting_and_its_ends_in_gguf() {
    let fixture = Fixture::new(SMOLLM2);
    fixture.edit("tokenizer.json", |json| {
        let pattern = concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|",
            r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        );
        json["normalizer"] = json!({"type": "NFC"});
        json["pre_tokenizer"]["pretokenizers"] = json!([
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
        ]);
    });
    fixture.edit("generation_config.json", |json| json["eos_token_id"] = json!([2, 7]));
    let settings = gguf_settings(&ModelFile::open(fixture.folder()).unwrap()).unwrap();
    assert_eq!(settings.string("tokenizer.ggml.pre").unwrap(), Some("qwen2"));
    assert_eq!(settings.strings("tokenizer.ggml.tokens").unwrap().unwrap().len(), EMBEDDING_ROWS);
    for tokenizer in [fixture.folder(), &fixture.gguf(|_| ())].map(|path| load(path).unwrap()) {
        assert_eq!(tokenizer.encode("cafe\u{301}").unwrap(), tokenizer.encode("caf\u{e9}").unwrap());
        assert_eq!((0..100).filter(|&id| tokenizer.is_end(id)).collect::<Vec<_>>(), [0, 2, 7]);
    }
}

#[test]
fn a_prompt_gets_one_bos_where_the_model_has_one() {
    let fixture = Fixture::new(SMOLLM2);
    fixture.edit("tokenizer.json", |json| {
        let single = json!([{"SpecialToken": {"id": "<|im_start|>"}}, {"Sequence": {"id": "A"}}]);
        let steps = json!([{"type": "ByteLevel"}, {"type": "TemplateProcessing", "single": single}]);
        json["post_processor"] = json!({"type": "Sequence", "processors": steps});
    });
    for tokenizer in [fixture.folder(), &fixture.gguf(|_| ())].map(|path| load(path).unwrap()) {
        assert_eq!(tokenizer.encode("hi").unwrap(), [6004]);
        assert_eq!(tokenizer.encode_prompt("hi").unwrap(), [1, 6004]);
        assert_eq!(tokenizer.encode_prompt("<|im_start|>hi").unwrap(), [1, 6004]);
    }
}

#[test]
fn a_character_arrives_with_its_last_token_and_padding_gives_nothing() {
    for tokenizer in both_formats(SMOLLM2) {
        let mut decoder = Decoder::default();
        let pieces = [10813, 49_200, 235, u32::MAX, 118, 10813].map(|id| decoder.push(&tokenizer, id));
        assert_eq!(pieces, ["", "", "", "", "👨", ""]);
        assert_eq!(decoder.finish(), "\u{fffd}");
    }
}
