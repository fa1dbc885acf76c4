//! What GLM-5.3 has taken over from DeepSeek V4: hyper-connections that Sinkhorn's iteration balances, and the sizes of
//! an indexer.

use crate::safetensors::config::Config;
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::{TensorName, rename};
use crate::{Error, Settings};

pub(super) const NAMES: &[TensorName] = &[
    // As they are published.
    rename("hc_attn_fn", "hc_attn_fn", Same),
    rename("hc_attn_base", "hc_attn_base", Same),
    rename("hc_attn_scale", "hc_attn_scale", Same),
    rename("hc_ffn_fn", "hc_ffn_fn", Same),
    rename("hc_ffn_base", "hc_ffn_base", Same),
    rename("hc_ffn_scale", "hc_ffn_scale", Same),
    // As transformers holds them.
    rename("attn_hc.fn", "hc_attn_fn", Same),
    rename("attn_hc.base", "hc_attn_base", Same),
    rename("attn_hc.scale", "hc_attn_scale", Same),
    rename("ffn_hc.fn", "hc_ffn_fn", Same),
    rename("ffn_hc.base", "hc_ffn_base", Same),
    rename("ffn_hc.scale", "hc_ffn_scale", Same),
];

pub(super) fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    for (key, name) in [
        ("hyper_connection.count", "hc_mult"),
        ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
        ("attention.indexer.head_count", "index_n_heads"),
        ("attention.indexer.key_length", "index_head_dim"),
        ("attention.indexer.top_k", "index_topk"),
    ] {
        config.set_count(settings, key, &[name])?;
    }
    config.set(settings, "hyper_connection.epsilon", config.fields.required::<f32>("hc_eps")?);
    Ok(())
}
