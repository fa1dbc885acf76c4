//! Damages a header in many seeded ways.

use std::fs;
use std::path::Path;

use outcore_formats::ModelFile;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{assert_message, bytes};

/// Overwrites places in the first `header` bytes of `victim` with some of `patches`, and opens `model`.
pub fn check(model: &Path, victim: &Path, header: usize, patches: Vec<Vec<u8>>) {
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

pub fn extreme_numbers() -> Vec<Vec<u8>> {
    [0, 1, 9, 1 << 31, 1 << 32, 1 << 62, 1 << 63, u64::MAX - 31, u64::MAX].map(|n| n.to_le_bytes().to_vec()).into()
}
