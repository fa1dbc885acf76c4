//! What room there is: under the cap, on the card, in the machine, and beside the other processes of the family.

use std::time::Duration;

use outcore_system::Bytes;

use super::{CardId, Residency};
use crate::{Error, Result, Tier, Usage};

/// Where nothing can move later, this share of the VRAM, up to a limit, is kept from large allocations for small ones.
const KEPT_SHARE: u64 = 16;
const MOST_KEPT: Bytes = Bytes::mib(1024);

pub(crate) trait Machine: Send + Sync {
    fn publish(&self, asleep: bool, cap: Bytes, usage: Usage);

    /// What the other processes under the same budgets have published.
    fn family(&self) -> Usage;

    /// The available RAM above the floor.
    fn spare_ram(&self) -> Bytes;
}

/// Memory that counts against the budgets, and that neither moves nor sleeps.
#[derive(Debug)]
#[must_use]
pub struct Charge {
    pub(super) card: CardId,
    pub(super) tier: Tier,
    pub(super) size: Bytes,
}

impl Residency {
    /// Has `create` make such memory, in the first of `tiers` that has room. Chunks leave VRAM for it if they can.
    pub fn charge<T>(
        &mut self,
        card: CardId,
        size: Bytes,
        tiers: &[Tier],
        create: impl FnMut(Tier) -> Result<T>,
    ) -> Result<(T, Charge)> {
        self.survey(card)?;
        if tiers[0] == Tier::Vram {
            // Without it the next tier serves, or the lack of room is the error.
            self.make_room(card, size, Duration::from_secs(2)).ok();
        }
        self.take(card, size, tiers, create)
    }

    pub fn refund(&mut self, Charge { card, tier, size }: Charge) {
        *tier.count_in(&mut self.held) -= size;
        if let Some(card) = self.cards.get_mut(&card).filter(|_| tier == Tier::Vram) {
            card.free += size;
        }
        self.publish();
    }

    pub(super) fn take<T>(
        &mut self,
        card: CardId,
        size: Bytes,
        tiers: &[Tier],
        mut create: impl FnMut(Tier) -> Result<T>,
    ) -> Result<(T, Charge)> {
        for &tier in tiers {
            if self.room(card, tier) < size {
                continue;
            }
            *tier.count_in(&mut self.held) += size;
            if tier == Tier::Vram {
                self.cards.get_mut(&card).expect("it is attached").free -= size;
            }
            // The claim is published before it is checked, so that of two processes that race, one sees the other.
            self.publish();
            let (used, budget) = self.spent(tier);
            let charge = Charge { card, tier, size };
            match if used > budget { Err(Error::NoRoom(size)) } else { create(tier) } {
                Ok(made) => return Ok((made, charge)),
                Err(Error::NoRoom(_)) => self.refund(charge),
                Err(error) => {
                    self.refund(charge);
                    return Err(error);
                }
            }
        }
        Err(Error::NoRoom(size))
    }

    /// The size that a program sees of a card that has `real`, under the cap that is now in force.
    pub fn card_size(&self, real: Bytes) -> Bytes {
        self.settings.card_size_under(self.cap, real)
    }

    /// What the program has allocated, and what more it could on a card that has so much `free`.
    pub fn allocated_and_free(&self, free: Bytes) -> (Bytes, Bytes) {
        (self.held.vram + self.held.ram + self.owed, self.unpromised(free))
    }

    pub(super) fn unpromised(&self, free: Bytes) -> Bytes {
        (self.vram_room(free) + self.ram_room() + self.store.size().in_ram).saturating_sub(self.owed)
    }

    /// For a card whose allocations stay where they are made. Programs allocate their weights first, and then the small
    /// buffers that every kernel uses, which must not find the VRAM full.
    pub fn suits_vram(&mut self, card: CardId, size: Bytes) -> Result<bool> {
        self.survey(card)?;
        let room = self.room(card, Tier::Vram);
        let kept = Bytes((self.held.vram + room).0 / KEPT_SHARE).min(MOST_KEPT);
        Ok(size <= room && (size <= kept || size + kept <= room || self.ram_room() < size))
    }

    pub(super) fn survey(&mut self, card: CardId) -> Result<()> {
        let card = self.cards.get_mut(&card).expect("it is attached");
        card.free = card.driver.free_vram()?;
        Ok(())
    }

    pub(super) fn room(&self, card: CardId, tier: Tier) -> Bytes {
        match tier {
            Tier::Vram => self.vram_room(self.cards[&card].free),
            Tier::Ram => self.ram_room(),
        }
    }

    fn vram_room(&self, free: Bytes) -> Bytes {
        let (used, cap) = self.spent(Tier::Vram);
        cap.saturating_sub(used).min(free.saturating_sub(self.settings.headroom))
    }

    pub(super) fn ram_room(&self) -> Bytes {
        let (used, budget) = self.spent(Tier::Ram);
        budget.saturating_sub(used).min(self.machine.spare_ram())
    }

    /// What the store may hold on disk.
    pub(super) fn disk_quota(&self) -> Bytes {
        self.settings.disk.saturating_sub(self.machine.family().stored_on_disk)
    }

    /// What the whole family uses of a budget, and that budget.
    pub(super) fn spent(&self, tier: Tier) -> (Bytes, Bytes) {
        let all = self.usage() + self.machine.family();
        match tier {
            Tier::Vram => (all.vram, self.cap),
            Tier::Ram => (all.ram + all.stored_in_ram, self.settings.ram),
        }
    }

    pub(super) fn usage(&self) -> Usage {
        let stored = self.store.size();
        Usage { stored_in_ram: stored.in_ram, stored_on_disk: stored.on_disk, ..self.held }
    }

    pub(super) fn publish(&self) {
        self.machine.publish(self.asleep, self.cap, self.usage());
    }
}
