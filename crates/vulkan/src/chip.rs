//! Tells a GPU's design from what its driver reports, and says what the design is good for.

use crate::DeviceKind;

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const NVIDIA: u32 = 0x10de;

/// The most multiply-adds in any submission.
const MOST_WORK: u64 = 1 << 37;
/// With fewer compute units, an integrated GPU of AMD's computes no faster than the CPU beside it.
const LEAST_COMPUTE_UNITS: u32 = 6;

/// The designs that need different treatment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Design {
    Gcn,
    /// RDNA1 too.
    Rdna2,
    Rdna3,
    Rdna4,
    /// Arc A, and Intel's integrated GPUs up to Arrow Lake.
    Xe,
    /// Arc B, Lunar Lake, and later ones.
    Xe2,
    Turing,
    OtherNvidia,
    Other,
}

/// What sets the designs apart. Vulkan names none of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traits {
    pub vendor_id: u32,
    pub least_subgroup: u32,
    /// Whether dot products of signed bytes with unsigned ones are fast.
    pub has_mixed_dot: bool,
    pub has_float8: bool,
    /// Only NVIDIA's driver gives this.
    pub warps_a_core: u32,
}

impl Design {
    pub fn of(traits: Traits) -> Self {
        match traits.vendor_id {
            AMD if traits.least_subgroup != 32 => Self::Gcn,
            AMD if traits.has_float8 => Self::Rdna4,
            AMD if traits.has_mixed_dot => Self::Rdna3,
            AMD => Self::Rdna2,
            INTEL if traits.least_subgroup == 16 => Self::Xe2,
            INTEL => Self::Xe,
            NVIDIA if traits.warps_a_core == 32 => Self::Turing,
            NVIDIA => Self::OtherNvidia,
            _ => Self::Other,
        }
    }

    pub fn is_nvidia(self) -> bool {
        matches!(self, Self::Turing | Self::OtherNvidia)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chip {
    pub design: Design,
    pub kind: DeviceKind,
    /// Only AMD's drivers give this.
    pub compute_units: Option<u32>,
}

impl Chip {
    /// Whether it is the least kind of integrated GPU, which is there to drive a display. Intel's drivers give no
    /// count of cores, but Intel keeps the names Arc and Iris for its large ones.
    pub fn is_weaker_than_cpu(self, name: &str) -> bool {
        self.kind == DeviceKind::Integrated
            && match self.design {
                Design::Xe => !name.contains("Arc") && !name.contains("Iris"),
                _ => self.compute_units.is_some_and(|count| count < LEAST_COMPUTE_UNITS),
            }
    }

    /// The multiply-adds that one submission may have. amdgpu and Windows reset a GPU after 2 s, and this many take
    /// under a fifth of a second at a tenth of the chip's peak.
    pub fn submission_work(self) -> u64 {
        let is_discrete = self.kind == DeviceKind::Discrete;
        let work = match (self.design, self.compute_units.map(u64::from)) {
            _ if self.kind == DeviceKind::Software => MOST_WORK,
            (design, _) if design.is_nvidia() && is_discrete => MOST_WORK,
            (Design::Gcn, Some(units)) => units << if is_discrete { 30 } else { 28 },
            (_, Some(units)) => units << if is_discrete { 31 } else { 30 },
            (Design::Xe2, _) if is_discrete => 1 << 36,
            _ if is_discrete => 1 << 34,
            (Design::Xe2 | Design::OtherNvidia, _) => 1 << 33,
            _ => 1 << 31,
        };
        work.min(MOST_WORK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The peaks are the makers' figures, in TFLOPS of f32 without dual issue.
    #[test]
    fn a_submission_takes_under_a_fifth_of_a_second_on_the_slowest_chip_of_each_kind() {
        use DeviceKind::{Discrete, Integrated};
        for (name, design, kind, compute_units, peak) in [
            ("Raphael", Design::Rdna2, Integrated, Some(2), 0.56),
            ("Vega 3", Design::Gcn, Integrated, Some(3), 0.38),
            ("RX 550", Design::Gcn, Discrete, Some(8), 1.2),
            ("RX 6400", Design::Rdna2, Discrete, Some(12), 3.5),
            ("RX 7900 XTX", Design::Rdna3, Discrete, Some(96), 30.0),
            ("UHD 710", Design::Xe, Integrated, None, 0.33),
            ("Arc A310", Design::Xe, Discrete, None, 2.6),
            ("Arc 130V", Design::Xe2, Integrated, None, 3.3),
            ("Arc B570", Design::Xe2, Discrete, None, 11.5),
        ] {
            let work = Chip { design, kind, compute_units }.submission_work();
            assert!((0.005..0.2).contains(&(2.0 * work as f64 / (0.1 * peak * 1e12))), "{name}");
        }
    }

    #[test]
    fn only_the_least_integrated_gpus_are_weaker_than_the_cpu() {
        let is_weak = |design, compute_units, name| {
            Chip { design, kind: DeviceKind::Integrated, compute_units }.is_weaker_than_cpu(name)
        };
        assert!(is_weak(Design::Rdna2, Some(2), "") && !is_weak(Design::Rdna2, Some(8), ""));
        assert!(
            is_weak(Design::Xe, None, "Intel(R) UHD Graphics 770") && is_weak(Design::Xe, None, "Intel(R) Graphics")
        );
        assert!(!is_weak(Design::Xe, None, "Intel(R) Iris(R) Xe Graphics") && !is_weak(Design::Xe2, None, "Intel(R)"));
        assert!(!is_weak(Design::Other, None, ""));
        assert!(!Chip { design: Design::Xe, kind: DeviceKind::Discrete, compute_units: None }.is_weaker_than_cpu(""));
    }
}
