//! DeepSeek V4: compressed attention and experts on several residual streams. In the first layers a table chooses each
//! token's experts by its id.

use outcore_ops::{Graph, Scoring, Value};

use crate::Error;
use crate::blocks::HyperConnections::Sinkhorn;
use crate::blocks::{
    FeedForward, around_streams, block_norm, compressed_attention, experts_by_id, finish_with, norm, start,
    start_streams,
};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut streams = start_streams(&mut graph, model)?;
    for layer in &model.layers()? {
        streams = block(&mut graph, layer, streams)?;
    }
    finish_with(graph, model, streams, |graph, streams| {
        let x = Sinkhorn.mix(graph, model, streams)?;
        norm(graph, model, "output_norm", x)
    })
}

/// The multi-token block is one more layer. Its file has its last mix under the names of the model's.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    if layer.layer < layer.optional_count("hash_layer_count", 0..=usize::MAX)? {
        return Err(Error::Unsupported("a multi-token block whose experts a table chooses".into()));
    }
    let mix = |graph: &mut Graph, streams| {
        let x = Sinkhorn.mix(graph, &layer.whole(), streams)?;
        block_norm(graph, layer, x)
    };
    around_streams(layer, |graph, streams| block(graph, layer, streams), mix)
}

fn block(graph: &mut Graph, layer: &Source<'_>, streams: Value) -> Result<Value, Error> {
    let streams = Sinkhorn.around(graph, layer, "hc_attn", streams, |graph, x| {
        let normed = norm(graph, layer, "attn_norm", x)?;
        compressed_attention(graph, layer, normed)
    })?;
    Sinkhorn.around(graph, layer, "hc_ffn", streams, |graph, x| {
        // This bias is for the tokens of images.
        layer.ignore("exp_probs_b_vl.bias");
        let given = experts_by_id(graph, layer)?;
        let normed = norm(graph, layer, "ffn_norm", x)?;
        FeedForward { given, ..FeedForward::scored_by(Scoring::SqrtSoftplus) }.apply(graph, layer, normed)
    })
}
