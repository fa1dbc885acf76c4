//! Llama, and the families that share its form: Mistral and Mixtral, InternLM2, SmolLM2.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start, window};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let form = Form { window: window(layer, usize::MAX)?, ..Form::new(Pairing::Adjacent) };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::SWIGLU.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
