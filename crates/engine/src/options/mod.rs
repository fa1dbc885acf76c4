//! How to run a model.

mod cache_owner;
mod devices;
mod draft;
mod request_ram;

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use outcore_cpu::Isa;
use outcore_memory::{Bytes, Demand};
use outcore_ops::KvType;
use outcore_vulkan::Features;

pub use self::cache_owner::CacheOwner;
use self::devices::MAX_CARDS;
pub use self::devices::{Device, Devices, OtherCard};
pub use self::draft::Draft;
pub use self::request_ram::RequestRam;
use crate::error::{Error, within};

/// What the logits' bits may depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Numerics {
    /// On one device and build, only on the model and the tokens.
    #[default]
    Exact,
    /// Only on the model and the tokens, on every device.
    Portable,
    /// On anything. It uses the kernels of `Exact`.
    Fast,
}

impl FromStr for Numerics {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |mode: &Self| mode.to_string().eq_ignore_ascii_case(text.trim());
        let mode = [Self::Exact, Self::Portable, Self::Fast].into_iter().find(named);
        mode.ok_or_else(|| Error::option("--numerics", format!("`{text}`"), "exact, portable or fast"))
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exact => "exact",
            Self::Portable => "portable",
            Self::Fast => "fast",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub device: Device,
    /// Cards that share the model's weights with that one, which must then be a card too.
    pub other_cards: Vec<OtherCard>,
    /// All that is allocated on a card. Default: what is free, less `headroom`; on a device that shares RAM, only
    /// what its driver cannot give as RAM.
    pub vram: Option<Bytes>,
    /// The VRAM that the default budget leaves to the desktop and the driver. Default: 768 MiB.
    pub headroom: Option<Bytes>,
    /// The process's peak resident size. Default: what is available, less a sixteenth.
    pub ram: Option<Bytes>,
    /// How much of that is planned for [`crate::Account::Requests`].
    pub request_ram: RequestRam,
    /// For spilled and cached context, under `cache_dir`. Default: 10 GiB or a tenth of the free space, if that is less.
    pub disk: Option<Bytes>,
    pub numerics: Numerics,
    /// How keys and values are stored. The quantized types change the results.
    pub cache_type_k: KvType,
    pub cache_type_v: KvType,
    /// LoRA adapters, as PEFT folders or GGUF files. A sequence uses none until [`crate::Engine::set_adapter`], and a
    /// benchmark or a perplexity the first.
    pub adapters: Vec<PathBuf>,
    pub draft: Draft,
    /// A smaller model with the same vocabulary, which drafts inside the same budgets.
    pub draft_model: Option<PathBuf>,
    /// The most drafts that a step checks for one sequence, and those that it checks even where they seem not to pay.
    pub draft_max: usize,
    pub draft_min: usize,
    /// The longest sequence. Default: the model's own, or as much of it as the budgets hold.
    pub context: Option<usize>,
    /// Default: up to one for each processor that the process may use, as measures fastest.
    pub threads: Option<usize>,
    /// The most tokens in one step. Default: up to 4,096 on a GPU and 512 on the CPU, as the budgets allow.
    pub ubatch: Option<usize>,
    /// How many sequences may exist at once.
    pub parallel: usize,
    /// Makes a pool of exactly this many pages, of 16 positions each; see [`crate::Plan::state_pages`] too.
    /// Default: enough for every sequence to be full.
    pub pages: Option<usize>,
    /// Lets requests share the pool as they grow, as a server's do. Each may have the whole context that a lone sequence
    /// would get. When the pool runs out, the youngest waits, and later goes on with the same bits. Budgets keep their room.
    pub shared_pool: bool,
    /// Compiles all of a GPU's kernels beside the load, so that no request waits for one.
    pub compile_ahead: bool,
    /// The positions that will be in use soon after the load, if that is known. KV has their VRAM from the start.
    pub expected_tokens: usize,
    /// The CPU's instruction set. Default: the best that it has.
    pub isa: Option<Isa>,
    /// The optional features that a GPU may use, where it has them.
    pub gpu_features: Features,
    /// Lowers the size of the largest allocation.
    pub max_allocation: Option<Bytes>,
    /// The most RAM that is pinned for a GPU. The rest of `ram` is pageable. Default: as much as the driver allows.
    pub max_pinned: Option<Bytes>,
    /// Whether the CPU may compute with weights that a GPU has no room for, where that is faster.
    pub cpu_share: bool,
    /// Whether F16 and BF16 weights may be packed, without loss, where that helps.
    pub packing: bool,
    /// Where context and the machine's measured rates are kept. Without one, nothing is written to disk.
    pub cache_dir: Option<PathBuf>,
    /// Whose cached context it uses and adds to. Default: the local user's.
    pub cache_owner: CacheOwner,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            other_cards: Vec::new(),
            vram: None,
            headroom: None,
            ram: None,
            request_ram: RequestRam::Positions,
            disk: None,
            numerics: Numerics::Exact,
            cache_type_k: KvType::F16,
            cache_type_v: KvType::F16,
            adapters: Vec::new(),
            draft: Draft::Auto,
            draft_model: None,
            draft_max: 15,
            draft_min: 0,
            context: None,
            threads: None,
            ubatch: None,
            parallel: 1,
            pages: None,
            shared_pool: false,
            compile_ahead: false,
            expected_tokens: 0,
            isa: None,
            gpu_features: Features::ALL,
            max_allocation: None,
            max_pinned: None,
            cpu_share: true,
            packing: true,
            cache_dir: None,
            cache_owner: CacheOwner::default(),
        }
    }
}

impl Options {
    pub(crate) const MAX_UBATCH: usize = 1 << 15;
    const MAX_PARALLEL: usize = 1024;
    const MAX_PAGES: usize = 1 << 30;
    const MAX_DRAFTS: usize = 63;
    const MAX_THREADS: usize = 1024;

    /// Reads a name for [`Self::cache_type_k`] or [`Self::cache_type_v`].
    pub fn kv_type(text: &str) -> Result<KvType, Error> {
        let kind = KvType::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(text.trim()));
        kind.ok_or_else(|| Error::option("a cache type", format!("`{text}`"), "f16, q8_0 or q4_0"))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        within("the number of cards", 1 + self.other_cards.len(), 1..=MAX_CARDS)?;
        if !self.other_cards.is_empty() && !matches!(self.device, Device::Vulkan(_)) {
            return Err(Error::option("--device", format!("{} with other cards", self.device), "vulkan:N"));
        }
        within("--ctx-size", self.context.unwrap_or(1), 1..=Demand::MAX_CONTEXT)?;
        within("--threads", self.threads(), 1..=Self::MAX_THREADS)?;
        within("--ubatch-size", self.ubatch.unwrap_or(1), 1..=Self::MAX_UBATCH)?;
        within("the pool's pages", self.pages.unwrap_or(1), 1..=Self::MAX_PAGES)?;
        within("--draft-max", self.draft_max, 0..=Self::MAX_DRAFTS)?;
        within("--draft-min", self.draft_min, 0..=self.draft_max)?;
        within("--parallel", self.parallel, 1..=Self::MAX_PARALLEL)
    }

    /// These options for a model, with what `machine` has for the whole of a [`crate::Runtime`].
    pub(crate) fn on_machine(&self, machine: &Self) -> Self {
        let Self { device, headroom, threads, isa, gpu_features, max_allocation, max_pinned, .. } = *machine;
        let cache_dir = machine.cache_dir.clone();
        let other_cards = machine.other_cards.clone();
        Self {
            device,
            other_cards,
            headroom,
            threads,
            isa,
            gpu_features,
            max_allocation,
            max_pinned,
            cache_dir,
            ..self.clone()
        }
    }

    pub(crate) fn drafts(&self) -> bool {
        self.draft != Draft::Off && self.draft_max > 0
    }

    /// The most rows of logits that a step of requests gives. Large batches have little to gain from drafts.
    pub(crate) fn outputs(&self) -> usize {
        let drafts = (self.parallel * self.draft_max).min((Self::MAX_DRAFTS + 1).saturating_sub(self.parallel));
        self.parallel + if self.drafts() { drafts.max(self.draft_max) } else { 0 }
    }

    /// The most drafts in a step of a model with a recurrent state, where each takes memory in every such layer.
    pub(crate) fn journaled_drafts(&self) -> usize {
        const FOR_EACH_SEQUENCE: usize = 4;
        if self.drafts() { self.draft_max.max(self.parallel * self.draft_min.max(FOR_EACH_SEQUENCE)) } else { 0 }
    }

    pub(crate) fn threads(&self) -> usize {
        let processors = || std::thread::available_parallelism().map_or(1, NonZero::get).min(Self::MAX_THREADS);
        self.threads.unwrap_or_else(processors)
    }

    /// The counts worth measuring, from the most down.
    pub(crate) fn thread_counts(&self) -> Vec<usize> {
        match self.threads() {
            all @ 4.. if self.threads.is_none() => {
                crate::runtime::calibration::thread_counts(all, outcore_system::fast_cores())
            }
            all => vec![all],
        }
    }

    pub(crate) fn first_adapter(&self) -> Option<usize> {
        self.adapters.first().map(|_| 0)
    }

    pub(crate) fn kv_types(&self) -> [KvType; 2] {
        [self.cache_type_k, self.cache_type_v]
    }

    pub(crate) fn isa(&self) -> Isa {
        self.isa.unwrap_or_else(Isa::best)
    }

    pub(crate) fn allowed_features(&self) -> Features {
        self.gpu_features.and(Features { float_matrices: self.numerics != Numerics::Portable, ..Features::ALL })
    }
}
