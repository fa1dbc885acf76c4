//! The program's own sparse binds, each of which pins its bytes as a resource does.

use ash::vk::{self, Handle};
use outcore_residency::{Error, Result};

use super::device::Device;
use super::memory::{Layout, Resource};
use super::resources::UNBOUND;
use super::{chain, queues, status};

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
        let mut copy = Self::default();
        let raw = device.raw();
        // SAFETY: the caller's info is valid.
        unsafe {
            let mut ranges = |handle, layout, first, count, needs: vk::MemoryRequirements| {
                let mut binds: Vec<vk::SparseMemoryBind> = chain::array(first, count).to_vec();
                binds.iter_mut().try_for_each(|it| {
                    let resource = || Resource { handle, layout, needs: needs.size(it.size), is_small_buffer: false };
                    device.settle(&mut it.memory, &mut it.memory_offset, resource)
                })?;
                let p_binds = binds.as_ptr();
                copy.ranges.push(binds);
                Ok::<_, Error>(p_binds)
            };
            for it in chain::array(info.p_buffer_binds, info.buffer_bind_count) {
                let p_binds = ranges(
                    it.buffer.as_raw(),
                    Layout::Linear,
                    it.p_binds,
                    it.bind_count,
                    raw.get_buffer_memory_requirements(it.buffer),
                )?;
                copy.buffers.push(vk::SparseBufferMemoryBindInfo { p_binds, ..*it });
            }
            for it in chain::array(info.p_image_opaque_binds, info.image_opaque_bind_count) {
                let p_binds = ranges(
                    it.image.as_raw(),
                    device.layout_of(it.image),
                    it.p_binds,
                    it.bind_count,
                    raw.get_image_memory_requirements(it.image),
                )?;
                copy.opaque.push(vk::SparseImageOpaqueMemoryBindInfo { p_binds, ..*it });
            }
            for it in chain::array(info.p_image_binds, info.image_bind_count) {
                let needs = raw.get_image_memory_requirements(it.image);
                let shapes = raw.get_image_sparse_memory_requirements(it.image);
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
                    device.settle(&mut bind.memory, &mut bind.memory_offset, || Resource {
                        handle: it.image.as_raw(),
                        layout: device.layout_of(it.image),
                        needs: needs.size(tiles * needs.alignment),
                        is_small_buffer: false,
                    })?;
                }
                copy.images.push(vk::SparseImageMemoryBindInfo { p_binds: binds.as_ptr(), ..*it });
                copy.tiles.push(binds);
            }
        }
        Ok(copy)
    }
}

pub unsafe extern "system" fn bind(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::BindSparseInfo,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(queue);
        let infos = chain::array(infos.cast(), count);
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
