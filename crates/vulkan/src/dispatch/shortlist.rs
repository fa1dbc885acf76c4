//! The dispatches that find a drafter's candidates, and that draw from them for the next round.

use std::ops::Range;

use outcore_ops::layout::STRIP;
use outcore_ops::{MatrixId, Rescoring, Shortlist, Value};

use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, Kernel, Setting, Shader, Step, Work};
use crate::compile::Form;

const THREADS: usize = 256;
/// The buckets of a workgroup, whose logits fill a sector of memory.
const BUCKETS_TOGETHER: usize = 8;

/// A step's place among the rounds of a drafter's step. Rounds take the two sides of exchange memory by turns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round {
    pub side: usize,
    /// Whether it makes the inputs of the next.
    pub draws: bool,
}

/// Some rows of a table, with the kernel that reads them.
struct TableRun {
    kernel: Kernel,
    rows: Range<usize>,
    address: u64,
}

impl Step<'_> {
    pub(super) fn shortlist(&self, shortlist: Shortlist, result: Value, dispatch_groups: &mut DispatchGroups) {
        let outputs = self.count(result);
        let vocabulary = self.graph.shape(shortlist.logits).width;
        let logits = self.buffer(shortlist.logits, Form::Floats);
        let bests = self.buffer(result, Form::Partials);
        dispatch_groups.push(DispatchGroup::one(
            "best of buckets",
            self.kernel(Shader::BestOfBuckets, THREADS).with([(Setting::Items, BUCKETS_TOGETHER)]),
            [Shortlist::BUCKETS / BUCKETS_TOGETHER, outputs, 1],
            Arguments::new(&[vocabulary], &[], &[logits, bests]),
        ));

        let (runs, inputs, limit) = match shortlist.rescoring {
            Some(Rescoring { input, table, limit }) => {
                (self.table_runs(Shader::Candidates, table), self.buffer(input, Form::Floats), limit)
            }
            None => {
                (vec![TableRun { kernel: self.kernel(Shader::Candidates, THREADS), rows: 0..0, address: 0 }], 0, None)
            }
        };
        let dispatch = |TableRun { kernel, rows, address }| Dispatch {
            kernel,
            workgroups: [Shortlist::CANDIDATES, outputs, 1],
            arguments: Arguments::new(
                &[vocabulary, rows.start, rows.end],
                &[limit.unwrap_or(0.0)],
                &[bests, logits, address, inputs, self.vector(shortlist.tokens), self.buffer(result, Form::Floats)],
            ),
            work: Work::NONE,
        };
        let dispatches = runs.into_iter().map(dispatch).collect();
        dispatch_groups.push(DispatchGroup { name: "candidates".into(), dispatches, host_actions: Vec::new() });
    }

    /// They come after the exports, and write the embeddings of the other side.
    pub(super) fn draws(&self) -> Vec<Dispatch> {
        let Self { graph, compiled, shape, round, .. } = *self;
        let table = graph.embedding_table.expect("a graph that draws has a table of embeddings");
        let next_inputs = self.placement.exchange.after((1 - round.side) * compiled.side_bytes + compiled.embeddings);
        let dispatch = |TableRun { kernel, rows, address }| Dispatch {
            kernel,
            workgroups: [1, shape.outputs, 1],
            arguments: Arguments::new(
                &[rows.start, rows.end, graph.exported_width() / 4, graph.input_width() / 4],
                &[graph.embedding.scale],
                &[
                    self.buffer(graph.logits(), Form::Floats),
                    self.exchange(compiled.draws),
                    address,
                    self.exchange(compiled.logits - 4 * graph.exported_floats(shape.tokens, shape.outputs)),
                    (self.address)(next_inputs),
                    self.exchange(compiled.drawn),
                ],
            ),
            work: Work::NONE,
        };
        self.table_runs(Shader::Draw, table).into_iter().map(dispatch).collect()
    }

    fn table_runs(&self, shader: Shader, table: MatrixId) -> Vec<TableRun> {
        let kernel = self.matrix_kernel(shader, THREADS, &self.graph.matrices[table.0], STRIP, 1).kernel;
        let runs = self.placement.matrices[table.0].iter().map(|run| TableRun {
            kernel: kernel.clone(),
            rows: run.strips.start * STRIP..run.strips.end * STRIP,
            address: (self.address)(run.place),
        });
        runs.collect()
    }
}
