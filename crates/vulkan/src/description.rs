//! A device as plain data, and the choices that follow from that alone.

use std::cmp::Reverse;
use std::fmt;

use ash::vk::{self, MemoryPropertyFlags as Flags};
use outcore_ops::{DeviceId, Error, Tier};

use crate::chip::Chip;
use crate::workarounds::Workarounds;
use crate::{Features, Workaround};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    Software,
    Integrated,
    Discrete,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Software => "software",
            Self::Integrated => "integrated",
            Self::Discrete => "discrete",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Description {
    /// The `N` of `--device vulkan:N`.
    pub index: usize,
    pub name: String,
    pub driver: String,
    pub kind: DeviceKind,
    /// The vendor's id, and the device's.
    pub pci_id: [u32; 2],
    pub api_version: [u32; 3],
    /// Whether it is an integrated GPU so small that `--device auto` takes the CPU.
    pub weaker_than_cpu: bool,
    /// What the device lacks, if it cannot run outcore.
    pub unusable: Option<String>,
    /// Bytes of VRAM. If the device `shares_ram`, this is the system's RAM over again.
    pub vram: u64,
    pub vram_free: u64,
    pub max_allocation: u64,
    /// The most RAM that the driver itself allocates, which is often half of the system's.
    pub host_heap: u64,
    /// What other programs leave of `host_heap`. Past this, AMD's driver still allocates, and then loses the device.
    pub host_free: u64,
    /// Whether `vram` is the system's RAM. An integrated GPU's large carve-out is not.
    pub shares_ram: bool,
    /// Whether `host_heap` and `vram` are the same memory. Some drivers part the system's RAM into two heaps.
    pub one_heap: bool,
    pub features: Features,
    /// What its VRAM is known as, once it is open. It differs for each card of a runtime, even if two are one GPU.
    pub id: DeviceId,
    pub(crate) hardware: Hardware,
    pub(crate) chip: Chip,
    pub(crate) queues: Vec<QueueId>,
    pub(crate) memory_types: Vec<MemoryType>,
    pub(crate) reports_statistics: bool,
}

/// The device's flag and its name.
impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "vulkan:{} ({})", self.index, self.name)
    }
}

impl Description {
    pub fn workarounds(&self) -> Vec<Workaround> {
        self.hardware.workarounds.iter().collect()
    }

    /// The rest of what outcore has made of the device, for a bug report. Each fact has a name and a text.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let Hardware { shared_bytes, max_threads, submission_work, units, .. } = self.hardware;
        let copies = match self.queues[..] {
            [kernels, copies] if kernels.family == copies.family => "on a second compute queue",
            [_, _] => "on a queue of another family",
            _ => "on the kernels' queue",
        };
        let unit_shape =
            |units: MatrixUnits| format!("{}x{}x{} in {} lanes", units.m, units.n, units.float_k, units.lanes);
        let facts = [
            ("design", Some(format!("{:?}", self.chip.design))),
            ("compute_units", self.chip.compute_units.map(|count| count.to_string())),
            ("shared_bytes", Some(shared_bytes.to_string())),
            ("workgroup_threads", Some(max_threads.to_string())),
            ("matrix_units", units.map(unit_shape)),
            ("submission_multiply_adds", Some(submission_work.to_string())),
            ("copies", Some(copies.into())),
        ];
        facts.into_iter().filter_map(|(name, text)| Some((name, text?))).collect()
    }

    /// The same device, which once it is open keeps what [`crate::Gpu::kernel_statistics`] gives.
    #[doc(hidden)]
    pub fn with_statistics(self) -> Self {
        Self { reports_statistics: true, ..self }
    }

    /// For tests: the same device, with the kernels of a workaround, and with submissions of this many multiply-adds.
    #[doc(hidden)]
    pub fn posing(mut self, workaround: Workaround, submission_work: u64) -> Self {
        let workarounds = self.hardware.workarounds.with(workaround);
        self.hardware = Hardware { workarounds, submission_work, has_pcie: true, ..self.hardware };
        self
    }

    pub(crate) fn lost(&self) -> Error {
        Error::CardLost { card: self.to_string() }
    }
}

/// The limits of a device that its kernels are shaped to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub shared_bytes: usize,
    pub max_threads: usize,
    pub software: bool,
    /// Whether it reaches RAM over PCIe.
    pub has_pcie: bool,
    /// Whether a thread may have 255 registers, as on NVIDIA's cards. A software driver has no limit.
    pub has_many_registers: bool,
    /// The most multiply-adds in one submission.
    pub submission_work: u64,
    pub workarounds: Workarounds,
    /// The matrix units, if the device has either matrix feature.
    pub units: Option<MatrixUnits>,
}

/// Matrix units, which multiply `m` by `k` with `k` by `n` in subgroups of `lanes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MatrixUnits {
    pub m: usize,
    pub n: usize,
    pub float_k: usize,
    pub integer_k: Option<usize>,
    pub lanes: usize,
    /// Whether results may be f16 too.
    pub has_half_results: bool,
}

impl MatrixUnits {
    /// Chooses from the `[m, n, k]` on offer for f16 into f32, for f16 into f16, and for int8. The integer kernel
    /// scales its sums in float fragments, so both must have one `m` and `n`. All must divide a page of 16 positions,
    /// or a block of 32 inputs.
    pub fn choose(floats: &[[usize; 3]], halves: &[[usize; 3]], integers: &[[usize; 3]], lanes: usize) -> Option<Self> {
        let fitting = floats.iter().filter(|shape| shape.iter().all(|side| [8, 16].contains(side)));
        let candidates = fitting.map(|&[m, n, float_k]| {
            let integer_k = [32, 16, 8].into_iter().find(|&k| integers.contains(&[m, n, k]));
            Self { m, n, float_k, integer_k, lanes, has_half_results: halves.contains(&[m, n, float_k]) }
        });
        candidates.max_by_key(|units| (units.integer_k.is_some(), units.m * units.n * units.float_k))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct MemoryType {
    pub flags: vk::MemoryPropertyFlags,
    pub heap_bytes: u64,
}

// ash prints flags only with its feature `debug`, which is slow to build.
impl std::fmt::Debug for MemoryType {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "flags {:#x} in a heap of {} bytes", self.flags.as_raw(), self.heap_bytes)
    }
}

/// The best of the memory types in the bit set `allowed`, for a tier.
pub(crate) fn memory_type(types: &[MemoryType], allowed: u32, tier: Tier) -> Option<usize> {
    let plain = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let needed = match tier {
        Tier::Vram => Flags::DEVICE_LOCAL,
        Tier::Ram => Flags::HOST_VISIBLE | Flags::HOST_COHERENT,
    };
    let usable = (0..types.len()).filter(|&i| allowed >> i & 1 == 1 && plain.contains(types[i].flags));
    usable.filter(|&i| types[i].flags.contains(needed)).min_by_key(|&i| {
        let MemoryType { flags, heap_bytes } = types[i];
        match tier {
            Tier::Vram => (false, Reverse(heap_bytes), flags.contains(Flags::HOST_VISIBLE)),
            Tier::Ram => (!flags.contains(Flags::HOST_CACHED), Reverse(0), flags.contains(Flags::DEVICE_LOCAL)),
        }
    })
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueId {
    pub family: u32,
    pub index: u32,
}

/// The queue for kernels, and then one whose copies run beside them, if there is one.
pub(crate) fn queues(families: &[vk::QueueFamilyProperties]) -> Vec<QueueId> {
    use vk::QueueFlags as Work;
    let numbered = (0..).zip(families);
    let mut computing = numbered.clone().filter(|(_, family)| family.queue_flags.contains(Work::COMPUTE));
    // A family without graphics holds the desktop up less.
    let Some((own, family)) = computing.clone().min_by_key(|(_, family)| family.queue_flags.contains(Work::GRAPHICS))
    else {
        return Vec::new();
    };
    // These say what else a copy engine can do, and do not make it another kind of engine.
    let extras = Work::SPARSE_BINDING | Work::PROTECTED;
    let copying = numbered.clone().find(|(_, family)| family.queue_flags & !extras == Work::TRANSFER);
    // Not every driver offers its copy engine.
    let second = (family.queue_count > 1).then_some(QueueId { family: own, index: 1 });
    let other = computing.find(|(family, _)| *family != own);
    let first_of = |(family, _)| QueueId { family, index: 0 };
    let copying = copying.map(first_of).or(second).or(other.map(first_of));
    [QueueId { family: own, index: 0 }].into_iter().chain(copying).collect()
}

/// The device for `--device auto`: a discrete card before an integrated one, and never one that is slower than the CPU.
pub fn choose(devices: &[Description]) -> Option<&Description> {
    let usable = devices.iter().filter(|device| device.unusable.is_none() && device.kind != DeviceKind::Software);
    usable.filter(|device| !device.weaker_than_cpu).min_by_key(|device| Reverse((device.kind, device.vram)))
}

/// The card that `--device auto` may add to the `first`: the other discrete one with the most free VRAM.
pub fn choose_second<'a>(devices: &'a [Description], first: &Description) -> Option<&'a Description> {
    let is_card = |device: &Description| device.unusable.is_none() && device.kind == DeviceKind::Discrete;
    // Two drivers of one card list it twice.
    let is_other = |device: &Description| {
        device.index != first.index && (device.pci_id != first.pci_id || device.driver == first.driver)
    };
    let others = devices.iter().filter(|device| is_card(first) && is_card(device) && is_other(device));
    others.min_by_key(|device| Reverse(device.vram_free))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn device(name: &str, kind: DeviceKind, vram: u64) -> Description {
        Description {
            index: 0,
            id: DeviceId(0),
            name: name.into(),
            driver: String::new(),
            kind,
            pci_id: [0; 2],
            api_version: [1, 3, 0],
            weaker_than_cpu: false,
            unusable: None,
            vram,
            vram_free: vram,
            max_allocation: GIB,
            host_heap: GIB,
            host_free: GIB,
            shares_ram: false,
            one_heap: false,
            features: Features::NONE,
            hardware: Hardware {
                shared_bytes: 32768,
                max_threads: 1024,
                software: false,
                has_many_registers: false,
                has_pcie: true,
                submission_work: 1,
                workarounds: Workarounds::default(),
                units: None,
            },
            chip: Chip { design: crate::chip::Design::Other, kind, compute_units: None },
            queues: Vec::new(),
            memory_types: Vec::new(),
            reports_statistics: false,
        }
    }

    #[test]
    fn the_discrete_card_is_chosen_in_any_order() {
        let mut devices = vec![
            device("integrated", DeviceKind::Integrated, 32 * GIB),
            device("software", DeviceKind::Software, 64 * GIB),
            device("discrete", DeviceKind::Discrete, 8 * GIB),
            Description { unusable: Some("Vulkan 1.2".into()), ..device("old", DeviceKind::Discrete, 12 * GIB) },
        ];
        for _ in 0..devices.len() {
            devices.rotate_left(1);
            assert_eq!(choose(&devices).unwrap().name, "discrete");
        }
        assert_eq!(choose(&devices[..2]).unwrap().name, "integrated");
        assert!(choose(&devices[1..2]).is_none());
        devices[0].weaker_than_cpu = true;
        assert!(choose(&devices[..2]).is_none());
    }

    #[test]
    fn weights_go_to_the_plain_heap_and_pinned_memory_is_cached() {
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let types = [
            (Flags::DEVICE_LOCAL | mapped, GIB / 4),
            (Flags::DEVICE_LOCAL | Flags::DEVICE_COHERENT_AMD, 12 * GIB),
            (mapped, 16 * GIB),
            (Flags::DEVICE_LOCAL | mapped, 12 * GIB),
            (Flags::DEVICE_LOCAL, 12 * GIB),
            (mapped | Flags::HOST_CACHED, 16 * GIB),
        ]
        .map(|(flags, heap_bytes)| MemoryType { flags, heap_bytes });
        assert_eq!(memory_type(&types, !0, Tier::Vram), Some(4));
        assert_eq!(memory_type(&types, !0, Tier::Ram), Some(5));
        assert_eq!(memory_type(&types, 0b11111, Tier::Ram), Some(2));
        assert_eq!(memory_type(&types, 0b100, Tier::Vram), None);
    }

    #[test]
    fn copies_get_a_queue_of_their_own_where_there_is_any() {
        use vk::QueueFlags as Work;
        let chosen = |families: &[(Work, u32)]| {
            let family =
                |&(queue_flags, queue_count)| vk::QueueFamilyProperties { queue_flags, queue_count, ..<_>::default() };
            let queues = queues(&families.iter().map(family).collect::<Vec<_>>());
            queues.iter().map(|queue| [queue.family, queue.index]).collect::<Vec<_>>()
        };
        let compute = Work::COMPUTE | Work::TRANSFER;
        let copy = Work::TRANSFER | Work::SPARSE_BINDING;
        let all = compute | Work::GRAPHICS;
        assert_eq!(chosen(&[(all, 16), (copy, 2), (compute, 8)]), [[2, 0], [1, 0]]);
        assert_eq!(chosen(&[(all, 1), (compute, 4), (Work::SPARSE_BINDING, 1)]), [[1, 0], [1, 1]]);
        assert_eq!(chosen(&[(all, 1), (compute, 1), (copy | Work::PROTECTED, 1)]), [[1, 0], [2, 0]]);
        assert_eq!(chosen(&[(all, 1), (compute, 1)]), [[1, 0], [0, 0]]);
        assert_eq!(chosen(&[(all, 1)]), [[0, 0]]);
        assert!(chosen(&[(copy, 1)]).is_empty());
    }

    #[test]
    fn matrix_shapes_of_each_make() {
        let chosen = |floats: &[[usize; 3]], integers: &[[usize; 3]]| {
            MatrixUnits::choose(floats, floats, integers, 32)
                .map(|units| (units.m, units.n, units.float_k, units.integer_k))
        };
        let nvidia = chosen(&[[16, 8, 8], [16, 16, 16], [16, 8, 16]], &[[16, 16, 32], [16, 8, 32], [8, 8, 32]]);
        assert_eq!(nvidia, Some((16, 16, 16, Some(32))));
        assert_eq!(chosen(&[[16, 16, 16]], &[[16, 16, 16]]), Some((16, 16, 16, Some(16))));
        assert_eq!(chosen(&[[8, 16, 16]], &[[8, 16, 32]]), Some((8, 16, 16, Some(32))));
        assert_eq!(chosen(&[[16, 16, 16]], &[]), Some((16, 16, 16, None)));
        assert_eq!(chosen(&[[64, 64, 16]], &[[64, 64, 32]]), None);
    }
}
