//! GLM-4.5 to 4.7: RoPE over half of each head, norms on the heads in some sizes, and experts as DeepSeek V3 has them.

use outcore_ops::{Graph, Pairing, Scoring};

use crate::Error;
use crate::blocks::{Attention, FeedForward, Form, finish, norm, start};
use crate::source::Source;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let form = Form { head_norms: layer.has("attn_q_norm"), ..Form::new(Pairing::Halves) };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, form, normed)?.output;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "post_attention_norm", x)?;
        x = FeedForward::scored_by(Scoring::Sigmoid).add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
