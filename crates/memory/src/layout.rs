//! Which tier and slab each extent goes to, once the step's limits are chosen.
//!
//! VRAM goes first to scratch and vectors, then to the start of the context, then to dense matrices, which every
//! token reads, then to experts, and then to the rest of the context. What does not fit is in RAM.

use std::ops::Range;

use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Limits, Matrix, MatrixPlace, Needs, Op, PageClass, Place, Placement, RowRun, Tier};

use crate::arena::granules;
use crate::{Account, Arena, Budgets, Bytes, OverBudget, PagePool};

/// The positions that most conversations stay within. Their pages come before weights.
pub(crate) const EARLY_POSITIONS: usize = 6144;
/// A dense matrix is cut only at multiples of this many strips. Those are whole granules, so a cut costs no bytes.
const CUT_STRIPS: usize = 16;
/// What the host keeps for each position: its id, its text, its logprobs, and its share of tokenizing a prompt.
const HOST_BYTES_A_POSITION: usize = 256;

/// Where everything goes, and the memory that holds it. No slab has been made yet.
#[derive(Clone, Debug)]
pub struct Layout {
    pub limits: Limits,
    pub placement: Placement,
    pub pool: PagePool,
    /// The pool's arena as it will be when every sequence is full.
    pub(crate) full: Arena,
    /// How many pages VRAM has room for.
    pub(crate) vram_pages: usize,
}

/// For each matrix that is projected with a routing, how many of its experts a token uses.
pub(crate) fn experts_used(graph: &Graph) -> Vec<Option<usize>> {
    let mut used = vec![None; graph.matrices.len()];
    for op in &graph.ops {
        if let Op::Project { matrix, routing: Some(routing), .. } = *op {
            used[matrix.0] = Some(graph.shape(routing).rows.count(1, 0));
        }
    }
    used
}

/// The bytes of one page of every class.
pub(crate) fn page_bytes(graph: &Graph) -> usize {
    PageClass::ALL.into_iter().map(|class| granules(graph.page_bytes[class])).sum()
}

/// The longest extent of weights or context that cannot be cut.
pub(crate) fn longest_piece(graph: &Graph) -> usize {
    let matrices = graph.matrices.iter().zip(experts_used(graph));
    let pieces = matrices.map(|(matrix, used)| Pieces { matrix, routed: used.is_some() }.bytes(0..1));
    let vectors = graph.vectors.iter().map(|vector| granules(vector.length * size_of::<f32>()));
    pieces.chain(vectors).fold(page_bytes(graph), usize::max)
}

/// A matrix as the pieces that a tier takes whole: its experts, or its runs of [`CUT_STRIPS`].
#[derive(Clone, Copy)]
struct Pieces<'a> {
    matrix: &'a Matrix,
    routed: bool,
}

impl Pieces<'_> {
    fn count(self) -> usize {
        if self.routed { self.matrix.stack } else { self.matrix.strips().div_ceil(CUT_STRIPS) }
    }

    fn strips(self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * CUT_STRIPS..self.matrix.strips().min(pieces.end * CUT_STRIPS)
    }

    fn bytes(self, pieces: Range<usize>) -> usize {
        if self.routed {
            pieces.len() * granules(self.matrix.strips() * self.matrix.strip_bytes())
        } else {
            granules(self.strips(pieces).len() * self.matrix.strip_bytes())
        }
    }

    fn total(self) -> usize {
        self.bytes(0..self.count())
    }

    /// How many of these pieces fit in `room`.
    fn fitting(self, pieces: Range<usize>, room: usize) -> usize {
        if self.bytes(pieces.clone()) <= room { pieces.len() } else { room / self.bytes(0..1) }
    }

    fn place(self, arena: &mut Arena, in_vram: usize) -> Result<MatrixPlace, OverBudget> {
        if self.routed {
            let tier = |expert| if expert < in_vram { Tier::Vram } else { Tier::Ram };
            let experts =
                (0..self.count()).map(|expert| arena.append(tier(expert), Account::Experts, self.bytes(0..1)));
            return Ok(MatrixPlace::Experts(experts.collect::<Result<_, _>>()?));
        }
        let mut runs = Vec::new();
        for (tier, mut rest) in [(Tier::Vram, 0..in_vram), (Tier::Ram, in_vram..self.count())] {
            while !rest.is_empty() {
                // Slabs are only as long as their extents, so starting a new one wastes nothing and saves a cut.
                let run = rest.start..rest.start + self.fitting(rest.clone(), arena.slab_limit());
                rest.start = run.end;
                let place = arena.append(tier, Account::Weights, self.bytes(run.clone()))?;
                runs.push(RowRun { strips: self.strips(run), place });
            }
        }
        Ok(MatrixPlace::Rows(runs))
    }
}

/// How many pieces of each matrix go to VRAM. Each matrix of a kind gets the same share, so all layers are alike.
fn share_out(matrices: &[Pieces], mut room: usize) -> Vec<usize> {
    let mut in_vram = vec![0; matrices.len()];
    for routed in [false, true] {
        let kind = || matrices.iter().enumerate().filter(|(_, pieces)| pieces.routed == routed);
        let total: usize = kind().map(|(_, pieces)| pieces.total()).sum();
        let (mut seen, mut spent) = (0, 0);
        for (index, pieces) in kind() {
            seen += pieces.total();
            let due = (seen as u128 * room.min(total) as u128 / total as u128) as usize;
            in_vram[index] = pieces.fitting(0..pieces.count(), due - spent);
            spent += pieces.bytes(0..in_vram[index]);
        }
        room = room.saturating_sub(total);
    }
    in_vram
}

impl Layout {
    /// Scratch, the exchange and [`longest_piece`] must each fit in a slab.
    pub(crate) fn new(
        graph: &Graph,
        budgets: Budgets,
        overhead: &[(Account, Bytes)],
        limits: Limits,
        needs: Needs,
    ) -> Result<Self, OverBudget> {
        let mut arena = Arena::new(budgets);
        let host = (Account::Process, Bytes::of(limits.sequences * limits.context * HOST_BYTES_A_POSITION));
        for &(account, bytes) in overhead.iter().chain([&host]) {
            arena.charge(Tier::Ram, account, bytes)?;
        }
        let scratch = arena.append(budgets.fastest(), Account::Scratch, needs.scratch)?;
        let exchange = arena.append(Tier::Ram, Account::Exchange, needs.exchange)?;
        let sizes = graph.vectors.iter().map(|vector| vector.length * size_of::<f32>());
        let vectors = sizes.map(|bytes| arena.append(budgets.fastest(), Account::Weights, bytes));
        let vectors = vectors.collect::<Result<Vec<Place>, _>>()?;

        let (page, pages) = (page_bytes(graph), limits.sequences * limits.context.div_ceil(PAGE));
        let room = arena.room(Tier::Vram);
        let early = pages.min(EARLY_POSITIONS / PAGE).min(room / 4 / page) * page;
        let matrices = graph.matrices.iter().zip(experts_used(graph));
        let matrices: Vec<Pieces> = matrices.map(|(matrix, used)| Pieces { matrix, routed: used.is_some() }).collect();
        let shares = matrices.iter().zip(share_out(&matrices, room - early));
        let matrices = shares.map(|(pieces, in_vram)| pieces.place(&mut arena, in_vram)).collect::<Result<_, _>>()?;

        let mut full = arena.clone();
        let vram_pages = pages.min(full.room(Tier::Vram) / page);
        full.charge(Tier::Vram, Account::Context, Bytes::of(vram_pages * page))?;
        full.charge(Tier::Ram, Account::Context, Bytes::of((pages - vram_pages).saturating_mul(page)))?;
        let pool = PagePool::new(arena, graph.page_bytes, pages);
        Ok(Self { limits, placement: Placement { matrices, vectors, scratch, exchange }, pool, full, vram_pages })
    }

    /// Whether all weights, and the start of the context, are in VRAM.
    pub(crate) fn is_resident(&self) -> bool {
        let weights = [Account::Weights, Account::Experts];
        let pages = self.limits.sequences * self.limits.context.div_ceil(PAGE);
        self.vram_pages >= pages.min(EARLY_POSITIONS / PAGE)
            && !self.full.accounts().iter().any(|entry| entry.tier == Tier::Ram && weights.contains(&entry.account))
    }
}
