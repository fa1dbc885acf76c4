//! Gemma 4's assistant: a few narrow layers of Gemma 4 that have queries and no KV. They attend over that of the target's
//! last layer with a sliding window, and of its last without.

use outcore_ops::{Embedding, Graph, Heads, Value};

use super::gemma4::{FORM, feed_forward, output_gain};
use crate::blocks::{Attention, Form, Linear, norm, output_name, window};
use crate::source::Source;
use crate::{DrafterFile, Error};

/// The target's table of embeddings, beside the assistant's own, which is only its output matrix.
pub(crate) const TARGET_EMBEDDING: &str = "target.token_embd.weight";
/// Real assistants have four.
const MAX_LAYERS: usize = 256;

/// A step's one token attends over the positions before its own, since the target has yet to compute that.
pub(crate) fn build(model: &Source<'_>, target: &Graph) -> Result<Graph, Error> {
    let width = model.width()?;
    let Embedding { width: target_width, vocabulary, .. } = target.embedding;
    let table = Embedding { name: TARGET_EMBEDDING.into(), ..target.embedding.clone() };
    let mut graph = Graph::new(table, None, target.context);
    graph.values[Graph::INPUT.0].width += target_width;

    let input = Linear::load(model, "nextn.pre_projection.weight", 2 * target_width, width)?;
    let mut x = input.apply(&mut graph, Graph::INPUT);
    for index in 0..model.count("block_count", 1..=MAX_LAYERS)? {
        let layer = &Source { layer: Some(index), ..*model };
        let normed = norm(&mut graph, layer, "attn_norm", x)?;
        let form = Form { window: window(layer, 6)?, reads_target: true, ..FORM };
        let attend = |graph: &mut Graph, [query, ..]: [Value; 3], heads| attend(graph, target, query, heads);
        let output = Attention::apply_with(&mut graph, layer, form, normed, attend)?.output;
        let output = norm(&mut graph, layer, "post_attention_norm", output)?;
        x = graph.add(x, output);
        let last = feed_forward(&mut graph, layer, x)?;
        x = graph.add_scaled(x, last, 1.0, output_gain(layer)?);
    }
    let wanted = graph.select_rows(x);
    let x = norm(&mut graph, model, "output_norm", wanted)?;
    let hidden = Linear::load(model, "nextn.post_projection.weight", width, target_width)?.apply(&mut graph, x);
    Linear::load(model, output_name(model), width, vocabulary)?.apply(&mut graph, x);
    Ok(graph.exporting(vec![hidden]).with_pages_of(target))
}

fn attend(graph: &mut Graph, target: &Graph, query: Value, heads: Heads) -> Result<Value, Error> {
    let check = |what, made_for, of_target| DrafterFile::Assistant.check(what, made_for, of_target);
    let alike = target.attentions().filter(|layer| layer.heads.window.is_some() == heads.window.is_some());
    let kind = if heads.window.is_some() { "with" } else { "without" };
    let lacking =
        || Error::Mismatch(format!("the drafter reads a layer {kind} a sliding window, and the model has none"));
    let theirs = alike.last().ok_or_else(lacking)?;
    check("a count of KV heads", heads.kv, theirs.heads.kv)?;
    check("a head size", heads.size, theirs.heads.size)?;
    // The window counts the token's own position.
    let window = heads.window.min(theirs.heads.window).map(|window| (window - 1).max(Heads::LEAST_WINDOW));
    let [query_norm, ..] = heads.norms;
    Ok(graph.attend_over(query, theirs, Heads { window, norms: [query_norm, None, None], ..heads }))
}
