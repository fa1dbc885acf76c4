//! Random lives of a program, on a card that is plain memory and whose calls may fail.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::store::StoreSize;
use crate::{Copier, Transfer};

const UNIT: u64 = 1024;
const PATIENCE: Duration = Duration::from_millis(10);

fn units(count: u64) -> Bytes {
    Bytes(count * UNIT)
}

#[derive(Default)]
struct World {
    blocks: HashMap<u64, (Tier, Vec<u8>)>,
    /// By a view's target and a unit of it, a block and an offset.
    reach: HashMap<(u64, u64), (u64, usize)>,
    made: u64,
    vram: Bytes,
    spare_ram: Bytes,
    family: Usage,
    published: Usage,
    /// So many calls succeed, and then so many fail.
    faults: (usize, usize),
    copies: usize,
    refuses_chunks: bool,
}

impl World {
    fn held(&self, tier: Tier) -> Bytes {
        self.blocks.values().filter(|block| block.0 == tier).map(|block| Bytes::of(block.1.len())).sum()
    }

    fn unit(&mut self, target: u64, unit: u64) -> &mut [u8] {
        let (block, offset) = self.reach[&(target, unit)];
        &mut self.blocks.get_mut(&block).expect("what is reached lives").1[offset..][..UNIT as usize]
    }
}

#[derive(Clone)]
struct Fake(Arc<Mutex<World>>, Ability);

impl Fake {
    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    fn call(&self) -> Result<MutexGuard<'_, World>> {
        let mut world = self.world();
        match &mut world.faults {
            (0, 0) => {}
            (0, failing) => {
                *failing -= 1;
                return Err(Error::Driver { call: "a call", code: 1 });
            }
            (succeeding, _) => *succeeding -= 1,
        }
        Ok(world)
    }
}

fn places(binding: &Binding) -> impl Iterator<Item = ((u64, u64), (u64, usize))> {
    let Binding { view, in_view, block, in_block, size } = *binding;
    let place =
        move |unit| ((view.target, in_view.0 / UNIT + unit), (block.handle, (in_block + units(unit)).as_usize()));
    (0..size.0 / UNIT).map(place)
}

impl Driver for Fake {
    fn ability(&self) -> Ability {
        self.1
    }

    fn takes_chunks(&self) -> bool {
        !self.world().refuses_chunks
    }

    fn free_vram(&self) -> Result<Bytes> {
        self.call().map(|world| world.vram.saturating_sub(world.held(Tier::Vram)))
    }

    fn drain(&self, _: Duration) -> Result<()> {
        self.call().map(drop)
    }

    fn create(&self, size: Bytes, tier: Tier, _: u64) -> Result<Block> {
        let mut world = self.call()?;
        assert!(tier == Tier::Vram || self.1 == Ability::Moves);
        let handle = world.made + 1;
        let held = world.held(tier) + size;
        assert!(held <= if tier == Tier::Vram { world.vram } else { world.spare_ram }, "it keeps to the room");
        world.made = handle;
        world.blocks.insert(handle, (tier, vec![0xdb; size.as_usize()]));
        Ok(Block { handle, window: 0, size, tier })
    }

    fn destroy(&self, block: Block) {
        let mut world = self.world();
        assert!(world.blocks.remove(&block.handle).is_some() && world.reach.values().all(|it| it.0 != block.handle));
    }

    fn bind(&self, bindings: &[Binding]) -> Result<()> {
        bindings.iter().flat_map(places).try_for_each(|(place, behind)| {
            assert_eq!(self.call()?.reach.insert(place, behind), None);
            Ok(())
        })
    }

    fn unbind(&self, bindings: &[Binding]) {
        for (place, _) in bindings.iter().flat_map(places) {
            self.world().reach.remove(&place);
        }
    }

    fn copier(&self) -> Result<Box<dyn Copier + '_>> {
        self.call().map(|_| Box::new(self.clone()) as _)
    }
}

impl Copier for Fake {
    fn copy(&mut self, transfer: Transfer) -> Result<()> {
        let mut world = self.call()?;
        let size = transfer.size.as_usize();
        let bytes = world.blocks[&transfer.from.handle].1[transfer.source_offset.as_usize()..][..size].to_vec();
        let target = &mut world.blocks.get_mut(&transfer.to.handle).unwrap().1;
        target[transfer.target_offset.as_usize()..][..size].copy_from_slice(&bytes);
        world.copies += 1;
        Ok(())
    }

    fn read(&mut self, block: Block, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let bytes = self.call()?.blocks[&block.handle].1.clone();
        each(&bytes)
    }

    fn write(&mut self, block: Block, each: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        each(&mut self.call()?.blocks.get_mut(&block.handle).unwrap().1)
    }
}

impl Machine for Fake {
    fn publish(&self, _: bool, _: Bytes, usage: Usage) {
        self.world().published = usage;
    }

    fn family(&self) -> Usage {
        self.world().family
    }

    fn spare_ram(&self) -> Bytes {
        let world = self.world();
        world.spare_ram.saturating_sub(world.held(Tier::Ram))
    }
}

/// A range that the program reaches by its block.
struct Pinned {
    id: AllocationId,
    range: Range<Bytes>,
    block: Block,
    offset: Bytes,
}

/// A program, and the bytes that it believes each of its allocations to hold.
struct Life {
    fake: Fake,
    residency: Residency,
    card: CardId,
    own: Vec<(AllocationId, Vec<Vec<u8>>)>,
    pinned: Vec<Pinned>,
    _folder: tempfile::TempDir,
}

#[derive(Clone, Debug)]
enum Event {
    Allocate(u64),
    Free(usize),
    Write(usize, u8),
    /// The start and the size are in halves of a unit, so that two pins may share a page.
    Pin {
        index: usize,
        start: u64,
        size: u64,
        needs_vram: bool,
        leaves_room: bool,
    },
    Unpin(usize),
    Sleep,
    Wake,
    Tidy,
    Balance,
    Cap(u64),
    Vram(u64),
    SpareRam(u64),
    Faults(usize, usize),
}

impl Life {
    fn new(ability: Ability, [vram, ram, disk]: [u64; 3]) -> Self {
        let world = World { vram: units(100), spare_ram: units(1000), ..World::default() };
        let fake = Fake(Arc::new(Mutex::new(world)), ability);
        let folder = tempfile::tempdir().unwrap();
        let [vram, ram, disk, headroom, floor] = [vram, ram, disk, 4, 0].map(units);
        let records = folder.path().into();
        let snapshots = folder.path().into();
        let settings = Settings { family: 1, vram, ram, disk, headroom, floor, idle_sleep: None, records, snapshots };
        let mut residency = Residency::new(settings, vram, Box::new(fake.clone()), Arc::default());
        residency.chunk_size = units(4);
        let card = residency.attach(Arc::new(fake.clone()));
        Self { card, fake, residency, own: Vec::new(), pinned: Vec::new(), _folder: folder }
    }

    fn pin(&mut self, index: usize, range: Range<Bytes>, needs_vram: bool, leaves_room: bool) -> Result<()> {
        let id = self.own[index].0;
        let alignment = Bytes(UNIT / 2);
        let tiers = if needs_vram { vec![Tier::Vram] } else { self.residency.tiers(self.card).to_vec() };
        let pin = Pin { range: range.clone(), alignment, page: units(1), tiers, leaves_room };
        self.residency.wake()?;
        let (block, offset) = self.residency.pin(id, &pin, PATIENCE)?;
        assert!(pin.tiers.contains(&block.tier));
        self.pinned.push(Pinned { id, range, block, offset });
        Ok(())
    }

    fn write(&mut self, index: usize, seed: u8) {
        let (id, contents) = &mut self.own[index];
        for (unit, bytes) in (0..).zip(contents) {
            // Some are alike, some shrink, and the rest are noise.
            let word = |at: u64| {
                twox_hash::XxHash3_128::oneshot(&[id.0, unit, at, seed.into()].map(u64::to_le_bytes).concat())
            };
            let mask = [0, 3, 0xff][usize::from(seed) % 3];
            *bytes = (0..UNIT / 16).flat_map(|at| word(at).to_le_bytes()).map(|byte| byte & mask).collect();
            self.fake.world().unit(id.0, unit).copy_from_slice(bytes);
        }
    }

    fn live(&mut self, event: Event) -> Result<()> {
        let residency = &mut self.residency;
        let count = self.own.len();
        match event {
            Event::Allocate(size) => {
                residency.wake()?;
                let id = residency.allocate(self.card, units(size), 0)?;
                let view = View { target: id.0, offset: Bytes::ZERO, size: units(size), access: 0 };
                residency.add_view(id, view).inspect_err(|_| residency.free(id))?;
                self.own.push((id, vec![Vec::new(); size as usize]));
                self.write(count, 2);
            }
            Event::Free(index) if count > 0 => {
                let id = self.own.remove(index % count).0;
                self.pinned.retain(|pinned| pinned.id != id);
                residency.free(id);
            }
            Event::Pin { index, start, size, needs_vram, leaves_room } if count > 0 => {
                let halves = 2 * self.own[index % count].1.len() as u64;
                let [start, end] = [start % halves, halves.min(start % halves + size)].map(|at| Bytes(at * UNIT / 2));
                self.pin(index % count, start..end, needs_vram, leaves_room)?;
            }
            Event::Unpin(index) if !self.pinned.is_empty() => {
                let pinned = self.pinned.remove(index % self.pinned.len());
                residency.unpin(pinned.id, pinned.range);
            }
            Event::Write(index, seed) if count > 0 => residency.wake().map(|()| self.write(index % count, seed))?,
            Event::Free(_) | Event::Write(..) | Event::Pin { .. } | Event::Unpin(_) => {}
            Event::Sleep => residency.sleep(PATIENCE)?,
            Event::Wake => residency.wake()?,
            Event::Tidy => while residency.is_asleep() && residency.tidy() {},
            Event::Balance => {
                residency.last_free = None;
                residency.balance(PATIENCE)?;
            }
            Event::Cap(size) => residency.set_cap(units(size), PATIENCE)?,
            Event::Vram(size) => self.fake.world().vram = units(size),
            Event::SpareRam(size) => self.fake.world().spare_ram = units(size),
            Event::Faults(after, count) => self.fake.world().faults = (after, count),
        }
        Ok(())
    }

    fn check(&self) {
        let mut world = self.fake.world();
        let Residency { settings, cap, gate, .. } = &self.residency;
        let usage = self.residency.usage();
        assert_eq!((usage.vram, usage.ram, usage), (world.held(Tier::Vram), world.held(Tier::Ram), world.published));
        assert!(usage.vram <= *cap && usage.ram + usage.stored_in_ram <= settings.ram, "{usage:?}");
        assert!(usage.stored_on_disk <= settings.disk, "{usage:?}");
        let chunks = || self.residency.chunks(self.card).map(|(_, chunk)| chunk);
        let allocated: u64 = self.own.iter().map(|own| own.1.len() as u64).sum();
        assert_eq!(chunks().map(|chunk| chunk.range.end - chunk.range.start).sum::<Bytes>(), units(allocated));
        assert_eq!(usage.vram + usage.ram + self.residency.owed, chunks().map(|chunk| chunk.size).sum());
        // Writes go through views, so each pin must see what a view has written.
        for Pinned { id, range, block, offset } in &self.pinned {
            let contents = self.own.iter().find(|own| own.0 == *id).unwrap().1.concat();
            let expected = &contents[range.start.as_usize()..range.end.as_usize()];
            assert!(world.blocks[&block.handle].1[offset.as_usize()..].starts_with(expected));
        }
        if gate.enter().is_some() {
            assert!(!self.residency.is_asleep());
            for (id, contents) in &self.own {
                assert!((0..).zip(contents).all(|(unit, bytes)| world.unit(id.0, unit) == bytes));
            }
        }
    }

    fn tiers(&self) -> Vec<[u64; 2]> {
        let of = |id, tier| self.residency.movable(self.card, tier).filter(|chunk| chunk.0 == id).count() as u64;
        self.own.iter().map(|own| [Tier::Vram, Tier::Ram].map(|tier| of(own.0, tier))).collect()
    }
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        3 => (1..30_u64).prop_map(Event::Allocate),
        2 => any::<usize>().prop_map(Event::Free),
        2 => any::<(usize, u8)>().prop_map(|(index, seed)| Event::Write(index, seed)),
        4 => (any::<(usize, u64, bool, bool)>(), 1..20_u64).prop_map(|((index, start, needs_vram, leaves_room), size)| {
            Event::Pin { index, start, size, needs_vram, leaves_room }
        }),
        2 => any::<usize>().prop_map(Event::Unpin),
        2 => Just(Event::Sleep),
        1 => Just(Event::Wake),
        1 => Just(Event::Tidy),
        3 => Just(Event::Balance),
        1 => (0..80_u64).prop_map(Event::Cap),
        1 => (0..100_u64).prop_map(Event::Vram),
        1 => (0..200_u64).prop_map(Event::SpareRam),
        2 => (0..40_usize, 1..4_usize).prop_map(|(after, count)| Event::Faults(after, count)),
    ];
    prop::collection::vec(event, 1..60)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn budgets_hold_and_no_failure_loses_a_byte(
        moves: bool,
        refuses_chunks in prop::bool::weighted(0.25),
        budgets in [0..80_u64, 0..80, 0..60],
        events in events(),
    ) {
        let mut life = Life::new(if moves { Ability::Moves } else { Ability::Sleeps }, budgets);
        life.fake.world().refuses_chunks = refuses_chunks;
        for event in events {
            life.live(event).ok();
            life.check();
        }
        life.residency.settings.ram = units(1000);
        for event in [Event::Faults(0, 0), Event::Vram(1000), Event::SpareRam(1000), Event::Cap(1000), Event::Wake] {
            life.live(event).unwrap();
        }
        prop_assert!(life.residency.gate.enter().is_some());
        life.check();
        life.residency.detach(life.card);
        prop_assert!(life.fake.world().blocks.is_empty() && life.residency.usage().stored_in_ram == Bytes::ZERO);
    }

    #[test]
    fn the_hot_set_settles(refuses_chunks: bool, cap in 0..80_u64, sizes in prop::collection::vec(1..40_u64, 1..8)) {
        let mut life = Life::new(Ability::Moves, [cap, 400, 0]);
        life.fake.world().refuses_chunks = refuses_chunks;
        sizes.into_iter().map(Event::Allocate).chain([Event::Balance]).for_each(|event| life.live(event).unwrap());
        let copies = life.fake.world().copies;
        life.live(Event::Balance).unwrap();
        prop_assert_eq!(life.fake.world().copies, copies);
        if refuses_chunks {
            prop_assert!(life.tiers().iter().all(|[in_vram, in_ram]| in_vram + in_ram == 1));
        } else {
            prop_assert!(life.residency.held.ram == Bytes::ZERO || life.residency.held.vram + units(4) > units(cap));
        }
    }
}

#[test]
fn late_small_allocations_displace_the_end_of_the_largest() {
    let mut life = Life::new(Ability::Moves, [40, 100, 0]);
    [20, 60, 8, 32].map(Event::Allocate).into_iter().for_each(|event| life.live(event).unwrap());
    assert_eq!(life.tiers(), [[5, 0], [5, 10], [0, 2], [0, 8]]);
    life.live(Event::Balance).unwrap();
    assert_eq!(life.tiers(), [[5, 0], [3, 12], [2, 0], [0, 8]]);
}

#[test]
fn a_pin_joins_chunks_beside_another_pin_and_never_under_one() {
    let mut life = Life::new(Ability::Moves, [80, 80, 0]);
    life.live(Event::Allocate(20)).unwrap();
    life.pin(0, units(0)..units(1), false, false).unwrap();
    life.pin(0, units(15)..units(16), false, false).unwrap();
    assert!(matches!(life.pin(0, units(0)..units(6), false, false), Err(Error::CannotJoin)));
    life.pin(0, units(2)..units(14), false, false).unwrap();
    life.pin(0, units(3)..units(9), false, false).unwrap();
    life.live(Event::Write(0, 5)).unwrap();
    life.check();
    assert_eq!(life.tiers(), [[1, 0]]);
}

#[test]
fn what_the_family_holds_is_not_given_again() {
    let mut life = Life::new(Ability::Moves, [40, 40, 0]);
    life.fake.world().family = Usage { vram: units(32), stored_in_ram: units(24), ..Usage::default() };
    assert!(matches!(life.live(Event::Allocate(28)), Err(Error::NoRoom(_))));
    life.live(Event::Allocate(24)).unwrap();
    assert_eq!(life.tiers(), [[2, 4]]);
}

#[test]
fn a_damaged_piece_is_an_error_asleep_and_is_written_again_if_it_was_awake() {
    let mut life = Life::new(Ability::Moves, [40, 0, 40]);
    [Event::Allocate(12), Event::Sleep, Event::Wake].into_iter().for_each(|event| life.live(event).unwrap());
    life.residency.store.damage();
    [Event::Sleep, Event::Wake, Event::Sleep].into_iter().for_each(|event| life.live(event).unwrap());
    life.residency.store.damage();
    assert!(matches!(life.live(Event::Wake), Err(Error::Corrupt)) && life.residency.gate.enter().is_none());
    // The same damage again undoes it.
    life.residency.store.damage();
    life.live(Event::Wake).unwrap();
    life.check();
}

#[test]
fn a_snapshot_leaves_ram_that_the_machine_needs() {
    let mut life = Life::new(Ability::Moves, [40, 40, 40]);
    [Event::Allocate(12), Event::Sleep, Event::Tidy].into_iter().for_each(|event| life.live(event).unwrap());
    assert_eq!(life.residency.store.size(), StoreSize { in_ram: units(12), on_disk: Bytes::ZERO });
    [Event::SpareRam(0), Event::Tidy].into_iter().for_each(|event| life.live(event).unwrap());
    assert_eq!(life.residency.store.size(), StoreSize { in_ram: Bytes::ZERO, on_disk: units(12) });
}
