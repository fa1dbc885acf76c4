//! Attention over one segment, for queries that share the conversion of its keys and values.
//!
//! A lane is a position for scores, and a dimension for values, so each sum keeps the order of its definition.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use outcore_ops::layout::{PAGE, PLANE, SEGMENT, STRIP};
use outcore_ops::scalar::Fold;
use outcore_ops::scalar::math::{LOWEST, exp, round11};

use super::floats::{F16, add_products, cell_values};
use super::lanes::{Simd, vectorized};
use crate::kernels::{LINE, Queries, Room};

/// The vectors that a tile of queries meets at once.
const SPAN: usize = 4;
const PAGES: usize = SEGMENT / PAGE;

/// Eight dimensions of a page's keys or values, for each position.
type Cells = [[f16; 8]; PAGE];

pub struct Attention<'a, 'q, S: Simd> {
    simd: S,
    queries: Queries<'q>,
    /// `[query][size]`
    heads: &'a [f32],
    /// A span of keys for each dimension, or of values for each position.
    converted: &'a mut [[S::Vector; SPAN]],
    /// Scores, and then probabilities.
    weights: &'a mut [[f32; SEGMENT]],
    folds: [Fold; Queries::MAX],
    /// `[query][spans]`
    vectors: &'a mut [[S::Vector; SPAN]],
    /// How many of the segment's positions each query sees.
    counts: [usize; Queries::MAX],
    /// The segment's pages as f16, unless they are stored so.
    plain: &'a mut [f16],
}

impl<'a, 'q, S: Simd> Attention<'a, 'q, S> {
    const WIDTH: usize = SPAN * S::LANES;

    pub fn new(simd: S, queries: Queries<'q>, room: &mut Room<'a>) -> Self {
        let count = queries.lengths.len();
        let heads = room.take(queries.heads.len());
        queries.heads.convert_to_f32_slice(heads);
        Self {
            simd,
            queries,
            heads,
            converted: room.take(queries.format.size.max(SEGMENT)),
            weights: room.take(count),
            folds: [Fold::EMPTY; Queries::MAX],
            vectors: room.take(count * queries.format.value_size().div_ceil(Self::WIDTH)),
            counts: [0; Queries::MAX],
            plain: room.take(if queries.format.is_plain() { 0 } else { PAGES * queries.format.halves() }),
        }
    }

    /// Returns the queries that see some of the segment, and so have a [`Self::result`].
    pub fn run(&mut self, segment: usize) -> Range<usize> {
        let Queries { lengths, format, page, .. } = self.queries;
        for (count, length) in self.counts.iter_mut().zip(lengths) {
            *count = length.saturating_sub(segment * SEGMENT).min(SEGMENT);
        }
        let seeing = self.seeing(0);
        if seeing.is_empty() {
            return seeing;
        }
        // Pages past the end repeat the last.
        let simd = self.simd;
        let last = (lengths[lengths.len() - 1] - 1) / PAGE;
        let page = |segment: usize, index: usize| page(last.min(segment * PAGES + index));
        if format.is_plain() {
            let pages = |segment| std::array::from_fn(|index| cast_slice(page(segment, index)));
            self.attend(segment, pages(segment), pages(segment + 1));
        } else {
            let plain = std::mem::take(&mut self.plain);
            let halves = format.halves();
            for (index, out) in plain.chunks_exact_mut(halves).enumerate() {
                let head = page(segment, index);
                vectorized!(
                    simd,
                    format.expand(
                        head,
                        out,
                        #[inline(always)]
                        |floats| simd.narrow(floats)
                    )
                );
            }
            let pages = std::array::from_fn(|index| cast_slice(&plain[index * halves..][..halves]));
            self.attend(segment, pages, pages);
            self.plain = plain;
        }
        seeing
    }

    /// `next` is fetched ahead.
    fn attend(&mut self, segment: usize, pages: [&[Cells]; PAGES], next: [&[Cells]; PAGES]) {
        let simd = self.simd;
        let size = self.queries.format.value_size();
        let seeing = self.seeing(0);
        let positions = self.counts[seeing.end - 1];
        for span in 0..positions.div_ceil(Self::WIDTH) {
            vectorized!(simd, self.convert_keys(&pages, span));
            self.tiles::<Scores>(self.seeing(span * Self::WIDTH), span);
        }
        vectorized!(simd, {
            for query in seeing.clone() {
                self.weights[query][..self.queries.hidden(query, segment)].fill(f32::NEG_INFINITY);
                self.folds[query] = softmax(simd, &mut self.weights[query], self.counts[query]);
            }
        });
        for span in 0..size.div_ceil(Self::WIDTH) {
            vectorized!(simd, self.convert_values(&pages[..positions.div_ceil(PAGE)], &next, span));
            self.tiles::<Values>(seeing.clone(), span);
        }
    }

    #[inline(always)]
    pub fn result(&self, query: usize) -> (Fold, &[f32]) {
        let size = self.queries.format.value_size();
        (self.folds[query], &cast_slice(&self.vectors[query * size.div_ceil(Self::WIDTH)..])[..size])
    }

    /// The queries that see this position of the segment.
    fn seeing(&self, position: usize) -> Range<usize> {
        let queries = self.queries.lengths.len();
        self.counts[..queries].partition_point(|&count| count <= position)..queries
    }

    /// Unwritten positions fill lanes of their own, which the softmax overwrites.
    #[inline(always)]
    fn convert_keys(&mut self, pages: &[&[Cells]; PAGES], span: usize) {
        let simd = self.simd;
        let size = self.queries.format.size;
        for vector in 0..SPAN {
            let position = span * Self::WIDTH + vector * S::LANES;
            let page = pages[position / PAGE];
            let (keys, values) = (&page[..size / 8], &page[page.len() - size / 8..]);
            for ((keys, values), out) in keys.iter().zip(values).zip(self.converted.as_chunks_mut::<8>().0) {
                for line in 0..S::STRIPS * PLANE / LINE {
                    simd.prefetch(values[position % PAGE..].as_ptr().cast::<u8>().wrapping_add(line * LINE));
                }
                let planes: &[[u8; PLANE]; 2] = bytemuck::cast_ref(keys);
                let dimensions =
                    cell_values::<S, F16>(simd, simd.words([&planes[position % PAGE / STRIP], &planes[1]]));
                for i in 0..8 {
                    out[i][vector] = dimensions[i];
                }
            }
        }
    }

    /// Unwritten positions fill rows of their own, which no query reaches. Dimensions past the end repeat the last.
    #[inline(always)]
    fn convert_values(&mut self, pages: &[&[Cells]], next: &[&[Cells]; PAGES], span: usize) {
        let simd = self.simd;
        let format = self.queries.format;
        let cells = format.value_size() / 8;
        let first = (format.sides() - 1) * cells;
        for ((page, next), out) in pages.iter().zip(next).zip(self.converted.as_chunks_mut::<PAGE>().0) {
            for vector in 0..SPAN {
                let cell = ((span * SPAN + vector) * S::STRIPS).min(cells - S::STRIPS);
                for line in 0..S::STRIPS * size_of::<Cells>() / LINE {
                    simd.prefetch(next[cell].as_ptr().cast::<u8>().wrapping_add(line * LINE));
                }
                let low = &page[first + cell];
                let high = &page[first + cell + S::STRIPS - 1];
                for position in 0..PAGE {
                    out[position][vector] = simd.widen([&low[position], &high[position]]);
                }
            }
        }
    }

    fn tiles<P: TileKernel>(&mut self, mut queries: Range<usize>, span: usize) {
        if S::REGISTERS >= 32 {
            self.tiles_of::<P, 6>(&mut queries, span);
        }
        self.tiles_of::<P, 3>(&mut queries, span);
        self.tiles_of::<P, 2>(&mut queries, span);
        self.tiles_of::<P, 1>(&mut queries, span);
    }

    fn tiles_of<P: TileKernel, const T: usize>(&mut self, queries: &mut Range<usize>, span: usize) {
        while queries.len() >= T {
            vectorized!(self.simd, P::tile::<S, T>(self, queries.start, span));
            queries.start += T;
        }
    }
}

/// Takes `T` queries, from `first` on, over the converted span.
trait TileKernel {
    fn tile<S: Simd, const T: usize>(attention: &mut Attention<S>, first: usize, span: usize);
}

struct Scores;

impl TileKernel for Scores {
    #[inline(always)]
    fn tile<S: Simd, const T: usize>(attention: &mut Attention<S>, first: usize, span: usize) {
        let simd = attention.simd;
        let size = attention.queries.format.size;
        let scale = attention.queries.scale;
        let heads = std::array::from_fn(|t| &attention.heads[(first + t) * size..]);
        let sums = add_products(simd, true, &attention.converted[..size], heads, [[simd.zero(); SPAN]; T]);
        for t in 0..T {
            let out: &mut [S::Vector; SPAN] = &mut cast_slice_mut(&mut attention.weights[first + t])[span];
            for p in 0..SPAN {
                out[p] = simd.in_order(simd.mul(sums[t][p], simd.splat_float(scale)));
            }
        }
    }
}

struct Values;

impl TileKernel for Values {
    #[inline(always)]
    fn tile<S: Simd, const T: usize>(attention: &mut Attention<S>, first: usize, span: usize) {
        let Attention { simd, converted, weights, vectors, counts, queries, .. } = attention;
        let simd = *simd;
        let shared = counts[first];
        let spans = queries.format.value_size().div_ceil(Attention::<S>::WIDTH);
        let rows = std::array::from_fn(|t| &weights[first + t][..]);
        let sums = add_products(simd, true, &converted[..shared], rows, [[simd.zero(); SPAN]; T]);
        for t in 0..T {
            vectors[(first + t) * spans + span] = sums[t];
        }
        // A weight of zero would not hide a NaN, so each query goes on alone to its own end.
        for query in first + 1..first + T {
            let own = shared..counts[query];
            let out = &mut vectors[query * spans + span];
            [*out] = add_products(simd, true, &converted[own.clone()], [&weights[query][own]], [*out]);
        }
    }
}

/// Turns the first `count` scores into probabilities.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32; SEGMENT], count: usize) -> Fold {
    let scores = &mut scores[..count.next_multiple_of(PAGE)];
    scores[count..].fill(f32::NEG_INFINITY);
    let mut maximums = [simd.splat_float(LOWEST)];
    for &vector in cast_slice(scores) {
        maximums[0] = simd.max(vector, maximums[0]);
    }
    let maximum = cast_slice(&maximums).iter().fold(LOWEST, |best, &x: &f32| if x > best { x } else { best });
    for score in scores.iter_mut() {
        *score = round11(exp(*score - maximum));
    }
    let pages = scores.as_chunks::<PAGE>().0.iter();
    Fold { maximum, sum: pages.fold(0.0, |sum, page| sum + page.iter().fold(0.0, |sum, weight| sum + weight)) }
}
