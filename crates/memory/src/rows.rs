//! Where dense matrices are cut among the tiers. The matrices of a product are cut as one, since they run together.

use std::ops::Range;

use outcore_ops::{Graph, MatMulGroup, Matrix, MatrixId, Rows};

use crate::arena::granules;

/// A dense matrix is cut only at multiples of this many strips. Those are whole granules, so a cut costs no bytes.
pub(crate) const CUT_STRIPS: usize = 16;
/// A product loses little to RAM if the large ones lose this many times as much.
const LITTLE_LOSS: usize = 2;

/// A product as a list of the pieces that a tier takes whole.
pub(crate) struct Pieces<'a> {
    matrices: Vec<MatrixPieces<'a>>,
    /// The bytes before each piece, and then of all.
    starts: Vec<usize>,
    /// Whether every token goes through the product, and not only those that give logits.
    pub takes_all_tokens: bool,
}

/// One matrix of a product, and which of the product's pieces it has.
struct MatrixPieces<'a> {
    id: MatrixId,
    matrix: &'a Matrix,
    pieces: Range<usize>,
}

/// Some pieces of one matrix.
#[derive(Clone)]
pub(crate) struct Span {
    pub matrix: MatrixId,
    pub strips: Range<usize>,
    pub pieces: Range<usize>,
    pub bytes: usize,
}

impl<'a> Pieces<'a> {
    pub fn all(graph: &'a Graph) -> Vec<Self> {
        let cut = |MatMulGroup { input, matrices }| Self::of(graph, matrices, graph.shape(input).rows != Rows::Outputs);
        graph.matmul_groups().into_iter().map(cut).collect()
    }

    pub fn of(graph: &'a Graph, matrices: Vec<MatrixId>, takes_all_tokens: bool) -> Self {
        let mut starts = vec![0];
        let mut add = |id: MatrixId| {
            let matrix = &graph.matrices[id.0];
            let first = starts.len() - 1;
            for strip in (0..matrix.strips()).step_by(CUT_STRIPS) {
                let bytes = granules(CUT_STRIPS.min(matrix.strips() - strip) * matrix.strip_bytes());
                starts.push(starts[starts.len() - 1] + bytes);
            }
            MatrixPieces { id, matrix, pieces: first..starts.len() - 1 }
        };
        let matrices = matrices.into_iter().map(&mut add).collect();
        Self { matrices, starts, takes_all_tokens }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn bytes(&self, pieces: Range<usize>) -> usize {
        self.starts[pieces.end] - self.starts[pieces.start]
    }

    pub fn total(&self) -> usize {
        self.bytes(0..self.count())
    }

    pub fn longest(&self) -> usize {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    /// The end of the most pieces from `first` on that fit in `room`.
    fn fitting(&self, first: usize, room: usize) -> usize {
        self.starts.partition_point(|&start| start <= self.starts[first].saturating_add(room)) - 1
    }

    /// The start of the most pieces before `end` that fit in `room`.
    pub fn tail(&self, end: usize, room: usize) -> usize {
        self.starts.partition_point(|&start| start < self.starts[end].saturating_sub(room))
    }

    /// The first of `pieces` that are of one matrix and fit in `room`, if any do.
    pub fn span(&self, pieces: Range<usize>, room: usize) -> Option<Span> {
        let MatrixPieces { id, matrix, pieces: own } =
            self.matrices.iter().find(|it| it.pieces.contains(&pieces.start))?;
        let pieces = pieces.start..pieces.end.min(own.end).min(self.fitting(pieces.start, room));
        let [first, end] =
            [pieces.start, pieces.end].map(|piece| matrix.strips().min((piece - own.start) * CUT_STRIPS));
        (first < end).then(|| Span { matrix: *id, strips: first..end, bytes: self.bytes(pieces.clone()), pieces })
    }

    /// All of `pieces`, in spans of at most `limit`, which no single piece passes.
    pub fn spans(&self, mut pieces: Range<usize>, limit: usize) -> impl Iterator<Item = Span> {
        std::iter::from_fn(move || self.span(pieces.clone(), limit).inspect(|span| pieces.start = span.pieces.end))
    }
}

/// The largest value up to `most` that `holds` for, given that it holds for 0.
fn largest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = most + 1;
    while high - low > 1 {
        let middle = low.midpoint(high);
        if holds(middle) {
            low = middle;
        } else {
            high = middle;
        }
    }
    low
}

/// How many pieces of each product `room` holds. The largest products are the ones that leave VRAM, and those that
/// would lose little stay whole, so that a step has few hand-overs, each with much to do.
pub(crate) fn cut_largest(products: &[Pieces], room: usize) -> Vec<usize> {
    let all: Vec<usize> = products.iter().map(Pieces::count).collect();
    let kept = cut_evenly(products, &all, room);
    let lost: Vec<usize> = products.iter().zip(&kept).map(|(it, &kept)| it.bytes(kept..it.count())).collect();
    let mut by_loss = Vec::from_iter(0..products.len());
    by_loss.sort_by_key(|&index| lost[index]);
    let losing = &by_loss[by_loss.partition_point(|&index| lost[index] == 0)..];
    let little = losing.get(losing.len() * 3 / 4).map_or(0, |&large| lost[large] / LITTLE_LOSS);
    let mut whole = vec![0; products.len()];
    let mut left = room;
    for index in by_loss.into_iter().filter(|&index| lost[index] <= little) {
        if let Some(rest) = left.checked_sub(products[index].total()) {
            whole[index] = all[index];
            left = rest;
        }
    }
    let others: Vec<usize> = all.iter().zip(&whole).map(|(all, whole)| all - whole).collect();
    cut_evenly(products, &others, left).into_iter().zip(whole).map(|(cut, whole)| cut + whole).collect()
}

/// How many pieces of each product `room` holds, if all keep the same bytes, but none more than its `most` pieces.
pub(crate) fn cut_evenly(products: &[Pieces], most: &[usize], room: usize) -> Vec<usize> {
    if products.iter().zip(most).map(|(product, &most)| product.bytes(0..most)).sum::<usize>() <= room {
        return most.to_vec();
    }
    let kept =
        |bytes_each| products.iter().zip(most).map(move |(it, &most)| (it, it.fitting(0, bytes_each).min(most), most));
    let held = |bytes_each| kept(bytes_each).map(|(product, kept, _)| product.bytes(0..kept)).sum::<usize>();
    let bytes_each =
        largest(products.iter().map(Pieces::total).max().unwrap_or(0), |bytes_each| held(bytes_each) <= room);
    let mut left = room - held(bytes_each);
    let one_more = |(product, kept, most): (&Pieces, usize, usize)| {
        let end = product.fitting(kept, left).min(kept + 1).min(most);
        left -= product.bytes(kept..end);
        end
    };
    kept(bytes_each).map(one_more).collect()
}

/// The ends of products, which a step reads from disk into two staging buffers in RAM by turns.
pub(crate) struct RowsOnDisk {
    /// The first piece of each product that is on disk.
    pub starts: Vec<usize>,
    /// The bytes of each staging buffer.
    pub disk_staging_bytes: usize,
    /// The bytes of the staging buffers, and of the pieces that stay in RAM.
    pub ram_bytes: usize,
}

impl RowsOnDisk {
    /// Leaves on disk what `room` in RAM cannot hold, or else what takes the least RAM. `in_vram` pieces need none.
    pub fn new(products: &[Pieces], in_vram: &[usize], room: usize, slab_limit: usize) -> Self {
        let outside = || products.iter().zip(in_vram.iter().copied());
        let with = |most: usize| {
            let starts: Vec<usize> =
                outside().map(|(product, first)| product.tail(product.count(), most).max(first)).collect();
            let cuts = || outside().zip(&starts);
            let disk_staging_bytes =
                cuts().map(|((product, _), &cut)| product.bytes(cut..product.count())).max().unwrap_or(0);
            let kept: usize = cuts().map(|((product, first), &cut)| product.bytes(first..cut)).sum();
            Self { starts, disk_staging_bytes, ram_bytes: kept + 2 * disk_staging_bytes }
        };
        // Larger staging buffers save RAM while more than two products fill them.
        let mut sizes: Vec<usize> = outside().map(|(product, first)| product.bytes(first..product.count())).collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        let most = sizes.get(2).map_or(0, |&third| third.min(slab_limit));
        let none = with(0);
        let least = with(most);
        if none.ram_bytes <= room.max(least.ram_bytes) {
            return none;
        } else if least.ram_bytes > room {
            return least;
        }
        with(most - largest(most, |less| with(most - less).ram_bytes <= room))
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::probe::Probe;

    use super::*;

    #[test]
    fn any_room_is_filled_and_fewer_products_are_cut_than_evenly() {
        let graph = Probe { width: 1024, query_heads: 8, vocabulary: 1000, ..Probe::default() }.graph();
        let products = Pieces::all(&graph);
        let total = products.iter().map(Pieces::total).sum();
        let longest = products.iter().map(Pieces::longest).max();
        let cuts = |kept: &[usize]| products.iter().zip(kept).filter(|&(it, &kept)| kept < it.count()).count();
        let all: Vec<_> = products.iter().map(Pieces::count).collect();
        let mut spared = 0;
        for room in (0..total).step_by(total / 200) {
            let kept = cut_largest(&products, room);
            let held: usize = products.iter().zip(&kept).map(|(product, &kept)| product.bytes(0..kept)).sum();
            assert!(held <= room && room - held < longest.unwrap(), "{held} in {room}");
            spared += cuts(&cut_evenly(&products, &all, room)).saturating_sub(cuts(&kept));
        }
        assert!(spared > 50, "{spared}");
        assert_eq!(cuts(&cut_largest(&products, total)), 0);
    }
}
