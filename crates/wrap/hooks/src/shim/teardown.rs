//! The calls that may end a context, and what ends with it.

use outcore_residency::{Program, Residency, Result};

use super::contexts::Context;
use super::entry::Call;
use super::runtime::{PRIMARY_STATE, out};
use super::{Api, SUCCESS, Status};
use crate::process::lock;

/// Frees the memory that ends with a context, as the driver frees its own.
fn forget(api: &Api, residency: &mut Residency, context: Context) {
    let mut pools = lock(&api.pools);
    let mut heap = lock(&api.heap);
    heap.clear(api, residency, context);
    pools.forget(&heap, context);
    api.forget_context(context);
}

/// Forwards a call of CUDA's that may end a context.
unsafe fn end(
    call: &Call,
    program: &Program,
    is_it: impl Fn(&Context) -> bool,
    has_ended: impl Fn() -> bool,
) -> Status {
    let mut residency = program.lock();
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    if let Some(context) = call.api.known(is_it).filter(|_| status == SUCCESS && has_ended()) {
        forget(call.api, &mut residency, context);
    }
    status
}

/// Forwards a call that gives up one reference to a device's primary context.
unsafe fn release(call: &Call, program: &Program, device: i32) -> Status {
    let has_ended = || {
        let mut flags = 0_u32;
        let mut is_active = 1_i32;
        // SAFETY: it takes a device, and where to put these two.
        unsafe { call.api.call(&PRIMARY_STATE, &[device as u64, out(&mut flags), out(&mut is_active)]) }.ok();
        is_active == 0
    };
    // SAFETY: see the shims' module.
    unsafe { end(call, program, |context| context.is_primary && context.device == device, has_ended) }
}

pub unsafe fn destroy(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a context.
    Ok(unsafe { end(call, program, |context| context.handle == call.arguments[0], || true) })
}

/// A detach undoes an attach, or else destroys the context.
pub unsafe fn detach(call: &Call, program: &'static Program) -> Result<Status> {
    let handle = call.arguments[0];
    // SAFETY: it takes a context.
    Ok(unsafe { end(call, program, |it| it.handle == handle && !it.is_primary, || !call.api.undo_attach(handle)) })
}

pub unsafe fn reset_primary(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a device.
    Ok(unsafe { end(call, program, |it| it.is_primary && it.device == call.arguments[0] as i32, || true) })
}

pub unsafe fn release_primary(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a device.
    Ok(unsafe { release(call, program, call.arguments[0] as i32) })
}

/// A green context owns no memory, but it holds a reference to the primary context, which does.
pub unsafe fn destroy_green(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    // SAFETY: it takes a green context.
    let Some(green) = api.green(call.arguments[0]) else { return Ok(unsafe { call.forward() }) };
    lock(&api.pools).destroy_events(api, green.primary);
    // SAFETY: as above.
    let status = unsafe { release(call, program, green.primary.device) };
    if status == SUCCESS {
        api.forget_green(green);
    }
    Ok(status)
}

/// HIP's reset releases every block, pool and mapping of the device, ours too, and an unmap after it would crash.
pub unsafe fn reset_current(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let mut residency = program.lock();
    if let Some(context) = api.current() {
        // A reset is also how a program recovers from work that has failed.
        api.synchronize(context).ok();
        lock(&api.handles).clear(&mut residency, context.device);
        lock(&api.pools).reset(api, context);
        forget(api, &mut residency, context);
    }
    // SAFETY: it takes nothing.
    Ok(unsafe { call.forward() })
}
