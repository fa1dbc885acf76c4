//! Several cards give one card's bits. Each is a logical device of lavapipe here.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use outcore::{
    Account, BackendError, BlockType, Bytes, CardUse, Device, Draft, Engine, Features, Model, Notice, Numerics,
    Options, OtherCard, Rates, Rig, Runtime, Setup, Tier, Usage,
};
use outcore_ops::tamper::Tamper;

use crate::fixtures::*;

const ROOMY: Bytes = Bytes::mib(256);

fn one_card() -> Options {
    Options { vram: Some(ROOMY), context: Some(200), ubatch: Some(80), ..lavapipe() }
}

fn with_others(budgets: &[Bytes], first: Options) -> Options {
    let Device::Vulkan(index) = first.device else { unreachable!("lavapipe is a card") };
    let other_cards = budgets.iter().map(|&vram| OtherCard { index, vram: Some(vram), is_optional: false }).collect();
    Options { other_cards, ..first }
}

fn digest(engine: &mut Engine) -> String {
    answer(engine, greedy(&seeded(1, 90), 4)).logits_digest
}

#[test]
fn two_cards_give_one_cards_bits_for_each_kind_of_layer() {
    for name in
        ["qwen3", "qwen3moe", "gemma4", "gemma4moe", "gpt-oss", "qwen35moe", "nemotron-h-moe", "qwen4exp", "deepseek4"]
    {
        let model = open(&tiny(name));
        let mut engine = load(&model, &with_others(&[ROOMY], one_card()));
        assert_eq!(digest(&mut engine), digest(&mut load(&model, &one_card())), "{name}");
        let cards = engine.statistics().cards;
        assert!(
            cards.len() == 2 && cards.iter().all(|card| card.allocated >= card.weights && card.weights > Bytes::ZERO)
        );
    }
}

#[test]
fn an_adapter_reaches_the_other_card() {
    let model = open(&tiny("llama"));
    let digests = [&[][..], &[ROOMY]].map(|others| {
        let mut engine =
            load(&model, &with_others(others, Options { adapters: vec![tiny("llama-lora-a")], ..one_card() }));
        let id = engine.sequence().unwrap();
        engine.set_adapter(id, Some(0)).unwrap();
        go_on(&mut engine, id, &seeded(1, 40), 3).logits_digest
    });
    assert_eq!(digests[0], digests[1]);
}

/// A budget for a card's working memory, and so many hundredths of the weights.
fn holding(model: &Model, share: u64) -> Bytes {
    let plan = planned(model, &one_card()).unwrap().plan().clone();
    let weights = held(&plan, Tier::Vram, &[Account::Weights, Account::Experts]);
    plan.bytes.vram - weights + Bytes(weights.0 * share / 100)
}

#[test]
fn three_small_cards_keep_their_budgets_across_a_sleep() {
    use_rates(Rates { op_seconds: 0.0, ..SERVER });
    for name in ["deep", "deepmoe"] {
        let files = Conversions::of(&tiny(name));
        let model = open(&files.by_us(BlockType::Q8_0));
        let expected = digest(&mut load(&model, &one_card()));
        let budgets = [4, 1, 8].map(|share| holding(&model, share));
        let mut engine = load(&model, &with_others(&budgets[1..], Options { vram: Some(budgets[0]), ..one_card() }));
        assert_eq!(digest(&mut engine), expected, "{name}");
        let cards = engine.statistics().cards;
        assert_eq!(Vec::from_iter(cards.iter().map(|card| card.budget)), budgets);
        assert!(cards.iter().all(|card| card.allocated <= card.budget));
        let streams = |card: &CardUse| card.accounts.iter().any(|entry| entry.account == Account::PrefillWorkspace);
        assert!(cards[1..].iter().any(streams), "{cards:?}");

        engine.sleep().unwrap();
        assert!(engine.statistics().cards.iter().all(|card| card.allocated == Bytes::ZERO));
        let request = greedy(&seeded(2, 70), 3);
        let alone = answer(&mut load(&model, &one_card()), request.clone());
        assert_eq!(answer(&mut engine, request).logits_digest, alone.logits_digest);
    }
}

#[test]
fn an_optional_card_is_added_only_where_it_pays() {
    let files = Conversions::of(&tiny("deep"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let cards = |vram| {
        let mut options = with_others(&[ROOMY], Options { vram: Some(vram), ..one_card() });
        options.other_cards[0].is_optional = true;
        planned(&model, &options).unwrap().cards().len()
    };
    assert_eq!([ROOMY, holding(&model, 95)].map(cards), [1, 1]);

    let model = Conversions::of(&real(SMOLLM2));
    let model = open(&model.by_us(BlockType::Q8_0));
    let mut options = with_others(&[ROOMY], Options { vram: Some(holding(&model, 30)), ..one_card() });
    options.other_cards[0].is_optional = true;
    assert_eq!(planned(&model, &options).unwrap().cards().len(), 2);
}

#[test]
fn unlike_cards_use_the_arithmetic_that_they_share() {
    let files = Conversions::of(&tiny("qwen3"));
    let portable = Options { numerics: Numerics::Portable, ..one_card() };
    // Quantized matrices have the same bits on any card, so the first keeps its own arithmetic for attention.
    for (kind, alone, notices) in
        [(BlockType::F16, portable, vec![Notice::SharedArithmetic]), (BlockType::Q8_0, one_card(), vec![])]
    {
        let model = open(&files.by_us(kind));
        let expected = digest(&mut load(&model, &alone));
        use_rig(Rig { features_of_other_cards: Some(Features::NONE), ..usual_rig() });
        let mut engine = load_noting(&model, &with_others(&[ROOMY], one_card()));
        assert_eq!((engine.take_notices(), digest(&mut engine)), (notices, expected));
    }
}

/// Fails the step with this number, from 0, and for a lost device every later one.
struct Failing {
    at: usize,
    is_lost: bool,
    steps: AtomicUsize,
}

impl Tamper for Failing {
    fn before_step(&self) -> Result<(), BackendError> {
        match self.steps.fetch_add(1, Ordering::Relaxed) {
            step if self.is_lost && step >= self.at => Err(BackendError::DeviceLost),
            step if step == self.at => Err(BackendError::DriverFull("go on")),
            _ => Ok(()),
        }
    }
}

#[test]
fn losing_either_card_is_a_clean_error_and_a_passing_failure_costs_one_step() {
    let model = open(&tiny("qwen3moe"));
    let expected = digest(&mut load(&model, &one_card()));
    for (on_first, is_lost) in [(true, true), (false, true), (true, false), (false, false)] {
        let failing: Arc<dyn Tamper> = Arc::new(Failing { at: 2, is_lost, steps: AtomicUsize::new(0) });
        let [tamper, tamper_other_cards] = [on_first, !on_first].map(|fails| fails.then(|| failing.clone()));
        use_rig(Rig { tamper, tamper_other_cards, ..usual_rig() });
        let mut engine = load(&model, &with_others(&[ROOMY], one_card()));
        let id = engine.sequence().unwrap();
        let error = engine.generate(id, greedy(&seeded(2, 20), 9), &mut |_| Continue(())).unwrap_err();
        assert_eq!(error.is_device_lost(), is_lost, "{error}");
        if !is_lost {
            assert!(error.to_string().contains("go on"), "{error}");
            engine.release(id);
            assert_eq!(digest(&mut engine), expected);
        }
    }
}

#[test]
fn a_card_that_cannot_take_its_part_is_named() {
    let model = open(&tiny("qwen3"));
    assert_refused(planned(&model, &with_others(&[Bytes(1000)], one_card())), "on vulkan:");
    assert_refused(planned(&model, &with_others(&[ROOMY; 9], one_card())), "10 cards for a model with 2 layers");
    assert_refused(
        planned(&model, &Options { device: Device::Cpu, ..with_others(&[ROOMY], one_card()) }),
        "cpu with other cards",
    );
}

#[test]
fn a_drafter_and_each_model_of_a_runtime_leave_pinned_ram_and_other_cards_to_the_next() {
    let path = tiny("deep").with_extension("gguf");
    let model = open(&path);
    let limited = Options {
        vram: Some(Bytes::mib(64)),
        max_pinned: Some(Bytes::mib(12)),
        context: Some(2048),
        parallel: 8,
        ..lavapipe()
    };
    planned(&model, &Options { draft: Draft::Auto, draft_model: Some(path), ..limited }).unwrap();

    let model = open(&tiny("deepmoe").with_extension("gguf"));
    let machine =
        Options { vram: Some(Bytes::mib(8)), max_pinned: Some(Bytes::mib(24)), context: Some(32), ..lavapipe() };
    for machine in [machine.clone(), with_others(&[Bytes::mib(5)], machine)] {
        let runtime = Runtime::new(&machine).unwrap();
        let Usage { vram, ram, .. } = runtime.budgets();
        let half = Options { vram: Some(Bytes(vram.0 / 2)), ram: Some(Bytes(ram.0 / 2)), ..machine };
        let _both = [(); 2].map(|()| Setup::with_runtime(&runtime, &model, &half).unwrap());
    }
}
