//! Compiles kernels on first use, on all cores, and keeps them.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::thread;

use ash::vk;
use outcore_ops::Error;

use super::codebooks::Codebooks;
use super::{Device, Staging};
use crate::dispatch::{Arguments, Kernel, Setting};

pub struct Pipelines {
    pub(super) device: Arc<Device>,
    pub(super) layout: vk::PipelineLayout,
    pub(super) codebooks: Codebooks,
    pub(super) compiled: HashMap<Kernel, vk::Pipeline>,
    /// Null until it is asked for.
    cache: vk::PipelineCache,
}

impl Pipelines {
    pub fn new(device: &Arc<Device>, staging: &Staging) -> Result<Self, Error> {
        let codebooks = Codebooks::new(device, staging)?;
        let sets = [codebooks.layout];
        let range =
            [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(Arguments::MAX_BYTES)];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&range);
        // SAFETY: every device has this many bytes of push constants.
        let layout = unsafe { device.raw.create_pipeline_layout(&info, None) }
            .map_err(device.failed("make a pipeline layout"))?;
        Ok(Self {
            device: device.clone(),
            layout,
            codebooks,
            compiled: HashMap::new(),
            cache: vk::PipelineCache::null(),
        })
    }

    pub fn count(&self) -> usize {
        self.compiled.len()
    }

    pub fn use_cache(&mut self, stored: &[u8]) {
        let info = vk::PipelineCacheCreateInfo::default().initial_data(stored);
        // SAFETY: no kernel is being compiled, a null cache may be destroyed, and the data is a driver's own.
        unsafe {
            self.device.raw.destroy_pipeline_cache(self.cache, None);
            self.cache = self.device.raw.create_pipeline_cache(&info, None).unwrap_or_default();
        }
    }

    pub fn cache_data(&self) -> Option<Vec<u8>> {
        let cache = Some(self.cache).filter(|&cache| cache != vk::PipelineCache::null())?;
        // SAFETY: the cache is this device's.
        unsafe { self.device.raw.get_pipeline_cache_data(cache) }.ok()
    }

    pub fn prepare<'a>(&mut self, kernels: impl Iterator<Item = &'a Kernel>) -> Result<(), Error> {
        let missing: HashSet<&Kernel> = kernels.filter(|kernel| !self.compiled.contains_key(kernel)).collect();
        // A compiler's working memory counts against the RAM budget, so there are only a few at once.
        let workers = missing.len().min(thread::available_parallelism().map_or(1, usize::from)).min(4);
        let missing = Mutex::new(missing.into_iter());
        let results = Mutex::new(Vec::new());
        let next = || missing.lock().unwrap().next();
        let work = || {
            while let Some(kernel) = next() {
                let result = self.compile(kernel);
                results.lock().unwrap().push((kernel.clone(), result));
            }
        };
        thread::scope(|scope| {
            (1..workers).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        let mut outcome = Ok(());
        for (kernel, result) in results.into_inner().unwrap() {
            outcome = outcome.and(result.map(|pipeline| _ = self.compiled.insert(kernel, pipeline)));
        }
        outcome.map_err(self.device.failed("compile a kernel"))?;
        self.device.instance.check()
    }

    fn compile(&self, kernel: &Kernel) -> Result<vk::Pipeline, vk::Result> {
        let code: Vec<u32> = bytemuck::pod_collect_to_vec(kernel.code());
        let values: Vec<u32> = kernel.settings.values().copied().collect();
        let entry = |(index, setting): (u32, &Setting)| {
            vk::SpecializationMapEntry::default().constant_id(*setting as u32).offset(4 * index).size(4)
        };
        let entries: Vec<_> = (0..).zip(kernel.settings.keys()).map(entry).collect();
        let settings = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .name(c"main")
            .specialization_info(&settings);
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(&lanes) = kernel.settings.get(&Setting::Lanes) {
            size.required_subgroup_size = lanes;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS).push_next(&mut size);
        }
        let flags = match self.device.description.reports_statistics {
            true => vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR,
            false => vk::PipelineCreateFlags::empty(),
        };
        let device = &self.device.raw;
        // SAFETY: the code is valid SPIR-V, and kernels are chosen within the device's features and limits.
        unsafe {
            let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let info =
                vk::ComputePipelineCreateInfo::default().flags(flags).stage(stage.module(module)).layout(self.layout);
            let made = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            made.map(|pipelines| pipelines[0]).map_err(|(_, result)| result)
        }
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: no work is pending.
        unsafe {
            self.compiled.values().for_each(|&pipeline| self.device.raw.destroy_pipeline(pipeline, None));
            self.device.raw.destroy_pipeline_cache(self.cache, None);
            self.device.raw.destroy_pipeline_layout(self.layout, None);
        }
    }
}
