//! The settings and names of multi-head latent attention.

use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::{LatentKeys, LatentValues, Same};
use crate::safetensors::names::{TensorName, rename};
use crate::{Error, Settings};

pub(super) const NAMES: &[TensorName] = &[
    rename("self_attn.q_a_proj", "attn_q_a", Same),
    rename("self_attn.q_a_layernorm", "attn_q_a_norm", Same),
    rename("self_attn.q_b_proj", "attn_q_b", Same),
    rename("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", Same),
    rename("self_attn.kv_a_layernorm", "attn_kv_a_norm", Same),
    rename("self_attn.kv_b_proj", "attn_k_b", LatentKeys),
    rename("self_attn.kv_b_proj", "attn_v_b", LatentValues),
];

/// GGUF describes the one KV head that is cached, and has keys of their own for the heads that it expands to.
pub(super) fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let count = |name| config.fields.required::<u16>(name).map(u32::from);
    let rank = count("kv_lora_rank")?;
    let rotary = count("qk_rope_head_dim")?;
    let key_size = count("qk_nope_head_dim")? + rotary;
    config.fields.expect("qk_head_dim", key_size.into())?;
    config.fields.expect("num_key_value_heads", count("num_attention_heads")?.into())?;
    for (key, value) in [
        ("attention.head_count_kv", 1),
        ("attention.kv_lora_rank", rank),
        ("attention.key_length", rank + rotary),
        ("attention.value_length", rank),
        ("attention.key_length_mla", key_size),
        ("attention.value_length_mla", count("v_head_dim")?),
        ("rope.dimension_count", rotary),
    ] {
        config.set(settings, key, value);
    }
    if let Some(query_rank) = config.fields.optional::<u32>("q_lora_rank")? {
        config.set(settings, "attention.q_lora_rank", query_rank);
    }
    Ok(())
}
