//! Uploads to VRAM, through a few pinned buffers so that threads can fill some while others cross the link.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use ash::vk;
use outcore_ops::{Error, Tier};

use super::commands::Commands;
use super::{Buffer, Device, Lane};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 2 << 20;

pub struct Staging {
    slots: Vec<Mutex<(Buffer, Commands)>>,
    next: AtomicUsize,
}

impl Staging {
    pub const BYTES: usize = SLOTS * SLOT_BYTES;

    pub fn new(device: &Arc<Device>) -> Result<Self, Error> {
        let slot =
            |_| Ok(Mutex::new((Buffer::new(device, Tier::Ram, SLOT_BYTES)?, Commands::new(device, Lane::Transfer)?)));
        Ok(Self { slots: (0..SLOTS).map(slot).collect::<Result<_, Error>>()?, next: AtomicUsize::new(0) })
    }

    pub(super) fn upload(&self, target: &Buffer, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= target.bytes);
        let (source, commands) = &mut *self.slots[self.next.fetch_add(1, Ordering::Relaxed) % SLOTS].lock().unwrap();
        for (piece, offset) in bytes.chunks(SLOT_BYTES).zip((offset..).step_by(SLOT_BYTES)) {
            source.write(0, piece);
            let region = vk::BufferCopy::default().dst_offset(offset as u64).size(piece.len() as u64);
            // SAFETY: the region is inside both buffers, which outlive the run.
            unsafe {
                let copy = commands
                    .record(|device, buffer| device.cmd_copy_buffer(buffer, source.raw, target.raw, &[region]))?;
                commands.submit(copy, None)?;
            }
            commands.clear()?;
        }
        Ok(())
    }
}
