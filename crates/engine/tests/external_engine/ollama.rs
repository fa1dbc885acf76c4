//! Tiny models as Ollama's converters write them, against llama.cpp's conversions of the same models.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use outcore::Options;
use outcore_formats::ModelFile;
use tempfile::TempDir;

use crate::fixtures::*;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// A prompt's ids, and the digest of its logits.
fn outcome(path: &Path) -> impl PartialEq + std::fmt::Debug + use<> {
    let model = open(path);
    // Ollama's converter gives these spellings to the ids that only fill the vocabulary.
    let text = format!("[PAD0][PAD1] {}", tiny_reference("llama")["prompt"].as_str().unwrap());
    let prompt = model.tokenizer().unwrap().encode_prompt(&text).unwrap();
    let answer = answer(&mut load(&model, &Options { context: Some(512), ..cpu() }), greedy(&prompt, 2));
    (prompt, answer.logits_digest)
}

/// The values of each tensor of the model's multi-token block, if it has one.
fn multi_token_block(path: &Path) -> Option<Vec<(String, Vec<f32>)>> {
    let file = ModelFile::open(path).unwrap();
    outcore_models::multi_token(&file, &file).unwrap()?;
    let joining = file.tensors().iter().find(|tensor| tensor.name.ends_with("nextn.eh_proj.weight")).unwrap();
    let block = joining.name.split("nextn").next().unwrap();
    let mut tensors = Vec::new();
    for tensor in file.tensors().iter().filter(|tensor| tensor.name.starts_with(block)) {
        let rows = tensor.rows * tensor.stack;
        let mut values = vec![0.0; rows * tensor.columns];
        file.read_f32(tensor, 0..rows, &mut values).unwrap();
        tensors.push((tensor.name.clone(), values));
    }
    tensors.sort_by(|one, other| one.0.cmp(&other.0));
    Some(tensors)
}

#[test]
fn ollamas_files_give_the_ids_logits_and_drafters_of_llama_cpps() {
    let store = TempDir::new().unwrap();
    let script = in_repository("crates/engine/tests/external_engine/ollama.py");
    let python = env::var_os("OUTCORE_TEST_PYTHON").expect("tools/test sets this");
    run(Command::new(python).arg(script).arg(tiny("")).arg(store.path()));
    let mut blobs = 0;
    let mut blocks = 0;
    for folder in entries(store.path()) {
        let twin = tiny(folder.file_name().unwrap().to_str().unwrap()).with_extension("gguf");
        let expected = outcome(&twin);
        let expected_block = multi_token_block(&twin);
        for blob in entries(&folder) {
            assert_eq!(outcome(&blob), expected, "{blob:?}");
            assert!(multi_token_block(&blob) == expected_block, "{blob:?}");
            blobs += 1;
            blocks += usize::from(expected_block.is_some());
        }
    }
    assert_eq!((blobs, blocks), (15, 4));
}
