//! The program's allocations of VRAM, and the real memory behind them.
//!
//! One that is meant for buffers is chunks. Any other is *whole*: real memory under its own handle, in VRAM if there is
//! room and else in RAM. A resource that cannot be sparse pins the chunk that it lies in. If it crosses two, or cannot use
//! the memory's real type, it gets a piece of its own, and shares no bytes with what it overlaps.

use std::cell::Cell;
use std::ops::Range;

use ash::vk::{self, Handle, StructureType};
use outcore_system::Bytes;
use outcore_wrap::{Ability, AllocationId, Charge, Driver, Error, Residency, Result, Tier, note};

use super::device::Device;
use super::{chain, failure, status};
use crate::process::lock;

const PLACEHOLDER: Bytes = Bytes(4096);

thread_local! {
    /// The types that suit the resource whose needs this thread last asked for, if that cannot be sparse. Its next
    /// allocation is likely for that. A wrong guess costs memory, and changes no result.
    pub static WANTS_WHOLE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Real memory that stays.
struct Piece {
    range: Range<u64>,
    memory: vk::DeviceMemory,
    kind: u32,
    charge: Charge,
}

impl Piece {
    fn free(self, device: &Device, residency: &mut Residency) {
        // SAFETY: the piece is ours, and the program has finished with what it stands for.
        unsafe { device.raw().free_memory(self.memory, None) };
        residency.refund(self.charge);
    }
}

/// What a resource that is not sparse keeps, until it is destroyed.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Pin(Bytes),
    Piece(vk::DeviceMemory),
}

pub struct Memory {
    /// The type that the program asked for.
    kind: u32,
    pub chunks: Option<AllocationId>,
    /// Without chunks, the first is the whole, which the program frees itself.
    pieces: Vec<Piece>,
    /// By the resource's handle.
    claims: Vec<(u64, Claim)>,
}

impl Memory {
    pub fn release(self, device: &Device, residency: &mut Residency) {
        let mut pieces = self.pieces.into_iter();
        if self.chunks.is_none() {
            residency.refund(pieces.next().expect("it has the whole").charge);
        }
        pieces.for_each(|piece| piece.free(device, residency));
        self.chunks.into_iter().for_each(|chunks| residency.free(chunks));
    }

    /// Whether the handle is just what the program asked for.
    pub fn is_as_asked(&self) -> bool {
        self.chunks.is_none() && self.pieces[0].kind == self.kind
    }

    /// Real memory and an offset in it, for a resource at `offset` that cannot be sparse. The program must be awake.
    pub fn settle(
        &mut self,
        device: &Device,
        residency: &mut Residency,
        resource: u64,
        offset: u64,
        needs: vk::MemoryRequirements,
    ) -> Result<(vk::DeviceMemory, u64)> {
        let suits = |kind: u32| needs.memory_type_bits >> kind & 1 == 1;
        let covers = |piece: &&Piece| {
            let is_inside = piece.range.start <= offset && offset + needs.size <= piece.range.end;
            is_inside && suits(piece.kind) && (offset - piece.range.start).is_multiple_of(needs.alignment)
        };
        if let Some(piece) = self.pieces.iter().find(covers) {
            self.claims.push((resource, Claim::Piece(piece.memory)));
            return Ok((piece.memory, offset - piece.range.start));
        }
        let size = Bytes(needs.size);
        if let Some(chunks) = self.chunks
            && let Some((block, within)) = residency.pin(chunks, Bytes(offset), size)?
        {
            if device.mover.chunk_type(block.tier).is_some_and(suits) {
                self.claims.push((resource, Claim::Pin(Bytes(offset))));
                return Ok((vk::DeviceMemory::from_raw(block.handle), within.0));
            }
            residency.unpin(chunks, Bytes(offset));
        }
        let allocate = |kind| device.mover.allocate(size, kind);
        let piece = place(
            device,
            residency,
            offset..offset + needs.size,
            self.kind,
            needs.memory_type_bits,
            &[Tier::Vram, Tier::Ram],
            allocate,
        )?;
        let memory = piece.memory;
        self.pieces.push(piece);
        self.claims.push((resource, Claim::Piece(memory)));
        Ok((memory, 0))
    }

    /// For a resource that has been destroyed.
    pub fn forget(&mut self, device: &Device, residency: &mut Residency, resource: u64) {
        for (_, claim) in self.claims.extract_if(.., |claim| claim.0 == resource) {
            if let (Claim::Pin(offset), Some(chunks)) = (claim, self.chunks) {
                residency.unpin(chunks, offset);
            }
        }
        let is_unused = |piece: &mut Piece| self.claims.iter().all(|claim| claim.1 != Claim::Piece(piece.memory));
        let first_own = usize::from(self.chunks.is_none());
        self.pieces.extract_if(first_own.., is_unused).for_each(|piece| piece.free(device, residency));
    }
}

/// Has `allocate` make real memory of one of the `types`, in the first of the tiers that has one and has room.
/// With none, it must be of the type that was `asked` for.
fn place(
    device: &Device,
    residency: &mut Residency,
    range: Range<u64>,
    asked: u32,
    types: u32,
    tiers: &[Tier],
    allocate: impl Fn(u32) -> Result<vk::DeviceMemory>,
) -> Result<Piece> {
    let size = Bytes(range.end - range.start);
    let create = |tier| {
        let card = &device.mover.card;
        let own = (tier == Tier::Vram).then_some(asked);
        let kind = own.filter(|&own| types >> own & 1 == 1 && card.heaps.heap(own) == card.heaps.main);
        let kind = kind.or(card.heaps.choose(tier, types)).or(own);
        let kind = kind.filter(|&kind| card.has_room(kind, size)).ok_or(Error::NoRoom(size))?;
        Ok((allocate(kind)?, kind))
    };
    let ((memory, kind), charge) = residency.charge(device.card, size, tiers, create)?;
    Ok(Piece { range, memory, kind, charge })
}

/// Whether chunks can stand for it, and the types that it may have as a whole.
unsafe fn options(device: &Device, info: &vk::MemoryAllocateInfo) -> (bool, u32) {
    let known = [
        StructureType::MEMORY_DEDICATED_ALLOCATE_INFO,
        StructureType::MEMORY_ALLOCATE_FLAGS_INFO,
        StructureType::EXPORT_MEMORY_ALLOCATE_INFO,
        StructureType::MEMORY_PRIORITY_ALLOCATE_INFO_EXT,
    ];
    let hint = WANTS_WHOLE.get().filter(|types| types >> info.memory_type_index & 1 == 1);
    // SAFETY: the caller's info is valid.
    unsafe {
        let flags = chain::find::<vk::MemoryAllocateFlagsInfo>(info.p_next).unwrap_or_default().flags;
        let is_plain = vk::MemoryAllocateFlags::DEVICE_ADDRESS.contains(flags)
            && chain::kinds(info.p_next).all(|kind| known.contains(&kind))
            && device.mover.card.heaps.is_ordinary_vram(info.memory_type_index);
        let vk::MemoryDedicatedAllocateInfo { image, buffer, .. } = chain::find(info.p_next).unwrap_or_default();
        let is_private =
            chain::find::<vk::ExportMemoryAllocateInfo>(info.p_next).is_none_or(|it| it.handle_types.is_empty());
        match (image.is_null(), buffer.is_null()) {
            _ if !is_plain => (false, 0),
            (false, _) => (false, device.raw().get_image_memory_requirements(image).memory_type_bits),
            (_, false) => (
                is_private && lock(&device.buffers).contains_key(&buffer),
                device.raw().get_buffer_memory_requirements(buffer).memory_type_bits,
            ),
            _ => (is_private && hint.is_none(), hint.unwrap_or(!0)),
        }
    }
}

unsafe fn make(
    device: &Device,
    info: &vk::MemoryAllocateInfo,
    allocator: Option<&vk::AllocationCallbacks>,
) -> Result<(vk::DeviceMemory, Memory)> {
    let (size, kind, mover) = (Bytes(info.allocation_size), info.memory_type_index, &device.mover);
    if size > outcore_wrap::Settings::NO_CAP {
        return Err(Error::NoRoom(size));
    }
    // SAFETY: the info is the program's, with another type only if that suits its resource.
    let allocate =
        |info: &_| unsafe { device.raw().allocate_memory(info, allocator) }.map_err(failure("vkAllocateMemory", size));
    // SAFETY: the caller's info is valid.
    let ((may_be_chunks, types), mut residency) = (unsafe { options(device, info) }, device.program.awake()?);
    let mut tiers = [Tier::Vram, Tier::Ram];
    if let Some(sparse) = mover.sparse.filter(|_| may_be_chunks && mover.ability() > Ability::Places) {
        match residency.allocate(device.card, Bytes(size.0.next_multiple_of(sparse.page)), 0) {
            Err(Error::NoRoom(_)) if mover.ability() == Ability::Sleeps => tiers.reverse(),
            chunks => {
                let (chunks, small) = (chunks?, mover.card.heaps.staging(!0).expect("a card has some"));
                let placeholder =
                    vk::MemoryAllocateInfo::default().allocation_size(PLACEHOLDER.0).memory_type_index(small);
                let handle = allocate(&placeholder).inspect_err(|_| residency.free(chunks))?;
                return Ok((handle, Memory { kind, chunks: Some(chunks), pieces: Vec::new(), claims: Vec::new() }));
            }
        }
    } else if may_be_chunks && !residency.suits_vram(device.card, size)? {
        tiers.reverse();
    }
    let whole =
        place(device, &mut residency, 0..size.0, kind, types, &tiers, |kind| allocate(&info.memory_type_index(kind)))?;
    Ok((whole.memory, Memory { kind, chunks: None, pieces: vec![whole], claims: Vec::new() }))
}

pub unsafe extern "system" fn allocate(
    handle: vk::Device,
    info: *const vk::MemoryAllocateInfo,
    allocator: *const vk::AllocationCallbacks,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let imports = [StructureType::IMPORT_MEMORY_FD_INFO_KHR, StructureType::IMPORT_MEMORY_HOST_POINTER_INFO_EXT];
        let is_anothers = chain::kinds((*info).p_next).any(|kind| imports.contains(&kind));
        if is_anothers || !device.mover.card.heaps.is_vram((*info).memory_type_index) {
            return (device.raw().fp_v1_0().allocate_memory)(handle, info, allocator, out);
        }
        let keep = |(made, memory)| {
            lock(&device.memories).insert(made, memory);
            *out = made;
        };
        status(make(&device, &*info, allocator.as_ref()).map(keep), vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
    }
}

pub unsafe extern "system" fn free(
    handle: vk::Device,
    memory: vk::DeviceMemory,
    allocator: *const vk::AllocationCallbacks,
) {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        let own = lock(&device.memories).remove(&memory);
        device.raw().free_memory(memory, allocator.as_ref());
        if let Some(own) = own {
            own.release(&device, &mut device.program.lock());
        }
    }
}

/// Exportable memory may have gone to RAM, since programs ask for that and seldom use it. But whoever imports an opaque
/// handle names the type that the program asked for.
pub unsafe extern "system" fn export(
    handle: vk::Device,
    info: *const vk::MemoryGetFdInfoKHR,
    out: *mut i32,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let (device, is_opaque) =
            (Device::of(handle), (*info).handle_type == vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD);
        if is_opaque && lock(&device.memories).get(&(*info).memory).is_some_and(|memory| !memory.is_as_asked()) {
            note("the program exports memory that had no room in VRAM\n  raise --vram");
            return vk::Result::ERROR_OUT_OF_HOST_MEMORY;
        }
        (device.exports.get_memory_fd_khr)(handle, info, out)
    }
}
