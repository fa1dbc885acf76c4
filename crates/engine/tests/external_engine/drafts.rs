//! Drafters on lavapipe and on a real model.

use outcore::{Account, BlockType, Bytes, Draft, Error, Model, Numerics, Options, Request, Tier};

use crate::common::drafts::*;
use crate::fixtures::*;

#[test]
fn drafters_work_on_lavapipe() {
    let device = || Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(256)), ..lavapipe() };
    let [copy, _] = check(&open(&tiny("qwen35")), 9, [Draft::Copy, Draft::Mtp].map(|it| drafting(it, 2, device())));
    assert!(copy > 0.1);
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
    // Under the schema, the copy's guesses keep to it.
    assert!(2 * copy[1].speculation.accepted > copy[1].speculation.drafted, "{copy:?}");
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
        (refusal(&model, Options { draft: Draft::Copy, ..options.clone() }), "two drafters"),
        (refusal(&model, Options { draft: Draft::Mtp, ..options.clone() }), "--model-draft has no multi-token block"),
        (refusal(&model, drafting(Draft::Mtp, 4, cpu())), "no multi-token block"),
        (refusal(&open(&files.by_us(BlockType::Q8_0)), drafting(Draft::Copy, 4, cpu())), "F16 or BF16"),
        (refusal(&model, Options { vram: Some(weights), ..options.clone() }), "do not fit in --vram"),
        (refusal(&model, Options { vram: Some(taken + Bytes(1)), ..options }), "the drafter takes"),
    ];
    cases.iter().for_each(|(message, words)| assert!(message.contains(words), "{message}"));
}

#[test]
fn a_drafter_that_nobody_asked_for_does_not_keep_the_model_asleep() {
    let model = open(&tiny("qwen35"));
    let options = Options { draft: Draft::Auto, vram: Some(Bytes::mib(256)), context: Some(256), ..lavapipe() };
    let mut engine = load(&model, &options);
    assert!(held(engine.plan(), Tier::Vram, &[Account::Drafter]) > Bytes::ZERO);
    engine.sleep().unwrap();
    let least = engine.plan().minimum_bytes.vram;
    engine.wake(Some(least + Bytes(least.0 / 2))).unwrap();
    assert!(engine.take_notices().contains(&outcore::Notice::DrafterLacksMemory));
}
