//! A runtime's cards, and their budgets. Those after the first are opened only by a model that may use them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use outcore_memory::Bytes;
use outcore_ops::{Backend, DeviceId, MemoryId, Tier};
use outcore_vulkan::Gpu;

use super::budgets::{Card, DeviceBudgets};
use super::device::{ModelDevice, open_card};
use super::io_pool::IoPool;
use super::ledger::Ledger;
use crate::error::Error;
use crate::notice::Notice;
use crate::options::{Device, Options, OtherCard};

/// Drivers' figures for free VRAM waver. A change under one part in this many is none.
const WAVERING: u64 = 64;

#[derive(Clone, Copy)]
struct OpenCard {
    /// The budget of VRAM that the options give it, if any.
    asked: Option<Bytes>,
    budgets: DeviceBudgets,
}

pub(crate) struct Cards {
    options: Options,
    ledger: Ledger,
    io_pool: IoPool,
    /// Those that have been opened, by their VRAM.
    open: Mutex<BTreeMap<MemoryId, OpenCard>>,
    /// The index of the card that `auto` may add, which is the same for all models.
    second: OnceLock<Option<usize>>,
}

impl Cards {
    pub(super) fn new(options: &Options, ledger: &Ledger, io_pool: &IoPool) -> Self {
        Self {
            options: options.clone(),
            ledger: ledger.clone(),
            io_pool: io_pool.clone(),
            open: Mutex::default(),
            second: OnceLock::new(),
        }
    }

    fn open(&self) -> MutexGuard<'_, BTreeMap<MemoryId, OpenCard>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The cards that a model may use beside the `first`: those of the options, or else one that `auto` finds.
    pub fn beside(&self, first: &Gpu) -> Vec<OtherCard> {
        if self.options.device != Device::Auto {
            return self.options.other_cards.clone();
        }
        let second = self.second.get_or_init(|| {
            let devices = outcore_vulkan::devices().unwrap_or_default();
            outcore_vulkan::choose_second(&devices, first.description()).map(|card| card.index)
        });
        Vec::from_iter(second.map(|index| OtherCard { index, vram: None, is_optional: true }))
    }

    /// The most RAM that may be pinned for all cards together. Opening a card may lower it.
    pub fn pin_limit(&self) -> Bytes {
        self.ledger.budget(MemoryId::Pinned).expect("pinned RAM has a budget")
    }

    pub fn set_pin_limit(&self, limit: Bytes) {
        self.ledger.set_budget(MemoryId::Pinned, limit);
    }

    /// A device's budget of VRAM as it is now, or 0.
    pub fn vram_budget(&self, device: &ModelDevice) -> Bytes {
        device.backend.memories().device.and_then(|memory| self.ledger.budget(memory)).unwrap_or_default()
    }

    /// Opens the card at a position of [`Self::beside`], for one model. Its budget is for all models.
    pub fn open_other(
        &self,
        position: usize,
        card: OtherCard,
        options: &Options,
        notices: &mut Vec<Notice>,
    ) -> Result<Gpu, Error> {
        let gpu = open_card(card.index, DeviceId(position as u32 + 1), &self.options)?;
        self.add(&gpu, card.vram.or(self.options.vram), notices)?;
        Ok(gpu.with_features(options.allowed_features()))
    }

    pub(super) fn add(&self, gpu: &Gpu, asked: Option<Bytes>, notices: &mut Vec<Notice>) -> Result<(), Error> {
        gpu.use_workers(self.io_pool.clone());
        let memory = gpu.memories().of(Tier::Vram);
        if !self.open().contains_key(&memory) {
            let card = self.share_of(gpu, Bytes(gpu.description().vram_free));
            let options = Options { vram: asked, ..self.options.clone() };
            let budgets = DeviceBudgets::now(&options, Some(card), notices)?;
            self.ledger.add_device(memory, budgets.vram, budgets.vram_is_ram);
            self.open().insert(memory, OpenCard { asked, budgets });
        }
        self.set_pin_limit(self.pin_limit().min(self.budgets_of(gpu).pinned));
        Ok(())
    }

    /// A GPU that the options list more than once has an equal part of its `free` VRAM for each.
    fn share_of(&self, gpu: &Gpu, free: Bytes) -> Card {
        let index = gpu.description().index;
        let Options { device, other_cards, .. } = &self.options;
        let times = other_cards.iter().filter(|card| card.index == index).count()
            + usize::from(*device == Device::Vulkan(index));
        Card { free: Bytes(free.0 / times.max(1) as u64), ..Card::of(gpu) }
    }

    pub(super) fn budgets_of(&self, gpu: &Gpu) -> DeviceBudgets {
        self.open()[&gpu.memories().of(Tier::Vram)].budgets
    }

    /// Makes a device's budget of VRAM what a new runtime would get now, since other programs come and go.
    pub fn refresh_vram_budget(&self, device: &ModelDevice) -> Result<(), Error> {
        let Some(gpu) = &device.gpu else { return Ok(()) };
        let memory = gpu.memories().of(Tier::Vram);
        let card = self.share_of(gpu, Bytes(gpu.vram_allowed()?));
        let options = Options { vram: self.open()[&memory].asked, ram: Some(Bytes::ZERO), ..self.options.clone() };
        let now = DeviceBudgets::new(&options, Some(card), None, &mut Vec::new())?.vram;
        if let Some((now, before)) = now.zip(self.ledger.budget(memory))
            && now.0.abs_diff(before.0) > before.0 / WAVERING
        {
            self.ledger.set_budget(memory, now);
        }
        Ok(())
    }
}
