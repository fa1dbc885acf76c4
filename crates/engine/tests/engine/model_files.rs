//! What a model's files say beside their usual tensors, and how it shows in the answers.

use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use outcore::{BlockType, Draft, Grammar, Model, Options, Request, Sampling, Stop};
use outcore_formats::{IfExists, ModelFile, Settings, write_quantized};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::*;

const GENERATION: &str = "generation_config.json";

/// A copy of a tiny model's folder, with `fields` added to one of its JSON files.
fn with_fields(name: &str, file: &str, fields: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut all: Value = serde_json::from_slice(&fs::read(tiny(name).join(file)).unwrap()).unwrap();
    all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fs::write(folder.path().join(file), all.to_string()).unwrap();
    folder
}

/// The folder's model, and the GGUF that `quantize` makes of it.
fn both_forms(folder: &TempDir) -> [Model; 2] {
    let model = open(folder.path());
    let path = folder.path().join("model.gguf");
    model.quantize(BlockType::F16, &path, &mut |_, _| Continue(())).unwrap();
    [model, open(&path)]
}

#[test]
fn a_tied_folder_whose_head_differs_keeps_it_as_transformers_does() {
    let folder = with_fields("llama", "config.json", json!({"tie_word_embeddings": true}));
    let expected = tiny_reference("llama");
    for model in both_forms(&folder) {
        let mut engine = load(&model, &cpu());
        follow(&mut engine, None, tiny_prompt("llama"), &expected["tokens"], &expected["top_logprobs"], 0.03);
    }
}

#[test]
fn adapters_of_the_head_match_peft_whether_or_not_it_is_tied() {
    for base in ["llama", "qwen3"] {
        let name = format!("{base}-lora-head");
        let options = Options { adapters: vec![tiny(&name)], ..cpu() };
        let expected = tiny_reference(&name);
        for path in [tiny(base), tiny(base).with_extension("gguf")] {
            let mut engine = load(&open(&path), &options);
            follow(&mut engine, Some(0), tiny_prompt(&name), &expected["tokens"], &expected["top_logprobs"], 0.03);
        }
        // The adapter's copy of the head is not rounded, and the model's is.
        let conversions = Conversions::of(&tiny(base));
        for kind in [BlockType::Q8_0, BlockType::Q6_K, BlockType::Q4_0] {
            planned(&open(&conversions.by_us(kind)), &options).unwrap();
        }
    }
}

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
    let (file, path) = (ModelFile::open(&tiny("llama.gguf")).unwrap(), folder.path().join("model.gguf"));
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
        let prompt = tiny_prompt("qwen3");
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

#[test]
fn ollamas_files_give_the_ids_and_logits_of_llama_cpps() {
    let folder = TempDir::new().unwrap();
    let script = in_repository("crates/engine/tests/engine/ollama.py");
    let python = env::var_os("OUTCORE_TEST_PYTHON").expect("tools/test sets this");
    run(Command::new(python).arg(script).arg(tiny("")).arg(folder.path()));
    let outcome = |path: &Path| {
        let model = open(path);
        let text = tiny_reference("llama")["prompt"].take();
        let prompt = model.tokenizer().unwrap().encode_prompt(text.as_str().unwrap()).unwrap();
        let digest = answer(&mut load(&model, &Options { context: Some(512), ..cpu() }), greedy(&prompt, 2));
        (prompt, digest.logits_digest)
    };
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 7);
    for path in files {
        let original = tiny(path.file_stem().unwrap().to_str().unwrap()).with_extension("gguf");
        assert_eq!(outcome(&path), outcome(&original), "{path:?}");
    }
}
