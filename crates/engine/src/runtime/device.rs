//! Opens the GPU that the options choose, and gives a model its back end.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use outcore_cpu::{Cpu, Isa};
use outcore_memory::Bytes;
use outcore_ops::{Backend, DeviceId, Graph, Limits, Needs};
use outcore_vulkan::Gpu;

use crate::error::{Error, cause_of};
use crate::notice::Notice;
use crate::options::{Device, Options};

/// Allowances for what drivers keep resident: after they have listed their devices, and for each card with our kernels
/// compiled and our staging buffers.
const LISTING_BYTES: Bytes = Bytes::mib(128);
pub(crate) const DRIVER_BYTES: Bytes = Bytes(Bytes::mib(384).0 + Gpu::STAGING_BYTES as u64);

const KNOWN_NEEDS: usize = 256;

/// What came of looking for a GPU.
pub(crate) enum Found {
    NoDriver,
    /// Drivers were loaded, and none of their devices is used.
    NoGpu,
    Gpu(Gpu),
}

pub(crate) fn open_card(index: usize, id: DeviceId, options: &Options) -> Result<Gpu, Error> {
    let missing = |cause| Error::NoDevice { index, cause };
    let devices = outcore_vulkan::devices().map_err(|error| missing(cause_of(&error)))?;
    let listed = devices.len();
    let found = devices.into_iter().find(|device| device.index == index);
    let mut found = found.ok_or_else(|| missing(format!("the drivers list {listed} in all")))?;
    found.id = id;
    Ok(Gpu::open(&found, options.allowed_features())?)
}

impl Found {
    pub fn open(options: &Options, notices: &mut Vec<Notice>) -> Result<Self, Error> {
        match options.device {
            Device::Cpu => Ok(Self::NoDriver),
            Device::Vulkan(index) => Ok(Self::Gpu(open_card(index, DeviceId(0), options)?)),
            Device::Auto => {
                let Ok(devices) = outcore_vulkan::devices() else { return Ok(Self::NoDriver) };
                let Some(chosen) = outcore_vulkan::choose(&devices) else { return Ok(Self::NoGpu) };
                Ok(Gpu::open(chosen, options.allowed_features()).map(Self::Gpu).unwrap_or_else(|error| {
                    notices.push(Notice::GpuFailed { name: chosen.name.clone(), cause: cause_of(&error) });
                    Self::NoGpu
                }))
            }
        }
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    /// The RAM that the drivers take.
    pub fn driver_bytes(&self) -> Bytes {
        match self {
            Self::NoDriver => Bytes::ZERO,
            Self::NoGpu => LISTING_BYTES,
            Self::Gpu(_) => DRIVER_BYTES,
        }
    }
}

/// One of a runtime's devices, with the kernels that a model uses on it.
#[derive(Clone)]
pub(crate) struct ModelDevice {
    pub backend: Arc<dyn Backend>,
    /// The same device, if it is a GPU.
    pub gpu: Option<Gpu>,
    known_needs: Arc<Mutex<VecDeque<KnownNeeds>>>,
}

struct KnownNeeds {
    graph: Arc<Graph>,
    limits: Limits,
    needs: Needs,
}

impl ModelDevice {
    /// See [`Backend::needs`]. That compiles the graph, and each plan between two steps asks for the same few dozen limits.
    pub fn needs(&self, graph: &Arc<Graph>, limits: Limits) -> Needs {
        let mut known = self.known_needs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = known.iter().find(|it| it.limits == limits && Arc::ptr_eq(&it.graph, graph)) {
            return found.needs;
        }
        let needs = self.backend.needs(graph, limits);
        known.truncate(KNOWN_NEEDS - 1);
        known.push_front(KnownNeeds { graph: graph.clone(), limits, needs });
        needs
    }

    pub fn cpu(cpu: &Cpu) -> Self {
        Self { backend: Arc::new(cpu.clone()), gpu: None, known_needs: Arc::default() }
    }

    pub fn gpu(gpu: Gpu) -> Self {
        Self { backend: Arc::new(gpu.clone()), gpu: Some(gpu), known_needs: Arc::default() }
    }

    /// The GPU, if its kernels use float matrix units, whose bits the CPU cannot give.
    pub fn with_own_bits(&self) -> Option<&Gpu> {
        self.gpu.as_ref().filter(|gpu| gpu.features().float_matrices)
    }

    pub fn name(&self, isa: Isa, threads: usize) -> String {
        match (self.gpu.as_ref().map(Gpu::description), threads) {
            (Some(gpu), _) => format!("{} ({})", Device::Vulkan(gpu.index), gpu.name),
            (None, 1) => format!("cpu ({isa}, 1 thread)"),
            (None, threads) => format!("cpu ({isa}, {threads} threads)"),
        }
    }
}
