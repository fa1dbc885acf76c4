//! Allocates and fills a plan's slabs. Where the system refuses one, it plans again with what was given, and says so once.

use std::mem::replace;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Instant;

use outcore_cpu::CpuShare;
use outcore_memory::{Bytes, ExpertCache, Slab};
use outcore_ops::Error::OutOfMemory;
use outcore_ops::tamper::{Tamper, Tampered};
use outcore_ops::{Path, SlabOwner, Tier};

use super::model_runner::{ModelRunner, Residency, empty_kv, lacking};
use super::rebalance::RebalancePolicy;
use super::weights::WeightManager;
use crate::error::Error;
use crate::load::{ModelPlan, WeightReader};
use crate::notice::Notice;
use crate::progress::Progress;
use crate::runtime::OwnedSlabs;

impl ModelRunner {
    /// Has the load, and all after it, go through a wrapper round the back end.
    pub fn tamper(&mut self, tamper: Arc<dyn Tamper>) {
        self.device.backend = Arc::new(Tampered::new(self.device.backend.clone(), tamper));
    }

    /// The first load, of the plan as it is now.
    pub fn load(&mut self, progress: Progress) -> Result<(), Error> {
        let started = Instant::now();
        self.slabs = OwnedSlabs::new(self.device.backend.clone());
        while let Err(error) = self.allocate() {
            self.slabs_refused(error, Self::replan_with_less)?;
            self.slabs.release(|_| true);
        }
        self.kv = empty_kv(&self.runtime, &self.device, &self.model, self.plan());
        let spilled = self.plan().bytes.disk;
        self.notices.extend((spilled > Bytes::ZERO).then_some(Notice::ContextSpills(spilled)));
        self.fill(None, progress)?;
        self.rebalance = RebalancePolicy::new(started.elapsed());
        self.residency = Residency::Loaded;
        Ok(())
    }

    /// Grows the lease for another plan, lays that out, and then gives back what the old one had beyond it. After a
    /// failure the plan is the old one, whose weights may have to be laid out again.
    pub(super) fn change_to(&mut self, plan: ModelPlan) -> Result<(), Error> {
        self.grow_lease_for(&plan)?;
        self.earlier_peak_vram = self.peak_vram();
        let before = replace(&mut self.current, plan);
        let is_intact = !self.is_asleep() && self.has_intact_weights();
        // A trade that fails leaves the host copies whole, and a new layout copes with whatever stopped it.
        if is_intact && before.plan.layout.can_trade_to(&self.plan().layout) && self.trade_blocks().is_ok() {
            return Ok(());
        }
        let limit = self.lease.limit;
        self.lay_out().inspect_err(|_| {
            self.current = before;
            self.lease.limit = limit;
        })
    }

    fn grow_lease_for(&self, plan: &ModelPlan) -> Result<(), Error> {
        self.lease.resize(self.lease.held().max(plan.share)).map_err(|shortage| lacking(shortage, &plan.plan))
    }

    /// Gets to the plan by a trade between experts and KV. Each side gives up its VRAM before the other takes any.
    fn trade_blocks(&mut self) -> Result<(), Error> {
        const LAID_OUT: &str = "only weights that are laid out are traded";
        let started = Instant::now();
        self.take_expert_uses();
        self.weights.as_mut().expect(LAID_OUT).finish_uploads()?;
        let planned: Vec<Slab> = self.plan().layout.arena.slabs().filter(Slab::is_expert_block).collect();
        self.slabs.release(|slab| slab.is_expert_block() && !planned.contains(slab));
        let kept = self.slabs.list(Slab::is_expert_block);
        self.kv.refit(self.plan().layout.room)?;
        self.allocate()?;
        let fresh: Vec<Slab> = planned.into_iter().filter(|block| !kept.contains(block)).collect();
        self.weights.as_mut().expect(LAID_OUT).adopt_blocks(&self.current.plan.layout, &fresh)?;
        self.lease.shrink_to(self.current.share);
        self.rebalance.traded(started.elapsed());
        Ok(())
    }

    /// Frees the layout's slabs, fits the pages to the plan, and allocates and fills the plan's slabs. Experts' host
    /// copies stay, if the plan has them in the same places.
    pub(super) fn lay_out(&mut self) -> Result<(), Error> {
        self.take_expert_uses();
        self.weights.as_mut().map_or(Ok(()), WeightManager::finish_uploads)?;
        let started = Instant::now();
        let mut experts = self.weights.take().and_then(WeightManager::into_experts);
        loop {
            let layout = &self.current.plan.layout;
            let planned = layout.arena.slabs().filter(Slab::holds_experts);
            experts = experts
                .filter(|_| layout.experts.has_host_copies() && planned.eq(self.slabs.list(Slab::holds_experts)));
            self.slabs.release(|slab| !(experts.is_some() && slab.holds_experts()));
            self.kv.refit(layout.room)?;
            let Err(error) = self.allocate() else { break };
            // Once there are sequences, the context stays as long as it is.
            self.slabs_refused(error, |runner| {
                let plan = runner.planner().plan(runner.inputs())?;
                runner.grow_lease_for(&plan)?;
                runner.current = plan;
                Ok(())
            })?;
        }
        self.fill(experts, &mut |_, _| Continue(()))?;
        self.lease.shrink_to(self.current.share);
        self.rebalance = RebalancePolicy::new(started.elapsed());
        Ok(())
    }

    /// Makes those of the plan's slabs that are missing.
    fn allocate(&mut self) -> Result<(), outcore_ops::Error> {
        let kept = self.slabs.list(|_| true);
        for slab in self.current.plan.layout.arena.slabs().filter(|slab| !kept.contains(slab)) {
            self.slabs.allocate(slab)?;
        }
        if self.lease.limit.ram < self.limit.ram { self.try_kv_room() } else { Ok(()) }
    }

    /// The KV cache allocates as it grows. Once the system has refused RAM, its room is tried beforehand, so that a
    /// request is not the first to find it missing.
    fn try_kv_room(&mut self) -> Result<(), outcore_ops::Error> {
        let layout = &self.current.plan.layout;
        let missing =
            (layout.room.ram * layout.page_bytes).saturating_sub(self.kv.pool.slab_bytes(Tier::Ram).as_usize());
        let memory = self.device.backend.memories().host;
        let limit = layout.arena.slab_limit();
        let owner = SlabOwner::unique();
        for (index, start) in (0..).zip((0..missing).step_by(limit)) {
            self.slabs.allocate(Slab { id: owner.slab(index), memory, bytes: limit.min(missing - start) })?;
        }
        self.slabs.release(|slab| slab.id.owner == owner);
        Ok(())
    }

    /// Lowers the lease's limit to what the system has given, and plans again. Any other error is returned.
    fn slabs_refused(
        &mut self,
        error: outcore_ops::Error,
        replan: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let OutOfMemory { memory, bytes } = error else { return Err(error.into()) };
        let tier = memory.tier();
        let given = self.kv.pool.slab_bytes(tier) + self.slabs.bytes(|slab| slab.memory == memory);
        let outside_slabs =
            self.plan().accounts.iter().filter(|entry| entry.tier == tier && !entry.account.is_in_slabs());
        let budget = given + Bytes::of(bytes / 2) + outside_slabs.map(|entry| entry.bytes).sum();
        let unrelated = self.current.offer.unrelated;
        let limit = self.lease.limit;
        match tier {
            Tier::Vram => self.lease.limit.vram = budget.saturating_sub(unrelated.vram),
            Tier::Ram => self.lease.limit.ram = budget.saturating_sub(unrelated.ram),
        }
        if replan(self).is_err() {
            self.lease.limit = limit;
            return Err(error.into());
        }
        self.note_refusal(tier);
        Ok(())
    }

    /// Reads the weights into their slabs. With an `earlier` cache, the experts' host copies are there already.
    fn fill(&mut self, earlier: Option<ExpertCache>, progress: Progress) -> Result<(), Error> {
        let on_disk = self.plan().on_disk;
        // RAM that cannot be pinned can still cache the files.
        let beyond_ram = on_disk > Bytes::ZERO && !self.ram_is_withheld();
        if beyond_ram {
            self.notices.push(Notice::OnDisk(on_disk));
        } else if on_disk > Bytes::ZERO {
            self.note_refusal(Tier::Ram);
        }
        let backend = self.device.backend.clone();
        let layout = &self.plan().layout;
        let reader = WeightReader::new(&self.runtime, &self.model, beyond_ram)?;
        reader.load(&*backend, layout, earlier.is_none(), progress)?;
        let io_pool = self.runtime.io_pool().clone();
        let mut weights = WeightManager::new(layout, reader, backend, io_pool, self.cpu_share()?, self.inputs().rates);
        earlier.map_or(Ok(()), |earlier| weights.inherit(&earlier))?;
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
