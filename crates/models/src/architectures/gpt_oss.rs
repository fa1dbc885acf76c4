//! gpt-oss: sinks, a window on every other layer, biases everywhere, and experts with a clamped gate.

use outcore_ops::{Activation, Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start, window};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let experts = FeedForward { activation: Activation::ClampedSilu, ..FeedForward::SWIGLU };
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        layer.tensor("attn_sinks")?;
        let form = Form { window: window(layer, 2)?, ..Form::new(Pairing::Halves) };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "post_attention_norm", x)?;
        x = experts.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
