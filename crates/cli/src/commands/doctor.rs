//! `outcore doctor`: the devices, their self-checks and rates, and what to fix.

use std::env;

use anyhow::{Result, ensure};
use outcore::{Bytes, Description, Diagnosis, GpuDiagnosis, Health, Workaround};
use serde_json::{Value, json};

use crate::flags::KernelFlags;
use crate::{report, terminal};

/// The variables that start so change what a Vulkan loader or driver does. Their values may be paths.
const DRIVER_VARIABLES: [&str; 9] = ["VK_", "MESA_", "RADV_", "ACO_", "AMD_", "ANV_", "INTEL_", "__NV_", "__GL_"];

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    kernels: KernelFlags,
}

pub fn execute(args: Args) -> Result<()> {
    let spinner = terminal::spinner("Checking and measuring each device");
    let found = outcore::doctor(&args.kernels.options())?;
    drop(spinner);
    terminal::print(if args.json { format!("{}\n", as_json(&found)) } else { as_text(&found) })?;
    let works = chosen(&found).map_or(&found.cpu, |gpu| &gpu.health).is_ok();
    ensure!(works, "the device that --device auto picks does not work\n  follow the advice above");
    Ok(())
}

fn chosen(found: &Diagnosis) -> Option<&GpuDiagnosis> {
    found.gpus.iter().flatten().find(|gpu| gpu.chosen)
}

fn flag(gpu: &GpuDiagnosis) -> String {
    format!("vulkan:{}", gpu.description.index)
}

fn auto(found: &Diagnosis) -> String {
    chosen(found).map_or("cpu".into(), flag)
}

fn as_text(found: &Diagnosis) -> String {
    let cpu = vec![
        ("Kernels", format!("{} on {} thread{}", found.isa, found.threads, if found.threads == 1 { "" } else { "s" })),
        ("RAM", format!("{} available of {}", found.ram_available, found.ram_total)),
    ];
    let mut sections = vec![section("cpu", cpu, &found.cpu)];
    match &found.gpus {
        Ok(gpus) if gpus.is_empty() => sections.push("vulkan: no devices\n".into()),
        Ok(gpus) => sections.extend(gpus.iter().map(gpu_section)),
        Err(cause) => sections.push(format!("vulkan: {cause}\n")),
    }
    let advice = if found.advice.is_empty() { "Nothing needs fixing.".into() } else { found.advice.join("\n") };
    format!("{}\n--device auto picks {}.\n{advice}\n", sections.join("\n"), auto(found))
}

fn gpu_section(gpu: &GpuDiagnosis) -> String {
    let Description { name, driver, kind, vram, vram_free, shares_ram, .. } = &gpu.description;
    let memory = match shares_ram {
        false => format!("{} free of {}", Bytes(*vram_free), Bytes(*vram)),
        true => "none of its own: it uses RAM".into(),
    };
    let mut rows = vec![("Kind", kind.to_string()), ("Driver", driver.clone()), ("VRAM", memory)];
    let workarounds: Vec<&str> = gpu.description.workarounds().into_iter().map(Workaround::name).collect();
    rows.extend((!workarounds.is_empty()).then(|| ("Workarounds", workarounds.join(", "))));
    section(&format!("{}: {name}", flag(gpu)), rows, &gpu.health)
}

fn section(title: &str, mut rows: Vec<(&'static str, String)>, health: &Result<Health, String>) -> String {
    match health {
        Ok(Health { notices, features, rates }) => {
            rows.extend(features.map(|features| ("Features", features.to_string())));
            rows.extend(notices.iter().map(|notice| ("Warning", notice.to_string())));
            rows.push(("Self-check", if notices.is_empty() { "passed" } else { "passed with fewer features" }.into()));
            rows.push(("Reads weights", report::rates(rates)));
        }
        Err(cause) => rows.push(("Does not work", cause.clone())),
    }
    let indented: String = report::fields(rows).lines().map(|line| format!("  {line}\n")).collect();
    format!("{title}\n{indented}")
}

/// Users paste this into bug reports. So it has no path, no name of a user or a host, and no serial number.
fn as_json(found: &Diagnosis) -> Value {
    let mut variables: Vec<String> = env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
    variables.retain(|name| DRIVER_VARIABLES.iter().any(|prefix| name.starts_with(prefix)));
    variables.sort();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "system": {"os": env::consts::OS, "arch": env::consts::ARCH, "kernel": outcore_system::kernel_release()},
        "driver_variables": variables,
        "cpu": {
            "name": outcore_system::cpu_name(),
            "fast_cores": outcore_system::fast_cores(),
            "isa": found.isa.to_string(),
            "threads": found.threads,
            "ram_bytes": found.ram_total.0,
            "available_ram_bytes": found.ram_available.0,
            "health": health_json(&found.cpu),
        },
        "gpus": found.gpus.iter().flatten().map(gpu_json).collect::<Value>(),
        "vulkan_error": found.gpus.as_ref().err(),
        "auto": auto(found),
        "advice": found.advice,
    })
}

fn gpu_json(gpu: &GpuDiagnosis) -> Value {
    let card = &gpu.description;
    let workaround = |it: Workaround| json!({"name": it.name(), "reason": it.reason()});
    json!({
        "device": flag(gpu),
        "name": card.name,
        "kind": card.kind.to_string(),
        "driver": card.driver,
        "pci_id": format!("{:04x}:{:04x}", card.pci_id[0], card.pci_id[1]),
        "vulkan": card.api_version.map(|part| part.to_string()).join("."),
        "vram_bytes": card.vram,
        "free_vram_bytes": card.vram_free,
        "shares_ram": card.shares_ram,
        "host_heap_bytes": card.host_heap,
        "free_host_heap_bytes": card.host_free,
        "max_allocation_bytes": card.max_allocation,
        "offered_features": card.features.to_string(),
        "workarounds": card.workarounds().into_iter().map(workaround).collect::<Value>(),
        "details": card.details().into_iter().collect::<Value>(),
        "health": health_json(&gpu.health),
    })
}

fn health_json(health: &Result<Health, String>) -> Value {
    match health {
        Ok(Health { notices, features, rates }) => json!({
            "works": true,
            "warnings": notices.iter().map(ToString::to_string).collect::<Value>(),
            "features": features.map(|features| features.to_string()),
            "bytes_per_second": report::rates_json(rates),
        }),
        Err(cause) => json!({"works": false, "cause": cause}),
    }
}
