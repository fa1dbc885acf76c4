//! Which experts hold the slots of VRAM and of RAM. They are ranked by the scores from `use_counts`.
//!
//! This module only decides. The engine's `WeightManager` reads and uploads, and `fetch.glsl` copies on the GPU.
//!
//! Experts of one size are a *class*, and can take each other's slots. An expert gets a slot in one of three ways:
//!
//! - [`ExpertCache::promote`] moves the best experts in RAM to free slots of VRAM, or to those of worse experts.
//! - [`ExpertCache::offer_victims`] names the worst experts in VRAM, whose slots a step's kernels fill with its misses.
//! - [`ExpertCache::record_and_assign_slots`] gives chosen experts that are on disk the slots of the worst experts in RAM.
//!   [`ExpertCache::reserve_slot`] does the same for an expert that the [`Lookahead`] expects.

mod inherit;
mod lookahead;
mod reads;
mod use_counts;
mod victims;

use std::ops::Add;

use outcore_ops::{ExpertLayer, ExpertTable, Move, Place};

pub use self::inherit::{Fate, Inheritance};
pub use self::lookahead::{GuessedRead, Lookahead};
use self::reads::{Need, RamVictim};
use self::use_counts::UseCounts;

/// How much better an expert must be than the one whose slot it is moved to. The slot serves neither for a step; or
/// where the two must trade places, both cross PCIe.
const UPLOAD_MARGIN: f32 = 0.7;
const TRADE_MARGIN: f32 = 1.0;

/// Room for the experts of one class.
#[derive(Clone, Debug, Default)]
pub struct Slots {
    pub vram: Vec<Place>,
    /// Slots in the prefill workspace, which hold experts only while the model decodes.
    pub workspace: Vec<Place>,
    /// With a slot for each expert, each has a host copy. With fewer, RAM holds only what VRAM does not.
    pub ram: Vec<Place>,
}

/// The bytes of chosen experts, by the tier that held them. An expert counts once in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExpertUses {
    pub vram: f64,
    pub ram: f64,
    pub disk: f64,
    /// The part of `disk` whose reads had been asked for before their layers routed.
    pub read_ahead: f64,
}

impl Add for ExpertUses {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            vram: self.vram + other.vram,
            ram: self.ram + other.ram,
            disk: self.disk + other.disk,
            read_ahead: self.read_ahead + other.read_ahead,
        }
    }
}

/// An expert that is to be read from disk into a slot of RAM.
#[derive(Clone, Copy, Debug)]
pub struct ExpertRead {
    pub expert: usize,
    pub slot: Place,
}

#[derive(Clone, Debug)]
struct Class {
    bytes: usize,
    /// The class's experts, with the layers interleaved, so that any first few are spread over all.
    members: Vec<usize>,
    /// Those in VRAM, in no order.
    cached: Vec<usize>,
    has_host_copies: bool,
    free_vram: Vec<Place>,
    free_ram: Vec<Place>,
    /// The next experts to lose their slots of RAM, from the last. Ranking all anew for each read would take too long.
    ram_victims: Vec<RamVictim>,
    /// How many slots of RAM may be reserved, so that any layer still finds room for all its experts.
    most_reserved: usize,
    /// The slots in the prefill workspace, sorted.
    workspace: Vec<Place>,
}

/// An expert that is on its way to a slot of VRAM.
#[derive(Clone, Copy, Debug)]
struct Promotion {
    expert: usize,
    class: usize,
    slot: Place,
}

/// The cache starts without its slots in the prefill workspace.
#[derive(Clone, Debug)]
pub struct ExpertCache {
    layers: Vec<ExpertLayer>,
    classes: Vec<Class>,
    table: ExpertTable,
    /// For each expert in VRAM, its index in its class's list of those.
    cached_indexes: Vec<usize>,
    counts: UseCounts,
    promotions: Vec<Promotion>,
    /// What the step under way wants of each expert.
    needs: Vec<Need>,
    /// That step's layer last routed.
    routed: Option<usize>,
    /// Whether that step has at least as many choices as a layer has experts.
    is_large_step: bool,
    /// The experts that are being read ahead. They enter the table when they have arrived, or are chosen.
    reserved: Vec<ExpertRead>,
    /// Whether an expert has been read ahead, and not chosen since. Its first use counts as one from disk.
    is_read_ahead: Vec<bool>,
    /// The bytes of the experts chosen since [`Self::take_uses`].
    uses: ExpertUses,
}

/// Each item is a key above a number, in one integer, which sorts quickly. Returns the numbers of the lowest `count`.
fn lowest(mut items: Vec<u64>, count: usize) -> impl Iterator<Item = usize> {
    if count < items.len() {
        items.select_nth_unstable(count);
        items.truncate(count);
    }
    items.sort_unstable();
    items.into_iter().map(|item| item as u32 as usize)
}

impl ExpertCache {
    /// `slots` has an entry for each class. All are free until [`Self::inherit`].
    pub fn new(layers: Vec<ExpertLayer>, slots: Vec<Slots>) -> Self {
        let count = layers.last().map_or(0, |layer| layer.experts.end);
        let table = ExpertTable {
            places: vec![None; count],
            in_vram: vec![false; count],
            host_copies: vec![None; count],
            scores: vec![0.0; count],
            victims: vec![Vec::new(); layers.len()],
            cpu_costs: None,
        };
        let mut cache = Self {
            layers,
            classes: Vec::new(),
            table,
            cached_indexes: vec![0; count],
            counts: UseCounts::new(count),
            promotions: Vec::new(),
            needs: vec![Need::None; count],
            routed: None,
            is_large_step: false,
            reserved: Vec::new(),
            is_read_ahead: vec![false; count],
            uses: ExpertUses::default(),
        };
        slots.into_iter().for_each(|slots| cache.add_class(slots));
        cache
    }

    fn add_class(&mut self, Slots { mut vram, mut workspace, mut ram }: Slots) {
        let layers = || self.layers.iter().filter(|layer| layer.class == self.classes.len());
        let bytes = layers().map(|layer| layer.bytes).max().unwrap_or(0);
        let mut by_index_in_layer: Vec<_> = layers().flat_map(|layer| layer.experts.clone().enumerate()).collect();
        by_index_in_layer.sort_unstable();
        let members: Vec<usize> = by_index_in_layer.into_iter().map(|(_, expert)| expert).collect();
        let has_host_copies = ram.len() == members.len();
        let most_reserved = ram.len().saturating_sub(layers().map(|layer| layer.experts.len()).max().unwrap_or(0));
        workspace.sort_unstable();
        vram.reverse();
        ram.reverse();
        self.classes.push(Class {
            bytes,
            members,
            cached: Vec::new(),
            has_host_copies,
            free_vram: vram,
            free_ram: ram,
            ram_victims: Vec::new(),
            most_reserved,
            workspace,
        });
    }

    /// Whether each expert has a slot of RAM to itself.
    pub fn has_host_copies(&self) -> bool {
        self.classes.iter().all(|class| class.has_host_copies)
    }

    /// How often each expert has been chosen over a long time. It suits another run of the model as a first guess.
    pub fn habits(&self) -> &[f32] {
        &self.counts.habits
    }

    /// Ranks the experts by an earlier run's habits, until this run has chosen some. Another model's are ignored.
    pub fn adopt_habits(&mut self, habits: &[f32]) {
        if habits.len() == self.table.scores.len() {
            self.counts.adopt_habits(habits, &mut self.table.scores);
        }
    }

    pub fn layers(&self) -> &[ExpertLayer] {
        &self.layers
    }

    pub fn expert_table(&self) -> &ExpertTable {
        &self.table
    }

    /// The bytes of one expert of each class.
    pub fn bytes_of_each(&self) -> usize {
        self.classes.iter().map(|class| class.bytes).sum()
    }

    /// Every slot that holds an expert.
    pub fn copies(&self, expert: usize) -> impl Iterator<Item = Place> + use<> {
        [self.vram(expert), self.table.host_copies[expert]].into_iter().flatten()
    }

    /// The bytes of experts that were chosen since the last call of [`Self::take_uses`].
    pub fn uses(&self) -> ExpertUses {
        self.uses
    }

    /// The bytes of experts that were chosen since the last call.
    pub fn take_uses(&mut self) -> ExpertUses {
        std::mem::take(&mut self.uses)
    }

    /// Fades the scores by the `tokens` of a step's longest run. The call comes before the step.
    pub fn decay_scores(&mut self, tokens: usize) {
        self.counts.begin_step(tokens, &mut self.table.scores);
    }

    /// Fills the free slots of VRAM with the best experts in RAM, and lets up to `replacements` of each class take
    /// the slots of worse ones. They count as cached after [`Self::finish_promotions`]. Within a step, the chosen experts
    /// of the layer last routed stay where they are.
    pub fn promote(&mut self, replacements: usize) -> Vec<Move> {
        self.promote_some(usize::MAX, replacements, |_| true)
    }

    /// As [`Self::promote`], for at most `count` experts of each class, whose host copies are wanted.
    pub fn promote_some(&mut self, count: usize, replacements: usize, is_wanted: impl Fn(Place) -> bool) -> Vec<Move> {
        let mut moves = Vec::new();
        for index in 0..self.classes.len() {
            let Class { bytes, has_host_copies, ref free_vram, .. } = self.classes[index];
            let best = self.best_outside_vram(index, count.min(free_vram.len() + replacements), &is_wanted);
            let mut worst = self.worst_in_vram(index, replacements).into_iter();
            let margin = if has_host_copies { UPLOAD_MARGIN } else { TRADE_MARGIN };
            for expert in best {
                if self.classes[index].free_vram.is_empty() {
                    let beaten = |&victim: &usize| self.table.scores[expert] > self.table.scores[victim] + margin;
                    let Some(victim) = worst.next().filter(beaten) else { break };
                    if !has_host_copies {
                        self.evict_from_ram(index, 1, |other, _| other != expert);
                    }
                    let slot = self.evict_from_vram(index, victim, &mut moves);
                    self.classes[index].free_vram.push(slot);
                }
                let Some(from) = self.table.host_copies[expert] else { continue };
                let to = self.classes[index].free_vram.pop().expect("a slot is free");
                moves.push(Move { from, to, bytes });
                self.promotions.push(Promotion { expert, class: index, slot: to });
                if !has_host_copies {
                    self.set_ram(expert, None);
                    self.classes[index].free_ram.push(from);
                }
            }
        }
        moves
    }

    /// Notes that the moves from [`Self::promote`] have finished. Without host copies, steps must wait for that.
    pub fn finish_promotions(&mut self) {
        for Promotion { expert, class, slot } in std::mem::take(&mut self.promotions) {
            // A step may have fetched the expert meanwhile.
            self.classes[class].free_vram.extend(self.table.places[expert].filter(|_| self.table.in_vram[expert]));
            self.set_vram(expert, Some(slot));
        }
    }

    /// Empties the slots in the prefill workspace. The moves must finish before prefill uses it.
    pub fn vacate_workspace(&mut self) -> Vec<Move> {
        let mut moves = Vec::new();
        for index in 0..self.classes.len() {
            let workspace = self.classes[index].workspace.clone();
            let in_workspace = |slot: &Place| workspace.binary_search(slot).is_ok();
            // The best go first, since RAM may not have slots for all.
            let best_first = |expert| self.vram(expert).filter(in_workspace).map(|_| self.best_first_key(expert));
            for expert in self.ranked(index, usize::MAX, best_first) {
                self.evict_from_vram(index, expert, &mut moves);
            }
            self.classes[index].free_vram.retain(|slot| !in_workspace(slot));
        }
        moves
    }

    /// Takes back the slots in the prefill workspace, empty.
    pub fn reclaim_workspace(&mut self) {
        self.classes.iter_mut().for_each(|class| class.free_vram.extend(&class.workspace));
    }

    /// Up to `count` of a class's experts in VRAM, from the lowest score up. These are the ones to lose their slots.
    fn worst_in_vram(&self, class: usize, count: usize) -> Vec<usize> {
        let key = |&expert: &usize| u64::from(self.score_bits(expert)) << 32 | expert as u64;
        let unused = self.classes[class].cached.iter().filter(|&&expert| self.needs[expert] != Need::InUse);
        lowest(unused.map(key).collect(), count).collect()
    }

    /// Up to `count` of a class's experts that only RAM has, from the highest score down. They get slots first.
    fn best_outside_vram(&self, class: usize, count: usize, is_wanted: impl Fn(Place) -> bool) -> Vec<usize> {
        let is_only_in_ram =
            |expert: usize| !self.table.in_vram[expert] && self.table.host_copies[expert].is_some_and(&is_wanted);
        let may_move = |expert: usize| is_only_in_ram(expert) && self.needs[expert] != Need::InUse;
        self.ranked(class, count, |expert| may_move(expert).then(|| self.best_first_key(expert)))
    }

    /// The index of an expert's layer.
    pub fn layer_of(&self, expert: usize) -> usize {
        self.layers.partition_point(|layer| layer.experts.end <= expert)
    }

    fn class_of(&self, expert: usize) -> usize {
        self.layers[self.layer_of(expert)].class
    }

    fn vram(&self, expert: usize) -> Option<Place> {
        self.table.places[expert].filter(|_| self.table.in_vram[expert])
    }

    fn set_vram(&mut self, expert: usize, slot: Option<Place>) {
        if slot.is_some() != self.table.in_vram[expert] {
            let class = self.class_of(expert);
            let cached = &mut self.classes[class].cached;
            if slot.is_some() {
                self.cached_indexes[expert] = cached.len();
                cached.push(expert);
            } else {
                let index = self.cached_indexes[expert];
                cached.swap_remove(index);
                cached.get(index).into_iter().for_each(|&moved| self.cached_indexes[moved] = index);
            }
        }
        self.table.places[expert] = slot.or(self.table.host_copies[expert]);
        self.table.in_vram[expert] = slot.is_some();
    }

    fn set_ram(&mut self, expert: usize, slot: Option<Place>) {
        self.table.host_copies[expert] = slot;
        self.set_vram(expert, self.vram(expert));
    }

    /// Scores are never negative, so their bits have their order, and the top bit is free.
    fn score_bits(&self, expert: usize) -> u32 {
        self.table.scores[expert].to_bits()
    }

    fn best_first_key(&self, expert: usize) -> u32 {
        u32::MAX - self.score_bits(expert)
    }

    /// Up to `count` of the members that have a key, from the lowest key up.
    fn ranked(&self, class: usize, count: usize, key: impl Fn(usize) -> Option<u32>) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let members = &self.classes[class].members;
        let keyed = |(rank, &expert): (u64, &usize)| key(expert).map(|key| u64::from(key) << 32 | rank);
        lowest((0..).zip(members).filter_map(keyed).collect(), count).map(|rank| members[rank]).collect()
    }

    /// Takes an expert's slot of VRAM. An expert without a host copy moves to RAM, if a slot there is free.
    fn evict_from_vram(&mut self, class: usize, expert: usize, moves: &mut Vec<Move>) -> Place {
        let from = self.vram(expert).expect("the expert is cached");
        let class = &mut self.classes[class];
        if let Some(to) = class.free_ram.pop() {
            moves.push(Move { from, to, bytes: class.bytes });
            self.table.host_copies[expert] = Some(to);
        }
        self.set_vram(expert, None);
        from
    }
}
