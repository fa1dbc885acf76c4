//! Finds slots of RAM for experts that are read from disk: those that a layer has chosen, and those that a later layer is
//! expected to choose.

use outcore_ops::ExpertLayer;
use outcore_ops::scalar::Choice;

use super::{ExpertCache, ExpertRead};

/// The least number of experts that one ranking names to lose their slots of RAM.
const RANKED_VICTIMS: usize = 256;
/// The bit of a victim's key that puts it after all experts which the step is not expected to use.
const EXPECTED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    None,
    /// A later layer is expected to choose the expert.
    Expected,
    /// The layer last routed has chosen it.
    InUse,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RamVictim {
    expert: usize,
    /// Its key when it was ranked. With another key, it is no victim any more.
    key: u32,
}

impl ExpertCache {
    /// Counts a layer's routing. Chosen experts that are on disk get slots of RAM, and are returned to be read, unless
    /// their slots were reserved.
    pub fn record_and_assign_slots(&mut self, layer: usize, choices: &[Choice]) -> Vec<ExpertRead> {
        let ExpertLayer { ref experts, bytes, class, .. } = self.layers[layer];
        let experts = experts.clone();
        self.counts.record(&self.layers[layer], choices, &mut self.table.scores);
        if let Some(earlier) = self.routed.replace(layer) {
            self.needs[self.layers[earlier].experts.clone()].fill(Need::None);
        }
        self.needs[experts.clone()].fill(Need::None);
        self.is_large_step = choices.len() >= experts.len();
        if self.is_large_step {
            self.classes.iter_mut().for_each(|class| class.ram_victims.clear());
        }

        let mut missing = Vec::new();
        for expert in choices.iter().map(|choice| experts.start + choice.expert as usize) {
            if std::mem::replace(&mut self.needs[expert], Need::InUse) == Need::InUse {
                continue;
            }
            self.confirm_slot(expert);
            let is_missing = self.table.places[expert].is_none();
            missing.extend(is_missing.then_some(expert));
            let is_read_ahead = std::mem::take(&mut self.is_read_ahead[expert]);
            self.uses.read_ahead += if is_read_ahead { bytes as f64 } else { 0.0 };
            let uses = match is_read_ahead || is_missing {
                true => &mut self.uses.disk,
                false if self.table.in_vram[expert] => &mut self.uses.vram,
                false => &mut self.uses.ram,
            };
            *uses += bytes as f64;
        }
        missing.sort_unstable();
        self.evict_from_ram(class, missing.len(), |_, _| true);
        let place = |expert: usize| {
            let slot = self.classes[class].free_ram.pop().expect("RAM has slots for a whole layer");
            self.set_ram(expert, Some(slot));
            ExpertRead { expert, slot }
        };
        missing.into_iter().map(place).collect()
    }

    /// Whether an expert is only on disk, and has no slot reserved.
    pub fn is_unread(&self, expert: usize) -> bool {
        self.table.places[expert].is_none() && self.reserved.iter().all(|read| read.expert != expert)
    }

    /// Has an expert of a later layer be among the last to lose its slot of RAM, until that layer routes.
    pub fn expect(&mut self, expert: usize) {
        self.needs[expert] = Need::Expected;
    }

    /// Reserves a slot for an unread expert of a later layer, unless that would evict one which the step may use.
    pub fn reserve_slot(&mut self, expert: usize) -> Option<ExpertRead> {
        let class = self.class_of(expert);
        if self.reserved.len() >= self.classes[class].most_reserved {
            return None;
        }
        self.evict_from_ram(class, 1, |_, key| key & EXPECTED == 0);
        let read = ExpertRead { expert, slot: self.classes[class].free_ram.pop()? };
        self.reserved.push(read);
        Some(read)
    }

    /// Makes an expert's reserved slot its place, if it has one.
    pub fn confirm_slot(&mut self, expert: usize) {
        if let Some(ExpertRead { slot, .. }) = self.take_reserved(expert) {
            self.set_ram(expert, Some(slot));
            self.is_read_ahead[expert] = true;
        }
    }

    /// Frees an expert's reserved slot, which nothing may be writing to any more.
    pub fn release_slot(&mut self, expert: usize) {
        let class = self.class_of(expert);
        let slot = self.take_reserved(expert).map(|read| read.slot);
        self.classes[class].free_ram.extend(slot);
    }

    /// Comes after a step's last layer has finished, and its reserved slots have been confirmed or released.
    pub fn end_step(&mut self) {
        assert!(self.reserved.is_empty(), "no read outlasts its step");
        if let Some(last) = self.routed.take() {
            self.needs[self.layers[last].experts.start..].fill(Need::None);
        }
        self.classes.iter_mut().for_each(|class| class.ram_victims.clear());
    }

    fn take_reserved(&mut self, expert: usize) -> Option<ExpertRead> {
        let index = self.reserved.iter().position(|read| read.expert == expert)?;
        Some(self.reserved.swap_remove(index))
    }

    /// The lowest key goes first. An expert has none if it has no slot of RAM, or is in use.
    fn eviction_key(&self, expert: usize) -> Option<u32> {
        // A large step will use nearly all of the layers ahead, and none of those behind.
        let is_ahead = |layer: usize| expert >= self.layers[layer].experts.end;
        let is_expected =
            self.needs[expert] == Need::Expected || self.is_large_step && self.routed.is_some_and(is_ahead);
        let may_go = self.table.host_copies[expert].is_some() && self.needs[expert] != Need::InUse;
        may_go.then(|| self.score_bits(expert) | if is_expected { EXPECTED } else { 0 })
    }

    /// Drops the worst experts from RAM until `count` slots are free, or none is left that `may_go`, given its key.
    pub(super) fn evict_from_ram(&mut self, class: usize, count: usize, may_go: impl Fn(usize, u32) -> bool) {
        while self.classes[class].free_ram.len() < count {
            let key_of = |cache: &Self, expert: usize| cache.eviction_key(expert).filter(|&key| may_go(expert, key));
            if self.classes[class].ram_victims.is_empty() {
                let worst = self.ranked(class, count.max(RANKED_VICTIMS), |expert| key_of(self, expert));
                let victim = |expert| key_of(self, expert).map(|key| RamVictim { expert, key });
                self.classes[class].ram_victims = worst.into_iter().rev().filter_map(victim).collect();
            }
            let Some(RamVictim { expert, key }) = self.classes[class].ram_victims.pop() else { return };
            if key_of(self, expert) == Some(key) {
                self.classes[class].free_ram.extend(self.table.host_copies[expert]);
                self.set_ram(expert, None);
                self.is_read_ahead[expert] = false;
            }
        }
    }
}
