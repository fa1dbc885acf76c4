//! The scheduler against a plain reference, which hands out one token at a time, and in a simulated engine.

use std::collections::{BTreeSet, HashSet};

use outcore_ops::Random;

use super::*;

fn plain(phase: Phase, arrival: u64, pending: usize) -> Candidate<'static> {
    Candidate {
        phase,
        is_restoring: false,
        arrival,
        length: pending,
        computed: 0,
        first_unscored: None,
        keys: &[],
        checkpoints: None,
    }
}

fn tokens(action: Action) -> usize {
    if let Action::Compute(tokens) = action { tokens } else { 0 }
}

fn shares(candidates: &[Candidate], max_tokens: usize) -> Vec<usize> {
    schedule(candidates, StepLimits { tokens: max_tokens, outputs: 64 }).into_iter().map(tokens).collect()
}

#[test]
fn a_prompt_gets_short_chunks_while_others_decode() {
    let prompt = |pending| plain(Phase::Prefill, 1, pending);
    let answer = |pending| plain(Phase::Decode, 0, pending);
    assert_eq!(shares(&[prompt(9000)], 4096), [4096]);
    assert_eq!(shares(&[prompt(9000), answer(1), answer(1)], 4096), [512, 1, 1]);
    assert_eq!(shares(&[prompt(5000), plain(Phase::Prefill, 0, 9000), prompt(40)], 4096), [2008, 2048, 40]);
    assert_eq!(shares(&[prompt(9000), answer(1)], 2), [1, 1]);
    assert_eq!(shares(&[prompt(9000), answer(7)], 4096), [512, 7]);
    assert_eq!(shares(&[answer(3000), answer(1)], 4096), [512, 1]);
}

#[test]
fn scored_prompts_share_the_rows_of_logits_and_nobody_waits_for_them() {
    let keys = [Key::root(b"")];
    let prompt = Candidate { keys: &keys, ..plain(Phase::Prefill, 1, 900) };
    let scored = Candidate { first_unscored: Some(0), ..prompt };
    assert_eq!(shares(&[scored], 4096), [64]);
    assert_eq!(shares(&[scored, scored], 4096), [32, 32]);
    assert_eq!(shares(&[scored, prompt], 4096), [63, 900]);
    assert_eq!(shares(&[scored, plain(Phase::Decode, 0, 1)], 4096), [32, 1]);
    assert_eq!(shares(&[scored, plain(Phase::Decode, 0, 1)], 64), [8, 1]);
    assert_eq!(shares(&[Candidate { first_unscored: Some(500), ..prompt }], 4096), [564]);
}

/// The rules as the docs give them, for candidates that share nothing.
fn reference(candidates: &[Candidate], max_tokens: usize) -> Vec<usize> {
    let of = |phase| (0..candidates.len()).filter(move |&index| candidates[index].phase == phase);
    let eighth = max_tokens.div_ceil(8);
    let decoders = of(Phase::Decode).count();
    let mut left: Vec<usize> = candidates.iter().map(|it| if it.is_restoring { 0 } else { it.length }).collect();
    of(Phase::Decode).filter(|_| decoders > 1).for_each(|index| left[index] = left[index].min(eighth));
    let oldest = of(Phase::Prefill).filter(|&index| left[index] > 0).min_by_key(|&index| candidates[index].arrival);

    let mut given = vec![0; candidates.len()];
    let mut give_one = |among: Vec<usize>| {
        let chosen = among.into_iter().filter(|&index| left[index] > 0).min_by_key(|&index| left[index]);
        chosen.inspect(|&index| left[index] -= 1).inspect(|&index| given[index] += 1).is_some()
    };
    let decoded = (0..max_tokens).filter(|_| give_one(of(Phase::Decode).collect())).count();
    let room = if decoders == 0 { max_tokens } else { eighth.min(max_tokens - decoded) };
    let to_oldest = (0..room / 2).filter(|_| give_one(Vec::from_iter(oldest))).count();
    (to_oldest..room).for_each(|_| _ = give_one(of(Phase::Prefill).collect()));
    given
}

#[test]
fn it_shares_a_step_as_the_reference_does() {
    let mut random = Random(1);
    for _ in 0..3000 {
        let candidate = |_| {
            let phase = [Phase::Prefill, Phase::Decode][random.below(2)];
            let pending = [1, 1 + random.below(5), 1 + random.below(90)][random.below(3)];
            Candidate { is_restoring: random.below(8) == 0, ..plain(phase, random.bits(), pending) }
        };
        let candidates: Vec<Candidate> = (0..7).map(candidate).collect();
        let candidates = &candidates[..random.below(8)];
        let max_tokens = 1 + random.below(100);
        assert_eq!(shares(candidates, max_tokens), reference(candidates, max_tokens), "{candidates:?} in {max_tokens}");
    }
}

/// A request, as an engine would keep it.
struct Simulated {
    arrival: u64,
    keys: Vec<Key>,
    length: usize,
    computed: usize,
    /// The tokens that it has yet to draw, and whether it has drawn one.
    undrawn: usize,
    decodes: bool,
    wanted: BTreeSet<usize>,
    is_awaiting_leader: bool,
}

/// An engine with no model. Its cache keeps every page, or for a model with a state, every checkpoint.
struct Simulation {
    has_state: bool,
    requests: Vec<Simulated>,
    cached: HashSet<Key>,
}

impl Simulation {
    /// Prompts are made of few kinds of pages, so that many start alike. Each ends in a page that is not full.
    fn submit(&mut self, random: &mut Random, arrival: u64) {
        let mut key = Key::root(b"");
        let mut next_page = |page: usize| {
            key = key.child(&[u32::from(page > 1 && random.below(4) == 0)]);
            key
        };
        let keys: Vec<Key> = (0..12).map(&mut next_page).collect();
        let keys = keys[..random.below(13)].to_vec();
        let length = keys.len() * PAGE + 2 + random.below(PAGE - 2);
        let undrawn = 1 + random.below(6);
        self.requests.push(Simulated {
            arrival,
            keys,
            length,
            computed: 0,
            undrawn,
            decodes: false,
            wanted: BTreeSet::new(),
            is_awaiting_leader: false,
        });
    }

    fn step(&mut self, max_tokens: usize) {
        for request in &mut self.requests {
            let cached = request.keys.iter().rposition(|key| self.cached.contains(key));
            request.computed = request.computed.max(cached.map_or(0, |page| (page + 1) * PAGE));
        }
        let candidate = |it: &'_ Simulated| CheckpointPlan {
            next: it.wanted.range(it.computed + 1..).next().copied(),
            earliest: it.computed + 1,
            is_awaiting_leader: it.is_awaiting_leader,
        };
        let candidates: Vec<Candidate> = (self.requests.iter())
            .map(|it| Candidate {
                phase: if it.decodes { Phase::Decode } else { Phase::Prefill },
                is_restoring: false,
                arrival: it.arrival,
                length: it.length,
                computed: it.computed,
                first_unscored: None,
                keys: &it.keys,
                checkpoints: self.has_state.then(|| candidate(it)),
            })
            .collect();
        let actions = schedule(&candidates, StepLimits { tokens: max_tokens, outputs: max_tokens });
        check_invariants(&candidates, &actions, max_tokens);

        for action in &actions {
            if let Action::Follow { leader, position } = *action {
                self.requests[leader].wanted.insert(position);
            }
        }
        for (request, action) in self.requests.iter_mut().zip(actions) {
            request.is_awaiting_leader = matches!(action, Action::Follow { .. });
            request.computed += tokens(action);
            let full = &request.keys[..request.keys.len().min(request.computed / PAGE)];
            if !self.has_state {
                self.cached.extend(full);
            } else if request.wanted.contains(&request.computed) {
                self.cached.extend(full.last());
            }
            if request.computed == request.length {
                request.length += 1;
                request.undrawn -= 1;
                request.decodes = true;
            }
        }
        self.requests.retain(|request| request.undrawn > 0);
    }
}

fn check_invariants(candidates: &[Candidate], actions: &[Action], max_tokens: usize) {
    let all = || candidates.iter().zip(actions.iter().copied());
    let sum = |phase| all().filter(|(it, _)| it.phase == phase).map(|(_, action)| tokens(action)).sum::<usize>();
    let decoders = candidates.iter().filter(|it| it.phase == Phase::Decode).count();
    assert!(sum(Phase::Prefill) + sum(Phase::Decode) <= max_tokens);
    assert_eq!(sum(Phase::Decode), decoders.min(max_tokens), "decoding comes first");
    assert!(decoders == 0 || sum(Phase::Prefill) <= max_tokens.div_ceil(8), "a prompt holds up answers");
    let moves_on = |action| matches!(action, Action::Compute(_) | Action::RetryPrefixLookup);
    assert!(candidates.is_empty() || actions.iter().copied().any(moves_on), "all wait for each other");

    let mut started = HashSet::new();
    for (candidate, action) in all() {
        let end = candidate.computed + tokens(action);
        assert!(end <= candidate.length && action != Action::Compute(0));
        assert!(candidate.checkpoints.and_then(|plan| plan.next).is_none_or(|next| end <= next), "past a checkpoint");
        if let Action::Follow { leader, position } = action {
            assert!(
                candidates[leader].computed + tokens(actions[leader]) <= position,
                "a leader runs past the parting"
            );
            assert_eq!(candidate.keys[..position / PAGE], candidates[leader].keys[..position / PAGE]);
        } else if tokens(action) > 0 && candidate.checkpoints.is_none() {
            let page = candidate.keys.get(candidate.computed / PAGE);
            assert!(page.is_none_or(|key| started.insert(key)), "two prompts compute one page");
        }
    }
}

#[test]
fn every_request_finishes_and_the_invariants_hold_in_each_step() {
    let mut random = Random(1);
    for case in 0..300 {
        let mut simulation = Simulation { has_state: case % 2 == 1, requests: Vec::new(), cached: HashSet::new() };
        let max_tokens = 1 + (random.below(20) << random.below(5));
        for arrival in 0..40 {
            if random.below(4) == 0 {
                simulation.submit(&mut random, arrival);
            } else if random.below(20) == 0 && !simulation.requests.is_empty() {
                simulation.requests.remove(random.below(simulation.requests.len()));
            }
            simulation.step(max_tokens);
        }
        // A step computes a token, or comes just before one that does.
        let tokens: usize = simulation.requests.iter().map(|it| it.length - it.computed + it.undrawn).sum();
        (0..2 * tokens).for_each(|_| simulation.step(max_tokens));
        assert!(simulation.requests.is_empty());
    }
}
