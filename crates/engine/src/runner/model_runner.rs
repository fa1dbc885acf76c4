//! What a runner has, and how it plans within its lease.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use outcore_memory::{Account, Bytes, ExpertUses, Plan, PlanError, Rates, Usage};
use outcore_ops::layout::PAGE;
use outcore_ops::{MemoryId, Tier};
use outcore_system as system;

use super::layer_permits::LayerPermits;
use super::link::SpareBuffers;
use super::read_ahead::ReadAhead;
use super::rebalance::RebalancePolicy;
use super::weights::WeightManager;
use crate::disk_cache::{DiskCache, TreeName};
use crate::error::Error;
use crate::kv::{CacheKey, KvCache, Purpose};
use crate::load::{ModelPlan, PlanInputs, Planner, Promise};
use crate::model::Model;
use crate::notice::Notice;
use crate::options::{CacheOwner, Options};
use crate::progress::Progress;
use crate::runtime::{Lease, ModelDevice, OwnedSlabs, Runtime, Share, Shortage};

/// Where a runner's weights are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Residency {
    /// Where its plan says.
    Loaded,
    /// Its slabs of VRAM have been copied to RAM, and freed.
    Parked,
    /// They must be read from the model's files, but for experts' host copies.
    Unloaded,
}

/// What a runner has done since its load.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub steps: u64,
    pub tokens: u64,
    pub experts: ExpertUses,
}

/// What a runner knows of the VRAM that the system allows it.
#[derive(Default)]
pub(crate) struct VramPressure {
    /// For tests: stands in for the driver.
    pub rigged: Option<Arc<dyn Fn() -> Bytes + Send + Sync>>,
    pub(super) asked: Option<Instant>,
    /// The most that has ever been allowed.
    pub(super) most_allowed: Bytes,
    /// What was allowed when a plan was last made for it.
    pub(super) tried: Option<Bytes>,
    /// The lease's limit, while it is lowered.
    pub(super) usual_limit: Option<Bytes>,
    /// Whether no plan fits in what is allowed.
    pub(super) is_overdrawn: bool,
}

impl VramPressure {
    /// Whether no plan has fitted in what is allowed, since the last call.
    pub fn take_overdrawn(&mut self) -> bool {
        std::mem::take(&mut self.is_overdrawn)
    }

    /// Has the next look plan again, though no other amount is allowed.
    pub fn retry(&mut self) {
        self.tried = None;
    }
}

/// The fields are dropped in this order, so that the lease is given back only once its memory is free.
pub(crate) struct ModelRunner {
    /// The model as it is planned, which may have packed matrices, and as its files have it.
    pub model: Model,
    pub(super) unpacked: Model,
    pub options: Options,
    pub(super) current: ModelPlan,
    pub(super) residency: Residency,
    /// `None` before the load, and after a new layout has failed.
    pub(super) weights: Option<WeightManager>,
    pub kv: KvCache,
    /// The slabs of the layout. The KV cache allocates and tracks its own.
    pub(super) slabs: OwnedSlabs,
    pub device: ModelDevice,
    /// The runners of the graph's other parts, which are its peers, and the buffers of their rows in transit.
    pub other_cards: Vec<ModelRunner>,
    pub(super) spare_buffers: SpareBuffers,
    pub(super) read_ahead: ReadAhead,
    /// For the CPU's kernels.
    pub(super) cpu_threads: usize,
    /// The machine's rates at the load, before steps have corrected any.
    pub(super) calibrated: Rates,
    pub(super) rebalance: RebalancePolicy,
    pub vram_pressure: VramPressure,
    /// The plan that is to replace `current` before the next step.
    pub(super) due: Option<ModelPlan>,
    /// Before the last change of layout.
    pub(super) earlier_peak_vram: Bytes,
    pub(super) counters: Counters,
    /// When the experts' habits were last written.
    pub(super) habits_kept: Option<Instant>,
    /// Set while a step is taken a few layers at a time.
    pub permits: Option<Arc<LayerPermits>>,
    pub notices: Vec<Notice>,
    /// The memories of which the system has refused some that the budgets allow.
    pub(super) refused: BTreeSet<MemoryId>,
    /// What stands for the bytes of the model's files in the cache's keys.
    stamps: Vec<i64>,
    /// The lease's limit as the options give it. A refusal lowers the lease's own.
    pub limit: Share,
    pub lease: Lease,
    pub runtime: Runtime,
}

impl ModelRunner {
    /// Plans a model, and leases what that needs, of at most `limit`. Nothing is allocated.
    pub fn new(
        runtime: &Runtime,
        device: ModelDevice,
        limit: Share,
        model: Model,
        options: Options,
        inputs: PlanInputs,
    ) -> Result<Self, Error> {
        let lease = runtime.lease(&device, limit);
        let planner =
            Planner { runtime, device: &device, lease: &lease, model: &model, options: &options, pages_in_ram: 0 };
        let current = planner.plan(inputs)?;
        lease.resize(current.share).map_err(|shortage| lacking(shortage, &current.plan))?;
        Ok(Self {
            kv: empty_kv(runtime, &device, &model, &current.plan),
            slabs: OwnedSlabs::new(device.backend.clone()),
            stamps: model.file.stamps(),
            unpacked: model.clone(),
            model,
            cpu_threads: options.threads(),
            options,
            current,
            residency: Residency::Unloaded,
            weights: None,
            device,
            other_cards: Vec::new(),
            spare_buffers: SpareBuffers::default(),
            read_ahead: ReadAhead::default(),
            calibrated: Rates::default(),
            rebalance: RebalancePolicy::default(),
            vram_pressure: VramPressure::default(),
            due: None,
            earlier_peak_vram: Bytes::ZERO,
            counters: Counters::default(),
            habits_kept: None,
            permits: None,
            notices: Vec::new(),
            refused: BTreeSet::new(),
            limit,
            lease,
            runtime: runtime.clone(),
        })
    }

    pub fn plan(&self) -> &Plan {
        &self.current.plan
    }

    pub fn inputs(&self) -> PlanInputs {
        self.current.inputs
    }

    /// The devices' names, for people.
    pub fn device_name(&self) -> String {
        let others = self.other_cards.iter().map(|card| format!(" + {}", card.device_name()));
        self.device.name(self.options.isa(), self.cpu_threads) + &others.collect::<String>()
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner {
            runtime: &self.runtime,
            device: &self.device,
            lease: &self.lease,
            model: &self.model,
            options: &self.options,
            pages_in_ram: self.kv.pool.frames_in_host(),
        }
    }

    /// Makes this the plan of a runner that has allocated nothing for another, and resizes the lease to it.
    pub fn adopt(&mut self, plan: ModelPlan) -> Result<(), Error> {
        self.lease.resize(plan.share).map_err(|shortage| lacking(shortage, &plan.plan))?;
        self.current = plan;
        Ok(())
    }

    /// Plans with these inputs, and adopts that plan.
    pub fn replan(&mut self, inputs: PlanInputs) -> Result<(), Error> {
        self.adopt(self.planner().plan(inputs)?)
    }

    /// Has all later plans keep this one's context.
    pub fn promise_context(&mut self) {
        self.current.inputs.promise = Some(Promise::of(self.plan()));
    }

    /// Has its plans give this as the least that runs, which is so without its draft model.
    pub fn promise_minimum(&mut self, minimum_bytes: Usage) {
        self.current.plan.minimum_bytes = minimum_bytes;
        self.promise_context();
    }

    /// Plans again with less memory than the first plan had. A context that nobody asked for may become shorter.
    pub fn replan_with_less(&mut self) -> Result<(), Error> {
        let mut inputs = self.inputs();
        inputs.requests = inputs.requests.min(self.options.request_ram.least(self.options.parallel));
        let fresh = self.planner().plan(PlanInputs { promise: None, ..inputs })?.plan;
        if fresh.context < self.plan().context {
            inputs.promise = Some(Promise::of(&fresh));
            self.notices.retain(|notice| !matches!(notice, Notice::ContextShortened { .. }));
            self.notices.push(Notice::ContextShortened { context: fresh.context, own: self.model.context() });
        }
        self.replan(inputs)
    }

    /// Whether the plan has less RAM than the options allow, because the system gives no more.
    pub(super) fn ram_is_withheld(&self) -> bool {
        self.runtime.budgets_of(&self.device).lacks_address_space || self.refused.contains(&MemoryId::Pageable)
    }

    /// Whether the weights have been laid out, and no failed step has left their slabs in doubt.
    pub(super) fn has_intact_weights(&self) -> bool {
        self.weights.as_ref().is_some_and(WeightManager::is_intact)
    }

    pub(super) fn note_refusal(&mut self, memory: MemoryId) {
        if self.refused.insert(memory) {
            self.notices.push(match memory {
                MemoryId::Device(_) => Notice::VramRefused,
                MemoryId::Pinned => Notice::PinningRefused,
                MemoryId::Pageable => Notice::RamRefused,
            });
        }
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        let of_others = self.other_cards.iter_mut().flat_map(Self::take_notices).collect();
        [std::mem::take(&mut self.notices), self.kv.take_notices(), of_others].concat()
    }

    /// How many pages can be filled between two steps, and are sure to have room in memory.
    pub fn pages_at_once(&self) -> usize {
        (self.plan().ubatch / PAGE).max(1)
    }

    /// Has the disk cache know the model's files by their bytes, whatever their times. That is worth a pass over them
    /// where pages go to disk, and for a server, which runs long enough to meet a `touch`.
    pub fn recognize_weights(&mut self, progress: Progress) -> Result<(), Error> {
        let wanted = self.inputs().disk > Bytes::ZERO || self.options.cache_owner != CacheOwner::default();
        self.stamps = match self.runtime.disk_cache().filter(|_| wanted) {
            Some(cache) => cache.first_stamps(&self.model, progress)?,
            None => self.model.file.stamps(),
        };
        Ok(())
    }

    /// The kernels must have been settled.
    pub fn cache_key(&self, purpose: Purpose) -> Result<CacheKey, Error> {
        CacheKey::new(&self.model, &self.stamps, &self.device, &self.options, purpose)
    }

    /// Starts keeping pages on disk, if there is a budget for that. `target` is the model that prompts are sent to.
    pub fn use_disk_cache(&mut self, key: &CacheKey, target: &Model) {
        let Some(cache) = self.runtime.disk_cache().filter(|_| self.inputs().disk > Bytes::ZERO) else { return };
        let name = TreeName { root: key.root, variant: &key.variant, model: self.model.path(), target: target.path() };
        match cache.tree(&name, self.kv.page_bytes) {
            Ok(tree) => self.kv.use_disk_cache(tree),
            Err(cause) => {
                self.notices
                    .push(Notice::ContextNotKept { folder: cache.cache_dir().into(), cause: cause.to_string() });
            }
        }
    }

    /// What the layout's slabs and the KV cache's take of a memory.
    pub(super) fn allocated_in(&self, memory: MemoryId) -> Bytes {
        self.slabs.bytes(|slab| slab.memory == memory) + self.kv.slab_bytes(memory)
    }

    /// The bytes of the layout's slabs in a tier that hold nothing but experts, or of the others.
    pub fn slab_bytes(&self, tier: Tier, of_experts: bool) -> Bytes {
        self.slabs.bytes(|slab| slab.memory.tier() == tier && slab.holds_experts() == of_experts)
    }

    /// The most VRAM that the model and its drafter have taken.
    pub(super) fn peak_vram(&self) -> Bytes {
        let accounts = self.current.offer.accounts.iter();
        let drafter = accounts.filter(|it| (it.tier, it.account) == (Tier::Vram, Account::Drafter)).map(|it| it.bytes);
        let own = self.plan().layout.arena.slab_bytes(Tier::Vram) + self.kv.pool.slab_bytes(Tier::Vram);
        (own + drafter.sum()).max(self.earlier_peak_vram)
    }

    pub fn peak_bytes(&self) -> Usage {
        let ram = system::peak_resident().unwrap_or(self.plan().bytes.ram);
        Usage { vram: self.peak_vram(), ram, disk: self.disk_bytes() }
    }

    pub fn disk_bytes(&self) -> Bytes {
        let cache = self.runtime.disk_cache().filter(|_| self.kv.has_disk_cache());
        self.kv.spilled_bytes() + cache.map_or(Bytes::ZERO, DiskCache::bytes)
    }

    /// The bytes of the experts that steps have chosen since the last call, if they are counted.
    pub fn take_expert_uses(&mut self) -> Option<ExpertUses> {
        let uses = self.weights.as_mut()?.take_uses()?;
        self.counters.experts = self.counters.experts + uses;
        Some(uses)
    }

    pub fn counters(&mut self) -> Counters {
        self.take_expert_uses();
        let experts =
            self.other_cards.iter_mut().fold(self.counters.experts, |sum, card| sum + card.counters().experts);
        Counters { experts, ..self.counters }
    }
}

pub(super) fn empty_kv(runtime: &Runtime, device: &ModelDevice, model: &Model, plan: &Plan) -> KvCache {
    KvCache::new(runtime, device.backend.clone(), plan.layout.pool(), model.graph.page_bytes, plan.layout.room.disk)
}

/// The error for a plan whose memory another model has taken since it was made.
pub(super) fn lacking(Shortage { memory, needed, budget }: Shortage, plan: &Plan) -> Error {
    let context = plan.context;
    match memory {
        MemoryId::Pinned => PlanError::Pinned { needed, available: budget }.into(),
        MemoryId::Device(_) => PlanError::Vram { needed, available: budget, context }.into(),
        MemoryId::Pageable => PlanError::Ram { needed, available: budget, context }.into(),
    }
}
