//! GLM-5.3: Kimi delta attention between layers of latent attention that have an indexer and no RoPE.

use serde_json::{Value as Json, json};

use super::{Family, QWEN2, experts, kda, latent, layers_of_kind, rename_indexed_layers, sinkhorn};
use crate::safetensors::config::Config;
use crate::safetensors::fields::Fields;
use crate::safetensors::names::Transform::{Same, Widened};
use crate::safetensors::names::{NEXT_LAYER_NAMES, TensorName, rename};
use crate::{Error, Settings};

/// Unless they are listed, every fourth layer has attention.
const PERIOD: usize = 4;
/// That of the indexer's LayerNorm, which is no setting.
const INDEXER_EPSILON: f32 = 1e-6;

pub(super) const GLM5: Family = Family {
    model_types: &["glm5_next", "glm5_next_text"],
    architecture: "glm5-next",
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256,
            "qk_rope_head_dim": 0, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
            "index_kpool": 16, "index_kpool_always_select_tail": true, "index_topk_freq": 1,
            "index_skip_topk_offset": 2, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
            "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "scoring_func": "sigmoid",
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "swiglu_limit": 10,
        })
    },
    fixed: || {
        json!({
            "hidden_act": "silu", "qk_rope_head_dim": 0, "mla_use_nope": true, "mhc": true, "scoring_func": "sigmoid",
            "topk_method": "noaux_tc", "index_kpool_compress": true,
        })
    },
    harmless: &["indexer_rope_interleave", "index_share_for_mtp_iteration", "num_mtp_layers"],
    rewrite,
    settings,
    names: &[NAMES, sinkhorn::NAMES, kda::NAMES, latent::NAMES, experts::NAMES, NEXT_LAYER_NAMES],
    has_rope: false,
    ..QWEN2
};

const NAMES: &[TensorName] = &[
    rename("self_attn.indexer.wq_b", "indexer.attn_q_b", Same),
    rename("self_attn.indexer.wk", "indexer.attn_k", Same),
    rename("self_attn.indexer.k_norm", "indexer.k_norm", Same),
    rename("self_attn.indexer.weights_proj", "indexer.proj", Same),
    rename("self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate", Widened),
    rename("self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape", Same),
];

fn rewrite(fields: &mut Fields) -> Result<(), Error> {
    // It counts the values that RoPE turns, and transformers overwrites it.
    fields.map.remove("head_dim");
    rename_indexed_layers(fields)
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    experts::settings(config, settings)?;
    sinkhorn::settings(config, settings)?;
    kda::settings(config, settings)?;
    latent::settings(config, settings)?;
    let mut recurrent = layers_of_kind(config, "linear_attention", PERIOD)?;
    recurrent.resize(config.layers + config.mtp_layers, false);
    let kv_heads: Vec<i32> = recurrent.iter().map(|&recurrent| i32::from(!recurrent)).collect();
    config.set(settings, "attention.head_count_kv", kv_heads);
    config.set(settings, "attention.layer_norm_epsilon", INDEXER_EPSILON);
    config.set_count(settings, "attention.indexer.kpool", &["index_kpool"])?;
    let keeps_tail: bool = fields.required("index_kpool_always_select_tail")?;
    config.set(settings, "attention.indexer.kpool_select_tail", keeps_tail);
    config.set(settings, "attention.indexer.types", own_indexers(config)?);
    Ok(())
}

/// Whether each layer has an indexer of its own, and does not read what an earlier layer chose.
fn own_indexers(config: &Config) -> Result<Vec<bool>, Error> {
    let fields = &config.fields;
    let pattern = fields.optional::<Json>("index_topk_pattern")?;
    let name = if fields.has("indexer_types") { "indexer_types" } else { "index_topk_pattern" };
    let kinds: Vec<String> = match pattern {
        Some(Json::String(letters)) if !fields.has("indexer_types") => letters.chars().map(String::from).collect(),
        _ if fields.has(name) => fields.required(name)?,
        _ => {
            let period = fields.required::<usize>("index_topk_freq")?.max(1);
            let offset: usize = fields.required("index_skip_topk_offset")?;
            return Ok((1..=config.layers)
                .map(|number| number.saturating_sub(offset).is_multiple_of(period))
                .collect());
        }
    };
    if kinds.len() < config.layers {
        return Err(fields.wrong(name, format!("it has {} of {} layers", kinds.len(), config.layers)));
    }
    let is_own = |kind: &String| match kind.as_str() {
        "full" | "F" => Ok(true),
        "shared" | "S" => Ok(false),
        other => Err(fields.wrong(name, format!("{other:?} is neither full nor shared"))),
    };
    kinds[..config.layers].iter().map(is_own).collect()
}
