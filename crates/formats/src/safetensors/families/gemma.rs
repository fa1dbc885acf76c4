//! Gemma 3 and 4: norms on both sides of each block, and sliding layers with a RoPE of their own.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{Family, QWEN2, layers_of_kind, set_window};
use crate::safetensors::config::{Config, USE_ANOTHER, check_head_size};
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::{TensorName, rename};
use crate::safetensors::rope;
use crate::{Error, KeyPatterns, Settings};

/// Every sixth layer is global, unless the settings differ.
const PERIOD: usize = 6;
const SLIDING: &str = "sliding_attention";

pub(super) const GEMMA3: Family = Family {
    model_types: &["gemma3", "gemma3_text"],
    architecture: "gemma3",
    defaults: || defaults(json!({"vocab_size": 262_208, "sliding_window": 4096, "query_pre_attn_scalar": 256})),
    fixed: || fixed(json!(false)),
    harmless: &["hidden_act"],
    settings: gemma3,
    names: &[NORMS],
    offsets_norms: true,
    ..QWEN2
};

pub(super) const GEMMA4: Family = Family {
    model_types: &["gemma4", "gemma4_text"],
    architecture: "gemma4",
    defaults: || gemma4_defaults(512, 256),
    fixed: || fixed(json!("vision")),
    // Gemma 4's attention scores are never scaled. The other fields are read only where a switch or a table calls for
    // them.
    harmless: &[
        "hidden_act",
        "query_pre_attn_scalar",
        "sliding_window_pattern",
        "vocab_size_per_layer_input",
        "top_k_experts",
        "attention_k_eq_v",
        "num_global_key_value_heads",
    ],
    counts: &[
        ("attention.shared_kv_layers", &["num_kv_shared_layers"]),
        ("embedding_length_per_layer_input", &["hidden_size_per_layer_input"]),
    ],
    settings: gemma4,
    names: &[NORMS, GEMMA4_NAMES],
    ..QWEN2
};

/// Gemma 4's text model, without per-layer embeddings.
pub(super) const GEMMA4_UNIFIED: Family =
    Family { model_types: &["gemma4_unified", "gemma4_unified_text"], defaults: || gemma4_defaults(1024, 0), ..GEMMA4 };

/// Gemma 4's drafter. Its logits come from its whole output matrix, as in llama.cpp, and not only from the rows that its
/// centroids would choose.
pub(super) const GEMMA4_ASSISTANT: Family = Family {
    model_types: &["gemma4_assistant", "gemma4_unified_assistant"],
    architecture: "gemma4-assistant",
    defaults: || gemma4_defaults(512, 0),
    counts: &[("embedding_length_out", &["backbone_hidden_size"])],
    settings: |config, settings| {
        config.fields.read.note("use_ordered_embeddings");
        for key in ["attention.shared_kv_layers", "nextn_predict_layers"] {
            config.set(settings, key, config.layers as u32);
        }
        gemma4(config, settings)
    },
    names: &[NORMS, GEMMA4_NAMES, ASSISTANT_NAMES],
    unused: KeyPatterns("masked_embedding.*"),
    ..GEMMA4
};

const ASSISTANT_NAMES: &[TensorName] =
    &[rename("pre_projection", "nextn.pre_projection", Same), rename("post_projection", "nextn.post_projection", Same)];

const NORMS: &[TensorName] = &[
    rename("post_attention_layernorm", "post_attention_norm", Same),
    rename("pre_feedforward_layernorm", "ffn_norm", Same),
    rename("post_feedforward_layernorm", "post_ffw_norm", Same),
];

const GEMMA4_NAMES: &[TensorName] = &[
    rename("embed_tokens_per_layer", "per_layer_token_embd", Same),
    rename("per_layer_model_projection", "per_layer_model_proj", Same),
    rename("per_layer_projection_norm", "per_layer_proj_norm", Same),
    rename("per_layer_input_gate", "inp_gate", Same),
    rename("per_layer_projection", "proj", Same),
    rename("post_per_layer_input_norm", "post_norm", Same),
    rename("layer_scalar", "layer_output_scale", Same),
    rename("pre_feedforward_layernorm_2", "pre_ffw_norm_2", Same),
    rename("post_feedforward_layernorm_1", "post_ffw_norm_1", Same),
    rename("post_feedforward_layernorm_2", "post_ffw_norm_2", Same),
    rename("router.proj", "ffn_gate_inp", Same),
    rename("router.scale", "ffn_gate_inp.scale", Same),
    rename("router.per_expert_scale", "ffn_down_exps.scale", Same),
    rename("experts.gate_up_proj", "ffn_gate_up_exps", Same),
];

/// Adds the defaults that both generations share. Published files do leave these fields out.
fn defaults(mut own: Json) -> Json {
    for (name, count) in [
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("rope_theta", 1_000_000),
        ("rope_local_base_freq", 10_000),
    ] {
        own[name] = json!(count);
    }
    own["tie_word_embeddings"] = json!(true);
    own
}

fn gemma4_defaults(window: u32, per_layer_width: u32) -> Json {
    defaults(json!({
        "vocab_size": 262_144, "sliding_window": window, "hidden_size_per_layer_input": per_layer_width,
        "global_head_dim": 512, "num_kv_shared_layers": 0,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }))
}

/// `causal` is the value with which text attends only backwards.
fn fixed(causal: Json) -> Json {
    json!({
        "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": null,
        "use_bidirectional_attention": causal,
    })
}

fn common(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    if let Some(cap) = config.fields.optional::<f32>("final_logit_softcapping")? {
        config.set(settings, "final_logit_softcapping", cap);
    }
    let rope = config.fields.object("rope_parameters")?.object(SLIDING)?;
    rope.expect("rope_type", json!("default"))?;
    rope.expect("partial_rotary_factor", json!(1))?;
    let base: f32 = rope.optional("rope_theta")?.map_or_else(|| config.fields.required("rope_local_base_freq"), Ok)?;
    config.set(settings, "rope.freq_base_swa", base);
    rope.refuse_unread(rope::KEYS)
}

fn gemma3(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    common(config, settings)?;
    // llama.cpp's converter drops this, and llama.cpp infers it from the number of layers.
    let scalar: f64 = config.fields.required("query_pre_attn_scalar")?;
    config.set(settings, "attention.scale", scalar.sqrt().recip() as f32);
    let sliding = layers_of_kind(config, SLIDING, config.fields.optional("sliding_window_pattern")?.unwrap_or(PERIOD))?;
    if sliding.contains(&true) { set_window(config, settings, sliding, Some(PERIOD)) } else { Ok(()) }
}

fn gemma4(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    common(config, settings)?;
    let fields = &config.fields;
    let mut sliding = layers_of_kind(config, SLIDING, PERIOD)?;
    // transformers makes the last layer global, whatever the list says.
    sliding[config.layers - 1] = false;

    let global = global_heads(config, &sliding)?;
    let global_size = check_head_size(fields, global.head_dim.unwrap_or(config.head_size))?;
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        config.set(settings, key, global_size);
        config.set(settings, &format!("{key}_swa"), config.head_size);
    }
    if let Some(global) = global.num_key_value_heads {
        let local: i32 = fields.required("num_key_value_heads")?;
        let counts: Vec<_> = sliding.iter().map(|&slides| if slides { local } else { global }).collect();
        config.set(settings, "attention.head_count_kv", counts);
    }
    if fields.optional("use_double_wide_mlp")? == Some(true) {
        let width: i32 = fields.required("intermediate_size")?;
        let own_keys = config.layers.saturating_sub(fields.required("num_kv_shared_layers")?);
        let mut widths = vec![width; own_keys];
        widths.resize(config.layers, width.saturating_mul(2));
        config.set(settings, "feed_forward_length", widths);
    }
    if fields.optional("enable_moe_block")? == Some(true) {
        config.set_count(settings, "expert_count", &["num_experts"])?;
        config.set_count(settings, "expert_used_count", &["top_k_experts"])?;
        config.set_count(
            settings,
            "expert_feed_forward_length",
            &["moe_intermediate_size", "expert_intermediate_size"],
        )?;
    }
    set_window(config, settings, sliding, None)
}

/// How a layer differs from the model's settings.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<u32>,
    num_key_value_heads: Option<i32>,
}

/// Published files have fields for the global layers, and transformers now saves a table by layer.
fn global_heads(config: &Config, sliding: &[bool]) -> Result<Heads, Error> {
    let fields = &config.fields;
    let Some(table) = fields.optional::<BTreeMap<String, Heads>>("per_layer_config")? else {
        let architecture_count = fields.optional("attention_k_eq_v")? == Some(true);
        let num_key_value_heads = fields.optional("num_global_key_value_heads")?.filter(|_| architecture_count);
        return Ok(Heads { head_dim: fields.optional("global_head_dim")?, num_key_value_heads });
    };
    // The numbers may have zeros before them.
    let table: BTreeMap<_, _> = table.into_iter().map(|(layer, heads)| (layer.parse::<usize>().ok(), heads)).collect();
    let of = |layer: usize| table.get(&Some(layer)).copied().unwrap_or_default();
    let global = of(config.layers - 1);
    match (0..config.layers).find(|&layer| of(layer) != if sliding[layer] { Heads::default() } else { global }) {
        None => Ok(global),
        Some(layer) => {
            let cause = format!("per_layer_config gives layer {layer} other heads than the rest of its kind");
            Err(Error::refused(&fields.path, cause, USE_ANOTHER))
        }
    }
}
