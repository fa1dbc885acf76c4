//! Buffers that can become sparse under the same handle.
//!
//! A buffer is sparse or not from its creation, before the program says which memory it is for, and on NVIDIA a sparse
//! one cannot be bound to mappable memory. So each starts as the program asks, and is made again when it is bound to
//! chunks, which is before anything can refer to it. A driver's handle is the address of its object, and the object is
//! allocated through our callbacks, so giving back the same memory gives back the same handle. [`probe`] checks that for
//! each device: it fails under a layer that numbers handles itself.

use std::ffi::c_void;
use std::ptr;

use ash::prelude::VkResult;
use ash::vk::{self, Handle};
use outcore_residency::AllocationId;

use super::chain;
use super::device::Device;
use crate::process::lock;

/// In AMD's own driver, a sparse buffer's object is larger than a plain one's.
const SPARSE_GROWTH: usize = 2048;

/// Keeps the first block that a driver allocates, and gives it out again after it was freed.
struct Cell {
    block: *mut c_void,
    is_used: bool,
}

impl Cell {
    unsafe extern "system" fn allocate(
        cell: *mut c_void,
        size: usize,
        align: usize,
        _: vk::SystemAllocationScope,
    ) -> *mut c_void {
        // SAFETY: the cell is its buffer's, which one thread uses at a time.
        unsafe {
            let cell = &mut *cell.cast::<Self>();
            if cell.block.is_null() {
                cell.block = libc::memalign(align, size + SPARSE_GROWTH);
            }
            if cell.is_used || libc::malloc_usable_size(cell.block) < size || !cell.block.addr().is_multiple_of(align) {
                return libc::memalign(align, size);
            }
            cell.is_used = true;
            cell.block
        }
    }

    unsafe extern "system" fn free(cell: *mut c_void, block: *mut c_void) {
        // SAFETY: as above, and the block is from `allocate`.
        unsafe {
            let cell = &mut *cell.cast::<Self>();
            if block == cell.block { cell.is_used = false } else { libc::free(block) }
        }
    }

    unsafe extern "system" fn reallocate(
        cell: *mut c_void,
        old: *mut c_void,
        size: usize,
        align: usize,
        scope: vk::SystemAllocationScope,
    ) -> *mut c_void {
        // SAFETY: as above. The two blocks are distinct, and have at least the bytes that are copied.
        unsafe {
            let new = if size == 0 { ptr::null_mut() } else { Self::allocate(cell, size, align, scope) };
            if !old.is_null() && !new.is_null() {
                new.copy_from_nonoverlapping(old, size.min(libc::malloc_usable_size(old)));
            }
            if size == 0 || !new.is_null() {
                Self::free(cell, old);
            }
            new
        }
    }
}

pub struct Buffer {
    cell: *mut Cell,
    size: u64,
    usage: vk::BufferUsageFlags,
    wide_usage: Option<vk::BufferUsageFlags2KHR>,
    /// Empty unless they share it.
    families: Vec<u32>,
    /// What it is a view of, once it is sparse.
    pub allocation: Option<AllocationId>,
    /// Whether the program has stored data in the driver's object, which a new object would not have.
    pub has_private_data: bool,
}

// SAFETY: it owns its cell.
unsafe impl Send for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the cell is from `Box::into_raw`, and the driver's object has ended.
        unsafe { libc::free(Box::from_raw(self.cell).block) }
    }
}

impl Buffer {
    /// None if the info has anything that a sparse buffer might not keep.
    unsafe fn describe(info: &vk::BufferCreateInfo) -> Option<Self> {
        // SAFETY: the caller's info is valid.
        unsafe {
            let external = chain::find::<vk::ExternalMemoryBufferCreateInfo>(info.p_next);
            let is_known = |kind| match kind {
                vk::StructureType::EXTERNAL_MEMORY_BUFFER_CREATE_INFO => {
                    external.is_some_and(|it| it.handle_types.is_empty())
                }
                kind => kind == vk::StructureType::BUFFER_USAGE_FLAGS_2_CREATE_INFO_KHR,
            };
            let sharers =
                if info.sharing_mode == vk::SharingMode::CONCURRENT { info.queue_family_index_count } else { 0 };
            (info.flags.is_empty() && chain::kinds(info.p_next).all(is_known)).then(|| Self {
                cell: Box::into_raw(Box::new(Cell { block: ptr::null_mut(), is_used: false })),
                size: info.size,
                usage: info.usage,
                wide_usage: chain::find::<vk::BufferUsageFlags2CreateInfoKHR>(info.p_next).map(|it| it.usage),
                families: chain::array(info.p_queue_family_indices, sharers).to_vec(),
                allocation: None,
                has_private_data: false,
            })
        }
    }

    fn callbacks(&self) -> vk::AllocationCallbacks<'static> {
        let callbacks = vk::AllocationCallbacks::default().user_data(self.cell.cast()).pfn_free(Some(Cell::free));
        callbacks.pfn_allocation(Some(Cell::allocate)).pfn_reallocation(Some(Cell::reallocate))
    }

    unsafe fn make(&self, raw: &ash::Device, flags: vk::BufferCreateFlags) -> VkResult<vk::Buffer> {
        let mut info = vk::BufferCreateInfo::default().flags(flags).size(self.size).usage(self.usage);
        if !self.families.is_empty() {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&self.families);
        }
        let mut wide = vk::BufferUsageFlags2CreateInfoKHR::default().usage(self.wide_usage.unwrap_or_default());
        let info = if self.wide_usage.is_some() { info.push_next(&mut wide) } else { info };
        // SAFETY: this is the program's valid info, with flags whose features are on.
        unsafe { raw.create_buffer(&info, Some(&self.callbacks())) }
    }

    unsafe fn unmake(&self, raw: &ash::Device, handle: vk::Buffer) {
        // SAFETY: the caller's handle is this buffer's, and unused.
        unsafe { raw.destroy_buffer(handle, Some(&self.callbacks())) }
    }

    /// Replaces an unbound buffer with a sparse one, and keeps that if `keep` succeeds with its needs. Otherwise the handle
    /// is of a plain buffer again, unless the outer result is an error.
    pub unsafe fn try_sparse<T>(
        &self,
        raw: &ash::Device,
        handle: vk::Buffer,
        flags: vk::BufferCreateFlags,
        keep: impl FnOnce(vk::MemoryRequirements) -> Option<T>,
    ) -> VkResult<Option<T>> {
        // SAFETY: nothing refers to an unbound buffer.
        unsafe {
            self.unmake(raw, handle);
            if let Ok(sparse) = self.make(raw, flags) {
                if let Some(kept) =
                    (sparse == handle).then(|| keep(raw.get_buffer_memory_requirements(handle))).flatten()
                {
                    return Ok(Some(kept));
                }
                self.unmake(raw, sparse);
            }
            let plain = self.make(raw, vk::BufferCreateFlags::empty())?;
            if plain == handle {
                return Ok(None);
            }
            self.unmake(raw, plain);
            Err(vk::Result::ERROR_OUT_OF_HOST_MEMORY)
        }
    }
}

/// What sparse buffers need on a device.
#[derive(Clone, Copy)]
pub struct Sparse {
    pub flags: vk::BufferCreateFlags,
    pub page: u64,
    pub types: u32,
}

/// None if buffers cannot become sparse.
pub unsafe fn probe(raw: &ash::Device, flags: vk::BufferCreateFlags) -> Option<Sparse> {
    let info = vk::BufferCreateInfo::default().size(1 << 20).usage(vk::BufferUsageFlags::STORAGE_BUFFER);
    // SAFETY: the buffer is ours, and the flags' features are on.
    unsafe {
        let buffer = Buffer::describe(&info).filter(|_| !flags.is_empty())?;
        let handle = buffer.make(raw, vk::BufferCreateFlags::empty()).ok()?;
        // A handle outside the cell could be the same by chance.
        let block = (*buffer.cell).block;
        let is_inside = (handle.as_raw() as usize).wrapping_sub(block.addr()) < libc::malloc_usable_size(block);
        let needs = if is_inside { buffer.try_sparse(raw, handle, flags, Some).ok()? } else { None };
        buffer.unmake(raw, handle);
        needs.map(|needs| Sparse { flags, page: needs.alignment, types: needs.memory_type_bits })
    }
}

pub unsafe extern "system" fn create(
    handle: vk::Device,
    info: *const vk::BufferCreateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::Buffer,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let Some(buffer) = device.mover.sparse.and_then(|_| Buffer::describe(&*info)) else {
            return (device.raw().fp_v1_0().create_buffer)(handle, info, allocator, out);
        };
        let made = buffer.make(device.raw(), vk::BufferCreateFlags::empty());
        made.inspect(|&made| drop(lock(&device.buffers).insert(made, buffer)))
            .map(|made| *out = made)
            .err()
            .unwrap_or_default()
    }
}

pub unsafe extern "system" fn set_private_data(
    handle: vk::Device,
    kind: vk::ObjectType,
    object: u64,
    slot: vk::PrivateDataSlot,
    data: u64,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        if kind == vk::ObjectType::BUFFER {
            lock(&device.buffers).entry(vk::Buffer::from_raw(object)).and_modify(|it| it.has_private_data = true);
        }
        (device.raw().fp_v1_3().set_private_data)(handle, kind, object, slot, data)
    }
}

pub unsafe extern "system" fn destroy(
    handle: vk::Device,
    buffer: vk::Buffer,
    allocator: *const vk::AllocationCallbacks,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let own = lock(&device.buffers).remove(&buffer);
        if let Some(allocation) = own.as_ref().and_then(|own| own.allocation) {
            device.program.lock().forget_view(allocation, buffer.as_raw());
        }
        device.destroy_resource(buffer.as_raw(), || match own {
            Some(own) => own.unmake(device.raw(), buffer),
            None => device.raw().destroy_buffer(buffer, allocator.as_ref()),
        });
    }
}
