//! Stages of attention: one round appends keys and values to the history, and the next ones attend over it.

use std::ops::Range;

use half::f16;
use outcore_ops::history::Window;
use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::scalar::Fold;
use outcore_ops::{Attention, Error, Heads, Host, Norm, Page, Value};

use super::{Step, Token, piece};
use crate::kernels::{Queries, Workspace};
use crate::pool::Pool;
use crate::schedule::{Item, SPLIT_TOKENS, segment_floats};
use crate::slabs::Grid;

/// Heads that one task appends.
const TASK_HEADS: usize = 8;

/// Queries that read one KV head of the same pages. With `group` query heads to a KV head, query `i` is of token
/// `i / group`.
pub struct Tile {
    pub kv: usize,
    pub queries: Range<usize>,
}

impl Tile {
    /// Tiles of at most `most` queries. The longest histories come first, so that threads end together.
    pub fn all(heads: &Heads, tokens: Range<usize>, most: usize) -> impl Iterator<Item = Self> + use<> {
        let [first, count] = [tokens.start, tokens.len()].map(|tokens| tokens * heads.queries / heads.kv);
        (0..heads.kv).flat_map(move |kv| {
            let pieces = (0..count.div_ceil(most)).rev().map(move |index| piece(index, most, count));
            pieces.map(move |piece| Self { kv, queries: first + piece.start..first + piece.end })
        })
    }

    /// Each query's token and head.
    pub fn members(&self, heads: &Heads) -> impl Iterator<Item = (usize, usize)> {
        let (group, kv) = (heads.queries / heads.kv, self.kv);
        self.queries.clone().map(move |query| (query / group, kv * group + query % group))
    }
}

impl<'a> Step<'a> {
    pub(super) fn attend(
        &self,
        layer: &Attention,
        output: Value,
        pool: &mut Pool<Workspace>,
        host: &mut dyn Host,
    ) -> Result<(), Error> {
        self.append(layer, pool);
        for window in &self.windows {
            let Window { segments, staged } = window;
            if !staged.is_empty() {
                let bay = self.bay(layer, output, window);
                let slots = staged.iter().filter_map(|staged| staged.page.slot());
                // SAFETY: no round is running, and each page has its own row.
                let rows = (0..staged.len()).map(|row| unsafe { bay.write(row, 0..bay.width()) });
                host.supply_history(layer, slots.zip(rows).collect())?;
            }
            if self.tokens.len() <= SPLIT_TOKENS && segments.len() > 1 && pool.threads() > 1 {
                self.attend_split(layer, output, window, pool);
            } else {
                self.attend_whole(layer, output, window, pool);
            }
        }
        Ok(())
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
                let page = self.runs[run].history()[position / PAGE].place().expect("a page that is written is near");
                let page = self.slabs.grid(page.after(layer.offset), kv, layer.format().bytes());
                for (side, halves) in halves.iter().enumerate() {
                    // SAFETY: a page that is written has one sequence, and this head and position one task.
                    let put = |at, it: &[u8]| unsafe { page.write(head, at..at + it.len()) }.copy_from_slice(it);
                    layer.format().store(side, position, &halves[..size], put);
                }
            }
        });
    }

    fn attend_whole(&self, layer: &Attention, output: Value, window: &Window, pool: &mut Pool<Workspace>) {
        let (heads, size) = (&layer.heads, layer.heads.size);
        let per_thread = (self.tokens.len() * heads.queries).div_ceil(pool.threads());
        let tiles = self.tiles(heads, window, per_thread.clamp(1, Queries::MAX));
        pool.run(tiles.len(), &|task, workspace| {
            let (tile, mut folds, mut vectors) = (&tiles[task], Vec::new(), Vec::new());
            // SAFETY: a query is in one tile.
            let states = || tile.members(heads).map(|(token, head)| unsafe { self.state(layer, output, token, head) });
            for (fold, vector) in states() {
                self.begin(window, fold, vector);
                folds.push(*fold);
                vectors.extend_from_slice(vector);
            }
            self.with_queries(layer, output, window, tile, |queries| {
                let end = window.segments.end.min(queries.lengths[queries.lengths.len() - 1].div_ceil(SEGMENT));
                self.kernels.attend(queries, window.segments.start..end, workspace, (&mut folds, &mut vectors));
            });
            let results = tile.members(heads).zip(folds).zip(vectors.chunks(size));
            for ((fold, vector), (((token, _), new_fold), new_vector)) in states().zip(results) {
                *fold = new_fold;
                vector.copy_from_slice(new_vector);
                self.end(window, token, *fold, vector);
            }
        });
    }

    fn attend_split(&self, layer: &Attention, output: Value, window: &Window, pool: &mut Pool<Workspace>) {
        let (Heads { queries: heads, size, .. }, first) = (layer.heads, window.segments.start);
        let (all_heads, floats, segments) = (self.tokens.len() * heads, segment_floats(size), window.segments.len());
        let results: Grid<f32> = self.slabs.grid(self.scratch(Item::Segments(output.0)), all_heads, segments * floats);
        let tiles = self.tiles(&layer.heads, window, Queries::MAX);
        let task_segments = (segments * tiles.len() / (8 * pool.threads())).clamp(1, segments);
        let parts = segments.div_ceil(task_segments);
        pool.run(tiles.len() * parts, &|task, workspace| {
            let (tile, range) = (&tiles[task / parts], piece(task % parts, task_segments, segments));
            self.with_queries(layer, output, window, tile, |queries| {
                let range = first + range.start..first + range.end;
                self.kernels.attend_segments(queries, range, workspace, &mut |query, segment, fold, vector| {
                    let (token, head) = tile.members(&layer.heads).nth(query).expect("a query of the tile");
                    // SAFETY: a query is in one tile, and one task has both that tile and this segment.
                    let out = unsafe { results.write(token * heads + head, span(segment - first, floats)) };
                    out[..size].copy_from_slice(vector);
                    out[size..].copy_from_slice(&[fold.maximum, fold.sum]);
                });
            });
        });

        let task_heads = 64_usize.div_ceil(segments);
        pool.run(all_heads.div_ceil(task_heads), &|task, _| {
            for index in piece(task, task_heads, all_heads) {
                let (token, head) = (index / heads, index % heads);
                let written = (self.tokens[token].position / SEGMENT + 1).saturating_sub(first).min(segments);
                // SAFETY: the last round wrote the results, and a head is in one task.
                let (results, (fold, out)) =
                    unsafe { (results.read(index, 0..written * floats), self.state(layer, output, token, head)) };
                self.begin(window, fold, out);
                for result in results.chunks_exact(floats) {
                    fold.add(out, Fold { maximum: result[size], sum: result[size + 1] }, &result[..size]);
                }
                self.end(window, token, *fold, out);
            }
        });
    }

    /// What a query has folded so far.
    ///
    /// # Safety
    /// Nothing else may be using that query's.
    unsafe fn state(
        &self,
        layer: &Attention,
        output: Value,
        token: usize,
        head: usize,
    ) -> (&'a mut Fold, &'a mut [f32]) {
        let folds = self.slabs.grid(self.scratch(Item::Folds(output.0)), self.tokens.len(), layer.heads.queries);
        // SAFETY: passed on to the caller.
        unsafe {
            (&mut folds.write(token, span(head, 1))[0], self.value(output).write(token, span(head, layer.heads.size)))
        }
    }

    fn begin(&self, window: &Window, fold: &mut Fold, vector: &mut [f32]) {
        if window.segments.start == 0 {
            *fold = Fold::EMPTY;
            vector.fill(0.0);
        }
    }

    fn end(&self, window: &Window, token: usize, fold: Fold, vector: &mut [f32]) {
        if window.segments.contains(&(self.tokens[token].position / SEGMENT)) {
            fold.finish(vector);
        }
    }

    fn tiles(&self, heads: &Heads, window: &Window, most: usize) -> Vec<Tile> {
        let readers = self.sharing.readers(self.runs, window.segments.start);
        readers.flat_map(|readers| Tile::all(heads, readers.tokens, most)).collect()
    }

    fn bay(&self, layer: &Attention, output: Value, window: &Window) -> Grid<'a, u8> {
        self.slabs.grid(self.scratch(Item::Bay(output.0)), window.staged.len(), layer.bytes())
    }

    fn with_queries(
        &self,
        layer: &Attention,
        output: Value,
        window: &Window,
        tile: &Tile,
        attend: impl FnOnce(Queries),
    ) {
        let (Heads { size, query_norm, scale, .. }, format) = (layer.heads, layer.format());
        let (projected, mut lengths, mut run) = (self.value(layer.query), Vec::new(), 0);
        let mut heads = vec![f16::ZERO; tile.queries.len() * size];
        for ((token, head), out) in tile.members(&layer.heads).zip(heads.chunks_exact_mut(size)) {
            self.prepare(projected, token, head, query_norm, out);
            lengths.push((self.tokens[token].position + 1).min(window.segments.end * SEGMENT));
            run = self.tokens[token].run;
        }
        let (history, bay) = (self.runs[run].history(), self.bay(layer, output, window));
        let page = |index: usize| {
            let (grid, row) = match history[index] {
                Page::Memory(place) => (self.slabs.grid(place.after(layer.offset), 1, layer.bytes()), 0),
                Page::Disk(_) => (bay, window.position(run, index)),
            };
            // SAFETY: the round that writes pages has ended, and the bay has been filled.
            unsafe { grid.read(row, span(tile.kv, format.bytes())) }
        };
        attend(Queries { heads: &heads, format, lengths: &lengths, scale, page: &page });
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
}

pub fn span(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}
