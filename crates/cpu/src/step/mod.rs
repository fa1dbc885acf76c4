//! Cuts each fused op of a step into tasks.
//!
//! Tasks share slabs without locks. That is sound because the schedule gives the buffers of one fused op bytes of their
//! own, a placement's extents do not overlap, and no task reads or writes what another of its round writes.
#![allow(unsafe_code)]

pub mod attend;
mod history;
mod journal;
mod matmul;
mod recur;
mod rows;
mod shortlist;
mod sparse;

use std::ops::Range;
use std::sync::Arc;

use outcore_ops::kv_chunks::{self, KvChunk, SharedPrefixes};
use outcore_ops::{
    Error, ExpertLayer, Graph, Host, JournalEntry, KvOffload, Limits, Op, Page, Place, Placement, RingStep, RopeId,
    Rows, Run, Value, VectorId,
};

use crate::kernels::{Form, Kernels, Workspace};
use crate::pool::{Pool, piece};
use crate::schedule::{FusedOp, Schedule, ScratchItem, encoded_row_bytes};
use crate::slabs::{Grid, Slabs};

/// A graph, and where everything that it uses is.
pub struct CompiledGraph {
    pub graph: Arc<Graph>,
    pub limits: Limits,
    pub placement: Placement,
    pub schedule: Schedule,
    pub layers: Vec<ExpertLayer>,
}

pub struct Step<'a> {
    compiled: &'a CompiledGraph,
    graph: &'a Graph,
    slabs: &'a Slabs,
    kernels: &'a dyn Kernels,
    /// The token of each output.
    selected: Vec<usize>,
    full: AttentionPlan<'a>,
    /// The plan of the sliding-window layers.
    sliding: AttentionPlan<'a>,
    ring_steps: Vec<RingStep>,
    pub journaled: Vec<JournalEntry>,
}

/// A batch as the full layers of attention see it, or as the sliding-window layers do.
struct AttentionPlan<'a> {
    runs: Vec<Run<'a>>,
    tokens: Vec<Token>,
    sharing: SharedPrefixes,
    /// The chunks of KV. Within a chunk, the same runs read each segment together.
    chunks: Vec<KvChunk>,
}

impl<'a> AttentionPlan<'a> {
    fn new(runs: Vec<Run<'a>>, is_masked: bool, shares_reads: bool, kv_offload: KvOffload) -> Self {
        let tokens = runs.iter().enumerate().flat_map(|(index, run)| {
            let positions = (run.start..).zip(run.last_seen(is_masked));
            positions.map(move |(position, last_seen)| Token { run: index, position, last_seen })
        });
        let tokens = tokens.collect();
        let sharing = SharedPrefixes::of(&runs, shares_reads);
        let on_disk = |_, _, page: Page| page.place().is_none();
        let cuts = |segment| sharing.changes_at(segment);
        let chunks =
            kv_chunks::cut(&runs, &sharing, kv_offload.staging_pages, cuts, kv_offload.spills.then_some(&on_disk));
        Self { runs, tokens, sharing, chunks }
    }
}

#[derive(Clone, Copy)]
struct Token {
    run: usize,
    position: usize,
    last_seen: usize,
}

impl<'a> Step<'a> {
    pub fn new(compiled: &'a CompiledGraph, slabs: &'a Slabs, kernels: &'a dyn Kernels, runs: &'a [Run<'a>]) -> Self {
        let mut tokens = 0;
        let mut selected = Vec::new();
        for run in runs {
            assert!(run.outputs <= run.tokens && run.start + run.tokens <= compiled.limits.context);
            assert!(run.draws.is_empty(), "only a GPU takes rounds");
            tokens += run.tokens;
            selected.extend(tokens - run.outputs..tokens);
        }
        assert!(tokens <= compiled.limits.tokens && selected.len() <= compiled.limits.outputs);
        let graph = &compiled.graph;
        let masked = graph.masked_layers;
        let full =
            AttentionPlan::new(runs.to_vec(), masked.full, compiled.placement.shares_reads, compiled.limits.kv_offload);
        let (ring_steps, shifted) = RingStep::all(&graph.state, if graph.state.rings > 0 { runs } else { &[] });
        Self {
            compiled,
            graph,
            slabs,
            kernels,
            selected,
            full,
            sliding: AttentionPlan::new(shifted, masked.sliding, false, KvOffload::NONE),
            ring_steps,
            journaled: compiled.schedule.journal.entries(runs),
        }
    }

    pub fn run(&self, fused_op: &FusedOp, pool: &mut Pool<Workspace>, host: &mut dyn Host) -> Result<(), Error> {
        match fused_op {
            FusedOp::Rows { rows, jobs } => self.rows(*rows, jobs, pool),
            FusedOp::MatMul { input, routing, outputs } => self.matmul(*input, *routing, outputs, pool, host)?,
            FusedOp::Attend { layer, output } => self.attend(layer, *output, pool, host)?,
            FusedOp::Recur { net, output } => self.recur(net, *output, pool),
            &FusedOp::Alone(output) => match &self.graph.ops[output.0] {
                Op::Convolve(convolution) => self.convolve(convolution, output, pool),
                &Op::ConvolveOutputs { input, own_weights, weights } => {
                    self.convolve_outputs(input, own_weights, weights, output, pool)
                }
                Op::Pool(pooling) => self.pool(pooling, output, pool),
                Op::CacheLines(cache) => self.cache_lines(cache, pool),
                Op::Index(indexer) => self.index(indexer, output, pool, host)?,
                Op::AttendSparse(layer) => self.attend_sparse(layer, output, pool, host)?,
                Op::Shortlist(shortlist) => self.shortlist(shortlist, output, pool),
                op => unreachable!("{op:?} is fused with others"),
            },
        }
        if let FusedOp::Recur { output, .. } | FusedOp::Alone(output) = *fused_op {
            self.journal(output);
        }
        Ok(())
    }

    fn tokens(&self) -> usize {
        self.full.tokens.len()
    }

    /// The batch's tokens that are one run's.
    fn tokens_of(&self, run: usize) -> Range<usize> {
        let first = self.full.tokens.partition_point(|token| token.run < run);
        first..first + self.full.runs[run].tokens
    }

    /// A token's cosines and sines.
    fn rotations(&self, token: usize, rope: RopeId) -> &'a [f32] {
        self.rotations_in(token, self.graph.rotation_span(rope))
    }

    fn rotations_in(&self, token: usize, span: Range<usize>) -> &'a [f32] {
        let place = self.compiled.placement.exchange.after(self.compiled.schedule.rotations);
        let rotations = self.slabs.grid(place, self.tokens(), self.graph.rotation_width());
        // SAFETY: the host wrote these before the step.
        unsafe { rotations.read(token, span) }
    }

    fn count(&self, rows: Rows) -> usize {
        rows.count(self.tokens(), self.selected.len())
    }

    fn scratch(&self, item: ScratchItem) -> Place {
        self.compiled.placement.scratch.after(self.compiled.schedule.scratch[&item])
    }

    fn place(&self, value: Value) -> Place {
        match value {
            Graph::INPUT => self.compiled.placement.exchange,
            _ if value == self.graph.logits() => self.compiled.placement.exchange.after(self.compiled.schedule.logits),
            _ => self.scratch(ScratchItem::Value(value.0)),
        }
    }

    fn value(&self, value: Value) -> Grid<'a, f32> {
        let shape = self.graph.shape(value);
        self.slabs.grid(self.place(value), self.count(shape.rows), shape.width)
    }

    /// The rows of [`Graph::exports`].
    fn exported(&self, rows: Rows) -> Grid<'a, f32> {
        let bytes = self.count(rows) * self.graph.exported_width() * size_of::<f32>();
        let place = self.compiled.placement.exchange.after(self.compiled.schedule.logits - bytes);
        self.slabs.grid(place, self.count(rows), self.graph.exported_width())
    }

    /// A value of slots, with each token's in one row.
    fn by_token(&self, value: Value) -> Grid<'a, f32> {
        let shape = self.graph.shape(value);
        self.slabs.grid(self.place(value), self.tokens(), shape.rows.count(1, 0) * shape.width)
    }

    /// A value as matrices take it.
    fn encoded(&self, value: Value, form: Option<Form>) -> Grid<'a, u8> {
        let shape = self.graph.shape(value);
        let (place, bytes) = match form {
            Some(form) => {
                (self.scratch(ScratchItem::Encoded(value.0, form)), encoded_row_bytes(self.kernels, form, shape.width))
            }
            None => (self.place(value), shape.width * size_of::<f32>()),
        };
        self.slabs.grid(place, self.count(shape.rows), bytes)
    }

    fn vector(&self, vector: VectorId) -> &'a [f32] {
        let grid = self.slabs.grid(self.compiled.placement.vectors[vector.0], 1, self.graph.vectors[vector.0].length);
        // SAFETY: no step writes weights.
        unsafe { grid.row(0) }
    }
}
