//! EAGLE-3: one layer of Llama's, whose attention reads a token's embedding beside a hidden state. That state is made
//! from those of the target's layers at the token before, or after a guess it is the layer's own result.

use outcore_ops::{Graph, Norm, Pairing, Value};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Linear, RmsNorm, norm};
use crate::source::Source;

/// `graph` has only its input: the embedding, and then the target's states. This puts the drafter's own state between
/// them. A token has only one kind of state, and zeros for the other. Returns the last hidden state.
pub(crate) fn build(graph: &mut Graph, model: &Source<'_>) -> Result<Value, Error> {
    let [layer] = &model.layers()?[..] else {
        return Err(Error::Unsupported(format!("{} layers of EAGLE-3", model.layer_count()?)));
    };
    let flag = |key: &str| Ok::<_, Error>(model.file.settings().flag(&model.key(key))?.unwrap_or(false));
    let width = model.width()?;
    let states_width = graph.input_width() - width;
    graph.values[Graph::INPUT.0].width += width;

    let mut states = graph.slice(Graph::INPUT, 2 * width..graph.input_width());
    if flag("norm_before_fc")? {
        if states_width > Norm::MAX_WIDTH {
            return Err(Error::Unsupported(format!("a norm over {states_width} values")));
        }
        states = RmsNorm::load(model, "enc.output_norm.weight", states_width)?.apply(graph, states);
    }
    let fused = Linear { matrix: model.matrix("fc", states_width, width)?, bias: None }.apply(graph, states);
    let own = graph.slice(Graph::INPUT, width..2 * width);
    let hidden = graph.add(fused, own);
    let normed = norm(graph, layer, "attn_norm_2", hidden)?;
    let embedded = graph.slice(Graph::INPUT, 0..width);
    let embedded = norm(graph, layer, "attn_norm", embedded)?;
    let both = graph.concat(embedded, normed);

    let attended = Attention::for_outputs(graph, layer, Form::new(Pairing::Adjacent), both)?;
    let residual = graph.select_rows(if flag("norm_before_residual")? { normed } else { hidden });
    let x = graph.add(attended, residual);
    let normed = norm(graph, layer, "ffn_norm", x)?;
    FeedForward::SWIGLU.add_to(graph, layer, normed, x)
}
