//! What buffers and images need of memory, and their binding to it.

use std::ptr;
use std::time::Duration;

use ash::vk::{self, Handle};
use outcore_residency::{Error, Result, Tier, View, note};
use outcore_system::Bytes;

use super::device::Device;
use super::memory::{Layout, Resource, WANTS_WHOLE};
use super::{chain, failure, status};
use crate::process::lock;

/// After this, a buffer is bound plainly.
const BIND_PATIENCE: Duration = Duration::from_secs(5);
/// The only error that all the commands for binding may give.
pub const UNBOUND: vk::Result = vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;

/// A large resource starts on a page, where a sparse buffer must and a joined chunk can. A small one lies within a page, so
/// that it pins one chunk. A program that keeps to the driver's own alignment gets memory that stays where it is.
fn align(device: &Device, needs: &mut vk::MemoryRequirements) {
    if let Some(sparse) = device.mover.sparse {
        needs.alignment = needs.alignment.max(needs.size.min(sparse.page).next_power_of_two());
    }
}

fn show_buffer_needs(device: &Device, may_be_sparse: bool, needs: &mut vk::MemoryRequirements) {
    align(device, needs);
    // Some drivers keep a type of VRAM for certain uses, as AMD's does for buffers of descriptors.
    let suits_chunks = device.mover.chunk_type(Tier::Vram).is_none_or(|kind| needs.memory_type_bits >> kind & 1 == 1);
    let stays = device.mover.sparse.is_some() && !(may_be_sparse && suits_chunks);
    WANTS_WHOLE.set(stays.then_some(needs.memory_type_bits));
}

fn show_image_needs(device: &Device, needs: &mut vk::MemoryRequirements) {
    align(device, needs);
    WANTS_WHOLE.set(Some(needs.memory_type_bits));
}

pub unsafe extern "system" fn buffer_needs(handle: vk::Device, buffer: vk::Buffer, out: *mut vk::MemoryRequirements) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        *out = device.raw().get_buffer_memory_requirements(buffer);
        show_buffer_needs(&device, lock(&device.buffers).contains_key(&buffer), &mut *out);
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
        show_buffer_needs(
            &device,
            lock(&device.buffers).contains_key(&(*info).buffer),
            &mut (*out).memory_requirements,
        );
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
        show_buffer_needs(&device, (*(*info).p_create_info).flags.is_empty(), &mut (*out).memory_requirements);
    }
}

pub unsafe extern "system" fn image_needs(handle: vk::Device, image: vk::Image, out: *mut vk::MemoryRequirements) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        *out = device.raw().get_image_memory_requirements(image);
        show_image_needs(&device, &mut *out);
    }
}

pub unsafe extern "system" fn image_needs2(
    handle: vk::Device,
    info: *const vk::ImageMemoryRequirementsInfo2,
    out: *mut vk::MemoryRequirements2,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.raw().get_image_memory_requirements2(&*info, &mut *out);
        show_image_needs(&device, &mut (*out).memory_requirements);
    }
}

pub unsafe extern "system" fn planned_image_needs(
    handle: vk::Device,
    info: *const vk::DeviceImageMemoryRequirements,
    out: *mut vk::MemoryRequirements2,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.raw().get_device_image_memory_requirements(&*info, &mut *out);
        show_image_needs(&device, &mut (*out).memory_requirements);
    }
}

impl Device {
    /// Turns the program's memory and offset into real ones, for a resource that is not a view of chunks.
    pub fn settle(
        &self,
        handle: &mut vk::DeviceMemory,
        offset: &mut u64,
        describe: impl FnOnce() -> Resource,
    ) -> Result<()> {
        if lock(&self.memories).get(handle).is_none_or(|memory| memory.is_as_asked()) {
            return Ok(());
        }
        let asked = *handle;
        let resource = describe();
        let mut residency = self.program.awake()?;
        let mut memories = lock(&self.memories);
        let memory = memories.get_mut(handle).expect("it is not freed while it is being bound");
        (*handle, *offset) = memory.settle(self, &mut residency, resource, *offset).map_err(|error| {
            note(format_args!(
                "cannot bind an image or a buffer so that it shares its bytes with those it overlaps: {error}"
            ));
            Error::NoRoom(Bytes(resource.needs.size))
        })?;
        lock(&self.claimants).entry(resource.handle).or_default().insert(asked);
        Ok(())
    }

    /// Gives back what the resource has kept. No new one with its handle can be bound before that.
    pub fn destroy_resource(&self, resource: u64, destroy: impl FnOnce()) {
        let Some(claimed) = lock(&self.claimants).remove(&resource) else { return destroy() };
        let mut residency = self.program.lock();
        let mut memories = lock(&self.memories);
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
        let mut residency = self.program.awake()?;
        let mut buffers = lock(&self.buffers);
        let is_on_a_page = info.memory_offset.is_multiple_of(sparse.page);
        let Some(buffer) = buffers.get_mut(&info.buffer).filter(|it| is_on_a_page && !it.has_private_data) else {
            return Ok(false);
        };
        let target = info.buffer.as_raw();
        let offset = Bytes(info.memory_offset);
        let mut failed = Ok(false);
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
            self.settle(&mut info.memory, &mut info.memory_offset, || {
                let needs = self.raw().get_buffer_memory_requirements(info.buffer);
                let is_small_buffer = self.mover.sparse.is_some_and(|sparse| needs.size <= sparse.page);
                Resource { handle: info.buffer.as_raw(), layout: Layout::Linear, needs, is_small_buffer }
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
            let query = vk::ImageMemoryRequirementsInfo2::default().image(info.image);
            let mut needs = Default::default();
            let query = if plane.is_some() { query.push_next(&mut of_plane) } else { query };
            self.raw().get_image_memory_requirements2(&query, &mut needs);
            needs.memory_requirements
        };
        self.settle(&mut info.memory, &mut info.memory_offset, || Resource {
            handle: info.image.as_raw(),
            layout: self.layout_of(info.image),
            needs: needs(),
            is_small_buffer: false,
        })?;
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
    let mut left = Vec::new();
    let mut overall = vk::Result::SUCCESS;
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
        let device = Device::of(handle);
        let infos = chain::array(infos, count);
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
        let device = Device::of(handle);
        let infos = chain::array(infos, count);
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
        let device = Device::of(handle);
        let mut known = 0;
        let ask = device.video.get_video_session_memory_requirements_khr;
        let _counted = ask(handle, session, &mut known, ptr::null_mut());
        let mut all = vec![vk::VideoSessionMemoryRequirementsKHR::default(); known as usize];
        let _listed = ask(handle, session, &mut known, all.as_mut_ptr());
        let prepare = |mut info: vk::BindVideoSessionMemoryInfoKHR<'static>| {
            let needs = all.iter().find(|it| it.memory_bind_index == info.memory_bind_index);
            let needs = needs.ok_or(Error::Driver { call: "vkBindVideoSessionMemoryKHR", code: UNBOUND.as_raw() })?;
            let resource = || Resource {
                handle: session.as_raw(),
                layout: Layout::Private,
                needs: needs.memory_requirements,
                is_small_buffer: false,
            };
            device.settle(&mut info.memory, &mut info.memory_offset, resource).map(|()| Some(info))
        };
        let bind = |left: &[_]| {
            (device.video.bind_video_session_memory_khr)(handle, session, left.len() as u32, left.as_ptr()).result()
        };
        bind_all(chain::array(infos.cast(), count), |it| it.p_next, prepare, bind)
    }
}

pub unsafe extern "system" fn destroy_video(
    handle: vk::Device,
    session: vk::VideoSessionKHR,
    allocator: *const vk::AllocationCallbacks,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        device.destroy_resource(session.as_raw(), || {
            (device.video.destroy_video_session_khr)(handle, session, allocator)
        });
    }
}
