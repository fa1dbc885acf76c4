//! A LoRA adapter as PEFT saves it, seen in GGUF's conventions.

use std::path::Path;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::families::FAMILIES;
use super::fields::Fields;
use super::header::{self, Entry};
use super::json_at;
use super::names::{Layout, is_wanted};
use crate::adapter::{USE_ITS_BASE, USE_PLAIN, pair_up, unsupported_tensor};
use crate::disk::Shard;
use crate::{Error, LowRank, Settings};

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Fields that are read here, or that say only how the adapter was trained or which tensors it has. PEFT gains
/// variants all the time, so any other field must be switched off.
#[rustfmt::skip]
const UNDERSTOOD: [&str; 23] = [
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "task_type",
    "inference_mode", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "megatron_core",
    "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config",
];
/// The ways to start an adapter that leave the base's weights alone.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The settings are the last of the files, since the scales come from them.
pub(crate) fn open(folder: &Path, base: &Settings) -> Result<(Vec<Shard>, Vec<LowRank>), Error> {
    for name in [CONFIG, WEIGHTS] {
        if !folder.join(name).try_exists().map_err(Error::read(folder))? {
            let way_out = format!("name a folder with {CONFIG} and {WEIGHTS}; for GGUF, name the file itself");
            return Err(Error::refused(folder, format!("this folder has no {name}"), way_out));
        }
    }
    let config = Shard::open(&folder.join(CONFIG))?;
    let fields = Fields { path: config.path.clone(), map: json_at(&config, 0, config.len())? };
    check_features(&fields)?;
    let ranks = ByModule::<usize>::read(&fields, "r", "rank_pattern")?;
    let alphas = ByModule::<f64>::read(&fields, "lora_alpha", "alpha_pattern")?;
    let stabilized = fields.optional("use_rslora")? == Some(true);
    let architecture = base.string("general.architecture")?;
    let family = FAMILIES.iter().find(|family| Some(family.architecture) == architecture).ok_or_else(|| {
        Error::refused(folder, "outcore does not know PEFT's names for the model's architecture", "use a GGUF adapter")
    })?;
    let layout = Layout::new(family, base);

    let weights = Shard::open(&folder.join(WEIGHTS))?;
    let entries = header::read(&weights, 0, |name| is_wanted(in_base(name)))?;
    let named = entries.iter().map(|entry| (in_base(&entry.name), entry));
    let mut matrices = Vec::new();
    for (module, [a, b]) in pair_up(&weights.path, named, [".lora_A.weight", ".lora_B.weight"])? {
        let (rank, targets) = (ranks.of(module), layout.targets(module));
        if targets.is_empty() || targets.iter().any(|target| target.expert.is_some()) {
            return Err(unsupported_tensor(&weights.path, &a.name));
        }
        if a.shape.first() != Some(&rank) {
            return Err(fields.wrong("r", format!("it is {rank} for {module}, whose A has the shape {:?}", a.shape)));
        }
        let scale = (alphas.of(module) / if stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        for target in targets {
            let misfit = |entry: &Entry| {
                let cause = format!("the shape {:?} of {} does not fit the model's heads", entry.shape, entry.name);
                Error::refused(&weights.path, cause, USE_ITS_BASE)
            };
            let stored = |entry: &Entry| entry.tensor(entry.name.clone());
            let a = stored(a).and_then(|a| layout.arrange_inputs(target.change, a)).ok_or_else(|| misfit(a))?;
            let b = stored(b).and_then(|b| layout.arrange_outputs(target.change, b, false)).ok_or_else(|| misfit(b))?;
            matrices.push(LowRank { name: target.name, rank, scale, a, b });
        }
    }
    Ok((vec![weights, config], matrices))
}

fn in_base(name: &str) -> &str {
    name.strip_prefix("base_model.model.").unwrap_or(name)
}

fn check_features(fields: &Fields) -> Result<(), Error> {
    let off = [Json::Null, json!(false), json!("none"), json!([]), json!({})];
    let refused = |&(name, value): &(&String, &Json)| match name.as_str() {
        "peft_type" => value != "LORA",
        "init_lora_weights" => value.as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start)),
        name => !UNDERSTOOD.contains(&name) && !off.contains(value),
    };
    match fields.map.iter().filter(refused).min_by_key(|(name, _)| *name != "peft_type") {
        None => Ok(()),
        Some((name, value)) => {
            let feature = match name.as_str() {
                "use_dora" => "DoRA",
                "alora_invocation_tokens" | "invocation_string" => "activated LoRA",
                "init_lora_weights" => "an adapter that changes its base's weights",
                _ => "this feature",
            };
            Err(Error::refused(
                &fields.path,
                format!("{name} is {value}, and outcore does not support {feature}"),
                USE_PLAIN,
            ))
        }
    }
}

/// A number with exceptions: the first expression that matches the last parts of a module's name gives its own.
struct ByModule<T> {
    usual: T,
    exceptions: Vec<(Regex, T)>,
}

impl<T: Copy + DeserializeOwned> ByModule<T> {
    fn read(fields: &Fields, usual: &str, patterns: &str) -> Result<Self, Error> {
        let table = fields.object(patterns)?;
        let exception = |pattern: &String| {
            let unreadable = |_| fields.wrong(patterns, format!("outcore cannot read the expression {pattern:?}"));
            Ok((Regex::new(&format!(r"(?:^|\.)(?:{pattern})$")).map_err(unreadable)?, table.required(pattern)?))
        };
        Ok(Self {
            usual: fields.required(usual)?,
            exceptions: table.map.keys().map(exception).collect::<Result<_, Error>>()?,
        })
    }

    fn of(&self, module: &str) -> T {
        self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |&(_, own)| own)
    }
}
