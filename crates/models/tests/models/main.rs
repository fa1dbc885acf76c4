//! Tests on the tiny models that `tests/tiny_models.py` makes with transformers.

mod float;
mod refusals;

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use outcore_formats::{BlockType, ModelFile, Settings, write_quantized};
use serde::Deserialize;
use tempfile::TempDir;

const MODELS: [&str; 4] = ["llama", "qwen3", "qwen3moe", "granitemoe"];

fn tiny(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-data/tiny").join(name);
    assert!(folder.is_dir(), "{} is missing: run tools/test", folder.display());
    folder
}

/// Writes `model` as a GGUF file with some settings replaced, and opens that.
fn rewritten(model: &ModelFile, changes: &Settings, folder: &TempDir) -> ModelFile {
    let path = folder.path().join("model.gguf");
    write_quantized(model, changes, BlockType::F16, &path, &mut |_, _| ControlFlow::Continue(())).unwrap();
    ModelFile::open(&path).unwrap()
}

#[derive(Deserialize)]
struct Expected {
    prompt_tokens: Vec<usize>,
    tokens: Vec<usize>,
    top_logprobs: Vec<Vec<(usize, f32)>>,
    rope_frequencies: Vec<f32>,
    rope_magnitude: f32,
}

fn expected(name: &str) -> Expected {
    serde_json::from_slice(&fs::read(tiny(name).join("expected.json")).unwrap()).unwrap()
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
    for name in MODELS {
        let (file, expected) = (ModelFile::open(&tiny(name)).unwrap(), expected(name));
        let error = logprob_error(&file, &expected);
        assert!(error < 1e-3, "{name} from safetensors is off by {error}");
        // F16 rounds the weights that are stored as F32.
        let error = logprob_error(&rewritten(&file, &Settings::new(), &TempDir::new().unwrap()), &expected);
        assert!(error < 2e-2, "{name} from GGUF is off by {error}");
    }
}

/// A short prompt hardly turns the slow pairs, and those are the ones that scaling changes.
#[test]
fn rope_scalings_give_the_frequencies_of_transformers() {
    for name in MODELS {
        let (rope, expected) =
            (outcore_models::build(&ModelFile::open(&tiny(name)).unwrap()).unwrap().rope, expected(name));
        assert_eq!(rope.frequencies.len(), expected.rope_frequencies.len());
        let pairs = rope.frequencies.iter().zip(&expected.rope_frequencies);
        for (ours, theirs) in pairs.chain([(&rope.magnitude, &expected.rope_magnitude)]) {
            assert!((ours / theirs - 1.0).abs() < 1e-6, "{name}: {ours} is not {theirs}");
        }
    }
}
