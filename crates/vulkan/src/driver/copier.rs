//! Copies between slabs on the transfer queue, beside the kernels.

use std::sync::Arc;

use ash::vk;
use outcore_ops::{Error, Move};

use super::commands::Commands;
use super::{Device, QueueKind, Slabs};

pub struct Copier(Commands);

/// Whether each copy must see the result of those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyOrder {
    Sequential,
    Any,
}

impl Copier {
    pub fn new(device: &Arc<Device>) -> Result<Self, Error> {
        Commands::new(device, QueueKind::Transfer).map(Self)
    }

    /// Waits for all copies that have been started.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.0.clear()
    }

    /// Starts copies, once the kernels' timeline is `after` a value.
    /// Returns the transfer timeline's value for their end. The slabs wait for it before they are freed.
    pub fn start(&mut self, slabs: &Slabs, moves: &[Move], order: CopyOrder, after: Option<u64>) -> Result<u64, Error> {
        let stage = vk::PipelineStageFlags::TRANSFER;
        let write = vk::AccessFlags::TRANSFER_WRITE;
        let uses = write | vk::AccessFlags::TRANSFER_READ;
        let barrier = [vk::MemoryBarrier::default().src_access_mask(write).dst_access_mask(uses)];
        let index = self.0.record(|device, buffer| {
            for &Move { from, to, bytes } in moves {
                let source = slabs.get(from);
                let target = slabs.get(to);
                assert!(from.offset + bytes <= source.bytes && to.offset + bytes <= target.bytes);
                let region =
                    vk::BufferCopy { src_offset: from.offset as u64, dst_offset: to.offset as u64, size: bytes as u64 };
                // SAFETY: the buffer is recording, and the region is inside both slabs.
                unsafe {
                    device.cmd_copy_buffer(buffer, source.raw, target.raw, &[region]);
                    if order == CopyOrder::Sequential {
                        device.cmd_pipeline_barrier(buffer, stage, stage, Default::default(), &barrier, &[], &[]);
                    }
                }
            }
        })?;
        // SAFETY: the buffer is new, and a slab waits for the device before it is freed.
        unsafe { self.0.submit(index, after) }
    }
}
