//! Finds the loader and describes its devices.

use std::ffi::{CStr, c_void};
use std::sync::{Mutex, OnceLock};

use ash::{ext, khr, vk};
use outcore_ops::{Error, Tier};

use super::failed;
use crate::description::{Hardware, MatrixUnits, MemoryType, memory_type, queues};
use crate::{Description, DeviceKind, Features};

/// NVIDIA's PCI vendor id.
const NVIDIA: u32 = 0x10de;

/// Every Vulkan device, usable or not. An error says why there is no Vulkan at all.
pub fn devices() -> Result<Vec<Description>, Error> {
    // Drivers stay loaded for as long as the first instance lives. NVIDIA's is gone for good once it has been unloaded
    // some dozens of times.
    static FIRST: OnceLock<Instance> = OnceLock::new();
    let instance = Instance::new()?;
    let found = instance.physical()?.into_iter().enumerate().map(|(index, device)| instance.describe(index, device));
    let found = found.collect();
    FIRST.get_or_init(|| instance);
    Ok(found)
}

/// Bytes of VRAM, as the driver reports them.
pub struct VramBudget {
    /// What other programs leave to this one now.
    pub allowed: u64,
    pub used: u64,
}

pub struct Instance {
    entry: ash::Entry,
    pub raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
    /// The first error that a validation layer reported. Boxed, since the messenger holds its address.
    complaint: Box<Mutex<Option<String>>>,
}

impl Instance {
    pub fn new() -> Result<Self, Error> {
        // SAFETY: the system's Vulkan loader has no requirements on being loaded, and `entry` outlives its uses.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| {
            Error::Device("no Vulkan loader is installed\n  install libvulkan1 and your card's Vulkan driver".into())
        })?;
        // SAFETY: no layer is named.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        let listens = has(&offered, ext::debug_utils::NAME);
        let extensions = Vec::from_iter(listens.then_some(ext::debug_utils::NAME.as_ptr()));
        let application = vk::ApplicationInfo::default().application_name(c"outcore").api_version(vk::API_VERSION_1_3);
        let info =
            vk::InstanceCreateInfo::default().application_info(&application).enabled_extension_names(&extensions);
        // SAFETY: the extension is on offer.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|result| match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => no_driver(),
            _ => failed("start")(result),
        })?;

        let complaint = Box::<Mutex<Option<String>>>::default();
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(vk::DebugUtilsMessageSeverityFlagsEXT::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(note_complaint))
            .user_data(std::ptr::from_ref(&*complaint).cast_mut().cast());
        // SAFETY: the extension is enabled, and the messenger is destroyed before `complaint`.
        let listen =
            || unsafe { ext::debug_utils::Instance::new(&entry, &raw).create_debug_utils_messenger(&info, None) };
        let messenger = listens.then(listen).and_then(Result::ok);
        Ok(Self { entry, raw, messenger, complaint })
    }

    /// Fails once a validation layer has reported an error, so that no test can pass over one.
    pub fn check(&self) -> Result<(), Error> {
        let complaint = self.complaint.lock().unwrap();
        complaint.as_ref().map_or(Ok(()), |text| Err(Error::Device(format!("Vulkan validation failed: {text}"))))
    }

    pub fn physical(&self) -> Result<Vec<vk::PhysicalDevice>, Error> {
        // SAFETY: the instance is alive.
        match unsafe { self.raw.enumerate_physical_devices() } {
            Ok(devices) if !devices.is_empty() => Ok(devices),
            Ok(_) | Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Err(no_driver()),
            Err(result) => Err(failed("list its devices")(result)),
        }
    }

    pub fn extensions(&self, device: vk::PhysicalDevice) -> Vec<vk::ExtensionProperties> {
        // SAFETY: the device is this instance's.
        unsafe { self.raw.enumerate_device_extension_properties(device) }.unwrap_or_default()
    }

    /// One structure of a device's properties, which its version or extensions must include.
    pub fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self, device: vk::PhysicalDevice) -> T {
        let mut found = T::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut found);
        // SAFETY: the chain is well formed, and a driver skips a structure that it does not know.
        unsafe { self.raw.get_physical_device_properties2(device, &mut chain) };
        found
    }

    fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self, device: vk::PhysicalDevice) -> T {
        let mut found = T::default();
        let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut found);
        // SAFETY: as in `properties`.
        unsafe { self.raw.get_physical_device_features2(device, &mut chain) };
        found
    }

    pub fn families(&self, device: vk::PhysicalDevice) -> Vec<vk::QueueFamilyProperties> {
        // SAFETY: the device is this instance's.
        unsafe { self.raw.get_physical_device_queue_family_properties(device) }
    }

    /// Returns `None` if the driver reports no budget.
    pub fn vram_budget(&self, device: vk::PhysicalDevice, types: &[MemoryType]) -> Option<VramBudget> {
        let kind = memory_type(types, !0, Tier::Vram).unwrap_or(0);
        has(&self.extensions(device), ext::memory_budget::NAME).then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension.
            unsafe { self.raw.get_physical_device_memory_properties2(device, &mut chain) };
            let heap = chain.memory_properties.memory_types[kind].heap_index as usize;
            VramBudget { allowed: budget.heap_budget[heap], used: budget.heap_usage[heap] }
        })
    }

    fn describe(&self, index: usize, device: vk::PhysicalDevice) -> Description {
        // SAFETY: the device is this instance's.
        let (properties, memory) = unsafe {
            (self.raw.get_physical_device_properties(device), self.raw.get_physical_device_memory_properties(device))
        };
        let limits = properties.limits;
        let types = memory.memory_types_as_slice();
        let heap_bytes = |kind: &vk::MemoryType| memory.memory_heaps[kind.heap_index as usize].size;
        let memory_types: Vec<_> =
            types.iter().map(|kind| MemoryType { flags: kind.property_flags, heap_bytes: heap_bytes(kind) }).collect();
        let vram_type = types[memory_type(&memory_types, !0, Tier::Vram).unwrap_or(0)];
        let vram = heap_bytes(&vram_type);
        let host_type = memory_type(&memory_types, !0, Tier::Ram).map(|index| types[index]);
        let software = properties.device_type == vk::PhysicalDeviceType::CPU;
        let mut description = Description {
            index,
            name: text(properties.device_name_as_c_str()),
            driver: String::new(),
            kind: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => DeviceKind::Discrete,
                vk::PhysicalDeviceType::CPU => DeviceKind::Software,
                _ => DeviceKind::Integrated,
            },
            unusable: Some("Vulkan 1.2".into()),
            vram,
            vram_free: vram,
            max_allocation: 0,
            host_heap: host_type.as_ref().map_or(0, heap_bytes),
            one_heap: host_type.is_some_and(|host| host.heap_index == vram_type.heap_index),
            features: Features::NONE,
            hardware: Hardware {
                shared_bytes: limits.max_compute_shared_memory_size as usize,
                max_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
                    as usize,
                software,
                has_many_registers: software || properties.vendor_id == NVIDIA,
                units: None,
            },
            memory_types,
        };
        if properties.api_version >= vk::API_VERSION_1_2 {
            self.describe_modern(device, &mut description);
        }
        description
    }

    fn describe_modern(&self, device: vk::PhysicalDevice, description: &mut Description) {
        let extensions = self.extensions(device);
        let core: vk::PhysicalDeviceVulkan12Features = self.features(device);
        let driver: vk::PhysicalDeviceDriverProperties = self.properties(device);
        description.driver = format!("{} {}", text(driver.driver_name_as_c_str()), text(driver.driver_info_as_c_str()));
        description.max_allocation =
            self.properties::<vk::PhysicalDeviceMaintenance3Properties>(device).max_memory_allocation_size;
        let required = [
            ("buffer device addresses", core.buffer_device_address == vk::TRUE),
            ("timeline semaphores", core.timeline_semaphore == vk::TRUE),
            ("a compute queue", !queues(&self.families(device)).is_empty()),
            ("32 KiB of shared memory", description.hardware.shared_bytes >= 32 << 10),
            ("workgroups of 256 threads", description.hardware.max_threads >= 256),
        ];
        description.unusable = required.into_iter().find(|(_, met)| !met).map(|(name, _)| name.into());

        if let Some(VramBudget { allowed, used }) = self.vram_budget(device, &description.memory_types) {
            description.vram_free = allowed.saturating_sub(used);
        }
        let has_units = [khr::cooperative_matrix::NAME, ext::subgroup_size_control::NAME]
            .map(|name| has(&extensions, name))
            == [true; 2]
            && [core.shader_float16, core.shader_int8, core.vulkan_memory_model] == [vk::TRUE; 3];
        let units = has_units.then(|| self.units(device, description.hardware.max_threads)).flatten();
        description.hardware.units = units;
        let is_known = driver.driver_id == vk::DriverId::NVIDIA_PROPRIETARY || description.hardware.software;
        description.features = Features {
            integer_dot: has(&extensions, khr::shader_integer_dot_product::NAME),
            integer_matrices: units.is_some_and(|units| units.integer_k.is_some()),
            float_matrices: units.is_some(),
            matrix_layout: is_known && units.is_some_and(|units| units.n == units.float_k),
            half_conversion: true,
            // Other kernel drivers may look at every imported page again at each submission, as amdgpu does.
            host_import: has(&extensions, ext::external_memory_host::NAME) && is_known,
        };
    }

    /// The matrix units, if kernels can also have eight full subgroups of a size that we choose.
    fn units(&self, device: vk::PhysicalDevice, max_threads: usize) -> Option<MatrixUnits> {
        use vk::ComponentTypeKHR as Type;
        let sizes: vk::PhysicalDeviceSubgroupSizeControlProperties = self.properties(device);
        let control: vk::PhysicalDeviceSubgroupSizeControlFeatures = self.features(device);
        let matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR = self.features(device);
        let subgroups: vk::PhysicalDeviceSubgroupProperties = self.properties(device);
        let lanes = 32.max(sizes.min_subgroup_size).min(sizes.max_subgroup_size) as usize;
        let usable = [control.subgroup_size_control, control.compute_full_subgroups, matrices.cooperative_matrix]
            == [vk::TRUE; 3]
            && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && subgroups.supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE)
            && sizes.max_compute_workgroup_subgroups >= 8
            && (8..=max_threads / 8).contains(&lanes);
        let extension = usable.then(|| khr::cooperative_matrix::Instance::new(&self.entry, &self.raw))?;
        // SAFETY: the device has the extension.
        let offered = unsafe { extension.get_physical_device_cooperative_matrix_properties(device) }.ok()?;
        let shapes = |input: Type, sum: Type| -> Vec<[usize; 3]> {
            let fitting = offered.iter().filter(|it| {
                [it.a_type, it.b_type, it.c_type, it.result_type] == [input, input, sum, sum]
                    && (it.scope, it.saturating_accumulation) == (vk::ScopeKHR::SUBGROUP, vk::FALSE)
            });
            fitting.map(|it| [it.m_size, it.n_size, it.k_size].map(|side| side as usize)).collect()
        };
        let [floats, halves] = [Type::FLOAT32, Type::FLOAT16].map(|result| shapes(Type::FLOAT16, result));
        MatrixUnits::choose(&floats, &halves, &shapes(Type::SINT8, Type::SINT32), lanes)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a device owns its instance, and is destroyed first.
        unsafe {
            if let Some(messenger) = self.messenger {
                ext::debug_utils::Instance::new(&self.entry, &self.raw).destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

fn has(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

fn text<E>(name: Result<&CStr, E>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

fn no_driver() -> Error {
    Error::Device("the Vulkan loader found no device\n  install your card's Vulkan driver".into())
}

unsafe extern "system" fn note_complaint(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    complaint: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a valid message, and the pointer that `Instance::new` gave it.
    let (message, complaint) = unsafe { ((*data).message_as_c_str(), &*complaint.cast::<Mutex<Option<String>>>()) };
    complaint.lock().unwrap().get_or_insert_with(|| text(message.ok_or(())));
    vk::FALSE
}
