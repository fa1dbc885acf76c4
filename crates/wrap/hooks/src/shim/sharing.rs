//! What lets another process or device reach the program's memory, which it then does without passing the gate.
//!
//! Such memory stays where it is from then on, or the call is refused.

use std::ffi::CStr;
use std::fs;
use std::path::Path;

use outcore_residency::{Program, Result, note};

use super::card::GRANULE;
use super::entry::Call;
use super::heap::{Extent, Owner};
use super::runtime::{CONTEXT_FLAGS, SET_CONTEXT_FLAGS};
use super::{Api, NOT_SUPPORTED, SUCCESS, Status, contexts};
use crate::process::{self, lock};

/// A program sets this attribute of an allocation before it gives the allocation to a device for RDMA.
pub const SYNC_MEMOPS: u32 = 6;
/// The flag of a CUDA context that does the same for all of its memory.
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
/// A flag that a context may report, and that has no effect when set.
const CONTEXT_MAPS_HOST: u32 = 0x08;
/// CUDA's attributes of a device that offer RDMA: to the program's own mappings, to any memory, and by dma-buf.
const OFFERS_RDMA: [u32; 3] = [110, 116, 124];

/// How the names of files start through which a kernel driver takes a GPU address: InfiniBand's and RoCE's, Slingshot's,
/// GDRCopy's and GPUDirect Storage's.
const RDMA_DEVICES: [&str; 4] = ["uverbs", "cxi", "gdrdrv", "nvidia-fs"];
/// How the names of libraries start that give the card work by ways of their own.
const ENGINE_LIBRARIES: [&str; 4] =
    ["libnvoptix.so", "libnvcuvid.so", "libnvidia-encode.so", "libnvidia-opticalflow.so"];
/// How the names of the functions start by which a program enters those libraries.
const ENGINE_FUNCTIONS: [&str; 4] = ["optixQueryFunctionTable", "cuvid", "NvEncodeAPI", "NvOFAPI"];

pub fn note_that_it_stays() {
    note("memory that another device or process may use stays where it is: it neither moves nor sleeps");
}

/// For a `dlsym` of this name. A program that is asleep when it loads such a library could otherwise give the card work
/// without a call that wakes it.
pub fn wake_for_engine(name: &CStr) {
    let is_engine = ENGINE_FUNCTIONS.iter().any(|start| name.to_bytes().starts_with(start.as_bytes()));
    if let Some(program) = process::started().filter(|_| is_engine) {
        program.enter().map_err(note).ok();
    }
}

/// A device file or a library of this process that may be using any of its GPU memory now.
pub fn unseen_user() -> Option<String> {
    fn file_name(path: &Path) -> &str {
        path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }
    let is_rdma_device =
        |path: &Path| RDMA_DEVICES.contains(&file_name(path).trim_end_matches(|it: char| it.is_ascii_digit()));
    let mut open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let device = open.find_map(|entry| fs::read_link(entry.path()).ok().filter(|path| is_rdma_device(path)));
    device.map(|path| path.display().to_string()).or_else(|| {
        let maps = fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let is_engine = |path: &&str| ENGINE_LIBRARIES.iter().any(|name| file_name(Path::new(path)).starts_with(name));
        paths.find(is_engine).map(str::to_owned)
    })
}

/// The card is shown as one without RDMA. Libraries then copy through the host, and do not ask for memory that cannot move.
pub unsafe fn device_attribute(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put a number, which one, and a device.
    unsafe {
        let status = call.forward();
        if status == SUCCESS && OFFERS_RDMA.contains(&(call.arguments[1] as u32)) {
            call.at::<i32>(0).into_iter().for_each(|offer| *offer = 0);
        }
        Ok(status)
    }
}

/// If `give` succeeds, the allocation at `address` neither moves nor sleeps until it is freed.
pub fn leave_in_place(api: &Api, program: &Program, address: u64, give: impl FnOnce() -> Status) -> Result<Status> {
    let mut residency = program.awake()?;
    let status = give();
    let of_heap = lock(&api.heap).chunks_at(address);
    let chunks = of_heap.or_else(|| lock(&api.handles).chunks_at(address));
    if let Some(chunks) = chunks.filter(|_| status == SUCCESS) {
        residency.keep_in_place(chunks)?;
        note_that_it_stays();
    }
    Ok(status)
}

/// CUDA refuses `SYNC_MEMOPS` for mapped memory, which a plain allocation is under `wrap`. Its contexts get the flag
/// instead.
fn sync_contexts(api: &Api, owner: Owner) -> Result<()> {
    owner.users(api).into_iter().try_for_each(|context| {
        let _visit = api.visit(context)?;
        // SAFETY: the first takes where to put the flags, and the second takes them.
        unsafe {
            let flags: u32 = api.get(&CONTEXT_FLAGS, &[])?;
            api.call(&SET_CONTEXT_FLAGS, &[(flags & !CONTEXT_MAPS_HOST | CONTEXT_SYNC_MEMOPS).into()])
        }
    })
}

pub unsafe fn set_attribute(call: &Call, program: &'static Program) -> Result<Status> {
    let api = call.api;
    let [_, attribute, address, ..] = call.arguments;
    let plain = lock(&api.heap).containing(address);
    let mapped = || lock(&api.handles).containing(address).map(|(start, size, _)| (start, size));
    let range = plain.map(|extent| (extent.address, extent.size)).or_else(mapped);
    // SAFETY: it takes a pointer to the value, and then these.
    let value = unsafe { call.array::<u8>(0, 1) }.first().filter(|_| attribute as u32 == SYNC_MEMOPS);
    // SAFETY: see the shims' module.
    let Some((&value, (start, size))) = value.zip(range) else { return unsafe { contexts::work(call, program) } };
    let syncs = value != 0;
    let set = || {
        // To the driver, each chunk is an allocation with attributes of its own.
        let addresses = (start..start + size).step_by(GRANULE.as_usize());
        // SAFETY: each address is of the same allocation.
        let failure = addresses.map(|at| unsafe { call.with(2, at).forward() }).find(|&status| status != SUCCESS);
        match (failure, plain) {
            (Some(NOT_SUPPORTED), Some(extent)) if !syncs || sync_contexts(api, extent.owner).is_ok() => SUCCESS,
            _ => failure.unwrap_or(SUCCESS),
        }
    };
    // Memory stays in place after the attribute is cleared, since the other device may still have it.
    let status = if syncs { leave_in_place(api, program, address, set) } else { program.awake().map(|_lock| set()) }?;
    let mut heap = lock(&api.heap);
    if let Some(extent) = heap.containing(address).filter(|_| status == SUCCESS) {
        heap.record(Extent { syncs, ..extent });
    }
    Ok(status)
}

/// The answer to a call that would share memory which may move.
pub fn refuse(call: &Call) -> Status {
    note(format_args!(
        "{} cannot share memory that may move\n  share an exported handle, or run it without wrap",
        call.name
    ));
    NOT_SUPPORTED
}

/// A plain allocation is never shared, since the driver's allocation behind it may hold others too, or be several.
unsafe fn share(call: &Call, address: u64, size: u64) -> Status {
    let is_plain = lock(&call.api.heap).containing(address).is_some();
    if is_plain || lock(&call.api.handles).has_chunks_in(address, size) {
        return refuse(call);
    }
    // SAFETY: see the shims' module.
    unsafe { call.forward() }
}

pub unsafe fn share_allocation(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put a handle, and an address.
    Ok(unsafe { share(call, call.arguments[1], 1) })
}

pub unsafe fn share_range<const INDEX: usize>(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes an address at `INDEX`, and then a size.
    Ok(unsafe { share(call, call.arguments[INDEX], call.arguments[INDEX + 1]) })
}
