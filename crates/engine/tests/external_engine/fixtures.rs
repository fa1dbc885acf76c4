//! The models that transformers has run, the real ones, lavapipe and llama.cpp.

use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use outcore::{BlockType, Device, DeviceKind, Engine, Options, Request};
use serde_json::Value;

pub use crate::common::*;

pub const SMOLLM2: &str = "smollm2-135m";
pub const GRANITE: &str = "granite-1b-a400m";
pub const TINY: [&str; 4] = ["llama", "qwen3", "qwen3moe", "granitemoe"];
/// Tiny models of the families that need more than Llama's operations, or its tokenizer.
pub const FAMILIES: [&str; 21] = [
    "qwen2",
    "internlm2",
    "mistral",
    "gemma3",
    "gemma4",
    "gemma4moe",
    "gpt-oss",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "nemotron-h-moe",
    "glm4moe",
    "minimax-m2",
    "laguna",
    "muse-glimmer",
    "mistral3",
    "smollm3",
    "deepseek3",
    "qwen4exp",
    "deepseek4",
    "glm5-next",
];

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).expect("tools/test makes the models")).unwrap()
}

pub fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

pub fn tiny(name: &str) -> PathBuf {
    in_repository("target/test-data/tiny").join(name)
}

/// What transformers computes with a tiny model.
pub fn tiny_reference(name: &str) -> Value {
    read_json(&tiny(name).join("expected.json"))
}

/// 150 ids, which cross a segment of attention.
pub fn tiny_prompt(name: &str) -> Vec<u32> {
    ids(&tiny_reference(name)["prompt_tokens"])
}

pub fn reference(name: &str) -> Value {
    read_json(&in_repository(&format!("tests/reference/{name}.json")))
}

/// A real model's folder in the Hugging Face cache.
pub fn real(name: &str) -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap().join(".cache"));
    let hub = variable("HF_HUB_CACHE").unwrap_or(variable("HF_HOME").unwrap_or(caches.join("huggingface")).join("hub"));
    let repository = hub.join(format!("models--{}", reference(name)["model"].as_str().unwrap().replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs/main")).expect("tools/test downloads the models");
    repository.join("snapshots").join(commit)
}

pub fn lavapipe() -> Options {
    let devices = outcore_vulkan::devices().expect("tools/test sets up lavapipe");
    let software = devices.iter().find(|device| device.kind == DeviceKind::Software).expect("lavapipe is installed");
    Options { device: Device::Vulkan(software.index), ..cpu() }
}

/// Follows a reference's tokens. At each, ours must be the same unless its best two are within `tolerance`, and
/// the logprob of its best token must be within `tolerance`. Returns the largest such difference.
pub fn follow(
    engine: &mut Engine,
    adapter: Option<usize>,
    mut prompt: Vec<u32>,
    tokens: &Value,
    top_logprobs: &Value,
    tolerance: f32,
) -> f32 {
    let expected: Vec<Vec<(u32, f32)>> = serde_json::from_value(top_logprobs.clone()).unwrap();
    let (sequence, mut worst) = (engine.sequence().unwrap(), 0.0_f32);
    engine.set_adapter(sequence, adapter).unwrap();
    assert!(expected.len() >= 16 && expected.len() == ids(tokens).len());
    for (step, (token, expected)) in ids(tokens).into_iter().zip(expected).enumerate() {
        let request = Request { top_logprobs: 5, ignore_eos: false, ..greedy(&prompt, 1) };
        let found = engine.generate(sequence, request, &mut |_| Continue(())).unwrap();
        let context = format!("step {step}: {:?} for {expected:?}", found.top_logprobs[0]);
        assert!(found.tokens == [token] || expected[0].1 - expected[1].1 < tolerance, "{context}");
        let &(_, logprob) = found.top_logprobs[0].iter().find(|(id, _)| *id == token).expect(&context);
        assert!((logprob - expected[0].1).abs() < tolerance, "{context}");
        worst = worst.max((logprob - expected[0].1).abs());
        prompt.push(token);
    }
    engine.release(sequence);
    worst
}

pub fn llama_cpp(program: &str) -> Command {
    Command::new(Path::new(&env::var_os("OUTCORE_TEST_LLAMA_BIN").expect("tools/test sets this")).join(program))
}

impl Conversions {
    pub fn by_llama_cpp(&self, kind: &str) -> PathBuf {
        let path = self.folder.path().join(format!("theirs-{kind}.gguf"));
        run(llama_cpp("llama-quantize").args([&self.by_us(BlockType::F16), &path]).arg(kind));
        path
    }
}

/// The saved state of a sequence that has read a prompt, and chosen one token.
pub fn saved_prompt(engine: &mut Engine, prompt: &[u32]) -> Vec<u8> {
    let sequence = engine.sequence().unwrap();
    engine.generate(sequence, greedy(prompt, 1), &mut |_| Continue(())).unwrap();
    let mut state = Vec::new();
    engine.save(sequence, &mut state).unwrap();
    engine.release(sequence);
    state
}
