//! Every kind of drafter with weights of its own, against the guesses that `tests/drafter_guesses.py` has recorded from
//! llama.cpp.

use std::collections::BTreeMap;
use std::fs;

use outcore::{Bytes, Draft, Engine, Error, Model, Numerics, Options, Request};
use serde::Deserialize;

use crate::common::drafts::*;
use crate::fixtures::*;

/// That script explains the fields.
#[derive(Deserialize)]
struct Record {
    #[serde(skip)]
    name: String,
    forms: Vec<(String, Option<String>)>,
    depth: usize,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    passes: BTreeMap<usize, Vec<u32>>,
}

fn records() -> Vec<Record> {
    let read = |file: fs::DirEntry| Record {
        name: file.file_name().into_string().unwrap().replace(".json", ""),
        ..serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap()
    };
    let files = fs::read_dir(in_repository("tests/reference/guesses")).unwrap();
    let records: Vec<Record> = files.map(Result::unwrap).map(read).collect();
    assert!(records.len() >= 10);
    records
}

/// Under `auto`, some of the guesses would be those of n-grams.
fn options(drafter: Option<&str>, depth: usize, device: Options) -> Options {
    Options { draft_model: drafter.map(tiny), ..drafting(Draft::Mtp, depth, device) }
}

impl Record {
    fn first_form(&self, device: Options) -> (Model, Options) {
        let (model, drafter) = &self.forms[0];
        (open(&tiny(model)), options(drafter.as_deref(), self.depth, device))
    }

    fn assert_guessed_by(&self, model: &Model, options: Options, form: &str) {
        let mut engine = load(model, &Options { ubatch: Some(32), ..options });
        let (tokens, passes) = guesses(&mut engine, greedy(&self.prompt, 100), self.tokens.len());
        assert_eq!(tokens[..self.tokens.len()], self.tokens, "{form}");
        let recorded = |(&known, expected): (&usize, &Vec<u32>)| (known, passes[&known][..expected.len()].to_vec());
        assert_eq!(self.passes.iter().map(recorded).collect::<BTreeMap<_, _>>(), self.passes, "{form}");
    }
}

/// Steps until an answer has so many tokens. Returns those, and each pass's guesses by the count of tokens before it.
fn guesses(engine: &mut Engine, request: Request, count: usize) -> (Vec<u32>, BTreeMap<usize, Vec<u32>>) {
    let id = engine.sequence().unwrap();
    let prompt = request.prompt.len();
    engine.submit(id, request).unwrap();
    let mut passes = BTreeMap::new();
    loop {
        let answered = engine.tokens(id).unwrap()[prompt..].to_vec();
        if answered.len() >= count {
            engine.release(id);
            return (answered, passes);
        }
        engine.step().unwrap();
        passes.insert(answered.len(), engine.drafts(id).unwrap());
    }
}

/// With only three tokens to choose from, a random drafter is right now and then.
fn among_three(prompt: &[u32], tokens: usize) -> Request {
    Request { logit_bias: [40, 41, 42].map(|id| (id, 100.0)).into(), ..greedy(prompt, tokens) }
}

#[test]
fn each_drafter_guesses_what_llama_cpp_does() {
    for record in records() {
        let deep_passes = record.passes.values().filter(|guesses| guesses.len() >= 3).count();
        assert!(deep_passes >= 3, "{} has too few guesses to show anything", record.name);
        for (model, drafter) in &record.forms {
            let options = options(drafter.as_deref(), record.depth, cpu());
            record.assert_guessed_by(&open(&tiny(model)), options, &format!("{model} with {drafter:?}"));
        }
    }
}

/// A block on several streams, and a drafter that reads the target's pages.
#[test]
fn drafters_guess_alike_on_lavapipe() {
    let device = Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(256)), ..lavapipe() };
    for record in records().iter().filter(|record| ["qwen4exp", "gemma4-assistant"].contains(&record.name.as_str())) {
        let (model, options) = record.first_form(device.clone());
        record.assert_guessed_by(&model, options, &record.name);
    }
}

#[test]
fn no_drafter_changes_the_digest() {
    for record in records() {
        let (model, options) = record.first_form(cpu());
        check(&model, 12, [options]);
    }
}

#[test]
fn right_guesses_leave_a_drafter_as_a_prompt_of_them_would() {
    let mut accepted = 0;
    for record in records() {
        let (model, options) = record.first_form(cpu());
        let request = among_three(&record.prompt, 40);
        let plain = answer(&mut load(&model, &drafting(Draft::Off, 0, cpu())), request.clone());
        let drafted = answer(&mut load(&model, &options), request.clone());
        assert_eq!(outcome(&drafted), outcome(&plain), "{}", record.name);
        accepted += drafted.speculation.accepted;

        let (tokens, passes) = guesses(&mut load(&model, &options), request, 24);
        let (&known, expected) = passes.last_key_value().unwrap();
        let longer = among_three(&[&record.prompt, &tokens[..known - 1]].concat(), 40);
        assert_eq!(guesses(&mut load(&model, &options), longer, 2).1[&1], *expected, "{}", record.name);
    }
    assert!(accepted > 50, "{accepted}");
}

#[test]
fn a_drafter_of_another_model_is_refused_with_both_figures() {
    let cases = [
        ("qwen35.gguf", "mtp-qwen35moe.gguf", "an architecture of qwen35moe, and the model has qwen35"),
        ("qwen3", "gemma4-assistant", "an architecture of gemma4, and the model has qwen3"),
        ("gemma4", "gemma4moe-assistant.gguf", "KV heads of 2, and the model has 1"),
    ];
    for (model, drafter, words) in cases {
        let error = planned(&open(&tiny(model)), &with_model(&format!("drafters/{drafter}"), 3, cpu())).err().unwrap();
        assert!(matches!(error, Error::Draft { .. }) && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_drafter_does_not_open_as_a_model() {
    for (file, kind) in [
        ("mtp-qwen35moe-shared.gguf", "a multi-token block"),
        ("mtp-deepseek4.gguf", "a multi-token block"),
        ("gemma4-assistant.gguf", "Gemma 4's assistant"),
        ("gemma4-assistant", "Gemma 4's assistant"),
    ] {
        let message = Model::open(&tiny(&format!("drafters/{file}"))).err().unwrap().to_string();
        assert!(message.contains(kind) && message.contains("--model-draft"), "{message}");
    }
}
