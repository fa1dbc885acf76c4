//! From `config.json` to GGUF's settings.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use super::read_json;
use crate::{Error, Settings, Value};

pub(super) const USE_GGUF: &str = "use a GGUF file of this model, or its original 16-bit safetensors";
pub(super) const USE_ANOTHER: &str = "use a model without this feature";
/// Real heads have up to 512 rows. The limit bounds what is computed from the size alone.
const MAX_HEAD_SIZE: u32 = 4096;

/// What differs among the architectures when they are converted.
pub(super) struct Family {
    model_type: &'static str,
    architecture: &'static str,
    /// Whether GGUF interleaves the halves of each head's query and key rows.
    pub interleaves_heads: bool,
    /// The head size when none is given, if it is not the width over the heads.
    head_size: Option<u32>,
    /// Further counts: GGUF's key, and the names that it has had in `config.json`.
    counts: &'static [(&'static str, &'static [&'static str])],
    /// Factors, which default to 1: GGUF's key, and the name in `config.json`.
    scales: &'static [(&'static str, &'static str)],
    /// Flags that default to false, and that GGUF takes to be true.
    assumed: &'static [&'static str],
}

const EXPERTS: (&str, &[&str]) = ("expert_count", &["num_local_experts", "num_experts"]);
const EXPERTS_USED: (&str, &[&str]) = ("expert_used_count", &["num_experts_per_tok"]);

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "llama",
    interleaves_heads: true,
    head_size: None,
    counts: &[],
    scales: &[],
    assumed: &[],
};

const FAMILIES: [Family; 4] = [
    LLAMA,
    Family { model_type: "qwen3", architecture: "qwen3", interleaves_heads: false, head_size: Some(128), ..LLAMA },
    Family {
        model_type: "qwen3_moe",
        architecture: "qwen3moe",
        interleaves_heads: false,
        counts: &[EXPERTS, EXPERTS_USED, ("expert_feed_forward_length", &["moe_intermediate_size"])],
        assumed: &["norm_topk_prob"],
        ..LLAMA
    },
    Family {
        model_type: "granitemoe",
        architecture: "granitemoe",
        counts: &[EXPERTS, EXPERTS_USED],
        scales: &[
            ("attention.scale", "attention_multiplier"),
            ("embedding_scale", "embedding_multiplier"),
            ("residual_scale", "residual_multiplier"),
            ("logit_scale", "logits_scaling"),
        ],
        ..LLAMA
    },
];

/// A JSON object of `config.json`, in which null is the same as absent.
pub(super) struct Fields {
    pub path: PathBuf,
    pub map: Map<String, Json>,
}

impl Fields {
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let value = self.map.get(name).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|error| self.wrong(name, error))).transpose()
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| self.wrong(name, "it is missing"))
    }

    pub fn wrong(&self, name: &str, why: impl std::fmt::Display) -> Error {
        Error::refused(&self.path, format!("{name} is not usable: {why}"), "correct it, or download the file again")
    }

    /// Refuses a field that is present with another value than the one that outcore implements.
    pub fn expect(&self, name: &str, supported: Json) -> Result<(), Error> {
        let same = |value: &Json| *value == supported || value.as_f64().is_some_and(|n| Some(n) == supported.as_f64());
        match self.optional::<Json>(name)? {
            Some(value) if !same(&value) => {
                let cause = format!("{name} is {value}, and outcore supports only {supported}");
                Err(Error::refused(&self.path, cause, USE_ANOTHER))
            }
            _ => Ok(()),
        }
    }
}

pub(super) struct Config {
    pub fields: Fields,
    pub family: &'static Family,
    pub head_size: u32,
    pub tied: bool,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let fields = Fields { path: path.into(), map: read_json(path)? };
        let model_type: String = fields.required("model_type")?;
        let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
            let known = FAMILIES.map(|family| family.model_type).join(", ");
            let cause = format!("outcore does not run the architecture {model_type:?}");
            return Err(Error::refused(path, cause, format!("use a model whose model_type is among {known}")));
        };
        if let Some(quantization) = fields.optional::<Json>("quantization_config")? {
            let method = quantization["quant_method"].as_str().unwrap_or("an unnamed method");
            let cause = format!("these safetensors are quantized with {method}, which outcore does not read");
            return Err(Error::refused(path, cause, USE_GGUF));
        }
        // GGUF has no keys for these, so this is the last place that can refuse them.
        fields.expect("hidden_act", json!("silu"))?;
        fields.expect("use_sliding_window", json!(false))?;
        fields.expect("decoder_sparse_step", json!(1))?;
        fields.expect("mlp_only_layers", json!([]))?;
        for name in family.assumed {
            if fields.optional(name)? != Some(true) {
                let cause = format!("{name} is false, and outcore supports only true");
                return Err(Error::refused(path, cause, USE_ANOTHER));
            }
        }

        let (width, heads): (u32, u32) = (fields.required("hidden_size")?, fields.required("num_attention_heads")?);
        let head_size = fields.optional("head_dim")?.or(family.head_size).or(width.checked_div(heads)).unwrap_or(0);
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || head_size % 2 != 0 {
            return Err(fields.wrong("the head size", format!("{head_size} is not even, from 2 to {MAX_HEAD_SIZE}")));
        }
        let tied = fields.optional("tie_word_embeddings")?.unwrap_or(false);
        Ok(Self { fields, family, head_size, tied })
    }

    /// Sets one of the keys that begin with the architecture's name.
    pub fn set(&self, settings: &mut Settings, key: &str, value: impl Into<Value>) {
        settings.insert(format!("{}.{key}", self.family.architecture), value);
    }

    /// All settings but RoPE's.
    pub fn settings(&self) -> Result<Settings, Error> {
        const COUNTS: [(&str, &[&str]); 7] = [
            ("vocab_size", &["vocab_size"]),
            ("block_count", &["num_hidden_layers"]),
            ("context_length", &["max_position_embeddings"]),
            ("embedding_length", &["hidden_size"]),
            ("feed_forward_length", &["intermediate_size"]),
            ("attention.head_count", &["num_attention_heads"]),
            ("attention.head_count_kv", &["num_key_value_heads", "num_attention_heads"]),
        ];
        let mut settings = Settings::new();
        settings.insert("general.architecture", self.family.architecture);
        for (key, names) in COUNTS.iter().chain(self.family.counts) {
            let given = names.iter().find(|name| self.fields.map.get(**name).is_some_and(|value| !value.is_null()));
            self.set(&mut settings, key, self.fields.required::<u32>(given.unwrap_or(&names[0]))?);
        }
        for (key, name) in self.family.scales {
            self.set(&mut settings, key, self.fields.optional::<f32>(name)?.unwrap_or(1.0));
        }
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.set(&mut settings, key, self.head_size);
        }
        let epsilon: f32 = self.fields.optional("rms_norm_eps")?.unwrap_or(1e-6);
        self.set(&mut settings, "attention.layer_norm_rms_epsilon", epsilon);
        Ok(settings)
    }
}
