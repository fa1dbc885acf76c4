//! Decides how many drafts to make and to check, from the times that steps took and from how drafts have fared.

use std::collections::BTreeMap;

/// A time holds for a few steps at first, and twice as long each time that the next of its size is alike within a factor.
const FRESH: [f64; 2] = [8.0, 256.0];
const ALIKE: f64 = 1.3;
/// Where a prompt has shown that a token adds less than this share to a step, a guess too many costs little and one too
/// few costs much. So all sizes are tried at once, times age more slowly, and a new one gets the benefit of the doubt.
const CHEAP: f64 = 0.05;
const CHEAP_AGEING: f64 = 0.25;
const NOISE: f64 = 1.2;
/// Until a larger step has been timed, one more token is hoped to add what it did to a prompt, within these shares of a
/// step. The upper one lets likely guesses be tried even after a prompt that was held up.
const HOPED_SLOPE: [f64; 2] = [0.03, 0.35];
/// Drafts must promise this much more than a plain step.
const MARGIN: f64 = 1.04;
/// The share of time that goes to drafts which seem not to pay, in case that has changed.
const PROBING: f64 = 0.01;
/// So many rounds of drafting are made whatever they take.
const FIRST_ROUNDS: usize = 4;

/// Noise only ever adds time, so an estimate falls at once and rises slowly.
fn settle(known: f64, seconds: f64) -> f64 {
    seconds.min(known + (seconds.min(2.0 * known) - known) / 4.0)
}

/// What steps of one size take.
#[derive(Clone, Copy)]
struct Time {
    seconds: f64,
    /// The step that it was taken in, and for how many it holds.
    taken: f64,
    life: f64,
}

/// A step, before any drafts join it.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    /// The sequences that decode, and the tokens of all.
    pub sequences: usize,
    pub tokens: usize,
    /// The most drafts that it can take.
    pub room: usize,
    pub has_prompt: bool,
}

/// One sequence's guesses: the rate of acceptance of each so far, and how many more the draft model could make.
pub(super) struct Outlook {
    pub rates: Vec<f64>,
    pub more: usize,
    pub rate_of_more: f64,
}

/// What the policy wants of the draft model.
pub(super) struct Wish {
    /// How many more guesses for each sequence.
    pub guesses: usize,
    /// How many times as fast the best count promises to be as none. It is `None` until steps and rounds have been timed.
    pub speedup: Option<f64>,
}

#[derive(Default)]
pub(super) struct DraftLengthPolicy {
    /// By the tokens of a step.
    times: BTreeMap<usize, Time>,
    now: f64,
    /// The size of a step that was slower than the times allow, until one as large is not.
    doubted: Option<usize>,
    /// The tokens and the seconds of the last step that read a prompt.
    prompt: (usize, f64),
    rounds: usize,
    /// The seconds of a round of drafting, by the guesses that it adds to a chain. Some draft models make one guess a
    /// round, and others as many as are wanted.
    round_seconds: BTreeMap<usize, f64>,
    credit: f64,
}

impl DraftLengthPolicy {
    pub fn stepped(&mut self, tokens: usize, seconds: f64) {
        let now = self.now + if self.tokens_are_cheap() { CHEAP_AGEING } else { 1.0 };
        let alike = |a: f64, b: f64| a.max(b) < ALIKE * a.min(b);
        let is_slow = self.times.range(tokens..).next().is_some_and(|(_, time)| seconds > ALIKE * time.seconds);
        if is_slow && self.doubted.is_some() {
            // The context, the layout or the machine's load has changed, and so have all other times.
            self.times.clear();
            self.doubted = None;
        } else {
            self.doubted = if is_slow { Some(tokens) } else { self.doubted.filter(|&size| size > tokens) };
        }
        let new = Time { seconds, taken: now, life: FRESH[0] };
        let time = match self.times.get(&tokens).copied() {
            Some(known) if alike(known.seconds, seconds) => {
                Time { seconds: settle(known.seconds, seconds), life: FRESH[1].min(2.0 * known.life), ..new }
            }
            Some(known) => Time { seconds: seconds.min(known.seconds), ..new },
            None => new,
        };
        self.times.insert(tokens, time);
        (self.now, self.credit) = (now, self.credit + PROBING * time.seconds);
    }

    pub fn prompted(&mut self, tokens: usize, seconds: f64) {
        self.prompt = (tokens, seconds);
        // Smaller steps that took longer are of other times.
        self.times.retain(|&size, time| size > tokens || time.seconds < ALIKE * seconds);
    }

    /// What a token of the last prompt added to a step of this size and time.
    fn prompt_slope(&self, size: usize, seconds: f64) -> Option<f64> {
        (self.prompt.0 > size).then(|| (self.prompt.1 - seconds) / (self.prompt.0 - size) as f64)
    }

    fn tokens_are_cheap(&self) -> bool {
        let Some((&size, time)) = self.times.first_key_value() else { return false };
        self.prompt_slope(size, time.seconds).is_some_and(|slope| slope < CHEAP * time.seconds)
    }

    /// Notes a round of drafting that has added so many guesses to a chain. Returns what such a round usually takes.
    pub fn drafted(&mut self, guesses: usize, seconds: f64) -> f64 {
        self.credit = 0.0;
        if guesses == 0 {
            return 0.0;
        }
        self.rounds += 1;
        let known = self.round_seconds.entry(guesses).or_insert(seconds);
        *known = settle(*known, seconds);
        *known
    }

    fn drafting_seconds(&self, guesses: usize) -> f64 {
        let in_rounds_of = |(&each, seconds): (&usize, &f64)| guesses.div_ceil(each) as f64 * seconds;
        self.round_seconds.iter().map(in_rounds_of).fold(f64::INFINITY, f64::min)
    }

    /// What to add to the guesses on which this step has `spent` so many seconds.
    pub fn wish(&self, batch: Batch, outlooks: &[Outlook], spent: f64) -> Wish {
        let most = outlooks.iter().map(|outlook| outlook.more).max().unwrap_or(0);
        // Rounds that only test ask for one guess and for all by turns, since all may take little longer.
        let tested = if self.rounds.is_multiple_of(2) { 1 } else { most };
        if self.rounds < FIRST_ROUNDS {
            return Wish { guesses: tested, speedup: None };
        }
        let costs = self.costs(batch);
        let rate = |more: usize| best(batch, &costs, outlooks, more, spent + self.drafting_seconds(more)).1;
        let without = rate(0);
        let better = |best: (usize, f64), next: (usize, f64)| if next.1 > best.1 { next } else { best };
        let (guesses, with) = (1..=most).map(|more| (more, rate(more))).fold((0, without), better);
        let has_credit = self.round_seconds.range(..=tested).all(|(_, &seconds)| self.credit >= seconds);
        let guesses = if guesses == 0 && spent == 0.0 && has_credit { tested } else { guesses };
        Wish { guesses, speedup: (without > 0.0).then(|| with / without) }
    }

    /// How many of each sequence's guesses to check.
    pub fn lengths(&self, batch: Batch, outlooks: &[Outlook], spent: f64) -> Vec<usize> {
        let mut lengths = vec![0; outlooks.len()];
        best(batch, &self.costs(batch), outlooks, 0, spent).0.into_iter().for_each(|owner| lengths[owner] += 1);
        lengths
    }

    /// The seconds of a step, for each count of drafts. It is empty if the first is unknown, and ends a little past what
    /// has been timed.
    fn costs(&self, Batch { sequences, tokens, room, has_prompt }: Batch) -> Vec<f64> {
        if has_prompt {
            // A draft costs no more than one of the prompt's own tokens.
            let (timed, seconds) = self.prompt;
            let sizes = (tokens..=tokens + room).filter(|_| timed > 0);
            return sizes.map(|size| size as f64 * seconds / timed as f64).collect();
        }
        let is_cheap = self.tokens_are_cheap();
        let fresh = self.times.iter().filter(|(_, time)| time.taken + time.life > self.now);
        let (mut known, is_new): (Vec<(usize, f64)>, Vec<bool>) =
            fresh.map(|(&size, time)| ((size, time.seconds), time.life == FRESH[0])).unzip();
        // A larger step takes no less, and at most as much more as it is larger.
        (1..known.len()).rev().for_each(|at| known[at - 1].1 = known[at - 1].1.min(known[at].1));
        for at in 1..known.len() {
            known[at].1 = known[at].1.min(known[at - 1].1 * known[at].0 as f64 / known[at - 1].0 as f64);
            if is_cheap && is_new[at] && known[at].1 < NOISE * known[at - 1].1 {
                known[at].1 = known[at - 1].1;
            }
        }
        let last = known.last().map_or(0, |&(size, _)| size);
        if !known.iter().any(|&(size, _)| (sequences - sequences / 4..=sequences).contains(&size)) {
            return Vec::new();
        }
        let cost = |size: usize| {
            let above = known.partition_point(|&(known, _)| known <= size);
            let slope = |at: usize| (known[at].1 - known[at - 1].1) / (known[at].0 - known[at - 1].0) as f64;
            let (below, seconds) = known[above - 1];
            let seen = self.prompt_slope(below, seconds).unwrap_or(0.0);
            let hoped = seen.clamp(HOPED_SLOPE[0] * seconds, HOPED_SLOPE[1] * seconds).min(seconds / below as f64);
            let beyond =
                || if above > 1 { hoped.max((seconds - known[0].1) / (below - known[0].0) as f64) } else { hoped };
            seconds + (size - below) as f64 * if above < known.len() { slope(above) } else { beyond() }
        };
        (tokens..=(tokens + room).min(tokens.max(2 * last + 2).max(if is_cheap { self.prompt.0 } else { 0 })))
            .map(cost)
            .collect()
    }
}

/// The owners of the guesses that are best checked, if each sequence had up to `more`, and the tokens a second that this
/// promises after so many seconds have been `spent` on drafting.
fn best(batch: Batch, costs: &[f64], outlooks: &[Outlook], more: usize, spent: f64) -> (Vec<usize>, f64) {
    let mut chances = Vec::new();
    for (owner, outlook) in outlooks.iter().enumerate() {
        let unmade = std::iter::repeat_n(outlook.rate_of_more, more.min(outlook.more));
        let mut chance = 1.0;
        for rate in outlook.rates.iter().copied().chain(unmade) {
            chance *= rate;
            chances.push((chance, owner));
        }
    }
    chances.sort_by(|a, b| b.0.total_cmp(&a.0));
    let rate = |count: usize, gain: f64| {
        costs.get(count).map_or(0.0, |seconds| (batch.sequences as f64 + gain) / (seconds + spent))
    };
    let mut best = (0, rate(0, 0.0));
    let mut gain = 0.0;
    for (count, (chance, _)) in (1..=batch.room).zip(&chances) {
        gain += chance;
        let promised = rate(count, gain) / MARGIN;
        best = if promised > best.1 { (count, promised) } else { best };
    }
    (chances[..best.0].iter().map(|&(_, owner)| owner).collect(), best.1)
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::super::acceptance::{Acceptance, PRIORS};
    use super::*;

    const ALONE: Batch = Batch { sequences: 1, tokens: 1, room: 15, has_prompt: false };

    fn made(rate: f64, guesses: usize) -> Outlook {
        Outlook { rates: vec![rate; guesses], more: 0, rate_of_more: 0.0 }
    }

    /// How a draft model makes several guesses.
    #[derive(Clone, Copy, Debug)]
    enum Pace {
        OneARound,
        /// As many as are wanted, of which each after the first takes half as long.
        Chained,
        /// As many as are wanted, in the time of one.
        Block,
    }

    /// A step takes 1 s and `slope` for each further token, and a round of one guess `round`.
    #[derive(Clone, Copy, Debug)]
    struct World {
        slope: f64,
        round: f64,
        acceptance: f64,
        pace: Pace,
    }

    impl World {
        fn drafting(self, guesses: usize) -> f64 {
            let first = guesses.min(1) as f64;
            let share = match self.pace {
                Pace::OneARound => 1.0,
                Pace::Chained => 0.5,
                Pace::Block => 0.0,
            };
            self.round * (first + share * (guesses as f64 - first))
        }

        /// The tokens a second with drafts of a fixed length.
        fn rate(self, length: usize) -> f64 {
            let gain: f64 = (1..=length).map(|count| self.acceptance.powi(count as i32)).sum();
            (1.0 + gain) / (1.0 + self.slope * length as f64 + self.drafting(length))
        }

        /// The same under a policy, with noise in its times.
        fn run(self, policy: &mut DraftLengthPolicy, acceptance: &mut Acceptance, random: &mut Random) -> f64 {
            let (mut tokens, mut seconds) = (0, 0.0);
            policy.prompted(41, 1.0 + 40.0 * self.slope);
            for _ in 0..1500 {
                let (mut guesses, mut spent) = (0, 0.0);
                while guesses < ALONE.room {
                    let outlook = Outlook {
                        more: ALONE.room - guesses,
                        rate_of_more: acceptance.overall(),
                        ..made(acceptance.of(3), guesses)
                    };
                    let wanted = policy.wish(ALONE, &[outlook], spent).guesses;
                    if wanted == 0 {
                        break;
                    }
                    let gained = if matches!(self.pace, Pace::OneARound) { 1 } else { wanted };
                    guesses += gained;
                    seconds += self.drafting(gained);
                    spent += policy.drafted(gained, self.drafting(gained));
                }
                let length = policy.lengths(ALONE, &[made(acceptance.of(3), guesses)], spent)[0];
                let right = (0..guesses).take_while(|_| (random.below(1000) as f64) < 1000.0 * self.acceptance).count();
                (0..guesses.min(right + 1).min(length + 1)).for_each(|index| acceptance.judged(3, index < right));
                let step = 1.0 + self.slope * length as f64;
                policy.stepped(1 + length, step * [1.0, 1.02, 1.05, 3.0][random.below(31) / 10]);
                acceptance.age();
                tokens += 1 + right.min(length);
                seconds += step;
            }
            tokens as f64 / seconds
        }
    }

    #[test]
    fn it_comes_near_the_best_fixed_length_and_is_never_much_slower_than_none() {
        let mut random = Random(1);
        for _ in 0..40 {
            let pace = [Pace::OneARound, Pace::Chained, Pace::Block][random.below(3)];
            let round = [1e-6, 0.02, 0.1, 0.7][random.below(4)];
            let mut policy = DraftLengthPolicy::default();
            let mut rates = Acceptance::new(PRIORS);
            // One policy lives through changes of the text and of the costs.
            for _ in 0..3 {
                let slope = [0.0, 0.02, 0.1, 0.4, 1.0][random.below(5)];
                let acceptance = [0.0, 0.2, 0.6, 0.75, 0.9, 1.0][random.below(6)];
                let world = World { slope, round, acceptance, pace };
                let best = (0..=ALONE.room).map(|length| world.rate(length)).fold(0.0, f64::max);
                let found = world.run(&mut policy, &mut rates, &mut random);
                assert!(found > 0.93 && found > 0.8 * best, "{found} against {best} in {world:?}");
            }
        }
    }

    #[test]
    fn guesses_that_are_never_right_cost_under_three_percent() {
        for pace in [Pace::OneARound, Pace::Chained, Pace::Block] {
            for (slope, round) in [(0.02, 0.02), (0.1, 0.1), (0.4, 0.1), (0.4, 0.7)] {
                let world = World { slope, round, acceptance: 0.0, pace };
                let found = world.run(&mut DraftLengthPolicy::default(), &mut Acceptance::new(PRIORS), &mut Random(1));
                assert!(found > 0.97, "{found} in {world:?}");
            }
        }
    }

    #[test]
    fn a_prompt_tells_what_the_first_drafts_will_cost() {
        let checked = |prompt_seconds, rate| {
            let mut policy = DraftLengthPolicy::default();
            policy.prompted(41, prompt_seconds);
            policy.stepped(1, 1.0);
            policy.lengths(ALONE, &[made(rate, 15)], 0.0)[0]
        };
        assert!(
            checked(1.5, 0.25) > 0 && checked(13.0, 0.25) == 0,
            "a doubtful guess pays only where tokens are cheap"
        );
        assert!(checked(1.5, 0.9) > 10 && checked(1000.0, 0.9) > 0);
    }

    #[test]
    fn drafts_beside_a_long_prompt_are_cheap() {
        let mut policy = DraftLengthPolicy::default();
        policy.prompted(512, 1.0);
        let checked = |tokens| policy.lengths(Batch { tokens, has_prompt: true, ..ALONE }, &[made(0.3, 15)], 0.0)[0];
        assert_eq!([checked(512), checked(2)], [4, 0]);
    }

    #[test]
    fn one_slow_step_does_not_rule_out_its_size() {
        let mut policy = DraftLengthPolicy::default();
        policy.prompted(43, 5.9);
        [(1, 4.0), (6, 4.6), (5, 4.0), (5, 4.0)].into_iter().for_each(|(size, seconds)| policy.stepped(size, seconds));
        let checked = |policy: &DraftLengthPolicy| policy.lengths(ALONE, &[made(0.9, 5)], 0.0)[0];
        assert_eq!(checked(&policy), 5);
        policy.stepped(6, 4.6);
        assert_eq!(checked(&policy), 4);
    }

    #[test]
    fn a_batch_checks_its_likeliest_guesses_within_its_room() {
        let mut policy = DraftLengthPolicy::default();
        [3, 12].into_iter().for_each(|tokens| policy.stepped(tokens, 1.0));
        let outlooks = [0.1, 0.9, 0.4].map(|rate| made(rate, 4));
        let batch = |sequences| Batch { sequences, tokens: sequences, room: 5, has_prompt: false };
        assert_eq!(policy.lengths(batch(3), &outlooks, 0.0), [0, 4, 1]);
        assert_eq!(policy.lengths(batch(2), &outlooks[..2], 0.0), [0, 0], "not timed");
    }
}
