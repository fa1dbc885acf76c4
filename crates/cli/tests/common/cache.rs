//! Runs that share a cache on disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::common::*;

pub const TOKENS: u64 = 490;

/// Answers a seeded prompt in small steps, so that pages are written all along.
pub fn run(folder: &Path, seed: u64, disk: &str) -> Command {
    let (ids, file): (Vec<u64>, _) =
        ((0..TOKENS).map(|at| (at * at + seed * 37) % 490).collect(), format!("{seed}.json"));
    if !folder.join(&file).exists() {
        fs::write(folder.join(&file), serde_json::to_vec(&ids).unwrap()).unwrap();
    }
    let mut command =
        outcore(folder, &["run", qwen3(), "--device", "cpu", "-t", "1", "--json", "-n", "2", "--temp", "0"]);
    command.args(["--ubatch-size", "48", "--cache-dir", "cache", "--disk", disk, "--tokens", &file]);
    command
}

pub fn answer(folder: &Path, seed: u64, disk: &str) -> (Value, u64) {
    let output = with_input(&mut run(folder, seed, disk), "");
    assert!(!String::from_utf8_lossy(&output.stderr).contains("cannot"), "{output:?}");
    let mut answer = json(output);
    (answer["logits_digest"].take(), answer["cached_tokens"].as_u64().unwrap())
}

pub fn cache(folder: &Path, action: &str) -> Value {
    json(with_input(&mut outcore(folder, &["cache", action, "--json", "--cache-dir", "cache"]), ""))
}
