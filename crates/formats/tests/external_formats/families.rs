//! Each tiny model's folder against the file that llama.cpp's converter made of it.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::Path;

use outcore_formats::{Array, BlockType, IfExists, ModelFile, Settings, Tensor, Value, write_quantized};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::{assert_refused, bytes, edited, tiny, values};

#[rustfmt::skip]
const MODELS: [&str; 30] = [
    "llama", "qwen2", "qwen3", "qwen3moe", "granitemoe", "mistral", "internlm2", "gemma3", "gemma4", "gemma4moe",
    "gemma4-unified", "gpt-oss", "gpt-oss-bf16", "qwen35", "qwen35moe", "qwen3next", "nemotron-h-moe",
    "glm4moe", "minimax-m2", "laguna", "muse-glimmer", "mistral3", "smollm3", "glm4v-moe", "laguna-m",
    "deepseek2", "deepseek3", "glm4moe-lite",
    "deepseek4", "glm5-next",
];

pub fn both(name: &str) -> [ModelFile; 2] {
    [name.into(), format!("{name}.gguf")].map(|name| ModelFile::open(&tiny(&name)).unwrap())
}

/// The settings that follow the architecture's name, without it.
pub fn own_settings(file: &ModelFile) -> Settings {
    let prefix = format!("{}.", file.settings().string("general.architecture").unwrap().unwrap());
    let mut own = Settings::new();
    for (key, value) in file.settings().iter() {
        key.strip_prefix(&prefix).map(|key| own.insert(key, value.clone()));
    }
    own
}

/// A tiny model with a change to the settings of its text model.
pub fn variant(name: &str, change: impl FnOnce(&mut Json)) -> TempDir {
    edited(name, "config.json", |config| match config.get_mut("text_config") {
        Some(text) => change(text),
        None => change(config),
    })
}

#[test]
fn a_folder_has_the_converters_tensors() {
    for name in MODELS {
        let [ours, theirs] = both(name);
        // The converter overlooks the router of Nemotron's multi-token block, and leaves it as it is stored.
        let is_overlooked = |tensor: &str| (name, tensor) == ("nemotron-h-moe", "blk.6.ffn_gate_inp.weight");
        let kind = |tensor: &Tensor| if is_overlooked(&tensor.name) { BlockType::F32 } else { tensor.kind };
        let [our_list, their_list] = [&ours, &theirs].map(|file| {
            let mut list: Vec<_> =
                file.tensors().iter().map(|t| (t.name.clone(), kind(t), t.columns, t.rows, t.stack)).collect();
            list.sort();
            list
        });
        assert_eq!(our_list, their_list, "{name}");
        for tensor in ours.tensors() {
            // These come from powers, whose last bits depend on the library.
            if tensor.name.ends_with(".ssm_a") || tensor.name == "rope_freqs.weight" {
                let mut pairs = values(&ours, &tensor.name).into_iter().zip(values(&theirs, &tensor.name));
                assert!(pairs.all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 1e-6), "{name} {}", tensor.name);
            } else if is_overlooked(&tensor.name) {
                assert_eq!(values(&ours, &tensor.name), values(&theirs, &tensor.name));
            } else {
                let expected = bytes(&theirs, theirs.tensor(&tensor.name).unwrap());
                assert!(bytes(&ours, tensor) == expected, "{name} {}", tensor.name);
            }
        }
    }
}

#[test]
fn a_folder_has_the_converters_settings() {
    for name in MODELS {
        let files = both(name);
        let [ours, theirs] = files.each_ref().map(|file| file.settings().get("general.architecture"));
        assert_eq!(ours, theirs);
        let [ours, mut expected] = files.each_ref().map(own_settings);

        // What llama.cpp takes for keys that the converter leaves out.
        let count = |key| expected.count(key).unwrap();
        let head_size = count("attention.key_length")
            .unwrap_or_else(|| count("embedding_length").unwrap() / count("attention.head_count").unwrap());
        let vocabulary = files[1].tensor("token_embd.weight").unwrap().rows;
        let sizes = ["attention.key_length", "attention.value_length", "rope.dimension_count"];
        for (key, implied) in sizes.map(|key| (key, head_size)).into_iter().chain([("vocab_size", vocabulary)]) {
            if expected.get(key).is_none() {
                expected.insert(key, implied as u32);
            }
        }
        // What transformers applies, and the converter drops.
        match name {
            "mistral" => assert_eq!(expected.insert("attention.sliding_window", 40), None),
            "gemma3" => assert_eq!(expected.insert("attention.scale", 0.176_776_69), None),
            "glm4moe-lite" => {
                assert_eq!(expected.insert("rope.interleaved", false), None);
                assert_eq!(expected.insert("expert_gating_func", 2_u32), None);
            }
            "deepseek2" => assert_eq!(expected.insert("expert_weights_norm", false), None),
            // These say the same in other keys, as the tests of the models' RoPEs show.
            "laguna" | "laguna-m" | "mistral3" => {
                let own = if name == "mistral3" { "yarn_log_multiplier" } else { "yarn_attn_factor" };
                assert!(expected.remove(&format!("rope.scaling.{own}")).is_some());
                expected.insert("rope.scaling.attn_factor", ours.get("rope.scaling.attn_factor").unwrap().clone());
            }
            _ => {}
        }
        assert_eq!(ours, expected, "{name}");
    }
}

#[test]
fn any_run_of_rows_is_a_slice_of_the_whole() {
    for file in ["internlm2", "gpt-oss", "gpt-oss-bf16", "qwen35", "qwen35moe", "qwen3next", "deepseek3"]
        .into_iter()
        .flat_map(both)
    {
        for tensor in file.tensors().iter().filter(|tensor| tensor.name.starts_with("blk.0.")) {
            let (whole, size) = (bytes(&file, tensor), tensor.row_bytes());
            for rows in [1, 7, 101] {
                for (index, expected) in whole.chunks(rows * size).enumerate() {
                    let (start, mut part) = (index * rows, vec![0; expected.len()]);
                    file.read_rows(tensor, start..start + part.len() / size, &mut part).unwrap();
                    assert!(part == expected, "{} from row {start}", tensor.name);
                }
            }
        }
    }
}

#[test]
fn quantizing_keeps_in_f32_what_the_converter_does() {
    let folder = TempDir::new().unwrap();
    for name in ["gemma4moe", "gpt-oss", "qwen35moe"] {
        let ([ours, theirs], out) = (both(name), folder.path().join(name));
        write_quantized(&ours, &Settings::new(), BlockType::Q8_0, &out, IfExists::Refuse, &mut |_, _| Continue(()))
            .unwrap();
        let written = ModelFile::open(&out).unwrap();
        for tensor in theirs.tensors() {
            let kinds = [tensor.kind, written.tensor(&tensor.name).unwrap().kind];
            assert_eq!(kinds[0] == BlockType::F32, kinds[1] == BlockType::F32, "{name} {}", tensor.name);
        }
    }
}

#[test]
fn kinds_of_layer_that_gguf_would_not_assume_are_listed() {
    let pattern = |folder: TempDir| {
        let settings = own_settings(&ModelFile::open(folder.path()).unwrap());
        settings.get("attention.sliding_window_pattern").map(|value| match value {
            outcore_formats::Value::Array(outcore_formats::Array::Bool(flags)) => flags.clone(),
            other => panic!("{other:?}"),
        })
    };
    let thirds = variant("gemma3", |config| config["sliding_window_pattern"] = json!(3));
    assert_eq!(pattern(thirds), Some(vec![true, true, false, true, true, false]));
    let swapped = variant("gpt-oss", |config| config["layer_types"] = json!(["full_attention", "sliding_attention"]));
    assert_eq!(pattern(swapped), Some(vec![false, true]));
}

#[test]
fn variants_that_the_converter_drops_are_kept() {
    let flags = |flags: &[u8]| Value::from(Vec::from_iter(flags.iter().map(|&flag| flag == 1)));
    let (full, sliding) = ("full_attention", "sliding_attention");
    let window = json!({"use_sliding_window": true, "sliding_window": 40, "layer_types": null});
    let pattern = "attention.sliding_window_pattern";
    for (name, changes, key, value) in [
        ("laguna", json!({"layer_types": [sliding, full, sliding, full, full]}), pattern, flags(&[1, 0, 1, 0, 0])),
        ("smollm3", window, pattern, flags(&[0, 1, 0])),
        ("muse-glimmer", json!({"layer_rope_theta": [0, 1e4, 0, 1e4]}), "attention.rope_pattern", flags(&[0, 1, 0, 1])),
        ("muse-glimmer", json!({"post_norm_eps": 0.5}), "attention.post_norm_rms_epsilon", 0.5.into()),
        ("mistral3", json!({"sliding_window": 40}), "attention.sliding_window", 40.into()),
    ] {
        let folder = variant(name, |config| {
            changes.as_object().unwrap().iter().for_each(|(field, value)| config[field] = value.clone());
        });
        assert_eq!(own_settings(&ModelFile::open(folder.path()).unwrap()).get(key), Some(&value), "{name}");
    }
}

#[test]
fn both_forms_of_gemmas_global_heads_mean_the_same() {
    let published = variant("gemma4moe", |config| {
        config["per_layer_config"] = Json::Null;
        config["num_global_key_value_heads"] = json!(1);
    });
    let settings = own_settings(&ModelFile::open(published.path()).unwrap());
    assert_eq!(settings, own_settings(&both("gemma4moe")[0]));
    assert_eq!(settings.get("attention.head_count_kv"), Some(&Value::Array(Array::I32(vec![2, 2, 1]))));
}

#[test]
fn a_familys_variants_are_refused_by_name() {
    let cases: [(&str, &str, Json, &[&str]); 35] = [
        ("gemma3", "attn_logit_softcapping", json!(50), &["attn_logit_softcapping"]),
        ("gemma3", "use_bidirectional_attention", json!(true), &["use_bidirectional_attention"]),
        ("gemma3", "hidden_activation", json!("relu"), &["relu"]),
        ("gemma4", "use_bidirectional_attention", json!("all"), &["use_bidirectional_attention"]),
        ("gemma4", "layer_types", json!(["full_attention"]), &["layer_types", "1 of 5"]),
        ("gemma4moe", "per_layer_config", json!({"01": {"head_dim": 32}}), &["layer 1"]),
        ("gemma4moe", "per_layer_config", json!({"2": {"sliding_window": 8}}), &["sliding_window"]),
        ("gpt-oss", "swiglu_limit", json!(10), &["swiglu_limit"]),
        ("gpt-oss", "layer_types", json!(["chunked_attention", "full_attention"]), &["chunked_attention"]),
        ("gpt-oss", "quantization_config", json!({"quant_method": "hqq"}), &["hqq", "GGUF"]),
        ("qwen2", "quantization_config", json!({"quant_method": "mxfp4"}), &["mxfp4", "GGUF"]),
        ("qwen2", "quantization_config", json!({"load_in_4bit": true}), &["bitsandbytes", "GGUF"]),
        ("qwen2", "quantization", json!({"bits": 4, "group_size": 64}), &["MLX", "GGUF"]),
        ("qwen35", "quantization_config", json!({"quant_method": "gptq", "bits": 3}), &["gptq", "bits = 3"]),
        ("qwen35", "linear_num_key_heads", json!(2), &["linear_attn", "shape"]),
        ("nemotron-h-moe", "layers_block_type", json!(["mamba", "conv"]), &["layers_block_type", "conv"]),
        ("nemotron-h-moe", "time_step_limit", json!([0.0, 100.0]), &["time_step_limit", "100"]),
        ("nemotron-h-moe", "mlp_hidden_act", json!("gelu"), &["mlp_hidden_act"]),
        ("nemotron-h-moe", "sliding_window", json!(64), &["sliding_window"]),
        ("nemotron-h-moe", "mtp_layers_block_type", json!(["mamba", "moe"]), &["mtp_layers_block_type"]),
        ("qwen3next", "linear_num_key_heads", json!(3), &["in_proj_qkvz", "shape"]),
        ("glm4moe", "scoring_func", json!("softmax"), &["scoring_func"]),
        ("minimax-m2", "attn_type_list", json!([1, 0]), &["attn_type_list has 0"]),
        ("minimax-m2", "qk_norm_type", json!("per_head"), &["qk_norm_type"]),
        ("laguna", "gating", json!(false), &["gating is false"]),
        ("laguna", "moe_router_logit_softcapping", json!(30), &["moe_router_logit_softcapping"]),
        ("laguna", "moe_apply_router_weight_on_input", json!(true), &["moe_apply_router_weight_on_input"]),
        ("muse-glimmer", "layer_rope_theta", json!([1e4, 5e5, 1e4, 0]), &["layer_rope_theta", "500000"]),
        ("mistral3", "model_type", json!("mistral4"), &["mistral4"]),
        ("deepseek2", "norm_topk_prob", json!(true), &["norm_topk_prob"]),
        ("deepseek3", "moe_layer_freq", json!(2), &["moe_layer_freq"]),
        ("deepseek3", "index_head_dim", json!(128), &["index_head_dim"]),
        ("deepseek3", "v_head_dim", json!(96), &["kv_b_proj", "shape"]),
        ("smollm3", "no_rope_layers", json!([1]), &["no_rope_layers", "1 of 3"]),
        ("internlm2", "num_key_value_heads", json!(4), &["wqkv", "shape"]),
    ];
    for (name, key, value, words) in cases {
        assert_refused(variant(name, |config| config[key] = value).path(), words);
    }
}

/// Whatever number a setting has, opening gives an error with a way out, or a view that can be read to its end.
#[test]
fn no_count_in_a_config_causes_a_panic() {
    for name in [
        "qwen4exp",
        "deepseek4",
        "glm5-next",
        "internlm2",
        "gemma3",
        "gemma4",
        "gemma4moe",
        "gpt-oss",
        "qwen35moe",
        "qwen3next",
        "nemotron-h-moe",
        "laguna",
        "muse-glimmer",
        "smollm3",
        "deepseek3",
    ] {
        let folder = variant(name, |_| {});
        let path = folder.path().join("config.json");
        let config: Json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let text = if config.get("text_config").is_some() { "/text_config" } else { "" };
        for (key, _) in config.pointer(text).unwrap().as_object().unwrap().iter().filter(|(_, value)| value.is_u64()) {
            for count in [0, 1, 3, 65_535, u32::MAX] {
                let mut changed = config.clone();
                changed.pointer_mut(text).unwrap()[key] = json!(count);
                fs::write(&path, changed.to_string()).unwrap();
                read_or_refuse(folder.path());
            }
        }
    }
}

fn read_or_refuse(folder: &Path) {
    match ModelFile::open(folder) {
        Ok(file) => file.tensors().iter().filter(|t| t.name.starts_with("blk.0.")).for_each(|t| drop(bytes(&file, t))),
        Err(error) => crate::assert_message(error, &[]),
    }
}
