//! Copies to and from VRAM, through a few pinned buffers so that threads can fill some while others cross PCIe.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use ash::vk;
use outcore_ops::{Error, Move, Tier, Workers};

use super::commands::Commands;
use super::{Buffer, Device, QueueKind, Slabs};

/// One thread fills a slot at a few GB/s, so it takes this many to keep the fastest PCIe busy.
const SLOTS: usize = 16;
const SLOT_BYTES: usize = 2 << 20;

/// A pinned buffer, and the commands that copy through it.
struct Slot {
    buffer: Buffer,
    commands: Commands,
}

/// One end of a copy.
struct Location<'a> {
    buffer: &'a Buffer,
    offset: usize,
}

pub struct Staging {
    slots: Vec<Mutex<Slot>>,
    next: AtomicUsize,
    /// Without these, the caller's thread does all the copying.
    pub workers: OnceLock<Box<dyn Workers>>,
}

impl Staging {
    pub const BYTES: usize = SLOTS * SLOT_BYTES;

    pub fn new(device: &Arc<Device>) -> Result<Self, Error> {
        let slot = |_| {
            let buffer = Buffer::new(device, Tier::Ram, SLOT_BYTES)?;
            Ok(Mutex::new(Slot { buffer, commands: Commands::new(device, QueueKind::Transfer)? }))
        };
        let slots = (0..SLOTS).map(slot).collect::<Result<_, Error>>()?;
        Ok(Self { slots, next: AtomicUsize::new(0), workers: OnceLock::new() })
    }

    fn slot(&self) -> MutexGuard<'_, Slot> {
        self.slots[self.next.fetch_add(1, Ordering::Relaxed) % SLOTS].lock().unwrap()
    }

    /// Writes to a buffer in any memory.
    pub fn write(&self, target: &Buffer, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        if !target.is_mapped() {
            return self.upload(target, offset, bytes);
        }
        target.write(offset, bytes);
        Ok(())
    }

    /// Reads from a buffer in any memory.
    pub fn read(&self, source: &Buffer, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        if !source.is_mapped() {
            return self.download(source, offset, out);
        }
        // SAFETY: readers keep to ranges that nothing is writing.
        out.copy_from_slice(unsafe { &*source.span(offset, out.len()) });
        Ok(())
    }

    /// Makes moves that have an end in RAM, in any order, and waits for them.
    pub fn copy_by_host(&self, slabs: &Slabs, moves: &[Move]) -> Result<(), Error> {
        let pieces = |&Move { from, to, bytes }: &Move| {
            let piece = move |at| Move { from: from.after(at), to: to.after(at), bytes: SLOT_BYTES.min(bytes - at) };
            (0..bytes).step_by(SLOT_BYTES).map(piece)
        };
        let pieces: Vec<Move> = moves.iter().flat_map(pieces).collect();
        let copy_piece = |index: usize| {
            let Move { from, to, bytes } = pieces[index];
            if slabs.is_in_ram(from) {
                return self.write(slabs.get(to), to.offset, slabs.bytes(from, bytes));
            }
            // SAFETY: nothing else uses the target of a move.
            self.download(slabs.get(from), from.offset, unsafe { &mut *slabs.get(to).span(to.offset, bytes) })
        };
        let threads = moves.iter().map(|it| it.bytes).sum::<usize>().div_ceil(SLOT_BYTES).clamp(1, SLOTS);
        match self.workers.get() {
            Some(workers) => workers.for_each(threads, pieces.len(), &copy_piece),
            None => (0..pieces.len()).try_for_each(copy_piece),
        }
    }

    pub(super) fn upload(&self, target: &Buffer, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let Slot { buffer: slot, commands } = &mut *self.slot();
        for (piece, offset) in bytes.chunks(SLOT_BYTES).zip((offset..).step_by(SLOT_BYTES)) {
            slot.write(0, piece);
            copy(commands, Location { buffer: slot, offset: 0 }, Location { buffer: target, offset }, piece.len())?;
        }
        Ok(())
    }

    fn download(&self, source: &Buffer, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        let Slot { buffer: slot, commands } = &mut *self.slot();
        for (piece, offset) in out.chunks_mut(SLOT_BYTES).zip((offset..).step_by(SLOT_BYTES)) {
            copy(commands, Location { buffer: source, offset }, Location { buffer: slot, offset: 0 }, piece.len())?;
            // SAFETY: the copy has ended, and the slot is locked.
            piece.copy_from_slice(unsafe { &*slot.span(0, piece.len()) });
        }
        Ok(())
    }
}

/// Copies between two buffers, each with its offset, and waits.
fn copy(commands: &mut Commands, from: Location, to: Location, bytes: usize) -> Result<(), Error> {
    assert!(from.offset + bytes <= from.buffer.bytes && to.offset + bytes <= to.buffer.bytes);
    let region = vk::BufferCopy { src_offset: from.offset as u64, dst_offset: to.offset as u64, size: bytes as u64 };
    // SAFETY: the region is inside both buffers, which outlive the run.
    unsafe {
        let copy = commands
            .record(|device, buffer| device.cmd_copy_buffer(buffer, from.buffer.raw, to.buffer.raw, &[region]))?;
        commands.submit(copy, None)?;
    }
    commands.clear()
}
