//! DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after the first few layers.

use outcore_ops::{Graph, Pairing, Scoring};

use crate::blocks::{FeedForward, LatentAttention, finish, norm, start};
use crate::source::Source;
use crate::{Error, rope};

/// The two norms inside attention have this, whatever the settings give for the others.
const LATENT_EPSILON: f32 = 1e-6;

pub(crate) fn build(model: &Source<'_>) -> Result<Graph, Error> {
    let is_interleaved = model.file.settings().flag(&model.key("rope.interleaved"))?.unwrap_or(true);
    let pairing = if is_interleaved { Pairing::Adjacent } else { Pairing::Halves };

    let mut graph = start(model, 1.0)?;
    let mut x = Graph::INPUT;
    for layer in &model.layers()? {
        let attention = LatentAttention::load(layer)?.with_epsilon(LATENT_EPSILON);
        let (rope, gain) = rope::with_score_gain(model, pairing, attention.rotary)?;
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let attended = attention.apply(&mut graph, rope, gain * attention.scale(), normed)?;
        x = graph.add(x, attended);
        // GLM's files do not name their scoring. Every model with a selection bias has a sigmoid.
        let scoring = if layer.has("exp_probs_b.bias") { Scoring::Sigmoid } else { Scoring::Softmax };
        let normed = norm(&mut graph, layer, "ffn_norm", x)?;
        x = FeedForward::scored_by(scoring).add_to(&mut graph, layer, normed, x)?;
    }
    finish(graph, model, x, 1.0)
}
