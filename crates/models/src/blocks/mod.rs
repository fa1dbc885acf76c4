//! The parts that architectures share, and those that begin and end a model.

mod attention;
mod compressed_attention;
mod delta_net;
mod feed_forward;
mod hyper_connections;
mod indexer;
mod kda;
mod latent_attention;
mod linear;
mod mamba;
mod multi_token;
mod ngrams;
mod routing;

use outcore_ops::{Embedding, Graph, Norm, NormForm, Value, Vector};

pub(crate) use self::attention::{Attention, Form, Positions, window, window_after_first};
pub(crate) use self::compressed_attention::compressed_attention;
pub(crate) use self::delta_net::delta_net;
pub(crate) use self::feed_forward::{Experts, FeedForward, Network};
pub(crate) use self::hyper_connections::{HyperConnections, start_streams, stream_count};
pub(crate) use self::indexer::{indexed_attention, indexed_latent_attention};
pub(crate) use self::kda::kda;
pub(crate) use self::latent_attention::LatentAttention;
pub(crate) use self::linear::{Linear, matmul_all};
pub(crate) use self::mamba::mamba2;
pub(crate) use self::multi_token::{BlockInput, around_layer, around_streams, block_norm};
pub(crate) use self::ngrams::add_ngrams;
pub(crate) use self::routing::experts_by_id;
use crate::Error;
use crate::source::{ANY, Source};

pub(crate) const EMBEDDING: &str = "token_embd";

/// A graph that has only its input: the tokens' embeddings, times `scale`.
pub(crate) fn start(model: &Source<'_>, scale: f32) -> Result<Graph, Error> {
    start_with(model, scale, None)
}

pub(crate) fn start_with(model: &Source<'_>, scale: f32, layer_embedding: Option<Embedding>) -> Result<Graph, Error> {
    let embedding = embedding(model, EMBEDDING, model.width()?, scale)?;
    Ok(Graph::new(embedding, layer_embedding, model.count("context_length", ANY)?))
}

pub(crate) fn embedding(model: &Source<'_>, name: &str, width: usize, scale: f32) -> Result<Embedding, Error> {
    let vocabulary = model.optional_count("vocab_size", ANY)?.unwrap_or(model.tensor(EMBEDDING)?.rows);
    Ok(Embedding {
        scale,
        ..Embedding::new(model.shaped(name, [width, vocabulary, 1])?.name.clone(), width, vocabulary)
    })
}

pub(crate) struct RmsNorm {
    weight: Vector,
    pub epsilon: f32,
    pub gain: f32,
}

impl RmsNorm {
    pub fn load(source: &Source<'_>, name: &str, width: usize) -> Result<Self, Error> {
        Self::with(source, source.vector(name, width)?)
    }

    pub fn unweighted(source: &Source<'_>, width: usize) -> Result<Self, Error> {
        Self::with(source, Vector::ones(width))
    }

    pub fn with_epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    fn with(source: &Source<'_>, weight: Vector) -> Result<Self, Error> {
        const KEY: &str = "attention.layer_norm_rms_epsilon";
        // Nemotron's files have only the key of a layer norm.
        let is_layer_norms = source.architecture.starts_with("nemotron_h") && source.optional_factor(KEY)?.is_none();
        let epsilon = source.factor(if is_layer_norms { "attention.layer_norm_epsilon" } else { KEY })?;
        Ok(Self { weight, epsilon, gain: 1.0 })
    }

    fn register(self, graph: &mut Graph) -> Norm {
        Norm { weight: graph.vector(self.weight), epsilon: self.epsilon, gain: self.gain }
    }

    pub fn apply(self, graph: &mut Graph, x: Value) -> Value {
        self.apply_as(graph, x, NormForm::WHOLE_ROW)
    }

    pub fn apply_as(self, graph: &mut Graph, x: Value, form: NormForm) -> Value {
        let norm = self.register(graph);
        graph.norm_as(x, norm, form)
    }
}

/// The norm with this name, over the model's width.
pub(crate) fn norm(graph: &mut Graph, source: &Source<'_>, name: &str, x: Value) -> Result<Value, Error> {
    Ok(RmsNorm::load(source, name, source.width()?)?.apply(graph, x))
}

pub(crate) fn output_name(model: &Source<'_>) -> &'static str {
    if model.has("output") { "output" } else { EMBEDDING }
}

/// From the last layer's state to the logits, times `gain`. The matrix is linear, so the norm before it does that
/// for nothing.
pub(crate) fn finish(graph: Graph, model: &Source<'_>, x: Value, gain: f32) -> Result<Graph, Error> {
    let norm = RmsNorm { gain, ..RmsNorm::load(model, "output_norm", model.width()?)? };
    finish_with(graph, model, x, |graph, x| Ok(norm.apply(graph, x)))
}

/// `normalize` takes the rows whose logits are wanted to the output matrix's input.
pub(crate) fn finish_with(
    mut graph: Graph,
    model: &Source<'_>,
    x: Value,
    normalize: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
) -> Result<Graph, Error> {
    let Embedding { width, vocabulary, .. } = graph.embedding;
    let matrix = Linear::load(model, output_name(model), width, vocabulary)?;
    let wanted = graph.select_rows(x);
    let x = normalize(&mut graph, wanted)?;
    let logits = matrix.apply(&mut graph, x);
    cap_logits(&mut graph, model, logits)?;
    Ok(graph)
}

/// Caps the logits, if the model has a limit for them.
pub(crate) fn cap_logits(graph: &mut Graph, model: &Source<'_>, logits: Value) -> Result<(), Error> {
    if let Some(limit) = model.optional_factor("final_logit_softcapping")? {
        linear::check_fours("capped logits", graph.shape(logits).width)?;
        graph.cap(logits, limit);
    }
    Ok(())
}
