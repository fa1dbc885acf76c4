//! gpt-oss: experts whose gate and up rows alternate, stored as MXFP4 or else transposed.

use serde_json::json;

use super::{EXPERTS, EXPERTS_USED, Family, QWEN2, layers_of_kind, set_window};
use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::{Alternate, Same, Transposed};
use crate::safetensors::names::{TensorName, rename};
use crate::{Error, Settings};

/// Every second layer is global.
const PERIOD: usize = 2;

pub(super) const GPT_OSS: Family = Family {
    model_types: &["gpt_oss"],
    architecture: "gpt-oss",
    defaults: || json!({"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000}),
    fixed: || json!({"swiglu_limit": 7, "swiglu_alpha": 1.702}),
    // The activation is always its own, and the others repeat fields that are read.
    harmless: &["hidden_act", "experts_per_token", "rope_scaling_factor", "rope_ntk_alpha", "rope_ntk_beta"],
    counts: &[EXPERTS, EXPERTS_USED, ("expert_feed_forward_length", &["intermediate_size"])],
    settings,
    names: &[NAMES],
    ..QWEN2
};

const NAMES: &[TensorName] = &[
    rename("post_attention_layernorm", "post_attention_norm", Same),
    rename("self_attn.sinks", "attn_sinks", Same),
    rename("experts.gate_up_proj", "ffn_gate_exps", Transposed(&Alternate(0))),
    rename("experts.gate_up_proj", "ffn_up_exps", Transposed(&Alternate(1))),
    rename("experts.down_proj", "ffn_down_exps", Transposed(&Same)),
    rename("experts.gate_up_proj_blocks", "ffn_gate_exps", Alternate(0)),
    rename("experts.gate_up_proj_blocks", "ffn_up_exps", Alternate(1)),
    rename("experts.down_proj_blocks", "ffn_down_exps", Same),
    rename("experts.gate_up_proj_bias", "ffn_gate_exps.bias", Alternate(0)),
    rename("experts.gate_up_proj_bias", "ffn_up_exps.bias", Alternate(1)),
    rename("experts.down_proj_bias", "ffn_down_exps.bias", Same),
];

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    // Without either, transformers would supply a YaRN of its own.
    if !config.fields.has("rope_parameters") && !config.fields.has("rope_scaling") {
        return Err(config.fields.wrong("rope_scaling", "it is missing"));
    }
    set_window(config, settings, layers_of_kind(config, "sliding_attention", PERIOD)?, Some(PERIOD))
}
