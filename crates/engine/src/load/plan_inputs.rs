//! What the planner is asked: a model's needs on a device, within what its lease is offered.

use outcore_formats::BlockType;
use outcore_memory::{Account, Budgets, Bytes, ContextSource, Demand, Entry, Plan, PlanError, Rates, Usage};
use outcore_ops::Tier;

use crate::error::Error;
use crate::model::Model;
use crate::options::{Numerics, Options};
use crate::runtime::{Lease, ModelDevice, Offer, Runtime, Share};

/// The peak while a tokenizer is built, for each token of the vocabulary.
const TOKENIZER_BYTES_A_TOKEN: usize = 1024;

/// Stands for a desktop that has not been measured yet.
pub(crate) const USUAL_RATES: Rates = Rates {
    vram: Some(400e9),
    link: Some(20e9),
    cpu: Some(50e9),
    together: None,
    disk: None,
    op_seconds: 2e-6,
    handover_seconds: 40e-6,
};

/// Whether a matrix of this type gives the same bits on every device, even on one with float matrix units.
pub(crate) fn has_portable_bits(kind: BlockType) -> bool {
    kind.is_quantized() || kind == BlockType::F32
}

pub(crate) fn tokenizer_bytes(model: &Model) -> Bytes {
    Bytes::of(model.vocabulary() * TOKENIZER_BYTES_A_TOKEN)
}

/// What a plan depends on, beside the model, the options, the device and the lease.
#[derive(Clone, Copy)]
pub(crate) struct PlanInputs {
    pub rates: Rates,
    /// Allowances of RAM: for the model's own tokenizer, for requests beyond their share for each position, and for
    /// whatever else its user keeps.
    pub tokenizer: Bytes,
    pub requests: Bytes,
    pub host_buffers: Bytes,
    /// The same for the driver of a card that is not the runtime's first.
    pub driver: Bytes,
    /// The budget on disk, and whether live KV may spill there.
    pub disk: Bytes,
    pub may_spill: bool,
    /// See the fields of these names in [`Demand`].
    pub contexts: usize,
    pub expected: usize,
    pub min_room_pages: usize,
    pub outputs: usize,
    pub drafts: usize,
    pub most_ubatch: usize,
    pub vram_pages: Option<usize>,
    /// The most RAM that it pins, where its lease is offered more.
    pub most_pinned: Bytes,
    pub promise: Option<Promise>,
}

/// What a model's first plan said. Later plans keep to it while memory allows, since prompts are checked against it.
#[derive(Clone, Copy)]
pub(crate) struct Promise {
    context: usize,
    context_source: ContextSource,
    minimum_bytes: Usage,
}

impl Promise {
    pub fn of(&Plan { context, context_source, minimum_bytes, .. }: &Plan) -> Self {
        Self { context, context_source, minimum_bytes }
    }

    pub fn with_context_of(self, other: &Plan) -> Self {
        Self { minimum_bytes: self.minimum_bytes, ..Self::of(other) }
    }
}

impl PlanInputs {
    /// For a model whose steps give at most `outputs` rows of logits.
    pub fn new(runtime: &Runtime, model: &Model, options: &Options, outputs: usize) -> Self {
        let disk = runtime.budgets().disk;
        Self {
            rates: Rates::default(),
            tokenizer: tokenizer_bytes(model),
            requests: options.request_ram.least(options.parallel),
            host_buffers: Bytes::ZERO,
            driver: Bytes::ZERO,
            disk: options.disk.map_or(disk, |most| most.min(disk)),
            // A context that nobody asked for stays in memory.
            may_spill: options.context.is_some() || options.pages.is_some(),
            contexts: options.parallel,
            expected: options.expected_tokens,
            min_room_pages: 0,
            outputs,
            drafts: options.journaled_drafts().min(outputs.saturating_sub(options.parallel)),
            most_ubatch: usize::MAX,
            vram_pages: None,
            most_pinned: Share::UNLIMITED.pinned,
            promise: None,
        }
    }
}

/// A plan, with what it was made from.
pub(crate) struct ModelPlan {
    pub plan: Plan,
    pub inputs: PlanInputs,
    pub offer: Offer,
    /// What the model's lease must hold for it, until every sequence is full.
    pub share: Share,
}

/// Plans for one model. It changes nothing, so it can try what another model, or other options, would get.
#[derive(Clone, Copy)]
pub(crate) struct Planner<'a> {
    pub runtime: &'a Runtime,
    pub device: &'a ModelDevice,
    pub lease: &'a Lease,
    pub model: &'a Model,
    pub options: &'a Options,
    /// The KV pages that the back end's own RAM has slabs for already.
    pub pages_in_ram: usize,
}

impl Planner<'_> {
    pub fn plan(self, inputs: PlanInputs) -> Result<ModelPlan, Error> {
        let Self { device, model, options, .. } = self;
        let offer = self.lease.offer();
        let overhead: Vec<Entry> = offer.accounts.iter().copied().chain(self.allowances(inputs)).collect();
        let own_bits = device.with_own_bits().is_some() && options.numerics == Numerics::Exact;
        let demand = Demand {
            graph: &model.graph,
            needs: &|limits| device.needs(&model.graph, limits),
            rates: inputs.rates,
            cpu_takes: &|kind| !own_bits || has_portable_bits(kind),
            cpu_attends: !own_bits,
            overhead: &overhead,
            context: inputs.promise.map(|promise| promise.context).or(options.context),
            ubatch: options.ubatch,
            most_ubatch: inputs.most_ubatch,
            sequences: options.parallel,
            contexts: inputs.contexts,
            pages: options.pages,
            vram_pages: inputs.vram_pages,
            expected: inputs.expected,
            min_room_pages: inputs.min_room_pages,
            outputs: inputs.outputs,
            drafts: inputs.drafts,
        };
        let machine = self.runtime.budgets_of(device);
        let budgets = Budgets {
            memories: device.backend.memories(),
            owner: self.lease.owner,
            vram: offer.vram,
            ram: offer.ram,
            pinned: (offer.pinned - offer.taken.pinned).min(inputs.most_pinned),
            disk: if inputs.may_spill { inputs.disk } else { Bytes::ZERO },
            vram_is_ram: machine.vram_is_ram,
            max_allocation: machine.max_allocation,
        };
        let planned = outcore_memory::plan(demand, budgets).or_else(|error| match error {
            // The CPU computes from pageable RAM, which spares pinned buffers. Its real rates come with a later plan.
            PlanError::Pinned { .. } if options.cpu_share && inputs.rates == Rates::default() => {
                outcore_memory::plan(Demand { rates: USUAL_RATES, ..demand }, budgets)
            }
            error => Err(error),
        });
        let mut plan = planned.map_err(|error| match error {
            PlanError::Ram { needed, available, .. } if machine.lacks_address_space => {
                Error::AddressSpace { needed, available }
            }
            error => error.into(),
        })?;
        plan.budgets.disk = inputs.disk;
        if let Some(promise) = inputs.promise {
            plan.context_source = promise.context_source;
            plan.minimum_bytes = promise.minimum_bytes;
        }

        // RAM beyond the plan's serves only pages whose VRAM is refused, and those that an earlier plan has left there.
        let room = &mut plan.layout.room;
        room.spare_ram = room.spare_ram.min(room.vram + self.pages_in_ram.saturating_sub(room.ram));
        let spare = Bytes::of(room.spare_ram * plan.layout.page_bytes);
        let now = plan.layout.arena.usage();
        let most = Share {
            vram: now.vram.max(plan.bytes.vram),
            ram: (now.ram + spare).max(plan.bytes.ram),
            ..Share::default()
        };
        let pinned = device.gpu.as_ref().map_or(Bytes::ZERO, |_| (plan.layout.arena.pinned() + spare).max(plan.pinned));
        Ok(ModelPlan { share: Share { pinned, ..most.saturating_sub(offer.taken) }, plan, inputs, offer })
    }

    /// The RAM that the model takes outside its slabs.
    fn allowances(self, inputs: PlanInputs) -> [Entry; 5] {
        let graph = &self.model.graph;
        // Each reader has a page on its way, as have the disk cache's writer and the spill file.
        let page_buffers = (self.runtime.piece_buffers().count() + 2) * graph.page_bytes;
        // The CPU has its own copy of the biases of experts that it may take from a GPU.
        let biases = graph.expert_biases().into_iter().map(|bias| graph.vectors[bias.0].length * size_of::<f32>());
        let copies = self.device.gpu.as_ref().map_or(0, |_| biases.sum());
        [
            (Account::Process, inputs.host_buffers),
            (Account::Driver, inputs.driver),
            (Account::Tokenizer, inputs.tokenizer),
            (Account::Loader, Bytes::of(page_buffers + copies) + self.model.adapters.bytes()),
            (Account::Requests, inputs.requests),
        ]
        .map(|(account, bytes)| Entry { tier: Tier::Ram, account, bytes })
    }
}
