//! The buffers of indexers and of sparse attention.

use outcore_ops::scalar::SCORED_LINES;
use outcore_ops::{Graph, Limits, LineCache, Lists, Op};

use super::Form;
use crate::attention::staged_line_pages;

/// An indexer takes as many tokens at once as have this many scores, or one.
const SCORES: usize = 8 << 20;
/// A step whose lists have up to this many segments in all gives each its own workgroups.
const SPLIT_SEGMENTS: usize = 256;

pub fn score_room(limits: Limits, cache: LineCache) -> usize {
    let of_a_token = cache.lines(limits.context - 1).next_multiple_of(SCORED_LINES);
    (limits.tokens * of_a_token).min(SCORES.max(of_a_token))
}

/// Room for attention's results: one for each token, or in a small step for each segment of each list.
pub fn list_slots(limits: Limits, lists: Lists) -> usize {
    let segments = lists.segments(limits.context);
    limits.tokens.max((limits.tokens * segments).min(SPLIT_SEGMENTS))
}

/// The forms of its own result that an operation uses, beside its floats.
pub fn forms(op: &Op) -> &'static [Form] {
    match op {
        Op::Index(_) => &[Form::Scores, Form::KvStaging],
        Op::AttendSparse(_) => {
            &[Form::Queries, Form::Lines, Form::Lengths, Form::Vectors, Form::States, Form::KvStaging]
        }
        _ => &[],
    }
}

/// The bytes of those of its [`forms`] that no other operation has so.
pub fn bytes(graph: &Graph, limits: Limits, op: &Op, form: Form) -> Option<usize> {
    let staging =
        |cache: Option<_>| cache.map_or(0, |cache| staged_line_pages(limits) * graph.line_cache(cache).bytes());
    Some(match (op, form) {
        (Op::Index(indexer), Form::Scores) => 4 * score_room(limits, graph.line_cache(indexer.cache)),
        (Op::Index(indexer), Form::KvStaging) => staging(Some(indexer.cache)),
        (Op::AttendSparse(layer), Form::KvStaging) => staging(layer.cache),
        (Op::AttendSparse(layer), Form::Lines) => limits.tokens * layer.window.map_or(0, |window| window.row_bytes),
        (Op::AttendSparse(_), Form::Lengths) => limits.tokens * 16,
        (Op::AttendSparse(layer), Form::Vectors | Form::States) => {
            let floats = if form == Form::Vectors { layer.heads.size } else { 2 };
            4 * list_slots(limits, graph.lists(layer)) * layer.heads.queries * floats
        }
        _ => return None,
    })
}
