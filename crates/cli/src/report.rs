//! Pieces of output that several commands share.

use outcore::{Traffic, Usage};
use serde_json::{Value, json};

pub fn usage_json(usage: &Usage) -> Value {
    json!({"vram": usage.vram.0, "ram": usage.ram.0, "disk": usage.disk.0})
}

pub fn traffic_json(traffic: &Traffic) -> Value {
    json!({"vram": traffic.vram.0, "link": traffic.link.0, "cpu": traffic.cpu.0, "disk": traffic.disk.0})
}

/// The tiers that are used at all.
pub fn usage(usage: &Usage) -> String {
    let tiers = [(usage.vram, "of VRAM"), (usage.ram, "of RAM"), (usage.disk, "of disk")];
    list(tiers.iter().filter(|(bytes, _)| bytes.0 > 0).map(|(bytes, tier)| format!("{bytes} {tier}")))
}

/// The paths that are used at all.
pub fn traffic(traffic: &Traffic) -> String {
    let Traffic { vram, link, cpu, disk } = traffic;
    let paths = [(vram, "from VRAM"), (link, "over the link"), (cpu, "by the CPU"), (disk, "from disk")];
    list(paths.iter().filter(|(bytes, _)| bytes.0 > 0).map(|(bytes, path)| format!("{bytes} {path}")))
}

pub fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// Lines of a label and a value, with the values aligned.
pub fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    rows.into_iter().map(|(label, value)| format!("{label:<13} {value}\n")).collect()
}
