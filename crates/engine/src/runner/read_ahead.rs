//! Reads the rows of a table of n-grams before a step takes them.
//!
//! Such a table is too large for any budget, and a token takes a dozen short rows from all over it. One after another
//! they would each wait for the disk. So many threads read them first, which leaves them in the system's cache of files.

use std::convert::Infallible;

use super::batch::SequenceInput;
use crate::model::Model;
use crate::runtime::{IoPool, Ticket};

/// The reads in flight for the step that is next, and for the one after it.
const READS_NOW: usize = 16;
const READS_BESIDE: usize = 4;

#[derive(Default)]
pub(super) struct ReadAhead(Vec<Ticket<()>>);

impl ReadAhead {
    /// Reads the rows for these inputs, and starts on those for as many of the tokens that follow them.
    pub fn read(&mut self, model: &Model, inputs: &[SequenceInput], io_pool: &IoPool) {
        let Some(table) = model.graph.embeddings().find(|table| table.ngrams.is_some()) else { return };
        let mut now = Vec::new();
        let mut next = Vec::new();
        for input in inputs {
            let ids = [input.ids, &input.later[..input.later.len().min(input.ids.len())]].concat();
            for (index, &id) in ids.iter().enumerate() {
                let before = input.earlier.iter().chain(&ids[..index]).rev().copied();
                if index < input.ids.len() { &mut now } else { &mut next }.extend(table.rows(id, before));
            }
        }
        self.0.clear();
        let touch = |row| {
            model.touch_row(&table.name, row);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = io_pool.share(READS_NOW.min(now.len() / 2), now.into_iter(), touch, &mut || Ok(()));

        for rows in next.chunks(next.len().div_ceil(READS_BESIDE).max(1)).map(Vec::from) {
            let (model, name) = (model.clone(), table.name.clone());
            self.0.push(io_pool.spawn(move || rows.iter().for_each(|&row| model.touch_row(&name, row))));
        }
    }
}
