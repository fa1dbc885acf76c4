//! The snapshots of a sleeping program: pieces named by their hash, so that equal ones are stored once.
//!
//! A piece goes to RAM as it is, which frees VRAM at the link's speed, and is compressed later. What RAM has no room for
//! goes to a file without a name, which ends with the process. Pieces there outlive a wake, so that the next sleep
//! writes only what has changed.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use memmap2::{Advice, MmapMut};
use outcore_system::{self as system, Bytes};
use rustix::fs::FallocateFlags;
use twox_hash::XxHash3_128;

use crate::{Error, PIECE, Result};

/// Compression must leave at most this many percent, of a sample first. Quantized weights keep about 90.
const WORTH_PACKING: usize = 85;
const SAMPLE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    hash: u128,
    length: usize,
}

impl Key {
    fn of(bytes: &[u8]) -> Self {
        Self { hash: XxHash3_128::oneshot(bytes), length: bytes.len() }
    }
}

#[derive(Clone)]
enum Body {
    Ram(Arc<MmapMut>),
    Disk { file: Arc<File>, offset: u64, length: usize },
}

impl Body {
    fn in_ram(bytes: &[u8]) -> Result<Self> {
        // Unlike the heap's, a mapping's memory returns to the system.
        let mut map = MmapMut::map_anon(bytes.len()).map_err(|_| Error::NoRoomToSleep)?;
        map.advise(Advice::HugePage).ok();
        map.copy_from_slice(bytes);
        Ok(Self::Ram(Arc::new(map)))
    }

    /// One that is shorter than its piece is compressed.
    fn length(&self) -> usize {
        match self {
            Self::Ram(map) => map.len(),
            Self::Disk { length, .. } => *length,
        }
    }

    fn load(&self, key: Key, out: &mut [u8]) -> Result<()> {
        let unpack = |packed: &[u8], out| zstd::bulk::decompress_to_buffer(packed, out).map_err(|_| Error::Corrupt);
        match self {
            Self::Ram(map) if map.len() == out.len() => out.copy_from_slice(map),
            Self::Ram(map) => drop(unpack(map, out)?),
            Self::Disk { file, offset, length } if *length == out.len() => system::read_at(file, *offset, out)?,
            Self::Disk { file, offset, length } => {
                let mut packed = vec![0; *length];
                system::read_at(file, *offset, &mut packed)?;
                unpack(&packed, out)?;
            }
        }
        if Key::of(out) == key { Ok(()) } else { Err(Error::Corrupt) }
    }
}

fn pack(bytes: &[u8]) -> Option<Vec<u8>> {
    let smaller = |part: &[u8]| {
        zstd::bulk::compress(part, 1).ok().filter(|packed| packed.len() * 100 <= part.len() * WORTH_PACKING)
    };
    let mut samples = bytes.chunks(bytes.len().div_ceil(2)).map(|half| &half[half.len().saturating_sub(SAMPLE)..]);
    samples.any(|sample| smaller(sample).is_some()).then(|| smaller(bytes))?
}

struct Piece {
    body: Body,
    users: usize,
}

#[derive(Default)]
struct Shelves {
    pieces: HashMap<Key, Piece>,
    /// Those that may be in RAM, and that nothing has tried to compress.
    raw: Vec<Key>,
    /// These count the bodies that are being written too.
    in_ram: Bytes,
    on_disk: Bytes,
    file: Option<Arc<File>>,
    /// The file has a slot of a whole piece for each body, and holes for what they leave.
    slots: u64,
    free_offsets: Vec<u64>,
}

impl Shelves {
    fn discard(&mut self, body: Body) {
        match body {
            Body::Ram(map) => self.in_ram -= Bytes::of(map.len()),
            Body::Disk { file, offset, length } => {
                rustix::fs::fallocate(
                    file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    offset,
                    PIECE as u64,
                )
                .ok();
                self.free_offsets.push(offset);
                self.on_disk -= Bytes::of(length);
            }
        }
    }

    /// Drops pieces that no chunk uses, until the disk holds at most so much.
    fn prune(&mut self, most: Bytes) {
        while self.on_disk > most {
            let Some((_, piece)) = self.pieces.extract_if(|_, piece| piece.users == 0).next() else { return };
            self.discard(piece.body);
        }
    }
}

/// The most that the store may hold.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    pub ram: Bytes,
    pub disk: Bytes,
}

/// Threads share it. They hash, compress and copy outside its lock.
pub(crate) struct Store {
    folder: PathBuf,
    shelves: Mutex<Shelves>,
}

impl Store {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, shelves: Mutex::default() }
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().expect("no holder panics")
    }

    /// In RAM, and on disk.
    pub fn bytes(&self) -> (Bytes, Bytes) {
        let shelves = self.shelves();
        (shelves.in_ram, shelves.on_disk)
    }

    pub fn put(&self, bytes: &[u8], quota: Quota) -> Result<Key> {
        let (key, size) = (Key::of(bytes), Bytes::of(bytes.len()));
        if self.adopt(key) {
            return Ok(key);
        }
        let mut shelves = self.shelves();
        let body = if shelves.in_ram + size <= quota.ram {
            shelves.in_ram += size;
            shelves.raw.push(key);
            drop(shelves);
            Body::in_ram(bytes).inspect_err(|_| self.shelves().in_ram -= size)?
        } else {
            drop(shelves);
            self.write(pack(bytes).as_deref().unwrap_or(bytes), quota.disk)?
        };
        let mut shelves = self.shelves();
        // Another thread may have had the same bytes.
        let piece = shelves.pieces.entry(key).or_insert(Piece { body: body.clone(), users: 0 });
        piece.users += 1;
        if piece.users > 1 {
            shelves.discard(body);
        }
        Ok(key)
    }

    /// Adds a user to a piece that is there. One from an earlier sleep is read first, since it is now the only copy.
    fn adopt(&self, key: Key) -> bool {
        let mut shelves = self.shelves();
        let Some(piece) = shelves.pieces.get_mut(&key) else { return false };
        if piece.users > 0 {
            piece.users += 1;
            return true;
        }
        let body = shelves.pieces.remove(&key).expect("it was just found").body;
        drop(shelves);
        let is_whole = body.load(key, &mut vec![0; key.length]).is_ok();
        let mut shelves = self.shelves();
        if is_whole && !shelves.pieces.contains_key(&key) {
            shelves.pieces.insert(key, Piece { body, users: 1 });
            return true;
        }
        shelves.discard(body);
        false
    }

    fn write(&self, bytes: &[u8], quota: Bytes) -> Result<Body> {
        let (size, mut shelves) = (Bytes::of(bytes.len()), self.shelves());
        shelves.prune(quota.saturating_sub(size));
        if shelves.on_disk + size > quota {
            return Err(Error::NoRoomToSleep);
        }
        let file = shelves.file.clone().map_or_else(|| tempfile::tempfile_in(&self.folder).map(Arc::new), Ok)?;
        let offset = shelves.free_offsets.pop().unwrap_or_else(|| {
            shelves.slots += 1;
            (shelves.slots - 1) * PIECE as u64
        });
        (shelves.file, shelves.on_disk) = (Some(file.clone()), shelves.on_disk + size);
        drop(shelves);
        let body = Body::Disk { file: file.clone(), offset, length: bytes.len() };
        system::write_at(&file, offset, bytes).inspect_err(|_| self.shelves().discard(body.clone()))?;
        Ok(body)
    }

    /// Checks every byte.
    pub fn get(&self, key: Key, out: &mut [u8]) -> Result<()> {
        let body = self.shelves().pieces[&key].body.clone();
        body.load(key, out)
    }

    pub fn release(&self, keys: &[Key]) {
        let mut shelves = self.shelves();
        for key in keys {
            let piece = shelves.pieces.get_mut(key).expect("a key keeps its piece");
            piece.users -= 1;
            if let (0, body @ Body::Ram(_)) = (piece.users, piece.body.clone()) {
                shelves.pieces.remove(key);
                shelves.discard(body);
            }
        }
        if shelves.in_ram == Bytes::ZERO {
            shelves.raw.clear();
        }
    }

    /// Drops what earlier sleeps left and the last did not use.
    pub fn prune(&self) {
        let mut shelves = self.shelves();
        for (_, piece) in shelves.pieces.extract_if(|_, piece| piece.users == 0).collect::<Vec<_>>() {
            shelves.discard(piece.body);
        }
    }

    fn replace(&self, key: Key, body: Body) {
        let mut shelves = self.shelves();
        let old = std::mem::replace(&mut shelves.pieces.get_mut(&key).expect("its user keeps it").body, body);
        shelves.discard(old);
    }

    /// Tries to compress one piece in RAM. Returns false if none was left.
    pub fn pack_one(&mut self) -> bool {
        let Some(key) = self.shelves().raw.pop() else { return false };
        let body = self.shelves().pieces.get(&key).map(|piece| piece.body.clone());
        if let Some(Body::Ram(raw)) = body.filter(|body| body.length() == key.length)
            && let Some(Ok(packed)) = pack(&raw).as_deref().map(Body::in_ram)
        {
            self.shelves().in_ram += Bytes::of(packed.length());
            self.replace(key, packed);
        }
        true
    }

    /// Moves one piece from RAM to the disk. Returns false if none could go.
    pub fn spill_one(&mut self, quota: Bytes) -> bool {
        let in_ram = |(&key, piece): (&Key, &Piece)| match &piece.body {
            Body::Ram(map) => Some((key, map.clone())),
            Body::Disk { .. } => None,
        };
        let Some((key, map)) = self.shelves().pieces.iter().find_map(in_ram) else { return false };
        self.write(&map, quota).map(|body| self.replace(key, body)).is_ok()
    }

    /// Flips a bit of every piece on disk.
    #[cfg(test)]
    pub fn damage(&self) {
        for piece in self.shelves().pieces.values() {
            if let Body::Disk { file, offset, length } = &piece.body {
                let (mut byte, at) = ([0], offset + *length as u64 / 2);
                system::read_at(file, at, &mut byte).and_then(|()| system::write_at(file, at, &[byte[0] ^ 1])).unwrap();
            }
        }
    }
}
