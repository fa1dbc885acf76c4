//! Decides how many drafts to make and to check, from the times that steps took and from how drafts have fared.

use std::collections::BTreeMap;

/// Drafters sort their guesses into so many kinds, from the least likely up. Each starts with a rate of acceptance.
pub(super) const KINDS: usize = PRIORS.len();
pub(super) const PRIORS: [f64; 7] = [0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9];
/// A copy of the model is right far more often than another guesser that is as sure.
pub(super) const PRIORS_OF_A_COPY: [f64; KINDS] = [0.2, 0.55, 0.7, 0.8, 0.88, 0.93, 0.98];
/// A prior counts as so many guesses, and a rate follows those of about the last so many steps.
const PRIOR_WEIGHT: f64 = 4.0;
const MEMORY: f64 = 48.0;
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
const PROBING: f64 = 0.015;
/// So many rounds of drafting are made whatever they take.
const FIRST_ROUNDS: usize = 3;

#[derive(Clone, Copy)]
struct Rate {
    value: f64,
    weight: f64,
}

impl Rate {
    fn add(&mut self, accepted: bool) {
        self.weight = MEMORY.min(self.weight + 1.0);
        self.value += (f64::from(u8::from(accepted)) - self.value) / self.weight;
    }
}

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

/// A step that decodes, before any drafts join it.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub sequences: usize,
    pub tokens: usize,
    /// The most drafts that it can take.
    pub room: usize,
}

/// The kinds of one sequence's guesses so far, and how many it may have.
pub(super) struct Outlook {
    pub kinds: Vec<usize>,
    pub most: usize,
}

pub(super) struct DraftLengthPolicy {
    /// By the tokens of a step.
    times: BTreeMap<usize, Time>,
    now: f64,
    /// The size of a step that was slower than the times allow, until one as large is not.
    doubted: Option<usize>,
    /// The tokens and the seconds of the last step that read a prompt.
    prompt: (usize, f64),
    kinds: [Rate; KINDS],
    overall: Rate,
    rounds: usize,
    round_seconds: f64,
    credit: f64,
    /// Whether accepted drafts go through the next step again.
    replays: bool,
}

impl DraftLengthPolicy {
    pub fn new(replays: bool, priors: [f64; KINDS]) -> Self {
        let rate = |value| Rate { value, weight: PRIOR_WEIGHT };
        let (times, now, doubted, prompt, rounds, credit) = Default::default();
        let (kinds, overall) = (priors.map(rate), rate(priors[KINDS - 2]));
        Self { times, now, doubted, prompt, kinds, overall, rounds, round_seconds: f64::INFINITY, credit, replays }
    }

    /// For another drafter.
    pub fn anew(&self) -> Self {
        Self::new(self.replays, PRIORS)
    }

    /// For a guess whose forerunners were all right, whether or not a step checked it.
    pub fn judged(&mut self, kind: usize, accepted: bool) {
        self.kinds[kind].add(accepted);
        self.overall.add(accepted);
    }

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
        for rate in self.kinds.iter_mut().chain([&mut self.overall]) {
            rate.weight = PRIOR_WEIGHT.max(rate.weight * (1.0 - 1.0 / MEMORY));
        }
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

    pub fn drafted(&mut self, seconds: f64) {
        (self.rounds, self.round_seconds, self.credit) = (self.rounds + 1, settle(self.round_seconds, seconds), 0.0);
    }

    /// Whether to add a round of guesses to the `rounds` that this step has had.
    pub fn wants_more(&self, batch: Batch, outlooks: &[Outlook], rounds: usize) -> bool {
        if self.rounds < FIRST_ROUNDS || rounds == 0 && self.credit >= self.round_seconds {
            return true;
        }
        let (costs, left) = (self.costs(batch), outlooks.iter().map(|it| it.most - it.kinds.len()).max().unwrap_or(0));
        let rate = |more: usize| self.best(batch, &costs, outlooks, more, rounds + more).1;
        let now = rate(0);
        (1..=left).any(|more| rate(more) > now)
    }

    /// How many of each sequence's guesses to check.
    pub fn lengths(&self, batch: Batch, outlooks: &[Outlook], rounds: usize) -> Vec<usize> {
        let mut lengths = vec![0; outlooks.len()];
        self.best(batch, &self.costs(batch), outlooks, 0, rounds).0.into_iter().for_each(|owner| lengths[owner] += 1);
        lengths
    }

    /// The seconds of a step, for each count of tokens beyond one a sequence. It is empty if the first is unknown, and
    /// ends a little past what has been timed.
    fn costs(&self, Batch { sequences, tokens, room }: Batch) -> Vec<f64> {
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
        (sequences..=(tokens + 2 * room).min(tokens.max(2 * last + 2).max(if is_cheap { self.prompt.0 } else { 0 })))
            .map(cost)
            .collect()
    }

    /// The owners of the guesses that are best checked, if each sequence had `more`, and the tokens a second that
    /// this promises after so many `rounds`.
    fn best(&self, batch: Batch, costs: &[f64], outlooks: &[Outlook], more: usize, rounds: usize) -> (Vec<usize>, f64) {
        let mut chances = Vec::new();
        for (owner, Outlook { kinds, most }) in outlooks.iter().enumerate() {
            let rates = kinds.iter().map(|&kind| self.kinds[kind].value);
            let mut chance = 1.0;
            for rate in rates.chain(std::iter::repeat_n(self.overall.value, more)).take(*most) {
                chance *= rate;
                chances.push((chance, owner));
            }
        }
        chances.sort_by(|a, b| b.0.total_cmp(&a.0));
        let spent = if rounds == 0 { 0.0 } else { rounds as f64 * self.round_seconds };
        let rate = |count: usize, gain: f64| {
            let again = if self.replays { gain.round() as usize } else { batch.tokens - batch.sequences };
            costs.get(count + again).map_or(0.0, |seconds| (batch.sequences as f64 + gain) / (seconds + spent))
        };
        let (mut best, mut gain) = ((0, rate(0, 0.0)), 0.0);
        for (count, (chance, _)) in (1..=batch.room).zip(&chances) {
            gain += chance;
            let promised = rate(count, gain) / MARGIN;
            best = if promised > best.1 { (count, promised) } else { best };
        }
        (chances[..best.0].iter().map(|&(_, owner)| owner).collect(), best.1)
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    /// A step takes 1 s and `slope` for each further token, and a round of drafting `round`.
    #[derive(Clone, Copy, Debug)]
    struct World {
        slope: f64,
        round: f64,
        acceptance: f64,
        replays: bool,
    }

    impl World {
        /// The tokens a second with drafts of a fixed length.
        fn rate(self, length: usize) -> f64 {
            let gain: f64 = (1..=length).map(|count| self.acceptance.powi(count as i32)).sum();
            let tokens = length as f64 + if self.replays { gain } else { 0.0 };
            (1.0 + gain) / (1.0 + self.slope * tokens + self.round * length as f64)
        }

        /// The same under a policy, with noise in its times.
        fn run(self, policy: &mut DraftLengthPolicy, random: &mut Random) -> f64 {
            let (mut made, mut seconds, mut again) = (0, 0.0, 0);
            policy.prompted(41, 1.0 + 40.0 * self.slope);
            for _ in 0..1500 {
                let batch = Batch { sequences: 1, tokens: 1 + again, room: 16 };
                let mut outlook = [Outlook { kinds: Vec::new(), most: 16 }];
                while outlook[0].kinds.len() < 16 && policy.wants_more(batch, &outlook, outlook[0].kinds.len()) {
                    outlook[0].kinds.push(3);
                    policy.drafted(self.round);
                }
                let rounds = outlook[0].kinds.len();
                let length = policy.lengths(batch, &outlook, rounds)[0];
                let right = (0..rounds).take_while(|_| (random.below(1000) as f64) < 1000.0 * self.acceptance).count();
                (0..rounds.min(right + 1).min(length + 1)).for_each(|index| policy.judged(3, index < right));
                let step = 1.0 + self.slope * (again + length) as f64;
                policy.stepped(batch.tokens + length, step * [1.0, 1.02, 1.05, 3.0][random.below(31) / 10]);
                again = if self.replays { right.min(length) } else { 0 };
                (made, seconds) = (made + 1 + right.min(length), seconds + step + rounds as f64 * self.round);
            }
            made as f64 / seconds
        }
    }

    #[test]
    fn it_comes_near_the_best_fixed_length_and_is_never_much_slower_than_none() {
        let mut random = Random(1);
        for _ in 0..40 {
            let mut policy = DraftLengthPolicy::new(random.below(2) == 0, PRIORS);
            // One policy lives through changes of the text and of the costs.
            for _ in 0..3 {
                let world = World {
                    slope: [0.0, 0.02, 0.1, 0.4, 1.0][random.below(5)],
                    round: [1e-6, 0.02, 0.1, 0.7][random.below(4)],
                    acceptance: [0.0, 0.2, 0.6, 0.9, 1.0][random.below(5)],
                    replays: policy.replays,
                };
                let best = (0..=16).map(|length| world.rate(length)).fold(0.0, f64::max);
                let found = world.run(&mut policy, &mut random);
                assert!(found > 0.93 && found > 0.8 * best, "{found} against {best} in {world:?}");
            }
        }
    }

    #[test]
    fn a_prompt_tells_what_the_first_drafts_will_cost() {
        let checked = |prompt_seconds, kind| {
            let (mut policy, outlook) =
                (DraftLengthPolicy::new(false, PRIORS), Outlook { kinds: vec![kind; 15], most: 15 });
            policy.prompted(41, prompt_seconds);
            policy.stepped(1, 1.0);
            policy.lengths(Batch { sequences: 1, tokens: 1, room: 15 }, &[outlook], 0)[0]
        };
        assert!(checked(1.5, 1) > 0 && checked(13.0, 1) == 0, "a doubtful guess pays only where tokens are cheap");
        assert!(checked(1.5, KINDS - 1) > 10 && checked(1000.0, KINDS - 1) > 0);
    }

    #[test]
    fn one_slow_step_does_not_rule_out_its_size() {
        let mut policy = DraftLengthPolicy::new(false, PRIORS);
        policy.prompted(43, 5.9);
        [(1, 4.0), (6, 4.6), (5, 4.0), (5, 4.0)].into_iter().for_each(|(size, seconds)| policy.stepped(size, seconds));
        let outlook = [Outlook { kinds: vec![KINDS - 1; 5], most: 5 }];
        let checked =
            |policy: &DraftLengthPolicy| policy.lengths(Batch { sequences: 1, tokens: 1, room: 15 }, &outlook, 0)[0];
        assert_eq!(checked(&policy), 5);
        policy.stepped(6, 4.6);
        assert_eq!(checked(&policy), 4);
    }

    #[test]
    fn a_batch_checks_its_likeliest_guesses_within_its_room() {
        let mut policy = DraftLengthPolicy::new(false, PRIORS);
        [3, 12].into_iter().for_each(|tokens| policy.stepped(tokens, 1.0));
        let outlooks = [0, KINDS - 1, 2].map(|kind| Outlook { kinds: vec![kind; 4], most: 4 });
        assert_eq!(policy.lengths(Batch { sequences: 3, tokens: 3, room: 5 }, &outlooks, 0), [0, 4, 1]);
        assert_eq!(policy.lengths(Batch { sequences: 2, tokens: 2, room: 5 }, &outlooks[..2], 0), [0, 0], "not timed");
    }
}
