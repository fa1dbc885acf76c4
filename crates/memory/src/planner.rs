//! Chooses the context and the chunk size that the budgets can hold, and how much VRAM weights give up to pages.

use outcore_formats::BlockType;
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, KvOffload, Limits, Needs, Place, Tier};

use crate::arena::granules;
use crate::context::{self, EARLY_POSITIONS, Wanted};
use crate::division::Contents;
use crate::{Arena, Budgets, Bytes, Entry, Layout, Rates, Usage};

/// Chunk sizes to start from. A GPU reads weights outside VRAM once a chunk, so it wants large ones.
const GPU_UBATCH: usize = 4096;
const CPU_UBATCH: usize = 512;
/// Below this a GPU's prefill slows down, so it is no price for keeping more weights in VRAM.
const EFFICIENT_UBATCH: usize = 512;
/// The smallest chunk and context that the planner chooses by itself.
const LEAST_UBATCH: usize = 16;
const LEAST_CONTEXT: usize = 512;
/// A context shorter than this is too high a price for keeping weights off the disk.
const USEFUL_CONTEXT: usize = 2048;
/// Scratch takes at most one part in this many of its tier, unless that displaces nothing; or if it is only borrowed.
const SCRATCH_SHARE: usize = 6;
const BORROWED_SHARE: usize = 3;
/// Where weights stay on disk, the context takes at most one part in this many of RAM.
const CONTEXT_SHARE: usize = 6;
/// How many shares of VRAM for pages are tried.
const RESERVATIONS: usize = 8;
const UNLIMITED: Bytes = Bytes(u64::MAX);

/// What is to be run.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub graph: &'a Graph,
    /// From [`outcore_ops::Backend::needs`].
    pub needs: &'a dyn Fn(Limits) -> Needs,
    /// Without a rate for the CPU, it gets no share of a GPU's work.
    pub rates: Rates,
    /// Whether the CPU may take a matrix of some type from a GPU.
    pub cpu_takes: &'a dyn Fn(BlockType) -> bool,
    /// Whether it may attend for one.
    pub cpu_attends: bool,
    /// What the budgets must hold beside this model's slabs: the process's allowances, and other models.
    pub overhead: &'a [Entry],
    /// The planner chooses these two unless they are given.
    pub context: Option<usize>,
    pub ubatch: Option<usize>,
    pub sequences: usize,
    /// The pool's pages. Default: enough for every sequence to be full.
    pub pages: Option<usize>,
    /// The most of them that VRAM holds. Default: all that weights leave room for.
    pub vram_pages: Option<usize>,
    /// The positions of history to be fastest at.
    pub expected: usize,
    /// The least pages that a layout has room for, where it leaves out the rest until they are needed.
    pub backed: usize,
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
    /// The pages that a full sequence takes beside its history, for layers that are recurrent or have a window.
    pub state_pages: usize,
    pub budgets: Usage,
    /// What is held once every sequence is full.
    pub bytes: Usage,
    /// The least VRAM that runs, and the least RAM that runs with it.
    pub minimum_bytes: Usage,
    /// Adds up to `bytes`.
    pub accounts: Vec<Entry>,
    /// The weights that are not always in VRAM for now, and those that are read from the model's files as needed.
    pub outside_vram: Bytes,
    pub on_disk: Bytes,
    #[doc(hidden)]
    pub layout: Layout,
    pub(crate) on_gpu: bool,
}

impl Plan {
    /// Of those that the planner chooses.
    #[doc(hidden)]
    pub const LARGEST_UBATCH: usize = GPU_UBATCH;

    /// The history that a plan is made for, given [`Demand::expected`].
    #[doc(hidden)]
    pub fn expects(positions: usize) -> usize {
        positions.max(EARLY_POSITIONS)
    }

    /// The weights that are outside the fastest tier. Those that are two tiers down count twice.
    #[doc(hidden)]
    pub fn overflow(&self) -> Bytes {
        self.on_disk + if self.budgets.vram > Bytes::ZERO { self.outside_vram } else { Bytes::ZERO }
    }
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
         raise --ram or --disk, lower --ctx-size, or use a smaller quantization of the model",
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
    let (contents, slab_limit) = (Contents::of(demand.graph), Arena::new(budgets).slab_limit());
    let planner = Planner { demand, contents: &contents, budgets, slab_limit, reserved: 0 };
    let own_context = demand.graph.context.min(Demand::MAX_CONTEXT);
    let longest = demand.pages.map_or(own_context, |pages| own_context.min(positions_in(demand.graph, pages)));
    let up_to = |positions: usize| demand.context.unwrap_or(longest.min(positions));
    let least_ubatch = demand.ubatch.unwrap_or(LEAST_UBATCH.max(demand.outputs));
    let least = planner.limits(least_ubatch, up_to(LEAST_CONTEXT));
    let minimum_bytes = planner.minimum(least)?;
    let (planner, smallest) =
        planner.within_ram(least, minimum_bytes.vram).ok_or_else(|| planner.shortage(least, minimum_bytes))?;

    let in_memory = |context| planner.choose_ubatch(least_ubatch, up_to(context), |layout| layout.on_disk == 0);
    let layout = match in_memory(EARLY_POSITIONS).or_else(|| in_memory(USEFUL_CONTEXT)) {
        Some((ubatch, layout)) => planner.lengthen(layout, ubatch, up_to(own_context)),
        None => {
            let pages = budgets.ram.as_usize() / CONTEXT_SHARE / planner.contents.page_bytes / demand.sequences;
            let contexts = [EARLY_POSITIONS, (pages * PAGE).clamp(LEAST_CONTEXT, EARLY_POSITIONS), LEAST_CONTEXT];
            // Pages in VRAM take nothing from RAM.
            let modest = |layout: &Layout| {
                let Limits { context, sequences, .. } = layout.decode.limits;
                context <= up_to(contexts[1])
                    || context.div_ceil(PAGE) * sequences <= layout.room.vram + pages * sequences
            };
            let chosen =
                contexts.into_iter().find_map(|context| planner.choose_ubatch(least_ubatch, up_to(context), modest));
            chosen.map_or(smallest, |(_, layout)| layout)
        }
    };

    let layout = planner.reserve(layout, least_ubatch);
    let (bytes, accounts) = (layout.usage(), layout.arena.accounts());
    let layout = planner.defer(layout, least_ubatch);
    let limits = layout.largest().limits;
    Ok(Plan {
        context: limits.context,
        context_source: match demand.context {
            Some(_) => ContextSource::Asked,
            None if limits.context == own_context => ContextSource::Model,
            None => ContextSource::Budgets,
        },
        ubatch: limits.tokens,
        state_pages: layout.wanted.state,
        budgets: Usage { vram: budgets.of(Tier::Vram), ram: budgets.ram, disk: budgets.disk },
        bytes,
        minimum_bytes,
        accounts,
        outside_vram: Bytes::of(layout.outside_vram),
        on_disk: Bytes::of(layout.on_disk),
        layout,
        on_gpu: budgets.memories.device.is_some(),
    })
}

/// The longest sequence that so many pages hold, with its state.
fn positions_in(graph: &Graph, pages: usize) -> usize {
    let fits = |history: &usize| history + graph.state.pages(history * PAGE) <= pages;
    (1..=pages).rev().find(fits).unwrap_or(1) * PAGE
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    demand: Demand<'a>,
    contents: &'a Contents<'a>,
    budgets: Budgets,
    slab_limit: usize,
    /// See [`Wanted`].
    reserved: usize,
}

impl Planner<'_> {
    fn limits(&self, ubatch: usize, context: usize) -> Limits {
        let Demand { sequences, outputs, .. } = self.demand;
        let tokens = ubatch.min(context * sequences);
        Limits { tokens, outputs: outputs.min(tokens), sequences, context, cpu_tokens: 0, kv_offload: KvOffload::NONE }
    }

    fn lay_out_with(&self, limits: Limits, far: KvOffload, budgets: Budgets, frugal: bool) -> Option<Layout> {
        let wanted = Wanted::new(&self.demand, limits, self.reserved);
        let layout =
            Layout::new(&self.demand, self.contents, budgets, (Limits { kv_offload: far, ..limits }, wanted), frugal)
                .ok();
        layout.filter(|layout| far.spills == (layout.room.disk > 0))
    }

    fn spilling(limits: Limits) -> KvOffload {
        KvOffload { staging_pages: context::least_bay(limits), spills: true, cpu_tokens: 0 }
    }

    /// History has bays if some is far and they fit. It spills only if it must, or if that keeps weights off the disk.
    fn lay_out(&self, limits: Limits) -> Option<Layout> {
        let with = |far| self.lay_out_with(limits, far, self.budgets, false);
        let ample = |spills| with(context::far(&self.demand, self.budgets, limits, spills));
        let in_memory = with(KvOffload::NONE).map(|plain| {
            let is_far = self.budgets.vram.is_some() && plain.has_far_pages();
            is_far.then(|| ample(false)).flatten().unwrap_or(plain)
        });
        if self.budgets.disk == Bytes::ZERO || in_memory.as_ref().is_some_and(|layout| layout.burden() == (0, false)) {
            return in_memory;
        }
        in_memory.into_iter().chain(ample(true).or_else(|| with(Self::spilling(limits)))).min_by_key(Layout::burden)
    }

    /// What is held when weights and context take the least RAM that they can.
    fn least_usage(&self, limits: Limits, vram: Option<Bytes>) -> Option<Usage> {
        let budgets = Budgets { vram, ram: UNLIMITED, ..self.budgets };
        let layouts = [KvOffload::NONE, Self::spilling(limits), context::far(&self.demand, budgets, limits, true)]
            .map(|far| self.lay_out_with(limits, far, budgets, true));
        layouts.iter().flatten().map(Layout::usage).min_by_key(|usage| usage.ram)
    }

    /// Where a full context would crowd weights out of RAM, leaves most of it without room until it is needed. A pool
    /// can always move to twice its room, so such a layout has at most half.
    fn defer(&self, full: Layout, least_ubatch: usize) -> Layout {
        let (limits, Wanted { total, expected, .. }) = (full.largest().limits, full.wanted);
        let pages = self.demand.backed.max(2 * expected + full.step_pages);
        if pages > total / 2 || full.burden() == (0, false) {
            return full;
        }
        let fewer = Self { demand: Demand { pages: Some(pages), ..self.demand }, ..*self };
        let layout = fewer.choose_ubatch(least_ubatch, limits.context, |layout| layout.burden() < full.burden());
        layout.map_or(full, |(_, layout)| Layout { promised: total, ..fewer.reserve(layout, least_ubatch) })
    }

    /// Lets the expected history take VRAM from weights, as far as that makes decoding faster.
    fn reserve(&self, layout: Layout, least_ubatch: usize) -> Layout {
        let Demand { graph, rates, expected, .. } = self.demand;
        let on_gpu = self.budgets.memories.device.is_some();
        let most = layout.wanted.expected.min(self.budgets.of(Tier::Vram).as_usize() / self.contents.page_bytes);
        if expected <= EARLY_POSITIONS || layout.room.vram >= most || rates.link.is_none() {
            return layout;
        }
        let greedy = Self { reserved: most, ..*self };
        let Some((ubatch, _)) = greedy.choose_ubatch(least_ubatch, layout.decode.limits.context, |_| true) else {
            return layout;
        };
        let (limits, least) = (self.limits(ubatch, layout.decode.limits.context), layout.room.vram);
        let steps = (1..=RESERVATIONS).map(|step| least + (most - least) * step / RESERVATIONS);
        let others = steps.filter_map(|reserved| Self { reserved, ..*self }.lay_out(limits));
        let (rates, history) =
            (rates.with_usual_disk(), layout.wanted.expected.saturating_sub(layout.wanted.state) * PAGE);
        let timed = |layout: Layout| (layout.estimate(graph, on_gpu, rates, [1, history], None).decode_tok_s, layout);
        let usual = timed(layout);
        // Less than this may come of how pieces happen to fill the room.
        let worthwhile = 1.01 * usual.0;
        let faster = others.map(timed).filter(|other| other.0 > worthwhile);
        faster.fold(usual, |best, other| if other.0 > best.0 * 1.001 { other } else { best }).1
    }

    fn minimum(&self, least: Limits) -> Result<Usage, PlanError> {
        let needs = (self.demand.needs)(least);
        let (piece, limit) = (Bytes::of(self.contents.longest_piece()), Bytes::of(self.slab_limit));
        if piece > limit {
            return Err(PlanError::Piece { needed: piece, limit });
        }
        let vram = Bytes::of(self.contents.vectors.iter().sum::<usize>() + granules(needs.scratch.max(1)));
        let overhead = self.demand.overhead.iter().filter(|entry| entry.tier == Tier::Vram);
        let vram = vram + overhead.map(|entry| entry.bytes).sum();
        let needed = Bytes::of(needs.scratch.max(needs.exchange));
        let usage = self.least_usage(least, self.budgets.vram.map(|_| vram));
        usage.ok_or(PlanError::Step { needed, limit, ubatch: least.tokens })
    }

    /// The layout of the least limits, and the planner that has found it. Using VRAM can cost RAM: on an integrated
    /// GPU, or by making room for the CPU's share. If RAM is too short for that, this planner has less VRAM.
    fn within_ram(self, least: Limits, least_vram: Bytes) -> Option<(Self, Layout)> {
        let with = |vram| {
            let planner = Self { budgets: Budgets { vram, ..self.budgets }, ..self };
            planner.lay_out(least).map(|layout| (planner, layout))
        };
        with(self.budgets.vram).or_else(|| {
            let (mut fits, mut too_much) = (least_vram, self.budgets.vram.filter(|&vram| vram > least_vram)?);
            let mut found = with(Some(fits))?;
            while too_much - fits > Bytes::of(Place::GRANULE) {
                let middle = Bytes(fits.0.midpoint(too_much.0));
                match with(Some(middle)) {
                    Some(larger) => (fits, found) = (middle, larger),
                    None => too_much = middle,
                }
            }
            Some(found)
        })
    }

    /// Says which budget cannot hold even the least limits.
    fn shortage(&self, least: Limits, minimum: Usage) -> PlanError {
        let context = least.context;
        match self.least_usage(least, self.budgets.vram) {
            Some(usage) => PlanError::Ram { needed: usage.ram.min(minimum.ram), available: self.budgets.ram, context },
            None => PlanError::Vram { needed: minimum.vram, available: self.budgets.of(Tier::Vram), context },
        }
    }

    /// The largest chunk that leaves everything in VRAM, or else the largest whose scratch is modest.
    fn choose_ubatch(&self, least: usize, context: usize, suits: impl Fn(&Layout) -> bool) -> Option<(usize, Layout)> {
        let largest =
            self.demand.ubatch.unwrap_or(if self.budgets.memories.device.is_some() { GPU_UBATCH } else { CPU_UBATCH });
        let halves = std::iter::successors(Some(largest), |ubatch| Some(ubatch / 2));
        let is_modest = |layout: &Layout| {
            let share = if layout.prefill.is_some() { BORROWED_SHARE } else { SCRATCH_SHARE };
            (self.demand.needs)(layout.largest().limits).scratch
                <= self.budgets.of(self.budgets.fastest()).as_usize() / share
        };
        let (mut modest, mut smallest) = (None, None);
        for ubatch in halves.take_while(|&ubatch| ubatch > least).chain([least]) {
            if ubatch < EFFICIENT_UBATCH && modest.is_some() {
                break;
            }
            match self.lay_out(self.limits(ubatch, context)).filter(&suits) {
                Some(layout) if ubatch >= EFFICIENT_UBATCH && layout.is_resident() => return Some((ubatch, layout)),
                Some(layout) if modest.is_none() && is_modest(&layout) => modest = Some((ubatch, layout)),
                layout => smallest = layout.map(|layout| (ubatch, layout)).or(smallest),
            }
        }
        modest.or(smallest)
    }

    /// The longest context, up to `longest`, that sends no weights to a slower path than `layout` has.
    fn lengthen(&self, mut layout: Layout, ubatch: usize, longest: usize) -> Layout {
        let usual = layout.paths();
        let (mut context, mut too_long) = (longest, longest + 1);
        while context > layout.decode.limits.context {
            match self
                .lay_out(self.limits(ubatch, context))
                .filter(|longer| longer.paths().iter().zip(usual).all(|(&now, before)| before || !now))
            {
                Some(longer) => layout = longer,
                None => too_long = context,
            }
            context = layout.decode.limits.context.midpoint(too_long);
        }
        layout
    }
}
