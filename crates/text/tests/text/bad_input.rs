use outcore_formats::{ModelFile, Strings, Value};
use outcore_text::{ChatTemplate, Message, gguf_settings};
use serde_json::json;

use crate::fixtures::*;

#[test]
fn a_gguf_vocabulary_is_refused_by_its_fault() {
    let fixture = Fixture::tiny();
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
        let fixture = Fixture::tiny();
        fixture.edit("tokenizer.json", |json| json["normalizer"] = json!(null));
        fixture.edit("tokenizer.json", |json| *json.pointer_mut(pointer).unwrap() = value);
        assert_refused(load(fixture.folder()), cause);
    }
    let fixture = Fixture::tiny();
    std::fs::remove_file(fixture.folder().join("tokenizer.json")).unwrap();
    assert_refused(load(fixture.folder()), "tokenizer.json: there is no such file");
}

#[test]
fn a_splitting_without_a_name_runs_but_does_not_convert() {
    let fixture = Fixture::tiny();
    let letters = json!({"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated", "invert": false});
    fixture.edit("tokenizer.json", |json| json["pre_tokenizer"]["pretokenizers"][0] = letters);
    assert_eq!(load(fixture.folder()).unwrap().encode("the").unwrap().len(), 3);
    assert_refused(gguf_settings(&ModelFile::open(fixture.folder()).unwrap()), "no name");
}

#[test]
fn a_template_fails_with_its_reason() {
    let tokenizer = any_tokenizer();
    let render = |source: &str| ChatTemplate::new(source, &tokenizer)?.render(&[Message::new("user", "hi")]);
    assert_refused(render("{{ raise_exception('roles must alternate') }}"), "messages: roles must alternate\n");
    assert_refused(render("\n{% if %}"), "template:2");
    assert_refused(render("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), "recursion");
    assert_refused(render(&" ".repeat(2 << 20)), "1024 KiB");
    assert_refused(ChatTemplate::of_model(&tokenizer).unwrap().render(&[]), "there are none");
}

#[test]
fn a_tiktoken_file_is_refused_by_its_fault() {
    let fixture = Fixture::with_files([]);
    fixture.write("tiktoken.model", "YQ== 0\n");
    assert_refused(load(fixture.folder()), "a vocabulary in tiktoken.model alone");
    fixture.write("tokenizer_config.json", r#"{"tokenizer_class": "TikTokenTokenizer"}"#);
    assert_eq!(load(fixture.folder()).unwrap().encode("aa").unwrap(), [0, 0]);
    let long = format!("{} 1", "YWFh".repeat(400));
    for line in ["Yg==", "Yg== one", "Y!== 1", &long] {
        fixture.write("tiktoken.model", format!("YQ== 0\n{line}\n"));
        assert_refused(load(fixture.folder()), "line 2 is not a token and its rank");
    }
    fixture.write("tiktoken.model", "YQ== 4000000000\n");
    assert_refused(load(fixture.folder()), "a token with id 4000000000");
}
