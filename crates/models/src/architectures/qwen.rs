//! Qwen2, which has biases on its heads, and Qwen3, which has norms on them and may have experts.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let form = Form { head_norms: model.architecture != "qwen2", ..Form::new(Pairing::Halves) };
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::SWIGLU.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
