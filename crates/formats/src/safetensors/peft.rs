//! A LoRA adapter as PEFT saves it, seen in GGUF's conventions.

use std::path::Path;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::families::FAMILIES;
use super::fields::Fields;
use super::header::{self, Entry};
use super::json_at;
use super::names::{Layout, Transform, is_wanted};
use crate::adapter::{Factors, USE_ITS_BASE, USE_PLAIN, base_tensor, pair_up, unsupported_tensor};
use crate::disk::Shard;
use crate::model_file::all_rows_match;
use crate::{Error, JsonKeys, KeyPatterns, LowRank, ModelFile};

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

const KEYS: JsonKeys = JsonKeys {
    // PEFT names its variants in these ways.
    significant: KeyPatterns(
        "use_* *_config *bias *invocation* modules_to_save trainable_token* layer_replication target_parameters
         enable_lora",
    ),
    // These keys say only how the adapter was trained, or how a library is to run it.
    harmless: KeyPatterns(
        "eva_config runtime_config *train_* *training* *trainer* *checkpoint* *flash* *cache* *unsloth* *liger* *wandb*
         *deepspeed* *fsdp* *optim* *schedul* *data* *log* *bnb* quantization_config *_4bit *_8bit *bf16 *fp16 *_amp",
    ),
};
/// The ways to start an adapter that leave the base's weights alone.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// Opens the adapter. The settings are the last of its files, since the scales come from them.
pub(crate) fn open(folder: &Path, base: &ModelFile) -> Result<(Vec<Shard>, Vec<LowRank>), Error> {
    for name in [CONFIG, WEIGHTS] {
        if !folder.join(name).try_exists().map_err(Error::read(folder))? {
            let way_out = format!("name a folder with {CONFIG} and {WEIGHTS}; for GGUF, name the file itself");
            return Err(Error::refused(folder, format!("this folder has no {name}"), way_out));
        }
    }
    let config = Shard::open(&folder.join(CONFIG))?;
    let fields = Fields::new(&config.path, json_at(&config, 0, config.len())?);
    let is_rslora = fields.optional("use_rslora")? == Some(true);
    check_features(&fields)?;
    let ranks = ByModule::<usize>::read(&fields, "r", "rank_pattern")?;
    let alphas = ByModule::<f64>::read(&fields, "lora_alpha", "alpha_pattern")?;
    let architecture = base.settings().string("general.architecture")?;
    let family = FAMILIES.iter().find(|family| Some(family.architecture) == architecture).ok_or_else(|| {
        Error::refused(folder, "outcore does not know PEFT's names for the model's architecture", "use a GGUF adapter")
    })?;
    let layout = Layout::new(family, base.settings());

    let weights = Shard::open(&folder.join(WEIGHTS))?;
    let stored = header::read(&weights, 0, |name| is_wanted(in_base(name)))?;
    let entries = stored.iter().map(|tensor| tensor.entry(&weights)).collect::<Result<Vec<_>, _>>()?;
    let (copies, entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| copy_of(entry, &layout).is_some());
    for entry in &copies {
        check_copy(&weights, entry, &layout, base)?;
    }
    let named = entries.iter().map(|entry| (in_base(&entry.name), entry));
    let mut matrices = Vec::new();
    for Factors { matrix: module, a, b } in pair_up(&weights.path, named, [".lora_A.weight", ".lora_B.weight"])? {
        let rank = ranks.of(module);
        let targets = layout.targets(module);
        if targets.is_empty() || targets.iter().any(|target| target.expert.is_some()) {
            return Err(unsupported_tensor(&weights.path, &a.name));
        }
        if targets.iter().any(|target| target.transform == Transform::LatentKeys) {
            let cause = format!("it changes {module}, which latent attention cannot adapt as it runs");
            return Err(Error::refused(&weights.path, cause, "merge the adapter into its model first"));
        }
        if a.shape.first() != Some(&rank) {
            return Err(fields.wrong("r", format!("it is {rank} for {module}, whose A has the shape {:?}", a.shape)));
        }
        let scale = (alphas.of(module) / if is_rslora { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        for target in targets {
            let misfit = |entry: &Entry| {
                let cause = format!("the shape {:?} of {} does not fit the model's heads", entry.shape, entry.name);
                Error::refused(&weights.path, cause, USE_ITS_BASE)
            };
            let stored = |entry: &Entry| entry.tensor(entry.name.clone());
            let a = stored(a).and_then(|a| layout.arrange_inputs(target.transform, a)).ok_or_else(|| misfit(a))?;
            let b =
                stored(b).and_then(|b| layout.arrange_outputs(target.transform, b, false)).ok_or_else(|| misfit(b))?;
            matrices.push(LowRank { name: target.name, rank, scale, a, b });
        }
    }
    Ok((vec![weights, config], matrices))
}

fn in_base(name: &str) -> &str {
    name.strip_prefix("base_model.model.").unwrap_or(name)
}

/// PEFT saves the embedding and the output matrix whole when it adapts one of them. Gives the name of the one that
/// `entry` is.
fn copy_of(entry: &Entry, layout: &Layout) -> Option<String> {
    let name = layout.targets(&in_base(&entry.name).replace(".base_layer.", ".")).pop()?.name;
    matches!(&*name, "token_embd.weight" | "output.weight").then_some(name)
}

/// PEFT would load such a copy over the model's own matrix. So the two must be the same, but for the model's rounding.
fn check_copy(weights: &Shard, entry: &Entry, layout: &Layout, base: &ModelFile) -> Result<(), Error> {
    let own = copy_of(entry, layout).and_then(|name| base_tensor(base, &name));
    let Some((own, copy)) = own.zip(entry.tensor(entry.name.clone())) else {
        return Err(unsupported_tensor(&weights.path, &entry.name));
    };
    // A row's error, relative to its size, is several times less than this. The last term is for rows near zero.
    let bits = (8 * own.row_bytes()) as f32 / own.columns as f32;
    let tolerance = (8.0 * (-bits).exp2()).clamp(1.0 / 128.0, 0.6);
    let is_close = |copy: &[f32], own: &[f32]| {
        let error: f32 = copy.iter().zip(own).map(|(copy, own)| (copy - own).powi(2)).sum();
        let size: f32 = copy.iter().map(|value| value.powi(2)).sum();
        error <= tolerance.powi(2) * size + 1e-9 * copy.len() as f32
    };
    if !all_rows_match((std::slice::from_ref(weights), &copy), (base.shards(), own), is_close)? {
        let cause = format!("its {} would replace the model's own, which differs", entry.name);
        let way_out = "use the model that it was trained on, or merge the adapter into its model first";
        return Err(Error::refused(&weights.path, cause, way_out));
    }
    Ok(())
}

fn check_features(fields: &Fields) -> Result<(), Error> {
    let refuse = |name: &str, value: &Json, feature: &str| {
        let cause = format!("{name} is {value}, and outcore does not support {feature}");
        Err(Error::refused(&fields.path, cause, USE_PLAIN))
    };
    if let Some(kind) = fields.optional::<Json>("peft_type")?.filter(|kind| kind != "LORA") {
        return refuse("peft_type", &kind, "this kind of adapter");
    }
    let start = fields.optional::<Json>("init_lora_weights")?;
    if let Some(start) =
        start.filter(|start| start.as_str().is_some_and(|start| !PLAIN_INITIALIZATIONS.contains(&start)))
    {
        return refuse("init_lora_weights", &start, "an adapter that changes its base's weights");
    }
    match fields.unread(KEYS).next() {
        None => Ok(()),
        Some((name @ "use_dora", value)) => refuse(name, value, "DoRA"),
        Some((name, value)) if name.contains("invocation") => refuse(name, value, "activated LoRA"),
        Some((name, value)) => refuse(name, value, "this feature"),
    }
}

/// A number with exceptions: the first expression that matches the last parts of a module's name gives its own.
struct ByModule<T> {
    default: T,
    exceptions: Vec<(Regex, T)>,
}

impl<T: Copy + DeserializeOwned> ByModule<T> {
    fn read(fields: &Fields, default: &str, patterns: &str) -> Result<Self, Error> {
        let table = fields.object(patterns)?;
        let exception = |pattern: &String| {
            let unreadable = |_| fields.wrong(patterns, format!("outcore cannot read the expression {pattern:?}"));
            Ok((Regex::new(&format!(r"(?:^|\.)(?:{pattern})$")).map_err(unreadable)?, table.required(pattern)?))
        };
        Ok(Self {
            default: fields.required(default)?,
            exceptions: table.map.keys().map(exception).collect::<Result<_, Error>>()?,
        })
    }

    fn of(&self, module: &str) -> T {
        self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.default, |&(_, own)| own)
    }
}
