//! Plain allocations. A large one is a region of its own, and small ones of one size share a region.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use outcore_residency::{
    Ability, AllocationId, Charge, Driver, Error, Program, Residency, Result, Settings, Tier, View,
};
use outcore_system::Bytes;

use super::card::{GRANULE, SHARED_HOST_MEMORY, access_of};
use super::contexts::Context;
use super::entry::Call;
use super::runtime::{ALLOCATE, ALLOCATE_HOST, Access, FREE, FREE_HOST, ON_A_DEVICE, READ_WRITE, RESERVE, UNRESERVE};
use super::{Api, Maker, SUCCESS, Status};
use crate::process::lock;

/// The drivers align allocations and rows to this.
const ALIGNMENT: u64 = 512;
/// Lets an AMD card cache host memory, as it does its own.
const NON_COHERENT: u64 = 1 << 31;

enum Backing {
    Chunks(AllocationId),
    /// The driver's own allocation, where RAM cannot stand behind a chunk.
    Whole(Tier, Charge),
}

struct Region {
    context: Context,
    size: Bytes,
    backing: Backing,
    /// The size of each allocation in it, and the addresses of those that are free.
    slot: u64,
    free: Vec<u64>,
}

/// An allocation, as the program sees it.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: u64,
    pub size: u64,
    pub context: Context,
}

pub struct Heap {
    regions: BTreeMap<u64, Region>,
    /// The regions that have a free slot, by its size.
    open: BTreeSet<(Context, u64, u64)>,
    live: BTreeMap<u64, Extent>,
}

/// What an allocation takes.
pub fn slot_for(size: u64) -> u64 {
    if size > GRANULE.0 / 2 { size.next_multiple_of(GRANULE.0) } else { size.next_power_of_two().max(ALIGNMENT) }
}

fn back(api: &'static Api, residency: &mut Residency, context: Context, size: Bytes) -> Result<(u64, Backing)> {
    let (id, card) = api.card(residency, context.device)?;
    let mut tiers = [Tier::Vram, Tier::Ram];
    if card.ability() == Ability::Places {
        tiers.rotate_left(usize::from(!residency.suits_vram(id, size)?));
    } else {
        match residency.allocate(id, size, 0) {
            Err(Error::NoRoom(_)) if card.ability() == Ability::Sleeps => tiers.reverse(),
            // SAFETY: the range is ours.
            chunks => unsafe {
                let chunks = chunks?;
                let target = api.get(&RESERVE, &[size.0, 0, 0, 0]).inspect_err(|_| residency.free(chunks))?;
                let view = View { target, offset: Bytes::ZERO, size, access: card.access.load(Relaxed) };
                return match residency.add_view(chunks, view) {
                    Ok(()) => Ok((target, Backing::Chunks(chunks))),
                    Err(error) => {
                        residency.free(chunks);
                        api.call(&UNRESERVE, &[target, size.0]).and(Err(error))
                    }
                };
            },
        }
    }
    let flags = SHARED_HOST_MEMORY | if api.maker == Maker::Amd { NON_COHERENT } else { 0 };
    // SAFETY: each takes where to put an address, and a size. Only the second has flags.
    let create = |tier| unsafe {
        Ok((api.get(if tier == Tier::Vram { &ALLOCATE } else { &ALLOCATE_HOST }, &[size.0, flags])?, tier))
    };
    let ((address, tier), charge) = residency.charge(id, size, &tiers, create)?;
    Ok((address, Backing::Whole(tier, charge)))
}

impl Heap {
    pub const fn new() -> Self {
        Self { regions: BTreeMap::new(), open: BTreeSet::new(), live: BTreeMap::new() }
    }

    pub fn containing(&self, address: u64) -> Option<Extent> {
        self.live.range(..=address).next_back().map(|(_, &extent)| extent).filter(|it| address - it.address < it.size)
    }

    /// The chunks of the region that holds the allocation at an address, if it has any.
    pub fn chunks_at(&self, address: u64) -> Option<AllocationId> {
        let (_, region) = self.regions.range(..=self.containing(address)?.address).next_back()?;
        if let Backing::Chunks(chunks) = region.backing { Some(chunks) } else { None }
    }

    pub fn at(&self, address: u64) -> Option<Extent> {
        self.live.get(&address).copied()
    }

    /// For an allocation that is used again.
    pub fn resize(&mut self, extent: Extent) {
        self.live.insert(extent.address, extent);
    }

    /// The program must be awake, and the context current.
    pub fn allocate(
        &mut self,
        api: &'static Api,
        residency: &mut Residency,
        context: Context,
        size: u64,
    ) -> Result<u64> {
        if size > Settings::NO_CAP.0 {
            return Err(Error::NoRoom(Bytes(size)));
        }
        let slot = slot_for(size);
        let open = self.open.range((context, slot, 0)..=(context, slot, u64::MAX)).next().map(|&(.., base)| base);
        let base = open.map(Ok).unwrap_or_else(|| {
            let size = Bytes(slot).max(GRANULE);
            let (base, backing) = back(api, residency, context, size)?;
            let free = (0..size.0 / slot).rev().map(|index| base + index * slot).collect();
            self.regions.insert(base, Region { context, size, backing, slot, free });
            self.open.insert((context, slot, base));
            Result::Ok(base)
        })?;
        let free = &mut self.regions.get_mut(&base).expect("an open region lives").free;
        let address = free.pop().expect("it is open");
        if free.is_empty() {
            self.open.remove(&(context, slot, base));
        }
        self.live.insert(address, Extent { address, size, context });
        Ok(address)
    }

    /// No work may still use it.
    pub fn free(&mut self, api: &Api, residency: &mut Residency, address: u64) {
        if self.live.remove(&address).is_none() {
            return;
        }
        let (&base, region) = self.regions.range_mut(..=address).next_back().expect("an allocation has a region");
        region.free.push(address);
        self.open.insert((region.context, region.slot, base));
        if region.free.len() as u64 * region.slot == region.size.0 {
            self.remove(api, residency, base, true);
        }
    }

    fn remove(&mut self, api: &Api, residency: &mut Residency, base: u64, has_context: bool) {
        let region = self.regions.remove(&base).expect("the caller found it");
        self.open.remove(&(region.context, region.slot, base));
        // SAFETY: the range is ours, and unused.
        unsafe {
            match region.backing {
                Backing::Chunks(chunks) => {
                    residency.free(chunks);
                    api.call(&UNRESERVE, &[base, region.size.0]).ok();
                }
                Backing::Whole(tier, charge) => {
                    has_context.then(|| api.call(if tier == Tier::Vram { &FREE } else { &FREE_HOST }, &[base]));
                    residency.refund(charge);
                }
            }
        }
    }

    /// For a context that has ended, and its own allocations with it.
    pub fn clear(&mut self, api: &Api, residency: &mut Residency, context: Context) {
        self.live.retain(|_, extent| extent.context != context);
        let own = self.regions.iter().filter(|(_, region)| region.context == context).map(|(&base, _)| base);
        own.collect::<Vec<_>>().into_iter().for_each(|base| self.remove(api, residency, base, false));
    }
}

/// Puts a new allocation where the call's first argument points.
unsafe fn give(call: &Call, program: &Program, size: u64) -> Result<Status> {
    // SAFETY: see the shims' module. The driver answers calls that ask for nothing, or cannot be served.
    unsafe {
        let Some((out, context)) = call.at(0).zip(call.api.current()).filter(|_| size > 0) else {
            return Ok(call.forward());
        };
        let mut residency = program.awake()?;
        let mut pools = lock(&call.api.pools);
        *out = pools.allocate(call.api, program, &mut lock(&call.api.heap), &mut residency, context, size)?;
    }
    Ok(SUCCESS)
}

pub unsafe fn allocate(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put an address, and a size.
    unsafe { give(call, program, call.arguments[1]) }
}

/// Fine-grained and uncached memory are the driver's to make.
pub unsafe fn allocate_with_flags(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes flags too.
    unsafe { if call.arguments[2] as u32 == 0 { allocate(call, program) } else { Ok(call.forward()) } }
}

fn pitch_of(width: u64) -> u64 {
    width.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}

pub unsafe fn allocate_rows(call: &Call, program: &'static Program) -> Result<Status> {
    let [_, _, width, height, ..] = call.arguments;
    // SAFETY: it takes where to put an address and a pitch, and then these.
    unsafe {
        call.at(1).into_iter().for_each(|pitch| *pitch = pitch_of(width));
        give(call, program, pitch_of(width).saturating_mul(height))
    }
}

pub unsafe fn allocate_volume(call: &Call, program: &'static Program) -> Result<Status> {
    let [_, _, _, _, _, _, width, height, depth, ..] = call.arguments;
    // SAFETY: it takes where to put an address, a pitch, a width and a height, and then an extent, on the stack.
    unsafe {
        call.at(0).into_iter().for_each(|out| *out = [0, pitch_of(width), width, height]);
        give(call, program, pitch_of(width).saturating_mul(height).saturating_mul(depth))
    }
}

/// Like the driver's, it waits for the context's work. During a capture nothing may, so the memory is freed later.
pub unsafe fn free(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    // SAFETY: it takes an address.
    let Some(extent) = lock(&api.heap).at(call.arguments[0]) else { return Ok(unsafe { call.forward() }) };
    if program.is_capturing() {
        lock(&api.pools).retire(extent, None);
        return Ok(SUCCESS);
    }
    let waited = api.synchronize(extent.context);
    let mut residency = program.lock();
    lock(&api.heap).free(api, &mut residency, extent.address);
    waited.map(|()| SUCCESS)
}

/// Lets the device `reader` reach the regions on `owner`, or on all cards. The driver does that only for its own memory.
fn share(api: &'static Api, program: &Program, owner: Option<i32>, reader: i32) -> Result<()> {
    let mut residency = program.awake()?;
    let owners = owner.map_or_else(|| lock(&api.cards).keys().copied().collect(), |owner| vec![owner]);
    for owner in owners {
        let card = api.card(&mut residency, owner)?.1;
        let added = access_of(reader, READ_WRITE);
        for (&base, region) in lock(&api.heap).regions.iter().filter(|(_, region)| region.context.device == owner) {
            if let Backing::Chunks(chunks) = region.backing {
                // SAFETY: the region is mapped while the program is awake.
                unsafe { api.open(base, region.size, added) }?;
                *residency.access(chunks, base) |= added;
            }
        }
        card.access.fetch_or(added, Relaxed);
    }
    Ok(())
}

pub unsafe fn enable_peer(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    // SAFETY: it takes the peer's context, which in HIP is its device.
    let status = unsafe { call.forward() };
    let peer = if api.maker == Maker::Amd { u64::from(call.arguments[0] as u32) } else { call.arguments[0] };
    if let Some(reader) = api.current().filter(|_| status == SUCCESS) {
        share(api, program, Some(api.device_of(peer)?), reader.device)?;
    }
    Ok(status)
}

pub unsafe fn open_pool(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a pool, and a counted array.
    unsafe {
        let status = call.forward();
        for access in call.array::<Access>(1, if status == SUCCESS { call.arguments[2] } else { 0 }) {
            if access.location.kind == ON_A_DEVICE && access.flags != 0 {
                share(call.api, program, None, access.location.id)?;
            }
        }
        Ok(status)
    }
}
