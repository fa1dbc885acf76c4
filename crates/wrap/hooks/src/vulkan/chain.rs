//! Chains of structures, counted arrays, and the links that the loader adds for layers.

use std::ffi::c_void;
use std::{iter, slice};

use ash::vk;

pub unsafe fn kinds(first: *const c_void) -> impl Iterator<Item = vk::StructureType> {
    // SAFETY: the caller's chain is valid.
    unsafe { nodes(first).map(|node| (*node).s_type) }
}

unsafe fn nodes(first: *const c_void) -> impl Iterator<Item = *mut vk::BaseOutStructure<'static>> {
    let some = |node: *mut vk::BaseOutStructure<'static>| (!node.is_null()).then_some(node);
    // SAFETY: each node of the caller's chain starts as a `BaseOutStructure` does.
    iter::successors(some(first.cast_mut().cast()), move |&node| some(unsafe { (*node).p_next }))
}

pub unsafe fn find_mut<T: vk::TaggedStructure>(first: *const c_void) -> Option<*mut T> {
    // SAFETY: the caller's chain is valid.
    unsafe { nodes(first).find(|&node| (*node).s_type == T::STRUCTURE_TYPE).map(<*mut _>::cast) }
}

pub unsafe fn find<T: vk::TaggedStructure + Copy>(first: *const c_void) -> Option<T> {
    // SAFETY: a node's tag gives its type.
    unsafe { find_mut::<T>(first).map(|node| *node) }
}

/// An empty array may be null.
pub unsafe fn array<'a, T>(first: *const T, count: u32) -> &'a [T] {
    // SAFETY: the caller's array has so many.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count as usize) } }
}

/// `VkLayerInstanceCreateInfo` and `VkLayerDeviceCreateInfo`, from the loader's `vk_layer.h`.
#[repr(C)]
struct LoaderInfo {
    base: vk::BaseOutStructure<'static>,
    function: u32,
    value: *const c_void,
}

/// `VkLayerInstanceLink` and `VkLayerDeviceLink`. Only in the second is the last field what it says.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Link {
    next: *const c_void,
    pub instance_command: vk::PFN_vkGetInstanceProcAddr,
    pub device_command: Option<vk::PFN_vkGetDeviceProcAddr>,
}

/// Makes a dispatchable object that a layer has got from below known to the loader.
pub type Adopt = unsafe extern "system" fn(vk::Device, *mut c_void) -> vk::Result;

const LINK_INFO: u32 = 0;
const DATA_CALLBACK: u32 = 1;

unsafe fn loader_info(first: *const c_void, kind: vk::StructureType, function: u32) -> Option<*mut LoaderInfo> {
    // SAFETY: nodes of the loader's kinds are `LoaderInfo`.
    unsafe {
        let infos = nodes(first).filter(|&node| (*node).s_type == kind);
        infos.map(<*mut _>::cast::<LoaderInfo>).find(|&info| (*info).function == function)
    }
}

/// Returns this layer's link, and leaves the next one's in its place.
pub unsafe fn take_link(first: *const c_void, kind: vk::StructureType) -> Option<Link> {
    // SAFETY: the loader means its node to be changed in this way.
    unsafe {
        let info = loader_info(first, kind, LINK_INFO)?;
        let link = *(*info).value.cast::<Link>().as_ref()?;
        (*info).value = link.next;
        Some(link)
    }
}

pub unsafe fn adopter(first: *const c_void) -> Option<Adopt> {
    // SAFETY: that node's value is such a function.
    unsafe {
        let info = loader_info(first, vk::StructureType::LOADER_DEVICE_CREATE_INFO, DATA_CALLBACK)?;
        std::mem::transmute::<*const c_void, Option<Adopt>>((*info).value)
    }
}
