//! Quantized safetensors, against the floats that llama.cpp's converter made of them.

use std::ops::ControlFlow::Continue;
use std::path::Path;

use outcore::{BlockType, Generation, Numerics, Options, Request};
use tempfile::TempDir;

use crate::fixtures::*;

/// Two tokens after a short prompt, with any first adapter.
fn short_answer(model: &Path, options: &Options) -> Generation {
    let mut engine = load(&open(model), options);
    let sequence = engine.sequence().unwrap();
    engine.set_adapter(sequence, options.adapters.first().map(|_| 0)).unwrap();
    let request = Request { top_logprobs: 5, ..greedy(&seeded(1, 40), 2) };
    engine.generate(sequence, request, &mut |_| Continue(())).unwrap()
}

#[track_caller]
fn assert_close(model: &Path, reference: &Path, options: &Options) {
    let [found, expected] = [model, reference].map(|model| short_answer(model, options).top_logprobs.remove(0));
    let (token, logprob) = expected[0];
    let is_close = found.iter().any(|&(id, found)| id == token && (found - logprob).abs() < 0.1);
    assert!(is_close, "{}: {found:?} for {expected:?}", model.display());
}

#[test]
fn quantized_folders_answer_as_their_values_do() {
    for name in ["qwen3moe-gptq", "qwen3moe-fp8", "llama-fp8", "qwen35-packed"] {
        assert_close(&tiny(name), &tiny(name).with_extension("gguf"), &cpu());
    }
    for names in [["qwen3moe-awq", "qwen3moe-gptq"], ["qwen3moe-nvfp4", "qwen3moe-nvfp4.gguf"]] {
        let [one, other] = names.map(|name| short_answer(&tiny(name), &cpu()).logits_digest);
        assert_eq!(one, other, "{names:?}");
    }
}

#[test]
fn a_quantized_folder_has_the_cpus_bits_on_lavapipe() {
    let devices = [cpu(), Options { numerics: Numerics::Portable, ..lavapipe() }];
    let [one, other] = devices.map(|options| short_answer(&tiny("qwen3moe-nvfp4"), &options).logits_digest);
    assert_eq!(one, other);
}

#[test]
fn a_quantized_folder_takes_adapters_and_converts() {
    let adapted = Options { adapters: vec![tiny("llama-lora-a")], ..cpu() };
    assert_close(&tiny("llama-fp8"), &tiny("llama-fp8.gguf"), &adapted);

    let folder = TempDir::new().unwrap();
    let converted = folder.path().join("model.gguf");
    open(&tiny("qwen3moe-nvfp4")).quantize(BlockType::F16, &converted, &mut |_, _| Continue(())).unwrap();
    assert_close(&tiny("qwen3moe-nvfp4"), &converted, &cpu());
}
