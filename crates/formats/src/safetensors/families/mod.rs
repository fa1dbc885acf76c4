//! What differs among the architectures when they are converted.

mod deepseek2;
mod deepseek4;
mod drafters;
mod experts;
mod gemma;
mod glm4_moe;
mod glm5;
mod gpt_oss;
mod internlm2;
mod kda;
mod laguna;
mod latent;
mod minimax_m2;
mod mistral3;
mod muse_glimmer;
mod nemotron_h;
mod ngram_hash;
mod qwen35;
mod qwen4;
mod sinkhorn;
mod smollm3;

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

pub(super) use self::drafters::drafter_family;
use super::config::{Config, USE_ANOTHER};
use super::fields::Fields;
use super::header::{Entry, Stored};
use super::names::TensorName;
use crate::disk::Shard;
use crate::{Error, KeyPatterns, Settings, Tensor};

/// Joins the stored tensors that are one in GGUF, and takes out those that are settings there.
type Gather = fn(&Config, &[Shard], &mut Vec<Entry>, &mut Settings) -> Result<(), Error>;

/// Keeps and renames the stored tensors that go into a multi-token block's own file, if there is such a block.
type ChooseBlock = fn(Vec<Stored>) -> Option<Vec<Stored>>;

pub(super) struct Family {
    /// The values of `model_type`. A multimodal model's comes before its text model's.
    pub model_types: &'static [&'static str],
    pub architecture: &'static str,
    /// What transformers takes for fields that `config.json` lacks.
    pub defaults: fn() -> Json,
    /// Fields for which GGUF has no key, each with the one value that it stands for.
    pub fixed: fn() -> Json,
    /// Fields that change nothing in this family, although they would in another.
    pub harmless: &'static [&'static str],
    /// Gives fields the one form that the rest reads, where they come in several.
    pub rewrite: fn(&mut Fields) -> Result<(), Error>,
    /// Counts beyond those of all models: GGUF's key, and the names that it has had in `config.json`.
    pub counts: &'static [(&'static str, &'static [&'static str])],
    /// Sets the family's other keys.
    pub settings: fn(&Config, &mut Settings) -> Result<(), Error>,
    /// Names that are the family's own, or that mean something else in others.
    pub names: &'static [&'static [TensorName]],
    /// Makes the tensors that GGUF has in place of fields.
    pub tensors: fn(&Config) -> Result<Vec<Tensor>, Error>,
    /// Parameters of RoPE that `settings` reads, or that change nothing in this family.
    pub rope_fields: &'static [&'static str],
    /// Stored tensors that the view leaves out.
    pub unused: KeyPatterns,
    pub gather: Gather,
    /// Set where GGUF has the multi-token block only in a file of its own.
    pub block_apart: Option<ChooseBlock>,
    /// Whether GGUF interleaves the halves of each head's query and key rows.
    pub interleaves_heads: bool,
    /// Whether the model adds one to its norms' weights, which GGUF has done already.
    pub offsets_norms: bool,
    /// Whether RoPE may rotate only the first part of a head.
    pub partial_rope: bool,
    pub has_rope: bool,
    /// Whether it is a drafter that takes its target's embeddings or output matrix, where it has none.
    pub borrows_tables: bool,
    pub layer_count: fn(&Fields) -> Result<usize, Error>,
    /// Gives a stored name the layers and modules that other families have, before it is looked up in `names`.
    pub plain_name: fn(&str) -> Cow<'_, str>,
}

const EXPERTS: (&str, &[&str]) = ("expert_count", &["num_local_experts", "num_experts"]);
const EXPERTS_USED: (&str, &[&str]) = ("expert_used_count", &["num_experts_per_tok"]);
const EXPERT_WIDTH: (&str, &[&str]) = ("expert_feed_forward_length", &["moe_intermediate_size"]);

const LLAMA: Family = Family {
    model_types: &["llama"],
    architecture: "llama",
    defaults: || json!({}),
    fixed: || json!({"hidden_act": "silu", "use_sliding_window": false}),
    harmless: &[],
    rewrite: |_| Ok(()),
    counts: &[],
    settings: |_, _| Ok(()),
    names: &[],
    tensors: |_| Ok(Vec::new()),
    rope_fields: &[],
    unused: KeyPatterns::NONE,
    gather: |_, _, _, _| Ok(()),
    block_apart: None,
    interleaves_heads: true,
    offsets_norms: false,
    partial_rope: false,
    has_rope: true,
    borrows_tables: false,
    layer_count: |fields| fields.required("num_hidden_layers"),
    plain_name: |stored| stored.into(),
};
const QWEN2: Family = Family {
    model_types: &["qwen2"],
    architecture: "qwen2",
    // Only `use_sliding_window` switches the window on, and nothing switches the biases off.
    harmless: &["sliding_window", "attention_bias"],
    interleaves_heads: false,
    ..LLAMA
};
const QWEN3: Family = Family {
    model_types: &["qwen3"],
    architecture: "qwen3",
    defaults: || json!({"head_dim": 128}),
    fixed: || json!({"hidden_act": "silu", "use_sliding_window": false, "use_qk_norm": true}),
    harmless: &["sliding_window"],
    ..QWEN2
};

/// For a model from GGUF, the first family with its architecture counts.
pub(super) static FAMILIES: [Family; 30] = [
    LLAMA,
    Family { model_types: &["mistral"], defaults: || json!({"sliding_window": 4096}), settings: mistral, ..LLAMA },
    QWEN2,
    QWEN3,
    Family {
        model_types: &["qwen3_moe"],
        architecture: "qwen3moe",
        defaults: || json!({"norm_topk_prob": false}),
        fixed: || {
            json!({
                "hidden_act": "silu", "use_sliding_window": false, "decoder_sparse_step": 1, "mlp_only_layers": [],
                "norm_topk_prob": true, "use_qk_norm": true,
            })
        },
        counts: &[EXPERTS, EXPERTS_USED, EXPERT_WIDTH],
        ..QWEN3
    },
    nemotron_h::NEMOTRON_H,
    qwen35::NEXT,
    qwen35::DENSE,
    qwen35::MOE,
    Family {
        model_types: &["granitemoe"],
        architecture: "granitemoe",
        counts: &[EXPERTS, EXPERTS_USED],
        settings: granite,
        ..LLAMA
    },
    gemma::GEMMA3,
    gemma::GEMMA4,
    gemma::GEMMA4_UNIFIED,
    gemma::GEMMA4_ASSISTANT,
    gpt_oss::GPT_OSS,
    internlm2::INTERNLM2,
    qwen4::FLASH_NEXT,
    qwen4::MOE,
    qwen4::DENSE,
    deepseek4::DEEPSEEK4,
    glm5::GLM5,
    glm4_moe::GLM4_MOE,
    minimax_m2::MINIMAX_M2,
    laguna::LAGUNA,
    muse_glimmer::MUSE_GLIMMER,
    mistral3::MISTRAL3,
    smollm3::SMOLLM3,
    deepseek2::V3,
    deepseek2::V2,
    deepseek2::GLM4_MOE_LITE,
];

/// llama.cpp's converter drops the window, which every layer has.
fn mistral(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    config.fields.expect("layer_types", Json::Null)?;
    if let Some(window) = config.fields.optional::<u32>("sliding_window")? {
        config.set(settings, "attention.sliding_window", window);
    }
    Ok(())
}

fn granite(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    for (key, name) in [
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ] {
        config.set(settings, key, config.fields.optional::<f32>(name)?.unwrap_or(1.0));
    }
    Ok(())
}

/// A list with an entry for each layer.
fn per_layer<T: DeserializeOwned>(config: &Config, name: &str) -> Result<Option<Vec<T>>, Error> {
    match config.fields.optional::<Vec<T>>(name)? {
        Some(list) if list.len() != config.layers => {
            Err(config.fields.wrong(name, format!("it has {} of {} layers", list.len(), config.layers)))
        }
        list => Ok(list),
    }
}

/// Whether each layer is of the kind `other`, and not of full attention. Without a list, all but every `period`th are.
fn layers_of_kind(config: &Config, other: &str, period: usize) -> Result<Vec<bool>, Error> {
    let Some(kinds) = per_layer::<String>(config, "layer_types")? else {
        return Ok(all_but_every(period, config.layers));
    };
    if let Some(kind) = kinds.iter().find(|&kind| kind != other && kind != "full_attention") {
        let cause = format!("layer_types has {kind:?}, and outcore supports {other} and full_attention here");
        return Err(Error::refused(&config.fields.path, cause, USE_ANOTHER));
    }
    Ok(kinds.iter().map(|kind| kind == other).collect())
}

/// For the families whose every layer of attention has an indexer. That kind of layer has had several names.
fn rename_indexed_layers(fields: &mut Fields) -> Result<(), Error> {
    for kind in fields.map.get_mut("layer_types").and_then(Json::as_array_mut).into_iter().flatten() {
        if matches!(kind.as_str(), Some("indexed_attention" | "qwen_sparse_attention" | "deepseek_sparse_attention")) {
            *kind = json!("full_attention");
        }
    }
    Ok(())
}

fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// Sets the window, and the layers that have it, unless they follow the period that GGUF assumes, `default_period`.
fn set_window(
    config: &Config,
    settings: &mut Settings,
    sliding: Vec<bool>,
    default_period: Option<usize>,
) -> Result<(), Error> {
    config.set(settings, "attention.sliding_window", config.fields.required::<u32>("sliding_window")?);
    if default_period.is_none_or(|period| sliding != all_but_every(period, config.layers)) {
        config.set(settings, "attention.sliding_window_pattern", sliding);
    }
    Ok(())
}
