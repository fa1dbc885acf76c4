//! What a model keeps of its LoRA adapters.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use outcore_formats::Tensor;
use outcore_memory::Bytes;
use outcore_ops::Graph;

#[derive(Default)]
pub(crate) struct Adapters {
    pub each: Vec<Adapter>,
    /// The pairs of matrices, which stay in RAM as a model's own stay in its file.
    pub tensors: HashMap<String, Tensor>,
    /// The graph as it was without them.
    pub plain: Option<Arc<Graph>>,
}

pub(crate) struct Adapter {
    pub columns: Range<usize>,
    /// A hash of all its values.
    pub fingerprint: String,
}

impl Adapters {
    pub fn bytes(&self) -> Bytes {
        Bytes::of(self.tensors.values().map(Tensor::bytes).sum())
    }
}
