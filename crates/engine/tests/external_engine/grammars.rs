//! Schemas under each family's kind of tokenizer, and biased logits against transformers.

use outcore::{Generation, Request, Stop};
use serde_json::Value;

use crate::common::grammars::*;
use crate::fixtures::*;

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
