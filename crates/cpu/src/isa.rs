//! The instruction sets that there are kernels for.

use std::fmt;

#[cfg(target_arch = "aarch64")]
use crate::kernels::simd::{Vectorized, arm};
#[cfg(target_arch = "x86_64")]
use crate::kernels::simd::{Vectorized, x86};
use crate::kernels::{Kernels, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Isa {
    /// The definitions themselves, on any CPU.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with F, BW, VL and VNNI.
    Avx512,
    /// What every 64-bit Arm CPU has.
    Neon,
    /// NEON with the dot-product instructions of Armv8.2.
    NeonDotprod,
}

impl Isa {
    pub const ALL: [Self; 5] = [Self::Scalar, Self::Avx2, Self::Avx512, Self::Neon, Self::NeonDotprod];

    /// The instruction sets that this CPU runs, worst first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.kernels().is_some()).collect()
    }

    pub fn best() -> Self {
        Self::available().into_iter().fold(Self::Scalar, Self::max)
    }

    pub(crate) fn kernels(self) -> Option<Box<dyn Kernels>> {
        match self {
            Self::Scalar => Some(Box::new(Scalar)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Box::new(Vectorized(x86::Avx2::detect()?))),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Box::new(Vectorized(x86::Avx512::detect()?))),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(Box::new(Vectorized(arm::Neon::<false>::detect()?))),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDotprod => Some(Box::new(Vectorized(arm::Neon::<true>::detect()?))),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512",
            Self::Neon => "NEON",
            Self::NeonDotprod => "NEON-dotprod",
        })
    }
}
