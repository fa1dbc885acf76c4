//! A graph with its placement, and the commands that have been recorded for each shape of batch.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use outcore_ops::{
    Error, ExpertLayer, Graph, Host, Inputs, JournalEntry, KernelTime, Limits, Misses, Placement, Program, Run,
    WeightLoad,
};

use super::resources::Resources;
use super::submit::Submitter;
use crate::Features;
use crate::attention::{AttentionPlanner, ItemKernels, StateTables};
use crate::compile::CompiledGraph;
use crate::compile::batch::BatchShape;
use crate::dispatch::Step;
use crate::driver::{Buffer, Copier, Exchange, Recording, Slabs};

/// The most shapes whose commands are kept.
const RECORDINGS: usize = 32;

/// The commands for the steps of one shape that deal with misses in one way.
struct Recorded {
    shape: BatchShape,
    misses: Misses,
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
        let Self { graph, placement, compiled, planner, loads, copier, recordings, resources, .. } = self;
        let exchange = self.exchange.bytes();
        let slabs = &Slabs(resources.slabs.view_of_step(placement, runs));
        let address = |place| slabs.address(place);
        self.journaled = compiled.journal.entries(runs);
        let attention_plan = &planner.write(graph, runs, &self.journaled, slabs, host, exchange);
        compiled.tables.write_tokens(runs, attention_plan, address, exchange);
        let shape @ &BatchShape { tokens, outputs, .. } = &attention_plan.shape;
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
        let known = recordings
            .iter()
            .position(|it| it.misses == misses && it.shape == *shape && it.pageable_layers == *pageable_layers);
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
                };
                Recording::new(&mut resources.pipelines(), &step.dispatch_groups(), self.times.is_some())?
            }
        };
        recordings.truncate(RECORDINGS - 1);
        recordings.push_front(Recorded {
            shape: shape.clone(),
            misses,
            pageable_layers: pageable_layers.clone(),
            recording,
        });
        let device = &*resources.device;
        let recording = &mut recordings[0].recording;
        Submitter {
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
        }
        .run(recording)?;
        add_times(recording, &mut self.times)?;
        let exported_bytes = 4 * graph.exported_floats(tokens, outputs);
        let logit_bytes = 4 * outputs * graph.shape(graph.logits()).width;
        Ok(bytemuck::cast_slice(&exchange[compiled.logits - exported_bytes..compiled.logits + logit_bytes]))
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
