//! The dispatches of a stage of matrices: one for each run of rows, or for each matrix of experts.

use outcore_ops::layout::{BLOCK, STRIP};
use outcore_ops::{Matrix, MatrixId, Path, Value};

use super::matrix::Tiled;
use super::{Arguments, Dispatch, Setting, Shader, Step, Wave};
use crate::program::{EXPANDING_ROWS, Form, tile_room};
use crate::stages::{Product, RowPass};

impl Step<'_> {
    /// `pass` makes the input, and must have passed [`Self::can_inline`].
    pub(super) fn project(&self, product: &Product, pass: Option<RowPass>) -> Wave {
        let (mut name, mut dispatches) = (format!("project {} to", self.graph.shape(product.input).width), Vec::new());
        for &(id, result) in &product.targets {
            name += &format!(" {} {}", self.graph.matrices[id.0].rows, self.graph.matrices[id.0].kind);
            match product.routing {
                Some(routing) => dispatches.push(self.routed(id, [product.input, result], routing, pass.is_some())),
                None => dispatches.extend(self.dense(id, [product.input, result], pass.is_some())),
            }
        }
        for (index, (dispatch, pass)) in dispatches.iter_mut().zip(pass.into_iter().cycle()).enumerate() {
            let threads = dispatch.kernel.settings[&Setting::Threads] as usize;
            let items = self.graph.shape(product.input).width.div_ceil(4 * threads);
            let (pass_name, kernel, words) = self.with_pass(dispatch.kernel.clone(), pass, items, index == 0);
            (dispatch.kernel, dispatch.arguments) = (kernel, dispatch.arguments.clone().then(words));
            if index == 0 {
                name = format!("{pass_name}, {name}");
            }
        }
        Wave { name: name + product.routing.map_or("", |_| " by expert"), dispatches, then: Vec::new() }
    }

    /// The wave that unpacks a stage's matrices first, if there is one.
    pub(super) fn expand(&self, product: &Product) -> Option<Wave> {
        let mut dispatches = Vec::new();
        for &(id, result) in &product.targets {
            let (Some(target), matrix) = (self.expanded(result), &self.graph.matrices[id.0]) else { continue };
            let (kernel, raw) = (self.matrix_kernel(Shader::Expand, 256, matrix, STRIP, 1).kernel, unpacked(matrix));
            dispatches.extend(self.placement.matrices[id.0].iter().map(|run| {
                let addresses =
                    [(self.address)(run.place), 0, target + (run.strips.start * raw.strip_bytes()) as u64, 0];
                let groups = [(matrix.columns / BLOCK * STRIP).div_ceil(256), run.strips.len(), 1];
                Dispatch {
                    kernel: kernel.clone(),
                    groups,
                    arguments: Arguments::new(&[0; 3], &[], &addresses),
                    work: 0,
                }
            }));
        }
        (!dispatches.is_empty()).then(|| Wave { name: "unpack".into(), dispatches, then: Vec::new() })
    }

    /// Where the matrix that makes `result` is unpacked to in this step.
    fn expanded(&self, result: Value) -> Option<u64> {
        Some(self.buffer(result, Form::Weights)).filter(|&address| address != 0 && self.count(result) >= EXPANDING_ROWS)
    }

    fn dense(&self, id: MatrixId, [input, result]: [Value; 2], with_pass: bool) -> Vec<Dispatch> {
        let (stored, count) = (&self.graph.matrices[id.0], self.count(result));
        let own = self.placement.matrices[id.0].iter().filter(|run| !(self.helped && run.path == Path::Cpu));
        let (matrix, runs) = match self.expanded(result) {
            Some(address) => (&unpacked(stored), vec![(0..stored.strips(), address)]),
            // The last runs are in RAM. They start first, and the rest are read while they cross the link.
            None => (stored, own.rev().map(|run| (run.strips.clone(), (self.address)(run.place))).collect()),
        };
        let far = self.placement.matrices[id.0].iter().any(|run| (self.is_far)(run.place));
        let Tiled { kernel, rows, tokens } =
            if with_pass { self.matvec_with_pass(matrix) } else { self.for_tokens(matrix, count, far) };
        let (inputs, outputs) =
            (self.buffer(input, Form::taken_by(matrix.kind, self.features)), self.buffer(result, Form::Floats));
        let dispatch = |(strips, weights): (std::ops::Range<usize>, u64)| {
            let first = strips.start * STRIP;
            let height = matrix.rows.min(strips.end * STRIP) - first;
            Dispatch {
                kernel: kernel.clone(),
                groups: [count.div_ceil(tokens), height.div_ceil(rows), 1],
                arguments: Arguments::new(
                    &[height, matrix.rows, count],
                    &[],
                    &[weights, inputs, outputs + 4 * first as u64, 0],
                ),
                work: (height * matrix.columns * count) as u64,
            }
        };
        runs.into_iter().map(dispatch).collect()
    }

    fn routed(&self, id: MatrixId, [input, result]: [Value; 2], routing: Value, with_pass: bool) -> Dispatch {
        let (matrix, count) = (&self.graph.matrices[id.0], self.count(result));
        let tile = self.routed_tile(count, matrix.stack);
        let Tiled { kernel, rows, tokens } = match tile {
            Some(tile) => self.matmul(matrix, tile),
            None if with_pass => self.matvec_with_pass(matrix),
            None => self.matvec(matrix, 1),
        };
        let height = matrix.rows.div_ceil(rows);
        let (room, list, groups) = match tile {
            Some(tile) => {
                let room = tile_room(count, matrix.stack, tile);
                (room, Form::List, [height, room, tile.div_ceil(tokens)])
            }
            None => (0, Form::Addresses, [count, height, 1]),
        };
        let offset = self.layer(routing).1.offset(id).expect("the matrix is this layer's") as u64;
        let inputs = self.buffer(input, Form::taken_by(matrix.kind, self.features));
        let addresses = [offset, inputs, self.buffer(result, Form::Floats), self.buffer(routing, list)];
        Dispatch {
            kernel: kernel.with([(Setting::Routed, 1), (Setting::Sharing, count / self.count(input))]),
            groups,
            arguments: Arguments::new(&[matrix.rows, matrix.rows, room], &[], &addresses),
            work: (matrix.rows * matrix.columns * count) as u64,
        }
    }
}

fn unpacked(matrix: &Matrix) -> Matrix {
    Matrix { packing: None, ..matrix.clone() }
}
