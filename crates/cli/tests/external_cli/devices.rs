//! The binary on an emulated CPU, and on lavapipe.

use tempfile::TempDir;

use crate::common::*;

#[test]
fn the_same_binary_runs_on_a_cpu_without_avx() {
    let folder = TempDir::new().unwrap();
    let args = [
        "run",
        qwen3(),
        "--json",
        "--device",
        "cpu",
        "--disk",
        "0",
        "--raw",
        "-p",
        "one two",
        "-n",
        "2",
        "--seed",
        "1",
    ];
    let native = json(with_input(&mut outcore(folder.path(), &args), ""));
    let mut emulator = outcore_under(&["qemu-x86_64", "-cpu", "core2duo"], folder.path(), &args);
    emulator.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", folder.path());
    let emulated = json(emulator.output().expect("this test needs qemu-user"));
    assert!(emulated["device"].as_str().unwrap().contains("scalar"), "{emulated}");
    assert_eq!(emulated["logits_digest"], native["logits_digest"]);
}

#[test]
fn plan_in_words_names_the_device_and_its_limits() {
    let folder = TempDir::new().unwrap();
    let args = ["plan", qwen3(), "--device", "vulkan:0", "--vram", "64MiB", "--gpu-features", "none"];
    let text = String::from_utf8(with_input(&mut outcore(folder.path(), &args), "").stdout).unwrap();
    for words in ["vulkan:0 (llvmpipe", "of 64 MiB", "weights", "tokens a second", "Bottleneck"] {
        assert!(text.contains(words), "{words} in {text}");
    }
}
