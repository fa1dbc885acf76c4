//! What this machine offers, whether it works, and what to fix.

use outcore_cpu::{Cpu, Isa};
use outcore_formats::BlockType;
use outcore_memory::{Bytes, Rates};
use outcore_ops::Tier;
use outcore_ops::probe::Probe;
use outcore_system as system;
use outcore_vulkan::{Description, DeviceKind, Features, Gpu};

use crate::error::{Error, cause_of};
use crate::notice::Notice;
use crate::options::Options;
use crate::runtime::calibration::{Room, SampleMatrix};
use crate::runtime::machine_profile;
use crate::runtime::self_check::{SelfCheck, settle};

#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub isa: Isa,
    pub threads: usize,
    pub ram_total: Bytes,
    pub ram_available: Bytes,
    pub cpu: Result<Health, String>,
    /// Or why Vulkan cannot be used at all.
    pub gpus: Result<Vec<GpuDiagnosis>, String>,
    pub advice: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct GpuDiagnosis {
    pub description: Description,
    /// Whether `--device auto` picks it.
    pub chosen: bool,
    pub health: Result<Health, String>,
}

/// A device that passed the self-check, with every block type.
#[derive(Clone, Debug)]
pub struct Health {
    /// What had to be switched off first.
    pub notices: Vec<Notice>,
    /// What a GPU passed with.
    pub features: Option<Features>,
    /// Measured on Q4_0 matrices.
    pub rates: Rates,
}

/// Checks every device against the scalar code, and measures it. Rates that were kept are forgotten, so that the next
/// run measures again.
pub fn doctor(options: &Options) -> Result<Diagnosis, Error> {
    options.check()?;
    let ram = system::ram().ok_or(Error::UnknownRam)?;
    options.cache_dir.as_deref().into_iter().for_each(machine_profile::forget);
    let ram_room = (options.ram.unwrap_or(ram.available).as_usize() / 4).min(Room::FULL.ram);
    let sample = SampleMatrix::seeded(BlockType::Q4_0, 4096)?;
    let probe = Probe { experts: Some((4, 2)), ..Probe::default() };
    let check = SelfCheck::new(probe, &Cpu::new(Isa::Scalar, options.threads())?)?;

    let cpu = Cpu::new(options.isa(), options.threads())?;
    let cpu = match check.fault(&cpu, Tier::Ram, false)? {
        Some(fault) => Err(format!("against the scalar code, {fault}")),
        None => Ok(Health {
            notices: Vec::new(),
            features: None,
            rates: sample.cpu(options.isa(), &[options.threads()], ram_room)?.rates,
        }),
    };
    let gpus = outcore_vulkan::devices().map_err(|error| cause_of(&error)).map(|devices| {
        let chosen = outcore_vulkan::choose(&devices).map(|gpu| gpu.index);
        let examine = |description: Description| GpuDiagnosis {
            chosen: chosen == Some(description.index),
            health: gpu_health(&description, options, &check, &sample, ram_room).map_err(|error| cause_of(&error)),
            description,
        };
        devices.into_iter().map(examine).collect()
    });
    let (isa, threads) = (options.isa(), options.threads());
    let found =
        Diagnosis { isa, threads, ram_total: ram.total, ram_available: ram.available, cpu, gpus, advice: vec![] };
    Ok(Diagnosis { advice: advice(&found), ..found })
}

fn gpu_health(
    gpu: &Description,
    options: &Options,
    check: &SelfCheck,
    sample: &SampleMatrix,
    ram_room: usize,
) -> Result<Health, Error> {
    let vram_room = if gpu.shares_ram { 0 } else { options.vram.unwrap_or(Bytes(gpu.vram_free)).as_usize() / 4 };
    let ram_room = if gpu.features.host_import { ram_room } else { ram_room.min(Bytes(gpu.host_free).as_usize() / 2) };
    let most = Bytes(gpu.max_allocation).as_usize();
    let room = Room { vram: vram_room.min(Room::FULL.vram).min(most), ram: ram_room.min(most) };
    let opened = Gpu::open(gpu, options.allowed_features())?;
    let mut notices = Vec::new();
    let fault = |features: Features| {
        let fault_in = |tier| check.fault(&opened.with_features(features), tier, features.float_matrices);
        match fault_in(Tier::Ram)? {
            None if room.vram > 0 => Ok(fault_in(Tier::Vram)?.map(|fault| format!("in VRAM, {fault}"))),
            fault => Ok(fault),
        }
    };
    let gpu = opened.with_features(settle(opened.features(), &mut notices, fault)?);
    Ok(Health {
        notices,
        features: Some(gpu.features()),
        rates: sample.gpu(&gpu, options.isa(), &[options.threads()], room)?.rates,
    })
}

fn advice(found: &Diagnosis) -> Vec<String> {
    let mut advice = Vec::new();
    if found.cpu.is_err() {
        advice.push("The CPU's kernels give wrong results. Use --cpu-isa scalar, and report this as a bug.".into());
    } else if Isa::best() == Isa::Scalar {
        advice
            .push("This CPU has no AVX2, so models run slowly on it. In a virtual machine, pass AVX2 through.".into());
    }
    let gpus = found.gpus.as_deref().unwrap_or_default();
    if gpus.iter().all(|gpu| gpu.description.kind == DeviceKind::Software) {
        let missing = if found.gpus.as_ref().is_err_and(|cause| cause.starts_with("no Vulkan loader")) {
            "the Vulkan loader (on Linux, libvulkan1) and its"
        } else {
            "its"
        };
        advice.push(format!("Models run on the CPU. If this machine has a GPU, install {missing} Vulkan driver."));
    }
    for GpuDiagnosis { description, chosen, health } in gpus {
        let Description { index, name, kind, vram, vram_free, shares_ram, weaker_than_cpu, .. } = description;
        if *weaker_than_cpu && !gpus.iter().any(|gpu| gpu.chosen) {
            advice.push(format!(
                "Models run on the CPU, since {name} is too small to help. To try it, give --device vulkan:{index}."
            ));
        }
        if *kind != DeviceKind::Software && !health.as_ref().is_ok_and(|health| health.notices.is_empty()) {
            advice.push(format!("Update the driver of {name}."));
        }
        if *chosen && !shares_ram && *vram_free < vram / 2 {
            let held = Bytes(vram - vram_free);
            advice.push(format!("Other programs hold {held} of the VRAM of {name}. Close them to run faster."));
        }
    }
    advice
}
