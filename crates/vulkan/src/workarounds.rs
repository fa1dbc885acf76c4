//! What is done differently for some drivers and chips, and why.

use ash::vk::DriverId;

use crate::DeviceKind;
use crate::chip::{Chip, Design};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workaround {
    /// See llama.cpp's pull request 28830.
    SubmitByTurns,
    /// See `radv_physical_device_init_mem_types` in Mesa.
    HeapsFromKernel,
    NoHostImport,
    NoEmulatedUnits,
    NoSpillingUnits,
    /// See llama.cpp's issue 26744, and issue 12056 of ROCm's rocm-systems for the arithmetic.
    NoMaskingOnUnits,
    /// See llama.cpp's pull request 19290.
    NoTuringAttention,
    FewerFragments,
    FewRegisters,
}

impl Workaround {
    const ALL: [Self; 9] = [
        Self::SubmitByTurns,
        Self::HeapsFromKernel,
        Self::NoHostImport,
        Self::NoEmulatedUnits,
        Self::NoSpillingUnits,
        Self::NoMaskingOnUnits,
        Self::NoTuringAttention,
        Self::FewerFragments,
        Self::FewRegisters,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::SubmitByTurns => "submit-by-turns",
            Self::HeapsFromKernel => "heaps-from-kernel",
            Self::NoHostImport => "no-host-import",
            Self::NoEmulatedUnits => "no-emulated-units",
            Self::NoSpillingUnits => "no-spilling-units",
            Self::NoMaskingOnUnits => "no-masking-on-units",
            Self::NoTuringAttention => "no-turing-attention",
            Self::FewerFragments => "fewer-fragments",
            Self::FewRegisters => "few-registers",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::SubmitByTurns => "the driver loses its synchronization if two threads submit to two queues at once",
            Self::HeapsFromKernel => {
                "the driver adds the carve-out to the GTT, and parts the sum into two made-up heaps"
            }
            Self::NoHostImport => "the kernel's driver may look at every imported page again at each submission",
            Self::NoEmulatedUnits => "the chip has no matrix units, though some of its drivers offer them",
            Self::NoSpillingUnits => "kernels on these matrix units spill registers, unless their tiles are tiny",
            Self::NoMaskingOnUnits => {
                "on these matrix units a value with a weight of zero can change a sum, so attention's bits would depend on the batch"
            }
            Self::NoTuringAttention => "this chip's compiler is known to break attention on matrix units",
            Self::FewerFragments => "the largest tiles on these matrix units spill registers, as do heads of over 256",
            Self::FewRegisters => "a thread has 128 registers, which the largest tiles without matrix units overflow",
        }
    }

    fn is_for(self, Chip { design, kind, .. }: Chip, driver: DriverId) -> bool {
        match self {
            Self::SubmitByTurns => driver == DriverId::NVIDIA_PROPRIETARY,
            Self::HeapsFromKernel => driver == DriverId::MESA_RADV && kind == DeviceKind::Integrated,
            Self::NoHostImport => driver != DriverId::NVIDIA_PROPRIETARY && kind != DeviceKind::Software,
            Self::NoEmulatedUnits => matches!(design, Design::Gcn | Design::Rdna2),
            Self::NoSpillingUnits => matches!(design, Design::Xe | Design::Xe2),
            Self::NoMaskingOnUnits => design == Design::Rdna3,
            Self::NoTuringAttention => design == Design::Turing,
            Self::FewerFragments => matches!(design, Design::Rdna3 | Design::Rdna4),
            Self::FewRegisters => matches!(design, Design::Xe | Design::Xe2),
        }
    }
}

/// A set of workarounds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workarounds(u32);

impl Workarounds {
    pub fn of(chip: Chip, driver: DriverId) -> Self {
        Workaround::ALL.into_iter().filter(|it| it.is_for(chip, driver)).fold(Self::default(), Self::with)
    }

    pub fn with(self, workaround: Workaround) -> Self {
        Self(self.0 | 1 << workaround as u32)
    }

    pub fn has(self, workaround: Workaround) -> bool {
        self.0 >> workaround as u32 & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = Workaround> {
        Workaround::ALL.into_iter().filter(move |&it| self.has(it))
    }

    pub fn allow_units(self) -> bool {
        !self.has(Workaround::NoEmulatedUnits) && !self.has(Workaround::NoSpillingUnits)
    }

    pub fn allow_attention_on_units(self) -> bool {
        !self.has(Workaround::NoMaskingOnUnits) && !self.has(Workaround::NoTuringAttention)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chip::Traits;

    /// `tools/test-mesa` checks AMD's and Intel's on their drivers.
    #[test]
    fn of_nvidias_cards_only_turing_gets_other_kernels() {
        let names = |warps_a_core| {
            let design = Design::of(Traits { vendor_id: 0x10de, warps_a_core, ..Traits::default() });
            let chip = Chip { design, kind: DeviceKind::Discrete, compute_units: None };
            Workarounds::of(chip, DriverId::NVIDIA_PROPRIETARY).iter().map(Workaround::name).collect::<Vec<_>>()
        };
        assert_eq!([names(48), names(64)], [["submit-by-turns"]; 2]);
        assert_eq!(names(32), ["submit-by-turns", "no-turing-attention"]);
    }
}
