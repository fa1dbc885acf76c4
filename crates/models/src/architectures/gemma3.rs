//! Gemma 3: a window on five layers of six, and a norm after each block as well as before it.

use outcore_ops::{Activation, Graph, Pairing};

use crate::Error;
use crate::blocks::{Attention, Form, Network, finish, norm, start, window};
use crate::source::{ANY, Source};

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    // llama.cpp's converter drops the scale of the scores, and only the model of 62 layers has an unusual one.
    let share = (model.width()? / model.count("attention.head_count", ANY)?) as f32;
    let scale = model.optional_factor("attention.scale")?.or((model.layer_count()? == 62).then(|| 1.0 / share.sqrt()));
    let form = Form { scale, head_norms: true, has_local: true, ..Form::new(Pairing::Halves) };

    let mut graph = start(model, (model.width()? as f32).sqrt())?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = Attention::apply(&mut graph, layer, Form { window: window(layer, 6)?, ..form }, normed)?.output;
        let attended = norm(&mut graph, layer, "post_attention_norm", attended)?;
        x = graph.add(x, attended);
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        let mixed = Network::dense(layer, Activation::Gelu)?.apply(&mut graph, normed, None);
        let mixed = norm(&mut graph, layer, "post_ffw_norm", mixed)?;
        x = graph.add(x, mixed);
    }
    finish(graph, model, x, 1.0)
}
