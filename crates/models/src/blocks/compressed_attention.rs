//! DeepSeek V4's attention: all heads read one line for each position of a short window, and in most layers one for each
//! earlier group of positions, which a *compressor* has pooled. A line is key and value at once.

use outcore_ops::{Graph, Heads, History, Norm, Pairing, Rope, RopeId, SparseHeads, Value, Vector};

use super::indexer::{IndexerSizes, MAX_GROUP, by_heads, check_head_size, check_rope};
use super::{Linear, RmsNorm, matmul_all};
use crate::source::{ANY, Source};
use crate::{Error, rope};

/// Groups of this size overlap, and an indexer chooses among them.
const INDEXED_GROUP: usize = 4;
const MAX_HEADS: usize = 1024;

/// Turns the last values of each head.
fn rotate(graph: &mut Graph, heads: Value, rope: RopeId, size: usize) -> Value {
    graph.rotate(heads, rope, size, size - graph.ropes[rope.0].width())
}

struct Compressor {
    /// The values and the gates.
    projected: Vec<Value>,
    biases: Vector,
    norm: RmsNorm,
    group: usize,
}

impl Compressor {
    /// Adds its matrices. Lines have `size` values.
    fn project(
        graph: &mut Graph,
        layer: &Source<'_>,
        prefix: &str,
        size: usize,
        group: usize,
        x: Value,
    ) -> Result<Self, Error> {
        let rows = if group == INDEXED_GROUP { 2 * size } else { size };
        let linear = |part| Linear::load(layer, &format!("{prefix}_compressor_{part}"), layer.width()?, rows);
        Ok(Self {
            projected: matmul_all(graph, vec![linear("kv")?, linear("gate")?], x, None),
            biases: layer.vectors(&format!("{prefix}_compressor_ape"), rows, group)?,
            norm: RmsNorm::load(layer, &format!("{prefix}_compressor_norm"), size)?,
            group,
        })
    }

    fn pool(self, graph: &mut Graph) -> (Value, RmsNorm) {
        let gates = (self.projected[1], graph.vector(self.biases));
        (graph.pool(self.projected[0], Some(gates), self.group, self.group == INDEXED_GROUP), self.norm)
    }
}

/// `x` has been normalized.
pub(crate) fn compressed_attention(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let width = layer.width()?;
    let queries = layer.count("attention.head_count", 1..=MAX_HEADS)?;
    layer.optional_count("attention.head_count_kv", 1..=1)?;
    let size = layer.count("attention.key_length", 1..=Heads::MAX_SIZE)?;
    layer.optional_count("attention.value_length", size..=size)?;
    check_head_size(size)?;
    let query_rank = layer.count("attention.q_lora_rank", 1..=Norm::MAX_WIDTH)?;
    let window = layer.count("attention.sliding_window", 1..=History::MAX_SLOTS)?;
    let group = layer.count("attention.compress_ratios", 0..=MAX_GROUP)?;
    let index = Some(IndexerSizes::load(layer, 1)?).filter(|_| group == INDEXED_GROUP);
    let turning = layer_rope(layer, size, group > 0)?;
    index.iter().try_for_each(|index| check_rope(&turning, index.size))?;
    let rope = graph.rope(turning.clone());

    let mut query_linears = vec![Linear::load(layer, "attn_q_b", query_rank, queries * size)?];
    let mut linears =
        vec![Linear::load(layer, "attn_q_a", width, query_rank)?, Linear::load(layer, "attn_kv", width, size)?];
    if let Some(index) = &index {
        query_linears.push(Linear::load(layer, "indexer.attn_q_b.weight", query_rank, index.heads * index.size)?);
        linears.push(Linear::load(layer, "indexer.proj.weight", width, index.heads)?);
    }
    // Steps that need nothing of each other come together, so that they run side by side.
    let projected = matmul_all(graph, linears, x, None);
    let compressed = [(group > 0).then_some(("attn", size)), index.as_ref().map(|index| ("indexer", index.size))];
    let project = |(prefix, size)| Compressor::project(graph, layer, prefix, size, group, x);
    let compressors: Vec<Compressor> = compressed.into_iter().flatten().map(project).collect::<Result<_, _>>()?;

    let pooled: Vec<_> = compressors.into_iter().map(|compressor| compressor.pool(graph)).collect();
    let recent = RmsNorm::load(layer, "attn_kv_a_norm", size)?.apply(graph, projected[1]);
    let low_rank_query = RmsNorm::load(layer, "attn_q_a_norm", query_rank)?.apply(graph, projected[0]);
    let expanded = matmul_all(graph, query_linears, low_rank_query, None);

    let pooled: Vec<Value> = pooled.into_iter().map(|(lines, norm)| norm.apply(graph, lines)).collect();
    let query = RmsNorm::unweighted(layer, size)?.apply_as(graph, expanded[0], by_heads(queries));

    let [query, recent] = [query, recent].map(|heads| rotate(graph, heads, rope, size));
    let index_query = index.as_ref().map(|index| rotate(graph, expanded[1], rope, index.size));
    let at_group_start = |lines: Value| {
        let rope = graph.rope(Rope { lag: group - 1, ..turning.clone() });
        rotate(graph, lines, rope, graph.shape(lines).width)
    };
    let pooled: Vec<Value> = pooled.into_iter().map(at_group_start).collect();
    let caches: Vec<Value> = pooled.into_iter().map(|lines| graph.cache_lines(lines, None, group)).collect();
    let selection = index
        .zip(index_query)
        .map(|(index, queries)| graph.index(queries, Some(projected[2]), caches[1], index.chosen));

    let sinks = Some(graph.vector(layer.vector("attn_sinks", queries)?));
    let heads = SparseHeads { queries, kv: 1, size, scale: 1.0 / (size as f32).sqrt(), sinks };
    let attended = graph.attend_sparse(query, heads, Some((recent, window)), caches.first().copied(), selection);
    // The values were turned as keys, so the result is turned back.
    let backwards = graph.rope(Rope { frequencies: turning.frequencies.iter().map(|it| -it).collect(), ..turning });
    let attended = rotate(graph, attended, backwards, size);
    output(graph, layer, attended)
}

/// Layers with a compressor have a base of their own, and they alone are scaled. YaRN changes no magnitude here.
fn layer_rope(layer: &Source<'_>, size: usize, compresses: bool) -> Result<Rope, Error> {
    let compressed = rope::Choice { base_key: "attention.compress_rope_freq_base", ..rope::Choice::USUAL };
    let compressed = Rope { magnitude: 1.0, ..rope::load_as(layer, Pairing::Adjacent, size, compressed)? };
    let plain =
        rope::load_as(layer, Pairing::Adjacent, size, rope::Choice { is_scaled: false, ..rope::Choice::USUAL })?;
    Ok(if compresses { compressed } else { plain })
}

/// Each group of heads has its own low-rank matrix.
fn output(graph: &mut Graph, layer: &Source<'_>, attended: Value) -> Result<Value, Error> {
    let all = graph.shape(attended).width;
    let groups = layer.count("attention.output_group_count", 1..=MAX_HEADS)?;
    let rank = layer.count("attention.output_lora_rank", ANY)?;
    if !all.is_multiple_of(groups) {
        return Err(Error::Inconsistent(format!("attention's {all} values are not {groups} equal groups")));
    }
    let up = Linear::load(layer, "attn_output_b", groups * rank, layer.width()?)?;
    let low_rank = Linear::grouped(layer, "attn_output_a", all / groups, rank, groups)?.apply(graph, attended);
    Ok(up.apply(graph, low_rank))
}
