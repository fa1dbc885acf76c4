//! The builder of an [`Engine`]: it plans a model and its drafter in a runtime, and then loads them.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use outcore_memory::{Bytes, ContextSource, Estimate, Plan, Rates};
use outcore_ops::Graph;

use crate::engine::Engine;
use crate::error::{Error, cause_of};
use crate::load::packing::Survey;
use crate::load::{ModelPlan, PlanInputs};
use crate::model::Model;
use crate::notice::Notice;
use crate::options::{Draft, Options};
use crate::progress::Progress;
use crate::rig::{DeviceLoss, Rig};
use crate::runner::{CardUse, KeptPipelines, ModelRunner};
use crate::runtime::{ModelDevice, Runtime, Share};
use crate::several_cards::{Divider, Division, share_arithmetic};
use crate::shared_pool::plan_shared_pool;
use crate::speculative::{DraftCandidate, DraftModel, DraftRunner, candidates, drafter_name};

/// The positions of KV that an estimate assumes.
const USUAL_POSITIONS: usize = 4096;
/// A draft model that nobody asked for may shorten the default context by one part in this many.
const CONTEXT_FOR_A_DRAFTER: usize = 16;

/// A model with a device and a plan, and no weights loaded. The memory of that plan is reserved for it.
pub struct Setup {
    draft_model: Option<DraftModel>,
    draft: Option<DraftRunner>,
    /// The name of the draft model, if nobody asked for it.
    found_drafter: Option<String>,
    pub(crate) runner: ModelRunner,
    pub(crate) rig: Rig,
    steps_until_loss: Option<u64>,
    kept_pipelines: Vec<KeptPipelines>,
}

impl Setup {
    /// Plans a model in a [`Runtime`] of its own.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        Self::make(None, model, options, None)
    }

    /// Plans a model in the memory that a runtime's other models leave. The options that [`Runtime::new`] lists are the
    /// runtime's, but that `vram` and `ram` here limit what this model and its drafter take, and `disk` what it spills.
    /// Without limits, a model takes all that it has a use for.
    ///
    /// The runtime's models may step on different threads. A model that [sleeps](Engine::sleep) or is dropped leaves its
    /// memory to others.
    pub fn with_runtime(runtime: &Runtime, model: &Model, options: &Options) -> Result<Self, Error> {
        Self::make(Some(runtime), model, options, None)
    }

    /// With `outputs`, it plans for steps of so many rows of logits that no request asks for, and so with no drafter.
    pub(crate) fn make(
        shared: Option<&Runtime>,
        model: &Model,
        options: &Options,
        outputs: Option<usize>,
    ) -> Result<Self, Error> {
        let mut options = shared.map_or(options.clone(), |runtime| options.on_machine(runtime.options()));
        options.check()?;
        options.draft = if outputs.is_some() { Draft::Off } else { options.draft };
        let model = model.with_kv_types(options.kv_types())?.with_adapters(&options.adapters)?;
        let named = DraftModel::choose(&model, &options)?;
        let candidates = candidates(&model, &options);

        let runtime = shared.map_or_else(|| Runtime::new(&options), |runtime| Ok(runtime.clone()))?;
        let ram = options.ram.unwrap_or(Share::UNLIMITED.ram);
        let pinned = runtime.cards().pin_limit().in_proportion(ram, runtime.budgets().ram);
        let asked = Share { vram: options.vram.unwrap_or(Share::UNLIMITED.vram), ram, pinned };
        let limit = if shared.is_some() { asked } else { Share::UNLIMITED };
        let _planning = runtime.planning();
        let notices = runtime.take_notices();
        let divider = Divider { runtime: &runtime, model: &model, options: &options, limit, outputs };
        let pin_limit = runtime.cards().pin_limit();
        let plan = |draft_model| {
            runtime.cards().set_pin_limit(pin_limit);
            Self::plan_with(divider, draft_model, notices.clone())
        };
        let is_announced = named.is_some() && options.draft == Draft::Auto;
        let mut setup = plan(named)?;
        setup.runner.notices.extend(is_announced.then(|| Notice::Drafter { name: drafter_name(&options) }));
        if candidates.is_empty() {
            return Ok(setup);
        }

        let alone = setup.plan().clone();
        drop(setup);
        let mut left_out = Vec::new();
        for DraftCandidate { name, options } in candidates {
            let planned = DraftModel::choose(&model, &options).and_then(plan);
            match planned.map_err(|error| cause_of(&error)).and_then(|setup| setup.unless_too_dear(&alone)) {
                Ok(mut setup) => {
                    setup.runner.promise_minimum(alone.minimum_bytes);
                    setup.runner.notices.extend(left_out.into_iter().chain([Notice::Drafter { name: name.clone() }]));
                    return Ok(Self { found_drafter: Some(name), ..setup });
                }
                Err(cause) => left_out.push(Notice::DrafterLeftOut { name, cause }),
            }
        }
        let mut setup = plan(None)?;
        setup.runner.notices.extend(left_out);
        Ok(setup)
    }

    /// Says what a draft model costs, if that is more than its guesses could make up for.
    fn unless_too_dear(self, alone: &Plan) -> Result<Self, String> {
        let with = self.plan();
        let expected = self.runner.options.expected_tokens.min(alone.context);
        if with.context < expected.max(alone.context - alone.context / CONTEXT_FOR_A_DRAFTER) {
            Err(format!("it would shorten the context from {} to {} tokens", alone.context, with.context))
        } else if with.on_disk > Bytes::ZERO && alone.on_disk == Bytes::ZERO {
            Err(format!("it would leave {} of the model's weights on disk", with.on_disk))
        } else if with.ubatch < alone.ubatch && with.overflow() > Bytes::ZERO {
            Err(format!("it would shorten a prompt's steps from {} to {} tokens", alone.ubatch, with.ubatch))
        } else {
            Ok(self)
        }
    }

    /// Plans the model on its cards, with a draft model if there is one.
    fn plan_with(divider: Divider, draft_model: Option<DraftModel>, mut notices: Vec<Notice>) -> Result<Self, Error> {
        let Divider { runtime, model, options, .. } = divider;
        let exports = draft_model.as_ref().map(DraftModel::target_states).unwrap_or_default();
        let model = &model.with_graph(Arc::new(Graph::clone(&model.graph).exporting(exports.to_vec())));
        let divider = Divider { model, ..divider };
        let pin_limit = runtime.cards().pin_limit();
        let division = divider.divide(&mut notices)?;
        let has_optional_cards =
            !division.other_cards.is_empty() && options.other_cards.iter().all(|card| card.is_optional);
        match Self::plan_divided(divider, division, draft_model.clone(), notices.clone()) {
            Err(_) if has_optional_cards => {
                runtime.cards().set_pin_limit(pin_limit);
                Self::plan_divided(divider, divider.whole(), draft_model, notices)
            }
            planned => planned,
        }
    }

    /// Plans the first card's part, and the drafter beside it.
    fn plan_divided(
        divider: Divider,
        division: Division,
        draft_model: Option<DraftModel>,
        notices: Vec<Notice>,
    ) -> Result<Self, Error> {
        let Divider { runtime, options, limit, .. } = divider;
        let model = division.first.clone();
        let most_ubatch = division.most_ubatch();
        let plan_runners = |options: &Options, change: &dyn Fn(PlanInputs) -> PlanInputs| {
            let usual = PlanInputs::new(runtime, &model, options, divider.outputs.unwrap_or(options.outputs()));
            let inputs = change(PlanInputs { most_ubatch, ..usual });
            let device = runtime.device_for(options);
            let mut runner = ModelRunner::new(runtime, device, limit, model.clone(), options.clone(), inputs)?;
            let draft = draft_model.as_ref().map(|draft| draft.plan(&runner)).transpose()?;
            if let Some(draft) = &draft {
                runner.replan(inputs).map_err(|error| draft.crowds_out(&error))?;
            }
            Ok::<_, Error>((runner, draft))
        };
        let is_shared = options.shared_pool && options.pages.is_none() && options.parallel > 1;
        let lone_options = Options { parallel: 1, request_ram: options.request_ram.at_most_least(), ..options.clone() };
        let lone = is_shared.then(|| plan_runners(&lone_options, &|inputs| inputs).ok()).flatten();
        let lone = lone
            .map(|(mut runner, _)| spare_ram_for_requests(&mut runner).map(|()| runner.plan().clone()))
            .transpose()?;
        let (mut runner, draft) =
            plan_runners(options, &|inputs| if is_shared { PlanInputs { contexts: 1, ..inputs } } else { inputs })?;
        if let Some(plan) = lone.and_then(|lone| {
            plan_shared_pool(runner.planner(), runner.plan(), runner.inputs(), &lone, lone_options.outputs())
        }) {
            runner.adopt(plan)?;
        }
        runner.notices = notices;
        division.join(&mut runner)?;
        spare_ram_for_requests(&mut runner)?;
        check_spill_file(&mut runner)?;
        runner.promise_context();
        let context = runner.plan().context;
        let own = runner.model.context();
        if runner.plan().context_source == ContextSource::Budgets {
            runner.notices.push(Notice::ContextShortened { context, own });
        } else if context > own {
            runner.notices.push(Notice::ContextBeyondModel { context, own });
        }
        Ok(Self {
            draft_model,
            draft,
            found_drafter: None,
            runner,
            rig: Rig::default(),
            steps_until_loss: None,
            kept_pipelines: Vec::new(),
        })
    }

    /// For tests: has the load and the steps use these in place of the machine's own.
    #[doc(hidden)]
    pub fn rigged(self, rig: Rig) -> Self {
        Self { rig, ..self }
    }

    /// To test a program's recovery: after so many steps, each step finds the device lost.
    pub fn losing_device_after(self, steps: Option<u64>) -> Self {
        Self { steps_until_loss: steps, ..self }
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.runner.device_name()
    }

    /// The plan of the first card, or of the CPU. Its RAM includes what the other cards take.
    pub fn plan(&self) -> &Plan {
        self.runner.plan()
    }

    /// What the model is to have on each of its cards.
    pub fn cards(&self) -> Vec<CardUse> {
        self.runner.card_uses()
    }

    /// The notices since the last call. Those left untaken pass to the engine.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.runner.take_notices()
    }

    /// Refuses a prompt that the engine would refuse.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<(), Error> {
        self.runner.model.check_prompt(prompt, self.plan().context)
    }

    pub(crate) fn has_draft_model(&self) -> bool {
        self.draft.is_some()
    }

    /// The bytes that packing saves.
    pub fn packing_saves(&self) -> Bytes {
        self.runner.packing_saves()
    }

    /// Plans with the machine's rates, and says what speed to expect of one conversation. The first time on a
    /// machine, measuring them takes a few seconds.
    pub fn estimate(&mut self) -> Result<Estimate, Error> {
        // A load reads all weights to pack them, but a sample is enough to plan with.
        self.settle_arithmetic()?;
        self.runner.on_all_cards(|card| card.pack(Survey::Sample, &mut |_, _| Continue(())))?;
        let rates = self.tune()?;
        let positions = self.plan().context.min(USUAL_POSITIONS.max(self.runner.inputs().expected));
        Ok(self.runner.estimate(rates, 1, positions, None))
    }

    /// Checks a GPU's kernels, settles the plan, allocates what it says, and reads the weights. If they are to be
    /// packed, or the cache has yet to know their files, it reads them again, and `progress` starts again, as it does for a
    /// drafter's.
    pub fn load(mut self, progress: Progress) -> Result<Engine, Error> {
        self.runner.recognize_weights(progress)?;
        self.settle(progress)?;
        let loss = Arc::new(DeviceLoss::never());
        let steps_until_loss = self.steps_until_loss;
        if steps_until_loss.is_some() {
            self.runner.tamper(loss.clone());
        }
        let found_drafter = self.found_drafter.clone();
        let (runner, draft) = self.load_runners(progress)?;
        steps_until_loss.into_iter().for_each(|steps| loss.after(steps));
        Engine::new(runner, draft, |error| leave_out(found_drafter, error))
    }

    /// Settles what is packed and which kernels run, and measures the machine if the plan depends on that.
    pub(crate) fn settle(&mut self, progress: Progress) -> Result<(), Error> {
        self.settle_kernels(progress)?;
        let known = self.rig.rates;
        self.runner.on_all_cards(|card| if card.needs_rates() { card.tune(known).map(drop) } else { Ok(()) })
    }

    pub(crate) fn settle_kernels(&mut self, progress: Progress) -> Result<(), Error> {
        self.runner.on_all_cards(|card| card.pack(Survey::Whole, progress))?;
        let recall = |card: &ModelRunner| card.recall_pipelines(&card.gpu_to_warm(self.rig.warms_software)?);
        self.kept_pipelines = self.runner.all_cards().filter_map(recall).collect();
        if self.runner.device.gpu.is_some() && !self.rig.skip_self_check {
            let cards = self.runner.other_cards.len();
            self.check_kernels()?;
            if self.runner.other_cards.len() < cards {
                self.runner.pack(Survey::Whole, progress)?;
            }
        }
        self.settle_arithmetic()
    }

    fn settle_arithmetic(&mut self) -> Result<(), Error> {
        for card in &mut self.runner.other_cards {
            if let Some((gpu, features)) = card.device.gpu.as_ref().zip(self.rig.features_of_other_cards) {
                card.device = ModelDevice::gpu(gpu.with_features(features.and(gpu.features())));
            }
        }
        if share_arithmetic(&mut self.runner) {
            self.runner.on_all_cards(|card| card.replan(card.inputs()))?;
        }
        Ok(())
    }

    fn check_kernels(&mut self) -> Result<(), Error> {
        let runtime = self.runner.runtime.clone();
        let _planning = runtime.planning();
        let check = |card: &mut ModelRunner| {
            let checked = card.check_kernels(self.rig.warms_software).and_then(|()| card.replan(card.inputs()));
            checked.err().map(|error| (card.device_name(), error))
        };
        if let Some((name, error)) = self.runner.other_cards.iter_mut().find_map(check) {
            if self.runner.options.other_cards.iter().any(|card| !card.is_optional) {
                return Err(error);
            }
            self.runner.notices.push(Notice::CardLeftOut { name, cause: cause_of(&error) });
            self.runner.leave_other_cards();
            self.runner.replan_with_less()?;
        }
        self.runner.check_kernels(self.rig.warms_software)?;
        // Other kernels need other working memory. The draft model's old lease goes before its new one is planned.
        self.draft = None;
        let replan = |runner: &mut ModelRunner| match runner.device.gpu {
            Some(_) => runner.replan(runner.inputs()),
            None => runner.replan_with_less(),
        };
        let draft = self.draft_model.as_ref().map(|draft| draft.plan(&self.runner)).transpose();
        match draft.and_then(|draft| replan(&mut self.runner).map(|()| draft)) {
            Ok(draft) => self.draft = draft,
            Err(error) => {
                self.runner.notices.push(leave_out(self.found_drafter.take(), error)?);
                replan(&mut self.runner)?;
            }
        }
        Ok(())
    }

    /// Plans with the machine's rates, and returns them with the disk's.
    pub(crate) fn tune(&mut self) -> Result<Rates, Error> {
        self.runner.other_cards.iter_mut().try_for_each(|card| card.tune(self.rig.rates).map(drop))?;
        let rates = self.runner.tune(self.rig.rates)?;
        self.runner.with_disk_rate(rates)
    }

    /// Loads a model that has no drafter, as it is planned now.
    pub(crate) fn load_runner(self, progress: Progress) -> Result<ModelRunner, Error> {
        self.load_runners(progress).map(|(runner, _)| runner)
    }

    fn load_runners(self, progress: Progress) -> Result<(ModelRunner, Option<DraftRunner>), Error> {
        let Self { mut runner, mut draft, found_drafter, rig, kept_pipelines, .. } = self;
        let load = |runner: &mut ModelRunner, progress: Progress| {
            runner.on_all_cards(|card| {
                match card.gpu_to_warm(rig.warms_software).filter(|_| card.options.compile_ahead) {
                    Some(gpu) => card.load_and_compile(&gpu, progress),
                    None => card.load(progress),
                }
            })?;
            runner.warm_up()
        };
        rig.tamper.into_iter().for_each(|tamper| runner.tamper(tamper));
        runner.vram_pressure.rigged = rig.vram_allowed;
        if let Some(tamper) = rig.tamper_other_cards {
            runner.other_cards.iter_mut().for_each(|card| card.tamper(tamper.clone()));
        }
        load(&mut runner, progress)?;
        let loaded = draft.iter_mut().try_for_each(|DraftRunner { runner: draft, .. }| {
            rig.tamper_drafter.iter().for_each(|tamper| draft.tamper(tamper.clone()));
            draft.recognize_weights(progress)?;
            load(draft, progress)
        });
        if let Err(error) = loaded {
            runner.notices.push(leave_out(found_drafter, error)?);
            draft = None;
            runner.take_up_spare_memory();
        }
        kept_pipelines.into_iter().for_each(KeptPipelines::keep);
        Ok((runner, draft))
    }
}

/// A draft model's failure is a notice if it was `found`, and the error if the user asked for it.
fn leave_out(found: Option<String>, error: Error) -> Result<Notice, Error> {
    match found.filter(|_| !error.is_device_lost() && !matches!(error, Error::Interrupted)) {
        Some(name) => Ok(Notice::DrafterLeftOut { name, cause: cause_of(&error) }),
        None => Err(error),
    }
}

/// Gives a front end's requests the RAM that the model can spare.
fn spare_ram_for_requests(runner: &mut ModelRunner) -> Result<(), Error> {
    let wished = runner.options.request_ram.spared_by(runner.plan());
    // Whole pieces of weights may not fit round it, nor a context that has been promised.
    for spared in [wished, Bytes(wished.0 / 2), Bytes(wished.0 / 4)].into_iter().filter(|&it| it > Bytes::ZERO) {
        let inputs = PlanInputs { requests: runner.inputs().requests + spared, ..runner.inputs() };
        let now = runner.plan();
        let costs_nothing = |it: &ModelPlan| match now.layout.is_crowded() {
            true => it.plan.on_disk == Bytes::ZERO || now.on_disk > Bytes::ZERO,
            false => !it.plan.layout.is_crowded(),
        };
        if let Some(roomier) = runner.planner().plan(inputs).ok().filter(costs_nothing) {
            return runner.adopt(roomier);
        }
    }
    Ok(())
}

/// Plans without the disk if the plan would spill, and its folder takes no file.
fn check_spill_file(runner: &mut ModelRunner) -> Result<(), Error> {
    let Some(cache) = runner.runtime.disk_cache().filter(|_| runner.plan().bytes.disk > Bytes::ZERO) else {
        return Ok(());
    };
    let Err(cause) = cache.spill_file() else { return Ok(()) };
    let folder = cache.cache_dir().to_owned();
    runner.notices.push(Notice::ContextNotKept { folder: folder.clone(), cause: cause.to_string() });
    runner.replan(PlanInputs { disk: Bytes::ZERO, ..runner.inputs() }).map_err(|_| Error::cache(&folder)(cause))
}
