//! SmolLM3: Llama's form, with no RoPE in every fourth layer.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Positions, finish, norm, start, window};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for (index, layer) in model.layers()?.iter().enumerate() {
        let positions = Positions::of(layer, index % 4 != 3)?;
        let form = Form { positions, window: window(layer, usize::MAX)?, ..Form::new(Pairing::Adjacent) };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::SWIGLU.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
