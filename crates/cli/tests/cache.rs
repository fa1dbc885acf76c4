//! The cache on disk, between real processes.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use common::*;
use serde_json::Value;
use tempfile::TempDir;

const TOKENS: u64 = 490;

/// Answers a seeded prompt in small steps, so that pages are written all along.
fn run(folder: &Path, seed: u64, disk: &str) -> Command {
    let (ids, file): (Vec<u64>, _) =
        ((0..TOKENS).map(|at| (at * at + seed * 37) % 490).collect(), format!("{seed}.json"));
    if !folder.join(&file).exists() {
        fs::write(folder.join(&file), serde_json::to_vec(&ids).unwrap()).unwrap();
    }
    let mut command = outcore(folder, &["run", TINY, "--device", "cpu", "-t", "1", "--json", "-n", "2", "--temp", "0"]);
    command.args(["--ubatch-size", "48", "--cache-dir", "cache", "--disk", disk, "--tokens", &file]);
    command
}

fn answer(folder: &Path, seed: u64, disk: &str) -> (Value, u64) {
    let output = with_input(&mut run(folder, seed, disk), "");
    assert!(!String::from_utf8_lossy(&output.stderr).contains("cannot"), "{output:?}");
    let mut answer = json(output);
    (answer["logits_digest"].take(), answer["cached_tokens"].as_u64().unwrap())
}

fn cache(folder: &Path, action: &str) -> Value {
    json(with_input(&mut outcore(folder, &["cache", action, "--json", "--cache-dir", "cache"]), ""))
}

fn pages(folder: &Path) -> usize {
    let trees = fs::read_dir(folder.join("cache/context-1")).into_iter().flatten().flatten();
    trees.flat_map(|tree| fs::read_dir(tree.path())).flatten().count()
}

#[test]
fn a_second_process_computes_only_the_last_page_until_the_cache_is_cleared() {
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    assert_eq!([cache(folder, "list")["bytes"].as_u64(), cache(folder, "clear")["freed_bytes"].as_u64()], [Some(0); 2]);
    let (digest, cached) = answer(folder, 0, "1g");
    assert_eq!((cached, answer(folder, 0, "1g"), answer(folder, 0, "0").1), (0, (digest, 480), 0));
    let listed = cache(folder, "list");
    assert!(
        listed["entries"][0]["tokens"] == 480 && listed["entries"][0]["model"].as_str().unwrap().ends_with("qwen3")
    );
    assert_eq!(cache(folder, "clear")["freed_bytes"], listed["bytes"]);
    assert_eq!(answer(folder, 0, "1g").1, 0);
    fs::write(folder.join("file"), "").unwrap();
    assert_fails(&mut outcore(folder, &["cache", "list", "--cache-dir", "file"]), 1, "cannot use the cache");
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
