//! The settings and names of experts as DeepSeek has them, which many families have taken over.

use serde_json::json;

use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::{TensorName, rename};
use crate::{Error, Settings};

pub(super) const NAMES: &[TensorName] = &[
    rename("gate.e_score_correction_bias", "exp_probs_b.bias", Same),
    rename("experts.e_score_correction_bias", "exp_probs_b.bias", Same),
    rename("e_score_correction_bias", "exp_probs_b.bias", Same),
    rename("experts.w1", "ffn_gate_exps", Same),
    rename("experts.w3", "ffn_up_exps", Same),
    rename("experts.w2", "ffn_down_exps", Same),
    rename("shared_experts.gate_proj", "ffn_gate_shexp", Same),
    rename("shared_experts.up_proj", "ffn_up_shexp", Same),
    rename("shared_experts.down_proj", "ffn_down_shexp", Same),
    rename("shared_expert.gate_proj", "ffn_gate_shexp", Same),
    rename("shared_expert.up_proj", "ffn_up_shexp", Same),
    rename("shared_expert.down_proj", "ffn_down_shexp", Same),
];

/// Sets the key of each field that is present. So a family's `defaults` must have what transformers assumes, such as
/// its `scoring_func`, and its `fixed` what transformers does whatever the field says.
pub(super) fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    config.set_count(settings, "expert_count", &["n_routed_experts", "num_local_experts", "num_experts"])?;
    config.set_count(settings, "expert_used_count", &["num_experts_per_tok"])?;
    config.set_count(settings, "expert_feed_forward_length", &["moe_intermediate_size", "intermediate_size"])?;
    if let Some(count) = fields.optional::<u32>("n_shared_experts")? {
        config.set(settings, "expert_shared_count", count);
    }
    if let Some(count) = leading_dense_layers(config)? {
        config.set(settings, "leading_dense_block_count", count);
    }
    if let Some(limit) = fields.optional::<f32>("swiglu_limit")? {
        for key in ["swiglu_clamp_exp", "swiglu_clamp_shexp"] {
            config.set(settings, key, vec![limit; config.layers + config.mtp_layers]);
        }
    }
    routing(config, settings)
}

/// After these layers, the tensors tell which have experts.
fn leading_dense_layers(config: &Config) -> Result<Option<u32>, Error> {
    config.fields.expect("moe_layer_freq", json!(1))?;
    let first_sparse = config.fields.optional("first_k_dense_replace")?;
    let kinds = config.fields.optional::<Vec<String>>("mlp_layer_types")?;
    Ok(kinds.map(|kinds| kinds.iter().take_while(|&kind| kind == "dense").count() as u32).or(first_sparse))
}

fn routing(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    let unknown = |name: &str, value: &str, known: &str| {
        Error::refused(&fields.path, format!("{name} is {value:?}, and outcore supports {known}"), USE_ANOTHER)
    };
    if let Some(name) = fields.optional::<String>("scoring_func")? {
        let id: u32 = match name.as_str() {
            "softmax" => 1,
            "sigmoid" => 2,
            "sqrtsoftplus" => 4,
            other => return Err(unknown("scoring_func", other, "softmax, sigmoid and sqrtsoftplus")),
        };
        config.set(settings, "expert_gating_func", id);
    }
    let has_groups = match fields.optional::<String>("topk_method")?.as_deref() {
        None | Some("noaux_tc" | "group_limited_greedy") => true,
        Some("greedy") => false,
        Some(other) => return Err(unknown("topk_method", other, "greedy, group_limited_greedy and noaux_tc")),
    };
    for (key, name) in [("expert_group_count", "n_group"), ("expert_group_used_count", "topk_group")] {
        if let Some(count) = fields.optional::<u32>(name)? {
            config.set(settings, key, if has_groups { count } else { 1 });
        }
    }
    if let Some(scale) = fields.optional::<f32>("routed_scaling_factor")? {
        config.set(settings, "expert_weights_scale", scale);
    }
    if let Some(normalized) = fields.optional::<bool>("norm_topk_prob")? {
        config.set(settings, "expert_weights_norm", normalized);
    }
    Ok(())
}
