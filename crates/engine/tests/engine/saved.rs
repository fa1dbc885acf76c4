//! Saved states, and the cache on disk.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use outcore::{
    BlockType, Bytes, Engine, Error, Generation, KvType, Notice, Numerics, Options, Request, Restored, Sampling,
    SequenceId, StateError, clear_cache, list_cache,
};
use outcore_ops::Random;
use tempfile::TempDir;

use crate::fixtures::*;

fn sampled(prompt: &[u32], tokens: usize) -> Request {
    let sampling = Sampling { seed: 11, temperature: 2.0, repeat_penalty: 1.3, ..Sampling::default() };
    Request { sampling, top_logprobs: 3, ..greedy(prompt, tokens) }
}

/// A request that is saved after so many steps.
fn saved_after(engine: &mut Engine, request: Request, steps: usize) -> (SequenceId, Vec<u8>) {
    let (id, mut state) = (engine.sequence().unwrap(), Vec::new());
    engine.submit(id, request).unwrap();
    (0..steps).for_each(|_| drop(engine.step().unwrap()));
    engine.save(id, &mut state).unwrap();
    (id, state)
}

fn to_the_end(engine: &mut Engine, id: SequenceId) -> impl PartialEq + std::fmt::Debug + use<> {
    while engine.is_running(id) {
        engine.step().unwrap();
    }
    let Generation { text, tokens, top_logprobs, stop, logits_digest, .. } = engine.finish(id).unwrap();
    engine.release(id);
    (text, tokens, top_logprobs, stop, logits_digest)
}

fn restore(engine: &mut Engine, mut state: &[u8]) -> SequenceId {
    let Restored::Sequence(id) = engine.restore(&mut state).unwrap() else { panic!("this was a sequence") };
    assert!(state.is_empty());
    id
}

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

#[test]
fn a_state_is_as_long_as_its_tokens_and_holds_nobody_elses() {
    let (model, options) = (open(&tiny("llama")), Options { pages: Some(4), ..cpu() });
    let (mut used, mut fresh) = (load(&model, &options), load(&model, &Options { context: Some(4000), ..cpu() }));
    answer(&mut used, greedy(&seeded(5, 64), 1));
    let [short, same] = [&mut used, &mut fresh].map(|engine| saved_after(engine, greedy(&seeded(0, 20), 4), 1).1);
    let long = saved_after(&mut load(&model, &cpu()), greedy(&seeded(0, 320), 4), 1).1;
    assert!(short == same && (9..=10).contains(&(long.len() / short.len())));
}

#[test]
fn other_kv_types_compute_a_state_again_and_say_so() {
    let (model, request) = (open(&tiny("qwen3")), sampled(&seeded(0, 70), 5));
    let mut first = load(&model, &Options { cache_type_k: KvType::Q4_0, ubatch: Some(50), ..cpu() });
    let (state, mut second) = (saved_after(&mut first, request.clone(), 1).1, load(&model, &cpu()));
    let restored = restore(&mut second, &state);
    assert_eq!(second.take_notices(), [Notice::StateRecomputed { tokens: 50 }]);
    let mut cold = load(&model, &cpu());
    let id = saved_after(&mut cold, request, 0).0;
    assert_eq!(to_the_end(&mut second, restored), to_the_end(&mut cold, id));
}

#[test]
fn a_cut_altered_or_foreign_state_is_refused_and_changes_nothing() {
    let (model, mut random) = (open(&tiny("llama")), Random(1));
    let state = saved_after(&mut load(&model, &cpu()), sampled(&seeded(0, 40), 5), 2).1;
    let mut engine = load(&model, &cpu());
    let mut refusal = |mut bytes: &[u8]| {
        let Err(Error::State(error)) = engine.restore(&mut bytes) else { panic!("this must be refused") };
        assert_eq!(engine.pages().free, engine.pages().total);
        error
    };
    for case in 0..400 {
        let at = random.below(if case % 2 == 0 { 900 } else { state.len() });
        assert!(matches!(refusal(&state[..at]), StateError::Cut));
        let mut altered = state.clone();
        altered[at] ^= 1 << random.below(8);
        refusal(&altered);
    }
    assert!(matches!(refusal(b"GGUF and more"), StateError::Foreign));
    assert!(matches!(refusal(&[&state[..8], &[2], &state[9..]].concat()), StateError::Newer(2)));
    assert!(matches!(
        load(&open(&tiny("qwen3")), &cpu()).restore(&mut &state[..]),
        Err(Error::State(StateError::OtherModel))
    ));
    let short = load(&model, &Options { context: Some(30), ..cpu() }).restore(&mut &state[..]);
    assert!(matches!(short, Err(Error::PromptTooLong { .. })));
    assert!(matches!(engine.save(restore(&mut load(&model, &cpu()), &state), &mut Vec::new()), Err(Error::Released)));
    let id = restore(&mut engine, &state);
    assert!(matches!(engine.save(id, &mut &mut [0; 2000][..]), Err(Error::State(StateError::Io(_)))));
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

fn with_cache(folder: &TempDir) -> Options {
    Options { cache_dir: Some(folder.path().into()), disk: Some(Bytes::mib(64)), ..cpu() }
}

/// From the last used on.
fn page_files(folder: &Path) -> Vec<PathBuf> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        list(folder.join("context-1")).flat_map(list).filter(|it| it.extension().is_none()).collect();
    files.sort_by_key(|file| std::cmp::Reverse(fs::metadata(file).unwrap().modified().unwrap()));
    files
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

#[test]
fn a_damaged_page_is_computed_again_and_mended() {
    let (model, folder, request) = (open(&tiny("llama")), TempDir::new().unwrap(), greedy(&seeded(0, 100), 2));
    let run = || answer(&mut load(&model, &with_cache(&folder)), request.clone());
    let expected = run().logits_digest;
    /// Is given a page's file and another's.
    type Damage = fn(&mut Vec<u8>, Vec<u8>);
    let damages: [Damage; 5] = [
        |page, _| page.truncate(100),
        |page, _| page.clear(),
        |page, _| page[999] ^= 1,
        |page, _| page[8] = 2,
        |page, other| *page = other,
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let files = page_files(folder.path());
        let mut page = fs::read(&files[index]).unwrap();
        damage(&mut page, fs::read(&files[5]).unwrap());
        fs::write(&files[index], page).unwrap();
        fs::write(folder.path().join("context-1/usage"), "not a count at all").unwrap();
        for cached in [16 * index, 96] {
            let found = run();
            assert_eq!((found.cached_tokens, &found.logits_digest), (cached, &expected));
        }
    }
}

#[test]
fn only_new_pages_are_written_and_the_quota_drops_the_oldest_ends() {
    use std::os::unix::fs::MetadataExt;
    let (model, folder) = (open(&tiny("llama")), TempDir::new().unwrap());
    let (mut engine, mut written) = (load(&model, &with_cache(&folder)), Vec::new());
    for turn in 1..=20 {
        answer(&mut engine, greedy(&seeded(0, 16 * turn + 3), 2));
        let inodes: Vec<u64> = page_files(folder.path()).iter().map(|file| fs::metadata(file).unwrap().ino()).collect();
        assert!(inodes.len() == turn && inodes.starts_with(&written));
        written = inodes;
    }
    let quota = list_cache(folder.path()).unwrap()[0].bytes;
    let cached = |seed, length| {
        let mut engine = load(&model, &Options { disk: Some(quota), ..with_cache(&folder) });
        let cached = answer(&mut engine, greedy(&seeded(seed, length), 1)).cached_tokens;
        assert!(list_cache(folder.path()).unwrap()[0].bytes <= quota && engine.peak_bytes().disk <= quota);
        cached
    };
    assert_eq!([cached(1, 129), cached(1, 129), cached(0, 323)], [0, 128, 192]);
    // What is longer than the quota keeps its start.
    assert_eq!([cached(2, 500), cached(2, 500)], [0, 288]);
}

#[test]
fn a_disk_that_takes_nothing_costs_the_cache_and_one_notice() {
    let (model, folder, request) =
        (open(&tiny("llama")), TempDir::new().unwrap(), |seed| greedy(&seeded(seed, 100), 2));
    let expected = answer(&mut load(&model, &cpu()), request(0)).logits_digest;
    let mut engine = load(&model, &with_cache(&folder));
    for seed in 0..2 {
        // Every write to this device finds it full.
        std::os::unix::fs::symlink("/dev/full", folder.path().join("context-1/incoming")).ok();
        assert_eq!(answer(&mut engine, request(seed)).logits_digest == expected, seed == 0);
    }
    assert!(matches!(&engine.take_notices()[..], [Notice::ContextNotKept { cause, .. }] if cause.contains("No space")));

    fs::write(folder.path().join("file"), "").unwrap();
    let blocked = Options { cache_dir: Some(folder.path().join("file")), ..with_cache(&folder) };
    let mut engine = planned(&model, &blocked).unwrap().load(&mut |_, _| Continue(())).unwrap();
    assert_eq!(answer(&mut engine, request(0)).logits_digest, expected);
    assert!(matches!(engine.take_notices()[..], [Notice::ContextNotKept { .. }]));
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
