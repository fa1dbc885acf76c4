//! DeepSeek V4. DeepSeek publishes it with names and settings of its own, and transformers saves it with others.

use serde_json::{Map, Value as Json, json};

use super::{Family, QWEN2, experts, sinkhorn};
use crate::safetensors::config::{Config, MAX_LAYERS, USE_ANOTHER};
use crate::safetensors::fields::Fields;
use crate::safetensors::header::{Entry, Stored};
use crate::safetensors::names::Transform::{AsStored, Same};
use crate::safetensors::names::{NEXT_LAYER_NAMES, TensorName, rename, unwrapped};
use crate::{Error, KeyPatterns, Settings};

/// The kinds of layer, and the tokens that each compresses into one. GGUF tells the kind by that number.
const KINDS: [(&str, i32); 3] =
    [("sliding_attention", 0), ("compressed_sparse_attention", 4), ("heavily_compressed_attention", 128)];

pub(super) const DEEPSEEK4: Family = Family {
    model_types: &["deepseek_v4"],
    architecture: "deepseek4",
    defaults: || {
        json!({
            "head_dim": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 1, "q_lora_rank": 1024, "o_groups": 8,
            "o_lora_rank": 1024, "sliding_window": 128, "compress_rope_theta": 160_000, "index_n_heads": 64,
            "index_head_dim": 128, "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
            "num_hash_layers": 3, "n_shared_experts": 1, "scoring_func": "sqrtsoftplus", "norm_topk_prob": true,
            "routed_scaling_factor": 1.5, "swiglu_limit": 10,
        })
    },
    fixed: || {
        json!({
            "hidden_act": "silu", "num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": true,
            "topk_method": "noaux_tc", "n_group": 1, "compress_rate_csa": KINDS[1].1, "compress_rate_hca": KINDS[2].1,
            "compress_rates": {KINDS[1].0: KINDS[1].1, KINDS[2].0: KINDS[2].1},
        })
    },
    harmless: &[],
    rewrite,
    settings,
    plain_name: |stored| {
        stored.replace(".ffn.gate.bias", ".mlp.gate.e_score_correction_bias").replace(".ffn.", ".mlp.").into()
    },
    names: &[PUBLISHED, TRANSFORMERS, sinkhorn::NAMES, experts::NAMES, NEXT_LAYER_NAMES],
    // The multi-token block, the image tower, and the routers' bias for the tokens of images.
    unused: KeyPatterns("mtp.* vision.* aligner.* image_* *.gate.bias_vl"),
    gather: |config, _, entries, _| {
        drop_hashed_biases(entries);
        let halves = ["mtp.layers.0.e_proj.weight", "mtp.layers.0.h_proj.weight"];
        Entry::join_columns(entries, halves, "mtp.layers.0.eh_proj.weight", &config.fields.path)
    },
    block_apart: Some(block_apart),
    partial_rope: true,
    ..QWEN2
};

const PUBLISHED: &[TensorName] = &[
    rename("embed", "token_embd", Same),
    rename("head", "output", Same),
    rename("hc_head_fn", "output_hc_fn", Same),
    rename("hc_head_base", "output_hc_base", Same),
    rename("hc_head_scale", "output_hc_scale", Same),
    rename("attn_norm", "attn_norm", Same),
    rename("attn.wq_a", "attn_q_a", Same),
    rename("attn.q_norm", "attn_q_a_norm", Same),
    rename("attn.wq_b", "attn_q_b", Same),
    rename("attn.wkv", "attn_kv", Same),
    rename("attn.kv_norm", "attn_kv_a_norm", Same),
    // transformers writes this, where it means to restore the name above.
    rename("attn.norm", "attn_kv_a_norm", Same),
    rename("attn.attn_sink", "attn_sinks", Same),
    rename("attn.wo_a", "attn_output_a", Same),
    rename("attn.wo_b", "attn_output_b", Same),
    rename("attn.compressor.wkv", "attn_compressor_kv", Same),
    rename("attn.compressor.wgate", "attn_compressor_gate", Same),
    rename("attn.compressor.ape", "attn_compressor_ape", Same),
    rename("attn.compressor.norm", "attn_compressor_norm", Same),
    rename("attn.indexer.wq_b", "indexer.attn_q_b", Same),
    rename("attn.indexer.weights_proj", "indexer.proj", AsStored),
    rename("attn.indexer.compressor.wkv", "indexer_compressor_kv", Same),
    rename("attn.indexer.compressor.wgate", "indexer_compressor_gate", Same),
    rename("attn.indexer.compressor.ape", "indexer_compressor_ape", Same),
    rename("attn.indexer.compressor.norm", "indexer_compressor_norm", Same),
    rename("ffn_norm", "ffn_norm", Same),
    rename("gate", "ffn_gate_inp", AsStored),
    rename("gate.tid2eid", "ffn_gate_tid2eid", Same),
    rename("shared_experts.w1", "ffn_gate_shexp", Same),
    rename("shared_experts.w3", "ffn_up_shexp", Same),
    rename("shared_experts.w2", "ffn_down_shexp", Same),
];

const TRANSFORMERS: &[TensorName] = &[
    rename("hc_head.hc_fn", "output_hc_fn", Same),
    rename("hc_head.hc_base", "output_hc_base", Same),
    rename("hc_head.hc_scale", "output_hc_scale", Same),
    rename("self_attn.q_a_proj", "attn_q_a", Same),
    rename("self_attn.q_a_norm", "attn_q_a_norm", Same),
    rename("self_attn.q_b_proj", "attn_q_b", Same),
    rename("self_attn.kv_proj", "attn_kv", Same),
    rename("self_attn.kv_norm", "attn_kv_a_norm", Same),
    rename("self_attn.sinks", "attn_sinks", Same),
    rename("self_attn.o_a_proj", "attn_output_a", Same),
    rename("self_attn.o_b_proj", "attn_output_b", Same),
    rename("self_attn.compressor.kv_proj", "attn_compressor_kv", Same),
    rename("self_attn.compressor.gate_proj", "attn_compressor_gate", Same),
    rename("self_attn.compressor.position_bias", "attn_compressor_ape", Same),
    rename("self_attn.compressor.kv_norm", "attn_compressor_norm", Same),
    rename("self_attn.compressor.indexer.q_b_proj", "indexer.attn_q_b", Same),
    rename("self_attn.compressor.indexer.scorer.weights_proj", "indexer.proj", AsStored),
    rename("self_attn.compressor.indexer.kv_proj", "indexer_compressor_kv", Same),
    rename("self_attn.compressor.indexer.gate_proj", "indexer_compressor_gate", Same),
    rename("self_attn.compressor.indexer.position_bias", "indexer_compressor_ape", Same),
    rename("self_attn.compressor.indexer.kv_norm", "indexer_compressor_norm", Same),
];

/// Puts DeepSeek's fields in place of those of transformers, which win where a file has both.
fn rewrite(fields: &mut Fields) -> Result<(), Error> {
    if let Some(kinds) = fields.optional::<Vec<String>>("layer_types")? {
        let ratio = |kind: &String| match KINDS.iter().find(|(known, _)| known == kind) {
            Some(&(_, ratio)) => Ok(ratio),
            None => Err(fields.wrong("layer_types", format!("{kind:?} is no layer of DeepSeek V4"))),
        };
        let ratios = kinds.iter().map(ratio).collect::<Result<Vec<_>, _>>()?;
        fields.map.insert("compress_ratios".into(), json!(ratios));
    }
    if let Some(kinds) = fields.optional::<Vec<String>>("mlp_layer_types")? {
        let hashed = kinds.iter().take_while(|&kind| kind == "hash_moe").count();
        if let Some(kind) = kinds[hashed..].iter().find(|&kind| kind != "moe") {
            let cause =
                format!("mlp_layer_types has {kind:?}, where outcore supports only moe after the first hash_moe");
            return Err(Error::refused(&fields.path, cause, USE_ANOTHER));
        }
        fields.map.insert("num_hash_layers".into(), json!(hashed));
        fields.map.remove("mlp_layer_types");
    }
    rewrite_rope(fields)
}

/// Only the layers that compress have scaled positions, and their magnitude stays 1, which GGUF takes for granted.
fn rewrite_rope(fields: &mut Fields) -> Result<(), Error> {
    let given = fields.object(if fields.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" })?;
    let share = fields.required::<f64>("qk_rope_head_dim")? / fields.required::<f64>("head_dim")?;
    let mut share = fields.optional("partial_rotary_factor")?.unwrap_or(share);
    let mut scaling = given.map.clone();
    if given.has("main") && given.has("compress") {
        let plain = given.object("main")?;
        let compressed = given.object("compress")?;
        plain.expect("rope_type", json!("default"))?;
        share = plain.required("partial_rotary_factor")?;
        compressed.expect("partial_rotary_factor", json!(share))?;
        if compressed.map.get("rope_type").is_some_and(|kind| kind == "yarn") {
            // In this form, transformers would supply a magnitude of its own.
            compressed.required::<f64>("attention_factor")?;
        }
        fields.map.insert("rope_theta".into(), plain.required("rope_theta")?);
        fields.map.insert("compress_rope_theta".into(), compressed.required("rope_theta")?);
        scaling = compressed.map;
    }
    Fields::new(&fields.path, scaling.clone()).expect("attention_factor", json!(1))?;
    let overridden = ["rope_theta", "partial_rotary_factor", "attention_factor", "mscale", "mscale_all_dim"];
    let scaling: Map<_, _> = scaling.into_iter().filter(|(name, _)| !overridden.contains(&name.as_str())).collect();
    fields.map.remove("rope_parameters");
    fields.map.insert("rope_scaling".into(), Json::Object(scaling));
    fields.map.insert("partial_rotary_factor".into(), json!(share));
    Ok(())
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    experts::settings(config, settings)?;
    sinkhorn::settings(config, settings)?;
    for (key, name) in [
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.sliding_window", "sliding_window"),
        ("attention.output_group_count", "o_groups"),
        ("attention.output_lora_rank", "o_lora_rank"),
    ] {
        config.set_count(settings, key, &[name])?;
    }
    config.set(settings, "hash_layer_count", fields.required::<u32>("num_hash_layers")?.min(config.layers as u32));
    config.set(settings, "attention.compress_ratios", compress_ratios(config)?);
    config.set(settings, "attention.compress_rope_freq_base", fields.required::<f32>("compress_rope_theta")?);
    let all_streams = fields.required::<u32>("hidden_size")?.saturating_mul(fields.required("hc_mult")?);
    config.set(settings, "embedding_length_out", all_streams);
    Ok(())
}

/// The model for images has a selection bias in all layers, and only those without a table use it.
fn drop_hashed_biases(entries: &mut Vec<Entry>) {
    let tables = entries.iter().filter_map(|entry| entry.name.strip_suffix(".tid2eid"));
    let biases: Vec<String> = tables.map(|router| format!("{router}.bias")).collect();
    entries.retain(|entry| !biases.contains(&entry.name));
}

/// The block has a last mix of the streams of its own, which its file has in place of the model's. Some checkpoints keep
/// another kind of drafter under `mtp`, which has no `h_proj`.
fn block_apart(stored: Vec<Stored>) -> Option<Vec<Stored>> {
    const SHARED: KeyPatterns = KeyPatterns("embed.* head.* norm.*");
    let has_block = stored.iter().any(|tensor| unwrapped(&tensor.name) == "mtp.0.h_proj.weight");
    let renamed = |tensor: Stored| {
        let name = match unwrapped(&tensor.name).strip_prefix("mtp.0.") {
            Some("norm.weight") => "mtp.layers.0.shared_head.norm.weight".into(),
            Some(mix) if mix.starts_with("hc_head_") => mix.into(),
            Some(image_bias) if image_bias.ends_with(".bias_vl") => return None,
            Some(rest) => format!("mtp.layers.0.{rest}"),
            None => return SHARED.matches(unwrapped(&tensor.name)).then_some(tensor),
        };
        Some(Stored { name, ..tensor })
    };
    has_block.then(|| stored.into_iter().filter_map(renamed).collect())
}

/// The published list goes on for the multi-token block.
fn compress_ratios(config: &Config) -> Result<Vec<i32>, Error> {
    let fields = &config.fields;
    let ratios: Vec<i32> = fields.required("compress_ratios")?;
    if !(config.layers..=MAX_LAYERS).contains(&ratios.len()) {
        return Err(fields.wrong("compress_ratios", format!("it has {} of {} layers", ratios.len(), config.layers)));
    }
    if let Some(ratio) = ratios.iter().find(|&ratio| KINDS.iter().all(|(_, known)| known != ratio)) {
        let cause = format!("compress_ratios has {ratio}, and outcore supports 0, 4 and 128");
        return Err(Error::refused(&fields.path, cause, USE_ANOTHER));
    }
    Ok(ratios)
}
