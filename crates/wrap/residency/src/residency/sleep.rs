//! Sleep takes the chunks in VRAM to the store, and a wake brings them back. Those in RAM stay as they are.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use outcore_system::Bytes;

use super::{CardId, ChunkId, Place, Residency};
use crate::store::{Key, Quota};
use crate::{Ability, Block, Copier, Driver, Error, Result, Tier, Usage};

/// One thread hashes and copies about a tenth of what a link carries.
const MOST_COPIERS: usize = 12;

/// A chunk, and the pieces of it that are stored so far.
type Snapshot = (ChunkId, Vec<Key>);

/// Does `job` for each item, on several threads with a copier each. A failure ends it early.
fn on_copiers<T: Send>(
    driver: &dyn Driver,
    items: &mut [T],
    job: impl Fn(&mut dyn Copier, &mut T) -> Result<()> + Sync,
) -> Result<()> {
    let copiers = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MOST_COPIERS).min(items.len());
    let left = Mutex::new(items.iter_mut());
    let failed = AtomicBool::new(false);
    let next = || left.lock().ok()?.next().filter(|_| !failed.load(Ordering::Relaxed));
    let work = || {
        let result =
            driver.copier().and_then(|mut copier| std::iter::from_fn(next).try_for_each(|it| job(&mut *copier, it)));
        result.inspect_err(|_| failed.store(true, Ordering::Relaxed))
    };
    thread::scope(|scope| {
        // Where the system gives no more threads, fewer do it all.
        let spawn = |_| thread::Builder::new().name("outcore-copier".into()).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..copiers).filter_map(spawn).collect();
        let own = if copiers > 0 { work() } else { Ok(()) };
        helpers.into_iter().map(|helper| helper.join().expect("no copier panics")).fold(own, Result::and)
    })
}

impl Residency {
    pub(crate) fn is_asleep(&self) -> bool {
        self.asleep
    }

    /// Nothing is released before all is stored, so a failure changes nothing.
    pub(crate) fn sleep(&mut self, patience: Duration) -> Result<()> {
        let only_places = |card: &super::Card| card.driver.ability() == Ability::Places;
        if !self.cards.is_empty() && self.cards.values().all(only_places) {
            return Err(Error::CannotSleep);
        }
        if self.asleep {
            return Ok(());
        }
        self.pause(patience, |this| {
            let job = |chunk| (chunk, Vec::new());
            let jobs = |&card: &CardId| (card, this.movable(card, Tier::Vram).map(job).collect::<Vec<_>>());
            let mut cards: Vec<_> = this.cards.keys().map(jobs).collect();
            let stored = this.store_all(&mut cards);
            for (card, jobs) in cards {
                if stored.is_err() {
                    jobs.iter().for_each(|(_, keys)| this.store.release(keys));
                    continue;
                }
                let chunks: Vec<ChunkId> = jobs.iter().map(|job| job.0).collect();
                this.cards[&card].driver.unbind(&this.bindings(&chunks));
                jobs.into_iter().for_each(|(chunk, keys)| this.set_place(chunk, Place::Stored(keys)));
            }
            this.store.prune();
            this.asleep = stored.is_ok();
            this.publish();
            stored
        })
    }

    fn store_all(&self, cards: &mut [(CardId, Vec<Snapshot>)]) -> Result<()> {
        let size: Bytes = cards.iter().flat_map(|(_, jobs)| jobs).map(|job| self.chunk(job.0).size).sum();
        let claim = |quota: Quota| {
            let stored_on_disk = quota.disk.min(size + self.store.size().on_disk);
            self.machine.publish(false, self.cap, Usage { stored_in_ram: quota.ram, stored_on_disk, ..self.held });
        };
        // As in `take`, the family sees the claim before the room is counted again.
        let quota = || Quota { ram: self.ram_room().min(size), disk: self.disk_quota() };
        let first = quota();
        claim(first);
        let second = quota();
        let quota = Quota { ram: first.ram.min(second.ram), disk: first.disk.min(second.disk) };
        cards.iter_mut().try_for_each(|(card, jobs)| {
            on_copiers(&*self.cards[card].driver, jobs, |copier, (chunk, keys)| {
                let block = self.block(*chunk).expect("it is in VRAM");
                let quota = Quota { ram: quota.ram.min(self.store.size().in_ram + self.machine.spare_ram()), ..quota };
                copier.read(block, &mut |piece| self.store.put(piece, quota).map(|key| keys.push(key)))
            })
        })
    }

    pub(super) fn stored(&self, card: CardId) -> impl Iterator<Item = ChunkId> {
        self.chunks(card).filter(|(_, chunk)| matches!(chunk.place, Place::Stored(_))).map(|(id, _)| id)
    }

    /// Makes every byte reachable again, and opens the gate. After a failure the program still sleeps.
    pub(crate) fn wake(&mut self) -> Result<()> {
        if self.asleep {
            self.cards.keys().copied().collect::<Vec<_>>().into_iter().try_for_each(|card| self.restore(card))?;
            self.asleep = false;
            self.publish();
        }
        self.resume()
    }

    /// Waking takes several rounds where chunks land in RAM that the snapshot must first give up.
    fn restore(&mut self, card: CardId) -> Result<()> {
        loop {
            let mut chunks: Vec<ChunkId> = self.stored(card).collect();
            if chunks.is_empty() {
                return Ok(());
            }
            self.survey(card)?;
            let size = chunks.iter().map(|&chunk| self.chunk(chunk).size).sum();
            let moves = self.moves(card);
            let in_ram = if moves { self.ram_room() + self.store.size().in_ram } else { Bytes::ZERO };
            if self.room(card, Tier::Vram) + in_ram < size {
                return Err(Error::NoRoom(size));
            }
            chunks.sort_by_key(|&chunk| self.rank(chunk));
            let mut jobs = Vec::new();
            let land = |&chunk: &ChunkId| self.obtain(chunk, self.tiers(card)).map(|block| jobs.push((chunk, block)));
            let filled = match chunks.iter().try_for_each(land) {
                Err(Error::NoRoom(_)) if moves && (!jobs.is_empty() || self.spill_one()) => Ok(()),
                Err(Error::NoRoom(_)) => Err(Error::NoRoom(size)),
                other => other,
            };
            if let Err(error) = filled.and_then(|()| self.fill(card, &mut jobs)) {
                jobs.into_iter().for_each(|(_, block)| self.discard(card, block));
                return Err(error);
            }
            for (chunk, block) in jobs {
                self.set_place(chunk, Place::Held(block));
                self.loose.insert(chunk);
            }
        }
    }

    fn fill(&self, card: CardId, jobs: &mut [(ChunkId, Block)]) -> Result<()> {
        on_copiers(&*self.cards[&card].driver, jobs, |copier, &mut (chunk, block)| {
            let Place::Stored(keys) = &self.chunk(chunk).place else { unreachable!("only stored chunks are filled") };
            let mut keys = keys.iter();
            copier.write(block, &mut |piece| self.store.get(*keys.next().expect("each piece has a key"), piece))
        })
    }

    /// Makes the snapshot a little smaller, or moves a piece to disk if RAM is short. Returns whether there is more to do.
    pub(crate) fn tidy(&mut self) -> bool {
        let packed = self.store.pack_one();
        self.publish();
        packed || self.machine.spare_ram() == Bytes::ZERO && self.spill_one()
    }

    fn spill_one(&mut self) -> bool {
        let spilled = self.store.spill_one(self.disk_quota());
        self.publish();
        spilled
    }
}
