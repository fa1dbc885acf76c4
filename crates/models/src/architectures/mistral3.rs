//! Mistral Small 3, Ministral 3 and Devstral 2: Llama's form, with queries that may grow with their position.

use outcore_ops::{Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, Positions, finish, norm, start, window};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let form = Form { positions: Positions::RopeWithTemperature, ..Form::new(Pairing::Adjacent) };
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let form = Form { window: window(layer, usize::MAX)?, ..form };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::SWIGLU.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
