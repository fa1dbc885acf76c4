//! Indexers, which choose the groups of positions that a token attends over, and the attention of Qwen4 and GLM-5.3.

use outcore_ops::{Graph, Heads, Indexer, NormForm, Rope, SparseHeads, Value, layout};

use super::latent_attention::LatentAttention;
use super::{Attention, Form, Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::Source;

/// Real models have up to 64 heads, and groups of up to 128 positions.
const MAX_HEADS: usize = 1024;
pub(super) const MAX_GROUP: usize = 1024;
/// With some versions of transformers, llama.cpp's converter writes 0 in place of this, the published model's.
const QWEN_GROUP: usize = 4;

pub(super) struct IndexerSizes {
    pub heads: usize,
    pub size: usize,
    /// The groups that are chosen.
    pub chosen: usize,
}

impl IndexerSizes {
    /// The setting counts so many for each group.
    pub fn load(layer: &Source<'_>, for_each_group: usize) -> Result<Self, Error> {
        let size = layer.count("attention.indexer.key_length", 1..=Indexer::MAX_SIZE)?;
        check_head_size(size)?;
        let budget = layer.count("attention.indexer.top_k", for_each_group..=for_each_group * Indexer::MAX_CHOSEN)?;
        if !budget.is_multiple_of(for_each_group) {
            return Err(Error::Inconsistent(format!(
                "an indexer cannot choose {budget} positions in groups of {for_each_group}"
            )));
        }
        Ok(Self {
            heads: layer.count("attention.indexer.head_count", 1..=MAX_HEADS)?,
            size,
            chosen: budget / for_each_group,
        })
    }
}

pub(super) fn check_head_size(size: usize) -> Result<(), Error> {
    match size.is_multiple_of(layout::BLOCK) {
        true => Ok(()),
        false => Err(Error::Unsupported(format!(
            "sparse attention with heads of {size} (not a multiple of {})",
            layout::BLOCK
        ))),
    }
}

pub(super) fn check_rope(rope: &Rope, size: usize) -> Result<(), Error> {
    match rope.width() <= size {
        true => Ok(()),
        false => Err(Error::Inconsistent(format!("RoPE cannot turn {} values of an indexer's {size}", rope.width()))),
    }
}

pub(super) fn by_heads(heads: usize) -> NormForm {
    NormForm { groups: heads, centers: false }
}

/// Qwen4's: ordinary attention, over the groups whose mean keys score best. `x` has been normalized.
pub(crate) fn indexed_attention(graph: &mut Graph, layer: &Source<'_>, form: Form, x: Value) -> Result<Value, Error> {
    let width = layer.width()?;
    let group =
        Some(layer.count("attention.compress_ratios", 0..=MAX_GROUP)?).filter(|&group| group > 0).unwrap_or(QWEN_GROUP);
    let index = IndexerSizes::load(layer, group)?;
    let index_linears = vec![
        Linear::load(layer, "indexer.q_proj.weight", width, index.heads * index.size)?,
        Linear::load(layer, "indexer.k_proj.weight", width, index.size)?,
    ];
    let index_query_norm = RmsNorm::load(layer, "indexer.q_norm.weight", index.size)?;
    let index_key_norm = RmsNorm::load(layer, "indexer.k_norm.weight", index.size)?;

    // Steps that need nothing of each other come together, so that they run side by side.
    let attend = |graph: &mut Graph, [query, keys, values]: [Value; 3], heads: Heads| {
        let Heads { queries, kv, size, norms, rope, scale, sinks, .. } = heads;
        check_head_size(size)?;
        check_rope(&graph.ropes[rope.0], index.size)?;
        let group_rope = graph.rope(Rope { lag: group - 1, ..graph.ropes[rope.0].clone() });
        let projected = matmul_all(graph, index_linears, x, None);

        let query = norms[0].map_or(query, |norm| graph.norm_as(query, norm, by_heads(queries)));
        let keys = norms[1].map_or(keys, |norm| graph.norm_as(keys, norm, by_heads(kv)));
        let index_query = index_query_norm.apply_as(graph, projected[0], by_heads(index.heads));
        let index_key = graph.pool(projected[1], None, group, false);

        let [query, keys] = [query, keys].map(|heads| graph.rotate(heads, rope, size, 0));
        let index_query = graph.rotate(index_query, rope, index.size, 0);
        let index_key = index_key_norm.apply(graph, index_key);
        let index_key = graph.rotate(index_key, group_rope, index.size, 0);
        let cache = graph.cache_lines(keys, Some(values), 1);
        let index_cache = graph.cache_lines(index_key, None, group);
        let selection = graph.index(index_query, None, index_cache, index.chosen);
        Ok(graph.attend_sparse(
            query,
            SparseHeads { queries, kv, size, scale, sinks },
            None,
            Some(cache),
            Some(selection),
        ))
    };
    Ok(Attention::apply_with(graph, layer, form, x, attend)?.output)
}

/// GLM-5.3's: latent attention with no RoPE, over the groups whose pooled keys score best. A layer with no indexer of its
/// own takes the last `selection`. `x` has been normalized.
pub(crate) fn indexed_latent_attention(
    graph: &mut Graph,
    layer: &Source<'_>,
    selection: &mut Option<Value>,
    x: Value,
) -> Result<Value, Error> {
    let attention = LatentAttention::load(layer)?;
    layer.optional_count("attention.key_length", attention.rank..=attention.rank)?;
    let projections = attention.project(graph, x)?;
    let cache = graph.cache_lines(projections.latent, None, 1);
    // The list ends before a multi-token block, which always has an indexer.
    if layer.layer >= Some(layer.layer_count()?) || layer.is_listed("attention.indexer.types")?.unwrap_or(true) {
        let low_rank_query =
            projections.low_rank_query.ok_or_else(|| Error::Unsupported("an indexer with no low-rank query".into()))?;
        *selection = Some(gated_selection(graph, layer, low_rank_query, x)?);
    } else if selection.is_none() {
        return Err(Error::Inconsistent("the first layer of attention has no indexer".into()));
    }
    let heads =
        SparseHeads { queries: attention.heads, kv: 1, size: attention.rank, scale: attention.scale(), sinks: None };
    let attended = graph.attend_sparse(projections.queries, heads, None, Some(cache), *selection);
    attention.output(graph, attended)
}

fn gated_selection(graph: &mut Graph, layer: &Source<'_>, low_rank_query: Value, x: Value) -> Result<Value, Error> {
    crate::unsupported::require_flag(
        layer,
        "attention.indexer.kpool_select_tail",
        "an indexer that drops the last positions",
    )?;
    let group = layer.whole().count("attention.indexer.kpool", 1..=MAX_GROUP)?;
    let IndexerSizes { heads, size, chosen } = IndexerSizes::load(layer, group)?;
    let width = layer.width()?;
    let linears = [("indexer.attn_k.weight", size), ("indexer_compressor_gate", size), ("indexer.proj.weight", heads)];
    let linears =
        linears.into_iter().map(|(name, rows)| Linear::load(layer, name, width, rows)).collect::<Result<_, _>>()?;
    let query_rank = graph.shape(low_rank_query).width;
    let queries =
        Linear::load(layer, "indexer.attn_q_b.weight", query_rank, heads * size)?.apply(graph, low_rank_query);
    let [keys, gates, weights] = matmul_all(graph, linears, x, None)[..] else {
        unreachable!("each matrix has a result")
    };

    let epsilon = layer.optional_factor("attention.layer_norm_epsilon")?.unwrap_or(1e-6);
    let norm = RmsNorm::load(layer, "indexer.k_norm.weight", size)?.with_epsilon(epsilon);
    let keys = norm.apply_as(graph, keys, NormForm { groups: 1, centers: true });
    let bias = graph.vector(layer.vector("indexer.k_norm.bias", size)?);
    let keys = graph.bias(keys, bias, None);
    let biases = graph.vector(layer.vectors("indexer_compressor_ape", size, group)?);
    let keys = graph.pool(keys, Some((gates, biases)), group, false);
    let cache = graph.cache_lines(keys, None, group);
    Ok(graph.index(queries, Some(weights), cache, chosen))
}
