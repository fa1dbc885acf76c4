//! Adapters that PEFT saved, against llama.cpp's conversions of them and PEFT's own scales.

use std::fs;
use std::path::Path;

use outcore_formats::{AdapterFile, Error, ModelFile};
use serde_json::{Value as Json, json};

use crate::common::folder::Folder;
use crate::{assert_message, assert_refused, edited, tiny};

const CONFIG: &str = "adapter_config.json";

fn open(adapter: &Path, base: &str) -> Result<AdapterFile, Error> {
    AdapterFile::open(adapter, &ModelFile::open(&tiny(base)).unwrap())
}

#[test]
fn both_forms_agree_on_either_form_of_the_base() {
    for (name, base, count) in
        [("llama-lora-a", "llama", 14), ("llama-lora-b", "llama", 4), ("qwen35-lora", "qwen35", 31)]
    {
        let mut views = Vec::new();
        for (own_form, base_form) in [(".gguf", ".gguf"), (".gguf", ""), ("", ".gguf"), ("", "")] {
            let file = open(&tiny(&format!("{name}{own_form}")), &format!("{base}{base_form}")).unwrap();
            let read = |m: &_| (file.read_a(m).unwrap(), file.read_b(m).unwrap());
            views.push(file.matrices().iter().map(|m| (m.name.clone(), m.rank, m.scale, read(m))).collect::<Vec<_>>());
        }
        assert_eq!(views[0].len(), count, "{name}");
        assert!(views.iter().all(|view| *view == views[0]), "{name}");
    }
}

#[test]
fn scales_are_pefts() {
    let expected: Json = serde_json::from_slice(&fs::read(tiny("llama-lora-c/expected.json")).unwrap()).unwrap();
    let file = open(&tiny("llama-lora-c"), "llama").unwrap();
    for (name, module, rank) in [
        ("blk.0.attn_q", "0.self_attn.q_proj", 4),
        ("blk.1.attn_q", "1.self_attn.q_proj", 4),
        ("blk.0.attn_k", "0.self_attn.k_proj", 2),
        ("blk.0.ffn_down", "0.mlp.down_proj", 4),
        ("blk.1.ffn_down", "1.mlp.down_proj", 6),
    ] {
        let matrix = file.matrices().iter().find(|matrix| matrix.name == format!("{name}.weight")).unwrap();
        let scale = expected["scales"][format!("model.layers.{module}")].as_f64().unwrap();
        assert_eq!((matrix.rank, matrix.scale), (rank, scale as f32), "{name}");
    }
}

#[test]
fn the_settings_are_part_of_an_adapters_identity() {
    let folder = edited("llama-lora-b", CONFIG, |_| {});
    let (before, path) = (open(folder.path(), "llama").unwrap(), folder.path().join(CONFIG));
    let windows = format!("\u{feff}{}\r\n", fs::read_to_string(&path).unwrap());
    fs::write(&path, windows).unwrap();
    let after = open(folder.path(), "llama").unwrap();
    assert_eq!(after.matrices()[0].scale, 1.5);
    assert!(after.paths().any(|own| own == path) && before.stamps() != after.stamps());
}

#[test]
fn settings_that_would_be_ignored_are_refused_by_name() {
    for (key, value, word) in [
        ("use_dora", json!(true), "DoRA"),
        ("modules_to_save", json!(["lm_head"]), "lm_head"),
        ("bias", json!("all"), "all"),
        ("lora_bias", json!(true), "true"),
        ("alora_invocation_tokens", json!([1, 2]), "activated LoRA"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("peft_type", json!("LOHA"), "LOHA"),
        ("layer_replication", json!([[0, 2]]), "[[0,2]]"),
        ("some_future_config", json!({"on": 1}), "on"),
        ("alpha_pattern", json!({"(": 1}), "expression"),
        ("lora_alpha", Json::Null, "missing"),
        ("r", json!(5), "[4, 192]"),
    ] {
        let folder = edited("llama-lora-b", CONFIG, |config| config[key] = value);
        assert_message(open(folder.path(), "llama").unwrap_err(), &[key, word]);
    }
}

#[test]
fn a_trainers_own_keys_are_harmless() {
    let own = json!({
        "lorap_lr_ratio": 16.0, "lora_dtype": "bf16", "use_gradient_checkpointing": "unsloth", "unsloth_fixed": true,
        "training_config": {"epochs": 3}, "learning_rate": 2e-4, "model_name": "poet", "seed": 7,
    });
    let add = |config: &mut Json| config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    assert_eq!(open(edited("llama-lora-b", CONFIG, add).path(), "llama").unwrap().matrices()[0].scale, 1.5);
}

#[test]
fn a_saved_head_that_is_not_the_models_is_refused() {
    for name in ["lm_head.base_layer.weight", "lm_head.weight", "model.embed_tokens.weight"] {
        let tensors = [("lm_head.lora_A.weight", [4, 192]), ("lm_head.lora_B.weight", [512, 4]), (name, [512, 192])];
        assert_message(with_tensors(&tensors, "llama").unwrap_err(), &[name, "differs"]);
    }
}

/// An adapter of rank 4 with these tensors, whose names follow `base_model.model.`.
fn with_tensors(tensors: &[(&str, [usize; 2])], base: &str) -> Result<AdapterFile, Error> {
    let folder = edited("llama-lora-b", CONFIG, |_| {});
    let tensors: Vec<_> =
        tensors.iter().map(|(name, shape)| (format!("base_model.model.{name}"), shape.into())).collect();
    let path = folder.path().join("adapter_model.safetensors");
    fs::write(&path, Folder::weights(&tensors)).unwrap();
    open(folder.path(), base)
}

fn with_module(module: &str, [rows, columns]: [usize; 2], base: &str) -> Result<AdapterFile, Error> {
    let names = ["A", "B"].map(|half| format!("{module}.lora_{half}.weight"));
    with_tensors(&[(&names[0], [4, columns]), (&names[1], [rows, 4])], base)
}

#[test]
fn a_fused_projection_gives_three_matrices() {
    let file = with_module("model.layers.0.attention.wqkv", [256, 128], "internlm2.gguf").unwrap();
    // Each value is the number of its stored row. A group is two query heads, a key and a value, of 32 rows each.
    let rows = |index: usize| [0, 1, 32].map(|row| file.read_b(&file.matrices()[index]).unwrap()[4 * row]);
    let [keys, queries, values] = [0, 1, 2].map(rows);
    assert_eq!([queries, keys, values], [[0.0, 16.0, 32.0], [64.0, 80.0, 192.0], [96.0, 97.0, 224.0]]);
}

#[test]
fn tensors_that_do_not_fit_are_refused_by_name() {
    let modules: [(&str, [usize; 2], &str, &[&str]); 7] = [
        ("model.layers.0.mlp.up_proj", [352, 64], "llama", &["ffn_up", "352 by 64", "352 by 192"]),
        ("model.layers.0.self_attn.q_proj", [100, 192], "llama", &["q_proj", "[100, 4]"]),
        ("model.layers.7.mlp.up_proj", [352, 192], "llama", &["blk.7.ffn_up", "does not have"]),
        ("model.layers.0.mlp.experts.1.up_proj", [256, 256], "qwen3moe", &["experts.1.up_proj"]),
        ("model.embed_tokens", [512, 192], "llama", &["embeddings"]),
        ("lm_head", [500, 256], "qwen3", &["output.weight", "500 by 256"]),
        ("model.visual.blocks.0.attn.qkv", [8, 8], "qwen35", &["nothing of the text model"]),
    ];
    for (module, shape, base, words) in modules {
        assert_message(with_module(module, shape, base).unwrap_err(), words);
    }
    for (name, word) in [("lm_head.weight", "lm_head.weight"), ("lm_head.lora_A.weight", "only one")] {
        assert_message(with_tensors(&[(name, [4, 192])], "llama").unwrap_err(), &[word]);
    }
}

#[test]
fn the_wrong_kind_of_file_is_named() {
    assert_message(open(&tiny("llama-lora-a.gguf"), "qwen3").unwrap_err(), &["\"llama\"", "\"qwen3\""]);
    assert_message(open(&tiny("llama-lora-a.gguf"), "mistral").unwrap_err(), &["blk.0.attn_k", "trained on"]);
    assert_message(open(&tiny("llama.gguf"), "llama").unwrap_err(), &["not an adapter"]);
    assert_message(open(&tiny("llama"), "llama").unwrap_err(), &[CONFIG]);
    assert_refused(&tiny("llama-lora-a"), &["holds an adapter"]);
}
