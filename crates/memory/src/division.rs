//! How much of everything each tier holds, once the step's limits are chosen.
//!
//! VRAM goes first to scratch and vectors, then to the pages that come before weights, then to dense matrices, which
//! every token reads, then to experts, and then to the rest of the context. RAM goes to what is left, in the order of
//! context, dense matrices and experts; but context that is not expected comes last, if it can spill. Weights that
//! fit in neither stay on disk.
//!
//! Where weights leave VRAM, large steps have a scratch and a ring of their own. These are a *loan*: VRAM that holds
//! copies of weights while the steps are small.

use outcore_ops::{ExpertLayer, Graph, Limits, Place};

use crate::Demand;
use crate::arena::granules;
use crate::context::{Wanted, far_when_small};
use crate::rows::{Pieces, Streamed, evenly, level};

/// Up to this many tokens, kernels read each weight once, and a step uses too few experts to stream them all.
const SMALL_STEP: usize = 64;
/// Up to this many tokens, the CPU takes a share of the weights; and of history, which asks more of it.
const HELPED_TOKENS: usize = 16;
pub(crate) const ATTENDED_TOKENS: usize = 4;
/// A bay of the ring takes at most one part in this many of VRAM.
const BAY_SHARE: usize = 8;

/// The experts of one size.
#[derive(Clone, Copy, Default)]
pub(crate) struct Class {
    pub bytes: usize,
    pub members: usize,
    /// The most in one layer.
    layer: usize,
}

/// What a graph asks of memory, whatever the limits.
pub(crate) struct Contents<'a> {
    pub products: Vec<Pieces<'a>>,
    pub layers: Vec<ExpertLayer>,
    pub classes: Vec<Class>,
    pub vectors: Vec<usize>,
    pub dense_bytes: usize,
    pub expert_bytes: usize,
    pub page_bytes: usize,
}

impl<'a> Contents<'a> {
    pub fn of(graph: &'a Graph) -> Self {
        let (products, layers) = (Pieces::all(graph), graph.expert_layers());
        let mut classes = vec![Class::default(); layers.iter().map(|layer| layer.class + 1).max().unwrap_or(0)];
        for &ExpertLayer { ref experts, bytes, class, .. } in &layers {
            let Class { members, layer, .. } = classes[class];
            classes[class] = Class { bytes, members: members + experts.len(), layer: layer.max(experts.len()) };
        }
        Self {
            dense_bytes: products.iter().map(Pieces::total).sum(),
            expert_bytes: classes.iter().map(|class| class.members * class.bytes).sum(),
            vectors: graph.vectors.iter().map(|vector| granules(vector.length * size_of::<f32>())).collect(),
            page_bytes: granules(graph.page_bytes),
            products,
            layers,
            classes,
        }
    }

    /// The longest extent of weights or context that cannot be cut.
    pub fn longest_piece(&self) -> usize {
        let pieces = self.products.iter().map(Pieces::longest).chain(self.classes.iter().map(|class| class.bytes));
        pieces.chain(self.vectors.iter().copied()).fold(self.page_bytes, usize::max)
    }

    /// The bytes of so many experts of each class.
    pub fn bytes_of(&self, counts: &[usize]) -> usize {
        self.classes.iter().zip(counts).map(|(class, count)| count * class.bytes).sum()
    }

    /// How many of the experts `wanted` of each class fit in `room`, when each class gets the same share.
    pub fn share_out(&self, wanted: &[usize], room: usize) -> Vec<usize> {
        let all = self.bytes_of(wanted).max(1);
        wanted.iter().map(|&count| (count as u128 * room.min(all) as u128 / all as u128) as usize).collect()
    }

    pub fn members(&self) -> Vec<usize> {
        self.classes.iter().map(|class| class.members).collect()
    }
}

/// The memory that steps work in.
pub(crate) struct Working {
    /// Of the steps that need no loan.
    pub small: Limits,
    pub scratch: usize,
    pub exchange: usize,
    /// The large steps' scratch, and each of their two bays, which may have no bytes.
    pub loan: Option<[usize; 2]>,
}

impl Working {
    /// `vram` is what the vectors leave, if there is such a tier.
    pub fn new(
        demand: &Demand,
        contents: &Contents,
        (limits, wanted): (Limits, Wanted),
        vram: Option<usize>,
        slab_limit: usize,
    ) -> Self {
        let large = (demand.needs)(limits);
        let alone =
            Self { small: limits, scratch: granules(large.scratch.max(1)), exchange: large.exchange, loan: None };
        let Some(vram) = vram else { return alone };
        let room = vram.saturating_sub(alone.scratch);
        if contents.dense_bytes + contents.expert_bytes + wanted.first(room, contents.page_bytes) * contents.page_bytes
            <= room
        {
            return alone;
        }
        let helped = if demand.rates.cpu.is_some() { HELPED_TOKENS } else { 0 };
        let small = Limits { tokens: limits.tokens.min(SMALL_STEP.max(limits.outputs)), cpu_tokens: helped, ..limits };
        let small =
            if small.tokens < limits.tokens { Limits { kv_offload: far_when_small(small), ..small } } else { small };
        let needs = (demand.needs)(small);
        let (scratch, exchange) = (granules(needs.scratch.max(1)), needs.exchange.max(large.exchange));
        if small.tokens == limits.tokens {
            return if scratch <= vram { Self { small, scratch, exchange, loan: None } } else { alone };
        }
        let Some(room) = room.checked_sub(scratch) else { return alone };
        let products = contents.products.iter().filter(|product| product.takes_all_tokens).map(Pieces::total);
        let layers = contents.layers.iter().map(|layer| layer.experts.len() * layer.bytes);
        let load = products.chain(layers).max().unwrap_or(0);
        let bay = load.min(slab_limit).min(vram / BAY_SHARE).min(room / 2);
        Self { small, scratch, exchange, loan: Some([alone.scratch, bay - bay % Place::GRANULE]) }
    }

    pub fn loan_bytes(&self) -> usize {
        self.loan.map_or(0, |[scratch, bay]| scratch + 2 * bay)
    }
}

/// What VRAM holds beside the working memory.
pub(crate) struct InVram {
    /// The pieces of each product that stay, and those that are there while the loan is back.
    pub rows: Vec<usize>,
    pub rows_with_loan: Vec<usize>,
    /// The slots of each class that are not lent.
    pub experts: Vec<usize>,
    pub pages: usize,
    pub bytes: usize,
}

impl InVram {
    pub fn new(contents: &Contents, wanted: Wanted, room: usize, loan: usize) -> Self {
        let for_weights = room - (wanted.first(room + loan, contents.page_bytes) * contents.page_bytes).min(room);
        let rows_with_loan = level(&contents.products, for_weights + loan);
        let rows = evenly(&contents.products, &rows_with_loan, for_weights);
        let experts = contents.share_out(&contents.members(), for_weights.saturating_sub(contents.dense_bytes));
        let dense: usize = contents.products.iter().zip(&rows).map(|(product, &end)| product.bytes(0..end)).sum();
        let weights = dense + contents.bytes_of(&experts);
        let pages = wanted.most_in_vram.min((room - weights) / contents.page_bytes);
        Self { rows, rows_with_loan, experts, pages, bytes: weights + pages * contents.page_bytes }
    }
}

/// The weights that RAM holds.
pub(crate) struct InRam {
    pub streamed: Streamed,
    /// The slots of each class.
    pub experts: Vec<usize>,
}

impl InRam {
    /// Takes the least that runs, if `room` is less than that.
    pub fn new(contents: &Contents, vram: &InVram, room: usize, slab_limit: usize) -> Self {
        // Experts without homes need a slot each outside VRAM, and one more to trade through.
        let enough = |(class, &in_vram): (&Class, &usize)| match class.members - in_vram {
            0 => 0,
            outside => class.members.min(outside + 1),
        };
        let enough: Vec<usize> = contents.classes.iter().zip(&vram.experts).map(enough).collect();
        let least: Vec<usize> =
            contents.classes.iter().zip(&enough).map(|(class, &all)| class.layer.min(all)).collect();
        let spare = room.saturating_sub(contents.bytes_of(&least));
        let streamed = Streamed::new(&contents.products, &vram.rows, spare, slab_limit);
        let experts = if contents.bytes_of(&enough) > 0 && streamed.ram_bytes + contents.expert_bytes <= room {
            contents.members()
        } else {
            let wanted: Vec<usize> = enough.iter().zip(&least).map(|(enough, least)| enough - least).collect();
            let more = contents.share_out(&wanted, spare.saturating_sub(streamed.ram_bytes));
            least.iter().zip(more).map(|(least, more)| least + more).collect()
        };
        Self { streamed, experts }
    }

    pub fn bytes(&self, contents: &Contents) -> usize {
        self.streamed.ram_bytes + contents.bytes_of(&self.experts)
    }
}
