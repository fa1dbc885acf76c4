//! Sizes, the machine's memory and disks, and the budgets that hold where none is given. The engine and `wrap` share it.

mod bytes;
mod linux;

pub use bytes::{Bytes, ParseBytesError};
pub use linux::{
    Ram, address_room, free_space, ignores_signal, peak_resident, private_file, private_folder, ram, read_at, write_at,
};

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
