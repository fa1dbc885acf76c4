//! DeepSeek V2 and V3, and those that have their form: Kimi K2 and GLM-4.7-Flash.

use serde_json::{Value as Json, json};

use super::{Family, QWEN2, experts, latent};
use crate::safetensors::config::Config;
use crate::safetensors::names::NEXT_LAYER_NAMES;
use crate::safetensors::rope;
use crate::{Error, Settings};

pub(super) const V3: Family = Family {
    model_types: &["deepseek_v3", "kimi_k25", "kimi_k2"],
    architecture: "deepseek2",
    defaults: || {
        with_sizes(json!({
            "first_k_dense_replace": 3, "n_shared_experts": 1, "scoring_func": "sigmoid", "n_group": 8, "topk_group": 4,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        }))
    },
    fixed: || json!({"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
    harmless: &["num_mtp_layers"],
    settings,
    names: &[latent::NAMES, experts::NAMES, NEXT_LAYER_NAMES],
    ..QWEN2
};

pub(super) const V2: Family = Family {
    model_types: &["deepseek_v2"],
    defaults: || with_sizes(json!({"first_k_dense_replace": 0, "n_shared_experts": 2, "topk_method": "greedy"})),
    // transformers never normalizes its weights, and DeepSeek's own code would then not scale them.
    fixed: || json!({"hidden_act": "silu", "scoring_func": "softmax", "norm_topk_prob": false, "rope_interleave": true}),
    ..V3
};

pub(super) const GLM4_MOE_LITE: Family = Family {
    model_types: &["glm4_moe_lite"],
    defaults: || {
        with_sizes(json!({
            "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
            "first_k_dense_replace": 1, "n_shared_experts": 1, "scoring_func": "sigmoid", "norm_topk_prob": true,
            "routed_scaling_factor": 1.8,
        }))
    },
    ..V3
};

/// A family's own defaults, over those of DeepSeek's attention. transformers overwrites any `head_dim`.
fn with_sizes(own: Json) -> Json {
    let mut all = json!({
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "head_dim": 64, "rope_interleave": true,
    });
    own.as_object().into_iter().flatten().for_each(|(name, value)| all[name] = value.clone());
    all
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    latent::settings(config, settings)?;
    // llama.cpp's converter drops this.
    if config.fields.optional("rope_interleave")? != Some(true) {
        config.set(settings, "rope.interleaved", false);
    }
    // GGUF has YaRN's tenth in this key.
    if let Some(weight) = rope::parameters(&config.fields)?.optional::<f64>("mscale_all_dim")? {
        config.set(settings, "rope.scaling.yarn_log_multiplier", (0.1 * weight) as f32);
    }
    experts::settings(config, settings)
}
