//! Laguna: gated attention, whose layers differ in their heads and their RoPE.

use serde_json::{Value as Json, json};

use super::{Family, QWEN2, experts, layers_of_kind, per_layer};
use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::rename;
use crate::safetensors::rope;
use crate::{Error, Settings};

const SLIDING: &str = "sliding_attention";
/// GGUF takes the first of so many layers for a global one.
const PERIOD: usize = 4;

pub(super) const LAGUNA: Family = Family {
    model_types: &["laguna"],
    architecture: "laguna",
    defaults,
    fixed: || json!({"hidden_act": "silu", "scoring_func": "sigmoid", "norm_topk_prob": true, "decoder_sparse_step": 1}),
    // The tensors tell.
    harmless: &["mlp_only_layers", "gating_types"],
    counts: &[("expert_shared_feed_forward_length", &["shared_expert_intermediate_size"])],
    settings,
    names: &[&[rename("self_attn.g_proj", "attn_gate", Same)], experts::NAMES],
    partial_rope: true,
    ..QWEN2
};

fn defaults() -> Json {
    json!({
        "head_dim": 128, "sliding_window": 512, "gating": true, "scoring_func": "sigmoid", "norm_topk_prob": true,
        "moe_routed_scaling_factor": 1,
        "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
            SLIDING: {"rope_theta": 1e4},
        },
    })
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    let gating: Json = fields.required("gating")?;
    if ![json!(true), json!("per-head"), json!("per-element")].contains(&gating) {
        let cause = format!("gating is {gating}, and outcore supports true, per-head and per-element");
        return Err(Error::refused(&fields.path, cause, USE_ANOTHER));
    }
    let heads = per_layer::<i32>(config, "num_attention_heads_per_layer")?;
    config.set(
        settings,
        "attention.head_count",
        heads.unwrap_or(vec![fields.required("num_attention_heads")?; config.layers]),
    );
    experts::settings(config, settings)?;
    config.set(settings, "expert_weights_scale", fields.required::<f32>("moe_routed_scaling_factor")?);

    let sliding = layers_of_kind(config, SLIDING, 1)?;
    let local = fields.object("rope_parameters")?.object(SLIDING)?;
    if sliding.contains(&true) {
        config.set(settings, "attention.sliding_window", fields.required::<u32>("sliding_window")?);
        if sliding.iter().enumerate().any(|(layer, &slides)| slides == layer.is_multiple_of(PERIOD)) {
            config.set(settings, "attention.sliding_window_pattern", sliding);
        }
    } else if local.map.is_empty() {
        return Ok(());
    }
    local.expect("rope_type", json!("default"))?;
    config.set(settings, "rope.freq_base_swa", local.required::<f32>("rope_theta")?);
    let share: f64 = local.optional("partial_rotary_factor")?.unwrap_or(1.0);
    config.set(settings, "rope.dimension_count_swa", (f64::from(config.head_size) * share.min(1.0)) as u32);
    local.refuse_unread(rope::KEYS)
}
