//! DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after the first few layers.

use outcore_ops::{Graph, Pairing, Scoring, Value};

use crate::blocks::{FeedForward, LatentAttention, around_layer, finish, norm, start};
use crate::source::Source;
use crate::{Error, rope};

/// The two norms inside attention have this, whatever the settings give for the others.
const LATENT_EPSILON: f32 = 1e-6;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        x = block(&mut graph, layer, x)?;
    }
    finish(graph, model, x, 1.0)
}

/// The multi-token block is one more layer.
pub(crate) fn multi_token(layer: &Source<'_>) -> Result<Graph, Error> {
    around_layer(layer, |graph, x| block(graph, layer, x))
}

fn block(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let is_interleaved = layer.file.settings().flag(&layer.key("rope.interleaved"))?.unwrap_or(true);
    let pairing = if is_interleaved { Pairing::Adjacent } else { Pairing::Halves };
    let attention = LatentAttention::load(layer)?.with_epsilon(LATENT_EPSILON);
    let (rope, gain) = rope::with_score_gain(&layer.whole(), pairing, attention.rotary)?;
    let normed = norm(graph, layer, "attn_norm", x)?;
    let attended = attention.apply(graph, rope, gain * attention.scale(), normed)?;
    let x = graph.add(x, attended);
    // GLM's files do not name their scoring. Every model with a selection bias has a sigmoid.
    let scoring = if layer.has("exp_probs_b.bias") { Scoring::Sigmoid } else { Scoring::Softmax };
    let normed = norm(graph, layer, "ffn_norm", x)?;
    FeedForward::scored_by(scoring).add_to(graph, layer, normed, x)
}
