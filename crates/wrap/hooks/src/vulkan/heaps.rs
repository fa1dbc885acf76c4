//! A card's memory types, and how the program is shown them.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use outcore_residency::Tier;
use outcore_system::Bytes;

const MAPPABLE: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());
const HOST_FLAGS: Flags = Flags::from_raw(MAPPABLE.as_raw() | Flags::HOST_CACHED.as_raw());

#[derive(Clone, Copy)]
pub struct Heaps {
    real: vk::PhysicalDeviceMemoryProperties,
    /// The largest of the card's own.
    pub main: usize,
}

impl Heaps {
    /// None for a device whose memory is all of one sort, as an integrated one's is.
    pub fn of(real: vk::PhysicalDeviceMemoryProperties) -> Option<Self> {
        let heaps = real.memory_heaps_as_slice().iter().enumerate();
        let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let heaps = Self { real, main: own.max_by_key(|(_, heap)| heap.size)?.0 };
        heaps.choose(Tier::Vram, !0).and(heaps.staging(!0)).map(|_| heaps)
    }

    pub fn heap(&self, kind: u32) -> usize {
        self.real.memory_types[kind as usize].heap_index as usize
    }

    /// The most RAM that the driver maps for the card, which on AMD's is half of the machine's.
    pub fn ram_size(&self) -> Bytes {
        Bytes(self.choose(Tier::Ram, !0).map_or(0, |kind| self.real.memory_heaps[self.heap(kind)].size))
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.real.memory_heaps[self.main].size)
    }

    fn flags(&self, kind: u32) -> Flags {
        self.real.memory_types_as_slice().get(kind as usize).map_or(Flags::empty(), |kind| kind.property_flags)
    }

    fn among(&self, bits: u32) -> impl Iterator<Item = u32> {
        (0..self.real.memory_type_count).filter(move |kind| bits >> kind & 1 == 1)
    }

    pub fn is_vram(&self, kind: u32) -> bool {
        self.flags(kind).contains(Flags::DEVICE_LOCAL)
    }

    /// Whether any VRAM or RAM serves as well as this type, as the program sees it.
    pub fn is_ordinary_vram(&self, kind: u32) -> bool {
        self.flags(kind) & !HOST_FLAGS == Flags::DEVICE_LOCAL
    }

    fn first(&self, bits: u32, preferred: &[Flags]) -> Option<u32> {
        preferred.iter().find_map(|&flags| self.among(bits).find(|&kind| self.flags(kind) == flags))
    }

    /// The type among `bits` that the GPU reads fastest in a tier. RAM without flags is slower, and is all that NVIDIA's
    /// images can have.
    pub fn choose(&self, tier: Tier, bits: u32) -> Option<u32> {
        match tier {
            Tier::Vram => self.first(bits, &[Flags::DEVICE_LOCAL]),
            Tier::Ram => self.first(bits, &[MAPPABLE, HOST_FLAGS, Flags::empty()]),
        }
    }

    /// RAM that the CPU reads fast.
    pub fn staging(&self, bits: u32) -> Option<u32> {
        self.first(bits, &[HOST_FLAGS, MAPPABLE])
    }

    /// The types keep their numbers, which drivers' answers refer to. No VRAM is mappable, since a pointer to it could
    /// follow no move: such types become ordinary ones of the main heap.
    pub fn shown(&self, size: Bytes) -> vk::PhysicalDeviceMemoryProperties {
        let mut shown = self.real;
        shown.memory_heaps[self.main].size = size.0;
        for kind in shown.memory_types.iter_mut().filter(|kind| kind.property_flags.contains(Flags::DEVICE_LOCAL)) {
            (kind.property_flags, kind.heap_index) = (kind.property_flags & !HOST_FLAGS, self.main as u32);
        }
        shown
    }
}
