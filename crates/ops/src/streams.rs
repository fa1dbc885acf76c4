//! Hyper-connections: several residual streams, side by side in one row, in place of one.
//!
//! A block reads a mix of the streams, and its result is spread over them. [`crate::scalar::streams`] defines both.

use crate::layout::BLOCK;
use crate::{Graph, Op, Shape, Value, VectorId};

/// What each stream is multiplied by, before the streams are summed.
#[derive(Clone, Copy, Debug)]
pub enum MixWeights {
    One,
    /// The sigmoid of a logit for each value of each stream.
    Gates(Value),
    /// The first weights of a [`StreamOp::Weigh`].
    Weighed(Value),
}

/// How a block's result enters the streams.
#[derive(Clone, Copy, Debug)]
pub enum SpreadWeights {
    /// Each stream adds it, times twice the sigmoid of that stream's logit.
    Gates(Value),
    /// By the rest of a [`StreamOp::Weigh`], which also mixes the streams with each other.
    Weighed(Value),
}

/// Turns a token's logits into its weights: one for each stream's part in a block's input; then perhaps one for each
/// stream's share of the result, and a matrix that Sinkhorn's iteration has made doubly stochastic.
#[derive(Clone, Copy, Debug)]
pub struct Weighing {
    pub logits: Value,
    /// One for each of those parts.
    pub scales: VectorId,
    /// One for each logit.
    pub biases: VectorId,
    pub iterations: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum StreamOp {
    /// Starts each stream as a copy of the input.
    Repeat {
        input: Value,
    },
    Mix {
        streams: Value,
        weights: MixWeights,
    },
    Spread {
        streams: Value,
        delta: Value,
        weights: SpreadWeights,
    },
    Weigh(Weighing),
    /// For each stream, `value` times a gate that grows with the dot product of that stream's key and query.
    Match {
        keys: Value,
        queries: Value,
        value: Value,
    },
}

impl StreamOp {
    pub const MAX_STREAMS: usize = 8;

    /// The logits of a [`Weighing`] that has all its parts.
    pub const fn weight_count(streams: usize) -> usize {
        (2 + streams) * streams
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Repeat { input } | Self::Weigh(Weighing { logits: input, .. }) => vec![input],
            Self::Mix { streams, weights: MixWeights::One } => vec![streams],
            Self::Mix { streams, weights: MixWeights::Gates(weights) | MixWeights::Weighed(weights) } => {
                vec![streams, weights]
            }
            Self::Spread { streams, delta, weights: SpreadWeights::Gates(by) | SpreadWeights::Weighed(by) } => {
                vec![streams, delta, by]
            }
            Self::Match { keys, queries, value } => vec![keys, queries, value],
        }
    }
}

impl Graph {
    pub fn repeat(&mut self, input: Value, count: usize) -> Value {
        let Shape { rows, width } = self.shape(input);
        assert!(width.is_multiple_of(BLOCK) && (2..=StreamOp::MAX_STREAMS).contains(&count));
        self.push(Op::Streams { op: StreamOp::Repeat { input }, count }, rows, count * width)
    }

    pub fn mix_streams(&mut self, streams: Value, count: usize, weights: MixWeights) -> Value {
        let Shape { rows, width } = self.shape(streams);
        assert!(match weights {
            MixWeights::One => true,
            MixWeights::Gates(gates) => self.shape(gates).width == width,
            MixWeights::Weighed(weights) => self.shape(weights).width >= count,
        });
        self.push(Op::Streams { op: StreamOp::Mix { streams, weights }, count }, rows, width / count)
    }

    pub fn spread(&mut self, streams: Value, delta: Value, weights: SpreadWeights) -> Value {
        let Shape { rows, width } = self.shape(streams);
        let count = width / self.shape(delta).width;
        assert!(match weights {
            SpreadWeights::Gates(gates) => self.shape(gates).width == count,
            SpreadWeights::Weighed(weights) => self.shape(weights).width == StreamOp::weight_count(count),
        });
        self.push(Op::Streams { op: StreamOp::Spread { streams, delta, weights }, count }, rows, width)
    }

    pub fn weigh_streams(&mut self, weighing: Weighing, count: usize) -> Value {
        let Shape { rows, width } = self.shape(weighing.logits);
        let lengths = [weighing.scales, weighing.biases].map(|vector| self.vectors[vector.0].length);
        assert!(lengths == [1, count] || lengths == [3, StreamOp::weight_count(count)]);
        assert!(width == lengths[1] && weighing.iterations > 0);
        self.push(Op::Streams { op: StreamOp::Weigh(weighing), count }, rows, width)
    }

    pub fn match_streams(&mut self, keys: Value, queries: Value, value: Value) -> Value {
        let shape = self.shape(keys);
        let count = shape.width / self.shape(value).width;
        assert_eq!(shape, self.shape(queries));
        self.push(Op::Streams { op: StreamOp::Match { keys, queries, value }, count }, shape.rows, shape.width)
    }
}
