//! Ollama's converters name some keys and tensors in their own way, and leave out what its engine takes for granted.
//! The view has them as llama.cpp's converter writes them.

use crate::selection::Selection;
use crate::{Array, Error, KeyPatterns, Settings, Tensor, Value};

const ARCHITECTURE: &str = "general.architecture";
const TOKENIZER: &str = "tokenizer.ggml.model";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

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

/// The pre-tokenizer of a vocabulary that names none.
struct PreTokenizerGuess {
    architectures: KeyPatterns,
    /// A token that tells the family.
    token: &'static str,
    name: &'static str,
}

const PRE_TOKENIZERS: [PreTokenizerGuess; 5] = [
    PreTokenizerGuess { architectures: KeyPatterns("llama"), token: "<|begin_of_text|>", name: "llama-bpe" },
    PreTokenizerGuess { architectures: KeyPatterns("llama"), token: "<|eot_id|>", name: "llama-bpe" },
    PreTokenizerGuess {
        architectures: KeyPatterns("qwen2 qwen3 qwen3moe qwen3next"),
        token: "<|im_start|>",
        name: "qwen2",
    },
    PreTokenizerGuess { architectures: KeyPatterns("qwen35 qwen35moe"), token: "<|im_start|>", name: "qwen35" },
    PreTokenizerGuess { architectures: KeyPatterns("gpt-oss"), token: "<|return|>", name: "gpt-4o" },
];

/// Leaves a file from any other converter as it is.
pub(super) fn translate(settings: &mut Settings, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    match settings.string(ARCHITECTURE)? {
        Some("gptoss") => gpt_oss(settings, tensors),
        Some("qwen3next" | "qwen35" | "qwen35moe") => qwen35(settings)?,
        _ => {}
    }
    let architecture = settings.string(ARCHITECTURE)?.unwrap_or_default().to_owned();
    let is_ollamas_gemma3 = architecture == "gemma3" && settings.iter().any(|(key, _)| GEMMA3_SIGNS.matches(key));
    for (ollama_key, standard_key) in KEYS {
        rename_key(settings, &format!("{architecture}.{ollama_key}"), &format!("{architecture}.{standard_key}"));
    }
    if is_ollamas_gemma3 {
        gemma3(settings)?;
    }
    rename_tensors(tensors, &TENSORS);
    if matches!(&*architecture, "qwen3moe" | "gpt-oss")
        && let Some(experts) = tensors.iter().find(|tensor| tensor.name == "blk.0.ffn_down_exps.weight")
    {
        set_default(settings, &format!("{architecture}.expert_feed_forward_length"), experts.columns as u32);
    }
    vocabulary(settings, &architecture)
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

fn rename_tensors(tensors: &mut [Tensor], endings: &[(&str, &str)]) {
    for tensor in tensors {
        let renamed = |(from, to): &(&str, &str)| Some(format!("{}{to}", tensor.name.strip_suffix(from)?));
        if let Some(name) = endings.iter().find_map(renamed) {
            tensor.name = name;
        }
    }
}

fn gemma3(settings: &mut Settings) -> Result<(), Error> {
    set_default(settings, "gemma3.attention.layer_norm_rms_epsilon", 1e-6);
    set_default(settings, "gemma3.rope.freq_base", 1e6);
    set_default(settings, "tokenizer.ggml.add_space_prefix", false);
    if settings.count("gemma3.context_length")? >= Some(GEMMA3_LONG_CONTEXT) {
        set_default(settings, "gemma3.rope.scaling.type", "linear");
        set_default(settings, "gemma3.rope.scaling.factor", 8.0);
    }
    Ok(())
}

fn gpt_oss(settings: &mut Settings, tensors: &mut Vec<Tensor>) {
    settings.insert(ARCHITECTURE, "gpt-oss");
    let keys: Vec<String> = settings.iter().filter_map(|(key, _)| Some(key.strip_prefix("gptoss.")?.into())).collect();
    for key in keys {
        rename_key(settings, &format!("gptoss.{key}"), &format!("gpt-oss.{key}"));
    }
    set_default(settings, "gpt-oss.rope.scaling.type", "yarn");
    rename_tensors(tensors, &GPT_OSS_TENSORS);
    *tensors = std::mem::take(tensors).into_iter().flat_map(separate_gate_and_up).collect();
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

/// A list of KV heads says which layers are delta nets, by giving them none.
fn qwen35(settings: &mut Settings) -> Result<(), Error> {
    let architecture = settings.string(ARCHITECTURE)?.unwrap_or_default().to_owned();
    let key = format!("{architecture}.attention.head_count_kv");
    let Some(Value::Array(list)) = settings.get(&key) else { return Ok(()) };
    let counts = list.integers().unwrap_or_default();
    let max_count = counts.iter().copied().max().unwrap_or(0);
    if counts.contains(&0) && counts.iter().all(|&count| count == 0 || count == max_count) {
        let recurrent: Vec<bool> = counts.iter().map(|&count| count == 0).collect();
        set_default(settings, &format!("{architecture}.attention.recurrent_layers"), recurrent);
        settings.insert(key, u32::try_from(max_count).unwrap_or(0));
    }
    Ok(())
}

fn vocabulary(settings: &mut Settings, architecture: &str) -> Result<(), Error> {
    let pre_tokenizer = settings.string(PRE_TOKENIZER)?.filter(|name| !matches!(*name, "" | "default"));
    match (settings.string(TOKENIZER)?, pre_tokenizer) {
        (Some("llama" | "gpt2"), Some("gemma4")) => drop(settings.insert(TOKENIZER, "gemma4")),
        (Some("llama"), _) if architecture.starts_with("gemma") && has_ids_for_scores(settings) => {
            settings.insert(TOKENIZER, "gemma4");
        }
        (Some("gpt2"), None) => {
            let tokens = settings.strings("tokenizer.ggml.tokens")?;
            let has = |wanted: &str| tokens.is_some_and(|tokens| tokens.iter().any(|token| token == wanted));
            let known =
                PRE_TOKENIZERS.iter().find(|guess| guess.architectures.matches(architecture) && has(guess.token));
            if let Some(&PreTokenizerGuess { name, .. }) = known {
                settings.insert(PRE_TOKENIZER, name);
            }
        }
        _ => {}
    }
    Ok(())
}

/// Ollama gives such scores to a vocabulary whose order is in its merges.
fn has_ids_for_scores(settings: &Settings) -> bool {
    let Some(Value::Array(Array::F32(scores))) = settings.get("tokenizer.ggml.scores") else { return false };
    scores.starts_with(&[0.0, 1.0, 2.0])
}
