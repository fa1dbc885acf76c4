//! Sparse attention: its caches, its indexers, and attention over each token's list.
//!
//! A task gathers one segment of a list into pages of the usual format, which the usual kernels then take.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use outcore_ops::layout::{BLOCK, PAGE, SEGMENT};
use outcore_ops::page::HeadFormat;
use outcore_ops::scalar::{self, Fold, SCORED_LINES};
use outcore_ops::{Error, Host, Indexer, LineCache, Listed, Pairing, Place, SparseAttention, SparseHeads, Value};

use super::attend::span;
use super::{Step, Token, piece};
use crate::kernels::{Queries, Workspace};
use crate::pool::Pool;
use crate::schedule::{SCORED_TOKENS, SPLIT_TOKENS, ScratchItem, segment_floats};
use crate::slabs::Grid;

/// Where a cache's part of each of one run's pages is.
struct Parts {
    cache: LineCache,
    places: Vec<Place>,
}

impl<'a> Step<'a> {
    pub(super) fn cache_lines(&self, cache: &LineCache, pool: &mut Pool<Workspace>) {
        pool.run(self.tokens().div_ceil(PAGE), &|task, _| {
            for token in piece(task, PAGE, self.tokens()) {
                let Token { run, position, .. } = self.full.tokens[token];
                let Some((page, bytes)) = cache.written_at(position).map(|line| cache.locate(line)) else { continue };
                let page = self.full.runs[run].pages[page].place().expect("a page that is written is in memory");
                let line = self.slabs.grid(page.after(cache.offset + bytes.start), 1, bytes.len() / size_of::<f16>());
                for (side, input) in [cache.keys].into_iter().chain(cache.values).map(|it| self.value(it)).enumerate() {
                    // SAFETY: an earlier fused op wrote the input, and a line has one token.
                    unsafe { self.narrow(input.row(token), line.write(0, span(side, input.width()))) };
                }
            }
        });
    }

    fn narrow(&self, row: &[f32], out: &mut [f16]) {
        for (block, out) in row.chunks(8 * BLOCK).zip(out.chunks_mut(8 * BLOCK)) {
            self.kernels.prepare_head(block, None, Pairing::Adjacent, &[], out);
        }
    }

    /// Finds a run's pages. Of those on disk, it reads the `wanted` ones for the operation that writes `output`.
    fn parts(
        &self,
        cache: LineCache,
        run: usize,
        output: Value,
        wanted: &mut dyn Iterator<Item = usize>,
        host: &mut dyn Host,
    ) -> Result<Parts, Error> {
        let pages = self.full.runs[run].kv_pages();
        let staged = |index: usize| self.scratch(ScratchItem::SpilledLines(output.0)).after(index * cache.bytes());
        let place = |index: usize| pages[index].place().map_or_else(|| staged(index), |page| page.after(cache.offset));
        if pages.iter().any(|page| page.place().is_none()) {
            let mut is_wanted = vec![false; pages.len()];
            wanted.for_each(|index| is_wanted[index] = true);
            let spilled = (0..pages.len()).filter(|&index| is_wanted[index] && pages[index].place().is_none());
            // SAFETY: no round is running, and each page has its own row.
            let row = |index| unsafe { self.slabs.grid(staged(index), 1, cache.bytes()).write(0, 0..cache.bytes()) };
            host.read_kv(cache.offset, spilled.map(|index| (pages[index], row(index))).collect())?;
        }
        Ok(Parts { cache, places: (0..pages.len()).map(place).collect() })
    }

    fn line(&self, Parts { cache, places }: &Parts, line: usize) -> &'a [f16] {
        let (page, bytes) = cache.locate(line);
        // SAFETY: the fused op that writes the cache has ended, and spilled pages have been read.
        unsafe { self.slabs.grid(places[page].after(bytes.start), 1, bytes.len() / size_of::<f16>()).row(0) }
    }

    pub(super) fn index(
        &self,
        indexer: &Indexer,
        output: Value,
        pool: &mut Pool<Workspace>,
        host: &mut dyn Host,
    ) -> Result<(), Error> {
        let cache = self.graph.line_cache(indexer.cache);
        let lines_of = |token: usize| cache.lines(self.full.tokens[token].position);
        let chosen: Grid<u32> = self.slabs.grid(self.place(output), self.tokens(), indexer.chosen);
        for run in 0..self.full.runs.len() {
            let own = self.tokens_of(run);
            let mut pages = (0..lines_of(own.end - 1)).map(|line| cache.locate(line).0);
            let parts = self.parts(cache, run, output, &mut pages, host)?;
            for tokens in own.clone().step_by(SCORED_TOKENS).map(|first| first..own.end.min(first + SCORED_TOKENS)) {
                let lines = lines_of(tokens.end - 1);
                let width = lines.next_multiple_of(SCORED_LINES);
                let scores = self.slabs.grid(self.scratch(ScratchItem::Scores(output.0)), tokens.len(), width);
                if lines > indexer.chosen {
                    self.score(indexer, &parts, tokens.clone(), scores, pool);
                }
                pool.run(tokens.len(), &|row, _| {
                    let lines = lines_of(tokens.start + row);
                    // SAFETY: the last round wrote the scores, and each task has its own row of the result.
                    let (scores, out) =
                        unsafe { (scores.read(row, 0..lines), chosen.write(tokens.start + row, 0..indexer.chosen)) };
                    if lines > indexer.chosen {
                        scalar::choose_lines(scores, out);
                    }
                });
            }
        }
        Ok(())
    }

    /// Scores all lines that the last of the tokens sees.
    fn score(
        &self,
        indexer: &Indexer,
        parts: &Parts,
        tokens: Range<usize>,
        scores: Grid<f32>,
        pool: &mut Pool<Workspace>,
    ) {
        let lines = parts.cache.lines(self.full.tokens[tokens.end - 1].position);
        let size = parts.cache.line_bytes / size_of::<f16>();
        pool.run(lines.div_ceil(SCORED_LINES), &|task, workspace| {
            let mut room = workspace.room();
            let keys: &mut [[f32; SCORED_LINES]] = room.take(size);
            let key: &mut [f32] = room.take(size);
            for lane in 0..SCORED_LINES {
                self.line(parts, (task * SCORED_LINES + lane).min(lines - 1)).convert_to_f32_slice(key);
                keys.iter_mut().zip(&*key).for_each(|(dimension, &x)| dimension[lane] = x);
            }
            for (row, token) in tokens.clone().enumerate() {
                // SAFETY: an earlier fused op wrote the inputs, and each task has its own columns of the scores.
                unsafe {
                    let weights = indexer.weights.map(|weights| self.value(weights).row(token));
                    let found = self.kernels.index_scores(self.value(indexer.queries).row(token), weights, keys);
                    scores.write(row, span(task, SCORED_LINES)).copy_from_slice(&found);
                }
            }
        });
    }

    pub(super) fn attend_sparse(
        &self,
        layer: &SparseAttention,
        output: Value,
        pool: &mut Pool<Workspace>,
        host: &mut dyn Host,
    ) -> Result<(), Error> {
        let SparseHeads { queries, kv, size, .. } = layer.heads;
        let lists = self.graph.lists(layer);
        let window = layer.window.map(|history| {
            let input = self.value(history.input);
            let lines = self.slabs.grid(self.scratch(ScratchItem::Lines(output.0)), self.tokens(), kv * size);
            // SAFETY: an earlier fused op wrote the input, and each task has its own line.
            pool.run(self.tokens(), &|token, _| unsafe {
                self.narrow(input.row(token), lines.write(token, 0..kv * size))
            });
            (history, lines)
        });
        let position = |token: usize| self.full.tokens[token].position;
        // SAFETY: an earlier fused op wrote the selection.
        let selection =
            |token| layer.selection.map_or(&[][..], |it| bytemuck::cast_slice(unsafe { self.value(it).row(token) }));

        for run in 0..self.full.runs.len() {
            let own = self.tokens_of(run);
            let mut pages = own.clone().flat_map(|token| lists.pages(position(token), selection(token)));
            let parts = lists.cache.map(|cache| self.parts(cache, run, output, &mut pages, host)).transpose()?;
            let line = |token: usize, index: usize| match lists.entry(position(token), selection(token), index) {
                Listed::Recent(wanted) => {
                    let (history, lines) = window.expect("the list has a window");
                    self.recall(&history, lines, token, wanted)
                }
                Listed::Cached(line) => self.line(parts.as_ref().expect("the list has a cache"), line),
            };
            for tokens in own.clone().step_by(SPLIT_TOKENS).map(|first| first..own.end.min(first + SPLIT_TOKENS)) {
                let segments = lists.segments(position(tokens.end - 1) + 1);
                let floats = segment_floats(size);
                let place = self.scratch(ScratchItem::ListSegments(output.0));
                let results: Grid<f32> = self.slabs.grid(place, tokens.len() * queries, segments * floats);
                pool.run(tokens.len() * kv * segments, &|task, workspace| {
                    let row = task / segments / kv;
                    let kv_head = task / segments % kv;
                    let segment = task % segments;
                    let token = tokens.start + row;
                    let entries = segment * SEGMENT..lists.length(position(token)).min((segment + 1) * SEGMENT);
                    let sides = |index: usize| {
                        [0, lists.values_offset / size_of::<f16>()]
                            .map(|side| &line(token, index)[side..][span(kv_head, size)])
                    };
                    let gathered: Vec<[&[f16]; 2]> = entries.map(sides).collect();
                    self.attend_segment(layer, token, kv_head, &gathered, workspace, &mut |head, fold, vector| {
                        // SAFETY: one task has this head and this segment.
                        let out = unsafe { results.write(row * queries + head, span(segment, floats)) };
                        out[..size].copy_from_slice(vector);
                        out[size..].copy_from_slice(&[fold.maximum, fold.sum]);
                    });
                });
                pool.run(tokens.len() * queries, &|row, _| {
                    let token = tokens.start + row / queries;
                    let written = lists.length(position(token)).div_ceil(SEGMENT);
                    // SAFETY: the last round wrote the results, and a head is in one task.
                    let (results, out) = unsafe {
                        (
                            results.read(row, 0..written * floats),
                            self.value(output).write(token, span(row % queries, size)),
                        )
                    };
                    let mut fold = Fold::EMPTY;
                    out.fill(0.0);
                    for result in results.chunks_exact(floats) {
                        fold.add(out, Fold { maximum: result[size], sum: result[size + 1] }, &result[..size]);
                    }
                    fold.finish(layer.heads.sinks.map(|sinks| self.vector(sinks)[row % queries]), out);
                });
            }
        }
        window.into_iter().for_each(|(history, lines)| self.remember(&history, lines));
        Ok(())
    }

    /// Gives `emit` the result of each query head that reads a KV head. `entries` have a key and a value.
    fn attend_segment(
        &self,
        layer: &SparseAttention,
        token: usize,
        kv_head: usize,
        entries: &[[&[f16]; 2]],
        workspace: &mut Workspace,
        emit: &mut dyn FnMut(usize, Fold, &[f32]),
    ) {
        if entries.is_empty() {
            return;
        }
        let SparseHeads { queries, kv, size, scale, .. } = layer.heads;
        let format = HeadFormat { size, latent: None, types: Default::default() };
        let mut pages = vec![f16::ZERO; entries.len().div_ceil(PAGE) * format.bytes() / size_of::<f16>()];
        let pages: &mut [u8] = bytemuck::cast_slice_mut(&mut pages);
        for (index, sides) in entries.iter().enumerate() {
            let page = &mut pages[span(index / PAGE, format.bytes())];
            for (side, halves) in sides.iter().enumerate() {
                format.store(side, index, halves, |at, bytes| page[at..][..bytes.len()].copy_from_slice(bytes));
            }
        }

        let group = span(kv_head, queries / kv);
        for first in group.clone().step_by(Queries::MAX) {
            let count = Queries::MAX.min(group.end - first);
            let mut heads = vec![f16::ZERO; count * size];
            // SAFETY: an earlier fused op wrote the queries.
            self.narrow(
                unsafe { self.value(layer.query).read(token, first * size..(first + count) * size) },
                &mut heads,
            );
            let page = |index: usize| &pages[span(index, format.bytes())];
            let lengths = &[entries.len(); Queries::MAX][..count];
            let queries = Queries { heads: &heads, format, lengths, starts: &[], scale, page: &page };
            self.kernels.attend_segments(queries, 0..1, workspace, &mut |query, _, fold, vector| {
                emit(first + query, fold, vector)
            });
        }
    }
}
