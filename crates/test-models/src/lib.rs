//! Tiny models with seeded weights, a small tokenizer and a chat template, for the tests that need no set-up.
//!
//! Each is a folder as Hugging Face publishes them, written under `target/test-models` on its first use. Nothing else
//! has computed their answers, so a test can only compare outcore with itself on them. The models that are compared
//! with transformers and llama.cpp come from `tests/tiny_models.py`, and have the same names and shapes.

mod recipes;
mod tokenizer;
mod weights;

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

/// The folder of a model or an adapter that `recipes.rs` names. Tests share it, so copy it before you change it.
pub fn tiny(name: &str) -> PathBuf {
    static WRITING: Mutex<()> = Mutex::new(());
    let _one_thread = WRITING.lock().unwrap_or_else(PoisonError::into_inner);

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../target/test-models/{:016x}", source_hash()));
    let folder = root.join(name);
    if !folder.is_dir() {
        fs::create_dir_all(&root).unwrap();
        let scratch = TempDir::new_in(&root).unwrap();
        recipes::write(name, scratch.path());
        if let Err(error) = fs::rename(scratch.path(), &folder) {
            // Another process may have been quicker, with the same bytes.
            assert!(folder.is_dir(), "cannot write {}: {error}", folder.display());
        }
    }
    folder.canonicalize().unwrap()
}

/// The models are written again after any change to the code that makes them.
fn source_hash() -> u64 {
    let mut hasher = DefaultHasher::new();
    [include_str!("recipes.rs"), include_str!("tokenizer.rs"), include_str!("weights.rs")].hash(&mut hasher);
    hasher.finish()
}
