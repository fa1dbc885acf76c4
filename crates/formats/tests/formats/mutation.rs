//! Whatever happens to a header, opening gives an error with a way out, or a view that can be read to its end.

use std::fs;
use std::path::Path;

use outcore_formats::ModelFile;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::gguf::SHARDS;
use crate::safetensors::Folder;
use crate::{assert_message, bytes, copies};

/// Overwrites places in the first `header` bytes of `victim` with some of `patches`, and opens `model`.
fn check(model: &Path, victim: &Path, header: usize, patches: Vec<Vec<u8>>) {
    let whole = fs::read(victim).unwrap();
    let patch = prop_oneof![vec(any::<u8>(), 1), select(patches)];
    let config = Config {
        cases: 8 * Config::default().cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&vec((any::<Index>(), patch), 1..4), |changes| {
        let mut changed = whole.clone();
        for (at, patch) in changes {
            changed[at.index(header.min(whole.len()))..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = new);
        }
        fs::write(victim, changed).unwrap();
        match ModelFile::open(model) {
            Ok(file) => file.tensors().iter().for_each(|tensor| drop(bytes(&file, tensor))),
            Err(error) => assert_message(error, &[]),
        }
        Ok(())
    });
    result.unwrap();
}

fn extreme_numbers() -> Vec<Vec<u8>> {
    [0, 1, 9, 1 << 31, 1 << 32, 1 << 62, 1 << 63, u64::MAX - 31, u64::MAX].map(|n| n.to_le_bytes().to_vec()).into()
}

fn digits() -> Vec<Vec<u8>> {
    ["0", "1", "3", "8", "99", "-", " ", "[]"].map(Vec::from).into()
}

#[test]
fn gguf_headers() {
    for (names, victim) in [(&["small.gguf"][..], "small.gguf"), (&SHARDS, SHARDS[0]), (&SHARDS, SHARDS[1])] {
        let folder = copies(names);
        check(&folder.path().join(names[0]), &folder.path().join(victim), 1400, extreme_numbers());
    }
}

#[test]
fn safetensors_headers_and_configs() {
    for victim in ["model.safetensors", "config.json"] {
        let folder = Folder::granite().save();
        check(folder.path(), &folder.path().join(victim), 800, [digits(), digits(), extreme_numbers()].concat());
    }
}
