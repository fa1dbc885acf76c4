//! Says which later layers' choices to guess, and which guessed experts to read from disk.
//!
//! A read takes as long as many layers do. So the lookahead goes on to further layers until it has found work for the
//! disk, and guesses a layer again as the step comes nearer. A wrong read delays the right ones, so every guess at an
//! expert on disk is checked against the routing, whether or not it was read, and only the kinds of guess that mostly
//! come true are read. A distance whose best ranks do not is guessed only now and then, to see whether that has changed.

use outcore_ops::scalar::Choice;

use super::ExpertCache;

/// An expert is read ahead if it is chosen with at least this chance.
const LEAST_CHANCE: f32 = 0.5;
/// From this chance on, a guess is worth more than the disk's idle time.
const LIKELY_CHANCE: f32 = 0.85;
/// Guesses are told apart by their distance in layers, in powers of two, and by the part of the ranking that they are in.
const DISTANCES: usize = 8;
const RANKS: usize = 4;
/// A chance is the mean of about the last so many outcomes.
const OUTCOMES: f32 = 128.0;
/// Distances that do not pay are guessed in one step of so many.
const PROBE_STEPS: usize = 16;
/// The most layers that are guessed from one input.
const GUESSED_AT_ONCE: usize = 4;
/// A layer is guessed again at a distance that is so many times shorter, and from the layer before it.
const NEARER: usize = 4;

/// How often a kind of guess has come true.
#[derive(Clone, Copy, Debug)]
struct Tally {
    chance: f32,
    outcomes: f32,
}

impl Tally {
    /// A new kind is tried until its first outcomes speak against it.
    const NEW: Self = Self { chance: 0.75, outcomes: 8.0 };

    fn observe(&mut self, came_true: bool) {
        self.outcomes = OUTCOMES.min(self.outcomes + 1.0);
        self.chance += (f32::from(u8::from(came_true)) - self.chance) / self.outcomes;
    }
}

/// A guess at an expert that was unread at the time.
#[derive(Clone, Copy, Debug)]
struct Guess {
    expert: usize,
    layer: usize,
    distance: usize,
    /// Its part of the ranking.
    rank: usize,
}

/// An expert that is worth reading ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuessedRead {
    pub expert: usize,
    /// Whether it may fill the disk's queue. Otherwise it is read only if the disk would have nothing to do.
    pub is_likely: bool,
}

impl GuessedRead {
    fn new(expert: usize, chance: f32) -> Self {
        Self { expert, is_likely: chance >= LIKELY_CHANCE }
    }
}

fn distance_class(distance: usize) -> usize {
    (distance.next_power_of_two().ilog2() as usize).min(DISTANCES - 1)
}

#[derive(Clone, Debug)]
pub struct Lookahead {
    tallies: [[Tally; RANKS]; DISTANCES],
    steps: usize,
    /// For each layer, the distance of its last guess in this step.
    distances: Vec<Option<usize>>,
    /// Those for the layers that have yet to route.
    guesses: Vec<Guess>,
    /// The share of the unread experts that the last layer with any has chosen.
    chosen_share: f32,
}

impl Lookahead {
    pub fn new(layers: usize) -> Self {
        Self {
            tallies: [[Tally::NEW; RANKS]; DISTANCES],
            steps: 0,
            distances: vec![None; layers],
            guesses: Vec::new(),
            chosen_share: 0.0,
        }
    }

    pub fn begin_step(&mut self) {
        self.steps += 1;
        self.distances.fill(None);
        self.guesses.clear();
        self.chosen_share = 0.0;
    }

    /// Learns from a layer's routing, before the cache records it.
    pub fn observe(&mut self, cache: &ExpertCache, layer: usize, choices: &[Choice]) {
        let experts = cache.layers()[layer].experts.clone();
        let mut is_chosen = vec![false; experts.len()];
        choices.iter().for_each(|choice| is_chosen[choice.expert as usize] = true);
        for guess in self.guesses.extract_if(.., |guess| guess.layer == layer) {
            self.tallies[distance_class(guess.distance)][guess.rank].observe(is_chosen[guess.expert - experts.start]);
        }
        let absent = || experts.clone().zip(&is_chosen).filter(|&(it, _)| cache.expert_table().places[it].is_none());
        let chosen = absent().filter(|&(_, &is_chosen)| is_chosen).count();
        if let count @ 1.. = absent().count() {
            self.chosen_share = chosen as f32 / count as f32;
        }
    }

    /// The layers to guess from the input of layer `from`, of those that `can_guess`. Only the next is guessed unless the
    /// disk `wants_work`.
    pub fn layers_to_guess(
        &self,
        cache: &ExpertCache,
        from: usize,
        wants_work: bool,
        can_guess: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let is_due = |&layer: &usize| {
            let distance = layer - from;
            let pays = self.tallies[distance_class(distance)][0].chance >= LEAST_CHANCE;
            let is_fresher = self.distances[layer].is_none_or(|last| distance == 1 || distance * NEARER <= last);
            let has_absent = || cache.expert_table().places[cache.layers()[layer].experts.clone()].contains(&None);
            (pays || self.steps.is_multiple_of(PROBE_STEPS)) && is_fresher && can_guess(layer) && has_absent()
        };
        let reach = if wants_work { usize::MAX } else { 1 };
        (from + 1..self.distances.len()).take(reach).filter(is_due).take(GUESSED_AT_ONCE).collect()
    }

    /// Takes the choices that a layer would make of the input of layer `from`.
    pub fn guess(&mut self, cache: &mut ExpertCache, from: usize, layer: usize, choices: &[Choice]) {
        let (first, used) = (cache.layers()[layer].experts.start, cache.layers()[layer].used);
        let distance = layer - from;
        self.distances[layer] = Some(distance);
        for (slot, choice) in choices.iter().enumerate() {
            let expert = first + choice.expert as usize;
            cache.expect(expert);
            if cache.is_unread(expert) {
                self.guesses.push(Guess { expert, layer, distance, rank: slot % used * RANKS / used });
            }
        }
    }

    /// The unread expert that is likeliest to be chosen, if it is worth reading. A layer's last guess alone counts.
    pub fn next_read(&self, cache: &ExpertCache) -> Option<GuessedRead> {
        let chance = |guess: &Guess| self.tallies[distance_class(guess.distance)][guess.rank].chance;
        let is_open =
            |guess: &&Guess| self.distances[guess.layer] == Some(guess.distance) && cache.is_unread(guess.expert);
        let worthwhile = self.guesses.iter().filter(|guess| chance(guess) >= LEAST_CHANCE).filter(is_open);
        worthwhile
            .min_by(|a, b| chance(b).total_cmp(&chance(a)))
            .map(|guess| GuessedRead::new(guess.expert, chance(guess)))
    }

    /// For a step that is too large to guess at: the unread experts of the layer after `from`, the most used first, if
    /// the step chooses most experts anyway.
    pub fn whole_next_layer(&self, cache: &ExpertCache, from: usize) -> Vec<GuessedRead> {
        let next = cache.layers().get(from + 1).filter(|_| self.chosen_share >= LEAST_CHANCE);
        let mut unread: Vec<usize> =
            next.into_iter().flat_map(|layer| layer.experts.clone()).filter(|&it| cache.is_unread(it)).collect();
        unread.sort_by_key(|&expert| cache.best_first_key(expert));
        unread.into_iter().map(|expert| GuessedRead::new(expert, self.chosen_share)).collect()
    }
}
