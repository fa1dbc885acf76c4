//! Measures how much of a shared start is computed again.

use std::ops::ControlFlow::{Break, Continue};

use outcore::{Engine, Event, Model, Options};

use crate::fixtures::*;

/// Recurrent, and with windows.
pub const MODELS: [&str; 2] = ["qwen35", "gemma3"];

/// Checks the bits too.
pub fn lost(engine: &mut Engine, model: &Model, prompt: &[u32], shared: usize) -> usize {
    let found = answer(engine, greedy(prompt, 2));
    let context = Some(engine.plan().context);
    let cold = answer(&mut load_noting(model, &Options { context, ..cpu() }), greedy(prompt, 2));
    assert_eq!(found.logits_digest, cold.logits_digest);
    shared.saturating_sub(found.cached_tokens)
}

/// Cancels an answer after so many tokens, as a server does at a stop string. Returns the prompt with the answer.
pub fn cut_off(engine: &mut Engine, prompt: &[u32], tokens: usize) -> Vec<u32> {
    let id = engine.sequence().unwrap();
    let mut seen = 0;
    let listener = &mut |event| {
        seen += usize::from(matches!(event, Event::Token { .. }));
        if seen < tokens { Continue(()) } else { Break(()) }
    };
    let answer = engine.generate(id, greedy(prompt, tokens + 50), listener).unwrap();
    engine.release(id);
    [prompt, &answer.tokens[..tokens]].concat()
}

/// The next prompt, which has so many tokens of the last and its answer.
pub fn parting(ids: &[u32], shared: usize) -> Vec<u32> {
    [&ids[..shared], &[(ids[shared] + 1) % 490], &seeded(9, 20)].concat()
}

pub fn least_ram(model: &Model, options: Options) -> Options {
    Options { ram: Some(planned(model, &options).unwrap().plan().minimum_bytes.ram), ..options }
}
