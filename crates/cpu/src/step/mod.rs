//! Cuts each stage of a step into tasks.
//!
//! Tasks share slabs without locks. That is sound because the schedule gives the buffers of one stage bytes of their
//! own, a placement's extents do not overlap, and no task reads or writes what another of its round writes.
#![allow(unsafe_code)]

pub mod attend;
mod project;
mod recur;
mod rows;

use std::sync::Arc;

use outcore_ops::history::{self, Sharing, Window};
use outcore_ops::{
    Error, ExpertLayer, Far, Graph, Host, Lap, Limits, Page, Place, Placement, Rows, Run, Value, VectorId,
};

use crate::kernels::{Form, Kernels, Workspace};
use crate::pool::{Pool, piece};
use crate::schedule::{Item, Schedule, Stage, encoded_row_bytes};
use crate::slabs::{Grid, Slabs};

/// A graph, and where everything that it uses is.
pub struct Bound {
    pub graph: Arc<Graph>,
    pub limits: Limits,
    pub placement: Placement,
    pub schedule: Schedule,
    pub layers: Vec<ExpertLayer>,
}

pub struct Step<'a> {
    bound: &'a Bound,
    graph: &'a Graph,
    slabs: &'a Slabs,
    kernels: &'a dyn Kernels,
    /// The token of each output.
    picked: Vec<usize>,
    full: Walk<'a>,
    /// For layers with a window.
    windowed: Walk<'a>,
    laps: Vec<Lap>,
}

/// A batch as some layers of attention see it.
struct Walk<'a> {
    runs: Vec<Run<'a>>,
    tokens: Vec<Token>,
    sharing: Sharing,
    /// The same runs read each segment of a window together.
    windows: Vec<Window>,
}

impl<'a> Walk<'a> {
    fn new(runs: Vec<Run<'a>>, shares_reads: bool, far: Far) -> Self {
        let tokens = runs.iter().enumerate().flat_map(|(index, run)| {
            (run.start..run.start + run.tokens).map(move |position| Token { run: index, position })
        });
        let (tokens, sharing) = (tokens.collect(), Sharing::of(&runs, shares_reads));
        let on_disk = |_, _, page: Page| page.place().is_none();
        let cuts = |segment| sharing.changes_at(segment);
        let windows = history::windows(&runs, &sharing, far.staging_pages, cuts, far.spills.then_some(&on_disk));
        Self { runs, tokens, sharing, windows }
    }
}

#[derive(Clone, Copy)]
struct Token {
    run: usize,
    position: usize,
}

impl<'a> Step<'a> {
    pub fn new(bound: &'a Bound, slabs: &'a Slabs, kernels: &'a dyn Kernels, runs: &'a [Run<'a>]) -> Self {
        let (mut tokens, mut picked) = (0, Vec::new());
        for run in runs {
            assert!(run.outputs <= run.tokens && run.start + run.tokens <= bound.limits.context);
            tokens += run.tokens;
            picked.extend(tokens - run.outputs..tokens);
        }
        assert!(tokens <= bound.limits.tokens && picked.len() <= bound.limits.outputs);
        let (graph, full) = (&bound.graph, Walk::new(runs.to_vec(), bound.placement.shares_reads, bound.limits.far));
        let (laps, shifted) = Lap::all(&graph.state, if graph.state.rings > 0 { runs } else { &[] });
        Self { bound, graph, slabs, kernels, picked, full, windowed: Walk::new(shifted, false, Far::NONE), laps }
    }

    pub fn run(&self, stage: &Stage, pool: &mut Pool<Workspace>, host: &mut dyn Host) -> Result<(), Error> {
        match stage {
            Stage::Rows { rows, jobs } => self.rows(*rows, jobs, pool),
            Stage::Project { input, routing, outputs } => self.project(*input, *routing, outputs, pool, host)?,
            Stage::Attend { layer, output } => self.attend(layer, *output, pool, host)?,
            Stage::Recur { net, output } => self.recur(net, *output, pool),
        }
        Ok(())
    }

    fn tokens(&self) -> usize {
        self.full.tokens.len()
    }

    fn count(&self, rows: Rows) -> usize {
        rows.count(self.tokens(), self.picked.len())
    }

    fn scratch(&self, item: Item) -> Place {
        self.bound.placement.scratch.after(self.bound.schedule.scratch[&item])
    }

    fn place(&self, value: Value) -> Place {
        match value {
            Graph::INPUT => self.bound.placement.exchange,
            _ if value == self.graph.logits() => self.bound.placement.exchange.after(self.bound.schedule.logits),
            _ if Some(value) == self.graph.exported() => {
                let bytes = self.tokens() * self.graph.exported_width() * size_of::<f32>();
                self.bound.placement.exchange.after(self.bound.schedule.logits - bytes)
            }
            _ => self.scratch(Item::Value(value.0)),
        }
    }

    fn value(&self, value: Value) -> Grid<'a, f32> {
        let shape = self.graph.shape(value);
        self.slabs.grid(self.place(value), self.count(shape.rows), shape.width)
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
                (self.scratch(Item::Encoded(value.0, form)), encoded_row_bytes(self.kernels, form, shape.width))
            }
            None => (self.place(value), shape.width * size_of::<f32>()),
        };
        self.slabs.grid(place, self.count(shape.rows), bytes)
    }

    fn vector(&self, vector: VectorId) -> &'a [f32] {
        let grid = self.slabs.grid(self.bound.placement.vectors[vector.0], 1, self.graph.vectors[vector.0].length);
        // SAFETY: no step writes weights.
        unsafe { grid.row(0) }
    }
}
