//! What Ollama's converters leave out of a tokenizer's keys, or file in another way.

use super::remove_if;
use crate::token_type::{BYTE, CONTROL, NORMAL, UNUSED, USER_DEFINED};
use crate::{Array, Error, KeyPatterns, Settings, Strings, Value};

pub(super) const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
const TOKENIZER: &str = "tokenizer.ggml.model";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";

/// The pre-tokenizer of a vocabulary that names none.
struct PreTokenizerGuess {
    architectures: KeyPatterns,
    /// A token that tells the family, where the architecture does not.
    token: Option<&'static str>,
    name: &'static str,
}

const PRE_TOKENIZERS: [PreTokenizerGuess; 7] = [
    PreTokenizerGuess { architectures: KeyPatterns("llama"), token: Some("<|begin_of_text|>"), name: "llama-bpe" },
    PreTokenizerGuess { architectures: KeyPatterns("llama"), token: Some("<|eot_id|>"), name: "llama-bpe" },
    PreTokenizerGuess { architectures: KeyPatterns("llama"), token: Some("[TOOL_CALLS]"), name: "tekken" },
    PreTokenizerGuess { architectures: KeyPatterns("mistral3"), token: None, name: "tekken" },
    PreTokenizerGuess {
        architectures: KeyPatterns("qwen2 qwen3 qwen3moe qwen3next"),
        token: Some("<|im_start|>"),
        name: "qwen2",
    },
    PreTokenizerGuess { architectures: KeyPatterns("qwen35 qwen35moe"), token: Some("<|im_start|>"), name: "qwen35" },
    PreTokenizerGuess { architectures: KeyPatterns("gpt-oss"), token: None, name: "gpt-4o" },
];

/// Ollama gives such scores to a vocabulary whose order is in its merges, and no other converter does.
pub(super) fn has_ids_for_scores(settings: &Settings) -> bool {
    let Some(Value::Array(Array::F32(scores))) = settings.get("tokenizer.ggml.scores") else { return false };
    scores.starts_with(&[0.0, 1.0, 2.0])
}

pub(super) fn has_token(tokens: Option<&Strings>, wanted: &str) -> bool {
    tokens.is_some_and(|tokens| tokens.iter().any(|token| token == wanted))
}

pub(super) fn tokens(settings: &Settings) -> Result<Option<&Strings>, Error> {
    settings.strings(TOKENS)
}

pub(super) fn name_tokenizer(settings: &mut Settings, architecture: &str) -> Result<(), Error> {
    let pre_tokenizer = settings.string(PRE_TOKENIZER)?.filter(|name| !matches!(*name, "" | "default"));
    match (settings.string(TOKENIZER)?, pre_tokenizer) {
        (Some("llama" | "gpt2"), Some("gemma4")) => drop(settings.insert(TOKENIZER, "gemma4")),
        (Some("llama"), _) if architecture.starts_with("gemma") && has_ids_for_scores(settings) => {
            settings.insert(TOKENIZER, "gemma4");
        }
        (Some("gpt2"), None) => {
            let tokens = tokens(settings)?;
            let fits = |guess: &&PreTokenizerGuess| {
                guess.architectures.matches(architecture) && guess.token.is_none_or(|token| has_token(tokens, token))
            };
            if let Some(guess) = PRE_TOKENIZERS.iter().find(fits) {
                settings.insert(PRE_TOKENIZER, guess.name);
            }
        }
        _ => {}
    }
    Ok(())
}

/// Gives the tokens of a file from Ollama's converter the types and roles that they have in the model's own tokenizer.
pub(super) fn restore_tokens(settings: &mut Settings, architecture: &str) -> Result<(), Error> {
    // The converter writes false where `tokenizer_config.json` is silent. These families add their BOS in
    // `tokenizer.json`, and their kinds of tokenizer imply it.
    if matches!(architecture, "llama" | "mistral3" | "gemma4") {
        remove_if(settings, "tokenizer.ggml.add_bos_token", false);
    }

    let (Some(tokens), Some(Value::Array(Array::I32(types)))) = (tokens(settings)?, settings.get(TYPES)) else {
        return Ok(());
    };
    if tokens.len() != types.len() {
        return Ok(());
    }
    // SentencePiece puts the symbols that it takes whole, such as `<table>`, before its bytes. The converter files them
    // as normal pieces, which merging may never reach.
    let has_symbols = architecture == "gemma3" && !has_ids_for_scores(settings);
    let symbols = types.iter().position(|&kind| has_symbols && kind == BYTE).unwrap_or(0);
    let mut spellings = Strings::default();
    let mut types = types.clone();
    for (id, (token, kind)) in tokens.iter().zip(&mut types).enumerate() {
        if *kind == NORMAL && id < symbols {
            *kind = USER_DEFINED;
            spellings.push(&token.replace('▁', " "));
            continue;
        }
        spellings.push(token);
        let is_between = |start: &str, end: &str| token.starts_with(start) && token.ends_with(end);
        match *kind {
            // These fill the vocabulary up to the embedding's rows.
            USER_DEFINED if is_between("[PAD", "]") && token != "[PAD]" => *kind = UNUSED,
            USER_DEFINED if is_between("<|", "|>") => *kind = CONTROL,
            _ => {}
        }
    }
    settings.insert(TOKENS, spellings);
    settings.insert(TYPES, types);
    Ok(())
}
