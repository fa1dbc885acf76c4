//! Brings memory to a plan: at the load, in a trade between weights and KV, and after a sleep or a failure.
//!
//! All of these carry out a [`Transition`], which keeps what is in place already. Where the system refuses a slab, the
//! runner plans again with what was given, and says so once.

use std::mem::replace;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Instant;

use outcore_cpu::CpuShare;
use outcore_memory::{Bytes, Earlier, Room, Slab, Transition};
use outcore_ops::Error::OutOfMemory;
use outcore_ops::tamper::{Tamper, Tampered};
use outcore_ops::{MemoryId, Path, SlabOwner, Tier};

use super::model_runner::{ModelRunner, Residency, empty_kv, lacking};
use super::weights::WeightManager;
use crate::error::Error;
use crate::load::{ModelPlan, WeightReader};
use crate::notice::Notice;
use crate::progress::Progress;
use crate::runtime::{Offer, OwnedSlabs, Share};

impl ModelRunner {
    /// Has the load, and all after it, go through a wrapper round the back end.
    pub fn tamper(&mut self, tamper: Arc<dyn Tamper>) {
        self.device.backend = Arc::new(Tampered::new(self.device.backend.clone(), tamper));
    }

    /// The first load, of the plan as it is now.
    pub fn load(&mut self, progress: Progress) -> Result<(), Error> {
        let started = Instant::now();
        self.slabs = OwnedSlabs::new(self.device.backend.clone());
        while let Err(error) = self.allocate(|_| true).and_then(|()| self.try_kv_room()) {
            self.slabs_refused(error, Self::replan_with_less)?;
            self.slabs.release(|_| true);
        }
        self.kv = empty_kv(&self.runtime, &self.device, &self.model, self.plan());
        let spilled = self.plan().bytes.disk;
        self.notices.extend((spilled > Bytes::ZERO).then_some(Notice::ContextSpills(spilled)));
        self.fill(self.plan().layout.first_load(&self.recall_habits()), None, false, progress)?;
        self.calibrated = self.inputs().rates;
        self.rebalance.changed(started.elapsed(), false);
        self.residency = Residency::Loaded;
        Ok(())
    }

    /// Grows the lease for another plan, moves to that, and then gives back what the old one had beyond it. After a
    /// failure the plan is the old one, whose weights must be laid out again.
    pub(super) fn change_to(&mut self, plan: ModelPlan) -> Result<(), Error> {
        self.grow_lease_for(&plan)?;
        self.earlier_peak_vram = self.peak_vram();
        let before = replace(&mut self.current, plan);
        let limit = self.lease.limit;
        self.lay_out().inspect_err(|_| {
            self.current = before;
            self.lease.limit = limit;
        })
    }

    fn grow_lease_for(&self, plan: &ModelPlan) -> Result<(), Error> {
        self.lease.resize(self.lease.held().max(plan.share)).map_err(|shortage| lacking(shortage, &plan.plan))
    }

    /// Gets from whatever is in memory to the current plan. After a failure, the next call keeps what is still in place.
    pub(super) fn lay_out(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        self.take_expert_uses();
        self.kv.check_fit(self.plan().layout.room)?;
        let was_whole = !self.is_asleep() && self.has_intact_weights();
        let mut earlier = self.weights.take().and_then(WeightManager::at_rest);
        let mut is_trade =
            was_whole && earlier.as_ref().is_some_and(|it| it.layout().can_trade_to(&self.plan().layout));
        let transition = loop {
            earlier.iter_mut().for_each(|earlier| earlier.drop_programs_unless_for(&self.current.plan.layout));
            let transition = self.transition_from(earlier.as_ref());
            let moved = self.move_slabs(&transition).and_then(|()| if is_trade { Ok(()) } else { self.try_kv_room() });
            let Err(error) = moved else { break transition };
            is_trade = false;
            // Once there are sequences, the context stays as long as it is.
            let replanned = self.slabs_refused(error, |runner| {
                let plan = runner.planner().plan(runner.inputs())?;
                runner.kv.check_fit(plan.plan.layout.room)?;
                runner.grow_lease_for(&plan)?;
                runner.current = plan;
                Ok(())
            });
            // Copies may have overwritten slots that the earlier cache counts on.
            earlier = earlier.filter(|_| transition.to_ram.is_empty());
            earlier.iter_mut().for_each(WeightManager::lose_slabs);
            self.slabs.release(|slab| !transition.kept.contains(slab));
            self.kv.free_slab_ahead();
            if let Err(error) = replanned {
                self.weights = earlier;
                return Err(error);
            }
        };
        self.fill(transition, earlier, is_trade, &mut |_, _| Continue(()))?;
        self.lease.shrink_to(self.current.share);
        self.rebalance.changed(started.elapsed(), is_trade);
        Ok(())
    }

    /// Blocks are copied between memories if the budgets have room for both copies meanwhile.
    fn transition_from(&self, earlier: Option<&WeightManager>) -> Transition {
        let layout = &self.plan().layout;
        let Some(weights) = earlier else { return layout.first_load(&self.recall_habits()) };
        let allocated = &self.slabs.list(|_| true);
        let earlier = Earlier {
            layout: weights.layout(),
            experts: weights.experts(),
            keeps_workspace: weights.keeps_workspace(),
            allocated,
            may_copy: true,
        };
        let copying = layout.transition(earlier);
        let vram_is_ram = self.runtime.budgets_of(&self.device).vram_is_ram;
        let in_ram = copying.sources.iter().filter(|slab| vram_is_ram || slab.memory.tier() == Tier::Ram);
        let pinned = copying.sources.iter().filter(|slab| slab.memory == MemoryId::Pinned);
        let meanwhile = Share {
            pinned: self.current.share.pinned + Bytes::of(pinned.map(|slab| slab.bytes).sum()),
            ram: self.current.share.ram + Bytes::of(in_ram.map(|slab| slab.bytes).sum()),
            ..self.current.share
        };
        let pages_fit = !copying.copies_out_of_vram() || self.kv.pool.can_refit(self.room_while_copying());
        if pages_fit && self.lease.resize(self.lease.held().max(meanwhile)).is_ok() {
            return copying;
        }
        layout.transition(Earlier { may_copy: false, ..earlier })
    }

    /// The pages' room while blocks have their new RAM, and have not yet left their VRAM.
    fn room_while_copying(&self) -> Room {
        let room = self.plan().layout.room;
        Room { vram: room.vram.min(self.kv.pool.room_in(Tier::Vram)), ..room }
    }

    /// Frees, allocates and copies. Weights and pages each give up their memory before the other takes any.
    fn move_slabs(&mut self, transition: &Transition) -> Result<(), outcore_ops::Error> {
        let Transition { kept, sources, to_ram, to_vram, .. } = transition;
        self.slabs.release(|slab| !kept.contains(slab) && !sources.contains(slab));
        if transition.copies_out_of_vram() {
            self.kv.refit(self.room_while_copying())?;
        } else {
            self.kv.refit(self.plan().layout.room)?;
        }
        self.allocate(|slab| slab.memory.tier() == Tier::Ram)?;
        self.device.backend.copy(to_ram)?.wait()?;
        self.slabs.release(|slab| slab.memory.tier() == Tier::Vram && sources.contains(slab));
        self.kv.refit(self.plan().layout.room)?;
        self.allocate(|_| true)?;
        self.device.backend.copy(to_vram)?.wait()?;
        self.slabs.release(|slab| sources.contains(slab));
        Ok(())
    }

    /// Makes those of the plan's slabs that are chosen and missing.
    fn allocate(&mut self, chosen: fn(&Slab) -> bool) -> Result<(), outcore_ops::Error> {
        let made = self.slabs.list(|_| true);
        for slab in self.current.plan.layout.arena.slabs().filter(|slab| chosen(slab) && !made.contains(slab)) {
            self.slabs.allocate(slab)?;
        }
        Ok(())
    }

    /// The KV cache allocates as it grows. Once the system has refused RAM, no page has a tier to go down to, so their room
    /// is tried beforehand, and a request is not the first to find it missing.
    fn try_kv_room(&mut self) -> Result<(), outcore_ops::Error> {
        if self.lease.limit.ram >= self.limit.ram && self.lease.limit.pinned >= self.limit.pinned {
            return Ok(());
        }
        self.kv.free_slab_ahead();
        let layout = &self.current.plan.layout;
        let owner = SlabOwner::unique();
        let mut index = 0;
        let memories = self.device.backend.memories();
        let Room { vram, ram, pageable, .. } = layout.room;
        for (memory, pages) in [(memories.of(Tier::Vram), vram), (memories.host, ram), (MemoryId::Pageable, pageable)] {
            let mut missing = (pages * layout.page_bytes).saturating_sub(self.kv.slab_bytes(memory).as_usize());
            while missing > 0 {
                let bytes = missing.min(layout.arena.slab_limit());
                self.slabs.allocate(Slab { id: owner.slab(index), memory, bytes })?;
                missing -= bytes;
                index += 1;
            }
        }
        self.slabs.release(|slab| slab.id.owner == owner);
        Ok(())
    }

    /// Lowers the lease's limit to what the system has given, and plans again. Any other error is returned.
    fn slabs_refused(
        &mut self,
        error: outcore_ops::Error,
        replan: impl Fn(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let OutOfMemory { memory, bytes } = error else { return Err(error.into()) };
        let tier = memory.tier();
        let outside_slabs =
            self.plan().accounts.iter().filter(|entry| entry.tier == tier && !entry.account.is_in_slabs());
        let outside_slabs: Bytes = outside_slabs.map(|entry| entry.bytes).sum();
        let pinned = self.allocated_in(MemoryId::Pinned);
        let Offer { taken, unrelated, .. } = self.current.offer;
        let limit = self.lease.limit;
        // The system would give something less than the slab. Half is likely, and nearly all is the last hope.
        for part in [bytes / 2, bytes - bytes.div_ceil(16)] {
            let given = self.allocated_in(memory) + Bytes::of(part);
            match memory {
                MemoryId::Device(_) => self.lease.limit.vram = (given + outside_slabs).saturating_sub(unrelated.vram),
                MemoryId::Pinned => self.lease.limit.pinned = given + taken.pinned - unrelated.pinned,
                MemoryId::Pageable => {
                    self.lease.limit.ram = (given + pinned + outside_slabs).saturating_sub(unrelated.ram)
                }
            }
            if replan(self).is_ok() {
                self.note_refusal(memory);
                return Ok(());
            }
        }
        self.lease.limit = limit;
        Err(error.into())
    }

    /// Reads what a transition's slabs still lack, and has a new manager take them over.
    fn fill(
        &mut self,
        transition: Transition,
        earlier: Option<WeightManager>,
        is_trade: bool,
        progress: Progress,
    ) -> Result<(), Error> {
        let on_disk = self.plan().on_disk;
        // RAM that the process is refused can still cache the files.
        let beyond_ram = on_disk > Bytes::ZERO && !self.ram_is_withheld();
        if beyond_ram {
            let is_news = earlier.as_ref().is_none_or(|earlier| !earlier.layout().has_weights_on_disk());
            self.notices.extend(is_news.then_some(Notice::OnDisk(on_disk)));
        } else if on_disk > Bytes::ZERO {
            self.note_refusal(MemoryId::Pageable);
        }
        let backend = self.device.backend.clone();
        let layout = &self.plan().layout;
        let reader = WeightReader::new(&self.runtime, &self.model, beyond_ram)?;
        reader.load(&*backend, layout, &transition, progress)?;
        let mut weights =
            WeightManager::new(layout, reader, backend, &self.runtime, self.cpu_share()?, self.inputs().rates);
        weights.take_over(transition, earlier, is_trade)?;
        self.weights = Some(weights);
        Ok(())
    }

    /// What computes the CPU's share of a GPU's steps, if the plan gives it one.
    fn cpu_share(&self) -> Result<Option<CpuShare>, Error> {
        let decode = &self.plan().layout.decode;
        let has_share = decode.placement.misses.uses_cpu()
            || decode.placement.matrices.iter().flatten().any(|run| run.path == Path::Cpu)
            || decode.limits.kv_offload.cpu_tokens > 0;
        if !has_share {
            return Ok(None);
        }
        self.runtime.cpu().set_threads(self.cpu_threads)?;
        let mut share = CpuShare::new(self.runtime.cpu().clone());
        for bias in self.model.graph.expert_biases() {
            share.add_bias(bias, self.model.vector(bias)?);
        }
        Ok(Some(share))
    }
}
