//! Gemma 4: Gemma 3's form, with experts beside the dense network, or with embeddings for each layer and late layers
//! that read earlier ones' KV.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use outcore_ops::{Activation, Graph, Norm, Pairing, Value};

use crate::Error;
use crate::blocks::{
    Attention, Experts, FeedForward, Form, Linear, Network, RmsNorm, embedding, finish, norm, start_with, window,
};
use crate::source::Source;

pub(super) const FORM: Form =
    Form { scale: Some(1.0), head_norms: true, value_norm: true, has_local: true, ..Form::new(Pairing::Halves) };

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let width = model.width()?;
    let layers = model.layer_count()?;
    let own_layers = layers - model.optional_count("attention.shared_kv_layers", 0..=layers - 1)?.unwrap_or(0);
    let side = model.optional_count("embedding_length_per_layer_input", 0..=Norm::MAX_WIDTH)?.filter(|&side| side > 0);
    let table = side.map(|side| embedding(model, "per_layer_token_embd", layers * side, (side as f32).sqrt()));
    let mut graph = start_with(model, (width as f32).sqrt(), table.transpose()?)?;
    let embedded = side.map_or(Graph::INPUT, |_| graph.slice(Graph::INPUT, 0..width));

    // The last layers that have their own KV: without a window, and with one.
    let mut x = embedded;
    let mut owners = [None; 2];
    for (index, layer) in model.layers()?.iter().enumerate() {
        let window = window(layer, 6)?;
        let owner = &mut owners[usize::from(window.is_some())];
        let lonely = || Error::Inconsistent(format!("layer {index} shares its KV, and no earlier one is like it"));
        let earlier = (index >= own_layers).then(|| owner.ok_or_else(lonely)).transpose()?;
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let Attention { attended, output } =
            Attention::apply(&mut graph, layer, Form { window, earlier, ..FORM }, normed)?;
        *owner = Some(attended);
        let output = norm(&mut graph, layer, "post_attention_norm", output)?;
        x = graph.add(x, output);

        let mut last = feed_forward(&mut graph, layer, x)?;
        if let Some(side) = side {
            x = graph.add(x, last);
            last = from_layer_embedding(&mut graph, layer, [embedded, x], index * side..(index + 1) * side)?;
        }
        x = graph.add_scaled(x, last, 1.0, output_gain(layer)?);
    }
    finish(graph, model, x, 1.0)
}

pub(super) fn output_gain(layer: &Source<'_>) -> Result<f32, Error> {
    Ok(if layer.has("layer_output_scale") { layer.read("layer_output_scale", 1)?[0] } else { 1.0 })
}

pub(super) fn feed_forward(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let normed = norm(graph, layer, "ffn_norm", x)?;
    let mut mixed = Network::dense(layer, Activation::Gelu)?.apply(graph, normed, None);
    if layer.has("ffn_gate_inp") {
        let dense = norm(graph, layer, "post_ffw_norm_1", mixed)?;
        let width = layer.width()?;
        let normed = norm(graph, layer, "pre_ffw_norm_2", x)?;
        let mut router_norm = RmsNorm::load(layer, "ffn_gate_inp.scale", width)?;
        router_norm.gain = 1.0 / (width as f32).sqrt();
        let scored = router_norm.apply(graph, x);
        let form = FeedForward { activation: Activation::Gelu, ..FeedForward::SWIGLU };
        let routed = Experts::load(layer, form)?.apply(graph, scored, normed);
        let routed = norm(graph, layer, "post_ffw_norm_2", routed)?;
        mixed = graph.add(dense, routed);
    }
    norm(graph, layer, "post_ffw_norm", mixed)
}

/// What a layer adds to `x` from its `columns` of the second table, and from as many rows of a matrix over the first.
fn from_layer_embedding(
    graph: &mut Graph,
    layer: &Source<'_>,
    [embedded, x]: [Value; 2],
    columns: Range<usize>,
) -> Result<Value, Error> {
    let model = layer.whole();
    let width = layer.width()?;
    let side = columns.len();
    let back = Linear::load(layer, "proj", side, width)?;
    let all = model.layer_count()? * side;
    let gate = Linear::load(layer, "inp_gate", width, side)?.apply(graph, x);
    let matrix = model.matrix("per_layer_model_proj", width, all)?.rows_of(all, columns.clone());
    let projected = Linear { matrix, bias: None }.apply(graph, embedded);
    // The norm's input is to be divided by the root of the width, which only its epsilon would notice.
    let mut projected_norm = RmsNorm::load(&model, "per_layer_proj_norm", side)?;
    projected_norm.epsilon *= width as f32;
    let projected = projected_norm.apply(graph, projected);
    let looked_up = graph.slice(Graph::INPUT, width + columns.start..width + columns.end);
    let input = graph.add_scaled(projected, looked_up, 1.0, FRAC_1_SQRT_2);
    let gated = graph.glu(gate, input, Activation::Gelu);
    let output = back.apply(graph, gated);
    norm(graph, layer, "post_norm", output)
}
