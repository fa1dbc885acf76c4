//! The contexts that may have work, the gate before that work, and the captures that keep the gate open.
//!
//! HIP has a current device where CUDA has a current context, so there a context is a device's number.

use std::ptr;
use std::sync::{RwLockReadGuard, RwLockWriteGuard};

use outcore_residency::{CaptureGuard, Program, Result};

use super::entry::Call;
use super::runtime::*;
use super::{Api, Maker, SUCCESS, Status};
use crate::process::{self, lock};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Context {
    pub handle: u64,
    pub device: i32,
    pub is_primary: bool,
}

/// A green context is the primary one with a share of the card. The primary context owns what is allocated in it, and a
/// wait for the primary context covers its work. We never visit one to drain it, since only one thread may at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GreenContext {
    green_handle: u64,
    /// Its handle as an ordinary context.
    handle: u64,
    pub primary: Context,
}

pub struct Contexts {
    live: Vec<Context>,
    green: Vec<GreenContext>,
    /// A context's handle, once for each attach that no detach has undone.
    attached: Vec<u64>,
}

impl Contexts {
    pub const fn new() -> Self {
        Self { live: Vec::new(), green: Vec::new(), attached: Vec::new() }
    }

    fn resolve(&self, handle: u64) -> Option<Context> {
        let handle = self.green.iter().find(|green| green.handle == handle).map_or(handle, |it| it.primary.handle);
        self.live.iter().copied().find(|context| context.handle == handle)
    }
}

pub struct Capture {
    stream: (u64, usize),
    /// The handle of the stream's context, which may be green.
    context: u64,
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
    fn read_contexts(&self) -> RwLockReadGuard<'_, Contexts> {
        self.contexts.read().expect("no holder panics")
    }

    fn write_contexts(&self) -> RwLockWriteGuard<'_, Contexts> {
        self.contexts.write().expect("no holder panics")
    }

    pub fn contexts(&self) -> Vec<Context> {
        self.read_contexts().live.clone()
    }

    pub fn known(&self, is_it: impl Fn(&Context) -> bool) -> Option<Context> {
        self.read_contexts().live.iter().copied().find(is_it)
    }

    pub fn green(&self, green_handle: u64) -> Option<GreenContext> {
        self.read_contexts().green.iter().copied().find(|green| green.green_handle == green_handle)
    }

    fn learn(&self, context: Context) -> Context {
        if let Some(program) = process::started() {
            self.owner.get_or_init(|| ptr::from_ref(program).addr());
        }
        let mut all = self.write_contexts();
        if all.live.iter().all(|known| known.handle != context.handle) {
            all.live.push(context);
        }
        context
    }

    pub fn forget_context(&self, context: Context) {
        let mut captures = lock(&self.captures);
        let mut all = self.write_contexts();
        captures.retain(|capture| all.resolve(capture.context) != Some(context));
        all.live.retain(|&known| known != context);
        all.attached.retain(|&handle| handle != context.handle);
    }

    pub fn forget_green(&self, green: GreenContext) {
        lock(&self.captures).retain(|capture| capture.context != green.handle);
        let all = &mut self.write_contexts().green;
        // A new one may have been given the same handles meanwhile.
        all.iter().position(|&known| known == green).map(|index| all.remove(index));
    }

    /// Returns whether there was an attach to undo.
    pub fn undo_attach(&self, handle: u64) -> bool {
        let attached = &mut self.write_contexts().attached;
        attached.iter().position(|&known| known == handle).map(|index| attached.remove(index)).is_some()
    }

    /// Zero on CUDA if there is none.
    fn current_handle(&self) -> Result<u64> {
        // SAFETY: each takes where to put its answer. HIP fills the low half.
        unsafe { self.get(if self.maker == Maker::Amd { &CURRENT_DEVICE } else { &CURRENT_CONTEXT }, &[]) }
    }

    pub fn current(&self) -> Option<Context> {
        let handle = self.current_handle().ok()?;
        let known = self.read_contexts().resolve(handle);
        known.or_else(|| {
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

    fn context_of(&self, stream: u64) -> Option<u64> {
        let mut handle = 0;
        // SAFETY: it takes a stream, which it checks, and where to put a context. HIP fills the low half.
        unsafe { self.call(&STREAM_CONTEXT, &[stream, out(&mut handle)]) }.ok().map(|()| handle)
    }

    /// Makes a stream's context the current one.
    pub fn visit_stream(&self, stream: u64) -> Result<Option<Visit<'_>>> {
        self.context_of(stream).map(|handle| self.visit(Context { handle, device: 0, is_primary: false })).transpose()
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
    let current = call.api.current().map_or(0, |context| context.handle);
    let context = call.api.context_of(call.stream(0)).unwrap_or(current);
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

pub unsafe fn attach(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: see the shims' module.
    let status = unsafe { call.forward() };
    if let Some(context) = call.api.current().filter(|context| status == SUCCESS && !context.is_primary) {
        call.api.write_contexts().attached.push(context.handle);
    }
    Ok(status)
}

pub unsafe fn create_green(call: &Call, _: &'static Program) -> Result<Status> {
    let api = call.api;
    let device = call.arguments[2] as i32;
    // SAFETY: it takes where to put the green context, its resources and a device. The green context holds the primary
    // one, which therefore outlives our release.
    unsafe {
        let status = call.forward();
        if let Some(&mut green_handle) = call.at(0).filter(|_| status == SUCCESS) {
            let handle = api.get(&CONTEXT_OF_GREEN, &[green_handle])?;
            let primary = Context { handle: api.get(&RETAIN_PRIMARY, &[device as u64])?, device, is_primary: true };
            api.call(&RELEASE_PRIMARY, &[device as u64])?;
            api.learn(primary);
            api.write_contexts().green.push(GreenContext { green_handle, handle, primary });
        }
        Ok(status)
    }
}
