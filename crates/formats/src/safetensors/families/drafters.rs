//! EAGLE-3 and DFlash: drafters that take the states of several of a target model's layers.

use std::borrow::Cow;

use serde_json::{Value as Json, json};

use super::{Family, LLAMA, QWEN3, layers_of_kind, set_window};
use crate::disk::Shard;
use crate::model_file::read_f32;
use crate::safetensors::config::Config;
use crate::safetensors::fields::Fields;
use crate::safetensors::header::Entry;
use crate::safetensors::names::Transform::Same;
use crate::safetensors::names::{TensorName, rename};
use crate::tensor::TOKEN_MAP;
use crate::{Error, Settings, Tensor};

const LAYER_IDS: &str = "eagle_aux_hidden_state_layer_ids";
/// Stands for `is_causal`, which here speaks only of the tokens of a block.
const CAUSAL_BLOCK: &str = "causal";

const EAGLE3: Family = Family {
    model_types: &["eagle3"],
    architecture: "eagle3",
    fixed: || {
        json!({
            "hidden_act": "silu", "use_sliding_window": false, "use_aux_hidden_state": true, "use_last_layernorm": true,
            "use_input_layernorm_in_first_layer": true, "parallel_draft_step": 1, "parallel_drafting": false,
        })
    },
    harmless: &[
        "embed_requires_grad",
        "has_lm_head",
        "next_layer_regular",
        "num_aux_hidden_states",
        "parallel_draft_heads_num_layers",
        "sliding_window",
    ],
    rewrite: rewrite_eagle3,
    settings: eagle3,
    names: &[EAGLE3_NAMES],
    gather: number_tokens,
    plain_name: |stored| {
        stored.strip_prefix("midlayer.").map_or(Cow::from(stored), |it| format!("layers.0.{it}").into())
    },
    borrows_tables: true,
    ..LLAMA
};

const DFLASH: Family = Family {
    model_types: &["dflash"],
    architecture: "dflash",
    defaults: || json!({"head_dim": 128, "block_size": 16}),
    fixed: || json!({"hidden_act": "silu", "sample_from_anchor": false, "rope_is_neox_style": true}),
    rewrite: rewrite_dflash,
    settings: dflash,
    names: &[DFLASH_NAMES],
    gather: number_tokens,
    partial_rope: true,
    borrows_tables: true,
    ..QWEN3
};

const MUSE_GLIMMER_ASSISTANT: Family = Family {
    model_types: &["muse_glimmer_assistant"],
    defaults: || {
        json!({
            "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 2048, "block_size": 16,
            "mask_token_id": 201_818, "target_layer_ids": [1, 13, 25, 37, 49], "use_swa": true, "vocab_size": 0,
        })
    },
    ..DFLASH
};

const EAGLE3_NAMES: &[TensorName] = &[
    rename("fc", "fc", Same),
    rename("input_norm", "enc.output_norm", Same),
    rename("hidden_norm", "attn_norm_2", Same),
    rename(TOKEN_MAP, TOKEN_MAP, Same),
];

const DFLASH_NAMES: &[TensorName] = &[
    rename("fc", "fc", Same),
    rename("encoder.fc", "fc", Same),
    rename("hidden_norm", "enc.output_norm", Same),
    rename("encoder.output_norm_enc", "enc.output_norm", Same),
    rename(TOKEN_MAP, TOKEN_MAP, Same),
    rename("attention_conv.base_kernel", "attn_conv_base", Same),
    rename("attention_conv.kernel_projection", "attn_conv_proj", Same),
    rename("mlp_conv.base_kernel", "ffn_conv_base", Same),
    rename("mlp_conv.kernel_projection", "ffn_conv_proj", Same),
    rename("candidate_selector.predecessor_codebook", "selector_predecessor", Same),
    rename("candidate_selector.successor_codebook", "selector_successor", Same),
    rename("candidate_selector.hidden_projection", "selector_hidden", Same),
];

/// The family of a `config.json`, if it is one of these drafters'. Their `model_type` is that of their kind of layer.
pub(in crate::safetensors) fn drafter_family(fields: &Fields) -> Result<Option<&'static Family>, Error> {
    let text = |name: &str| fields.map.get(name).map(|value| value.to_string().to_lowercase()).unwrap_or_default();
    let class = text("architectures");
    let speculator = text("speculators_model_type");
    let refuse = |what: &str| {
        let cause = format!("this is {what}, which outcore does not support");
        Err(Error::refused(&fields.path, cause, "use a drafter of another kind, such as EAGLE-3 or DFlash"))
    };
    if class.contains("dspark") {
        refuse("a DSpark drafter")
    } else if speculator.contains("eagle3") || class.contains("eagle3") {
        Ok(Some(&EAGLE3))
    } else if !speculator.is_empty() {
        refuse(&format!("a drafter of the speculators library's kind {speculator}"))
    } else if class.contains("dflash") || fields.has("dflash_config") {
        Ok(Some(&DFLASH))
    } else if text("model_type").contains(MUSE_GLIMMER_ASSISTANT.model_types[0]) {
        Ok(Some(&MUSE_GLIMMER_ASSISTANT))
    } else {
        Ok(fields.has("draft_vocab_size").then_some(&EAGLE3))
    }
}

/// Moves the fields of an object among the others.
fn flatten(fields: &mut Fields, name: &str) -> Result<(), Error> {
    let inner = fields.object(name)?;
    fields.map.extend(inner.map.into_iter().filter(|(_, value)| !value.is_null()));
    Ok(())
}

fn rewrite_eagle3(fields: &mut Fields) -> Result<(), Error> {
    let nested: Option<Vec<u16>> = fields.object("eagle_config")?.optional(LAYER_IDS)?;
    flatten(fields, "transformer_layer_config")?;
    flatten(fields, "eagle_config")?;
    // Some trainers name the layers whose results they took, and others those whose inputs. As in SGLang, the first tells.
    if let Some(ids) = nested.filter(|ids| ids.first() == Some(&1)) {
        fields.map.insert(LAYER_IDS.into(), ids.into_iter().map(|id| u32::from(id) + 1).collect());
    }
    Ok(())
}

fn eagle3(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    if let Some(ids) = fields.optional::<Vec<i32>>(LAYER_IDS)?.filter(|ids| !ids.is_empty()) {
        config.set(settings, "target_layers", ids);
    }
    if let Some(width) = fields.optional::<u32>("target_hidden_size")? {
        config.set(settings, "target_hidden_size", width);
    }
    for name in ["norm_before_residual", "norm_before_fc"] {
        config.set(settings, name, fields.optional::<bool>(name)?.unwrap_or(false));
    }
    Ok(())
}

fn rewrite_dflash(fields: &mut Fields) -> Result<(), Error> {
    flatten(fields, "dflash_config")?;
    if let Some(is_causal) = fields.map.remove("is_causal").filter(|value| !value.is_null()) {
        fields.map.insert(CAUSAL_BLOCK.into(), is_causal);
    }
    if fields.path.with_file_name("mask_embedding.pt").exists() {
        let cause = "the mask token's embedding is in mask_embedding.pt, which outcore does not read";
        return Err(Error::refused(&fields.path, cause, "use a GGUF file of this drafter"));
    }
    Ok(())
}

fn dflash(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    if fields.required::<u32>("vocab_size")? == 0 {
        settings.remove("dflash.vocab_size");
    }
    settings.insert("tokenizer.ggml.mask_token_id", fields.required::<u32>("mask_token_id")?);
    // These name the layers whose results it takes, and GGUF those whose inputs.
    let ids: Vec<u16> = fields.required("target_layer_ids")?;
    config.set(settings, "target_layers", Vec::from_iter(ids.into_iter().map(|id| i32::from(id) + 1)));
    for name in ["block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"] {
        fields.optional::<u32>(name)?.into_iter().for_each(|count| config.set(settings, name, count));
    }
    if let Some(layers) = fields.optional::<u32>("num_target_layers")? {
        config.set(settings, "target_block_count", layers);
    }
    for (key, name) in [
        ("embedding_scale", "input_embedding_scale"),
        ("logit_scale", "output_multiplier"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ] {
        fields.optional::<f32>(name)?.into_iter().for_each(|factor| config.set(settings, key, factor));
    }
    dflash_masks(config, settings)
}

fn dflash_masks(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    let all_slide = fields.optional("use_swa")?.unwrap_or(false);
    let sliding = match fields.has("layer_types") {
        true => layers_of_kind(config, "sliding_attention", 1)?,
        false => vec![all_slide; config.layers],
    };
    let is_causal: Option<bool> = fields.optional(CAUSAL_BLOCK)?;
    is_causal.into_iter().for_each(|is_causal| config.set(settings, "attention.causal", is_causal));
    if fields.optional("use_sliding_window")?.unwrap_or(true) && sliding.contains(&true) {
        fields.expect("swa_window_size", fields.map.get("sliding_window").cloned().unwrap_or(Json::Null))?;
        set_window(config, settings, sliding, None)?;
        // In its authors' code a layer with a window is causal unless the settings say. llama.cpp's converter drops that.
        if is_causal.is_none() && !all_slide {
            config.set(settings, "attention.causal_swa", true);
        }
    }
    Ok(())
}

/// A folder has how far each of the drafter's tokens is from the target's, and GGUF has the target's ids.
#[expect(clippy::ptr_arg, reason = "every family rewrites its entries through this signature")]
fn number_tokens(config: &Config, shards: &[Shard], entries: &mut Vec<Entry>, _: &mut Settings) -> Result<(), Error> {
    let Some(entry) = entries.iter_mut().find(|entry| entry.name == TOKEN_MAP) else { return Ok(()) };
    let stored = entry.tensor(TOKEN_MAP.into()).filter(|_| entry.shape.len() == 1);
    let stored = stored.ok_or_else(|| entry.misshapen(&config.fields.path))?;
    let mut ids = vec![0.0; stored.columns];
    read_f32(shards, &stored, 0..1, &mut ids)?;
    ids.iter_mut().enumerate().for_each(|(index, id)| *id += index as f32);
    let Tensor { kind, source, .. } = Tensor::of_floats(stored.name, ids.len(), &ids);
    entry.kind = kind;
    entry.source = source;
    Ok(())
}
