//! What a dispatch costs, by the two measures that bound a submission.

use std::iter::Sum;
use std::ops::{Add, Mul};

/// An estimate from above. The two overlap in time, so neither takes from the other's bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub multiply_adds: u64,
    pub pcie_bytes: u64,
}

impl Work {
    pub const NONE: Self = Self { multiply_adds: 0, pcie_bytes: 0 };

    pub fn computing(multiply_adds: usize) -> Self {
        Self { multiply_adds: multiply_adds as u64, pcie_bytes: 0 }
    }

    /// One of so many equal parts.
    pub fn part(self, parts: usize) -> Self {
        let parts = parts.max(1) as u64;
        Self { multiply_adds: self.multiply_adds.div_ceil(parts), pcie_bytes: self.pcie_bytes.div_ceil(parts) }
    }

    /// How many times this fits in `most`.
    pub fn times_in(self, most: Self) -> u64 {
        let times = |own: u64, most: u64| most.checked_div(own).unwrap_or(u64::MAX);
        times(self.multiply_adds, most.multiply_adds).min(times(self.pcie_bytes, most.pcie_bytes))
    }

    pub fn exceeds(self, most: Self) -> bool {
        self.times_in(most) == 0
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { multiply_adds: self.multiply_adds + other.multiply_adds, pcie_bytes: self.pcie_bytes + other.pcie_bytes }
    }
}

impl Mul<usize> for Work {
    type Output = Self;

    fn mul(self, times: usize) -> Self {
        Self { multiply_adds: self.multiply_adds * times as u64, pcie_bytes: self.pcie_bytes * times as u64 }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::NONE, Add::add)
    }
}
