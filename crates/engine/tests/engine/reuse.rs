//! No prompt is computed twice, though a model with a state can only go on from a checkpoint.

use outcore::{Bytes, Draft, Options};
use tempfile::TempDir;

use crate::common::reuse::*;
use crate::fixtures::*;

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
fn a_prompt_beyond_the_quota_keeps_its_start_up_to_a_checkpoint() {
    let (model, folder, prompt) = (open(&tiny("qwen35")), TempDir::new().unwrap(), seeded(1, 3000));
    let options = Options { context: Some(3100), ..on_disk(folder.path()) };
    answer(&mut load_noting(&model, &options), greedy(&prompt, 1));
    let quota = Bytes(outcore::clear_cache(folder.path()).unwrap().0 / 2);
    let options = Options { disk: Some(quota), ..options };
    let cached = [(); 2].map(|()| answer(&mut load_noting(&model, &options), greedy(&prompt, 1)).cached_tokens);
    assert!(cached[0] == 0 && (1000..3000).contains(&cached[1]), "{cached:?}");
}
