//! Matrices: which kernel, and with what tile. Every choice for one input form gives the same bits.

use outcore_formats::BlockType;
use outcore_ops::layout::{self, BLOCK, GROUP, GROUP_BLOCKS, STRIP, Unit};
use outcore_ops::{Matrix, Misses, packing};

use super::{Kernel, Setting, Shader, Step, bits, codebooks};
use crate::Workaround;
use crate::attention::SMALL_STEP;
use crate::compile::{Form, FusedMatMul, MIN_TILE, RowOp, Source, Target};
use crate::description::MatrixUnits;

/// Up to this many tokens, a matrix is read straight into registers.
const FEW_TOKENS: usize = 8;
/// Such a matrix is read once for each so many tokens.
const TOKENS_A_READ: usize = 4;
/// The most weights of a matmul that repeats its row op in each workgroup. With more, repeating it costs more than a
/// dispatch group of its own.
const INLINE_WEIGHTS: usize = 20 << 20;
/// The most groups of an input that is made in shared memory, and of one that is copied there.
const INLINE_GROUPS: usize = 16;
const COPIED_GROUPS: usize = 32;
/// Up to this many rows, a matrix gets low tiles in a small step.
const NARROW_ROWS: usize = 8192;
/// The units that a workgroup of `matvec.comp` reads at once.
const LEAST_UNITS: usize = 16;
const MOST_UNITS: usize = 50;
/// The most partial sums of that kernel that leave room in shared memory for a table.
const SUMS_BESIDE_TABLE: usize = 4096;

/// A kernel, and the outputs that each of its workgroups makes.
pub(super) struct Tiled {
    pub kernel: Kernel,
    pub rows: usize,
    pub tokens: usize,
}

impl Step<'_> {
    /// The kernel for a dense matrix. One in RAM must cross PCIe only once.
    pub(super) fn for_tokens(&self, matrix: &Matrix, count: usize, over_pcie: bool) -> Tiled {
        let most = match matrix.kind {
            _ if over_pcie => TOKENS_A_READ,
            // F32 matrices have few rows: a router's make four tiles.
            BlockType::F32 => SMALL_STEP,
            _ => FEW_TOKENS,
        };
        let few = count <= most && Form::taken_by(matrix.kind, self.features) != Form::Halves;
        if few { self.matvec_kernel(matrix, count) } else { self.matmul_kernel(matrix, count) }
    }

    /// Whether a matmul's workgroups can each repeat the row op that makes their input. Each then takes one token or slot.
    pub(super) fn can_inline(&self, matmul: &FusedMatMul, row_op: &RowOp) -> bool {
        let count = self.count(matmul.targets[0].result);
        let matrices = || matmul.targets.iter().map(|target| &self.graph.matrices[target.id.0]);
        let groups = self.graph.shape(matmul.input).width.div_ceil(GROUP);
        // As router.comp declares them: 64 threads for each group, and just over 2 KiB of shared memory.
        let router_fits = 64 * groups <= self.hardware.max_threads && 2200 * groups <= self.hardware.shared_bytes;
        let suits = |matrix: &Matrix| match matmul.routing {
            Some(_) => matrix.kind.is_quantized() && self.routed_tile(count, matrix.stack).is_none(),
            None if matrix.groups > 1 => false,
            None => matrix.kind.is_quantized() || matrix.kind == BlockType::F32 && router_fits,
        };
        let weights: usize = matrices().map(|matrix| matrix.rows * matrix.columns).sum();
        // Each further token of a dense matrix counts twice, since it also reads the weights again.
        let rereads = if matmul.routing.is_some() { 0 } else { count - 1 };
        let crosses_pcie = matmul.targets.iter().any(|&Target { id, .. }| self.crosses_pcie(id));
        let most_reads = if crosses_pcie { 1 } else { FEW_TOKENS };
        rereads < most_reads
            && !matches!(row_op.source, Source::Fold)
            && row_op.norm_groups() == 1
            && groups <= INLINE_GROUPS
            && weights * (count + rereads) <= INLINE_WEIGHTS
            && matrices().all(suits)
    }

    pub(super) fn matvec_with_row_op(&self, matrix: &Matrix) -> Tiled {
        let groups = matrix.columns.div_ceil(GROUP);
        if matrix.kind == BlockType::F32 {
            return self.matrix_kernel(Shader::Router, 64 * groups, matrix, STRIP, 1);
        }
        let threads = (64 * groups).min(self.hardware.max_threads.min(512) / 64 * 64);
        self.matrix_kernel(Shader::Matvec, threads, matrix, threads / STRIP / groups * STRIP, 1)
    }

    /// The slots in a tile of routed matrices, or `None` if each slot goes alone.
    pub(super) fn routed_tile(&self, slots: usize, experts: usize) -> Option<usize> {
        let sixteen_bits =
            |matrix: &Matrix| matrix.stack > 1 && Form::taken_by(matrix.kind, self.features) == Form::Halves;
        let tokens = self.shape.tokens;
        // A slot that goes alone reads its expert for itself, so a miss that several share must be fetched first. A layer
        // with a slot for each expert is offered too few victims for that.
        let leaves_misses = self.misses == Misses::InPlace || self.misses.fetches() && slots >= experts;
        let may_go_alone = tokens == 1 || !(leaves_misses && self.hardware.has_pcie);
        match slots / experts {
            0..=2 if self.graph.matrices.iter().any(sixteen_bits) => Some(MIN_TILE),
            // Most tiles would have one slot.
            0 if may_go_alone && tokens <= SMALL_STEP => None,
            1..=2 if may_go_alone && tokens <= FEW_TOKENS => None,
            0..=48 => Some(32),
            _ => Some(64),
        }
    }

    pub(super) fn matrix_kernel(
        &self,
        shader: Shader,
        threads: usize,
        matrix: &Matrix,
        rows: usize,
        tokens: usize,
    ) -> Tiled {
        let unit = if matrix.packing.is_some() { packing::UNIT } else { Unit::of(matrix.kind) };
        let mut kernel = self.kernel(shader, threads).with([
            (Setting::Width, matrix.columns),
            (Setting::Kind, matrix.kind as usize),
            (Setting::Packed, matrix.packing.is_some().into()),
            (Setting::HeaderPlanes, unit.plane(0)),
            (Setting::BlockWords, unit.block_words),
            (Setting::TailBytes, unit.tail_bytes),
            (Setting::BlockPlanes, unit.block_planes),
            (Setting::UnitBytes, unit.bytes(GROUP_BLOCKS)),
            (Setting::StripBytes, matrix.strip_bytes()),
            (Setting::Rows, rows),
            (Setting::Tokens, tokens),
            (Setting::HasHalves, has_halves(matrix.kind).into()),
            (Setting::Minimums, layout::minimums(matrix.kind)),
        ]);
        if matrix.groups > 1 {
            kernel =
                kernel.with([(Setting::InputParts, matrix.groups), (Setting::PartRows, matrix.rows / matrix.groups)]);
        }
        let table = codebooks::place(matrix.kind);
        if !table.is_empty() {
            let sums = tokens * rows * matrix.columns.div_ceil(GROUP);
            let shared = shader == Shader::Matvec && sums <= SUMS_BESIDE_TABLE;
            kernel.build |= bits(&[false, false, true]);
            kernel = kernel.with([
                (Setting::TableStart, table.start),
                (Setting::TableWords, table.len()),
                (Setting::SharedTable, shared.into()),
            ]);
        }
        Tiled { kernel, rows, tokens }
    }

    pub(super) fn matvec_kernel(&self, matrix: &Matrix, count: usize) -> Tiled {
        let groups = matrix.columns.div_ceil(GROUP);
        let tokens = count.next_power_of_two().min(TOKENS_A_READ);
        if !matrix.kind.is_quantized() {
            // With few strips, more threads for each end the wait for memory sooner.
            let most = if matrix.strips() < 128 { self.hardware.max_threads.min(512) } else { 256 };
            let threads = 64 * groups.div_ceil(groups.div_ceil(most / 64));
            return self.matrix_kernel(Shader::MatvecFloats, threads, matrix, STRIP, tokens);
        }
        let strips = 1 << (LEAST_UNITS / groups).max(1).ilog2();
        let items = (strips * groups).div_ceil(MOST_UNITS.min(self.hardware.max_threads / STRIP));
        let tiled = self.matrix_kernel(
            Shader::Matvec,
            STRIP * (strips * groups).div_ceil(items),
            matrix,
            strips * STRIP,
            tokens,
        );
        let staged = tokens == 1 && items == 1 && groups <= COPIED_GROUPS;
        Tiled { kernel: tiled.kernel.with([(Setting::Items, items), (Setting::CopyInput, staged.into())]), ..tiled }
    }

    pub(super) fn matmul_kernel(&self, matrix: &Matrix, count: usize) -> Tiled {
        let has_few_registers = self.hardware.workarounds.has(Workaround::FewRegisters);
        match (Form::taken_by(matrix.kind, self.features), self.hardware.units) {
            (Form::Halves, Some(units)) if count <= 16 && units.lanes >= units.m => {
                self.matvec_halves(matrix, count, units)
            }
            (Form::Halves, Some(units)) => self.matmul_halves(matrix, count, units),
            (Form::Int8, Some(units @ MatrixUnits { integer_k: Some(k), .. })) if self.features.integer_matrices => {
                self.matmul_units(matrix, count, units, k)
            }
            // A thread has room for the digits of only one row.
            (Form::Int8, _) if has_few_registers && digits(matrix.kind) > 1 => {
                let across = if count <= 32 || self.hardware.max_threads < 512 { 4 } else { 8 };
                self.on_threads(Shader::Matmul, matrix, [64, across], [1, 8])
            }
            (Form::Int8, _) if has_few_registers || digits(matrix.kind) > 1 => {
                let across = if count <= 32 || self.hardware.max_threads < 512 { 8 } else { 16 };
                self.on_threads(Shader::Matmul, matrix, [32, across], [2, 4])
            }
            (Form::Int8, _) => self.on_threads(Shader::Matmul, matrix, [16, 16], [4, if count <= 32 { 2 } else { 4 }]),
            _ if has_few_registers && matrix.packing.is_some() => {
                self.on_threads(Shader::MatmulFloats, matrix, [16, 16], [4, 4])
            }
            _ if count <= 32 => self.on_threads(Shader::MatmulFloats, matrix, [16, 8], [4, 4]),
            // F32 matrices have few rows, so large tiles would leave most of the device idle.
            _ if self.hardware.has_many_registers && count > 64 && matrix.kind != BlockType::F32 => {
                self.on_threads(Shader::MatmulFloats, matrix, [16, 8], [8, 8])
            }
            _ => self.on_threads(Shader::MatmulFloats, matrix, [16, 16], [4, 4]),
        }
    }

    /// A tile without matrix units, as rows by tokens: its threads, and the outputs that each holds.
    fn on_threads(&self, shader: Shader, matrix: &Matrix, threads: [usize; 2], [down, across]: [usize; 2]) -> Tiled {
        let tiled = self.matrix_kernel(shader, threads[0] * threads[1], matrix, threads[0] * down, threads[1] * across);
        let step = if digits(matrix.kind) > 1 { 2 } else { 4 };
        Tiled {
            kernel: tiled.kernel.with([(Setting::Down, down), (Setting::Across, across), (Setting::Step, step)]),
            ..tiled
        }
    }

    fn matmul_units(&self, matrix: &Matrix, count: usize, units: MatrixUnits, k: usize) -> Tiled {
        // A dense matrix of few rows would leave most of the device idle. Its tile still takes all tokens at once.
        let narrow = matrix.stack == 1 && matrix.rows <= NARROW_ROWS;
        // Each row of the largest tile needs a thread.
        let across = (2 * units.m).div_ceil(units.lanes);
        let grid = match count {
            ..=64 if narrow => Grid { subgroups: [1, if count <= 32 { 2 } else { 4 }], fragments: [1, 1] },
            ..=32 => Grid { subgroups: [2, 2], fragments: [2, 1] },
            _ if self.hardware.workarounds.has(Workaround::FewerFragments) => {
                Grid { subgroups: [4, 2 * across], fragments: [2, 2] }
            }
            // Two small workgroups on a core hide each other's barriers.
            _ => Grid { subgroups: [4, across], fragments: [2, 4] },
        };
        let tiled = self.on_units(Shader::MatmulUnits, matrix, units, k, grid);
        // As tile_int8.glsl declares it: for each line, a block's quads and factors, and a quad of padding.
        let input_quads = if k == 8 { 4 } else { 2 };
        let input_factors = 1 + layout::minimums(matrix.kind);
        let weight_bytes = match has_halves(matrix.kind) {
            true => 16 * if k == 32 { 3 } else { input_quads } + 12,
            false => 16 * input_quads * digits(matrix.kind) + 4 * input_factors,
        };
        let block_bytes = tiled.rows * weight_bytes + tiled.tokens * (16 * input_quads + 4 * input_factors);
        self.with_step(tiled, block_bytes, 4)
    }

    fn matvec_halves(&self, matrix: &Matrix, count: usize, units: MatrixUnits) -> Tiled {
        let groups = matrix.columns.div_ceil(GROUP);
        let tokens = count.next_power_of_two();
        let across = tokens.div_ceil(units.n);
        let line_bytes = 2 * GROUP + 16;
        // As matvec_halves.comp declares them: for each subgroup, lines of weights and inputs, sums, and scales.
        let subgroup_bytes = (units.m + tokens) * line_bytes + 4 * across * units.n * (units.m + 1);
        let fixed = units.n.saturating_sub(units.m) * line_bytes + 4 * tokens + 64;
        let fitting =
            ((self.hardware.shared_bytes - fixed) / subgroup_bytes).min(self.hardware.max_threads / units.lanes);
        let subgroups = groups.div_ceil(groups.div_ceil(fitting.clamp(1, 4)));
        let tiled = self.matrix_kernel(Shader::MatvecHalves, subgroups * units.lanes, matrix, units.m, tokens);
        Tiled { kernel: tiled.kernel.on(units, units.float_k).with([(Setting::Across, across)]), ..tiled }
    }

    fn matmul_halves(&self, matrix: &Matrix, count: usize, units: MatrixUnits) -> Tiled {
        let grid = match count {
            ..=16 => Grid { subgroups: [2, 1], fragments: [1, 1] },
            17..=64 => Grid { subgroups: [2, 2], fragments: [2, 2] },
            _ => Grid { subgroups: [4, 2], fragments: [2, 4] },
        };
        let tiled = self.on_units(Shader::MatmulHalves, matrix, units, units.float_k, grid);
        let block_bytes = (tiled.rows + tiled.tokens) * 2 * BLOCK;
        self.with_step(tiled, block_bytes, GROUP_BLOCKS)
    }

    fn on_units(&self, shader: Shader, matrix: &Matrix, units: MatrixUnits, k: usize, grid: Grid) -> Tiled {
        let Grid { subgroups, fragments: [down, across] } = grid;
        let rows = subgroups[0] * down * units.m;
        let tokens = subgroups[1] * across * units.n;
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

/// Whether a kernel scales half blocks apart. Q2_K's half scales are multiplied into its values.
fn has_halves(kind: BlockType) -> bool {
    layout::has_halves(kind) && kind != BlockType::Q2_K
}

/// The bytes that each value of a quantized type unpacks to.
fn digits(kind: BlockType) -> usize {
    if kind == BlockType::F8_E4M3 { 3 } else { 1 }
}

/// A tile on matrix units, as rows by tokens: its subgroups, and the fragments that each holds.
struct Grid {
    subgroups: [usize; 2],
    fragments: [usize; 2],
}
