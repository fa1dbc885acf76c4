//! Improves a runner's first plan with what takes time to learn: how well weights pack, and the machine's rates.

use std::ops::ControlFlow::Continue;

use outcore_memory::{Account, Bytes, Plan, Rates};
use outcore_ops::Error::OutOfMemory;
use outcore_ops::Tier;
use outcore_ops::packing::Packing;

use super::model_runner::ModelRunner;
use crate::error::Error;
use crate::load::packing::{self, Survey};
use crate::load::{ModelPlan, PlanInputs, Planner, WeightReader};
use crate::notice::Notice;
use crate::options::{Numerics, Options};
use crate::progress::Progress;
use crate::runtime::calibration::{Room, SampleMatrix};
use crate::runtime::machine_profile::{self, Profile};

/// How many times faster another mode must be.
const WORTH_A_NOTICE: f64 = 1.5;
/// The least room that is measured in.
const LEAST_ROOM: usize = 1 << 20;

impl ModelRunner {
    /// Packs 16-bit weights if they would otherwise leave VRAM, or RAM, and if none then stay on disk.
    pub fn pack(&mut self, survey: Survey, progress: Progress) -> Result<(), Error> {
        self.model = self.unpacked.clone();
        self.replan(self.inputs())?;
        let suited = self.model.graph.matrices.iter().any(|matrix| Packing::suits(matrix.kind));
        if !(self.options.packing && suited && self.plan().overflow() > Bytes::ZERO) {
            return Ok(());
        }
        let try_with = |survey, progress: Progress| {
            let model = packing::packed(&self.runtime, &self.unpacked, survey, progress)?;
            let helps = |it: &ModelPlan| it.plan.on_disk == Bytes::ZERO && it.plan.overflow() < self.plan().overflow();
            let plan = Planner { model: &model, ..self.planner() }.plan(self.inputs()).ok().filter(helps);
            Ok::<_, Error>(plan.map(|plan| (model, plan)))
        };
        let mut chosen = try_with(Survey::Sample, &mut |_, _| Continue(()))?;
        if chosen.is_some() && survey == Survey::Whole {
            chosen = try_with(survey, progress)?;
        }
        if let Some((model, plan)) = chosen {
            self.adopt(plan)?;
            self.model = model;
        }
        Ok(())
    }

    /// The bytes that packing saves.
    pub fn packing_saves(&self) -> Bytes {
        self.all_cards()
            .map(|card| Bytes::of(card.unpacked.graph.weight_bytes() - card.model.graph.weight_bytes()))
            .sum()
    }

    /// Whether the plan, or the number of threads, depends on the machine's rates.
    pub fn needs_rates(&self) -> bool {
        self.device.gpu.is_none() && self.options.thread_counts().len() > 1 || self.plan().layout.is_elastic()
    }

    /// Finds the machine's rates, unless they are `known`, and plans with them.
    pub fn tune(&mut self, known: Option<Rates>) -> Result<Rates, Error> {
        let runtime = self.runtime.clone();
        let _planning = runtime.planning();
        let Profile { rates, threads } = match known {
            Some(rates) => Profile { rates, threads: self.cpu_threads },
            None => self.machine_profile().inspect_err(|_| self.lease.shrink_to(self.current.share))?,
        };
        if self.device.gpu.is_none() {
            self.runtime.cpu().set_threads(threads)?;
        }
        self.cpu_threads = threads;
        let without_cpu = PlanInputs { rates: Rates { cpu: None, ..rates }, ..self.inputs() };
        let inputs = if self.options.cpu_share { PlanInputs { rates, ..without_cpu } } else { without_cpu };
        // The CPU's share takes a little memory of its own, which the least budgets lack.
        self.replan(inputs).or_else(|_| self.replan(without_cpu))?;
        self.note_faster_numerics(rates);
        Ok(rates)
    }

    /// `exact` keeps 16-bit matrices from the CPU, which over slow PCIe costs more than a user would guess.
    fn note_faster_numerics(&mut self, rates: Rates) {
        let options = Options { numerics: Numerics::Fast, ..self.options.clone() };
        let speed = |plan: &Plan| plan.estimate(&self.model.graph, rates, 1, 0, None).decode_tok_s;
        let fast = Planner { options: &options, ..self.planner() }.plan(self.inputs());
        let times = fast.map_or(1.0, |fast| speed(&fast.plan) / speed(self.plan()));
        self.notices.retain(|notice| !matches!(notice, Notice::FasterNumerics { .. }));
        self.notices.extend((times >= WORTH_A_NOTICE).then_some(Notice::FasterNumerics { times }));
    }

    /// Adds the rate of the model's disk, if the plan uses it.
    pub fn with_disk_rate(&self, rates: Rates) -> Result<Rates, Error> {
        if self.plan().on_disk + self.plan().bytes.disk == Bytes::ZERO || rates.disk.is_some() {
            return Ok(rates);
        }
        Ok(Rates { disk: Some(WeightReader::new(&self.runtime, &self.model, true)?.disk_rate()?), ..rates })
    }

    /// The machine's rates for this model's kind of matrix: as they were kept, or measured now.
    fn machine_profile(&mut self) -> Result<Profile, Error> {
        let sample = SampleMatrix::like(&self.model)?;
        let counts = self.options.thread_counts();
        let isa = self.options.isa();
        // The measuring is done in room that is free, before the weights take it.
        self.lease.resize(self.lease.offer().reach().max(self.lease.held())).ok();
        let mut room = self.room_to_measure();

        let device = self.device.gpu.as_ref().map_or("cpu".into(), |gpu| {
            let card = gpu.description();
            format!("{}, {}, {}, VRAM {}", card.name, card.driver, gpu.features(), room.vram > 0)
        });
        let packed = sample.matrix.packing.map_or("", |_| " packed");
        let version = env!("CARGO_PKG_VERSION");
        let key = format!("{version}; {device}; {isa} on {counts:?} threads; {}{packed}", sample.matrix.kind);
        let folder = self.options.cache_dir.as_deref();
        if let Some(known) = folder.and_then(|folder| machine_profile::recall(folder, &key, counts[0])) {
            return Ok(known);
        }
        let measured = loop {
            let measured = match &self.device.gpu {
                None => sample.cpu(isa, &counts, room.ram),
                Some(gpu) => sample.gpu(gpu, isa, &counts, room),
            };
            let Err(OutOfMemory { memory, .. }) = measured else { break measured? };
            let refused = if memory.tier() == Tier::Vram { &mut room.vram } else { &mut room.ram };
            if *refused <= LEAST_ROOM {
                break measured?;
            }
            *refused /= 4;
        };
        // In little room it has measured caches, which must not mislead a later run.
        let sound = (room.vram == 0 || room.vram >= Room::FULL.vram / 4) && room.ram >= Room::FULL.ram / 4;
        if let Some(folder) = folder.filter(|_| sound)
            && let Err(cause) = machine_profile::keep(folder, &key, measured)
        {
            self.notices.push(Notice::ProfileNotKept { folder: folder.into(), cause: cause.to_string() });
        }
        Ok(measured)
    }

    pub(super) fn room_to_measure(&self) -> Room {
        let arena = &self.plan().layout.arena;
        let pages = arena.accounts().into_iter().filter(|it| (it.tier, it.account) == (Tier::Ram, Account::Context));
        let unmade = arena.slab_bytes(Tier::Ram) + pages.map(|entry| entry.bytes).sum();
        let allowances = (arena.usage().ram - unmade).saturating_sub(self.current.offer.taken.ram);
        let held = self.lease.held();
        let ram = held.ram.saturating_sub(allowances);
        let vram = if self.runtime.budgets_of(&self.device).vram_is_ram { held.vram.min(ram) } else { held.vram };
        let within = |free: Bytes, full: usize| (free.as_usize() / 4 * 3).min(arena.slab_limit()).min(full);
        Room {
            vram: within(vram, Room::FULL.vram),
            ram: within(if self.device.gpu.is_some() { ram.min(held.pinned) } else { ram }, Room::FULL.ram),
        }
    }
}
