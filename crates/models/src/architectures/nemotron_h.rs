//! Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, of attention without RoPE, or feed-forward with a
//! squared ReLU.

use outcore_ops::{Activation, Graph, Pairing, Scoring, Value};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Positions, around_layer, finish, mamba2, norm, start};
use crate::source::Source;

const ATTENTION: Form = Form { positions: Positions::None, ..Form::new(Pairing::Adjacent) };
const FEED_FORWARD: FeedForward =
    FeedForward { activation: Activation::Relu, ..FeedForward::scored_by(Scoring::Sigmoid) };

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        x = block(&mut graph, layer, x)?;
    }
    finish(graph, model, x, 1.0)
}

/// The multi-token block has attention and experts in one layer.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    around_layer(layer, |graph, x| {
        let x = block(graph, layer, x)?;
        let normed = norm(graph, layer, "post_attention_norm", x)?;
        FEED_FORWARD.add_to(graph, layer, normed, x)
    })
}

/// A layer's tensors tell its kind.
fn block(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let normed = norm(graph, layer, "attn_norm", x)?;
    let mixed = if layer.has("ssm_in") {
        mamba2(graph, layer, normed)?
    } else if layer.has("attn_output") {
        Attention::apply(graph, layer, ATTENTION, normed)?.output
    } else {
        return FEED_FORWARD.add_to(graph, layer, normed, x);
    };
    Ok(graph.add(x, mixed))
}
