//! Refuses what a file asks for and no block implements.

use std::collections::HashSet;

use crate::Error;
use crate::source::Source;

/// Settings that change the result: the key, the values with which it changes nothing, and the feature's name. An
/// architecture's entry in `ARCHITECTURES` lists those that it implements.
const FEATURES: [(&str, &[f32], &str); 12] = [
    ("attention.sliding_window", &[0.0], "sliding-window attention"),
    ("attention.max_alibi_bias", &[0.0], "ALiBi"),
    ("attention.clamp_kqv", &[0.0], "clamped attention inputs"),
    ("attention.temperature_scale", &[0.0], "an attention temperature"),
    ("attn_logit_softcapping", &[0.0], "capped attention scores"),
    ("final_logit_softcapping", &[0.0], "capped logits"),
    ("expert_shared_count", &[0.0], "shared experts"),
    ("expert_gating_func", &[0.0, 1.0], "routing other than by softmax"),
    ("expert_weights_scale", &[0.0, 1.0], "scaled routing weights"),
    ("rope.scaling.alpha", &[0.0, 1.0], "NTK scaling of RoPE"),
    ("rope.scaling.yarn_log_multiplier", &[0.0], "DeepSeek's form of YaRN"),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0], "partial YaRN"),
];

pub(crate) fn check_settings(model: &Source<'_>, implemented: &[&str]) -> Result<(), Error> {
    let settings = model.file.settings();
    if settings.string("general.type")? == Some("adapter") {
        return Err(Error::Unsupported("the weights of an adapter alone".into()));
    }
    for (key, neutral, feature) in FEATURES.into_iter().filter(|(key, ..)| !implemented.contains(key)) {
        let key = model.key(key);
        if let Some(value) = settings.float(&key)?.filter(|value| !neutral.contains(value)) {
            return Err(Error::Unsupported(format!("{feature} ({key} = {value})")));
        }
    }
    require_flag(model, "attention.causal", "attention in both directions")?;
    require_flag(model, "expert_weights_norm", "routing weights that are not normalized")
}

/// Refuses `feature`, which a file has when it sets `key` to false.
pub(crate) fn require_flag(model: &Source<'_>, key: &str, feature: &str) -> Result<(), Error> {
    let key = model.key(key);
    match model.file.settings().flag(&key)? {
        Some(false) => Err(Error::Unsupported(format!("{feature} ({key} = false)"))),
        _ => Ok(()),
    }
}

/// Towers for images and sound, and blocks that predict further tokens, take no part in the model's own text.
pub(crate) fn check_tensors(model: &Source<'_>, used: &HashSet<String>) -> Result<(), Error> {
    let further = model.layer_count()?..model.count("block_count", 1..=usize::MAX)?;
    let apart: Vec<String> =
        further.map(|block| format!("blk.{block}.")).chain(["v.", "a.", "mm."].map(String::from)).collect();
    let is_left = |name: &&String| !used.contains(*name) && !apart.iter().any(|start| name.starts_with(start));
    match model.file.tensors().iter().map(|tensor| &tensor.name).find(is_left) {
        Some(name) => Err(Error::Unsupported(format!("the tensor {name}"))),
        None => Ok(()),
    }
}
