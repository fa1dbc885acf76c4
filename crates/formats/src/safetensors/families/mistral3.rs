//! Ministral 3 and Devstral 2, and the wrapper that gives them, or Mistral Small 3, an image tower.

use serde_json::json;

use super::{Family, LLAMA, mistral};
use crate::safetensors::config::{Config, USE_ANOTHER};
use crate::safetensors::rope;
use crate::{Error, Settings};

pub(super) const MISTRAL3: Family = Family {
    model_types: &["mistral3", "ministral3"],
    architecture: "mistral3",
    defaults: || json!({"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}),
    harmless: &["projector_hidden_act", "multimodal_projector_bias"],
    settings,
    rope_fields: &["llama_4_scaling_beta", "max_position_embeddings"],
    ..LLAMA
};

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    // The wrapper's own type is left where its text model names none, and is then Mistral.
    match config.fields.required::<String>("model_type")?.as_str() {
        "ministral3" => {
            let rope = rope::parameters(&config.fields)?;
            config.set(settings, "attention.temperature_scale", rope.required::<f32>("llama_4_scaling_beta")?);
            let period: u32 = rope.required("original_max_position_embeddings")?;
            config.set(settings, "rope.scaling.original_context_length", period);
        }
        "mistral" | "mistral3" if config.fields.map.contains_key("sliding_window") => {}
        "mistral" | "mistral3" => config.set(settings, "attention.sliding_window", 4096),
        other => {
            let cause = format!("the text model is {other:?}, and outcore supports mistral and ministral3 here");
            return Err(Error::refused(&config.fields.path, cause, USE_ANOTHER));
        }
    }
    mistral(config, settings)
}
