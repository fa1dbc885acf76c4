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

    /// A body that is shorter than its piece is compressed.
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
struct Contents {
    pieces: HashMap<Key, Piece>,
    /// The pieces that may be in RAM, and that nothing has tried to compress.
    raw: Vec<Key>,
    /// These count the bodies that are being written too.
    in_ram: Bytes,
    on_disk: Bytes,
    file: Option<Arc<File>>,
    /// The file has a slot of a whole piece for each body, and holes for what they leave.
    slots: u64,
    free_offsets: Vec<u64>,
}

impl Contents {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoreSize {
    pub in_ram: Bytes,
    pub on_disk: Bytes,
}

/// Threads share the store. They hash, compress and copy outside its lock.
pub(crate) struct SnapshotStore {
    folder: PathBuf,
    contents: Mutex<Contents>,
}

impl SnapshotStore {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, contents: Mutex::default() }
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no holder panics")
    }

    pub fn size(&self) -> StoreSize {
        let contents = self.contents();
        StoreSize { in_ram: contents.in_ram, on_disk: contents.on_disk }
    }

    pub fn put(&self, bytes: &[u8], quota: Quota) -> Result<Key> {
        let key = Key::of(bytes);
        let size = Bytes::of(bytes.len());
        if self.adopt(key) {
            return Ok(key);
        }
        let mut contents = self.contents();
        let body = if contents.in_ram + size <= quota.ram {
            contents.in_ram += size;
            contents.raw.push(key);
            drop(contents);
            Body::in_ram(bytes).inspect_err(|_| self.contents().in_ram -= size)?
        } else {
            drop(contents);
            self.write(pack(bytes).as_deref().unwrap_or(bytes), quota.disk)?
        };
        let mut contents = self.contents();
        // Another thread may have had the same bytes.
        let piece = contents.pieces.entry(key).or_insert(Piece { body: body.clone(), users: 0 });
        piece.users += 1;
        if piece.users > 1 {
            contents.discard(body);
        }
        Ok(key)
    }

    /// Adds a user to a piece that is there. One from an earlier sleep is read first, since it is now the only copy.
    fn adopt(&self, key: Key) -> bool {
        let mut contents = self.contents();
        let Some(piece) = contents.pieces.get_mut(&key) else { return false };
        if piece.users > 0 {
            piece.users += 1;
            return true;
        }
        let body = contents.pieces.remove(&key).expect("it was just found").body;
        drop(contents);
        let is_whole = body.load(key, &mut vec![0; key.length]).is_ok();
        let mut contents = self.contents();
        if is_whole && !contents.pieces.contains_key(&key) {
            contents.pieces.insert(key, Piece { body, users: 1 });
            return true;
        }
        contents.discard(body);
        false
    }

    fn write(&self, bytes: &[u8], quota: Bytes) -> Result<Body> {
        let size = Bytes::of(bytes.len());
        let mut contents = self.contents();
        contents.prune(quota.saturating_sub(size));
        if contents.on_disk + size > quota {
            return Err(Error::NoRoomToSleep);
        }
        let file = contents.file.clone().map_or_else(|| tempfile::tempfile_in(&self.folder).map(Arc::new), Ok)?;
        let offset = contents.free_offsets.pop().unwrap_or_else(|| {
            contents.slots += 1;
            (contents.slots - 1) * PIECE as u64
        });
        (contents.file, contents.on_disk) = (Some(file.clone()), contents.on_disk + size);
        drop(contents);
        let body = Body::Disk { file: file.clone(), offset, length: bytes.len() };
        system::write_at(&file, offset, bytes).inspect_err(|_| self.contents().discard(body.clone()))?;
        Ok(body)
    }

    /// Checks every byte.
    pub fn get(&self, key: Key, out: &mut [u8]) -> Result<()> {
        let body = self.contents().pieces[&key].body.clone();
        body.load(key, out)
    }

    pub fn release(&self, keys: &[Key]) {
        let mut contents = self.contents();
        for key in keys {
            let piece = contents.pieces.get_mut(key).expect("a key keeps its piece");
            piece.users -= 1;
            if let (0, body @ Body::Ram(_)) = (piece.users, piece.body.clone()) {
                contents.pieces.remove(key);
                contents.discard(body);
            }
        }
        if contents.in_ram == Bytes::ZERO {
            contents.raw.clear();
        }
    }

    /// Drops what earlier sleeps left and the last did not use.
    pub fn prune(&self) {
        let mut contents = self.contents();
        for (_, piece) in contents.pieces.extract_if(|_, piece| piece.users == 0).collect::<Vec<_>>() {
            contents.discard(piece.body);
        }
    }

    fn replace(&self, key: Key, body: Body) {
        let mut contents = self.contents();
        let old = std::mem::replace(&mut contents.pieces.get_mut(&key).expect("its user keeps it").body, body);
        contents.discard(old);
    }

    /// Tries to compress one piece in RAM. Returns false if none was left.
    pub fn pack_one(&mut self) -> bool {
        let Some(key) = self.contents().raw.pop() else { return false };
        let body = self.contents().pieces.get(&key).map(|piece| piece.body.clone());
        if let Some(Body::Ram(raw)) = body.filter(|body| body.length() == key.length)
            && let Some(Ok(packed)) = pack(&raw).as_deref().map(Body::in_ram)
        {
            self.contents().in_ram += Bytes::of(packed.length());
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
        let Some((key, map)) = self.contents().pieces.iter().find_map(in_ram) else { return false };
        self.write(&map, quota).map(|body| self.replace(key, body)).is_ok()
    }

    /// Flips a bit of every piece on disk.
    #[cfg(test)]
    pub fn damage(&self) {
        for piece in self.contents().pieces.values() {
            if let Body::Disk { file, offset, length } = &piece.body {
                let mut byte = [0];
                let at = offset + *length as u64 / 2;
                system::read_at(file, at, &mut byte).and_then(|()| system::write_at(file, at, &[byte[0] ^ 1])).unwrap();
            }
        }
    }
}
