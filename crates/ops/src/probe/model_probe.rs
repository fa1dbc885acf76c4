//! A probe with a real model's widths and types, so that a GPU runs it with that model's own pipelines.
//!
//! It is an excerpt of the model's graph, with seeded weights. Those take little memory: each dense matrix is one
//! short run of rows over and over, and a layer's experts are two by turns.

use std::collections::HashMap;
use std::sync::Arc;

use half::{bf16, f16};
use outcore_formats::BlockType;

use super::{Image, write_inputs};
use crate::kv_chunks::SEGMENT_PAGES;
use crate::layout::{PAGE, STRIP};
use crate::{
    Backend, CpuCosts, Error, ExpertTable, Graph, Host, KvOffload, Limits, Matrix, Misses, Op, Page, Path, Place,
    Placement, Random, RowRun, Run, SlabId, SlabOwner, Tier, Victim, packing,
};

/// The strips after which a matrix repeats. No tile divides their rows, so a kernel that takes a wrong row shows it.
const PERIOD: usize = 31;
/// A layer whose experts are larger than this has only one.
const LARGE_EXPERT: usize = 32 << 20;
/// The most tokens of a step that fetches its missed experts.
const FETCHING_TOKENS: usize = 8;

/// One sequence through a [`ModelProbe`].
#[derive(Clone, Debug)]
pub struct Trial {
    /// The tokens of each step.
    pub steps: Vec<usize>,
    /// The most tokens of a step that give logits.
    pub outputs: usize,
    /// Where the weights and the KV are.
    pub weights: Tier,
    pub scratch: Tier,
    /// Whether a layer's experts are all one, so that a rounding which changes the routing changes little else.
    pub has_one_expert: bool,
}

impl Trial {
    fn is_offloaded(&self) -> bool {
        self.weights != self.scratch
    }

    fn limits(&self) -> Limits {
        let tokens = self.steps.iter().copied().max().unwrap_or(1);
        let staging_pages = if self.is_offloaded() { SEGMENT_PAGES } else { 0 };
        Limits {
            tokens,
            outputs: self.outputs.clamp(1, tokens),
            drafts: 0,
            sequences: 1,
            context: self.steps.iter().sum(),
            cpu_tokens: if self.is_offloaded() { FETCHING_TOKENS.min(tokens) } else { 0 },
            kv_offload: KvOffload { staging_pages, ..KvOffload::NONE },
        }
    }
}

/// A row of a trial's results, by its token's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResultRow {
    /// What the last layer gives.
    Hidden(usize),
    Logits(usize),
}

pub struct ModelProbe {
    graph: Arc<Graph>,
    owner: SlabOwner,
}

/// A probe's weights, with where each is in their slab.
pub struct ProbeWeights {
    image: Image,
    matrices: Vec<Vec<RowRun>>,
    vectors: Vec<Place>,
    /// Each layer's different experts.
    experts: Vec<Vec<Place>>,
}

/// Each slab of a trial.
#[derive(Clone, Copy)]
enum Slab {
    Weights,
    Pages,
    Scratch,
    /// The slot that missed experts are fetched into.
    Victim,
    Exchange,
}

/// Experts stay where they are. One that is fetched is fetched again when it is next chosen.
struct StillExperts(ExpertTable);

impl Host for StillExperts {
    fn expert_table(&self) -> &ExpertTable {
        &self.0
    }

    fn claimed(&mut self, _layer: usize, _victim: usize, _expert: usize) {}
}

impl ModelProbe {
    pub fn new(model: &Graph) -> Self {
        let excerpt = model.excerpt();
        let hidden = excerpt.hidden().map(|(value, _)| value);
        let mut graph = excerpt.exporting(Vec::from_iter(hidden));
        // Some models keep scores small by their norms' weights. Large ones would magnify each rounding.
        for op in &mut graph.ops {
            if let Op::Attend(layer) = op {
                layer.heads.scale = (layer.heads.size as f32).sqrt().recip();
            }
        }
        Self { graph: Arc::new(graph), owner: SlabOwner::unique() }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    fn slab(&self, slab: Slab) -> SlabId {
        self.owner.slab(slab as u32)
    }

    fn start(&self, slab: Slab) -> Place {
        Place { slab: self.slab(slab), offset: 0 }
    }

    /// No fewer than the bytes of [`Self::weights`].
    pub fn weight_bytes(&self) -> usize {
        let periods = self.graph.matrices.iter().map(|matrix| (form(matrix), PERIOD * matrix.strip_bytes()));
        let periods: usize = HashMap::<_, _>::from_iter(periods).values().map(|bytes| bytes + Place::GRANULE).sum();
        let experts: usize = self.graph.expert_layers().iter().map(|layer| experts_of(layer.bytes) * layer.bytes).sum();
        periods + experts + 2 * (self.vector_length() * size_of::<f32>() + Place::GRANULE)
    }

    fn vector_length(&self) -> usize {
        self.graph.vectors.iter().map(|vector| vector.length).max().unwrap_or(0)
    }

    pub fn weights(&self) -> ProbeWeights {
        let graph = &self.graph;
        let mut random = Random(1);
        let mut image = Image { slab: self.slab(Slab::Weights), bytes: Vec::with_capacity(self.weight_bytes()) };
        let mut periods = HashMap::new();
        let mut matrices = Vec::new();
        for matrix in &graph.matrices {
            let place = *periods.entry(form(matrix)).or_insert_with(|| image.push(&period(matrix, &mut random)));
            let starts = (0..matrix.strips()).step_by(PERIOD).filter(|_| matrix.stack == 1);
            let run = |start| RowRun { strips: start..matrix.strips().min(start + PERIOD), place, path: Path::Direct };
            matrices.push(starts.map(run).collect());
        }
        let mut experts = Vec::new();
        for layer in graph.expert_layers() {
            let mut places = Vec::new();
            for _ in 0..experts_of(layer.bytes) {
                places.push(image.push(&[]));
                for matrix in layer.matrices.iter().map(|(id, _)| &graph.matrices[id.0]) {
                    let start = periods[&form(matrix)].offset;
                    let first = random.below(PERIOD);
                    for strip in (first..first + matrix.strips()).map(|strip| strip % PERIOD * matrix.strip_bytes()) {
                        image.bytes.extend_from_within(start + strip..start + strip + matrix.strip_bytes());
                    }
                    image.push(&[]);
                }
            }
            experts.push(places);
        }
        // Experts have their own biases and scales. These differ little, for the sake of `has_one_expert`.
        let [ones, decay_rates] = [1.0, -0.2].map(|size| {
            let values: Vec<f32> = (0..self.vector_length()).map(|_| size * (1.0 + 0.05 * random.signed())).collect();
            image.push(bytemuck::cast_slice(&values))
        });
        let mut vectors = vec![ones; graph.vectors.len()];
        graph.recurrences().for_each(|net| vectors[net.decay_rate.0] = decay_rates);
        ProbeWeights { image, matrices, vectors, experts }
    }

    fn slabs(&self, backend: &dyn Backend, trial: &Trial) -> [(Slab, Tier, usize); 5] {
        let limits = trial.limits();
        let needs = backend.needs(&self.graph, limits);
        let pages = limits.context.div_ceil(PAGE) + self.graph.state.pages(limits.context);
        let experts = self.graph.expert_layers().into_iter().filter(|_| trial.is_offloaded());
        [
            (Slab::Weights, trial.weights, self.weight_bytes()),
            (Slab::Pages, trial.weights, pages * self.page_stride()),
            (Slab::Scratch, trial.scratch, needs.scratch),
            (Slab::Victim, trial.scratch, experts.map(|layer| layer.bytes).fold(Place::GRANULE, usize::max)),
            (Slab::Exchange, Tier::Ram, needs.exchange),
        ]
    }

    fn page_stride(&self) -> usize {
        self.graph.page_bytes.next_multiple_of(Place::GRANULE)
    }

    /// What a trial allocates in a tier.
    pub fn bytes(&self, backend: &dyn Backend, trial: &Trial, tier: Tier) -> usize {
        self.slabs(backend, trial).into_iter().filter(|slab| slab.1 == tier).map(|(_, _, bytes)| bytes).sum()
    }

    /// Runs a trial in slabs of its own, and gives `visit` each row of results.
    pub fn run(
        &self,
        backend: &dyn Backend,
        weights: &ProbeWeights,
        trial: &Trial,
        visit: &mut dyn FnMut(ResultRow, &[f32]),
    ) -> Result<(), Error> {
        let mut allocated = Vec::new();
        let outcome = (self.slabs(backend, trial).into_iter())
            .try_for_each(|(slab, tier, bytes)| {
                backend.allocate(self.slab(slab), backend.memories().of(tier), bytes).map(|()| allocated.push(slab))
            })
            .and_then(|()| backend.write(self.start(Slab::Weights), &weights.image.bytes))
            .and_then(|()| self.run_steps(backend, weights, trial, visit));
        allocated.into_iter().for_each(|slab| backend.release(self.slab(slab)));
        outcome
    }

    fn expert_table(&self, weights: &ProbeWeights, trial: &Trial) -> ExpertTable {
        let mut table = ExpertTable::default();
        for (layer, places) in self.graph.expert_layers().iter().zip(&weights.experts) {
            let count = if trial.has_one_expert { 1 } else { places.len() };
            table.places.extend((0..layer.experts.len()).map(|expert| Some(places[expert % count])));
            table.victims.push(vec![Victim { slot: self.start(Slab::Victim), holder: None }]);
        }
        let experts = table.places.len();
        let host_copies = table.places.clone();
        ExpertTable { in_vram: vec![!trial.is_offloaded(); experts], scores: vec![0.0; experts], host_copies, ..table }
    }

    fn run_steps(
        &self,
        backend: &dyn Backend,
        weights: &ProbeWeights,
        trial: &Trial,
        visit: &mut dyn FnMut(ResultRow, &[f32]),
    ) -> Result<(), Error> {
        let graph = &self.graph;
        let limits = trial.limits();
        let mut places = (0..).map(|index| self.start(Slab::Pages).after(index * self.page_stride()));
        let pages: Vec<Page> = places.by_ref().take(limits.context.div_ceil(PAGE)).map(Page::Memory).collect();
        let state: Vec<Place> = places.take(graph.state.pages(limits.context)).collect();
        let [scratch, exchange] = [Slab::Scratch, Slab::Exchange].map(|slab| self.start(slab));
        let placement = Placement::fixed(weights.matrices.clone(), weights.vectors.clone(), scratch, exchange);
        let mut host = StillExperts(self.expert_table(weights, trial));
        let mut start = 0;
        for (index, &tokens) in trial.steps.iter().enumerate() {
            let misses = match tokens {
                _ if !trial.is_offloaded() || weights.experts.is_empty() => Misses::None,
                ..=FETCHING_TOKENS => Misses::Split,
                _ => Misses::InPlace,
            };
            // Every other step has the kernels that leave misses to the CPU, and spares them all.
            host.0.cpu_costs =
                (index % 2 == 0).then_some(CpuCosts { start: 0, read: 0, further_token: 0, spared: u32::MAX });
            let mut program = backend.compile(graph.clone(), limits, Placement { misses, ..placement.clone() })?;
            let outputs = tokens.min(limits.outputs);
            let run = Run {
                start,
                tokens,
                outputs,
                tentative: 0,
                mask: Default::default(),
                capture: None,
                draws: &[],
                pages: &pages,
                state: &state,
            };
            write_inputs(program.inputs(tokens), graph, (start..start + tokens).map(|position| (0, position)));
            let (hidden, logits) = program.run(&[run], &mut host)?.split_at(tokens * graph.exported_width());
            (start..)
                .zip(hidden.chunks(graph.exported_width().max(1)))
                .for_each(|(at, row)| visit(ResultRow::Hidden(at), row));
            start += tokens;
            (start - outputs..)
                .zip(logits.chunks(logits.len() / outputs))
                .for_each(|(at, row)| visit(ResultRow::Logits(at), row));
        }
        Ok(())
    }
}

fn experts_of(bytes: usize) -> usize {
    if bytes > LARGE_EXPERT { 1 } else { 2 }
}

/// Matrices of one form have the same strips.
fn form(matrix: &Matrix) -> (BlockType, usize, Option<packing::Packing>) {
    (matrix.kind, matrix.columns, matrix.packing)
}

fn period(matrix: &Matrix, random: &mut Random) -> Vec<u8> {
    let period = Matrix { rows: PERIOD * STRIP, ..matrix.clone() };
    let Some(room) = matrix.packing else { return random.strips(&period) };
    // The room for exceptions is the real matrix's, and may be none. So these have two exponents, and a BF16's bits.
    let size = (matrix.columns as f32).sqrt().recip();
    let weight = |_| {
        let value = random.signed();
        let value = bf16::from_f32(size * (value + value.signum()) / 1.5);
        if matrix.kind == BlockType::F16 { f16::from_f32(value.to_f32()).to_le_bytes() } else { value.to_le_bytes() }
    };
    let stored: Vec<u8> = (0..period.rows * period.columns).flat_map(weight).collect();
    let mut strips = vec![0; period.bytes()];
    packing::pack(matrix.kind, matrix.columns, room, &stored, &mut strips).expect("there are no exceptions");
    strips
}
