//! A drafter's few best tokens, in place of its row of logits.
//!
//! A drafter only guesses, so its logits may be rough. Token `id` is in bucket `id % BUCKETS`, and the best tokens of the
//! best buckets are the *candidates*. Their logits may then be computed again, from the rows of a *table*: a matrix that
//! stays in RAM, since a step reads only a few of its rows.

use crate::{Graph, MatrixId, Op, Rows, Value, VectorId};

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub id: u32,
    pub logit: f32,
}

/// Gives each output [`Self::CANDIDATES`] of [`Candidate`], in no promised order.
#[derive(Clone, Copy, Debug)]
pub struct Shortlist {
    pub logits: Value,
    pub rescoring: Option<Rescoring>,
    /// With a reduced vocabulary, the id of each logit's token. Candidates then have those ids.
    pub tokens: Option<VectorId>,
}

/// A candidate's logit becomes the product of `input` with its row of `table`. Devices may round that differently.
#[derive(Clone, Copy, Debug)]
pub struct Rescoring {
    pub input: Value,
    pub table: MatrixId,
    /// See [`Op::Cap`].
    pub limit: Option<f32>,
}

impl Shortlist {
    /// `shortlist.glsl` has these two too.
    pub const BUCKETS: usize = 512;
    pub const CANDIDATES: usize = 64;
}

impl Graph {
    /// Ends the graph with the shortlist of its logits.
    pub fn shortlist(&mut self, rescoring: Option<Rescoring>, tokens: Option<VectorId>) -> Value {
        let logits = self.logits();
        let vocabulary = self.shape(logits).width;
        assert!(self.shape(logits).rows == Rows::Outputs && vocabulary >= Shortlist::CANDIDATES);
        if let Some(Rescoring { input, table, .. }) = rescoring {
            let table = &self.matrices[table.0];
            assert!((table.columns, table.rows) == (self.shape(input).width, vocabulary) && table.packing.is_none());
        }
        assert!(tokens.is_none_or(|tokens| self.vectors[tokens.0].length == vocabulary && rescoring.is_none()));
        let floats = Shortlist::CANDIDATES * size_of::<Candidate>() / size_of::<f32>();
        self.push(Op::Shortlist(Shortlist { logits, rescoring, tokens }), Rows::Outputs, floats)
    }

    /// The operation that ends the graph, if a step gives candidates and no logits.
    pub fn final_shortlist(&self) -> Option<Shortlist> {
        if let Op::Shortlist(shortlist) = self.ops[self.logits().0] { Some(shortlist) } else { None }
    }

    /// The matrices of which steps read only single rows. No [`Op::MatMul`] has them.
    pub fn tables(&self) -> Vec<MatrixId> {
        let rescored = self.final_shortlist().and_then(|shortlist| shortlist.rescoring).map(|it| it.table);
        let mut tables: Vec<MatrixId> = rescored.into_iter().chain(self.embedding_table).collect();
        tables.dedup();
        tables
    }
}
