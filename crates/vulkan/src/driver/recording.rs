//! Records a step's dispatches once, to be replayed.

use ash::vk;
use outcore_ops::Error;

use super::commands::Commands;
use super::submissions::{Command, submissions};
use super::{Pipelines, QueueKind};
use crate::dispatch::{Dispatch, DispatchGroup, HostAction};

/// One shape of step, ready to replay.
pub struct Recording {
    commands: Commands,
    /// What the host does after each submission.
    host_actions: Vec<Vec<HostAction>>,
    /// Null unless the step is timed. Then it has a timestamp for the start, and one after each of `names`.
    timestamps: vk::QueryPool,
    names: Vec<String>,
}

impl Recording {
    pub fn new(pipelines: &mut Pipelines, dispatch_groups: &[DispatchGroup], timed: bool) -> Result<Self, Error> {
        pipelines
            .prepare(dispatch_groups.iter().flat_map(|group| &group.dispatches).map(|dispatch| &dispatch.kernel))?;
        let commands = Commands::new(&pipelines.device, QueueKind::Compute)?;
        let mut recording =
            Self { commands, host_actions: Vec::new(), timestamps: vk::QueryPool::null(), names: Vec::new() };
        let timed = timed && pipelines.device.clock.is_some();
        let count = dispatch_groups.len() as u32 + 1;
        if timed {
            let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(count);
            // SAFETY: the queue has timestamps.
            let made = unsafe { pipelines.device.raw.create_query_pool(&info, None) };
            recording.timestamps = made.map_err(pipelines.device.failed("make a query pool"))?;
            recording.names = dispatch_groups.iter().map(|group| group.name.clone()).collect();
        }
        let timestamps = recording.timestamps;
        let most_work = pipelines.device.description.hardware.submission_work;
        let compute = vk::PipelineStageFlags::COMPUTE_SHADER;
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(vk::AccessFlags::SHADER_READ | vk::AccessFlags::SHADER_WRITE)];
        for (index, submission) in submissions(dispatch_groups, most_work).into_iter().enumerate() {
            let ended = if let Some(&Command::Barrier(group)) = submission.last() {
                &dispatch_groups[group].host_actions[..]
            } else {
                &[]
            };
            recording.host_actions.push(ended.to_vec());
            // SAFETY: the buffer is recording, the pipelines are compiled, and queries are reset before their use.
            recording.commands.record(|device, buffer| unsafe {
                if timed && index == 0 {
                    device.cmd_reset_query_pool(buffer, timestamps, 0, count);
                    device.cmd_write_timestamp(buffer, compute, timestamps, 0);
                }
                let point = vk::PipelineBindPoint::COMPUTE;
                let sets = [pipelines.codebooks.set];
                device.cmd_bind_descriptor_sets(buffer, point, pipelines.layout, 0, &sets, &[]);
                let mut bound = None;
                for command in submission {
                    match command {
                        Command::Dispatch { dispatch, first, height } => {
                            let Dispatch { kernel, arguments, workgroups: [x, _, z], .. } = dispatch;
                            if bound.replace(kernel) != Some(kernel) {
                                device.cmd_bind_pipeline(buffer, point, pipelines.compiled[kernel]);
                            }
                            let words = arguments.with_first_y(first);
                            let bytes = bytemuck::cast_slice(&words);
                            device.cmd_push_constants(
                                buffer,
                                pipelines.layout,
                                vk::ShaderStageFlags::COMPUTE,
                                0,
                                bytes,
                            );
                            device.cmd_dispatch(buffer, *x as u32, height as u32, *z as u32);
                        }
                        Command::Barrier(group) => {
                            device.cmd_pipeline_barrier(
                                buffer,
                                compute,
                                compute,
                                Default::default(),
                                &barrier,
                                &[],
                                &[],
                            );
                            if timed {
                                device.cmd_write_timestamp(buffer, compute, timestamps, group as u32 + 1);
                            }
                        }
                    }
                }
            })?;
        }
        Ok(recording)
    }

    pub fn parts(&self) -> usize {
        self.host_actions.len()
    }

    /// What the host does after it has submitted a part.
    pub fn host_actions(&self, part: usize) -> &[HostAction] {
        &self.host_actions[part]
    }

    /// Submits a part to run `after` a value of the transfer timeline, and returns the value that its end signals.
    /// Parts go in order, and [`Self::finish`] comes before the first goes again.
    pub fn submit(&mut self, part: usize, after: Option<u64>) -> Result<u64, Error> {
        // SAFETY: a program drops its recordings before their pipelines, and a buffer waits before it is freed.
        unsafe { self.commands.submit(part, after) }
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.commands.finish()
    }

    /// The seconds of each dispatch group in the run that has finished, if the step is timed.
    pub fn times(&self) -> Result<Vec<(&str, f64)>, Error> {
        let device = &self.commands.device;
        let Some(clock) = device.clock.filter(|_| !self.names.is_empty()) else { return Ok(Vec::new()) };
        let mut ticks = vec![0_u64; self.names.len() + 1];
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the run wrote every query.
        unsafe { device.raw.get_query_pool_results(self.timestamps, 0, &mut ticks, flags) }
            .map_err(device.failed("read times"))?;
        let seconds =
            ticks.windows(2).map(|pair| (pair[1].wrapping_sub(pair[0]) & clock.valid_mask) as f64 * clock.tick_seconds);
        Ok(self.names.iter().map(String::as_str).zip(seconds).collect())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: no work is pending, and destroying a null pool is allowed.
        unsafe { self.commands.device.raw.destroy_query_pool(self.timestamps, None) };
    }
}
