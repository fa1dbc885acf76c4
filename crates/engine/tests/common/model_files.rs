//! Copies of a tiny model's folder, with other settings.

use std::fs;
use std::ops::ControlFlow::Continue;

use outcore::{BlockType, Model};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures::*;

pub const GENERATION: &str = "generation_config.json";

/// A copy of a tiny model's folder, with `fields` added to one of its JSON files.
pub fn with_fields(name: &str, file: &str, fields: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut all: Value = serde_json::from_slice(&fs::read(tiny(name).join(file)).unwrap()).unwrap();
    all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fs::write(folder.path().join(file), all.to_string()).unwrap();
    folder
}

/// The folder's model, and the GGUF that `quantize` makes of it.
pub fn both_forms(folder: &TempDir) -> [Model; 2] {
    let model = open(folder.path());
    let path = folder.path().join("model.gguf");
    model.quantize(BlockType::F16, &path, &mut |_, _| Continue(())).unwrap();
    [model, open(&path)]
}
