use outcore_formats::{Array, ModelFile, Strings, Value};
use outcore_text::{ChatTemplate, Error, Message, gguf_settings};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

use crate::fixtures::*;

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("accepted, instead of: {cause}")).to_string();
    assert!(message.contains(cause) && message.contains("\n  "), "{message}");
}

#[test]
fn a_gguf_vocabulary_is_refused_by_its_fault() {
    let fixture = Fixture::new(SMOLLM2);
    let merges = |merge: &str| Value::from([merge].into_iter().collect::<Strings>());
    for (key, value, cause) in [
        ("pre", "default".into(), "the pre-tokenizer \"default\" is not supported"),
        ("model", "llama".into(), "no tokenizer.ggml.scores"),
        ("model", "bert".into(), "\"bert\""),
        ("token_type", vec![1, 1].into(), "types for 2"),
        ("merges", merges("ab"), "\"ab\" is not a merge"),
        ("merges", merges("q Ġthe"), "\"qĠthe\", which is not a token"),
        ("tokens", 3u32.into(), "tokenizer.ggml.tokens"),
    ] {
        let gguf = fixture.gguf(|settings| drop(settings.insert(format!("tokenizer.ggml.{key}"), value)));
        assert_refused(load(&gguf), cause);
    }
}

#[test]
fn a_folders_vocabulary_is_refused_by_its_fault() {
    for (pointer, value, cause) in [
        ("/model/type", json!("Unigram"), "a Unigram tokenizer is not supported"),
        ("/pre_tokenizer", json!(null), "BPE with no pre-tokenizer"),
        ("/pre_tokenizer", json!({"type": "Metaspace", "replacement": "_"}), "Metaspace"),
        ("/normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("/pre_tokenizer/pretokenizers/0", json!({"type": "Whitespace"}), "Whitespace"),
        ("/added_tokens/0/id", json!(u32::MAX), "id 4294967295"),
        ("/model", json!(7), "tokenizer.json"),
    ] {
        let fixture = Fixture::new(SMOLLM2);
        fixture.edit("tokenizer.json", |json| *json.pointer_mut(pointer).unwrap() = value);
        assert_refused(load(fixture.folder()), cause);
    }
    let fixture = Fixture::new(SMOLLM2);
    std::fs::remove_file(fixture.folder().join("tokenizer.json")).unwrap();
    assert_refused(load(fixture.folder()), "tokenizer.json: there is no such file");
}

#[test]
fn a_sentencepiece_model_is_refused_by_its_fault() {
    for (name, cause) in [("unigram", "Unigram"), ("nfkc", "\"nmt_nfkc\""), ("squeezing", "remove_extra_whitespaces")] {
        assert_refused(load(Fixture::family(name).folder()), cause);
    }
    let fixture = Fixture::family("internlm2");
    let scores = Value::Array(Array::F32(vec![0.0; 3]));
    assert_refused(load(&fixture.gguf(|all| drop(all.insert("tokenizer.ggml.scores", scores)))), "scores for 3");
    for contents in ["", "version https://git-lfs.github.com/spec/v1\n", "IQ== 0\nIg== 1\n"] {
        fixture.write("tokenizer.model", contents);
        assert_refused(load(fixture.folder()), "SentencePiece model");
    }
}

#[test]
fn a_damaged_sentencepiece_model_is_refused_or_works() {
    let fixture = Fixture::family("llama2-model");
    let whole = std::fs::read(fixture.folder().join("tokenizer.model")).unwrap();
    let config = ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    let check = |(at, byte): (usize, u8)| {
        fixture.write("tokenizer.model", &whole[..at]);
        assert_refused(load(fixture.folder()), "tokenizer.model");
        fixture.write("tokenizer.model", [&whole[..at], &[byte], &whole[at + 1..]].concat());
        match load(fixture.folder()) {
            Ok(tokenizer) => prop_assert!(!tokenizer.decode(&tokenizer.encode("the  tide 🥞").unwrap()).is_empty()),
            refused => assert_refused(refused, ""),
        }
        Ok(())
    };
    TestRunner::new(config).run(&(0..whole.len(), any::<u8>()), check).unwrap();
}

#[test]
fn a_splitting_without_a_name_runs_but_does_not_convert() {
    let fixture = Fixture::new(SMOLLM2);
    let letters = json!({"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated", "invert": false});
    fixture.edit("tokenizer.json", |json| json["pre_tokenizer"]["pretokenizers"][0] = letters);
    assert_eq!(load(fixture.folder()).unwrap().encode("the").unwrap().len(), 3);
    assert_refused(gguf_settings(&ModelFile::open(fixture.folder()).unwrap()), "no name");
}

#[test]
fn a_template_fails_with_its_reason() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let render = |source: &str| ChatTemplate::new(source, &tokenizer)?.render(&[Message::new("user", "hi")]);
    assert_refused(render("{{ raise_exception('roles must alternate') }}"), "messages: roles must alternate\n");
    assert_refused(render("\n{% if %}"), "template:2");
    assert_refused(render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"), "steps");
    assert_refused(render("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), "recursion");
    assert_refused(render(&" ".repeat(2 << 20)), "1024 KiB");
    assert_refused(ChatTemplate::of_model(&tokenizer).unwrap().render(&[]), "there are none");
}
