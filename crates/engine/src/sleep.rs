//! Gives VRAM back while there is nothing to do, and takes it again.
//!
//! Pages move down to RAM. If the budget has room for the layout's VRAM too, its slabs are *parked* there byte for
//! byte, and come back at the link's rate. Otherwise they are freed, and waking loads them from the model's files.

use outcore_memory::{Room, Slab};
use outcore_ops::Error::OutOfMemory;
use outcore_ops::{Backend, Move, Place};
use outcore_system as system;

use crate::device::{self, Card, Processor};
use crate::executor::Executor;
use crate::planning::Terms;
use crate::{Account, Bytes, Engine, Error, Notice, Options, Setup, Tier};

/// Drivers' figures for free VRAM waver. A change under one part in this many is no reason for another plan.
const WAVERING: u64 = 64;

impl Engine {
    /// Frees the VRAM, or on the CPU the weights. Sequences, prefixes and requests are kept, and so are cached pages
    /// as far as RAM has room. Only history that is in use and has room in no other tier stays in VRAM.
    ///
    /// Whatever computes next wakes the engine, and gets the same bits.
    pub fn sleep(&mut self) -> Result<(), Error> {
        self.guest().map_or(Ok(()), Executor::sleep)?;
        self.executor.sleep()
    }

    /// Takes up memory again: the VRAM that the options allow and that is free now, and at most `vram`. If that is not
    /// what it had, it plans again. If too little is free, it fails and stays asleep.
    pub fn wake(&mut self, vram: Option<Bytes>) -> Result<(), Error> {
        self.executor.wake(vram)?;
        self.guest().map_or(Ok(()), |guest| guest.wake(None))
    }

    pub fn is_asleep(&self) -> bool {
        self.executor.asleep
    }
}

impl Executor {
    fn sleep(&mut self) -> Result<(), Error> {
        if self.asleep {
            return Ok(());
        }
        self.flush(None);
        self.setup.processor.backend().start_moves(&[])?;
        (self.peak_vram, self.next_plan, self.asleep) = (self.peak_bytes().vram, None, true);
        let Setup { slabs, plan, terms, .. } = &self.setup;
        let on_card: Vec<Slab> = slabs.iter().copied().filter(|slab| slab.tier == Tier::Vram).collect();
        let [far, near] = [Tier::Vram, Tier::Ram].map(|tier| self.context.pool.slab_bytes(tier));
        let accounts = plan.layout.arena.accounts().into_iter();
        let fixed = accounts.filter(|it| it.tier == Tier::Ram && it.account != Account::Context).map(|it| it.bytes);
        let available = system::ram().map_or(terms.budgets.ram, |ram| Bytes(ram.available.0 / 8 * 7) + near);
        // The RAM for pages and for parked slabs.
        let mut spare = terms.budgets.ram.saturating_sub(fixed.sum()).min(available);
        let (weights, has_vram) = (bytes(&on_card), terms.budgets.vram.is_some());

        if has_vram && weights + far + near <= spare && self.tiers.is_some() && self.copy(&on_card, Slab::parked)? {
            spare -= weights;
            self.release(|slab| slab.tier == Tier::Vram);
        } else {
            let freed = self.release(|slab| !(has_vram && slab.holds_experts()));
            spare += bytes(freed.iter().filter(|slab| slab.tier == Tier::Ram));
        }

        let (own, pool) = (self.setup.plan.layout.room, &self.context.pool);
        // Pages in use must find their way back into the layout's own room.
        let most = if pool.held() > own.vram { own.ram + own.spare_ram } else { usize::MAX };
        let ram = (spare.max(near).as_usize() / self.context.page_bytes).min(most);
        let room = Room { vram: 0, ram, disk: own.disk, spare_ram: 0 };
        if has_vram && pool.can_refit(room) {
            let moved = self.context.refit(self.setup.processor.backend(), room);
            self.renew();
            moved?;
        }
        Ok(())
    }

    pub fn wake(&mut self, most: Option<Bytes>) -> Result<(), Error> {
        if !self.asleep {
            return Ok(());
        }
        let (before, Setup { plan, slabs, .. }) = (self.setup.terms.budgets.vram, &self.setup);
        let now = self.vram_now()?.map(|now| now.min(most.unwrap_or(now)));
        let changed = now.zip(before).is_some_and(|(now, before)| {
            let slack = Bytes(before.0 / WAVERING);
            let limit = (now + slack).min(most.unwrap_or(now + slack));
            limit < plan.layout.arena.usage().vram || now > before + slack && plan.layout.is_elastic()
        });
        let parked: Vec<Slab> = slabs.iter().copied().filter(Slab::is_parked).collect();
        if changed {
            let mut terms: Terms = self.setup.terms;
            terms.budgets.vram = now;
            let plan = self.setup.plan_on(terms)?;
            self.release(Slab::is_parked);
            self.change_to((terms, plan))?;
            self.setup.notices.extend(now.map(|vram| Notice::WokeWith { vram }));
        } else if !parked.is_empty() && self.copy(&parked, Slab::unparked)? {
            self.release(Slab::is_parked);
            let refitted = self.context.refit(self.setup.processor.backend(), self.setup.plan.layout.room);
            self.renew();
            refitted?;
        } else {
            self.release(Slab::is_parked);
            self.lay_out()?;
        }
        self.asleep = false;
        Ok(())
    }

    /// The budget that a load would get now.
    fn vram_now(&self) -> Result<Option<Bytes>, Error> {
        let (Processor::Gpu(gpu, _), Some(card)) = (&self.setup.processor, self.setup.processor.card()) else {
            return Ok(None);
        };
        let card = Card { free: Bytes(gpu.vram_allowed()?), ..card };
        let options = Options { ram: Some(Bytes::ZERO), cache_dir: None, ..self.setup.options.clone() };
        Ok(device::budgets(&options, Some(card), None, &mut Vec::new())?.0.vram)
    }

    /// Makes each slab's twin, with the same bytes. Returns false, with none made, if the system refuses one.
    fn copy(&mut self, slabs: &[Slab], twin: fn(Slab) -> Slab) -> Result<bool, Error> {
        let (backend, mut made) = (self.setup.processor.backend(), Vec::new());
        let result = slabs.iter().try_for_each(|&slab| {
            let new @ Slab { id, tier, bytes } = twin(slab);
            backend.allocate(id, tier, bytes)?;
            made.push(new);
            // This copy goes on while the next slab is made.
            let [from, to] = [slab.id, id].map(|slab| Place { slab, offset: 0 });
            backend.start_moves(&[Move { from, to, bytes }])
        });
        match backend.start_moves(&[]).and(result) {
            Ok(()) => self.setup.slabs.extend(made),
            Err(error) => {
                made.into_iter().for_each(|slab| backend.release(slab.id));
                return if matches!(error, OutOfMemory { .. }) { Ok(false) } else { Err(error.into()) };
            }
        }
        Ok(true)
    }

    fn release(&mut self, which: impl Fn(&Slab) -> bool) -> Vec<Slab> {
        let freed: Vec<Slab> = self.setup.slabs.extract_if(.., |slab| which(slab)).collect();
        freed.iter().for_each(|slab| self.setup.processor.backend().release(slab.id));
        self.renew();
        freed
    }

    fn renew(&mut self) {
        let backend: &dyn Backend = self.setup.processor.backend();
        self.tiers.iter_mut().for_each(|tiers| tiers.renew(backend));
    }
}

fn bytes<'a>(slabs: impl IntoIterator<Item = &'a Slab>) -> Bytes {
    slabs.into_iter().map(|slab| Bytes::of(slab.bytes)).sum()
}
