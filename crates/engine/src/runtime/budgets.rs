//! Works out how much VRAM and RAM a runtime may use, from the options and from what the system reports.

use outcore_memory::Bytes;
use outcore_system::{self as system, DEFAULT_HEADROOM, Ram};
use outcore_vulkan::Gpu;

use crate::error::Error;
use crate::notice::Notice;
use crate::options::Options;

/// Address space that is mapped and never resident: the stacks of a front end's threads and the unused ends of lists,
/// and the stacks of two threads for each that computes.
const UNTOUCHED_BYTES: Bytes = Bytes::mib(64);
const UNTOUCHED_BYTES_A_THREAD: usize = 4 << 20;

/// What the driver and the device's own staging buffers take of the heap that pinned RAM comes from.
const DRIVER_PINS: Bytes = Bytes::mib(64);
/// Less VRAM than this may not hold a step's working memory.
const LEAST_TIER: Bytes = Bytes::mib(2048);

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

impl Card {
    pub fn of(gpu: &Gpu) -> Self {
        let description = gpu.description();
        Self {
            free: Bytes(description.vram_free),
            max_allocation: Bytes(description.max_allocation),
            shares_ram: description.shares_ram,
            one_heap: description.one_heap,
            pinnable: (!description.features.host_import).then_some(Bytes(description.host_free)),
        }
    }
}

/// What the models on one device may use together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceBudgets {
    /// `None` where everything lives in RAM.
    pub vram: Option<Bytes>,
    pub ram: Bytes,
    /// How much of that models may pin.
    pub pinned: Bytes,
    /// Whether VRAM is the system's RAM, so that it counts under both budgets.
    pub vram_is_ram: bool,
    pub max_allocation: Bytes,
    /// Whether a limit on the address space has lowered `ram` below the options' own budget.
    pub lacks_address_space: bool,
}

impl DeviceBudgets {
    /// The budgets of a card, or of the CPU, as the machine is now.
    pub fn now(options: &Options, card: Option<Card>, notices: &mut Vec<Notice>) -> Result<Self, Error> {
        let budgets = Self::new(options, card, system::ram(), notices)?;
        // Past a limit on the address space, an allocation would abort the process.
        let untouched = UNTOUCHED_BYTES + Bytes::of(options.threads() * UNTOUCHED_BYTES_A_THREAD);
        let mappable = system::address_room().map(|room| room.saturating_sub(untouched));
        let Some(ram) = mappable.filter(|&ram| ram < budgets.ram) else { return Ok(budgets) };
        notices.push(Notice::AddressSpace(ram));
        Ok(Self { ram, lacks_address_space: true, ..budgets })
    }

    /// A card that shares RAM has no VRAM budget, unless the options give one, or its driver gives the rest of RAM only
    /// as VRAM.
    pub fn new(
        options: &Options,
        card: Option<Card>,
        system: Option<Ram>,
        notices: &mut Vec<Notice>,
    ) -> Result<Self, Error> {
        let ram = options.ram.or(system.map(|ram| ram.available - ram.floor())).ok_or(Error::UnknownRam)?;
        let by_driver = card.and_then(|card| card.pinnable).map(|all| all.saturating_sub(DRIVER_PINS));
        let pinned = [by_driver, options.max_pinned].into_iter().flatten().fold(Bytes(u64::MAX), Bytes::min);
        let spare = |card: Card| card.free.saturating_sub(options.headroom.unwrap_or(DEFAULT_HEADROOM));
        let vram = match (card, options.vram) {
            (Some(Card { free, .. }), Some(asked)) => {
                notices.extend((asked > free).then_some(Notice::VramLowered { asked, free }));
                Some(asked.min(free))
            }
            (Some(card), None) if !card.shares_ram => Some(spare(card)),
            (Some(card), None) if !card.one_heap => {
                Some(spare(card).min(ram.saturating_sub(pinned))).filter(|&it| it >= LEAST_TIER)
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

        Ok(Self {
            vram,
            ram,
            pinned,
            vram_is_ram: card.is_some_and(|card| card.shares_ram),
            max_allocation: limits.into_iter().flatten().fold(Bytes(u64::MAX), Bytes::min),
            lacks_address_space: false,
        })
    }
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
            let budgets = DeviceBudgets::new(&options, card, Some(system), &mut notices).unwrap();
            assert_eq!((budgets.ram, budgets.pinned), (gib(30), Bytes(u64::MAX)));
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
    fn an_integrated_gpus_second_heap_takes_the_ram_that_cannot_be_pinned() {
        let gib = |count: u64| Bytes(count << 30);
        let vram_with = |shares_ram, one_heap, ram| {
            let pinnable = Some(gib(5) + DRIVER_PINS);
            let card = Card { free: gib(11), max_allocation: gib(4), shares_ram, one_heap, pinnable };
            let options = Options { ram: Some(gib(ram)), headroom: Some(gib(1)), ..Options::default() };
            let budgets = DeviceBudgets::new(&options, Some(card), None, &mut Vec::new()).unwrap();
            assert_eq!((budgets.ram, budgets.pinned), (gib(ram), gib(5)));
            budgets.vram
        };
        assert_eq!(vram_with(false, false, 30), Some(gib(10)));
        assert_eq!(vram_with(true, true, 30), None);
        assert_eq!(vram_with(true, false, 30), Some(gib(10)));
        assert_eq!(vram_with(true, false, 12), Some(gib(7)));
        assert_eq!(vram_with(true, false, 4), None);
    }
}
