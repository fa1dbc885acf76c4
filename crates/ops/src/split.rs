//! Divides a graph among several cards, by its layers' feed-forward networks with their experts.
//!
//! Those networks have most of a model's weights, and keep nothing between tokens. So the first card keeps all attention
//! and all KV, and only rows of the residual stream cross between cards. No operation is cut, and so no sum.

use std::collections::HashMap;
use std::ops::Range;

use crate::layout::BLOCK;
use crate::{Activation, Embedding, Graph, Matrix, Op, Rows, Shape, Value};

/// A network with less than one part in this many of the largest one's weights is not worth a trip to another card.
const LEAST_SHARE: usize = 16;

/// The operations from one value of the residual stream to the next, of which later ones read only the last.
#[derive(Clone, Debug)]
pub struct FeedForward {
    ops: Range<usize>,
    pub weight_bytes: usize,
}

pub struct SplitGraph {
    /// Its peers are the other graphs, by their indexes.
    pub first: Graph,
    /// Each has the first as its only peer. They read no input, and give no logits.
    pub others: Vec<Graph>,
}

impl Graph {
    /// The networks that another card can take, in order.
    pub fn feed_forwards(&self) -> Vec<FeedForward> {
        let mut last_readers = vec![0; self.ops.len()];
        for (index, op) in self.ops.iter().enumerate() {
            op.inputs().into_iter().for_each(|input| last_readers[input.0] = index);
        }
        self.exports.iter().for_each(|value| last_readers[value.0] = self.ops.len());
        let is_closed = |ops: &Range<usize>| (ops.start..ops.end - 1).all(|inner| last_readers[inner] < ops.end);
        let network = |ops: Range<usize>| {
            let weight_bytes = self.matrices_of(ops.clone()).map(Matrix::stack_bytes).sum();
            FeedForward { ops, weight_bytes }
        };
        let blocks = self.blocks().into_iter().filter(|ops| is_closed(ops) && self.is_feed_forward(ops.clone()));
        let mut networks: Vec<FeedForward> = blocks.map(network).collect();
        let largest = networks.iter().map(|network| network.weight_bytes).max().unwrap_or(0);
        networks.retain(|network| network.weight_bytes >= largest / LEAST_SHARE);
        networks
    }

    fn is_feed_forward(&self, ops: Range<usize>) -> bool {
        let is_activation = |op: &Op| matches!(op, Op::Glu { activation, .. } if *activation != Activation::Identity);
        let is_movable = |index: usize| {
            let op = &self.ops[index];
            let takes_tokens = |input: Value| ops.contains(&input.0) || self.shape(input).rows == Rows::Tokens;
            !op.knows_positions() && !matches!(op, Op::SelectRows { .. }) && op.inputs().into_iter().all(takes_tokens)
        };
        self.ops[ops.clone()].iter().any(is_activation) && ops.clone().all(is_movable)
    }

    fn matrices_of(&self, ops: Range<usize>) -> impl Iterator<Item = &Matrix> {
        let matrix = |op: &Op| if let Op::MatMul { matrix, .. } = op { Some(&self.matrices[matrix.0]) } else { None };
        self.ops[ops].iter().filter_map(matrix)
    }

    /// Gives each other card its networks, which must be this graph's, with none given twice.
    pub fn split(&self, cards: &[&[FeedForward]]) -> SplitGraph {
        let mut first = Part::new(self, self.clone());
        first.values.insert(Self::INPUT, Self::INPUT);
        let unread = Embedding::new(String::new(), BLOCK, 1);
        let empty = Self { vectors: self.vectors.clone(), ..Self::new(unread, None, self.context) };
        let mut others: Vec<Part> = cards.iter().map(|_| Part::new(self, empty.clone())).collect();
        let networks =
            cards.iter().enumerate().flat_map(|(peer, own)| own.iter().map(move |it| (it.ops.start, (peer, it))));
        let by_start: HashMap<usize, (usize, &FeedForward)> = networks.collect();

        let mut next = 1;
        while next < self.ops.len() {
            let Some(&(peer, network)) = by_start.get(&next) else {
                first.copy(next);
                next += 1;
                continue;
            };
            let other = &mut others[peer];
            for input in self.ops[network.ops.clone()].iter().flat_map(Op::inputs) {
                if input.0 < network.ops.start && !other.values.contains_key(&input) {
                    first.send(input, peer);
                    other.receive(input, 0);
                }
            }
            network.ops.clone().for_each(|index| other.copy(index));
            let result = Value(network.ops.end - 1);
            other.send(result, 0);
            first.receive(result, peer);
            next = network.ops.end;
        }
        let finish = |Part { mut graph, .. }| {
            graph.select_rows(Self::INPUT);
            graph.with_kv_types(Default::default())
        };
        let exports = self.exports.iter().map(|value| first.values[value]).collect();
        SplitGraph { first: first.graph.exporting(exports), others: others.into_iter().map(finish).collect() }
    }
}

/// One card's graph, while it is being built.
struct Part<'a> {
    whole: &'a Graph,
    graph: Graph,
    /// The whole graph's values that this one has, with what they are here.
    values: HashMap<Value, Value>,
}

impl<'a> Part<'a> {
    /// It starts with all of `graph` but its operations and matrices.
    fn new(whole: &'a Graph, mut graph: Graph) -> Self {
        graph.ops.truncate(1);
        graph.values.truncate(1);
        graph.matrices.clear();
        Self { whole, graph, values: HashMap::new() }
    }

    fn copy(&mut self, index: usize) {
        let copy = self.graph.copy_op(self.whole, Value(index), |value| self.values[&value]);
        self.values.insert(Value(index), copy);
    }

    fn send(&mut self, value: Value, peer: usize) {
        self.graph.push(Op::Send { input: self.values[&value], peer }, Rows::Tokens, 0);
    }

    fn receive(&mut self, value: Value, peer: usize) {
        let Shape { rows, width } = self.whole.shape(value);
        self.values.insert(value, self.graph.push(Op::Receive { peer }, rows, width));
    }
}

#[cfg(test)]
mod tests {
    use outcore_formats::BlockType;

    use super::*;
    use crate::probe::Probe;

    /// The widths of what a graph sends to a peer and receives from it, in order. Those that it sends are negative.
    fn traffic(graph: &Graph, with: usize) -> Vec<isize> {
        let width = |(index, op): (usize, &Op)| match *op {
            Op::Send { input, peer } if peer == with => Some(-(graph.shape(input).width as isize)),
            Op::Receive { peer } if peer == with => Some(graph.shape(Value(index)).width as isize),
            _ => None,
        };
        graph.ops.iter().enumerate().filter_map(width).collect()
    }

    #[test]
    fn every_matrix_is_on_one_card_and_each_send_meets_a_receive() {
        for experts in [None, Some((4, 2))] {
            let whole = Probe { kinds: vec![BlockType::Q8_0; 5], experts, exports: true, ..Probe::default() }.graph();
            let networks = whole.feed_forwards();
            assert_eq!(networks.len(), whole.attentions().count());
            let SplitGraph { first, others } = whole.split(&[&networks[1..2], &networks[3..]]);
            let bytes = Graph::weight_bytes;
            assert_eq!(bytes(&first) + others.iter().map(bytes).sum::<usize>(), bytes(&whole));
            assert_eq!(bytes(&others[0]), networks[1].weight_bytes);
            assert_eq!(first.attentions().count(), whole.attentions().count());
            // The probe exports its input, and then the result of each layer's attention and of its network.
            let is_received = |export: usize| matches!(first.ops[first.exports[export].0], Op::Receive { .. });
            assert_eq!(Vec::from_iter((0..whole.exports.len()).filter(|&export| is_received(export))), [4, 8, 10]);
            for (peer, other) in others.iter().enumerate() {
                let mirrored: Vec<isize> = traffic(other, 0).into_iter().map(|width| -width).collect();
                assert!(!mirrored.is_empty() && traffic(&first, peer) == mirrored);
            }
        }
    }
}
