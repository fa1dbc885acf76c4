//! How much RAM the machine has, and how much this process holds and may take.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::procfs::{kibibytes, number, status};
use crate::{Bytes, Ram};

/// The files of one version of control groups.
struct Hierarchy {
    /// How `/proc/self/cgroup` names the hierarchy.
    controller: &'static str,
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel gives up on demand.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        root: "/sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

pub fn ram() -> Option<Ram> {
    ram_from(&|path| fs::read_to_string(path).ok())
}

/// The most RAM that this process has held.
pub fn peak_resident() -> Option<Bytes> {
    kibibytes(&status("self")?, "VmHWM:")
}

/// How much more this process may map, if it has a limit on its address space or on its data.
pub fn address_room() -> Option<Bytes> {
    let room = |resource: Resource, used: &str| {
        let limit = Bytes(getrlimit(resource).current?);
        Some(limit.saturating_sub(kibibytes(&status("self")?, used)?))
    };
    [room(Resource::As, "VmSize:"), room(Resource::Data, "VmData:")].into_iter().flatten().min()
}

/// What ZFS's cache gives up under pressure, which `MemAvailable` leaves out. Each line has a name, a type and a value.
fn shrinkable_arc(arcstats: &str) -> Option<Bytes> {
    let statistic = |name: &str| {
        let line = arcstats.lines().find(|line| line.split_whitespace().next() == Some(name))?;
        line.split_whitespace().nth(2)?.parse().ok().map(Bytes)
    };
    Some(statistic("size")?.saturating_sub(statistic("c_min")?))
}

fn ram_from(read: &dyn Fn(&Path) -> Option<String>) -> Option<Ram> {
    let memory = read(Path::new("/proc/meminfo"))?;
    let mut ram = Ram { total: kibibytes(&memory, "MemTotal:")?, available: kibibytes(&memory, "MemAvailable:")? };
    if let Some(arc) = read(Path::new("/proc/spl/kstat/zfs/arcstats")).as_deref().and_then(shrinkable_arc) {
        // A container may be shown its own total beside the host's cache.
        ram.available = ram.total.min(ram.available + arc);
    }
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let Some(kind) = HIERARCHIES.iter().find(|kind| controllers.split(',').any(|name| name == kind.controller))
        else {
            continue;
        };
        // Any ancestor may set the limit, and a container sees its own group as the root.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let file = |name: &str| read(&Path::new(kind.root).join(group).join(name));
            let size = |name: &str| file(name)?.trim().parse().ok().map(Bytes);
            let Some(limit) = kind.limits.iter().filter_map(|name| size(name)).min() else { continue };
            let statistics = file("memory.stat").unwrap_or_default();
            let cache = kind.cache.iter().filter_map(|key| number(&statistics, key)).sum();
            let held = size(kind.usage).unwrap_or_default().saturating_sub(Bytes(cache));
            ram = ram.within(limit, held);
        }
    }
    Some(ram)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ram_with(files: &[(&str, &str)]) -> [u64; 2] {
        let memory = ("/proc/meminfo", "MemTotal:  100 kB\nMemFree:  3 kB\nMemAvailable:  50 kB\n");
        let read = |path: &Path| {
            files.iter().chain([&memory]).find(|file| Path::new(file.0) == path).map(|file| file.1.into())
        };
        ram_from(&read).map(|ram| [ram.total.0, ram.available.0]).unwrap()
    }

    #[test]
    fn the_cache_of_zfs_is_available_down_to_its_minimum() {
        let available = |size: u64, group: &[(&str, &str)]| {
            let arcstats = format!("name  type data\nc  4  1\nc_min  4  2000\nsize_x  4  1\nsize  4  {size}\n");
            ram_with(&[&[("/proc/spl/kstat/zfs/arcstats", arcstats.as_str())], group].concat())[1]
        };
        assert_eq!(available(12_000, &[]), 61_200);
        assert_eq!(available(1000, &[]), 51_200);
        assert_eq!(available(1 << 30, &[]), 102_400);
        assert_eq!(available(12_000, &[("/proc/self/cgroup", "0::/\n"), ("/sys/fs/cgroup/memory.max", "9000")]), 9000);
    }

    #[test]
    fn the_tightest_control_group_bounds_what_is_available() {
        assert_eq!(ram_with(&[]), [102_400, 51_200]);
        let second_version = [
            ("/proc/self/cgroup", "0::/user.slice/job\n"),
            ("/sys/fs/cgroup/user.slice/job/memory.max", "max\n"),
            ("/sys/fs/cgroup/user.slice/memory.max", "9000\n"),
            ("/sys/fs/cgroup/user.slice/memory.current", "8000\n"),
            ("/sys/fs/cgroup/user.slice/memory.stat", "anon 1000\ninactive_file 4000\nactive_file 3000\n"),
        ];
        assert_eq!(ram_with(&second_version), [9000, 8000]);
        let first_version_in_a_container = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
        ];
        assert_eq!(ram_with(&first_version_in_a_container), [7000, 6500]);
    }
}
