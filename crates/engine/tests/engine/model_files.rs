//! What a model's files say beside their usual tensors, and how it shows in the answers.

use std::ops::ControlFlow::Continue;

use outcore::{BlockType, Draft, Grammar, Model, Options, Request, Sampling, Stop};
use outcore_formats::{IfExists, ModelFile, Settings, write_quantized};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::model_files::*;
use crate::fixtures::*;

#[test]
fn the_files_sampling_is_the_models_and_quantize_keeps_it() {
    let usual = Sampling::default();
    let cases = [
        (json!({"max_new_tokens": 9, "typical_p": 1.0, "num_beams": 1, "chat_format": "chatml"}), usual),
        (json!({"do_sample": false, "temperature": 0.6}), Sampling { temperature: 0.0, ..usual }),
        (json!({"top_k": -1, "penalty_last_n": -1}), Sampling { top_k: 0, repeat_last_n: usize::MAX, ..usual }),
        (
            json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.8, "min_p": 0}),
            Sampling { temperature: 0.6, top_k: 20, top_p: 0.8, min_p: 0.0, ..usual },
        ),
        (
            json!({"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.5}),
            Sampling { repeat_penalty: 1.05, presence_penalty: 1.5, frequency_penalty: 0.5, ..usual },
        ),
        (json!({"sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"}), usual),
    ];
    for (fields, expected) in cases {
        for model in both_forms(&with_fields("llama", GENERATION, fields.clone())) {
            assert_eq!(model.sampling().unwrap(), expected, "{fields}");
        }
    }
}

#[test]
fn sampling_that_cannot_be_followed_is_refused_by_name() {
    let fields = json!({
        "typical_p": 0.9, "num_beams": 4, "no_repeat_ngram_size": 3, "begin_suppress_tokens": [5], "mirostat": 2,
        "bad_words_ids": [[5, 6]], "top_p": 1.5, "sequence": "temperature;top_k", "stop_strings": ["END"],
    });
    for (name, value) in fields.as_object().unwrap() {
        for model in both_forms(&with_fields("llama", GENERATION, json!({name: value}))) {
            let message = model.sampling().unwrap_err().to_string();
            assert!(message.contains(name) && message.contains("--no-model-sampling"), "{message}");
        }
    }
}

#[test]
fn llama_cpps_keys_for_sampling_are_read() {
    let (folder, mut keys) = (TempDir::new().unwrap(), Settings::new());
    keys.insert("general.sampling.top_k", outcore_formats::Value::I32(1));
    keys.insert("general.sampling.temp", 0.25);
    keys.insert("general.sampling.mirostat", outcore_formats::Value::I32(0));
    keys.insert("general.sampling.mirostat_tau", 5.0);
    let (file, path) = (ModelFile::open(&tiny("llama")).unwrap(), folder.path().join("model.gguf"));
    write_quantized(&file, &keys, BlockType::F16, &path, IfExists::Refuse, &mut |_, _| Continue(())).unwrap();
    assert_eq!(open(&path).sampling().unwrap(), Sampling { top_k: 1, temperature: 0.25, ..Sampling::default() });
}

#[test]
fn suppressed_tokens_are_never_generated() {
    let schema = json!({
        "type": "object", "properties": {"the harbour and the tide": {"type": "string", "maxLength": 30}},
        "required": ["the harbour and the tide"], "additionalProperties": false,
    });
    let requests = |model: &Model| {
        let prompt = long_prompt();
        let sampling = Sampling { seed: 3, temperature: 1.5, top_k: 0, ..Sampling::default() };
        let grammar = Some(Grammar::json(model.tokenizer().unwrap(), &schema).unwrap());
        let constrained = Request { grammar, ..greedy(&prompt, 200) };
        [greedy(&prompt, 24), Request { sampling, ..greedy(&prompt, 24) }, constrained]
    };
    // Suppress all that the plain model draws or is forced to write, but for single bytes, which a grammar may need.
    let plain = open(&tiny("qwen3"));
    let mut engine = load(&plain, &cpu());
    let mut suppressed = Vec::new();
    for request in requests(&plain) {
        let mut tokens = answer(&mut engine, request).tokens;
        tokens.retain(|&id| plain.tokenizer().is_ok_and(|it| it.bytes(id).len() > 1 && !it.is_end(id)));
        assert!(!tokens.is_empty());
        suppressed.extend(tokens);
    }

    let folder = with_fields("qwen3", GENERATION, json!({"suppress_tokens": suppressed}));
    for model in both_forms(&folder) {
        for draft in [Draft::Off, Draft::Ngram] {
            let mut engine = load(&model, &Options { draft, draft_min: 2, ..cpu() });
            for request in requests(&model) {
                let is_constrained = request.grammar.is_some();
                let found = answer(&mut engine, Request { logit_bias: vec![(suppressed[0], 100.0)], ..request });
                assert!(found.tokens.iter().all(|id| !suppressed.contains(id)), "{:?}", found.tokens);
                assert!(!is_constrained || serde_json::from_str::<Value>(&found.text).is_ok(), "{}", found.text);
            }
        }
    }
}

#[test]
fn quantize_keeps_every_end_token() {
    let ends = [499, 10, 20, 30, 40];
    for model in both_forms(&with_fields("qwen3", GENERATION, json!({"eos_token_id": ends}))) {
        let mut engine = load(&model, &cpu());
        for id in ends {
            let request = Request { logit_bias: vec![(id, 100.0)], ignore_eos: false, ..greedy(&[1, 2], 3) };
            let found = answer(&mut engine, request);
            assert_eq!((found.tokens, found.stop), (vec![id], Stop::End));
        }
    }
}
