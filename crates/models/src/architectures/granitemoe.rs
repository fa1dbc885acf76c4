//! Granite with experts: Llama's attention, and fixed scales on the embeddings, scores, residuals and logits.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, Experts, Output, start};
use crate::source::Source;
use crate::unsupported::require_flag;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    // Granite's files reuse this key as the switch for RoPE itself.
    require_flag(model, "rope.scaling.finetuned", "attention without RoPE")?;
    let score_scale = model.optional_factor("attention.scale")?;
    let residual_scale = model.optional_factor("residual_scale")?.unwrap_or(1.0);
    let logit_divisor = model.optional_factor("logit_scale")?.unwrap_or(1.0);

    let mut graph = start(model, Pairing::Adjacent)?;
    graph.embedding.scale = model.optional_factor("embedding_scale")?.unwrap_or(1.0);
    let mut x = Graph::INPUT;
    for layer in model.layers()? {
        let attended = Attention::load(&layer)?.with_scale(score_scale).apply(&mut graph, x);
        x = graph.add(x, attended, residual_scale);
        let mixed = Experts::load(&layer, "feed_forward_length")?.apply(&mut graph, x);
        x = graph.add(x, mixed, residual_scale);
    }
    Ok(Output::load(model)?.with_gain(1.0 / logit_divisor).finish(graph, x))
}
