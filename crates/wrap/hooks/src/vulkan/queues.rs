//! Queues: the gate before the program's work, the wait for that work, and the layer's own binds and copies.
//!
//! The layer asks for queues that the program has left. Where there are none it shares one, so each has a lock.

use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use ash::vk::{self, Handle, QueueFlags};
use outcore_residency::{Error, Result};
use outcore_system::Bytes;

use super::chain::{self, Adopt};
use super::device::{self, Device, Link};
use super::{failure, status};
use crate::process::lock;

/// Longer than a small copy takes.
const POLLING: Duration = Duration::from_micros(100);

/// An index into the create infos, and one into that info's queues.
type Slot = (usize, usize);

/// The queues that a device is made with.
pub struct Request<'a> {
    families: Vec<(vk::DeviceQueueCreateInfo<'a>, Vec<f32>)>,
    bind_queue: Option<Slot>,
    copy_queue: Option<Slot>,
}

impl<'a> Request<'a> {
    pub unsafe fn new(offered: &[vk::QueueFamilyProperties], info: &vk::DeviceCreateInfo<'a>) -> Self {
        // SAFETY: the caller's info is valid.
        let families = unsafe {
            let own = |it: &vk::DeviceQueueCreateInfo<'a>| {
                (*it, chain::array(it.p_queue_priorities, it.queue_count).to_vec())
            };
            chain::array(info.p_queue_create_infos, info.queue_create_info_count).iter().map(own).collect()
        };
        let mut request = Self { families, bind_queue: None, copy_queue: None };
        let copies = QueueFlags::TRANSFER | QueueFlags::COMPUTE | QueueFlags::GRAPHICS;
        request.copy_queue = request.pick(offered, copies);
        let binds =
            |slot: &Slot| offered[request.family(*slot) as usize].queue_flags.contains(QueueFlags::SPARSE_BINDING);
        request.bind_queue =
            request.copy_queue.filter(binds).or_else(|| request.pick(offered, QueueFlags::SPARSE_BINDING));
        request
    }

    fn family(&self, slot: Slot) -> u32 {
        self.families[slot.0].0.queue_family_index
    }

    /// A queue with any of these flags: a new one of the plainest family, or else one of the program's.
    fn pick(&mut self, offered: &[vk::QueueFamilyProperties], any: QueueFlags) -> Option<Slot> {
        let flags = |family: u32| offered[family as usize].queue_flags;
        let used =
            |family| self.families.iter().filter(move |it| it.0.queue_family_index == family).flat_map(|it| &it.1);
        let able = (0..offered.len() as u32).filter(|&family| flags(family).intersects(any));
        let spare = able.filter(|&family| used(family).count() < offered[family as usize].queue_count as usize);
        let plain = |of: &dyn Fn(u32) -> bool| {
            self.families.iter().position(|(info, _)| info.flags.is_empty() && of(info.queue_family_index))
        };
        let Some(family) = spare.min_by_key(|&family| flags(family).as_raw().count_ones()) else {
            return Some((plain(&|family| flags(family).intersects(any))?, 0));
        };
        let index = plain(&|other| other == family).unwrap_or_else(|| {
            self.families.push((vk::DeviceQueueCreateInfo::default().queue_family_index(family), Vec::new()));
            self.families.len() - 1
        });
        self.families[index].1.push(1.0);
        Some((index, self.families[index].1.len() - 1))
    }

    pub fn infos(&self) -> Vec<vk::DeviceQueueCreateInfo<'_>> {
        self.families.iter().map(|(info, priorities)| info.queue_priorities(priorities)).collect()
    }
}

#[derive(Default)]
struct Progress {
    /// Whether the program has used the queue since the last of the fences.
    is_dirty: bool,
    fences: Vec<vk::Fence>,
}

pub struct Queue {
    pub handle: vk::Queue,
    pub family: u32,
    progress: Mutex<Progress>,
    /// Making one takes NVIDIA's driver longer than a piece takes to copy.
    spare_fences: Mutex<Vec<vk::Fence>>,
}

impl Queue {
    /// Has `submit` use the queue with a fence, and waits for that.
    pub fn run(&self, raw: &ash::Device, submit: impl FnOnce(vk::Fence) -> ash::prelude::VkResult<()>) -> Result<()> {
        let spare = lock(&self.spare_fences).pop();
        // SAFETY: the fence is this call's alone, and is reset or destroyed when nothing uses it or the device is lost.
        let result = unsafe {
            spare.map_or_else(|| raw.create_fence(&Default::default(), None), Ok).and_then(|fence| {
                let queue = lock(&self.progress);
                let submitted = submit(fence);
                drop(queue);
                let done = submitted.and_then(|()| raw.wait_for_fences(&[fence], true, u64::MAX));
                let reset = done.and_then(|()| raw.reset_fences(&[fence]));
                reset.map(|()| lock(&self.spare_fences).push(fence)).inspect_err(|_| raw.destroy_fence(fence, None))
            })
        };
        result.map_err(|result| Error::Driver { call: "a Vulkan queue", code: result.as_raw() })
    }

    fn drain(&self, raw: &ash::Device, deadline: Instant) -> Result<()> {
        let failed = failure("waiting for a Vulkan queue", Bytes::ZERO);
        let mut progress = loop {
            // The program holds the lock while it waits for the queue itself.
            match self.progress.try_lock() {
                Ok(progress) => break progress,
                Err(_) if Instant::now() > deadline => return Err(Error::Busy),
                Err(_) => thread::sleep(Duration::from_micros(200)),
            }
        };
        // SAFETY: the lock gives this thread the queue, and a fence is destroyed only when nothing uses it.
        unsafe {
            if progress.is_dirty {
                let fence = raw.create_fence(&Default::default(), None).map_err(&failed)?;
                raw.queue_submit(self.handle, &[], fence)
                    .inspect_err(|_| raw.destroy_fence(fence, None))
                    .map_err(&failed)?;
                progress.fences.push(fence);
                progress.is_dirty = false;
            }
            while let Some(&fence) = progress.fences.last() {
                let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(20));
                match raw.wait_for_fences(&[fence], true, left.as_nanos() as u64) {
                    Err(vk::Result::TIMEOUT) => return Err(Error::Busy),
                    result => result.map_err(&failed)?,
                }
                raw.destroy_fence(fence, None);
                progress.fences.pop();
            }
        }
        Ok(())
    }
}

pub struct Queues {
    all: Vec<Queue>,
    own: Option<OwnQueues>,
}

/// The queues that the layer itself uses, as indices into all of the device's.
#[derive(Clone, Copy)]
struct OwnQueues {
    bind: usize,
    copy: usize,
}

impl Queues {
    pub unsafe fn new(raw: &ash::Device, request: &Request, adopt: Adopt) -> Self {
        let mut all = Vec::new();
        let mut firsts = Vec::new();
        for (info, priorities) in &request.families {
            firsts.push(all.len());
            for index in 0..priorities.len() as u32 {
                let family = info.queue_family_index;
                let flagged = vk::DeviceQueueInfo2::default().flags(info.flags).queue_family_index(family);
                // SAFETY: the device was made with this queue.
                let handle = unsafe {
                    let handle = match info.flags.is_empty() {
                        true => raw.get_device_queue(family, index),
                        false => raw.get_device_queue2(&flagged.queue_index(index)),
                    };
                    let _always_succeeds = adopt(raw.handle(), handle.as_raw() as _);
                    handle
                };
                all.push(Queue { handle, family, progress: Mutex::default(), spare_fences: Mutex::default() });
            }
        }
        let index = |(info, queue): Slot| firsts[info] + queue;
        let own = request
            .bind_queue
            .zip(request.copy_queue)
            .map(|(bind, copy)| OwnQueues { bind: index(bind), copy: index(copy) });
        Self { all, own }
    }

    pub fn has_own(&self) -> bool {
        self.own.is_some()
    }

    pub fn bind_queue(&self) -> &Queue {
        &self.all[self.own.expect("there are chunks only with these queues").bind]
    }

    /// On a queue of the program's, a bind would wait behind work that may itself wait for the calling thread.
    pub fn can_bind(&self, raw: &ash::Device, patience: Duration) -> bool {
        self.bind_queue().drain(raw, Instant::now() + patience).is_ok()
    }

    pub fn copy_queue(&self) -> &Queue {
        &self.all[self.own.expect("there are chunks only with these queues").copy]
    }

    fn lock(&self, handle: vk::Queue) -> MutexGuard<'_, Progress> {
        lock(&self.all.iter().find(|queue| queue.handle == handle).expect("the device was made with it").progress)
    }

    pub fn drain(&self, raw: &ash::Device, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        self.all.iter().try_for_each(|queue| queue.drain(raw, deadline))
    }

    /// The program has waited for its work.
    pub unsafe fn destroy(&self, raw: &ash::Device) {
        for fence in self.all.iter().flat_map(|queue| std::mem::take(&mut lock(&queue.progress).fences)) {
            // SAFETY: the fence is ours, and follows that work at once.
            unsafe {
                raw.wait_for_fences(&[fence], true, u64::MAX).ok();
                raw.destroy_fence(fence, None);
            }
        }
        for fence in self.all.iter().flat_map(|queue| std::mem::take(&mut *lock(&queue.spare_fences))) {
            // SAFETY: the fence is ours, and unused.
            unsafe { raw.destroy_fence(fence, None) };
        }
    }
}

/// Runs a command that gives a queue work.
pub unsafe fn work(queue: vk::Queue, command: impl FnOnce(&Device) -> vk::Result) -> vk::Result {
    // SAFETY: the caller's queue is of a managed device.
    let device = unsafe { Device::of(queue) };
    let _guard = match device.program.enter() {
        Ok(guard) => guard,
        Err(error) => return status(Err(error), vk::Result::ERROR_DEVICE_LOST),
    };
    let mut progress = device.mover.queues.lock(queue);
    progress.is_dirty = true;
    command(&device)
}

/// Runs another command that needs a queue to itself, on any device.
unsafe fn alone<T>(queue: vk::Queue, command: impl FnOnce(&Link) -> T) -> T {
    // SAFETY: a queue is dispatchable.
    let link = unsafe { device::ALL.get(queue) };
    let _progress = link.managed.as_ref().map(|device| device.mover.queues.lock(queue));
    command(&link)
}

macro_rules! forward {
    ($($hook:ident($($name:ident: $kind:ty),*) $(-> $result:ty)? = $how:ident, |$device:ident| $next:expr;)*) => {$(
        pub unsafe extern "system" fn $hook(queue: vk::Queue, $($name: $kind),*) $(-> $result)? {
            // SAFETY: see the layer's module.
            unsafe { $how(queue, |$device| $next(queue, $($name),*)) }
        }
    )*};
}

forward! {
    submit(count: u32, infos: *const vk::SubmitInfo, fence: vk::Fence) -> vk::Result
        = work, |device| device.raw().fp_v1_0().queue_submit;
    submit2(count: u32, infos: *const vk::SubmitInfo2, fence: vk::Fence) -> vk::Result
        = work, |device| device.raw().fp_v1_3().queue_submit2;
    present(info: *const vk::PresentInfoKHR) -> vk::Result = work, |device| device.swapchain.queue_present_khr;
    wait() -> vk::Result = alone, |link| link.wait;
    begin_label(label: *const vk::DebugUtilsLabelEXT) = alone, |link| link.labels.queue_begin_debug_utils_label_ext;
    insert_label(label: *const vk::DebugUtilsLabelEXT) = alone, |link| link.labels.queue_insert_debug_utils_label_ext;
    end_label() = alone, |link| link.labels.queue_end_debug_utils_label_ext;
}

pub unsafe extern "system" fn wait_for_all(handle: vk::Device) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let _all: Vec<_> = device.mover.queues.all.iter().map(|queue| lock(&queue.progress)).collect();
        (device.raw().fp_v1_0().device_wait_idle)(handle)
    }
}

/// With no VRAM to map, a program writes each small input by a copy, and waits for that. The driver would put its thread
/// to sleep, which takes longer than the copy, so this polls first.
pub unsafe extern "system" fn wait_for_fences(
    handle: vk::Device,
    count: u32,
    fences: *const vk::Fence,
    all: vk::Bool32,
    nanoseconds: u64,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let started = Instant::now();
        let patience = POLLING.min(Duration::from_nanos(nanoseconds));
        while let &[fence] = chain::array(fences, count)
            && started.elapsed() < patience
        {
            match (device.raw().fp_v1_0().get_fence_status)(handle, fence) {
                vk::Result::NOT_READY => std::hint::spin_loop(),
                result => return result,
            }
        }
        let left = if nanoseconds == u64::MAX {
            nanoseconds
        } else {
            nanoseconds.saturating_sub(started.elapsed().as_nanos() as u64)
        };
        (device.raw().fp_v1_0().wait_for_fences)(handle, count, fences, all, left)
    }
}
