//! Reuse, frozen prefixes, forks, fixed pools and budgets.

use std::ops::ControlFlow::Continue;

use outcore::{Engine, Error, Event, Model, Options, PoolFull, PrefixId, Restored, SequenceId, Stop};
use outcore_ops::Random;

use crate::fixtures::*;

fn cohort_engine(pages: usize) -> Engine {
    load(&open(&tiny("llama")), &Options { pages: Some(pages), parallel: 50, context: Some(2048), ..cpu() })
}

/// Ten prefixes on a common one, which is released, and as many of fifty sequences as are admitted.
fn cohort(engine: &mut Engine) -> (Vec<PrefixId>, Vec<Result<SequenceId, Error>>) {
    let first = engine.prefix(None, &seeded(0, 1000)).unwrap();
    let prefixes: Vec<_> = (1..=10).map(|seed| engine.prefix(Some(first), &seeded(seed, 200)).unwrap()).collect();
    engine.release_prefix(first);
    let sequences = (0..50).map(|index| engine.sequence_with(Some(prefixes[index % 10]), Some(512))).collect();
    (prefixes, sequences)
}

#[test]
fn the_cohort_fits_in_1842_pages_before_and_after_a_restore() {
    let mut engine = cohort_engine(1841);
    let mut sequences = cohort(&mut engine).1;
    assert!(matches!(sequences.pop(), Some(Err(Error::PoolFull(PoolFull { needed: 33, free: 32, total: 1841 })))));
    assert!(sequences.iter().all(Result::is_ok) && engine.pages().free == 32);

    let mut engine = cohort_engine(1842);
    let (prefixes, sequences) = cohort(&mut engine);
    let sequences: Vec<SequenceId> = sequences.into_iter().map(Result::unwrap).collect();
    assert_eq!((engine.pages().free, engine.pages().shared), (0, 62 + 10 * 13));
    let fill = |engine: &mut Engine, ids: &[SequenceId], more: usize| {
        for (seed, &id) in (100..).zip(ids) {
            engine.submit(id, greedy(&[engine.tokens(id).unwrap(), &seeded(seed, more)].concat(), 2)).unwrap();
        }
        run_all(engine, ids).into_iter().map(|answer| answer.logits_digest).collect::<Vec<_>>()
    };
    fill(&mut engine, &sequences, 201);
    let mut saved = Vec::new();
    sequences.iter().for_each(|&id| engine.save(id, &mut saved).unwrap());
    prefixes.iter().for_each(|&id| engine.save_prefix(id, &mut saved).unwrap());
    let expected = fill(&mut engine, &sequences, 307);
    assert!(sequences.iter().all(|&id| engine.tokens(id).unwrap().len() == 1712));

    let (mut engine, mut input, mut sequences, mut prefixes) = (cohort_engine(1842), &saved[..], vec![], vec![]);
    while !input.is_empty() {
        match engine.restore(&mut input).unwrap() {
            Restored::Sequence(id) => sequences.push(id),
            Restored::Prefix(id) => prefixes.push(id),
        }
    }
    assert_eq!((sequences.len(), prefixes.len(), engine.pages().free, engine.pages().shared), (50, 10, 0, 192));
    assert_eq!(fill(&mut engine, &sequences, 307), expected);
    sequences.into_iter().for_each(|id| engine.release(id));
    prefixes.into_iter().for_each(|id| engine.release_prefix(id));
    assert_eq!((engine.pages().free, engine.pages().shared), (1842, 0));
}

#[test]
fn refusals_are_distinct_and_change_nothing() {
    let mut engine = load(&open(&tiny("llama")), &Options { pages: Some(8), parallel: 3, ..cpu() });
    let prefix = engine.prefix(None, &seeded(0, 40)).unwrap();
    let (id, plain) = (engine.sequence_with(Some(prefix), Some(20)).unwrap(), engine.sequence().unwrap());
    let first = go_on(&mut engine, id, &[5, 6], 3);
    let (counts, tokens) = (engine.pages(), engine.tokens(id).unwrap().to_vec());
    assert_eq!((first.cached_tokens, counts.free), (40, 2));
    assert!(matches!(engine.submit(id, greedy(&tokens, 16)), Err(Error::PastBudget { needed: 21, budget: 20 })));
    assert!(matches!(engine.submit(id, greedy(&tokens[1..], 1)), Err(Error::LeavesPrefix { prefix: 40 })));
    assert!(matches!(engine.submit(plain, greedy(&seeded(1, 30), 4)), Err(Error::PoolFull(_))));
    assert!(matches!(engine.fork(id), Err(Error::PoolFull(_))));
    assert!(matches!(engine.prefix(Some(prefix), &seeded(1, 30)), Err(Error::PoolFull(_))));
    assert!(matches!(engine.sequence_with(None, Some(usize::MAX)), Err(Error::Option { .. })));
    assert_eq!((engine.pages(), engine.tokens(id).unwrap()), (counts, &tokens[..]));

    let endless = outcore::Request { max_tokens: None, ..greedy(&tokens, 0) };
    let answer = engine.generate(id, endless, &mut |_| Continue(())).unwrap();
    assert_eq!((answer.stop, engine.tokens(id).unwrap().len()), (Stop::ContextFull, 60));
    engine.reset(id, Some(prefix)).unwrap();
    assert_eq!(go_on(&mut engine, id, &[5, 6], 3).logits_digest, first.logits_digest);
}

#[test]
fn a_request_without_a_limit_gets_the_room_that_prefixes_leave() {
    let mut engine = load(&open(&tiny("llama")), &Options { context: Some(96), ..cpu() });
    let prefix = engine.prefix(None, &seeded(0, 20)).unwrap();
    let (id, mut state) = (engine.sequence_with(Some(prefix), None).unwrap(), Vec::new());
    engine.submit(id, outcore::Request { max_tokens: None, ..greedy(&seeded(0, 25), 0) }).unwrap();
    engine.save(id, &mut state).unwrap();
    engine.release(id);
    let Restored::Sequence(id) = engine.restore(&mut &state[..]).unwrap() else { panic!() };
    assert_eq!((run_all(&mut engine, &[id])[0].stop, engine.tokens(id).unwrap().len()), (Stop::ContextFull, 81));
}

#[test]
fn sixty_four_together_have_their_lone_bits_and_compute_a_common_start_once() {
    let model = open(&tiny("qwen3"));
    for device in [cpu(), lavapipe()] {
        let prompt = |index: usize| {
            [seeded(0, 140), seeded(1 + index as u64 % 4, index % 4 * 60), seeded(9, index / 4)].concat()
        };
        let mut engine = load(&model, &Options { parallel: 64, ubatch: Some(256), ..device.clone() });
        let ids: Vec<SequenceId> = (0..64).map(|_| engine.sequence().unwrap()).collect();
        (0..64).for_each(|index| engine.submit(ids[index], greedy(&prompt(index), 6)).unwrap());
        let answers = run_all(&mut engine, &ids);
        assert_eq!(answers.iter().filter(|answer| answer.cached_tokens < 128).count(), 1);
        for index in [0, 7, 33, 62] {
            let lone = answer(&mut load(&model, &device), greedy(&prompt(index), 6));
            assert_eq!((lone.cached_tokens, &lone.logits_digest), (0, &answers[index].logits_digest));
        }
    }
}

#[test]
fn decoding_goes_on_in_every_step_of_anothers_prefill() {
    let mut engine = load(&open(&tiny("llama")), &Options { parallel: 2, ubatch: Some(160), ..cpu() });
    let [talker, reader] = [(); 2].map(|()| engine.sequence().unwrap());
    engine.submit(talker, greedy(&[1], 100)).unwrap();
    engine.submit(reader, greedy(&seeded(0, 400), 1)).unwrap();
    for step in 1..=20 {
        let events = engine.step().unwrap();
        assert!(events.iter().any(|event| matches!(event, (id, Event::Token { .. }) if *id == talker)));
        assert!(events.contains(&(reader, Event::Prefill { done: 20 * step, total: 400 })));
    }
}

/// Whatever is done to sequences and prefixes in a small pool, each answer is that of a cold engine.
#[test]
fn seeded_use_of_a_small_pool_gives_cold_bits_and_leaks_nothing() {
    for name in ["llama", "gpt-oss", "qwen35"] {
        use_a_small_pool(&open(&tiny(name)));
    }
}

fn use_a_small_pool(model: &Model) {
    let (mut answered, mut refused) = (0, 0);
    let state = planned(model, &cpu()).unwrap().plan().state_pages;
    for seed in 0..12 {
        let mut random = Random(seed);
        let pages = Some(14 + random.below(20) + 4 * state);
        let options = Options { pages, parallel: 4, ubatch: Some(24), context: Some(150), ..cpu() };
        let (mut engine, mut ids, mut prefixes) = (load(model, &options), Vec::new(), Vec::new());
        for _ in 0..150 {
            let id: Option<SequenceId> = ids.get(random.below(ids.len().max(1))).copied();
            let prefix: Option<PrefixId> = prefixes.get(random.below(prefixes.len() + 1)).copied();
            let (more, before) = (seeded(random.below(2) as u64, random.below(40)), engine.pages());
            let result = match (random.below(14), id) {
                (0, _) | (_, None) => {
                    engine.sequence_with(prefix, [None, Some(50)][random.below(2)]).map(|it| ids.push(it))
                }
                (1, _) => engine.prefix(prefix, &more).map(|it| prefixes.push(it)),
                (2, Some(id)) => engine.fork(id).map(|it| ids.push(it)),
                (3, Some(id)) => engine.freeze(id).map(|it| prefixes.push(it)),
                (4, Some(id)) => engine.reset(id, prefix),
                (5, Some(id)) => {
                    let mut state = Vec::new();
                    engine.save(id, &mut state).unwrap();
                    engine.release(id);
                    ids.retain(|&other| other != id);
                    let Ok(Restored::Sequence(restored)) = engine.restore(&mut &state[..]) else { continue };
                    ids.push(restored);
                    continue;
                }
                (6, _) => {
                    prefixes.extract_if(.., |it| Some(*it) == prefix).for_each(|it| engine.release_prefix(it));
                    continue;
                }
                (7..10, Some(id)) => {
                    let tokens = engine.tokens(id).unwrap();
                    let prompt = [&tokens[..tokens.len().saturating_sub(random.below(3) * 9)], &more].concat();
                    engine.submit(id, greedy(&prompt, 3))
                }
                (_, Some(id)) => {
                    engine.step().unwrap();
                    let Some(Ok(found)) = (!engine.is_running(id)).then(|| engine.finish(id)) else { continue };
                    let tokens = engine.tokens(id).unwrap();
                    let cold = greedy(&tokens[..tokens.len() - found.tokens.len()], found.tokens.len());
                    assert_eq!(answer(&mut load(model, &cpu()), cold).logits_digest, found.logits_digest);
                    answered += 1;
                    continue;
                }
            };
            refused += usize::from(matches!(result, Err(Error::PoolFull(_))));
            assert!(result.is_ok() || engine.pages() == before);
        }
        ids.into_iter().for_each(|id| engine.release(id));
        prefixes.into_iter().for_each(|id| engine.release_prefix(id));
        assert_eq!(Some(engine.pages().free), options.pages);
    }
    assert!(answered > 50 && refused > 10, "{answered} answers, {refused} refusals");
}
