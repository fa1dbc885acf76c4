//! Muse Glimmer: gated attention, layers without RoPE, and norms on both sides of each block.

use serde_json::{Value as Json, json};

use super::{Family, LLAMA, layers_of_kind, per_layer, set_window};
use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::{PlusOne, Same};
use crate::safetensors::names::{TensorName, rename};
use crate::safetensors::rope;
use crate::{Error, Settings, Tensor};

/// What llama.cpp takes for the norms after the blocks.
const POST_NORM_EPSILON: f32 = 1e-8;

pub(super) const MUSE_GLIMMER: Family = Family {
    model_types: &["muse_glimmer", "muse_glimmer_text"],
    architecture: "muse-glimmer",
    defaults,
    fixed: || json!({"hidden_activation": "silu"}),
    harmless: &["out_hidden_size", "projector_hidden_size", "projector_hidden_act"],
    settings,
    names: &[NAMES],
    tensors: head_norms,
    ..LLAMA
};

const NAMES: &[TensorName] = &[
    rename("input_layernorm", "attn_norm", PlusOne),
    rename("post_attention_layernorm", "post_attention_norm", PlusOne),
    rename("pre_feedforward_layernorm", "ffn_norm", PlusOne),
    rename("post_feedforward_layernorm", "post_ffw_norm", PlusOne),
    rename("self_attn.gate_proj", "attn_gate", Same),
];

fn defaults() -> Json {
    json!({
        "head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "sliding_window": 2048, "qk_scale_factor": 3.87,
        "final_logit_softcapping": 20, "output_multiplier": 0.196_116_135_138_184_04, "post_norm_eps": 1e-8,
    })
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    config.set(settings, "final_logit_softcapping", fields.required::<f32>("final_logit_softcapping")?);
    config.set(settings, "logit_scale", fields.required::<f32>("output_multiplier")?);
    let post_norm_epsilon: f32 = fields.required("post_norm_eps")?;
    if post_norm_epsilon != POST_NORM_EPSILON {
        config.set(settings, "attention.post_norm_rms_epsilon", post_norm_epsilon);
    }

    // Without a list, the last layer and every fourth before it have neither a window nor RoPE.
    let usual: Vec<bool> = (0..config.layers).rev().map(|from_last| !from_last.is_multiple_of(4)).collect();
    let sliding =
        if fields.has("layer_types") { layers_of_kind(config, "sliding_attention", 1)? } else { usual.clone() };
    let base: f64 = rope::parameters(fields)?.optional("rope_theta")?.unwrap_or(10_000.0);
    let bases = per_layer::<f64>(config, "layer_rope_theta")?;
    if let Some(other) = bases.iter().flatten().find(|own| ![0.0, base].contains(own)) {
        return Err(fields.wrong("layer_rope_theta", format!("it has {other}, which is neither 0 nor rope_theta")));
    }
    let rotating = bases.map_or(usual, |bases| bases.iter().map(|&own| own != 0.0).collect());
    if rotating != sliding {
        config.set(settings, "attention.rope_pattern", rotating);
    }
    set_window(config, settings, sliding, None)
}

/// The norms of the heads have no weights of their own. GGUF gives them some, which hold the queries' factor.
fn head_norms(config: &Config) -> Result<Vec<Tensor>, Error> {
    let size = config.head_size as usize;
    let weights = [("q", config.fields.required("qk_scale_factor")?), ("k", 1.0)];
    let of_layer = |layer| {
        weights.map(|(side, weight)| {
            Tensor::of_floats(format!("blk.{layer}.attn_{side}_norm.weight"), size, &vec![weight; size])
        })
    };
    Ok((0..config.layers).flat_map(of_layer).collect())
}
