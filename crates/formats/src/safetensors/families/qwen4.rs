//! Qwen3.8-Flash-Next and Qwen4: Qwen3.5's layers, with hyper-connections, indexers and an n-gram table.

use serde_json::{Value as Json, json};

use super::ngram_hash::{self, MAX_HASHES};
use super::{Family, qwen35, rename_indexed_layers};
use crate::disk::Shard;
use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::header::Entry;
use crate::safetensors::names::Transform::{IndexKeys, IndexQueries, Kernel, Same};
use crate::safetensors::names::{TensorName, rename};
use crate::source::Source;
use crate::{Array, Error, Settings, Value};

/// What the names of the n-gram table's tensors have in them.
const NGRAM: &str = ".ple.ple_embedding.";
/// The joined table's name, which is in no layer.
const TABLE: &str = "ngram_embedding.weight";
/// The tensors that hold the constants of the hash, and the settings that they become.
const HASH_CONSTANTS: [(&str, &str); 3] = [
    ("layer_multipliers", "ple.layer_multipliers"),
    ("ngram_heads_offsets", "ple.head_offsets"),
    ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];

pub(super) const FLASH_NEXT: Family = Family {
    model_types: &["qwen4_exp", "qwen4_exp_text"],
    architecture: "qwen4exp",
    defaults,
    fixed: || {
        json!({
            "hidden_act": "silu", "output_gate_type": "sigmoid", "attn_output_gate": true, "norm_topk_prob": true,
            "indexer_kv_heads": 1,
        })
    },
    // The tensors tell.
    harmless: &["ple_embed_dim", "number_of_conv_states", "num_mtp_layers"],
    rewrite: rename_indexed_layers,
    settings,
    names: &[NAMES, qwen35::NAMES],
    gather: |config, shards, entries, settings| {
        let halves = ["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"];
        Entry::join_columns(entries, halves, "mtp.fc.weight", &config.fields.path)?;
        gather_ngram_table(config, shards, entries, settings)
    },
    ..qwen35::MOE
};
pub(super) const MOE: Family =
    Family { model_types: &["qwen4_moe", "qwen4_moe_text"], defaults: || defaults_with_indexer(4), ..FLASH_NEXT };
/// It has no n-gram table.
pub(super) const DENSE: Family =
    Family { model_types: &["qwen4", "qwen4_text"], defaults: || defaults_with_indexer(16), counts: &[], ..FLASH_NEXT };

const NAMES: &[TensorName] = &[
    rename("attn_hyper_connection.hc_norm", "hc_attn_norm", Same),
    rename("attn_hyper_connection.input_mix_weight_down", "hc_attn_down", Same),
    rename("attn_hyper_connection.input_mix_weight_up", "hc_attn_up", Same),
    rename("attn_hyper_connection.block_inject_weight", "hc_attn_inject", Same),
    rename("mlp_hyper_connection.hc_norm", "hc_ffn_norm", Same),
    rename("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down", Same),
    rename("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up", Same),
    rename("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject", Same),
    rename("hyper_connection_mixer.hc_norm", "output_hc_norm", Same),
    rename("hyper_connection_mixer.input_mix_weight_down", "output_hc_down", Same),
    rename("hyper_connection_mixer.input_mix_weight_up", "output_hc_up", Same),
    rename("mtp.hyper_connection_mixer.hc_norm", "nextn.hc_head_norm", Same),
    rename("mtp.hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down", Same),
    rename("mtp.hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up", Same),
    rename("self_attn.indexer.index_qk_proj", "indexer.q_proj", IndexQueries),
    rename("self_attn.indexer.index_qk_proj", "indexer.k_proj", IndexKeys),
    rename("self_attn.indexer.q_layernorm", "indexer.q_norm", Same),
    rename("self_attn.indexer.k_layernorm", "indexer.k_norm", Same),
    rename("ple.key_proj", "ple_key", Same),
    rename("ple.value_proj", "ple_value", Same),
    rename("ple.norm_key", "ple_norm_key", Same),
    rename("ple.norm_query", "ple_norm_query", Same),
    rename("ple.norm_conv", "ple_norm_conv", Same),
    rename("ple.conv1d", "ple_conv1d", Kernel(&Same)),
    rename("ngram_embedding", "per_layer_token_embd", Same),
];

fn defaults() -> Json {
    json!({
        "head_dim": 256, "num_key_value_heads": 2, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "output_gate_type": "silu", "hc_count": 4, "hc_lowrank": 320, "ngram_size": 3,
        "heads_per_ngram": 8, "ple_conv_kernel_size": 4, "split_ngram_parts": 512, "image_token_id": 248_056,
        "ngram_vocab_size_base": 20_000_000, "seed": 1234,
    })
}

fn defaults_with_indexer(heads: u32) -> Json {
    let mut all = defaults();
    all["indexer_n_heads"] = json!(heads);
    all["indexer_head_dim"] = json!(256);
    all["indexer_budget"] = json!(2048);
    all["indexer_compress_ratio"] = json!(4);
    all
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    // Null stands for `hidden_act`.
    fields.required::<String>("output_gate_type")?;
    let recurrent = qwen35::delta_nets(config, settings)?;
    qwen35::rope_sections(config, settings)?;
    for (key, name) in [
        ("hyper_connection.count", "hc_count"),
        ("hyper_connection.low_rank", "hc_lowrank"),
        ("attention.indexer.head_count", "indexer_n_heads"),
        ("attention.indexer.key_length", "indexer_head_dim"),
        ("attention.indexer.top_k", "indexer_budget"),
    ] {
        config.set_count(settings, key, &[name])?;
    }
    let ratio = i32::from(fields.required::<u16>("indexer_compress_ratio")?);
    let ratios: Vec<i32> = recurrent.iter().map(|&recurrent| if recurrent { 0 } else { ratio }).collect();
    config.set(settings, "attention.compress_ratios", ratios);
    ngram_settings(config, settings)
}

/// The layer that has the n-gram table, counted from 0.
fn ngram_layer(config: &Config) -> Result<Option<usize>, Error> {
    match config.fields.optional::<Vec<usize>>("ple_layer_ids")?.unwrap_or_default()[..] {
        [] => Ok(None),
        [number] if (1..=config.layers).contains(&number) => Ok(Some(number - 1)),
        [number] => Err(config.fields.wrong("ple_layer_ids", format!("{number} is not from 1 to {}", config.layers))),
        ref several => {
            let cause = format!("ple_layer_ids is {several:?}, and outcore supports one layer with an n-gram table");
            Err(Error::refused(&config.fields.path, cause, USE_ANOTHER))
        }
    }
}

fn ngram_settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let Some(layer) = ngram_layer(config)? else { return Ok(()) };
    config.set(settings, "ple.layers", vec![layer as i32]);
    for (key, name) in [
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
        ("ple.image_token_id", "image_token_id"),
    ] {
        config.set_count(settings, key, &[name])?;
    }
    // Of a list, transformers takes the first token, and llama.cpp's converter the last.
    let ends: Json = config.fields.required("eos_token_id")?;
    let end = ends.get(0).unwrap_or(&ends).as_u64().and_then(|token| u32::try_from(token).ok());
    let end = end.ok_or_else(|| config.fields.wrong("eos_token_id", format!("{ends} is no token")))?;
    config.set(settings, "ple.eos_token_id", end);
    Ok(())
}

/// Makes one entry of the table's shards, and settings of the constants of its hash.
fn gather_ngram_table(
    config: &Config,
    shards: &[Shard],
    entries: &mut Vec<Entry>,
    settings: &mut Settings,
) -> Result<(), Error> {
    let Some(layer) = ngram_layer(config)? else { return Ok(()) };
    let path = &config.fields.path;
    let mut take = |name: &str| {
        let ending = format!("layers.{layer}{NGRAM}{name}");
        let found = entries.iter().position(|entry| entry.name.ends_with(&ending));
        found.map(|index| entries.swap_remove(index)).ok_or_else(|| {
            Error::damaged(path, format!("its settings need the tensor {ending}, which the weights lack"))
        })
    };
    for ((name, key), derived) in HASH_CONSTANTS.into_iter().zip(ngram_hash::constants(config)?) {
        let entry = take(name)?;
        let (Source::Integers { at, size }, &[count @ 0..=MAX_HASHES]) = (&entry.source, &entry.shape[..]) else {
            return Err(entry.misshapen(path));
        };
        let numbers: Result<Vec<_>, _> =
            at.read_integers(shards, *size, 0..count)?.into_iter().map(u64::try_from).collect();
        let numbers = numbers.map_err(|_| Error::damaged(path, format!("{} has a negative number", entry.name)))?;
        // When a model is checked before its download, its tensors read as zeros.
        let is_blank = numbers.iter().all(|&number| number == 0);
        config.set(settings, key, Value::Array(Array::U64(if is_blank { derived } else { numbers })));
    }

    let parts = match take(TABLE) {
        Ok(whole) => vec![whole],
        Err(_) => (0..config.fields.required::<usize>("split_ngram_parts")?.max(1))
            .map(|number| take(&format!("ngram_embedding.shard_{number}.weight")))
            .collect::<Result<_, _>>()?,
    };
    let table = Entry::joined(TABLE, &parts).ok_or_else(|| parts[0].misshapen(path))?;
    config.set(settings, "embedding_length_per_layer_input", table.shape[1] as u32);
    entries.push(table);
    Ok(())
}
