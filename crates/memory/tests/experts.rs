//! The expert cache, on seeded routings and on a real model's.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use outcore_memory::{ExpertCache, ExpertRead, Fate, Inheritance, Lookahead, Slots};
use outcore_ops::Random;
use outcore_ops::scalar::Choice;
use outcore_ops::{ExpertLayer, Move, Place, SlabOwner, Value, Victim};

static OWNER: LazyLock<SlabOwner> = LazyLock::new(SlabOwner::unique);
const BYTES: usize = 256;

fn layers(count: usize, experts: usize, used: usize) -> Vec<ExpertLayer> {
    let layer = |index| {
        let ([routing, input, output], experts) = ([Value(0); 3], index * experts..(index + 1) * experts);
        ExpertLayer { routing, input, output, experts, used, matrices: Vec::new(), bytes: BYTES, class: 0 }
    };
    (0..count).map(layer).collect()
}

/// Slab 0 is VRAM, 1 is the prefill workspace, and 2 is RAM.
fn slots(counts: [usize; 3]) -> Vec<Slots> {
    let places =
        |slab: usize| (0..counts[slab]).map(|at| Place { slab: OWNER.slab(slab as u32), offset: at * BYTES }).collect();
    vec![Slots { vram: places(0), workspace: places(1), ram: places(2) }]
}

fn choices(experts: impl IntoIterator<Item = usize>) -> Vec<Choice> {
    experts.into_iter().map(|expert| Choice { expert: expert as u32, weight: 1.0 }).collect()
}

/// A cache, and what its slots really hold.
struct Machine {
    cache: ExpertCache,
    held: BTreeMap<Place, usize>,
}

impl Machine {
    fn new(layers: Vec<ExpertLayer>, slots: Vec<Slots>) -> Self {
        let mut machine = Self { cache: ExpertCache::new(layers, slots), held: BTreeMap::new() };
        machine.inherit(None, |_| Fate::Lost);
        machine
    }

    /// Returns how many experts are read from disk.
    fn inherit(&mut self, earlier: Option<&ExpertCache>, fate: impl Fn(Place) -> Fate) -> usize {
        let Inheritance { to_ram, to_vram, reads, evicted } = self.cache.inherit(earlier, &fate);
        self.held.retain(|&slot, _| fate(slot) != Fate::Lost);
        self.make([to_ram, to_vram].concat());
        self.held.extend(reads.iter().map(|read| (read.slot, read.expert)));
        let moves = self.cache.promote(evicted);
        self.make(moves);
        self.cache.finish_promotions();
        reads.len()
    }

    fn make(&mut self, moves: Vec<Move>) {
        moves.into_iter().for_each(|Move { from, to, .. }| _ = self.held.insert(to, self.held[&from]));
    }

    /// A step as a GPU takes it. If it `fetches`, a miss takes the next victim that the step has not chosen.
    fn step(&mut self, routing: &[Vec<Choice>], tokens: usize, fetches: bool) {
        self.cache.decay_scores(tokens);
        if fetches {
            self.cache.offer_victims(tokens, None);
        }
        let (before, mut chosen) = (self.cache.expert_table().clone(), Vec::new());
        for (layer, choices) in routing.iter().enumerate() {
            let mut victims = before.victims[layer].iter().enumerate().filter(|_| fetches).peekable();
            let first = self.cache.layers()[layer].experts.start;
            let experts: Vec<usize> = choices.iter().map(|choice| first + choice.expert as usize).collect();
            chosen.extend(&experts);
            self.held.extend(
                self.cache.record_and_assign_slots(layer, choices).into_iter().map(|read| (read.slot, read.expert)),
            );
            for expert in experts {
                let place = self.cache.expert_table().places[expert].expect("a chosen expert has a place");
                assert_eq!(self.held[&place], expert);
                while victims.next_if(|(_, it)| it.holder.is_some_and(|it| chosen.contains(&it.expert))).is_some() {}
                let missed = !self.cache.expert_table().in_vram[expert];
                let beats =
                    |it: &Victim| it.holder.is_none_or(|it| before.scores[expert] + 1.0 > before.scores[it.expert]);
                if let Some((index, victim)) = victims.next_if(|(_, it)| missed && beats(it)) {
                    assert!(victim.holder.is_none_or(|it| self.held[&it.host_copy] == it.expert));
                    self.held.insert(victim.slot, expert);
                    self.cache.claim(layer, index, expert);
                }
            }
        }
        self.cache.end_step();
    }
}

#[test]
fn every_place_in_the_expert_table_holds_its_expert() {
    let (mut random, mut read_from_disk) = (Random(1), 0);
    for _ in 0..300 {
        let (count, experts) = (1 + random.below(4), 3 + random.below(6));
        let (all, host_copies) = (count * experts, random.below(2) == 0);
        let vram = random.below(all);
        let workspace = random.below(all - vram + 1);
        let enough = all.min(all - vram + 1);
        let ram = if host_copies { all } else { experts.min(enough) + random.below(enough - experts.min(enough) + 1) };
        let (mut machine, mut in_prefill) =
            (Machine::new(layers(count, experts, 2), slots([vram, workspace, ram])), true);
        for _ in 0..60 {
            if random.below(6) == 0 {
                in_prefill = !in_prefill;
                if !in_prefill {
                    machine.cache.reclaim_workspace();
                }
                let moves = if in_prefill { machine.cache.vacate_workspace() } else { machine.cache.promote(0) };
                machine.make(moves);
                machine.held.retain(|place, _| !in_prefill || place.slab != OWNER.slab(1));
                machine.cache.finish_promotions();
            }
            let fetches = host_copies && !in_prefill && random.below(2) == 0;
            let moves = if in_prefill || fetches && random.below(2) == 0 {
                Vec::new()
            } else {
                machine.cache.promote(random.below(4))
            };
            machine.make(moves);
            if !host_copies {
                machine.cache.finish_promotions();
            }
            let tokens = 1 + random.below(2) * random.below(9);
            let mut token = |_| {
                let first = random.below(experts).min(random.below(experts));
                [first, (first + 1) % experts]
            };
            let routing: Vec<_> = (0..count).map(|_| choices((0..tokens).flat_map(&mut token))).collect();
            machine.step(&routing, tokens, fetches);
            machine.cache.finish_promotions();
            for expert in 0..all {
                assert!(machine.cache.copies(expert).all(|place| machine.held[&place] == expert));
            }
        }
        let disk = machine.cache.take_uses().disk;
        assert!(ram < enough || disk == 0.0, "with a slot for each expert, none goes back to disk");
        read_from_disk += usize::from(disk > 0.0);
    }
    assert!(read_from_disk > 20);
}

#[test]
fn a_trade_keeps_the_intact_slots_and_the_best_experts() {
    let mut random = Random(2);
    for _ in 0..100 {
        let mut machine = Machine::new(layers(3, 8, 2), slots([6, 2, 24]));
        machine.cache.reclaim_workspace();
        for _ in 0..20 {
            let mut token = |_| {
                let first = random.below(8).min(random.below(8));
                choices([first, (first + 1) % 8])
            };
            machine.step(&(0..3).map(&mut token).collect::<Vec<_>>(), 1, true);

            // The slots of VRAM from `intact` on are freed, and allocated anew as far as the new cache has them.
            let vram = random.below(20);
            let intact = random.below(vram + 1);
            let is_intact = |slot: Place| slot.slab != OWNER.slab(0) || slot.offset < intact * BYTES;
            let earlier =
                std::mem::replace(&mut machine.cache, ExpertCache::new(layers(3, 8, 2), slots([vram, 2, 24])));
            machine.cache.reclaim_workspace();
            let reads = machine.inherit(Some(&earlier), |slot| if is_intact(slot) { Fate::Kept } else { Fate::Lost });
            assert_eq!(reads, 0);
            let [before, table] = [earlier.expert_table(), machine.cache.expert_table()];
            let best = (0..24).max_by(|&a, &b| before.scores[a].total_cmp(&before.scores[b])).unwrap();
            let is_clearly_best = (0..24).all(|it| it == best || before.scores[it] + 1.0 < before.scores[best]);
            assert!(table.in_vram[best] || !(is_clearly_best && before.in_vram[best]));
            assert_eq!(machine.cache.expert_table().in_vram.iter().filter(|&&is| is).count(), vram + 2);
            for expert in 0..24 {
                assert!(machine.cache.copies(expert).all(|place| machine.held[&place] == expert));
            }
        }
    }
}

#[test]
fn a_long_prompt_reads_from_disk_little_more_than_what_memory_lacks() {
    let mut machine = Machine::new(layers(20, 16, 2), slots([0, 0, 200]));
    for _ in 0..3 {
        machine.step(&vec![choices(0..16); 20], 8, false);
        assert!(machine.cache.take_uses().disk <= ((120 + 2 * 16) * BYTES) as f64);
    }
}

/// A slot that is being read into holds no expert until its read has ended.
#[test]
fn reads_ahead_and_trades_within_a_step_leave_each_chosen_expert_in_its_place() {
    let mut random = Random(3);
    let mut reserved_in_all = 0;
    for _ in 0..200 {
        let (count, experts) = (2 + random.below(5), 3 + random.below(6));
        let all = count * experts;
        let vram = random.below(experts);
        let ram = experts + random.below(all - experts - vram);
        let mut machine = Machine::new(layers(count, experts, 2), slots([vram, 0, ram]));
        for _ in 0..20 {
            let tokens = 1 + random.below(2) * random.below(6);
            let mut reading: Vec<ExpertRead> = Vec::new();
            machine.cache.decay_scores(tokens);
            for layer in 0..count {
                let routing = choices((0..2 * tokens).map(|_| random.below(experts)));
                let chosen: Vec<usize> = routing.iter().map(|it| layer * experts + it.expert as usize).collect();
                let mut needed = machine.cache.record_and_assign_slots(layer, &routing);
                needed.extend(reading.extract_if(.., |read| chosen.contains(&read.expert)));
                let places = machine.cache.expert_table().places.clone();

                for expert in (layer + 1) * experts..all {
                    if random.below(3) == 0 {
                        machine.cache.expect(expert);
                        let read =
                            machine.cache.is_unread(expert).then(|| machine.cache.reserve_slot(expert)).flatten();
                        reserved_in_all += usize::from(read.is_some());
                        reading.extend(read);
                    }
                }
                let moves = machine.cache.promote(random.below(3));
                let is_being_read = |slot: Place| needed.iter().chain(&reading).any(|read| read.slot == slot);
                assert!(moves.iter().all(|it| !is_being_read(it.from) && !is_being_read(it.to)));
                machine.make(moves);
                machine.cache.finish_promotions();

                machine.held.extend(needed.iter().map(|read| (read.slot, read.expert)));
                let ended: Vec<_> = reading.extract_if(.., |_| layer + 1 == count || random.below(3) == 0).collect();
                for read in ended {
                    if random.below(2) == 0 {
                        machine.held.insert(read.slot, read.expert);
                        machine.cache.confirm_slot(read.expert);
                    } else {
                        machine.held.remove(&read.slot);
                        machine.cache.release_slot(read.expert);
                    }
                }
                reading.iter().for_each(|read| _ = machine.held.remove(&read.slot));
                let table = machine.cache.expert_table();
                assert!(chosen.iter().all(|&it| places[it].is_some() && table.places[it] == places[it]));
                assert!((0..all).all(|expert| machine.cache.copies(expert).all(|it| machine.held[&it] == expert)));
            }
            machine.cache.end_step();
        }
        // No slot has been lost: a whole layer still finds room.
        machine.step(&vec![choices(0..experts); count], experts, false);
    }
    assert!(reserved_in_all > 1000);
}

/// What a lookahead has done in some steps.
#[derive(Default)]
struct Guessing {
    guessed_layers: usize,
    read_ahead: usize,
    read_on_demand: usize,
    used_from_disk: usize,
}

/// Decodes at random, with half of the experts in RAM. Guesses are right up to a distance, and random beyond it. A read
/// ends at once.
fn guess(machine: &mut Machine, lookahead: &mut Lookahead, random: &mut Random, right_within: usize) -> Guessing {
    let cache = &mut machine.cache;
    let mut counts = Guessing::default();
    let mut token = || {
        let first = random.below(32);
        choices([first, (first + 1 + random.below(31)) % 32])
    };
    for _ in 0..320 {
        let routing: Vec<_> = cache.layers().iter().map(|_| token()).collect();
        cache.decay_scores(1);
        lookahead.begin_step();
        for (from, own) in routing.iter().enumerate() {
            lookahead.observe(cache, from, own);
            counts.read_on_demand += cache.record_and_assign_slots(from, own).len();
            for layer in lookahead.layers_to_guess(cache, from, true, |_| true) {
                let guessed = if layer - from <= right_within { routing[layer].clone() } else { token() };
                lookahead.guess(cache, from, layer, &guessed);
                counts.guessed_layers += 1;
            }
            while let Some(read) = lookahead.next_read(cache).and_then(|guess| cache.reserve_slot(guess.expert)) {
                cache.confirm_slot(read.expert);
                counts.read_ahead += 1;
            }
        }
        cache.end_step();
    }
    Guessing { used_from_disk: cache.take_uses().disk as usize / BYTES, ..counts }
}

#[test]
fn the_lookahead_reads_only_the_guesses_that_come_true() {
    let mut machine = Machine::new(layers(24, 32, 2), slots([0, 0, 24 * 16]));
    let mut lookahead = Lookahead::new(24);
    let mut random = Random(4);
    for right_within in [24, 0, 2, 0, 1] {
        // It first learns how guesses have changed.
        guess(&mut machine, &mut lookahead, &mut random, right_within);
        let Guessing { guessed_layers, read_ahead, read_on_demand, used_from_disk } =
            guess(&mut machine, &mut lookahead, &mut random, right_within);
        assert!(used_from_disk > 320 * 20);
        assert_eq!(read_ahead + read_on_demand, used_from_disk, "no read is in vain, and each counts as the disk's");
        if right_within == 0 {
            assert!(read_ahead == 0 && guessed_layers < 320 * 24 / 4);
        } else {
            assert!(read_on_demand <= 320 * 2, "only the first layer waits");
        }
    }
}

#[test]
fn a_step_that_chooses_most_experts_reads_the_whole_next_layer_ahead() {
    for (chosen, expected) in [(0..16, 8), (0..10, 0)] {
        let cache = &mut Machine::new(layers(4, 16, 2), slots([0, 0, 32])).cache;
        let mut lookahead = Lookahead::new(4);
        lookahead.observe(cache, 0, &choices(chosen));
        let experts = lookahead.whole_next_layer(cache, 0).into_iter().map(|guess| guess.expert);
        assert!(experts.eq(24..24 + expected));
        assert_eq!(lookahead.whole_next_layer(cache, 3), []);
    }
}

#[test]
fn the_prefill_workspace_comes_back_to_the_experts_that_the_prompt_chose() {
    let mut machine = Machine::new(layers(2, 16, 2), slots([2, 4, 32]));
    machine.step(&[choices([3, 4, 9, 13, 9, 13]), choices([5, 6, 7, 15, 7, 15])], 3, false);
    machine.cache.reclaim_workspace();
    machine.cache.promote(0);
    machine.cache.finish_promotions();
    let cached: Vec<usize> = (0..32).filter(|&expert| machine.cache.expert_table().in_vram[expert]).collect();
    assert_eq!(cached, [0, 9, 13, 16, 16 + 7, 16 + 15]);
}

/// granite-3.1-1b-a400m on four texts, by transformers: for each token, 24 layers of 8 choices among 32.
#[test]
fn half_of_granites_experts_serve_78_in_100_uses() {
    for fetches in [true, false] {
        let (mut hits, mut uses) = (0.0, 0.0);
        for text in ["code", "maths", "multilingual", "prose"] {
            let path = format!("{}/../../tests/reference/granite-routing/{text}.u8", env!("CARGO_MANIFEST_DIR"));
            let mut machine = Machine::new(layers(24, 32, 8), slots([384, 0, 768]));
            for token in std::fs::read(path).unwrap().chunks_exact(24 * 8) {
                let moves = machine.cache.promote(if fetches { 0 } else { 16 });
                machine.make(moves);
                let routing: Vec<_> = token.chunks(8).map(|layer| choices(layer.iter().map(|&it| it.into()))).collect();
                machine.step(&routing, 1, fetches);
                machine.cache.finish_promotions();
            }
            let counted = machine.cache.take_uses();
            (hits, uses) = (hits + counted.vram, uses + counted.vram + counted.ram);
        }
        println!(
            "{:.1}% hits, {}",
            100.0 * hits / uses,
            if fetches { "fetching" } else { "uploading in the background" }
        );
        assert!(uses == (2002 * 24 * 8 * BYTES) as f64 && hits / uses >= 0.78);
    }
}
