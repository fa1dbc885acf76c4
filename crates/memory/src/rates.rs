//! What a machine was measured to do, and how work outside VRAM is best divided on it.

/// PCIe and the CPU count as faster together only above this many times the CPU's own rate.
const TOGETHER_GAIN: f64 = 1.05;
/// Attention has more arithmetic for each byte than a matrix has, and is taken to run at this share of the rate.
const ATTENTION_SHARE: f64 = 0.5;
/// From about this many tokens on, a CPU's time with a matrix is that of its arithmetic, and not of its reads.
pub(crate) const BALANCED_TOKENS: f64 = 3.5;
/// Steps correct a rate that is off by more than this factor.
const LEAST_CORRECTION: f64 = 1.15;
/// Stands for a disk that has not been measured.
const USUAL_DISK: f64 = 1e9;

/// How fast matrix kernels read their weights over each path, in bytes a second. A path that is not in use has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub vram: Option<f64>,
    /// From RAM, by the GPU over PCIe.
    pub link: Option<f64>,
    /// From RAM, by the CPU.
    pub cpu: Option<f64>,
    /// The rates `link` and `cpu`, in that order, while both read.
    pub together: Option<[f64; 2]>,
    pub disk: Option<f64>,
    /// What an operation costs however small it is.
    pub op_seconds: f64,
    /// What it costs to pass a product's input to the CPU and its results back.
    pub handover_seconds: f64,
}

/// The rates at which the GPU and the CPU read RAM while both do.
#[derive(Clone, Copy)]
pub(crate) struct ConcurrentRates {
    pub pcie: f64,
    pub cpu: f64,
}

/// Bytes that are read at the same time, by path.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reads {
    pub vram: f64,
    /// From RAM, by the GPU.
    pub pcie: f64,
    /// From RAM, by the CPU.
    pub cpu: f64,
    /// From disk into RAM. These bytes count again under `pcie` or `cpu`.
    pub disk: f64,
    /// From pageable into pinned RAM, while the GPU waits. These bytes count again under `pcie`.
    pub staged: f64,
}

pub(crate) fn seconds(bytes: f64, rate: Option<f64>) -> f64 {
    rate.map_or(0.0, |rate| bytes / rate)
}

impl Rates {
    #[doc(hidden)]
    pub fn with_usual_disk(self) -> Self {
        Self { disk: self.disk.or(Some(USUAL_DISK)), ..self }
    }

    /// These rates with the CPU's scaled, if it has read dense rows beside a GPU at a rate that is clearly another.
    #[doc(hidden)]
    pub fn corrected_by_cpu(self, measured: f64) -> Option<Self> {
        let planned = self.concurrent_if_faster().map(|both| both.cpu).or(self.cpu)?;
        let factor = measured / planned;
        (factor.max(factor.recip()) > LEAST_CORRECTION).then(|| Self {
            cpu: self.cpu.map(|cpu| cpu * factor),
            together: self.together.map(|[pcie, cpu]| [pcie, cpu * factor]),
            ..self
        })
    }

    fn concurrent(&self) -> Option<ConcurrentRates> {
        self.together.map(|[pcie, cpu]| ConcurrentRates { pcie, cpu })
    }

    /// The concurrent rates, unless the CPU does as well alone.
    pub(crate) fn concurrent_if_faster(&self) -> Option<ConcurrentRates> {
        self.concurrent().filter(|both| both.pcie + both.cpu > TOGETHER_GAIN * self.cpu.unwrap_or(0.0))
    }

    /// How many of a product's bytes in RAM the CPU should take, so that it ends when the GPU does.
    pub(crate) fn cpu_bytes(&self, in_vram: f64, in_ram: f64) -> f64 {
        let (Some(pcie), Some(cpu)) = (self.link, self.cpu) else { return 0.0 };
        let Some(both) = self.concurrent_if_faster() else { return if cpu > pcie { in_ram } else { 0.0 } };
        let start = seconds(in_vram, self.vram);
        let end = (in_ram + self.handover_seconds * both.cpu + start * both.pcie) / (both.pcie + both.cpu);
        let share = ((end - self.handover_seconds) * both.cpu).clamp(0.0, in_ram);
        let time =
            |cpu: f64| self.product_seconds(Reads { vram: in_vram, pcie: in_ram - cpu, cpu, ..Reads::default() });
        [0.0, share, in_ram].into_iter().min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0.0)
    }

    /// The share of its rows that the CPU should keep in a step of so many tokens. In a step of one, it keeps all.
    pub(crate) fn cpu_keeps(&self, tokens: usize) -> f64 {
        let (Some(pcie), Some(cpu)) = (self.link, self.cpu) else { return 0.0 };
        let slowdown = tokens as f64 / BALANCED_TOKENS;
        if slowdown <= 1.0 {
            return 1.0;
        }
        let both = self.concurrent_if_faster();
        let share_of_one_token = both.map_or(1.0, |both| both.cpu / (both.cpu + both.pcie));
        let ConcurrentRates { pcie, cpu } = both.unwrap_or(ConcurrentRates { pcie, cpu });
        (cpu / (cpu + pcie * slowdown) / share_of_one_token).min(1.0)
    }

    /// How many of a layer's bytes of KV in RAM the CPU should take. `attention_rate` is the CPU's, once that is known.
    pub(crate) fn cpu_kv_bytes(&self, bytes: f64, attention_rate: Option<f64>) -> f64 {
        let Some(both) = self.concurrent() else { return 0.0 };
        let cpu = attention_rate.unwrap_or(ATTENTION_SHARE * both.cpu);
        let share = bytes * cpu / (cpu + both.pcie);
        let gain = seconds(bytes, self.link) - (bytes - share) / both.pcie;
        if gain > 2.0 * self.handover_seconds { share } else { 0.0 }
    }

    /// The time of a product whose bytes are read at once by the GPU and the CPU. Reads from disk are not counted.
    pub(crate) fn product_seconds(&self, reads: Reads) -> f64 {
        let both = self.concurrent().filter(|_| reads.pcie > 0.0 && reads.cpu > 0.0);
        let pcie_rate = both.map(|both| both.pcie).or(self.link);
        let cpu_rate = both.map(|both| both.cpu).or(self.cpu);
        let handover = if reads.cpu > 0.0 { self.handover_seconds } else { 0.0 };
        // A copy reads and writes each byte.
        let staging_seconds = seconds(2.0 * reads.staged, self.cpu.or(self.link));
        let gpu_seconds = seconds(reads.vram, self.vram) + seconds(reads.pcie, pcie_rate) + staging_seconds;
        gpu_seconds.max(seconds(reads.cpu, cpu_rate) + handover)
    }

    /// Whether the CPU is the quicker way for an expert of this size. It pays for hand-overs in layers that have no
    /// miss too, and an expert that it computes reaches VRAM a step later, so it must be clearly quicker.
    pub(crate) fn cpu_takes_experts(&self, bytes: f64) -> bool {
        self.cpu.is_some_and(|cpu| bytes / cpu + 2.0 * self.handover_seconds < 0.8 * seconds(bytes, self.link))
    }
}
