//! Devices. The layer adds sparse buffers and queues of its own to what the program asks for.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Mutex};

use ash::vk;
use outcore_residency::{Ability, CardId, Program, note};

use super::buffers::{self, Buffer};
use super::instance::{self, Instance};
use super::memory::{Layout, Memory};
use super::mover::Mover;
use super::queues::{Queues, Request};
use super::{Registry, chain};
use crate::process::{self, lock};

pub static ALL: Registry<Link> = Registry::new();

/// These extensions bind memory through commands that the layer does not translate, so their devices get no chunks.
const BINDING_UNSEEN: [&CStr; 3] = [ash::nv::ray_tracing::NAME, c"VK_ARM_tensors", c"VK_ARM_data_graph"];

pub struct Link {
    pub next: vk::PFN_vkGetDeviceProcAddr,
    destroy: vk::PFN_vkDestroyDevice,
    pub wait: vk::PFN_vkQueueWaitIdle,
    pub labels: ash::ext::debug_utils::DeviceFn,
    pub managed: Option<Arc<Device>>,
}

/// A device's locks are taken after the residency's.
pub struct Device {
    pub mover: Arc<Mover>,
    pub program: &'static Program,
    pub card: CardId,
    pub buffers: Mutex<HashMap<vk::Buffer, Buffer>>,
    /// The memories in VRAM, as the program sees it.
    pub memories: Mutex<HashMap<vk::DeviceMemory, Memory>>,
    /// The memories that each resource has a claim in.
    pub claimants: Mutex<HashMap<u64, HashSet<vk::DeviceMemory>>>,
    pub image_layouts: Mutex<HashMap<vk::Image, Layout>>,
    pub mapping: ash::khr::map_memory2::DeviceFn,
    pub swapchain: ash::khr::swapchain::DeviceFn,
    pub exports: ash::khr::external_memory_fd::DeviceFn,
    pub video: ash::khr::video_queue::DeviceFn,
}

impl Device {
    /// `handle` is a managed device, or one of its queues.
    pub unsafe fn of(handle: impl vk::Handle) -> Arc<Self> {
        // SAFETY: the caller's handle is dispatchable.
        unsafe { ALL.get(handle) }.managed.clone().expect("only managed devices have hooks")
    }

    pub fn raw(&self) -> &ash::Device {
        &self.mover.raw
    }
}

/// Whether the program has asked for buffers' addresses, which memory must then allow.
unsafe fn has_addresses(info: &vk::DeviceCreateInfo) -> bool {
    // SAFETY: the caller's chain is valid.
    unsafe {
        let core = chain::find::<vk::PhysicalDeviceVulkan12Features>(info.p_next).map(|it| it.buffer_device_address);
        let own = chain::find::<vk::PhysicalDeviceBufferDeviceAddressFeatures>(info.p_next);
        core.or(own.map(|it| it.buffer_device_address)) == Some(vk::TRUE)
    }
}

/// Creates the device with the sparse features that its card has, and returns the flags that buffers may then have.
unsafe fn create_with_sparse(
    instance: &Instance,
    handle: vk::PhysicalDevice,
    mut info: vk::DeviceCreateInfo,
    create: impl FnOnce(&vk::DeviceCreateInfo) -> vk::Result,
) -> (vk::Result, vk::BufferCreateFlags) {
    // SAFETY: the caller's arguments are valid. A chain cannot be copied without knowing each structure's size, so the
    // program's own is changed for the length of the call.
    unsafe {
        let has = instance.raw.get_physical_device_features(handle);
        let mut own = info.p_enabled_features.as_ref().copied().unwrap_or_default();
        let chained = chain::find_mut::<vk::PhysicalDeviceFeatures2>(info.p_next).map(|it| &raw mut (*it).features);
        let features = chained.unwrap_or(&raw mut own);
        info.p_enabled_features = if chained.is_some() { ptr::null() } else { features };
        let flag = |is: vk::Bool32, flag| if is == vk::TRUE { flag } else { vk::BufferCreateFlags::empty() };
        let flags = flag(has.sparse_binding, vk::BufferCreateFlags::SPARSE_BINDING)
            | flag(has.sparse_binding & has.sparse_residency_aliased, vk::BufferCreateFlags::SPARSE_ALIASED);
        let fields = [
            (&raw mut (*features).sparse_binding, has.sparse_binding),
            (&raw mut (*features).sparse_residency_aliased, has.sparse_residency_aliased),
        ];
        let added: Vec<_> = fields.into_iter().filter(|&(field, has)| *field < has).map(|(field, _)| field).collect();
        added.iter().for_each(|&field| *field = vk::TRUE);
        let result = create(&info);
        added.iter().for_each(|&field| *field = vk::FALSE);
        (result, flags)
    }
}

pub unsafe extern "system" fn create(
    handle: vk::PhysicalDevice,
    info: *const vk::DeviceCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Device,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let instance = instance::ALL.get(handle);
        let info = &*info;
        let link = chain::take_link(info.p_next, vk::StructureType::LOADER_DEVICE_CREATE_INFO);
        let Some((next, adopt)) = link.and_then(|link| link.device_command).zip(chain::adopter(info.p_next)) else {
            return vk::Result::ERROR_INITIALIZATION_FAILED;
        };
        let create = |info: &vk::DeviceCreateInfo| (instance.raw.fp_v1_0().create_device)(handle, info, allocator, out);
        let card = instance.card(handle).and_then(|card| Some((card, process::program()?)));
        let request = Request::new(&instance.raw.get_physical_device_queue_family_properties(handle), info);
        let queues = request.infos();
        let (result, sparse) = match card {
            Some(_) => create_with_sparse(&instance, handle, info.queue_create_infos(&queues), create),
            None => (create(info), vk::BufferCreateFlags::empty()),
        };
        if result != vk::Result::SUCCESS {
            return result;
        }
        let load = |name: &CStr| {
            // A command may be there under its name in the core, or under its extension's.
            let stem = name.to_bytes().strip_suffix(b"KHR").unwrap_or(name.to_bytes());
            let alias = |ending: &[u8]| CString::new([stem, ending].concat()).expect("a name has no zero");
            let names = [name.to_owned(), alias(b""), alias(b"KHR"), alias(b"EXT")];
            names.iter().find_map(|name| next(*out, name.as_ptr())).map_or(ptr::null(), |command| command as _)
        };
        let raw = ash::Device::load_with(load, *out);
        let is_group =
            chain::find::<vk::DeviceGroupDeviceCreateInfo>(info.p_next).is_some_and(|it| it.physical_device_count > 1);
        let destroy = raw.fp_v1_0().destroy_device;
        let wait = raw.fp_v1_0().queue_wait_idle;
        // These are of an instance's extension, which some loaders and layers give only for the instance.
        let labels = ash::ext::debug_utils::DeviceFn::load(|name| {
            let of_instance = || (instance.next)(instance.raw.handle(), name.as_ptr());
            next(*out, name.as_ptr()).or_else(of_instance).map_or(ptr::null(), |command| command as _)
        });
        let extensions = chain::array(info.pp_enabled_extension_names, info.enabled_extension_count);
        let binds_unseen = extensions.iter().any(|&name| BINDING_UNSEEN.contains(&CStr::from_ptr(name)));
        let managed = card.map(|(card, program)| {
            let queues = Queues::new(&raw, &request, adopt);
            let sparse = buffers::probe(&raw, sparse).filter(|_| queues.has_own() && !is_group && !binds_unseen);
            let mover = Arc::new(Mover { raw, card, queues, sparse, adopt, has_addresses: has_addresses(info) });
            Arc::new(Device {
                card: program.lock().attach(mover.clone()),
                mover,
                program,
                buffers: Mutex::default(),
                memories: Mutex::default(),
                claimants: Mutex::default(),
                image_layouts: Mutex::default(),
                mapping: ash::khr::map_memory2::DeviceFn::load(load),
                swapchain: ash::khr::swapchain::DeviceFn::load(load),
                exports: ash::khr::external_memory_fd::DeviceFn::load(load),
                video: ash::khr::video_queue::DeviceFn::load(load),
            })
        });
        match managed.as_ref().map(|device| outcore_residency::Driver::ability(&*device.mover)) {
            None => note("this Vulkan device has no memory of its own to manage, so it runs without budgets"),
            Some(Ability::Places) => note(
                "with this Vulkan driver and its layers, memory stays where it is first placed: it cannot move or sleep",
            ),
            Some(Ability::Sleeps | Ability::Moves) => {}
        }
        ALL.insert(*out, Link { next, destroy, wait, labels, managed });
        result
    }
}

pub unsafe extern "system" fn destroy(handle: vk::Device, allocator: *const vk::AllocationCallbacks) {
    // SAFETY: see the layer's module. The loader does not pass a null device on.
    unsafe {
        let link = ALL.get(handle);
        if let Some(device) = &link.managed {
            let mut residency = device.program.lock();
            lock(&device.memories).drain().for_each(|(_, memory)| memory.release(device, &mut residency));
            residency.detach(device.card);
            device.mover.queues.destroy(device.raw());
            // A driver may still free a leaked buffer through its cell.
            lock(&device.buffers).drain().for_each(std::mem::forget);
        }
        ALL.remove(handle);
        (link.destroy)(handle, allocator);
    }
}
