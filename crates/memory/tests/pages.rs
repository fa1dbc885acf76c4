//! The pool and the tree, driven by seeded sequences over a storage that remembers what each frame holds.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use outcore_memory::{Key, KvWrite, PagePool, PageSlabs, PageTable, Room, Slab, Storage};
use outcore_ops::Random;
use outcore_ops::layout::PAGE;
use outcore_ops::{DeviceId, Error, Memories, Page, SlabId, SlabOwner, Tier};

const BYTES: usize = 256;
const SLAB_PAGES: usize = 3;
/// The most tokens that one step writes, and the pages that this takes.
const CHUNK: usize = 20;
const WRITTEN: usize = 4;

/// A frame holds all tokens up to its last written position, which is what real keys and values depend on.
#[derive(Default)]
struct Frames {
    slabs: BTreeMap<SlabId, (Tier, usize)>,
    contents: HashMap<Page, Vec<u32>>,
    refuses: Option<Tier>,
    copies: usize,
}

impl Frames {
    fn tier(&self, page: Page) -> Option<Tier> {
        let place = page.place_in_any_memory()?;
        let (tier, bytes) = self.slabs[&place.slab];
        assert!(place.offset + BYTES <= bytes);
        Some(tier)
    }

    fn pages(&self, tier: Tier) -> usize {
        self.slabs.values().filter(|slab| slab.0 == tier).map(|slab| slab.1 / BYTES).sum()
    }
}

impl Storage for Frames {
    fn allocate(&mut self, Slab { id: slab, memory, bytes }: Slab) -> Result<(), Error> {
        let tier = memory.tier();
        if self.refuses == Some(tier) {
            return Err(Error::OutOfMemory { memory, bytes });
        }
        assert!(bytes <= SLAB_PAGES * BYTES && self.slabs.insert(slab, (tier, bytes)).is_none());
        Ok(())
    }

    fn release(&mut self, slab: SlabId) -> Result<(), Error> {
        self.slabs.remove(&slab).unwrap();
        self.contents.retain(|page, _| page.place_in_any_memory().is_none_or(|place| place.slab != slab));
        Ok(())
    }

    fn copy(&mut self, from: Page, to: Page) -> Result<(), Error> {
        assert!(from != to && [from, to].map(|page| self.tier(page)).len() == 2);
        self.contents.insert(to, self.contents[&from].clone());
        self.copies += 1;
        Ok(())
    }
}

#[derive(Default)]
struct Sequence {
    ids: Vec<u32>,
    table: PageTable,
    pinned: usize,
    reserved: usize,
}

fn key(ids: &[u32]) -> Key {
    ids.chunks(PAGE).fold(Key::root(b"test"), |key, page| key.child(page))
}

struct World {
    pool: PagePool,
    frames: Frames,
    sequences: Vec<Sequence>,
    /// The tokens up to the end of each page that has ever been sealed.
    sealed: BTreeSet<Vec<u32>>,
}

impl World {
    fn new(total: usize, room: Room, count: usize) -> Self {
        let (pool, sequences) = (
            PagePool::new(
                PageSlabs {
                    memories: Memories::gpu(DeviceId(0)),
                    owner: SlabOwner::unique(),
                    page_bytes: BYTES,
                    slab_limit: SLAB_PAGES * BYTES,
                },
                total,
                room,
            ),
            (0..count).map(|_| <_>::default()),
        );
        Self { pool, frames: Frames::default(), sequences: sequences.collect(), sealed: BTreeSet::new() }
    }

    /// Makes `to` a copy of the first `length` tokens of `from`, with room for so many more pages.
    fn adopt(&mut self, to: usize, from: usize, length: usize, reserved: usize) -> bool {
        let Sequence { ids, table, .. } = &self.sequences[from];
        let (ids, pages, pinned) =
            (ids[..length].to_vec(), table.pages()[..length.div_ceil(PAGE)].to_vec(), length / PAGE);
        let (before, sequence) = (self.pool.counts(), &mut self.sequences[to]);
        match self.pool.assign(&mut sequence.table, pages, pinned, reserved) {
            Ok(()) => (sequence.ids, sequence.pinned, sequence.reserved) = (ids, pinned, reserved),
            Err(full) => {
                assert!(self.pool.counts() == before && full.needed > full.free && full.free == before.free);
                return false;
            }
        }
        true
    }

    fn write(&mut self, which: usize, tokens: &[u32]) -> Result<(), Error> {
        let Sequence { ids, table, .. } = &mut self.sequences[which];
        let positions = ids.len()..ids.len() + tokens.len();
        self.pool.prepare(
            &mut [KvWrite { table: &mut *table, positions: positions.clone() }],
            &mut [],
            &mut self.frames,
        )?;
        self.pool.promote(table, &mut self.frames)?;
        ids.extend(tokens);
        for index in positions.start / PAGE..positions.end.div_ceil(PAGE) {
            let (page, content) = (self.pool.page(table.pages()[index]), &ids[..ids.len().min((index + 1) * PAGE)]);
            assert!(page.place().is_some());
            let kept = positions.start.max(index * PAGE);
            assert!(kept == index * PAGE || self.frames.contents[&page].starts_with(&ids[..kept]));
            self.frames.contents.insert(page, content.to_vec());
            if content.len() == (index + 1) * PAGE {
                self.pool.seal(table, index, key(content));
                self.sealed.insert(content.to_vec());
            }
        }
        self.pool.end_step();
        Ok(())
    }

    fn tiers(&self, which: usize) -> Vec<Option<Tier>> {
        self.sequences[which].table.pages().iter().map(|&id| self.frames.tier(self.pool.page(id))).collect()
    }

    fn check(&self, room: Room) {
        let (mut holders, mut pinned) = (HashMap::<_, usize>::new(), HashSet::new());
        for Sequence { ids, table, pinned: count, .. } in &self.sequences {
            for (index, &id) in table.pages().iter().enumerate() {
                let content = &self.frames.contents[&self.pool.page(id)];
                assert!(content.starts_with(&ids[..ids.len().min((index + 1) * PAGE)]));
                *holders.entry(id).or_default() += 1;
            }
            pinned.extend(&table.pages()[..*count]);
        }
        let mut all: HashSet<_> = holders.keys().copied().collect();
        for ids in &self.sealed {
            let Some(id) = self.pool.find(&key(ids)) else { continue };
            assert_eq!(&self.frames.contents[&self.pool.page(id)], ids);
            all.insert(id);
        }
        let frames: HashSet<Page> = all.iter().map(|&id| self.pool.page(id)).collect();
        let (counts, reserved) = (self.pool.counts(), self.sequences.iter().map(|it| it.reserved).sum::<usize>());
        assert_eq!(frames.len(), all.len(), "no frame is owned twice");
        assert_eq!(counts.free + reserved + HashSet::<&outcore_memory::PageId>::len(&pinned), counts.total);
        assert_eq!(counts.shared, holders.values().filter(|&&count| count > 1).count());
        assert_eq!(counts.cached, all.len() - holders.len());
        assert!(
            self.frames.pages(Tier::Vram) <= room.vram
                && self.frames.pages(Tier::Ram) <= room.ram + room.spare_ram + room.pageable
        );
        assert!(frames.iter().filter(|page| matches!(page, Page::Pageable(_))).count() <= room.pageable);
        assert!(frames.iter().all(|page| !matches!(page, Page::Disk(slot) if slot.0 as usize >= room.disk)));
    }
}

fn room(total: usize, random: &mut Random) -> Room {
    let addressable = if random.below(2) == 0 { total } else { (WRITTEN + random.below(total)).min(total) };
    let vram = random.below(addressable + 1);
    let beyond = total - addressable + usize::from(addressable < total);
    let pageable = [0, random.below(beyond + 1), beyond][random.below(3)];
    Room {
        vram,
        ram: addressable - vram,
        pageable,
        disk: beyond - pageable,
        spare_ram: random.below(2) * random.below(9),
    }
}

#[test]
fn no_page_is_leaked_or_owned_twice_and_a_reservation_never_runs_out() {
    let mut seen = [0; 4];
    for seed in 0..300 {
        let mut random = Random(seed);
        let total = 1 + random.below(30);
        let mut room = room(total, &mut random);
        let mut world = World::new(total, room, 4);
        for _ in 0..150 {
            let (which, other) = (random.below(4), random.below(4));
            let Sequence { ref ids, pinned, reserved, .. } = world.sequences[which];
            let left = (pinned + reserved) * PAGE - ids.len();
            match random.below(12) {
                0..3 => {
                    let length = random.below(world.sequences[other].ids.len() + 1);
                    let reserved = random.below(10) + usize::from(!length.is_multiple_of(PAGE));
                    seen[0] += usize::from(!world.adopt(which, other, length, reserved));
                }
                3 => {
                    let next = self::room(total, &mut random);
                    if world.pool.can_refit(next) {
                        world.frames.refuses = [None, Some(Tier::Vram), Some(Tier::Ram)][random.below(3)];
                        let refused = world.pool.refit(next, &mut world.frames).is_err();
                        world.frames.refuses = None;
                        world.pool.end_step();
                        if refused {
                            assert!(world.pool.can_refit(next));
                            world.pool.refit(next, &mut world.frames).unwrap();
                        }
                        (room, seen[1]) = (next, seen[1] + 1);
                    }
                }
                _ if left > 0 => {
                    world.write(which, &vec![random.below(8) as u32 / 7; 1 + random.below(left.min(CHUNK))]).unwrap()
                }
                _ => {}
            }
            world.check(room);
            seen[2] += usize::from(world.tiers(which).contains(&None));
            seen[3] += usize::from(world.pool.counts().shared > 0 && world.pool.counts().cached > 0);
        }
        (0..4).for_each(|which| assert!(world.adopt(which, which, 0, 0)));
        // Every frame must have come back, or a sequence of the whole pool would run out.
        assert!(world.adopt(0, 0, 0, total));
        (0..total).for_each(|_| world.write(0, &[9; PAGE]).unwrap());
        world.check(room);
    }
    assert!(seen.iter().all(|&count| count > 100), "{seen:?}");
}

#[test]
fn pages_in_use_go_up_and_the_end_of_a_cached_prompt_goes_first() {
    let mut world = World::new(9, Room { vram: 4, ram: 5, pageable: 0, disk: 0, spare_ram: 0 }, 3);
    let (vram, ram) = (Some(Tier::Vram), Some(Tier::Ram));
    for which in 0..2 {
        assert!(world.adopt(which, which, 0, 4));
        (0..3).for_each(|_| world.write(which, &[which as u32; PAGE]).unwrap());
    }
    assert_eq!([world.tiers(0), world.tiers(1)], [[vram, ram, ram], [vram; 3]]);
    world.write(0, &[0]).unwrap();
    assert_eq!([world.tiers(0), world.tiers(1)], [vec![vram; 4], vec![ram; 3]]);
    let copies = world.frames.copies;
    world.write(0, &[0]).unwrap();
    assert_eq!(world.frames.copies, copies);

    assert!(world.adopt(1, 1, 0, 0) && world.adopt(2, 2, 0, 3));
    (0..3).for_each(|_| world.write(2, &[2; PAGE]).unwrap());
    assert_eq!([1, 2, 3].map(|pages| world.pool.find(&key(&vec![1; pages * PAGE])).is_some()), [true, true, false]);
}

#[test]
fn pages_that_are_refused_vram_come_from_ram_while_its_budget_lasts() {
    let mut world = World::new(9, Room { vram: 9, ram: 0, pageable: 0, disk: 0, spare_ram: 3 }, 1);
    assert!(world.adopt(0, 0, 0, 9));
    (0..3).for_each(|_| world.write(0, &[0; PAGE]).unwrap());
    assert!(!world.pool.vram_refused());
    world.frames.refuses = Some(Tier::Vram);
    (0..3).for_each(|_| world.write(0, &[0; PAGE]).unwrap());
    assert!(world.pool.vram_refused());
    assert_eq!(world.tiers(0), [[Some(Tier::Vram); 3], [Some(Tier::Ram); 3]].concat());
    assert!(matches!(world.write(0, &[0]), Err(Error::OutOfMemory { .. })));
    world.frames.refuses = None;
    world.write(0, &[0]).unwrap();
}
