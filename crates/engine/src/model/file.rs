//! An open model, whose weights have not been read.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use outcore_formats::{BlockType, IfExists, ModelFile, Tensor, write_quantized};
use outcore_ops::layout::BLOCK;
use outcore_ops::{Graph, KvType, Matrix, Vector, VectorId};
use outcore_text::Tokenizer;

use super::adapters::Adapters;
use crate::error::Error;
use crate::progress::Progress;

/// How many rows of each tensor a fingerprint reads.
const FINGERPRINT_ROWS: usize = 2;

/// A model's checked headers. Clones share them.
#[derive(Clone)]
pub struct Model {
    pub(crate) file: Arc<ModelFile>,
    pub(crate) graph: Arc<Graph>,
    /// Set if `graph` is one card's part of this.
    whole: Option<Arc<Graph>>,
    pub(crate) adapters: Arc<Adapters>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
    fingerprint: Arc<OnceLock<String>>,
}

impl Model {
    /// Opens a GGUF file, the first shard of one, or a folder of safetensors.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = ModelFile::open(path)?;
        let graph = outcore_models::build(&file)?;
        Ok(Self::new(file, graph))
    }

    pub(crate) fn new(file: ModelFile, graph: Graph) -> Self {
        Self {
            file: Arc::new(file),
            graph: Arc::new(graph),
            whole: None,
            adapters: Arc::default(),
            tokenizer: Arc::default(),
            fingerprint: Arc::default(),
        }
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

    /// Tells models apart by their shapes and some of their weights. A copy has the same one, in every release.
    pub(crate) fn fingerprint(&self) -> Result<&str, Error> {
        if let Some(fingerprint) = self.fingerprint.get() {
            return Ok(fingerprint);
        }
        let mut hasher = blake3::Hasher::new();
        let mut row = Vec::new();
        let mut tensors: Vec<_> = self.file.tensors().iter().collect();
        tensors.sort_by_key(|tensor| &tensor.name);
        for tensor in tensors {
            let rows = tensor.rows * tensor.stack;
            hasher.update(format!("{} {} {} {rows}\n", tensor.name, tensor.kind as u32, tensor.columns).as_bytes());
            row.resize(tensor.row_bytes(), 0);
            for first in (0..rows).step_by(rows.div_ceil(FINGERPRINT_ROWS).max(1)) {
                self.file.read_rows(tensor, first..first + 1, &mut row)?;
                hasher.update(&row);
            }
        }
        Ok(self.fingerprint.get_or_init(|| hasher.finalize().to_hex().to_string()))
    }

    /// The model's folder, or its first file.
    pub(crate) fn path(&self) -> &Path {
        self.file.folder().or(self.file.paths().next()).expect("a model has a file")
    }

    pub(crate) fn with_graph(&self, graph: Arc<Graph>) -> Self {
        Self { graph, ..self.clone() }
    }

    /// The part of the model that one of several cards has.
    pub(crate) fn part(&self, graph: Graph) -> Self {
        Self { whole: Some(self.graph.clone()), ..self.with_graph(Arc::new(graph)) }
    }

    /// The graph as one device would run it.
    pub(crate) fn whole_graph(&self) -> &Arc<Graph> {
        self.whole.as_ref().unwrap_or(&self.graph)
    }

    /// The model that this one is a part of.
    pub(crate) fn whole(&self) -> Self {
        Self { whole: None, ..self.with_graph(self.whole_graph().clone()) }
    }

    pub(crate) fn with_kv_types(&self, types: [KvType; 2]) -> Result<Self, Error> {
        let odd_size = self.graph.attentions().map(|layer| layer.heads.size).find(|size| !size.is_multiple_of(BLOCK));
        let obstacle = (odd_size.map(|size| format!("heads of {size} values"))).or(self
            .graph
            .sparse_attentions()
            .next()
            .map(|_| "sparse attention".into()));
        let mut flags = ["--cache-type-k", "--cache-type-v"].into_iter().zip(types);
        match flags.find(|&(_, kind)| kind != KvType::F16).zip(obstacle) {
            Some(((flag, kind), obstacle)) => Err(Error::option(flag, format!("{kind} for {obstacle}"), "f16")),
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

    /// The type in the file, which differs from the matrix's own in a 4-bit copy of the model.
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
        let mut values = vec![0.0; tensor.stack * tensor.rows * tensor.columns];
        self.file.read_f32(tensor, 0..tensor.stack * tensor.rows, &mut values)?;
        Ok(values[start..][..length].to_vec())
    }

    /// Writes a token's row of the graph's input. `before` gives the ids before it, from the nearest.
    pub(crate) fn input(
        &self,
        id: u32,
        before: impl Iterator<Item = u32> + Clone,
        adapter: Option<usize>,
        mut out: &mut [f32],
    ) -> Result<(), Error> {
        for table in self.graph.embeddings() {
            let tensor = self.tensor(&table.name);
            let values = out.split_off_mut(..table.width).expect("the input has each table's columns");
            values[table.rows_a_token() * tensor.columns..].fill(0.0);
            for (row, values) in table.rows(id, before.clone()).into_iter().zip(values.chunks_mut(tensor.columns)) {
                self.file.read_f32(tensor, row..row + 1, values)?;
            }
            values.iter_mut().for_each(|value| *value *= table.scale);
        }
        out.fill(0.0);
        adapter.into_iter().for_each(|adapter| out[self.adapters.each[adapter].columns.clone()].fill(1.0));
        Ok(())
    }

    /// Reads a row of a table only so that the system caches it. A failure is left to the read that needs the row.
    pub(crate) fn touch_row(&self, table: &str, row: usize) {
        let tensor = self.tensor(table);
        self.file.read_rows(tensor, row..row + 1, &mut vec![0; tensor.row_bytes()]).ok();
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
