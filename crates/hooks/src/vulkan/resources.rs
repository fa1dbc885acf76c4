//! What buffers and images need of memory, and their binding to it.

use std::ptr;
use std::time::Duration;

use ash::vk::{self, Handle};
use outcore_system::Bytes;
use outcore_wrap::{Error, Result, Tier, View};

use super::device::Device;
use super::memory::WANTS_WHOLE;
use super::{chain, failure, queues, status};
use crate::process::lock;

/// After this, a buffer is bound plainly.
const BIND_PATIENCE: Duration = Duration::from_secs(5);
/// The only error that all the commands for binding may give.
const UNBOUND: vk::Result = vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;

/// A large buffer starts on a page, as a sparse one must, and a small one lies within a page, so that it pins one chunk.
/// A program that keeps to the driver's own alignment still works, with memory that stays where it is.
fn align(device: &Device, may_be_sparse: bool, needs: &mut vk::MemoryRequirements) {
    if let Some(sparse) = device.mover.sparse {
        needs.alignment = needs.alignment.max(needs.size.min(sparse.page).next_power_of_two());
    }
    let stays = device.mover.sparse.is_some() && !may_be_sparse;
    WANTS_WHOLE.set(stays.then_some(needs.memory_type_bits));
}

pub unsafe extern "system" fn buffer_needs(handle: vk::Device, buffer: vk::Buffer, out: *mut vk::MemoryRequirements) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        *out = device.raw().get_buffer_memory_requirements(buffer);
        align(&device, lock(&device.buffers).contains_key(&buffer), &mut *out);
    }
}

pub unsafe extern "system" fn buffer_needs2(
    handle: vk::Device,
    info: *const vk::BufferMemoryRequirementsInfo2,
    out: *mut vk::MemoryRequirements2,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.raw().get_buffer_memory_requirements2(&*info, &mut *out);
        align(&device, lock(&device.buffers).contains_key(&(*info).buffer), &mut (*out).memory_requirements);
    }
}

pub unsafe extern "system" fn planned_buffer_needs(
    handle: vk::Device,
    info: *const vk::DeviceBufferMemoryRequirements,
    out: *mut vk::MemoryRequirements2,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.raw().get_device_buffer_memory_requirements(&*info, &mut *out);
        align(&device, (*(*info).p_create_info).flags.is_empty(), &mut (*out).memory_requirements);
    }
}

pub unsafe extern "system" fn image_needs(handle: vk::Device, image: vk::Image, out: *mut vk::MemoryRequirements) {
    // SAFETY: see the layer's module.
    unsafe {
        *out = Device::of(handle).raw().get_image_memory_requirements(image);
        WANTS_WHOLE.set(Some((*out).memory_type_bits));
    }
}

pub unsafe extern "system" fn image_needs2(
    handle: vk::Device,
    info: *const vk::ImageMemoryRequirementsInfo2,
    out: *mut vk::MemoryRequirements2,
) {
    // SAFETY: see the layer's module.
    unsafe {
        Device::of(handle).raw().get_image_memory_requirements2(&*info, &mut *out);
        WANTS_WHOLE.set(Some((*out).memory_requirements.memory_type_bits));
    }
}

pub unsafe extern "system" fn destroy_image(
    handle: vk::Device,
    image: vk::Image,
    allocator: *const vk::AllocationCallbacks,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.destroy_resource(image.as_raw(), || device.raw().destroy_image(image, allocator.as_ref()));
    }
}

impl Device {
    /// Turns the program's memory and offset into real ones, for a resource that is not sparse.
    fn settle(
        &self,
        resource: u64,
        handle: &mut vk::DeviceMemory,
        offset: &mut u64,
        needs: impl FnOnce() -> vk::MemoryRequirements,
    ) -> Result<()> {
        if lock(&self.memories).get(handle).is_none_or(|memory| memory.is_as_asked()) {
            return Ok(());
        }
        let (mut residency, mut memories) = (self.program.awake()?, lock(&self.memories));
        let memory = memories.get_mut(handle).expect("it is not freed while it is being bound");
        let asked = *handle;
        (*handle, *offset) = memory.settle(self, &mut residency, resource, *offset, needs())?;
        lock(&self.claimants).entry(resource).or_default().push(asked);
        Ok(())
    }

    /// Gives back what the resource has kept. No new one with its handle can be bound before that.
    pub fn destroy_resource(&self, resource: u64, destroy: impl FnOnce()) {
        let Some(claimed) = lock(&self.claimants).remove(&resource) else { return destroy() };
        let (mut residency, mut memories) = (self.program.lock(), lock(&self.memories));
        destroy();
        for handle in claimed {
            memories.get_mut(&handle).into_iter().for_each(|memory| memory.forget(self, &mut residency, resource));
        }
    }

    /// Makes a buffer a view of chunks, if it can be one.
    unsafe fn bind_to_chunks(&self, info: &vk::BindBufferMemoryInfo) -> Result<bool> {
        let chunks = lock(&self.memories).get(&info.memory).and_then(|memory| memory.chunks);
        let Some((chunks, sparse)) =
            chunks.zip(self.mover.sparse).filter(|_| self.mover.queues.can_bind(self.raw(), BIND_PATIENCE))
        else {
            return Ok(false);
        };
        let (mut residency, mut buffers) = (self.program.awake()?, lock(&self.buffers));
        let Some(buffer) = buffers.get_mut(&info.buffer).filter(|_| info.memory_offset.is_multiple_of(sparse.page))
        else {
            return Ok(false);
        };
        let (target, offset, mut failed) = (info.buffer.as_raw(), Bytes(info.memory_offset), Ok(false));
        let keep = |needs: vk::MemoryRequirements| {
            let types = [Tier::Vram, Tier::Ram].into_iter().filter_map(|tier| self.mover.chunk_type(tier));
            let suits = types.into_iter().all(|kind| needs.memory_type_bits >> kind & 1 == 1)
                && needs.alignment == sparse.page
                && offset + Bytes(needs.size) <= residency.size(chunks);
            let view = suits.then_some(View { target, offset, size: Bytes(needs.size), access: 0 })?;
            residency.add_view(chunks, view).map_err(|error| failed = Err(error)).ok()
        };
        // SAFETY: the caller's buffer is not yet bound.
        let kept = unsafe { buffer.try_sparse(self.raw(), info.buffer, sparse.flags, keep) };
        buffer.allocation = kept.map_err(failure("vkCreateBuffer", Bytes::ZERO))?.map(|()| chunks);
        if buffer.allocation.is_some() { Ok(true) } else { failed }
    }

    /// Returns what is left for the driver to bind.
    unsafe fn prepare_buffer<'a>(
        &self,
        mut info: vk::BindBufferMemoryInfo<'a>,
    ) -> Result<Option<vk::BindBufferMemoryInfo<'a>>> {
        // SAFETY: the caller's info is valid.
        unsafe {
            if self.bind_to_chunks(&info)? {
                return Ok(None);
            }
            self.settle(info.buffer.as_raw(), &mut info.memory, &mut info.memory_offset, || {
                self.raw().get_buffer_memory_requirements(info.buffer)
            })?;
        }
        Ok(Some(info))
    }

    unsafe fn prepare_image<'a>(
        &self,
        mut info: vk::BindImageMemoryInfo<'a>,
    ) -> Result<Option<vk::BindImageMemoryInfo<'a>>> {
        // SAFETY: the caller's info is valid.
        let needs = || unsafe {
            let plane = chain::find::<vk::BindImagePlaneMemoryInfo>(info.p_next).map(|it| it.plane_aspect);
            let mut of_plane = vk::ImagePlaneMemoryRequirementsInfo::default().plane_aspect(plane.unwrap_or_default());
            let (query, mut needs) =
                (vk::ImageMemoryRequirementsInfo2::default().image(info.image), Default::default());
            let query = if plane.is_some() { query.push_next(&mut of_plane) } else { query };
            self.raw().get_image_memory_requirements2(&query, &mut needs);
            needs.memory_requirements
        };
        self.settle(info.image.as_raw(), &mut info.memory, &mut info.memory_offset, needs)?;
        Ok(Some(info))
    }
}

/// Binds what `prepare` leaves of each info, in one call, since an image's planes must come together.
unsafe fn bind_all<T: Copy>(
    infos: &[T],
    next: impl Fn(&T) -> *const std::ffi::c_void,
    prepare: impl Fn(T) -> Result<Option<T>>,
    bind: impl FnOnce(&[T]) -> ash::prelude::VkResult<()>,
) -> vk::Result {
    let (mut left, mut overall) = (Vec::new(), vk::Result::SUCCESS);
    for info in infos {
        let result = status(prepare(*info).map(|rest| left.extend(rest)), UNBOUND);
        overall = if result == vk::Result::SUCCESS { overall } else { result };
        // SAFETY: the caller's chain is valid, and this structure points to a result for the command to write.
        unsafe { chain::find::<vk::BindMemoryStatusKHR>(next(info)).into_iter().for_each(|it| *it.p_result = result) };
    }
    if left.is_empty() { overall } else { bind(&left).err().unwrap_or(overall) }
}

pub unsafe extern "system" fn bind_buffers(
    handle: vk::Device,
    count: u32,
    infos: *const vk::BindBufferMemoryInfo,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let (device, infos) = (Device::of(handle), chain::array(infos, count));
        bind_all(infos, |it| it.p_next, |it| device.prepare_buffer(it), |left| device.raw().bind_buffer_memory2(left))
    }
}

pub unsafe extern "system" fn bind_images(
    handle: vk::Device,
    count: u32,
    infos: *const vk::BindImageMemoryInfo,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let (device, infos) = (Device::of(handle), chain::array(infos, count));
        bind_all(infos, |it| it.p_next, |it| device.prepare_image(it), |left| device.raw().bind_image_memory2(left))
    }
}

pub unsafe extern "system" fn bind_buffer(
    handle: vk::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    offset: u64,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        bind_buffers(
            handle,
            1,
            &vk::BindBufferMemoryInfo::default().buffer(buffer).memory(memory).memory_offset(offset),
        )
    }
}

pub unsafe extern "system" fn bind_image(
    handle: vk::Device,
    image: vk::Image,
    memory: vk::DeviceMemory,
    offset: u64,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        bind_images(handle, 1, &vk::BindImageMemoryInfo::default().image(image).memory(memory).memory_offset(offset))
    }
}

pub unsafe extern "system" fn bind_video(
    handle: vk::Device,
    session: vk::VideoSessionKHR,
    count: u32,
    infos: *const vk::BindVideoSessionMemoryInfoKHR,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let (device, mut known) = (Device::of(handle), 0);
        let ask = device.video.get_video_session_memory_requirements_khr;
        let _counted = ask(handle, session, &mut known, ptr::null_mut());
        let mut all = vec![vk::VideoSessionMemoryRequirementsKHR::default(); known as usize];
        let _listed = ask(handle, session, &mut known, all.as_mut_ptr());
        let prepare = |mut info: vk::BindVideoSessionMemoryInfoKHR<'static>| {
            let needs = all.iter().find(|it| it.memory_bind_index == info.memory_bind_index);
            let needs = needs.ok_or(Error::Driver { call: "vkBindVideoSessionMemoryKHR", code: UNBOUND.as_raw() })?;
            device
                .settle(session.as_raw(), &mut info.memory, &mut info.memory_offset, || needs.memory_requirements)
                .map(|()| Some(info))
        };
        let bind = |left: &[_]| {
            (device.video.bind_video_session_memory_khr)(handle, session, left.len() as u32, left.as_ptr()).result()
        };
        bind_all(chain::array(infos.cast(), count), |it| it.p_next, prepare, bind)
    }
}

/// A copy of one of the program's own sparse binds, with real memory. The vectors own what the infos point to.
#[derive(Default)]
struct SparseBind {
    buffers: Vec<vk::SparseBufferMemoryBindInfo<'static>>,
    opaque: Vec<vk::SparseImageOpaqueMemoryBindInfo<'static>>,
    images: Vec<vk::SparseImageMemoryBindInfo<'static>>,
    ranges: Vec<Vec<vk::SparseMemoryBind>>,
    tiles: Vec<Vec<vk::SparseImageMemoryBind>>,
}

impl SparseBind {
    unsafe fn settled(device: &Device, info: &vk::BindSparseInfo<'static>) -> Result<Self> {
        let (mut copy, raw) = (Self::default(), device.raw());
        // SAFETY: the caller's info is valid.
        unsafe {
            let mut ranges = |resource, first, count, needs: vk::MemoryRequirements| {
                let mut binds: Vec<vk::SparseMemoryBind> = chain::array(first, count).to_vec();
                binds.iter_mut().try_for_each(|it| {
                    device.settle(resource, &mut it.memory, &mut it.memory_offset, || needs.size(it.size))
                })?;
                let p_binds = binds.as_ptr();
                copy.ranges.push(binds);
                Ok::<_, Error>(p_binds)
            };
            for it in chain::array(info.p_buffer_binds, info.buffer_bind_count) {
                let p_binds = ranges(
                    it.buffer.as_raw(),
                    it.p_binds,
                    it.bind_count,
                    raw.get_buffer_memory_requirements(it.buffer),
                )?;
                copy.buffers.push(vk::SparseBufferMemoryBindInfo { p_binds, ..*it });
            }
            for it in chain::array(info.p_image_opaque_binds, info.image_opaque_bind_count) {
                let p_binds =
                    ranges(it.image.as_raw(), it.p_binds, it.bind_count, raw.get_image_memory_requirements(it.image))?;
                copy.opaque.push(vk::SparseImageOpaqueMemoryBindInfo { p_binds, ..*it });
            }
            for it in chain::array(info.p_image_binds, info.image_bind_count) {
                let (needs, shapes) =
                    (raw.get_image_memory_requirements(it.image), raw.get_image_sparse_memory_requirements(it.image));
                let mut binds = chain::array(it.p_binds, it.bind_count).to_vec();
                for bind in &mut binds {
                    let shape = shapes
                        .iter()
                        .map(|it| it.format_properties)
                        .find(|it| it.aspect_mask.intersects(bind.subresource.aspect_mask));
                    let sides = |it: vk::Extent3D| [it.width, it.height, it.depth].map(|side| u64::from(side.max(1)));
                    let tile = sides(shape.unwrap_or_default().image_granularity);
                    let tiles: u64 =
                        sides(bind.extent).into_iter().zip(tile).map(|(side, tile)| side.div_ceil(tile)).product();
                    device.settle(it.image.as_raw(), &mut bind.memory, &mut bind.memory_offset, || {
                        needs.size(tiles * needs.alignment)
                    })?;
                }
                copy.images.push(vk::SparseImageMemoryBindInfo { p_binds: binds.as_ptr(), ..*it });
                copy.tiles.push(binds);
            }
        }
        Ok(copy)
    }
}

pub unsafe extern "system" fn bind_sparse(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::BindSparseInfo,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let (device, infos) = (Device::of(queue), chain::array(infos.cast(), count));
        let copies = match infos.iter().map(|info| SparseBind::settled(&device, info)).collect::<Result<Vec<_>>>() {
            Ok(copies) => copies,
            Err(error) => return status(Err(error), UNBOUND),
        };
        let infos = infos.iter().zip(&copies);
        let infos: Vec<_> = infos
            .map(|(info, it)| info.buffer_binds(&it.buffers).image_opaque_binds(&it.opaque).image_binds(&it.images))
            .collect();
        queues::work(queue, |device| device.raw().queue_bind_sparse(queue, &infos, fence).err().unwrap_or_default())
    }
}
