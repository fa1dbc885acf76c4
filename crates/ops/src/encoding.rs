//! A graph as bytes, for the keys of cached pages.
//!
//! Each pattern here names every field, so a setting that is added does not compile until it is encoded.

use crate::recurrence::{Convolved, Decay, DeltaRule, Recurrence, RecurrentHeads, Rule};
use crate::{
    Attention, Convolution, Embedding, ExpertGroups, Graph, Heads, History, Indexer, LineCache, Matrix, MixWeights,
    NgramHash, Norm, NormForm, Op, PoolGates, Pooling, Rescoring, Rope, RoutingInputs, RoutingRule, Rows, Shape,
    Shortlist, SparseAttention, SparseHeads, SpreadWeights, State, StreamOp, Value, Vector, Weighing,
};

/// A hash of this crate's code, which defines the bits of every portable result and the bytes of every page.
pub const DEFINITIONS_HASH: &str = env!("DEFINITIONS_HASH");

/// Writes values so that no two lists of the same kinds of values give the same bytes.
#[derive(Default)]
pub struct Encoder(Vec<u8>);

impl Encoder {
    pub fn finish(self) -> Vec<u8> {
        self.0
    }

    pub fn word(&mut self, word: u64) -> &mut Self {
        self.0.extend(word.to_le_bytes());
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.counts(&[text.len()]).0.extend(text.as_bytes());
        self
    }

    pub fn list<T>(&mut self, items: &[T], each: impl for<'a> Fn(&'a mut Self, &T) -> &'a mut Self) -> &mut Self {
        items.iter().fold(self.counts(&[items.len()]), each)
    }

    fn counts(&mut self, counts: &[usize]) -> &mut Self {
        counts.iter().fold(self, |encoder, &count| encoder.word(count as u64))
    }

    fn floats(&mut self, floats: &[f32]) -> &mut Self {
        self.list(floats, |encoder, float| encoder.word(float.to_bits().into()))
    }

    fn optional(&mut self, count: Option<usize>) -> &mut Self {
        self.list(count.as_slice(), |encoder, &count| encoder.counts(&[count]))
    }

    /// All of a graph that its results and its pages depend on.
    pub fn graph(&mut self, graph: &Graph) -> &mut Self {
        // What a step exports or draws, and how long a sequence may be, change no value.
        let Graph {
            embedding,
            side_embeddings,
            ropes,
            ops,
            values,
            matrices,
            vectors,
            page_bytes,
            state,
            masked_layers,
            exports: _,
            embedding_table: _,
            context: _,
        } = graph;
        let State { heads, head_bytes, heads_a_page, history_pages, rings, window } = *state;
        self.embedding(embedding).list(side_embeddings, Self::embedding);
        self.list(ropes, Self::rope).list(ops, Self::op).list(values, Self::shape);
        self.list(matrices, Self::matrix).list(vectors, Self::vector);
        self.counts(&[masked_layers.full.into(), masked_layers.sliding.into()]);
        self.counts(&[*page_bytes, heads, head_bytes, heads_a_page, history_pages, rings, window])
    }

    fn embedding(&mut self, Embedding { name, width, vocabulary, scale, ngrams }: &Embedding) -> &mut Self {
        self.text(name).counts(&[*width, *vocabulary]).floats(&[*scale]).list(ngrams.as_slice(), Self::ngrams)
    }

    fn ngrams(&mut self, NgramHash { multipliers, heads, separator }: &NgramHash) -> &mut Self {
        self.list(multipliers, |encoder, &multiplier| encoder.word(multiplier)).word((*separator).into());
        self.list(heads, |encoder, rows| encoder.counts(&[rows.start, rows.end]))
    }

    fn rope(&mut self, Rope { pairing, frequencies, magnitude, lag, query_gain }: &Rope) -> &mut Self {
        self.list(query_gain.as_slice(), |encoder, gain| encoder.counts(&[gain.period]).floats(&[gain.strength]));
        self.counts(&[*pairing as usize, *lag]).floats(frequencies).floats(&[*magnitude])
    }

    fn shape(&mut self, &Shape { rows, width }: &Shape) -> &mut Self {
        match rows {
            Rows::Tokens => self.text("tokens"),
            Rows::Slots(used) => self.text("slots").counts(&[used]),
            Rows::Outputs => self.text("outputs"),
        }
        .counts(&[width])
    }

    /// Packing loses no bit, so a packed matrix is encoded as the raw one.
    fn matrix(&mut self, matrix: &Matrix) -> &mut Self {
        let Matrix { name, parts, kind, columns, rows, stack, groups, packing: _ } = matrix;
        self.text(name).counts(&[*kind as usize, *columns, *rows, *stack, *groups]);
        self.list(parts, |encoder, (period, part)| encoder.counts(&[*period, part.start, part.end]))
    }

    fn vector(&mut self, Vector { name, start, length }: &Vector) -> &mut Self {
        self.list(name.as_slice(), |encoder, name| encoder.text(name)).counts(&[*start, *length])
    }

    fn norm(&mut self, &Norm { weight, epsilon, gain }: &Norm) -> &mut Self {
        self.counts(&[weight.0]).floats(&[epsilon, gain])
    }

    fn attention(&mut self, layer: Attention) -> &mut Self {
        let Attention { query, rotary_query, appended, owner, heads, ring, offset, types } = layer;
        let Heads { queries, kv, size, latent, norms, rope, scale, window, sinks } = heads;
        self.counts(&[query.0, owner.0, offset, queries, kv, size, rope.0]).floats(&[scale]);
        self.list(appended.as_slice(), |encoder, [keys, values]| encoder.counts(&[keys.0, values.0]));
        self.list(&norms, |encoder, norm| encoder.list(norm.as_slice(), Self::norm));
        self.optional(ring).optional(window).optional(sinks.map(|sinks| sinks.0));
        self.optional(latent).optional(rotary_query.map(|query| query.0));
        self.counts(&types.map(|kind| kind as usize))
    }

    fn recurrence(&mut self, net: Recurrence) -> &mut Self {
        let Recurrence { heads, lines, decay, decay_bias, decay_rate, rule, first_head } = net;
        let RecurrentHeads { keys, values, key_size, value_size, order } = heads;
        self.counts(&[keys, values, key_size, value_size, order as usize]);
        self.list(&lines, |encoder, &Convolved { input, taps, start }| encoder.counts(&[input.0, taps.0, start]));
        self.counts(&[decay.0, decay_bias.0, decay_rate.0, first_head]);
        match rule {
            Rule::Delta(DeltaRule { decay, step, norm, gate, activation }) => {
                match decay {
                    Decay::PerHead => self.text("delta net"),
                    Decay::PerChannel { bound } => self.text("kda").floats(bound.as_slice()),
                };
                self.counts(&[step.0, gate.0, activation.id()]).norm(&norm)
            }
            Rule::Mamba { conv_bias, skip } => self.text("mamba").counts(&[skip.0]).optional(conv_bias.map(|it| it.0)),
        }
    }

    fn routing_rule(&mut self, RoutingRule { scoring, groups, normalized, scale }: RoutingRule) -> &mut Self {
        self.counts(&[scoring as usize, normalized.into()]).floats(&[scale]);
        self.list(groups.as_slice(), |encoder, &ExpertGroups { count, used, sums_two }| {
            encoder.counts(&[count, used, sums_two.into()])
        })
    }

    fn optional_value(&mut self, value: Option<Value>) -> &mut Self {
        self.optional(value.map(|value| value.0))
    }

    fn history(&mut self, history: &History) -> &mut Self {
        let History { input, slots, row_bytes, first_page, first_row, rows_a_page } = *history;
        self.counts(&[input.0, slots, row_bytes, first_page, first_row, rows_a_page])
    }

    fn sparse_attention(&mut self, layer: SparseAttention) -> &mut Self {
        let SparseAttention { query, heads, window, cache, selection } = layer;
        let SparseHeads { queries, kv, size, scale, sinks } = heads;
        self.counts(&[query.0, queries, kv, size]).floats(&[scale]).optional(sinks.map(|sinks| sinks.0));
        self.list(window.as_slice(), Self::history).optional_value(cache).optional_value(selection)
    }

    fn stream_op(&mut self, op: StreamOp) -> &mut Self {
        match op {
            StreamOp::Repeat { input } => self.text("repeat").counts(&[input.0]),
            StreamOp::Mix { streams, weights } => match weights {
                MixWeights::One => self.text("sum"),
                MixWeights::Gates(gates) => self.text("mix by gates").counts(&[gates.0]),
                MixWeights::Weighed(weights) => self.text("mix").counts(&[weights.0]),
            }
            .counts(&[streams.0]),
            StreamOp::Spread { streams, delta, weights } => match weights {
                SpreadWeights::Gates(gates) => self.text("spread by gates").counts(&[gates.0]),
                SpreadWeights::Weighed(weights) => self.text("spread").counts(&[weights.0]),
            }
            .counts(&[streams.0, delta.0]),
            StreamOp::Weigh(Weighing { logits, scales, biases, iterations, epsilon }) => {
                self.text("weigh").counts(&[logits.0, scales.0, biases.0, iterations]).floats(&[epsilon])
            }
            StreamOp::Match { keys, queries, value } => self.text("match").counts(&[keys.0, queries.0, value.0]),
        }
    }

    fn op(&mut self, op: &Op) -> &mut Self {
        match *op {
            Op::Input => self.text("input"),
            Op::Slice { input, start } => self.text("slice").counts(&[input.0, start]),
            Op::Norm { input, norm, form: NormForm { groups, centers } } => {
                self.text("norm").counts(&[input.0, groups, centers.into()]).norm(&norm)
            }
            Op::Rotate { input, rope, size, start } => self.text("rotate").counts(&[input.0, rope.0, size, start]),
            Op::Streams { op, count } => self.text("streams").counts(&[count]).stream_op(op),
            Op::Convolve(Convolution { rows, weights, taps, dilation }) => {
                self.text("convolve").history(&rows).counts(&[weights.0, taps, dilation])
            }
            Op::Pool(Pooling { rows, gates, group, overlaps }) => {
                self.text("pool").history(&rows).counts(&[group, overlaps.into()]);
                self.list(gates.as_slice(), |encoder, PoolGates { rows, biases }| {
                    encoder.history(rows).counts(&[biases.0])
                })
            }
            Op::CacheLines(LineCache { keys, values, stride, line_bytes, offset }) => {
                self.text("cache").counts(&[keys.0, stride, line_bytes, offset]).optional_value(values)
            }
            Op::Index(Indexer { queries, weights, cache, heads, chosen }) => {
                self.text("index").counts(&[queries.0, cache.0, heads, chosen]).optional_value(weights)
            }
            Op::AttendSparse(layer) => self.text("sparse attention").sparse_attention(layer),
            Op::MatMul { input, matrix, routing } => {
                self.text("matmul").counts(&[input.0, matrix.0]).optional(routing.map(|routing| routing.0))
            }
            Op::Bias { input, bias, routing } => {
                self.text("bias").counts(&[input.0, bias.0]).optional(routing.map(|routing| routing.0))
            }
            Op::Attend(layer) => self.text("attention").attention(layer),
            Op::Recur(net) => self.text("recurrence").recurrence(net),
            Op::Glu { gate, up, activation } => {
                self.text("glu").counts(&[gate.0, up.0, activation.id()]).floats(activation.limit().as_slice())
            }
            Op::Route { logits, used, rule, inputs: RoutingInputs { bias, selection_bias, given } } => {
                self.text("route").counts(&[logits.0, used]).routing_rule(rule).optional(given.map(|given| given.0));
                self.optional(bias.map(|bias| bias.0)).optional(selection_bias.map(|bias| bias.0))
            }
            Op::MoeCombine { input, routing, scales } => {
                self.text("combine").counts(&[input.0, routing.0]).optional(scales.map(|scales| scales.0))
            }
            Op::Add { base, delta, scale, gain } => self.text("add").counts(&[base.0, delta.0]).floats(&[scale, gain]),
            Op::Cap { input, limit } => self.text("cap").counts(&[input.0]).floats(&[limit]),
            Op::SelectRows { input } => self.text("select").counts(&[input.0]),
            Op::PlaceRows { base, rows } => self.text("place").counts(&[base.0, rows.0]),
            Op::ConvolveOutputs { input, own_weights, weights } => {
                self.text("convolve outputs").counts(&[input.0, own_weights.0, weights.0])
            }
            Op::Concat { left, right } => self.text("concat").counts(&[left.0, right.0]),
            Op::Shortlist(Shortlist { logits, rescoring, tokens }) => {
                self.text("shortlist").counts(&[logits.0]).optional(tokens.map(|tokens| tokens.0));
                self.list(rescoring.as_slice(), |encoder, Rescoring { input, table, limit }| {
                    encoder.counts(&[input.0, table.0]).floats(limit.as_slice())
                })
            }
            Op::Send { input, peer } => self.text("send").counts(&[input.0, peer]),
            Op::Receive { peer } => self.text("receive").counts(&[peer]),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::probe::{Probe, RecurrentForm};
    use crate::{Activation, KvType, Pairing};

    fn encoded(graph: &Graph) -> Vec<u8> {
        let mut encoder = Encoder::default();
        encoder.graph(graph);
        encoder.finish()
    }

    #[test]
    fn each_setting_that_changes_results_changes_the_bytes() {
        let base = Probe::default();
        let probes = [
            base.clone(),
            Probe { pairing: Pairing::Adjacent, ..base.clone() },
            Probe { head_norms: !base.head_norms, ..base.clone() },
            Probe { activation: Activation::Gelu, ..base.clone() },
            Probe { kv_types: [KvType::F16, KvType::Q8_0], ..base.clone() },
            Probe { kv_types: [KvType::Q8_0, KvType::F16], ..base.clone() },
            Probe { window: Some((40, 32)), ..base.clone() },
            Probe { window: Some((41, 32)), ..base.clone() },
            Probe { experts: Some((4, 2)), ..base.clone() },
            Probe { experts: Some((4, 3)), ..base.clone() },
            Probe { experts: Some((4, 2)), routing: RoutingRule { scale: 2.0, ..base.routing }, ..base.clone() },
            Probe { activation: Activation::LimitedSilu(7.0), ..base.clone() },
            Probe { activation: Activation::LimitedSilu(10.0), ..base.clone() },
        ];
        let mut graphs = probes.map(|probe| probe.graph()).to_vec();
        let delta_net = RecurrentForm::delta_net(32);
        let recurrent = [
            delta_net,
            RecurrentForm { delta: Some((Decay::PerHead, Activation::Sigmoid)), ..delta_net },
            RecurrentForm { heads: RecurrentForm::mamba(32, 32).heads, ..delta_net },
            RecurrentForm::kda(32, None),
            RecurrentForm::kda(32, Some(-5.0)),
            RecurrentForm::kda(32, Some(-4.0)),
            RecurrentForm::mamba(32, 32),
        ];
        graphs.extend(recurrent.map(|form| Probe { recurrent: Some(form), ..base.clone() }.graph()));
        let mut stretched = base.graph();
        stretched.ropes[0].frequencies[1] = stretched.ropes[0].frequencies[1].next_up();
        graphs.push(stretched);
        assert_eq!(graphs.iter().map(encoded).collect::<HashSet<_>>().len(), graphs.len());
    }

    #[test]
    fn packing_and_exports_change_nothing() {
        let packed = Probe { packed: true, exports: true, ..Probe::default() }.graph();
        assert!(packed.matrices.iter().any(|matrix| matrix.packing.is_some()));
        assert_eq!(encoded(&packed), encoded(&Probe::default().graph()));
    }
}
