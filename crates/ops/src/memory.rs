//! The memories of a machine, and the ids of the slabs that are allocated in them.

use std::sync::atomic::{AtomicU32, Ordering};

/// A GPU, by its place in the list of a runtime's cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub u32);

/// A memory that slabs can be allocated in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MemoryId {
    /// One GPU's VRAM.
    Device(DeviceId),
    /// RAM that GPUs can address.
    Pinned,
    /// RAM that only the CPU can address. A driver may pin only a part of RAM, and this is the rest.
    Pageable,
}

impl MemoryId {
    pub fn tier(self) -> Tier {
        match self {
            Self::Device(_) => Tier::Vram,
            Self::Pinned | Self::Pageable => Tier::Ram,
        }
    }
}

/// A kind of memory, as users budget it and reports add it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    Vram,
    Ram,
}

impl Tier {
    /// The tier's name in flags and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vram => "vram",
            Self::Ram => "ram",
        }
    }
}

/// The memories that one back end computes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memories {
    /// The back end's own VRAM, if it is a GPU.
    pub device: Option<MemoryId>,
    /// The RAM that both it and the host can address.
    pub host: MemoryId,
}

impl Memories {
    pub const CPU: Self = Self { device: None, host: MemoryId::Pageable };

    pub const fn gpu(device: DeviceId) -> Self {
        Self { device: Some(MemoryId::Device(device)), host: MemoryId::Pinned }
    }

    /// The back end's memory of a tier. The CPU has only its RAM.
    pub fn of(self, tier: Tier) -> MemoryId {
        match tier {
            Tier::Vram => self.device.unwrap_or(self.host),
            Tier::Ram => self.host,
        }
    }
}

/// Whoever numbers a set of slabs, such as one model. It lets many share a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlabOwner(u32);

impl SlabOwner {
    /// An owner that differs from all others in this process.
    pub fn unique() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// An owner chooses its indexes, and keeps them small.
    pub fn slab(self, index: u32) -> SlabId {
        SlabId { owner: self, index }
    }
}

/// One allocation of a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlabId {
    pub owner: SlabOwner,
    pub index: u32,
}
