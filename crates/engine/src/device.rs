//! Opens the chosen device, and works out its budgets.

use outcore_cpu::Cpu;
use outcore_memory::Budgets;
use outcore_ops::{Backend, SlabId};
use outcore_vulkan::Gpu;

use crate::context::store;
use crate::system::{self, Ram};
use crate::{Bytes, Description, Device, DeviceKind, Error, Isa, Notice, Options};

const DEFAULT_DISK: Bytes = Bytes::mib(10 << 10);
const DEFAULT_HEADROOM: Bytes = Bytes::mib(768);
/// Allowances for what drivers keep resident: after they have listed their devices, and with our kernels compiled.
const LISTING_BYTES: Bytes = Bytes::mib(128);
const DRIVER_BYTES: Bytes = Bytes::mib(384);

/// An open device.
pub(crate) enum Processor {
    Cpu {
        cpu: Box<Cpu>,
        /// Whether GPU drivers were loaded on the way.
        listed_gpus: bool,
    },
    Gpu(Box<Gpu>, Box<Description>),
}

impl Processor {
    pub fn open(options: &Options, notices: &mut Vec<Notice>) -> Result<Self, Error> {
        match options.device {
            Device::Cpu => Self::cpu(options, options.threads(), false),
            Device::Vulkan(index) => {
                let missing = |cause| Error::NoDevice { index, cause };
                let devices = outcore_vulkan::devices().map_err(|error| missing(cause_of(&error)))?;
                let found = devices.iter().find(|device| device.index == index);
                let found = found.ok_or_else(|| missing(format!("the drivers list {} in all", devices.len())))?;
                Self::gpu(options, found)
            }
            Device::Auto => {
                let Ok(devices) = outcore_vulkan::devices() else {
                    return Self::cpu(options, options.threads(), false);
                };
                let Some(chosen) = outcore_vulkan::choose(&devices) else {
                    return Self::cpu(options, options.threads(), true);
                };
                Self::gpu(options, chosen).or_else(|error| {
                    notices.push(Notice::GpuFailed { name: chosen.name.clone(), cause: cause_of(&error) });
                    Self::cpu(options, options.threads(), true)
                })
            }
        }
    }

    pub fn cpu(options: &Options, threads: usize, listed_gpus: bool) -> Result<Self, Error> {
        Ok(Self::Cpu { cpu: Box::new(Cpu::new(options.isa(), threads)?), listed_gpus })
    }

    fn gpu(options: &Options, description: &Description) -> Result<Self, Error> {
        Ok(Self::Gpu(Box::new(Gpu::open(description, options.allowed_features())?), Box::new(description.clone())))
    }

    /// Another on the same device, for a second model.
    pub fn sibling(&self, options: &Options, threads: usize) -> Result<Self, Error> {
        match self {
            Self::Cpu { listed_gpus, .. } => Self::cpu(options, threads, *listed_gpus),
            Self::Gpu(gpu, description) => Ok(Self::Gpu(Box::new(gpu.sibling()?), description.clone())),
        }
    }

    /// Makes the `chosen` slabs those of a sibling, or without one gives them back.
    pub fn borrow_slabs(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        match (self, owner) {
            (Self::Cpu { cpu, .. }, Some(Self::Cpu { cpu: owner, .. })) => cpu.borrow_slabs(Some(owner), chosen),
            (Self::Gpu(gpu, _), Some(Self::Gpu(owner, _))) => gpu.borrow_slabs(Some(owner), chosen),
            (Self::Cpu { cpu, .. }, _) => cpu.borrow_slabs(None, chosen),
            (Self::Gpu(gpu, _), _) => gpu.borrow_slabs(None, chosen),
        }
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        match self {
            Self::Cpu { cpu, .. } => &mut **cpu,
            Self::Gpu(gpu, _) => &mut **gpu,
        }
    }

    pub fn description(&self) -> Option<&Description> {
        match self {
            Self::Cpu { .. } => None,
            Self::Gpu(_, description) => Some(description),
        }
    }

    pub fn name(&self, isa: Isa, threads: usize) -> String {
        match (self.description(), threads) {
            (Some(gpu), _) => format!("{} ({})", Device::Vulkan(gpu.index), gpu.name),
            (None, 1) => format!("cpu ({isa}, 1 thread)"),
            (None, threads) => format!("cpu ({isa}, {threads} threads)"),
        }
    }

    /// The most RAM that a GPU's driver pins, where it must be the one to allocate it.
    pub fn pinnable(&self) -> Option<Bytes> {
        let Self::Gpu(gpu, description) = self else { return None };
        (!gpu.features().host_import).then_some(Bytes(description.host_heap))
    }

    pub fn driver_bytes(&self) -> Bytes {
        match self {
            Self::Cpu { listed_gpus: false, .. } => Bytes::ZERO,
            Self::Cpu { listed_gpus: true, .. } => LISTING_BYTES,
            Self::Gpu(..) => DRIVER_BYTES + Bytes::of(Gpu::STAGING_BYTES),
        }
    }
}

/// An error's first line, without its way out.
pub(crate) fn cause_of(error: &dyn std::error::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

/// What a GPU's description says of its memory.
#[derive(Clone, Copy)]
pub(crate) struct Card {
    pub free: Bytes,
    pub max_allocation: Bytes,
    pub shares_ram: bool,
}

impl From<&Description> for Card {
    fn from(gpu: &Description) -> Self {
        let shares_ram = gpu.kind != DeviceKind::Discrete;
        Self { free: Bytes(gpu.vram_free), max_allocation: Bytes(gpu.max_allocation), shares_ram }
    }
}

/// A device that shares RAM has one tier, unless a VRAM budget asks for two.
pub(crate) fn budgets(
    options: &Options,
    card: Option<Card>,
    system: Option<Ram>,
    notices: &mut Vec<Notice>,
) -> Result<Budgets, Error> {
    let vram = match (card, options.vram) {
        (Some(Card { free, .. }), Some(asked)) => {
            notices.extend((asked > free).then_some(Notice::VramLowered { asked, free }));
            Some(asked.min(free))
        }
        (Some(card), None) if !card.shares_ram => {
            Some(card.free.saturating_sub(options.headroom.unwrap_or(DEFAULT_HEADROOM)))
        }
        (_, asked) => {
            notices.extend(asked.map(|_| Notice::VramUnused));
            None
        }
    };
    let available = system.map(|ram| ram.available);
    let excess = options.ram.zip(available).filter(|(asked, available)| asked > available);
    notices.extend(excess.map(|(asked, available)| Notice::RamAboveAvailable { asked, available }));
    let limits = [options.max_allocation, card.map(|card| card.max_allocation)];
    Ok(Budgets {
        vram,
        ram: options.ram.or(available.map(|Bytes(bytes)| Bytes(bytes - bytes / 16))).ok_or(Error::UnknownRam)?,
        disk: disk_budget(options, notices),
        vram_is_ram: card.is_some_and(|card| card.shares_ram),
        max_allocation: limits.into_iter().flatten().fold(Bytes(u64::MAX), Bytes::min),
    })
}

fn disk_budget(options: &Options, notices: &mut Vec<Notice>) -> Bytes {
    let Some((folder, free)) = options.cache_dir.as_deref().and_then(|it| Some((it, system::free_space(it)?))) else {
        return Bytes::ZERO;
    };
    let Some(asked) = options.disk else { return DEFAULT_DISK.min(Bytes(free.0 / 10)) };
    let free = Bytes(free.0.saturating_add(store::bytes(folder).0));
    notices.extend((asked > free).then_some(Notice::DiskLowered { asked, free }));
    asked.min(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_follow_the_card_and_count_shared_ram_once() {
        let gib = |count: u64| Bytes(count << 30);
        let with = |card, vram| {
            let (options, mut notices) = (Options { vram, headroom: Some(gib(1)), ..Options::default() }, Vec::new());
            let system = Ram { total: gib(64), available: gib(32) };
            let budgets = budgets(&options, card, Some(system), &mut notices).unwrap();
            assert_eq!(budgets.ram, gib(30));
            (budgets.vram, budgets.vram_is_ram, notices)
        };
        let discrete = Card { free: gib(8), max_allocation: gib(4), shares_ram: false };
        let integrated = Card { free: gib(32), shares_ram: true, ..discrete };
        assert_eq!(with(Some(discrete), None), (Some(gib(7)), false, vec![]));
        let lowered = Notice::VramLowered { asked: gib(9), free: gib(8) };
        assert_eq!(with(Some(discrete), Some(gib(9))), (Some(gib(8)), false, vec![lowered]));
        assert_eq!(with(Some(integrated), None), (None, true, vec![]));
        assert_eq!(with(Some(integrated), Some(gib(2))), (Some(gib(2)), true, vec![]));
        assert_eq!(with(None, Some(gib(2))), (None, false, vec![Notice::VramUnused]));
    }
}
