//! Fills the [`outcore_ops::Journal`] during a step, and makes states take its rows afterwards.

use outcore_ops::{History, JournalEntry, JournalPart, Journaled, RecurrentHeads, Value};

use super::Step;
use super::recur::RecurrentInputs;
use crate::kernels::Workspace;
use crate::pool::Pool;
use crate::schedule::ScratchItem;
use crate::slabs::Grid;

impl<'a> Step<'a> {
    /// Copies the tentative tokens' rows for the operation that has just written `result`.
    pub(super) fn journal(&self, result: Value) {
        if self.journaled.is_empty() {
            return;
        }
        for JournalPart { source, row_bytes, .. } in self.compiled.schedule.journal.parts_of(self.graph, result) {
            let place = match source {
                Journaled::Value(value) => self.place(Value(value)),
                Journaled::Lines(value) => self.scratch(ScratchItem::Lines(value)),
            };
            let rows: Grid<u8> = self.slabs.grid(place, self.tokens(), row_bytes);
            let journal: Grid<u8> = self.journal_rows(source);
            for (run, entry) in self.journaled.iter().enumerate() {
                let end = self.tokens_of(run).end;
                for (token, row) in (end - entry.tokens..end).zip(entry.first_row..) {
                    // SAFETY: no round is running, and the journal has bytes of its own.
                    unsafe { journal.write(row, 0..row_bytes).copy_from_slice(rows.row(token)) };
                }
            }
        }
    }

    fn journal_rows<T: bytemuck::Pod>(&self, source: Journaled) -> Grid<'a, T> {
        let JournalPart { offset, row_bytes, .. } = self.compiled.schedule.journal.part(source);
        let place = self.compiled.placement.scratch.after(offset);
        self.slabs.grid(place, self.compiled.limits.drafts, row_bytes / size_of::<T>())
    }

    /// See [`outcore_ops::Program::keep`].
    pub fn keep(&self, entries: &[JournalEntry], pool: &mut Pool<Workspace>) {
        let nets: Vec<_> = self.graph.recurrences().collect();
        let heads = nets.first().map_or(0, |net| net.heads.values);
        pool.run(entries.len() * nets.len() * heads, &|task, _| {
            let entry = &entries[task / heads / nets.len()];
            let net = nets[task / heads % nets.len()];
            let index = task % heads;
            let inputs = RecurrentInputs::new(net, index, |value| self.journal_rows(Journaled::Value(value.0)));
            let head = self.recurrent_head(net, index);
            // SAFETY: a page that is written has one sequence, and this head one task.
            let state = unsafe { self.head_state(net, index, &entry.state) };
            let unused = &mut [0.0; RecurrentHeads::MAX_VALUE_SIZE][..net.heads.value_size];
            for row in entry.first_row..entry.first_row + entry.tokens {
                // SAFETY: the step that wrote the journal has ended.
                self.kernels.recur(&head, state, unsafe { inputs.token(row, &[]) }, unused);
            }
        });
        for (history, source) in (0..self.graph.ops.len()).flat_map(|op| self.graph.history_sources(Value(op))) {
            entries.iter().for_each(|entry| self.keep_rows(&history, self.journal_rows(source), entry));
        }
    }

    fn keep_rows(&self, history: &History, journal: Grid<u8>, entry: &JournalEntry) {
        for position in history.remembered(&entry.run()) {
            let slot = self.slabs.grid(history.place(&entry.state, position), 1, history.row_bytes);
            let row = entry.first_row + position - entry.start;
            // SAFETY: no round is running.
            unsafe { slot.write(0, 0..history.row_bytes).copy_from_slice(journal.row(row)) };
        }
    }
}
