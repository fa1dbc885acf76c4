//! Chat templates for the files that have none, since Ollama writes prompts with Go templates or with code of its own.
//!
//! Each gives the prompts of its publisher's template for text, less any default system prompt.

use super::vocabulary::{has_token, tokens};
use crate::{Error, Settings};

const TEMPLATE: &str = "tokenizer.chat_template";

const GEMMA4: &str = include_str!("gemma4.jinja");
/// Gemma 4 from 12B up is given an empty thought when it is not to reason. E2B and E4B are not.
const GEMMA4_LARGE: &str = concat!("{%- set skips_thought = true -%}\n", include_str!("gemma4.jinja"));

/// A model whose vocabulary lacks its family's marks was trained on other prompts, and gets no template.
pub(super) fn supply(settings: &mut Settings, architecture: &str) -> Result<(), Error> {
    if settings.get(TEMPLATE).is_some() {
        return Ok(());
    }
    let tokens = tokens(settings)?;
    let has = |token| has_token(tokens, token);
    let template = match architecture {
        "gemma3" if has("<start_of_turn>") && !has("<start_function_call>") => include_str!("gemma3.jinja"),
        "gemma4" if has("<|turn>") => match settings.count("gemma4.embedding_length_per_layer_input")? {
            Some(1..) => GEMMA4,
            _ => GEMMA4_LARGE,
        },
        "gpt-oss" if has("<|channel|>") => include_str!("gpt_oss.jinja"),
        "qwen35" | "qwen35moe" if has("<|im_start|>") && has("<think>") => include_str!("qwen35.jinja"),
        "mistral3" if has("[ARGS]") && settings.get("mistral3.attention.temperature_scale").is_some() => {
            include_str!("ministral3.jinja")
        }
        "mistral3" if has("[CALL_ID]") && !has("[THINK]") => include_str!("mistral_small.jinja"),
        _ => return Ok(()),
    };
    settings.insert(TEMPLATE, template);
    Ok(())
}
