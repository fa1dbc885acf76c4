//! MiniMax M2 and its revisions.

use serde_json::json;

use super::{Family, QWEN2, experts};
use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::rope;
use crate::{Error, Settings};

pub(super) const MINIMAX_M2: Family = Family {
    model_types: &["minimax_m2"],
    architecture: "minimax-m2",
    defaults: || json!({"head_dim": 128, "rope_theta": 5e6, "scoring_func": "sigmoid"}),
    fixed: || {
        json!({
            "hidden_act": "silu", "scoring_func": "sigmoid", "norm_topk_prob": true, "use_routing_bias": true,
            "use_qk_norm": true, "qk_norm_type": "per_layer", "shared_intermediate_size": 0,
            "layernorm_full_attention_beta": 1, "layernorm_linear_attention_beta": 1, "layernorm_mlp_beta": 1,
        })
    },
    // The published weights have neither a multi-token block nor a shared expert.
    harmless: &["use_mtp", "shared_moe_mode"],
    settings,
    names: &[experts::NAMES],
    partial_rope: true,
    ..QWEN2
};

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let kinds: Vec<u32> = config.fields.optional("attn_type_list")?.unwrap_or_default();
    if let Some(kind) = kinds.iter().find(|&&kind| kind != 1) {
        let cause = format!("attn_type_list has {kind}, and outcore supports only 1, which is full attention");
        return Err(Error::refused(&config.fields.path, cause, USE_ANOTHER));
    }
    // The published settings count the values that rotate. In transformers, a share of the head comes first.
    let rotated = config.fields.optional::<u32>("rotary_dim")?;
    if let Some(rotated) = rotated
        && !rope::parameters(&config.fields)?.has("partial_rotary_factor")
    {
        config.set(settings, "rope.dimension_count", rotated.min(config.head_size));
    }
    experts::settings(config, settings)
}
