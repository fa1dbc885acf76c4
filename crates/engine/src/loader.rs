//! Moves weights from the model's files to their places, in pieces, on many threads.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use outcore_ops::layout::{STRIP, repack};
use outcore_ops::{Backend, Matrix, MatrixPlace, Place, Placement};

use crate::error::unless_interrupted;
use crate::{Bytes, Error, Model, Progress, workers};

const PIECE_BYTES: usize = 2 << 20;
/// More threads than this only wait for the disk and the link.
const MAX_THREADS: usize = 16;

/// The RAM that loading takes: for each thread a piece as stored, the same repacked, and the reader's own buffers.
pub(crate) fn buffer_bytes(threads: usize) -> Bytes {
    Bytes::of(threads.min(MAX_THREADS) * 3 * PIECE_BYTES)
}

/// Strips of one matrix of a stack, and where they go.
struct Piece<'a> {
    matrix: &'a Matrix,
    expert: usize,
    strips: Range<usize>,
    place: Place,
}

impl<'a> Piece<'a> {
    fn all(matrix: &'a Matrix, place: &MatrixPlace) -> impl Iterator<Item = Self> + use<'a> {
        let extents: Vec<(usize, Range<usize>, Place)> = match place {
            MatrixPlace::Rows(runs) => runs.iter().map(|run| (0, run.strips.clone(), run.place)).collect(),
            MatrixPlace::Experts(places) => {
                (0..).zip(places).map(|(i, &place)| (i, 0..matrix.strips(), place)).collect()
            }
        };
        let most = (PIECE_BYTES / matrix.strip_bytes()).max(1);
        extents.into_iter().flat_map(move |(expert, strips, place)| {
            strips.clone().step_by(most).map(move |first| Self {
                matrix,
                expert,
                strips: first..strips.end.min(first + most),
                place: place.after((first - strips.start) * matrix.strip_bytes()),
            })
        })
    }
}

pub(crate) fn load(
    model: &Model,
    backend: &dyn Backend,
    placement: &Placement,
    threads: usize,
    progress: Progress,
) -> Result<(), Error> {
    let graph = &model.graph;
    let total =
        graph.matrices.iter().map(|matrix| (matrix.stack * matrix.strips() * matrix.strip_bytes()) as u64).sum();
    unless_interrupted(progress(0, total))?;
    for (vector, &place) in graph.vectors.iter().zip(&placement.vectors) {
        let mut values = vec![0.0_f32; vector.length];
        model.file.read_f32(model.tensor(&vector.name), 0..1, &mut values)?;
        backend.write(place, bytemuck::cast_slice(&values))?;
    }

    let done = AtomicU64::new(0);
    let copy = |(stored, repacked): &mut (Vec<u8>, Vec<u8>), Piece { matrix, expert, strips, place }| {
        let tensor = model.tensor(&matrix.name);
        let [first, end] =
            [strips.start, strips.end].map(|strip| expert * matrix.rows + matrix.rows.min(strip * STRIP));
        let stored = prefix(stored, (end - first) * tensor.row_bytes());
        let repacked = prefix(repacked, strips.len() * matrix.strip_bytes());
        model.file.read_rows(tensor, first..end, stored)?;
        repack(matrix.kind, matrix.columns, stored, repacked);
        backend.write(place, repacked)?;
        done.fetch_add(repacked.len() as u64, Ordering::Relaxed);
        Ok(())
    };
    let pieces = graph.matrices.iter().zip(&placement.matrices).flat_map(|(matrix, place)| Piece::all(matrix, place));
    let mut report = || unless_interrupted(progress(done.load(Ordering::Relaxed), total));
    workers::share(threads.min(MAX_THREADS), pieces, copy, &mut report)?;
    report()
}

fn prefix(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    if buffer.len() < bytes {
        *buffer = vec![0; bytes.max(PIECE_BYTES)];
    }
    &mut buffer[..bytes]
}
