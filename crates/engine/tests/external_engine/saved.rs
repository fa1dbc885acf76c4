//! Saved states and the disk cache, between devices and between releases.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use outcore::{BlockType, Bytes, KvType, Notice, Numerics, Options, clear_cache, list_cache};
use tempfile::TempDir;

use crate::common::saved::*;
use crate::fixtures::*;

#[test]
fn a_portable_state_moves_between_the_cpu_and_lavapipe() {
    let model = open(&tiny("qwen3"));
    let with =
        |device| Options { numerics: Numerics::Portable, ubatch: Some(100), cache_type_v: KvType::Q8_0, ..device };
    let gpu = Options { vram: Some(Bytes::mib(64)), ..with(lavapipe()) };
    for (from, to, steps) in [(with(cpu()), gpu.clone(), 1), (with(cpu()), gpu.clone(), 7), (gpu, with(cpu()), 9)] {
        let (mut first, mut second) = (load(&model, &from), load(&model, &to));
        let (id, state) = saved_after(&mut first, sampled(&tiny_prompt("qwen3"), 20), steps);
        let (restored, mut again) = (restore(&mut second, &state), Vec::new());
        second.save(restored, &mut again).unwrap();
        assert!(again == state && second.take_notices().is_empty());
        assert_eq!(to_the_end(&mut second, restored), to_the_end(&mut first, id));
    }
}

/// The file has a prompt of five tokens with Q4_0 keys and values, and the first token of its answer.
#[test]
fn a_state_of_version_1_opens() {
    let mut engine = load(&open(&real(SMOLLM2)), &cpu());
    let id = restore(&mut engine, &fs::read(in_repository("tests/reference/state-1.bin")).unwrap());
    assert_eq!(engine.take_notices(), [Notice::StateRecomputed { tokens: 5 }]);
    engine.step().unwrap();
    let answer = engine.finish(id).unwrap();
    assert_eq!((&answer.text[..], answer.top_logprobs.len()), (" Paris.", 2));
}

#[test]
fn a_prompt_survives_a_restart_for_its_own_model_and_arithmetic() {
    let (files, folder, request) =
        (Conversions::of(&tiny("qwen3")), TempDir::new().unwrap(), greedy(&seeded(0, 200), 3));
    let path = files.by_us(BlockType::Q8_0);
    let run = |path: &Path, options: Options| {
        let answer = answer(&mut load(&open(path), &options), request.clone());
        (answer.cached_tokens, answer.logits_digest)
    };
    let gpu =
        |numerics| Options { device: lavapipe().device, vram: Some(Bytes::mib(64)), numerics, ..with_cache(&folder) };
    let (_, portable) = run(&path, cpu());
    assert_eq!(run(&path, Options { disk: Some(Bytes::ZERO), ..with_cache(&folder) }).0, 0);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert_eq!(run(&path, gpu(Numerics::Portable)), (0, portable.clone()));
    assert_eq!(run(&path, with_cache(&folder)), (192, portable.clone()));
    let (cached, exact) = run(&path, gpu(Numerics::Exact));
    assert!(cached == 0 && exact != portable);
    assert_eq!(run(&path, gpu(Numerics::Exact)), (192, exact));
    assert_eq!(run(&path, Options { cache_type_v: KvType::Q8_0, ..with_cache(&folder) }).0, 0);
    assert_eq!(run(&files.by_us(BlockType::Q4_0), with_cache(&folder)).0, 0);
    fs::write(&path, fs::read(&path).unwrap()).unwrap();
    assert_eq!(run(&path, with_cache(&folder)).0, 192, "the file has the same bytes");

    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert!(page_files(folder.path()).iter().all(|file| [mode(file), mode(file.parent().unwrap())] == [0o600, 0o700]));
    let listed = list_cache(folder.path()).unwrap();
    assert!(listed.len() == 4 && listed.iter().all(|it| it.tokens == 192 && it.model.ends_with("_0.gguf")));
    assert_eq!(clear_cache(folder.path()).unwrap(), listed.iter().map(|it| it.bytes).sum());
    assert!(list_cache(folder.path()).unwrap().is_empty() && run(&path, with_cache(&folder)).0 == 0);
}

/// If this digest changes, so must `ARITHMETIC` in `context/identity.rs`, or caches would serve pages with other bits.
#[test]
fn the_arithmetic_is_that_of_the_cached_pages() {
    let options = Options { cache_type_k: KvType::Q8_0, cache_type_v: KvType::Q4_0, ..cpu() };
    let model = open(&Conversions::of(&real(SMOLLM2)).by_us(BlockType::Q4_0));
    assert_eq!(
        answer(&mut load(&model, &options), greedy(&seeded(0, 140), 2)).logits_digest,
        "83d0050839deb432dc50064c34587a17"
    );
}
