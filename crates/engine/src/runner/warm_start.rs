//! Spares the first requests their stalls: kernels are compiled beside the load and kept between runs, and the expert cache
//! starts with what the last run used most.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use outcore_memory::{Bytes, Layout};
use outcore_ops::{Limits, Misses, Placement};
use outcore_vulkan::{DeviceKind, Gpu};

use super::model_runner::ModelRunner;
use crate::derived_file::{DerivedFile, Kind};
use crate::error::{Error, unless_interrupted};
use crate::load::PlanInputs;
use crate::progress::Progress;

/// How often a load that waits for the compiler looks for an interrupt.
const POLL: Duration = Duration::from_millis(20);
/// The least time between two writes of the experts' habits, but for the last.
const HABITS_PERIOD: Duration = Duration::from_secs(30);

/// The file of a model's compiled kernels, and how long it was.
pub(crate) struct KeptPipelines {
    gpu: Gpu,
    file: DerivedFile,
    bytes: usize,
}

impl ModelRunner {
    /// The GPU, if its kernels are worth compiling ahead. A software driver would take minutes.
    pub fn gpu_to_warm(&self, even_in_software: bool) -> Option<Gpu> {
        self.device.gpu.clone().filter(|gpu| even_in_software || gpu.description().kind != DeviceKind::Software)
    }

    /// Tells this runner's files from those of other models, and of the model's other cards.
    fn part_name(&self) -> String {
        format!("{:?} in {:?}", self.model.path(), self.device.backend.memories().device)
    }

    /// Gives the driver the kernels that an earlier run of this model has compiled.
    pub fn recall_pipelines(&self, gpu: &Gpu) -> Option<KeptPipelines> {
        let card = gpu.description();
        let key = format!("{}; {}; {}; {}", env!("CARGO_PKG_VERSION"), card.name, card.driver, self.part_name());
        let file =
            DerivedFile::new(self.options.cache_dir.as_deref()?, Kind::Pipelines, &format!("{key}; {}", Gpu::KERNELS));
        let stored = file.read().unwrap_or_default();
        gpu.use_pipeline_cache(&stored);
        Some(KeptPipelines { gpu: gpu.clone(), file, bytes: stored.len() })
    }

    /// Loads the model, while other threads compile every kernel that its steps can need, at any length of context.
    pub fn load_and_compile(&mut self, gpu: &Gpu, progress: Progress) -> Result<(), Error> {
        let graph = self.model.graph.clone();
        let longest = self.planner().plan(PlanInputs { expected: self.plan().context, ..self.inputs() });
        let phases_of = |layout: &Layout| -> Vec<(Limits, Placement)> {
            let phases = layout.prefill.iter().chain([&layout.decode]);
            phases.map(|phase| (phase.limits, layout.streamed(phase, &graph))).collect()
        };
        let mut phases = phases_of(&self.plan().layout);
        phases.extend(longest.iter().flat_map(|it| phases_of(&it.plan.layout)));
        let stop = AtomicBool::new(false);
        let compile = || {
            let mut go_on = || if stop.load(Ordering::Relaxed) { Break(()) } else { Continue(()) };
            // A kernel that fails here is tried again by the step that needs it.
            phases
                .iter()
                .try_for_each(|(limits, placement)| gpu.compile_ahead(&graph, *limits, placement, &mut go_on))
                .ok();
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().spawn_scoped(scope, compile);
            let mut total = 0;
            let mut outcome = self.load(&mut |done, all| {
                total = all;
                progress(done, all)
            });
            while outcome.is_ok() && compiler.as_ref().is_ok_and(|compiler| !compiler.is_finished()) {
                thread::sleep(POLL);
                outcome = unless_interrupted(progress(total, total));
            }
            stop.store(true, Ordering::Relaxed);
            outcome
        })
    }

    /// The habits tell of users' prompts, so they are kept only where context is.
    fn habits_file(&self) -> Option<DerivedFile> {
        let is_wanted = self.inputs().disk > Bytes::ZERO && self.plan().layout.decode.placement.misses != Misses::None;
        let cache_dir = self.options.cache_dir.as_deref().filter(|_| is_wanted)?;
        Some(DerivedFile::new(cache_dir, Kind::ExpertHabits, &self.part_name()))
    }

    /// How often an earlier run chose each expert, or nothing.
    pub(super) fn recall_habits(&self) -> Vec<f32> {
        let stored = self.habits_file().and_then(|file| file.read()).unwrap_or_default();
        stored.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    /// Writes the experts' habits for the next run. Unless this `is_last`, it does so only now and then.
    pub fn keep_habits(&mut self, is_last: bool) {
        self.other_cards.iter_mut().for_each(|card| card.keep_habits(is_last));
        let is_due = is_last || self.habits_kept.is_none_or(|kept| kept.elapsed() >= HABITS_PERIOD);
        if is_due
            && self.counters.steps > 0
            && let (Some(file), Some(weights)) = (self.habits_file(), &self.weights)
        {
            file.write(&weights.experts().habits().iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>()).ok();
            self.habits_kept = Some(Instant::now());
        }
    }
}

impl KeptPipelines {
    /// Writes the file, if kernels have been added.
    pub fn keep(self) {
        if let Some(compiled) = self.gpu.pipeline_cache().filter(|compiled| compiled.len() > self.bytes) {
            self.file.write(&compiled).ok();
        }
    }
}
