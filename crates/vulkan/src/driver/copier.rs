//! Copies between slabs on the transfer queue, beside the kernels.

use std::sync::Arc;

use ash::vk;
use outcore_ops::{Error, Move, waves};

use super::commands::Commands;
use super::submissions::copy_submissions;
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
        copy_submissions(moves).iter().try_fold(0, |_, moves| self.submit(slabs, moves, order, after))
    }

    fn submit(&mut self, slabs: &Slabs, moves: &[Move], order: CopyOrder, after: Option<u64>) -> Result<u64, Error> {
        let stage = vk::PipelineStageFlags::TRANSFER;
        let write = vk::AccessFlags::TRANSFER_WRITE;
        let uses = write | vk::AccessFlags::TRANSFER_READ;
        let barrier = [vk::MemoryBarrier::default().src_access_mask(write).dst_access_mask(uses)];
        let waves = if order == CopyOrder::Sequential { waves(moves) } else { vec![moves.to_vec()] };
        let index = self.0.record(|device, buffer| {
            for (index, wave) in waves.iter().enumerate() {
                if index > 0 {
                    // SAFETY: the buffer is recording.
                    unsafe {
                        device.cmd_pipeline_barrier(buffer, stage, stage, Default::default(), &barrier, &[], &[])
                    };
                }
                for alike in wave.chunk_by(|a, b| (a.from.slab, a.to.slab) == (b.from.slab, b.to.slab)) {
                    let source = slabs.get(alike[0].from);
                    let target = slabs.get(alike[0].to);
                    let region = |&Move { from, to, bytes }: &Move| {
                        assert!(from.offset + bytes <= source.bytes && to.offset + bytes <= target.bytes);
                        vk::BufferCopy {
                            src_offset: from.offset as u64,
                            dst_offset: to.offset as u64,
                            size: bytes as u64,
                        }
                    };
                    let regions: Vec<_> = alike.iter().map(region).collect();
                    // SAFETY: the buffer is recording, and the regions are inside both slabs.
                    unsafe { device.cmd_copy_buffer(buffer, source.raw, target.raw, &regions) };
                }
            }
        })?;
        // SAFETY: the buffer is new, and a slab waits for the device before it is freed.
        unsafe { self.0.submit(index, after) }
    }
}
