//! Real vocabularies under the keys that other converters write, against llama.cpp's ids.

use std::fs;

use outcore_formats::{Array, ModelFile, Settings, Value};

use crate::fixtures::*;

/// Checks one of llama.cpp's real vocabularies, after a `change`, against the ids that llama.cpp expects of it.
fn assert_llama_cpps_ids(name: &str, change: impl FnOnce(&mut Settings)) {
    let path = oracle("OUTCORE_TEST_LLAMA_SOURCE").join(format!("models/ggml-vocab-{name}.gguf"));
    let gguf = Fixture::new(SMOLLM2);
    let tokenizer = load(&gguf.gguf(|settings| {
        *settings = ModelFile::open(&path).unwrap().settings().clone();
        change(settings);
    }));
    let tokenizer = tokenizer.unwrap();
    let [texts, lists] =
        ["gguf.inp", "gguf.out"].map(|ending| fs::read_to_string(path.with_extension(ending)).unwrap());
    assert!(lists.lines().count() > 40);
    for (text, list) in texts.split("\n__ggml_vocab_test__\n").zip(lists.lines()) {
        let expected: Vec<u32> = list.split_whitespace().map(|id| id.parse().unwrap()).collect();
        assert_eq!(tokenizer.encode(text).unwrap(), expected, "{name}: {text:?}");
    }
}

#[test]
fn ollamas_gemma4_is_merged_by_its_merges_and_not_by_its_scores() {
    assert_llama_cpps_ids("gemma-4", |settings| {
        let count = settings.strings("tokenizer.ggml.tokens").unwrap().unwrap().len();
        settings.insert("tokenizer.ggml.model", "llama");
        settings.insert("tokenizer.ggml.pre", "gemma4");
        settings.insert("tokenizer.ggml.scores", Value::Array(Array::F32((0..count).map(|id| id as f32).collect())));
        settings.remove("tokenizer.ggml.add_space_prefix");
    });
}

#[test]
fn a_familys_vocabulary_that_names_no_pre_tokenizer_gets_the_familys() {
    assert_llama_cpps_ids("llama-bpe", |settings| drop(settings.remove("tokenizer.ggml.pre")));
    assert_llama_cpps_ids("qwen2", |settings| drop(settings.insert("tokenizer.ggml.pre", "default")));
}

#[test]
fn deepseeks_and_qwen35s_vocabularies_give_llama_cpps_ids() {
    assert_llama_cpps_ids("deepseek-llm", |_| ());
    assert_llama_cpps_ids("deepseek-coder", |_| ());
    // These ids are of text that has not been composed, as Qwen's own tokenizer would compose it.
    assert_llama_cpps_ids("qwen35", |settings| drop(settings.insert("tokenizer.ggml.normalizer.nfc", false)));
}

/// SmolLM3 has Llama 3's words, and the ids that are expected of those are transformers'.
#[test]
fn smollm3s_name_for_llama_3s_vocabulary_gives_its_ids() {
    assert_llama_cpps_ids("llama-bpe", |settings| drop(settings.insert("tokenizer.ggml.pre", "smaug-bpe")));
}
