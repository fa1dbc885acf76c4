//! Carries rows between the steps of two cards, each of which runs on a thread of its own.

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use outcore_ops::Error;

use crate::runtime::{DISK_QUEUE, IoPool};

/// How long a step polls for rows before it sleeps, since waking takes as long as a small layer.
const POLLING: Duration = Duration::from_millis(2);
/// The bytes that one thread copies at a time.
const PIECE_BYTES: usize = 1 << 20;

/// The buffers that are not on their way. They outlast a step, so that the next finds its pages mapped.
pub(super) type SpareBuffers = Arc<Mutex<Vec<Vec<u8>>>>;

/// One end, for one step. Dropping it fails a peer that waits.
pub(super) struct Link {
    sender: Sender<Vec<u8>>,
    receiver: Receiver<Vec<u8>>,
    spare: SpareBuffers,
}

impl Link {
    pub fn pair(spare: &SpareBuffers) -> [Self; 2] {
        let (to_second, from_first) = channel();
        let (to_first, from_second) = channel();
        [(to_second, from_second), (to_first, from_first)].map(|(sender, receiver)| Self {
            sender,
            receiver,
            spare: spare.clone(),
        })
    }

    pub fn send(&self, rows: &[u8], io_pool: &IoPool) -> Result<(), Error> {
        let mut buffer = self.spare.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default();
        if buffer.len() < rows.len() {
            buffer = vec![0; rows.len()];
        }
        copy(rows, &mut buffer, io_pool)?;
        self.sender.send(buffer).map_err(|_| Error::PeerFailed)
    }

    pub fn receive(&self, rows: &mut [u8], io_pool: &IoPool) -> Result<(), Error> {
        let started = Instant::now();
        let buffer = loop {
            match self.receiver.try_recv() {
                Ok(buffer) => break buffer,
                Err(TryRecvError::Empty) if started.elapsed() < POLLING => thread::yield_now(),
                Err(_) => break self.receiver.recv().map_err(|_| Error::PeerFailed)?,
            }
        };
        copy(&buffer[..rows.len()], rows, io_pool)?;
        self.spare.lock().unwrap_or_else(PoisonError::into_inner).push(buffer);
        Ok(())
    }
}

/// Copies to the start of `to`.
fn copy(from: &[u8], to: &mut [u8], io_pool: &IoPool) -> Result<(), Error> {
    let pieces = from.chunks(PIECE_BYTES).zip(to[..from.len()].chunks_mut(PIECE_BYTES));
    let copy_piece = |(from, to): (&[u8], &mut [u8])| {
        to.copy_from_slice(from);
        Ok(())
    };
    io_pool.share(pieces.len().min(DISK_QUEUE), pieces, copy_piece, &mut || Ok(()))
}
