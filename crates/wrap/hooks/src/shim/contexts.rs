//! The contexts that may have work, the gate before that work, and the captures that keep the gate open.
//!
//! HIP has a current device where CUDA has a current context, so there a context is a device's number.

use outcore_residency::{CaptureGuard, Program, Result};

use super::entry::Call;
use super::runtime::{
    CURRENT_CONTEXT, CURRENT_DEVICE, PRIMARY_STATE, RETAIN_PRIMARY, SET_CONTEXT, STREAM_CONTEXT, SYNCHRONIZE, out,
};
use super::{Api, Maker, SUCCESS, Status};
use crate::process::lock;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Context {
    pub handle: u64,
    pub device: i32,
    is_primary: bool,
}

pub struct Capture {
    stream: (u64, usize),
    context: Option<Context>,
    _guard: CaptureGuard<'static>,
}

/// Gives the thread its own context back.
pub struct Visit<'a> {
    api: &'a Api,
    before: Option<u64>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        if let Some(before) = self.before {
            // SAFETY: it was current before.
            unsafe { self.api.call(&SET_CONTEXT, &[before]) }.ok();
        }
    }
}

impl Api {
    pub fn contexts(&self) -> Vec<Context> {
        self.contexts.read().expect("no holder panics").clone()
    }

    fn known(&self, is_it: impl Fn(&Context) -> bool) -> Option<Context> {
        self.contexts.read().expect("no holder panics").iter().copied().find(is_it)
    }

    fn learn(&self, context: Context) -> Context {
        let mut all = self.contexts.write().expect("no holder panics");
        if all.iter().all(|known| known.handle != context.handle) {
            all.push(context);
        }
        context
    }

    /// Zero on CUDA if there is none.
    fn current_handle(&self) -> Result<u64> {
        // SAFETY: each takes where to put its answer. HIP fills the low half.
        unsafe { self.get(if self.maker == Maker::Amd { &CURRENT_DEVICE } else { &CURRENT_CONTEXT }, &[]) }
    }

    pub fn current(&self) -> Option<Context> {
        let handle = self.current_handle().ok()?;
        self.known(|context| context.handle == handle).or_else(|| {
            // SAFETY: it takes where to put the device.
            let device = unsafe { self.get(&CURRENT_DEVICE, &[]) }.ok()?;
            Some(self.learn(Context { handle, device, is_primary: self.maker == Maker::Amd }))
        })
    }

    pub fn visit(&self, context: Context) -> Result<Visit<'_>> {
        let before = Some(self.current_handle()?).filter(|&before| before != context.handle);
        if before.is_some() {
            // SAFETY: contexts are forgotten as they end.
            unsafe { self.call(&SET_CONTEXT, &[context.handle]) }?;
        }
        Ok(Visit { api: self, before })
    }

    /// Enters any context of a device. A program may have handles and no context, and then the primary one serves.
    pub fn visit_device(&self, device: i32) -> Result<Visit<'_>> {
        let primary = || {
            let handle = if self.maker == Maker::Amd {
                device as u64
            } else {
                // SAFETY: the driver checks the device.
                unsafe { self.get(&RETAIN_PRIMARY, &[device as u64]) }?
            };
            Result::Ok(self.learn(Context { handle, device, is_primary: true }))
        };
        self.visit(self.known(|context| context.device == device).map_or_else(primary, Ok)?)
    }

    /// Makes a stream's context the current one.
    pub fn visit_stream(&self, stream: u64) -> Result<Option<Visit<'_>>> {
        let mut handle = 0;
        // SAFETY: it takes a stream, which it checks, and where to put a context. HIP fills the low half.
        let found = unsafe { self.call(&STREAM_CONTEXT, &[stream, out(&mut handle)]) };
        found.ok().map(|()| self.visit(Context { handle, device: 0, is_primary: false })).transpose()
    }

    pub fn device_of(&self, handle: u64) -> Result<i32> {
        let _visit = self.visit(Context { handle, device: 0, is_primary: false })?;
        // SAFETY: it takes where to put the device.
        unsafe { self.get(&CURRENT_DEVICE, &[]) }
    }

    pub fn synchronize(&self, context: Context) -> Result<()> {
        let _visit = self.visit(context)?;
        // SAFETY: it takes nothing.
        unsafe { self.call(&SYNCHRONIZE, &[]) }
    }
}

/// For what reads or writes a card's memory, or looks at its addresses.
pub unsafe fn work(call: &Call, program: &'static Program) -> Result<Status> {
    let _guard = program.enter()?;
    call.api.current();
    // SAFETY: see the shims' module.
    Ok(unsafe { call.forward() })
}

pub unsafe fn begin_capture(call: &Call, program: &'static Program) -> Result<Status> {
    let guard = program.enter()?.begin_capture();
    let context = call.api.current();
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    lock(&call.api.captures).extend((status == SUCCESS).then(|| Capture {
        stream: call.stream_key(0),
        context,
        _guard: guard,
    }));
    Ok(status)
}

/// A capture that has failed ends too, unless it is the wrong thread that ends it.
pub unsafe fn end_capture(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    if status == SUCCESS || !call.api.is_capturing(call.stream(0)) {
        lock(&call.api.captures).retain(|capture| capture.stream != call.stream_key(0));
    }
    Ok(status)
}

pub unsafe fn destroy_stream(call: &Call, _: &'static Program) -> Result<Status> {
    lock(&call.api.captures).retain(|capture| capture.stream != call.stream_key(0));
    // SAFETY: see the shims' module.
    Ok(unsafe { call.forward() })
}

/// For a call that makes a context the current one. Its streams can be given work while another is current.
pub unsafe fn enter(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    if status == SUCCESS {
        call.api.current();
    }
    Ok(status)
}

pub unsafe fn retain_primary(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put the context, and a device.
    unsafe {
        let status = call.forward();
        if let Some(&mut handle) = call.at(0).filter(|_| status == SUCCESS) {
            call.api.learn(Context { handle, device: call.arguments[1] as i32, is_primary: true });
        }
        Ok(status)
    }
}

/// Forwards a call that may end a context. If it has, the context's memory is freed, as the driver's own would be.
unsafe fn end(
    call: &Call,
    program: &Program,
    is_it: impl Fn(&Context) -> bool,
    has_ended: impl Fn() -> bool,
) -> Status {
    let api = call.api;
    let mut residency = program.lock();
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    if let Some(context) = api.known(is_it).filter(|_| status == SUCCESS && has_ended()) {
        api.contexts.write().expect("no holder panics").retain(|&known| known != context);
        lock(&api.captures).retain(|capture| capture.context != Some(context));
        lock(&api.pools).forget(context);
        lock(&api.heap).clear(api, &mut residency, context);
    }
    status
}

pub unsafe fn destroy(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a context.
    Ok(unsafe { end(call, program, |context| context.handle == call.arguments[0], || true) })
}

pub unsafe fn reset_primary(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes a device.
    Ok(unsafe { end(call, program, |it| it.is_primary && it.device == call.arguments[0] as i32, || true) })
}

pub unsafe fn release_primary(call: &Call, program: &'static Program) -> Result<Status> {
    let device = call.arguments[0] as i32;
    let has_ended = || {
        let mut flags = 0_u32;
        let mut is_active = 1_i32;
        // SAFETY: it takes a device, and where to put these two.
        unsafe { call.api.call(&PRIMARY_STATE, &[device as u64, out(&mut flags), out(&mut is_active)]) }.ok();
        is_active == 0
    };
    // SAFETY: it takes a device.
    Ok(unsafe { end(call, program, |context| context.is_primary && context.device == device, has_ended) })
}

pub unsafe fn reset_current(call: &Call, program: &'static Program) -> Result<Status> {
    let current = call.api.current();
    // SAFETY: it takes nothing.
    Ok(unsafe { end(call, program, |&context| Some(context) == current, || true) })
}
