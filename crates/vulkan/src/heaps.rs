//! A device's memory as it really is, from what its driver and the kernel report.

use outcore_system::{AmdPools, GpuPool};

/// A carve-out is planned as VRAM if it is half the size of the GTT, within these bounds. A smaller one is the
/// firmware's default, and too small for a step's working memory beside the desktop.
const LEAST_CARVE_OUT: u64 = 3 << 30;
const AMPLE_CARVE_OUT: u64 = 8 << 30;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heap {
    pub size: u64,
    /// What other programs leave to this one now, with what it holds.
    pub allowed: u64,
    pub used: u64,
}

impl Heap {
    pub fn free(self) -> u64 {
        self.allowed.saturating_sub(self.used)
    }

    /// The kernel's pool behind this heap. Only the driver knows how much of it is this program's.
    fn in_pool(self, pool: GpuPool) -> Self {
        Self { size: pool.total.0, allowed: (pool.free().0 + self.used).min(pool.total.0), used: self.used }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heaps {
    pub vram: Heap,
    /// The RAM that the driver allocates.
    pub host: Heap,
    /// Whether `vram` is the system's RAM.
    pub shares_ram: bool,
    /// Whether `vram` and `host` are the same memory.
    pub are_one: bool,
}

impl Heaps {
    /// Puts an integrated GPU's pools in place of RADV's made-up heaps. RADV still allocates device-local memory from
    /// the carve-out and the rest from the GTT, and holds neither to the size of its heap.
    pub fn with_pools(self, pools: AmdPools) -> Self {
        let host = self.host.in_pool(pools.gtt);
        match pools.vram.total.0 >= (host.size / 2).clamp(LEAST_CARVE_OUT, AMPLE_CARVE_OUT) {
            true => Self { vram: self.vram.in_pool(pools.vram), host, shares_ram: false, are_one: false },
            false => Self { vram: host, host, shares_ram: true, are_one: true },
        }
    }
}

#[cfg(test)]
mod tests {
    use outcore_system::Bytes;

    use super::*;

    #[test]
    fn a_large_carve_out_is_vram_and_a_small_one_is_left_alone() {
        let with = |carve_out: u64, gtt: u64| {
            let made_up = |thirds: u64| Heap { size: (carve_out + gtt) * thirds / 3, allowed: 0, used: 1 << 30 };
            let pool = |gib: u64| GpuPool { total: Bytes(gib << 30), used: Bytes(2 << 30) };
            let heaps = Heaps { vram: made_up(2), host: made_up(1), shares_ram: true, are_one: false };
            let heaps = heaps.with_pools(AmdPools { vram: pool(carve_out), gtt: pool(gtt) });
            assert_eq!(heaps.shares_ram, heaps.are_one);
            ([heaps.vram.allowed, heaps.vram.free(), heaps.host.free()].map(|bytes| bytes >> 30), heaps.shares_ram)
        };
        assert_eq!(with(96, 16), ([95, 94, 14], false));
        assert_eq!(with(16, 56), ([15, 14, 54], false));
        assert_eq!(with(4, 6), ([3, 2, 4], false));
        assert_eq!(with(4, 14), ([13, 12, 12], true));
        assert_eq!(with(2, 120), ([119, 118, 118], true));
    }
}
