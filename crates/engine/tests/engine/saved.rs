//! Saved states, and the cache on disk.

use std::fs;
use std::ops::ControlFlow::Continue;

use outcore::{Error, KvType, Notice, Options, StateError, list_cache};
use outcore_ops::Random;
use tempfile::TempDir;

use crate::common::saved::*;
use crate::fixtures::*;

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
fn a_saved_latent_goes_on_with_the_same_bits() {
    let (model, request) = (open(&tiny("deepseek3")), sampled(&seeded(0, 70), 5));
    let mut engines = [(); 2].map(|()| load(&model, &Options { cache_type_k: KvType::Q8_0, ..cpu() }));
    let (id, state) = saved_after(&mut engines[0], request, 2);
    let restored = restore(&mut engines[1], &state);
    assert!(engines[1].take_notices().is_empty());
    assert_eq!(to_the_end(&mut engines[1], restored), to_the_end(&mut engines[0], id));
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
