//! Reuse, frozen prefixes, forks, fixed pools and budgets.

use std::ops::ControlFlow::Continue;

use outcore::{Error, Event, Options, Restored, Stop};

use crate::fixtures::*;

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
