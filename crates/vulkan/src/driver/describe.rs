//! Asks a driver what one of its devices is.

use ash::{amd, ext, khr, nv, vk};
use outcore_ops::Tier;

use super::instance::{Instance, has, text};
use crate::chip::{Chip, Design, Traits};
use crate::description::{Hardware, MatrixUnits, MemoryType, memory_type, queues};
use crate::heaps::{Heap, Heaps};
use crate::workarounds::Workarounds;
use crate::{Description, DeviceKind, Features, Workaround};

impl Instance {
    pub(super) fn describe(&self, index: usize, device: vk::PhysicalDevice) -> Description {
        // SAFETY: the device is this instance's.
        let properties = unsafe { self.raw.get_physical_device_properties(device) };
        let limits = properties.limits;
        let name = text(properties.device_name_as_c_str());
        let kind = match properties.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => DeviceKind::Discrete,
            vk::PhysicalDeviceType::CPU => DeviceKind::Software,
            _ => DeviceKind::Integrated,
        };
        // An older driver may lack the calls that the rest takes.
        let is_modern = properties.api_version >= vk::API_VERSION_1_2;
        let driver: vk::PhysicalDeviceDriverProperties =
            if is_modern { self.properties(device) } else { Default::default() };
        let chip = match is_modern {
            true => self.chip(device, properties.vendor_id, kind),
            false => Chip { design: Design::Other, kind, compute_units: None },
        };
        let workarounds = Workarounds::of(chip, driver.driver_id);
        let heaps = self.heaps(device, kind, workarounds);
        let software = kind == DeviceKind::Software;
        let mut description = Description {
            index,
            id: outcore_ops::DeviceId(0),
            weaker_than_cpu: chip.is_weaker_than_cpu(&name),
            name,
            driver: format!("{} {}", text(driver.driver_name_as_c_str()), text(driver.driver_info_as_c_str())),
            kind,
            pci_id: [properties.vendor_id, properties.device_id],
            api_version: [vk::api_version_major, vk::api_version_minor, vk::api_version_patch]
                .map(|part| part(properties.api_version)),
            unusable: Some("Vulkan 1.2".into()),
            vram: heaps.vram.size,
            vram_free: heaps.vram.free(),
            max_allocation: 0,
            host_heap: heaps.host.size,
            host_free: heaps.host.free(),
            shares_ram: heaps.shares_ram,
            one_heap: heaps.are_one,
            features: Features::NONE,
            hardware: Hardware {
                shared_bytes: limits.max_compute_shared_memory_size as usize,
                max_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
                    as usize,
                software,
                has_pcie: kind == DeviceKind::Discrete,
                has_many_registers: software || chip.design.is_nvidia(),
                submission_work: chip.submission_work(),
                workarounds,
                units: None,
            },
            chip,
            queues: queues(&self.families(device)),
            memory_types: self.memory(device).1,
            reports_statistics: false,
        };
        if is_modern {
            self.describe_features(device, driver.driver_id, &mut description);
        }
        description
    }

    fn chip(&self, device: vk::PhysicalDevice, vendor_id: u32, kind: DeviceKind) -> Chip {
        let extensions = self.extensions(device);
        let sizes: Option<vk::PhysicalDeviceSubgroupSizeControlProperties> =
            has(&extensions, ext::subgroup_size_control::NAME).then(|| self.properties(device));
        let dots: Option<vk::PhysicalDeviceShaderIntegerDotProductProperties> =
            has(&extensions, khr::shader_integer_dot_product::NAME).then(|| self.properties(device));
        let nvidia: Option<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV> =
            has(&extensions, nv::shader_sm_builtins::NAME).then(|| self.properties(device));
        let amd: Option<vk::PhysicalDeviceShaderCoreProperties2AMD> =
            has(&extensions, amd::shader_core_properties2::NAME).then(|| self.properties(device));
        let design = Design::of(Traits {
            vendor_id,
            least_subgroup: sizes.map_or(0, |it| it.min_subgroup_size),
            has_mixed_dot: dots
                .is_some_and(|it| it.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE),
            has_float8: has(&extensions, c"VK_EXT_shader_float8"),
            warps_a_core: nvidia.map_or(0, |it| it.shader_warps_per_sm),
        });
        Chip { design, kind, compute_units: amd.map(|it| it.active_compute_unit_count).filter(|&count| count > 0) }
    }

    fn memory(&self, device: vk::PhysicalDevice) -> (vk::PhysicalDeviceMemoryProperties, Vec<MemoryType>) {
        // SAFETY: the device is this instance's.
        let memory = unsafe { self.raw.get_physical_device_memory_properties(device) };
        let described = |kind: &vk::MemoryType| MemoryType {
            flags: kind.property_flags,
            heap_bytes: memory.memory_heaps[kind.heap_index as usize].size,
        };
        (memory, memory.memory_types_as_slice().iter().map(described).collect())
    }

    /// The heaps that slabs come from, as they are now. Where a driver gives no budget, all of a heap counts as free.
    pub(super) fn heaps(&self, device: vk::PhysicalDevice, kind: DeviceKind, workarounds: Workarounds) -> Heaps {
        let extensions = self.extensions(device);
        let (memory, types) = self.memory(device);
        let budget = has(&extensions, ext::memory_budget::NAME).then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension.
            unsafe { self.raw.get_physical_device_memory_properties2(device, &mut chain) };
            budget
        });
        let indices = [Tier::Vram, Tier::Ram]
            .map(|tier| memory.memory_types[memory_type(&types, !0, tier).unwrap_or(0)].heap_index as usize);
        let [vram, host] = indices.map(|index| {
            let size = memory.memory_heaps[index].size;
            let allowed = budget.map_or(size, |budget| budget.heap_budget[index]);
            Heap { size, allowed, used: budget.map_or(0, |budget| budget.heap_usage[index]) }
        });
        let heaps = Heaps { vram, host, shares_ram: kind != DeviceKind::Discrete, are_one: indices[0] == indices[1] };
        // RADV can be told to show the sum as one heap, and then allocates all from either pool.
        if !workarounds.has(Workaround::HeapsFromKernel) || heaps.are_one || !has(&extensions, ext::pci_bus_info::NAME)
        {
            return heaps;
        }
        let bus: vk::PhysicalDevicePCIBusInfoPropertiesEXT = self.properties(device);
        let address =
            format!("{:04x}:{:02x}:{:02x}.{:x}", bus.pci_domain, bus.pci_bus, bus.pci_device, bus.pci_function);
        outcore_system::amd_pools(&address).map_or(heaps, |pools| heaps.with_pools(pools))
    }

    fn describe_features(&self, device: vk::PhysicalDevice, driver: vk::DriverId, description: &mut Description) {
        let extensions = self.extensions(device);
        let core: vk::PhysicalDeviceVulkan12Features = self.features(device);
        description.max_allocation =
            self.properties::<vk::PhysicalDeviceMaintenance3Properties>(device).max_memory_allocation_size;
        let required = [
            ("buffer device addresses", core.buffer_device_address == vk::TRUE),
            ("timeline semaphores", core.timeline_semaphore == vk::TRUE),
            ("a compute queue", !description.queues.is_empty()),
            ("32 KiB of shared memory", description.hardware.shared_bytes >= 32 << 10),
            ("workgroups of 256 threads", description.hardware.max_threads >= 256),
        ];
        description.unusable = required.into_iter().find(|(_, met)| !met).map(|(name, _)| name.into());

        let Hardware { workarounds, software, max_threads, .. } = description.hardware;
        let has_units = workarounds.allow_units()
            && [khr::cooperative_matrix::NAME, ext::subgroup_size_control::NAME]
                .iter()
                .all(|name| has(&extensions, name))
            && [core.shader_float16, core.shader_int8, core.vulkan_memory_model] == [vk::TRUE; 3];
        let units = has_units.then(|| self.units(device, max_threads)).flatten();
        description.hardware.units = units;
        let has_known_layout = driver == vk::DriverId::NVIDIA_PROPRIETARY || software;
        description.features = Features {
            integer_dot: has(&extensions, khr::shader_integer_dot_product::NAME),
            integer_matrices: units.is_some_and(|units| units.integer_k.is_some()),
            float_matrices: units.is_some(),
            matrix_layout: has_known_layout && units.is_some_and(|units| units.n == units.float_k),
            half_conversion: true,
            host_import: has(&extensions, ext::external_memory_host::NAME)
                && !workarounds.has(Workaround::NoHostImport),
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
