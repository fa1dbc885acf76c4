//! Finds a graph's *blocks*, each of which takes the residual stream one step on: an attention, or a feed-forward
//! network with all its experts.
//!
//! Only the flow of values counts, so a stream may be a plain sum or several that hyper-connections mix, as long as it
//! is one value.

use std::ops::Range;

use crate::{Graph, Op, Value};

impl Graph {
    /// The operations of each block, in order. The value before a block is the stream, and its last has that shape.
    /// Of earlier values a block reads only the stream, columns of the graph's input, and indexers' choices.
    pub(crate) fn blocks(&self) -> Vec<Range<usize>> {
        let last = self.ops.iter().find_map(|op| if let Op::SelectRows { input } = *op { Some(input) } else { None });
        let stream: Vec<Value> = std::iter::successors(last, |&value| self.stream_before(value)).collect();
        let steps = stream.windows(2).rev().filter(|pair| self.shape(pair[0]) == self.shape(pair[1]));
        steps.map(|pair| pair[1].0 + 1..pair[0].0 + 1).collect()
    }

    /// The latest value from which the operations up to `end` make it.
    fn stream_before(&self, end: Value) -> Option<Value> {
        let mut start = self.ops[end.0].inputs().iter().map(|input| input.0).min()?;
        let mut index = end.0;
        while index > start {
            let inputs = self.ops[index].inputs().into_iter().filter(|&input| !self.is_beside_the_stream(input));
            start = inputs.fold(start, |start, input| start.min(input.0));
            index -= 1;
        }
        Some(Value(start))
    }

    fn is_beside_the_stream(&self, value: Value) -> bool {
        match self.ops[value.0] {
            Op::Slice { input, .. } => self.is_beside_the_stream(input),
            op => matches!(op, Op::Input | Op::Index(_)),
        }
    }
}
