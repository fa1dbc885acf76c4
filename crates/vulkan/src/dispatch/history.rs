//! Operations on the rows of the last few positions, and the upkeep of their rings.

use outcore_ops::{Convolution, History, Journaled, Pooling, Value};

use super::{Arguments, Dispatch, DispatchGroup, Setting, Shader, Step, Work, bits};
use crate::compile::Form;

const THREADS: usize = 128;

/// The struct of `history.glsl`.
fn words(history: History) -> [usize; 5] {
    [history.slots, history.row_bytes, history.first_page, history.first_row, history.rows_a_page]
}

impl Step<'_> {
    pub(super) fn convolve(&self, convolution: Convolution, result: Value) -> DispatchGroup {
        let Convolution { rows, weights, taps, dilation } = convolution;
        let addresses = [self.buffer(rows.input, Form::Floats), self.vector(Some(weights))];
        let dispatch = self.by_columns(Shader::Convolve, &words(rows), &addresses, result);
        let kernel = dispatch.kernel.with([(Setting::Items, taps), (Setting::Step, dilation)]);
        DispatchGroup::of("convolve", Dispatch { kernel, ..dispatch })
    }

    pub(super) fn pool(&self, pooling: Pooling, result: Value) -> DispatchGroup {
        let Pooling { rows, gates, group, overlaps } = pooling;
        let histories = [rows, gates.map_or(rows, |gates| gates.rows)];
        let [values, logits] = histories.map(|history| self.buffer(history.input, Form::Floats));
        let addresses = [values, logits, self.vector(gates.map(|gates| gates.biases))];
        let dispatch = self.by_columns(Shader::Pool, histories.map(words).as_flattened(), &addresses, result);
        let kernel =
            dispatch.kernel.with([(Setting::Step, group), (Setting::Flags, bits(&[gates.is_some(), overlaps]))]);
        DispatchGroup::of("pool", Dispatch { kernel, ..dispatch })
    }

    /// A thread for each value of the result.
    fn by_columns(&self, shader: Shader, histories: &[usize], inputs: &[u64], result: Value) -> Dispatch {
        let width = self.graph.shape(result).width;
        let tables = [self.compiled.tables.state, self.compiled.tables.token_runs].map(|offset| self.scratch(offset));
        let counts = [histories, &[self.shape.state.run_bytes()]].concat();
        Dispatch {
            kernel: self.kernel(shader, THREADS).with([(Setting::Width, width)]),
            workgroups: [width.div_ceil(THREADS), self.shape.tokens, 1],
            arguments: Arguments::new(&counts, &[], &[&tables, inputs, &[self.buffer(result, Form::Floats)]].concat()),
            work: Work::NONE,
        }
    }

    /// Writes the rings of the operation with this result, and its part of the journal.
    pub(super) fn remember(&self, result: Value) -> DispatchGroup {
        let mut dispatches = self.remember_rows(result, |source| self.rows_of(source));
        dispatches.extend(self.journal(result));
        DispatchGroup { name: "remember".into(), dispatches, host_actions: Vec::new() }
    }

    /// `rows` gives the address of what goes into a ring.
    pub(super) fn remember_rows(&self, result: Value, rows: impl Fn(Journaled) -> u64) -> Vec<Dispatch> {
        let dispatch = |(history, source): (History, Journaled)| {
            let counts = [&words(history)[..], &[self.shape.state.run_bytes()]].concat();
            Dispatch {
                kernel: self.kernel(Shader::Remember, THREADS),
                workgroups: [history.slots, self.shape.state.runs, 1],
                arguments: Arguments::new(&counts, &[], &[self.scratch(self.compiled.tables.state), rows(source)]),
                work: Work::NONE,
            }
        };
        self.graph.history_sources(result).map(dispatch).collect()
    }
}
