//! Against what transformers computes in float32.

use std::ops::ControlFlow::Continue;

use outcore::{ChatTemplate, Engine, Message, Options, Request};
use serde_json::Value;

use crate::fixtures::*;

/// Follows the reference's tokens. At each, ours must be the same unless its best two are within `tolerance`, and
/// the logprob of its best token must be within `tolerance`. Returns the largest such difference.
fn follow(engine: &mut Engine, mut prompt: Vec<u32>, tokens: &Value, top_logprobs: &Value, tolerance: f32) -> f32 {
    let expected: Vec<Vec<(u32, f32)>> = serde_json::from_value(top_logprobs.clone()).unwrap();
    let (sequence, mut worst) = (engine.sequence().unwrap(), 0.0_f32);
    assert!(expected.len() >= 16 && expected.len() == ids(tokens).len());
    for (step, (token, expected)) in ids(tokens).into_iter().zip(expected).enumerate() {
        let request = Request { top_logprobs: 5, ignore_eos: false, ..greedy(&prompt, 1) };
        let found = engine.generate(sequence, request, &mut |_| Continue(())).unwrap();
        let context = format!("step {step}: {:?} for {expected:?}", found.top_logprobs[0]);
        assert!(found.tokens == [token] || expected[0].1 - expected[1].1 < tolerance, "{context}");
        let &(_, logprob) = found.top_logprobs[0].iter().find(|(id, _)| *id == token).expect(&context);
        assert!((logprob - expected[0].1).abs() < tolerance, "{context}");
        worst = worst.max((logprob - expected[0].1).abs());
        prompt.push(token);
    }
    engine.release(sequence);
    worst
}

fn real_model_matches(name: &str) {
    let model = open(&real(name));
    let (tokenizer, mut engine) = (model.tokenizer().unwrap(), load(&model, &cpu()));
    for case in reference(name)["cases"].as_array().unwrap() {
        let prompt = match case["prompt"].as_str() {
            Some(text) => tokenizer.encode_prompt(text).unwrap(),
            None => {
                let messages: Vec<Message> = serde_json::from_value(case["messages"].clone()).unwrap();
                let template = ChatTemplate::of_model(tokenizer).unwrap();
                assert_eq!(template.render(&messages).unwrap(), case["rendered"]);
                template.encode(tokenizer, &messages).unwrap()
            }
        };
        assert_eq!(prompt, ids(&case["prompt_ids"]));
        let worst = follow(&mut engine, prompt, &case["greedy_ids"], &case["top5"], 0.1);
        println!("{name}, {}: logprobs within {worst}", case["name"]);
    }
}

#[test]
fn smollm2_matches() {
    real_model_matches(SMOLLM2);
}

#[test]
fn granite_matches() {
    real_model_matches(GRANITE);
}

fn tiny_models_match(options: &Options) {
    for name in TINY {
        let (mut engine, expected) = (load(&open(&tiny(name)), options), tiny_reference(name));
        let worst = follow(&mut engine, tiny_prompt(name), &expected["tokens"], &expected["top_logprobs"], 0.03);
        println!("{name} on {}: logprobs within {worst}", engine.device());
    }
}

#[test]
fn tiny_models_match_on_the_cpu() {
    tiny_models_match(&cpu());
}

#[test]
fn tiny_models_match_on_lavapipe() {
    tiny_models_match(&lavapipe());
}
