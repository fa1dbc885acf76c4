//! Allocations in a stream's order. One that is freed waits here until its work has ended, and may be used again before.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use outcore_residency::{Error, Program, Residency, Result};

use super::contexts::Context;
use super::entry::Call;
use super::heap::{Extent, Heap, slot_for};
use super::runtime::*;
use super::{Api, SUCCESS, Status};
use crate::process::lock;

/// What was freed longer ago, or before so many others, is not kept for another use.
const KEPT_FOR: Duration = Duration::from_secs(1);
const MOST_KEPT: usize = 256;
const WITHOUT_TIMING: u64 = 2;

/// The place in a stream after which an allocation is unused.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: (u64, usize),
    event: u64,
}

struct Retired {
    extent: Extent,
    /// Without one, any work of its context may use it.
    mark: Option<Mark>,
    since: Instant,
}

pub struct Pools {
    retired: VecDeque<Retired>,
    /// For each that the program made, its device if its memory is ordinary.
    made: BTreeMap<u64, Option<i32>>,
}

impl Pools {
    pub const fn new() -> Self {
        Self { retired: VecDeque::new(), made: BTreeMap::new() }
    }

    pub fn retire(&mut self, extent: Extent, mark: Option<Mark>) {
        self.retired.push_back(Retired { extent, mark, since: Instant::now() });
    }

    pub fn forget(&mut self, context: Context) {
        self.retired.retain(|retired| retired.extent.context != context);
    }

    /// Frees those whose work has ended, all but the newest unless `all`. It may not be called during a capture.
    pub fn reap(&mut self, api: &Api, heap: &mut Heap, residency: &mut Residency, all: bool) {
        let mut count = self.retired.len();
        self.retired.retain(|&Retired { extent, mark, since }| {
            // SAFETY: the event is ours, and lives as long as its context.
            let has_ended = || unsafe {
                let Some(Mark { event, .. }) = mark else { return api.synchronize(extent.context).is_ok() };
                api.call(&QUERY_EVENT, &[event]).and_then(|()| api.call(&DESTROY_EVENT, &[event])).is_ok()
            };
            let goes = (all || mark.is_none() || count > MOST_KEPT || since.elapsed() > KEPT_FOR) && has_ended();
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
        context: Context,
        size: u64,
    ) -> Result<u64> {
        if program.is_capturing() || self.retired.is_empty() {
            return heap.allocate(api, residency, context, size);
        }
        let card = api.card(residency, context.device)?.0;
        let is_tight = !residency.suits_vram(card, outcore_system::Bytes(size.min(u64::MAX / 4)))?;
        self.reap(api, heap, residency, is_tight);
        match heap.allocate(api, residency, context, size) {
            Err(Error::NoRoom(_)) => {
                for mark in self.retired.iter().filter_map(|retired| retired.mark) {
                    // SAFETY: the event is ours.
                    unsafe { api.call(&FINISH_EVENT, &[mark.event]) }?;
                }
                self.reap(api, heap, residency, true);
                heap.allocate(api, residency, context, size)
            }
            result => result,
        }
    }

    /// An allocation of this size that the same stream freed.
    fn reuse(&mut self, api: &Api, context: Context, size: u64, stream: (u64, usize)) -> Result<Option<Extent>> {
        let suits = |it: &Retired| {
            let is_as_large = size <= it.extent.size.saturating_mul(2) && slot_for(it.extent.size) == slot_for(size);
            is_as_large && it.extent.context == context && it.mark.is_some_and(|mark| mark.stream == stream)
        };
        let Some(index) = self.retired.iter().rposition(suits) else { return Ok(None) };
        let Retired { extent, mark, .. } = self.retired[index];
        let event = mark.expect("it suits").event;
        // SAFETY: the event is ours. The wait is for a new stream that has an old one's handle.
        unsafe {
            api.call(&WAIT_FOR_EVENT, &[stream.0, event, 0])?;
            api.call(&DESTROY_EVENT, &[event]).ok();
        }
        self.retired.remove(index);
        Ok(Some(Extent { size, ..extent }))
    }

    /// Whether the heap can stand in for a pool, or for the device's current one.
    fn is_ordinary(&self, api: &Api, pool: Option<u64>, device: i32) -> bool {
        // SAFETY: each takes where to put a pool, and a device.
        let get = |function| unsafe { api.get::<u64>(function, &[device as u64]) }.ok();
        let Some(pool) = pool.or_else(|| (!self.made.is_empty()).then(|| get(&CURRENT_POOL))?) else { return true };
        self.made.get(&pool).map_or_else(|| get(&DEFAULT_POOL) == Some(pool), |&made_for| made_for == Some(device))
    }
}

/// What a capture allocates belongs to its graph, so the driver does that.
unsafe fn give(call: &Call, program: &Program, pool: Option<u64>, stream: usize) -> Result<Status> {
    let api = call.api;
    let size = call.arguments[1];
    let _visit = api.visit_stream(call.stream(stream))?;
    let serves = |context: &Context| {
        size > 0 && !api.is_capturing(call.stream(stream)) && lock(&api.pools).is_ordinary(api, pool, context.device)
    };
    // SAFETY: see the shims' module.
    let Some((out, context)) = unsafe { call.at(0) }.zip(api.current().filter(serves)) else {
        // SAFETY: as above.
        return Ok(unsafe { call.forward() });
    };
    let mut residency = program.awake()?;
    let mut pools = lock(&api.pools);
    let mut heap = lock(&api.heap);
    *out = match pools.reuse(api, context, size, call.stream_key(stream))? {
        Some(extent) => {
            heap.resize(extent);
            extent.address
        }
        None => pools.allocate(api, program, &mut heap, &mut residency, context, size)?,
    };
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

pub unsafe fn free(call: &Call, _: &'static Program) -> Result<Status> {
    let api = call.api;
    let stream = call.stream_key(1);
    let extent = lock(&api.heap).at(call.arguments[0]);
    // SAFETY: it takes an address and a stream.
    unsafe {
        let Some(extent) = extent.filter(|_| !api.is_capturing(stream.0)) else { return Ok(call.forward()) };
        let _visit = api.visit_stream(stream.0)?;
        let event = api.get(&CREATE_EVENT, &[WITHOUT_TIMING])?;
        api.call(&RECORD_EVENT, &[event, stream.0]).inspect_err(|_| drop(api.call(&DESTROY_EVENT, &[event])))?;
        lock(&api.pools).retire(extent, Some(Mark { stream, event }));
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
            lock(&call.api.pools).made.insert(pool, is_ordinary.then_some(it.location.id));
        }
        Ok(status)
    }
}
