//! Reuse over many prompts and long ones, in models that can only go on from a checkpoint.

use outcore::{Bytes, Options, list_cache};
use tempfile::TempDir;

use crate::common::reuse::*;
use crate::fixtures::*;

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
