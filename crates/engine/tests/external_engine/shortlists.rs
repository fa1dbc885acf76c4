//! Drafters' shortlists, and the guesses that a GPU makes from them with no trip to the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use outcore::{Account, Bytes, Draft, Engine, Model, Numerics, Options, Request, Rig, Sampling, Tier};
use outcore_ops::tamper::Tamper;

use crate::common::drafts::*;
use crate::common::grammars::constrained;
use crate::fixtures::*;

const DEPTH: usize = 4;

#[derive(Default)]
struct StepCounter(AtomicUsize);

impl Tamper for StepCounter {
    fn before_step(&self) -> Result<(), outcore_ops::Error> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

/// An engine, and the count of its drafter's steps.
fn counted(model: &Model, options: &Options) -> (Engine, Arc<StepCounter>) {
    let counter = Arc::new(StepCounter::default());
    use_rig(Rig { tamper_drafter: Some(counter.clone()), ..usual_rig() });
    (load(model, options), counter)
}

fn is_thorough() -> bool {
    std::env::var_os("OUTCORE_TEST_THOROUGH").is_some()
}

fn gpu() -> Options {
    Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(256)), ..lavapipe() }
}

/// Runs requests side by side. Returns each one's chains of guesses, and how many steps the drafter has taken.
fn chains_of(
    engine: &mut Engine,
    counter: &StepCounter,
    requests: &[Request],
    steps: usize,
) -> (Vec<Vec<Vec<u32>>>, usize) {
    let submit = |request: &Request| {
        let id = engine.sequence().unwrap();
        engine.submit(id, request.clone()).unwrap();
        id
    };
    let ids: Vec<_> = requests.iter().map(submit).collect();
    while ids.iter().zip(requests).any(|(&id, request)| engine.tokens(id).unwrap().len() == request.prompt.len()) {
        engine.step().unwrap();
    }
    counter.0.store(0, Ordering::Relaxed);
    let mut chains = vec![Vec::new(); ids.len()];
    for _ in 0..steps {
        engine.step().unwrap();
        chains.iter_mut().zip(&ids).for_each(|(chains, &id)| chains.push(engine.drafts(id).unwrap()));
    }
    let drafter_steps = counter.0.load(Ordering::Relaxed);
    ids.into_iter().for_each(|id| engine.release(id));
    (chains, drafter_steps)
}

#[test]
fn one_step_of_a_gpu_makes_the_guesses_that_the_host_makes_one_by_one() {
    const STEPS: usize = 8;
    let sampling = Sampling { temperature: 0.9, top_k: 20, seed: 3, ..Sampling::default() };
    // The guesses cross the ends of a page and of a segment.
    let requests = [
        greedy(&seeded(1, 120), 100),
        Request { sampling, logit_bias: vec![(40, 1.0)], ..greedy(&seeded(2, 10), 100) },
    ];
    let drafters =
        [("qwen35", None), ("gemma4", Some("drafters/gemma4-assistant")), ("deep", Some("drafters/eagle3-deep"))];
    for (model, drafter) in drafters.into_iter().take(if is_thorough() { 3 } else { 1 }) {
        let [(expected, host_steps), (found, gpu_steps)] = [cpu(), gpu()].map(|device| {
            let options = Options { draft_model: drafter.map(tiny), ..drafting(Draft::Mtp, DEPTH, device) };
            let (mut engine, counter) = counted(&open(&tiny(model)), &options);
            chains_of(&mut engine, &counter, &requests, STEPS)
        });
        assert_eq!((host_steps, gpu_steps), (STEPS * DEPTH, STEPS), "{model}");
        assert!(expected.iter().flatten().all(|chain| chain.len() == DEPTH), "{model}: {expected:?}");
        assert_eq!(found[0], expected[0], "{model}");
        let alike = found[1].iter().zip(&expected[1]).filter(|(found, expected)| found == expected).count();
        assert!(alike >= STEPS - 1, "{model}: {found:?} for {expected:?}");
    }
    if is_thorough() {
        check_right_guesses_and_a_grammar();
    }
}

/// The model drafts for itself, so that its guesses are right and their pages are kept. It has sliding windows.
fn check_right_guesses_and_a_grammar() {
    let model = open(&tiny("gemma3"));
    let options = with_model("gemma3", DEPTH, gpu());
    let [accepted] = check(&model, 18, [options.clone()]);
    assert!(accepted > 0.7, "{accepted}");

    let plain = answer(&mut load(&model, &cpu()), constrained(&model, 1));
    let drafted = answer(&mut load(&model, &options), constrained(&model, 1));
    assert!(outcome(&drafted) == outcome(&plain) && drafted.speculation.accepted > 0, "{drafted:?}");
}

/// A model drafts for itself, so only its shortlists can make a greedy guess wrong. Returns the share of right guesses for
/// each text.
fn agreement(name: &str, device: Options, texts: &[&str], tokens: usize) -> Vec<f64> {
    let model = open(&real(name));
    let options = Options { draft_model: Some(real(name)), context: Some(256), ..drafting(Draft::Auto, 3, device) };
    let plan = planned(&model, &options).unwrap().plan().clone();
    let weights = held(&plan, Tier::Vram, &[Account::Weights]);
    if weights > Bytes::ZERO {
        assert!(held(&plan, Tier::Vram, &[Account::Drafter]) < weights, "the drafter has the whole matrix in VRAM");
    }
    let mut engine = load(&model, &options);
    let share = |text: &&str| {
        let prompt = model.tokenizer().unwrap().encode(text).unwrap();
        let counts = answer(&mut engine, greedy(&prompt, tokens)).speculation;
        assert!(counts.drafted >= tokens / 2);
        counts.accepted as f64 / counts.drafted as f64
    };
    texts.iter().map(share).collect()
}

#[test]
fn a_rough_output_matrix_finds_the_best_token_in_any_language() {
    let texts = ["The harbour was built in 1850, when", "def parse_header(line):\n    ", "长城是中国古代的"];
    let mut shares = agreement(SMOLLM2, cpu(), &texts, 17);
    if is_thorough() {
        // Granite's width allows two bits.
        shares.extend(agreement(GRANITE, cpu(), &texts, 40));
        shares.extend(agreement(SMOLLM2, Options { vram: Some(Bytes::mib(2048)), ..gpu() }, &texts[2..], 9));
    }
    assert!(shares.iter().all(|&share| share > 0.85), "{shares:?}");
    println!("{shares:?}");
}
