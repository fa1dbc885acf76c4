//! Sleep and wake: a runner's lease shrinks while it has nothing to do, and grows again.
//!
//! Pages move down to RAM. If the lease can have RAM for the layout's VRAM too, its slabs are *parked* there byte for
//! byte, and come back at PCIe's rate. Otherwise they are freed, and waking loads them from the model's files.

use outcore_memory::{Account, Bytes, Room, Slab};
use outcore_ops::Error::OutOfMemory;
use outcore_ops::{Fence, MemoryId, Move, Place, Tier};
use outcore_system as system;

use super::model_runner::{ModelRunner, Residency};
use super::weights::WeightManager;
use crate::error::Error;
use crate::notice::Notice;
use crate::runtime::{Offer, Share};

/// More VRAM is no reason for another plan, unless it is more by one part in this many.
const WORTHWHILE_GROWTH: u64 = 64;

fn is_in_vram(slab: &Slab) -> bool {
    slab.memory.tier() == Tier::Vram
}

impl ModelRunner {
    pub fn is_asleep(&self) -> bool {
        self.residency != Residency::Loaded
    }

    pub fn sleep(&mut self) -> Result<(), Error> {
        self.on_all_cards(Self::sleep_on_own_card)
    }

    fn sleep_on_own_card(&mut self) -> Result<(), Error> {
        if self.is_asleep() {
            return Ok(());
        }
        self.kv.flush(None);
        self.kv.free_slab_ahead();
        self.weights.as_mut().map_or(Ok(()), WeightManager::finish_uploads)?;
        self.weights.iter_mut().for_each(WeightManager::drop_programs);
        self.earlier_peak_vram = self.peak_vram();
        self.due = None;
        self.residency = Residency::Unloaded;
        let offer = self.lease.take_free_ram();
        let vacated = self.vacate(&offer);
        self.lease.shrink_to(self.allocated());
        vacated
    }

    /// Frees the VRAM, or on the CPU the weights, and keeps in RAM what the offer has room for.
    fn vacate(&mut self, offer: &Offer) -> Result<(), Error> {
        let pages_in_ram = self.kv.pool.slab_bytes(Tier::Ram);
        let all_pages = pages_in_ram + self.kv.pool.slab_bytes(Tier::Vram);
        let fixed = self.planned_ram(|account| account != Account::Context);
        let available = system::ram().map_or(offer.ram, |ram| Bytes(ram.available.0 / 8 * 7) + pages_in_ram);
        // The RAM for pages and for parked slabs.
        let mut spare = offer.reach().ram.saturating_sub(fixed).min(available);

        let has_vram = offer.vram.is_some();
        let on_card = self.slabs.bytes(is_in_vram);
        let is_intact = self.has_intact_weights();
        let pinned_pages = self.kv.slab_bytes(MemoryId::Pinned);
        // The same, as far as it can be pinned.
        let mut pinnable = offer.reach().pinned.saturating_sub(self.allocated_in(MemoryId::Pinned) - pinned_pages);
        let host = if on_card + all_pages <= pinnable { MemoryId::Pinned } else { MemoryId::Pageable };
        if has_vram && on_card + all_pages <= spare && is_intact && self.copy_slabs(is_in_vram, |it| it.parked(host))? {
            spare -= on_card;
            pinnable -= self.slabs.bytes(|slab| slab.is_parked() && slab.memory == MemoryId::Pinned);
            self.slabs.release(is_in_vram);
            self.residency = Residency::Parked;
        } else {
            let is_freed = |slab: &Slab| !(has_vram && slab.holds_experts());
            spare += self.slabs.bytes(|slab| is_freed(slab) && !is_in_vram(slab));
            pinnable += self.slabs.bytes(|slab| is_freed(slab) && slab.memory == MemoryId::Pinned);
            self.slabs.release(is_freed);
        }

        let awake = self.plan().layout.room;
        // Pages in use must find their way back into the layout's own room.
        let most =
            if self.kv.pool.held() > awake.vram { awake.ram + awake.pageable + awake.spare_ram } else { usize::MAX };
        let pages = (spare.max(pages_in_ram).as_usize() / self.kv.page_bytes).min(most);
        let pageable_pages = self.kv.slab_bytes(MemoryId::Pageable).as_usize() / self.kv.page_bytes;
        let ram = pages.saturating_sub(pageable_pages).min(pinnable.as_usize() / self.kv.page_bytes);
        let room = Room { vram: 0, ram, pageable: pages - ram, disk: awake.disk, spare_ram: 0 };
        if has_vram && self.kv.pool.can_refit(room) {
            self.kv.refit(room)?;
        }
        Ok(())
    }

    /// What the layout gives this model in some accounts of RAM.
    fn planned_ram(&self, counts: impl Fn(Account) -> bool) -> Bytes {
        let sum = |entries: &[outcore_memory::Entry]| -> Bytes {
            entries.iter().filter(|it| it.tier == Tier::Ram && counts(it.account)).map(|it| it.bytes).sum()
        };
        sum(&self.plan().layout.arena.accounts()).saturating_sub(sum(&self.current.offer.accounts))
    }

    /// What the model has at this moment, with its allowances.
    fn allocated(&self) -> Share {
        let in_tier = |tier| self.slabs.bytes(|slab| slab.memory.tier() == tier) + self.kv.pool.slab_bytes(tier);
        let allowances = self.planned_ram(|account| !account.is_in_slabs() && account != Account::SharedVram);
        let shared = if self.runtime.budgets_of(&self.device).vram_is_ram { in_tier(Tier::Vram) } else { Bytes::ZERO };
        Share {
            vram: in_tier(Tier::Vram),
            ram: in_tier(Tier::Ram) + allowances + shared,
            pinned: self.allocated_in(MemoryId::Pinned),
        }
    }

    /// Takes up the VRAM that is free now, and at most `most_vram` on each card. If too little is free, it fails and
    /// stays asleep.
    pub fn wake(&mut self, most_vram: Option<Bytes>) -> Result<(), Error> {
        if !self.is_asleep() {
            return Ok(());
        }
        // Each card takes up its RAM again first, so that one which must plan again cannot take another's.
        for card in self.all_cards().filter(|_| !self.other_cards.is_empty()) {
            card.lease.resize(card.lease.held().max(Share { vram: Bytes::ZERO, ..card.current.share })).ok();
        }
        self.on_all_cards(|card| card.wake_on_own_card(most_vram)).inspect_err(|_| {
            self.other_cards.iter_mut().for_each(|card| drop(card.sleep()));
            self.all_cards().for_each(|card| card.lease.shrink_to(card.allocated()));
        })
    }

    fn wake_on_own_card(&mut self, most_vram: Option<Bytes>) -> Result<(), Error> {
        if !self.is_asleep() {
            return Ok(());
        }
        self.runtime.cards().refresh_vram_budget(&self.device)?;
        self.lease.limit.vram = most_vram.map_or(self.limit.vram, |most| most.min(self.limit.vram));
        self.vram_pressure.usual_limit = None;
        self.vram_pressure.tried = None;
        let woken = self.take_up_memory();
        if woken.is_ok() {
            self.residency = Residency::Loaded;
        }
        self.lease.shrink_to(if woken.is_ok() { self.current.share } else { self.allocated() });
        woken
    }

    fn take_up_memory(&mut self) -> Result<(), Error> {
        let before = self.current.offer.reach().vram;
        let has_grown = self.lease.offer().reach().vram > before + Bytes(before.0 / WORTHWHILE_GROWTH);
        let keeps_plan = !(has_grown && self.plan().layout.is_elastic())
            && self.lease.resize(self.lease.held().max(self.current.share)).is_ok();
        if !keeps_plan {
            let plan = self.planner().plan(self.inputs())?;
            let vram = plan.offer.vram;
            self.release_parked();
            self.change_to(plan)?;
            self.notices.extend(vram.map(|vram| Notice::WokeWith { vram }));
            return Ok(());
        }
        let device = self.device.backend.memories().of(Tier::Vram);
        let unparked = self.residency == Residency::Parked
            && self.lease_for_unparking()
            && self.copy_slabs(Slab::is_parked, |it| it.unparked(device))?;
        self.release_parked();
        if unparked { Ok(self.kv.refit(self.plan().layout.room)?) } else { self.lay_out() }
    }

    /// Where VRAM is RAM, the parked slabs and their twins take it twice for a moment. Returns whether there is room.
    fn lease_for_unparking(&self) -> bool {
        let both = Share { ram: self.allocated().ram + self.slabs.bytes(Slab::is_parked), ..Share::default() };
        !self.runtime.budgets_of(&self.device).vram_is_ram || self.lease.resize(self.lease.held().max(both)).is_ok()
    }

    fn release_parked(&mut self) {
        self.slabs.release(Slab::is_parked);
        self.residency = Residency::Unloaded;
    }

    /// Makes each chosen slab's twin, with the same bytes. Returns false, with none made, if the system refuses one.
    fn copy_slabs(&mut self, chosen: fn(&Slab) -> bool, twin: impl Fn(Slab) -> Slab) -> Result<bool, Error> {
        let originals = self.slabs.list(chosen);
        let mut fences = Vec::new();
        let started = originals.iter().try_for_each(|&slab| {
            self.slabs.allocate(twin(slab))?;
            // This copy goes on while the next slab is made.
            let [from, to] = [slab, twin(slab)].map(|it| Place { slab: it.id, offset: 0 });
            fences.push(self.device.backend.copy(&[Move { from, to, bytes: slab.bytes }])?);
            Ok(())
        });
        let Err(error) = fences.into_iter().try_for_each(Fence::wait).and(started) else { return Ok(true) };
        self.slabs.release(|made| originals.iter().any(|&slab| twin(slab) == *made));
        if matches!(error, OutOfMemory { .. }) { Ok(false) } else { Err(error.into()) }
    }
}
