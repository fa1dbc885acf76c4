//! What a program asks of a card's size and of its addresses, answered as if all of it were VRAM.

use outcore_residency::{Program, Result};
use outcore_system::Bytes;

use super::entry::Call;
use super::heap::{Extent, Owner};
use super::runtime::{POINTER_ATTRIBUTE, out};
use super::sharing::SYNC_MEMOPS;
use super::{Api, Maker, SUCCESS, Status, contexts, pools, sharing};
use crate::process::lock;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const P2P_TOKENS: u32 = 5;
const DEVICE: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const DEVICE_MEMORY: i32 = 2;

struct Found {
    start: u64,
    size: u64,
    device: i32,
    /// None for the program's own mappings.
    extent: Option<Extent>,
}

fn find(api: &Api, address: u64) -> Option<Found> {
    let own = lock(&api.heap).containing(address);
    own.map(|it| Found { start: it.address, size: it.size, device: it.owner.device(), extent: own }).or_else(|| {
        let handles = lock(&api.handles);
        let (start, size, handle) = handles.containing(address)?;
        Some(Found { start, size, device: handles.device(handle), extent: None })
    })
}

pub unsafe fn memory_info(call: &Call, program: &'static Program) -> Result<Status> {
    let mut residency = program.lock();
    pools::trim(call.api, program, &mut residency);
    let mut real = [0_u64; 2];
    let [free, total] = real.each_mut().map(out);
    // SAFETY: it takes where to put two sizes.
    unsafe {
        let status = call.with(0, free).with(1, total).forward();
        let total = residency.card_size(Bytes(real[1]));
        for (index, size) in [residency.allocated_and_free(Bytes(real[0])).1.min(total), total].into_iter().enumerate()
        {
            call.at(index).filter(|_| status == SUCCESS).into_iter().for_each(|out| *out = size.0);
        }
        Ok(status)
    }
}

/// For a function that puts a card's size so many words into its first argument.
pub unsafe fn total<const WORD: usize>(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: the caller has listed it for such functions.
    unsafe {
        let status = call.forward();
        if status == SUCCESS {
            let size = (call.arguments[0] as *mut u64).add(WORD);
            *size = program.lock().card_size(Bytes(*size)).0;
        }
        Ok(status)
    }
}

pub unsafe fn address_range(call: &Call, program: &'static Program) -> Result<Status> {
    // SAFETY: it takes where to put a start and a size, and an address.
    unsafe {
        let Some(found) = find(call.api, call.arguments[2]) else { return contexts::work(call, program) };
        call.at(0).into_iter().for_each(|start| *start = found.start);
        call.at(1).into_iter().for_each(|size| *size = found.size);
    }
    Ok(SUCCESS)
}

/// Whether the runtime writes `RANGE_SIZE` in 32 bits, as HIP 6 and 7 do. The program may have no room for more.
fn has_narrow_sizes(api: &Api, program: &Program, address: u64) -> Result<bool> {
    if api.maker == Maker::Nvidia {
        return Ok(false);
    }
    let _guard = program.enter()?;
    let mut size = u64::MAX;
    // SAFETY: it takes where to put at most 64 bits, an attribute and an address.
    unsafe { api.call(&POINTER_ATTRIBUTE, &[out(&mut size), RANGE_SIZE.into(), address]) }.ok();
    Ok(size >> 32 == u32::MAX.into())
}

/// Forwards a question about an address, and corrects the answers, each of which is an attribute and its place.
unsafe fn correct(
    call: &Call,
    program: &'static Program,
    address: u64,
    answers: impl Iterator<Item = (u32, u64)> + Clone,
) -> Result<Status> {
    // SAFETY: each place has the type of its attribute.
    unsafe {
        let status = if answers.clone().any(|(attribute, _)| attribute == P2P_TOKENS) {
            sharing::leave_in_place(call.api, program, address, || call.forward())?
        } else {
            contexts::work(call, program)?
        };
        let Some(found) = find(call.api, address).filter(|_| status == SUCCESS) else { return Ok(status) };
        for (attribute, place) in answers.filter(|answer| answer.1 != 0) {
            match (attribute, found.extent) {
                (MEMORY_TYPE, _) => *(place as *mut i32) = DEVICE_MEMORY,
                (DEVICE, _) => *(place as *mut i32) = found.device,
                (CONTEXT, Some(Extent { owner: Owner::Context(context), .. })) if call.api.maker == Maker::Nvidia => {
                    *(place as *mut u64) = context.handle;
                }
                // The driver has written the rest of the boolean, whatever its width.
                (SYNC_MEMOPS, Some(extent)) if call.api.maker == Maker::Nvidia => {
                    *(place as *mut u8) = extent.syncs.into()
                }
                (RANGE_START, Some(_)) => *(place as *mut u64) = found.start,
                (RANGE_SIZE, Some(_)) if has_narrow_sizes(call.api, program, address)? => {
                    *(place as *mut u32) = found.size as u32;
                }
                (RANGE_SIZE, Some(_)) => *(place as *mut u64) = found.size,
                _ => {}
            }
        }
        Ok(status)
    }
}

pub unsafe fn attribute(call: &Call, program: &'static Program) -> Result<Status> {
    let [place, attribute, address, ..] = call.arguments;
    // SAFETY: it takes these.
    unsafe { correct(call, program, address, [(attribute as u32, place)].into_iter()) }
}

pub unsafe fn attributes(call: &Call, program: &'static Program) -> Result<Status> {
    let count = u64::from(call.arguments[0] as u32);
    // SAFETY: it takes a count, so many attributes and places, and an address.
    unsafe {
        correct(
            call,
            program,
            call.arguments[3],
            call.array(1, count).iter().copied().zip(call.array(2, count).iter().copied()),
        )
    }
}

pub unsafe fn attribute_structure(call: &Call, program: &'static Program) -> Result<Status> {
    let [place, address, ..] = call.arguments;
    // SAFETY: it takes a structure that starts with these two, and an address.
    unsafe { correct(call, program, address, [(MEMORY_TYPE, place), (DEVICE, place.wrapping_add(4))].into_iter()) }
}
