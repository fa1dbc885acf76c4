//! Nemotron-H and Nemotron 3: layers of one block each, which is Mamba-2, attention, a dense network or experts.

use std::borrow::Cow;

use serde_json::{Value as Json, json};

use super::{Family, LLAMA, experts};
use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::fields::Fields;
use crate::safetensors::names::Transform::{Column, Decay, Kernel, Rotated, RowForEachKeyHead, Same};
use crate::safetensors::names::{TensorName, numbered, rename};
use crate::{Error, Settings};

/// As llama.cpp's converter does, this gives models without experts the same architecture.
pub(super) const NEMOTRON_H: Family = Family {
    model_types: &["nemotron_h"],
    architecture: "nemotron_h_moe",
    defaults,
    fixed: || json!({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}),
    // transformers reads none of these, but for the switches of biases, which the tensors tell.
    harmless: &[
        "rope_theta",
        "rope_parameters",
        "partial_rotary_factor",
        "norm_eps",
        "rescale_prenorm_residual",
        "residual_in_fp32",
        "use_mamba_kernels",
        "moe_shared_expert_overlap",
        "num_hidden_layers",
        "mamba_proj_bias",
        "use_bias",
        "use_conv_bias",
        "mamba_conv_bias",
    ],
    layer_count: |fields| Ok(blocks(fields)?.len()),
    settings,
    plain_name,
    names: &[NAMES, experts::NAMES],
    has_rope: false,
    ..LLAMA
};

const NAMES: &[TensorName] = &[
    rename("embeddings", "token_embd", Same),
    rename("norm_f", "output_norm", Same),
    rename("post_attention_layernorm", "post_attention_norm", Same),
    rename("in_proj", "ssm_in", Same),
    rename("conv1d", "ssm_conv1d", Kernel(&Same)),
    rename("dt_bias", "ssm_dt.bias", Same),
    rename("A_log", "ssm_a", Decay(&Column)),
    rename("D", "ssm_d", Column),
    rename("gated_norm", "ssm_norm", RowForEachKeyHead),
    rename("out_proj", "ssm_out", Same),
    rename("q_proj", "attn_q", Rotated),
    rename("k_proj", "attn_k", Rotated),
    rename("v_proj", "attn_v", Same),
    rename("o_proj", "attn_output", Same),
    rename("fc1_latent_proj", "ffn_latent_down", Same),
    rename("fc2_latent_proj", "ffn_latent_up", Same),
    rename("eh_proj", "nextn.eh_proj", Same),
    rename("enorm", "nextn.enorm", Same),
    rename("hnorm", "nextn.hnorm", Same),
    rename("final_layernorm", "nextn.shared_head_norm", Same),
];

/// Takes a layer's tensors out of its `mixer`, and joins the two layers of the multi-token block, as GGUF does.
fn plain_name(stored: &str) -> Cow<'_, str> {
    let name = stored.strip_prefix("backbone.").unwrap_or(stored);
    let (layer, norm, rest) = match (numbered(name, "layers."), numbered(name, "mtp.layers.")) {
        (Some((layer, rest)), _) => (format!("layers.{layer}"), "input_layernorm", rest),
        (_, Some((layer, rest))) => {
            (format!("mtp.layers.{}", layer / 2), ["input_layernorm", "post_attention_layernorm"][layer % 2], rest)
        }
        _ => return name.into(),
    };
    match rest {
        "norm.weight" => format!("{layer}.{norm}.weight").into(),
        "mixer.norm.weight" => format!("{layer}.gated_norm.weight").into(),
        _ => format!("{layer}.{}", rest.strip_prefix("mixer.").unwrap_or(rest)).into(),
    }
}

fn defaults() -> Json {
    json!({
        "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 4096, "intermediate_size": 21504,
        "layer_norm_epsilon": 1e-5, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "conv_kernel": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "moe_latent_size": null,
        "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Mamba,
    Attention,
    Dense,
    Experts,
}

fn blocks(fields: &Fields) -> Result<Vec<Block>, Error> {
    let blocks = listed_blocks(fields, "layers_block_type", "hybrid_override_pattern")?;
    blocks.ok_or_else(|| fields.wrong("layers_block_type", "it is missing, and so is hybrid_override_pattern"))
}

/// A list of names wins over a pattern with a letter for each layer.
fn listed_blocks(fields: &Fields, list: &str, pattern: &str) -> Result<Option<Vec<Block>>, Error> {
    let letters = fields.optional::<String>(pattern)?.map(|letters| letters.chars().map(String::from).collect());
    let (field, kinds): (_, Option<Vec<String>>) = match fields.optional(list)? {
        Some(names) => (list, Some(names)),
        None => (pattern, letters),
    };
    let block = |kind: &String| match kind.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Block::Mamba),
        "*" | "attention" | "full_attention" => Ok(Block::Attention),
        "-" | "mlp" => Ok(Block::Dense),
        "E" | "moe" => Ok(Block::Experts),
        _ => {
            let cause = format!("{field} has {kind:?}, and outcore supports Mamba-2, attention, MLPs and experts");
            Err(Error::refused(&fields.path, cause, USE_ANOTHER))
        }
    };
    kinds.map(|kinds| kinds.iter().map(block).collect()).transpose()
}

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    fields.expect("attention_head_dim", json!(config.head_size))?;
    config.set(settings, "rope.scaling.finetuned", false);
    config.set(settings, "attention.layer_norm_epsilon", fields.required::<f32>("layer_norm_epsilon")?);
    settings.remove_prefix(&format!("{}.attention.layer_norm_rms_epsilon", config.family.architecture));
    mamba(config, settings)?;

    let blocks = blocks(fields)?;
    if blocks.contains(&Block::Experts) {
        experts::settings(config, settings)?;
        config.set_count(settings, "expert_shared_feed_forward_length", &["moe_shared_expert_intermediate_size"])?;
        if let Some(width) = fields.optional::<u32>("moe_latent_size")? {
            config.set(settings, "moe_latent_size", width);
        }
    }
    let further = listed_blocks(fields, "mtp_layers_block_type", "mtp_hybrid_override_pattern")?;
    if config.mtp_layers > 0 && further.is_some_and(|blocks| blocks != [Block::Attention, Block::Experts]) {
        let cause = "mtp_layers_block_type is not attention and then experts, which alone outcore supports";
        return Err(Error::refused(&fields.path, cause, USE_ANOTHER));
    }

    // GGUF tells the kinds of layer by giving them no KV heads, no feed-forward width, or neither.
    let kv_heads: i32 = fields.required("num_key_value_heads")?;
    let dense_width: i32 = fields.required("intermediate_size")?;
    let expert_width: i32 = fields.required("moe_intermediate_size")?;
    let sizes = blocks.iter().map(|block| match block {
        Block::Mamba => (0, 0),
        Block::Attention => (kv_heads, 0),
        Block::Dense => (0, dense_width),
        Block::Experts => (0, expert_width),
    });
    let further = std::iter::repeat_n((kv_heads, expert_width), config.mtp_layers);
    let (kv_heads, widths): (Vec<i32>, Vec<i32>) = sizes.chain(further).unzip();
    config.set(settings, "attention.head_count_kv", kv_heads);
    config.set(settings, "feed_forward_length", widths);
    Ok(())
}

fn mamba(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    config.set_count(settings, "ssm.conv_kernel", &["mamba_d_conv", "conv_kernel"])?;
    config.set_count(settings, "ssm.group_count", &["mamba_n_groups", "n_groups"])?;
    config.set_count(settings, "ssm.state_size", &["ssm_state_size"])?;
    let count = |name| config.fields.required::<u16>(name).map(u32::from);
    config.set(settings, "ssm.time_step_rank", count("mamba_num_heads")?);
    config.set(settings, "ssm.inner_size", count("mamba_num_heads")? * count("mamba_head_dim")?);

    // GGUF has no key for a limit. Python and transformers each write infinity in their own way.
    let is_infinite = |most: &Json| most.is_null() || most == "Infinity" || most["__float__"] == "Infinity";
    for name in ["time_step_limit", "mamba_dt_limit"] {
        if let Some((least, most)) = config.fields.optional::<(f32, Json)>(name)?
            && (least > 0.0 || !is_infinite(&most))
        {
            let cause = format!("{name} is from {least} to {most}, and outcore supports only time steps with no limit");
            return Err(Error::refused(&config.fields.path, cause, USE_ANOTHER));
        }
    }
    Ok(())
}
