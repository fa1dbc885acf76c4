//! Images, of which the layer remembers only who else can read their bytes.

use ash::vk::{self, Handle, ImageCreateFlags, StructureType};

use super::chain;
use super::device::Device;
use super::memory::Layout;
use crate::process::lock;

unsafe fn layout(info: &vk::ImageCreateInfo) -> Layout {
    // An image for external memory counts as one with the flag for aliases.
    let external =
        [StructureType::EXTERNAL_MEMORY_IMAGE_CREATE_INFO, StructureType::EXTERNAL_MEMORY_IMAGE_CREATE_INFO_NV];
    // SAFETY: the caller's chain is valid.
    let is_external = unsafe { chain::kinds(info.p_next) }.any(|kind| external.contains(&kind));
    let has_aliases = is_external || info.flags.intersects(ImageCreateFlags::ALIAS | ImageCreateFlags::SPARSE_ALIASED);
    match info.tiling {
        vk::ImageTiling::LINEAR => Layout::Linear,
        vk::ImageTiling::OPTIMAL if !has_aliases => Layout::Private,
        _ => Layout::Aliased,
    }
}

impl Device {
    /// An image that the layer has not seen made is taken for one with aliases.
    pub fn layout_of(&self, image: vk::Image) -> Layout {
        lock(&self.image_layouts).get(&image).copied().unwrap_or(Layout::Aliased)
    }
}

pub unsafe extern "system" fn create(
    handle: vk::Device,
    info: *const vk::ImageCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Image,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let result = (device.raw().fp_v1_0().create_image)(handle, info, allocator, out);
        if result == vk::Result::SUCCESS {
            lock(&device.image_layouts).insert(*out, layout(&*info));
        }
        result
    }
}

pub unsafe extern "system" fn destroy(handle: vk::Device, image: vk::Image, allocator: *const vk::AllocationCallbacks) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        lock(&device.image_layouts).remove(&image);
        device.destroy_resource(image.as_raw(), || device.raw().destroy_image(image, allocator.as_ref()));
    }
}
