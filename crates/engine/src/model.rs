//! An open model, whose weights have not been read.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use outcore_formats::{IfExists, ModelFile, Tensor, write_quantized};
use outcore_ops::layout::BLOCK;
use outcore_ops::{Graph, Matrix, Vector, VectorId};

use crate::adapters::Adapters;
use crate::{BlockType, Error, KvType, Progress, Tokenizer};

/// A model's checked headers. Clones share them.
#[derive(Clone)]
pub struct Model {
    pub(crate) file: Arc<ModelFile>,
    pub(crate) graph: Arc<Graph>,
    pub(crate) adapters: Arc<Adapters>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
}

impl Model {
    /// Opens a GGUF file, the first shard of one, or a folder of safetensors.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = ModelFile::open(path)?;
        let graph = outcore_models::build(&file)?;
        Ok(Self { file: Arc::new(file), graph: Arc::new(graph), adapters: Arc::default(), tokenizer: Arc::default() })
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

    /// Writes the model as a GGUF whose matrices are of `kind`, one of [`crate::QUANTIZE_TYPES`]. Returns how many
    /// are of each other type, because their rows are not whole blocks. A file that is already at `out` is refused.
    pub fn quantize(
        &self,
        kind: BlockType,
        out: &Path,
        progress: Progress,
    ) -> Result<BTreeMap<BlockType, usize>, Error> {
        self.quantize_with(kind, out, IfExists::Refuse, progress)
    }

    /// As [`Self::quantize`], with a choice of what happens to a file that is already at `out`.
    pub fn quantize_with(
        &self,
        kind: BlockType,
        out: &Path,
        if_exists: IfExists,
        progress: Progress,
    ) -> Result<BTreeMap<BlockType, usize>, Error> {
        Ok(write_quantized(&self.file, &outcore_text::gguf_settings(&self.file)?, kind, out, if_exists, progress)?)
    }

    pub(crate) fn with_graph(&self, graph: Arc<Graph>) -> Self {
        Self { graph, ..self.clone() }
    }

    pub(crate) fn without_adapters(&self) -> Self {
        Self { adapters: Arc::default(), ..self.clone() }
    }

    pub(crate) fn with_kv_types(&self, types: [KvType; 2]) -> Result<Self, Error> {
        let sizes = self.graph.attentions().map(|layer| layer.heads.size);
        let size = sizes.max_by_key(|size| size % BLOCK).unwrap_or(0);
        let flags = ["--cache-type-k", "--cache-type-v"].into_iter().zip(types);
        match flags.filter(|_| !size.is_multiple_of(BLOCK)).find(|&(_, kind)| kind != KvType::F16) {
            Some((flag, kind)) => Err(Error::option(flag, format!("{kind} for heads of {size} values"), "f16")),
            None => Ok(self.with_graph(Arc::new(Graph::clone(&self.graph).with_kv_types(types)))),
        }
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.graph.embedding.vocabulary
    }

    fn tensor(&self, name: &str) -> &Tensor {
        self.file.tensor(name).or(self.adapters.tensors.get(name)).expect("a graph names only its model's tensors")
    }

    /// It differs from the matrix's own in a drafter's copy.
    pub(crate) fn stored_kind(&self, matrix: &Matrix) -> BlockType {
        self.tensor(&matrix.name).kind
    }

    pub(crate) fn rows_of(&self, matrix: &Matrix) -> Tensor {
        let whole = self.tensor(&matrix.name).clone();
        matrix.parts.iter().fold(whole, |tensor, (period, part)| tensor.rows_of(*period, part.clone()))
    }

    pub(crate) fn vector(&self, VectorId(id): VectorId) -> Result<Vec<f32>, outcore_formats::Error> {
        let Vector { ref name, start, length } = self.graph.vectors[id];
        let Some(tensor) = name.as_ref().map(|name| self.tensor(name)) else { return Ok(vec![1.0; length]) };
        let mut values = vec![0.0; tensor.rows * tensor.columns];
        self.file.read_f32(tensor, 0..tensor.rows, &mut values)?;
        Ok(values[start..][..length].to_vec())
    }

    /// Writes a token's row of the graph's input.
    pub(crate) fn input(&self, id: u32, adapter: Option<usize>, mut out: &mut [f32]) -> Result<(), Error> {
        for table in self.graph.embeddings() {
            let values = out.split_off_mut(..table.width).expect("the input has each table's row");
            self.file.read_f32(self.tensor(&table.name), id as usize..id as usize + 1, values)?;
            values.iter_mut().for_each(|value| *value *= table.scale);
        }
        out.fill(0.0);
        adapter.into_iter().for_each(|adapter| out[self.adapters.each[adapter].columns.clone()].fill(1.0));
        Ok(())
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<(), Error> {
        let vocabulary = self.vocabulary();
        ids.iter()
            .find(|&&id| id as usize >= vocabulary)
            .map_or(Ok(()), |&id| Err(Error::UnknownToken { id, vocabulary }))
    }

    /// Refuses a prompt that an engine with this [`crate::Plan::context`] would refuse.
    pub fn check_prompt(&self, prompt: &[u32], context: usize) -> Result<(), Error> {
        match prompt.len() {
            0 => Err(Error::EmptyPrompt),
            tokens if tokens > context => Err(Error::PromptTooLong { tokens, context }),
            _ => self.check_ids(prompt),
        }
    }
}
