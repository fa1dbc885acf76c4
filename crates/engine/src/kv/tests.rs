//! The KV cache against a plain reference: each sequence's tokens, and the set of all full pages ever computed.
//!
//! A position's bytes are a hash of all tokens up to it, as real keys and values depend on them all. After each
//! operation, every sequence's pages must hold those bytes, wherever they are, and no memory may exceed its room. A
//! prompt must find exactly the pages that have been computed before. Caches with a fault show that this can fail.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use outcore_memory::{Bytes, Key, KvWrite, PagePool, PageSlabs, PageTable, Room};
use outcore_ops::layout::PAGE;
use outcore_ops::tamper::{Tamper, Tampered};
use outcore_ops::{
    Backend, DeviceId, Error, Fence, Graph, Limits, Memories, MemoryId, Move, Needs, Place, Placement, Program, Random,
    SlabId, SlabIo, SlabOwner,
};
use tempfile::TempDir;

use super::cache::KvCache;
use crate::checksum::checksum;
use crate::disk_cache::TreeName;
use crate::options::{Device, Options};
use crate::runtime::Runtime;

const POSITION_BYTES: usize = 16;
const PAGE_BYTES: usize = PAGE * POSITION_BYTES;
const SEQUENCES: usize = 4;
/// The reservation of each sequence.
const PAGES_EACH: usize = 6;
const ROOMS: [Room; 6] = [
    Room { vram: 6, ram: 18, pageable: 0, disk: 0, spare_ram: 0 },
    Room { vram: 0, ram: 24, pageable: 0, disk: 0, spare_ram: 0 },
    Room { vram: 10, ram: 2, pageable: 0, disk: 13, spare_ram: 0 },
    Room { vram: 2, ram: 8, pageable: 0, disk: 15, spare_ram: 0 },
    Room { vram: 4, ram: 6, pageable: 15, disk: 0, spare_ram: 0 },
    Room { vram: 8, ram: 2, pageable: 5, disk: 10, spare_ram: 0 },
];
const MEMORIES: Memories = Memories::gpu(DeviceId(0));

/// A GPU that only holds bytes.
#[derive(Default)]
struct PlainMemory(Mutex<HashMap<SlabId, (MemoryId, Vec<u8>)>>);

impl PlainMemory {
    fn pages_in(&self, memory: MemoryId) -> usize {
        let slabs = self.0.lock().unwrap();
        slabs.values().filter(|(own, _)| *own == memory).map(|(_, bytes)| bytes.len() / PAGE_BYTES).sum()
    }
}

impl SlabIo for PlainMemory {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        self.0.lock().unwrap().get_mut(&place.slab).unwrap().1[place.offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(&self.0.lock().unwrap()[&place.slab].1[place.offset..][..out.len()]);
        Ok(())
    }
}

impl Backend for PlainMemory {
    fn memories(&self) -> Memories {
        MEMORIES
    }

    fn needs(&self, _: &Graph, _: Limits) -> Needs {
        unreachable!("a KV cache runs no graph")
    }

    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        assert!(self.0.lock().unwrap().insert(slab, (memory, vec![0xff; bytes])).is_none());
        Ok(())
    }

    fn release(&self, slab: SlabId) {
        self.0.lock().unwrap().remove(&slab).unwrap();
    }

    fn copy(&self, moves: &[Move]) -> Result<Fence, Error> {
        for &Move { from, to, bytes } in moves {
            let mut buffer = vec![0; bytes];
            self.read(from, &mut buffer).and_then(|()| self.write(to, &buffer))?;
        }
        Ok(Fence::signalled())
    }

    fn compile(&self, _: Arc<Graph>, _: Limits, _: Placement) -> Result<Box<dyn Program>, Error> {
        unreachable!("a KV cache runs no graph")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// Moves between memories leave out a page's last position, or happen in the wrong order.
    ShortCopies,
    ReversedCopies,
    /// A step writes to a page that is shared or sealed.
    NoCopyOnWrite,
    /// A page's key stands for its own tokens, and not for those before.
    KeysWithoutParents,
    /// Pages are evicted without going to disk.
    NoWriteBack,
    /// A sequence that ends keeps its reservation.
    LeakedReservation,
}

impl Tamper for Fault {
    fn before_copy(&self, moves: &mut Vec<Move>) -> Result<(), Error> {
        match self {
            Self::ShortCopies => moves.iter_mut().for_each(|it| it.bytes -= POSITION_BYTES),
            Self::ReversedCopies => moves.reverse(),
            _ => {}
        }
        Ok(())
    }
}

fn bytes_after(ids: &[u32]) -> [u8; POSITION_BYTES] {
    checksum(&[bytemuck::cast_slice(ids)])
}

#[derive(Default)]
struct Reference {
    sequences: [Option<Vec<u32>>; SEQUENCES],
    /// The tokens up to the end of each full page that has been computed.
    computed: HashSet<Vec<u32>>,
}

type Verdict = Result<(), String>;

fn require(holds: bool, invariant: &str) -> Verdict {
    if holds { Ok(()) } else { Err(invariant.into()) }
}

struct World {
    kv: KvCache,
    tables: [PageTable; SEQUENCES],
    room: Room,
    reference: Reference,
    fault: Fault,
    memory: Arc<PlainMemory>,
    runtime: Runtime,
    _folder: TempDir,
}

fn open_cache(runtime: &Runtime, memory: &Arc<PlainMemory>, fault: Fault, room: Room) -> KvCache {
    let owner = SlabOwner::unique();
    let slabs = PageSlabs { memories: MEMORIES, owner, page_bytes: PAGE_BYTES, slab_limit: 2 * PAGE_BYTES };
    let pool = PagePool::new(slabs, SEQUENCES * PAGES_EACH, room);
    let backend = Arc::new(Tampered::new(memory.clone(), Arc::new(fault)));
    let mut kv = KvCache::new(runtime, backend, pool, PAGE_BYTES, room.disk);
    let name = TreeName { root: Key::root(b""), variant: "", model: "model".as_ref(), target: "model".as_ref() };
    kv.use_disk_cache(runtime.disk_cache().unwrap().tree(&name, PAGE_BYTES).unwrap());
    kv
}

impl World {
    fn new(fault: Fault, room: Room) -> Self {
        let folder = TempDir::new().unwrap();
        let cache_dir = Some(folder.path().into());
        let options = Options { device: Device::Cpu, cache_dir, disk: Some(Bytes::mib(64)), ..Options::default() };
        let runtime = Runtime::new(&options).unwrap();
        let memory = Arc::default();
        let kv = open_cache(&runtime, &memory, fault, room);
        Self {
            kv,
            tables: Default::default(),
            room,
            reference: Reference::default(),
            fault,
            memory,
            runtime,
            _folder: folder,
        }
    }

    fn keys(&self, ids: &[u32]) -> Vec<Key> {
        let mut keys: Vec<Key> = Vec::new();
        for page in ids.chunks_exact(PAGE) {
            let parent = keys.last().filter(|_| self.fault != Fault::KeysWithoutParents);
            keys.push(parent.unwrap_or(&Key::root(b"")).child(page));
        }
        keys
    }

    /// Gives a sequence the first `length` positions of another's, or of its own. With no source it ends.
    fn assign(&mut self, index: usize, source: Option<usize>, length: usize) {
        // As in the engine, since the spill file keeps no page that nobody holds.
        if self.kv.pool.spilled() > 0 {
            self.kv.flush(None);
        }
        let ids = source.map(|source| self.reference.sequences[source].clone().unwrap_or_default());
        let ids = ids.map(|ids| ids[..length.min(ids.len())].to_vec());
        let pages =
            source.zip(ids.as_ref()).map(|(source, ids)| &self.tables[source].pages()[..ids.len().div_ceil(PAGE)]);
        let pages = pages.unwrap_or_default().to_vec();
        let reserved = if ids.is_some() || self.fault == Fault::LeakedReservation { PAGES_EACH } else { 0 };
        self.kv.pool.assign(&mut self.tables[index], pages, 0, reserved).unwrap();
        self.kv.close_empty_spill();
        self.reference.sequences[index] = ids;
    }

    /// Starts a sequence with as much of a prompt as is cached.
    fn start(&mut self, index: usize, prompt: &[u32]) -> Verdict {
        self.assign(index, Some(index), 0);
        let keys = self.keys(prompt);
        let found = self.kv.fetch(&mut self.tables[index], 0, &keys, usize::MAX).unwrap().pages;
        let known =
            (1..=keys.len()).take_while(|pages| self.reference.computed.contains(&prompt[..pages * PAGE])).count();
        self.reference.sequences[index] = Some(prompt[..found * PAGE].to_vec());
        require(found <= known, "a prompt found a page that was never computed")?;
        require(found == known, "a page is computed twice")
    }

    /// Does what a step does to the pages.
    fn compute(&mut self, index: usize, tokens: &[u32]) {
        let Some(mut ids) = self.reference.sequences[index].clone() else { return };
        let start = ids.len();
        ids.extend(tokens.iter().take(PAGES_EACH * PAGE - start));
        let keys = self.keys(&ids);
        let table = &mut self.tables[index];
        let has_page = table.pages().get(start / PAGE).is_some_and(|&id| self.kv.pool.page(id).place().is_some());
        let skips_copy = self.fault == Fault::NoCopyOnWrite && has_page && ids.len() <= start.next_multiple_of(PAGE);
        if !skips_copy && ids.len() > start {
            self.kv.prepare(&mut [KvWrite { table: &mut *table, positions: start..ids.len() }], &mut []).unwrap();
        }
        if tokens.len() > PAGE {
            self.kv.build_reserve(PAGES_EACH).unwrap();
        }
        self.kv.allocate_ahead(0);
        if tokens.len() > 1 || !self.kv.make_way(2).unwrap() {
            self.kv.write_in_background();
        }
        for position in start..ids.len() {
            let page = self.kv.pool.page(table.pages()[position / PAGE]).place().unwrap();
            self.memory.write(page.after(position % PAGE * POSITION_BYTES), &bytes_after(&ids[..=position])).unwrap();
        }
        for (page, &key) in keys.iter().enumerate().skip(start / PAGE) {
            self.kv.pool.seal(table, page, key);
            self.reference.computed.insert(ids[..(page + 1) * PAGE].to_vec());
        }
        if self.fault != Fault::NoWriteBack {
            self.kv.keep(start / PAGE, &keys[start / PAGE..]);
        }
        self.reference.sequences[index] = Some(ids);
    }

    fn refit(&mut self, room: Room) {
        if self.kv.pool.can_refit(room) {
            self.kv.refit(room).unwrap();
            self.room = room;
        }
    }

    /// Only the disk cache outlasts this.
    fn restart(&mut self) {
        self.kv.flush(None);
        self.kv = open_cache(&self.runtime, &self.memory, self.fault, self.room);
        self.tables = Default::default();
        self.reference.sequences = Default::default();
    }

    fn check(&mut self) -> Verdict {
        let reader = self.kv.reader().unwrap();
        for (ids, table) in self.reference.sequences.iter().zip(&self.tables) {
            let ids = ids.as_deref().unwrap_or_default();
            let mut held = vec![0; table.pages().len() * PAGE_BYTES];
            for (&id, page) in table.pages().iter().zip(held.chunks_mut(PAGE_BYTES)) {
                reader.read(self.kv.pool.page(id), page).unwrap();
            }
            let expected: Vec<u8> = (1..=ids.len()).flat_map(|end| bytes_after(&ids[..end])).collect();
            require(held.starts_with(&expected), "a sequence has wrong bytes")?;
        }
        let [vram, ram, pageable] = [MemoryId::Device(DeviceId(0)), MemoryId::Pinned, MemoryId::Pageable]
            .map(|memory| self.memory.pages_in(memory));
        require(
            vram <= self.room.vram && ram <= self.room.ram && pageable <= self.room.pageable,
            "a memory exceeds its room",
        )?;
        let idle = self.reference.sequences.iter().filter(|ids| ids.is_none()).count();
        require(self.kv.pool.counts().free == idle * PAGES_EACH, "pages are reserved for nobody")
    }
}

/// Runs of two tokens, so that many prompts start alike and then part.
fn tokens(random: &mut Random, count: usize) -> Vec<u32> {
    let kinds: Vec<u32> = (0..count.div_ceil(PAGE)).map(|_| u32::from(random.below(3) == 0)).collect();
    (0..count).map(|index| kinds[index / PAGE]).collect()
}

fn run(fault: Fault, seed: u64) -> Verdict {
    let mut random = Random(seed);
    let mut world = World::new(fault, ROOMS[random.below(ROOMS.len())]);
    for operation in 0..200 {
        let index = random.below(SEQUENCES);
        let length = random.below(PAGES_EACH * PAGE + 1);
        match random.below(20) {
            0..4 => world.start(index, &tokens(&mut random, length))?,
            4..9 => world.compute(index, &tokens(&mut random, length)),
            9..13 => world.compute(index, &[random.below(3) as u32]),
            13..17 => world.assign(index, Some(random.below(SEQUENCES)), length),
            17 => world.assign(index, None, 0),
            18 => world.refit(ROOMS[random.below(ROOMS.len())]),
            _ if random.below(4) == 0 => world.restart(),
            _ => {}
        }
        world.kv.pool.end_step();
        // The backlog has a bound, which must not depend on how much time the background has had.
        if operation % 12 == 0 {
            world.kv.flush(None);
        }
        world.check()?;
    }
    let memory = world.memory.clone();
    drop(world);
    require(memory.0.lock().unwrap().is_empty(), "slabs have leaked")
}

#[test]
fn the_cache_holds_what_the_reference_does_after_each_operation() {
    for seed in 0..20 {
        assert_eq!(run(Fault::None, seed), Ok(()), "seed {seed}");
    }
}

#[test]
fn each_broken_cache_is_caught() {
    let faults = [
        (Fault::ShortCopies, "a sequence has wrong bytes"),
        (Fault::ReversedCopies, "a sequence has wrong bytes"),
        (Fault::NoCopyOnWrite, "a sequence has wrong bytes"),
        (Fault::KeysWithoutParents, "a sequence has wrong bytes"),
        (Fault::NoWriteBack, "a page is computed twice"),
        (Fault::LeakedReservation, "pages are reserved for nobody"),
    ];
    for (fault, invariant) in faults {
        assert!((0..20).any(|seed| run(fault, seed) == Err(invariant.into())), "{fault:?} goes unnoticed");
    }
}
