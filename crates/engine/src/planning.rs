//! What the planner is asked: a model's needs on a device, under some terms.

use outcore_cpu::BYTES_A_THREAD;
use outcore_memory::{Budgets, Demand, PlanError};
use outcore_system as system;

use crate::device::{Processor, budgets};
use crate::{
    Account, BlockType, Bytes, ContextSource, Error, Model, Notice, Numerics, Options, Plan, Rates, Usage, context,
    loader,
};

// What the process takes outside the slabs. These are allowances and not readings, so that a budget that `plan`
// accepts in one process is accepted in the next. A test holds them against the system's figure.
const PROCESS_BYTES: Bytes = Bytes::mib(20);
/// The peak while the tokenizer is built, for each token of the vocabulary.
const TOKENIZER_BYTES_A_TOKEN: usize = 1024;
/// Address space that is mapped and never resident: the stacks of a front end's threads and the unused ends of lists,
/// and the stacks of two threads for each that computes.
const UNTOUCHED_BYTES: Bytes = Bytes::mib(64);
const UNTOUCHED_BYTES_A_THREAD: usize = 4 << 20;

pub(crate) fn tokenizer_bytes(model: &Model) -> Bytes {
    Bytes::of(model.vocabulary() * TOKENIZER_BYTES_A_TOKEN)
}

/// The RAM that a limit on the address space lets the process use. Past that limit, an allocation would abort it.
fn mappable(options: &Options) -> Option<Bytes> {
    let untouched = UNTOUCHED_BYTES + Bytes::of(options.threads() * UNTOUCHED_BYTES_A_THREAD);
    system::address_room().map(|room| room.saturating_sub(untouched))
}

/// What a plan depends on, beside the model, the options and the device.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub budgets: Budgets,
    pub rates: Rates,
    /// Whether the budget for RAM has been lowered to what the system gives, or a driver pins.
    pub ram_withheld: bool,
    /// Whether it has been lowered to what a limit on the address space leaves.
    pub address_bound: bool,
    /// What requests get beyond their share for each position.
    pub requests: Bytes,
    /// The positions of history to be fastest at.
    pub expected: usize,
    /// See [`Demand::backed`].
    pub backed: usize,
    /// The most rows of logits that a step gives.
    pub outputs: usize,
    /// What the first plan said, and later ones keep while memory allows: prompts are checked against it.
    pub first: Option<(usize, ContextSource, Usage)>,
    /// See [`Demand::drafter`].
    pub drafter: [Bytes; 2],
    /// In a [`Guest`]'s own terms: the RAM that it takes outside its slabs and its loader.
    pub guest: Option<Bytes>,
}

impl Terms {
    pub fn new(
        options: &Options,
        processor: &Processor,
        outputs: usize,
        notices: &mut Vec<Notice>,
    ) -> Result<Self, Error> {
        let (mut budgets, ram_withheld) = budgets(options, processor.card(), system::ram(), notices)?;
        let mappable = mappable(options).filter(|&ram| ram < budgets.ram);
        budgets.ram = mappable.unwrap_or(budgets.ram);
        notices.extend(mappable.map(Notice::AddressSpace));
        let expected = options.expected_tokens;
        // Only tuning gives the CPU a share.
        let rates = Rates { cpu: None, ..options.rates.unwrap_or_default() };
        Ok(Self {
            budgets,
            rates,
            ram_withheld: ram_withheld || mappable.is_some(),
            address_bound: mappable.is_some(),
            requests: options.request_ram.least(options.parallel),
            expected,
            backed: 0,
            outputs,
            first: None,
            drafter: [Bytes::ZERO; 2],
            guest: None,
        })
    }

    pub fn plan(self, model: &Model, options: &Options, processor: &mut Processor) -> Result<Plan, Error> {
        let page_buffers = context::buffer_bytes(options.threads(), model.graph.page_bytes);
        // The CPU has its own copy of the biases of experts that it may take.
        let biases =
            model.graph.expert_biases().into_iter().map(|bias| model.graph.vectors[bias.0].length * size_of::<f32>());
        let copies = model.adapters.bytes() + Bytes::of(processor.description().map_or(0, |_| biases.sum()));
        let overhead = [
            (Account::Process, self.guest.unwrap_or(PROCESS_BYTES) + Bytes::of(options.threads() * BYTES_A_THREAD)),
            (Account::Tokenizer, self.guest.map_or(tokenizer_bytes(model), |_| Bytes::ZERO)),
            (Account::Driver, self.guest.map_or(processor.driver_bytes(), |_| Bytes::ZERO)),
            (Account::Loader, loader::buffer_bytes(options.threads()) + page_buffers + copies),
            (Account::Requests, self.guest.map_or(self.requests, |_| Bytes::ZERO)),
        ];
        // The CPU cannot give the bits of float matrix units.
        let own_bits = matches!(processor, Processor::Gpu(gpu, _) if gpu.features().float_matrices)
            && options.numerics == Numerics::Exact;
        let (on_gpu, backend) = (processor.description().is_some(), processor.backend());
        let demand = Demand {
            graph: &model.graph,
            needs: &|limits| backend.needs(&model.graph, limits),
            on_gpu,
            rates: self.rates,
            cpu_takes: &|kind: BlockType| !own_bits || kind.is_quantized() || kind == BlockType::F32,
            cpu_attends: !own_bits,
            overhead: &overhead,
            drafter: self.drafter,
            context: self.first.map(|(context, ..)| context).or(options.context),
            ubatch: options.ubatch,
            sequences: options.parallel,
            pages: options.pages,
            expected: self.expected,
            backed: self.backed,
            outputs: self.outputs,
        };
        // A context that nobody asked for stays in memory.
        let asked = options.context.is_some() || options.pages.is_some();
        let disk = if asked { self.budgets.disk } else { Bytes::ZERO };
        let mut plan = outcore_memory::plan(demand, Budgets { disk, ..self.budgets }).map_err(|error| match error {
            PlanError::Ram { needed, available, .. } if self.address_bound => Error::AddressSpace { needed, available },
            error => error.into(),
        })?;
        plan.budgets.disk = self.budgets.disk;
        if let Some((_, source, minimum)) = self.first {
            (plan.context_source, plan.minimum_bytes) = (source, minimum);
        }
        Ok(plan)
    }
}
