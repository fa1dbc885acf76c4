//! The back end itself: slabs, the bound graph, and its recorded steps.

use std::collections::VecDeque;
use std::sync::Arc;

use outcore_ops::{
    Backend, Error, Graph, Host, Inputs, KernelTime, Limits, Misses, Move, Needs, Placement, Run, SlabId, Tier, Writer,
};

use crate::batch::Shape;
use crate::driver::{Device, Mover, Pipelines, Recording, Slabs, Staging};
use crate::history::Planner;
use crate::items::ItemKernels;
use crate::kernels::Step;
use crate::program::Program;
use crate::runner::Runner;
use crate::streams::{self, Load};
use crate::{Description, Features};

/// Shapes whose commands are kept.
const RECORDINGS: usize = 32;

pub struct Gpu {
    bound: Option<Bound>,
    slabs: Slabs,
    mover: Mover,
    pipelines: Pipelines,
    device: Arc<Device>,
    features: Features,
    /// There once profiling has started.
    times: Option<Vec<KernelTime>>,
}

struct Bound {
    graph: Arc<Graph>,
    placement: Placement,
    program: Program,
    planner: Planner,
    loads: Vec<Load>,
    /// Whether scratch memory has the directory of experts that never move.
    has_directory: bool,
    /// The most recently used first.
    recordings: VecDeque<(Shape, Recording)>,
}

impl Gpu {
    /// The RAM that a `Gpu` pins for itself.
    pub const STAGING_BYTES: usize = Staging::BYTES;

    /// Opens a device with those of its features that are `allowed`.
    pub fn open(description: &Description, allowed: Features) -> Result<Self, Error> {
        let device = Device::open(description, allowed)?;
        let slabs = Slabs::new(&device)?;
        let (mover, pipelines) = (Mover::new(&device)?, Pipelines::new(&device, &slabs)?);
        Ok(Self { bound: None, slabs, mover, pipelines, features: device.description.features, device, times: None })
    }

    /// Another back end on this device, for another graph. The two must take their steps by turns.
    pub fn sibling(&self) -> Result<Self, Error> {
        let (device, slabs) = (self.device.clone(), self.slabs.sibling());
        let (mover, pipelines) = (Mover::new(&device)?, Pipelines::new(&device, &slabs)?);
        Ok(Self { bound: None, slabs, mover, pipelines, features: self.features, device, times: None })
    }

    /// Makes the `chosen` slabs those of a sibling, or without one gives them back. No placement may use them.
    pub fn borrow_slabs(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        self.slabs.borrow(owner.map(|owner| &owner.slabs), chosen);
    }

    pub fn features(&self) -> Features {
        self.features
    }

    /// The VRAM that other programs leave to this one now, with what it holds.
    pub fn vram_allowed(&self) -> Result<u64, Error> {
        self.device.vram_allowed()
    }

    /// Restricts kernels to these of the features that the device was opened with. It unbinds the graph.
    pub fn set_features(&mut self, features: Features) {
        self.features = features.and(self.device.description.features);
        self.bound = None;
    }
}

const UNBOUND: &str = "a graph is bound";

impl Backend for Gpu {
    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        Program::new(graph, limits, self.features).needs
    }

    fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error> {
        self.slabs.allocate(slab, tier, bytes)
    }

    fn release(&mut self, slab: SlabId) {
        // Recorded commands hold addresses, which may be in this slab.
        self.bound.iter_mut().for_each(|bound| bound.recordings.clear());
        self.slabs.release(slab);
    }

    fn writer(&self) -> Box<dyn Writer> {
        Box::new(self.slabs.clone())
    }

    fn start_moves(&mut self, moves: &[Move]) -> Result<(), Error> {
        self.mover.finish()?;
        if !moves.is_empty() {
            self.mover.start(&self.slabs, moves, true, None)?;
        }
        Ok(())
    }

    fn bind(&mut self, graph: Arc<Graph>, limits: Limits, mut placement: Placement) -> Result<(), Error> {
        let program = Program::new(&graph, limits, self.features);
        let loads = streams::plan(&graph, &program.routing.layers, &mut placement, |place| self.slabs.is_in_ram(place));
        let hardware = self.device.description.hardware;
        let kernels = [false, true].map(|windowed| ItemKernels::new(hardware, self.features, &graph, windowed));
        let (ram_bay, works_in_ram) =
            (placement.exchange.after(program.ram_bay), self.slabs.is_in_ram(placement.scratch));
        let planner = Planner {
            limits,
            tables: program.tables,
            kernels,
            ram_bay,
            works_in_ram,
            shares_reads: placement.shares_reads,
        };
        let recordings = VecDeque::new();
        self.bound = Some(Bound { graph, placement, program, planner, loads, has_directory: false, recordings });
        Ok(())
    }

    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let Bound { graph, placement, program, .. } = self.bound.as_ref().expect(UNBOUND);
        let (tables, embeddings) =
            self.slabs.exchange(placement.exchange, program.logits).0.split_at_mut(program.embeddings);
        Inputs {
            embeddings: bytemuck::cast_slice_mut(&mut embeddings[..tokens * graph.input_width() * 4]),
            rotations: bytemuck::cast_slice_mut(&mut tables[..tokens * graph.rotation_width() * 4]),
        }
    }

    fn step(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        let Bound { graph, placement, program, planner, loads, has_directory, recordings } =
            self.bound.as_mut().expect(UNBOUND);
        let (exchange, slabs) = self.slabs.exchange(placement.exchange, program.needs.exchange);
        let address = |place| slabs.address(place);
        let itinerary = &planner.write(graph, runs, slabs, host, exchange);
        program.tables.write_tokens(runs, itinerary, address, exchange);
        let shape @ &Shape { tokens, outputs, .. } = &itinerary.shape;
        let (helped, placement) = (tokens <= planner.limits.helped, &*placement.for_tokens(graph, tokens));
        let misses = if placement.misses == Misses::Cpu && !helped { Misses::InPlace } else { placement.misses };
        if misses == Misses::None && !*has_directory {
            let (routing, directory) = (&program.routing, host.directory());
            let own =
                |expert: usize| address(directory.places[expert].expect("an expert that never moves has a place"));
            (0..routing.layers.len()).for_each(|layer| routing.write_layer(exchange, layer, directory, own));
            slabs.write(
                placement.scratch.after(routing.cursors),
                &exchange[routing.cursors..][..routing.bytes_read(false)],
            )?;
            *has_directory = true;
        }

        let known = recordings.iter().position(|(recorded, _)| recorded == shape).and_then(|at| recordings.remove(at));
        let recording = match known {
            Some((_, recording)) => recording,
            None => {
                let (hardware, features) = (self.device.description.hardware, self.features);
                let step = Step {
                    graph,
                    program,
                    placement,
                    loads,
                    address: &address,
                    is_far: &|place| !planner.works_in_ram && slabs.is_in_ram(place),
                    hardware,
                    features,
                    shape,
                    limits: planner.limits,
                    helped,
                    misses,
                };
                Recording::new(&mut self.pipelines, &step.waves(), self.times.is_some())?
            }
        };
        recordings.truncate(RECORDINGS - 1);
        recordings.push_front((shape.clone(), recording));
        let (device, mover, recording) = (&*self.device, &mut self.mover, &mut recordings[0].1);
        Runner { graph, program, placement, device, slabs, exchange, mover, loads, host, runs, itinerary, misses }
            .run(recording)?;
        for (name, seconds) in recording.times()? {
            let times = self.times.get_or_insert_default();
            match times.iter_mut().find(|time| time.name == name) {
                Some(time) => (time.calls, time.seconds) = (time.calls + 1, time.seconds + seconds),
                None => times.push(KernelTime { name: name.into(), calls: 1, seconds }),
            }
        }
        let [before, after] = [tokens * graph.exported_width(), outputs * graph.shape(graph.logits()).width];
        Ok(bytemuck::cast_slice(&exchange[program.logits - 4 * before..program.logits + 4 * after]))
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.times.replace(Vec::new()).unwrap_or_else(|| {
            self.bound.iter_mut().for_each(|bound| bound.recordings.clear());
            Vec::new()
        })
    }
}
