//! `outcore doctor`: the devices, their self-checks and rates, and what to fix.

use anyhow::{Result, ensure};
use outcore::{Bytes, Description, DeviceKind, Diagnosis, GpuDiagnosis, Health};
use serde_json::{Value, json};

use crate::flags::KernelFlags;
use crate::{report, terminal};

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
    let Description { name, driver, kind, vram, vram_free, .. } = &gpu.description;
    let memory = match kind {
        DeviceKind::Discrete => format!("{} free of {}", Bytes(*vram_free), Bytes(*vram)),
        DeviceKind::Integrated | DeviceKind::Software => "none of its own: it uses RAM".into(),
    };
    let title = format!("{}: {name}", flag(gpu));
    section(&title, vec![("Kind", kind.to_string()), ("Driver", driver.clone()), ("VRAM", memory)], &gpu.health)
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

fn as_json(found: &Diagnosis) -> Value {
    let gpu = |gpu: &GpuDiagnosis| {
        let Description { name, driver, kind, vram, vram_free, .. } = &gpu.description;
        json!({
            "device": flag(gpu),
            "name": name,
            "kind": kind.to_string(),
            "driver": driver,
            "vram_bytes": vram,
            "free_vram_bytes": vram_free,
            "health": health_json(&gpu.health),
        })
    };
    json!({
        "cpu": {
            "isa": found.isa.to_string(),
            "threads": found.threads,
            "ram_bytes": found.ram_total.0,
            "available_ram_bytes": found.ram_available.0,
            "health": health_json(&found.cpu),
        },
        "gpus": found.gpus.iter().flatten().map(gpu).collect::<Value>(),
        "vulkan_error": found.gpus.as_ref().err(),
        "auto": auto(found),
        "advice": found.advice,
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
