//! A device and a plan for a model: everything up to the long load.

use std::sync::Arc;

use outcore_cpu::Cpu;
use outcore_memory::Slab;
use outcore_ops::Graph;
use outcore_ops::probe::Probe;

use crate::device::{Processor, cause_of};
use crate::draft::{Guest, Role};
use crate::executor::Executor;
use crate::packing::Survey;
use crate::planning::Terms;
use crate::self_check::SelfCheck;
use crate::{
    Bytes, ContextSource, Device, Draft, Engine, Error, Estimate, Model, Notice, Options, Plan, Progress, RequestRam,
    context,
};

/// The positions of history that an estimate assumes.
const USUAL_HISTORY: usize = 4096;

/// A model with a device and a plan, and no weights loaded.
pub struct Setup {
    /// The model as it is planned, which may have packed matrices, and as its files have it.
    pub(crate) model: Model,
    pub(crate) raw: Model,
    pub(crate) options: Options,
    pub(crate) processor: Processor,
    pub(crate) terms: Terms,
    pub(crate) plan: Plan,
    /// For the CPU's kernels.
    pub(crate) threads: usize,
    pub(crate) notices: Vec<Notice>,
    /// For each tier.
    pub(crate) refusals_noted: [bool; 2],
    /// Those that have been made, but for pages.
    pub(crate) slabs: Vec<Slab>,
    /// The stamps that the bytes of the model's files had when the cache first saw them.
    pub(crate) first_stamps: Option<Vec<i64>>,
    /// Until it is loaded.
    guest: Option<Box<Guest>>,
}

impl Setup {
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        options.check()?;
        Self::make(model, options, options.outputs())
    }

    /// For steps that no request asks for, and so with no drafter.
    pub(crate) fn with_outputs(model: &Model, options: &Options, outputs: usize) -> Result<Self, Error> {
        options.check()?;
        Self::make(model, &Options { draft: Draft::Off, ..options.clone() }, outputs)
    }

    fn make(model: &Model, options: &Options, outputs: usize) -> Result<Self, Error> {
        if options.request_ram == RequestRam::Ample || outcore_system::address_room().is_some() {
            outcore_cpu::share_one_heap();
        }
        let (model, mut notices) =
            (model.with_kv_types(options.kv_types())?.with_adapters(&options.adapters)?, Vec::new());
        let mut guest = Guest::choose(&model, options)?.map(Box::new);
        let exports = guest.as_ref().is_some_and(|guest| matches!(guest.role, Role::Mtp(_)));
        let model = &model.with_graph(Arc::new(Graph { exports, ..Graph::clone(&model.graph) }));
        let mut processor = Processor::open(options, &mut notices)?;
        let mut terms = Terms::new(options, &processor, outputs, &mut notices)?;
        let mut plan = terms.plan(model, options, &mut processor)?;
        if let Some(guest) = &mut guest {
            terms.drafter = guest.plan(options, &mut processor, terms, plan.context)?;
            plan = terms.plan(model, options, &mut processor).map_err(|it| Guest::crowds_out(it, terms.drafter))?;
        }
        let spared = options.request_ram.spared_by(&plan);
        let roomier = Terms { requests: terms.requests + spared, ..terms };
        // Whole pieces of weights may not fit round it.
        if spared > Bytes::ZERO
            && let Ok(other) = roomier.plan(model, options, &mut processor)
            && (other.on_disk == Bytes::ZERO || plan.on_disk > Bytes::ZERO)
        {
            (terms, plan) = (roomier, other);
        }
        if let Some(folder) = options.cache_dir.as_deref().filter(|_| plan.bytes.disk > Bytes::ZERO)
            && let Err(cause) = context::Spill::probe(folder)
        {
            notices.push(Notice::ContextNotKept { folder: folder.into(), cause: cause.to_string() });
            terms.budgets.disk = Bytes::ZERO;
            plan = terms.plan(model, options, &mut processor).map_err(|_| Error::cache(folder)(cause))?;
        }
        terms.first = Some((plan.context, plan.context_source, plan.minimum_bytes));
        let (context, own) = (plan.context, model.context());
        if plan.context_source == ContextSource::Budgets {
            notices.push(Notice::ContextShortened { context, own });
        } else if context > own {
            notices.push(Notice::ContextBeyondModel { context, own });
        }
        Ok(Self { notices, guest, ..Self::from_parts(model.clone(), options.clone(), processor, (terms, plan)) })
    }

    pub(crate) fn from_parts(
        model: Model,
        options: Options,
        processor: Processor,
        (terms, plan): (Terms, Plan),
    ) -> Self {
        let (raw, threads, (notices, refusals_noted, slabs, guest)) =
            (model.clone(), options.threads(), <_>::default());
        Self {
            model,
            raw,
            options,
            processor,
            terms,
            plan,
            threads,
            notices,
            refusals_noted,
            slabs,
            first_stamps: None,
            guest,
        }
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.processor.name(self.options.isa(), self.threads)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The notices since the last call. Those left untaken pass to the engine.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Refuses a prompt that the engine would refuse.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<(), Error> {
        self.model.check_prompt(prompt, self.plan.context)
    }

    /// Plans with the machine's rates, and says what speed to expect of one conversation. The first time on a
    /// machine, measuring them takes a few seconds.
    pub fn estimate(&mut self) -> Result<Estimate, Error> {
        let rates = self.preview()?;
        Ok(self.plan.estimate(
            &self.model.graph,
            rates,
            1,
            self.plan.context.min(USUAL_HISTORY.max(self.terms.expected)),
            None,
        ))
    }

    /// Checks a GPU's kernels, settles the plan, allocates what it says, and reads the weights. If they are to be
    /// packed, or the cache has yet to know their files, it reads them again, and `progress` starts again, as it does for a
    /// drafter's.
    pub fn load(mut self, progress: Progress) -> Result<Engine, Error> {
        self.recognize_weights(progress)?;
        let mut executor = self.into_executor(progress)?;
        let guest =
            executor.setup.guest.take().map(|guest| Ok::<_, Error>((guest.role, guest.load(&executor, progress)?)));
        Engine::new(executor, guest.transpose()?)
    }

    pub(crate) fn into_executor(mut self, progress: Progress) -> Result<Executor, Error> {
        self.prepare(progress)?;
        if self.needs_rates() {
            self.tune()?;
        }
        Executor::load(self, progress)
    }

    /// Settles what is packed, and which kernels run.
    pub(crate) fn prepare(&mut self, progress: Progress) -> Result<(), Error> {
        self.pack(Survey::Whole, progress)?;
        let Processor::Gpu(gpu, description) = &mut self.processor else { return Ok(()) };
        if self.options.skip_self_check {
            return Ok(());
        }
        let check = SelfCheck::new(Probe::like(&self.model.graph), &mut Cpu::new(self.options.isa(), 1)?)?;
        match check.settle(&mut **gpu, &mut self.notices) {
            Err(error) if self.options.device == Device::Auto => {
                self.notices.push(Notice::GpuFailed { name: description.name.clone(), cause: cause_of(&error) });
                self.processor = Processor::cpu(&self.options, self.threads, true)?;
                let terms = Terms::new(&self.options, &self.processor, self.terms.outputs, &mut Vec::new())?;
                self.terms = Terms { first: self.terms.first, ..terms };
                self.plan_guest()?;
                return self.plan_with_less();
            }
            result => result?,
        }
        self.plan_guest()?;
        self.plan = self.replan(&self.model.clone())?;
        Ok(())
    }

    fn plan_guest(&mut self) -> Result<(), Error> {
        if let Some(guest) = &mut self.guest {
            self.terms.drafter = guest.plan(&self.options, &mut self.processor, self.terms, self.plan.context)?;
        }
        Ok(())
    }

    /// Plans again with less memory than the first plan had. A context that nobody asked for may become shorter.
    pub(crate) fn plan_with_less(&mut self) -> Result<(), Error> {
        self.terms.requests = self.options.request_ram.least(self.options.parallel);
        let terms = Terms { first: None, ..self.terms };
        let Plan { context, context_source, minimum_bytes, .. } = self.plan_on(terms)?;
        if context < self.plan.context {
            self.terms.first = Some((context, context_source, minimum_bytes));
            self.notices.retain(|notice| !matches!(notice, Notice::ContextShortened { .. }));
            self.notices.push(Notice::ContextShortened { context, own: self.model.context() });
        }
        self.plan = self.replan(&self.model.clone())?;
        Ok(())
    }

    pub(crate) fn replan(&mut self, model: &Model) -> Result<Plan, Error> {
        self.terms.plan(model, &self.options, &mut self.processor)
    }

    pub(crate) fn plan_on(&mut self, terms: Terms) -> Result<Plan, Error> {
        terms.plan(&self.model, &self.options, &mut self.processor)
    }
}
