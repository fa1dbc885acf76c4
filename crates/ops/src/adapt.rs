//! Low-rank adapters, as ordinary matrices beside the model's own.
//!
//! All adapters of a matrix share one pair, and each has some of the *columns* between the two. A token's input has
//! ones in its adapter's columns and zeros in the rest. F32 matrices sum in order, so those zeros change no bit.

use std::ops::Range;

use crate::layout::{BLOCK, GROUP};
use crate::{Activation, Graph, Matrix, Op, Rows, Shape, Value};

/// The columns of adapters with these ranks. Each is summed in the same blocks and groups as it would be alone.
pub fn adapter_columns(ranks: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end: usize = 0;
    let place = |rank: usize| {
        let start = end.next_multiple_of(rank.next_power_of_two().min(GROUP));
        end = start + rank;
        start..end
    };
    ranks.map(place).collect()
}

impl Graph {
    /// The same model with adapters in `width` columns. `pair` gives the two F32 matrices for a dense one, if it has
    /// any.
    pub fn adapted(&self, width: usize, mut pair: impl FnMut(&Matrix) -> Option<[Matrix; 2]>) -> Self {
        assert!(width.is_multiple_of(BLOCK));
        let own = self.input_width();
        let mut graph = Self { ops: vec![Op::Input], matrices: Vec::new(), ..self.clone() };
        graph.values = vec![Shape { rows: Rows::Tokens, width: own + width }];
        let mut values = vec![graph.slice(Self::INPUT, 0..own)];
        let mask = graph.slice(Self::INPUT, own..own + width);
        for ops in self.ops[1..].chunk_by(Op::runs_beside) {
            let mut pairs = Vec::new();
            for op in ops {
                let index = values.len();
                values.push(graph.copy_op(self, Value(index), |value| values[value.0]));
                if let Op::MatMul { input, matrix, routing: None } = *op {
                    let matrices = pair(&self.matrices[matrix.0]).map(|pair| pair.map(|matrix| graph.matrix(matrix)));
                    pairs.extend(matrices.map(|matrices| (index, values[input.0], matrices)));
                }
            }
            // Each round is for all matrices of the group, so that they run side by side.
            let mut deltas: Vec<Value> = pairs.iter().map(|&(_, x, [down, _])| graph.matmul(x, down, None)).collect();
            for (delta, &(_, input, [_, up])) in deltas.iter_mut().zip(&pairs) {
                let mask = if graph.shape(input).rows == Rows::Outputs { graph.select_rows(mask) } else { mask };
                let masked = graph.glu(mask, *delta, Activation::Identity);
                *delta = graph.matmul(masked, up, None);
            }
            for (delta, (value, ..)) in deltas.into_iter().zip(pairs) {
                values[value] = graph.add(values[value], delta);
            }
        }
        graph.exporting(self.exports.iter().map(|value| values[value.0]).collect())
    }
}
