//! Runs requests with drafters and without, and compares the answers.

use outcore::{Draft, Engine, Generation, Model, Options, Request, Sampling};

use crate::fixtures::*;

/// With this many drafts in each step, whatever they cost.
pub fn drafting(draft: Draft, drafts: usize, device: Options) -> Options {
    Options { draft, draft_min: drafts, draft_max: drafts, parallel: 3, ..device }
}

pub fn with_model(name: &str, drafts: usize, device: Options) -> Options {
    Options { draft_model: Some(tiny(name)), ..drafting(Draft::Auto, drafts, device) }
}

/// A greedy one, and a sampled one with penalties. The end of each prompt has come before.
pub fn requests(tokens: usize) -> [Request; 2] {
    let prompt = |seed, length| [seeded(seed, length), seeded(seed, 9)].concat();
    let sampling = Sampling { temperature: 0.5, seed: 7, repeat_penalty: 1.1, ..Sampling::default() };
    [greedy(&prompt(1, 101), tokens), Request { sampling, top_logprobs: 2, ..greedy(&prompt(2, 20), tokens) }]
}

pub fn outcome(answer: &Generation) -> impl PartialEq + std::fmt::Debug + use<> {
    (answer.tokens.clone(), answer.text.clone(), answer.logits_digest.clone(), answer.top_logprobs.clone())
}

/// Answers two requests side by side, and then a second turn of each on a new sequence, from the cache.
pub fn two_turns(engine: &mut Engine, tokens: usize) -> Vec<Generation> {
    let ids = requests(tokens).map(|request| {
        let id = engine.sequence().unwrap();
        engine.submit(id, request).unwrap();
        id
    });
    let mut answers = run_all(engine, &ids);
    for (id, request) in ids.into_iter().zip(requests(tokens / 3)) {
        let prompt = [engine.tokens(id).unwrap(), &[5, 6]].concat();
        engine.release(id);
        answers.push(answer(engine, Request { prompt, ..request }));
    }
    assert_eq!(engine.take_notices(), []);
    answers
}

/// Returns the share of drafts that were accepted with each of the options.
pub fn check<const COUNT: usize>(model: &Model, tokens: usize, options: [Options; COUNT]) -> [f64; COUNT] {
    let plain = Options { adapters: options[0].adapters.clone(), ..drafting(Draft::Off, 0, cpu()) };
    let expected = two_turns(&mut load(model, &plain), tokens);
    assert!(expected.iter().all(|it| (it.speculation.drafted, it.speculation.passes + 1) == (0, it.tokens.len())));
    options.map(|options| {
        let (found, mut counts) = (two_turns(&mut load(model, &options), tokens), [0; 2]);
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(outcome(found), outcome(expected), "{} with {:?}", options.draft, options.draft_model);
            assert_eq!(1 + found.speculation.passes + found.speculation.accepted, found.tokens.len());
            assert_eq!(found.speculation.computed, found.speculation.passes + found.speculation.drafted);
            assert!(found.cached_tokens + 32 > expected.cached_tokens);
            counts = [counts[0] + found.speculation.accepted, counts[1] + found.speculation.drafted];
        }
        assert!(counts[1] > 0, "{} made no drafts", options.draft);
        counts[0] as f64 / counts[1] as f64
    })
}
