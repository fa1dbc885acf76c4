//! What one thread computes at a time. Kernels see slices, and know nothing of graphs, places or threads.

mod scalar;
pub mod simd;
mod workspace;

use std::ops::Range;

use half::f16;
use outcore_formats::BlockType;
use outcore_ops::packing::Packing;
use outcore_ops::page::HeadFormat;
use outcore_ops::scalar::{Choice, Fold, RecurrentHead, RecurrentToken};
use outcore_ops::{Activation, Norm, Pairing, layout};

pub use scalar::Scalar;
pub use workspace::{Room, Workspace};

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// What inputs become before a matrix takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Quantized,
    /// Rounded to 11 significant bits.
    Rounded,
}

impl Form {
    /// F32 matrices take their inputs as they are.
    pub fn of(kind: BlockType) -> Option<Self> {
        match kind {
            BlockType::F32 => None,
            _ if kind.is_quantized() => Some(Self::Quantized),
            _ => Some(Self::Rounded),
        }
    }
}

/// Some strips of a matrix, and the inputs that go through them.
#[derive(Clone, Copy)]
pub struct MatMulTask<'a> {
    pub kind: BlockType,
    pub columns: usize,
    pub packing: Option<Packing>,
    pub strips: &'a [u8],
    /// At most [`Self::MAX_INPUTS`] rows, each in the type's [`Form`].
    pub inputs: &'a [&'a [u8]],
}

impl MatMulTask<'_> {
    pub const MAX_INPUTS: usize = 132;

    #[inline(always)]
    pub fn strip_bytes(&self) -> usize {
        self.packing.map_or(layout::strip_bytes(self.kind, self.columns), |packing| packing.strip_bytes(self.columns))
    }
}

/// Takes an input's index, a strip's index, and the results of whole strips from that one on.
pub type EmitStrips<'a> = dyn FnMut(usize, usize, &[f32]) + 'a;

/// Query heads that read one KV.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// `[query][size]`, with at most [`Self::MAX`] queries.
    pub heads: &'a [f16],
    pub format: HeadFormat,
    /// How many positions each query sees, in rising order.
    pub lengths: &'a [usize],
    /// With a sliding window, the first of those that each query sees. Otherwise it is empty.
    pub starts: &'a [usize],
    pub scale: f32,
    /// The head's part of a page.
    pub page: &'a dyn Fn(usize) -> &'a [u8],
}

impl Queries<'_> {
    pub const MAX: usize = 48;

    /// How many of a segment's first positions are before a query's window.
    #[inline(always)]
    pub fn hidden(&self, query: usize, segment: usize) -> usize {
        self.starts.get(query).map_or(0, |start| start.saturating_sub(segment * layout::SEGMENT).min(layout::SEGMENT))
    }
}

/// Takes a query's index, a segment's index, and the query's result over that segment alone.
pub type EmitSegment<'a> = dyn FnMut(usize, usize, Fold, &[f32]) + 'a;

/// Each query's state and vector.
pub type Folds<'a> = (&'a mut [Fold], &'a mut [f32]);

/// A number for each of the lines that an indexer scores side by side.
pub type Scored = [f32; outcore_ops::scalar::SCORED_LINES];

/// The operations of [`outcore_ops::scalar`], for one instruction set.
pub trait Kernels: Send + Sync {
    fn norm(&self, input: &[f32], weight: &[f32], norm: Norm, out: &mut [f32]);
    fn glu(&self, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]);
    fn add(&self, base: &[f32], delta: &[f32], factors: [f32; 2], out: &mut [f32]);
    fn cap(&self, input: &[f32], limit: f32, out: &mut [f32]);
    fn moe_combine(&self, slots: &[f32], choices: &[Choice], scales: Option<&[f32]>, out: &mut [f32]);
    fn recur(&self, head: &RecurrentHead, state: &mut [f32], token: RecurrentToken, out: &mut [f32]);

    fn index_scores(&self, queries: &[f32], weights: Option<&[f32]>, keys: &[Scored]) -> Scored;

    /// The bytes that [`Self::encode`] makes of `columns` inputs, which are whole blocks.
    fn encoded_bytes(&self, form: Form, columns: usize) -> usize;
    fn encode(&self, form: Form, input: &[f32], out: &mut [u8]);
    /// A matmul with this many inputs wastes no work if its strips are a multiple of this.
    fn strips_together(&self, kind: BlockType, inputs: usize) -> usize;
    fn matmul(&self, task: MatMulTask, workspace: &mut Workspace, emit: &mut EmitStrips);

    fn prepare_head(
        &self,
        head: &[f32],
        norm: Option<(&[f32], Norm)>,
        pairing: Pairing,
        rotations: &[f32],
        out: &mut [f16],
    );
    /// Folds segments into each query's state and vector.
    fn attend(&self, queries: Queries, segments: Range<usize>, workspace: &mut Workspace, folds: Folds);
    /// Attention in parts, which lets threads share one KV. Emits nothing for a query that ends before a segment.
    fn attend_segments(
        &self,
        queries: Queries,
        segments: Range<usize>,
        workspace: &mut Workspace,
        emit: &mut EmitSegment,
    );
}
