//! A model's files whose times change, and those whose bytes do.

use std::fs::{self, File, Permissions};
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outcore::{BlockType, Bytes, CacheOwner, Options};
use tempfile::TempDir;

use crate::fixtures::*;

fn copy_into(folder: &TempDir) -> PathBuf {
    let path = folder.path().join("model.gguf");
    fs::copy(Conversions::of(&tiny("llama")).by_us(BlockType::F16), &path).unwrap();
    path
}

fn writable(path: &Path) -> File {
    // The file system's clock moves on.
    std::thread::sleep(Duration::from_millis(25));
    File::options().read(true).write(true).open(path).unwrap()
}

fn touch(path: &Path) {
    writable(path).set_modified(SystemTime::now()).unwrap();
}

fn chmod(path: &Path) {
    writable(path).set_permissions(Permissions::from_mode(0o640)).unwrap();
}

/// Changes one bit of one weight, and keeps the file's length and its time.
fn rewrite(path: &Path) {
    let file = writable(path);
    let before = file.metadata().unwrap();
    let mut byte = [0];
    let offset = before.len() * 3 / 4 / 4 * 4;
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn the_cache_follows_the_bytes_and_not_the_times() {
    let folder = TempDir::new().unwrap();
    let (path, link) = (copy_into(&folder), folder.path().join("link.gguf"));
    let cached =
        |path: &Path| answer(&mut load(&open(path), &on_disk(folder.path())), greedy(&seeded(0, 100), 2)).cached_tokens;
    assert_eq!(cached(&path), 0);
    for change in [chmod, touch] {
        change(&path);
        assert_eq!(cached(&path), 96);
    }
    fs::hard_link(&path, &link).unwrap();
    assert_eq!([cached(&path), cached(&link)], [96; 2]);
    rewrite(&path);
    assert_eq!([cached(&path), cached(&link)], [0, 96]);
}

#[test]
fn files_are_hashed_once() {
    let folder = TempDir::new().unwrap();
    let path = copy_into(&folder);
    let length = writable(&path).metadata().unwrap().len();
    let is_read_whole = |options: &Options| {
        let mut whole = false;
        let progress = &mut |done, _| {
            whole |= done == length;
            Continue(())
        };
        planned(&open(&path), options).unwrap().load(progress).unwrap();
        whole
    };
    let options = on_disk(folder.path());
    assert_eq!([&cpu(), &options, &options].map(is_read_whole), [false, true, false]);
}

#[test]
fn a_running_engine_outlasts_new_times_and_ends_at_new_bytes() {
    let cut = |path: &Path| writable(path).set_len(1000).unwrap();
    let fatal: [fn(&Path); 2] = [rewrite, cut];
    for (change, disk) in fatal.into_iter().flat_map(|change| [(change, Bytes::ZERO), (change, Bytes::mib(8))]) {
        let folder = TempDir::new().unwrap();
        let path = copy_into(&folder);
        let options = Options { cache_owner: CacheOwner::server(None), disk: Some(disk), ..on_disk(folder.path()) };
        let mut engine = load(&open(&path), &options);
        let request = greedy(&seeded(0, 40), 3);
        let expected = answer(&mut engine, request.clone()).logits_digest;
        for harmless in [touch, chmod] {
            harmless(&path);
            assert_eq!(answer(&mut engine, request.clone()).logits_digest, expected);
        }
        change(&path);
        let id = engine.sequence().unwrap();
        let error = engine.generate(id, request, &mut |_| Continue(())).unwrap_err();
        assert!(error.is_fatal() && error.to_string().contains("model.gguf: the file changed"), "{error}");
    }
}
