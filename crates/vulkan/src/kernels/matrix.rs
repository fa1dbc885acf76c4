//! Matrices: which kernel, and with what tile. Every choice for one input form gives the same bits.

use outcore_formats::BlockType;
use outcore_ops::layout::{BLOCK, GROUP, GROUP_BLOCKS, STRIP, Unit};
use outcore_ops::{Matrix, MatrixId, MatrixPlace, Value, packing};

use super::{Arguments, Dispatch, Kernel, Setting, Shader, Step, Wave};
use crate::description::Units;
use crate::program::{Form, MIN_TILE, tile_room};
use crate::tune::tune;

/// Up to this many tokens, a matrix is read straight into registers.
const FEW_TOKENS: usize = 8;

/// A kernel, and the outputs that each of its workgroups makes.
struct Tiled {
    kernel: Kernel,
    rows: usize,
    tokens: usize,
}

impl Step<'_> {
    pub(super) fn project(&self, input: Value, routing: Option<Value>, targets: &[(MatrixId, Value)]) -> Wave {
        let (mut name, mut dispatches) = (format!("project {} to", self.graph.shape(input).width), Vec::new());
        for &(id, result) in targets {
            let (matrix, count) = (&self.graph.matrices[id.0], self.count(result));
            let form = Form::taken_by(matrix.kind, self.features);
            let (inputs, outputs) = (self.buffer(input, form), self.buffer(result, Form::Floats));
            let work = |rows: usize| (rows * matrix.columns * count) as u64;
            name += &format!(" {} {}", matrix.rows, matrix.kind);
            match (&self.placement.matrices[id.0], routing) {
                (MatrixPlace::Rows(runs), None) => {
                    let few = count <= tune("few", FEW_TOKENS) && form != Form::Halves;
                    let tiled = if few { self.matvec(matrix, count) } else { self.matmul(matrix, count) };
                    dispatches.extend(runs.iter().map(|run| {
                        let first = run.strips.start * STRIP;
                        let rows = matrix.rows.min(run.strips.end * STRIP) - first;
                        let addresses = [(self.address)(run.place), inputs, outputs + 4 * first as u64, 0];
                        Dispatch {
                            kernel: tiled.kernel.clone(),
                            groups: [count.div_ceil(tiled.tokens), rows.div_ceil(tiled.rows), 1],
                            arguments: Arguments::new(&[rows, matrix.rows, count], &[], &addresses),
                            work: work(rows),
                        }
                    }));
                }
                (MatrixPlace::Experts(_), Some(routing)) => {
                    let tile = self.routed_tile(count, matrix.stack);
                    let Tiled { kernel, rows, tokens } =
                        tile.map_or_else(|| self.matvec(matrix, 1), |tile| self.matmul(matrix, tile));
                    let height = matrix.rows.div_ceil(rows);
                    let (room, list, groups) = match tile {
                        Some(tile) => {
                            let room = tile_room(count, matrix.stack, tile);
                            (room, Form::List, [height, room, tile.div_ceil(tokens)])
                        }
                        None => (0, Form::Floats, [count, height, 1]),
                    };
                    let table = self.scratch(self.program.expert_tables[&id.0]);
                    let addresses = [table, inputs, outputs, self.buffer(routing, list)];
                    dispatches.push(Dispatch {
                        kernel: kernel.with([(Setting::Routed, 1), (Setting::Sharing, count / self.count(input))]),
                        groups,
                        arguments: Arguments::new(&[matrix.rows, matrix.rows, room], &[], &addresses),
                        work: work(matrix.rows),
                    });
                }
                _ => unreachable!("{} is placed by experts exactly if it is routed", matrix.name),
            }
        }
        Wave { name: name + routing.map_or("", |_| " by expert"), dispatches }
    }

    /// The slots in a tile of routed matrices, or `None` if each slot goes alone.
    pub(super) fn routed_tile(&self, slots: usize, experts: usize) -> Option<usize> {
        let sixteen_bits =
            |matrix: &Matrix| matrix.stack > 1 && Form::taken_by(matrix.kind, self.features) == Form::Halves;
        match slots / experts {
            0..=2 if self.graph.matrices.iter().any(sixteen_bits) => Some(MIN_TILE),
            0..=2 => None,
            3..=48 => Some(32),
            _ => Some(tune("routed_tile", 64)),
        }
    }

    fn matrix_kernel(&self, shader: Shader, threads: usize, matrix: &Matrix, rows: usize, tokens: usize) -> Tiled {
        let unit = if matrix.packing.is_some() { packing::UNIT } else { Unit::of(matrix.kind) };
        let kernel = self.kernel(shader, threads).with([
            (Setting::Width, matrix.columns),
            (Setting::Kind, matrix.kind as usize),
            (Setting::Packed, matrix.packing.is_some().into()),
            (Setting::HeaderPlanes, unit.header_planes),
            (Setting::BlockPlanes, unit.block_planes),
            (Setting::UnitBytes, unit.bytes(GROUP_BLOCKS)),
            (Setting::StripBytes, matrix.strip_bytes()),
            (Setting::Rows, rows),
            (Setting::Tokens, tokens),
        ]);
        Tiled { kernel, rows, tokens }
    }

    fn matvec(&self, matrix: &Matrix, count: usize) -> Tiled {
        let (groups, tokens) = (matrix.columns.div_ceil(GROUP), count.next_power_of_two().min(4));
        if !matrix.kind.is_quantized() {
            // With few strips, more threads for each end the wait for memory sooner.
            let most =
                if matrix.strips() < 128 { self.hardware.max_threads.min(tune("float_threads", 512)) } else { 256 };
            let threads = 64 * groups.div_ceil(groups.div_ceil(most / 64));
            return self.matrix_kernel(Shader::MatvecFloats, threads, matrix, STRIP, tokens);
        }
        let strips = 1 << (tune("mv_min", 16) / groups).max(1).ilog2();
        let items = (strips * groups).div_ceil(tune("mv_max", 32));
        let tiled = self.matrix_kernel(
            Shader::Matvec,
            STRIP * (strips * groups).div_ceil(items),
            matrix,
            strips * STRIP,
            tokens,
        );
        Tiled { kernel: tiled.kernel.with([(Setting::Items, items)]), ..tiled }
    }

    fn matmul(&self, matrix: &Matrix, count: usize) -> Tiled {
        match (Form::taken_by(matrix.kind, self.features), self.hardware.units) {
            (Form::Halves, Some(units)) if count <= tune("few_halves", 16) && units.lanes >= units.m => {
                self.matvec_halves(matrix, count, units)
            }
            (Form::Halves, Some(units)) => self.matmul_halves(matrix, count, units),
            (Form::Int8, Some(units @ Units { integer_k: Some(k), .. })) if self.features.integer_matrices => {
                self.matmul_units(matrix, count, units, k)
            }
            (form, _) => {
                let shader = if form == Form::Int8 { Shader::Matmul } else { Shader::MatmulFloats };
                let across = if count <= 32 { 2 } else { 4 };
                let tiled = self.matrix_kernel(shader, 256, matrix, 64, 16 * across);
                let settings = [(Setting::Down, 4), (Setting::Across, across), (Setting::Step, 4)];
                Tiled { kernel: tiled.kernel.with(settings), ..tiled }
            }
        }
    }

    fn matmul_units(&self, matrix: &Matrix, count: usize, units: Units, k: usize) -> Tiled {
        let grid = match count {
            ..=32 => Grid { subgroups: [2, 2], fragments: [2, 1] },
            33..=64 => {
                Grid { subgroups: [tune("m_sd", 4), tune("m_sa", 2)], fragments: [tune("m_d", 2), tune("m_a", 2)] }
            }
            _ => Grid { subgroups: [tune("l_sd", 4), tune("l_sa", 2)], fragments: [tune("l_d", 2), tune("l_a", 4)] },
        };
        let tiled = self.on_units(Shader::MatmulUnits, matrix, units, k, grid);
        // As tile_int8.glsl declares it: for each line, a block's quads and factors, and a quad of padding.
        let input_quads = if k == 8 { 4 } else { 2 };
        let (weight_bytes, input_factors) = match matrix.kind {
            BlockType::Q6_K => (16 * if k == 32 { 3 } else { input_quads } + 12, 1),
            BlockType::Q4_K => (16 * input_quads + 8, 2),
            _ => (16 * input_quads + 4, 1),
        };
        let block_bytes = tiled.rows * weight_bytes + tiled.tokens * (16 * input_quads + 4 * input_factors);
        self.with_step(tiled, block_bytes, tune("step", 4))
    }

    fn matvec_halves(&self, matrix: &Matrix, count: usize, units: Units) -> Tiled {
        let (groups, tokens) = (matrix.columns.div_ceil(GROUP), count.next_power_of_two());
        let (across, line_bytes) = (tokens.div_ceil(units.n), 2 * GROUP + 16);
        // As matvec_halves.comp declares them: for each subgroup, lines of weights and inputs, sums, and scales.
        let subgroup_bytes = (units.m + tokens) * line_bytes + 4 * across * units.n * (units.m + 1);
        let fixed = units.n.saturating_sub(units.m) * line_bytes + 4 * tokens + 64;
        let fitting =
            ((self.hardware.shared_bytes - fixed) / subgroup_bytes).min(self.hardware.max_threads / units.lanes);
        let subgroups = groups.div_ceil(groups.div_ceil(fitting.clamp(1, tune("few_subgroups", 4))));
        let tiled = self.matrix_kernel(Shader::MatvecHalves, subgroups * units.lanes, matrix, units.m, tokens);
        Tiled { kernel: tiled.kernel.on(units, units.float_k).with([(Setting::Across, across)]), ..tiled }
    }

    fn matmul_halves(&self, matrix: &Matrix, count: usize, units: Units) -> Tiled {
        let grid = match count {
            ..=16 => Grid { subgroups: [2, 1], fragments: [1, 1] },
            17..=64 => Grid { subgroups: [2, 2], fragments: [2, 2] },
            _ => Grid { subgroups: [tune("h_sd", 4), tune("h_sa", 2)], fragments: [tune("h_d", 2), tune("h_a", 4)] },
        };
        let tiled = self.on_units(Shader::MatmulHalves, matrix, units, units.float_k, grid);
        let block_bytes = (tiled.rows + tiled.tokens) * 2 * BLOCK;
        self.with_step(tiled, block_bytes, GROUP_BLOCKS)
    }

    fn on_units(&self, shader: Shader, matrix: &Matrix, units: Units, k: usize, grid: Grid) -> Tiled {
        let Grid { subgroups, fragments: [down, across] } = grid;
        let (rows, tokens) = (subgroups[0] * down * units.m, subgroups[1] * across * units.n);
        let tiled = self.matrix_kernel(shader, subgroups[0] * subgroups[1] * units.lanes, matrix, rows, tokens);
        Tiled { kernel: tiled.kernel.on(units, k).with([(Setting::Down, down), (Setting::Across, across)]), ..tiled }
    }

    /// Sets the most blocks a step, up to `most`, that fit in shared memory.
    fn with_step(&self, tiled: Tiled, block_bytes: usize, most: usize) -> Tiled {
        let fixed = 16 * tiled.rows + 24 * tiled.tokens + 64;
        let step = 1 << ((self.hardware.shared_bytes - fixed) / block_bytes).min(most).ilog2();
        Tiled { kernel: tiled.kernel.with([(Setting::Step, step)]), ..tiled }
    }
}

/// A tile on matrix units, as rows by tokens: its subgroups, and the fragments that each holds.
struct Grid {
    subgroups: [usize; 2],
    fragments: [usize; 2],
}
