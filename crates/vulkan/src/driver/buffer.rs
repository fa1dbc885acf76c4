//! An allocation in VRAM or in pinned RAM, which kernels can address, or in pageable RAM.

use std::sync::Arc;
use std::thread;

use ash::vk;
use memmap2::{MmapMut, MmapRaw};
use outcore_ops::{Error, MemoryId, Tier};

use super::Device;
use crate::description::memory_type;

const HOST_ALLOCATION: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

pub struct Buffer {
    device: Arc<Device>,
    /// These three are null in pageable RAM, of which the driver knows nothing.
    pub(super) raw: vk::Buffer,
    memory: vk::DeviceMemory,
    pub address: u64,
    pub bytes: usize,
    /// Null in VRAM, which is never mapped, even where it could be.
    host: *mut u8,
    /// Our own pages, if the memory is an import of them or is pageable.
    pages: Option<MmapRaw>,
}

// SAFETY: the handles and the mapping belong to no thread.
unsafe impl Send for Buffer {}
// SAFETY: through a shared reference there are only `span` and `write`, whose callers keep their ranges apart.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(device: &Arc<Device>, tier: Tier, bytes: usize) -> Result<Self, Error> {
        let import = device.import.as_ref().filter(|_| tier == Tier::Ram);
        let pages = import.and_then(|(_, alignment)| huge_pages(bytes.next_multiple_of(*alignment), *alignment));
        // A driver may refuse to import what it would allocate.
        let imported = pages.and_then(|pages| Self::make(device, tier, bytes, Some(pages)).ok());
        let refused = |result| match device.failed("allocate memory")(result) {
            Error::DriverFull(_) => Error::OutOfMemory { memory: device.memories().of(tier), bytes },
            error => error,
        };
        imported.map_or_else(|| Self::make(device, tier, bytes, None), Ok).map_err(refused)
    }

    pub fn pageable(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        let mut pages =
            MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { memory: MemoryId::Pageable, bytes })?;
        outcore_system::prefer_huge_pages(&mut pages);
        Ok(Self {
            device: device.clone(),
            raw: vk::Buffer::null(),
            memory: vk::DeviceMemory::null(),
            address: 0,
            bytes,
            host: pages.as_mut_ptr(),
            pages: Some(pages.into()),
        })
    }

    pub fn is_pageable(&self) -> bool {
        self.raw == vk::Buffer::null()
    }

    fn make(device: &Arc<Device>, tier: Tier, bytes: usize, pages: Option<MmapRaw>) -> Result<Self, vk::Result> {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_ALLOCATION);
        let info = vk::BufferCreateInfo::default().size(bytes.max(1) as u64).usage(usage);
        let mut families: Vec<u32> = device.queues.iter().map(|queue| queue.family).collect();
        families.dedup();
        let sharing = if families.len() > 1 { vk::SharingMode::CONCURRENT } else { vk::SharingMode::EXCLUSIVE };
        let info = info.sharing_mode(sharing).queue_family_indices(&families);
        let info = if pages.is_some() { info.push_next(&mut external) } else { info };
        // SAFETY: the buffer is new and bound once, to memory of an allowed type and at least its size. Imported
        // pages are aligned, and outlive the memory. If a call fails, `drop` frees what was made.
        unsafe {
            let raw = device.raw.create_buffer(&info, None)?;
            let (memory, host) = (vk::DeviceMemory::null(), std::ptr::null_mut());
            let mut buffer = Self { device: device.clone(), raw, memory, address: 0, bytes, host, pages };
            let vk::MemoryRequirements { size, mut memory_type_bits, .. } =
                device.raw.get_buffer_memory_requirements(raw);
            let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let mut info = vk::MemoryAllocateInfo::default().allocation_size(size).push_next(&mut flags);
            let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_ALLOCATION);
            if let (Some(pages), Some((extension, _))) = (&buffer.pages, &device.import) {
                buffer.host = pages.as_mut_ptr();
                import = import.host_pointer(buffer.host.cast());
                let mut allowed = vk::MemoryHostPointerPropertiesEXT::default();
                let query = extension.fp().get_memory_host_pointer_properties_ext;
                query(device.raw.handle(), HOST_ALLOCATION, import.p_host_pointer, &mut allowed).result()?;
                memory_type_bits &= if size <= pages.len() as u64 { allowed.memory_type_bits } else { 0 };
                info = info.allocation_size(pages.len() as u64).push_next(&mut import);
            }
            let index = memory_type(&device.description.memory_types, memory_type_bits, tier);
            let index = index.ok_or(vk::Result::ERROR_FEATURE_NOT_PRESENT)?;
            buffer.memory = device.raw.allocate_memory(&info.memory_type_index(index as u32), None)?;
            device.raw.bind_buffer_memory(raw, buffer.memory, 0)?;
            buffer.address = device.raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw));
            if tier == Tier::Ram && buffer.host.is_null() {
                buffer.host =
                    device.raw.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?.cast();
            }
            Ok(buffer)
        }
    }

    pub fn is_mapped(&self) -> bool {
        !self.host.is_null()
    }

    /// Some bytes of a buffer in RAM.
    pub(super) fn span(&self, offset: usize, bytes: usize) -> *mut [u8] {
        assert!(self.is_mapped() && offset + bytes <= self.bytes);
        std::ptr::slice_from_raw_parts_mut(self.host.wrapping_add(offset), bytes)
    }

    /// Copies into a range of a buffer in RAM, which nothing else may be using.
    pub(super) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping, and the caller has it alone.
        unsafe { &mut *self.span(offset, bytes.len()) }.copy_from_slice(bytes);
    }
}

fn huge_pages(bytes: usize, alignment: usize) -> Option<MmapRaw> {
    /// What is worth a thread, and the smallest page.
    const SHARE: usize = 32 << 20;
    const PAGE: usize = 4096;
    let mut pages = MmapMut::map_anon(bytes).ok().filter(|pages| pages.as_ptr().addr().is_multiple_of(alignment))?;
    outcore_system::prefer_huge_pages(&mut pages); // small pages only pin more slowly
    // Most of the time of pinning new pages goes on clearing them, which a driver does on one thread.
    let share = SHARE.max(bytes.div_ceil(thread::available_parallelism().map_or(1, usize::from)));
    thread::scope(|scope| {
        for share in pages.chunks_mut(share).filter(|_| bytes > SHARE) {
            let touch = || share.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
            thread::Builder::new().spawn_scoped(scope, touch).ok();
        }
    });
    Some(pages.into())
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.device.settle();
        // SAFETY: no work is pending, and null handles are allowed.
        unsafe {
            self.device.raw.destroy_buffer(self.raw, None);
            self.device.raw.free_memory(self.memory, None);
        }
    }
}
