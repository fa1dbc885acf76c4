//! GLM-4.5 to 4.7: RoPE over half of each head, norms on the heads in some sizes, and experts as DeepSeek V3 has them.

use outcore_ops::{Graph, Pairing, Scoring, Value};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, around_layer, finish, norm, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        x = block(&mut graph, layer, x)?;
    }
    finish(graph, model, x, 1.0)
}

/// The multi-token block is one more layer.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    around_layer(layer, |graph, x| block(graph, layer, x))
}

fn block(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let form = Form { head_norms: layer.has("attn_q_norm"), ..Form::new(Pairing::Halves) };
    let normed = norm(graph, layer, "attn_norm", x)?;
    let attended = Attention::apply(graph, layer, form, normed)?.output;
    let x = graph.add(x, attended);
    let normed = norm(graph, layer, "post_attention_norm", x)?;
    FeedForward::scored_by(Scoring::Sigmoid).add_to(graph, layer, normed, x)
}
