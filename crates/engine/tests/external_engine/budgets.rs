//! Budgets hold, by the system's own count. Each case runs in a process of its own, whose peak is only its own.

use std::env;
use std::ops::ControlFlow::Continue;
use std::process::Command;

use outcore::{Bytes, Draft, Engine, Error, Model, Options, PlanError, Stop};

use crate::fixtures::*;

fn in_own_process(case: impl FnOnce()) {
    const MARK: &str = "OUTCORE_TEST_OWN_PROCESS";
    if env::var_os(MARK).is_some() {
        return case();
    }
    let (thread, mut command) = (std::thread::current(), Command::new(env::current_exe().unwrap()));
    // The validation layer's memory is no part of a budget.
    command.args(["--exact", thread.name().unwrap(), "--nocapture"]).env(MARK, "1").env_remove("VK_INSTANCE_LAYERS");
    let output = run(&mut command);
    assert!(output.contains("1 passed"), "{output}");
    println!("{output}");
}

/// Loads within the least budgets that the plan names, after checking that a byte less is refused.
fn load_at_minimum(model: &Model, options: Options) -> Engine {
    let minimum = planned(model, &options).unwrap().plan().minimum_bytes;
    let least = Options { vram: options.vram.map(|_| minimum.vram), ram: Some(minimum.ram), ..options };
    let assert_refused = |options, least: Bytes| match planned(model, &options) {
        Err(Error::Plan(PlanError::Ram { needed, available, .. } | PlanError::Vram { needed, available, .. })) => {
            assert_eq!((needed, available), (least, least - Bytes(1)));
        }
        Err(Error::DrafterTooLarge(cause)) => assert!(cause.contains(&least.rounded_up().to_string()), "{cause}"),
        other => panic!("{:?}", other.err()),
    };
    assert_refused(Options { ram: Some(minimum.ram - Bytes(1)), ..least.clone() }, minimum.ram);
    if let Some(vram) = least.vram {
        assert_refused(Options { vram: Some(vram - Bytes(1)), ..least.clone() }, vram);
    }
    model.tokenizer().unwrap();
    load(model, &least)
}

fn assert_within_budgets(engine: &Engine) {
    let (peak, budgets) = (engine.peak_bytes(), engine.plan().budgets);
    println!("{}: {} of {} in RAM, {} of {} in VRAM", engine.device(), peak.ram, budgets.ram, peak.vram, budgets.vram);
    assert!(peak.ram <= budgets.ram && peak.vram <= budgets.vram && peak.disk <= budgets.disk);
    assert!(peak.ram > engine.plan().layout.arena.slab_bytes(outcore::Tier::Ram), "the peak is a real reading");
}

fn fill_the_context(mut engine: Engine) {
    let context = engine.plan().context;
    let prompt: Vec<u32> = (0..context as u32).map(|position| position * 7 % 400).collect();
    let sequence = engine.sequence().unwrap();
    for (length, tokens) in [(context - 3, 3), (context, 1)] {
        let answer = engine.generate(sequence, greedy(&prompt[..length], 100), &mut |_| Continue(())).unwrap();
        assert_eq!((answer.stop, answer.tokens.len()), (Stop::ContextFull, tokens));
    }
    assert_within_budgets(&engine);
}

#[test]
fn the_least_ram_finishes_a_full_context() {
    in_own_process(|| fill_the_context(load_at_minimum(&open(&real(SMOLLM2)), cpu())));
}

#[test]
fn the_least_vram_and_ram_finish_a_full_context() {
    in_own_process(|| {
        use_rig(outcore::Rig { skip_self_check: false, ..usual_rig() });
        let options = Options { vram: Some(Bytes::mib(1024)), ..lavapipe() };
        fill_the_context(load_at_minimum(&open(&tiny("qwen3moe")), options));
    });
}

fn thirty_turns_and_a_hundred_prompts(options: Options) {
    in_own_process(|| {
        let (mut engine, text) = (load_at_minimum(&open(&tiny("qwen3")), options), tiny_prompt("qwen3"));
        let (sequence, mut chat) = (engine.sequence().unwrap(), Vec::new());
        for turn in text.chunks(5) {
            let known = chat.len().saturating_sub(1);
            chat.extend(turn);
            let answer = engine.generate(sequence, greedy(&chat, 12), &mut |_| Continue(())).unwrap();
            assert_eq!((answer.cached_tokens, answer.tokens.len()), (known, 12));
            chat.extend(answer.tokens);
        }
        engine.release(sequence);
        for start in 0..100 {
            assert_eq!(answer(&mut engine, greedy(&chat[start..][..100], 2)).stop, Stop::Length);
        }
        assert_within_budgets(&engine);
    });
}

#[test]
fn many_prompts_stay_within_the_least_ram() {
    thirty_turns_and_a_hundred_prompts(cpu());
}

#[test]
fn many_prompts_stay_within_each_budget_with_a_draft_model_and_a_cache() {
    let (folder, draft_model) = (tempfile::TempDir::new().unwrap(), Some(tiny("qwen3")));
    let (cache_dir, disk) = (Some(folder.path().into()), Some(Bytes::mib(1)));
    thirty_turns_and_a_hundred_prompts(Options {
        draft: Draft::Auto,
        draft_model,
        draft_min: 2,
        cache_dir,
        disk,
        ..cpu()
    });
}

#[test]
fn granite_answers_from_disk_in_a_third_of_its_size() {
    in_own_process(|| {
        let model = open(&real(GRANITE));
        let prompt = ids(&reference(GRANITE)["cases"][0]["prompt_ids"]);
        let mut engine = load(&model, &Options { ram: Some(Bytes::mib(900)), ..cpu() });
        let found = answer(&mut engine, greedy(&prompt, 8));
        assert!(engine.plan().on_disk > Bytes::mib(1800));
        assert_within_budgets(&engine);
        assert_eq!(found.logits_digest, answer(&mut load(&model, &cpu()), greedy(&prompt, 8)).logits_digest);
    });
}

#[test]
fn a_dropped_model_gives_its_memory_back() {
    let resident = || {
        let pages: u64 =
            std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        Bytes(pages * 4096)
    };
    in_own_process(|| {
        let model = open(&real(SMOLLM2));
        for (options, rounds) in [(cpu(), 20), (Options { vram: Some(Bytes::mib(150)), ..lavapipe() }, 1)] {
            // The first round leaves what a driver keeps for the whole process.
            let round = |_| {
                let (engine, loaded) = (load(&model, &options), resident());
                drop(engine);
                assert!(resident() + Bytes::mib(200) < loaded);
                resident()
            };
            let sizes: Vec<Bytes> = (0..=rounds).map(round).collect();
            assert!(sizes[rounds] < sizes[0] + Bytes::mib(32), "{sizes:?}");
        }
    });
}
