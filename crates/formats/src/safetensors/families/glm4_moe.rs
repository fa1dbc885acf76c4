//! GLM-4.5 to 4.7, and the text model of those that see.

use serde_json::json;

use super::{Family, QWEN2, experts};
use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::{NEXT_LAYER_NAMES, rename};
use crate::safetensors::rope;
use crate::{Error, Settings};

pub(super) const GLM4_MOE: Family = Family {
    model_types: &["glm4_moe", "glm4v_moe", "glm4v_moe_text"],
    architecture: "glm4moe",
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid", "norm_topk_prob": true,
            "n_shared_experts": 1, "first_k_dense_replace": 1,
        })
    },
    fixed: || json!({"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
    // The tensors tell.
    harmless: &["use_qk_norm", "num_mtp_layers"],
    settings,
    names: &[&[rename("post_attention_layernorm", "post_attention_norm", Same)], experts::NAMES, NEXT_LAYER_NAMES],
    partial_rope: true,
    ..QWEN2
};

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    // Text turns alike in all sections of RoPE, but llama.cpp needs them for images.
    if let Some(mut sections) = rope::parameters(&config.fields)?.optional::<Vec<i32>>("mrope_section")? {
        sections.resize(4, 0);
        config.set(settings, "rope.dimension_sections", sections);
    }
    experts::settings(config, settings)
}
