//! The layers of Kimi delta attention, for the families that have them.

use serde_json::Value as Json;

use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::{Decay, Same, StackedKernel, Third};
use crate::safetensors::names::{TensorName, rename};
use crate::{Error, Settings};

/// The lower bound of a gate that names none.
const DEFAULT_BOUND: f32 = -5.0;

/// The queries, keys, values and output have the names of attention's.
pub(super) const NAMES: &[TensorName] = &[
    rename("self_attn.b_proj", "ssm_beta", Same),
    rename("self_attn.g_a_proj", "ssm_g_a", Same),
    rename("self_attn.g_b_proj", "ssm_g_b", Same),
    rename("self_attn.o_norm", "ssm_norm", Same),
    // As they are published.
    rename("self_attn.q_conv1d", "ssm_conv1d_q", StackedKernel(&Same)),
    rename("self_attn.k_conv1d", "ssm_conv1d_k", StackedKernel(&Same)),
    rename("self_attn.v_conv1d", "ssm_conv1d_v", StackedKernel(&Same)),
    rename("self_attn.f_a_proj", "ssm_f_a", Same),
    rename("self_attn.f_b_proj", "ssm_f_b", Same),
    rename("self_attn.dt_bias", "ssm_dt.bias", Same),
    rename("self_attn.A_log", "ssm_a", Decay(&Same)),
    // As transformers holds them.
    rename("self_attn.conv1d", "ssm_conv1d_q", StackedKernel(&Third(0))),
    rename("self_attn.conv1d", "ssm_conv1d_k", StackedKernel(&Third(1))),
    rename("self_attn.conv1d", "ssm_conv1d_v", StackedKernel(&Third(2))),
    rename("self_attn.forget_gate.f_a_proj", "ssm_f_a", Same),
    rename("self_attn.forget_gate.f_b_proj", "ssm_f_b", Same),
    rename("self_attn.forget_gate.dt_bias", "ssm_dt.bias", Same),
    rename("self_attn.forget_gate.A_log", "ssm_a", Decay(&Same)),
];

/// Published models have these settings in `linear_attn_config`, which wins over transformers' own fields.
pub(super) fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    let nested = fields.object("linear_attn_config")?;
    for (key, published, own, default) in [
        ("kda.head_dim", "head_dim", "linear_head_dim", 128),
        ("ssm.conv_kernel", "short_conv_kernel_size", "linear_conv_kernel_dim", 4),
    ] {
        let count: Option<u32> = nested.optional(published)?.or(fields.optional(own)?);
        config.set(settings, key, count.unwrap_or(default));
    }
    // The tensors tell the number of heads.
    fields.read.note("linear_num_heads");

    // Here null is not the same as absent: it asks for the gate without a bound.
    let own = fields.optional("linear_lower_bound")?;
    let own = if fields.map.contains_key("linear_lower_bound") { own } else { Some(DEFAULT_BOUND) };
    let given = if nested.map.contains_key("gate_lower_bound") { nested.optional("gate_lower_bound")? } else { own };
    let is_safe = fields.map.get("linear_attn_config").is_some_and(Json::is_object)
        && nested.optional("safe_gate")?.unwrap_or(true);
    if let Some(bound) = given.or(is_safe.then_some(DEFAULT_BOUND)) {
        config.set(settings, "kda.gate_lower_bound", bound);
    }
    Ok(())
}
