//! The Vulkan layer.
//!
//! - No handle is wrapped, so commands and structures that the layer does not know pass through.
//! - A program's VRAM allocation is chunks, and its handle is that of a tiny real one. A buffer that is bound to it is
//!   made again as a sparse buffer, under the same handle (see `buffers`). Chunks can then change behind it, while its
//!   descriptors, recorded commands and address stay valid.
//! - All else needs real memory that stays: images, and what is exported. See `memory`.
//!
//! # Safety
//!
//! Each hook has the contract of its Vulkan command. Its pointers and handles are valid if the program's use is.

mod buffers;
mod chain;
mod device;
mod heaps;
mod images;
mod instance;
mod memory;
mod mover;
mod queues;
mod resources;
mod sparse;

use std::ffi::{CStr, c_char};
use std::mem::transmute;
use std::sync::{Arc, RwLock};

use ash::vk::{self, Handle};
use outcore_residency::{Error, note};
use outcore_system::Bytes;

/// The layer's state for instances or devices, by the loader's dispatch table, which their children share.
struct Registry<T>(RwLock<Vec<(usize, Arc<T>)>>);

impl<T> Registry<T> {
    const fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    unsafe fn key(handle: impl Handle) -> usize {
        // SAFETY: a dispatchable handle points to the address of its table.
        unsafe { *(handle.as_raw() as *const usize) }
    }

    unsafe fn insert(&self, handle: impl Handle, state: T) {
        // SAFETY: the caller's handle is dispatchable.
        self.0.write().expect("no holder panics").push((unsafe { Self::key(handle) }, Arc::new(state)));
    }

    unsafe fn get(&self, handle: impl Handle) -> Arc<T> {
        // SAFETY: as above.
        let key = unsafe { Self::key(handle) };
        let all = self.0.read().expect("no holder panics");
        all.iter().find(|entry| entry.0 == key).expect("the layer saw it made").1.clone()
    }

    unsafe fn remove(&self, handle: impl Handle) {
        // SAFETY: as above.
        let key = unsafe { Self::key(handle) };
        self.0.write().expect("no holder panics").retain(|entry| entry.0 != key);
    }
}

/// The residency's error for a command's.
fn failure(call: &'static str, size: Bytes) -> impl Fn(vk::Result) -> Error {
    move |result| match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => Error::NoRoom(size),
        _ => Error::Driver { call, code: result.as_raw() },
    }
}

/// A command's result for the residency's. `otherwise` is for what has no code of its own.
fn status(result: Result<(), Error>, otherwise: vk::Result) -> vk::Result {
    match result {
        Ok(()) => vk::Result::SUCCESS,
        Err(Error::NoRoom(_)) => vk::Result::ERROR_OUT_OF_DEVICE_MEMORY,
        Err(error) => {
            note(&error);
            if let Error::Driver { code, .. } = error { vk::Result::from_raw(code) } else { otherwise }
        }
    }
}

/// The hook for one of the commands, whose type is checked against Vulkan's.
macro_rules! hooks {
    ($name:expr, $($($command:literal)|+ => $hook:path as $kind:ident,)*) => {
        match $name.to_bytes() {
            // SAFETY: the caller casts it back to the command's type.
            $($($command)|+ => unsafe { transmute::<vk::$kind, vk::PFN_vkVoidFunction>($hook) },)*
            _ => None,
        }
    };
}

/// The hooks that the layer needs whether or not it manages the device.
fn loader_hook(name: &CStr) -> vk::PFN_vkVoidFunction {
    hooks!(name,
        b"vkGetInstanceProcAddr" => instance_command as PFN_vkGetInstanceProcAddr,
        b"vkGetDeviceProcAddr" => device_command as PFN_vkGetDeviceProcAddr,
        b"vkCreateInstance" => instance::create as PFN_vkCreateInstance,
        b"vkDestroyInstance" => instance::destroy as PFN_vkDestroyInstance,
        b"vkCreateDevice" => device::create as PFN_vkCreateDevice,
        b"vkDestroyDevice" => device::destroy as PFN_vkDestroyDevice,
    )
}

/// The loader asks the instance for these, or the device.
fn label_hook(name: &CStr) -> vk::PFN_vkVoidFunction {
    hooks!(name,
        b"vkQueueBeginDebugUtilsLabelEXT" => queues::begin_label as PFN_vkQueueBeginDebugUtilsLabelEXT,
        b"vkQueueInsertDebugUtilsLabelEXT" => queues::insert_label as PFN_vkQueueInsertDebugUtilsLabelEXT,
        b"vkQueueEndDebugUtilsLabelEXT" => queues::end_label as PFN_vkQueueEndDebugUtilsLabelEXT,
    )
}

fn instance_hook(name: &CStr) -> vk::PFN_vkVoidFunction {
    hooks!(name,
        b"vkGetPhysicalDeviceMemoryProperties" => instance::memory as PFN_vkGetPhysicalDeviceMemoryProperties,
        b"vkGetPhysicalDeviceMemoryProperties2" | b"vkGetPhysicalDeviceMemoryProperties2KHR"
            => instance::memory2 as PFN_vkGetPhysicalDeviceMemoryProperties2,
    )
}

fn device_hook(name: &CStr) -> vk::PFN_vkVoidFunction {
    hooks!(name,
        b"vkAllocateMemory" => memory::allocate as PFN_vkAllocateMemory,
        b"vkFreeMemory" => memory::free as PFN_vkFreeMemory,
        b"vkMapMemory" => memory::map as PFN_vkMapMemory,
        b"vkMapMemory2" | b"vkMapMemory2KHR" => memory::map2 as PFN_vkMapMemory2KHR,
        b"vkGetMemoryFdKHR" => memory::export as PFN_vkGetMemoryFdKHR,
        b"vkCreateBuffer" => buffers::create as PFN_vkCreateBuffer,
        b"vkDestroyBuffer" => buffers::destroy as PFN_vkDestroyBuffer,
        b"vkSetPrivateData" | b"vkSetPrivateDataEXT" => buffers::set_private_data as PFN_vkSetPrivateData,
        b"vkCreateImage" => images::create as PFN_vkCreateImage,
        b"vkDestroyImage" => images::destroy as PFN_vkDestroyImage,
        b"vkGetBufferMemoryRequirements" => resources::buffer_needs as PFN_vkGetBufferMemoryRequirements,
        b"vkGetBufferMemoryRequirements2" | b"vkGetBufferMemoryRequirements2KHR"
            => resources::buffer_needs2 as PFN_vkGetBufferMemoryRequirements2,
        b"vkGetDeviceBufferMemoryRequirements" | b"vkGetDeviceBufferMemoryRequirementsKHR"
            => resources::planned_buffer_needs as PFN_vkGetDeviceBufferMemoryRequirements,
        b"vkGetImageMemoryRequirements" => resources::image_needs as PFN_vkGetImageMemoryRequirements,
        b"vkGetImageMemoryRequirements2" | b"vkGetImageMemoryRequirements2KHR"
            => resources::image_needs2 as PFN_vkGetImageMemoryRequirements2,
        b"vkGetDeviceImageMemoryRequirements" | b"vkGetDeviceImageMemoryRequirementsKHR"
            => resources::planned_image_needs as PFN_vkGetDeviceImageMemoryRequirements,
        b"vkBindBufferMemory" => resources::bind_buffer as PFN_vkBindBufferMemory,
        b"vkBindBufferMemory2" | b"vkBindBufferMemory2KHR" => resources::bind_buffers as PFN_vkBindBufferMemory2,
        b"vkBindImageMemory" => resources::bind_image as PFN_vkBindImageMemory,
        b"vkBindImageMemory2" | b"vkBindImageMemory2KHR" => resources::bind_images as PFN_vkBindImageMemory2,
        b"vkBindVideoSessionMemoryKHR" => resources::bind_video as PFN_vkBindVideoSessionMemoryKHR,
        b"vkDestroyVideoSessionKHR" => resources::destroy_video as PFN_vkDestroyVideoSessionKHR,
        b"vkQueueBindSparse" => sparse::bind as PFN_vkQueueBindSparse,
        b"vkQueueSubmit" => queues::submit as PFN_vkQueueSubmit,
        b"vkQueueSubmit2" | b"vkQueueSubmit2KHR" => queues::submit2 as PFN_vkQueueSubmit2,
        b"vkQueuePresentKHR" => queues::present as PFN_vkQueuePresentKHR,
        b"vkWaitForFences" => queues::wait_for_fences as PFN_vkWaitForFences,
        b"vkQueueWaitIdle" => queues::wait as PFN_vkQueueWaitIdle,
        b"vkDeviceWaitIdle" => queues::wait_for_all as PFN_vkDeviceWaitIdle,
    )
}

/// The loader gets a device's other commands from `device_command`, whichever way the program asks for them.
unsafe extern "system" fn instance_command(handle: vk::Instance, name: *const c_char) -> vk::PFN_vkVoidFunction {
    // SAFETY: see the module.
    unsafe {
        let text = CStr::from_ptr(name);
        loader_hook(text).or_else(|| {
            let next = (handle != vk::Instance::null()).then(|| instance::ALL.get(handle).next)?(handle, name)?;
            instance_hook(text).or(label_hook(text)).or(Some(next))
        })
    }
}

unsafe extern "system" fn device_command(handle: vk::Device, name: *const c_char) -> vk::PFN_vkVoidFunction {
    // SAFETY: see the module.
    unsafe {
        let text = CStr::from_ptr(name);
        let link = device::ALL.get(handle);
        let next = (link.next)(handle, name)?;
        loader_hook(text)
            .or_else(|| link.managed.as_ref().and_then(|_| device_hook(text).or(label_hook(text))))
            .or(Some(next))
    }
}

/// `VkNegotiateLayerInterface`, from the loader's `vk_layer.h`.
#[repr(C)]
pub struct Negotiation {
    kind: u32,
    next: *mut (),
    version: u32,
    instance_command: vk::PFN_vkGetInstanceProcAddr,
    device_command: vk::PFN_vkGetDeviceProcAddr,
    physical_device_command: vk::PFN_vkVoidFunction,
}

/// The manifest names it. Under the usual name, this preloaded library would stand in for other layers.
#[unsafe(no_mangle)]
pub extern "system" fn outcore_negotiate_layer(terms: &mut Negotiation) -> vk::Result {
    if terms.version < 2 {
        return vk::Result::ERROR_INITIALIZATION_FAILED;
    }
    *terms = Negotiation { version: 2, instance_command, device_command, physical_device_command: None, ..*terms };
    vk::Result::SUCCESS
}
