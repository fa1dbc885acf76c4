//! The cache on disk, over many rounds of processes that are killed or that share it.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use crate::common::cache::*;

fn pages(folder: &Path) -> usize {
    let trees = fs::read_dir(folder.join("cache/context-1")).into_iter().flatten().flatten();
    trees.flat_map(|tree| fs::read_dir(tree.path())).flatten().count()
}

#[test]
fn a_kill_during_writes_costs_only_a_recomputation() {
    let folder = TempDir::new().unwrap();
    let (folder, mut partial) = (folder.path(), 0);
    let expected = answer(folder, 0, "0").0;
    for round in 0..60 {
        cache(folder, "clear");
        let mut child = run(folder, 0, "1g").spawn().unwrap();
        drop(child.stdin.take());
        while pages(folder) <= round % 25 && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_micros(50));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        let (digest, cached) = answer(folder, 0, "1g");
        assert_eq!(digest, expected);
        partial += usize::from(cached < 480);
        assert_eq!(cache(folder, "list")["entries"][0]["tokens"], 480);
    }
    assert!(partial >= 20, "only {partial} kills came before the last write");
}

#[test]
fn two_processes_and_cache_clear_share_a_folder() {
    let folder = TempDir::new().unwrap();
    let (folder, ended) = (folder.path(), AtomicBool::new(false));
    let expected = [0, 1, 2].map(|seed| answer(folder, seed, "0").0);
    // The quota holds two of the three prompts, so each process also evicts the other's pages.
    answer(folder, 0, "1g");
    let quota = cache(folder, "list")["bytes"].as_u64().unwrap() * 5 / 2;
    let reused: u64 = thread::scope(|scope| {
        scope.spawn(|| {
            while !ended.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(400));
                cache(folder, "clear");
            }
        });
        let (expected, disk) = (&expected, format!("{quota}B"));
        let work = move |offset: u64| {
            let one = |round: u64| {
                let seed = (round + offset) / 3 % 3;
                let (digest, cached) = answer(folder, seed, &disk);
                assert_eq!(digest, expected[seed as usize]);
                cached
            };
            (0..30).map(one).sum::<u64>()
        };
        let workers = [(0, work.clone()), (2, work)].map(|(offset, work)| scope.spawn(move || work(offset)));
        let sums = workers.map(|worker| worker.join());
        ended.store(true, Ordering::Relaxed);
        sums.into_iter().map(Result::unwrap).sum()
    });
    assert!(reused > 0 && cache(folder, "list")["bytes"].as_u64().unwrap() <= quota);
}
