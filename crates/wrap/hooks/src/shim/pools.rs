//! Allocations in a stream's order. One that is freed waits here until its work has ended, and may be used again before.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use outcore_residency::{Error, Program, Residency, Result};

use super::contexts::Context;
use super::entry::Call;
use super::heap::{Extent, Heap, Owner, forward_free, slot_for};
use super::runtime::*;
use super::{Api, SUCCESS, Status};
use crate::process::lock;

/// What was freed longer ago, or before so many others, is not kept for another use.
const KEPT_FOR: Duration = Duration::from_secs(1);
const MOST_KEPT: usize = 256;
const WITHOUT_TIMING: u64 = 2;
const RESERVED: u32 = 5;
const MOST_RESERVED: u32 = 6;
const USED: u32 = 7;
const MOST_USED: u32 = 8;

/// A driver's pool, for which the heap stands in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool {
    handle: u64,
    pub device: i32,
}

/// The place in a stream after which an allocation is unused.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: (u64, usize),
    event: u64,
    context: Option<Context>,
}

/// The work that may still use an allocation which the program has freed.
#[derive(Clone, Copy)]
pub enum Use {
    Ended,
    Until(Mark),
    /// Any work of its owner's contexts.
    Unknown,
}

struct Retired {
    extent: Extent,
    last_use: Use,
    since: Instant,
}

#[derive(Clone, Copy, Default)]
struct PoolSize {
    reserved: u64,
    used: u64,
}

pub struct Pools {
    retired: VecDeque<Retired>,
    /// For each that the program made, its device if its memory is ordinary.
    made: BTreeMap<u64, Option<i32>>,
    /// By device, the handle of its default pool.
    defaults: BTreeMap<i32, u64>,
    /// The high watermarks of each pool that the heap has served.
    peaks: BTreeMap<Pool, PoolSize>,
}

impl Pools {
    pub const fn new() -> Self {
        Self { retired: VecDeque::new(), made: BTreeMap::new(), defaults: BTreeMap::new(), peaks: BTreeMap::new() }
    }

    pub fn retire(&mut self, extent: Extent, last_use: Use) {
        self.retired.push_back(Retired { extent, last_use, since: Instant::now() });
    }

    /// Replaces each mark in a context's streams.
    fn replace_marks(&mut self, context: Context, mut replace: impl FnMut(Mark) -> Use) {
        for retired in &mut self.retired {
            match retired.last_use {
                Use::Until(mark) if mark.context == Some(context) => retired.last_use = replace(mark),
                _ => {}
            }
        }
    }

    /// For a context that has ended, with its work and its events. The heap has forgotten it first.
    pub fn forget(&mut self, heap: &Heap, context: Context) {
        self.retired.retain(|retired| heap.at(retired.extent.address).is_some());
        self.replace_marks(context, |_| Use::Ended);
    }

    /// For a context whose streams are about to end, while its work may go on.
    pub fn destroy_events(&mut self, api: &Api, context: Context) {
        self.replace_marks(context, |mark| {
            // SAFETY: the event is ours, and its context still lives.
            unsafe { api.call(&DESTROY_EVENT, &[mark.event]) }.ok();
            Use::Unknown
        });
    }

    /// For a HIP device whose pools are about to end.
    pub fn reset(&mut self, api: &Api, context: Context) {
        self.destroy_events(api, context);
        self.made.retain(|_, &mut device| device != Some(context.device));
        self.defaults.remove(&context.device);
        self.peaks.retain(|pool, _| pool.device != context.device);
    }

    /// Frees those whose work has ended, all but the newest unless `all`. It may not be called during a capture.
    pub fn reap(&mut self, api: &Api, heap: &mut Heap, residency: &mut Residency, all: bool) {
        let mut count = self.retired.len();
        self.retired.retain(|&Retired { extent, last_use, since }| {
            let has_ended = || match last_use {
                Use::Ended => true,
                // SAFETY: the event is ours, and lives as long as its context.
                Use::Until(Mark { event, .. }) => unsafe {
                    api.call(&QUERY_EVENT, &[event]).and_then(|()| api.call(&DESTROY_EVENT, &[event])).is_ok()
                },
                Use::Unknown => extent.owner.synchronize(api).is_ok(),
            };
            let is_due = all || matches!(last_use, Use::Unknown) || count > MOST_KEPT || since.elapsed() > KEPT_FOR;
            let goes = is_due && has_ended();
            if goes {
                heap.free(api, residency, extent.address);
                count -= 1;
            }
            !goes
        });
    }

    /// A new allocation, for which those that were freed make room. The program must be awake.
    pub fn allocate(
        &mut self,
        api: &'static Api,
        program: &Program,
        heap: &mut Heap,
        residency: &mut Residency,
        owner: Owner,
        size: u64,
    ) -> Result<u64> {
        if program.is_capturing() || self.retired.is_empty() {
            return heap.allocate(api, residency, owner, size);
        }
        let card = api.card(residency, owner.device())?.0;
        let is_tight = !residency.suits_vram(card, outcore_system::Bytes(size.min(u64::MAX / 4)))?;
        self.reap(api, heap, residency, is_tight);
        match heap.allocate(api, residency, owner, size) {
            Err(Error::NoRoom(_)) => {
                for retired in &self.retired {
                    if let Use::Until(mark) = retired.last_use {
                        // SAFETY: the event is ours.
                        unsafe { api.call(&FINISH_EVENT, &[mark.event]) }?;
                    }
                }
                self.reap(api, heap, residency, true);
                heap.allocate(api, residency, owner, size)
            }
            result => result,
        }
    }

    /// An allocation of this size that is idle, or that the same stream freed.
    fn reuse(&mut self, api: &Api, owner: Owner, size: u64, stream: (u64, usize)) -> Result<Option<Extent>> {
        let suits = |it: &Retired| {
            let is_as_large = size <= it.extent.size.saturating_mul(2) && slot_for(it.extent.size) == slot_for(size);
            let is_ordered = match it.last_use {
                Use::Ended => true,
                Use::Until(mark) => mark.stream == stream,
                Use::Unknown => false,
            };
            is_as_large && it.extent.owner == owner && is_ordered
        };
        let Some(index) = self.retired.iter().rposition(suits) else { return Ok(None) };
        let Retired { extent, last_use, .. } = self.retired[index];
        if let Use::Until(Mark { event, .. }) = last_use {
            // SAFETY: the event is ours. The wait is for a new stream that has an old one's handle.
            unsafe {
                api.call(&WAIT_FOR_EVENT, &[stream.0, event, 0])?;
                api.call(&DESTROY_EVENT, &[event]).ok();
            }
        }
        self.retired.remove(index);
        Ok(Some(Extent { size, syncs: false, ..extent }))
    }

    /// The pool with this handle, or else the device's current one, if the heap can stand in for it.
    fn ordinary(&mut self, api: &Api, handle: Option<u64>, device: i32) -> Option<Pool> {
        // SAFETY: each takes where to put a pool, and a device.
        let get = |function| unsafe { api.get::<u64>(function, &[device as u64]) }.ok();
        let default = *self.defaults.entry(device).or_insert_with(|| get(&DEFAULT_POOL).unwrap_or(0));
        let handle = handle.or_else(|| (!self.made.is_empty()).then(|| get(&CURRENT_POOL))?).unwrap_or(default);
        let is_ordinary = self.made.get(&handle).map_or(handle == default, |&made_for| made_for == Some(device));
        is_ordinary.then_some(Pool { handle, device })
    }

    fn size(&self, heap: &Heap, pool: Pool) -> PoolSize {
        let owner = Owner::Pool(pool);
        let freed: u64 = self.retired.iter().filter(|it| it.extent.owner == owner).map(|it| it.extent.size).sum();
        let tally = heap.tally(owner);
        PoolSize { reserved: tally.reserved, used: tally.allocated.saturating_sub(freed) }
    }

    fn raise_peaks(&mut self, heap: &Heap, pool: Pool) {
        let now = self.size(heap, pool);
        let peak = self.peaks.entry(pool).or_default();
        *peak = PoolSize { reserved: peak.reserved.max(now.reserved), used: peak.used.max(now.used) };
    }

    fn served(&self, handle: u64) -> Option<Pool> {
        self.peaks.keys().copied().find(|pool| pool.handle == handle)
    }
}

/// What a capture allocates belongs to its graph, so the driver does that.
unsafe fn give(call: &Call, program: &Program, pool: Option<u64>, stream: usize) -> Result<Status> {
    let api = call.api;
    let size = call.arguments[1];
    let _visit = api.visit_stream(call.stream(stream))?;
    let context = api.current().filter(|_| size > 0 && !api.is_capturing(call.stream(stream)));
    let pool = context.and_then(|context| lock(&api.pools).ordinary(api, pool, context.device));
    // SAFETY: see the shims' module.
    let Some((out, pool)) = unsafe { call.at(0) }.zip(pool) else {
        // SAFETY: as above.
        return Ok(unsafe { call.forward() });
    };
    let mut residency = program.awake()?;
    let mut pools = lock(&api.pools);
    let mut heap = lock(&api.heap);
    *out = match pools.reuse(api, Owner::Pool(pool), size, call.stream_key(stream))? {
        Some(extent) => {
            heap.record(extent);
            extent.address
        }
        None => pools.allocate(api, program, &mut heap, &mut residency, Owner::Pool(pool), size)?,
    };
    pools.raise_peaks(&heap, pool);
    Ok(SUCCESS)
}

pub unsafe fn allocate(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put an address, a size and a stream.
    unsafe { give(call, program, None, 2) }
}

pub unsafe fn allocate_from(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put an address, a size, a pool and a stream.
    unsafe { give(call, program, Some(call.arguments[2]), 3) }
}

pub unsafe fn free(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let stream = call.stream_key(1);
    let extent = lock(&api.heap).at(call.arguments[0]);
    // SAFETY: it takes an address and a stream.
    unsafe {
        let Some(extent) = extent.filter(|_| !api.is_capturing(stream.0)) else {
            return Ok(forward_free(call, program));
        };
        let _visit = api.visit_stream(stream.0)?;
        let event = api.get(&CREATE_EVENT, &[WITHOUT_TIMING])?;
        api.call(&RECORD_EVENT, &[event, stream.0]).inspect_err(|_| drop(api.call(&DESTROY_EVENT, &[event])))?;
        let mark = Mark { stream, event, context: api.current() };
        lock(&api.pools).retire(extent, Use::Until(mark));
    }
    Ok(SUCCESS)
}

/// Gives back all that it can, unless a stream is being captured.
pub fn trim(api: &Api, program: &Program, residency: &mut Residency) {
    if !program.is_capturing() {
        lock(&api.pools).reap(api, &mut lock(&api.heap), residency, true);
    }
}

pub unsafe fn trim_pool(call: &Call, program: &'static Program) -> Result<Status> {
    trim(call.api, program, &mut program.lock());
    // SAFETY: see the shims' module.
    Ok(unsafe { call.forward() })
}

pub unsafe fn create(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put a pool, and its properties.
    unsafe {
        let status = call.forward();
        if let Some((&mut pool, it)) = call.at(0).zip(call.at::<Properties>(1)).filter(|_| status == SUCCESS) {
            let is_ordinary = it.kind == PINNED && it.handle_types == 0 && it.location.kind == ON_A_DEVICE;
            let mut pools = lock(&call.api.pools);
            pools.made.insert(pool, is_ordinary.then_some(it.location.id));
            // A pool that was destroyed may have had this handle.
            pools.peaks.retain(|known, _| known.handle != pool);
        }
        Ok(status)
    }
}

/// The driver's pool has seen none of what the heap gave in its place, so that is added to its answer.
pub unsafe fn attribute(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes a pool, an attribute, and where to put the value.
    let status = unsafe { call.forward() };
    let pools = lock(&call.api.pools);
    let Some(pool) = pools.served(call.arguments[0]).filter(|_| status == SUCCESS) else { return Ok(status) };
    let now = pools.size(&lock(&call.api.heap), pool);
    let own = match call.arguments[1] as u32 {
        RESERVED => now.reserved,
        MOST_RESERVED => pools.peaks[&pool].reserved,
        USED => now.used,
        MOST_USED => pools.peaks[&pool].used,
        _ => return Ok(status),
    };
    // SAFETY: the values of these four have 64 bits.
    unsafe { call.at::<u64>(2) }.into_iter().for_each(|value| *value += own);
    Ok(status)
}

/// To set a high watermark is to lower it to the present size.
pub unsafe fn set_attribute(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes a pool, an attribute and a value.
    let status = unsafe { call.forward() };
    let mut pools = lock(&call.api.pools);
    if let Some(pool) = pools.served(call.arguments[0]).filter(|_| status == SUCCESS) {
        let now = pools.size(&lock(&call.api.heap), pool);
        let peak = pools.peaks.entry(pool).or_default();
        match call.arguments[1] as u32 {
            MOST_RESERVED => peak.reserved = now.reserved,
            MOST_USED => peak.used = now.used,
            _ => {}
        }
    }
    Ok(status)
}
