//! Tests on the tiny models that `tests/tiny_models.py` makes with transformers.

#[path = "../common/mod.rs"]
mod common;
mod float;
mod float_sparse;
mod mutation;

use std::fs;
use std::path::{Path, PathBuf};

use outcore_formats::{ModelFile, Settings};
use serde::Deserialize;
use tempfile::TempDir;

use crate::common::{rewritten, write_with};

const MODELS: [&str; 30] = [
    "llama",
    "qwen3",
    "qwen3moe",
    "granitemoe",
    "qwen2",
    "mistral",
    "internlm2",
    "gemma3",
    "gemma4",
    "gemma4moe",
    "gpt-oss",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "nemotron-h",
    "nemotron-h-moe",
    "glm4moe",
    "minimax-m2",
    "laguna",
    "muse-glimmer",
    "mistral3",
    "smollm3",
    "glm4v-moe",
    "laguna-m",
    "deepseek2",
    "deepseek3",
    "glm4moe-lite",
    "qwen4exp",
    "deepseek4",
    "glm5-next",
];

fn tiny(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-data/tiny").join(name);
    assert!(folder.is_dir(), "{} is missing: run tools/test", folder.display());
    folder
}

#[derive(Deserialize)]
struct Expected {
    prompt_tokens: Vec<usize>,
    tokens: Vec<usize>,
    top_logprobs: Vec<Vec<(usize, f32)>>,
    rope_frequencies: Option<Vec<f32>>,
    rope_magnitude: Option<f32>,
}

fn expected(name: &str) -> Expected {
    serde_json::from_slice(&fs::read(tiny(name).join("expected.json")).unwrap()).unwrap()
}

/// llama.cpp's converter drops some settings, and then transformers has been run without them too.
fn expected_of_gguf(name: &str) -> Expected {
    fs::read(tiny(name).join("expected-gguf.json"))
        .map_or_else(|_| expected(name), |bytes| serde_json::from_slice(&bytes).unwrap())
}

/// The greatest difference from transformers among the five best logprobs of all steps.
fn logprob_error(file: &ModelFile, expected: &Expected) -> f32 {
    let graph = outcore_models::build(file).unwrap();
    let logits = float::logits(file, &graph, &[&expected.prompt_tokens[..], &expected.tokens].concat());
    let steps = logits[expected.prompt_tokens.len() - 1..].iter().zip(&expected.top_logprobs);
    let errors = steps.flat_map(|(logits, best)| {
        let probabilities = float::softmax(logits);
        best.iter().map(move |&(id, logprob)| (probabilities[id].ln() - logprob).abs())
    });
    errors.max_by(f32::total_cmp).unwrap()
}

#[test]
fn graphs_compute_what_transformers_does() {
    let mut faults = Vec::new();
    for name in MODELS {
        let (folder, scratch) = (ModelFile::open(&tiny(name)).unwrap(), TempDir::new().unwrap());
        let mut check = |file: &ModelFile, form: &str, expected: Expected, most: f32| {
            let error = logprob_error(file, &expected);
            faults.extend((error > most || error.is_nan()).then(|| format!("{name} from {form} is off by {error}")));
        };
        check(
            &ModelFile::open(&tiny(name).with_extension("gguf")).unwrap(),
            "llama.cpp's GGUF",
            expected_of_gguf(name),
            1e-3,
        );
        check(&folder, "safetensors", expected(name), 1e-3);
        // F16 rounds the weights that are stored as F32.
        check(&rewritten(&folder, &Settings::new(), &scratch), "our GGUF", expected(name), 2e-2);
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// llama.cpp's converter does not know this variant.
#[test]
fn qwen4_without_experts_computes_what_transformers_does() {
    let error = logprob_error(&ModelFile::open(&tiny("qwen4")).unwrap(), &expected("qwen4"));
    assert!(error < 1e-3, "{error}");
}

/// A short prompt hardly turns the slow pairs, and those are the ones that scaling changes.
#[test]
fn rope_scalings_give_the_frequencies_of_transformers() {
    for name in MODELS {
        let Expected { rope_frequencies: Some(frequencies), rope_magnitude: Some(magnitude), .. } = expected(name)
        else {
            continue;
        };
        // Where layers with a window have a RoPE of their own, it is the other that is scaled.
        let graph = outcore_models::build(&ModelFile::open(&tiny(name)).unwrap()).unwrap();
        let of_full_attention = graph.full_attentions().next().map(|layer| &graph.ropes[layer.heads.rope.0]);
        let rope = of_full_attention.or(graph.ropes.last()).unwrap();
        assert_eq!(rope.frequencies.len(), frequencies.len());
        for (ours, theirs) in rope.frequencies.iter().zip(&frequencies).chain([(&rope.magnitude, &magnitude)]) {
            assert!((ours - theirs).abs() <= 1e-6 * theirs, "{name}: {ours} is not {theirs}");
        }
    }
}
