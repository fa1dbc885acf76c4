//! Chooses the context and the chunk size that a pair of budgets can hold.

use outcore_ops::{Graph, Limits, Needs, Tier};

use crate::arena::granules;
use crate::layout::{EARLY_POSITIONS, longest_piece};
use crate::{Account, Arena, Budgets, Bytes, Entry, Layout, Usage};

/// Chunk sizes to start from. A GPU reads weights outside VRAM once a chunk, so it wants large ones.
const GPU_UBATCH: usize = 4096;
const CPU_UBATCH: usize = 512;
/// Below this a GPU's prefill slows down, so it is no price for keeping more weights in VRAM.
const EFFICIENT_UBATCH: usize = 512;
/// The smallest chunk and context that the planner chooses by itself.
const LEAST_UBATCH: usize = 16;
const LEAST_CONTEXT: usize = 512;
/// Scratch takes at most one part in this many of its tier, unless that displaces nothing.
const SCRATCH_SHARE: usize = 6;
const UNLIMITED: Bytes = Bytes(u64::MAX);

/// What is to be run.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub graph: &'a Graph,
    /// From [`outcore_ops::Backend::needs`].
    pub needs: &'a dyn Fn(Limits) -> Needs,
    pub on_gpu: bool,
    /// What the process takes outside the slabs, in RAM.
    pub overhead: &'a [(Account, Bytes)],
    /// The planner chooses these two unless they are given.
    pub context: Option<usize>,
    pub ubatch: Option<usize>,
    pub sequences: usize,
    /// The most rows of logits that one step gives.
    pub outputs: usize,
}

impl Demand<'_> {
    /// The longest context. Positions beyond it are not exact as f32.
    pub const MAX_CONTEXT: usize = 1 << 24;
}

/// What decided the context's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextSource {
    Asked,
    Model,
    /// The budgets hold less than the model's own.
    Budgets,
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// The longest sequence.
    pub context: usize,
    pub context_source: ContextSource,
    /// The most tokens in one step.
    pub ubatch: usize,
    pub budgets: Usage,
    /// What is held once every sequence is full.
    pub bytes: Usage,
    /// The least VRAM that runs, and the least RAM that runs with it.
    pub minimum_bytes: Usage,
    /// Adds up to `bytes`.
    pub accounts: Vec<Entry>,
    pub layout: Layout,
    pub(crate) on_gpu: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error(
        "this model needs at least {} of VRAM with a context of {context}, and the budget (--vram) is {}\n  \
         raise --vram, lower --ubatch-size or --ctx-size, or use --device cpu",
        needed.rounded_up(), available.rounded_down()
    )]
    Vram { needed: Bytes, available: Bytes, context: usize },
    #[error(
        "this model needs at least {} of RAM with a context of {context}, and the budget (--ram) is {}\n  \
         raise --ram, lower --ctx-size, or use a smaller quantization of the model",
        needed.rounded_up(), available.rounded_down()
    )]
    Ram { needed: Bytes, available: Bytes, context: usize },
    #[error(
        "steps of {ubatch} tokens need {} in one piece, and the largest allocation is {}\n  \
         lower --ubatch-size, --ctx-size or --parallel",
        needed.rounded_up(), limit.rounded_down()
    )]
    Step { needed: Bytes, limit: Bytes, ubatch: usize },
    #[error(
        "this model needs {} in one piece, and the largest allocation is {}\n  \
         raise --max-allocation, or use another device",
        needed.rounded_up(), limit.rounded_down()
    )]
    Piece { needed: Bytes, limit: Bytes },
}

/// Decides what goes where. The result depends on nothing but the arguments.
pub fn plan(demand: Demand, budgets: Budgets) -> Result<Plan, PlanError> {
    let planner = Planner { demand, budgets, slab_limit: Arena::new(budgets).slab_limit() };
    let own_context = demand.graph.context.min(Demand::MAX_CONTEXT);
    let least_ubatch = demand.ubatch.unwrap_or(LEAST_UBATCH.max(demand.outputs));
    let least = planner.limits(least_ubatch, demand.context.unwrap_or(own_context.min(LEAST_CONTEXT)));
    let minimum_bytes = planner.minimum(least)?;
    let smallest = planner.lay_out(least, budgets).ok_or_else(|| planner.shortage(least, minimum_bytes))?;

    let usual_context = demand.context.unwrap_or(own_context.min(EARLY_POSITIONS));
    let (ubatch, mut layout) = planner.choose_ubatch(least_ubatch, usual_context).unwrap_or((least_ubatch, smallest));
    let mut too_long = demand.context.unwrap_or(own_context) + 1;
    let mut context = too_long - 1;
    while context > layout.limits.context {
        match planner.lay_out(planner.limits(ubatch, context), budgets) {
            Some(longer) => layout = longer,
            None => too_long = context,
        }
        context = layout.limits.context.midpoint(too_long);
    }

    Ok(Plan {
        context: layout.limits.context,
        context_source: match demand.context {
            Some(_) => ContextSource::Asked,
            None if layout.limits.context == own_context => ContextSource::Model,
            None => ContextSource::Budgets,
        },
        ubatch: layout.limits.tokens,
        budgets: Usage { vram: budgets.of(Tier::Vram), ram: budgets.ram, disk: Bytes::ZERO },
        bytes: layout.full.usage(),
        minimum_bytes,
        accounts: layout.full.accounts(),
        layout,
        on_gpu: demand.on_gpu,
    })
}

struct Planner<'a> {
    demand: Demand<'a>,
    budgets: Budgets,
    slab_limit: usize,
}

impl Planner<'_> {
    fn limits(&self, ubatch: usize, context: usize) -> Limits {
        let Demand { sequences, outputs, .. } = self.demand;
        let tokens = ubatch.min(context * sequences);
        Limits { tokens, outputs: outputs.min(tokens), sequences, context }
    }

    fn lay_out(&self, limits: Limits, budgets: Budgets) -> Option<Layout> {
        let needs =
            Some((self.demand.needs)(limits)).filter(|needs| needs.scratch.max(needs.exchange) <= self.slab_limit);
        Layout::new(self.demand.graph, budgets, self.demand.overhead, limits, needs?).ok()
    }

    fn minimum(&self, least: Limits) -> Result<Usage, PlanError> {
        let (graph, needs) = (self.demand.graph, (self.demand.needs)(least));
        let (piece, limit) = (Bytes::of(longest_piece(graph)), Bytes::of(self.slab_limit));
        if piece > limit {
            return Err(PlanError::Piece { needed: piece, limit });
        }
        let vectors = graph.vectors.iter().map(|vector| vector.length * size_of::<f32>());
        let vram = Bytes::of(vectors.chain([needs.scratch.max(1)]).map(granules).sum());
        let layout =
            self.lay_out(least, Budgets { vram: self.budgets.vram.map(|_| vram), ram: UNLIMITED, ..self.budgets });
        let needed = Bytes::of(needs.scratch.max(needs.exchange));
        Ok(layout.ok_or(PlanError::Step { needed, limit, ubatch: least.tokens })?.full.usage())
    }

    /// Says which budget cannot hold even the least limits.
    fn shortage(&self, least: Limits, minimum: Usage) -> PlanError {
        let context = least.context;
        match self.lay_out(least, Budgets { ram: UNLIMITED, ..self.budgets }) {
            Some(layout) => PlanError::Ram { needed: layout.full.usage().ram, available: self.budgets.ram, context },
            None => PlanError::Vram { needed: minimum.vram, available: self.budgets.of(Tier::Vram), context },
        }
    }

    /// The largest chunk that leaves everything in VRAM, or else the largest whose scratch is modest.
    fn choose_ubatch(&self, least: usize, context: usize) -> Option<(usize, Layout)> {
        let largest = self.demand.ubatch.unwrap_or(if self.demand.on_gpu { GPU_UBATCH } else { CPU_UBATCH });
        let halves = std::iter::successors(Some(largest), |ubatch| Some(ubatch / 2));
        let fitting: Vec<(usize, Layout)> = (halves.take_while(|&ubatch| ubatch > least).chain([least]))
            .filter_map(|ubatch| Some((ubatch, self.lay_out(self.limits(ubatch, context), self.budgets)?)))
            .collect();
        let modest = self.budgets.of(self.budgets.fastest()).as_usize() / SCRATCH_SHARE;
        let resident = fitting.iter().find(|(ubatch, layout)| *ubatch >= EFFICIENT_UBATCH && layout.is_resident());
        let modest = || fitting.iter().find(|(_, layout)| (self.demand.needs)(layout.limits).scratch <= modest);
        resident.or_else(modest).or(fitting.last()).cloned()
    }
}
