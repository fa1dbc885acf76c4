//! A probe's layers of sparse attention, with the hyper-connections around them.

use outcore_formats::BlockType::{F32, Q8_0};

use super::layers::Builder;
use crate::{MixWeights, NormForm, Rope, RopeId, SparseHeads, SpreadWeights, StreamOp, Value, Weighing};

const STREAMS: usize = 4;
const GROUP: usize = 4;
const INDEX_SIZE: usize = 32;
/// So many groups make lists of more than one segment.
const CHOSEN: usize = 35;

impl Builder<'_> {
    pub fn sparse_layers(&mut self, x: Value, size: usize) -> Value {
        let streams = self.graph.repeat(x, STREAMS);
        let streams = self.matched(streams, x);

        let normed = self.normed_apart(streams, STREAMS, STREAMS * self.probe.width);
        let [gates, shares] = [STREAMS * self.probe.width, STREAMS].map(|rows| self.matmul(Q8_0, normed, rows, None));
        let mixed = self.graph.mix_streams(normed, STREAMS, MixWeights::Gates(gates));
        let delta = self.indexed_attention(mixed, size);
        let streams = self.graph.spread(streams, delta, SpreadWeights::Gates(shares));

        let count = StreamOp::weight_count(STREAMS);
        let logits = self.matmul(F32, streams, count, None);
        let weighing =
            Weighing { logits, scales: self.vector(3), biases: self.vector(count), iterations: 3, epsilon: 1e-6 };
        let weights = self.graph.weigh_streams(weighing, STREAMS);
        let mixed = self.graph.mix_streams(streams, STREAMS, MixWeights::Weighed(weights));
        let delta = self.compressed_attention(mixed, size);
        let streams = self.graph.spread(streams, delta, SpreadWeights::Weighed(weights));
        self.graph.mix_streams(streams, STREAMS, MixWeights::One)
    }

    fn normed_apart(&mut self, x: Value, groups: usize, weights: usize) -> Value {
        let norm = self.norm(weights);
        self.graph.norm_as(x, norm, NormForm { groups, centers: false })
    }

    fn matched(&mut self, streams: Value, x: Value) -> Value {
        let width = STREAMS * self.probe.width;
        let keys = self.matmul(F32, x, width, None);
        let matched = self.graph.match_streams(keys, streams, x);
        let taps = self.vector(3 * width);
        let convolved = self.graph.convolve(matched, taps, 2);
        self.graph.add(streams, convolved)
    }

    fn short_rope(&mut self, lag: usize) -> RopeId {
        let frequencies = (0..8).map(|pair| 1.0 / (1 + pair * pair) as f32).collect();
        self.graph.rope(Rope { pairing: self.probe.pairing, frequencies, magnitude: 1.0, lag, query_gain: None })
    }

    /// An indexer chooses groups of positions, which each have a key and a value.
    fn indexed_attention(&mut self, x: Value, size: usize) -> Value {
        let (queries, kv) = (self.probe.query_heads, self.probe.kv_heads);
        let [query, keys, values, index_queries, index_keys, weights] =
            [queries * size, kv * size, kv * size, 8 * INDEX_SIZE, INDEX_SIZE, 8]
                .map(|rows| self.matmul(F32, x, rows, None));
        let norm = self.norm(INDEX_SIZE);
        let index_keys = self.graph.norm_as(index_keys, norm, NormForm { groups: 1, centers: true });
        let index_keys = self.graph.pool(index_keys, None, GROUP, false);
        let index_cache = self.graph.cache_lines(index_keys, None, GROUP);
        let selection = self.graph.index(index_queries, Some(weights), index_cache, CHOSEN);

        let rope = self.short_rope(0);
        let query = self.normed_apart(query, queries, size);
        let [query, keys] = [query, keys].map(|heads| self.graph.rotate(heads, rope, size, 0));
        let cache = self.graph.cache_lines(keys, Some(values), 1);
        let heads = SparseHeads { queries, kv, size, scale: (size as f32).sqrt().recip(), sinks: None };
        let attended = self.graph.attend_sparse(query, heads, None, Some(cache), Some(selection));
        self.matmul(F32, attended, self.probe.width, None)
    }

    /// A sliding window, and a line for each group of positions.
    fn compressed_attention(&mut self, x: Value, size: usize) -> Value {
        let queries = self.probe.query_heads;
        let x = self.normed(x);
        let [query, recent, values, gates] =
            [queries * size, size, 2 * size, 2 * size].map(|rows| self.matmul(F32, x, rows, None));
        let biases = self.vector(3 * 2 * size);
        let pooled = self.graph.pool(values, Some((gates, biases)), 3, true);
        let rope = self.short_rope(2);
        let pooled = self.graph.rotate(pooled, rope, size, size - 16);
        let cache = self.graph.cache_lines(pooled, None, 3);
        let sinks = Some(self.vector(queries));
        let heads = SparseHeads { queries, kv: 1, size, scale: (size as f32).sqrt().recip(), sinks };
        let attended = self.graph.attend_sparse(query, heads, Some((recent, 70)), Some(cache), None);
        self.matmul(F32, attended, self.probe.width, None)
    }
}
