//! MiniMax M2: one norm over all query heads and one over all key heads, and experts that a sigmoid scores.

use outcore_ops::{Graph, Pairing, RoutingRule, Scoring};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let form = Form { row_norms: true, ..Form::new(Pairing::Halves) };
    let routing = RoutingRule { scoring: Scoring::Sigmoid, ..RoutingRule::SOFTMAX };
    let experts = FeedForward { routing, ..FeedForward::SWIGLU };

    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = experts.add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
