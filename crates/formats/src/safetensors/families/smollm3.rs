//! SmolLM3: Llama, with layers that have no RoPE and may have a window instead.

use serde_json::json;

use super::{Family, LLAMA, all_but_every, layers_of_kind, per_layer, set_window};
use crate::safetensors::config::Config;
use crate::{Error, Settings};

pub(super) const SMOLLM3: Family = Family {
    model_types: &["smollm3"],
    architecture: "smollm3",
    defaults: || json!({"rope_theta": 2e6, "num_key_value_heads": 4, "no_rope_layer_interval": 4, "tie_word_embeddings": true}),
    fixed: || json!({"hidden_act": "silu"}),
    // Only `use_sliding_window` switches the window on.
    harmless: &["sliding_window"],
    settings,
    ..LLAMA
};

fn settings(config: &Config, settings: &mut Settings) -> Result<(), Error> {
    let fields = &config.fields;
    // For all its name, the list has a 1 for each layer with RoPE.
    let rotating: Vec<bool> = match per_layer::<u8>(config, "no_rope_layers")? {
        Some(flags) => flags.iter().map(|&flag| flag != 0).collect(),
        None => all_but_every(fields.required("no_rope_layer_interval")?, config.layers),
    };
    if fields.optional("use_sliding_window")? == Some(true) && fields.has("sliding_window") {
        let sliding = match fields.has("layer_types") {
            true => layers_of_kind(config, "sliding_attention", 1)?,
            false => rotating.iter().map(|rotates| !rotates).collect(),
        };
        set_window(config, settings, sliding, None)?;
    }
    config.set(settings, "attention.rope_pattern", rotating);
    Ok(())
}
