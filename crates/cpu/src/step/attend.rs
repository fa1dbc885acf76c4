//! Stages of attention: one round appends keys and values to the history, and the next attends over it.

use std::ops::Range;

use half::f16;
use outcore_ops::layout::{PAGE, SEGMENT, page_head_bytes, page_index};
use outcore_ops::scalar::Fold;
use outcore_ops::{Attention, Heads, Norm, Value};

use super::{Step, Token, piece};
use crate::kernels::{Queries, Segments, Workspace};
use crate::pool::Pool;
use crate::schedule::{Item, SPLIT_TOKENS, segment_floats};
use crate::slabs::Grid;

/// Heads that one task appends.
const TASK_HEADS: usize = 8;

/// Queries of one sequence that read one KV head. With `group` query heads to a KV head, query `i` is of token
/// `i / group`.
struct Tile {
    kv: usize,
    queries: Range<usize>,
}

impl Tile {
    /// Each query's token and head.
    fn members(&self, heads: &Heads) -> impl Iterator<Item = (usize, usize)> {
        let (group, kv) = (heads.queries / heads.kv, self.kv);
        self.queries.clone().map(move |query| (query / group, kv * group + query % group))
    }
}

impl<'a> Step<'a> {
    pub(super) fn attend(&self, layer: &Attention, output: Value, pool: &mut Pool<Workspace>) {
        self.append(layer, pool);
        let segments = self.tokens.iter().map(|token| token.position / SEGMENT + 1).fold(1, usize::max);
        let split = self.tokens.len() <= SPLIT_TOKENS && segments > 1 && pool.threads() > 1;
        match self.kernels.segments().filter(|_| split) {
            Some(kernel) => self.attend_split(layer, output, kernel, segments, pool),
            None => self.attend_whole(layer, output, pool),
        }
    }

    fn append(&self, layer: &Attention, pool: &mut Pool<Workspace>) {
        let Heads { kv, size, key_norm, .. } = layer.heads;
        let (keys, values, tokens) = (self.value(layer.key), self.value(layer.value), self.tokens.len());
        // A task goes along tokens, since neighbouring positions share cache lines.
        let task_heads = TASK_HEADS * tokens.min(PAGE);
        pool.run((kv * tokens).div_ceil(task_heads.max(1)), &|task, _| {
            let mut halves = [[f16::ZERO; Heads::MAX_SIZE]; 2];
            for index in piece(task, task_heads, kv * tokens) {
                let (head, token) = (index / tokens, index % tokens);
                self.prepare(keys, token, head, key_norm, &mut halves[0][..size]);
                // SAFETY: an earlier stage wrote the values.
                self.kernels.to_halves(unsafe { values.read(token, span(head, size)) }, &mut halves[1][..size]);
                let Token { run, position } = self.tokens[token];
                let page = self.page(layer, run, head, position / PAGE);
                for (side, halves) in halves.iter().enumerate() {
                    for (cell, halves) in halves[..size].as_chunks::<8>().0.iter().enumerate() {
                        let at = side * PAGE * size + page_index(position, 8 * cell);
                        // SAFETY: a page that is written has one sequence, and this head and position one task.
                        unsafe { page.write(0, at..at + 8) }.copy_from_slice(halves);
                    }
                }
            }
        });
    }

    fn attend_whole(&self, layer: &Attention, output: Value, pool: &mut Pool<Workspace>) {
        let (size, output) = (layer.heads.size, self.value(output));
        let per_thread = (self.tokens.len() * layer.heads.queries).div_ceil(pool.threads());
        let tiles = self.tiles(&layer.heads, per_thread.clamp(1, Queries::MAX));
        pool.run(tiles.len(), &|task, workspace| {
            let tile = &tiles[task];
            self.with_queries(layer, tile, workspace, |queries, workspace| {
                let mut members = tile.members(&layer.heads);
                self.kernels.attend(queries, workspace, &mut |vector| {
                    let (token, head) = members.next().expect("a vector for each query");
                    // SAFETY: a query is in one tile.
                    unsafe { output.write(token, span(head, size)) }.copy_from_slice(vector);
                });
            });
        });
    }

    fn attend_split(
        &self,
        layer: &Attention,
        output: Value,
        kernel: &dyn Segments,
        segments: usize,
        pool: &mut Pool<Workspace>,
    ) {
        let Heads { queries: heads, size, .. } = layer.heads;
        let (all_heads, floats) = (self.tokens.len() * heads, segment_floats(size));
        let results: Grid<f32> = self.slabs.grid(self.scratch(Item::Segments(output.0)), all_heads, segments * floats);
        let tiles = self.tiles(&layer.heads, Queries::MAX);
        let task_segments = (segments * tiles.len() / (8 * pool.threads())).clamp(1, segments);
        let parts = segments.div_ceil(task_segments);
        pool.run(tiles.len() * parts, &|task, workspace| {
            let (tile, range) = (&tiles[task / parts], piece(task % parts, task_segments, segments));
            self.with_queries(layer, tile, workspace, |queries, workspace| {
                kernel.attend_segments(queries, range, workspace, &mut |query, segment, fold, vector| {
                    let (token, head) = tile.members(&layer.heads).nth(query).expect("a query of the tile");
                    // SAFETY: a query is in one tile, and one task has both that tile and this segment.
                    let out = unsafe { results.write(token * heads + head, span(segment, floats)) };
                    out[..size].copy_from_slice(vector);
                    out[size..].copy_from_slice(&[fold.maximum, fold.sum]);
                });
            });
        });

        let (output, task_heads) = (self.value(output), 64_usize.div_ceil(segments));
        pool.run(all_heads.div_ceil(task_heads), &|task, _| {
            for index in piece(task, task_heads, all_heads) {
                let (token, head) = (index / heads, index % heads);
                let written = 0..(self.tokens[token].position / SEGMENT + 1) * floats;
                // SAFETY: the last round wrote the results, and a head is in one task.
                let (results, out) = unsafe { (results.read(index, written), output.write(token, span(head, size))) };
                let mut fold = Fold::EMPTY;
                out.fill(0.0);
                for result in results.chunks_exact(floats) {
                    fold.add(out, Fold { maximum: result[size], sum: result[size + 1] }, &result[..size]);
                }
                fold.finish(out);
            }
        });
    }

    /// Tiles of at most `most` queries. A run's longest histories come first, so that threads end together.
    fn tiles(&self, heads: &Heads, most: usize) -> Vec<Tile> {
        let (mut tiles, mut first) = (Vec::new(), 0);
        for run in self.runs {
            let count = run.tokens * heads.queries / heads.kv;
            for kv in 0..heads.kv {
                let pieces = (0..count.div_ceil(most)).rev().map(|index| piece(index, most, count));
                tiles.extend(pieces.map(|piece| Tile { kv, queries: first + piece.start..first + piece.end }));
            }
            first += count;
        }
        tiles
    }

    fn with_queries(
        &self,
        layer: &Attention,
        tile: &Tile,
        workspace: &mut Workspace,
        attend: impl FnOnce(Queries, &mut Workspace),
    ) {
        let Heads { size, query_norm, scale, .. } = layer.heads;
        let (projected, mut lengths, mut run) = (self.value(layer.query), Vec::new(), 0);
        let mut heads = vec![f16::ZERO; tile.queries.len() * size];
        for ((token, head), out) in tile.members(&layer.heads).zip(heads.chunks_exact_mut(size)) {
            self.prepare(projected, token, head, query_norm, out);
            lengths.push(self.tokens[token].position + 1);
            run = self.tokens[token].run;
        }
        // SAFETY: the round that writes pages has ended.
        let page = |index| unsafe { self.page(layer, run, tile.kv, index).row(0) };
        attend(Queries { heads: &heads, size, lengths: &lengths, scale, page: &page }, workspace);
    }

    /// Normalizes and rotates one projected query or key head.
    fn prepare(&self, projected: Grid<f32>, token: usize, head: usize, norm: Option<Norm>, out: &mut [f16]) {
        let place = self.bound.placement.exchange.after(self.bound.schedule.rotations);
        let rotations = self.slabs.grid(place, self.tokens.len(), out.len());
        // SAFETY: the host and an earlier stage wrote these.
        let (head, rotations) = unsafe { (projected.read(token, span(head, out.len())), rotations.row(token)) };
        let norm = norm.map(|norm| (self.vector(norm.weight), norm));
        self.kernels.prepare_head(head, norm, self.graph.rope.pairing, rotations, out);
    }

    /// One KV head's keys and values in one of a run's pages.
    fn page(&self, layer: &Attention, run: usize, kv: usize, index: usize) -> Grid<'a, f16> {
        let bytes = page_head_bytes(layer.heads.size);
        let place = self.runs[run].pages[layer.class][index].after(layer.offset + kv * bytes);
        self.slabs.grid(place, 1, bytes / size_of::<f16>())
    }
}

fn span(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}
