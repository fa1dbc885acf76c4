//! Models with a tokenizer and next to no weights, which are quick to edit and to convert.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use outcore_formats::{BlockType, IfExists, ModelFile, Settings, write_quantized};
use outcore_text::{Error, Tokenizer, gguf_settings};
use serde_json::{Value, json};
use tempfile::TempDir;

/// More than any model here has tokens.
pub const EMBEDDING_ROWS: usize = 49_216;

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load(path: &Path) -> Result<Tokenizer, Error> {
    Tokenizer::load(&ModelFile::open(path).unwrap())
}

pub struct Fixture(TempDir);

impl Fixture {
    pub fn with_files(files: impl IntoIterator<Item = PathBuf>) -> Self {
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

    /// Adds control tokens, which `marks` parts by spaces.
    pub fn add_controls(&self, marks: &str) {
        let size = load(self.folder()).unwrap().vocabulary_size();
        let control = |(id, mark): (usize, &str)| {
            json!({"id": id, "content": mark, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
        };
        let controls = (size..).zip(marks.split_whitespace()).map(control);
        self.edit("tokenizer.json", |json| json["added_tokens"].as_array_mut().unwrap().extend(controls));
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

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("accepted, instead of: {cause}")).to_string();
    assert!(message.contains(cause) && message.contains("\n  "), "{message}");
}
