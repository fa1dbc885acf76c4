//! The dispatches of a fused matmul: one for each run of rows, or for each matrix of experts.

use std::ops::Range;

use outcore_ops::layout::{BLOCK, GROUP, STRIP};
use outcore_ops::{Matrix, MatrixId, Misses, Path, Place, RowRun, Value};

use super::matmul_kernels::Tiled;
use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, Kernel, Setting, Shader, Step, Work};
use crate::attention::SMALL_STEP;
use crate::compile::{EXPANDING_ROWS, Form, FusedMatMul, RowOp, Target, is_thin, tile_room};

const FEW_TILES: usize = 64;

impl Step<'_> {
    /// `row_op` makes the input inside the kernels, and must have passed [`Self::can_inline`].
    pub(super) fn matmul(&self, matmul: &FusedMatMul, row_op: Option<RowOp>) -> DispatchGroup {
        let mut name = format!("matmul {} to", self.graph.shape(matmul.input).width);
        let mut dispatches = Vec::new();
        for &target @ Target { id, .. } in &matmul.targets {
            name += &format!(" {} {}", self.graph.matrices[id.0].rows, self.graph.matrices[id.0].kind);
            match matmul.routing {
                Some(routing) => {
                    dispatches.push(self.load_routed_experts(matmul.input, target, routing, row_op.is_some()))
                }
                None => {
                    let is_for_cpu = |run: &RowRun| self.cpu_takes_share && run.path == Path::Cpu;
                    // The last runs are in RAM. They start first, and the rest are read while they cross PCIe.
                    let runs =
                        self.placement.matrices[id.0].iter().rev().filter(|run| !is_for_cpu(run) && !run.is_staged());
                    dispatches.extend(self.dense(matmul.input, target, runs, row_op.is_some()));
                }
            }
        }
        // A matrix of few rows takes as long as a large one. Unless it starts first, it waits for that one's last workgroup.
        dispatches.sort_by_key(|dispatch| dispatch.workgroups[1] > FEW_TILES && dispatch.work.pcie_bytes == 0);
        for (index, (dispatch, row_op)) in dispatches.iter_mut().zip(row_op.into_iter().cycle()).enumerate() {
            let threads = dispatch.kernel.settings[&Setting::Threads] as usize;
            let items = self.graph.shape(matmul.input).width.div_ceil(4 * threads);
            let (row_op_name, kernel, words) = self.with_row_op(dispatch.kernel.clone(), row_op, items, index == 0);
            (dispatch.kernel, dispatch.arguments) = (kernel, dispatch.arguments.clone().then(words));
            if index == 0 {
                name = format!("{row_op_name}, {name}");
            }
        }
        DispatchGroup { name: name + matmul.routing.map_or("", |_| " by expert"), dispatches, host_actions: Vec::new() }
    }

    /// The dispatch group that unpacks a matmul's matrices first, if there is one.
    pub(super) fn expand(&self, matmul: &FusedMatMul) -> Option<DispatchGroup> {
        let mut dispatches = Vec::new();
        for &own @ Target { id, .. } in &matmul.targets {
            let Some(target) = self.expanded(own) else { continue };
            let matrix = &self.graph.matrices[id.0];
            let kernel = self.matrix_kernel(Shader::Expand, 256, matrix, STRIP, 1).kernel;
            let raw = unpacked(matrix);
            dispatches.extend(self.placement.matrices[id.0].iter().map(|run| {
                let addresses =
                    [(self.address)(run.place), 0, target + (run.strips.start * raw.strip_bytes()) as u64, 0];
                let workgroups = [(matrix.columns / BLOCK * STRIP).div_ceil(256), run.strips.len(), 1];
                Dispatch {
                    kernel: kernel.clone(),
                    workgroups,
                    arguments: Arguments::new(&[0; 3], &[], &addresses),
                    work: self.reading_work(run.place, run.strips.len() * matrix.strip_bytes()),
                }
            }));
        }
        (!dispatches.is_empty()).then(|| DispatchGroup { name: "unpack".into(), dispatches, host_actions: Vec::new() })
    }

    /// Where a matrix is unpacked to in this step. That needs all of its rows at once.
    fn expanded(&self, Target { id, result }: Target) -> Option<u64> {
        let is_worthwhile =
            self.count(result) >= EXPANDING_ROWS && !self.placement.matrices[id.0].iter().any(RowRun::is_staged);
        Some(self.buffer(result, Form::Weights)).filter(|&address| address != 0 && is_worthwhile)
    }

    pub(super) fn crosses_pcie(&self, matrix: MatrixId) -> bool {
        self.placement.matrices[matrix.0].iter().any(|run| (self.is_over_pcie)(run.place))
    }

    /// If a matrix is thin and the step is small: how many workgroups share the inputs of each tile.
    fn split_rounds(&self, Target { id, result }: Target) -> Option<usize> {
        let matrix = &self.graph.matrices[id.0];
        let count = Some(self.count(result)).filter(|&count| count <= SMALL_STEP && is_thin(matrix))?;
        let Kernel { shader, settings, .. } = self.for_tokens(matrix, count, self.crosses_pcie(id)).kernel;
        let group_threads = match shader {
            Shader::MatvecFloats => GROUP / BLOCK * STRIP,
            Shader::MatvecHalves => settings[&Setting::Lanes] as usize,
            _ => return None,
        };
        Some(matrix.columns.div_ceil(GROUP).div_ceil(settings[&Setting::Threads] as usize / group_threads))
    }

    /// Adds the dispatch group that finishes a matmul's split matrices, if there are any.
    pub(super) fn sum_groups(&self, matmul: &FusedMatMul, dispatch_groups: &mut DispatchGroups) {
        let dispatch = |&Target { id, result }: &Target| {
            let Matrix { rows, columns, .. } = self.graph.matrices[id.0];
            let buffers = [Form::Partials, Form::Floats].map(|form| self.buffer(result, form));
            Dispatch {
                kernel: self.kernel(Shader::SumGroups, 64).with([(Setting::Width, columns)]),
                workgroups: [rows.div_ceil(64), self.count(result), 1],
                arguments: Arguments::new(&[rows], &[], &buffers),
                work: Work::NONE,
            }
        };
        let split = || matmul.targets.iter().filter(|&&target| self.split_rounds(target).is_some());
        let dispatches: Vec<Dispatch> = split().map(dispatch).collect();
        if !dispatches.is_empty() {
            dispatch_groups.push(DispatchGroup { name: "sum groups".into(), dispatches, host_actions: Vec::new() });
            dispatch_groups.being_summed = split().map(|target| target.result).collect();
        }
    }

    /// The dispatches for some of a matrix's runs, or for all of it if it has been unpacked.
    pub(super) fn dense<'a>(
        &self,
        input: Value,
        target: Target,
        runs: impl Iterator<Item = &'a RowRun>,
        with_row_op: bool,
    ) -> Vec<Dispatch> {
        let Target { id, result } = target;
        let stored = &self.graph.matrices[id.0];
        let count = self.count(result);
        let (matrix, runs) = match self.expanded(target) {
            Some(address) => (&unpacked(stored), vec![(0..stored.strips(), address, self.placement.scratch)]),
            None => (stored, runs.map(|run| (run.strips.clone(), (self.address)(run.place), run.place)).collect()),
        };

        let Tiled { kernel, rows, tokens } = if with_row_op {
            self.matvec_with_row_op(matrix)
        } else {
            self.for_tokens(matrix, count, self.crosses_pcie(id))
        };
        let inputs = self.buffer(input, Form::taken_by(matrix.kind, self.features));
        let rounds = self.split_rounds(target);
        let kernel = kernel.with([(Setting::Split, rounds.is_some().into())]);
        let outputs = self.buffer(result, if rounds.is_some() { Form::Partials } else { Form::Floats });
        let dispatch = |(strips, weights, place): (Range<usize>, u64, Place)| {
            let first = strips.start * STRIP;
            let height = matrix.rows.min(strips.end * STRIP) - first;
            let bytes_read = strips.len() * matrix.strip_bytes() * count.div_ceil(tokens);
            Dispatch {
                kernel: kernel.clone(),
                workgroups: [
                    count.div_ceil(tokens),
                    tiles_down(matrix, first..first + height, rows),
                    rounds.unwrap_or(1),
                ],
                arguments: Arguments::new(
                    &[height, matrix.rows, count],
                    &[],
                    &[weights, inputs, outputs + 4 * first as u64, first as u64],
                ),
                work: Work::computing(height * matrix.columns * count) + self.reading_work(place, bytes_read),
            }
        };
        runs.into_iter().map(dispatch).collect()
    }

    fn load_routed_experts(
        &self,
        input: Value,
        Target { id, result }: Target,
        routing: Value,
        with_row_op: bool,
    ) -> Dispatch {
        let matrix = &self.graph.matrices[id.0];
        let count = self.count(result);
        let tile = self.routed_tile(count, matrix.stack);
        let Tiled { kernel, rows, tokens } = match tile {
            Some(tile) => self.matmul_kernel(matrix, tile),
            None if with_row_op => self.matvec_with_row_op(matrix),
            None => self.matvec_kernel(matrix, 1),
        };
        let height = matrix.rows.div_ceil(rows);
        let (room, list, workgroups) = match tile {
            Some(tile) => {
                let room = tile_room(count, matrix.stack, tile);
                (room, Form::List, [height, room, tile.div_ceil(tokens)])
            }
            None => (0, Form::Addresses, [count, height, 1]),
        };
        // Any expert may miss. A layer that has a load reads in place only what the load has no room for.
        let has_load = self.loads.iter().any(|load| load.layer == Some(self.layer(routing).0));
        let experts_read = match tile {
            _ if self.misses == Misses::None && !self.works_in_ram => 0,
            _ if has_load => count.min(matrix.stack),
            Some(_) => count.min(room),
            None => count,
        };
        let offset = self.layer(routing).1.offset(id).expect("the matrix is this layer's") as u64;
        let inputs = self.buffer(input, Form::taken_by(matrix.kind, self.features));
        let addresses = [offset, inputs, self.buffer(result, Form::Floats), self.buffer(routing, list)];
        Dispatch {
            kernel: kernel.with([(Setting::Routed, 1), (Setting::Sharing, count / self.count(input))]),
            workgroups,
            arguments: Arguments::new(&[matrix.rows, matrix.rows, room], &[], &addresses),
            work: Work::computing(matrix.rows * matrix.columns * count) + self.pcie_work(experts_read * matrix.bytes()),
        }
    }
}

/// The tiles of this height that cover a run of rows, as `find_rows` in `matmul_arguments.glsl` lays them out.
fn tiles_down(matrix: &Matrix, run: Range<usize>, height: usize) -> usize {
    if matrix.groups == 1 {
        return run.len().div_ceil(height);
    }
    let part_rows = matrix.rows / matrix.groups;
    let tile_of = |row: usize| row / part_rows * part_rows.div_ceil(height) + row % part_rows / height;
    tile_of(run.end - 1) + 1 - tile_of(run.start)
}

fn unpacked(matrix: &Matrix) -> Matrix {
    Matrix { packing: None, ..matrix.clone() }
}
