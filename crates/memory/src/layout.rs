//! Gives each extent its slab, once `division` has said how much each tier holds.

use outcore_ops::{ExpertLayer, Graph, Limits, MatrixId, Misses, Move, Path, Place, Placement, RowRun, Tier};

use crate::context::{Wanted, written_pages};
use crate::division::{Contents, InRam, InVram, Working};
use crate::experts::Slots;
use crate::rows::Span;
use crate::{
    Account, Arena, Budgets, Bytes, Demand, DoubleBuffer, ExpertCache, OverBudget, PagePool, PageSlabs, Room, Usage,
};

/// What a sequence keeps for each position: its id and its text.
const SEQUENCE_BYTES_A_POSITION: usize = 48;
/// Each position's share of reading and tokenizing a prompt, of logprobs, and of writing an answer.
const REQUEST_BYTES_A_POSITION: usize = 208;

/// What steps of some sizes are bound with.
#[derive(Clone, Debug)]
pub struct Phase {
    pub limits: Limits,
    /// Its runs are where the weights stay. [`Layout::streamed`] says where steps read them.
    pub placement: Placement,
    pub weight_staging: Option<DoubleBuffer>,
}

/// Where everything goes, and the memory that holds it. No slab has been made yet.
#[derive(Clone, Debug)]
pub struct Layout {
    /// For the steps within its limits.
    pub decode: Phase,
    /// For larger steps, which borrow VRAM from weights.
    pub prefill: Option<Phase>,
    /// What puts dense rows into that VRAM when it comes back.
    pub refill: Vec<Move>,
    pub experts: ExpertCache,
    /// Its accounts include the context's, as it will be when the pool is full.
    pub arena: Arena,
    pub room: Room,
    pub(crate) wanted: Wanted,
    /// The pool's pages. If `room` holds fewer, another layout must come before they are all held.
    pub(crate) promised: usize,
    pub page_bytes: usize,
    /// The most pages that one step adds.
    pub step_pages: usize,
    /// The bytes of the experts that VRAM has slots for while decoding, and of those that VRAM and RAM have.
    pub(crate) experts_held: [usize; 2],
    /// The bytes of weights that are not always in VRAM, and of those that memory has no room for.
    pub(crate) outside_vram: usize,
    pub(crate) on_disk: usize,
}

impl Layout {
    /// Weights, and context that can spill, take the least RAM that they can if it is to be `frugal`. Each piece must
    /// fit in a slab.
    pub(crate) fn new(
        demand: &Demand,
        contents: &Contents,
        budgets: Budgets,
        (limits, wanted): (Limits, Wanted),
        frugal: bool,
    ) -> Result<Self, OverBudget> {
        let mut arena = Arena::new(budgets);
        let positions = limits.sequences * limits.context;
        let host = [
            (Account::Process, Bytes::of(positions * SEQUENCE_BYTES_A_POSITION)),
            (Account::Requests, Bytes::of(positions * REQUEST_BYTES_A_POSITION)),
        ];
        for (account, bytes) in host {
            arena.charge(Tier::Ram, account, bytes)?;
        }
        for entry in demand.overhead {
            arena.charge(entry.tier, entry.account, entry.bytes)?;
        }
        let vectors = contents.vectors.iter().map(|&bytes| arena.append(budgets.fastest(), Account::Weights, bytes));
        let vectors = vectors.collect::<Result<Vec<Place>, _>>()?;
        let vram_left = |arena: &Arena| budgets.vram.map(|vram| (vram - arena.usage().vram).as_usize());
        let working = Working::new(demand, contents, (limits, wanted), vram_left(&arena), arena.slab_limit());
        let scratch = arena.append(budgets.fastest(), Account::Scratch, working.scratch)?;
        let exchange = arena.append(Tier::Ram, Account::Exchange, working.exchange)?;
        let loan = working.loan.into_iter().flat_map(|[scratch, bay]| [scratch, bay, bay]).filter(|&bytes| bytes > 0);
        let loan = loan.map(|bytes| Ok((arena.append(Tier::Vram, Account::PrefillWorkspace, bytes)?, bytes)));
        let loan: Vec<(Place, usize)> = loan.collect::<Result<_, _>>()?;

        let vram = InVram::new(contents, wanted, vram_left(&arena).unwrap_or(0), working.loan_bytes());
        let (page_bytes, outside, limit) = (contents.page_bytes, wanted.total - vram.pages, arena.slab_limit());
        // The spill file has a spare page, to trade through.
        let may_spill =
            if limits.kv_offload.spills { (budgets.disk.as_usize() / page_bytes).saturating_sub(1) } else { 0 };
        let step_pages = written_pages(demand.graph, limits);
        let least = outside.saturating_sub(may_spill).max(step_pages.saturating_sub(vram.pages)).min(outside);
        let shared = if budgets.vram_is_ram { vram.bytes } else { 0 };
        let room = if frugal { 0 } else { arena.room(Tier::Ram).saturating_sub(shared) };
        let beside_weights = room.saturating_sub(InRam::new(contents, &vram, 0, limit).bytes(contents)) / page_bytes;
        let first = wanted.expected.saturating_sub(vram.pages).min(beside_weights).max(least);
        let ram = InRam::new(contents, &vram, room.saturating_sub(first.saturating_mul(page_bytes)), limit);

        let shelf = Shelf(loan.clone());
        let mut builder = Builder { demand, contents, vram: &vram, ram: &ram, arena, shelf };
        let runs = builder.rows(working.small.cpu_tokens > 0)?;
        let slots = builder.slots()?;
        let (misses, experts_supplied) = builder.misses(&slots, working.small.cpu_tokens > 0, budgets);
        let fixed = Placement::fixed(runs.decode, vectors, scratch, exchange);
        let cpu_keeps = (0..=working.small.cpu_tokens).map(|tokens| demand.rates.cpu_keeps(tokens)).collect();
        let placement = Placement { misses, experts_supplied, cpu_keeps, ..fixed };
        let prefill = loan.split_first().map(|(&(scratch, _), bays)| {
            let weight_staging =
                <[_; 2]>::try_from(bays).ok().map(|[a, b]| DoubleBuffer { buffers: [a.0, b.0], bytes_each: a.1 });
            let (matrices, misses) = (runs.prefill, if misses == Misses::None { misses } else { Misses::InPlace });
            Phase { limits, placement: Placement { matrices, scratch, misses, ..placement.clone() }, weight_staging }
        });

        let mut arena = builder.arena;
        arena.charge(Tier::Vram, Account::Context, Bytes::of(vram.pages * page_bytes))?;
        let in_ram =
            if frugal { least } else { (arena.room(Tier::Ram) / page_bytes).clamp(least, outside + wanted.spare) };
        arena.charge(Tier::Ram, Account::Context, Bytes::of(in_ram.saturating_mul(page_bytes)))?;
        let (disk, spare_ram) =
            (outside.saturating_sub(in_ram) + usize::from(outside > in_ram), arena.room(Tier::Ram) / page_bytes);
        let held = |count: fn(&Slots) -> usize| {
            let counts = slots.iter().zip(contents.members()).map(|(slots, members)| count(slots).min(members));
            contents.bytes_of(&counts.collect::<Vec<_>>())
        };
        Ok(Self {
            decode: Phase { limits: working.small, placement, weight_staging: None },
            prefill,
            refill: runs.refill,
            arena,
            room: Room { vram: vram.pages, ram: in_ram, disk, spare_ram },
            wanted,
            promised: wanted.total,
            page_bytes,
            step_pages,
            experts_held: [
                held(|slots| slots.vram.len() + slots.lent.len()),
                held(|slots| slots.vram.len() + slots.lent.len() + slots.ram.len()),
            ],
            outside_vram: contents.dense_bytes + contents.expert_bytes + vram.pages * contents.page_bytes - vram.bytes,
            on_disk: runs.on_disk + contents.expert_bytes - held(|slots| slots.vram.len() + slots.ram.len()),
            experts: ExpertCache::new(contents.layers.clone(), slots),
        })
    }

    /// The phase of the largest steps. Its runs are the weights' own places, and not copies.
    pub fn largest(&self) -> &Phase {
        self.prefill.as_ref().unwrap_or(&self.decode)
    }

    /// The placement that a phase's steps run with.
    pub fn streamed(&self, phase: &Phase, graph: &Graph) -> Placement {
        let mut placement = phase.placement.clone();
        if let Some(staging) = phase.weight_staging {
            staging.stream(graph, &mut placement, |place| self.arena.tier(place) == Tier::Ram);
        }
        placement
    }

    pub fn pool(&self) -> PagePool {
        let Budgets { memories, owner, .. } = self.arena.budgets;
        let slabs = PageSlabs { memories, owner, page_bytes: self.page_bytes, slab_limit: self.arena.slab_limit() };
        PagePool::new(slabs, self.promised, self.room)
    }

    /// Whether room could change hands between weights and context: some of either is outside the fastest tier.
    pub fn is_elastic(&self) -> bool {
        let on_card = self.arena.usage().vram > Bytes::ZERO;
        self.room.disk > 0 || self.on_disk > 0 || on_card && (self.has_far_pages() || self.outside_vram > 0)
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage { disk: Bytes::of(self.room.disk * self.page_bytes), ..self.arena.usage() }
    }

    /// Whether all weights, and the context that is expected, are in VRAM.
    pub(crate) fn is_resident(&self) -> bool {
        self.outside_vram == 0 && self.room.vram >= self.wanted.expected
    }

    /// Whether VRAM lacks room for some of the pages that sequences may hold.
    pub(crate) fn has_far_pages(&self) -> bool {
        self.room.ram > 0 && self.room.vram < self.wanted.total
    }

    /// What it costs weights that RAM is short: their bytes on disk, and whether experts lack homes.
    pub(crate) fn burden(&self) -> (usize, bool) {
        (self.on_disk, self.decode.placement.experts_supplied)
    }

    /// Which slower ways weights take.
    pub(crate) fn paths(&self) -> [bool; 3] {
        [self.outside_vram > 0, self.decode.placement.experts_supplied, self.on_disk > 0]
    }
}

/// What is left of a loan's extents.
struct Shelf(Vec<(Place, usize)>);

impl Shelf {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(_, bytes)| bytes)
    }

    fn take(&mut self, bytes: usize) -> Option<Place> {
        let (place, left) = self.0.iter_mut().filter(|(_, left)| *left >= bytes).min_by_key(|(_, left)| *left)?;
        *left -= bytes;
        Some(std::mem::replace(place, place.after(bytes)))
    }
}

/// The runs of dense matrices, while the loan is back and while it is out.
struct Runs {
    decode: Vec<Vec<RowRun>>,
    prefill: Vec<Vec<RowRun>>,
    refill: Vec<Move>,
    on_disk: usize,
}

impl Runs {
    fn push(&mut self, span: &Span, [decode, prefill]: [Place; 2], path: Path) {
        self.decode[span.matrix.0].push(RowRun { strips: span.strips.clone(), place: decode, path });
        self.prefill[span.matrix.0].push(RowRun { strips: span.strips.clone(), place: prefill, path });
    }

    /// Gives the CPU the end of a run, up to about `bytes`, and returns how many more it should take.
    fn give_to_cpu(&mut self, matrix: MatrixId, run: usize, strip_bytes: usize, bytes: usize) -> usize {
        let whole = RowRun { path: Path::Cpu, ..self.decode[matrix.0][run].clone() };
        let taken = whole.strips.len().min(bytes.div_ceil(strip_bytes));
        self.decode[matrix.0].splice(run..=run, whole.split(whole.strips.end - taken, strip_bytes));
        bytes.saturating_sub(taken * strip_bytes)
    }
}

struct Builder<'a> {
    demand: &'a Demand<'a>,
    contents: &'a Contents<'a>,
    vram: &'a InVram,
    ram: &'a InRam,
    arena: Arena,
    shelf: Shelf,
}

impl Builder<'_> {
    /// A product's pieces go, in order, to VRAM, the loan, the link, the CPU and the disk.
    fn rows(&mut self, helped: bool) -> Result<Runs, OverBudget> {
        let Self { demand, contents, vram, ram: InRam { streamed, .. }, arena, shelf } = self;
        let (empty, limit) = (vec![Vec::new(); demand.graph.matrices.len()], arena.slab_limit());
        let mut runs = Runs { decode: empty.clone(), prefill: empty, refill: Vec::new(), on_disk: 0 };
        let bays = [streamed.bay_bytes; 2].into_iter().filter(|&bytes| bytes > 0);
        let bays = bays.map(|bytes| arena.append(Tier::Ram, Account::Stream, bytes)).collect::<Result<Vec<_>, _>>()?;
        let mut bays = bays.iter().cycle();
        for (index, product) in contents.products.iter().enumerate() {
            let (mut next, on_disk) = (vram.rows[index], streamed.starts[index]..product.count());
            for span in product.spans(0..next, limit) {
                runs.push(&span, [arena.append(Tier::Vram, Account::Weights, span.bytes)?; 2], Path::Direct);
            }
            let lent_end = vram.rows_with_loan[index].clamp(next, on_disk.start);
            while let Some(span) = product.span(next..lent_end, shelf.lengths().max().unwrap_or(0)) {
                let to = shelf.take(span.bytes).expect("the span fits");
                let from = arena.append(Tier::Ram, Account::Weights, span.bytes)?;
                runs.refill.push(Move { from, to, bytes: span.bytes });
                runs.push(&span, [to, from], Path::Direct);
                next = span.pieces.end;
            }
            let mut in_ram = Vec::new();
            for span in product.spans(next..on_disk.start, limit) {
                in_ram.push((span.matrix, runs.decode[span.matrix.0].len(), &demand.graph.matrices[span.matrix.0]));
                runs.push(&span, [arena.append(Tier::Ram, Account::Weights, span.bytes)?; 2], Path::Direct);
            }
            let bytes = [0..next, next..on_disk.start].map(|pieces| product.bytes(pieces) as f64);
            let mut for_cpu = if helped { demand.rates.cpu_bytes(bytes[0], bytes[1]) as usize } else { 0 };
            for (id, run, matrix) in in_ram.into_iter().rev().filter(|(.., matrix)| (demand.cpu_takes)(matrix.kind)) {
                for_cpu = runs.give_to_cpu(id, run, matrix.strip_bytes(), for_cpu);
            }
            if !on_disk.is_empty() {
                let bay = bays.next().expect("rows on disk have bays");
                for span in product.spans(on_disk.clone(), limit) {
                    runs.push(&span, [bay.after(product.bytes(on_disk.start..span.pieces.start)); 2], Path::Supplied);
                }
                runs.on_disk += product.bytes(on_disk);
            }
        }
        Ok(runs)
    }

    /// Experts get what the rows have left of the loan.
    fn slots(&mut self) -> Result<Vec<Slots>, OverBudget> {
        let Self { contents, vram, ram, arena, shelf, .. } = self;
        let outside: Vec<usize> = contents.members().iter().zip(&vram.experts).map(|(all, held)| all - held).collect();
        let (lent, mut slots) = (contents.share_out(&outside, shelf.lengths().sum()), Vec::new());
        for (index, class) in contents.classes.iter().enumerate() {
            let [vram, ram] =
                [(Tier::Vram, vram.experts[index]), (Tier::Ram, ram.experts[index])].map(|(tier, count)| {
                    (0..count).map(|_| arena.append(tier, Account::Experts, class.bytes)).collect::<Result<_, _>>()
                });
            let lent = (0..lent[index]).map_while(|_| shelf.take(class.bytes)).collect();
            slots.push(Slots { vram: vram?, lent, ram: ram? });
        }
        Ok(slots)
    }

    /// What small steps do with a miss, and whether experts must be supplied.
    fn misses(&self, slots: &[Slots], helped: bool, budgets: Budgets) -> (Misses, bool) {
        let (Demand { graph, cpu_takes, rates, .. }, members) = (self.demand, self.contents.members());
        let homes = self.ram.experts == members;
        if self.vram.experts == members || homes && budgets.vram.is_none() {
            return (Misses::None, false);
        }
        let by_cpu = |layer: &ExpertLayer| {
            let takes = layer.matrices.iter().all(|(id, _)| cpu_takes(graph.matrices[id.0].kind));
            helped && takes && rates.cpu_takes_experts(layer.bytes as f64)
        };
        // A failed read must not end a step that has moved experts.
        let fetches = homes && self.ram.streamed.bay_bytes == 0;
        let misses = if self.contents.layers.iter().all(by_cpu) {
            Misses::Cpu
        } else if fetches && slots.iter().any(|slots| slots.vram.len() + slots.lent.len() > 0) {
            Misses::Fetch
        } else {
            Misses::InPlace
        };
        (misses, !homes)
    }
}
