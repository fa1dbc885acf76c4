//! Gives a new cache its experts: those that an earlier cache has left in its slots, those that can be copied from the
//! earlier one's other slots, and the rest from the model's files.

use std::collections::BTreeSet;

use outcore_ops::{Move, Place};

use super::{ExpertCache, ExpertRead};

/// What becomes of an earlier cache's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its slab stays, with its bytes.
    Kept,
    /// Its slab can be read until the copies have ended.
    Readable,
    Lost,
}

/// What must happen before a cache is as it says.
#[derive(Debug, Default)]
pub struct Inheritance {
    pub to_ram: Vec<Move>,
    /// From RAM.
    pub to_vram: Vec<Move>,
    pub reads: Vec<ExpertRead>,
    /// The most experts of one class that have lost their slots of VRAM.
    pub evicted: usize,
}

impl ExpertCache {
    /// Comes once, on a new cache. Afterwards each expert has a place if there are enough, and a host copy if each can
    /// have one. [`Self::promote`] fills the slots of VRAM that are still free.
    pub fn inherit(&mut self, earlier: Option<&Self>, fate: impl Fn(Place) -> Fate) -> Inheritance {
        let mut inheritance = Inheritance::default();
        if let Some(earlier) = earlier {
            self.table.scores.copy_from_slice(&earlier.table.scores);
            self.counts = earlier.counts.clone();
            for class in 0..self.classes.len() {
                inheritance.evicted = inheritance.evicted.max(self.keep_slots(class, earlier, &fate));
            }
        }
        for class in 0..self.classes.len() {
            let has_host_copies = self.classes[class].has_host_copies;
            let is_wanting = |expert: usize| match has_host_copies {
                true => self.table.host_copies[expert].is_none(),
                false => self.table.places[expert].is_none(),
            };
            // Host copies lie layer by layer, so that few layers have any in the last slots, which may be pageable.
            let order = |expert: usize| if has_host_copies { expert as u32 } else { self.best_first_key(expert) };
            for expert in self.ranked(class, usize::MAX, |it| is_wanting(it).then(|| order(it))) {
                let readable = |slot: Option<Place>| slot.filter(|&slot| fate(slot) != Fate::Lost);
                let in_vram = readable(earlier.and_then(|earlier| earlier.vram(expert)));
                let in_ram = readable(earlier.and_then(|earlier| earlier.table.host_copies[expert]));
                let own = &mut self.classes[class];
                // An expert that is copied from VRAM goes to RAM, since its slab is freed before new VRAM is allocated.
                let is_for_vram =
                    !has_host_copies && !own.free_vram.is_empty() && (in_vram.is_none() || own.free_ram.is_empty());
                let (free, source, moves) = match is_for_vram {
                    true => (&mut own.free_vram, in_ram, &mut inheritance.to_vram),
                    false => (&mut own.free_ram, in_vram.or(in_ram), &mut inheritance.to_ram),
                };
                let Some(slot) = free.pop() else { break };
                match source {
                    Some(from) => moves.push(Move { from, to: slot, bytes: own.bytes }),
                    None => inheritance.reads.push(ExpertRead { expert, slot }),
                }
                if is_for_vram { self.set_vram(expert, Some(slot)) } else { self.set_ram(expert, Some(slot)) }
            }
        }
        inheritance
    }

    /// Leaves a class's experts in the slots that both caches have. Returns how many lose theirs in VRAM.
    fn keep_slots(&mut self, class: usize, earlier: &Self, fate: impl Fn(Place) -> Fate) -> usize {
        let own = &self.classes[class];
        let has_host_copies = own.has_host_copies;
        let mut free_vram = BTreeSet::from_iter(own.free_vram.iter().copied());
        let mut free_ram = BTreeSet::from_iter(own.free_ram.iter().copied());
        let mut evicted = 0;
        for expert in own.members.clone() {
            let vram = earlier.vram(expert).filter(|&slot| fate(slot) == Fate::Kept && free_vram.remove(&slot));
            let ram = earlier.table.host_copies[expert].filter(|_| has_host_copies || vram.is_none());
            self.table.host_copies[expert] = ram.filter(|&slot| fate(slot) == Fate::Kept && free_ram.remove(&slot));
            self.set_vram(expert, vram);
            evicted += usize::from(vram != earlier.vram(expert));
        }
        self.classes[class].free_vram = free_vram.into_iter().rev().collect();
        self.classes[class].free_ram = free_ram.into_iter().rev().collect();
        evicted
    }
}
