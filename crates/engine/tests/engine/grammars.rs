//! Answers that follow a schema.

use std::ops::ControlFlow::Continue;

use outcore::{Event, Generation, Grammar, Options, Request, Restored, Stop};
use serde_json::json;

use crate::common::grammars::*;
use crate::fixtures::*;

fn outcome(answer: Generation) -> (Vec<u32>, Vec<f32>, String, Stop) {
    (answer.tokens, answer.logprobs, answer.logits_digest, answer.stop)
}

#[test]
fn a_constrained_answer_is_the_same_cached_in_a_batch_in_small_steps_and_restored() {
    for name in ["qwen3", "qwen35"] {
        let model = open(&tiny(name));
        let mut engine = load(&model, &cpu());
        let expected = outcome(answer(&mut engine, constrained(&model, 1)));
        assert_eq!(outcome(answer(&mut engine, constrained(&model, 1))), expected);

        let mut small = load(&model, &Options { parallel: 3, ubatch: Some(4), ..cpu() });
        let ids = [0, 1, 2].map(|seed| {
            let id = small.sequence().unwrap();
            small.submit(id, constrained(&model, seed)).unwrap();
            id
        });
        while small.answer(ids[1]).unwrap().tokens.len() < 2 {
            small.step().unwrap();
        }
        let mut saved = Vec::new();
        small.save(ids[1], &mut saved).unwrap();
        assert_eq!(outcome(run_all(&mut small, &ids).remove(1)), expected);

        let mut engine = load(&model, &cpu());
        let Restored::Sequence(id) = engine.restore(&mut &saved[..]).unwrap() else { panic!() };
        assert_eq!(outcome(run_all(&mut engine, &[id]).remove(0)), expected);
    }
}

#[test]
fn a_limit_cuts_forced_tokens_short() {
    let model = open(&tiny("qwen3"));
    let mut engine = load(&model, &cpu());
    let (whole, sequence, mut events) = (answer(&mut engine, constrained(&model, 0)), engine.sequence().unwrap(), 0);
    let mut count = |event| {
        events += usize::from(matches!(event, Event::Token { .. }));
        Continue(())
    };
    let cut = engine.generate(sequence, Request { max_tokens: Some(5), ..constrained(&model, 0) }, &mut count).unwrap();
    assert_eq!((&cut.tokens[..], cut.stop, events), (&whole.tokens[..5], Stop::Length, 5));
    assert_eq!((cut.logprobs[4], &cut.top_logprobs[4][..]), (0.0, &[(cut.tokens[4], 0.0)][..]));
    assert_eq!(go_on(&mut engine, sequence, &[7], 2).tokens.len(), 2);
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused() {
    let model = open(&tiny("qwen3"));
    let schemas = [
        (json!({"type": "text"}), "text"),
        (json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 5, "maximum": 4}), "minimum"),
        (json!({"$ref": "#/$defs/none"}), "none"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"const": "x".repeat(Grammar::MAX_BYTES)}), "limit"),
        (json!([1]), "object"),
    ];
    for (schema, cause) in schemas {
        let error = Grammar::json(model.tokenizer().unwrap(), &schema).unwrap_err().to_string();
        assert!(error.contains(cause) && error.lines().count() == 2, "{error}");
    }
}

#[test]
fn forced_tokens_keep_a_long_prompt_to_short_steps() {
    let model = open(&tiny("qwen3"));
    let mut engine = load(&model, &Options { parallel: 2, ubatch: Some(256), ..cpu() });
    let source = r#"start: (/[0-9]/ " and then the harbour wakes before the town ")+"#;
    let grammar = Some(Grammar::lark(model.tokenizer().unwrap(), source).unwrap());
    let [forced, long] = [(); 2].map(|()| engine.sequence().unwrap());
    engine.submit(forced, Request { grammar, ..greedy(&seeded(0, 5), 400) }).unwrap();
    assert!(engine.step().unwrap().len() > 3, "the grammar forces tokens");
    engine.submit(long, greedy(&seeded(1, 500), 1)).unwrap();
    let events = engine.step().unwrap();
    assert!(events.contains(&(long, outcore::Event::Prefill { done: 32, total: 500 })), "{events:?}");
    assert!(events.iter().any(|&(id, _)| id == forced));
}
