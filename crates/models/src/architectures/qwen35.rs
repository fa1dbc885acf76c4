//! Qwen3.5 and later: delta nets in three layers of four, gated attention in the rest, and perhaps experts beside a
//! shared one.

use outcore_ops::{Activation, Graph, Pairing, Value};

use crate::Error;
use crate::blocks::{Attention, Experts, Form, Gated, Linear, delta_net, finish, norm, project_all, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    // Its RoPE has sections for images, which all turn alike for text.
    let form = Form { head_norms: true, gated: true, ..Form::new(Pairing::Halves) };
    let (mut graph, mut x) = (start(model, 1.0)?, Graph::INPUT);
    for layer in &model.layers()? {
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let mixed = match layer.is_among("attention.recurrent_layers", "full_attention_interval", 4)? {
            true => delta_net(&mut graph, layer, normed)?,
            false => Attention::apply(&mut graph, layer, form, normed)?.output,
        };
        x = graph.add(x, mixed);
        let normed = norm(&mut graph, layer, "post_attention_norm", x)?;
        let (base, mixed) = match layer.has("ffn_gate_inp") {
            true => experts(&mut graph, layer, x, normed)?,
            false => (x, Gated::dense(layer, Activation::Silu)?.apply(&mut graph, normed, None)),
        };
        x = graph.add(base, mixed);
    }
    finish(graph, model, x, 1.0)
}

/// Returns `x` plus the shared expert's result, and the routed experts' result. Each step of the shared one comes next
/// to a step of the others, so that they run side by side.
fn experts(graph: &mut Graph, layer: &Source<'_>, x: Value, normed: Value) -> Result<(Value, Value), Error> {
    let Experts { router, choice } = Experts::load(layer, Activation::Silu)?;
    let Gated { inputs: [gate, up], down, .. } =
        Gated::load(layer, "_shexp", "expert_shared_feed_forward_length", 1, Activation::Silu)?;
    let share = Linear::load(layer, "ffn_gate_inp_shexp", layer.width()?, 1)?;
    let [scores, share, gate, up] = project_all(graph, vec![router, share, gate, up], normed, None)[..] else {
        unreachable!("each matrix has a result")
    };
    let hidden = graph.gate(gate, up, Activation::Silu);
    let shared = down.apply(graph, hidden);
    let (routed, base) = choice.apply(graph, scores, normed, |graph| {
        let shared = graph.gate(share, shared, Activation::Sigmoid);
        graph.add(x, shared)
    });
    Ok((base, routed))
}
