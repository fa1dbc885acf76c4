//! Command buffers, and their submission.

use std::sync::Arc;

use ash::vk;
use outcore_ops::Error;

use super::{Device, QueueKind};

/// Command buffers for one queue. Each is a submission of its own, so that a watchdog sees progress between them.
pub(super) struct Commands {
    pub device: Arc<Device>,
    queue_kind: QueueKind,
    pool: vk::CommandPool,
    buffers: Vec<vk::CommandBuffer>,
    recorded: usize,
    /// The timeline's value after the last submission, until it has been waited for.
    pending: Option<u64>,
}

impl Commands {
    pub fn new(device: &Arc<Device>, queue_kind: QueueKind) -> Result<Self, Error> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(device.queue(queue_kind).family);
        // SAFETY: the family is the device's.
        let pool =
            unsafe { device.raw.create_command_pool(&info, None) }.map_err(device.failed("make a command pool"))?;
        Ok(Self { device: device.clone(), queue_kind, pool, buffers: Vec::new(), recorded: 0, pending: None })
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.pending.take().map_or(Ok(()), |value| self.device.wait(self.queue_kind, value))
    }

    /// Waits for the buffers, and forgets them.
    pub fn clear(&mut self) -> Result<(), Error> {
        self.finish()?;
        // SAFETY: no buffer is pending, and the pool is ours alone.
        let reset = || unsafe { self.device.raw.reset_command_pool(self.pool, Default::default()) };
        // After a failure, new buffers serve until the next try.
        if self.recorded > 0 && reset().is_ok() {
            self.recorded = 0;
        }
        Ok(())
    }

    /// Adds a buffer, and returns its index. What it writes is visible to later buffers and to the host.
    pub fn record(&mut self, fill: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<usize, Error> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let device = &self.device.raw;
        let failed = self.device.failed("record commands");
        let (stage, write, read) = match self.queue_kind {
            QueueKind::Compute => (Stage::COMPUTE_SHADER, Access::SHADER_WRITE, Access::SHADER_READ),
            QueueKind::Transfer => (Stage::TRANSFER, Access::TRANSFER_WRITE, Access::TRANSFER_READ),
        };
        let barrier =
            [vk::MemoryBarrier::default().src_access_mask(write).dst_access_mask(write | read | Access::HOST_READ)];
        // SAFETY: the buffer is in its initial state, and the pool is ours alone.
        unsafe {
            if self.recorded == self.buffers.len() {
                let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
                self.buffers.extend(device.allocate_command_buffers(&info).map_err(&failed)?);
            }
            let buffer = self.buffers[self.recorded];
            // A buffer that fails is of no use until the pool is reset.
            self.recorded += 1;
            device.begin_command_buffer(buffer, &Default::default()).map_err(&failed)?;
            fill(device, buffer);
            device.cmd_pipeline_barrier(buffer, stage, stage | Stage::HOST, Default::default(), &barrier, &[], &[]);
            device.end_command_buffer(buffer).map_err(&failed)?;
        }
        Ok(self.recorded - 1)
    }

    /// Submits a buffer to run `after` a value of the other queue's timeline. Returns the value that it signals.
    ///
    /// # Safety
    /// The buffer must not be pending, and all that it uses must stay alive until it has run.
    pub unsafe fn submit(&mut self, index: usize, after: Option<u64>) -> Result<u64, Error> {
        let other = self.device.queue(if self.queue_kind == QueueKind::Compute {
            QueueKind::Transfer
        } else {
            QueueKind::Compute
        });
        let buffer = self.buffers[..self.recorded][index];
        let after = after.map(|value| (other, value));
        // SAFETY: the buffer is recorded, and the caller vouches for the rest.
        let value = unsafe { self.device.queue(self.queue_kind).submit(&self.device.raw, buffer, after) };
        Ok(*self.pending.insert(value.map_err(self.device.failed("run a step"))?))
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        self.finish().ok();
        // SAFETY: no buffer is pending.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) };
    }
}
