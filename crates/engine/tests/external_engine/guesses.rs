//! Every kind of drafter with weights of its own, against the guesses that `tests/drafter_guesses.py` has recorded from
//! llama.cpp.

use std::collections::BTreeMap;
use std::fs;

use outcore::{Bytes, Draft, Engine, Error, Model, Numerics, Options, Request, Restored, SequenceId};
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::common::drafts::*;
use crate::common::grammars::constrained;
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
    further_guesses(engine, id, prompt, count)
}

/// As [`guesses`], for a sequence whose request is running.
fn further_guesses(
    engine: &mut Engine,
    id: SequenceId,
    prompt: usize,
    count: usize,
) -> (Vec<u32>, BTreeMap<usize, Vec<u32>>) {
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

/// A block on several streams, a drafter that reads the target's pages, and the two that take its layers' states.
#[test]
fn drafters_guess_alike_on_lavapipe() {
    let device = Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(256)), ..lavapipe() };
    let names = ["qwen4exp", "gemma4-assistant", "eagle3-gpt-oss", "dflash2-qwen35"];
    for record in records().iter().filter(|record| names.contains(&record.name.as_str())) {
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
fn after_a_restore_a_drafter_with_a_window_guesses_as_before_once_that_has_passed() {
    let model = open(&tiny("muse-glimmer"));
    let options = options(Some("drafters/dflash-muse-glimmer"), 3, cpu());
    let request = greedy(&seeded(1, 150), 100);
    let (tokens, passes) = guesses(&mut load(&model, &options), request.clone(), 60);

    let mut plain = load(&model, &drafting(Draft::Off, 0, cpu()));
    let id = plain.sequence().unwrap();
    plain.submit(id, request).unwrap();
    while plain.tokens(id).unwrap().len() < 152 {
        plain.step().unwrap();
    }
    let mut saved = Vec::new();
    plain.save(id, &mut saved).unwrap();
    let mut engine = load(&model, &options);
    let Restored::Sequence(id) = engine.restore(&mut &saved[..]).unwrap() else { panic!("it was a sequence") };
    let (found, later) = further_guesses(&mut engine, id, 150, 60);
    assert!(found[..60] == tokens[..60] && later[&3].len() == 3 && later[&3] != passes[&3]);
    // Its positions are others, and so RoPE rounds differently.
    let alike = later.range(45..).filter(|&(known, guesses)| passes.get(known) == Some(guesses)).count();
    assert!(alike >= 12, "{alike} of {later:?}");
}

#[test]
fn a_drafter_finds_its_pages_again_behind_positions_that_it_had_to_leave_out() {
    let model = open(&tiny("deep"));
    let prompt = |shared: usize, seed| [&seeded(1, 170)[..shared], &seeded(seed, 5)].concat();
    let last_guesses = |prompts: &[Vec<u32>]| {
        let mut engine = load(&model, &options(Some("drafters/eagle3-deep"), 3, cpu()));
        prompts.iter().map(|prompt| guesses(&mut engine, greedy(prompt, 100), 8).1).collect::<Vec<_>>().pop()
    };
    // The model finds 96 tokens in its cache. The drafter's pages end one token later, so it lacks the last 15 of those.
    let with_a_gap = last_guesses(&[prompt(96, 2), prompt(170, 4)]);
    assert_ne!(with_a_gap, last_guesses(&[prompt(170, 4)]));
    assert_eq!(with_a_gap, last_guesses(&[prompt(96, 2), prompt(170, 3), prompt(170, 4)]));
}

#[test]
fn drafters_go_on_after_tokens_that_a_grammar_forces() {
    let names = ["deepseek4", "eagle3-gpt-oss", "dflash-muse-glimmer"];
    for record in records().iter().filter(|record| names.contains(&record.name.as_str())) {
        let (model, options) = record.first_form(cpu());
        let [plain, drafted] = [drafting(Draft::Off, 0, cpu()), options].map(|options| {
            let mut engine = load(&model, &options);
            let answer = answer(&mut engine, constrained(&model, 1));
            assert_eq!(engine.take_notices(), []);
            answer
        });
        assert_eq!(outcome(&drafted), outcome(&plain), "{}", record.name);
        assert!(drafted.speculation.drafted > 0, "{}", record.name);
    }
}

#[test]
fn a_drafter_of_another_model_is_refused_with_both_figures() {
    let cases = [
        ("qwen35.gguf", "mtp-qwen35moe.gguf", "an architecture of qwen35moe, and the model has qwen35"),
        ("qwen3", "gemma4-assistant", "an architecture of gemma4, and the model has qwen3"),
        ("gemma4", "gemma4moe-assistant.gguf", "KV heads of 2, and the model has 1"),
        ("qwen3.gguf", "dflash-qwen35.gguf", "a width of 128, and the model has 256"),
        ("gemma4", "dflash-qwen35", "a count of layers of 4, and the model has 5"),
        ("qwen2.gguf", "dflash-gemma4.gguf", "at least 4 layers, and the model has 2"),
        ("llama", "eagle3-deep", "a width of 256, and the model has 192"),
        ("qwen4exp", "dflash-qwen35", "one residual stream, and the model has several"),
    ];
    for (model, drafter, words) in cases {
        let error = planned(&open(&tiny(model)), &with_model(&format!("drafters/{drafter}"), 3, cpu())).err().unwrap();
        assert!(matches!(error, Error::Draft { .. }) && error.to_string().contains(words), "{error}");
    }
}

/// A copy of a tiny drafter's folder, with these fields of `config.json` in place of its own.
fn with_fields(drafter: &str, fields: &serde_json::Value) -> (TempDir, Options) {
    let (from, folder) = (tiny(&format!("drafters/{drafter}")), TempDir::new().unwrap());
    fs::copy(from.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let mut config: serde_json::Map<_, _> =
        serde_json::from_slice(&fs::read(from.join("config.json")).unwrap()).unwrap();
    config.extend(fields.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), json!(config).to_string()).unwrap();
    let options = Options { draft_model: Some(folder.path().into()), ..options(None, 4, cpu()) };
    (folder, options)
}

#[test]
fn published_settings_mean_what_their_authors_do() {
    let guessed = |model: &str, drafter: &str, fields| {
        let (_folder, options) = with_fields(drafter, &fields);
        guesses(&mut load(&open(&tiny(model)), &options), greedy(&seeded(1, 50), 100), 8).1
    };
    // NVIDIA's files name the layers whose results they take. These are the usual ones.
    let nvidia = |ids| {
        let own = json!({
            "eagle_aux_hidden_state_layer_ids": ids, "use_aux_hidden_state": true, "use_mtp_layernorm": false,
            "use_input_layernorm_in_first_layer": true, "use_last_layernorm": true, "next_layer_regular": true,
        });
        guessed("deep", "eagle3-deep", json!({"eagle_config": own, "tie_word_embeddings": true}))
    };
    let usual = guessed("deep", "eagle3-deep", json!({}));
    assert!(nvidia([1, 3, 4]) == usual && nvidia([2, 4, 5]) == usual && nvidia([2, 3, 4]) != usual);

    // Unless DFlash's settings say, only its layers with a window are causal.
    let masked = |kinds: [&str; 2]| {
        [json!(null), json!(true), json!(false)].map(|is_causal| {
            let fields = json!({
                "layer_types": kinds, "use_sliding_window": true, "sliding_window": 40, "is_causal": is_causal,
                "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "max_window_layers": 5, "attention_bias": false,
            });
            guessed("qwen35", "dflash-qwen35", fields)
        })
    };
    let [unsaid, causal, full] = masked(["sliding_attention"; 2]);
    assert!(unsaid == causal && unsaid != full);
    let [unsaid, causal, full] = masked(["sliding_attention", "full_attention"]);
    assert!(unsaid != causal && unsaid != full);
}

#[test]
fn what_is_not_implemented_of_a_drafter_is_refused_by_name() {
    let dflash = |name: &str| json!({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1], name: 0.5}});
    for (model, drafter, fields, words) in [
        ("deep", "eagle3-deep", json!({"fc_norm": true}), "fc_norm"),
        ("deep", "eagle3-deep", json!({"eagle_config": {"use_aux_hidden_state": false}}), "use_aux_hidden_state"),
        ("deep", "eagle3-deep", json!({"num_hidden_layers": 2}), "2 layers of EAGLE-3"),
        ("deep", "eagle3-deep", json!({"vocab_size": 600}), "a vocabulary of 600, and the model has 512"),
        ("qwen35", "dflash-qwen35", json!({"architectures": ["Qwen3DSparkModel"]}), "DSpark"),
        ("qwen35", "dflash-qwen35", dflash("attention_value_scale"), "attention_value_scale"),
        ("qwen35", "dflash-qwen35", dflash("causal_head"), "causal_head"),
    ] {
        let (_folder, options) = with_fields(drafter, &fields);
        assert_refused(planned(&open(&tiny(model)), &options), words);
    }
}

#[test]
fn a_drafter_does_not_open_as_a_model() {
    for (file, kind) in [
        ("mtp-qwen35moe-shared.gguf", "a multi-token block"),
        ("mtp-deepseek4.gguf", "a multi-token block"),
        ("gemma4-assistant.gguf", "Gemma 4's assistant"),
        ("gemma4-assistant", "Gemma 4's assistant"),
        ("eagle3-gpt-oss", "an EAGLE-3 model"),
        ("dflash-muse-glimmer", "a DFlash model"),
        ("dflash2-qwen35.gguf", "a DFlash2 model"),
    ] {
        let message = Model::open(&tiny(&format!("drafters/{file}"))).err().unwrap().to_string();
        assert!(message.contains(kind) && message.contains("--model-draft"), "{message}");
    }
}
