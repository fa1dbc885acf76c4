//! Qwen3-Next, Qwen3.5 and later: delta nets in three layers of four, gated attention in the rest, and perhaps experts
//! beside a shared one.

use outcore_ops::{Activation, Graph, Pairing, Value};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, around_layer, delta_net, finish, norm, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let is_recurrent = layer.is_among("attention.recurrent_layers", "full_attention_interval", 4)?;
        x = block(&mut graph, layer, is_recurrent, x)?;
    }
    finish(graph, model, x, 1.0)
}

/// The multi-token block is one more layer of attention.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    around_layer(layer, |graph, x| block(graph, layer, false, x))
}

fn block(graph: &mut Graph, layer: &Source<'_>, is_recurrent: bool, x: Value) -> Result<Value, Error> {
    // Qwen3.5's RoPE has sections for images, which all turn alike for text.
    let form = Form { head_norms: true, gated: true, ..Form::new(Pairing::Halves) };
    let normed = norm(graph, layer, "attn_norm", x)?;
    let mixed = match is_recurrent {
        true => delta_net(graph, layer, Activation::Silu, normed)?,
        false => Attention::apply(graph, layer, form, normed)?.output,
    };
    let x = graph.add(x, mixed);
    let normed = norm(graph, layer, "post_attention_norm", x)?;
    FeedForward::SWIGLU.add_to(graph, layer, normed, x)
}
