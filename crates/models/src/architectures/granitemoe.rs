//! Granite with experts: Llama's attention, and fixed scales on the embeddings, scores, residuals and logits.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start};
use crate::source::Source;
use crate::unsupported::require_flag;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    // Granite's files reuse this key as the switch for RoPE itself.
    require_flag(model, "rope.scaling.finetuned", "attention without RoPE")?;
    let form = Form { scale: model.optional_factor("attention.scale")?, ..Form::new(Pairing::Adjacent) };
    let factor = |key| Ok::<_, Error>(model.optional_factor(key)?.unwrap_or(1.0));
    let residual_scale = factor("residual_scale")?;

    let mut graph = start(model, factor("embedding_scale")?)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add_scaled(x, attended, residual_scale, 1.0);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        let mixed = FeedForward::SWIGLU.apply(&mut graph, layer, normed)?;
        x = graph.add_scaled(x, mixed, residual_scale, 1.0);
    }
    finish(graph, model, x, 1.0 / factor("logit_scale")?)
}
