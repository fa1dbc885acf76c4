//! How a tensor's rows are gathered from the files. Sources nest, and each reads only what a range of rows needs.

use std::ops::Range;
use std::sync::Arc;

use crate::disk::Shard;
use crate::model_file::{chunks, read_f32};
use crate::planes::{Planes, side_by_side};
use crate::selection::Selection;
use crate::tensor::split;
use crate::{Error, Tensor, dequantize, quantize};

/// A run of up to this size is cheaper to copy out of a larger read than to read alone.
const SHORT_BYTES: usize = 64 << 10;

/// A byte in one of the model's files.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileOffset {
    pub shard: usize,
    pub offset: u64,
}

impl FileOffset {
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }

    pub fn read(self, shards: &[Shard], skip: usize, out: &mut [u8]) -> Result<(), Error> {
        shards[self.shard].read_at(self.offset + skip as u64, out)
    }

    /// Reads `items` of the signed integers from here on, which have 4 or 8 bytes each.
    pub fn read_integers(self, shards: &[Shard], size: usize, items: Range<usize>) -> Result<Vec<i64>, Error> {
        let mut bytes = vec![0; items.len() * size];
        self.read(shards, items.start * size, &mut bytes)?;
        Ok(match size {
            4 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// All rows, one after another.
    Whole(FileOffset),
    /// As `Whole`, for blocks of MXFP4 that have neighbouring codes in each byte.
    NeighbouringCodes(FileOffset),
    /// Each matrix of the stack in a place of its own.
    Matrices(Arc<[FileOffset]>),
    /// Each matrix of the stack as quantized safetensors hold it.
    Planes(Arc<[Planes]>),
    /// GGUF's blocks without the factor that starts them in the view. That is 1, or a vector has it for each matrix.
    Factored { blocks: FileOffset, factors: Option<Arc<Tensor>> },
    /// The rows of several matrices, each with the number of its first row.
    Joined(Arc<[(usize, Tensor)]>),
    /// The columns of two matrices of one type, side by side.
    Beside(Arc<[Tensor; 2]>),
    /// A tensor of another model, whose files are here from this shard on.
    Borrowed { first_shard: usize, tensor: Arc<Tensor> },
    /// Signed integers of `size` bytes, which the view has as F32.
    Integers { at: FileOffset, size: usize },
    /// Bytes that no file holds.
    Computed(Arc<[u8]>),
    /// Rows of each matrix of another tensor.
    Rows(Arc<Tensor>, Selection),
    /// Values of each row of another tensor, in whole blocks.
    Columns(Arc<Tensor>, Selection),
    /// The transpose of each matrix of another tensor, which is not quantized. Any row takes a pass over its whole
    /// matrix.
    Transposed(Arc<Tensor>),
    /// All rows of another tensor, in a stack of another height.
    Reshaped(Arc<Tensor>),
    /// A function of each value of another tensor, in the view's type.
    Mapped(Arc<Tensor>, fn(f32) -> f32),
}

impl Tensor {
    pub(crate) fn read(&self, shards: &[Shard], rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        let row_bytes = self.row_bytes();
        let start = rows.start;
        assert!(rows.start <= rows.end && rows.end <= self.rows * self.stack, "{} lacks {rows:?}", self.name);
        assert_eq!(out.len(), rows.len() * row_bytes, "the room for rows {rows:?} of {}", self.name);
        if rows.is_empty() {
            return Ok(());
        }
        let in_out = move |row: usize| (row - start) * row_bytes;
        match &self.source {
            Source::Whole(location) => location.read(shards, start * row_bytes, out)?,
            Source::NeighbouringCodes(location) => {
                location.read(shards, start * row_bytes, out)?;
                for [_scale, codes @ ..] in out.as_chunks_mut::<17>().0 {
                    *codes = side_by_side(*codes);
                }
            }
            Source::Matrices(matrix_offsets) => {
                for (matrix, run) in split(rows, self.rows) {
                    let out = &mut out[in_out(run.start)..in_out(run.end)];
                    matrix_offsets[matrix].read(shards, run.start % self.rows * row_bytes, out)?;
                }
            }
            Source::Planes(matrices) => {
                for (matrix, run) in split(rows, self.rows) {
                    let first = matrix * self.rows;
                    let out = &mut out[in_out(run.start)..in_out(run.end)];
                    matrices[matrix].read(shards, run.start - first..run.end - first, out)?;
                }
            }
            Source::Factored { blocks, factors } => {
                let mut values = vec![1.0; factors.as_ref().map_or(1, |factors| factors.columns)];
                factors.as_ref().map(|factors| read_f32(shards, factors, 0..1, &mut values)).transpose()?;
                for (matrix, run) in split(rows, self.rows) {
                    let out = &mut out[in_out(run.start)..in_out(run.end)];
                    self.read_factored(shards, *blocks, run.start, values[matrix % values.len()], out)?;
                }
            }
            Source::Joined(parts) => {
                let skipped = parts.partition_point(|(first, _)| *first <= start) - 1;
                for (first, part) in parts[skipped..].iter().take_while(|(first, _)| *first < rows.end) {
                    let run = start.max(*first)..rows.end.min(first + part.rows);
                    part.read(
                        shards,
                        run.start - first..run.end - first,
                        &mut out[in_out(run.start)..in_out(run.end)],
                    )?;
                }
            }
            Source::Beside(halves) => {
                for (half, skip) in halves.iter().zip([0, halves[0].row_bytes()]) {
                    half.visit(shards, rows.clone(), |row, stored| {
                        out[in_out(row) + skip..][..stored.len()].copy_from_slice(stored);
                    })?;
                }
            }
            Source::Borrowed { first_shard, tensor } => tensor.read(&shards[*first_shard..], rows, out)?,
            Source::Integers { at, size } => {
                let numbers = at.read_integers(shards, *size, start * self.columns..rows.end * self.columns)?;
                for (number, out) in numbers.into_iter().zip(out.as_chunks_mut().0) {
                    if number.unsigned_abs() > 1 << f32::MANTISSA_DIGITS {
                        let cause = format!("the table {} holds {number}, which is too large for an index", self.name);
                        return Err(Error::damaged(&shards[at.shard].path, cause));
                    }
                    *out = (number as f32).to_le_bytes();
                }
            }
            Source::Computed(bytes) => out.copy_from_slice(&bytes[start * row_bytes..rows.end * row_bytes]),
            Source::Rows(whole, selection) => {
                let runs = split(rows, self.rows).flat_map(|(matrix, run)| {
                    let first = matrix * self.rows;
                    let stored = matrix * whole.rows;
                    let runs = selection.runs(run.start - first..run.end - first);
                    runs.map(move |(row, from)| (in_out(first + row), stored + from.start..stored + from.end))
                });
                whole.gather(shards, runs.collect(), out)?;
            }
            Source::Columns(whole, selection) => {
                let bytes = |values: usize| self.kind.bytes(values);
                let runs: Vec<_> = selection.runs(0..self.columns).collect();
                whole.visit(shards, rows, |row, stored| {
                    for (column, from) in &runs {
                        let values = &stored[bytes(from.start)..bytes(from.end)];
                        out[in_out(row) + bytes(*column)..][..values.len()].copy_from_slice(values);
                    }
                })?;
            }
            Source::Transposed(whole) => {
                let size = self.kind.bytes(1);
                for (matrix, run) in split(rows, self.rows) {
                    let out = &mut out[in_out(run.start)..in_out(run.end)];
                    whole.visit(shards, matrix * whole.rows..(matrix + 1) * whole.rows, |column, stored| {
                        let values = stored[run.start % self.rows * size..].chunks_exact(size);
                        for (row, value) in out.chunks_exact_mut(row_bytes).zip(values) {
                            row[column % whole.rows * size..][..size].copy_from_slice(value);
                        }
                    })?;
                }
            }
            Source::Reshaped(whole) => whole.read(shards, rows, out)?,
            Source::Mapped(whole, function) => {
                let mut values = vec![0.0; self.columns];
                whole.visit(shards, rows, |row, stored| {
                    dequantize(whole.kind, stored, &mut values);
                    values.iter_mut().for_each(|value| *value = function(*value));
                    quantize(self.kind, &values, &mut out[in_out(row)..][..row_bytes]);
                })?;
            }
        }
        Ok(())
    }

    /// Reads the stored blocks into the end of `out`, and then spreads them over all of it.
    fn read_factored(
        &self,
        shards: &[Shard],
        at: FileOffset,
        first_row: usize,
        factor: f32,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let (values, size) = self.kind.block();
        let factor = factor.to_le_bytes();
        let stored_size = size - factor.len();
        let count = out.len() / size;
        let start = count * factor.len();
        at.read(shards, first_row * (self.columns / values) * stored_size, &mut out[start..])?;
        for block in 0..count {
            let from = start + block * stored_size;
            out.copy_within(from..from + stored_size, block * size + factor.len());
            out[block * size..][..factor.len()].copy_from_slice(&factor);
        }
        Ok(())
    }

    /// Shows each of `rows`, with its number, through a buffer of bounded size.
    fn visit(&self, shards: &[Shard], rows: Range<usize>, mut each: impl FnMut(usize, &[u8])) -> Result<(), Error> {
        let mut stored = Vec::new();
        for run in chunks(self, rows) {
            stored.resize(run.len() * self.row_bytes(), 0);
            self.read(shards, run.clone(), &mut stored)?;
            run.zip(stored.chunks_exact(self.row_bytes())).for_each(|(row, bytes)| each(row, bytes));
        }
        Ok(())
    }

    /// Reads runs of rows, each to its byte of `out`. Short runs that lie close together share one read.
    fn gather(&self, shards: &[Shard], mut runs: Vec<(usize, Range<usize>)>, out: &mut [u8]) -> Result<(), Error> {
        let row_bytes = self.row_bytes();
        let mut stored = Vec::new();
        // A gap is no longer than its neighbour, which keeps the buffer within twice the size of `out`.
        let joined = |one: &Range<usize>, next: &Range<usize>| {
            one.len() * row_bytes <= SHORT_BYTES && next.start - one.end <= one.len()
        };
        runs.sort_unstable_by_key(|(_, rows)| rows.start);
        for group in runs.chunk_by(|(_, one), (_, next)| joined(one, next)) {
            if let [(at, rows)] = group {
                self.read(shards, rows.clone(), &mut out[*at..][..rows.len() * row_bytes])?;
                continue;
            }
            let span = group[0].1.start..group[group.len() - 1].1.end;
            stored.resize(span.len() * row_bytes, 0);
            self.read(shards, span.clone(), &mut stored)?;
            for (at, rows) in group {
                let bytes = &stored[(rows.start - span.start) * row_bytes..][..rows.len() * row_bytes];
                out[*at..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }
}
