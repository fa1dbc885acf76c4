//! Sparse attention: each token attends over a *list* of its own.
//!
//! A [`LineCache`] keeps a *line* of f16s in the pages of KV, for each position or for each group of positions. A line
//! is in one piece, so that reading a few costs little in any tier. An [`Indexer`] chooses among the groups. A token's
//! list is its sliding window, then the lines of the groups that were chosen, and then those of its own unfinished
//! group. Attention cuts that list into segments, as it would cut positions.

use std::ops::Range;

use half::f16;

use crate::layout::{BLOCK, PAGE, SEGMENT};
use crate::{Graph, Heads, History, Op, Rows, Value, VectorId};

/// Stores the row of each token that ends a group of `stride` positions. It has no result.
#[derive(Clone, Copy, Debug)]
pub struct LineCache {
    pub keys: Value,
    /// These follow the keys in a line. Without them, the keys are the values too.
    pub values: Option<Value>,
    pub stride: usize,
    pub line_bytes: usize,
    /// Where this cache's part of a page starts, in bytes.
    pub offset: usize,
}

impl LineCache {
    /// The length of this cache's part of a page.
    pub fn bytes(&self) -> usize {
        PAGE.div_ceil(self.stride) * self.line_bytes
    }

    /// The lines that the token at this position sees.
    pub fn lines(&self, position: usize) -> usize {
        (position + 1) / self.stride
    }

    /// The line that the token at this position writes, if it ends a group.
    pub fn written_at(&self, position: usize) -> Option<usize> {
        (position + 1).is_multiple_of(self.stride).then(|| position / self.stride)
    }

    /// A line's page, which is that of its group's last position, and its bytes in this cache's part of that page.
    pub fn locate(&self, line: usize) -> (usize, Range<usize>) {
        let position = (line + 1) * self.stride - 1;
        let start = position % PAGE / self.stride * self.line_bytes;
        (position / PAGE, start..start + self.line_bytes)
    }
}

/// Scores the lines of a cache for each token, and chooses the best. A result's row has their numbers, as bits, in
/// rising order. A token that sees no more lines than that has them all, and its row is undefined.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    /// Heads as long as a line.
    pub queries: Value,
    /// One for each head. Without them, all are 1.
    pub weights: Option<Value>,
    pub cache: Value,
    pub heads: usize,
    pub chosen: usize,
}

impl Indexer {
    pub const MAX_SIZE: usize = 128;
    pub const MAX_CHOSEN: usize = 16384;
}

#[derive(Clone, Copy, Debug)]
pub struct SparseHeads {
    /// A multiple of `kv`.
    pub queries: usize,
    pub kv: usize,
    /// A multiple of 32, and at most [`Heads::MAX_SIZE`].
    pub size: usize,
    pub scale: f32,
    /// For each query head, one more score, whose value is zero.
    pub sinks: Option<VectorId>,
}

/// Queries and lines have been normalized and rotated already.
#[derive(Clone, Copy, Debug)]
pub struct SparseAttention {
    pub query: Value,
    pub heads: SparseHeads,
    /// The lines of the last positions, which are keys and values at once.
    pub window: Option<History>,
    pub cache: Option<Value>,
    /// An indexer's result. Without one, a token's list has every line that it sees.
    pub selection: Option<Value>,
}

/// How the lists of one layer are made.
#[derive(Clone, Copy, Debug)]
pub struct Lists {
    pub line_bytes: usize,
    /// Where a line's values start, in bytes.
    pub values_offset: usize,
    pub window: usize,
    pub cache: Option<LineCache>,
    /// The most groups that are chosen, or `None` if all lines are read; and the lines of each group.
    pub chosen: Option<usize>,
    pub group_lines: usize,
}

/// An entry of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed {
    /// A position in the sliding window.
    Recent(usize),
    /// A line of the cache.
    Cached(usize),
}

impl Lists {
    fn lines(&self, position: usize) -> usize {
        self.cache.map_or(0, |cache| cache.lines(position))
    }

    /// The lines that a token sees, and that its list leaves out.
    fn dropped(&self, position: usize) -> usize {
        let groups = self.lines(position) / self.group_lines;
        self.chosen.map_or(0, |chosen| groups.saturating_sub(chosen) * self.group_lines)
    }

    pub fn length(&self, position: usize) -> usize {
        self.window.min(position + 1) + self.lines(position) - self.dropped(position)
    }

    /// The most segments of a list, in a sequence of this length.
    pub fn segments(&self, positions: usize) -> usize {
        let most_lines = self.chosen.map_or(usize::MAX, |chosen| (chosen + 1) * self.group_lines - 1);
        (self.window.min(positions) + self.lines(positions - 1).min(most_lines)).div_ceil(SEGMENT)
    }

    /// An entry of a token's list. `selection` is that token's row of the indexer's result.
    pub fn entry(&self, position: usize, selection: &[u32], index: usize) -> Listed {
        let recent = self.window.min(position + 1);
        let Some(index) = index.checked_sub(recent) else { return Listed::Recent(position + 1 - recent + index) };
        let dropped = self.dropped(position);
        match selection.get(index / self.group_lines).filter(|_| dropped > 0) {
            Some(&group) => Listed::Cached(group as usize * self.group_lines + index % self.group_lines),
            None => Listed::Cached(index + dropped),
        }
    }

    /// The pages that a token's list has lines of, in rising order and with repeats.
    pub fn pages(&self, position: usize, selection: &[u32]) -> impl Iterator<Item = usize> {
        (0..self.length(position)).filter_map(move |index| match self.entry(position, selection, index) {
            Listed::Recent(_) => None,
            Listed::Cached(line) => self.cache.map(|cache| cache.locate(line).0),
        })
    }
}

impl Graph {
    pub fn cache_lines(&mut self, keys: Value, values: Option<Value>, stride: usize) -> Value {
        let shape = self.shape(keys);
        assert!(shape.rows == Rows::Tokens && shape.width.is_multiple_of(BLOCK) && stride > 0);
        assert!(values.is_none_or(|values| self.shape(values) == shape));
        let line_bytes = (1 + usize::from(values.is_some())) * shape.width * size_of::<f16>();
        self.push(Op::CacheLines(LineCache { keys, values, stride, line_bytes, offset: 0 }), Rows::Tokens, 0)
    }

    pub fn index(&mut self, queries: Value, weights: Option<Value>, cache: Value, chosen: usize) -> Value {
        let size = self.line_cache(cache).line_bytes / size_of::<f16>();
        let heads = self.shape(queries).width / size;
        assert!(size <= Indexer::MAX_SIZE && self.shape(queries).width == heads * size);
        assert!(weights.is_none_or(|it| self.shape(it).width == heads) && (1..=Indexer::MAX_CHOSEN).contains(&chosen));
        self.push(Op::Index(Indexer { queries, weights, cache, heads, chosen }), Rows::Tokens, chosen)
    }

    /// `window` is a value with a line for each token, and how many positions a query sees of it.
    pub fn attend_sparse(
        &mut self,
        query: Value,
        heads: SparseHeads,
        window: Option<(Value, usize)>,
        cache: Option<Value>,
        selection: Option<Value>,
    ) -> Value {
        let SparseHeads { queries, kv, size, .. } = heads;
        assert!(size.is_multiple_of(BLOCK) && size <= Heads::MAX_SIZE);
        assert!(queries.is_multiple_of(kv) && self.shape(query).width == queries * size);
        let side_bytes = kv * size * size_of::<f16>();
        let window = window.map(|(lines, positions)| {
            assert_eq!(self.shape(lines).width, kv * size);
            History::new(lines, positions, side_bytes)
        });
        let lines = cache.map(|cache| self.line_cache(cache));
        assert!(lines.is_none_or(|lines| self.shape(lines.keys).width == kv * size));
        // No list is empty, and all its lines have one form.
        assert!(match window {
            Some(_) => lines.is_none_or(|lines| lines.values.is_none()),
            None => lines.is_some_and(|lines| lines.stride == 1),
        });
        let layer = SparseAttention { query, heads, window, cache, selection };
        self.push(Op::AttendSparse(layer), Rows::Tokens, queries * size)
    }

    /// The cache that this operation writes.
    pub fn line_cache(&self, written: Value) -> LineCache {
        let Op::CacheLines(cache) = self.ops[written.0] else { panic!("{written:?} is no cache") };
        cache
    }

    pub fn line_caches(&self) -> impl Iterator<Item = &LineCache> {
        self.ops.iter().filter_map(|op| if let Op::CacheLines(cache) = op { Some(cache) } else { None })
    }

    pub fn sparse_attentions(&self) -> impl Iterator<Item = &SparseAttention> {
        self.ops.iter().filter_map(|op| if let Op::AttendSparse(layer) = op { Some(layer) } else { None })
    }

    pub fn lists(&self, layer: &SparseAttention) -> Lists {
        let side_bytes = layer.heads.kv * layer.heads.size * size_of::<f16>();
        let cache = layer.cache.map(|cache| self.line_cache(cache));
        let indexer = layer.selection.map(|selection| match self.ops[selection.0] {
            Op::Index(indexer) => indexer,
            _ => panic!("{selection:?} is no selection"),
        });
        let group_lines = indexer.zip(cache).map_or(1, |(it, cache)| self.line_cache(it.cache).stride / cache.stride);
        let line_bytes = cache.map_or(side_bytes, |cache| cache.line_bytes);
        Lists {
            line_bytes,
            values_offset: line_bytes - side_bytes,
            window: layer.window.map_or(0, |window| window.slots),
            cache,
            chosen: indexer.map(|indexer| indexer.chosen),
            group_lines,
        }
    }

    /// The longest part that one cache has of a page of KV.
    pub fn line_cache_page_bytes(&self) -> usize {
        self.line_caches().map(LineCache::bytes).max().unwrap_or(0)
    }

    /// The share of its pages of KV that the last token of a sequence of this length reads.
    pub fn share_of_kv_read(&self, positions: usize) -> f64 {
        if self.line_cache_page_bytes() == 0 || positions == 0 {
            return 1.0;
        }
        let last = positions - 1;
        let bytes_read = |op: &Op| match op {
            Op::Index(indexer) => {
                let cache = self.line_cache(indexer.cache);
                cache.lines(last) * cache.line_bytes
            }
            Op::AttendSparse(layer) => {
                let lists = self.lists(layer);
                (lists.lines(last) - lists.dropped(last)) * lists.line_bytes
            }
            _ => 0,
        };
        self.ops.iter().map(bytes_read).sum::<usize>() as f64 / (positions.div_ceil(PAGE) * self.page_bytes) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(window: usize, stride: usize, chosen: Option<usize>, group_lines: usize) -> Lists {
        let cache = Some(LineCache { keys: Graph::INPUT, values: None, stride, line_bytes: 64, offset: 0 });
        Lists { line_bytes: 64, values_offset: 0, window, cache, chosen, group_lines }
    }

    fn list(lists: Lists, position: usize, selection: &[u32]) -> Vec<Listed> {
        (0..lists.length(position)).map(|index| lists.entry(position, selection, index)).collect()
    }

    #[test]
    fn a_list_is_the_window_then_the_chosen_groups_and_then_the_unfinished_one() {
        use Listed::{Cached, Recent};
        assert_eq!(list(lists(0, 1, Some(2), 2), 8, &[0, 2]), [0, 1, 4, 5, 8].map(Cached));
        assert_eq!(list(lists(0, 1, Some(2), 2), 2, &[0, 99]), [0, 1, 2].map(Cached));
        assert_eq!(list(lists(2, 4, Some(1), 1), 12, &[1]), [Recent(11), Recent(12), Cached(1)]);
        assert_eq!(list(lists(9, 2, None, 1), 2, &[]), [Recent(0), Recent(1), Recent(2), Cached(0)]);
    }

    #[test]
    fn no_list_has_more_segments_than_there_is_room_for_and_no_two_lines_share_a_place() {
        for lists in
            [lists(0, 1, Some(32), 4), lists(128, 4, Some(128), 1), lists(40, 3, None, 1), lists(1, 128, None, 1)]
        {
            assert!((0..900).all(|position| lists.length(position) <= lists.segments(position + 1) * SEGMENT));
            let cache = lists.cache.unwrap();
            let places: Vec<_> = (0..99).map(|line| cache.locate(line)).collect();
            assert!(places.iter().all(|(_, bytes)| bytes.end <= cache.bytes()));
            assert!(places.is_sorted_by(|a, b| (a.0, a.1.end) <= (b.0, b.1.start)));
        }
    }
}
