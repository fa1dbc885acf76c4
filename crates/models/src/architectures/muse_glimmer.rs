//! Muse Glimmer: gated attention, with a window and RoPE in three layers of four and neither in the rest. The embeddings
//! have a norm, and each block has one after it as well as before it.

use outcore_ops::{Activation, Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Positions, RmsNorm, finish, norm, start, window};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let form = Form { head_norms: true, own_gate: Some(Activation::Sigmoid), ..Form::new(Pairing::Adjacent) };
    let post_epsilon = model.optional_factor("attention.post_norm_rms_epsilon")?.unwrap_or(1e-8);

    let mut graph = start(model, 1.0)?;
    let mut x = RmsNorm::unweighted(model, model.width()?)?.apply(&mut graph, Graph::INPUT);
    for layer in &model.layers()? {
        let post_norm = |name| RmsNorm::load(layer, name, layer.width()?).map(|norm| norm.with_epsilon(post_epsilon));
        let window = window(layer, 4)?;
        let form = Form { window, positions: Positions::of(layer, window.is_some())?, ..form };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        let attended = post_norm("post_attention_norm")?.apply(&mut graph, attended);
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        let mixed = FeedForward::SWIGLU.apply(&mut graph, layer, normed)?;
        let mixed = post_norm("post_ffw_norm")?.apply(&mut graph, mixed);
        x = graph.add(x, mixed);
    }
    finish(graph, model, x, model.factor("logit_scale")?)
}
