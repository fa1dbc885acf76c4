//! The loops of a matrix product, for every type. A lane is a row, so each sum keeps the order of its definition.
//!
//! One input streams the weights through registers. For more, a group of a few panels is unpacked into a buffer that
//! stays in the first cache, and tiles of inputs pass over it. Packed units are first expanded, a few at a time.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::f16;
use outcore_formats::BlockType;
use outcore_ops::layout::{self, BLOCK, GROUP, GROUP_BLOCKS, PLANE, STRIP, Unit};
use outcore_ops::packing::{self, Packing, RawUnit};
use outcore_ops::scalar::math::settle;

use super::lanes::{Simd, vectorized};
use super::packed;
use crate::kernels::{EmitStrips, LINE, MatMulTask, Workspace};

/// The panels that a tile of inputs meets at once.
pub const PAIR: usize = 2;
/// What unpacked weights may take of the first cache.
const UNPACKED_BYTES: usize = 26 << 10;
const MAX_PAIRS: usize = 4;
/// The strips that one input reads side by side. One stream does not keep enough of a core's reads in flight.
pub const STREAMS: usize = 4;
/// How far ahead of its use each stream is fetched, in bytes.
const STREAM_AHEAD: usize = 640;

/// A type of weight. Each method covers one group, and returns that group's sums.
pub trait Weights<S: Simd> {
    const KIND: BlockType;
    /// The inputs that fill the registers: 2, 4, 6 or 12.
    const TILE: usize;
    /// A block of one input.
    type Input: Pod;
    /// A block of a pair of panels.
    type Unpacked: Pod;
    /// The type whose [`Self::tile`] serves. Types that differ only in their unpacking share one, to be built sooner.
    type Tiled: Weights<S, Input = Self::Input, Unpacked = Self::Unpacked>;

    fn stream(simd: S, panels: &[Panel], input: &[Self::Input]) -> [S::Vector; STREAMS];
    /// Fills one panel's side of the pair.
    fn unpack(simd: S, panel: Panel, side: usize, out: &mut [Self::Unpacked]);
    fn tile<const T: usize>(simd: S, weights: &[Self::Unpacked], inputs: [&[Self::Input]; T])
    -> [[S::Vector; PAIR]; T];
}

/// One group of a panel: a unit of each of its strips.
#[derive(Clone, Copy, Default)]
pub struct Panel<'a> {
    pub units: [&'a [u8]; 2],
    /// From a plane of each unit to bytes that are needed soon.
    ahead: [usize; 2],
}

impl<'a> Panel<'a> {
    /// Strips past the end repeat the last.
    #[inline(always)]
    fn new(task: &MatMulTask<'a>, kind: BlockType, strips: [usize; 2], group: usize, ahead: usize) -> Self {
        let strip_bytes = layout::strip_bytes(kind, task.columns);
        let unit_bytes = Unit::of(kind).bytes(GROUP_BLOCKS);
        let start = group * unit_bytes;
        let last = task.strips.len() - strip_bytes;
        let bytes = unit_bytes.min(strip_bytes - start);
        let unit = |strip: usize| &task.strips[last.min(strip * strip_bytes) + start..][..bytes];
        Self { units: [unit(strips[0]), unit(strips[1])], ahead: [ahead; 2] }
    }

    /// A panel of packed strips, each of which is followed by the one that is `step` further on.
    #[inline(always)]
    fn expanded<S: Simd>(
        simd: S,
        task: &MatMulTask,
        kind: BlockType,
        strips: [usize; 2],
        group: usize,
        step: usize,
        out: &'a mut [RawUnit],
    ) -> Self {
        let strip_bytes = task.strip_bytes();
        let groups = task.columns.div_ceil(GROUP);
        let unit_bytes = packing::UNIT.bytes(GROUP_BLOCKS);
        let tail = packing::headers_start(task.columns);
        let tail_lines = (strip_bytes - tail).div_ceil(groups * LINE);
        let mut panel = Self::default();
        for (side, out) in out[..S::STRIPS].iter_mut().enumerate() {
            let strip = &task.strips[(task.strips.len() - strip_bytes).min(strips[side] * strip_bytes)..];
            // Each group fetches a share of the next strip's headers and exceptions.
            for line in group * tail_lines..(group + 1) * tail_lines {
                simd.prefetch(strip.as_ptr().wrapping_add(step * strip_bytes + tail + line * LINE));
            }
            packed::expand(simd, kind, task.columns, strip, group, out);
            let next = if group + 1 < groups { (group + 1) * unit_bytes } else { step * strip_bytes };
            panel.ahead[side] = (strip.as_ptr().addr() + next).wrapping_sub(out.as_ptr().addr());
            panel.units[side..].fill(bytemuck::bytes_of(out));
        }
        panel
    }

    /// The four words of each row's cell in a plane.
    #[inline(always)]
    pub fn words<S: Simd>(self, simd: S, plane: usize) -> [S::Vector; 4] {
        let planes = [&self.units[0].as_chunks::<PLANE>().0[plane], &self.units[1].as_chunks::<PLANE>().0[plane]];
        for side in 0..S::STRIPS {
            let ahead = planes[side].as_ptr().wrapping_add(self.ahead[side]);
            simd.prefetch(ahead);
            simd.prefetch(ahead.wrapping_add(LINE));
        }
        simd.words(planes)
    }

    /// A word of each row's tail. A short unit of paired blocks may lack the second, and then repeats the first.
    #[inline(always)]
    pub fn tail<S: Simd>(self, simd: S, parts: Unit, word: usize) -> S::Vector {
        let mut words = [&[0; 4 * STRIP]; 2];
        for side in 0..S::STRIPS {
            let unit = self.units[side];
            let bytes = if parts.paired { unit.len() % PLANE } else { STRIP * parts.tail_bytes };
            let tail = unit[unit.len() - bytes..].as_chunks().0;
            words[side] = &tail[word.min(tail.len() - 1)];
            simd.prefetch(words[side].as_ptr().wrapping_add(self.ahead[side]));
        }
        simd.row_words(words)
    }

    /// The f16 that ends each row's tail, as a float.
    #[inline(always)]
    pub fn factor<S: Simd>(self, simd: S) -> S::Vector {
        let mut cells = [[f16::ZERO; STRIP]; 2];
        for side in 0..S::STRIPS {
            cells[side] = cast::<[u8; 2 * STRIP], _>(*self.units[side].last_chunk().expect("the unit has a tail"));
        }
        let floats = [simd.widen([&cells[0], &cells[1]])];
        let strips = cast_slice::<_, [u8; 4 * STRIP]>(&floats);
        simd.row_words([&strips[0], &strips[S::STRIPS - 1]])
    }

    /// The same two bytes, as an integer.
    #[inline(always)]
    pub fn last_short<S: Simd>(self, simd: S) -> S::Vector {
        let mut words = [[0; STRIP]; 2];
        for side in 0..S::STRIPS {
            let bytes = *self.units[side].last_chunk().expect("the unit has a tail");
            let shorts = cast::<[u8; 2 * STRIP], [u16; STRIP]>(bytes);
            for row in 0..STRIP {
                words[side][row] = u32::from(shorts[row]);
            }
        }
        simd.row_words([bytemuck::cast_ref(&words[0]), bytemuck::cast_ref(&words[1])])
    }
}

/// Constant for the types that are never packed, whose loops then have no such branch.
#[inline(always)]
fn is_packed(task: &MatMulTask, kind: BlockType) -> bool {
    Packing::suits(kind) && task.packing.is_some()
}

/// How many pairs of panels are unpacked together.
fn pairs<S: Simd, W: Weights<S>>(inputs: usize) -> usize {
    let fitting = UNPACKED_BYTES / (GROUP_BLOCKS * size_of::<W::Unpacked>());
    if inputs > W::TILE { fitting.clamp(1, MAX_PAIRS) } else { 1 }
}

pub fn strips_together<S: Simd, W: Weights<S>>(inputs: usize) -> usize {
    if inputs == 1 { STREAMS } else { pairs::<S, W>(inputs) * PAIR * S::STRIPS }
}

pub fn matmul<S: Simd, W: Weights<S>>(simd: S, task: MatMulTask, workspace: &mut Workspace, emit: &mut EmitStrips) {
    let strip_bytes = task.strip_bytes();
    let unit_bytes = Unit::of(W::KIND).bytes(GROUP_BLOCKS);
    let strips = task.strips.len() / strip_bytes;
    let groups = task.columns.div_ceil(GROUP);
    if let [input] = task.inputs {
        let expanded = workspace.room().take(STREAMS);
        return vectorized!(simd, stream::<S, W>(simd, &task, strips, cast_slice(input), expanded, emit));
    }
    let together = strips_together::<S, W>(task.inputs.len());
    for first in (0..strips).step_by(together) {
        let count = together.min(strips - first);
        let pairs = count.div_ceil(PAIR * S::STRIPS);
        let mut room = workspace.room();
        let unpacked: &mut [[W::Unpacked; GROUP_BLOCKS]] = room.take(pairs);
        let totals: &mut [[S::Vector; PAIR]] = room.take(task.inputs.len() * pairs);
        let expanded = room.take(S::STRIPS);
        bytemuck::fill_zeroes(totals);
        for group in 0..groups {
            let blocks = GROUP_BLOCKS.min(task.columns / BLOCK - group * GROUP_BLOCKS);
            // Unpacking fetches what the next unpacking reads.
            let ahead = if group + 1 < groups { unit_bytes } else { together * strip_bytes - group * unit_bytes };
            vectorized!(simd, {
                for index in 0..pairs * PAIR {
                    let strip = first + index * S::STRIPS;
                    let strips = [strip, strip + S::STRIPS - 1];
                    let panel = if is_packed(&task, W::KIND) {
                        Panel::expanded(simd, &task, W::KIND, strips, group, together, expanded)
                    } else {
                        Panel::new(&task, W::KIND, strips, group, ahead)
                    };
                    W::unpack(simd, panel, index % PAIR, &mut unpacked[index / PAIR][..blocks]);
                }
            });
            let mut tiles = Tiles::<S, W::Tiled> { simd, unpacked, group, blocks, inputs: task.inputs, totals };
            match W::TILE {
                12 => tiles.run::<12>(),
                6 => tiles.run::<6>(),
                _ => {}
            }
            if W::TILE >= 4 {
                tiles.run::<4>();
            }
            tiles.run::<2>();
            tiles.run::<1>();
        }
        vectorized!(simd, finish(simd, totals.as_flattened_mut()));
        for (input, results) in totals.chunks_exact(pairs).enumerate() {
            emit(input, first, &cast_slice(results)[..count * STRIP]);
        }
    }
}

/// Each stream goes through consecutive strips.
#[inline(always)]
fn stream<S: Simd, W: Weights<S>>(
    simd: S,
    task: &MatMulTask,
    strips: usize,
    input: &[W::Input],
    expanded: &mut [RawUnit],
    emit: &mut EmitStrips,
) {
    let length = strips.div_ceil(STREAMS);
    for first in 0..length {
        let streams = (strips - first).div_ceil(length).min(STREAMS);
        let count = streams.div_ceil(S::STRIPS);
        let mut totals = [simd.zero(); STREAMS];
        for (group, input) in input.chunks(GROUP_BLOCKS).enumerate() {
            let mut panels = [Panel::default(); STREAMS];
            for (p, expanded) in expanded.chunks_exact_mut(S::STRIPS).enumerate().take(count) {
                let strip = first + p * S::STRIPS * length;
                let strips = [strip, strip + (S::STRIPS - 1) * length];
                panels[p] = if is_packed(task, W::KIND) {
                    Panel::expanded(simd, task, W::KIND, strips, group, 1, expanded)
                } else {
                    Panel::new(task, W::KIND, strips, group, STREAM_AHEAD)
                };
            }
            let sums = W::stream(simd, &panels[..count], input);
            for p in 0..STREAMS / S::STRIPS {
                totals[p] = simd.add(totals[p], sums[p]);
            }
        }
        finish(simd, &mut totals);
        for (stream, results) in cast_slice(&totals).chunks_exact(STRIP).take(streams).enumerate() {
            emit(0, first + stream * length, results);
        }
    }
}

#[inline(always)]
fn finish<S: Simd>(simd: S, totals: &mut [S::Vector]) {
    for total in totals.iter_mut() {
        *total = simd.in_order(*total);
    }
    for result in cast_slice_mut(totals) {
        *result = settle(*result);
    }
}

/// The inputs that have yet to pass over an unpacked group.
struct Tiles<'a, S: Simd, W: Weights<S>> {
    simd: S,
    unpacked: &'a [[W::Unpacked; GROUP_BLOCKS]],
    group: usize,
    blocks: usize,
    inputs: &'a [&'a [u8]],
    /// `[input][pair]`
    totals: &'a mut [[S::Vector; PAIR]],
}

impl<S: Simd, W: Weights<S>> Tiles<'_, S, W> {
    /// Takes as many tiles of `T` inputs as there are.
    fn run<const T: usize>(&mut self) {
        let Self { simd, unpacked, group, blocks, .. } = *self;
        let start = group * GROUP_BLOCKS * size_of::<W::Input>();
        let bytes = blocks * size_of::<W::Input>();
        vectorized!(simd, {
            while let Some((rows, rest)) = self.inputs.split_first_chunk::<T>() {
                let mut inputs: [&[W::Input]; T] = [&[]; T];
                for t in 0..T {
                    inputs[t] = &cast_slice(&rows[t][start..][..bytes])[..blocks];
                }
                let totals = self.totals.split_off_mut(..T * unpacked.len()).expect("each input has totals");
                for (pair, weights) in unpacked.iter().enumerate() {
                    let sums = W::tile(simd, &weights[..blocks], inputs);
                    for t in 0..T {
                        let total = &mut totals[t * unpacked.len() + pair];
                        *total = [simd.add(total[0], sums[t][0]), simd.add(total[1], sums[t][1])];
                    }
                }
                self.inputs = rest;
            }
        });
    }
}
