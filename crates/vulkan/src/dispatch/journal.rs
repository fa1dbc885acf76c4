//! Fills the [`outcore_ops::Journal`] during a step, and makes states take its rows afterwards.

use outcore_ops::{JournalPart, Journaled, Op, Value};

use super::{Arguments, Dispatch, DispatchGroup, Shader, Step, Work};
use crate::compile::Form;

const THREADS: usize = 256;
/// The words of a row that each thread copies.
const WORDS_A_THREAD: usize = 2;

impl Step<'_> {
    /// The copies for the operation with this result. They can go beside any dispatch that reads its inputs.
    pub(super) fn journal(&self, result: Value) -> Vec<Dispatch> {
        let copy = |JournalPart { source, row_bytes, .. }| {
            let words = row_bytes / 4;
            let addresses = [
                self.scratch(self.compiled.tables.state),
                self.rows_of(source),
                self.scratch(self.compiled.journal_offset(source)),
            ];
            Dispatch {
                kernel: self.kernel(Shader::Journal, THREADS),
                workgroups: [words.div_ceil(THREADS * WORDS_A_THREAD), self.shape.state.runs, 1],
                arguments: Arguments::new(&[words, self.shape.state.run_bytes()], &[], &addresses),
                work: Work::NONE,
            }
        };
        match self.shape.state.journals {
            true => self.compiled.journal.parts_of(self.graph, result).map(copy).collect(),
            false => Vec::new(),
        }
    }

    /// The address of the step's own rows.
    pub(super) fn rows_of(&self, source: Journaled) -> u64 {
        match source {
            Journaled::Value(value) => self.buffer(Value(value), Form::Floats),
            Journaled::Lines(value) => self.buffer(Value(value), Form::Lines),
        }
    }

    /// The work of [`outcore_ops::Program::keep`], for a shape whose runs are those of the journal. No layer needs another's
    /// result, so all take each phase together.
    pub fn keeping_groups(&self) -> Vec<DispatchGroup> {
        let tables = self.compiled.tables.state;
        let copy = self.copy(self.exchange(tables), self.scratch(tables), self.shape.state.items());
        let named = |name: &str| DispatchGroup { name: name.into(), dispatches: Vec::new(), host_actions: Vec::new() };
        let mut phases = ["prepare drafts", "keep drafts", "finish drafts"].map(named);
        for (index, op) in self.graph.ops.iter().enumerate() {
            if let Op::Recur(net) = op {
                let dispatches = self.recur_on_journal(net, Value(index));
                phases.iter_mut().zip(dispatches).for_each(|(phase, dispatch)| phase.dispatches.push(dispatch));
            }
            let in_journal = |source| self.scratch(self.compiled.journal_offset(source));
            phases[0].dispatches.extend(self.remember_rows(Value(index), in_journal));
        }
        let phases = phases.into_iter().filter(|phase| !phase.dispatches.is_empty());
        [DispatchGroup::of("copy runs", copy)].into_iter().chain(phases).collect()
    }
}
