//! Moves weights from the model's files to their places, in pieces, on many threads.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use outcore_formats::{BlockType, Files, dequantize, quantize};
use outcore_memory::Layout;
use outcore_ops::layout::{BLOCK, STRIP, repack};
use outcore_ops::{Error, ExpertLayer, Matrix, MatrixId, Path, Place, RowRun, VectorId, Writer, packing};

use crate::{Bytes, Model, Progress, workers};

/// A little work is cut finer, down to the least that a disk reads at its full rate, so that it ends sooner.
const PIECE_BYTES: usize = 2 << 20;
const LEAST_PIECE_BYTES: usize = 256 << 10;
/// More threads than this only wait for the disk and the link.
pub(crate) const MAX_THREADS: usize = 16;

/// The RAM that loading takes: for each thread a piece as stored, the same repacked, and the reader's own buffers.
pub(crate) fn buffer_bytes(threads: usize) -> Bytes {
    Bytes::of(threads.min(MAX_THREADS) * 3 * PIECE_BYTES)
}

/// Strips of one matrix of a stack, and each place that they go to.
#[derive(Clone)]
pub(crate) struct Extent {
    pub matrix: MatrixId,
    /// Its index in the stack.
    pub expert: usize,
    pub strips: Range<usize>,
    pub places: Vec<Place>,
}

impl Extent {
    pub fn of_run(matrix: MatrixId, run: &RowRun) -> Self {
        Self { matrix, expert: 0, strips: run.strips.clone(), places: vec![run.place] }
    }

    /// A whole matrix that goes nowhere.
    pub fn unplaced(model: &Model, matrix: MatrixId, expert: usize) -> Self {
        Self { matrix, expert, strips: 0..model.graph.matrices[matrix.0].strips(), places: Vec::new() }
    }

    /// `expert` is numbered through all layers.
    pub fn of_expert(model: &Model, layer: &ExpertLayer, expert: usize, slots: Vec<Place>) -> Vec<Self> {
        let part = |&(matrix, offset): &(MatrixId, usize)| Self {
            places: slots.iter().map(|slot| slot.after(offset)).collect(),
            ..Self::unplaced(model, matrix, expert - layer.experts.start)
        };
        layer.matrices.iter().filter(|_| !slots.is_empty()).map(part).collect()
    }
}

#[derive(Default)]
struct Buffers {
    stored: Vec<u8>,
    repacked: Vec<u8>,
}

/// Is given a piece, its rows as a file stores its type, and a buffer of its own.
type Visit<'a> = &'a (dyn Fn(&Extent, &[u8], &mut Vec<u8>) -> Result<(), Error> + Sync);

/// Reads a model's matrices. Callers take turns, so that there are never more buffers than [`buffer_bytes`] allows.
pub(crate) struct Reader {
    model: Model,
    files: Files,
    buffers: Mutex<Vec<Buffers>>,
}

impl Reader {
    /// Reads that are `direct` go round the system's cache, which a model that is larger than RAM would only flush.
    pub fn new(model: &Model, threads: usize, direct: bool) -> Result<Self, Error> {
        let buffers = Mutex::new((0..threads.min(MAX_THREADS)).map(|_| Buffers::default()).collect());
        Ok(Self { model: model.clone(), files: model.file.files(direct)?, buffers })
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

    /// Gives each piece of the extents to `visit`.
    pub fn read(&self, extents: &[Extent], visit: Visit, progress: Progress) -> Result<(), Error> {
        let mut buffers = self.buffers.lock().expect("a reader panicked");
        let total: usize = extents.iter().map(|extent| extent.strips.len() * self.stored_strip_bytes(extent)).sum();
        let piece_bytes = (total / buffers.len()).clamp(LEAST_PIECE_BYTES, PIECE_BYTES);
        let pieces = extents.iter().flat_map(|extent| {
            let most = (piece_bytes / self.stored_strip_bytes(extent).max(self.matrix(extent).strip_bytes())).max(1);
            extent.strips.clone().step_by(most).map(move |first| {
                let skipped = (first - extent.strips.start) * self.matrix(extent).strip_bytes();
                let places = extent.places.iter().map(|place| place.after(skipped)).collect();
                Extent { strips: first..extent.strips.end.min(first + most), places, ..*extent }
            })
        });
        let done = AtomicU64::new(0);
        let read = |buffers: &mut Buffers, piece: Extent| {
            let (matrix, Range { start, end }) = (self.matrix(&piece), piece.strips.clone());
            let [first, end] = [start, end].map(|strip| piece.expert * matrix.rows + matrix.rows.min(strip * STRIP));
            let tensor = &self.model.rows_of(matrix);
            let stored = prefix(&mut buffers.stored, (end - first) * tensor.row_bytes());
            self.files.read_rows(tensor, first..end, stored)?;
            visit(&piece, narrow(stored, tensor.kind, matrix.kind), &mut buffers.repacked)?;
            done.fetch_add((piece.strips.len() * self.stored_strip_bytes(&piece)) as u64, Ordering::Relaxed);
            Ok(())
        };
        let mut report = || {
            let flow = progress(done.load(Ordering::Relaxed), total as u64);
            flow.continue_value().ok_or(Error::File(outcore_formats::Error::Interrupted))
        };
        report()?;
        let threads = buffers.len().min(total.div_ceil(piece_bytes)).max(1);
        workers::share(&mut buffers[..threads], pieces, read, &mut report)?;
        report()
    }

    /// Puts the extents in their places.
    pub fn fill(&self, writer: &dyn Writer, extents: &[Extent], progress: Progress) -> Result<(), Error> {
        let place = |piece: &Extent, stored: &[u8], buffer: &mut Vec<u8>| {
            let matrix = self.matrix(piece);
            let strips = prefix(buffer, piece.strips.len() * matrix.strip_bytes());
            arrange(matrix, stored, strips)?;
            piece.places.iter().try_for_each(|&place| writer.write(place, strips))
        };
        self.read(extents, &place, progress)
    }

    /// Fills all that a layout holds from the start, or all but its `experts`.
    pub fn load(&self, writer: &dyn Writer, layout: &Layout, experts: bool, progress: Progress) -> Result<(), Error> {
        let (model, placement) = (&self.model, &layout.largest().placement);
        for (vector, &place) in placement.vectors.iter().enumerate() {
            writer.write(place, bytemuck::cast_slice(&model.vector(VectorId(vector))?))?;
        }
        let mut extents = Vec::new();
        for (matrix, runs) in placement.matrices.iter().enumerate() {
            let held = runs.iter().filter(|run| run.path != Path::Supplied);
            extents.extend(held.map(|run| Extent::of_run(MatrixId(matrix), run)));
        }
        for layer in layout.experts.layers().iter().filter(|_| experts) {
            for expert in layer.experts.clone() {
                extents.extend(Extent::of_expert(model, layer, expert, layout.experts.copies(expert).collect()));
            }
        }
        // A disk reads fastest in the file's own order.
        extents.sort_by_key(|extent| extent.matrix.0);
        self.fill(writer, &extents, progress)
    }
}

/// Turns whole rows, as a file stores them, into a matrix's strips.
pub(crate) fn arrange(matrix: &Matrix, stored: &[u8], strips: &mut [u8]) -> Result<(), Error> {
    let Matrix { kind, columns, ref name, .. } = *matrix;
    let changed = |_| Error::Device(format!("{name} changed while the model was loading\n  load it again"));
    match matrix.packing {
        Some(room) => packing::pack(kind, columns, room, stored, strips).map_err(changed)?,
        None => repack(kind, columns, stored, strips),
    }
    Ok(())
}

/// Turns blocks into those of a smaller type, where they are. Unless the types are equal, each has at most [`BLOCK`] values.
fn narrow(bytes: &mut [u8], from: BlockType, to: BlockType) -> &[u8] {
    if from == to {
        return bytes;
    }
    let (count, mut values) = (bytes.len() / from.bytes(BLOCK) * BLOCK, [0.0; 32 * BLOCK]);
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
