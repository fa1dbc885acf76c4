//! What surrounds the layer of a multi-token block.

use outcore_ops::{Embedding, Graph, NormForm, Value};

use super::{EMBEDDING, Linear, RmsNorm, embedding, output_name, stream_count};
use crate::Error;
use crate::source::{ANY, Source};

/// The hidden state that a family's block takes, and gives for its next guess.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockInput {
    /// What the output matrix reads.
    Normed,
    /// All residual streams, before their last mix.
    Streams,
}

/// The graph of a block that takes [`BlockInput::Normed`].
pub(crate) fn around_layer(
    block: &Source<'_>,
    layer: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
) -> Result<Graph, Error> {
    let (mut graph, x) = start(block, 1)?;
    let x = layer(&mut graph, x)?;
    let wanted = graph.select_rows(x);
    let hidden = block_norm(&mut graph, block, wanted)?;
    finish(graph, block, hidden, hidden)
}

/// The graph of a block that takes [`BlockInput::Streams`]. `mix` takes the streams to the output matrix's input.
pub(crate) fn around_streams(
    block: &Source<'_>,
    layer: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
    mix: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
) -> Result<Graph, Error> {
    let (mut graph, streams) = start(block, stream_count(block)?)?;
    let streams = layer(&mut graph, streams)?;
    let hidden = graph.select_rows(streams);
    let mixed = mix(&mut graph, hidden)?;
    finish(graph, block, hidden, mixed)
}

/// The block's last norm.
pub(crate) fn block_norm(graph: &mut Graph, block: &Source<'_>, x: Value) -> Result<Value, Error> {
    let (source, name) = own_or(block, "nextn.shared_head_norm.weight", "output_norm");
    Ok(RmsNorm::load(&source, name, block.width()?)?.apply(graph, x))
}

/// Where the block has no embeddings, last norm or output matrix of its own, it uses the model's.
fn own_or<'a>(block: &Source<'a>, own: &'static str, shared: &'static str) -> (Source<'a>, &'static str) {
    if block.has(own) { (*block, own) } else { (block.whole(), shared) }
}

/// A graph up to the layer's input. Each of the `streams` is a matrix over the token's embedding plus one over that stream
/// of the hidden state, both normalized.
fn start(block: &Source<'_>, streams: usize) -> Result<(Graph, Value), Error> {
    let model = &block.whole();
    let width = block.width()?;
    let table @ Embedding { vocabulary, .. } = embedding(model, EMBEDDING, width, 1.0)?;
    let (source, name) = own_or(block, "nextn.embed_tokens.weight", EMBEDDING);
    let table = Embedding { name: source.shaped(name, [width, vocabulary, 1])?.name.clone(), ..table };
    let mut graph = Graph::new(table, None, model.count("context_length", ANY)?);
    graph.values[Graph::INPUT.0].width += streams * width;

    let embedded = graph.slice(Graph::INPUT, 0..width);
    let embedded = RmsNorm::load(block, "nextn.enorm.weight", width)?.apply(&mut graph, embedded);
    let hidden = graph.slice(Graph::INPUT, width..graph.input_width());
    // DeepSeek's streams share their norm's weights.
    let weights = if block.tensor("nextn.hnorm.weight")?.columns == width { width } else { streams * width };
    let by_stream = NormForm { groups: streams, centers: false };
    let hidden = RmsNorm::load(block, "nextn.hnorm.weight", weights)?.apply_as(&mut graph, hidden, by_stream);

    let embedded = Linear::load(block, "nextn.e_proj.weight", width, width)?.apply(&mut graph, embedded);
    let hidden = Linear::grouped(block, "nextn.h_proj.weight", width, width, streams)?.apply(&mut graph, hidden);
    let embedded = if streams > 1 { graph.repeat(embedded, streams) } else { embedded };
    let x = graph.add(embedded, hidden);
    Ok((graph, x))
}

/// Exports `hidden`, and makes the logits of `x`.
fn finish(mut graph: Graph, block: &Source<'_>, hidden: Value, x: Value) -> Result<Graph, Error> {
    let Embedding { width, vocabulary, .. } = graph.embedding;
    let (source, name) = own_or(block, "nextn.shared_head_head.weight", output_name(&block.whole()));
    Linear::load(&source, name, width, vocabulary)?.apply(&mut graph, x);
    Ok(graph.exporting(vec![hidden]))
}
