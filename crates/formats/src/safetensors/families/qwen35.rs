//! Qwen3-Next, Qwen3.5 and later: gated delta nets between layers of attention.

use serde_json::{Value as Json, json};

use super::{EXPERT_WIDTH, EXPERTS, EXPERTS_USED, Family, QWEN3, layers_of_kind};
use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::{ByKeyHead, Decay, Kernel, Same, Tiled, TiledAfterKeys, TiledInputs};
use crate::safetensors::names::{TensorName, rename};
use crate::safetensors::rope;
use crate::{Error, Settings};

pub(super) const DENSE: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text"],
    architecture: "qwen35",
    defaults,
    fixed: || {
        json!({
            "hidden_act": "silu", "attn_output_gate": true, "mlp_only_layers": [], "decoder_sparse_step": 1,
            "norm_topk_prob": true, "use_qk_norm": true, "use_sliding_window": false,
        })
    },
    settings,
    names: &[NAMES],
    offsets_norms: true,
    partial_rope: true,
    ..QWEN3
};

pub(super) const MOE: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    architecture: "qwen35moe",
    counts: &[
        EXPERTS,
        EXPERTS_USED,
        EXPERT_WIDTH,
        ("expert_shared_feed_forward_length", &["shared_expert_intermediate_size"]),
    ],
    ..DENSE
};

/// Its value heads stay in the order of their key heads. Its tensors tell which layers have experts.
pub(super) const NEXT: Family = Family {
    model_types: &["qwen3_next"],
    architecture: "qwen3next",
    fixed: || json!({"hidden_act": "silu", "norm_topk_prob": true, "use_sliding_window": false}),
    harmless: &["sliding_window", "mlp_only_layers", "decoder_sparse_step"],
    settings: |config, settings| delta_nets(config, settings).map(drop),
    names: &[NEXT_NAMES, NAMES],
    ..MOE
};

const NEXT_NAMES: &[TensorName] = &[
    rename("linear_attn.in_proj_qkvz", "attn_qkv", ByKeyHead(0)),
    rename("linear_attn.in_proj_qkvz", "attn_gate", ByKeyHead(1)),
    rename("linear_attn.in_proj_ba", "ssm_ba", Same),
    rename("linear_attn.conv1d", "ssm_conv1d", Kernel(&Same)),
    rename("linear_attn.A_log", "ssm_a", Decay(&Same)),
    rename("linear_attn.dt_bias", "ssm_dt.bias", Same),
    rename("linear_attn.out_proj", "ssm_out", Same),
];

pub(super) const NAMES: &[TensorName] = &[
    rename("post_attention_layernorm", "post_attention_norm", Same),
    rename("linear_attn.in_proj_qkv", "attn_qkv", TiledAfterKeys),
    rename("linear_attn.in_proj_z", "attn_gate", Tiled),
    rename("linear_attn.in_proj_a", "ssm_alpha", Tiled),
    rename("linear_attn.in_proj_b", "ssm_beta", Tiled),
    rename("linear_attn.conv1d", "ssm_conv1d", Kernel(&TiledAfterKeys)),
    rename("linear_attn.A_log", "ssm_a", Decay(&Tiled)),
    rename("linear_attn.dt_bias", "ssm_dt.bias", Tiled),
    rename("linear_attn.norm", "ssm_norm", Same),
    rename("linear_attn.out_proj", "ssm_out", TiledInputs),
    rename("shared_expert.gate_proj", "ffn_gate_shexp", Same),
    rename("shared_expert.up_proj", "ffn_up_shexp", Same),
    rename("shared_expert.down_proj", "ffn_down_shexp", Same),
    rename("shared_expert_gate", "ffn_gate_inp_shexp", Same),
    rename("mtp.fc", "nextn.eh_proj", Same),
    rename("mtp.pre_fc_norm_embedding", "nextn.enorm", Same),
    rename("mtp.pre_fc_norm_hidden", "nextn.hnorm", Same),
    rename("mtp.norm", "nextn.shared_head_norm", Same),
];

fn defaults() -> Json {
    json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    })
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    // Both names of the delta net's activation are in use.
    if config.fields.optional::<String>("output_gate_type")?.as_deref() != Some("silu") {
        config.fields.expect("output_gate_type", json!("swish"))?;
    }
    delta_nets(config, settings)?;
    rope_sections(config, settings)
}

/// How pairs are shared among time, height and width. All three are the same for text, but llama.cpp wants it.
pub(super) fn rope_sections(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let mut sections: Vec<i32> =
        rope::parameters(&config.fields)?.optional("mrope_section")?.unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    config.set(settings, "rope.dimension_sections", sections);
    Ok(())
}

/// Returns whether each layer is one.
pub(super) fn delta_nets(config: &Config, settings: &mut Settings) -> Result<Vec<bool>, Error> {
    let count = |name| config.fields.required::<u16>(name).map(u32::from);
    for (key, name) in [
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("full_attention_interval", "full_attention_interval"),
    ] {
        config.set(settings, key, count(name)?);
    }
    config.set(settings, "ssm.inner_size", count("linear_num_value_heads")? * count("linear_value_head_dim")?);
    let mut recurrent = layers_of_kind(config, "linear_attention", count("full_attention_interval")? as usize)?;
    recurrent.resize(config.layers + config.mtp_layers, false);
    config.set(settings, "attention.recurrent_layers", recurrent.clone());
    Ok(recurrent)
}
