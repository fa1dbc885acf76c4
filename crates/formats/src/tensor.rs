//! A named tensor, and how its rows are gathered from the files.

use std::ops::Range;
use std::sync::Arc;

use crate::disk::Shard;
use crate::order::Order;
use crate::{BlockType, Error, dequantize, quantize};

/// A run of up to this size is cheaper to copy out of a larger read than to read alone.
const SHORT_BYTES: usize = 64 << 10;

/// A stack of matrices. A vector is one row.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub kind: BlockType,
    /// Values in a row: the inputs of a matrix.
    pub columns: usize,
    /// Rows in one matrix of the stack: its outputs.
    pub rows: usize,
    /// The number of experts, or 1.
    pub stack: usize,
    pub(crate) source: Source,
}

/// A byte in one of the model's files.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub shard: usize,
    pub offset: u64,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// All rows, one after another.
    Whole(Place),
    /// Each matrix of the stack in a place of its own.
    Matrices(Arc<[Place]>),
    /// Rows of each matrix of another tensor.
    Rows(Arc<Tensor>, Order),
    /// Rows stored as another type than the view's.
    Converted { place: Place, stored: BlockType },
    /// Bytes that no file holds.
    Computed(Arc<[u8]>),
}

impl Tensor {
    /// The bytes of one row.
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    /// The bytes of all rows of the whole stack.
    pub fn bytes(&self) -> usize {
        self.row_bytes() * self.rows * self.stack
    }

    /// A view, under the same name, of the rows of each matrix whose index modulo `period` is in `part`.
    ///
    /// # Panics
    /// If `part` is empty or passes `period`.
    pub fn rows_of(&self, period: usize, part: Range<usize>) -> Tensor {
        assert!(!part.is_empty() && part.end <= period, "{part:?} is no part of {period} rows of {}", self.name);
        self.with_rows(Order::Part { period, part })
    }

    pub(crate) fn with_rows(&self, order: Order) -> Self {
        Self { rows: order.len(self.rows), ..self.view(|whole| Source::Rows(whole, order)) }
    }

    fn view(&self, source: impl FnOnce(Arc<Self>) -> Source) -> Self {
        Self { source: source(Arc::new(self.clone())), ..self.clone() }
    }

    /// Whether GGUF keeps this tensor as F32 in a file of any type: vectors and routers are small and sensitive.
    pub(crate) fn needs_full_precision(&self) -> bool {
        self.rows * self.stack == 1 || self.name.ends_with(".ffn_gate_inp.weight")
    }

    pub(crate) fn read(&self, shards: &[Shard], rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        let row_bytes = self.row_bytes();
        assert!(rows.start <= rows.end && rows.end <= self.rows * self.stack, "{} lacks {rows:?}", self.name);
        assert_eq!(out.len(), rows.len() * row_bytes, "the room for rows {rows:?} of {}", self.name);
        let read =
            |place: Place, skip: usize, out: &mut [u8]| shards[place.shard].read_at(place.offset + skip as u64, out);
        let start = rows.start;
        let in_out = move |row: usize| (row - start) * row_bytes;
        match self.source {
            Source::Whole(place) => read(place, rows.start * row_bytes, out)?,
            Source::Matrices(ref places) => {
                for (matrix, run) in split(rows.clone(), self.rows) {
                    let out = &mut out[in_out(run.start)..in_out(run.end)];
                    read(places[matrix], run.start % self.rows * row_bytes, out)?;
                }
            }
            Source::Rows(ref whole, ref order) => {
                let runs = split(rows.clone(), self.rows.max(1)).flat_map(|(matrix, run)| {
                    let (first, stored) = (matrix * self.rows, matrix * whole.rows);
                    let runs = order.runs(run.start - first..run.end - first);
                    runs.map(move |(row, from)| (in_out(first + row), stored + from.start..stored + from.end))
                });
                whole.gather(shards, runs.collect(), out)?;
            }
            Source::Converted { place, stored } => {
                let mut values = vec![0.0; rows.len() * self.columns];
                let mut bytes = vec![0; stored.bytes(values.len())];
                read(place, rows.start * stored.bytes(self.columns), &mut bytes)?;
                dequantize(stored, &bytes, &mut values);
                quantize(self.kind, &values, out);
            }
            Source::Computed(ref bytes) => out.copy_from_slice(&bytes[rows.start * row_bytes..rows.end * row_bytes]),
        }
        Ok(())
    }

    /// Reads runs of rows, each to its byte of `out`. Short runs that lie close together share one read.
    fn gather(&self, shards: &[Shard], mut runs: Vec<(usize, Range<usize>)>, out: &mut [u8]) -> Result<(), Error> {
        let (row_bytes, mut stored) = (self.row_bytes(), Vec::new());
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

/// Cuts `rows` at the multiples of `size`, and gives each piece with the number of its group.
pub(crate) fn split(rows: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / size..rows.end.div_ceil(size))
        .map(move |group| (group, rows.start.max(group * size)..rows.end.min((group + 1) * size)))
}

/// The bytes of a tensor with these dimensions, unless it is empty or they overflow.
pub(crate) fn checked_bytes(kind: BlockType, dimensions: &[usize]) -> Option<u64> {
    let values = dimensions.iter().try_fold(1_usize, |product, &size| product.checked_mul(size))?;
    let (block_values, block_bytes) = kind.block();
    (values / block_values).checked_mul(block_bytes).filter(|&bytes| bytes > 0).map(|bytes| bytes as u64)
}
