//! A graph's matrices in the groups that move together: those that share an input, and those of an expert.

use std::ops::Range;

use outcore_formats::BlockType;

use crate::{Graph, Matrix, MatrixId, Op, Place, RoutingInputs, Rows, Value, VectorId};

/// Dense matrices that take one input, one after another. A back end runs them side by side.
#[derive(Clone, Debug)]
pub struct MatMulGroup {
    pub input: Value,
    pub matrices: Vec<MatrixId>,
}

/// The experts that one routing chooses from. An expert is one extent, which holds its part of each matrix.
#[derive(Clone, Debug)]
pub struct ExpertLayer {
    pub routing: Value,
    /// What the experts take, a row for each token, and what they give, a row for each slot.
    pub input: Value,
    pub output: Value,
    /// Experts are numbered through all layers.
    pub experts: Range<usize>,
    /// How many experts a token uses.
    pub used: usize,
    /// The matrices, each with its offset in an expert.
    pub matrices: Vec<(MatrixId, usize)>,
    /// The bytes of one expert: whole granules.
    pub bytes: usize,
    /// Layers whose experts have one size can trade slots, and share a class. Classes count from 0.
    pub class: usize,
}

impl ExpertLayer {
    /// Where a matrix starts in an expert, if it is one of this layer's.
    pub fn offset(&self, matrix: MatrixId) -> Option<usize> {
        self.matrices.iter().find(|(own, _)| *own == matrix).map(|&(_, offset)| offset)
    }
}

/// The matrix that gives a routing its logits, and its input. Applied to an earlier layer's input, it guesses the choices.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub input: Value,
    pub matrix: MatrixId,
}

impl Router {
    /// The most tokens of a step whose choices are guessed.
    pub const GUESSED_TOKENS: usize = 16;

    /// The matrix as the host keeps it for guesses.
    pub fn copy(self, graph: &Graph) -> Matrix {
        Matrix { kind: BlockType::Q8_0, packing: None, ..graph.matrices[self.matrix.0].clone() }
    }

    /// The bytes of that copy, with the routing's two biases.
    pub fn copy_bytes(self, graph: &Graph) -> usize {
        let copy = self.copy(graph);
        copy.bytes() + 2 * copy.rows * size_of::<f32>()
    }
}

impl Graph {
    /// The router of the routing that writes this value, if one matrix alone decides it.
    pub fn router(&self, routing: Value) -> Option<Router> {
        let Op::Route { logits, inputs: RoutingInputs { given: None, .. }, .. } = self.ops[routing.0] else {
            return None;
        };
        let Op::MatMul { input, matrix, routing: None } = self.ops[logits.0] else { return None };
        Some(Router { input, matrix })
    }

    /// The bytes of all matrices but [`Self::tables`].
    pub fn weight_bytes(&self) -> usize {
        let of_tables: usize = self.tables().into_iter().map(|table| self.matrices[table.0].bytes()).sum();
        self.matrices.iter().map(|matrix| matrix.stack_bytes()).sum::<usize>() - of_tables
    }

    pub fn matmul_groups(&self) -> Vec<MatMulGroup> {
        let mut matmul_groups = Vec::<MatMulGroup>::new();
        let mut joins = false;
        for op in &self.ops {
            let Op::MatMul { input, matrix, routing: None } = *op else {
                joins = false;
                continue;
            };
            match matmul_groups.last_mut().filter(|last| joins && last.input == input) {
                Some(last) => last.matrices.push(matrix),
                None => matmul_groups.push(MatMulGroup { input, matrices: vec![matrix] }),
            }
            joins = true;
        }
        matmul_groups
    }

    pub fn expert_layers(&self) -> Vec<ExpertLayer> {
        let mut layers: Vec<ExpertLayer> = Vec::new();
        for (index, op) in self.ops.iter().enumerate() {
            match (*op, layers.last_mut()) {
                (Op::Route { logits, used, .. }, last) => {
                    let first = last.map_or(0, |last| last.experts.end);
                    let routing = Value(index);
                    let experts = first..first + self.shape(logits).width;
                    let matrices = Vec::new();
                    let input = routing;
                    let output = routing;
                    layers.push(ExpertLayer { routing, input, output, experts, used, matrices, bytes: 0, class: 0 });
                }
                (Op::MatMul { input, matrix, routing: Some(routing) }, Some(layer)) => {
                    assert!(routing == layer.routing, "a layer's experts run before the next routing");
                    if self.shape(input).rows == Rows::Tokens {
                        layer.input = input;
                    }
                    layer.output = Value(index);
                    layer.matrices.push((matrix, layer.bytes));
                    layer.bytes += self.matrices[matrix.0].bytes().next_multiple_of(Place::GRANULE);
                }
                _ => {}
            }
        }
        let mut sizes = Vec::new();
        for layer in &mut layers {
            if !sizes.contains(&layer.bytes) {
                sizes.push(layer.bytes);
            }
            layer.class = sizes.iter().take_while(|&&bytes| bytes != layer.bytes).count();
        }
        layers
    }

    /// The operations that turn a layer's input into its output, each with its result.
    pub fn expert_ops(&self, layer: &ExpertLayer) -> impl Iterator<Item = (Value, Op)> {
        let values = (layer.routing.0 + 1..=layer.output.0).map(Value);
        values.filter(|&value| matches!(self.shape(value).rows, Rows::Slots(_))).map(|value| (value, self.ops[value.0]))
    }

    /// The vectors that those operations read.
    pub fn expert_biases(&self) -> Vec<VectorId> {
        let bias = |(_, op)| if let Op::Bias { bias, .. } = op { Some(bias) } else { None };
        self.expert_layers().iter().flat_map(|layer| self.expert_ops(layer)).filter_map(bias).collect()
    }
}
