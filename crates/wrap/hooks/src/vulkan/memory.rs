//! The program's allocations of VRAM, and the real memory behind them.
//!
//! One that is meant for buffers is chunks. Any other is *whole*: real memory under its own handle, in VRAM if there is
//! room and else in RAM. A resource that cannot be sparse pins its bytes in one block, where all that overlap it find them.
//! If no block can suit it, its bind fails, unless Vulkan lets nothing else read its bytes: then it gets a piece of its own.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;

use ash::vk::{self, Handle, StructureType};
use outcore_residency::{Ability, AllocationId, Charge, Driver, Error, Pin, Residency, Result, Tier, note};
use outcore_system::Bytes;

use super::device::Device;
use super::{chain, failure, status};
use crate::process::lock;

const PLACEHOLDER: Bytes = Bytes(4096);
/// How long a bind waits for the program's work, when chunks that are in use have to be joined.
const JOIN_PATIENCE: Duration = Duration::from_secs(5);

thread_local! {
    /// The types that suit the resource whose needs this thread last asked for, if that cannot be sparse. Its next
    /// allocation is likely for that. A wrong guess costs memory, and changes no result.
    pub static WANTS_WHOLE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Which other resources can read a resource's bytes, by Vulkan's rules for memory aliasing.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// A buffer or a linear image, whose bytes any other such resource can read.
    Linear,
    /// An image in the driver's own layout that a like image can read, even one that is made after it is destroyed.
    Aliased,
    /// An image in the driver's own layout, or a video session, whose bytes are undefined to all else.
    Private,
}

/// What is being bound, if it cannot be a view of chunks.
#[derive(Clone, Copy)]
pub struct Resource {
    pub handle: u64,
    pub layout: Layout,
    pub needs: vk::MemoryRequirements,
    /// Such buffers are packed among those that can move, so each pins no more than its own chunk.
    pub is_small_buffer: bool,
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
#[derive(PartialEq)]
enum Claim {
    Pin(Range<Bytes>),
    Piece(vk::DeviceMemory),
}

pub struct Memory {
    /// The type that the program asked for.
    kind: u32,
    pub chunks: Option<AllocationId>,
    /// Without chunks, the first is the whole, which the program frees itself. The others are of private resources.
    pieces: Vec<Piece>,
    /// By the resource's handle.
    claims: HashMap<u64, Vec<Claim>>,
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
        resource: Resource,
        offset: u64,
    ) -> Result<(vk::DeviceMemory, u64)> {
        let needs = resource.needs;
        let range = offset..offset + needs.size;
        let covers = |piece: &&Piece| {
            let is_inside = piece.range.start <= range.start && range.end <= piece.range.end;
            let suits = needs.memory_type_bits >> piece.kind & 1 == 1;
            is_inside && suits && (offset - piece.range.start).is_multiple_of(needs.alignment)
        };
        let is_private = resource.layout == Layout::Private;
        let usable = if is_private { self.pieces.len() } else { self.first_private_piece() };
        if let Some(piece) = self.pieces[..usable].iter().find(covers) {
            let found = (piece.memory, offset - piece.range.start);
            self.claim(resource, Claim::Piece(found.0));
            return Ok(found);
        }
        match self.pin(device, residency, resource, offset) {
            Err(Error::CannotJoin | Error::NoRoom(_) | Error::Busy) if is_private => {}
            pinned => return pinned,
        }
        let allocate = |kind| device.mover.allocate(Bytes(needs.size), kind);
        let tiers = [Tier::Vram, Tier::Ram];
        let piece = place(device, residency, range, self.kind, needs.memory_type_bits, &tiers, allocate)?;
        let memory = piece.memory;
        self.pieces.push(piece);
        self.claim(resource, Claim::Piece(memory));
        Ok((memory, 0))
    }

    fn pin(
        &mut self,
        device: &Device,
        residency: &mut Residency,
        resource: Resource,
        offset: u64,
    ) -> Result<(vk::DeviceMemory, u64)> {
        let (chunks, sparse) = self.chunks.zip(device.mover.sparse).ok_or(Error::CannotJoin)?;
        let needs = resource.needs;
        let suits =
            |&tier: &Tier| device.mover.chunk_type(tier).is_some_and(|kind| needs.memory_type_bits >> kind & 1 == 1);
        let pin = Pin {
            range: Bytes(offset)..Bytes(offset + needs.size),
            alignment: Bytes(needs.alignment),
            page: Bytes(sparse.page),
            tiers: [Tier::Vram, Tier::Ram].into_iter().filter(suits).collect(),
            leaves_room: !resource.is_small_buffer,
        };
        let (block, within) = residency.pin(chunks, &pin, JOIN_PATIENCE)?;
        // A copy through buffers need not keep the driver's own layout, so such a pin lasts as long as the memory.
        if resource.layout != Layout::Aliased {
            self.claim(resource, Claim::Pin(pin.range));
        }
        Ok((vk::DeviceMemory::from_raw(block.handle), within.0))
    }

    fn claim(&mut self, resource: Resource, claim: Claim) {
        self.claims.entry(resource.handle).or_default().push(claim);
    }

    fn first_private_piece(&self) -> usize {
        usize::from(self.chunks.is_none())
    }

    /// For a resource that has been destroyed.
    pub fn forget(&mut self, device: &Device, residency: &mut Residency, resource: u64) {
        for claim in self.claims.remove(&resource).unwrap_or_default() {
            if let (Claim::Pin(range), Some(chunks)) = (claim, self.chunks) {
                residency.unpin(chunks, range);
            }
        }
        let first_private = self.first_private_piece();
        let is_unused =
            |piece: &mut Piece| self.claims.values().flatten().all(|claim| *claim != Claim::Piece(piece.memory));
        self.pieces.extract_if(first_private.., is_unused).for_each(|piece| piece.free(device, residency));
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
    let size = Bytes(info.allocation_size);
    let kind = info.memory_type_index;
    let mover = &device.mover;
    if size > outcore_residency::Settings::NO_CAP {
        return Err(Error::NoRoom(size));
    }
    // SAFETY: the info is the program's, with another type only if that suits its resource.
    let allocate =
        |info: &_| unsafe { device.raw().allocate_memory(info, allocator) }.map_err(failure("vkAllocateMemory", size));
    // SAFETY: the caller's info is valid.
    let (may_be_chunks, types) = unsafe { options(device, info) };
    let mut residency = device.program.awake()?;
    let mut tiers = [Tier::Vram, Tier::Ram];
    if let Some(sparse) = mover.sparse.filter(|_| may_be_chunks && mover.ability() > Ability::Places) {
        match residency.allocate(device.card, Bytes(size.0.next_multiple_of(sparse.page)), 0) {
            Err(Error::NoRoom(_)) if mover.ability() == Ability::Sleeps => tiers.reverse(),
            chunks => {
                let chunks = chunks?;
                let small = mover.card.heaps.staging(!0).expect("a card has some");
                let placeholder =
                    vk::MemoryAllocateInfo::default().allocation_size(PLACEHOLDER.0).memory_type_index(small);
                let handle = allocate(&placeholder).inspect_err(|_| residency.free(chunks))?;
                return Ok((handle, Memory { kind, chunks: Some(chunks), pieces: Vec::new(), claims: HashMap::new() }));
            }
        }
    } else if may_be_chunks && !residency.suits_vram(device.card, size)? {
        tiers.reverse();
    }
    let whole =
        place(device, &mut residency, 0..size.0, kind, types, &tiers, |kind| allocate(&info.memory_type_index(kind)))?;
    Ok((whole.memory, Memory { kind, chunks: None, pieces: vec![whole], claims: HashMap::new() }))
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

/// The handle of chunks is a placeholder's, which has none of their bytes. A call that would reach those is refused.
fn refuses_handle(device: &Device, memory: vk::DeviceMemory, deed: &str) -> bool {
    let is_placeholder = lock(&device.memories).get(&memory).is_some_and(|memory| memory.chunks.is_some());
    if is_placeholder {
        note(format_args!("the program {deed}, and that memory may move\n  run it without wrap"));
    }
    is_placeholder
}

const MAPS_VRAM: &str = "maps VRAM of a type that it was not shown as mappable";

pub unsafe extern "system" fn map(
    handle: vk::Device,
    memory: vk::DeviceMemory,
    offset: u64,
    size: u64,
    flags: vk::MemoryMapFlags,
    out: *mut *mut c_void,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        if refuses_handle(&device, memory, MAPS_VRAM) {
            return vk::Result::ERROR_MEMORY_MAP_FAILED;
        }
        (device.raw().fp_v1_0().map_memory)(handle, memory, offset, size, flags, out)
    }
}

pub unsafe extern "system" fn map2(
    handle: vk::Device,
    info: *const vk::MemoryMapInfoKHR,
    out: *mut *mut c_void,
) -> vk::Result {
    // SAFETY: see the layer's module.
    unsafe {
        let device = Device::of(handle);
        if refuses_handle(&device, (*info).memory, MAPS_VRAM) {
            return vk::Result::ERROR_MEMORY_MAP_FAILED;
        }
        (device.mapping.map_memory2_khr)(handle, info, out)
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
        let device = Device::of(handle);
        let is_opaque = (*info).handle_type == vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;
        if refuses_handle(&device, (*info).memory, "exports memory that it did not allocate for export") {
            return vk::Result::ERROR_OUT_OF_HOST_MEMORY;
        }
        if is_opaque && lock(&device.memories).get(&(*info).memory).is_some_and(|memory| !memory.is_as_asked()) {
            note("the program exports memory that had no room in VRAM\n  raise --vram");
            return vk::Result::ERROR_OUT_OF_HOST_MEMORY;
        }
        (device.exports.get_memory_fd_khr)(handle, info, out)
    }
}
