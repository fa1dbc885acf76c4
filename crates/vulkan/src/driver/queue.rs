//! A queue, and the timeline that counts its submissions.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ash::prelude::VkResult;
use ash::vk;

use crate::description::QueueId;

pub(super) struct Queue {
    pub family: u32,
    pub timeline: vk::Semaphore,
    raw: vk::Queue,
    /// Is held for a submission. Queues share one where their driver needs that.
    turn: Arc<Mutex<()>>,
    /// The value that the last submission signals.
    submitted: AtomicU64,
}

impl Queue {
    /// # Safety
    /// The device must have been made with this queue, and with timeline semaphores.
    pub unsafe fn new(
        device: &ash::Device,
        QueueId { family, index }: QueueId,
        turn: Arc<Mutex<()>>,
    ) -> VkResult<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the caller vouches for both.
        unsafe {
            let timeline = device.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None)?;
            Ok(Self { family, timeline, raw: device.get_device_queue(family, index), turn, submitted: 0.into() })
        }
    }

    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::SeqCst)
    }

    /// Submits a buffer to run once a timeline has reached a value, and returns the value that it signals.
    ///
    /// # Safety
    /// The buffer must be executable and not pending, and all that it uses must stay alive until it has run.
    pub unsafe fn submit(
        &self,
        device: &ash::Device,
        buffer: vk::CommandBuffer,
        after: Option<(&Self, u64)>,
    ) -> VkResult<u64> {
        let _turn = self.turn.lock().unwrap();
        let buffers = [buffer];
        let timeline = [self.timeline];
        let next = [self.submitted() + 1];
        let (awaited, reached) = after.map(|(queue, value)| (queue.timeline, value)).unzip();
        let stage = after.map(|_| vk::PipelineStageFlags::ALL_COMMANDS);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .signal_semaphore_values(&next)
            .wait_semaphore_values(reached.as_slice());
        let info = (vk::SubmitInfo::default().command_buffers(&buffers).signal_semaphores(&timeline))
            .wait_semaphores(awaited.as_slice())
            .wait_dst_stage_mask(stage.as_slice())
            .push_next(&mut values);
        // SAFETY: the caller vouches for the buffer, and the lock is held.
        unsafe { device.queue_submit(self.raw, &[info], vk::Fence::null()) }?;
        self.submitted.store(next[0], Ordering::SeqCst);
        Ok(next[0])
    }

    /// Waits for a submitted value. It polls for up to `spin` first, since waking from a sleep takes 100 µs or more.
    pub fn wait(&self, device: &ash::Device, value: u64, spin: Duration) -> VkResult<()> {
        let start = Instant::now();
        let timeline = [self.timeline];
        let values = [value];
        // SAFETY: the semaphore is this device's timeline.
        unsafe {
            while start.elapsed() < spin {
                if device.get_semaphore_counter_value(self.timeline)? >= value {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            device.wait_semaphores(&vk::SemaphoreWaitInfo::default().semaphores(&timeline).values(&values), u64::MAX)
        }
    }
}
