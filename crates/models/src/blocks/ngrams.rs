//! Embeddings of n-grams, which one layer adds to the residual streams as far as they match them.

use outcore_ops::{Embedding, Graph, NgramHash, Value, layout};

use super::hyper_connections::norm_streams;
use super::{Linear, matmul_all};
use crate::Error;
use crate::source::{ANY, Source};

const TABLE: &str = "per_layer_token_embd";
/// The real model has n-grams of up to 3 ids, 8 heads for each length, and 4 taps.
const MAX_NGRAM: usize = 16;
const MAX_HEADS: usize = 64;
const MAX_TAPS: usize = 16;

/// The streams with the n-grams added, if this is the layer that has them.
pub(crate) fn add_ngrams(graph: &mut Graph, layer: &Source<'_>, streams: Value) -> Result<Value, Error> {
    let model = &layer.whole();
    match model.optional_list("ple.layers")?.unwrap_or_default()[..] {
        [own] if Some(own) == layer.layer => {}
        [] | [_] => return Ok(streams),
        _ => return Err(Error::Unsupported("tables of n-grams in several layers".into())),
    }
    let table = table(model)?;
    let dilation = model.count("ple.ngram_size", 2..=MAX_NGRAM)?;
    let all = graph.shape(streams).width;
    let linears = [("ple_key", all), ("ple_value", layer.width()?)]
        .map(|(name, rows)| Linear::load(layer, name, table.width, rows));
    let linears = linears.into_iter().collect::<Result<_, _>>()?;
    let taps = graph.vector(layer.vectors("ple_conv1d", model.count("ple.conv_kernel", 1..=MAX_TAPS)?, all)?);

    let embeddings = graph.look_up(table);
    let projected = matmul_all(graph, linears, embeddings, None);
    let keys = norm_streams(graph, layer, "ple_norm_key", 1.0, projected[0])?;
    let queries = norm_streams(graph, layer, "ple_norm_query", 1.0, streams)?;
    let matched = graph.match_streams(keys, queries, projected[1]);
    let normed = norm_streams(graph, layer, "ple_norm_conv", 1.0, matched)?;
    let convolved = graph.convolve(normed, taps, dilation);
    let delta = graph.add(matched, convolved);
    Ok(graph.add(streams, delta))
}

fn table(model: &Source<'_>) -> Result<Embedding, Error> {
    let size = model.count("ple.ngram_size", 2..=MAX_NGRAM)?;
    let heads = (size - 1) * model.count("ple.heads_per_ngram", 1..=MAX_HEADS)?;
    let columns = model.count("embedding_length_per_layer_input", 1..=Graph::MAX_COLUMNS)?;
    let rows = model.tensor(TABLE)?.rows;
    let name = model.shaped(TABLE, [columns, rows, 1])?.name.clone();
    if !(heads * columns).is_multiple_of(layout::BLOCK) {
        return Err(Error::Unsupported(format!("{heads} rows of {columns} for a token's n-grams")));
    }

    let starts = model.list("ple.head_offsets", heads)?;
    let heads = starts.into_iter().zip(model.list("ple.head_vocab_sizes", heads)?);
    let heads: Vec<_> = heads.map(|(start, length)| start..start.saturating_add(length)).collect();
    if let Some(head) = heads.iter().find(|head| head.is_empty() || head.end > rows) {
        return Err(Error::Inconsistent(format!("a head of n-grams has the rows {head:?}, and {name} has {rows}")));
    }
    let ngrams = NgramHash {
        multipliers: model.list("ple.layer_multipliers", size)?.into_iter().map(|it| it as u64).collect(),
        separator: model.count("ple.eos_token_id", 0..=*ANY.end())? as u32,
        heads,
    };
    let scale_name = &format!("{TABLE}.scale");
    let scale = if model.has(scale_name) { model.read(scale_name, 1)?[0] } else { 1.0 };
    Ok(Embedding { name, width: ngrams.heads.len() * columns, vocabulary: rows, scale, ngrams: Some(ngrams) })
}
