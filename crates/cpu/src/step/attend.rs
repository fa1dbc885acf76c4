//! Stages of attention: one round appends keys and values to the history, and the next ones attend over it.

use std::ops::Range;

use half::f16;
use outcore_ops::history::Window;
use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::scalar::Fold;
use outcore_ops::{Attention, Error, Heads, Host, Place, Spot, Value};

use super::{Step, Token, Walk, piece};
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
        layer.appended.into_iter().for_each(|appended| self.append(layer, appended, pool));
        for window in &self.walk(layer).windows {
            let Window { segments, staged } = window;
            if !staged.is_empty() {
                let bay = self.slabs.grid(self.scratch(Item::bay(layer, output)), staged.len(), layer.bytes());
                let slots = staged.iter().filter_map(|staged| staged.page.slot());
                // SAFETY: no round is running, and each page has its own row.
                let rows = (0..staged.len()).map(|row| unsafe { bay.write(row, 0..bay.width()) });
                host.supply_kv(layer, slots.zip(rows).collect())?;
            }
            if self.tokens() <= SPLIT_TOKENS && segments.len() > 1 && pool.threads() > 1 {
                self.attend_split(layer, output, window, pool);
            } else {
                self.attend_whole(layer, output, window, pool);
            }
        }
        if let Some(ring) = layer.ring.filter(|_| self.graph.is_last_reader(output)) {
            self.empty_bay(layer, ring);
        }
        Ok(())
    }

    fn walk(&self, layer: &Attention) -> &Walk<'a> {
        if layer.ring.is_some() { &self.windowed } else { &self.full }
    }

    /// A layer's part of one of a run's pages, unless that is on disk.
    fn part(&self, layer: &Attention, run: usize, index: usize) -> Option<Place> {
        let Some(ring) = layer.ring else { return Some(self.full.runs[run].pages[index].place()?.after(layer.offset)) };
        Some(self.in_ring(layer, ring, run, self.laps[run].spot(index)))
    }

    fn in_ring(&self, layer: &Attention, ring: usize, run: usize, spot: Spot) -> Place {
        match spot {
            Spot::Ring(page) => self.full.runs[run].state[self.graph.state.index(ring, page)].after(layer.offset),
            Spot::Bay(row) => self.scratch(Item::bay(layer, layer.owner)).after(row * layer.bytes()),
        }
    }

    fn empty_bay(&self, layer: &Attention, ring: usize) {
        for (run, lap) in self.laps.iter().enumerate() {
            for (row, page) in lap.returns(&self.graph.state) {
                let part = |spot| self.slabs.grid::<u8>(self.in_ring(layer, ring, run, spot), 1, layer.bytes());
                // SAFETY: no round is running, and the bay is no page.
                unsafe {
                    part(Spot::Ring(page)).write(0, 0..layer.bytes()).copy_from_slice(part(Spot::Bay(row)).row(0))
                };
            }
        }
    }

    fn append(&self, layer: &Attention, appended: [Value; 2], pool: &mut Pool<Workspace>) {
        let (Heads { kv, size, .. }, tokens) = (layer.heads, self.tokens());
        // A task goes along tokens, since neighbouring positions share cache lines.
        let task_heads = TASK_HEADS * tokens.min(PAGE);
        pool.run((kv * tokens).div_ceil(task_heads.max(1)), &|task, _| {
            let halves = &mut [f16::ZERO; Heads::MAX_SIZE][..size];
            for index in piece(task, task_heads, kv * tokens) {
                let (head, token) = (index / tokens, index % tokens);
                let Token { run, position } = self.walk(layer).tokens[token];
                let part = self.part(layer, run, position / PAGE).expect("a page that is written is near");
                let page = self.slabs.grid(part, kv, layer.format().bytes());
                for (side, projected) in appended.into_iter().enumerate() {
                    self.prepare(layer, 1 + side, self.value(projected), [token, head], halves);
                    // SAFETY: a page that is written has one sequence, and this head and position one task.
                    let put = |at, it: &[u8]| unsafe { page.write(head, at..at + it.len()) }.copy_from_slice(it);
                    layer.format().store(side, position, halves, put);
                }
            }
        });
    }

    fn attend_whole(&self, layer: &Attention, output: Value, window: &Window, pool: &mut Pool<Workspace>) {
        let (heads, size) = (&layer.heads, layer.heads.size);
        let per_thread = (self.tokens() * heads.queries).div_ceil(pool.threads());
        let tiles = self.tiles(layer, window, per_thread.clamp(1, Queries::MAX));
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
                let start = window.segments.start.max(queries.lengths[0].saturating_sub(queries.window) / SEGMENT);
                self.kernels.attend(queries, start..end, workspace, (&mut folds, &mut vectors));
            });
            let results = tile.members(heads).zip(folds).zip(vectors.chunks(size));
            for ((fold, vector), ((query, new_fold), new_vector)) in states().zip(results) {
                *fold = new_fold;
                vector.copy_from_slice(new_vector);
                self.end(layer, window, query, *fold, vector);
            }
        });
    }

    fn attend_split(&self, layer: &Attention, output: Value, window: &Window, pool: &mut Pool<Workspace>) {
        let (Heads { queries: heads, size, .. }, first) = (layer.heads, window.segments.start);
        let (all_heads, floats, segments) = (self.tokens() * heads, segment_floats(size), window.segments.len());
        let results: Grid<f32> = self.slabs.grid(self.scratch(Item::Segments(output.0)), all_heads, segments * floats);
        let tiles = self.tiles(layer, window, Queries::MAX);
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
                let written =
                    (self.walk(layer).tokens[token].position / SEGMENT + 1).saturating_sub(first).min(segments);
                // SAFETY: the last round wrote the results, and a head is in one task.
                let (results, (fold, out)) =
                    unsafe { (results.read(index, 0..written * floats), self.state(layer, output, token, head)) };
                self.begin(window, fold, out);
                for result in results.chunks_exact(floats) {
                    fold.add(out, Fold { maximum: result[size], sum: result[size + 1] }, &result[..size]);
                }
                self.end(layer, window, (token, head), *fold, out);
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
        let folds = self.slabs.grid(self.scratch(Item::Folds(output.0)), self.tokens(), layer.heads.queries);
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

    fn end(&self, layer: &Attention, window: &Window, (token, head): (usize, usize), fold: Fold, vector: &mut [f32]) {
        if window.segments.contains(&(self.walk(layer).tokens[token].position / SEGMENT)) {
            fold.finish(layer.heads.sinks.map(|sinks| self.vector(sinks)[head]), vector);
        }
    }

    fn tiles(&self, layer: &Attention, window: &Window, most: usize) -> Vec<Tile> {
        let Walk { runs, sharing, .. } = self.walk(layer);
        let readers = sharing.readers(runs, window.segments.start);
        readers.flat_map(|readers| Tile::all(&layer.heads, readers.tokens, most)).collect()
    }

    fn with_queries(
        &self,
        layer: &Attention,
        output: Value,
        window: &Window,
        tile: &Tile,
        attend: impl FnOnce(Queries),
    ) {
        let (Heads { size, scale, .. }, format, tokens) = (layer.heads, layer.format(), &self.walk(layer).tokens);
        let (projected, mut lengths, mut run) = (self.value(layer.query), Vec::new(), 0);
        let mut heads = vec![f16::ZERO; tile.queries.len() * size];
        for ((token, head), out) in tile.members(&layer.heads).zip(heads.chunks_exact_mut(size)) {
            self.prepare(layer, 0, projected, [token, head], out);
            lengths.push((tokens[token].position + 1).min(window.segments.end * SEGMENT));
            run = tokens[token].run;
        }
        let page = |index: usize| {
            let staged = || self.scratch(Item::bay(layer, output)).after(window.position(run, index) * layer.bytes());
            let part = self.slabs.grid(self.part(layer, run, index).unwrap_or_else(staged), 1, layer.bytes());
            // SAFETY: the round that writes pages has ended, and the bay has been filled.
            unsafe { part.read(0, span(tile.kv, format.bytes())) }
        };
        let window = layer.heads.window.unwrap_or(usize::MAX);
        attend(Queries { heads: &heads, format, lengths: &lengths, window, scale, page: &page });
    }

    /// Normalizes and rotates one projected head: of a query, a key or a value, as `kind` counts them.
    fn prepare(
        &self,
        layer: &Attention,
        kind: usize,
        projected: Grid<f32>,
        [token, head]: [usize; 2],
        out: &mut [f16],
    ) {
        let (place, rope) = (self.bound.placement.exchange.after(self.bound.schedule.rotations), layer.heads.rope);
        let rotations = self.slabs.grid(place, self.tokens(), self.graph.rotation_width());
        let turned = if kind < 2 { self.graph.rotation_span(rope) } else { 0..0 };
        // SAFETY: the host and an earlier stage wrote these.
        let (head, rotations) =
            unsafe { (projected.read(token, span(head, out.len())), rotations.read(token, turned)) };
        let norm = layer.heads.norms[kind].map(|norm| (self.vector(norm.weight), norm));
        self.kernels.prepare_head(head, norm, self.graph.ropes[rope.0].pairing, rotations, out);
    }
}

pub fn span(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}
