//! The layout of converted rows, and bad folders. `outcore-models` checks whole conversions against transformers.

use std::fs;

use outcore_formats::{BlockType, ModelFile};
use serde_json::{Value, json};

use crate::common::folder::Folder;
use crate::common::{assert_refused, bytes, values};

#[test]
fn rows_are_interleaved_split_and_stacked() {
    let model = Folder::granite().with("lm_head.weight", &[5, 8]);
    for folder in [model.save(), model.save_sharded()] {
        let file = ModelFile::open(folder.path()).unwrap();
        let rows = |name| values(&file, name).chunks(8).map(|row| row[0] as u8).collect::<Vec<_>>();
        assert_eq!(rows("blk.0.attn_q.weight"), [0, 2, 1, 3, 4, 6, 5, 7]);
        assert_eq!(rows("blk.0.ffn_gate_exps.weight"), [0, 1, 4, 5, 8, 9]);
        assert_eq!(rows("blk.0.ffn_up_exps.weight"), [2, 3, 6, 7, 10, 11]);
        assert_eq!(rows("blk.0.ffn_down_exps.weight"), [0, 1, 0, 1]);
        assert_eq!(rows("blk.0.ffn_gate_inp.weight"), [0, 1, 2]);
        let kinds = ["blk.0.ffn_gate_inp.weight", "output_norm.weight", "token_embd.weight", "output.weight"]
            .map(|name| file.tensor(name).map(|tensor| tensor.kind));
        assert_eq!(kinds, [Some(BlockType::F32), Some(BlockType::F32), Some(BlockType::BF16), None]);
    }
}

#[test]
fn every_range_of_rows_is_a_slice_of_the_whole() {
    let folder = Folder::granite().save();
    let file = ModelFile::open(folder.path()).unwrap();
    for tensor in file.tensors() {
        let (whole, size) = (bytes(&file, tensor), tensor.row_bytes());
        for (start, end) in (0..=tensor.rows * tensor.stack).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut part = vec![0; (end - start) * size];
            file.read_rows(tensor, start..end, &mut part).unwrap();
            assert_eq!(part, whole[start * size..end * size], "{} {start}..{end}", tensor.name);
        }
    }
}

#[test]
fn a_view_has_the_chosen_rows_of_each_matrix() {
    let folder = Folder::granite().save();
    let file = ModelFile::open(folder.path()).unwrap();
    for tensor in file.tensors() {
        let (whole, size) = (bytes(&file, tensor), tensor.row_bytes());
        for (period, part) in [(1, 0..1), (2, 0..1), (2, 1..2), (3, 1..3), (4, 2..3), (8, 3..8)] {
            let rows = whole.chunks(size).enumerate();
            let kept: Vec<_> = rows.filter(|(row, _)| part.contains(&(row % tensor.rows % period))).collect();
            let view = tensor.rows_of(period, part);
            assert_eq!(view.rows * view.stack, kept.len(), "{}", tensor.name);
            for start in 0..=kept.len() {
                let mut out = vec![0; (kept.len() - start) * size];
                file.read_rows(&view, start..kept.len(), &mut out).unwrap();
                assert!(out.chunks(size).eq(kept[start..].iter().map(|(_, row)| *row)), "{}", tensor.name);
            }
        }
    }
}

#[test]
fn both_generations_of_rope_settings_mean_the_same() {
    let settings = |model: Folder| ModelFile::open(model.save().path()).unwrap().settings().clone();
    let old = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 16});
    let new = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500});
    let expected = settings(Folder::granite().set("rope_theta", Value::Null).set("rope_parameters", new));
    assert_eq!(expected.float("granitemoe.rope.freq_base").unwrap(), Some(500.0));
    assert_eq!(expected.string("granitemoe.rope.scaling.type").unwrap(), Some("yarn"));
    let edited =
        Folder::granite().set("rope_parameters", json!({"rope_type": "default"})).set("rope_scaling", old.clone());
    assert_eq!(settings(edited), expected);
    assert_eq!(settings(Folder::granite().set("rope_scaling", old)), expected);
}

#[test]
fn a_config_saved_on_windows_reads_the_same() {
    let model = Folder::granite();
    let folder = model.save();
    let clean = ModelFile::open(folder.path()).unwrap();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{:#}\n\n", model.config).replace('\n', "\r\n"))
        .unwrap();
    assert_eq!(ModelFile::open(folder.path()).unwrap().settings(), clean.settings());
}

#[test]
fn what_cannot_be_converted_is_refused_by_name() {
    let settings: [(&str, Value, &[&str]); 11] = [
        ("model_type", json!("mamba"), &["mamba", "qwen3_moe"]),
        ("model_type", json!("qwen3_moe"), &["norm_topk_prob"]),
        ("quantization_config", json!({"quant_method": "aqlm"}), &["aqlm", "GGUF"]),
        ("hidden_act", json!("gelu"), &["hidden_act", "gelu"]),
        ("use_sliding_window", json!(true), &["use_sliding_window"]),
        ("partial_rotary_factor", json!(0.5), &["partial_rotary_factor"]),
        ("rope_scaling", json!({"rope_type": "longrope"}), &["longrope"]),
        ("num_hidden_layers", json!(-1), &["num_hidden_layers", "-1"]),
        ("vocab_size", Value::Null, &["vocab_size", "missing"]),
        ("num_attention_heads", json!(0), &["head size"]),
        ("tie_word_embeddings", json!(false), &["lm_head"]),
    ];
    for (key, value, words) in settings {
        assert_refused(Folder::granite().set(key, value).save().path(), words);
    }
    let tensors: [(&str, &[usize], &str); 4] = [
        ("model.layers.0.self_attn.k_gate.weight", &[8], "k_gate.weight"),
        ("model.layers.0.self_attn.k_proj.weight", &[6, 8], "[6, 8]"),
        ("model.layers.0.mlp.experts.3.down_proj.weight", &[2, 8], "not all there"),
        ("model.layers.0.mlp.gate.weight", &[3, 8], "two tensors"),
    ];
    for (name, shape, word) in tensors {
        assert_refused(Folder::granite().with(name, shape).save().path(), &[word]);
    }
}

#[test]
fn a_bad_shard_is_named() {
    let folder = Folder::granite().save_sharded();
    let shard = folder.path().join("2.safetensors");
    let whole = fs::read(&shard).unwrap();
    for length in 0..whole.len() {
        fs::write(&shard, &whole[..length]).unwrap();
        assert_refused(folder.path(), &["2.safetensors", "cut short"]);
    }
    let mut integers = whole.clone();
    let dtype = whole.windows(6).position(|window| window == b"\"BF16\"").unwrap();
    integers[dtype..dtype + 6].copy_from_slice(b"\"I16\" ");
    fs::write(&shard, integers).unwrap();
    assert_refused(folder.path(), &["2.safetensors", "I16", "GGUF"]);
    fs::remove_file(&shard).unwrap();
    assert_refused(folder.path(), &["2.safetensors", "missing"]);
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, r#"{"weight_map": {"a": "../0.safetensors"}}"#).unwrap();
    assert_refused(folder.path(), &["not a file of this folder"]);
    fs::remove_file(&index).unwrap();
    assert_refused(folder.path(), &["neither model.safetensors"]);
}

#[test]
fn a_tied_head_is_kept_if_even_its_last_value_differs() {
    let folder = Folder::granite().with("lm_head.weight", &[5, 8]).save();
    let path = folder.path().join("model.safetensors");
    let mut weights = fs::read(&path).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    fs::write(&path, weights).unwrap();
    let file = ModelFile::open(folder.path()).unwrap();
    assert_ne!(values(&file, "output.weight"), values(&file, "token_embd.weight"));
}

#[test]
fn of_a_tensor_in_two_shards_the_index_names_the_one_that_counts() {
    let model = Folder::granite();
    // The index names shard 1 for the norm. A stale copy of another shape comes before it, or after it.
    for other in [0, 2] {
        let folder = model.save_sharded();
        let both = [model.tensors[other].clone(), ("model.norm.weight".into(), vec![4])];
        fs::write(folder.path().join(format!("{other}.safetensors")), Folder::weights(&both)).unwrap();
        assert_eq!(ModelFile::open(folder.path()).unwrap().tensor("output_norm.weight").unwrap().columns, 8);
    }
}

#[test]
fn a_setting_that_is_not_applied_is_refused_by_name() {
    let settings = json!({
        "attn_logit_softcapping": 50, "clip_qkv": 8, "no_rope_layers": [1], "rope_interleaved": true, "is_causal": false,
        "sliding_window": 16, "layer_types": ["sliding_attention"], "scale_depth": 1.4, "use_parallel_residual": true,
        "transformers_weights": "other.safetensors", "activation_function": "relu", "rope_type": "yarn",
    });
    for (key, value) in settings.as_object().unwrap() {
        assert_refused(Folder::granite().set(key, value.clone()).save().path(), &[key]);
    }
    let biased = Folder::granite().with("model.layers.0.self_attn.v_proj.bias", &[8]);
    assert_refused(biased.set("attention_bias", json!(false)).save().path(), &["attention_bias", "attn_v.bias"]);
    let scaling = json!({"rope_type": "yarn", "factor": 4, "llama_4_scaling_beta": 0.1});
    assert_refused(Folder::granite().set("rope_scaling", scaling).save().path(), &["llama_4_scaling_beta"]);
    let by_kind = json!({"full_attention": {"rope_theta": 500}, "sliding_attention": {"rope_theta": 5}});
    assert_refused(Folder::granite().set("rope_parameters", by_kind).save().path(), &["sliding_attention"]);
}

#[test]
fn notes_and_settings_that_are_off_change_nothing() {
    let notes = json!({
        "unsloth_version": "2025.3", "unsloth_fixed": true, "_attn_implementation_autoset": true, "is_llama_config": true,
        "attention_dropout": 0.1, "use_flash_attention_2": true, "rope_interleaved": false, "sliding_window": 64,
        "layer_types": ["full_attention"], "temperature": 1.0, "top_k": 50, "do_sample": false, "best_loss": "NaN",
        "hidden_act": "silu", "activation_function": "silu", "rope_type": "default", "use_fused_rope": true,
    });
    let noted =
        notes.as_object().unwrap().iter().fold(Folder::granite(), |model, (key, it)| model.set(key, it.clone()));
    let folder = noted.save();
    fs::write(folder.path().join("config.json"), noted.config.to_string().replace("\"NaN\"", "NaN")).unwrap();
    let plain = ModelFile::open(Folder::granite().save().path()).unwrap();
    assert_eq!(ModelFile::open(folder.path()).unwrap().settings(), plain.settings());
}

#[test]
fn dual_chunk_attention_ends_the_context_where_it_would_start() {
    let chunked = json!({"chunk_size": 32, "local_size": 8, "original_max_position_embeddings": 32});
    let file = ModelFile::open(Folder::granite().set("dual_chunk_attention_config", chunked).save().path()).unwrap();
    assert_eq!(file.settings().get("granitemoe.context_length"), Some(&32_u32.into()));
}

#[test]
fn a_mistyped_setting_for_sampling_does_not_keep_a_model_from_opening() {
    let folder = Folder::granite().save();
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": "0.7"}"#).unwrap();
    assert!(ModelFile::open(folder.path()).unwrap().settings().float("general.sampling.temp").is_err());
}

#[test]
fn without_a_file_of_its_own_the_sampling_is_in_the_config() {
    let file = ModelFile::open(Folder::granite().set("temperature", json!(0.5)).save().path()).unwrap();
    assert_eq!(file.settings().float("general.sampling.temp").unwrap(), Some(0.5));
}

#[test]
fn a_whole_file_in_another_layout_is_not_called_damaged() {
    let tensors: [(&str, &[usize]); 4] = [
        ("model.layers.0.self_attn.k_proj.weight", &[2, 2, 2, 8]),
        ("model.layers.0.self_attn.k_proj.bias", &[0]),
        ("model.layers.0.mlp.experts.2.down_proj.weight", &[4, 8]),
        ("model.layers.0.mlp.gate.weight", &[3, 8]),
    ];
    for (name, shape) in tensors {
        let message = ModelFile::open(Folder::granite().with(name, shape).save().path()).unwrap_err().to_string();
        assert!(message.contains("layout") && !message.contains("damaged"), "{message}");
    }
}
