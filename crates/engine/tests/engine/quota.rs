//! Engines that share one folder: its quota and its lock.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use outcore::{Bytes, Model, Notice, Options, list_cache};
use tempfile::TempDir;

use crate::fixtures::*;

/// The least RAM, and a quota for one and a half full spill files.
fn spilling(model: &Model, folder: &Path) -> Options {
    let options = Options { ubatch: Some(32), context: Some(1000), ..on_disk(folder) };
    let options = Options { ram: Some(planned(model, &options).unwrap().plan().minimum_bytes.ram), ..options };
    let spilled = planned(model, &options).unwrap().plan().bytes.disk;
    Options { disk: Some(Bytes(spilled.0 * 3 / 2)), ..options }
}

fn cached_bytes(folder: &Path) -> Bytes {
    list_cache(folder).unwrap().iter().map(|it| it.bytes).sum()
}

fn lock(folder: &Path) -> File {
    let file = File::options().append(true).create(true).open(folder.join("context-1/usage")).unwrap();
    file.lock().unwrap();
    file
}

#[test]
fn an_engine_waits_for_the_room_that_another_has_spilled_to() {
    for name in ["qwen3", "qwen35"] {
        let (model, folder) = (open(&tiny(name)), TempDir::new().unwrap());
        let options = spilling(&model, folder.path());
        let request = |seed| greedy(&seeded(seed, 990), 3);
        let [mut first, mut second] = [(); 2].map(|()| load_noting(&model, &options));
        let [held, waiting] = [&mut first, &mut second].map(|engine| engine.sequence().unwrap());
        first.submit(held, request(1)).unwrap();
        run_all(&mut first, &[held]);
        let spilled = first.statistics().bytes.disk - cached_bytes(folder.path());
        assert!(spilled.0 > options.disk.unwrap().0 / 2);

        second.submit(waiting, request(2)).unwrap();
        while !second.take_notices().contains(&Notice::WaitingForDisk) {
            assert!(second.is_running(waiting), "{name}: both have spilled");
            second.step().unwrap();
            assert!(spilled + second.statistics().bytes.disk <= options.disk.unwrap());
        }
        assert!(second.step().unwrap().is_empty());
        first.release(held);
        let found = run_all(&mut second, &[waiting]).remove(0);
        let mut roomy = load_noting(&model, &Options { context: options.context, ..cpu() });
        assert_eq!(found.logits_digest, answer(&mut roomy, request(2)).logits_digest);
    }
}

#[test]
fn requests_go_on_under_a_held_lock_and_their_pages_are_written_later() {
    let (model, folder) = (open(&tiny("llama")), TempDir::new().unwrap());
    let mut engine = load(&model, &on_disk(folder.path()));
    let held = lock(folder.path());
    (0..3).for_each(|seed| drop(answer(&mut engine, greedy(&seeded(seed, 100), 2))));
    assert!(matches!(engine.take_notices()[..], [Notice::CacheLocked { .. }]));
    assert_eq!(cached_bytes(folder.path()), Bytes::ZERO);
    drop(held);
    drop(engine);
    assert_eq!(list_cache(folder.path()).unwrap()[0].tokens, 3 * 96);
}

#[test]
fn a_spill_file_takes_its_room_under_a_held_lock() {
    let (model, folder) = (open(&tiny("qwen3")), TempDir::new().unwrap());
    let options = spilling(&model, folder.path());
    let roomy = Options { ram: None, ..options.clone() };
    (0..2).for_each(|seed| drop(answer(&mut load_noting(&model, &roomy), greedy(&seeded(seed, 990), 1))));
    let before = cached_bytes(folder.path());
    let mut engine = load_noting(&model, &options);
    let _held = lock(folder.path());
    answer(&mut engine, greedy(&seeded(5, 990), 1));
    let after = cached_bytes(folder.path());
    assert!(after < before && after.0 < options.disk.unwrap().0 / 2, "{before}, then {after}");
}

#[test]
fn eviction_takes_the_oldest_and_no_more_than_it_must_of_equally_old() {
    let (model, folder) = (open(&tiny("llama")), TempDir::new().unwrap());
    let tree = folder.path().join("context-1").join("0".repeat(64));
    fs::create_dir_all(&tree).unwrap();
    let page = |index: u64| tree.join(format!("{index:f>64}"));
    for index in 0..2000 {
        let file = File::create(page(index)).unwrap();
        file.set_len(4096).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(index.min(100))).unwrap();
    }
    let quota = Bytes(1000 * 4096);
    answer(&mut load(&model, &Options { disk: Some(quota), ..on_disk(folder.path()) }), greedy(&seeded(0, 20), 1));
    assert!((0..100).all(|index| !page(index).exists()));
    assert!((quota.0 * 3 / 4..=quota.0).contains(&cached_bytes(folder.path()).0));
}
