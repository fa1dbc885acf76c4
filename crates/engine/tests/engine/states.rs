//! Recurrent layers and windows, whose state goes through checkpoints.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};

use outcore::{ChatTemplate, Engine, Event, KvType, Message, Model, Notice, Options, Restored, list_cache};
use tempfile::TempDir;

use crate::fixtures::*;

const MODELS: [&str; 4] = ["qwen35moe", "nemotron-h", "gpt-oss", "gemma4"];

fn cold(model: &Model, prompt: &[u32], tokens: usize) -> String {
    answer(&mut load(model, &cpu()), greedy(prompt, tokens)).logits_digest
}

#[test]
fn an_edited_turn_starts_from_the_last_shared_message() {
    for name in ["qwen35", "gpt-oss"] {
        let (model, folder) = (open(&tiny(name)), TempDir::new().unwrap());
        let tokenizer = model.tokenizer().unwrap();
        let encode = |texts: &[&str]| {
            let message = |(role, text): (&str, &&str)| serde_json::json!({"role": role, "content": text.repeat(6)});
            let messages = ["user", "assistant"].into_iter().cycle().zip(texts).map(message).collect();
            let messages: Vec<Message> = serde_json::from_value(messages).unwrap();
            ChatTemplate::of_model(tokenizer).unwrap().encode(tokenizer, &messages).unwrap()
        };
        let turns =
            ["Who set the clock? ", "A council did. ", "And why? ", "For the tide. ", "Does the ferry keep it? "];
        let mut engine = load(&model, &on_disk(folder.path()));
        (1..=5).step_by(2).for_each(|count| drop(answer(&mut engine, greedy(&encode(&turns[..count]), 20))));

        let edited = encode(&[&turns[..4], &["Is the school on time? "]].concat());
        let shared = (0..edited.len()).filter(|&at| tokenizer.ends_message(edited[at])).nth(3).unwrap() + 1;
        let mut restarted = load(&model, &Options { disk: None, ..on_disk(folder.path()) });
        for engine in [&mut restarted, &mut engine] {
            let found = answer(engine, greedy(&edited, 4));
            assert!(found.cached_tokens >= shared, "{name}: {} of {shared}", found.cached_tokens);
            assert_eq!(found.logits_digest, cold(&model, &edited, 4), "{name}");
            fs::remove_dir_all(folder.path().join("context-1")).ok();
        }
    }
}

#[test]
fn a_restart_goes_on_from_disk_and_damage_costs_only_time() {
    for name in MODELS {
        let (model, folder, prompt) = (open(&tiny(name)), TempDir::new().unwrap(), seeded(1, 205));
        let first = answer(&mut load(&model, &on_disk(folder.path())), greedy(&prompt, 30));
        assert_eq!(list_cache(folder.path()).unwrap()[0].tokens, 224, "{name}");
        let longer = [prompt.clone(), first.tokens, seeded(2, 9)].concat();
        for (prompt, cached) in [(&prompt, 204), (&longer, 234)] {
            let found = answer(&mut load(&model, &on_disk(folder.path())), greedy(prompt, 3));
            assert_eq!((found.cached_tokens, found.logits_digest), (cached, cold(&model, prompt, 3)), "{name}");
        }

        let tree =
            fs::read_dir(folder.path().join("context-1")).unwrap().map(|it| it.unwrap().path()).find(|it| it.is_dir());
        let mut files: Vec<_> = fs::read_dir(tree.unwrap()).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        for round in 0..3 {
            files.iter().skip(round).step_by(3).for_each(|file| fs::write(file, "damaged").unwrap());
            let found = answer(&mut load(&model, &on_disk(folder.path())), greedy(&longer, 3));
            assert_eq!(found.logits_digest, cold(&model, &longer, 3), "{name}");
        }
    }
}

#[test]
fn a_prefill_that_is_cancelled_keeps_its_work() {
    let (model, prompt) = (open(&tiny("qwen35")), seeded(1, 300));
    let mut engine = load(&model, &Options { ubatch: Some(50), ..cpu() });
    let id = engine.sequence().unwrap();
    let leave = &mut |event| if matches!(event, Event::Prefill { done: 150.., .. }) { Break(()) } else { Continue(()) };
    engine.generate(id, greedy(&prompt, 3), leave).unwrap();
    engine.release(id);
    let found = answer(&mut engine, greedy(&prompt, 3));
    assert!((150..200).contains(&found.cached_tokens) && found.logits_digest == cold(&model, &prompt, 3));
}

#[test]
fn prompts_that_arrive_together_compute_their_common_start_once() {
    for name in MODELS {
        let model = open(&tiny(name));
        let prompt = |index: usize| [seeded(0, 200), seeded(1 + index as u64, 30 + index)].concat();
        let mut engine = load(&model, &Options { parallel: 6, ubatch: Some(64), ..cpu() });
        let ids = [(); 6].map(|()| engine.sequence().unwrap());
        (0..6).for_each(|index| engine.submit(ids[index], greedy(&prompt(index), 4)).unwrap());
        let answers = run_all(&mut engine, &ids);
        assert_eq!(answers.iter().filter(|answer| answer.cached_tokens < 176).count(), 1, "{name}");
        answers
            .iter()
            .enumerate()
            .for_each(|(index, it)| assert_eq!(it.logits_digest, cold(&model, &prompt(index), 4)));
    }
}

#[test]
fn a_window_takes_no_more_pages_as_the_context_grows() {
    let plan = |name: &str, context| {
        planned(&open(&tiny(name)), &Options { context: Some(context), ..cpu() }).unwrap().plan().clone()
    };
    // Five layers have a window of 40, which touches four pages, and a step may write to one more.
    assert_eq!([32, 1000, 64000].map(|context| plan("gemma3", context).state_pages), [10, 25, 25]);
    assert_eq!(plan("llama", 1000).state_pages, 0);
}

#[test]
fn a_budgeted_sequence_goes_back_to_its_prefix_after_a_restore_and_after_other_kv_types() {
    for name in MODELS {
        let (model, world, mut saved) = (open(&tiny(name)), seeded(0, 100), Vec::new());
        let options = Options { parallel: 2, ..cpu() };
        let mut engine = load(&model, &options);
        let prefix = engine.prefix(None, &world).unwrap();
        let id = engine.sequence_with(Some(prefix), Some(120)).unwrap();
        assert_eq!(go_on(&mut engine, id, &seeded(1, 70), 9).cached_tokens, 99);
        engine.release_prefix(prefix);
        engine.save(id, &mut saved).unwrap();

        let check = |engine: &mut Engine, options: &Options, id| {
            let longer = [engine.tokens(id).unwrap(), &seeded(2, 5)].concat();
            for (prompt, cached) in [(longer, 178), (world.clone(), 99)] {
                let found = engine.generate(id, greedy(&prompt, 3), &mut |_| Continue(())).unwrap();
                let expected = answer(&mut load(&model, options), greedy(&prompt, 3)).logits_digest;
                assert_eq!((found.cached_tokens, found.logits_digest), (cached, expected), "{name}");
            }
            engine.release(id);
            assert_eq!(engine.pages().free, engine.pages().total);
        };
        check(&mut engine, &options, id);
        for options in [options.clone(), Options { cache_type_v: KvType::Q8_0, ..options }] {
            let (mut engine, mut input) = (load(&model, &options), &saved[..]);
            let Restored::Sequence(id) = engine.restore(&mut input).unwrap() else { panic!("it was a sequence") };
            let recomputed = matches!(engine.take_notices()[..], [Notice::StateRecomputed { .. }]);
            assert!(input.is_empty() && recomputed == (options.cache_type_v != KvType::F16));
            check(&mut engine, &options, id);
        }
    }
}

#[test]
fn a_saved_state_holds_nobody_elses_bytes() {
    for name in MODELS {
        let model = open(&tiny(name));
        let [used, fresh] = [Some(seeded(5, 150)), None].map(|before| {
            let (mut engine, mut saved) = (load(&model, &Options { pages: Some(40), ..cpu() }), Vec::new());
            (0..3).for_each(|skip| drop(before.as_ref().map(|prompt| answer(&mut engine, greedy(&prompt[skip..], 1)))));
            let id = engine.sequence().unwrap();
            go_on(&mut engine, id, &seeded(0, 21), 1);
            engine.save(id, &mut saved).unwrap();
            saved
        });
        assert!(used == fresh, "{name}");
    }
}

#[test]
fn the_least_ram_with_a_spill_file_finishes_a_full_context() {
    for name in MODELS {
        let (model, folder, prompt) = (open(&tiny(name)), TempDir::new().unwrap(), seeded(3, 997));
        let options = Options { context: Some(1000), parallel: 2, ..on_disk(folder.path()) };
        let least = planned(&model, &options).unwrap().plan().minimum_bytes.ram;
        let mut engine =
            planned(&model, &Options { ram: Some(least), ..options }).unwrap().load(&mut |_, _| Continue(())).unwrap();
        let ids = [(); 2].map(|()| engine.sequence().unwrap());
        let answers = [0, 1].map(|index| go_on(&mut engine, ids[index], &prompt[index..990], 2));
        assert_eq!(answers[1].logits_digest, cold(&model, &prompt[1..990], 2), "{name}");
        let found = go_on(&mut engine, ids[0], &prompt[..5], 3);
        assert_eq!(found.logits_digest, cold(&model, &engine.tokens(ids[0]).unwrap()[..997], 3), "{name}");
    }
}
