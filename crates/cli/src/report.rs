//! Pieces of output that several commands share.

use outcore::{Rates, Traffic, Usage};
use serde_json::{Value, json};

pub fn speculation_json(outcore::Speculation { drafted, accepted, passes, computed }: outcore::Speculation) -> Value {
    json!({"drafted": drafted, "accepted": accepted, "passes": passes, "computed": computed})
}

pub fn usage_json(usage: &Usage) -> Value {
    json!({"vram": usage.vram.0, "ram": usage.ram.0, "disk": usage.disk.0})
}

pub fn traffic_json(traffic: &Traffic) -> Value {
    json!({"vram": traffic.vram.0, "link": traffic.link.0, "cpu": traffic.cpu.0, "disk": traffic.disk.0})
}

pub fn rates_json(rates: &Rates) -> Value {
    let together = rates.together.map(|[link, cpu]| json!({"link": link, "cpu": cpu}));
    json!({"vram": rates.vram, "link": rates.link, "cpu": rates.cpu, "together": together, "disk": rates.disk})
}

/// The paths that were measured.
pub fn rates(rates: &Rates) -> String {
    let paths = [
        (rates.vram, "from VRAM"),
        (rates.link, "over the link"),
        (rates.cpu, "by the CPU"),
        (rates.together.map(|[link, cpu]| link + cpu), "by both"),
        (rates.disk, "from disk"),
    ];
    list(paths.into_iter().filter_map(|(rate, path)| Some(format!("{:.1} GB/s {path}", rate? / 1e9))))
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
