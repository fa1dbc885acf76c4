//! Answers that follow a schema, and biased logits.

use std::ops::ControlFlow::Continue;

use outcore::{Event, Generation, Grammar, Model, Options, Request, Restored, Sampling, Stop};
use serde_json::{Value, json};

use crate::fixtures::*;

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "the name of the harbour, as the café has it": {"type": "string", "maxLength": 6},
            "tide": {"enum": ["rising", "falling"]},
            "crates": {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 40}, "maxItems": 3},
        },
        "required": ["the name of the harbour, as the café has it", "tide", "crates"],
        "additionalProperties": false,
    })
}

fn constrained(model: &Model, seed: u64) -> Request {
    let grammar = Some(Grammar::json(model.tokenizer().unwrap(), &schema()).unwrap());
    let sampling = Sampling { seed, temperature: 2.0, repeat_penalty: 1.1, ..Sampling::default() };
    Request { grammar, sampling, top_logprobs: 2, ..Request::new(seeded(3, 21)) }
}

fn outcome(answer: Generation) -> (Vec<u32>, Vec<f32>, String, Stop) {
    (answer.tokens, answer.logprobs, answer.logits_digest, answer.stop)
}

#[test]
fn random_models_of_each_tokenizer_write_valid_json_and_forced_tokens_share_a_step() {
    for name in ["qwen3", "mistral", "gemma4", "gpt-oss", "qwen35"] {
        let model = open(&tiny(name));
        let mut engine = load(&model, &cpu());
        for seed in 0..4 {
            let before = engine.statistics().steps;
            let Generation { text, tokens, stop, cached_tokens, .. } = answer(&mut engine, constrained(&model, seed));
            let found: Value = serde_json::from_str(&text).unwrap_or_else(|_| panic!("{name}: {text}"));
            let [harbour, tide, crates] = found.as_object().unwrap().values().collect::<Vec<_>>()[..] else { panic!() };
            assert!(harbour.as_str().unwrap().chars().count() <= 6 && (tide == "rising" || tide == "falling"));
            assert!(crates.as_array().unwrap().iter().all(|count| (3..=40).contains(&count.as_u64().unwrap())));
            assert!(stop == Stop::End && cached_tokens < 21, "{name}: {stop:?}, {cached_tokens}");
            let steps = (engine.statistics().steps - before) as usize;
            assert!(steps + 15 < tokens.len(), "{name}: {steps} steps for {} tokens", tokens.len());
        }
    }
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
fn a_bias_changes_the_choice_and_not_the_logprobs() {
    let mut engine = load(&open(&tiny("qwen3")), &cpu());
    let (reference, prompt) = (tiny_reference("qwen3"), tiny_prompt("qwen3"));
    let top: Vec<(u32, f32)> = serde_json::from_value(reference["top_logprobs"][0].clone()).unwrap();
    let biased = |logit_bias| Request { logit_bias, top_logprobs: 1, ..greedy(&prompt, 1) };
    let found = answer(&mut engine, biased(vec![(top[3].0, 50.0)]));
    assert!(found.tokens == [top[3].0] && (found.logprobs[0] - top[3].1).abs() < 0.05, "{found:?} for {top:?}");
    let sequence = engine.sequence().unwrap();
    for bias in [(512, 1.0), (1, f32::NAN)] {
        assert!(engine.submit(sequence, biased(vec![bias])).is_err());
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
