//! Refuses what a file asks for and no block implements.

use outcore_formats::KeyPatterns;
use outcore_ops::Graph;

use crate::Error;
use crate::source::Source;

pub(crate) const CAUSAL: &str = "attention.causal";

/// Settings that change the result: the key, the values with which it changes nothing, and the feature's name. An
/// architecture's entry in `ARCHITECTURES` lists those that it implements.
const FEATURES: [(&str, &[f32], &str); 11] = [
    ("attention.sliding_window", &[0.0], "sliding-window attention"),
    ("attention.max_alibi_bias", &[0.0], "ALiBi"),
    ("attention.clamp_kqv", &[0.0], "clamped attention inputs"),
    ("attention.temperature_scale", &[0.0], "an attention temperature"),
    ("attn_logit_softcapping", &[0.0], "capped attention scores"),
    ("final_logit_softcapping", &[0.0], "capped logits"),
    ("n_deepstack_layers", &[0.0], "inputs to later layers"),
    ("num_loops", &[0.0, 1.0], "layers that run more than once"),
    ("rope.scaling.alpha", &[0.0, 1.0], "NTK scaling of RoPE"),
    ("rope.scaling.yarn_log_multiplier", &[0.0], "DeepSeek's form of YaRN"),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0], "partial YaRN"),
];

/// Settings of an architecture that change nothing if its graph has no use for them.
const HARMLESS: KeyPatterns = KeyPatterns(concat!(
    // Towers for images and sound, with their tokens and their sections of RoPE.
    "vision.* audio.* mm.* *_token_id rope.dimension_sections rope.section_order rope.mrope_* mrope_sections ",
    // Sizes, for which the tensors' shapes have been checked.
    "*feed_forward_length expert_count expert_used_count attention.head_dim ",
    // Every layer with experts reads these, or has tensors that tell.
    "expert_gating_func expert_weights_scale expert_weights_norm expert_group_count expert_group_used_count
     expert_shared_count leading_dense_block_count ",
    // Details of a feature that is off, or of a kind of layer that the model lacks.
    "attention.sliding_window_pattern full_attention_interval rope.freq_base rope.dimension_count rope.scaling.type
     rope.scaling.factor rope.scaling.original_context_length rope.scaling.yarn_beta_* rope.scaling.yarn_truncate ",
    // Converters write these, and llama.cpp computes the same logits with and without them.
    "attention.layer_norm_epsilon use_parallel_residual tensor_data_layout pooling_type rope.scaling.finetuned
     rope.scaling.yarn_attn_factor split.*",
));

/// Keys outside the architecture's are notes of publishers and their tools, but for these, which transform the weights.
const FOREIGN_FEATURES: KeyPatterns = KeyPatterns("prism.* *hadamard*");

/// Towers for images and sound, and the multi-token blocks that the view leaves in Ollama's form.
const OTHER_PARTS: KeyPatterns = KeyPatterns("v.* a.* mm.* model.vision_tower.* mtp.*");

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
    if implemented.contains(&CAUSAL) { Ok(()) } else { require_flag(model, CAUSAL, "attention in both directions") }
}

/// Refuses `feature`, which a file has when it sets `key` to false.
pub(crate) fn require_flag(model: &Source<'_>, key: &str, feature: &str) -> Result<(), Error> {
    let key = model.key(key);
    match model.file.settings().flag(&key)? {
        Some(false) => Err(Error::Unsupported(format!("{feature} ({key} = false)"))),
        _ => Ok(()),
    }
}

/// Refuses a setting that was not read while `graph` was built, unless it is known to be harmless.
pub(crate) fn check_unread_settings(model: &Source<'_>, graph: &Graph) -> Result<(), Error> {
    let settings = model.file.settings();
    let prefix = format!("{}.", model.architecture);
    let has_windows = graph.attentions().any(|layer| layer.heads.window.is_some());
    for (key, value) in settings.iter().filter(|(key, _)| !model.used.settings.contains(key)) {
        let is_harmless = match (key.strip_prefix(&prefix), key.strip_suffix("_swa")) {
            (None, _) => !FOREIGN_FEATURES.matches(key),
            // This is for the layers with a sliding window, which otherwise have the same as the rest.
            (Some(_), Some(for_the_rest)) => !has_windows || settings.get(for_the_rest) == Some(value),
            (Some(own), None) => HARMLESS.matches(own),
        };
        if !is_harmless {
            return Err(Error::Unsupported(format!("the setting {key} = {value}")));
        }
    }
    Ok(())
}

/// Blocks that predict further tokens, and [`OTHER_PARTS`], take no part in the model's own text.
pub(crate) fn check_tensors(model: &Source<'_>) -> Result<(), Error> {
    let further = model.layer_count()?..model.count("block_count", 1..=usize::MAX)?;
    let further: Vec<String> = further.map(|block| format!("blk.{block}.")).collect();
    let is_apart = |name: &str| OTHER_PARTS.matches(name) || further.iter().any(|start| name.starts_with(start));
    let is_left = |name: &&String| !model.used.tensors.contains(name) && !is_apart(name);
    match model.file.tensors().iter().map(|tensor| &tensor.name).find(is_left) {
        Some(name) => Err(Error::Unsupported(format!("the tensor {name}"))),
        None => Ok(()),
    }
}
