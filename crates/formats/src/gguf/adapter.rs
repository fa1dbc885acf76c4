//! A LoRA adapter in GGUF: `NAME.lora_a` and `NAME.lora_b` for each matrix, already in the order of the base's.

use std::path::Path;

use crate::adapter::{Factors, USE_ITS_BASE, USE_PLAIN, pair_up};
use crate::disk::Shard;
use crate::model_file::Contents;
use crate::{Error, KeyPatterns, LowRank, ModelFile};

/// The keys under `adapter.` that are read here, or that only tell a user what the adapter is for.
const KNOWN: KeyPatterns =
    KeyPatterns("adapter.type adapter.lora.alpha adapter.lora.task_name adapter.lora.prompt_prefix");

pub(crate) fn open(path: &Path, base: &ModelFile) -> Result<(Vec<Shard>, Vec<LowRank>), Error> {
    let Contents { shards, settings, tensors } = super::open(path)?;
    if settings.string("general.type")? != Some("adapter") {
        let way_out = "name a GGUF file of a LoRA adapter, or a folder that PEFT saved";
        return Err(Error::refused(path, "this GGUF file is not an adapter", way_out));
    }
    let kind = settings.string("adapter.type")?.unwrap_or_default();
    if kind != "lora" {
        return Err(Error::refused(path, format!("this adapter is of the type {kind:?}, and not LoRA"), USE_PLAIN));
    }
    if settings.get("adapter.alora.invocation_tokens").is_some() {
        return Err(Error::refused(path, "outcore does not support activated LoRA", USE_PLAIN));
    }
    if let Some((key, value)) = settings.iter().find(|(key, _)| key.starts_with("adapter.") && !KNOWN.matches(key)) {
        return Err(Error::refused(path, format!("outcore does not know the setting {key} = {value}"), USE_PLAIN));
    }
    let own = settings.string("general.architecture")?.unwrap_or_default();
    let wanted = base.settings().string("general.architecture")?.unwrap_or_default();
    if own != wanted {
        let cause = format!("this adapter is for the architecture {own:?}, and the model's is {wanted:?}");
        return Err(Error::refused(path, cause, USE_ITS_BASE));
    }
    // llama.cpp takes an alpha of 0 for none.
    let alpha = settings.float("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);
    let named = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor));
    let matrices =
        pair_up(path, named, [".lora_a", ".lora_b"])?.into_iter().map(|Factors { matrix: name, a, b }| LowRank {
            name: name.into(),
            rank: a.rows,
            scale: alpha.map_or(1.0, |alpha| alpha / a.rows as f32),
            a: a.clone(),
            b: b.clone(),
        });
    Ok((shards, matrices.collect()))
}
