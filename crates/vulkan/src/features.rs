//! What a device may have beyond the required, and kernels may use.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub integer_dot: bool,
    pub integer_matrices: bool,
    /// The only feature that changes bits: without it a device gives those of the scalar code.
    pub float_matrices: bool,
    /// Each lane holds the same elements of a result as of a left operand, which Vulkan does not promise.
    pub matrix_layout: bool,
    /// The device's own conversion from f16, which Vulkan allows to flush subnormals.
    pub half_conversion: bool,
    /// Pins our own huge pages, which is several times faster than the driver's allocation.
    pub host_import: bool,
}

const COUNT: usize = 6;
const NAMES: [&str; COUNT] =
    ["integer-dot", "integer-matrices", "float-matrices", "matrix-layout", "half-conversion", "host-import"];

impl Features {
    pub const ALL: Self = Self::from_flags([true; COUNT]);
    pub const NONE: Self = Self::from_flags([false; COUNT]);

    const fn from_flags(flags: [bool; COUNT]) -> Self {
        let [integer_dot, integer_matrices, float_matrices, matrix_layout, half_conversion, host_import] = flags;
        Self { integer_dot, integer_matrices, float_matrices, matrix_layout, half_conversion, host_import }
    }

    fn flags(self) -> [bool; COUNT] {
        [
            self.integer_dot,
            self.integer_matrices,
            self.float_matrices,
            self.matrix_layout,
            self.half_conversion,
            self.host_import,
        ]
    }

    /// The features that both have.
    pub fn and(self, other: Self) -> Self {
        Self::from_flags(std::array::from_fn(|i| self.flags()[i] && other.flags()[i]))
    }

    /// These features without the one that a driver is likeliest to get wrong, or `None` for the plainest kernels.
    pub fn plainer(mut self) -> Option<Self> {
        self.matrix_layout &= self.float_matrices;
        let Self { matrix_layout, float_matrices, integer_matrices, integer_dot, half_conversion, .. } = &mut self;
        *[matrix_layout, float_matrices, integer_matrices, integer_dot, half_conversion]
            .into_iter()
            .find(|used| **used)? = false;
        Some(self)
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<&str> =
            NAMES.into_iter().zip(self.flags()).filter_map(|(name, on)| on.then_some(name)).collect();
        f.pad(&if names.is_empty() { "none".into() } else { names.join(", ") })
    }
}

impl FromStr for Features {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut flags = [false; COUNT];
        for word in text.split(',').map(|word| word.trim().to_lowercase().replace('_', "-")) {
            match NAMES.iter().position(|name| *name == word) {
                Some(index) => flags[index] = true,
                None if word == "all" => flags = [true; COUNT],
                None if word == "none" => {}
                None => return Err(format!("{word:?} is no GPU feature: use all, none, or some of {}", Self::ALL)),
            }
        }
        Ok(Self::from_flags(flags))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_down_reads_back_as_it_prints() {
        let steps: Vec<Features> = std::iter::successors(Some(Features::ALL), |features| features.plainer()).collect();
        assert_eq!(steps.len(), 6);
        assert!(steps[1] == Features { matrix_layout: false, ..Features::ALL } && !steps[2].float_matrices);
        assert!(steps[5] == Features { host_import: true, ..Features::NONE });
        for features in steps.into_iter().chain([Features::NONE]) {
            assert_eq!(features.to_string().to_uppercase().parse(), Ok(features));
        }
        assert!("dot".parse::<Features>().unwrap_err().contains("integer-dot"));
    }
}
