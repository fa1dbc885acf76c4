//! GLM-5.3-Flash: KDA in three layers of four and sparse latent attention in the rest, on several residual streams.

use outcore_ops::{Graph, MixWeights, Scoring};

use crate::Error;
use crate::blocks::HyperConnections::Sinkhorn;
use crate::blocks::{
    FeedForward, RmsNorm, around_layer, finish_with, indexed_latent_attention, kda, norm, start, start_streams,
    stream_count,
};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut streams = start_streams(&mut graph, model)?;
    let mut selection = None;
    for layer in &model.layers()? {
        streams = Sinkhorn.around(&mut graph, layer, "hc_attn", streams, |graph, x| {
            let normed = norm(graph, layer, "attn_norm", x)?;
            match layer.count("attention.head_count_kv", 0..=1)? {
                0 => kda(graph, layer, normed),
                _ => indexed_latent_attention(graph, layer, &mut selection, normed),
            }
        })?;
        streams = Sinkhorn.around(&mut graph, layer, "hc_ffn", streams, |graph, x| {
            let normed = norm(graph, layer, "ffn_norm", x)?;
            FeedForward::scored_by(Scoring::Sigmoid).apply(graph, layer, normed)
        })?;
    }
    // The norm of the streams' mean is that of their sum, with a larger epsilon.
    let count = stream_count(model)?;
    let sum = graph.mix_streams(streams, count, MixWeights::One);
    let mut norm = RmsNorm::load(model, "output_norm", model.width()?)?;
    norm.epsilon *= (count * count) as f32;
    finish_with(graph, model, sum, |graph, sum| Ok(norm.apply(graph, sum)))
}

/// The multi-token block is a layer of attention on one residual stream.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    around_layer(layer, |graph, x| {
        let normed = norm(graph, layer, "attn_norm", x)?;
        let attended = indexed_latent_attention(graph, layer, &mut None, normed)?;
        let x = graph.add(x, attended);
        let normed = norm(graph, layer, "ffn_norm", x)?;
        FeedForward::scored_by(Scoring::Sigmoid).add_to(graph, layer, normed, x)
    })
}
