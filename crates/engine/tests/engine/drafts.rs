//! No drafter changes a bit, and each does its work.

use std::ops::ControlFlow::Continue;

use outcore::{Bytes, Draft, Notice, Options, Request, Restored};

use crate::common::drafts::*;
use crate::fixtures::*;

#[test]
fn each_drafter_leaves_the_bits_of_attention_and_of_a_delta_net() {
    let [itself, copy] =
        check(&open(&tiny("llama")), 24, [with_model("llama", 5, cpu()), drafting(Draft::Copy, 4, cpu())]);
    assert!(itself == 1.0 && copy > 0.1, "{itself} and {copy}");
    check(&open(&tiny("qwen35")), 24, [drafting(Draft::Ngram, 15, cpu()), drafting(Draft::Mtp, 3, cpu())]);
}

#[test]
fn a_four_bit_copy_drafts_for_latent_attention() {
    check(&open(&tiny("deepseek3")), 24, [drafting(Draft::Copy, 4, cpu())]);
}

#[test]
fn checkpoints_and_saved_states_are_sound_after_drafts() {
    for (name, draft, most) in
        [("gemma3", Draft::Ngram, 15), ("qwen35", Draft::Copy, 3), ("nemotron-h", Draft::Ngram, 15)]
    {
        let model = open(&tiny(name));
        let (mut engine, mut plain) = (load(&model, &drafting(draft, most, cpu())), load(&model, &cpu()));
        let prompt = [seeded(3, 150), seeded(3, 4)].concat();
        // Each answer ends at another place in a page, with rejected drafts beyond it.
        for tokens in 2..20 {
            let id = engine.sequence().unwrap();
            engine.submit(id, greedy(&prompt, 40)).unwrap();
            while engine.tokens(id).unwrap().len() < prompt.len() + tokens {
                engine.step().unwrap();
            }
            let mut saved = Vec::new();
            engine.save(id, &mut saved).unwrap();
            let edited = [engine.tokens(id).unwrap(), &[9]].concat();
            engine.release(id);
            let Restored::Sequence(id) = engine.restore(&mut &saved[..]).unwrap() else { panic!("it was a sequence") };
            let found = [run_all(&mut engine, &[id]).remove(0), answer(&mut engine, greedy(&edited, 3))];
            engine.release(id);
            let expected = [greedy(&prompt, 40), greedy(&edited, 3)].map(|request| answer(&mut plain, request));
            assert_eq!(found.each_ref().map(outcome), expected.each_ref().map(outcome), "{name} after {tokens}");
            assert!(found.iter().map(|it| it.speculation).all(|it| it.computed == it.passes + it.drafted), "{found:?}");
        }
    }
}

#[test]
fn drafts_work_with_an_adapter_within_a_budget_and_across_a_sleep() {
    let (model, adapters) = (open(&tiny("llama")), vec![tiny("llama-lora-a")]);
    let answers = [Draft::Off, Draft::Copy].map(|draft| {
        let mut engine = load(&model, &Options { adapters: adapters.clone(), ..drafting(draft, 7, cpu()) });
        let prefix = engine.prefix_with(Some(0), &seeded(4, 40)).unwrap();
        let id = engine.sequence_with(Some(prefix), Some(30)).unwrap();
        engine.submit(id, Request { max_tokens: None, ..greedy(&seeded(4, 43), 0) }).unwrap();
        (0..3).for_each(|_| drop(engine.step().unwrap()));
        engine.sleep().unwrap();
        let answer = run_all(&mut engine, &[id]).remove(0);
        assert_eq!(engine.take_notices(), []);
        answer
    });
    assert_eq!(outcome(&answers[1]), outcome(&answers[0]));
    assert!(answers[1].tokens.len() == 27 && answers[1].speculation.accepted > 5);
}

#[test]
fn a_sequence_beyond_the_drafters_context_goes_on_without_it() {
    let (model, own) = (open(&tiny("llama")), open(&tiny("llama")).context());
    let options = Options { context: Some(own + 64), ..with_model("llama", 3, cpu()) };
    let mut engine = planned(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
    engine.take_notices();
    let found = answer(&mut engine, greedy(&seeded(6, own - 10), 30));
    assert!(found.tokens.len() == 30 && (3..12).contains(&found.speculation.accepted));
    assert_eq!(engine.take_notices(), [Notice::DrafterFull { context: own }]);
}

#[test]
fn idle_sequences_leave_the_drafter_its_pages() {
    let options = Options { parallel: 50, ram: Some(Bytes::mib(96)), ..with_model("llama", 3, cpu()) };
    let mut engine = load(&open(&tiny("llama")), &options);
    for seed in 0..50 {
        let id = engine.sequence().unwrap();
        assert_eq!(go_on(&mut engine, id, &seeded(seed, 11), 5).speculation.accepted, 3);
    }
    assert_eq!((engine.take_notices(), engine.statistics().speculation.accepted), (vec![], 150));
}
