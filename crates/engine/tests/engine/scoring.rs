//! The logprobs of a prompt, which have the same bits however it is computed.

use std::ops::ControlFlow::Continue;

use outcore::{Draft, Engine, Event, Generation, Options, PromptLogprob, Request};
use tempfile::TempDir;

use crate::common::saved::{restore, saved_after};
use crate::fixtures::*;

/// With full attention, with a recurrent state, and with a window.
const MODELS: [&str; 3] = ["qwen3", "qwen35", "gemma3"];

fn scored(prompt: &[u32], tokens: usize) -> Request {
    Request { prompt_logprobs: Some(3), ..greedy(prompt, tokens) }
}

fn bits(answer: Generation) -> (Vec<PromptLogprob>, String) {
    (answer.prompt_logprobs, answer.logits_digest)
}

/// What a request for the whole vocabulary's logprobs says of the token at `position`.
fn as_an_answer(engine: &mut Engine, prompt: &[u32], position: usize) -> PromptLogprob {
    let all =
        answer(engine, Request { top_logprobs: usize::MAX, ..greedy(&prompt[..position], 1) }).top_logprobs.concat();
    let place = all.iter().position(|&(id, _)| id == prompt[position]).unwrap();
    PromptLogprob { logprob: all[place].1, rank: place as u32 + 1, top: all[..3].to_vec() }
}

#[test]
fn a_prompt_has_the_logprobs_of_answers_whatever_is_cached_or_saved() {
    for name in MODELS {
        let model = open(&tiny(name));
        let prompt = long_prompt();
        let mut lone = load(&model, &cpu());
        let expected = bits(answer(&mut lone, scored(&prompt, 4)));
        assert_eq!(expected.0.len(), prompt.len() - 1);
        let plain = answer(&mut lone, greedy(&prompt, 4));
        assert!(plain.cached_tokens >= 144 && plain.logits_digest == expected.1, "{name}");
        for position in [1, 16, 17, 128, 149] {
            assert_eq!(expected.0[position - 1], as_an_answer(&mut lone, &prompt, position), "{name} at {position}");
        }

        let folder = TempDir::new().unwrap();
        for ubatch in [7, 64] {
            let options = Options { ubatch: Some(ubatch), parallel: 2, draft: Draft::Auto, ..on_disk(folder.path()) };
            let mut engine = load(&model, &options);
            let (id, state) = saved_after(&mut engine, scored(&prompt, 4), 3);
            assert!((1..149).contains(&engine.answer(id).unwrap().prompt_logprobs.len()));
            assert_eq!(bits(run_all(&mut engine, &[id]).remove(0)), expected, "{name}");
            let again = engine.generate(id, scored(&prompt, 4), &mut |_| Continue(())).unwrap();
            assert_eq!((again.cached_tokens, bits(again)), (0, expected.clone()), "{name}");
            let restored = restore(&mut lone, &state);
            assert_eq!(bits(run_all(&mut lone, &[restored]).remove(0)), expected, "{name}");
            lone.release(restored);
        }
    }
}

#[test]
fn a_scored_prompt_holds_up_no_answer_and_goes_on_after_it_has_lost_its_pages() {
    for name in MODELS {
        let model = open(&tiny(name));
        let requests = [greedy(&seeded(1, 15), 300), scored(&seeded(2, 300), 2)];
        let mut lone = load(&model, &cpu());
        let expected = requests.clone().map(|request| bits(answer(&mut lone, request)));

        // Both can start, and the first cannot finish beside the second.
        let pages = Some(36 + 2 * lone.plan().state_pages);
        let options = Options { context: Some(320), parallel: 2, shared_pool: true, pages, ..cpu() };
        let mut engine = load(&model, &options);
        let ids = requests.map(|request| {
            let id = engine.sequence().unwrap();
            engine.submit(id, request).unwrap();
            id
        });
        let mut scored_so_far = Vec::new();
        while engine.is_running(ids[0]) {
            let events = engine.step().unwrap();
            assert!(events.iter().any(|event| matches!(event, (id, Event::Token { .. }) if *id == ids[0])));
            scored_so_far.push(engine.answer(ids[1]).unwrap().prompt_logprobs.len());
        }
        assert!(scored_so_far.windows(2).any(|pair| pair[0] > 0 && pair[0] == pair[1]), "{name}: {scored_so_far:?}");
        assert_eq!(run_all(&mut engine, &ids).into_iter().map(bits).collect::<Vec<_>>(), expected, "{name}");
    }
}

#[test]
fn a_lone_token_has_no_logprob_and_a_budgets_prefix_cannot_be_scored() {
    let mut engine = load(&open(&tiny("qwen3")), &cpu());
    assert_eq!(answer(&mut engine, scored(&[5], 0)).prompt_logprobs, []);
    let prefix = engine.prefix(None, &[5, 6]).unwrap();
    let id = engine.sequence_with(Some(prefix), Some(16)).unwrap();
    assert_refused(engine.submit(id, scored(&[5, 6, 7], 0)), "prompt_logprobs");
}
