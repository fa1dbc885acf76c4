//! Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention and a table of n-grams. The
//! streams' norms are the only ones.

use outcore_ops::{Activation, Graph, Pairing, Value};

use crate::Error;
use crate::blocks::HyperConnections::Gated;
use crate::blocks::{
    FeedForward, Form, add_ngrams, around_streams, delta_net, finish_with, indexed_attention, start, start_streams,
};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut streams = start_streams(&mut graph, model)?;
    for layer in &model.layers()? {
        let is_recurrent = layer.is_among("attention.recurrent_layers", "full_attention_interval", 4)?;
        streams = add_ngrams(&mut graph, layer, streams)?;
        streams = block(&mut graph, layer, is_recurrent, streams)?;
    }
    finish_with(graph, model, streams, |graph, streams| Gated.mix(graph, model, streams))
}

/// The multi-token block is one more layer of sparse attention, with a last mix of its own.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    let mix = |graph: &mut Graph, streams| Gated.mix_by(graph, layer, "nextn.hc_head", streams);
    around_streams(layer, |graph, streams| block(graph, layer, false, streams), mix)
}

fn block(graph: &mut Graph, layer: &Source<'_>, is_recurrent: bool, streams: Value) -> Result<Value, Error> {
    let form = Form { head_norms: true, gated: true, ..Form::new(Pairing::Halves) };
    let streams = Gated.around(graph, layer, "hc_attn", streams, |graph, x| match is_recurrent {
        true => delta_net(graph, layer, Activation::Sigmoid, x),
        false => indexed_attention(graph, layer, form, x),
    })?;
    Gated.around(graph, layer, "hc_ffn", streams, |graph, x| FeedForward::SWIGLU.apply(graph, layer, x))
}
