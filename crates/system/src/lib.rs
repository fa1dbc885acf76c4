//! Every call that is particular to an operating system, with sizes and the budgets that hold where none is given.
//!
//! No other crate makes such a call, but for those of `wrap`, which is only for Linux. A test checks that.

mod bytes;
#[cfg(target_os = "linux")]
mod linux;
mod shared;
mod sysfs;
#[cfg(windows)]
mod windows;

pub use bytes::{Bytes, ParseBytesError};
#[cfg(target_os = "linux")]
pub use linux::*;
use shared::folder_in_variable;
pub use shared::{FileId, FileStamp, Ram, Signal};
pub use sysfs::{AmdPools, GpuPool, amd_pools, cpu_name, fast_cores, kernel_release};
#[cfg(windows)]
pub use windows::*;

/// The VRAM that is left for the desktop.
pub const DEFAULT_HEADROOM: Bytes = Bytes::mib(768);

/// The quota on a disk that has so much `free`.
pub fn default_disk(free: Bytes) -> Bytes {
    Bytes::mib(10 << 10).min(Bytes(free.0 / 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_quota_is_a_tenth_of_a_small_disk() {
        assert_eq!([50 << 10, 500 << 10].map(Bytes::mib).map(default_disk), [5 << 10, 10 << 10].map(Bytes::mib));
    }
}
