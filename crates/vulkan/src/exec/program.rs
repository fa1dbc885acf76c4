//! A graph with its placement, and the commands that have been recorded for each shape of batch.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use outcore_ops::{
    Draw, Error, ExpertLayer, Graph, Host, Inputs, JournalEntry, KernelTime, Limits, Misses, Placement, Program, Run,
    WeightLoad,
};

use super::resources::Resources;
use super::submit::Submitter;
use crate::Features;
use crate::attention::{AttentionPlanner, ItemKernels, StateTables};
use crate::compile::CompiledGraph;
use crate::compile::batch::BatchShape;
use crate::dispatch::{Round, Step};
use crate::driver::{Buffer, Copier, Exchange, Recording, Slabs};

/// The most shapes whose commands are kept.
const RECORDINGS: usize = 32;

/// The commands for the steps of one shape that deal with misses in one way.
struct Recorded {
    shape: BatchShape,
    misses: Misses,
    round: Round,
    pageable_layers: Vec<bool>,
    recording: Recording,
}

pub struct GpuProgram {
    /// The commands for each shape of batch, with the most recently used first.
    recordings: VecDeque<Recorded>,
    /// The commands that keep drafts, by the count of their runs.
    keeping: BTreeMap<usize, Recording>,
    /// What the last step has put in the journal.
    journaled: Vec<JournalEntry>,
    /// The results of the last step that had several rounds.
    of_rounds: Vec<f32>,
    graph: Arc<Graph>,
    placement: Placement,
    compiled: CompiledGraph,
    planner: AttentionPlanner,
    /// The placement's loads of weights, with the last step's moves of experts.
    loads: Vec<WeightLoad>,
    copier: Copier,
    /// Whether scratch memory has the table of experts that never move.
    has_expert_table: bool,
    /// See [`Step::pageable_layers`]. It is `None` until a step has looked at the host copies.
    pageable_layers: Option<Vec<bool>>,
    features: Features,
    /// Each kernel's time, once profiling has started.
    times: Option<Vec<KernelTime>>,
    exchange: Exchange,
    /// The slabs whose addresses are in the recordings.
    _recorded_slabs: Vec<Arc<Buffer>>,
    resources: Arc<Resources>,
}

impl GpuProgram {
    pub fn new(
        resources: Arc<Resources>,
        features: Features,
        graph: Arc<Graph>,
        limits: Limits,
        mut placement: Placement,
    ) -> Result<Self, Error> {
        let compiled = CompiledGraph::new(&graph, limits, features);
        let hardware = resources.device.description.hardware;
        let planner = AttentionPlanner {
            limits,
            tables: compiled.tables,
            full_kernels: ItemKernels::new(hardware, features, &graph, false),
            sliding_kernels: ItemKernels::new(hardware, features, &graph, true),
            host_staging: placement.exchange.after(compiled.host_staging),
            works_in_ram: resources.slabs.get(placement.scratch.slab).is_mapped(),
            shares_reads: placement.shares_reads,
            submission_work: hardware.submission_work,
        };
        let exchange_slab = resources.slabs.get(placement.exchange.slab);
        let slabs: BTreeSet<_> = placement.slabs().collect();
        Ok(Self {
            recordings: VecDeque::new(),
            keeping: BTreeMap::new(),
            journaled: Vec::new(),
            of_rounds: Vec::new(),
            graph,
            planner,
            loads: std::mem::take(&mut placement.loads),
            copier: Copier::new(&resources.device)?,
            has_expert_table: false,
            pageable_layers: None,
            features,
            times: None,
            exchange: Exchange::new(exchange_slab, placement.exchange.offset, compiled.needs.exchange),
            _recorded_slabs: slabs.into_iter().map(|slab| resources.slabs.get(slab)).collect(),
            placement,
            compiled,
            resources,
        })
    }

    /// Submits a step, whose commands become the first of `recordings`. Only a round that draws may still be running after.
    fn submit(&mut self, runs: &[Run], host: &mut dyn Host, round: Round) -> Result<(), Error> {
        let Self { graph, placement, compiled, planner, loads, copier, recordings, resources, .. } = self;
        let side_start = round.side * compiled.side_bytes;
        let exchange = &mut self.exchange.bytes()[side_start..][..compiled.side_bytes];
        planner.host_staging = placement.exchange.after(side_start + compiled.host_staging);
        let slabs = &Slabs(resources.slabs.view_of_step(placement, runs));
        let address = |place| slabs.address(place);
        self.journaled = compiled.journal.entries(runs);
        let attention_plan = &planner.write(graph, runs, &self.journaled, slabs, host, exchange);
        compiled.tables.write_tokens(runs, attention_plan, address, exchange);
        let shape @ &BatchShape { tokens, .. } = &attention_plan.shape;
        let cpu_takes_share = tokens <= planner.limits.cpu_tokens;
        let placement = &*placement.for_step(graph, planner.limits, tokens);
        let misses = match placement.misses {
            Misses::Cpu if !cpu_takes_share => Misses::InPlace,
            Misses::Split if host.expert_table().cpu_costs.is_none() => Misses::Fetch,
            misses => misses,
        };
        if misses == Misses::None && !self.has_expert_table {
            let routing = &compiled.routing;
            let table = host.expert_table();
            let own = |expert: usize| address(table.places[expert].expect("an expert that never moves has a place"));
            (0..routing.layers.len()).for_each(|layer| routing.write_layer(exchange, layer, table, own));
            let written = &exchange[routing.cpu_costs..][..routing.bytes_read(false)];
            resources.write(placement.scratch.after(routing.cpu_costs), written)?;
            self.has_expert_table = true;
        }

        let pageable_layers = &*self.pageable_layers.get_or_insert_with(|| {
            let host_copies = &host.expert_table().host_copies;
            let is_pageable = |layer: &ExpertLayer| {
                host_copies[layer.experts.clone()].iter().flatten().any(|&copy| placement.pageable.holds(copy))
            };
            compiled.routing.layers.iter().filter(|_| misses.fetches()).map(is_pageable).collect()
        });
        let known = recordings.iter().position(|it| {
            (it.misses, it.round) == (misses, round) && it.shape == *shape && it.pageable_layers == *pageable_layers
        });
        let recording = match known.and_then(|at| recordings.remove(at)) {
            Some(known) => known.recording,
            None => {
                let step = Step {
                    graph,
                    compiled,
                    placement,
                    loads,
                    address: &address,
                    is_over_pcie: &|place| !planner.works_in_ram && slabs.is_in_ram(place),
                    works_in_ram: planner.works_in_ram,
                    hardware: resources.device.description.hardware,
                    features: self.features,
                    shape,
                    limits: planner.limits,
                    cpu_takes_share,
                    misses,
                    pageable_layers,
                    round,
                };
                Recording::new(&mut resources.pipelines(), &step.dispatch_groups(), self.times.is_some())?
            }
        };
        recordings.truncate(RECORDINGS - 1);
        recordings.push_front(Recorded {
            shape: shape.clone(),
            misses,
            round,
            pageable_layers: pageable_layers.clone(),
            recording,
        });
        let device = &*resources.device;
        let recording = &mut recordings[0].recording;
        let mut submitter = Submitter {
            graph,
            compiled,
            placement,
            device,
            slabs,
            exchange,
            copier,
            staging: &resources.staging,
            loads,
            host,
            runs,
            attention_plan,
            misses,
            router_input: Vec::new(),
        };
        if round.draws { submitter.start(recording) } else { submitter.run(recording) }
    }

    /// Waits for the step of one of `recordings`, and returns where its results are in exchange memory.
    fn finish(&mut self, index: usize) -> Result<Range<usize>, Error> {
        let Recorded { shape, round, recording, .. } = &mut self.recordings[index];
        recording.finish()?;
        add_times(recording, &mut self.times)?;
        let logits = round.side * self.compiled.side_bytes + self.compiled.logits;
        let exported_bytes = 4 * self.graph.exported_floats(shape.tokens, shape.outputs);
        Ok(logits - exported_bytes..logits + 4 * shape.outputs * self.graph.shape(self.graph.logits()).width)
    }

    /// Keeps one round ahead of the GPU. While a round runs on one side of exchange memory, the host takes the results of
    /// the last from the other side, and submits the next there.
    fn run_rounds(&mut self, mut runs: Vec<Run>, host: &mut dyn Host) -> Result<(), Error> {
        let CompiledGraph { draws, drawn, side_bytes, .. } = self.compiled;
        let last = runs[0].draws.len();
        assert!(runs.iter().all(|run| run.draws.len() == last));
        self.of_rounds.clear();
        for index in 0..=last {
            let round = Round { side: index % 2, draws: index < last };
            let (first, second) = self.exchange.bytes().split_at_mut(side_bytes);
            let (own, other) = if round.side == 0 { (first, second) } else { (second, first) };
            if index > 0 {
                runs.iter_mut().for_each(|run| *run = self.graph.next_round(run));
                write_rotations(&self.graph, &runs, other, own);
            }
            let entries: &mut [Draw] = bytemuck::cast_slice_mut(&mut own[draws..drawn]);
            entries
                .iter_mut()
                .zip(runs.iter().filter_map(|run| run.draws.first()))
                .for_each(|(entry, draw)| *entry = *draw);
            self.submit(&runs, host, round)?;
            if index > 0 {
                let results = self.finish(1)?;
                let exchange = self.exchange.bytes();
                let ids = &exchange[(1 - round.side) * side_bytes + drawn..][..runs.len() * size_of::<u32>()];
                self.of_rounds.extend([&exchange[results], ids].into_iter().flat_map(bytemuck::cast_slice::<u8, f32>));
            }
        }
        let results = self.finish(0)?;
        self.of_rounds.extend_from_slice(bytemuck::cast_slice(&self.exchange.bytes()[results]));
        Ok(())
    }
}

/// Writes the rotations of a round after the first, at the start of its side.
fn write_rotations(graph: &Graph, runs: &[Run], last_side: &[u8], side: &mut [u8]) {
    let row_bytes = 4 * graph.rotation_width();
    if !graph.rounds_advance() {
        return side[..runs.len() * row_bytes].copy_from_slice(&last_side[..runs.len() * row_bytes]);
    }
    for (token, run) in runs.iter().enumerate() {
        graph.rotations(run.start, bytemuck::cast_slice_mut(&mut side[token * row_bytes..][..row_bytes]));
    }
}

fn add_times(recording: &Recording, times: &mut Option<Vec<KernelTime>>) -> Result<(), Error> {
    for (name, seconds) in recording.times()? {
        let times = times.get_or_insert_default();
        match times.iter_mut().find(|time| time.name == name) {
            Some(time) => {
                time.calls += 1;
                time.seconds += seconds;
            }
            None => times.push(KernelTime { name: name.into(), calls: 1, seconds }),
        }
    }
    Ok(())
}

impl Program for GpuProgram {
    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let Self { graph, compiled, exchange, .. } = self;
        let (tables, embeddings) = exchange.bytes()[..compiled.logits].split_at_mut(compiled.embeddings);
        Inputs {
            embeddings: bytemuck::cast_slice_mut(&mut embeddings[..tokens * graph.input_width() * 4]),
            rotations: bytemuck::cast_slice_mut(&mut tables[..tokens * graph.rotation_width() * 4]),
        }
    }

    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        if runs.iter().any(|run| !run.draws.is_empty()) {
            let submitted = self.run_rounds(runs.to_vec(), host);
            // Whatever happens, kernels must have ended before the host goes on to use their memory.
            let finished: Vec<_> = self.recordings.iter_mut().map(|recorded| recorded.recording.finish()).collect();
            submitted.and(finished.into_iter().collect::<Result<(), Error>>())?;
            return Ok(&self.of_rounds);
        }
        self.submit(runs, host, Round::default())?;
        let results = self.finish(0)?;
        Ok(bytemuck::cast_slice(&self.exchange.bytes()[results]))
    }

    fn keep(&mut self, counts: &[usize]) -> Result<(), Error> {
        let Self { graph, placement, compiled, planner, resources, .. } = self;
        let entries = JournalEntry::kept(std::mem::take(&mut self.journaled), counts);
        let runs: Vec<Run> = entries.iter().map(JournalEntry::run).collect();
        let slabs = Slabs(resources.slabs.view_of_step(placement, &runs));
        let address = |place| slabs.address(place);
        let table = &mut self.exchange.bytes()[compiled.tables.state..];
        let state = StateTables::write_kept(graph.state, &entries, address, table);
        let recording = match self.keeping.entry(entries.len()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let step = Step {
                    graph,
                    compiled,
                    placement,
                    loads: &[],
                    address: &address,
                    is_over_pcie: &|_| false,
                    works_in_ram: planner.works_in_ram,
                    hardware: resources.device.description.hardware,
                    features: self.features,
                    shape: &BatchShape { tokens: planner.limits.drafts, state, ..self.recordings[0].shape.clone() },
                    limits: planner.limits,
                    cpu_takes_share: false,
                    misses: Misses::None,
                    pageable_layers: &[],
                    round: Round::default(),
                };
                unknown.insert(Recording::new(
                    &mut resources.pipelines(),
                    &step.keeping_groups(),
                    self.times.is_some(),
                )?)
            }
        };
        let submitted = (0..recording.parts()).try_for_each(|part| recording.submit(part, None).map(drop));
        submitted.and(recording.finish())?;
        add_times(recording, &mut self.times)
    }

    fn forget_scratch(&mut self) {
        self.has_expert_table = false;
        self.pageable_layers = None;
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.times.replace(Vec::new()).unwrap_or_else(|| {
            self.recordings.clear();
            self.keeping.clear();
            Vec::new()
        })
    }
}
