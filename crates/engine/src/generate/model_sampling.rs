//! The sampling that a model's file asks for, under the keys `general.sampling.*`.

use outcore_formats::{KeyPatterns, Settings, Value};

use super::sampler::Sampling;
use crate::error::Error;
use crate::model::Model;

const PREFIX: &str = "general.sampling.";
/// The steps of [`Sampling`] in their order, each with llama.cpp's names for it.
const STEPS: [KeyPatterns; 5] = [
    KeyPatterns("penalties"),
    KeyPatterns("top_k top-k"),
    KeyPatterns("top_p top-p nucleus"),
    KeyPatterns("min_p min-p"),
    KeyPatterns("temperature temp"),
];
/// llama.cpp's other steps, which do nothing unless a setting of their own switches them on.
const IDLE_STEPS: KeyPatterns = KeyPatterns("dry xtc top_n_sigma top-n-sigma typ*");

impl Model {
    /// The sampling that the model's publisher chose, with [`Sampling::default`] for what the file leaves open. It
    /// comes from a GGUF's `general.sampling` keys, or from a folder's `generation_config.json`.
    ///
    /// A setting that outcore lacks is an error here, and does not keep the model from running with other sampling.
    pub fn sampling(&self) -> Result<Sampling, Error> {
        let (settings, mut sampling) = (self.file.settings(), Sampling::default());
        for (key, value) in settings.iter() {
            if let Some(name) = key.strip_prefix(PREFIX) {
                let refusal = || Error::ModelSampling { setting: format!("{name} = {value}") };
                sampling = apply(sampling, settings, key).filter(|it| it.check().is_ok()).ok_or_else(refusal)?;
            }
        }
        Ok(sampling)
    }
}

/// `sampling` with one of the file's settings, or `None` if it cannot follow that.
fn apply(mut sampling: Sampling, settings: &Settings, key: &str) -> Option<Sampling> {
    let number = || settings.float(key).ok().flatten();
    // llama.cpp's -1 stands for no limit.
    let count = |unlimited| number().map(|count| if count < 0.0 { unlimited } else { count as usize });
    match key.strip_prefix(PREFIX)? {
        "temp" => sampling.temperature = number()?.max(0.0),
        "top_k" => sampling.top_k = count(0)?,
        "top_p" => sampling.top_p = number()?,
        "min_p" => sampling.min_p = number()?,
        "penalty_repeat" => sampling.repeat_penalty = number()?,
        "penalty_present" => sampling.presence_penalty = number()?,
        "penalty_freq" => sampling.frequency_penalty = number()?,
        "penalty_last_n" => sampling.repeat_last_n = count(usize::MAX)?,
        "sequence" if settings.get(key).is_some_and(is_our_order) => {}
        "mirostat" | "xtc_probability" if number()? == 0.0 => {}
        // These belong to the two samplers above, which are off.
        "mirostat_tau" | "mirostat_eta" | "xtc_threshold" => {}
        _ => return None,
    }
    Some(sampling)
}

fn is_our_order(sequence: &Value) -> bool {
    let Value::String(sequence) = sequence else { return false };
    let names: Vec<&str> = sequence.split(';').map(str::trim).filter(|name| !IDLE_STEPS.matches(name)).collect();
    names.len() == STEPS.len() && STEPS.iter().zip(names).all(|(step, name)| step.matches(name))
}
