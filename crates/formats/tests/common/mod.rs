//! What both sets of tests share.

// Each set uses only some of it.
#![allow(dead_code)]

pub mod folder;
pub mod mutation;

use std::path::Path;

use outcore_formats::{ModelFile, Tensor};

pub fn bytes(file: &ModelFile, tensor: &Tensor) -> Vec<u8> {
    let mut out = vec![0; tensor.bytes()];
    file.read_rows(tensor, 0..tensor.rows * tensor.stack, &mut out).unwrap();
    out
}

pub fn values(file: &ModelFile, name: &str) -> Vec<f32> {
    let tensor = file.tensor(name).unwrap();
    let mut out = vec![0.0; tensor.columns * tensor.rows * tensor.stack];
    file.read_f32(tensor, 0..tensor.rows * tensor.stack, &mut out).unwrap();
    out
}

#[track_caller]
pub fn assert_message(error: outcore_formats::Error, words: &[&str]) {
    let message = error.to_string();
    assert!(message.contains("\n  "), "no way out in: {message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[track_caller]
pub fn assert_refused(path: &Path, words: &[&str]) {
    assert_message(ModelFile::open(path).unwrap_err(), words);
}
