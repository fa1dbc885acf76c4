//! Models with real tokenizers and next to no weights, which are quick to edit and to convert.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use outcore_formats::{BlockType, IfExists, ModelFile, Settings, write_quantized};
use outcore_text::{Error, Tokenizer, gguf_settings};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SMOLLM2: &str = "smollm2-135m";
pub const GRANITE: &str = "granite-1b-a400m";
/// More than either model has tokens.
pub const EMBEDDING_ROWS: usize = 49_216;

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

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

pub fn load(path: &Path) -> Result<Tokenizer, Error> {
    Tokenizer::load(&ModelFile::open(path).unwrap())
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
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/text/vocabularies.py");
        let output = Command::new(oracle("OUTCORE_TEST_PYTHON")).arg(script).arg(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        folder
    });
    FOLDER.join(name)
}

pub struct Fixture(TempDir);

impl Fixture {
    pub fn new(name: &str) -> Self {
        let files = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
        Self::with_files(files.map(|file| real_folder(name).join(file)))
    }

    pub fn family(name: &str) -> Self {
        Self::with_files(fs::read_dir(family_folder(name)).unwrap().map(|file| file.unwrap().path()))
    }

    fn with_files(files: impl IntoIterator<Item = PathBuf>) -> Self {
        let fixture = Self(TempDir::new().unwrap());
        for file in files {
            fixture.write(file.file_name().unwrap().to_str().unwrap(), fs::read(&file).unwrap());
        }
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": EMBEDDING_ROWS,
            "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1,
            "max_position_embeddings": 16, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
        });
        fixture.write("config.json", config.to_string());
        let bytes = EMBEDDING_ROWS * 2 * 4;
        let embedding = json!({"dtype": "F32", "shape": [EMBEDDING_ROWS, 2], "data_offsets": [0, bytes]});
        let header = json!({"model.embed_tokens.weight": embedding}).to_string();
        let length = (header.len() as u64).to_le_bytes();
        fixture.write("model.safetensors", [&length, header.as_bytes(), &vec![0; bytes]].concat());
        fixture
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder().join(file);
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn json(&self, file: &str) -> Value {
        read_json(&self.folder().join(file))
    }

    pub fn edit(&self, file: &str, change: impl FnOnce(&mut Value)) {
        let mut value = self.json(file);
        change(&mut value);
        self.write(file, value.to_string());
    }

    /// Converts the folder, with a `change` to the tokenizer's keys.
    pub fn gguf(&self, change: impl FnOnce(&mut Settings)) -> PathBuf {
        let model = ModelFile::open(self.folder()).unwrap();
        let mut settings = gguf_settings(&model).unwrap();
        change(&mut settings);
        let path = self.folder().join("model.gguf");
        write_quantized(&model, &settings, BlockType::F16, &path, IfExists::Replace, &mut |_, _| {
            ControlFlow::Continue(())
        })
        .unwrap();
        path
    }
}
