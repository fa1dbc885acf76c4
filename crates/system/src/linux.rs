//! What the operating system knows of memory and disks.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total: Bytes,
    /// What this process could take without swapping, or passing the limit of a control group.
    pub available: Bytes,
}

impl Ram {
    /// What is left to the rest of the machine, where no budget is given.
    pub fn floor(self) -> Bytes {
        Bytes(self.available.0 / 16)
    }
}

/// The files of one version of control groups.
struct Hierarchy {
    /// How `/proc/self/cgroup` names it.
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

pub fn peak_resident() -> Option<Bytes> {
    kibibytes(&fs::read_to_string("/proc/self/status").ok()?, "VmHWM:")
}

/// How much more this process may map, if it has a limit on its address space or on its data.
pub fn address_room() -> Option<Bytes> {
    let room = |(resource, used): (Resource, &str)| {
        let limit = Bytes(getrlimit(resource).current?);
        Some(limit.saturating_sub(kibibytes(&fs::read_to_string("/proc/self/status").ok()?, used)?))
    };
    [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")].into_iter().filter_map(room).min()
}

/// Whether this process ignores the signal with this number, as it does SIGHUP under `nohup`.
pub fn ignores_signal(number: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}

/// What the disk has free that has this folder, or would have it.
pub fn free_space(folder: &Path) -> Option<Bytes> {
    let disk = std::path::absolute(folder).ok()?.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    Some(Bytes(disk.f_bavail.saturating_mul(disk.f_frsize)))
}

/// Makes a folder that only this user can enter. One that is another's is refused, since its files could be forged.
pub fn private_folder(folder: &Path) -> io::Result<()> {
    const MODE: u32 = 0o700;
    DirBuilder::new().recursive(true).mode(MODE).create(folder)?;
    match fs::metadata(folder)? {
        found if found.uid() != rustix::process::geteuid().as_raw() => Err(io::Error::other("it is another user's")),
        found if found.mode() & 0o077 != 0 => fs::set_permissions(folder, Permissions::from_mode(MODE)),
        _ => Ok(()),
    }
}

pub fn private_file() -> OpenOptions {
    File::options().read(true).write(true).mode(0o600).clone()
}

pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

fn ram_from(read: &dyn Fn(&Path) -> Option<String>) -> Option<Ram> {
    let memory = read(Path::new("/proc/meminfo"))?;
    let mut ram = Ram { total: kibibytes(&memory, "MemTotal:")?, available: kibibytes(&memory, "MemAvailable:")? };
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let Some(kind) = HIERARCHIES.iter().find(|kind| controllers.split(',').any(|name| name == kind.controller))
        else {
            continue;
        };
        // Any ancestor may set the limit, and a container sees its own group as the root.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let file = |name: &str| read(&Path::new(kind.root).join(group).join(name));
            let number = |name: &str| file(name)?.trim().parse().ok().map(Bytes);
            let Some(limit) = kind.limits.iter().filter_map(|name| number(name)).min() else { continue };
            let statistics = file("memory.stat").unwrap_or_default();
            let cache = kind.cache.iter().filter_map(|key| field(&statistics, key)).sum();
            let held = number(kind.usage).unwrap_or_default().saturating_sub(Bytes(cache));
            ram = Ram { total: ram.total.min(limit), available: ram.available.min(limit.saturating_sub(held)) };
        }
    }
    Some(ram)
}

/// The number on the line that starts with `key`.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&word| word == key).and(words.next()))?.parse().ok()
}

fn kibibytes(text: &str, key: &str) -> Option<Bytes> {
    field(text, key).map(|count| Bytes(count << 10))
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
