//! Qwen3: Llama's form, with a norm on each query and key head.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Output, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, Pairing::Halves)?;
    let mut x = Graph::INPUT;
    for layer in model.layers()? {
        let attended = Attention::load(&layer)?.with_head_norms(&layer)?.apply(&mut graph, x);
        x = graph.add(x, attended, 1.0);
        let mixed = FeedForward::load(&layer)?.apply(&mut graph, x);
        x = graph.add(x, mixed, 1.0);
    }
    Ok(Output::load(model)?.finish(graph, x))
}
