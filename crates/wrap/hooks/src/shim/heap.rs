//! Plain allocations. A large one is a region of its own, and small ones of one size share a region.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use outcore_residency::{
    Ability, AllocationId, Charge, Driver, Error, Program, Residency, Result, Settings, Tier, View, note,
};
use outcore_system::Bytes;

use super::card::{GRANULE, SHARED_HOST_MEMORY, access_of};
use super::contexts::Context;
use super::entry::Call;
use super::pools::{self, Pool};
use super::runtime::{ALLOCATE, ALLOCATE_HOST, Access, FREE, FREE_HOST, ON_A_DEVICE, READ_WRITE, RESERVE, UNRESERVE};
use super::{Api, Maker, OUT_OF_MEMORY, SUCCESS, Status};
use crate::process::lock;

/// The drivers align allocations and rows to this.
const ALIGNMENT: u64 = 512;
/// Lets an AMD card cache host memory, as it does its own.
const NON_COHERENT: u64 = 1 << 31;
/// The one flag of `hipExtMallocWithFlags` that asks for no VRAM.
const SIGNAL_MEMORY: u32 = 2;
const PAGE: u64 = 4096;

/// What an allocation belongs to. In CUDA a pool's memory outlives every context.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Context(Context),
    Pool(Pool),
}

impl Owner {
    pub fn device(self) -> i32 {
        match self {
            Self::Context(context) => context.device,
            Self::Pool(pool) => pool.device,
        }
    }

    /// The contexts whose work may use its memory.
    pub fn users(self, api: &Api) -> Vec<Context> {
        match self {
            Self::Context(context) => vec![context],
            Self::Pool(pool) => api.contexts().into_iter().filter(|context| context.device == pool.device).collect(),
        }
    }

    pub fn synchronize(self, api: &Api) -> Result<()> {
        self.users(api).into_iter().try_for_each(|context| api.synchronize(context))
    }
}

enum Backing {
    Chunks(AllocationId),
    /// The driver's own allocation, where RAM cannot stand behind a chunk. It ends with the context that made it.
    Whole {
        tier: Tier,
        charge: Charge,
        context: Option<Context>,
    },
}

struct Region {
    owner: Owner,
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
    pub owner: Owner,
    /// Whether the program has set `SYNC_MEMOPS` on it.
    pub syncs: bool,
}

/// The bytes of an owner's regions, and of the allocations in them.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub reserved: u64,
    pub allocated: u64,
}

pub struct Heap {
    regions: BTreeMap<u64, Region>,
    /// The regions that have a free slot, by its size.
    open: BTreeSet<(Owner, u64, u64)>,
    live: BTreeMap<u64, Extent>,
    tallies: BTreeMap<Owner, Tally>,
    /// HIP's fine-grained, uncached and contiguous allocations. They are the runtime's own, and we only count them.
    flagged: BTreeMap<u64, (Context, Charge)>,
}

/// What an allocation takes.
pub fn slot_for(size: u64) -> u64 {
    if size > GRANULE.0 / 2 { size.next_multiple_of(GRANULE.0) } else { size.next_power_of_two().max(ALIGNMENT) }
}

fn back(api: &'static Api, residency: &mut Residency, device: i32, size: Bytes) -> Result<(u64, Backing)> {
    let (id, card) = api.card(residency, device)?;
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
    Ok((address, Backing::Whole { tier, charge, context: api.current() }))
}

impl Heap {
    pub const fn new() -> Self {
        Self {
            regions: BTreeMap::new(),
            open: BTreeSet::new(),
            live: BTreeMap::new(),
            tallies: BTreeMap::new(),
            flagged: BTreeMap::new(),
        }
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

    pub fn tally(&self, owner: Owner) -> Tally {
        self.tallies.get(&owner).copied().unwrap_or_default()
    }

    /// Records a new allocation, or a change to one.
    pub fn record(&mut self, extent: Extent) {
        let old = self.live.insert(extent.address, extent).map_or(0, |old| old.size);
        let tally = self.tallies.entry(extent.owner).or_default();
        tally.allocated = tally.allocated + extent.size - old;
    }

    /// Takes an allocation off the record, and returns whether it was there.
    fn strike(&mut self, address: u64) -> bool {
        let extent = self.live.remove(&address);
        extent.map(|extent| self.tallies.entry(extent.owner).or_default().allocated -= extent.size).is_some()
    }

    /// The program must be awake, and a context of the owner's current.
    pub fn allocate(&mut self, api: &'static Api, residency: &mut Residency, owner: Owner, size: u64) -> Result<u64> {
        if size > Settings::NO_CAP.0 {
            return Err(Error::NoRoom(Bytes(size)));
        }
        let slot = slot_for(size);
        let open = self.open.range((owner, slot, 0)..=(owner, slot, u64::MAX)).next().map(|&(.., base)| base);
        let base = open.map(Ok).unwrap_or_else(|| {
            let size = Bytes(slot).max(GRANULE);
            let (base, backing) = back(api, residency, owner.device(), size)?;
            let free = (0..size.0 / slot).rev().map(|index| base + index * slot).collect();
            self.regions.insert(base, Region { owner, size, backing, slot, free });
            self.open.insert((owner, slot, base));
            self.tallies.entry(owner).or_default().reserved += size.0;
            Result::Ok(base)
        })?;
        let free = &mut self.regions.get_mut(&base).expect("an open region lives").free;
        let address = free.pop().expect("it is open");
        if free.is_empty() {
            self.open.remove(&(owner, slot, base));
        }
        self.record(Extent { address, size, owner, syncs: false });
        Ok(address)
    }

    /// No work may still use it.
    pub fn free(&mut self, api: &Api, residency: &mut Residency, address: u64) {
        if !self.strike(address) {
            return;
        }
        let (&base, region) = self.regions.range_mut(..=address).next_back().expect("an allocation has a region");
        region.free.push(address);
        self.open.insert((region.owner, region.slot, base));
        if region.free.len() as u64 * region.slot == region.size.0 {
            self.remove(api, residency, base, true);
        }
    }

    fn remove(&mut self, api: &Api, residency: &mut Residency, base: u64, has_context: bool) {
        let region = self.regions.remove(&base).expect("the caller found it");
        self.open.remove(&(region.owner, region.slot, base));
        let tally = self.tallies.entry(region.owner).or_default();
        tally.reserved -= region.size.0;
        if tally.reserved == 0 {
            self.tallies.remove(&region.owner);
        }
        // SAFETY: the range is ours, and unused.
        unsafe {
            match region.backing {
                Backing::Chunks(chunks) => {
                    residency.free(chunks);
                    api.call(&UNRESERVE, &[base, region.size.0]).ok();
                }
                Backing::Whole { tier, charge, .. } => {
                    has_context.then(|| api.call(if tier == Tier::Vram { &FREE } else { &FREE_HOST }, &[base]));
                    residency.refund(charge);
                }
            }
        }
    }

    /// Frees what ends with a context. CUDA's context has ended by now. HIP's is about to, and takes its pools along.
    pub fn clear(&mut self, api: &Api, residency: &mut Residency, context: Context) {
        let is_hip = api.maker == Maker::Amd;
        let ends = |region: &Region| match (region.owner, &region.backing) {
            (owner, _) if is_hip => owner.device() == context.device,
            (Owner::Context(owner), _) => owner == context,
            (Owner::Pool(_), Backing::Chunks(_)) => false,
            (Owner::Pool(_), Backing::Whole { context: maker, .. }) => *maker == Some(context),
        };
        let ending: Vec<u64> = self.regions.iter().filter(|(_, region)| ends(region)).map(|(&base, _)| base).collect();
        for base in ending {
            let Region { owner, size, .. } = self.regions[&base];
            if !is_hip && matches!(owner, Owner::Pool(_)) {
                note("on this driver, stream-ordered memory that cannot sleep ends with its context");
            }
            let addresses: Vec<u64> = self.live.range(base..base + size.0).map(|(&address, _)| address).collect();
            for address in addresses {
                self.strike(address);
            }
            self.remove(api, residency, base, is_hip);
        }
        let (ending, kept) =
            std::mem::take(&mut self.flagged).into_iter().partition(|(_, (owner, _))| *owner == context);
        self.flagged = kept;
        ending.into_values().for_each(|(_, charge)| residency.refund(charge));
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
        *out = pools.allocate(
            call.api,
            program,
            &mut lock(&call.api.heap),
            &mut residency,
            Owner::Context(context),
            size,
        )?;
    }
    Ok(SUCCESS)
}

pub unsafe fn allocate(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put an address, and a size.
    unsafe { give(call, program, call.arguments[1]) }
}

/// Fine-grained, uncached and contiguous memory are the runtime's to make. They are VRAM, so they count against the cap.
pub unsafe fn allocate_with_flags(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let size = call.arguments[1].min(Settings::NO_CAP.0).next_multiple_of(PAGE);
    let flags = call.arguments[2] as u32;
    // SAFETY: it takes where to put an address, a size and flags.
    unsafe {
        if flags == 0 {
            return allocate(call, program);
        }
        let takes_vram = size > 0 && flags != SIGNAL_MEMORY && call.arguments[0] != 0;
        let Some(context) = api.current().filter(|_| takes_vram) else { return Ok(call.forward()) };
        let mut residency = program.awake()?;
        pools::trim(api, program, &mut residency);
        let card = api.card(&mut residency, context.device)?.0;
        let create = |_| match call.forward() {
            SUCCESS => Ok(*(call.arguments[0] as *const u64)),
            OUT_OF_MEMORY => Err(Error::NoRoom(Bytes(size))),
            code => Err(Error::Driver { call: call.name, code }),
        };
        let (address, charge) = residency.charge(card, Bytes(size), &[Tier::Vram], create)?;
        lock(&api.heap).flagged.insert(address, (context, charge));
    }
    note("fine-grained, uncached and contiguous memory stays in VRAM: it neither moves nor sleeps");
    Ok(SUCCESS)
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

/// Like the driver's, it waits for the work that may use the memory. During a capture nothing may wait, so the memory is
/// freed later.
pub unsafe fn free(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let extent = lock(&api.heap).at(call.arguments[0]);
    // SAFETY: it takes an address.
    let Some(extent) = extent else { return Ok(unsafe { forward_free(call, program) }) };
    // CUDA waits for nothing here, and a program may count on that. An unmap could wait, so the pool keeps the memory.
    if api.maker == Maker::Nvidia && matches!(extent.owner, Owner::Pool(_)) {
        lock(&api.pools).retire(extent, pools::Use::Ended);
        return Ok(SUCCESS);
    }
    if program.is_capturing() {
        lock(&api.pools).retire(extent, pools::Use::Unknown);
        return Ok(SUCCESS);
    }
    let waited = extent.owner.synchronize(api);
    let mut residency = program.lock();
    lock(&api.heap).free(api, &mut residency, extent.address);
    waited.map(|()| SUCCESS)
}

/// Forwards a call that frees the driver's own allocation at its first argument.
pub unsafe fn forward_free(call: &Call, program: &Program) -> Status {
    let address = call.arguments[0];
    // It leaves the table first, since another thread may be given its address as soon as it is freed.
    let flagged = lock(&call.api.heap).flagged.remove(&address);
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    match flagged {
        Some((_, charge)) if status == SUCCESS => program.lock().refund(charge),
        Some(flagged) => drop(lock(&call.api.heap).flagged.insert(address, flagged)),
        None => {}
    }
    status
}

/// Lets the device `reader` reach the regions on `owner`, or on all cards. The driver does that only for its own memory.
fn share(api: &'static Api, program: &Program, owner: Option<i32>, reader: i32) -> Result<()> {
    let mut residency = program.awake()?;
    let owners = owner.map_or_else(|| lock(&api.cards).keys().copied().collect(), |owner| vec![owner]);
    for owner in owners {
        let card = api.card(&mut residency, owner)?.1;
        let added = access_of(reader, READ_WRITE);
        for (&base, region) in lock(&api.heap).regions.iter().filter(|(_, region)| region.owner.device() == owner) {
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
