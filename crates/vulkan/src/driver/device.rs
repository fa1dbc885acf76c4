//! An open device and its queues.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::{ext, khr, vk};
use outcore_ops::{Error, Memories};

use super::failed;
use super::instance::Instance;
use super::queue::Queue;
use crate::description::QueueId;
use crate::{Description, Features, Workaround};

/// How long the host polls for kernels before it sleeps. After a longer wait, waking adds too little to matter.
const SPIN: Duration = Duration::from_millis(10);

/// A kind of work. A device with one queue runs both on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueueKind {
    Compute,
    Transfer,
}

/// How to read a queue's timestamps.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub tick_seconds: f64,
    pub valid_mask: u64,
}

pub struct Device {
    /// The device, with only the features that were enabled.
    pub description: Description,
    pub(super) raw: ash::Device,
    /// The compute queue's clock, if it has timestamps.
    pub(super) clock: Option<Clock>,
    /// The extension that imports host memory, and the alignment that it asks of addresses and sizes.
    pub(super) import: Option<(ext::external_memory_host::Device, usize)>,
    /// The compute queue, and then the transfer queue if there is one.
    pub(super) queues: Vec<Queue>,
    pub(super) instance: Instance,
}

impl Device {
    pub fn memories(&self) -> Memories {
        Memories::gpu(self.description.id)
    }

    /// Maps the failure of a call, given what it was meant to do.
    pub(super) fn failed(&self, action: &'static str) -> impl Fn(vk::Result) -> Error {
        failed(Some(&self.description), action)
    }

    pub fn vram_allowed(&self) -> Result<u64, Error> {
        let Description { index, kind, hardware, .. } = self.description;
        let physical = *self.instance.physical()?.get(index).ok_or_else(|| self.description.lost())?;
        Ok(self.instance.heaps(physical, kind, hardware.workarounds).vram.allowed)
    }

    pub fn open(description: &Description, allowed: Features) -> Result<Arc<Self>, Error> {
        let Description { name, index, queues, .. } = description;
        if let Some(lacking) = &description.unusable {
            return Err(Error::Device(format!("{name} lacks {lacking}\n  update its driver, or use --device cpu")));
        }
        let instance = Instance::new()?;
        // Another card has the index if this one has gone since it was described.
        let is_same = |&physical: &vk::PhysicalDevice| instance.describe(*index, physical).pci_id == description.pci_id;
        let physical = instance.physical()?.get(*index).copied().filter(is_same).ok_or_else(|| description.lost())?;
        let properties = instance.families(physical)[queues[0].family as usize];
        let features = description.features.and(allowed);
        let raw = create(&instance, physical, description, features)?;
        // SAFETY: the device is this instance's.
        let limits = unsafe { instance.raw.get_physical_device_properties(physical) }.limits;
        let bits = properties.timestamp_valid_bits;
        let import = features.host_import.then(|| {
            let host: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT = instance.properties(physical);
            (
                ext::external_memory_host::Device::new(&instance.raw, &raw),
                host.min_imported_host_pointer_alignment as usize,
            )
        });
        let mut device = Self {
            description: Description { features, ..description.clone() },
            raw,
            clock: (bits > 0).then(|| Clock {
                tick_seconds: f64::from(limits.timestamp_period) * 1e-9,
                valid_mask: u64::MAX >> (64 - bits),
            }),
            import,
            queues: Vec::new(),
            instance,
        };
        let turn = description.hardware.workarounds.has(Workaround::SubmitByTurns).then(Arc::<Mutex<()>>::default);
        for &queue in queues {
            // SAFETY: the device was made with each of these queues, and with timeline semaphores.
            let made = unsafe { Queue::new(&device.raw, queue, turn.clone().unwrap_or_default()) };
            device.queues.push(made.map_err(failed(Some(description), "make a semaphore"))?);
        }
        Ok(Arc::new(device))
    }

    pub(super) fn queue(&self, queue_kind: QueueKind) -> &Queue {
        &self.queues[(queue_kind as usize).min(self.queues.len() - 1)]
    }

    /// Waits until a queue's timeline has reached a value that has been submitted.
    pub fn wait(&self, queue_kind: QueueKind, value: u64) -> Result<(), Error> {
        // A software device needs the core that polling would take.
        let spin = if self.description.hardware.software { Duration::ZERO } else { SPIN };
        self.queue(queue_kind).wait(&self.raw, value, spin).map_err(self.failed("run a step"))?;
        self.instance.check()
    }

    /// Waits for all that has been submitted. A lost device has nothing pending.
    pub(super) fn settle(&self) {
        self.queues.iter().for_each(|queue| _ = queue.wait(&self.raw, queue.submitted(), Duration::ZERO));
    }
}

fn create(
    instance: &Instance,
    physical: vk::PhysicalDevice,
    description: &Description,
    features: Features,
) -> Result<ash::Device, Error> {
    let units = features.integer_matrices || features.float_matrices;
    let wanted = [
        (features.integer_dot, khr::shader_integer_dot_product::NAME),
        (features.host_import, ext::external_memory_host::NAME),
        (units, khr::cooperative_matrix::NAME),
        (units, ext::subgroup_size_control::NAME),
        (description.reports_statistics, khr::pipeline_executable_properties::NAME),
    ];
    let extensions: Vec<_> = wanted.into_iter().filter_map(|(used, name)| used.then_some(name.as_ptr())).collect();
    let mut core = vk::PhysicalDeviceVulkan12Features::default()
        .buffer_device_address(true)
        .timeline_semaphore(true)
        .shader_float16(units)
        .shader_int8(units)
        .vulkan_memory_model(units);
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
    let mut sizes = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
        .subgroup_size_control(true)
        .compute_full_subgroups(true);
    let mut statistics =
        vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
    let family = |own: &[QueueId]| {
        vk::DeviceQueueCreateInfo::default().queue_family_index(own[0].family).queue_priorities(&[0.5; 2][..own.len()])
    };
    let queues: Vec<_> = description.queues.chunk_by(|a, b| a.family == b.family).map(family).collect();
    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions)
        .push_next(&mut core);
    if features.integer_dot {
        info = info.push_next(&mut dot);
    }
    if units {
        info = info.push_next(&mut matrices).push_next(&mut sizes);
    }
    if description.reports_statistics {
        info = info.push_next(&mut statistics);
    }
    // SAFETY: the description found each of these features. A driver refuses an extension that it lacks.
    unsafe { instance.raw.create_device(physical, &info, None) }.map_err(failed(Some(description), "open the device"))
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every child holds the device, so all are gone, and no work is pending.
        unsafe {
            self.queues.iter().for_each(|queue| self.raw.destroy_semaphore(queue.timeline, None));
            self.raw.destroy_device(None);
        }
    }
}
