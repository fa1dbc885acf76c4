//! An open device and its queue.

use std::sync::{Arc, Mutex};

use ash::{ext, khr, vk};
use outcore_ops::Error;

use super::failed;
use super::instance::Instance;
use crate::{Description, Features};

pub struct Device {
    /// Its features are those that were enabled.
    pub description: Description,
    pub(super) raw: ash::Device,
    pub(super) family: u32,
    /// The seconds in a tick of the queue's timestamps, and the mask of their valid bits, if it has any.
    pub(super) clock: Option<(f64, u64)>,
    /// The extension, and the alignment that it asks of addresses and sizes.
    pub(super) import: Option<(ext::external_memory_host::Device, usize)>,
    /// With the count of submissions, which is the value that the last one signals.
    queue: Mutex<(vk::Queue, u64)>,
    timeline: vk::Semaphore,
    pub(super) instance: Instance,
}

impl Device {
    pub fn open(description: &Description, allowed: Features) -> Result<Arc<Self>, Error> {
        let Description { name, index, .. } = description;
        if let Some(lacking) = &description.unusable {
            return Err(Error::Device(format!("{name} lacks {lacking}\n  update its driver, or use --device cpu")));
        }
        let instance = Instance::new()?;
        let physical = *instance.physical()?.get(*index).ok_or(Error::DeviceLost)?;
        let (family, properties) = instance.family(physical).ok_or(Error::DeviceLost)?;
        let features = description.features.and(allowed);
        let raw = create(&instance, physical, family, features)?;

        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: timeline semaphores are enabled. On failure the device has no children yet.
        let timeline = unsafe {
            let made = raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None);
            made.inspect_err(|_| raw.destroy_device(None)).map_err(failed("make a semaphore"))?
        };
        // SAFETY: the device is this instance's, and was made with one queue of this family.
        let (limits, queue) =
            unsafe { (instance.raw.get_physical_device_properties(physical).limits, raw.get_device_queue(family, 0)) };
        let bits = properties.timestamp_valid_bits;
        let import = features.host_import.then(|| {
            let host: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT = instance.properties(physical);
            (
                ext::external_memory_host::Device::new(&instance.raw, &raw),
                host.min_imported_host_pointer_alignment as usize,
            )
        });
        Ok(Arc::new(Self {
            description: Description { features, ..description.clone() },
            raw,
            family,
            clock: (bits > 0).then(|| (f64::from(limits.timestamp_period) * 1e-9, u64::MAX >> (64 - bits))),
            import,
            queue: Mutex::new((queue, 0)),
            timeline,
            instance,
        }))
    }

    /// Submits each buffer apart, so that a watchdog sees progress between them, and waits for all.
    ///
    /// # Safety
    /// The buffers must be executable and not pending, and all that they use must be alive.
    pub(super) unsafe fn run(&self, buffers: &[vk::CommandBuffer]) -> Result<(), Error> {
        let (timeline, mut guard) = ([self.timeline], self.queue.lock().unwrap());
        let (queue, count) = &mut *guard;
        let submitted = buffers.chunks(1).try_for_each(|buffer| {
            let next = [*count + 1];
            let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&next);
            let info =
                vk::SubmitInfo::default().command_buffers(buffer).signal_semaphores(&timeline).push_next(&mut values);
            // SAFETY: the caller vouches for the buffer, and the lock is held.
            unsafe { self.raw.queue_submit(*queue, &[info], vk::Fence::null()) }.map(|()| *count += 1)
        });
        let last = [*count];
        drop(guard);
        let wait = vk::SemaphoreWaitInfo::default().semaphores(&timeline).values(&last);
        // SAFETY: a submission signals this value. Those before a failed one are waited for too.
        let finished = unsafe { self.raw.wait_semaphores(&wait, u64::MAX) };
        submitted.and(finished).map_err(failed("run a step"))?;
        self.instance.check()
    }
}

fn create(
    instance: &Instance,
    physical: vk::PhysicalDevice,
    family: u32,
    features: Features,
) -> Result<ash::Device, Error> {
    let units = features.integer_matrices || features.float_matrices;
    let stats = crate::tune::tune("stats", 0) == 1; //TUNE
    let wanted = [
        (stats, khr::pipeline_executable_properties::NAME), //TUNE
        (features.integer_dot, khr::shader_integer_dot_product::NAME),
        (features.host_import, ext::external_memory_host::NAME),
        (units, khr::cooperative_matrix::NAME),
        (units, ext::subgroup_size_control::NAME),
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
    let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[0.5])];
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
    let mut exe = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true); //TUNE
    info = if stats { info.push_next(&mut exe) } else { info }; //TUNE
    // SAFETY: the description found each of these features and extensions.
    unsafe { instance.raw.create_device(physical, &info, None) }.map_err(failed("open the device"))
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every child holds the device, so all are gone, and no work is pending.
        unsafe {
            self.raw.destroy_semaphore(self.timeline, None);
            self.raw.destroy_device(None);
        }
    }
}
