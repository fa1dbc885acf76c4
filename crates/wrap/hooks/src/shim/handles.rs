//! The program's own use of the virtual memory functions. Its handles stand for chunks, and its mappings are views.

use std::collections::BTreeMap;
use std::time::Duration;

use outcore_residency::{
    Ability, AllocationId, Charge, Driver, Program, Residency, Result, Settings, Tier, View, note,
};
use outcore_system::Bytes;

use super::card::access_of;
use super::entry::Call;
use super::probe::Freed;
use super::runtime::{
    Access, CREATE, GRANULARITY, Location, ON_A_DEVICE, PINNED, Properties, READ_WRITE, UNMAP, pointer,
};
use super::{INVALID_VALUE, SUCCESS, Status, pools, sharing};
use crate::process::lock;

/// No address and no driver's handle is this high.
const FIRST_HANDLE: u64 = 1 << 62;
/// With a plain allocation's address, this bit makes a handle for it. NCCL requires one of any memory that is not fit
/// for legacy IPC. Such a handle has properties, and cannot be mapped or exported.
const OF_THE_HEAP: u64 = 1 << 63;
const EXPORT_PATIENCE: Duration = Duration::from_secs(20);

enum Backing {
    Chunks(AllocationId),
    /// The handle is the driver's: its memory is for RDMA, compressed, uncached or a pool of tiles, or could not be
    /// mapped again.
    Whole(Charge),
}

impl Backing {
    fn free(self, residency: &mut Residency) {
        match self {
            Self::Chunks(chunks) => residency.free(chunks),
            Self::Whole(charge) => residency.refund(charge),
        }
    }
}

struct Handle {
    backing: Backing,
    properties: Properties,
    /// The program's references and its mappings.
    users: usize,
    freed: Freed,
    /// Where it was last mapped, while those addresses stay reserved.
    mapped_at: Option<u64>,
}

pub struct Handles {
    all: BTreeMap<u64, Handle>,
    /// By address, a size and a handle.
    mappings: BTreeMap<u64, (u64, u64)>,
    /// Released memory that the runtime holds until these addresses are freed. It still counts against the cap.
    held: Vec<(u64, Charge)>,
    made: u64,
}

impl Handles {
    pub const fn new() -> Self {
        Self { all: BTreeMap::new(), mappings: BTreeMap::new(), held: Vec::new(), made: 0 }
    }

    fn chunks(&self, handle: u64) -> Option<AllocationId> {
        if let Backing::Chunks(chunks) = self.all.get(&handle)?.backing { Some(chunks) } else { None }
    }

    /// The start, the size and the handle of a mapping.
    pub fn containing(&self, address: u64) -> Option<(u64, u64, u64)> {
        let (&start, &(size, handle)) = self.mappings.range(..=address).next_back()?;
        (address - start < size).then_some((start, size, handle))
    }

    pub fn device(&self, handle: u64) -> i32 {
        self.all[&handle].properties.location.id
    }

    pub fn chunks_at(&self, address: u64) -> Option<AllocationId> {
        self.chunks(self.containing(address)?.2)
    }

    /// Whether any mapping in a range of addresses is of chunks.
    pub fn has_chunks_in(&self, start: u64, size: u64) -> bool {
        let mut mappings = self.containing(start).into_iter().chain(self.within(start, size));
        mappings.any(|(_, _, handle)| self.chunks(handle).is_some())
    }

    fn within(&self, start: u64, size: u64) -> Vec<(u64, u64, u64)> {
        self.mappings
            .range(start..start.saturating_add(size))
            .map(|(&at, &(size, handle))| (at, size, handle))
            .collect()
    }

    fn add_user(&mut self, handle: u64) {
        self.all.entry(handle).and_modify(|it| it.users += 1);
    }

    fn drop_user(&mut self, residency: &mut Residency, handle: u64) {
        self.all.entry(handle).and_modify(|it| it.users -= 1);
        if self.all.get(&handle).is_some_and(|it| it.users == 0) {
            let Handle { backing, freed, mapped_at, .. } = self.all.remove(&handle).expect("it was just found");
            match (backing, freed, mapped_at) {
                (Backing::Whole(charge), Freed::WithAddresses, Some(address)) => self.held.push((address, charge)),
                // The charge is never refunded.
                (Backing::Whole(_), Freed::Never, _) => {}
                (backing, ..) => backing.free(residency),
            }
        }
    }

    /// Ends a device's handles and their mappings. No work may still use them.
    pub fn clear(&mut self, residency: &mut Residency, device: i32) {
        let (ending, kept) =
            std::mem::take(&mut self.all).into_iter().partition(|(_, it)| it.properties.location.id == device);
        self.all = kept;
        ending.into_values().for_each(|handle| handle.backing.free(residency));
        self.mappings.retain(|_, (_, handle)| self.all.contains_key(handle));
    }
}

/// Forwards a call with a handle that has no chunks, unless the handle is of our making, which would crash the driver.
unsafe fn forward_with(call: &Call, handle: u64) -> Status {
    match handle {
        OF_THE_HEAP.. => sharing::refuse(call),
        FIRST_HANDLE.. => INVALID_VALUE,
        // SAFETY: see the shims' module.
        _ => unsafe { call.forward() },
    }
}

/// Memory that may be exported is managed until it is, since PyTorch asks for that with every segment. Memory for
/// RDMA stays from the start, since another device is given it without a call to the driver.
pub unsafe fn create(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let size = Bytes(call.arguments[1]);
    // SAFETY: it takes where to put a handle, a size, the properties and flags.
    unsafe {
        let is_in_vram = |it: &&mut Properties| it.location.kind == ON_A_DEVICE;
        let Some((result, &mut properties)) = call.at::<u64>(0).zip(call.at(2).filter(is_in_vram)) else {
            return Ok(call.forward());
        };
        let least = api.get::<u64>(&GRANULARITY, &[pointer(&properties), 0]);
        if !least.is_ok_and(|least| size.0.is_multiple_of(least)) || size == Bytes::ZERO || size > Settings::NO_CAP {
            return Ok(call.forward());
        }
        let mut residency = program.awake()?;
        pools::trim(api, program, &mut residency);
        let (id, card) = api.card(&mut residency, properties.location.id)?;
        let recipe = u64::from(properties.handle_types);
        let is_special =
            properties.kind != PINNED || properties.rdma != 0 || properties.compression != 0 || properties.usage != 0;
        let cannot_reopen = card.findings.workarounds.access_counts_from_the_start;
        let mut handles = lock(&api.handles);
        let (handle, backing) = if is_special || cannot_reopen || card.ability() == Ability::Places {
            if cannot_reopen {
                note("on this runtime, memory that the program maps itself stays in VRAM: it neither moves nor sleeps");
            } else if properties.rdma != 0 {
                sharing::note_that_it_stays();
            }
            let _visit = card.visit_for_blocks()?;
            let create = |_| api.get(&CREATE, &[size.0, pointer(&properties), call.arguments[3]]);
            residency
                .charge(id, size, &[Tier::Vram], create)
                .map(|(handle, charge)| (handle, Backing::Whole(charge)))?
        } else {
            let chunks = residency.allocate(id, size, recipe)?;
            // The driver says at once whether it has that type of handle.
            if recipe != 0 {
                residency.back(chunks, Bytes::ZERO, size).inspect_err(|_| residency.free(chunks))?;
            }
            handles.made += 1;
            (FIRST_HANDLE + handles.made, Backing::Chunks(chunks))
        };
        handles
            .all
            .insert(handle, Handle { backing, properties, users: 1, freed: card.findings.freed, mapped_at: None });
        *result = handle;
    }
    Ok(SUCCESS)
}

pub unsafe fn release(call: &Call, program: &'static Program) -> Result<Status> {
    let mut residency = program.lock();
    let mut handles = lock(&call.api.handles);
    let handle = call.arguments[0];
    let is_ours = handle >= OF_THE_HEAP || handles.chunks(handle).is_some();
    // SAFETY: it takes a handle.
    let status = if is_ours { SUCCESS } else { unsafe { forward_with(call, handle) } };
    if status == SUCCESS {
        handles.drop_user(&mut residency, handle);
    }
    Ok(status)
}

pub unsafe fn map(call: &Call, program: &'static Program) -> Result<Status> {
    let [target, size, offset, handle, ..] = call.arguments;
    let mut residency = program.awake()?;
    let mut handles = lock(&call.api.handles);
    let status = match handles.chunks(handle) {
        Some(chunks) => {
            let is_free = handles.containing(target).is_none() && handles.within(target, size).is_empty();
            if !is_free || size == 0 || offset.saturating_add(size) > residency.size(chunks).0 {
                return Ok(INVALID_VALUE);
            }
            residency.add_view(chunks, View { target, offset: Bytes(offset), size: Bytes(size), access: 0 })?;
            SUCCESS
        }
        // SAFETY: see the shims' module.
        None => unsafe { forward_with(call, handle) },
    };
    if let Some(known) = handles.all.get_mut(&handle).filter(|_| status == SUCCESS) {
        known.users += 1;
        known.mapped_at = Some(target);
        handles.mappings.insert(target, (size, handle));
    }
    Ok(status)
}

/// The range may hold many mappings, and some of them may be the driver's own.
pub unsafe fn unmap(call: &Call, program: &'static Program) -> Result<Status> {
    let [start, size, ..] = call.arguments;
    let mut residency = program.lock();
    let mut handles = lock(&call.api.handles);
    let own = handles.within(start, size);
    let end = start.saturating_add(size);
    let mut done = start;
    let cuts = |at: u64| handles.containing(at).is_some_and(|mapping| mapping.0 != at);
    if cuts(start) || cuts(end) {
        return Ok(INVALID_VALUE);
    }
    // SAFETY: the driver checks the range.
    let driver = |from: u64, to: u64| unsafe { call.api.call(&UNMAP, &[from, to - from]) };
    let theirs = |from, to| if from < to { driver(from, to) } else { Ok(()) };
    for (at, size, handle) in own {
        theirs(done, at)?;
        match handles.chunks(handle) {
            Some(chunks) => residency.remove_view(chunks, at),
            None => theirs(at, at + size)?,
        }
        handles.mappings.remove(&at);
        handles.drop_user(&mut residency, handle);
        done = at + size;
    }
    theirs(done, end).map(|()| SUCCESS)
}

pub unsafe fn free_addresses(call: &Call, program: &'static Program) -> Result<Status> {
    let [start, size, ..] = call.arguments;
    let mut residency = program.lock();
    let mut handles = lock(&call.api.handles);
    // SAFETY: it takes a range.
    let status = unsafe { call.forward() };
    if status == SUCCESS {
        let is_freed = |address: &u64| (start..start.saturating_add(size)).contains(address);
        for handle in handles.all.values_mut() {
            handle.mapped_at = handle.mapped_at.filter(|address| !is_freed(address));
        }
        handles.held.extract_if(.., |(address, _)| is_freed(address)).for_each(|(_, charge)| residency.refund(charge));
    }
    Ok(status)
}

pub unsafe fn set_access(call: &Call, program: &'static Program) -> Result<Status> {
    let [start, size, _, count, ..] = call.arguments;
    let mut residency = program.awake()?;
    let handles = lock(&call.api.handles);
    // SAFETY: it takes a range and a counted array.
    let (status, changes) = unsafe { (call.forward(), call.array::<Access>(2, count)) };
    for (at, _, handle) in handles.within(start, size).into_iter().filter(|_| status == SUCCESS) {
        let Some(chunks) = handles.chunks(handle) else { continue };
        // The CPU's reads and writes pass no gate.
        if changes.iter().any(|it| it.location.kind != ON_A_DEVICE && it.flags != 0) {
            residency.keep_in_place(chunks)?;
            sharing::note_that_it_stays();
        }
        let access = residency.access(chunks, at);
        for Access { location, flags } in changes.iter().filter(|it| it.location.kind == ON_A_DEVICE) {
            *access = *access & !access_of(location.id, READ_WRITE) | access_of(location.id, u64::from(*flags));
        }
    }
    Ok(status)
}

pub unsafe fn retain(call: &Call, _: &'static Program) -> Result<Status> {
    let address = call.arguments[1];
    let mut handles = lock(&call.api.handles);
    let heap = lock(&call.api.heap);
    let mapped = handles.containing(address).map(|mapping| mapping.2);
    let plain = heap.containing(address);
    let of_the_heap = plain.filter(|_| heap.chunks_at(address).is_some()).map(|extent| OF_THE_HEAP | extent.address);
    // SAFETY: it takes where to put a handle, and an address.
    let status = unsafe {
        match call.at(0).zip(mapped.filter(|&handle| handles.chunks(handle).is_some()).or(of_the_heap)) {
            Some((result, handle)) => {
                *result = handle;
                SUCCESS
            }
            None if plain.is_some() => INVALID_VALUE,
            None => call.forward(),
        }
    };
    mapped.filter(|_| status == SUCCESS).into_iter().for_each(|handle| handles.add_user(handle));
    Ok(status)
}

pub unsafe fn properties(call: &Call, _: &'static Program) -> Result<Status> {
    let handle = call.arguments[1];
    let known = match handle.checked_sub(OF_THE_HEAP) {
        Some(address) => lock(&call.api.heap).at(address).map(|extent| Properties {
            kind: PINNED,
            location: Location { kind: ON_A_DEVICE, id: extent.owner.device() },
            ..Default::default()
        }),
        None => lock(&call.api.handles).all.get(&handle).map(|handle| handle.properties),
    };
    // SAFETY: it takes where to put the properties, and a handle.
    unsafe {
        let Some((result, known)) = call.at::<Properties>(0).zip(known) else { return Ok(forward_with(call, handle)) };
        *result = known;
    }
    Ok(SUCCESS)
}

/// Gives the driver the real memory behind the handle at `INDEX`, which from then on stays in VRAM.
pub unsafe fn export<const INDEX: usize>(call: &Call, program: &'static Program) -> Result<Status> {
    let handle = call.arguments[INDEX];
    let chunks = lock(&call.api.handles).chunks(handle);
    // SAFETY: see the shims' module.
    let Some(chunks) = chunks else { return Ok(unsafe { forward_with(call, handle) }) };
    let block = program.awake()?.pin_in_vram(chunks, EXPORT_PATIENCE)?;
    sharing::note_that_it_stays();
    // SAFETY: as above.
    Ok(unsafe { call.with(INDEX, block.handle).forward() })
}
