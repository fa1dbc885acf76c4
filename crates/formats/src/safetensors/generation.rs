//! Converts `generation_config.json` to GGUF's keys for sampling.

use std::path::Path;

use serde_json::{Value as Json, json};

use super::fields::Fields;
use super::read_json;
use crate::{Error, JsonKeys, KeyPatterns, Settings, Value};

const FILE: &str = "generation_config.json";
const PREFIX: &str = "general.sampling.";
const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";

/// Each field and its key after [`PREFIX`]. Where two share a key, the later one counts.
const FLOATS: [(&str, &str); 7] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("penalty_repeat", "penalty_repeat"),
    ("presence_penalty", "penalty_present"),
    ("frequency_penalty", "penalty_freq"),
];
const INTEGERS: [&str; 2] = ["top_k", "penalty_last_n"];

const KEYS: JsonKeys = JsonKeys {
    significant: KeyPatterns(
        "*penalty* top_* *_p *cutoff* *suppress* *words* force* *bias* *ngram* *beam* min_* stop* sequence* *sampler*
         dynatemp* dry_* mirostat* xtc_* guidance* watermark* dola* token_healing constraints",
    ),
    // These fields serve beams, drafts, a limit on length that is the caller's here, or a sampler that has a switch of
    // its own.
    harmless: KeyPatterns(
        "length_penalty diversity_penalty max_matching_ngram_size forced_eos_token_id mirostat_tau mirostat_eta
         xtc_threshold",
    ),
};
/// Fields that 1 switches off.
const OFF_AT_ONE: KeyPatterns =
    KeyPatterns("typical_p num_beams num_beam_groups encoder_repetition_penalty guidance_scale");

/// Adds the folder's settings for sampling. `config` holds the fields of `config.json`.
///
/// A setting that outcore lacks gets a key too, under its own name. It is refused when the model's sampling is asked
/// for, so the model can still run with other settings.
pub(super) fn convert(folder: &Path, config: &Fields, settings: &mut Settings) -> Result<(), Error> {
    let path = folder.join(FILE);
    let fields = if path.is_file() { Fields::new(&path, read_json(&path)?) } else { from_model_config(config) };
    let mut set = |key: &str, value: Value| settings.insert(format!("{PREFIX}{key}"), value);
    let mut set_number = |name: &str, key: &str, typed: fn(f64) -> Value| {
        match fields.optional::<Json>(name)? {
            Some(Json::Number(number)) => set(key, typed(number.as_f64().unwrap_or_default())),
            // A value that is kept as text is refused only when the model's sampling is asked for.
            Some(other) => set(key, other.to_string().into()),
            None => None,
        };
        Ok::<_, Error>(())
    };
    FLOATS.into_iter().try_for_each(|(name, key)| set_number(name, key, |number| Value::F32(number as f32)))?;
    INTEGERS.into_iter().try_for_each(|name| set_number(name, name, |number| Value::I32(number as i32)))?;
    if fields.optional("do_sample")? == Some(false) {
        set("temp", Value::F32(0.0));
    }

    let mut suppressed: Vec<i32> = fields.optional("suppress_tokens")?.unwrap_or_default();
    let bad_words: Vec<Vec<i32>> = fields.optional("bad_words_ids")?.unwrap_or_default();
    if bad_words.iter().all(|word| word.len() == 1) {
        suppressed.extend(bad_words.concat());
    } else {
        set("bad_words_ids", json!(bad_words).to_string().into());
    }
    let is_on = |&(name, value): &(&str, &Json)| !(OFF_AT_ONE.matches(name) && value.as_f64() == Some(1.0));
    for (name, value) in fields.unread(KEYS).filter(is_on) {
        set(name, value.as_str().map_or_else(|| value.to_string(), str::to_owned).into());
    }
    if !suppressed.is_empty() {
        settings.insert(SUPPRESSED, suppressed);
    }
    Ok(())
}

/// Without a file of their own, the settings are in `config.json`. Old versions of transformers wrote all of their
/// defaults there too, which say nothing about the model.
fn from_model_config(config: &Fields) -> Fields {
    let defaults = json!({
        "temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "typical_p": 1, "num_beams": 1,
        "no_repeat_ngram_size": 0, "suppress_tokens": null, "begin_suppress_tokens": null, "bad_words_ids": null,
    });
    let differs = |(name, value): &(String, Json)| {
        defaults.get(name).is_some_and(|default| default.is_null() || default.as_f64() != value.as_f64())
    };
    Fields::new(&config.path, config.map.clone().into_iter().filter(differs).collect())
}
