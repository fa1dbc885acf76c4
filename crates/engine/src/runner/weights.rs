//! Moves weights between memories, before steps and during them, as `outcore_memory` decides.
//!
//! The plan's [`Misses`] says what happens to a chosen expert that is in RAM:
//!
//! - `Fetch`: `fetch.glsl` copies it into a slot of VRAM that [`WeightManager::prepare`] has offered.
//! - `Split`: as `Fetch`, but in the steps that [`MissSplit`] picks, the CPU computes some misses meanwhile. It
//!   computes all that are in pageable RAM, and `prepare` may upload those before a later step.
//! - `InPlace`: kernels read it from RAM, or from a staging buffer. `prepare` may upload it before a later step.
//! - `Cpu`: the CPU computes it, and `prepare` may upload it in the same way.
//!
//! An expert that is on disk is first read into RAM, by the step's [`ExpertReads`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_cpu::{Cpu, CpuShare};
use outcore_memory::{ExpertCache, ExpertUses, Layout, Lookahead, MissSplit, Phase, Rates, StepTime, Transition};
use outcore_ops::{
    Backend, Error, Fence, Inputs, KernelTime, Limits, MatrixId, Misses, Move, Path, Placement, Program, Rows,
};

use super::batch::Batch;
use super::disk_experts::{DiskExperts, ExpertReads};
use super::layer_permits::LayerPermits;
use super::link::Link;
use super::router_copies::RouterCopies;
use super::step_host::{RowTimes, StepHost};
use crate::load::{Extent, WeightReader};
use crate::runtime::{IoPool, Runtime};

/// Experts that may trade places between VRAM and RAM before one step, which waits for them.
const TRADES: usize = 64;
/// With experts on disk, steps trade while they wait for it. Only if so many have not, the next one waits for trades.
const STEPS_WITHOUT_TRADES: usize = 4;
/// The share of a step's time for which uploads in the background may keep PCIe busy.
const UPLOAD_SHARE: f64 = 0.6;
/// The bytes a second that uploads can count on where the host's threads must first copy some of them to pinned RAM.
const PAGEABLE_UPLOAD_RATE: f64 = 16e9;
/// The steps of one token over which the CPU's rate is measured.
const CORRECTION_STEPS: usize = 128;
const PREPARED: &str = "the step has been prepared";

/// What the steps of some sizes run. Each phase keeps its program, and so its recordings, while the other has its turn.
struct PhaseProgram {
    limits: Limits,
    placement: Placement,
    /// It is compiled when it is first needed.
    program: Option<Box<dyn Program>>,
}

/// The rows of one product that are read from disk in every step.
struct RowsOnDisk {
    extents: Arc<[Extent]>,
    /// Whether a step without logits leaves the product out.
    for_logits: bool,
}

pub(crate) struct WeightManager {
    decode: PhaseProgram,
    /// For larger steps, whose workspace is VRAM that holds weights otherwise.
    prefill: Option<PhaseProgram>,
    in_prefill: bool,
    layout: Layout,
    experts: ExpertCache,
    /// Set if some experts have room in neither VRAM nor RAM.
    disk_experts: Option<DiskExperts>,
    /// Of experts that are on their way to VRAM beside the steps.
    uploads: Option<Fence>,
    /// In the order of the graph.
    rows_on_disk: Vec<RowsOnDisk>,
    cpu_share: Option<CpuShare>,
    miss_split: Option<MissSplit>,
    reader: Arc<WeightReader>,
    backend: Arc<dyn Backend>,
    io_pool: IoPool,
    cpu: Cpu,
    rates: Rates,
    /// The bytes a second at which the CPU has attended lately.
    attention_rate: Option<f64>,
    /// Of steps of one token, since the rates were last looked at.
    row_times: Option<RowTimes>,
    last_step: Duration,
    profiling: bool,
    /// Whether a step has begun and not succeeded, so that slabs may lack what they should hold.
    damaged: bool,
    /// Whether a change of layout has freed some of its slabs, and then failed.
    lacks_slabs: bool,
}

impl WeightManager {
    /// It serves once it has [taken over](Self::take_over).
    pub fn new(
        layout: &Layout,
        reader: WeightReader,
        backend: Arc<dyn Backend>,
        runtime: &Runtime,
        cpu_share: Option<CpuShare>,
        rates: Rates,
    ) -> Self {
        let graph = &reader.model().graph;
        let mut rows_on_disk = Vec::new();
        for product in graph.matmul_groups() {
            let runs_of = |&id: &MatrixId| layout.decode.placement.matrices[id.0].iter().map(move |run| (id, run));
            let from_disk = product.matrices.iter().flat_map(runs_of).filter(|(_, run)| run.path == Path::Disk);
            let extents: Arc<[Extent]> = from_disk.map(|(id, run)| Extent::of_run(id, run)).collect();
            let for_logits = graph.shape(product.input).rows == Rows::Outputs;
            rows_on_disk.extend((!extents.is_empty()).then_some(RowsOnDisk { extents, for_logits }));
        }
        let uncompiled = |phase: &Phase| PhaseProgram {
            limits: phase.limits,
            placement: layout.streamed(phase, graph),
            program: None,
        };
        let experts = layout.empty_expert_cache();
        let split_layer = experts.layers().first().filter(|_| layout.decode.placement.misses == Misses::Split);
        let miss_split = split_layer.and_then(|layer| MissSplit::new(&rates, layer, layout.pageable_expert_share()));
        let disk_experts = layout.decode.placement.experts_on_disk.then(|| DiskExperts {
            lookahead: Lookahead::new(experts.layers().len()),
            routers: None,
            steps_since_trades: 0,
        });
        Self {
            decode: uncompiled(&layout.decode),
            prefill: layout.prefill.as_ref().map(uncompiled),
            in_prefill: layout.prefill.is_some(),
            layout: layout.clone(),
            experts,
            disk_experts,
            uploads: None,
            rows_on_disk,
            cpu_share,
            miss_split,
            reader: Arc::new(reader),
            backend,
            io_pool: runtime.io_pool().clone(),
            cpu: runtime.cpu().clone(),
            rates,
            attention_rate: None,
            row_times: None,
            last_step: Duration::ZERO,
            profiling: false,
            damaged: false,
            lacks_slabs: false,
        }
    }

    pub fn is_intact(&self) -> bool {
        !self.damaged && !self.lacks_slabs
    }

    /// Comes before a failed change of layout frees slabs. The others still hold what they should.
    pub fn lose_slabs(&mut self) {
        self.drop_programs();
        self.lacks_slabs = true;
    }

    /// Comes before the layout's slabs are released.
    pub fn drop_programs(&mut self) {
        self.phases().for_each(|phase| phase.program = None);
    }

    fn phases(&mut self) -> impl Iterator<Item = &mut PhaseProgram> {
        self.prefill.iter_mut().chain([&mut self.decode])
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn experts(&self) -> &ExpertCache {
        &self.experts
    }

    /// Waits for all moves. Gives `None` if slabs may lack what they should hold.
    pub fn at_rest(mut self) -> Option<Self> {
        self.disk_experts.iter_mut().for_each(|disk| disk.routers = None);
        (self.move_now(&[]).is_ok() && !self.damaged).then_some(self)
    }

    pub fn drop_programs_unless_for(&mut self, next: &Layout) {
        if !self.layout.runs_like(next) {
            self.drop_programs();
        }
    }

    /// Whether the next manager goes on in decode, with the weights that the prefill workspace holds.
    pub fn keeps_workspace(&self) -> bool {
        !self.in_prefill && self.decode.program.is_some() && self.experts.has_host_copies()
    }

    /// Takes up the slabs that a transition has filled, with what an earlier manager has left and learned.
    pub fn take_over(&mut self, transition: Transition, earlier: Option<Self>, is_trade: bool) -> Result<(), Error> {
        self.experts = transition.experts;
        if let Some(earlier) = earlier {
            self.in_prefill &= !earlier.keeps_workspace();
            self.decode.program = earlier.decode.program;
            if let (Some(own), Some(theirs)) = (&mut self.prefill, earlier.prefill) {
                own.program = theirs.program;
            }
            self.phases().flat_map(|phase| &mut phase.program).for_each(|program| program.forget_scratch());
            if let (Some(own), Some(theirs)) = (&mut self.miss_split, earlier.miss_split) {
                own.inherit(theirs);
            }
            if let (Some(own), Some(theirs)) = (&mut self.disk_experts, earlier.disk_experts) {
                own.lookahead = theirs.lookahead;
            }
            self.attention_rate = earlier.attention_rate;
            self.last_step = earlier.last_step;
            self.profiling = earlier.profiling;
            // Steps that fetch fill a few free slots as they miss.
            if is_trade && self.decode.placement.misses.fetches() {
                return Ok(());
            }
        }
        let moves = self.experts.promote(transition.replacements);
        self.move_now(&moves)
    }

    /// The machine's rates, if the CPU has lately computed its dense rows at another rate than they say. If a busy spell
    /// has left the CPU no rows to time, these are the `calibrated` rates again.
    pub fn corrected_rates(&mut self, calibrated: Rates) -> Option<Rates> {
        let RowTimes { bytes, seconds, .. } = self.row_times.take_if(|times| times.steps >= CORRECTION_STEPS)?;
        if bytes > 0.0 {
            self.rates.corrected_by_cpu(bytes / seconds)
        } else {
            Some(calibrated).filter(|&it| it != self.rates)
        }
    }

    /// The bytes of the experts that steps have chosen since the last call, if they are counted.
    pub fn take_uses(&mut self) -> Option<ExpertUses> {
        Some(self.experts.take_uses()).filter(|_| self.decode.placement.misses != Misses::None)
    }

    /// See [`Program::profile`].
    pub fn profile(&mut self) -> Vec<KernelTime> {
        self.profiling = true;
        let mut all: Vec<KernelTime> = Vec::new();
        let mut indexes = BTreeMap::new();
        for time in self.phases().flat_map(|phase| &mut phase.program).flat_map(|program| program.profile()) {
            let index = *indexes.entry(time.name.clone()).or_insert(all.len());
            match all.get_mut(index) {
                Some(sum) => {
                    *sum = KernelTime { calls: sum.calls + time.calls, seconds: sum.seconds + time.seconds, ..time }
                }
                None => all.push(time),
            }
        }
        all
    }

    pub fn finish_uploads(&mut self) -> Result<(), Error> {
        self.uploads.take().map_or(Ok(()), Fence::wait).inspect_err(|_| self.damaged = true)
    }

    /// Makes these moves, and waits for them and all before.
    fn move_now(&mut self, moves: &[Move]) -> Result<(), Error> {
        self.finish_uploads()?;
        self.backend.copy(moves)?.wait()?;
        self.experts.finish_promotions();
        Ok(())
    }

    /// Makes the moves that come before a step, and returns its inputs to be filled in.
    pub fn prepare(&mut self, batch: &Batch) -> Result<Inputs<'_>, Error> {
        let tokens = batch.tokens();
        self.damaged = true;
        self.move_now(&[])?;
        let is_large = tokens > self.decode.limits.tokens;
        if is_large != self.in_prefill {
            self.switch_phase()?;
        }
        if let Some(disk) = self.disk_experts.as_mut().filter(|disk| disk.routers.is_none()) {
            let (model, room) = (self.reader.model(), self.layout.router_copy_bytes);
            disk.routers =
                Some(RouterCopies::read(model, self.experts.layers(), room, self.cpu.clone(), &self.io_pool)?);
        }
        self.experts.decay_scores(batch.longest_run());
        match self.prefill.as_ref().filter(|_| is_large).unwrap_or(&self.decode).placement.misses {
            Misses::Fetch | Misses::Split => {
                let cpu_costs = self.miss_split.as_mut().and_then(|split| split.cpu_costs(tokens));
                // Where the CPU may take even a layer's only miss, too few are fetched to keep the cache fresh.
                if cpu_costs.is_some_and(|costs| costs.spared == 0) || !self.decode.placement.pageable.slabs.is_empty()
                {
                    self.upload_in_background()?;
                }
                self.experts.offer_victims(tokens, cpu_costs);
            }
            Misses::InPlace | Misses::Cpu if !is_large && !self.experts.has_host_copies() => self.trade()?,
            Misses::InPlace | Misses::Cpu if !is_large => self.upload_in_background()?,
            Misses::None | Misses::InPlace | Misses::Cpu => {}
        }

        let phase = self.prefill.as_mut().filter(|_| is_large).unwrap_or(&mut self.decode);
        if phase.program.is_none() {
            let graph = self.reader.model().graph.clone();
            let program = phase.program.insert(self.backend.compile(graph, phase.limits, phase.placement.clone())?);
            if self.profiling {
                program.profile();
            }
        }
        Ok(phase.program.as_mut().expect(PREPARED).inputs(tokens))
    }

    fn trade(&mut self) -> Result<(), Error> {
        match &mut self.disk_experts {
            Some(disk) if disk.steps_since_trades < STEPS_WITHOUT_TRADES => return Ok(()),
            Some(disk) => disk.steps_since_trades = 0,
            None => {}
        }
        let moves = self.experts.promote(TRADES);
        self.move_now(&moves)
    }

    fn upload_in_background(&mut self) -> Result<(), Error> {
        let is_pageable = !self.decode.placement.pageable.slabs.is_empty();
        let rate = self.rates.link.unwrap_or(0.0).min(if is_pageable { PAGEABLE_UPLOAD_RATE } else { f64::MAX });
        let bytes = self.last_step.as_secs_f64() * UPLOAD_SHARE * rate;
        let count = (bytes as usize / self.experts.bytes_of_each()).max(1);
        // Kernels fetch the pinned experts that they miss.
        let placement = &self.decode.placement;
        let is_wanted = |host_copy| !(is_pageable && placement.misses.fetches()) || placement.pageable.holds(host_copy);
        let moves = self.experts.promote_some(count, count, is_wanted);
        self.uploads = Some(if is_pageable {
            let backend = self.backend.clone();
            let ticket = self.io_pool.spawn(move || backend.copy(&moves)?.wait());
            Fence::new(|| ticket.wait())
        } else {
            self.backend.copy(&moves)?
        });
        Ok(())
    }

    /// Gives prefill its workspace, or gives that VRAM back to weights.
    fn switch_phase(&mut self) -> Result<(), Error> {
        self.in_prefill = !self.in_prefill;
        self.phases().flat_map(|phase| &mut phase.program).for_each(|program| program.forget_scratch());
        let moves = if self.in_prefill {
            self.experts.vacate_workspace()
        } else {
            self.experts.reclaim_workspace();
            // Steps that fetch fill the room as they miss. Otherwise it goes to what the end of the prompt chose most.
            let experts = if self.decode.placement.misses.fetches() { Vec::new() } else { self.experts.promote(0) };
            [self.layout.refill.clone(), experts].concat()
        };
        self.move_now(&moves)
    }

    /// See [`Program::keep`].
    pub fn keep(&mut self, counts: &[usize]) -> Result<(), Error> {
        let phase = self.prefill.as_mut().filter(|_| self.in_prefill).unwrap_or(&mut self.decode);
        phase.program.as_mut().expect(PREPARED).keep(counts)
    }

    /// Runs the step that was prepared.
    pub fn run(&mut self, batch: &Batch, permits: Option<&LayerPermits>, links: Vec<Link>) -> Result<&[f32], Error> {
        let started = Instant::now();
        let runs = batch.runs();
        let gives_logits = runs.iter().any(|run| run.outputs > 0);
        let on_disk = self.rows_on_disk.iter().filter(|rows| gives_logits || !rows.for_logits);
        let before = self.experts.uses();
        let trades = !self.in_prefill && self.layout.uses_vram();
        let expert_reads = (self.disk_experts.as_mut())
            .map(|disk| ExpertReads::new(disk, &self.reader, &self.backend, &self.io_pool, batch.tokens(), trades));
        let mut host = StepHost {
            expert_reads,
            miss_split: &mut self.miss_split,
            row_times: RowTimes::default(),
            experts: &mut self.experts,
            cpu_share: &mut self.cpu_share,
            reader: &self.reader,
            backend: &self.backend,
            io_pool: &self.io_pool,
            unread: on_disk.rev().map(|rows| rows.extents.clone()).collect(),
            reading: None,
            pages: &batch.reader,
            rates: &self.rates,
            attention_rate: &mut self.attention_rate,
            permits,
            links,
        };
        host.read_ahead();
        let phase = self.prefill.as_mut().filter(|_| self.in_prefill).unwrap_or(&mut self.decode);
        let results = phase.program.as_mut().expect(PREPARED).run(&runs, &mut host)?;
        if batch.tokens() == 1 {
            let times = self.row_times.get_or_insert_default();
            times.steps += 1;
            times.bytes += host.row_times.bytes;
            times.seconds += host.row_times.seconds;
        }
        host.expert_reads.take().into_iter().for_each(|reads| reads.finish(host.experts));
        drop(host);
        self.experts.end_step();
        self.last_step = started.elapsed();
        if let Some(split) = self.miss_split.as_mut().filter(|_| !self.in_prefill) {
            let after = self.experts.uses();
            let uses =
                ExpertUses { vram: after.vram - before.vram, ram: after.ram - before.ram, ..ExpertUses::default() };
            let layers = self.experts.layers().len();
            split.observe_step(StepTime {
                tokens: batch.tokens(),
                layers,
                uses,
                seconds: self.last_step.as_secs_f64(),
            });
        }
        self.damaged = false;
        Ok(results)
    }
}
