//! Laguna: a softplus gate on attention, layers with a window that have their own RoPE and number of heads, and experts
//! that a sigmoid scores, beside a shared one.

use outcore_ops::{Activation, Graph, Pairing, Scoring};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start, window_after_first};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let own_gate = Some(Activation::Softplus);
    let form = Form { head_norms: true, has_local: true, own_gate, ..Form::new(Pairing::Halves) };

    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let form = Form { window: window_after_first(layer, 4)?, ..form };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::scored_by(Scoring::Sigmoid).add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
