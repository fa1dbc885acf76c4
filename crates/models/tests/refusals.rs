//! Files whose settings and tensors do not make a model that we can run.

mod common;

use outcore_formats::{ModelFile, Settings, Value};
use outcore_test_models::tiny;
use tempfile::TempDir;

use crate::common::rewritten;

#[test]
fn each_refusal_names_its_cause() {
    let cases: [(&str, &str, Value, &[&str]); 28] = [
        ("llama", "general.architecture", "mamba".into(), &["mamba", "granitemoe"]),
        ("llama", "general.architecture", "qwen3".into(), &["lacks the setting qwen3.embedding_length"]),
        ("llama", "general.type", "adapter".into(), &["adapter"]),
        ("llama", "llama.block_count", 3.into(), &["lacks the tensor blk.2."]),
        ("llama", "llama.block_count", 1.into(), &["the tensor blk.1.", "not support"]),
        ("llama", "llama.block_count", "two".into(), &["llama.block_count", "whole number"]),
        (
            "llama",
            "llama.feed_forward_length",
            64.into(),
            &["blk.0.ffn_gate.weight", "352 rows of 192", "64 rows of 192"],
        ),
        ("llama", "llama.attention.head_count_kv", 3.into(), &["4 query heads", "3 key heads"]),
        ("llama", "llama.attention.head_count", 0.into(), &["llama.attention.head_count = 0"]),
        ("llama", "llama.attention.value_length", 32.into(), &["keys of 48", "values of 32"]),
        ("llama", "llama.attention.sliding_window", 16.into(), &["window of only 16"]),
        ("qwen3", "qwen3.attention.sliding_window", 64.into(), &["sliding-window"]),
        ("qwen35", "qwen35.ssm.conv_kernel", 3.into(), &["conv_kernel = 3"]),
        ("gemma4", "gemma4.attention.shared_kv_layers", 3.into(), &["layer 2 shares"]),
        ("llama", "llama.attention.causal", false.into(), &["both directions"]),
        ("llama", "llama.rope.dimension_count", 24.into(), &["RoPE over 24"]),
        ("llama", "llama.rope.scaling.type", "longrope".into(), &["longrope"]),
        ("llama", "llama.rope.freq_base", (-1.0).into(), &["llama.rope.freq_base", "positive"]),
        ("llama", "llama.attention.something_new", 1.into(), &["llama.attention.something_new = 1"]),
        ("llama", "llama.logit_scale", 0.5.into(), &["llama.logit_scale = 0.5"]),
        ("llama", "prism.hadamard.version", 1.into(), &["prism.hadamard.version"]),
        ("gemma3", "gemma3.rope.global.freq_base", 5.0.into(), &["gemma3.rope.global.freq_base = 5"]),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 5.0.into(), &["gpt-oss.rope.freq_base_swa = 5"]),
        ("qwen35", "qwen35.ssm.group_count", 5.into(), &["5 keys of 32", "12 heads"]),
        ("nemotron-h", "nemotron_h_moe.ssm.state_size", 512.into(), &["state_size = 512", "16 to 256"]),
        ("nemotron-h", "nemotron_h_moe.ssm.group_count", 4.into(), &["48 values in a group"]),
        ("granitemoe", "granitemoe.expert_used_count", 7.into(), &["expert_used_count = 7", "1 to 6"]),
        ("granitemoe", "granitemoe.rope.scaling.finetuned", false.into(), &["without RoPE"]),
    ];
    let folder = TempDir::new().unwrap();
    for (name, key, value, words) in cases {
        let mut changes = Settings::new();
        changes.insert(key, value);
        let file = rewritten(&ModelFile::open(&tiny(name)).unwrap(), &changes, &folder);
        let message = outcore_models::build(&file).unwrap_err().to_string();
        assert!(message.contains("\n  ") && words.iter().all(|word| message.contains(word)), "{key}: {message}");
        assert!(!message.contains("damaged"), "{key}: {message}");
    }
}

#[test]
fn a_multi_token_block_of_another_width_or_vocabulary_is_refused_with_both_figures() {
    let folder = TempDir::new().unwrap();
    let model = ModelFile::open(&tiny("qwen35")).unwrap();
    let refusal = |target: &ModelFile| outcore_models::multi_token(&model, target).err().unwrap().to_string();

    let mut changes = Settings::new();
    changes.insert("qwen35.embedding_length", 256);
    assert!(refusal(&rewritten(&model, &changes, &folder)).contains("a width of 128, and the model has 256"));
    let table = model.tensor("token_embd.weight").unwrap();
    let words = format!("a vocabulary of {}, and the model has {}", table.rows, 2 * table.rows);
    assert!(refusal(&model.with_views([table.repeated(2)]).unwrap()).contains(&words));
}

#[test]
fn keys_that_published_files_carry_change_nothing() {
    let mut changes = Settings::new();
    changes.insert("qwen2.use_parallel_residual", true);
    changes.insert("qwen2.expert_count", 0);
    changes.insert("qwen2.rope.scaling.original_context_length", 4096);
    changes.insert("general.quantized_by", "a publisher");
    changes.insert("publisher.convert_type", "hf");
    let (model, folder) = (ModelFile::open(&tiny("qwen2")).unwrap(), TempDir::new().unwrap());
    let graph = |changes| format!("{:?}", outcore_models::build(&rewritten(&model, changes, &folder)).unwrap());
    let none = Settings::new();
    assert_eq!(graph(&changes), graph(&none));
}
