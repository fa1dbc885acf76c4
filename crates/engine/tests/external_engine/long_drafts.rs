//! Every drafter on every kind of layer, for long enough that drafts fail in many places.

use std::ops::ControlFlow::Continue;

use outcore::{Bench, BlockType, Draft, Options, Speculation};

use crate::common::drafts::*;
use crate::fixtures::*;

#[test]
fn every_drafter_leaves_the_bits_of_every_kind_of_layer() {
    for name in ["llama", "qwen3moe", "gemma3", "gemma4", "qwen35", "qwen35moe", "mistral3"] {
        let options = [
            drafting(Draft::Ngram, 15, cpu()),
            Options { parallel: 3, draft: Draft::Auto, draft_min: 1, ..cpu() },
            with_model(name, 20, cpu()),
            drafting(Draft::Copy, 4, Options { ubatch: Some(19), ..cpu() }),
        ];
        let [.., itself, copy] = check(&open(&tiny(name)), 60, options);
        // A model that drafts for itself is wrong only where the answer ends.
        assert!(itself == 1.0 && (0.1..1.0).contains(&copy), "{name}: {itself} and {copy}");
    }
    for name in ["qwen35", "qwen35moe", "qwen3next", "nemotron-h-moe"] {
        check(&open(&tiny(name)), 40, [drafting(Draft::Mtp, 3, cpu())]);
    }
}

#[test]
fn every_kind_of_state_takes_right_and_wrong_guesses_mixed() {
    let bench = Bench { pp: 140, warm: 0, tg: 70, ..Bench::default() };
    for name in ["qwen35", "qwen4exp", "glm5-next", "deepseek4", "nemotron-h", "gemma3"] {
        let model = open(&tiny(name));
        let setup = |options: &Options| planned(&model, options);
        let options = Options { context: Some(256), ..drafting(Draft::Copy, 6, cpu()) };
        let rows = bench.with_drafts(&[0.7], &model, &options, &setup, &mut |_, _| Continue(())).unwrap();
        let Speculation { drafted, accepted, passes, computed } = rows[1].speculation;
        assert_eq!((&rows[1].logits_digest, computed), (&rows[0].logits_digest, passes + drafted), "{name}");
        assert!(accepted > 30 && drafted > 2 * accepted, "{name}: {accepted} of {drafted}");
    }
}

#[test]
fn drafts_that_fail_leave_no_trace_in_a_state_or_in_a_drafters_own() {
    for name in ["gemma3", "qwen35"] {
        let files = Conversions::of(&tiny(name));
        let rough = Options { draft_model: Some(files.by_us(BlockType::Q4_0)), ..drafting(Draft::Auto, 15, cpu()) };
        let [rate] = check(&open(&tiny(name)), 90, [rough]);
        assert!((0.02..0.9).contains(&rate), "{name}: {rate}");
    }
}
