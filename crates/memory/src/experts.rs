//! Which experts hold the slots of VRAM and of RAM. They are ranked by their uses, which fade.

use std::ops::Range;

use outcore_ops::scalar::Choice;
use outcore_ops::{ExpertLayer, ExpertTable, Move, Place, Victim};

/// Tokens after which a use counts half. Text dwells on a topic for some dozens.
const HALF_LIFE: f32 = 8.0;
/// Uses further back than this in one step add nothing that an f32 keeps beside a recent one.
const REMEMBERED_TOKENS: usize = 512;
/// How much better an expert must be than the one whose slot it is moved to. The slot serves neither for a step; or
/// where the two must trade places, both cross the link.
const UPLOAD_MARGIN: f32 = 0.7;
const TRADE_MARGIN: f32 = 1.0;

/// Room for the experts of one class.
#[derive(Clone, Debug, Default)]
pub struct Slots {
    pub vram: Vec<Place>,
    /// VRAM that prefill borrows.
    pub lent: Vec<Place>,
    /// With one for each expert, each has a home. With fewer, RAM holds only what VRAM does not.
    pub ram: Vec<Place>,
}

/// Chosen experts by where they were found, counted once a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uses {
    pub vram: f64,
    pub ram: f64,
    pub disk: f64,
}

#[derive(Clone, Debug)]
struct Class {
    bytes: usize,
    /// With the layers interleaved, so that any first few are spread over all.
    members: Vec<usize>,
    has_host_copies: bool,
    free_vram: Vec<Place>,
    free_ram: Vec<Place>,
    /// Sorted.
    lent: Vec<Place>,
    /// The most experts that one token uses.
    token_uses: usize,
}

/// It starts with its lent slots out on loan.
#[derive(Clone, Debug)]
pub struct ExpertCache {
    layers: Vec<ExpertLayer>,
    classes: Vec<Class>,
    directory: ExpertTable,
    /// Each expert's copy in RAM.
    ram: Vec<Option<Place>>,
    /// Experts on their way to slots of VRAM.
    incoming: Vec<(usize, Place)>,
    /// In bytes.
    uses: Uses,
}

impl ExpertCache {
    /// `slots` has an entry for each class.
    pub fn new(layers: Vec<ExpertLayer>, slots: Vec<Slots>) -> Self {
        let count = layers.last().map_or(0, |layer| layer.experts.end);
        let victims = vec![Vec::new(); slots.len()];
        let directory =
            ExpertTable { places: vec![None; count], cached: vec![false; count], scores: vec![0.0; count], victims };
        let (classes, ram, incoming, uses) = (Vec::new(), vec![None; count], Vec::new(), Uses::default());
        let mut cache = Self { layers, classes, directory, ram, incoming, uses };
        for (index, Slots { vram, mut lent, ram }) in slots.into_iter().enumerate() {
            let own = || cache.layers.iter().filter(|layer| layer.class == index);
            let mut members: Vec<(usize, usize)> = own().flat_map(|layer| layer.experts.clone().enumerate()).collect();
            members.sort_unstable();
            let members: Vec<usize> = members.into_iter().map(|(_, expert)| expert).collect();
            let (bytes, token_uses) = (own().map(|layer| layer.bytes).max(), own().map(|layer| layer.used).sum());
            let (has_host_copies, mut ram) = (ram.len() == members.len(), ram.into_iter());
            for (rank, &expert) in members.iter().enumerate() {
                cache.ram[expert] = if has_host_copies || rank >= vram.len() { ram.next() } else { None };
                cache.set_vram(expert, vram.get(rank).copied());
            }
            lent.sort_unstable();
            let (bytes, free_vram, free_ram) = (bytes.unwrap_or(0), Vec::new(), ram.collect());
            cache.classes.push(Class { bytes, members, has_host_copies, free_vram, free_ram, lent, token_uses });
        }
        cache
    }

    /// Whether each expert has a slot of RAM to itself.
    pub fn has_host_copies(&self) -> bool {
        self.classes.iter().all(|class| class.has_host_copies)
    }

    /// Takes over from a cache with the same homes, in place of loading. The moves fill VRAM with the best experts.
    pub fn inherit(&mut self, scores: &[f32]) -> Vec<Move> {
        self.directory.scores.copy_from_slice(scores);
        for index in 0..self.classes.len() {
            for expert in self.ranked(index, usize::MAX, |expert| self.vram(expert).map(|_| 0)) {
                let slot = self.evict(index, expert, &mut Vec::new());
                self.classes[index].free_vram.push(slot);
            }
        }
        self.promote(0)
    }

    pub fn layers(&self) -> &[ExpertLayer] {
        &self.layers
    }

    pub fn expert_table(&self) -> &ExpertTable {
        &self.directory
    }

    /// The bytes of one expert of each class.
    pub fn bytes_of_each(&self) -> usize {
        self.classes.iter().map(|class| class.bytes).sum()
    }

    /// Every slot that holds an expert.
    pub fn copies(&self, expert: usize) -> impl Iterator<Item = Place> + use<> {
        [self.vram(expert), self.ram[expert]].into_iter().flatten()
    }

    /// The bytes of experts that were chosen since the last call.
    pub fn take_uses(&mut self) -> Uses {
        std::mem::take(&mut self.uses)
    }

    /// Lets a step's tokens pass. It comes before the step.
    pub fn age(&mut self, tokens: usize) {
        let factor = (-(tokens as f32) / HALF_LIFE).exp2();
        // Subnormal numbers are slow.
        self.directory.scores.iter_mut().for_each(|score| *score = if *score < 1e-20 { 0.0 } else { *score * factor });
    }

    /// Counts a layer's routing. Chosen experts that are on disk get slots of RAM, and are returned to be read.
    pub fn observe(&mut self, layer: usize, choices: &[Choice]) -> Vec<(usize, Place)> {
        let ExpertLayer { ref experts, used, bytes, class, .. } = self.layers[layer];
        let (experts, mut weight) = (experts.clone(), 1.0);
        for token in choices.rchunks(used).take(REMEMBERED_TOKENS) {
            token.iter().for_each(|choice| self.directory.scores[experts.start + choice.expert as usize] += weight);
            weight *= (-1.0 / HALF_LIFE).exp2();
        }
        let mut chosen = vec![false; experts.len()];
        let mut missing = Vec::new();
        for choice in choices.iter().filter(|choice| !std::mem::replace(&mut chosen[choice.expert as usize], true)) {
            let expert = experts.start + choice.expert as usize;
            *match self.directory.places[expert] {
                Some(_) if self.directory.cached[expert] => &mut self.uses.vram,
                Some(_) => &mut self.uses.ram,
                None => {
                    missing.push(expert);
                    &mut self.uses.disk
                }
            } += bytes as f64;
        }
        missing.sort_unstable();
        // A large step will use nearly all of the layers ahead, and none of those behind.
        let ahead = if choices.len() >= experts.len() { experts.start..usize::MAX } else { 0..0 };
        let kept = |expert: usize| experts.contains(&expert) && chosen[expert - experts.start];
        self.free_ram(class, missing.len(), ahead, kept);
        let place = |expert: usize| {
            let slot = self.classes[class].free_ram.pop().expect("RAM has slots for a whole layer");
            self.set_ram(expert, Some(slot));
            (expert, slot)
        };
        missing.into_iter().map(place).collect()
    }

    /// Takes back the slots from [`Self::observe`], when they could not be filled.
    pub fn forget(&mut self, layer: usize, unread: &[(usize, Place)]) {
        for &(expert, slot) in unread {
            self.set_ram(expert, None);
            self.classes[self.layers[layer].class].free_ram.push(slot);
        }
    }

    /// Names the slots that a step of `tokens` may overwrite, worst first. Every expert must have a home.
    pub fn offer_victims(&mut self, tokens: usize) {
        for class in 0..self.classes.len() {
            let most = (tokens * self.classes[class].token_uses).min(ExpertTable::MAX_VICTIMS);
            let worst = self.ranked(class, most, |expert| self.vram(expert).map(|_| self.score_bits(expert)));
            let victim =
                |expert: usize| Victim { expert, host_copy: self.ram[expert].expect("each expert has a home") };
            self.directory.victims[class] = worst.into_iter().map(victim).collect();
        }
    }

    /// Notes that a step has put an expert into a victim's slot.
    pub fn claim(&mut self, victim: usize, expert: usize) {
        let slot = self.vram(victim).expect("a victim is cached");
        self.set_vram(victim, None);
        self.set_vram(expert, Some(slot));
    }

    /// Fills the free slots of VRAM with the best experts in RAM, and lets up to `replacements` of each class take
    /// the slots of worse ones. They count as cached after [`Self::arrive`].
    pub fn promote(&mut self, replacements: usize) -> Vec<Move> {
        let mut moves = Vec::new();
        for index in 0..self.classes.len() {
            let Class { bytes, has_host_copies, ref free_vram, .. } = self.classes[index];
            let waiting = |expert: usize| self.ram[expert].is_some() && !self.directory.cached[expert];
            let wanted = free_vram.len() + replacements;
            let best = self.ranked(index, wanted, |expert| waiting(expert).then(|| !self.score_bits(expert)));
            let worst = self.ranked(index, replacements, |expert| self.vram(expert).map(|_| self.score_bits(expert)));
            let (mut worst, margin) = (worst.into_iter(), if has_host_copies { UPLOAD_MARGIN } else { TRADE_MARGIN });
            for expert in best {
                if self.classes[index].free_vram.is_empty() {
                    let beaten =
                        |&victim: &usize| self.directory.scores[expert] > self.directory.scores[victim] + margin;
                    let Some(victim) = worst.next().filter(beaten) else { break };
                    if !has_host_copies {
                        self.free_ram(index, 1, 0..0, |other| other == expert);
                    }
                    let slot = self.evict(index, victim, &mut moves);
                    self.classes[index].free_vram.push(slot);
                }
                let Some(from) = self.ram[expert] else { continue };
                let to = self.classes[index].free_vram.pop().expect("a slot is free");
                moves.push(Move { from, to, bytes });
                self.incoming.push((expert, to));
                if !has_host_copies {
                    self.set_ram(expert, None);
                    self.classes[index].free_ram.push(from);
                }
            }
        }
        moves
    }

    /// Notes that the moves from [`Self::promote`] have finished. Without homes, it must come before the next step.
    pub fn arrive(&mut self) {
        std::mem::take(&mut self.incoming).into_iter().for_each(|(expert, slot)| self.set_vram(expert, Some(slot)));
    }

    /// Empties the lent slots. The moves must finish before the loan is used.
    pub fn lend(&mut self) -> Vec<Move> {
        let mut moves = Vec::new();
        for index in 0..self.classes.len() {
            let lent = self.classes[index].lent.clone();
            let is_lent = |slot: &Place| lent.binary_search(slot).is_ok();
            let score = |expert| self.vram(expert).filter(is_lent).map(|_| !self.score_bits(expert));
            self.ranked(index, usize::MAX, score)
                .into_iter()
                .for_each(|expert| _ = self.evict(index, expert, &mut moves));
            self.classes[index].free_vram.retain(|slot| !is_lent(slot));
        }
        moves
    }

    /// Takes the lent slots back, empty.
    pub fn reclaim(&mut self) {
        self.classes.iter_mut().for_each(|class| class.free_vram.extend(&class.lent));
    }

    fn vram(&self, expert: usize) -> Option<Place> {
        self.directory.places[expert].filter(|_| self.directory.cached[expert])
    }

    fn set_vram(&mut self, expert: usize, slot: Option<Place>) {
        (self.directory.places[expert], self.directory.cached[expert]) = (slot.or(self.ram[expert]), slot.is_some());
    }

    fn set_ram(&mut self, expert: usize, slot: Option<Place>) {
        self.ram[expert] = slot;
        self.set_vram(expert, self.vram(expert));
    }

    /// Scores are never negative, so their bits have their order, and the top bit is free.
    fn score_bits(&self, expert: usize) -> u32 {
        self.directory.scores[expert].to_bits()
    }

    /// Up to `count` of the members that have a key, from the lowest key up.
    fn ranked(&self, class: usize, count: usize, key: impl Fn(usize) -> Option<u32>) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let members = &self.classes[class].members;
        let keyed = |(rank, &expert): (u64, &usize)| key(expert).map(|key| u64::from(key) << 32 | rank);
        let mut keys: Vec<u64> = (0..).zip(members).filter_map(keyed).collect();
        if count < keys.len() {
            keys.select_nth_unstable(count);
            keys.truncate(count);
        }
        keys.sort_unstable();
        keys.into_iter().map(|key| members[key as u32 as usize]).collect()
    }

    /// Drops experts from RAM until `count` slots are free. Those in `last` go last.
    fn free_ram(&mut self, class: usize, count: usize, last: Range<usize>, kept: impl Fn(usize) -> bool) {
        let key = |expert: usize| {
            let held = self.ram[expert].is_some() && !kept(expert);
            held.then(|| u32::from(last.contains(&expert)) << 31 | self.score_bits(expert))
        };
        for expert in self.ranked(class, count.saturating_sub(self.classes[class].free_ram.len()), key) {
            self.classes[class].free_ram.extend(self.ram[expert]);
            self.set_ram(expert, None);
        }
    }

    /// Takes an expert's slot of VRAM. One without a home moves to RAM, if a slot there is free.
    fn evict(&mut self, class: usize, expert: usize, moves: &mut Vec<Move>) -> Place {
        let (from, class) = (self.vram(expert).expect("the expert is cached"), &mut self.classes[class]);
        if let Some(to) = class.free_ram.pop() {
            moves.push(Move { from, to, bytes: class.bytes });
            self.ram[expert] = Some(to);
        }
        self.set_vram(expert, None);
        from
    }
}
