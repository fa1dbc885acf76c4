//! Sparse attention and histories give the same bits from every tier, from the cache and with drafts.

use outcore::{Account, Bench, Bytes, Draft, Model, Numerics, Options, Tier};
use tempfile::TempDir;

use crate::common::drafts::{check, drafting};
use crate::common::saved::{restore, sampled, saved_after, to_the_end};
use crate::fixtures::*;
use crate::history::{partly_resident, paths, report, spilling};

/// The first caches a key and a value for each position. The second has a window, and lines for groups of 4 and of 128.
/// In the third, two layers share one indexer.
const MODELS: [&str; 3] = ["qwen4exp", "deepseek4", "glm5-next"];

fn model(name: &str) -> Model {
    open(&tiny(name).with_extension("gguf"))
}

#[test]
fn lines_in_vram_in_pinned_and_pageable_ram_and_on_disk() {
    for name in &MODELS[..2] {
        let (model, folder) = (model(name), TempDir::new().unwrap());
        // A long run has its pages staged, and a short one fetches the lines that it has chosen.
        let bench = Bench { depth: 30_000, pp: 21, tg: 2, profile: true, ..untimed() };
        let base = Options { parallel: 2, ubatch: Some(40), numerics: Numerics::Portable, cpu_share: false, ..cpu() };
        let expected = report(&model, &bench, &base).logits_digest;
        let spilled = |options| spilling(|options| planned_bench(&bench, &model, options), options, &folder);

        let in_ram = partly_resident(&model, &bench, &Options { device: lavapipe().device, ..base.clone() });
        let plan = planned_bench(&bench, &model, &in_ram).unwrap().plan().clone();
        let max_pinned = Some(plan.pinned - Bytes(held(&plan, Tier::Ram, &[Account::Context]).0 / 6));
        let pageable = Options { max_pinned, ..in_ram.clone() };
        assert!(planned_bench(&bench, &model, &pageable).unwrap().plan().layout.room.pageable > 0);
        for (options, from_disk) in
            [(&spilled(&base), true), (&in_ram, false), (&pageable, false), (&spilled(&in_ram), true)]
        {
            let found = report(&model, &bench, options);
            assert_eq!((paths(&found)[2], &found.logits_digest), (from_disk, &expected), "{name} with {options:?}");
        }
    }
}

#[test]
fn drafts_and_a_restore_change_nothing() {
    for name in MODELS {
        let model = model(name);
        check(&model, 24, [drafting(Draft::Ngram, 15, cpu()), drafting(Draft::Copy, 3, cpu())]);
        let mut engine = load(&model, &Options { ubatch: Some(50), ..cpu() });
        let (id, state) = saved_after(&mut engine, sampled(&seeded(1, 122), 12), 5);
        let mut other = load(&model, &cpu());
        let restored = restore(&mut other, &state);
        assert_eq!(to_the_end(&mut other, restored), to_the_end(&mut engine, id), "{name}");
    }
}

#[test]
fn a_checkpoint_that_a_step_captures_serves_an_edited_prompt() {
    for (name, device) in [("deepseek4", cpu()), ("glm5-next", lavapipe())] {
        let model = model(name);
        let options = Options { context: Some(1100), ubatch: Some(1100), numerics: Numerics::Portable, ..device };
        let prompt = seeded(1, 1030);
        let edited = [&prompt[..50], &seeded(2, 9)].concat();
        let mut engine = load(&model, &options);
        answer(&mut engine, greedy(&prompt, 1));
        let found = answer(&mut engine, greedy(&edited, 2));
        let expected = answer(&mut load(&model, &cpu()), greedy(&edited, 2));
        assert_eq!((found.cached_tokens, found.logits_digest), (32, expected.logits_digest), "{name}");
    }
}

#[test]
fn a_saved_state_holds_nobody_elses_lines_or_rows() {
    for name in MODELS {
        let [used, fresh] = [3, 0].map(|others| {
            let mut engine = load(&model(name), &Options { context: Some(200), ..cpu() });
            (0..others).for_each(|seed| drop(answer(&mut engine, greedy(&seeded(5 + seed, 190), 1))));
            saved_prompt(&mut engine, &seeded(0, 21))
        });
        assert!(used == fresh, "{name}");
    }
}
