//! What a driver's compiler made of each kernel, by `VK_KHR_pipeline_executable_properties`.

use std::collections::BTreeMap;

use ash::{khr, vk};
use outcore_ops::Error;

use super::Pipelines;
use super::instance::text;

/// A compiled kernel, with its driver's counts of registers, spills and the like, under the driver's own names.
#[derive(Clone, Debug)]
pub struct KernelStatistics {
    pub shader: String,
    pub settings: BTreeMap<String, u32>,
    pub counts: BTreeMap<String, u64>,
}

impl Pipelines {
    pub fn statistics(&self) -> Result<Vec<KernelStatistics>, Error> {
        let device = &self.device;
        assert!(device.description.reports_statistics, "the device was opened without statistics");
        let extension = khr::pipeline_executable_properties::Device::new(&device.instance.raw, &device.raw);
        let count = |found: &vk::PipelineExecutableStatisticKHR| {
            // SAFETY: the format says which member of the union is set.
            let value = || unsafe { found.value.u64 };
            (found.format == vk::PipelineExecutableStatisticFormatKHR::UINT64)
                .then(|| (text(found.name_as_c_str()), value()))
        };
        let mut all = Vec::new();
        for (kernel, &pipeline) in &self.compiled {
            let info = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
            // SAFETY: the extension is enabled, and the pipeline captured its statistics. It has an executable.
            let found = unsafe { extension.get_pipeline_executable_statistics(&info) };
            all.push(KernelStatistics {
                shader: format!("{:?}", kernel.shader),
                settings: kernel.settings.iter().map(|(setting, &value)| (format!("{setting:?}"), value)).collect(),
                counts: found.map_err(device.failed("give a kernel's statistics"))?.iter().filter_map(count).collect(),
            });
        }
        Ok(all)
    }
}
