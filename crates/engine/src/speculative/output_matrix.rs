//! Makes a draft model's output cheap. Its matrix of logits is often most of what a guess reads.
//!
//! A copy of that matrix with two bits a weight finds a [`Shortlist`], and the file's own rows give those few tokens their
//! logits. That needs no knowledge of the language, as a part of the vocabulary would. On a GPU, a table of embeddings
//! then lets a step go on with the tokens that it draws.

use std::sync::Arc;

use outcore_formats::BlockType;
use outcore_memory::Bytes;
use outcore_models::TOKEN_MAP;
use outcore_ops::layout::GROUP;
use outcore_ops::{Graph, Matrix, MatrixId, Op, Rescoring, Shortlist, Vector};

use crate::model::Model;
use crate::runner::ModelRunner;

/// With fewer tokens, finding a shortlist costs what it saves.
const LEAST_VOCABULARY: usize = 8192;
/// The copy must save one part in this many of the matrix, and one in so many of all that a guess reads.
const SAVED_OF_MATRIX: usize = 3;
const SAVED_OF_GUESS: usize = 16;
/// Tables take at most one part in this many of the RAM that the target's weights leave, or less if that limits the
/// context.
const TABLE_SHARE: u64 = 3;
const TABLE_SHARE_BESIDE_KV: u64 = 32;

/// What a draft model's logits are.
#[derive(Clone, Copy)]
pub(super) struct Output {
    /// Whether they are of a vocabulary of its own, which [`TOKEN_MAP`] translates.
    pub is_reduced: bool,
    /// Whether one step gives those of many positions.
    pub is_block: bool,
}

/// The forms that a draft model may take beside its target, from the quickest to the one that needs the least RAM.
pub(super) fn forms(draft: &Model, output: Output, target: &ModelRunner) -> Vec<Model> {
    let graph = &*draft.graph;
    let length = graph.shape(graph.logits()).width;
    let is_gpu = target.device.gpu.is_some();
    let mut plain = graph.clone();
    if is_gpu && length >= Shortlist::CANDIDATES {
        let tokens = output.is_reduced.then(|| plain.vector(Vector { name: Some(TOKEN_MAP.into()), start: 0, length }));
        plain.shortlist(None, tokens);
    }
    let cheap = with_rough_matrix(graph).filter(|_| !output.is_reduced);
    let chained = with_embedding_table(cheap.as_ref().unwrap_or(&plain), draft).filter(|_| is_gpu && !output.is_block);

    let plan = target.plan();
    let in_ram = if is_gpu { plan.outside_vram } else { Bytes::of(target.model.graph.weight_bytes()) };
    let limits_context = target.options.context.is_none() && plan.context < target.model.context();
    let share = if limits_context { TABLE_SHARE_BESIDE_KV } else { TABLE_SHARE };
    let room = Bytes(plan.budgets.ram.saturating_sub(in_ram).0 / share);
    let fits = |graph: &Graph| Bytes::of(graph.tables().iter().map(|id| graph.matrices[id.0].bytes()).sum()) <= room;
    let graphs = [chained, cheap, Some(plain)].into_iter().flatten().filter(fits);
    graphs.map(|graph| draft.with_graph(Arc::new(graph))).collect()
}

/// The graph with a rough copy of its output matrix, and a shortlist that the matrix itself rescores; if that pays.
fn with_rough_matrix(original: &Graph) -> Option<Graph> {
    let mut graph = original.clone();
    let mut limit = None;
    if let Op::Cap { limit: cap, .. } = graph.ops[graph.logits().0] {
        limit = Some(cap);
        graph.ops.pop();
        graph.values.pop();
    }
    let Op::MatMul { input, matrix: MatrixId(id), routing: None } = graph.ops[graph.logits().0] else { return None };
    let exact = graph.matrices[id].clone();
    // Q2_0 is smaller, but cuts off the largest weights, and so its shortlists often lack the best token.
    let kind = if exact.columns.is_multiple_of(GROUP) { BlockType::Q2_K } else { BlockType::Q4_0 };
    graph.matrices[id].kind = kind;
    let saved = exact.bytes().saturating_sub(graph.matrices[id].bytes());
    let pays = saved >= exact.bytes() / SAVED_OF_MATRIX && saved >= bytes_a_token(original) / SAVED_OF_GUESS;
    if exact.rows < LEAST_VOCABULARY || !pays {
        return None;
    }
    let table = graph.matrix(exact);
    graph.shortlist(Some(Rescoring { input, table, limit }), None);
    Some(graph)
}

/// The weights that one token goes through.
fn bytes_a_token(graph: &Graph) -> usize {
    let layers = graph.expert_layers();
    let unused: usize = layers.iter().map(|layer| (layer.experts.len() - layer.used) * layer.bytes).sum();
    graph.weight_bytes().saturating_sub(unused)
}

/// The graph with rounds, if it can have them. Tied embeddings share their table with the output matrix.
fn with_embedding_table(original: &Graph, model: &Model) -> Option<Graph> {
    let embeddings = Matrix::from(model.file.tensor(&original.embedding.name)?);
    if original.final_shortlist().is_none() || !original.suits_rounds() {
        return None;
    }
    let mut graph = original.clone();
    let tied = graph.tables().into_iter().find(|table| graph.matrices[table.0].name == embeddings.name);
    let table = tied.unwrap_or_else(|| graph.matrix(embeddings));
    graph.allow_rounds(table);
    Some(graph)
}

#[cfg(test)]
mod tests {
    use outcore_formats::BlockType::{BF16, Q2_K, Q3_K, Q4_0, Q6_K};
    use outcore_ops::probe::Probe;

    use super::*;

    #[test]
    fn only_a_matrix_that_is_much_of_a_guess_gets_a_rough_copy() {
        let rough_kind = |probe: Probe| {
            let graph = with_rough_matrix(&probe.graph())?;
            let Shortlist { logits, rescoring, .. } = graph.final_shortlist()?;
            let Rescoring { table, limit, .. } = rescoring?;
            assert!(graph.matrices[table.0].kind == probe.kinds[0] && limit.is_some() == probe.extras);
            let Op::MatMul { matrix, .. } = graph.ops[logits.0] else { panic!("a cap is left") };
            Some(graph.matrices[matrix.0].kind)
        };
        let base = Probe {
            kinds: vec![Q6_K],
            width: 256,
            query_heads: 8,
            head_size: 32,
            vocabulary: 10_000,
            ..Probe::default()
        };
        assert_eq!(rough_kind(Probe { extras: true, ..base.clone() }), Some(Q2_K));
        assert_eq!(rough_kind(Probe { experts: Some((256, 2)), ..base.clone() }), Some(Q2_K));
        assert_eq!(rough_kind(Probe { kinds: vec![BF16], width: 288, ..base.clone() }), Some(Q4_0));
        assert_eq!(rough_kind(Probe { kinds: vec![Q3_K], ..base.clone() }), None);
        assert_eq!(rough_kind(Probe { kinds: vec![Q6_K; 99], ..base.clone() }), None);
        assert_eq!(rough_kind(Probe { vocabulary: 4000, ..base }), None);
    }
}
