//! No drafter changes a bit, and each does its work.

use std::env;
use std::ops::ControlFlow::Continue;
use std::process::Command;

use outcore::{
    Account, BlockType, Bytes, Draft, Engine, Error, Generation, Model, Notice, Numerics, Options, Request, Restored,
    Sampling, Tier,
};

use crate::fixtures::*;

/// With this many drafts in each step, whatever they cost.
fn drafting(draft: Draft, drafts: usize, device: Options) -> Options {
    Options { draft, draft_min: drafts, draft_max: drafts, parallel: 3, ..device }
}

fn with_model(name: &str, drafts: usize, device: Options) -> Options {
    Options { draft_model: Some(tiny(name)), ..drafting(Draft::Auto, drafts, device) }
}

/// A greedy one, and a sampled one with penalties. The end of each prompt has come before.
fn requests(tokens: usize) -> [Request; 2] {
    let prompt = |seed, length| [seeded(seed, length), seeded(seed, 9)].concat();
    let sampling = Sampling { temperature: 0.5, seed: 7, repeat_penalty: 1.1, ..Sampling::default() };
    [greedy(&prompt(1, 101), tokens), Request { sampling, top_logprobs: 2, ..greedy(&prompt(2, 20), tokens) }]
}

fn outcome(answer: &Generation) -> impl PartialEq + std::fmt::Debug + use<> {
    (answer.tokens.clone(), answer.text.clone(), answer.logits_digest.clone(), answer.top_logprobs.clone())
}

/// Answers two requests side by side, and then a second turn of each on a new sequence, from the cache.
fn two_turns(engine: &mut Engine, tokens: usize) -> Vec<Generation> {
    let ids = requests(tokens).map(|request| {
        let id = engine.sequence().unwrap();
        engine.submit(id, request).unwrap();
        id
    });
    let mut answers = run_all(engine, &ids);
    for (id, request) in ids.into_iter().zip(requests(tokens / 3)) {
        let prompt = [engine.tokens(id).unwrap(), &[5, 6]].concat();
        engine.release(id);
        answers.push(answer(engine, Request { prompt, ..request }));
    }
    assert_eq!(engine.take_notices(), []);
    answers
}

/// Returns the share of drafts that were accepted with each of the options.
fn check<const COUNT: usize>(model: &Model, tokens: usize, options: [Options; COUNT]) -> [f64; COUNT] {
    let plain = Options { adapters: options[0].adapters.clone(), ..drafting(Draft::Off, 0, cpu()) };
    let expected = two_turns(&mut load(model, &plain), tokens);
    assert!(expected.iter().all(|it| (it.speculation.drafted, it.speculation.passes + 1) == (0, it.tokens.len())));
    options.map(|options| {
        let (found, mut counts) = (two_turns(&mut load(model, &options), tokens), [0; 2]);
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(outcome(found), outcome(expected), "{} with {:?}", options.draft, options.draft_model);
            assert_eq!(1 + found.speculation.passes + found.speculation.accepted, found.tokens.len());
            assert!(found.cached_tokens + 32 > expected.cached_tokens);
            counts = [counts[0] + found.speculation.accepted, counts[1] + found.speculation.drafted];
        }
        assert!(counts[1] > 0, "{} made no drafts", options.draft);
        counts[0] as f64 / counts[1] as f64
    })
}

#[test]
fn every_drafter_leaves_the_bits_of_every_kind_of_layer() {
    for name in ["llama", "qwen3moe", "gemma3", "gemma4", "qwen35", "qwen35moe"] {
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
    for name in ["qwen35", "qwen35moe"] {
        check(&open(&tiny(name)), 40, [drafting(Draft::Mtp, 3, cpu())]);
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

#[test]
fn drafters_work_on_lavapipe() {
    let device = || Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(256)), ..lavapipe() };
    let [copy, _] = check(&open(&tiny("qwen35")), 9, [Draft::Copy, Draft::Mtp].map(|it| drafting(it, 2, device())));
    assert!(copy > 0.1);
}

#[test]
fn checkpoints_and_saved_states_are_sound_after_drafts() {
    for name in ["gemma3", "qwen35"] {
        let model = open(&tiny(name));
        let (mut engine, mut plain) = (load(&model, &drafting(Draft::Ngram, 15, cpu())), load(&model, &cpu()));
        let prompt = [seeded(3, 150), seeded(3, 4)].concat();
        // Each answer ends at another place in a page, with rejected drafts beyond it.
        for tokens in 2..20 {
            let id = engine.sequence().unwrap();
            engine.submit(id, greedy(&prompt, 40)).unwrap();
            while engine.tokens(id).unwrap().len() < prompt.len() + tokens {
                engine.step().unwrap();
            }
            let mut saved = Vec::new();
            engine.save(id, &mut saved).unwrap();
            let edited = [engine.tokens(id).unwrap(), &[9]].concat();
            engine.release(id);
            let Restored::Sequence(id) = engine.restore(&mut &saved[..]).unwrap() else { panic!("it was a sequence") };
            let found = [run_all(&mut engine, &[id]).remove(0), answer(&mut engine, greedy(&edited, 3))];
            engine.release(id);
            let expected = [greedy(&prompt, 40), greedy(&edited, 3)].map(|request| answer(&mut plain, request));
            assert_eq!(found.each_ref().map(outcome), expected.each_ref().map(outcome), "{name} after {tokens}");
        }
    }
}

#[test]
fn drafts_work_with_an_adapter_within_a_budget_and_across_a_sleep() {
    let (model, adapters) = (open(&tiny("llama")), vec![tiny("llama-lora-a")]);
    let answers = [Draft::Off, Draft::Copy].map(|draft| {
        let mut engine = load(&model, &Options { adapters: adapters.clone(), ..drafting(draft, 7, cpu()) });
        let prefix = engine.prefix_with(Some(0), &seeded(4, 40)).unwrap();
        let id = engine.sequence_with(Some(prefix), Some(30)).unwrap();
        engine.submit(id, Request { max_tokens: None, ..greedy(&seeded(4, 43), 0) }).unwrap();
        (0..3).for_each(|_| drop(engine.step().unwrap()));
        engine.sleep().unwrap();
        let answer = run_all(&mut engine, &[id]).remove(0);
        assert_eq!(engine.take_notices(), []);
        answer
    });
    assert_eq!(outcome(&answers[1]), outcome(&answers[0]));
    assert!(answers[1].tokens.len() == 27 && answers[1].speculation.accepted > 5);
}

#[test]
fn a_real_model_takes_an_edit_in_few_passes_and_a_schema_keeps_its_bits() {
    let model = open(&real(SMOLLM2));
    let text = "The ferry leaves the north pier at nine, calls at both islands, and is back before the tide turns.";
    let prompt = model.tokenizer().unwrap().encode(&format!("{text}\n{text}\n{}", &text[..16])).unwrap();
    let schema = serde_json::json!({
        "type": "object",
        "properties": {"sentence": {"type": "string"}, "sentence_again": {"type": "string"}},
        "required": ["sentence", "sentence_again"],
        "additionalProperties": false,
    });
    let grammar = Some(outcore::Grammar::json(model.tokenizer().unwrap(), &schema).unwrap());
    let requests = [greedy(&prompt, 20), Request { grammar, ..greedy(&prompt, 40) }];
    let [plain, ngram, copy] = [Draft::Off, Draft::Ngram, Draft::Copy].map(|draft| {
        let mut engine = load(&model, &drafting(draft, 9, cpu()));
        requests.clone().map(|request| answer(&mut engine, request))
    });
    for found in [&ngram, &copy] {
        assert_eq!(found.each_ref().map(outcome), plain.each_ref().map(outcome));
        assert!(found[0].speculation.passes <= 4 && found[1].speculation.drafted > 0, "{found:?}");
    }
}

#[test]
fn the_multi_token_block_drafts_what_llama_cpp_does() {
    let (folder, prompt) = (tempfile::TempDir::new().unwrap(), seeded(5, 90));
    let path = folder.path().join("model.gguf");
    run(llama_cpp("llama-quantize").args([&tiny("qwen35moe.gguf"), &path]).arg("F32"));
    let mut script = Command::new(env::var_os("OUTCORE_TEST_PYTHON").unwrap());
    script.arg(in_repository("tests/multi_token_drafts.py")).arg(llama_cpp("llama-server").get_program());
    let expected: Vec<Vec<u32>> = serde_json::from_str(&run(script.arg(&path).arg(format!("{prompt:?}")))).unwrap();

    let mut engine = load(&open(&path), &Options { ubatch: Some(32), ..drafting(Draft::Mtp, 3, cpu()) });
    let (id, mut found) = (engine.sequence().unwrap(), Vec::new());
    engine.submit(id, greedy(&prompt, 100)).unwrap();
    while found.len() < 12 {
        engine.step().unwrap();
        found.extend(Some(engine.drafts(id).unwrap()).filter(|drafts| !drafts.is_empty()));
    }
    assert_eq!(found, expected[..12]);
}

#[test]
fn a_plan_counts_the_drafter_and_refuses_one_that_does_not_suit() {
    let (model, roomy) = (open(&tiny("llama")), Options { vram: Some(Bytes::mib(64)), ..lavapipe() });
    let plan = |options: &Options| planned(&model, options).unwrap().plan().clone();
    let (plain, options) = (plan(&drafting(Draft::Ngram, 4, roomy.clone())), with_model("llama", 4, roomy));
    let (with, weights) = (plan(&options), held(&plain, Tier::Vram, &[Account::Weights]));
    let taken = held(&with, Tier::Vram, &[Account::Drafter]);
    assert!(taken > weights && with.minimum_bytes.vram == plain.minimum_bytes.vram + taken);

    let refusal = |model: &Model, options: Options| match planned(model, &options) {
        Err(error @ (Error::Draft { .. } | Error::DrafterTooLarge(_))) => error.to_string(),
        other => panic!("{:?}", other.err()),
    };
    let files = Conversions::of(&tiny("llama"));
    let cases = [
        (refusal(&model, with_model("gemma3", 4, cpu())), "another vocabulary"),
        (refusal(&model, Options { draft: Draft::Mtp, ..options.clone() }), "two drafters"),
        (refusal(&model, drafting(Draft::Mtp, 4, cpu())), "no multi-token block"),
        (refusal(&open(&files.by_us(BlockType::Q8_0)), drafting(Draft::Copy, 4, cpu())), "F16 or BF16"),
        (refusal(&model, Options { vram: Some(weights), ..options.clone() }), "do not fit in --vram"),
        (refusal(&model, Options { vram: Some(taken + Bytes(1)), ..options }), "the drafter takes"),
    ];
    cases.iter().for_each(|(message, words)| assert!(message.contains(words), "{message}"));
}

#[test]
fn a_sequence_beyond_the_drafters_context_goes_on_without_it() {
    let (model, own) = (open(&tiny("llama")), open(&tiny("llama")).context());
    let options = Options { context: Some(own + 64), ..with_model("llama", 3, cpu()) };
    let mut engine = planned(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
    engine.take_notices();
    let found = answer(&mut engine, greedy(&seeded(6, own - 10), 30));
    assert!(found.tokens.len() == 30 && (3..12).contains(&found.speculation.accepted));
    assert_eq!(engine.take_notices(), [Notice::DrafterFull { context: own }]);
}

#[test]
fn idle_sequences_leave_the_drafter_its_pages() {
    let options = Options { parallel: 50, ram: Some(Bytes::mib(96)), ..with_model("llama", 3, cpu()) };
    let mut engine = load(&open(&tiny("llama")), &options);
    for seed in 0..50 {
        let id = engine.sequence().unwrap();
        assert_eq!(go_on(&mut engine, id, &seeded(seed, 11), 5).speculation.accepted, 3);
    }
    assert_eq!((engine.take_notices(), engine.statistics().speculation.accepted), (vec![], 150));
}
