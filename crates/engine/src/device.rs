//! Opens the chosen device, and works out its budgets.

use outcore_cpu::Cpu;
use outcore_memory::Budgets;
use outcore_ops::{Backend, SlabId};
use outcore_system::{self as system, DEFAULT_HEADROOM, Ram};
use outcore_vulkan::Gpu;

use crate::context::store;
use crate::{Bytes, Description, Device, DeviceKind, Error, Isa, Notice, Options};

/// Allowances for what drivers keep resident: after they have listed their devices, and with our kernels compiled.
const LISTING_BYTES: Bytes = Bytes::mib(128);
const DRIVER_BYTES: Bytes = Bytes::mib(384);
/// Less VRAM than this may not hold a step's working memory.
const LEAST_TIER: Bytes = Bytes::mib(2048);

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

    pub fn card(&self) -> Option<Card> {
        let Self::Gpu(gpu, it) = self else { return None };
        Some(Card {
            free: Bytes(it.vram_free),
            max_allocation: Bytes(it.max_allocation),
            shares_ram: it.kind != DeviceKind::Discrete,
            one_heap: it.one_heap,
            pinnable: (!gpu.features().host_import).then_some(Bytes(it.host_heap)),
        })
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
    pub one_heap: bool,
    /// The most RAM that its driver pins, where that must be the one to allocate it.
    pub pinnable: Option<Bytes>,
}

/// A device that shares RAM has one tier, unless a VRAM budget asks for two, or its driver gives the rest only as VRAM.
/// Says too whether the budget for RAM has been lowered to what the driver pins.
pub(crate) fn budgets(
    options: &Options,
    card: Option<Card>,
    system: Option<Ram>,
    notices: &mut Vec<Notice>,
) -> Result<(Budgets, bool), Error> {
    let ram = options.ram.or(system.map(|ram| ram.available - ram.floor())).ok_or(Error::UnknownRam)?;
    let pinnable = card.and_then(|card| card.pinnable).map_or(ram, |pinnable| pinnable.min(ram));
    let spare = |card: Card| card.free.saturating_sub(options.headroom.unwrap_or(DEFAULT_HEADROOM));
    let vram = match (card, options.vram) {
        (Some(Card { free, .. }), Some(asked)) => {
            notices.extend((asked > free).then_some(Notice::VramLowered { asked, free }));
            Some(asked.min(free))
        }
        (Some(card), None) if !card.shares_ram => Some(spare(card)),
        (Some(card), None) if !card.one_heap => Some(spare(card).min(ram - pinnable)).filter(|&it| it >= LEAST_TIER),
        (_, asked) => {
            notices.extend(asked.map(|_| Notice::VramUnused));
            None
        }
    };
    let available = system.map(|ram| ram.available);
    let excess = options.ram.zip(available).filter(|(asked, available)| asked > available);
    notices.extend(excess.map(|(asked, available)| Notice::RamAboveAvailable { asked, available }));
    let limits = [options.max_allocation, card.map(|card| card.max_allocation)];
    let second_heap = vram.filter(|_| card.is_some_and(|card| card.shares_ram && !card.one_heap));
    let budgets = Budgets {
        vram,
        ram: ram.min(pinnable + second_heap.unwrap_or_default()),
        disk: disk_budget(options, notices),
        vram_is_ram: card.is_some_and(|card| card.shares_ram),
        max_allocation: limits.into_iter().flatten().fold(Bytes(u64::MAX), Bytes::min),
    };
    Ok((budgets, budgets.ram < ram))
}

fn disk_budget(options: &Options, notices: &mut Vec<Notice>) -> Bytes {
    let Some((folder, free)) = options.cache_dir.as_deref().and_then(|it| Some((it, system::free_space(it)?))) else {
        return Bytes::ZERO;
    };
    let cached = store::bytes(folder);
    let free = Bytes(free.0.saturating_add(store::spilled_bytes(folder).0));
    disk_quota(options.disk, free, cached, notices)
}

/// What the cache takes counts as free, or its quota would shrink as it fills.
fn disk_quota(asked: Option<Bytes>, free: Bytes, cached: Bytes, notices: &mut Vec<Notice>) -> Bytes {
    let free = Bytes(free.0.saturating_add(cached.0));
    let Some(asked) = asked else {
        let quota = system::default_disk(free);
        notices.extend((cached > quota).then_some(Notice::CacheCut { cached, quota }));
        return quota;
    };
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
            let (budgets, withheld) = budgets(&options, card, Some(system), &mut notices).unwrap();
            assert_eq!((budgets.ram, withheld), (gib(30), false));
            (budgets.vram, budgets.vram_is_ram, notices)
        };
        let discrete =
            Card { free: gib(8), max_allocation: gib(4), shares_ram: false, one_heap: false, pinnable: None };
        let integrated = Card { free: gib(32), shares_ram: true, one_heap: true, ..discrete };
        assert_eq!(with(Some(discrete), None), (Some(gib(7)), false, vec![]));
        let lowered = Notice::VramLowered { asked: gib(9), free: gib(8) };
        assert_eq!(with(Some(discrete), Some(gib(9))), (Some(gib(8)), false, vec![lowered]));
        assert_eq!(with(Some(integrated), None), (None, true, vec![]));
        assert_eq!(with(Some(integrated), Some(gib(2))), (Some(gib(2)), true, vec![]));
        assert_eq!(with(None, Some(gib(2))), (None, false, vec![Notice::VramUnused]));
    }

    #[test]
    fn the_default_quota_counts_the_cache_as_free_and_a_cut_gets_a_note() {
        let with = |free, cached| {
            let mut notices = Vec::new();
            (disk_quota(None, Bytes::mib(free), Bytes::mib(cached), &mut notices), notices)
        };
        assert_eq!([with(1000, 0), with(900, 100)], [(); 2].map(|()| (Bytes::mib(100), vec![])));
        let cut = Notice::CacheCut { cached: Bytes::mib(100), quota: Bytes::mib(12) };
        assert_eq!(with(20, 100), (Bytes::mib(12), vec![cut]));
    }

    #[test]
    fn ram_is_what_a_driver_pins_and_an_integrated_gpus_second_heap() {
        let gib = |count: u64| Bytes(count << 30);
        let with = |shares_ram, one_heap, ram| {
            let card = Card { free: gib(11), max_allocation: gib(4), shares_ram, one_heap, pinnable: Some(gib(5)) };
            let options = Options { ram: Some(gib(ram)), headroom: Some(gib(1)), ..Options::default() };
            let (budgets, withheld) = budgets(&options, Some(card), None, &mut Vec::new()).unwrap();
            (budgets.vram, budgets.ram, withheld)
        };
        assert_eq!(with(false, false, 30), (Some(gib(10)), gib(5), true));
        assert_eq!(with(true, true, 30), (None, gib(5), true));
        assert_eq!(with(true, false, 30), (Some(gib(10)), gib(15), true));
        assert_eq!(with(true, false, 12), (Some(gib(7)), gib(12), false));
        assert_eq!(with(true, false, 4), (None, gib(4), false));
    }
}
