//! What lets another process or device reach the program's memory, which it then does without passing the gate.
//!
//! Such memory stays where it is from then on, or the call is refused.

use std::fs;
use std::path::Path;

use outcore_residency::{Program, Result, note};

use super::card::GRANULE;
use super::entry::Call;
use super::{Api, NOT_SUPPORTED, SUCCESS, Status, contexts};
use crate::process::lock;

/// A program sets this attribute of an allocation before it gives the allocation to a device for RDMA.
const SYNC_MEMOPS: u32 = 6;
/// CUDA's attributes of a device that offer RDMA: to the program's own mappings, to any memory, and by dma-buf.
const OFFERS_RDMA: [u32; 3] = [110, 116, 124];

/// How the names of files start through which a kernel driver takes a GPU address: InfiniBand's and RoCE's, Slingshot's,
/// GDRCopy's and GPUDirect Storage's.
const RDMA_DEVICES: [&str; 4] = ["uverbs", "cxi", "gdrdrv", "nvidia-fs"];
/// How the names of libraries start that give the card work by ways of their own.
const ENGINE_LIBRARIES: [&str; 4] =
    ["libnvoptix.so", "libnvcuvid.so", "libnvidia-encode.so", "libnvidia-opticalflow.so"];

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
    }
    Ok(status)
}

pub unsafe fn set_attribute(call: &Call, program: &'static Program) -> Result<Status> {
    let [_, attribute, address, ..] = call.arguments;
    // SAFETY: it takes a pointer to the value, and then these.
    unsafe {
        let turns_on = attribute as u32 == SYNC_MEMOPS && call.array::<u8>(0, 1) != [0];
        let extent = lock(&call.api.heap).containing(address).map(|it| (it.address, it.size));
        let extent =
            extent.or_else(|| lock(&call.api.handles).containing(address).map(|(start, size, _)| (start, size)));
        let Some((start, size)) = extent.filter(|_| turns_on) else { return contexts::work(call, program) };
        // To the driver, each chunk is an allocation with attributes of its own.
        let mut statuses = (start..start + size).step_by(GRANULE.as_usize()).map(|at| call.with(2, at).forward());
        leave_in_place(call.api, program, address, || statuses.find(|&it| it != SUCCESS).unwrap_or(SUCCESS))
    }
}

/// A plain allocation is never shared, since the driver's allocation behind it may hold others too, or be several.
unsafe fn share(call: &Call, address: u64, size: u64) -> Status {
    let is_plain = lock(&call.api.heap).containing(address).is_some();
    if is_plain || lock(&call.api.handles).has_chunks_in(address, size) {
        note(format_args!(
            "{} cannot share memory that may move\n  share an exported handle, or run it without wrap",
            call.name
        ));
        return NOT_SUPPORTED;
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
