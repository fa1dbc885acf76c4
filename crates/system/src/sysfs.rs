//! What the kernel says of the hardware. These are plain reads of files, so a system without them gives `None`.

use std::fs;
use std::path::Path;

use crate::Bytes;

/// A pool of a GPU's memory, as all programs use it together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuPool {
    pub total: Bytes,
    pub used: Bytes,
}

impl GpuPool {
    pub fn free(self) -> Bytes {
        self.total.saturating_sub(self.used)
    }
}

/// The two pools of a GPU under amdgpu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AmdPools {
    /// An integrated GPU's VRAM is a carve-out, which the firmware keeps from the system.
    pub vram: GpuPool,
    /// The system's RAM that the driver pins.
    pub gtt: GpuPool,
}

/// The pools of the GPU at a PCI address, such as `0000:c5:00.0`.
pub fn amd_pools(pci_address: &str) -> Option<AmdPools> {
    pools_in(&Path::new("/sys/bus/pci/devices").join(pci_address))
}

fn pools_in(device: &Path) -> Option<AmdPools> {
    let bytes = |name: String| fs::read_to_string(device.join(name)).ok()?.trim().parse().ok().map(Bytes);
    let pool = |name: &str| {
        Some(GpuPool { total: bytes(format!("mem_info_{name}_total"))?, used: bytes(format!("mem_info_{name}_used"))? })
    };
    Some(AmdPools { vram: pool("vram")?, gtt: pool("gtt")? })
}

pub fn kernel_release() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/osrelease").ok()?.trim().into())
}

/// The maker's name for the CPU.
pub fn cpu_name() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().into()))
}

/// How many P-cores Intel's CPU has, or how many big ones Arm's has. It is `None` where all cores are alike.
pub fn fast_cores() -> Option<usize> {
    fast_cores_in(Path::new("/sys/devices"))
}

fn fast_cores_in(devices: &Path) -> Option<usize> {
    let list = |path: &str| cpu_list(&fs::read_to_string(devices.join(path)).ok()?);
    let number = |path: String| fs::read_to_string(devices.join(path)).ok()?.trim().parse::<u32>().ok();
    let online = list("system/cpu/online")?;
    let by_capacity = || {
        let capacities = online.iter().map(|cpu| number(format!("system/cpu/cpu{cpu}/cpu_capacity")));
        let capacities = capacities.collect::<Option<Vec<u32>>>()?;
        // Cores of one design differ by a few parts in a hundred, and a little one has under half of a big one's.
        let least = capacities.iter().max()? / 3 * 2;
        Some(online.iter().zip(capacities).filter(|(_, capacity)| *capacity >= least).map(|(&cpu, _)| cpu).collect())
    };
    let fast: Vec<usize> = list("cpu_core/cpus").or_else(by_capacity)?;
    let is_first_of_core = |cpu: &&usize| {
        list(&format!("system/cpu/cpu{cpu}/topology/thread_siblings_list")).is_none_or(|siblings| siblings[0] == **cpu)
    };
    let cores = fast.iter().filter(is_first_of_core).count();
    (cores > 0 && fast.len() < online.len()).then_some(cores)
}

/// Reads a list such as `0-3,8`, which has at least one number.
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    (!cpus.is_empty()).then_some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: impl IntoIterator<Item = (String, String)>) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        }
        root
    }

    #[test]
    fn pools_need_all_four_files() {
        let sizes = [("vram_total", 96), ("vram_used", 1), ("gtt_total", 16), ("gtt_used", 17)];
        let files = sizes.map(|(name, size)| (format!("mem_info_{name}"), size.to_string()));
        let pools = pools_in(tree(files.clone()).path()).unwrap();
        assert_eq!([pools.vram.free(), pools.gtt.total, pools.gtt.free()], [95, 16, 0].map(Bytes));
        assert_eq!(pools_in(tree(files[1..].to_vec()).path()), None);
    }

    #[test]
    fn fast_cores_of_each_make() {
        let found = |online: &str, files: Vec<(String, String)>| {
            let root = tree(files.into_iter().chain([("system/cpu/online".into(), online.into())]));
            fast_cores_in(root.path())
        };
        let p_cores = |list: &str| vec![("cpu_core/cpus".to_string(), list.to_string())];
        let pair = |cpu: usize| {
            (format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"), format!("{}-{}", cpu & !1, cpu | 1))
        };
        let capacities = |all: &[u32]| {
            all.iter().zip(0..).map(|(it, cpu)| (format!("system/cpu/cpu{cpu}/cpu_capacity"), it.to_string())).collect()
        };
        // Core i9-13900K, Core Ultra 7 265K, and RK3588.
        assert_eq!(found("0-31", [p_cores("0-15"), (0..16).map(pair).collect()].concat()), Some(8));
        assert_eq!(found("0-19", p_cores("0-7")), Some(8));
        assert_eq!(found("0-7", capacities(&[414, 414, 414, 414, 1024, 1024, 1002, 1002])), Some(4));
        assert_eq!(found("0-1", capacities(&[1024, 1024])), None);
        for list in ["", "7-0", "0-19", "0-x", "0-99999999999"] {
            assert_eq!(found("0-19", p_cores(list)), None, "{list:?}");
        }
    }
}
