//! Tests through the public API. What is right comes from the `gguf` Python package, by way of `oracle.py`.

mod adapters;
mod codecs;
#[path = "../common/mod.rs"]
mod common;
mod families;
mod gguf;
mod hyper_connected;
mod latent;
mod mutation;
mod quantized;
mod writing;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::common::{assert_message, assert_refused, bytes, values};

fn oracle(arguments: &[&OsStr]) {
    let python = std::env::var_os("OUTCORE_TEST_PYTHON").expect("OUTCORE_TEST_PYTHON is not set: run tools/test");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/external_formats/oracle.py");
    // The package in llama.cpp's sources has types that its last release lacks.
    let sources = std::env::var_os("OUTCORE_TEST_LLAMA_SOURCE").expect("tools/test sets OUTCORE_TEST_LLAMA_SOURCE");
    let package = Path::new(&sources).join("gguf-py");
    let output = Command::new(python).env("PYTHONPATH", package).arg(script).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// A file that the `gguf` package wrote.
fn sample(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gguf-samples");
        fs::create_dir_all(&folder).unwrap();
        oracle(&["write".as_ref(), folder.as_ref()]);
        folder
    });
    FOLDER.join(name)
}

/// A folder with copies of samples, to do harm to.
fn copies(names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in names {
        fs::copy(sample(name), folder.path().join(name)).unwrap();
    }
    folder
}

/// What `tests/tiny_models.py` made.
fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-data/tiny").join(name)
}

/// A copy of a tiny model or adapter, with a change to one of its JSON files.
fn edited(name: &str, file: &str, change: impl FnOnce(&mut serde_json::Value)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(name)).expect("tools/test makes the models").map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut settings = serde_json::from_slice(&fs::read(tiny(name).join(file)).unwrap()).unwrap();
    change(&mut settings);
    fs::write(folder.path().join(file), settings.to_string()).unwrap();
    folder
}
