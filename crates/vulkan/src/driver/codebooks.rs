//! The codebooks of the quantized types. They are the one buffer that kernels reach through a descriptor set, since
//! their arguments have no room for one more address.

use std::sync::Arc;

use ash::vk;
use outcore_ops::{Error, Tier};

use super::{Buffer, Device, Staging};
use crate::dispatch::codebooks::all_words;

pub(super) struct Codebooks {
    device: Arc<Device>,
    buffer: Buffer,
    pool: vk::DescriptorPool,
    pub layout: vk::DescriptorSetLayout,
    pub set: vk::DescriptorSet,
}

impl Codebooks {
    pub fn new(device: &Arc<Device>, staging: &Staging) -> Result<Self, Error> {
        let words = all_words();
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        // A card that is full still runs, from RAM.
        let buffer =
            Buffer::new(device, Tier::Vram, bytes.len()).or_else(|_| Buffer::new(device, Tier::Ram, bytes.len()))?;
        staging.upload(&buffer, 0, bytes)?;
        let (pool, layout, set) = Default::default();
        let mut codebooks = Self { device: device.clone(), buffer, pool, layout, set };
        codebooks.describe().map_err(device.failed("make a descriptor set"))?;
        Ok(codebooks)
    }

    fn describe(&mut self) -> Result<(), vk::Result> {
        let device = &self.device.raw;
        let kind = vk::DescriptorType::STORAGE_BUFFER;
        let binding = vk::DescriptorSetLayoutBinding::default().descriptor_type(kind).descriptor_count(1);
        let bindings = [binding.stage_flags(vk::ShaderStageFlags::COMPUTE)];
        let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: 1 }];
        let buffers = [vk::DescriptorBufferInfo { buffer: self.buffer.raw, offset: 0, range: vk::WHOLE_SIZE }];
        // SAFETY: the pool has room for the one set, and the buffer is for storage and outlives it.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            self.layout = device.create_descriptor_set_layout(&info, None)?;
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            self.pool = device.create_descriptor_pool(&info, None)?;
            let layouts = [self.layout];
            let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.pool).set_layouts(&layouts);
            self.set = device.allocate_descriptor_sets(&info)?[0];
            let write = vk::WriteDescriptorSet::default().dst_set(self.set).descriptor_type(kind).buffer_info(&buffers);
            device.update_descriptor_sets(&[write], &[]);
        }
        Ok(())
    }
}

impl Drop for Codebooks {
    fn drop(&mut self) {
        // SAFETY: no work is pending, and destroying null handles is allowed.
        unsafe {
            self.device.raw.destroy_descriptor_pool(self.pool, None);
            self.device.raw.destroy_descriptor_set_layout(self.layout, None);
        }
    }
}
