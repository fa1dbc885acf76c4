//! A device and a plan for a model: everything up to the long load.

use outcore_cpu::Cpu;
use outcore_memory::Demand;
use outcore_ops::probe::Probe;

use crate::device::{Card, Processor, budgets, cause_of};
use crate::executor::Executor;
use crate::measure::Gauge;
use crate::self_check::SelfCheck;
use crate::{
    Account, Bytes, ContextSource, Device, Engine, Error, Estimate, Model, Notice, Options, Plan, Progress, Rates,
    Tier, loader, system,
};

// What the process takes outside the slabs. These are allowances and not readings, so that a budget that `plan`
// accepts in one process is accepted in the next. A test holds them against the system's figure.
const PROCESS_BYTES: Bytes = Bytes::mib(20);
const BYTES_A_THREAD: usize = 256 << 10;
/// The peak while the tokenizer is built, for each token of the vocabulary.
const TOKENIZER_BYTES_A_TOKEN: usize = 1024;

/// A model with a device and a plan, and no weights loaded.
pub struct Setup {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) processor: Processor,
    pub(crate) plan: Plan,
    /// The most rows of logits that a step gives.
    outputs: usize,
    pub(crate) notices: Vec<Notice>,
}

impl Setup {
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        Self::with_outputs(model, options, options.parallel)
    }

    pub(crate) fn with_outputs(model: &Model, options: &Options, outputs: usize) -> Result<Self, Error> {
        options.check()?;
        let mut notices = Vec::new();
        let mut processor = Processor::open(options, &mut notices)?;
        let plan = plan(model, options, &mut processor, outputs, &mut notices)?;
        Ok(Self { model: model.clone(), options: options.clone(), processor, plan, outputs, notices })
    }

    /// The device's name, for people.
    pub fn device(&self) -> String {
        self.processor.name(&self.options)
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

    /// The speed to expect of one short sequence. This measures the device, which takes about a second.
    pub fn estimate(&mut self) -> Result<Estimate, Error> {
        let rates = self.measure()?;
        Ok(self.plan.estimate(&self.model.graph, rates, 1, 0))
    }

    /// Checks a GPU's kernels, allocates what the plan says, and reads the weights.
    pub fn load(mut self, progress: Progress) -> Result<Engine, Error> {
        self.check_kernels()?;
        Ok(Engine::new(Executor::load(self, progress)?))
    }

    /// Measures in part of the room that the weights will take.
    pub(crate) fn measure(&mut self) -> Result<Rates, Error> {
        let arena = self.plan.layout.pool.arena();
        let room =
            [Tier::Vram, Tier::Ram].map(|tier| (arena.slab_bytes(tier).as_usize() / 4 * 3).min(arena.slab_limit()));
        let on_gpu = self.processor.description().is_some();
        Gauge::like(&self.model.graph).rates(self.processor.backend(), on_gpu, room)
    }

    /// Runs the self-check on a GPU, and plans again if that changes the kernels or the device.
    pub(crate) fn check_kernels(&mut self) -> Result<(), Error> {
        let Processor::Gpu(gpu, description) = &mut self.processor else { return Ok(()) };
        let features = gpu.features();
        let check = SelfCheck::new(Probe::like(&self.model.graph), &mut Cpu::new(self.options.isa(), 1)?)?;
        match check.settle(&mut **gpu, &mut self.notices) {
            Ok(()) if gpu.features() == features => return Ok(()),
            Ok(()) => {}
            Err(error) if self.options.device == Device::Auto => {
                self.notices.push(Notice::GpuFailed { name: description.name.clone(), cause: cause_of(&error) });
                self.processor = Processor::cpu(&self.options, true)?;
            }
            Err(error) => return Err(error),
        }
        let (before, mut notices) = (self.plan.context, Vec::new());
        self.plan = plan(&self.model, &self.options, &mut self.processor, self.outputs, &mut notices)?;
        notices.retain(|notice| matches!(notice, Notice::ContextShortened { context, .. } if *context != before));
        self.notices.extend(notices);
        Ok(())
    }
}

fn plan(
    model: &Model,
    options: &Options,
    processor: &mut Processor,
    outputs: usize,
    notices: &mut Vec<Notice>,
) -> Result<Plan, Error> {
    let card = processor.description().map(Card::from);
    let budgets = budgets(options, card, system::ram(), notices)?;
    let overhead = [
        (Account::Process, PROCESS_BYTES + Bytes::of(options.threads() * BYTES_A_THREAD)),
        (Account::Tokenizer, Bytes::of(model.vocabulary() * TOKENIZER_BYTES_A_TOKEN)),
        (Account::Driver, processor.driver_bytes()),
        (Account::Loader, loader::buffer_bytes(options.threads())),
    ];
    let backend = processor.backend();
    let demand = Demand {
        graph: &model.graph,
        needs: &|limits| backend.needs(&model.graph, limits),
        on_gpu: card.is_some(),
        overhead: &overhead,
        context: options.context,
        ubatch: options.ubatch,
        sequences: options.parallel,
        outputs,
    };
    let plan = outcore_memory::plan(demand, budgets)?;
    let (context, own) = (plan.context, model.context());
    if plan.context_source == ContextSource::Budgets {
        notices.push(Notice::ContextShortened { context, own });
    } else if context > own {
        notices.push(Notice::ContextBeyondModel { context, own });
    }
    Ok(plan)
}
