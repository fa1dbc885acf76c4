//! The program's own use of the virtual memory functions. Its handles stand for chunks, and its mappings are views.

use std::collections::BTreeMap;
use std::time::Duration;

use outcore_residency::{Ability, AllocationId, Charge, Driver, Program, Residency, Result, Settings, Tier, View};
use outcore_system::Bytes;

use super::card::access_of;
use super::entry::Call;
use super::runtime::{Access, CREATE, GRANULARITY, ON_A_DEVICE, PINNED, Properties, READ_WRITE, UNMAP, pointer};
use super::{INVALID_VALUE, SUCCESS, Status, pools};
use crate::process::lock;

/// No address and no driver's handle is this high.
const FIRST_HANDLE: u64 = 1 << 62;
const EXPORT_PATIENCE: Duration = Duration::from_secs(20);

enum Backing {
    Chunks(AllocationId),
    /// The handle is the driver's: that of memory for RDMA, of compressed memory, or of a pool of tiles.
    Whole(Charge),
}

struct Handle {
    backing: Backing,
    properties: Properties,
    /// The program's references and its mappings.
    users: usize,
}

pub struct Handles {
    all: BTreeMap<u64, Handle>,
    /// By address, a size and a handle.
    mappings: BTreeMap<u64, (u64, u64)>,
    made: u64,
}

impl Handles {
    pub const fn new() -> Self {
        Self { all: BTreeMap::new(), mappings: BTreeMap::new(), made: 0 }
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
            match self.all.remove(&handle).expect("it was just found").backing {
                Backing::Chunks(chunks) => residency.free(chunks),
                Backing::Whole(charge) => residency.refund(charge),
            }
        }
    }
}

/// Memory that may be exported is managed until it is, since PyTorch asks for that with every segment. Memory for
/// RDMA stays from the start, since another device is given it without a call to the driver.
pub unsafe fn create(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let size = Bytes(call.arguments[1]);
    // SAFETY: it takes where to put a handle, a size, the properties and flags.
    unsafe {
        let ordinary = |it: &&mut Properties| it.kind == PINNED && it.location.kind == ON_A_DEVICE;
        let Some((result, &mut properties)) = call.at::<u64>(0).zip(call.at(2).filter(ordinary)) else {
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
        let is_special = properties.rdma != 0 || properties.compression != 0 || properties.usage != 0;
        let mut handles = lock(&api.handles);
        let (handle, backing) = if is_special || card.ability() == Ability::Places {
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
        handles.all.insert(handle, Handle { backing, properties, users: 1 });
        *result = handle;
    }
    Ok(SUCCESS)
}

pub unsafe fn release(call: &Call, program: &'static Program) -> Result<Status> {
    let mut residency = program.lock();
    let mut handles = lock(&call.api.handles);
    let handle = call.arguments[0];
    // SAFETY: it takes a handle.
    let status = if handles.chunks(handle).is_some() { SUCCESS } else { unsafe { call.forward() } };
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
        None => unsafe { call.forward() },
    };
    if status == SUCCESS && handles.all.contains_key(&handle) {
        handles.add_user(handle);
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
        }
        let access = residency.access(chunks, at);
        for Access { location, flags } in changes.iter().filter(|it| it.location.kind == ON_A_DEVICE) {
            *access = *access & !access_of(location.id, READ_WRITE) | access_of(location.id, u64::from(*flags));
        }
    }
    Ok(status)
}

pub unsafe fn retain(call: &Call, _: &'static Program) -> Result<Status> {
    let mut handles = lock(&call.api.handles);
    let handle = handles.containing(call.arguments[1]).map(|mapping| mapping.2);
    // SAFETY: it takes where to put a handle, and an address.
    let status = unsafe {
        match call.at(0).zip(handle.filter(|&handle| handles.chunks(handle).is_some())) {
            Some((result, handle)) => {
                *result = handle;
                SUCCESS
            }
            // The heap's addresses have handles too, which the program did not make.
            None if lock(&call.api.heap).containing(call.arguments[1]).is_some() => INVALID_VALUE,
            None => call.forward(),
        }
    };
    handle.filter(|_| status == SUCCESS).into_iter().for_each(|handle| handles.add_user(handle));
    Ok(status)
}

pub unsafe fn properties(call: &Call, _: &'static Program) -> Result<Status> {
    let known = lock(&call.api.handles).all.get(&call.arguments[1]).map(|handle| handle.properties);
    // SAFETY: it takes where to put the properties, and a handle.
    unsafe {
        let Some((result, known)) = call.at::<Properties>(0).zip(known) else { return Ok(call.forward()) };
        *result = known;
    }
    Ok(SUCCESS)
}

/// Gives the driver the real memory behind the handle at `INDEX`, which from then on stays in VRAM.
pub unsafe fn export<const INDEX: usize>(call: &Call, program: &'static Program) -> Result<Status> {
    let chunks = lock(&call.api.handles).chunks(call.arguments[INDEX]);
    let block = chunks.map(|chunks| program.awake()?.pin_in_vram(chunks, EXPORT_PATIENCE)).transpose()?;
    // SAFETY: see the shims' module.
    Ok(unsafe { block.map_or(*call, |block| call.with(INDEX, block.handle)).forward() })
}
