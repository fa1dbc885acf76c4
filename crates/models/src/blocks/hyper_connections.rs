//! Hyper-connections: a block reads a mix of several residual streams, and its result is spread over them.

use outcore_ops::{Activation, Graph, MixWeights, Norm, NormForm, SpreadWeights, StreamOp, Value, Weighing};

use super::{Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::{ANY, Source};

/// Real models take 20.
const MAX_ITERATIONS: usize = 1000;

/// How the weights of the streams are made. Tensors are named after a prefix, such as `hc_attn`.
#[derive(Clone, Copy)]
pub(crate) enum HyperConnections {
    /// Qwen's: a low-rank gate for each value of each normalized stream.
    Gated,
    /// DeepSeek's: a weight for each stream, and a matrix that mixes the streams with each other.
    Sinkhorn,
}

pub(crate) fn stream_count(source: &Source<'_>) -> Result<usize, Error> {
    let most = StreamOp::MAX_STREAMS.min(Norm::MAX_WIDTH / source.width()?);
    source.whole().count("hyper_connection.count", 2..=most)
}

/// Each stream starts as the tokens' embeddings.
pub(crate) fn start_streams(graph: &mut Graph, model: &Source<'_>) -> Result<Value, Error> {
    let count = stream_count(model)?;
    let all = count * model.width()?;
    model.optional_count("embedding_length_out", all..=all)?;
    let embeddings = graph.slice(Graph::INPUT, 0..graph.embedding.width);
    Ok(graph.repeat(embeddings, count))
}

/// Normalizes each stream apart, with its own weights.
pub(crate) fn norm_streams(
    graph: &mut Graph,
    source: &Source<'_>,
    name: &str,
    gain: f32,
    streams: Value,
) -> Result<Value, Error> {
    let norm = RmsNorm { gain, ..RmsNorm::load(source, name, graph.shape(streams).width)? };
    Ok(norm.apply_as(graph, streams, NormForm { groups: stream_count(source)?, centers: false }))
}

impl HyperConnections {
    /// The streams after a block, which is given their mix.
    pub fn around(
        self,
        graph: &mut Graph,
        layer: &Source<'_>,
        prefix: &str,
        streams: Value,
        block: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
    ) -> Result<Value, Error> {
        let (mixed, weights) = self.read(graph, layer, prefix, streams, true)?;
        let delta = block(graph, mixed)?;
        Ok(graph.spread(streams, delta, weights.expect("they were asked for")))
    }

    /// The mix that ends the model.
    pub fn mix(self, graph: &mut Graph, model: &Source<'_>, streams: Value) -> Result<Value, Error> {
        self.mix_by(graph, model, "output_hc", streams)
    }

    /// Such a mix, with the tensors that are named after `prefix`.
    pub fn mix_by(self, graph: &mut Graph, source: &Source<'_>, prefix: &str, streams: Value) -> Result<Value, Error> {
        Ok(self.read(graph, source, prefix, streams, false)?.0)
    }

    /// Returns the mix, and if a result `is_spread` afterwards, the weights for that.
    fn read(
        self,
        graph: &mut Graph,
        source: &Source<'_>,
        prefix: &str,
        streams: Value,
        is_spread: bool,
    ) -> Result<(Value, Option<SpreadWeights>), Error> {
        let count = stream_count(source)?;
        let width = graph.shape(streams).width;
        let name = |part: &str| format!("{prefix}_{part}.weight");
        match self {
            Self::Gated => {
                let rank = source.count("hyper_connection.low_rank", ANY)?;
                let up = Linear::load(source, &name("up"), rank, width)?;
                let mut linears = vec![Linear::load(source, &name("down"), width, rank)?];
                linears.extend(is_spread.then(|| Linear::load(source, &name("inject"), width, count)).transpose()?);
                // The model divides both matrices' results by the count, and takes the streams' mean. The gain does all three.
                let normed = norm_streams(graph, source, &name("norm"), 1.0 / count as f32, streams)?;
                let projected = matmul_all(graph, linears, normed, None);
                let hidden = graph.glu(projected[0], projected[0], Activation::Sigmoid);
                let gates = up.apply(graph, hidden);
                let mixed = graph.mix_streams(normed, count, MixWeights::Gates(gates));
                Ok((mixed, projected.get(1).copied().map(SpreadWeights::Gates)))
            }
            Self::Sinkhorn => {
                let (scales, logits) = if is_spread { (3, StreamOp::weight_count(count)) } else { (1, count) };
                let normed = RmsNorm::unweighted(source, width)?.apply(graph, streams);
                let weighing = Weighing {
                    logits: Linear::load(source, &name("fn"), width, logits)?.apply(graph, normed),
                    scales: graph.vector(source.vector(&name("scale"), scales)?),
                    biases: graph.vector(source.vector(&name("base"), logits)?),
                    iterations: source.count("hyper_connection.sinkhorn_iterations", 1..=MAX_ITERATIONS)?,
                    epsilon: source.factor("hyper_connection.epsilon")?,
                };
                let weights = graph.weigh_streams(weighing, count);
                let mixed = graph.mix_streams(streams, count, MixWeights::Weighed(weights));
                Ok((mixed, is_spread.then_some(SpreadWeights::Weighed(weights))))
            }
        }
    }
}
