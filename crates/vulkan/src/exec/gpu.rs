//! The back end itself: an open device, its slabs and its pipelines.

use std::ops::ControlFlow;
use std::sync::Arc;

use outcore_ops::{
    Backend, Encoder, Error, Fence, Graph, Limits, Memories, MemoryId, Move, Needs, Place, Placement, Program, SlabId,
    SlabIo, Workers, waves,
};

use super::ahead;
use super::program::GpuProgram;
use super::resources::Resources;
use crate::compile::CompiledGraph;
use crate::description::MatrixUnits;
use crate::dispatch::{Kernel, SOURCE_HASH};
use crate::driver::{Buffer, CopyOrder, Device, KernelStatistics, QueueKind, Slabs, Staging};
use crate::{Description, Features, Workaround};

const COMPILED_AT_ONCE: usize = 32;

/// An open device, with a choice of kernels. Clones share the device, its slabs and its pipelines.
#[derive(Clone)]
pub struct Gpu {
    resources: Arc<Resources>,
    features: Features,
}

impl Gpu {
    /// The RAM that a `Gpu` pins for itself.
    pub const STAGING_BYTES: usize = Staging::BYTES;

    /// Stands for the kernels' code.
    pub const KERNELS: u64 = SOURCE_HASH;

    /// Opens a device with those of its features that are `allowed`.
    pub fn open(description: &Description, allowed: Features) -> Result<Self, Error> {
        let device = Device::open(description, allowed)?;
        Ok(Self { features: device.description.features, resources: Arc::new(Resources::new(device)?) })
    }

    /// The device, with the features that it was opened with.
    pub fn description(&self) -> &Description {
        &self.resources.device.description
    }

    pub fn features(&self) -> Features {
        self.features
    }

    /// The same device, whose kernels use only these of the features that it was opened with.
    pub fn with_features(&self, features: Features) -> Self {
        Self { resources: self.resources.clone(), features: features.and(self.description().features) }
    }

    /// Lends the device threads for its copies from and to pageable RAM. It keeps the first that it is given.
    pub fn use_workers(&self, workers: impl Workers + 'static) {
        self.resources.staging.workers.get_or_init(|| Box::new(workers));
    }

    fn start_copies(&self, slabs: &Slabs, moves: &[Move]) -> Result<Fence, Error> {
        let mut copier = self.resources.copier();
        copier.finish()?;
        if moves.is_empty() {
            return Ok(Fence::signalled());
        }
        let end = copier.start(slabs, moves, CopyOrder::Sequential, None)?;
        let device = self.resources.device.clone();
        Ok(Fence::new(move || device.wait(QueueKind::Transfer, end)))
    }

    /// The VRAM that other programs leave to this one now, with what it holds.
    pub fn vram_allowed(&self) -> Result<u64, Error> {
        self.resources.device.vram_allowed()
    }

    /// Compiles every kernel that a placement's steps can need, for as long as it is told to `go_on`.
    pub fn compile_ahead(
        &self,
        graph: &Graph,
        limits: Limits,
        placement: &Placement,
        go_on: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let kernels = ahead::kernels(graph, limits, placement, self.description().hardware, self.features);
        let kernels: Vec<Kernel> = kernels.into_iter().collect();
        // Other models' steps get their turns at the pipelines in between.
        for some in kernels.chunks(COMPILED_AT_ONCE).take_while(|_| go_on().is_continue()) {
            self.resources.pipelines().prepare(some.iter())?;
        }
        Ok(())
    }

    /// How many kernels have been compiled on the device.
    pub fn compiled_kernels(&self) -> usize {
        self.resources.pipelines().count()
    }

    /// What the driver made of each of those. The device's description must be [`Description::with_statistics`].
    #[doc(hidden)]
    pub fn kernel_statistics(&self) -> Result<Vec<KernelStatistics>, Error> {
        self.resources.pipelines().statistics()
    }

    /// Starts the driver's cache of compiled kernels from what [`Self::pipeline_cache`] has given, or from nothing. The
    /// driver ignores another device's. It need not survive damaged bytes, so the caller must check those.
    pub fn use_pipeline_cache(&self, stored: &[u8]) {
        self.resources.pipelines().use_cache(stored);
    }

    pub fn pipeline_cache(&self) -> Option<Vec<u8>> {
        self.resources.pipelines().cache_data()
    }

    /// Encodes what the bits of float matrix units depend on, beside the card, its driver and the features.
    pub fn encode_kernels(&self, encoder: &mut Encoder) {
        encoder.word(SOURCE_HASH);
        // Some workarounds take attention off the units. NVIDIA's lock changes no kernel.
        for workaround in self.description().workarounds().into_iter().filter(|&it| it != Workaround::SubmitByTurns) {
            encoder.text(workaround.name());
        }
        if let Some(MatrixUnits { m, n, float_k, lanes, .. }) = self.description().hardware.units {
            encoder.list(&[m, n, float_k, lanes], |encoder, &side| encoder.word(side as u64));
        }
    }
}

impl SlabIo for Gpu {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        self.resources.write(place, bytes)
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        self.resources.staging.read(&self.resources.slabs.get(place.slab), place.offset, out)
    }
}

impl Backend for Gpu {
    fn memories(&self) -> Memories {
        self.resources.device.memories()
    }

    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        CompiledGraph::new(graph, limits, self.features).needs
    }

    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        let device = &self.resources.device;
        let buffer = if memory == MemoryId::Pageable {
            Buffer::pageable(device, bytes)?
        } else {
            assert_eq!(self.memories().of(memory.tier()), memory, "a GPU has no other GPU's VRAM");
            Buffer::new(device, memory.tier(), bytes)?
        };
        self.resources.slabs.insert(slab, buffer);
        Ok(())
    }

    fn release(&self, slab: SlabId) {
        self.resources.slabs.remove(slab);
    }

    fn copy(&self, moves: &[Move]) -> Result<Fence, Error> {
        if moves.is_empty() {
            return Ok(Fence::signalled());
        }
        let slabs =
            Slabs(self.resources.slabs.view(moves.iter().flat_map(|it| [it.from.slab.owner, it.to.slab.owner])));
        if !moves.iter().any(|it| slabs.needs_host(it)) {
            return self.start_copies(&slabs, moves);
        }
        for wave in waves(moves) {
            let (by_host, by_device): (Vec<Move>, Vec<Move>) = wave.into_iter().partition(|it| slabs.needs_host(it));
            let fence = self.start_copies(&slabs, &by_device)?;
            let copied = self.resources.staging.copy_by_host(&slabs, &by_host);
            fence.wait().and(copied)?;
        }
        Ok(Fence::signalled())
    }

    fn compile(&self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<Box<dyn Program>, Error> {
        Ok(Box::new(GpuProgram::new(self.resources.clone(), self.features, graph, limits, placement)?))
    }
}
