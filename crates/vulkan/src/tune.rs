pub fn tune(name: &str, default: usize) -> usize {
    let text = std::env::var("TUNE").unwrap_or_default();
    text.split(',')
        .filter_map(|item| item.split_once('='))
        .find(|(key, _)| *key == name)
        .map_or(default, |(_, value)| value.parse().unwrap())
}
#[allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
pub fn stats(
    instance: &ash::Instance,
    device: &ash::Device,
    pipeline: ash::vk::Pipeline,
    kernel: &crate::kernels::Kernel,
) {
    let ext = ash::khr::pipeline_executable_properties::Device::new(instance, device);
    let info = ash::vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
    let found = unsafe { ext.get_pipeline_executable_statistics(&info) }.unwrap_or_default();
    let text: Vec<String> = found
        .iter()
        .map(|s| format!("{}={}", s.name_as_c_str().unwrap().to_string_lossy(), unsafe { s.value.u64 } as u32))
        .collect();
    eprintln!("STATS {:?} {:?} {}", kernel.shader, kernel.settings, text.join(" "));
}
