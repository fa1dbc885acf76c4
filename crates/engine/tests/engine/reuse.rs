//! No prompt is computed twice, though a model with a state can only go on from a checkpoint.

use std::ops::ControlFlow::{Break, Continue};

use outcore::{Bytes, Draft, Engine, Event, Model, Options, list_cache};
use tempfile::TempDir;

use crate::fixtures::*;

/// Recurrent, and with windows.
const MODELS: [&str; 2] = ["qwen35", "gemma3"];

/// Checks the bits too.
fn lost(engine: &mut Engine, model: &Model, prompt: &[u32], shared: usize) -> usize {
    let found = answer(engine, greedy(prompt, 2));
    let context = Some(engine.plan().context);
    let cold = answer(&mut load_noting(model, &Options { context, ..cpu() }), greedy(prompt, 2));
    assert_eq!(found.logits_digest, cold.logits_digest);
    shared.saturating_sub(found.cached_tokens)
}

/// Cancels an answer after so many tokens, as a server does at a stop string. Returns the prompt with the answer.
fn cut_off(engine: &mut Engine, prompt: &[u32], tokens: usize) -> Vec<u32> {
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
fn parting(ids: &[u32], shared: usize) -> Vec<u32> {
    [&ids[..shared], &[(ids[shared] + 1) % 490], &seeded(9, 20)].concat()
}

fn least_ram(model: &Model, options: Options) -> Options {
    Options { ram: Some(planned(model, &options).unwrap().plan().minimum_bytes.ram), ..options }
}

#[test]
fn a_system_prompt_that_is_found_in_ram_stays_on_a_small_disk() {
    for name in MODELS {
        let (model, folder) = (open(&tiny(name)), TempDir::new().unwrap());
        let chat = |seed| [seeded(0, 320), seeded(seed, 60)].concat();
        let measured = TempDir::new().unwrap();
        answer(&mut load(&model, &on_disk(measured.path())), greedy(&chat(1), 4));
        let quota = Bytes(4 * list_cache(measured.path()).unwrap()[0].bytes.0);
        let options = Options { disk: Some(quota), ..on_disk(folder.path()) };
        let mut engine = load(&model, &options);
        (1..=60).for_each(|seed| drop(answer(&mut engine, greedy(&chat(seed), 4))));
        drop(engine);
        assert_eq!(lost(&mut load(&model, &options), &model, &chat(61), 320), 0, "{name}");
        assert!(list_cache(folder.path()).unwrap()[0].bytes <= quota);
    }
}

#[test]
fn an_answer_that_was_cut_off_is_reused_up_to_the_cut() {
    for name in MODELS.into_iter().chain(["gpt-oss"]) {
        let model = open(&tiny(name));
        let drafting = Options { draft: Draft::Ngram, draft_min: 3, ..cpu() };
        for (options, tokens, dropped) in [(cpu(), 150, 3), (cpu(), 143, 25), (drafting, 161, 2)] {
            let folder = TempDir::new().unwrap();
            let cached = Options { cache_dir: Some(folder.path().into()), ..options.clone() };
            let mut in_ram = load(&model, &options);
            let ids = cut_off(&mut in_ram, &seeded(1, 50), tokens);
            cut_off(&mut load(&model, &cached), &seeded(1, 50), tokens);
            let shared = ids.len() - dropped;
            for engine in [&mut in_ram, &mut load(&model, &cached)] {
                let lost = lost(engine, &model, &parting(&ids, shared), shared);
                assert!(lost < 20, "{name}, {tokens} less {dropped}: {lost}");
            }
        }
    }
}

#[test]
fn a_whole_answer_whose_end_is_written_anew_is_reused_and_leaves_few_pages() {
    for name in MODELS {
        let (model, folder, prompt) = (open(&tiny(name)), TempDir::new().unwrap(), seeded(1, 50));
        let mut engine = load(&model, &Options { parallel: 4, ..on_disk(folder.path()) });
        let ids = [prompt.clone(), answer(&mut engine, greedy(&prompt, 600)).tokens].concat();
        assert!(engine.pages().cached <= ids.len() / 16 + 9 * (engine.plan().state_pages + 1));
        let trimmed = ids.len() - 3;
        assert!(lost(&mut load(&model, &on_disk(folder.path())), &model, &parting(&ids, trimmed), trimmed) < 20);
        for (call, most) in [(50, 64), (200, 256)] {
            let shared = ids.len() - call;
            let lost = lost(&mut engine, &model, &parting(&ids, shared), shared);
            assert!(lost < most, "{name}: {lost} before the last {call}");
        }
    }
}

#[test]
fn the_least_ram_reuses_prompts_and_answers() {
    for name in MODELS {
        let (model, folder, prompt) = (open(&tiny(name)), TempDir::new().unwrap(), seeded(1, 637));
        let options = least_ram(&model, Options { context: Some(900), ..on_disk(folder.path()) });
        let mut engine = load_noting(&model, &options);
        assert!(engine.plan().bytes.disk > Bytes::ZERO);
        let ids = cut_off(&mut engine, &prompt, 100);
        assert_eq!(lost(&mut engine, &model, &prompt, 636), 0, "{name}");
        assert!(lost(&mut engine, &model, &parting(&ids, 730), 730) < 16, "{name}");
        drop(engine);
        assert_eq!(lost(&mut load_noting(&model, &options), &model, &prompt, 636), 0, "{name}");

        // With no disk, a long answer leaves its prompt's checkpoint in memory.
        let mut engine = load_noting(&model, &least_ram(&model, Options { context: Some(900), ..cpu() }));
        answer(&mut engine, greedy(&prompt, 150));
        assert_eq!(lost(&mut engine, &model, &prompt, 636), 0, "{name}");
    }
}

#[test]
fn an_edit_in_a_long_message_loses_about_a_thousand_tokens() {
    // Steps of 4,096 are a GPU's.
    for (name, ubatch, edits) in [("qwen35", 4096, &[5495][..]), ("gemma3", 512, &[5495, 2800])] {
        let (model, message) = (open(&tiny(name)), seeded(1, 5500));
        let mut engine = load_noting(&model, &Options { context: Some(6000), ubatch: Some(ubatch), ..cpu() });
        answer(&mut engine, greedy(&message, 1));
        assert!(engine.statistics().steps <= (5500 / ubatch + 7) as u64);
        for &shared in edits {
            assert!(lost(&mut engine, &model, &parting(&message, shared), shared) <= 1024, "{name} at {shared}");
        }
    }
}

#[test]
fn a_prompt_beyond_the_quota_keeps_its_start_up_to_a_checkpoint() {
    let (model, folder, prompt) = (open(&tiny("qwen35")), TempDir::new().unwrap(), seeded(1, 3000));
    let options = Options { context: Some(3100), ..on_disk(folder.path()) };
    answer(&mut load_noting(&model, &options), greedy(&prompt, 1));
    let quota = Bytes(outcore::clear_cache(folder.path()).unwrap().0 / 2);
    let options = Options { disk: Some(quota), ..options };
    let cached = [(); 2].map(|()| answer(&mut load_noting(&model, &options), greedy(&prompt, 1)).cached_tokens);
    assert!(cached[0] == 0 && (1000..3000).contains(&cached[1]), "{cached:?}");
}
