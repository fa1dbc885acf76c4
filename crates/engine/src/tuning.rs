//! Improves a setup's first plan with what takes time to learn: the machine's rates, and how well weights pack.

use std::ops::ControlFlow::Continue;

use outcore_ops::Error::OutOfMemory;
use outcore_ops::packing::Packing;

use crate::device::Processor;
use crate::loader::Reader;
use crate::measure::{self, FULL_ROOM, Gauge};
use crate::packing::{self, Survey};
use crate::profile::{self, Profile};
use crate::{Account, Bytes, Error, Model, Notice, Numerics, Options, Plan, Progress, Rates, Setup, Tier};

/// How many times faster another mode must be.
const WORTH_A_NOTICE: f64 = 1.5;
/// The least room that is measured in.
const LEAST_ROOM: usize = 1 << 20;

impl Setup {
    /// Packs 16-bit weights if they would otherwise leave VRAM, or RAM, and if none then stay on disk.
    pub(crate) fn pack(&mut self, survey: Survey, progress: Progress) -> Result<(), Error> {
        self.model = self.raw.clone();
        self.plan = self.replan(&self.raw.clone())?;
        let suited = self.raw.graph.matrices.iter().any(|matrix| Packing::suits(matrix.kind));
        if !(self.options.packing && suited && self.plan.overflow() > Bytes::ZERO) {
            return Ok(());
        }
        let mut try_with = |survey, progress: Progress| {
            let model = packing::packed(&self.raw, self.options.threads(), survey, progress)?;
            let helps = |plan: &Plan| plan.on_disk == Bytes::ZERO && plan.overflow() < self.plan.overflow();
            let plan = self.terms.plan(&model, &self.options, &mut self.processor).ok().filter(helps);
            Ok::<_, Error>(plan.map(|plan| (model, plan)))
        };
        let mut chosen = try_with(Survey::Sample, &mut |_, _| Continue(()))?;
        if chosen.is_some() && survey == Survey::Whole {
            chosen = try_with(survey, progress)?;
        }
        if let Some((model, plan)) = chosen {
            (self.model, self.plan) = (model, plan);
        }
        Ok(())
    }

    /// Whether the plan, or the number of threads, depends on the machine's rates.
    pub(crate) fn needs_rates(&self) -> bool {
        match self.processor {
            Processor::Cpu { .. } if self.options.thread_counts().len() > 1 => true,
            _ => self.plan.layout.is_elastic(),
        }
    }

    /// Finds the machine's rates, and plans with them.
    pub(crate) fn tune(&mut self) -> Result<Rates, Error> {
        let Profile { rates, threads } = match self.options.rates {
            Some(rates) => Profile { rates, threads: self.threads },
            None => self.profile()?,
        };
        if let Processor::Cpu { listed_gpus, .. } = self.processor {
            self.processor = Processor::cpu(&self.options, threads, listed_gpus)?;
        }
        self.threads = threads;
        self.terms.rates = if self.options.cpu_share { rates } else { Rates { cpu: None, ..rates } };
        // The CPU's share takes a little memory of its own, which the least budgets lack.
        self.plan = self.replan(&self.model.clone()).or_else(|_| {
            self.terms.rates.cpu = None;
            self.replan(&self.model.clone())
        })?;
        self.note_faster_numerics(rates);
        Ok(rates)
    }

    /// `exact` keeps 16-bit matrices from the CPU, which on a slow link costs more than a user would guess.
    fn note_faster_numerics(&mut self, rates: Rates) {
        let options = Options { numerics: Numerics::Fast, ..self.options.clone() };
        let speed = |plan: &Plan| plan.estimate(&self.model.graph, rates, 1, 0, None).decode_tok_s;
        let fast = self.terms.plan(&self.model, &options, &mut self.processor);
        let times = fast.map_or(1.0, |fast| speed(&fast) / speed(&self.plan));
        self.notices.retain(|notice| !matches!(notice, Notice::FasterNumerics { .. }));
        self.notices.extend((times >= WORTH_A_NOTICE).then_some(Notice::FasterNumerics { times }));
    }

    /// Adds the rate of the model's disk, if the plan uses it.
    pub(crate) fn with_disk(&self, rates: Rates) -> Result<Rates, Error> {
        if self.plan.on_disk + self.plan.bytes.disk == Bytes::ZERO || rates.disk.is_some() {
            return Ok(rates);
        }
        Ok(Rates { disk: Some(measure::disk(&Reader::new(&self.model, self.options.threads(), true)?)?), ..rates })
    }

    /// The bytes that packing saves.
    pub fn packing_saves(&self) -> Bytes {
        let bytes = |model: &Model| model.graph.matrices.iter().map(|matrix| matrix.stack_bytes()).sum::<usize>();
        Bytes::of(bytes(&self.raw) - bytes(&self.model))
    }

    /// Plans as loading will, but for packing, which it judges from a sample.
    pub(crate) fn preview(&mut self) -> Result<Rates, Error> {
        self.pack(Survey::Sample, &mut |_, _| Continue(()))?;
        let rates = self.tune()?;
        self.with_disk(rates)
    }

    fn profile(&mut self) -> Result<Profile, Error> {
        let (gauge, counts, isa) = (Gauge::like(&self.model)?, self.options.thread_counts(), self.options.isa());
        // The measuring is done in room that the budgets have, before the weights take it.
        let (arena, Plan { budgets, .. }) = (&self.plan.layout.arena, &self.plan);
        let pages = arena.accounts().into_iter().filter(|it| (it.tier, it.account) == (Tier::Ram, Account::Context));
        let unmade = arena.slab_bytes(Tier::Ram) + pages.map(|entry| entry.bytes).sum();
        let free = [budgets.vram, budgets.ram - arena.usage().ram + unmade];
        let free = if self.terms.budgets.vram_is_ram { [free[0].min(free[1]), free[1]] } else { free };
        let mut room = [0, 1].map(|tier| (free[tier].as_usize() / 4 * 3).min(arena.slab_limit()).min(FULL_ROOM[tier]));

        let device = match &self.processor {
            Processor::Cpu { .. } => "cpu".into(),
            Processor::Gpu(gpu, card) => {
                format!("{}, {}, {}, VRAM {}", card.name, card.driver, gpu.features(), room[0] > 0)
            }
        };
        let (packed, version) = (gauge.matrix.packing.map_or("", |_| " packed"), env!("CARGO_PKG_VERSION"));
        let key = format!("{version}; {device}; {isa} on {counts:?} threads; {}{packed}", gauge.matrix.kind);
        let folder = self.options.cache_dir.as_deref();
        if let Some(known) = folder.and_then(|folder| profile::recall(folder, &key, counts[0])) {
            return Ok(known);
        }
        let measured = loop {
            let measured = match &mut self.processor {
                Processor::Cpu { .. } => gauge.cpu(isa, &counts, room[1]),
                Processor::Gpu(gpu, _) => gauge.gpu(&mut **gpu, isa, &counts, room),
            };
            match measured {
                Err(OutOfMemory { tier, .. }) if room[tier as usize] > LEAST_ROOM => room[tier as usize] /= 4,
                measured => break measured?,
            }
        };
        // In little room it has measured caches, which must not mislead a later run.
        let sound = (room[0] == 0 || room[0] >= FULL_ROOM[0] / 4) && room[1] >= FULL_ROOM[1] / 4;
        if let Some((folder, Err(cause))) =
            folder.filter(|_| sound).map(|folder| (folder, profile::keep(folder, &key, measured)))
        {
            self.notices.push(Notice::ProfileNotKept { folder: folder.into(), cause: cause.to_string() });
        }
        Ok(measured)
    }
}
