//! What a machine was measured to do, and how work outside VRAM is best divided on it.

/// The link and the CPU count as faster together only above this many times the CPU's own rate.
const TOGETHER_GAIN: f64 = 1.05;
/// Attention has more arithmetic for each byte than a matrix has, and is taken to run at this share of the rate.
const ATTENTION_SHARE: f64 = 0.5;
/// From about this many tokens on, a CPU's time with a matrix is that of its arithmetic, and not of its reads.
const BALANCED_TOKENS: f64 = 3.5;
/// Stands for a disk that has not been measured.
const USUAL_DISK: f64 = 1e9;

/// How fast matrix kernels read their weights over each path, in bytes a second. A path that is not in use has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub vram: Option<f64>,
    /// From RAM, by the GPU.
    pub link: Option<f64>,
    /// From RAM, by the CPU.
    pub cpu: Option<f64>,
    /// The link's and the CPU's, while both read.
    pub together: Option<[f64; 2]>,
    pub disk: Option<f64>,
    /// What an operation costs however small it is.
    pub op_seconds: f64,
    /// What it costs to pass a product's input to the CPU and its results back.
    pub handover_seconds: f64,
}

pub(crate) fn seconds(bytes: f64, rate: Option<f64>) -> f64 {
    rate.map_or(0.0, |rate| bytes / rate)
}

impl Rates {
    #[doc(hidden)]
    pub fn with_usual_disk(self) -> Self {
        Self { disk: self.disk.or(Some(USUAL_DISK)), ..self }
    }

    /// The link's and the CPU's rates side by side, unless the CPU does as well alone.
    pub(crate) fn both(&self) -> Option<[f64; 2]> {
        self.together.filter(|[link, cpu]| link + cpu > TOGETHER_GAIN * self.cpu.unwrap_or(0.0))
    }

    /// How many of a product's bytes in RAM the CPU should take, so that it ends when the GPU does.
    pub(crate) fn cpu_bytes(&self, vram: f64, ram: f64) -> f64 {
        let (Some(link), Some(cpu)) = (self.link, self.cpu) else { return 0.0 };
        let Some([link_beside, cpu_beside]) = self.both() else { return if cpu > link { ram } else { 0.0 } };
        let start = seconds(vram, self.vram);
        let end = (ram + self.handover_seconds * cpu_beside + start * link_beside) / (link_beside + cpu_beside);
        let share = ((end - self.handover_seconds) * cpu_beside).clamp(0.0, ram);
        let time = |share: f64| self.product_seconds(vram, ram - share, share);
        [0.0, share, ram].into_iter().min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0.0)
    }

    /// In a step of so many tokens: the share of the rows that it has for one token which the CPU should keep.
    pub(crate) fn cpu_keeps(&self, tokens: usize) -> f64 {
        let (Some(link), Some(cpu)) = (self.link, self.cpu) else { return 0.0 };
        let slowdown = tokens as f64 / BALANCED_TOKENS;
        if slowdown <= 1.0 {
            return 1.0;
        }
        let (usual, link, cpu) = self.both().map_or((1.0, link, cpu), |[link, cpu]| (cpu / (cpu + link), link, cpu));
        (cpu / (cpu + link * slowdown) / usual).min(1.0)
    }

    /// How many of a layer's bytes of history in RAM the CPU should take. `attending` is its rate, once that is known.
    pub(crate) fn history_share(&self, bytes: f64, attending: Option<f64>) -> f64 {
        let Some([link, cpu]) = self.together else { return 0.0 };
        let cpu = attending.unwrap_or(ATTENTION_SHARE * cpu);
        let share = bytes * cpu / (cpu + link);
        let gain = seconds(bytes, self.link) - (bytes - share) / link;
        if gain > 2.0 * self.handover_seconds { share } else { 0.0 }
    }

    /// The time of a product whose bytes go these three ways at once.
    pub(crate) fn product_seconds(&self, vram: f64, link: f64, cpu: f64) -> f64 {
        let rates = self.together.filter(|_| link > 0.0 && cpu > 0.0).map_or([self.link, self.cpu], |it| it.map(Some));
        let handover = if cpu > 0.0 { self.handover_seconds } else { 0.0 };
        (seconds(vram, self.vram) + seconds(link, rates[0])).max(seconds(cpu, rates[1]) + handover)
    }

    /// Whether the CPU is the quicker way for an expert of this size. It pays for hand-overs in layers that have no
    /// miss too, and an expert that it computes reaches VRAM a step later, so it must be clearly quicker.
    pub(crate) fn cpu_takes_experts(&self, bytes: f64) -> bool {
        self.cpu.is_some_and(|cpu| bytes / cpu + 2.0 * self.handover_seconds < 0.8 * seconds(bytes, self.link))
    }
}
