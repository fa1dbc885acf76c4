//! The back end itself: slabs, the bound graph, and its recorded steps.

use std::collections::VecDeque;
use std::sync::Arc;

use outcore_ops::{
    Backend, Error, Graph, Inputs, KernelTime, Limits, MatrixPlace, Needs, Place, Placement, Run, SlabId, Tier,
};

use crate::batch::{self, Batcher, Shape};
use crate::driver::{Buffer, Device, Pipelines, Recording, Staging};
use crate::kernels::{self, Step};
use crate::program::Program;
use crate::{Description, Features};

/// Shapes whose commands are kept.
const RECORDINGS: usize = 32;

pub struct Gpu {
    bound: Option<Bound>,
    slabs: Slabs,
    staging: Staging,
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
    batcher: Batcher,
    /// The most recently used first.
    recordings: VecDeque<(Shape, Recording)>,
}

#[derive(Default)]
struct Slabs(Vec<Option<Buffer>>);

impl Slabs {
    fn get(&self, slab: SlabId) -> &Buffer {
        self.0[slab.0 as usize].as_ref().expect("the slab is allocated")
    }

    fn address(&self, place: Place) -> u64 {
        self.get(place.slab).address + place.offset as u64
    }

    /// From a place in RAM to the end of its slab.
    fn mapped(&mut self, place: Place) -> &mut [u8] {
        &mut self.0[place.slab.0 as usize].as_mut().expect("the slab is allocated").mapped()[place.offset..]
    }
}

impl Gpu {
    /// The RAM that a `Gpu` pins for itself.
    pub const STAGING_BYTES: usize = Staging::BYTES;

    /// Opens a device with those of its features that are `allowed`.
    pub fn open(description: &Description, allowed: Features) -> Result<Self, Error> {
        let device = Device::open(description, allowed)?;
        let (staging, pipelines, features) =
            (Staging::new(&device)?, Pipelines::new(&device)?, device.description.features);
        Ok(Self { bound: None, slabs: Slabs::default(), staging, pipelines, device, features, times: None })
    }

    pub fn features(&self) -> Features {
        self.features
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
        let (slabs, index) = (&mut self.slabs.0, slab.0 as usize);
        slabs.resize_with(slabs.len().max(index + 1), || None);
        assert!(slabs[index].is_none(), "{slab:?} is in use");
        slabs[index] = Some(Buffer::new(&self.device, tier, bytes)?);
        Ok(())
    }

    fn release(&mut self, slab: SlabId) {
        // Recorded commands hold addresses, which may be in this slab.
        self.bound.iter_mut().for_each(|bound| bound.recordings.clear());
        self.slabs.0[slab.0 as usize] = None;
    }

    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        let buffer = self.slabs.get(place.slab);
        if !buffer.is_mapped() {
            return self.staging.upload(buffer, place.offset, bytes);
        }
        buffer.write(place.offset, bytes);
        Ok(())
    }

    fn bind(&mut self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<(), Error> {
        self.bound = None;
        let program = Program::new(&graph, limits, self.features);
        for (&matrix, &offset) in &program.expert_tables {
            if let MatrixPlace::Experts(experts) = &placement.matrices[matrix] {
                let table: Vec<u64> = experts.iter().map(|&place| self.slabs.address(place)).collect();
                self.write(placement.scratch.after(offset), bytemuck::cast_slice(&table))?;
            }
        }
        let item_rows = kernels::item_rows(self.device.description.hardware, self.features, graph.rope.width());
        let batcher = Batcher { limits, tables: program.tables, sharers: batch::sharers(&graph), item_rows };
        self.bound = Some(Bound { graph, placement, program, batcher, recordings: VecDeque::new() });
        Ok(())
    }

    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let Bound { graph, placement, program, .. } = self.bound.as_ref().expect(UNBOUND);
        let (tables, embeddings) = self.slabs.mapped(placement.exchange).split_at_mut(program.embeddings);
        Inputs {
            embeddings: bytemuck::cast_slice_mut(&mut embeddings[..tokens * graph.embedding.width * 4]),
            rotations: bytemuck::cast_slice_mut(&mut tables[..tokens * graph.rope.width() * 4]),
        }
    }

    fn step(&mut self, runs: &[Run]) -> Result<&[f32], Error> {
        let Bound { graph, placement, program, batcher, recordings } = self.bound.as_mut().expect(UNBOUND);
        let bases: Vec<Option<u64>> = self.slabs.0.iter().map(|slab| slab.as_ref().map(|slab| slab.address)).collect();
        let address = |place: Place| bases[place.slab.0 as usize].expect("the slab is allocated") + place.offset as u64;
        let shape = batcher.write(runs, address, self.slabs.mapped(placement.exchange));

        let known = recordings.iter().position(|(recorded, _)| *recorded == shape).and_then(|at| recordings.remove(at));
        let (_, recording) = match known {
            Some(known) => known,
            None => {
                let (hardware, features) = (self.device.description.hardware, self.features);
                let waves = Step { graph, program, placement, address: &address, hardware, features, shape }.waves();
                (
                    shape,
                    Recording::new(
                        &mut self.pipelines,
                        &waves,
                        self.times.is_some() || crate::tune::tune("timed", 0) == 1,
                    )?,
                )
            }
        };
        recordings.truncate(RECORDINGS - 1);
        recordings.push_front((shape, recording));
        for (name, seconds) in recordings[0].1.run()? {
            (seconds > 0.4).then(|| eprintln!("SLOW {name} {seconds:.1} {}", shape.tokens)); //TUNE
            let times = self.times.get_or_insert_default();
            match times.iter_mut().find(|time| time.name == name) {
                Some(time) => (time.calls, time.seconds) = (time.calls + 1, time.seconds + seconds),
                None => times.push(KernelTime { name: name.into(), calls: 1, seconds }),
            }
        }
        let logits = self.slabs.mapped(placement.exchange.after(program.logits));
        Ok(bytemuck::cast_slice(&logits[..shape.outputs * graph.shape(graph.logits()).width * 4]))
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.times.replace(Vec::new()).unwrap_or_else(|| {
            self.bound.iter_mut().for_each(|bound| bound.recordings.clear());
            Vec::new()
        })
    }
}
