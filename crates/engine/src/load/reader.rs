//! Moves weights from the model's files to their places, in pieces, on many threads.

use std::ops::ControlFlow::Continue;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use outcore_formats::{BlockType, Files, dequantize, quantize};
use outcore_memory::{ExpertRead, Layout, Transition};
use outcore_ops::layout::{GROUP, STRIP};
use outcore_ops::{Error, ExpertLayer, Matrix, MatrixId, Place, RowRun, SlabIo, VectorId};

use crate::model::{Model, arrange};
use crate::progress::Progress;
use crate::runtime::{Buffers, IoPool, PIECE_BYTES, PieceBuffers, Runtime};

/// A little work is cut finer, down to the least that a disk reads at its full rate, so that it ends sooner.
const LEAST_PIECE_BYTES: usize = 256 << 10;
/// The weights that are read to time a disk.
const DISK_SAMPLE_BYTES: usize = 128 << 20;

/// Strips of one matrix of a stack, and the place that they go to.
#[derive(Clone)]
pub(crate) struct Extent {
    pub matrix: MatrixId,
    /// Its index in the stack.
    pub expert: usize,
    pub strips: Range<usize>,
    pub place: Option<Place>,
}

impl Extent {
    pub fn of_run(matrix: MatrixId, run: &RowRun) -> Self {
        Self { matrix, expert: 0, strips: run.strips.clone(), place: Some(run.place) }
    }

    /// A whole matrix that goes nowhere.
    pub fn unplaced(model: &Model, matrix: MatrixId, expert: usize) -> Self {
        Self { matrix, expert, strips: 0..model.graph.matrices[matrix.0].strips(), place: None }
    }

    /// `expert` is numbered through all layers.
    pub fn of_expert(model: &Model, layer: &ExpertLayer, expert: usize, slot: Place) -> Vec<Self> {
        let part = |&(matrix, offset): &(MatrixId, usize)| Self {
            place: Some(slot.after(offset)),
            ..Self::unplaced(model, matrix, expert - layer.experts.start)
        };
        layer.matrices.iter().map(part).collect()
    }
}

/// Is given a piece, its rows as a file stores its type, and a buffer of its own.
type Visit<'a> = &'a (dyn Fn(&Extent, &[u8], &mut Vec<u8>) -> Result<(), Error> + Sync);

/// Reads a model's matrices, on the runtime's threads and through its buffers.
pub(crate) struct WeightReader {
    model: Model,
    files: Files,
    io_pool: IoPool,
    buffers: Arc<Buffers<PieceBuffers>>,
}

impl WeightReader {
    /// Reads that are `direct` go round the system's cache, which a model that is larger than RAM would only flush.
    pub fn new(runtime: &Runtime, model: &Model, direct: bool) -> Result<Self, Error> {
        Ok(Self {
            model: model.clone(),
            files: model.file.files(direct)?,
            io_pool: runtime.io_pool().clone(),
            buffers: runtime.piece_buffers().clone(),
        })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    fn matrix(&self, extent: &Extent) -> &Matrix {
        &self.model.graph.matrices[extent.matrix.0]
    }

    fn stored_strip_bytes(&self, extent: &Extent) -> usize {
        STRIP * self.model.stored_kind(self.matrix(extent)).bytes(self.matrix(extent).columns)
    }

    /// How many reads can be in flight.
    pub fn depth(&self) -> usize {
        self.buffers.count()
    }

    /// Cuts extents into pieces of at most `piece_bytes`, or of one strip.
    pub fn pieces(&self, extents: &[Extent], piece_bytes: usize) -> impl Iterator<Item = Extent> {
        extents.iter().flat_map(move |extent| {
            let most = (piece_bytes / self.stored_strip_bytes(extent).max(self.matrix(extent).strip_bytes())).max(1);
            let each = extent.strips.len().div_ceil(extent.strips.len().div_ceil(most).max(1)).max(1);
            extent.strips.clone().step_by(each).map(move |first| {
                let skipped = (first - extent.strips.start) * self.matrix(extent).strip_bytes();
                let place = extent.place.map(|place| place.after(skipped));
                Extent { strips: first..extent.strips.end.min(first + each), place, ..*extent }
            })
        })
    }

    fn read_piece(&self, piece: &Extent, visit: Visit) -> Result<(), Error> {
        let (matrix, Range { start, end }) = (self.matrix(piece), piece.strips.clone());
        let [first, end] = [start, end].map(|strip| piece.expert * matrix.rows + matrix.rows.min(strip * STRIP));
        let tensor = &self.model.rows_of(matrix);
        self.buffers.with(|buffers| {
            let stored = prefix(&mut buffers.stored, (end - first) * tensor.row_bytes());
            self.files.read_rows(tensor, first..end, stored)?;
            visit(piece, narrow(stored, tensor.kind, matrix.kind), &mut buffers.repacked)
        })
    }

    /// Gives each piece of the extents to `visit`.
    pub fn read(&self, extents: &[Extent], visit: Visit, progress: Progress) -> Result<(), Error> {
        let total: usize = extents.iter().map(|extent| extent.strips.len() * self.stored_strip_bytes(extent)).sum();
        let piece_bytes = (total / self.depth()).clamp(LEAST_PIECE_BYTES, PIECE_BYTES);
        let done = AtomicU64::new(0);
        let read = |piece: Extent| {
            self.read_piece(&piece, visit)?;
            done.fetch_add((piece.strips.len() * self.stored_strip_bytes(&piece)) as u64, Ordering::Relaxed);
            Ok(())
        };
        let mut report = || {
            let flow = progress(done.load(Ordering::Relaxed), total as u64);
            flow.continue_value().ok_or(Error::File(outcore_formats::Error::Interrupted))
        };
        report()?;
        let threads = self.depth().min(total.div_ceil(piece_bytes)).max(1);
        self.io_pool.share(threads, self.pieces(extents, piece_bytes), read, &mut report)?;
        report()
    }

    /// Puts the extents in their places.
    pub fn fill(&self, slabs: &dyn SlabIo, extents: &[Extent], progress: Progress) -> Result<(), Error> {
        self.read(extents, &|piece, stored, buffer| self.place(slabs, piece, stored, buffer), progress)
    }

    /// Puts one of [`Self::pieces`] in its place, on the caller's thread.
    pub fn fill_piece(&self, slabs: &dyn SlabIo, piece: &Extent) -> Result<(), Error> {
        self.read_piece(piece, &|piece, stored, buffer| self.place(slabs, piece, stored, buffer))
    }

    fn place(&self, slabs: &dyn SlabIo, piece: &Extent, stored: &[u8], buffer: &mut Vec<u8>) -> Result<(), Error> {
        let matrix = self.matrix(piece);
        let strips = prefix(buffer, piece.strips.len() * matrix.strip_bytes());
        arrange(matrix, stored, strips)?;
        piece.place.map_or(Ok(()), |place| slabs.write(place, strips))
    }

    /// Reads what a transition to `layout` leaves to the files.
    pub fn load(
        &self,
        slabs: &dyn SlabIo,
        layout: &Layout,
        transition: &Transition,
        progress: Progress,
    ) -> Result<(), Error> {
        for (vector, &place) in layout.decode.placement.vectors.iter().enumerate().filter(|_| transition.reads_vectors)
        {
            slabs.write(place, bytemuck::cast_slice(&self.model.vector(VectorId(vector))?))?;
        }
        let mut extents: Vec<Extent> =
            transition.row_reads.iter().map(|(matrix, run)| Extent::of_run(*matrix, run)).collect();
        let layers = transition.experts.layers();
        for &ExpertRead { expert, slot } in &transition.expert_reads {
            let layer = &layers[layers.partition_point(|layer| layer.experts.end <= expert)];
            extents.extend(Extent::of_expert(&self.model, layer, expert, slot));
        }
        // A disk reads fastest in the file's own order.
        extents.sort_by_key(|extent| (extent.matrix.0, extent.expert));
        self.fill(slabs, &extents, progress)
    }

    /// The bytes a second at which it gets some of the model's last matrices from disk.
    pub fn disk_rate(&self) -> Result<f64, Error> {
        let matrices = 0..self.model.graph.matrices.len();
        // The first reads also start threads and touch buffers, which steps do only once.
        self.rate_of(matrices.clone(), self.depth() * PIECE_BYTES)?;
        self.rate_of(matrices.rev(), DISK_SAMPLE_BYTES)
    }

    /// Times a read of about so many bytes, from these matrices in turn.
    fn rate_of(&self, matrices: impl Iterator<Item = usize>, sample_bytes: usize) -> Result<f64, Error> {
        let mut extents = Vec::new();
        let mut bytes = 0;
        for index in matrices {
            let matrix = &self.model.graph.matrices[index];
            let strips = matrix.strips().min(sample_bytes.saturating_sub(bytes).div_ceil(matrix.strip_bytes()));
            extents.push(Extent { strips: 0..strips, ..Extent::unplaced(&self.model, MatrixId(index), 0) });
            bytes += strips * matrix.strip_bytes();
        }
        let started = Instant::now();
        self.read(&extents, &|_, _, _| Ok(()), &mut |_, _| Continue(()))?;
        Ok(bytes as f64 / started.elapsed().as_secs_f64())
    }
}

/// Turns blocks into those of a smaller type, where they are. The values must be whole blocks of both.
fn narrow(bytes: &mut [u8], from: BlockType, to: BlockType) -> &[u8] {
    if from == to {
        return bytes;
    }
    let (block_values, block_bytes) = from.block();
    let count = bytes.len() / block_bytes * block_values;
    let mut values = [0.0; 4 * GROUP];
    for first in (0..count).step_by(values.len()) {
        let end = count.min(first + values.len());
        dequantize(from, &bytes[from.bytes(first)..from.bytes(end)], &mut values[..end - first]);
        quantize(to, &values[..end - first], &mut bytes[to.bytes(first)..to.bytes(end)]);
    }
    &bytes[..to.bytes(count)]
}

fn prefix(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    if buffer.len() < bytes {
        *buffer = vec![0; bytes.max(PIECE_BYTES)];
    }
    &mut buffer[..bytes]
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    #[test]
    fn blocks_of_any_size_are_narrowed_where_they_are() {
        for (from, to) in [(BlockType::Q6_K, BlockType::Q2_K), (BlockType::BF16, BlockType::Q4_0)] {
            let mut stored = Random(1).weights(from, GROUP, 11);
            let mut values = vec![0.0; 11 * GROUP];
            dequantize(from, &stored, &mut values);
            let mut expected = vec![0; to.bytes(values.len())];
            quantize(to, &values, &mut expected);
            assert_eq!(narrow(&mut stored, from, to), expected);
        }
    }
}
