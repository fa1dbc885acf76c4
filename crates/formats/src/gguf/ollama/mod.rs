//! Ollama's converters name some keys and tensors in their own way, and leave out what its engine takes for granted.
//! The view has them as llama.cpp's converter writes them.
//!
//! `quantize` writes the view to a file, so a second translation must change nothing.

mod multi_token;
mod templates;
mod vocabulary;

use crate::selection::Selection;
use crate::{BlockType, Error, KeyPatterns, Settings, Tensor, Value};

/// The type id of MXFP4 in Ollama's first files of gpt-oss, whose blocks have neighbouring codes in each byte.
pub(super) const FIRST_MXFP4: u32 = 4;

const ARCHITECTURE: &str = "general.architecture";

/// Ollama's key and llama.cpp's, after the architecture's name.
const KEYS: [(&str, &str); 6] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// How Ollama's name for a tensor ends, and how llama.cpp's does.
const TENSORS: [(&str, &str); 2] =
    [(".ssm_dt", ".ssm_dt.bias"), (".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")];
const GPT_OSS_TENSORS: [(&str, &str); 4] = [
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_out.bias", ".attn_output.bias"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".ffn_norm.weight", ".post_attention_norm.weight"),
];

/// Keys that only Ollama's files of Gemma 3 have.
const GEMMA3_SIGNS: KeyPatterns = KeyPatterns(
    "gemma3.mm.* gemma3.vision.* gemma3.rope.global.* gemma3.rope.local.* tokenizer.ggml.add_padding_token
     tokenizer.ggml.add_unknown_token",
);
/// The context of the sizes of Gemma 3 whose global layers rotate eight times more slowly.
const GEMMA3_LONG_CONTEXT: usize = 131_072;
/// Gemma 3 does not cap its logits. Ollama's first converter wrote Gemma 2's cap, and its engine ignores that.
const GEMMA2_CAP: Value = Value::F32(30.0);

/// Leaves a file from any other converter as it is.
pub(super) fn translate(settings: &mut Settings, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    let is_ollamas = match settings.string(ARCHITECTURE)? {
        Some("gptoss") => true,
        Some("gemma3") => settings.iter().any(|(key, _)| GEMMA3_SIGNS.matches(key)),
        _ => vocabulary::has_ids_for_scores(settings),
    };
    match settings.string(ARCHITECTURE)? {
        Some("gptoss") => gpt_oss(settings, tensors)?,
        Some("gemma3") if is_ollamas => gemma3(settings)?,
        Some("mistral3") => mistral3(settings),
        Some("qwen3next" | "qwen35" | "qwen35moe") => qwen35(settings, tensors)?,
        _ => {}
    }
    let architecture = architecture(settings)?;
    for (ollama_key, standard_key) in KEYS {
        rename_key(settings, &format!("{architecture}.{ollama_key}"), &format!("{architecture}.{standard_key}"));
    }
    rename_tensors(tensors, &TENSORS);
    if matches!(&*architecture, "qwen3moe" | "gpt-oss")
        && let Some(experts) = tensors.iter().find(|tensor| tensor.name == "blk.0.ffn_down_exps.weight")
    {
        set_default(settings, &format!("{architecture}.expert_feed_forward_length"), experts.columns as u32);
    }
    vocabulary::name_tokenizer(settings, &architecture)?;
    if is_ollamas {
        vocabulary::restore_tokens(settings, &architecture)?;
        templates::supply(settings, &architecture)?;
    }
    Ok(())
}

fn architecture(settings: &Settings) -> Result<String, Error> {
    Ok(settings.string(ARCHITECTURE)?.unwrap_or_default().to_owned())
}

fn rename_architecture(settings: &mut Settings, name: &str) -> Result<(), Error> {
    let prefix = format!("{}.", architecture(settings)?);
    let keys: Vec<String> = settings.iter().filter_map(|(key, _)| Some(key.strip_prefix(&prefix)?.into())).collect();
    for key in keys {
        rename_key(settings, &format!("{prefix}{key}"), &format!("{name}.{key}"));
    }
    settings.insert(ARCHITECTURE, name);
    Ok(())
}

/// A key that contradicts llama.cpp's keeps its name, under which it is refused.
fn rename_key(settings: &mut Settings, from: &str, to: &str) {
    let value = settings.get(from).filter(|&value| settings.get(to).is_none_or(|other| other == value));
    if let Some(value) = value.cloned() {
        settings.remove(from);
        settings.insert(to, value);
    }
}

fn set_default(settings: &mut Settings, key: &str, value: impl Into<Value>) {
    if settings.get(key).is_none() {
        settings.insert(key, value);
    }
}

fn remove_if(settings: &mut Settings, key: &str, value: impl Into<Value>) {
    if settings.get(key) == Some(&value.into()) {
        settings.remove(key);
    }
}

fn rename_tensors(tensors: &mut [Tensor], endings: &[(&str, &str)]) {
    for tensor in tensors {
        let renamed = |(from, to): &(&str, &str)| Some(format!("{}{to}", tensor.name.strip_suffix(from)?));
        if let Some(name) = endings.iter().find_map(renamed) {
            tensor.name = name;
        }
    }
}

fn gemma3(settings: &mut Settings) -> Result<(), Error> {
    const FIRST_CONVERTERS_BASE: &str = "gemma3.rope.global.freq_base";
    if settings.get(FIRST_CONVERTERS_BASE).is_some() {
        remove_if(settings, "gemma3.final_logit_softcapping", GEMMA2_CAP);
    } else {
        set_default(settings, "gemma3.rope.freq_base", 1e6);
    }
    set_default(settings, "gemma3.attention.layer_norm_rms_epsilon", 1e-6);
    set_default(settings, "tokenizer.ggml.add_space_prefix", false);
    if settings.count("gemma3.context_length")? >= Some(GEMMA3_LONG_CONTEXT) {
        set_default(settings, "gemma3.rope.scaling.type", "linear");
        set_default(settings, "gemma3.rope.scaling.factor", 8.0);
    }
    Ok(())
}

/// The converter copies `config.json`'s fields under their own names, and writes "" or 0 for those that it lacks.
fn mistral3(settings: &mut Settings) {
    rename_key(settings, "mistral3.rope.scaling_beta", "mistral3.attention.temperature_scale");
    rename_key(settings, "mistral3.rope.scaling.mscale_all_dim", "mistral3.rope.scaling.yarn_log_multiplier");
    remove_if(settings, "mistral3.rope.scaling.mscale", 1.0);
    remove_if(settings, "mistral3.rope.scaling.type", "");
    remove_if(settings, "mistral3.rope.scaling.type", "default");
    remove_if(settings, "mistral3.attention.key_length", 0);
    remove_if(settings, "mistral3.attention.value_length", 0);
    // These are the image tower's.
    settings.remove("mistral3.image_token_index");
    settings.remove("mistral3.spatial_merge_size");
}

fn gpt_oss(settings: &mut Settings, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    rename_architecture(settings, "gpt-oss")?;
    set_default(settings, "gpt-oss.rope.scaling.type", "yarn");
    rename_tensors(tensors, &GPT_OSS_TENSORS);
    *tensors = std::mem::take(tensors).into_iter().flat_map(separate_gate_and_up).collect();
    Ok(())
}

/// The outputs of gpt-oss's joined experts alternate between gate and up, where llama.cpp's would be two halves.
fn separate_gate_and_up(tensor: Tensor) -> Vec<Tensor> {
    let Some((layer, ending)) = tensor.name.split_once("ffn_gate_up_exps") else { return vec![tensor] };
    let is_bias = ending == ".bias";
    let fits = if is_bias { tensor.columns > 1 && !tensor.kind.is_quantized() } else { tensor.rows > 1 };
    if !fits {
        return vec![tensor];
    }
    let part = |(index, name): (usize, &str)| {
        let selection = Selection::Part { period: 2, part: index..index + 1 };
        let view = if is_bias { tensor.with_columns(selection) } else { tensor.with_rows(selection) };
        Tensor { name: format!("{layer}{name}{}", if is_bias { ".bias" } else { ".weight" }), ..view }
    };
    ["ffn_gate_exps", "ffn_up_exps"].into_iter().enumerate().map(part).collect()
}

fn qwen35(settings: &mut Settings, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    // The converter also calls Qwen3-Next `qwen35moe`, and leaves its value heads in their own order.
    let is_qwen3_next = tensors.iter().any(|tensor| tensor.name.ends_with(".ssm_ba.weight"))
        && tensors.iter().any(|tensor| tensor.name.ends_with(".ssm_dt"));
    if is_qwen3_next && architecture(settings)? == "qwen35moe" {
        rename_architecture(settings, "qwen3next")?;
        settings.insert(vocabulary::PRE_TOKENIZER, "qwen2");
    }
    let architecture = architecture(settings)?;
    list_recurrent_layers(settings, &architecture);
    multi_token::translate(settings, tensors, &architecture)?;
    // As a matrix of F16, the shared expert's gate would round its inputs.
    for gate in tensors.iter_mut().filter(|tensor| tensor.name.ends_with(".ffn_gate_inp_shexp.weight")) {
        if gate.kind == BlockType::F16 {
            *gate = gate.mapped(|value| value);
        }
    }
    Ok(())
}

/// A list of KV heads says which layers are delta nets, by giving them none.
fn list_recurrent_layers(settings: &mut Settings, architecture: &str) {
    let key = format!("{architecture}.attention.head_count_kv");
    let Some(Value::Array(list)) = settings.get(&key) else { return };
    let counts = list.integers().unwrap_or_default();
    let max_count = counts.iter().copied().max().unwrap_or(0);
    if counts.contains(&0) && counts.iter().all(|&count| count == 0 || count == max_count) {
        let recurrent: Vec<bool> = counts.iter().map(|&count| count == 0).collect();
        set_default(settings, &format!("{architecture}.attention.recurrent_layers"), recurrent);
        settings.insert(key, u32::try_from(max_count).unwrap_or(0));
    }
}
