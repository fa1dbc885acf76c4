//! A graph with its placement, and the commands that have been recorded for each shape of batch.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use outcore_ops::{Error, Graph, Host, Inputs, KernelTime, Limits, Misses, Placement, Program, Run, WeightLoad};

use crate::Features;
use crate::batch::Shape;
use crate::driver::{Buffer, Exchange, Mover, Recording, Slabs};
use crate::history::Planner;
use crate::items::ItemKernels;
use crate::kernels::Step;
use crate::program::CompiledGraph;
use crate::resources::Resources;
use crate::runner::Runner;

/// The most shapes whose commands are kept.
const RECORDINGS: usize = 32;

pub struct GpuProgram {
    /// The most recently used first.
    recordings: VecDeque<(Shape, Recording)>,
    graph: Arc<Graph>,
    placement: Placement,
    program: CompiledGraph,
    planner: Planner,
    /// The placement's loads, with the last step's moves of experts, and what copies them.
    loads: Vec<WeightLoad>,
    mover: Mover,
    /// Whether scratch memory has the table of experts that never move.
    has_expert_table: bool,
    features: Features,
    /// There once profiling has started.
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
        let program = CompiledGraph::new(&graph, limits, features);
        let hardware = resources.device.description.hardware;
        let planner = Planner {
            limits,
            tables: program.tables,
            kernels: [false, true].map(|windowed| ItemKernels::new(hardware, features, &graph, windowed)),
            ram_bay: placement.exchange.after(program.ram_bay),
            works_in_ram: resources.slabs.get(placement.scratch.slab).is_mapped(),
            shares_reads: placement.shares_reads,
        };
        let exchange_slab = resources.slabs.get(placement.exchange.slab);
        let slabs: BTreeSet<_> = placement.slabs().collect();
        Ok(Self {
            recordings: VecDeque::new(),
            graph,
            planner,
            loads: std::mem::take(&mut placement.loads),
            mover: Mover::new(&resources.device)?,
            has_expert_table: false,
            features,
            times: None,
            exchange: Exchange::new(exchange_slab, placement.exchange.offset, program.needs.exchange),
            _recorded_slabs: slabs.into_iter().map(|slab| resources.slabs.get(slab)).collect(),
            placement,
            program,
            resources,
        })
    }
}

impl Program for GpuProgram {
    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let Self { graph, program, exchange, .. } = self;
        let (tables, embeddings) = exchange.bytes()[..program.logits].split_at_mut(program.embeddings);
        Inputs {
            embeddings: bytemuck::cast_slice_mut(&mut embeddings[..tokens * graph.input_width() * 4]),
            rotations: bytemuck::cast_slice_mut(&mut tables[..tokens * graph.rotation_width() * 4]),
        }
    }

    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        let Self { graph, placement, program, planner, loads, mover, recordings, resources, .. } = self;
        let exchange = self.exchange.bytes();
        let slabs = &Slabs(resources.slabs.view_of_step(placement, runs));
        let address = |place| slabs.address(place);
        let itinerary = &planner.write(graph, runs, slabs, host, exchange);
        program.tables.write_tokens(runs, itinerary, address, exchange);
        let shape @ &Shape { tokens, outputs, .. } = &itinerary.shape;
        let helped = tokens <= planner.limits.helped;
        let placement = &*placement.for_tokens(graph, tokens);
        let misses = if placement.misses == Misses::Cpu && !helped { Misses::InPlace } else { placement.misses };
        if misses == Misses::None && !self.has_expert_table {
            let (routing, table) = (&program.routing, host.expert_table());
            let own = |expert: usize| address(table.places[expert].expect("an expert that never moves has a place"));
            (0..routing.layers.len()).for_each(|layer| routing.write_layer(exchange, layer, table, own));
            let written = &exchange[routing.cursors..][..routing.bytes_read(false)];
            resources.write(placement.scratch.after(routing.cursors), written)?;
            self.has_expert_table = true;
        }

        let known = recordings.iter().position(|(recorded, _)| recorded == shape).and_then(|at| recordings.remove(at));
        let recording = match known {
            Some((_, recording)) => recording,
            None => {
                let step = Step {
                    graph,
                    program,
                    placement,
                    loads,
                    address: &address,
                    is_far: &|place| !planner.works_in_ram && slabs.is_in_ram(place),
                    hardware: resources.device.description.hardware,
                    features: self.features,
                    shape,
                    limits: planner.limits,
                    helped,
                    misses,
                };
                Recording::new(&mut resources.pipelines(), &step.waves(), self.times.is_some())?
            }
        };
        recordings.truncate(RECORDINGS - 1);
        recordings.push_front((shape.clone(), recording));
        let (device, recording) = (&*resources.device, &mut recordings[0].1);
        Runner { graph, program, placement, device, slabs, exchange, mover, loads, host, runs, itinerary, misses }
            .run(recording)?;
        for (name, seconds) in recording.times()? {
            let times = self.times.get_or_insert_default();
            match times.iter_mut().find(|time| time.name == name) {
                Some(time) => (time.calls, time.seconds) = (time.calls + 1, time.seconds + seconds),
                None => times.push(KernelTime { name: name.into(), calls: 1, seconds }),
            }
        }
        let exported_bytes = 4 * tokens * graph.exported_width();
        let logit_bytes = 4 * outputs * graph.shape(graph.logits()).width;
        Ok(bytemuck::cast_slice(&exchange[program.logits - exported_bytes..program.logits + logit_bytes]))
    }

    fn forget_scratch(&mut self) {
        self.has_expert_table = false;
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.times.replace(Vec::new()).unwrap_or_else(|| {
            self.recordings.clear();
            Vec::new()
        })
    }
}
