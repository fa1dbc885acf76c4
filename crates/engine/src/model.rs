//! An open model, whose weights have not been read.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use outcore_formats::{ModelFile, Tensor, write_quantized};
use outcore_ops::Graph;
use outcore_ops::layout::BLOCK;

use crate::{BlockType, Error, KvType, Progress, Tokenizer};

/// A model's checked headers. Clones share them.
#[derive(Clone)]
pub struct Model {
    pub(crate) file: Arc<ModelFile>,
    pub(crate) graph: Arc<Graph>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
}

impl Model {
    /// Opens a GGUF file, the first shard of one, or a folder of safetensors.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = ModelFile::open(path)?;
        let graph = outcore_models::build(&file)?;
        Ok(Self { file: Arc::new(file), graph: Arc::new(graph), tokenizer: Arc::default() })
    }

    /// The model's own tokenizer, which is read on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer, Error> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer);
        }
        let tokenizer = Tokenizer::load(&self.file)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer))
    }

    /// The longest sequence that the model was made for.
    pub fn context(&self) -> usize {
        self.graph.context
    }

    /// Writes the model as a GGUF whose matrices are of `kind`, one of [`crate::QUANTIZE_TYPES`].
    pub fn quantize(&self, kind: BlockType, out: &Path, progress: Progress) -> Result<(), Error> {
        Ok(write_quantized(&self.file, &outcore_text::gguf_settings(&self.file)?, kind, out, progress)?)
    }

    pub(crate) fn with_graph(&self, graph: Arc<Graph>) -> Self {
        Self { graph, ..self.clone() }
    }

    pub(crate) fn with_kv_types(&self, types: [KvType; 2]) -> Result<Self, Error> {
        let size = self.graph.rope.width();
        let flags = ["--cache-type-k", "--cache-type-v"].into_iter().zip(types);
        match flags.filter(|_| !size.is_multiple_of(BLOCK)).find(|&(_, kind)| kind != KvType::F16) {
            Some((flag, kind)) => Err(Error::option(flag, format!("{kind} for heads of {size} values"), "f16")),
            None => Ok(self.with_graph(Arc::new(Graph::clone(&self.graph).with_kv_types(types)))),
        }
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.graph.embedding.vocabulary
    }

    pub(crate) fn tensor(&self, name: &str) -> &Tensor {
        self.file.tensor(name).expect("a graph names only tensors of its own file")
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<(), Error> {
        let vocabulary = self.vocabulary();
        ids.iter()
            .find(|&&id| id as usize >= vocabulary)
            .map_or(Ok(()), |&id| Err(Error::UnknownToken { id, vocabulary }))
    }

    pub(crate) fn check_prompt(&self, prompt: &[u32], context: usize) -> Result<(), Error> {
        match prompt.len() {
            0 => Err(Error::EmptyPrompt),
            tokens if tokens > context => Err(Error::PromptTooLong { tokens, context }),
            _ => self.check_ids(prompt),
        }
    }
}
