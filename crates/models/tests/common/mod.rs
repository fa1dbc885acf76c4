//! What both sets of tests share.

use std::ops::ControlFlow;
use std::path::PathBuf;

use outcore_formats::{BlockType, IfExists, ModelFile, Settings, write_quantized};
use tempfile::TempDir;

/// Writes `model` as a GGUF file with some settings replaced, and opens that.
pub fn rewritten(model: &ModelFile, changes: &Settings, folder: &TempDir) -> ModelFile {
    ModelFile::open(&write_with(model, changes, folder)).unwrap()
}

pub fn write_with(model: &ModelFile, changes: &Settings, folder: &TempDir) -> PathBuf {
    let path = folder.path().join("model.gguf");
    write_quantized(model, changes, BlockType::F16, &path, IfExists::Replace, &mut |_, _| ControlFlow::Continue(()))
        .unwrap();
    path
}
