//! Instances, and what they say of a card's memory.

use std::mem::transmute;
use std::ptr;

use ash::vk;
use outcore_system::Bytes;

use super::heaps::Heaps;
use super::{Registry, chain};
use crate::process;

/// For the copies, and the program's own staging.
const SPARE_RAM: Bytes = Bytes::mib(256);

pub static ALL: Registry<Instance> = Registry::new();

pub struct Instance {
    pub next: vk::PFN_vkGetInstanceProcAddr,
    pub raw: ash::Instance,
}

/// A card that has memory of its own.
#[derive(Clone)]
pub struct Card {
    raw: ash::Instance,
    handle: vk::PhysicalDevice,
    pub heaps: Heaps,
    has_budget: bool,
}

impl Instance {
    pub unsafe fn card(&self, handle: vk::PhysicalDevice) -> Option<Card> {
        // SAFETY: the caller's handle is of this instance.
        unsafe {
            let properties = self.raw.get_physical_device_properties(handle);
            let shares_ram = [vk::PhysicalDeviceType::INTEGRATED_GPU, vk::PhysicalDeviceType::CPU];
            if properties.api_version < vk::API_VERSION_1_1 || shares_ram.contains(&properties.device_type) {
                return None;
            }
            let heaps = Heaps::of(self.raw.get_physical_device_memory_properties(handle))?;
            let extensions = self.raw.enumerate_device_extension_properties(handle).unwrap_or_default();
            let has_budget =
                extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(ash::ext::memory_budget::NAME));
            Some(Card { raw: self.raw.clone(), handle, heaps, has_budget })
        }
    }
}

impl Card {
    /// Without a budget from the driver, its refusals are the only sign that the card is full.
    pub fn free(&self) -> Bytes {
        self.free_in(self.heaps.main).unwrap_or(self.heaps.size())
    }

    /// The residency watches the VRAM. Past its budget for RAM, AMD's driver allocates, and then loses the device.
    pub fn has_room(&self, kind: u32, size: Bytes) -> bool {
        self.heaps.is_vram(kind) || self.free_in(self.heaps.heap(kind)).is_none_or(|free| size + SPARE_RAM <= free)
    }

    fn free_in(&self, heap: usize) -> Option<Bytes> {
        if !self.has_budget {
            return None;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: a card is used only while its instance lives.
        unsafe { self.raw.get_physical_device_memory_properties2(self.handle, &mut properties) };
        Some(Bytes(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])))
    }
}

pub unsafe extern "system" fn create(
    info: *const vk::InstanceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Instance,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let link = chain::take_link((*info).p_next, vk::StructureType::LOADER_INSTANCE_CREATE_INFO);
        let Some(next) = link.map(|link| link.instance_command) else { return vk::Result::ERROR_INITIALIZATION_FAILED };
        let create = next(vk::Instance::null(), c"vkCreateInstance".as_ptr());
        let create = transmute::<vk::PFN_vkVoidFunction, Option<vk::PFN_vkCreateInstance>>(create);
        // The layer's own calls are Vulkan 1.1's.
        let mut application = (*info).p_application_info.as_ref().copied().unwrap_or_default();
        application.api_version = application.api_version.max(vk::API_VERSION_1_1);
        let info = vk::InstanceCreateInfo { p_application_info: &application, ..*info };
        let result = create.map_or(vk::Result::ERROR_INITIALIZATION_FAILED, |create| create(&info, allocator, out));
        if result == vk::Result::SUCCESS {
            let load = |name: &std::ffi::CStr| next(*out, name.as_ptr()).map_or(ptr::null(), |command| command as _);
            ALL.insert(*out, Instance { next, raw: ash::Instance::load_with(load, *out) });
        }
        result
    }
}

pub unsafe extern "system" fn destroy(handle: vk::Instance, allocator: *const vk::AllocationCallbacks) {
    // SAFETY: see the layer's module. The loader does not pass a null instance on.
    unsafe {
        let instance = ALL.get(handle);
        ALL.remove(handle);
        instance.raw.destroy_instance(allocator.as_ref());
    }
}

unsafe fn show(
    instance: &Instance,
    handle: vk::PhysicalDevice,
    out: &mut vk::PhysicalDeviceMemoryProperties,
) -> Option<Card> {
    // SAFETY: the caller's handle is of this instance.
    let card = unsafe { instance.card(handle) }?;
    let settings = process::settings()?;
    let unmappable = settings.ram.saturating_sub(card.heaps.ram_size());
    *out = card.heaps.shown(settings.card_size(card.heaps.size()) - unmappable);
    Some(card)
}

pub unsafe extern "system" fn memory(handle: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceMemoryProperties) {
    // SAFETY: see the layer's module.
    unsafe {
        let instance = ALL.get(handle);
        *out = instance.raw.get_physical_device_memory_properties(handle);
        show(&instance, handle, &mut *out);
    }
}

pub unsafe extern "system" fn memory2(handle: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceMemoryProperties2) {
    // SAFETY: see the layer's module.
    unsafe {
        let instance = ALL.get(handle);
        let out = &mut *out;
        instance.raw.get_physical_device_memory_properties2(handle, out);
        if let Some(card) = show(&instance, handle, &mut out.memory_properties)
            && let Some(budget) = chain::find_mut::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT>(out.p_next)
            && let Some(program) = process::program()
        {
            let (used, free) = program.lock().allocated_and_free(card.free());
            let main = card.heaps.main;
            (*budget).heap_budget[main] = (used + free).0.min(out.memory_properties.memory_heaps[main].size);
            // Programs subtract it.
            (*budget).heap_usage[main] = used.0.min((*budget).heap_budget[main]);
        }
    }
}
