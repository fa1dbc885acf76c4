//! A drafter's candidates.

use outcore_ops::layout::STRIP;
use outcore_ops::{Candidate, Rescoring, Shortlist, Value, scalar};

use super::Step;
use crate::kernels::Workspace;
use crate::pool::Pool;

impl Step<'_> {
    pub(super) fn shortlist(&self, shortlist: &Shortlist, output: Value, pool: &mut Pool<Workspace>) {
        let outputs = self.selected.len();
        let candidates = self.slabs.grid::<Candidate>(self.place(output), outputs, Shortlist::CANDIDATES);
        pool.run(outputs, &|row, _| {
            // SAFETY: an earlier fused op wrote the logits, and each task has its own row of candidates.
            let (logits, out) =
                unsafe { (self.value(shortlist.logits).row(row), candidates.write(row, 0..candidates.width())) };
            scalar::shortlist(logits, out);
            if let Some(tokens) = shortlist.tokens.map(|tokens| self.vector(tokens)) {
                out.iter_mut().for_each(|candidate| candidate.id = tokens[candidate.id as usize] as u32);
            }
        });
        let Some(Rescoring { input, table: id, limit }) = shortlist.rescoring else { return };
        let table = &self.graph.matrices[id.0];
        pool.run(outputs * Shortlist::CANDIDATES, &|task, _| {
            let row = task / Shortlist::CANDIDATES;
            let column = task % Shortlist::CANDIDATES;
            // SAFETY: each task has its own candidate.
            let candidate = unsafe { &mut candidates.write(row, column..column + 1)[0] };
            let strip = candidate.id as usize / STRIP;
            let mut runs = self.compiled.placement.matrices[id.0].iter();
            let run = runs.find(|run| run.strips.contains(&strip)).expect("runs cover a table");
            let weights = self.slabs.grid(run.place, run.strips.len(), table.strip_bytes());
            // SAFETY: no step writes weights, and an earlier fused op wrote the input.
            let (weights, input) = unsafe { (weights.row(strip - run.strips.start), self.value(input).row(row)) };
            let product = scalar::rescore(table, weights, candidate.id as usize % STRIP, input);
            match limit {
                Some(limit) => scalar::cap(&[product], limit, std::slice::from_mut(&mut candidate.logit)),
                None => candidate.logit = product,
            }
        });
    }
}
