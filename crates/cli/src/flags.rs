//! The flags that several commands share.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use outcore::{Bytes, Devices, Draft, Features, Isa, KvType, Model, Numerics, Options, Sampling};

use crate::downloads;
use crate::terminal::usage;

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file or its first shard, a folder of safetensors, or a Hugging Face name (owner/repo, owner/repo:Q4_K_M)
    model: PathBuf,
}

impl ModelArg {
    pub fn open(&self) -> Result<Model> {
        open_model(&self.model)
    }

    /// As [`Self::open`], but a model that these flags' budgets cannot hold is not downloaded.
    pub fn open_within(&self, plan: &PlanFlags) -> Result<Model> {
        Ok(Model::open(&downloads::locate_within(&self.model, plan.options()?)?)?)
    }

    /// As [`Self::open_within`], but a download has the model's drafter too, if these flags would use it.
    pub fn open_for_drafts(&self, plan: &PlanFlags, draft: &DraftFlags) -> Result<Model> {
        if draft.draft != Draft::Auto || draft.model_draft.is_some() || draft.draft_max == 0 {
            return self.open_within(plan);
        }
        Ok(Model::open(&downloads::locate_with_drafter(&self.model, plan.options()?)?)?)
    }

    /// For people and clients: a Hugging Face name as it is, and a file's without its folder.
    pub fn name(&self) -> String {
        let path = std::path::absolute(&self.model).unwrap_or_default();
        let name = path.file_name().filter(|_| path.exists()).unwrap_or(self.model.as_os_str()).to_string_lossy();
        name.trim_end_matches(".gguf").into()
    }
}

pub fn open_model(name: &Path) -> Result<Model> {
    Ok(Model::open(&downloads::locate(name)?)?)
}

#[derive(clap::Args)]
pub struct CacheDir {
    /// Where context and the machine's measured rates are kept [default: outcore in the user's cache folder]
    #[arg(long, value_name = "DIR", help_heading = "Device and memory")]
    cache_dir: Option<PathBuf>,
}

impl CacheDir {
    pub fn path(&self) -> Option<PathBuf> {
        self.cache_dir.clone().or_else(outcore_system::cache_folder)
    }
}

/// Which kernels run, and on how many threads.
#[derive(clap::Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelFlags {
    /// CPU threads [default: as many as measure fastest]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The CPU's kernels: scalar, avx2, avx512, neon or neon-dotprod [default: the best that it runs]
    #[arg(long, value_name = "ISA", value_parser = isa)]
    cpu_isa: Option<Isa>,
    /// The optional GPU features that may be used: all, none, or a list of those that `doctor` shows
    #[arg(long, value_name = "LIST", default_value = "all")]
    gpu_features: Features,
    #[command(flatten)]
    cache: CacheDir,
}

impl KernelFlags {
    pub fn options(&self) -> Options {
        Options {
            threads: self.threads.map(usize::from),
            isa: self.cpu_isa,
            gpu_features: self.gpu_features,
            cache_dir: self.cache.path(),
            ..Options::default()
        }
    }
}

/// All that decides a plan.
#[derive(clap::Args)]
#[command(next_help_heading = "Device and memory")]
pub struct PlanFlags {
    /// auto, cpu, vulkan:N, or a list such as vulkan:0,vulkan:1. auto takes the best card, and a second where that pays
    #[arg(long, default_value = "auto")]
    device: Devices,
    /// exact (the same bits on one device), portable (the same bits everywhere) or fast
    #[arg(long, value_name = "MODE", default_value = "exact")]
    numerics: Numerics,
    /// All that is allocated on a card, as in 8GiB, or on each, as in 8G,12G [default: what is free, less --headroom]
    #[arg(long, value_name = "SIZE")]
    vram: Option<Sizes>,
    /// VRAM to leave for the desktop, where --vram is not given
    #[arg(long, value_name = "SIZE")]
    headroom: Option<Bytes>,
    /// The process's peak resident size [default: what is available, less a floor]
    #[arg(long, value_name = "SIZE")]
    ram: Option<Bytes>,
    /// The most that context takes on disk. 0 writes none [default: 10 GiB, or a tenth of the free space]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Bytes>,
    /// How keys are stored: f16, q8_0 or q4_0. The last two take less room, and change the results
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = Options::kv_type)]
    cache_type_k: KvType,
    /// How values are stored, likewise
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = Options::kv_type)]
    cache_type_v: KvType,
    /// A LoRA adapter to apply: a PEFT folder or a GGUF file
    #[arg(long, value_name = "PATH")]
    lora: Option<PathBuf>,
    /// The longest sequence, in tokens. 0 is the model's own, or as much of it as the budgets hold
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    ctx_size: usize,
    /// The most tokens in one step [default: chosen from the budgets]
    #[arg(long, value_name = "N")]
    ubatch_size: Option<NonZeroUsize>,
    /// The largest single allocation, for a driver that refuses what it claims to allow
    #[arg(long, value_name = "SIZE")]
    max_allocation: Option<Bytes>,
    /// The most RAM to pin for the GPU. The CPU computes from the rest [default: what the driver allows]
    #[arg(long, value_name = "SIZE")]
    max_pinned: Option<Bytes>,
    /// Leave the CPU free: the GPU reads all that is in RAM itself
    #[arg(long)]
    no_cpu_share: bool,
    /// Keep F16 and BF16 weights as they are stored, which loads sooner and holds less
    #[arg(long)]
    no_packing: bool,
    #[command(flatten)]
    kernels: KernelFlags,
}

/// Sizes with commas between them.
#[derive(Clone)]
struct Sizes(Vec<Bytes>);

impl FromStr for Sizes {
    type Err = <Bytes as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl PlanFlags {
    pub fn options(&self) -> Result<Options> {
        let mut devices = self.device.clone();
        let vram = devices.share_out(self.vram.as_ref().map_or(&[], |sizes| &sizes.0)).map_err(usage)?;
        Ok(Options {
            device: devices.first,
            other_cards: devices.others,
            numerics: self.numerics,
            vram,
            headroom: self.headroom,
            ram: self.ram,
            // Every command plans for it, so that a budget which `plan` accepts also serves.
            request_ram: outcore::RequestRam::Least,
            disk: self.disk,
            cache_type_k: self.cache_type_k,
            cache_type_v: self.cache_type_v,
            adapters: self.lora.iter().cloned().collect(),
            context: NonZeroUsize::new(self.ctx_size).map(usize::from),
            ubatch: self.ubatch_size.map(usize::from),
            max_allocation: self.max_allocation,
            max_pinned: self.max_pinned,
            cpu_share: !self.no_cpu_share,
            packing: !self.no_packing,
            ..self.kernels.options()
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct DraftFlags {
    /// What guesses tokens, to go faster with the same bits: auto, off, ngram, self or mtp
    #[arg(long, value_name = "KIND", default_value = "auto")]
    draft: Draft,
    /// A smaller model with the same vocabulary, which guesses within the same budgets
    #[arg(long, value_name = "MODEL")]
    model_draft: Option<PathBuf>,
    /// The most guesses that a step checks for one sequence
    #[arg(long, value_name = "N", default_value_t = Options::default().draft_max)]
    draft_max: usize,
    /// Check so many even where they seem not to pay
    #[arg(long, value_name = "N", default_value_t = 0)]
    draft_min: usize,
}

impl DraftFlags {
    pub fn added_to(&self, target: &Model, options: Options) -> Result<Options> {
        let Self { draft, ref model_draft, draft_max, draft_min } = *self;
        let locate = |drafter| downloads::locate_drafter(drafter, target);
        let draft_model = model_draft.as_deref().filter(|_| draft != Draft::Off).map(locate).transpose()?;
        Ok(Options { draft, draft_model, draft_max, draft_min, ..options })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingFlags {
    /// The temperature. 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens. 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens that add up to P. 1 keeps all [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the best. 0 keeps all [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of recent tokens by X. 1 is off [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Subtract X from the logits of recent tokens [default: the model's, or 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract X from the logits of recent tokens, once for each use [default: the model's, or 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// How many tokens count as recent. -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<OrUnset<usize>>,
    /// Take none of these defaults from the model's file
    #[arg(long)]
    no_model_sampling: bool,
    /// The same seed gives the same answer. -1 picks one at random
    #[arg(short, long, value_name = "N", default_value = "-1")]
    seed: OrUnset<u64>,
}

impl SamplingFlags {
    pub fn seed(&self) -> Option<u64> {
        self.seed.0
    }

    /// Refuses a flag outside its range. It needs no model, which may take long to download.
    pub fn check(&self) -> Result<()> {
        self.over(Sampling::default()).check().map_err(usage)?;
        Ok(())
    }

    /// The flags, and the model's own settings for those that are not given.
    pub fn for_model(&self, model: &Model) -> Result<Sampling> {
        Ok(self.over(if self.no_model_sampling { Sampling::default() } else { model.sampling()? }))
    }

    fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temp.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(defaults.repeat_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            repeat_last_n: self.repeat_last_n.map_or(defaults.repeat_last_n, |count| count.0.unwrap_or(usize::MAX)),
            // Below 2^53, so that every reader of JSON can give it back.
            seed: self.seed.0.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32),
            ..defaults
        }
    }
}

/// A number, or llama.cpp's -1 for "no limit" and "any".
#[derive(Clone, Copy)]
pub struct OrUnset<T>(pub Option<T>);

impl<T: FromStr> FromStr for OrUnset<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text != "-1").then(|| text.parse()).transpose().map(Self).map_err(|_| "give a whole number, or -1")
    }
}

impl<T: Display> Display for OrUnset<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Some(number) => number.fmt(f),
            None => f.pad("-1"),
        }
    }
}

/// The one of `choices` that `text` names, whatever its case and hyphens.
pub fn one_of<T: Copy + Display>(choices: &[T], text: &str) -> Result<T, String> {
    let plain = |name: &str| name.to_lowercase().replace('-', "");
    choices
        .iter()
        .copied()
        .find(|choice| plain(&choice.to_string()) == plain(text))
        .ok_or_else(|| format!("give one of {}", choices.iter().map(T::to_string).collect::<Vec<_>>().join(", ")))
}

fn isa(text: &str) -> Result<Isa, String> {
    one_of(&Isa::ALL, text)
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|seconds| (0.01..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds, from 0.01 up")
}
