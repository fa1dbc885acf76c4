//! Real tokenizers and templates, small vocabularies of each family's kind, and the reference programs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use outcore_text::Tokenizer;
use serde_json::Value;

pub use crate::common::fixture::*;
use crate::common::notations::Family;

pub const SMOLLM2: &str = "smollm2-135m";
pub const GRANITE: &str = "granite-1b-a400m";

pub fn reference(name: &str) -> Value {
    read_json(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/reference/{name}.json")))
}

pub fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// The real model's folder in the Hugging Face cache.
pub fn real_folder(name: &str) -> PathBuf {
    let reference = reference(name);
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap().join(".cache"));
    let hub = variable("HF_HUB_CACHE").unwrap_or(variable("HF_HOME").unwrap_or(caches.join("huggingface")).join("hub"));
    let repository = hub.join(format!("models--{}", reference["model"].as_str().unwrap().replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs/main")).expect("tools/test downloads the models");
    repository.join("snapshots").join(commit)
}

/// The real model's tokenizer as its folder has it, and after a trip through GGUF.
pub fn both_formats(name: &str) -> [Tokenizer; 2] {
    [load(&real_folder(name)).unwrap(), load(&Fixture::new(name).gguf(|_| ())).unwrap()]
}

pub fn oracle(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("tools/test sets {variable}")).into()
}

pub fn json_output(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

pub fn llama_cpp_ids(fixture: &Fixture, gguf: &Path, text: &str) -> Vec<u32> {
    let mut command = Command::new(oracle("OUTCORE_TEST_LLAMA_BIN").join("llama-tokenize"));
    command.args(["--ids", "--no-escape", "--model"]).arg(gguf).arg("--file").arg(fixture.write("text", text));
    ids(&json_output(&mut command))
}

/// Where `vocabularies.py` has put the family's small vocabulary.
fn family_folder(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("vocabularies");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/external_text/vocabularies.py");
        let output = Command::new(oracle("OUTCORE_TEST_PYTHON")).arg(script).arg(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        folder
    });
    FOLDER.join(name)
}

impl Fixture {
    pub fn new(name: &str) -> Self {
        let files = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
        Self::with_files(files.map(|file| real_folder(name).join(file)))
    }

    pub fn family(name: &str) -> Self {
        Self::with_files(fs::read_dir(family_folder(name)).unwrap().map(|file| file.unwrap().path()))
    }
}

/// For a test that any tokenizer suits.
pub fn any_tokenizer() -> Tokenizer {
    load(&real_folder(SMOLLM2)).unwrap()
}

/// The family's own template.
pub fn template_source(family: &Family) -> String {
    let path = oracle("OUTCORE_TEST_LLAMA_SOURCE").join(format!("models/templates/{}.jinja", family.template));
    fs::read_to_string(path).unwrap()
}

/// How many a test tries for each family.
pub fn damaged_replies() -> u32 {
    4 * proptest::test_runner::Config::default().cases
}
