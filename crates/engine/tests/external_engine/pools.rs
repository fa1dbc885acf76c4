//! Long runs in a fixed pool of pages.

use outcore::{Engine, Error, Model, Options, PoolFull, PrefixId, Restored, SequenceId};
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
