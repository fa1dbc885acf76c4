//! DFlash: a few layers of Qwen3's, which turn a block of one known token and mask tokens into guesses all at once. The
//! keys and values of earlier positions are made straight from the target's states there, alike in every layer.
//!
//! The tokens of the block are a run's outputs, and only they go through the layers. DFlash2 puts short convolutions over
//! the block around each layer's attention and its feed-forward network.

use outcore_ops::{Graph, MaskedLayers, Pairing, Value, Vector};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Linear, matmul_all, norm, window};
use crate::source::Source;

const MAX_TAPS: usize = 16;

/// `graph` has only its input: the embedding, and then the target's states. Returns the last hidden state.
pub(crate) fn build(graph: &mut Graph, model: &Source<'_>) -> Result<Value, Error> {
    let flag = |key: &str| model.file.settings().flag(&model.key(key));
    let is_causal = flag("attention.causal")?.unwrap_or(false);
    let has_causal_windows = flag("attention.causal_swa")?.unwrap_or(is_causal);
    graph.masked_layers = MaskedLayers { full: !is_causal, sliding: !has_causal_windows };

    let width = model.width()?;
    let states = graph.slice(Graph::INPUT, width..graph.input_width());
    let context = Linear::load(model, "fc", graph.shape(states).width, width)?.apply(graph, states);
    let context = norm(graph, model, "enc.output_norm.weight", context)?;
    let embedded = graph.slice(Graph::INPUT, 0..width);
    let mut x = graph.select_rows(embedded);
    for layer in &model.layers()? {
        let form = Form { head_norms: true, window: window(layer, usize::MAX)?, ..Form::new(Pairing::Halves) };
        x = add_part(graph, layer, "attn", x, |graph, block| {
            let all = graph.place_rows(context, block);
            Attention::for_outputs(graph, layer, form, all)
        })?;
        x = add_part(graph, layer, "ffn", x, |graph, block| FeedForward::SWIGLU.apply(graph, layer, block))?;
    }
    Ok(x)
}

/// `x` plus the result of the part of a layer whose tensors start with `prefix`, between its convolutions if it has any.
fn add_part(
    graph: &mut Graph,
    layer: &Source<'_>,
    prefix: &str,
    x: Value,
    part: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
) -> Result<Value, Error> {
    if layer.has("ffn_gate_inp") {
        return Err(Error::Unsupported("experts in DFlash".into()));
    }
    let normed = norm(graph, layer, &format!("{prefix}_norm"), x)?;
    let Some(taps) = layer.optional_count("conv_kernel_size", 1..=MAX_TAPS)? else {
        let result = part(graph, normed)?;
        return Ok(graph.add(x, result));
    };
    let width = layer.width()?;
    let group = layer.count("conv_group_size", 1..=width)?;
    if !width.is_multiple_of(group) || !group.is_multiple_of(4) {
        return Err(Error::Unsupported(format!("a convolution over groups of {group} in a width of {width}")));
    }
    let base = layer.shaped(&format!("{prefix}_conv_base"), [width, taps, 2])?;
    let count = taps * width / group;
    let projection = layer.matrix(&format!("{prefix}_conv_proj"), width, 2 * count)?;
    let halves =
        [0..count, count..2 * count].map(|rows| Linear { matrix: projection.rows_of(2 * count, rows), bias: None });
    let own_weights = matmul_all(graph, halves.into(), normed, None);
    let convolve = |graph: &mut Graph, side: usize, input: Value| {
        let weights = Vector { name: Some(base.name.clone()), start: side * taps * width, length: taps * width };
        let weights = graph.vector(weights);
        graph.convolve_outputs(input, own_weights[side], weights)
    };
    let input = convolve(graph, 0, normed);
    let result = part(graph, input)?;
    let result = convolve(graph, 1, result);
    Ok(graph.add(x, result))
}
