//! Chooses the context and the chunk size that the budgets can hold, and how much VRAM weights give up to pages.

use outcore_formats::BlockType;
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, KvOffload, Limits, Needs, Place, Tier};

use crate::arena::granules;
use crate::blocks::Home;
use crate::footprint::Footprint;
use crate::kv_needs::{EARLY_POSITIONS, KvNeeds, ample_kv_staging, least_kv_staging};
use crate::layout::{RamShortage, RamUse};
use crate::speed::DecodeStep;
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
/// Scratch takes at most one part in this many of its tier, unless that displaces nothing.
const SCRATCH_SHARE: usize = 6;
/// The same for scratch in the prefill workspace, which weights get back after prefill.
const WORKSPACE_SCRATCH_SHARE: usize = 3;
/// Where weights stay on disk, KV takes at most one part in this many of RAM.
const KV_SHARE: usize = 6;
/// How many shares of VRAM for pages are tried.
const VRAM_SHARES_TRIED: usize = 8;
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
    /// Whether the CPU may take a share of attention from a GPU.
    pub cpu_attends: bool,
    /// What the budgets must hold beside this model's slabs: the process's allowances, and other models.
    pub overhead: &'a [Entry],
    /// The planner chooses these two unless they are given.
    pub context: Option<usize>,
    pub ubatch: Option<usize>,
    /// The largest chunk that it may choose.
    pub most_ubatch: usize,
    pub sequences: usize,
    /// How many of them can be full at once.
    pub contexts: usize,
    /// The pool's pages. Default: enough for those.
    pub pages: Option<usize>,
    /// The most pages that VRAM holds. Default: all that weights leave room for.
    pub vram_pages: Option<usize>,
    /// The positions of KV to be fastest at.
    pub expected: usize,
    /// The least pages that a layout has room for, where it leaves out the pool's other pages until they are needed.
    pub min_room_pages: usize,
    /// The most rows of logits that one step gives.
    pub outputs: usize,
    /// See [`Limits::drafts`].
    pub drafts: usize,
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
    /// The pages that a full sequence takes beside its KV, for layers that are recurrent or have a window.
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
    /// The weights and KV among `bytes` that are in RAM which a GPU's driver does not pin.
    pub pageable: Bytes,
    /// The RAM among `bytes` that it does pin.
    pub pinned: Bytes,
    #[doc(hidden)]
    pub layout: Layout,
}

impl Plan {
    /// The largest chunk size that the planner chooses by itself.
    #[doc(hidden)]
    pub const LARGEST_UBATCH: usize = GPU_UBATCH;

    /// The positions of KV that a plan is made for, given [`Demand::expected`].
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
        "this model needs at least {} of pinned RAM, and the driver or --max-pinned allows {}\n  \
         raise --max-pinned or --vram, lower --ubatch-size or --parallel, or use --device cpu",
        needed.rounded_up(), available.rounded_down()
    )]
    Pinned { needed: Bytes, available: Bytes },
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
    let footprint = Footprint::of(demand.graph);
    let slab_limit = Arena::new(budgets).slab_limit();
    let planner = Planner { demand, footprint: &footprint, budgets, slab_limit, least_vram_pages: 0, home: None };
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
        Some(Candidate { ubatch, layout }) => planner.lengthen(layout, ubatch, up_to(own_context)),
        None => {
            let pages = budgets.ram.as_usize() / KV_SHARE / planner.footprint.page_bytes / demand.contexts;
            let modest_context = (pages * PAGE).clamp(LEAST_CONTEXT, EARLY_POSITIONS);
            let contexts = [EARLY_POSITIONS, modest_context, LEAST_CONTEXT];
            // Pages in VRAM take nothing from RAM.
            let modest = |layout: &Layout| {
                let context = layout.decode.limits.context;
                context <= up_to(modest_context)
                    || context.div_ceil(PAGE) * demand.contexts <= layout.room.vram + pages * demand.contexts
            };
            let chosen =
                contexts.into_iter().find_map(|context| planner.choose_ubatch(least_ubatch, up_to(context), modest));
            chosen.map_or(smallest, |chosen| chosen.layout)
        }
    };

    let layout = planner.give_vram_to_kv(layout, least_ubatch);
    let bytes = layout.usage();
    let accounts = layout.arena.accounts();
    let pageable = layout.arena.pageable();
    let pinned = layout.arena.pinned();
    let layout = planner.defer_kv_room(layout, least_ubatch);
    let limits = layout.largest().limits;
    Ok(Plan {
        context: limits.context,
        context_source: match demand.context {
            Some(_) => ContextSource::Asked,
            None if limits.context == own_context => ContextSource::Model,
            None => ContextSource::Budgets,
        },
        ubatch: limits.tokens,
        state_pages: layout.kv.state,
        budgets: Usage { vram: budgets.vram.unwrap_or_default(), ram: budgets.ram, disk: budgets.disk },
        bytes,
        minimum_bytes,
        accounts,
        outside_vram: Bytes::of(layout.outside_vram),
        on_disk: Bytes::of(layout.on_disk),
        pageable,
        pinned,
        layout,
    })
}

/// The longest sequence that so many pages hold, with its state.
fn positions_in(graph: &Graph, pages: usize) -> usize {
    let fits = |kv_pages: &usize| kv_pages + graph.state.pages(kv_pages * PAGE) <= pages;
    (1..=pages).rev().find(fits).unwrap_or(1) * PAGE
}

/// A chunk size, and the layout that it leads to.
struct Candidate {
    ubatch: usize,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    demand: Demand<'a>,
    footprint: &'a Footprint<'a>,
    budgets: Budgets,
    slab_limit: usize,
    /// See [`KvNeeds::least_in_vram`].
    least_vram_pages: usize,
    /// The blocks to give those pages from. Without one, weights are cut to fit.
    home: Option<&'a Home>,
}

impl Planner<'_> {
    fn limits(&self, ubatch: usize, context: usize) -> Limits {
        let Demand { sequences, outputs, drafts, .. } = self.demand;
        let tokens = ubatch.min(context * sequences);
        Limits {
            tokens,
            outputs: outputs.min(tokens),
            drafts: drafts.min(tokens - 1),
            sequences,
            context,
            cpu_tokens: 0,
            kv_offload: KvOffload::NONE,
        }
    }

    fn lay_out_with(&self, limits: Limits, kv_offload: KvOffload, budgets: Budgets, ram_use: RamUse) -> Option<Layout> {
        let kv = KvNeeds::new(&self.demand, limits, self.least_vram_pages);
        let layout =
            Layout::new(&self.demand, self.footprint, budgets, Limits { kv_offload, ..limits }, kv, self.home, ram_use)
                .ok();
        layout.filter(|layout| kv_offload.spills == (layout.room.pageable + layout.room.disk > 0))
    }

    /// KV gets staging buffers if some of it is outside VRAM and they fit. It spills only if it must, or if that keeps
    /// weights off the disk.
    fn lay_out(&self, limits: Limits) -> Option<Layout> {
        let with = |kv_offload| self.lay_out_with(limits, kv_offload, self.budgets, RamUse::Full);
        let ample = |spills| with(ample_kv_staging(&self.demand, self.budgets, limits, spills));
        let in_memory = with(KvOffload::NONE).map(|plain| {
            let is_offloaded = self.budgets.vram.is_some() && plain.has_offloaded_pages();
            // KV that has taken its VRAM from weights keeps its staging, so that a trade with experts changes no program.
            let has_traded = self.least_vram_pages > 0 && plain.outside_vram > 0;
            (is_offloaded || has_traded).then(|| ample(false)).flatten().unwrap_or(plain)
        });
        // A long context leaves pinned RAM to weights, and is itself pageable.
        let no_disk = Budgets { disk: Bytes::ZERO, ..self.budgets };
        let stagings = self
            .budgets
            .limits_pinning()
            .then(|| [ample_kv_staging(&self.demand, no_disk, limits, true), least_kv_staging(limits)]);
        let partly_pageable =
            stagings.into_iter().flatten().find_map(|it| self.lay_out_with(limits, it, no_disk, RamUse::Full));
        let in_memory = partly_pageable.into_iter().chain(in_memory).min_by_key(Layout::ram_shortage);
        let ram_suffices = in_memory.as_ref().is_some_and(|layout| layout.ram_shortage() == RamShortage::NONE);
        if self.budgets.disk == Bytes::ZERO || ram_suffices {
            return in_memory;
        }
        let spilling = ample(true).or_else(|| with(least_kv_staging(limits)));
        in_memory.into_iter().chain(spilling).min_by_key(Layout::ram_shortage)
    }

    /// What is held when weights and KV take the least RAM that they can.
    fn least_usage(&self, limits: Limits, vram: Option<Bytes>) -> Option<Usage> {
        let budgets = Budgets { vram, ram: UNLIMITED, pinned: UNLIMITED, ..self.budgets };
        let layouts =
            [KvOffload::NONE, least_kv_staging(limits), ample_kv_staging(&self.demand, budgets, limits, true)]
                .map(|kv_offload| self.lay_out_with(limits, kv_offload, budgets, RamUse::Least));
        layouts.iter().flatten().map(Layout::usage).min_by_key(|usage| usage.ram)
    }

    /// Where a full pool would crowd weights out of RAM, leaves most pages without room until they are needed. A pool
    /// can always move to twice its room, so such a layout has at most half.
    fn defer_kv_room(&self, full: Layout, least_ubatch: usize) -> Layout {
        let context = full.largest().limits.context;
        let KvNeeds { total, expected, .. } = full.kv;
        let pages = self.demand.min_room_pages.max(2 * expected + full.step_pages);
        let shortage = full.ram_shortage();
        if pages > total / 2 || shortage == RamShortage::NONE {
            return full;
        }
        let fewer = Self { demand: Demand { pages: Some(pages), ..self.demand }, ..*self };
        match fewer.choose_ubatch(least_ubatch, context, |layout| layout.ram_shortage() < shortage) {
            Some(chosen) => fewer.give_vram_to_kv(chosen.layout, least_ubatch).promising(total),
            None => full,
        }
    }

    /// Lets the expected KV take VRAM from weights, as far as that makes decoding faster.
    fn give_vram_to_kv(&self, layout: Layout, least_ubatch: usize) -> Layout {
        let Demand { graph, rates, expected, .. } = self.demand;
        let context = layout.decode.limits.context;
        let least = layout.room.vram;
        let most = layout.kv.expected.min(self.budgets.vram.unwrap_or_default().as_usize() / self.footprint.page_bytes);
        if expected <= EARLY_POSITIONS || least >= most || rates.link.is_none() {
            return layout;
        }
        let home = layout.home.clone();
        let greedy = Planner { least_vram_pages: most, home: Some(&home), ..*self };
        let Some(Candidate { ubatch, .. }) = greedy.choose_ubatch(least_ubatch, context, |_| true) else {
            return layout;
        };
        let limits = self.limits(ubatch, context);
        let kv_positions = layout.kv.expected.saturating_sub(layout.kv.state) * PAGE;
        let step = DecodeStep { tokens: 1, kv_positions, expert_uses: None };
        let speed_of =
            |layout: &Layout| layout.estimate(graph, self.footprint, rates.with_usual_disk(), step).decode_tok_s;
        let mut best_speed = speed_of(&layout);
        let mut best = layout;
        // A smaller gain than this may come of how pieces happen to fill the room.
        let worthwhile = 1.01 * best_speed;
        let mut reached = least;
        for share in 1..=VRAM_SHARES_TRIED {
            let least_vram_pages = least + (most - least) * share / VRAM_SHARES_TRIED;
            let planner = Planner { least_vram_pages, ..greedy };
            // Shares that end in the same block give the same layout.
            if least_vram_pages <= reached {
                continue;
            }
            let Some(other) = planner.lay_out(limits) else { continue };
            reached = other.room.vram;
            let speed = speed_of(&other);
            if speed > worthwhile && speed > best_speed * 1.001 {
                best = other;
                best_speed = speed;
            }
        }
        best
    }

    /// The least VRAM that runs the `least` limits, and the least RAM that runs with it.
    fn minimum(&self, least: Limits) -> Result<Usage, PlanError> {
        let needs = (self.demand.needs)(least);
        let piece = Bytes::of(self.footprint.longest_piece());
        let limit = Bytes::of(self.slab_limit);
        if piece > limit {
            return Err(PlanError::Piece { needed: piece, limit });
        }
        let vram = Bytes::of(self.footprint.vectors.iter().sum::<usize>() + granules(needs.scratch.max(1)));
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
            let mut fits = least_vram;
            let mut too_much = self.budgets.vram.filter(|&vram| vram > least_vram)?;
            let mut found = with(Some(fits))?;
            while too_much - fits > Bytes::of(Place::GRANULE) {
                let middle = Bytes(fits.0.midpoint(too_much.0));
                match with(Some(middle)) {
                    Some(larger) => {
                        fits = middle;
                        found = larger;
                    }
                    None => too_much = middle,
                }
            }
            Some(found)
        })
    }

    /// Says which budget cannot hold even the least limits.
    fn shortage(&self, least: Limits, minimum: Usage) -> PlanError {
        let context = least.context;
        let runs_with = |pinned| {
            Self { budgets: Budgets { pinned, ..self.budgets }, ..*self }.within_ram(least, minimum.vram).is_some()
        };
        if self.budgets.limits_pinning() && runs_with(UNLIMITED) {
            let available = self.budgets.pinned;
            let larger =
                std::iter::successors(Some(available), |&less| Some(less + Bytes(less.0 / 16).max(Bytes::mib(1))));
            let needed = larger.take_while(|&pinned| pinned < self.budgets.ram).find(|&pinned| runs_with(pinned));
            return PlanError::Pinned { needed: needed.unwrap_or(self.budgets.ram), available };
        }
        match self.least_usage(least, self.budgets.vram) {
            Some(usage) => PlanError::Ram { needed: usage.ram.min(minimum.ram), available: self.budgets.ram, context },
            None => PlanError::Vram { needed: minimum.vram, available: self.budgets.vram.unwrap_or_default(), context },
        }
    }

    /// The largest chunk that leaves everything in VRAM, or else the largest whose scratch is modest.
    fn choose_ubatch(&self, least: usize, context: usize, suits: impl Fn(&Layout) -> bool) -> Option<Candidate> {
        let usual = if self.budgets.memories.device.is_some() { GPU_UBATCH } else { CPU_UBATCH };
        let largest = self.demand.ubatch.unwrap_or(usual.min(self.demand.most_ubatch));
        let halves = std::iter::successors(Some(largest), |ubatch| Some(ubatch / 2));
        let is_modest = |layout: &Layout| {
            let share = if layout.prefill.is_some() { WORKSPACE_SCRATCH_SHARE } else { SCRATCH_SHARE };
            (self.demand.needs)(layout.largest().limits).scratch
                <= self.budgets.of(self.budgets.fastest()).as_usize() / share
        };
        let may_be_resident = Bytes::of(self.footprint.matrix_bytes()) <= self.budgets.vram.unwrap_or_default();
        let mut modest = None;
        let mut smallest = None;
        for ubatch in halves.take_while(|&ubatch| ubatch > least).chain([least]) {
            if modest.is_some() && (ubatch < EFFICIENT_UBATCH || !may_be_resident) {
                break;
            }
            match self.lay_out(self.limits(ubatch, context)).filter(&suits) {
                Some(layout) if ubatch >= EFFICIENT_UBATCH && layout.is_resident() => {
                    return Some(Candidate { ubatch, layout });
                }
                Some(layout) if modest.is_none() && is_modest(&layout) => modest = Some(Candidate { ubatch, layout }),
                layout => smallest = layout.map(|layout| Candidate { ubatch, layout }).or(smallest),
            }
        }
        modest.or(smallest)
    }

    /// The longest context, up to `longest`, that sends no weights to a slower path than `layout` has.
    fn lengthen(&self, layout: Layout, ubatch: usize, longest: usize) -> Layout {
        let mut longer: Option<Layout> = None;
        let mut fits = layout.decode.limits.context;
        let mut too_long = longest + 1;
        let mut context = longest;
        while context > fits {
            match self.lay_out(self.limits(ubatch, context)).filter(|it| !it.adds_slow_path_to(&layout)) {
                Some(found) => {
                    longer = Some(found);
                    fits = context;
                }
                None => too_long = context,
            }
            context = fits.midpoint(too_long);
        }
        longer.unwrap_or(layout)
    }
}
