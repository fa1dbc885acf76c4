//! Attention: one round appends keys and values to their pages, and the next ones attend over them.

use std::ops::Range;

use half::f16;
use outcore_ops::kv_chunks::KvChunk;
use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::scalar::Fold;
use outcore_ops::{Attention, Error, Heads, Host, Place, RingPlace, Value, WriteBack};

use super::{AttentionPlan, Step, Token, piece};
use crate::kernels::{Queries, Workspace};
use crate::pool::Pool;
use crate::schedule::{SPLIT_TOKENS, ScratchItem, segment_floats};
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
    /// Tiles of at most `most` queries. The longest sequences come first, so that threads end together.
    pub fn all(heads: &Heads, tokens: Range<usize>, most: usize) -> impl Iterator<Item = Self> + use<> {
        let [first, count] = [tokens.start, tokens.len()].map(|tokens| tokens * heads.queries / heads.kv);
        (0..heads.kv).flat_map(move |kv| {
            let pieces = (0..count.div_ceil(most)).rev().map(move |index| piece(index, most, count));
            pieces.map(move |piece| Self { kv, queries: first + piece.start..first + piece.end })
        })
    }

    /// Each query's token and head.
    pub fn members(&self, heads: &Heads) -> impl Iterator<Item = (usize, usize)> {
        let group = heads.queries / heads.kv;
        let kv = self.kv;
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
        let is_read = !self.selected.is_empty() || !self.graph.attends_only_for_outputs(output);
        for chunk in self.plan(layer).chunks.iter().filter(|_| is_read) {
            let KvChunk { segments, staged } = chunk;
            if !staged.is_empty() {
                let staging =
                    self.slabs.grid(self.scratch(ScratchItem::staging(layer, output)), staged.len(), layer.bytes());
                let slots = staged.iter().map(|staged| staged.page).filter(|page| page.place().is_none());
                // SAFETY: no round is running, and each page has its own row.
                let rows = (0..staged.len()).map(|row| unsafe { staging.write(row, 0..staging.width()) });
                host.read_kv(layer.offset, slots.zip(rows).collect())?;
            }
            if self.tokens() <= SPLIT_TOKENS && segments.len() > 1 && pool.threads() > 1 {
                self.attend_split(layer, output, chunk, pool);
            } else {
                self.attend_whole(layer, output, chunk, pool);
            }
        }
        if let Some(ring) = layer.ring.filter(|_| self.graph.is_last_reader(output)) {
            self.write_back_ring(layer, ring);
        }
        Ok(())
    }

    fn plan(&self, layer: &Attention) -> &AttentionPlan<'a> {
        if layer.ring.is_some() { &self.sliding } else { &self.full }
    }

    /// A layer's part of one of a run's pages, unless that is on disk.
    fn part(&self, layer: &Attention, run: usize, index: usize) -> Option<Place> {
        let Some(ring) = layer.ring else { return Some(self.full.runs[run].pages[index].place()?.after(layer.offset)) };
        Some(self.in_ring(layer, ring, run, self.ring_steps[run].locate(index)))
    }

    fn in_ring(&self, layer: &Attention, ring: usize, run: usize, place: RingPlace) -> Place {
        match place {
            RingPlace::Ring(page) => self.full.runs[run].state[self.graph.state.index(ring, page)].after(layer.offset),
            RingPlace::Staging(row) => {
                self.scratch(ScratchItem::staging(layer, layer.owner)).after(row * layer.bytes())
            }
        }
    }

    fn write_back_ring(&self, layer: &Attention, ring: usize) {
        for (run, ring_step) in self.ring_steps.iter().enumerate() {
            for WriteBack { row, page } in ring_step.write_backs(&self.graph.state) {
                let part = |place| self.slabs.grid::<u8>(self.in_ring(layer, ring, run, place), 1, layer.bytes());
                // SAFETY: no round is running, and the staging buffer is no page.
                unsafe {
                    part(RingPlace::Ring(page))
                        .write(0, 0..layer.bytes())
                        .copy_from_slice(part(RingPlace::Staging(row)).row(0))
                };
            }
        }
    }

    fn append(&self, layer: &Attention, appended: [Value; 2], pool: &mut Pool<Workspace>) {
        let Heads { kv, size, .. } = layer.heads;
        let tokens = self.tokens();
        // A task goes along tokens, since neighbouring positions share cache lines.
        let task_heads = TASK_HEADS * tokens.min(PAGE);
        pool.run((kv * tokens).div_ceil(task_heads.max(1)), &|task, _| {
            let halves = &mut [f16::ZERO; Heads::MAX_KEY_SIZE][..size];
            for index in piece(task, task_heads, kv * tokens) {
                let head = index / tokens;
                let token = index % tokens;
                let Token { run, position, .. } = self.plan(layer).tokens[token];
                let part = self.part(layer, run, position / PAGE).expect("a page that is written is in memory");
                let page = self.slabs.grid(part, kv, layer.format().bytes());
                for (side, &projected) in appended[..layer.format().sides()].iter().enumerate() {
                    self.prepare(layer, 1 + side, self.value(projected), token, head, halves);
                    // SAFETY: a page that is written has one sequence, and this head and position one task.
                    let put = |at, it: &[u8]| unsafe { page.write(head, at..at + it.len()) }.copy_from_slice(it);
                    layer.format().store(side, position, halves, put);
                }
            }
        });
    }

    fn attend_whole(&self, layer: &Attention, output: Value, chunk: &KvChunk, pool: &mut Pool<Workspace>) {
        let heads = &layer.heads;
        let size = heads.value_size();
        let per_thread = (self.tokens() * heads.queries).div_ceil(pool.threads());
        let tiles = self.tiles(layer, chunk, per_thread.clamp(1, Queries::MAX));
        pool.run(tiles.len(), &|task, workspace| {
            let tile = &tiles[task];
            let mut folds = Vec::new();
            let mut vectors = Vec::new();
            // SAFETY: a query is in one tile.
            let states = || tile.members(heads).map(|(token, head)| unsafe { self.state(layer, output, token, head) });
            for (fold, vector) in states() {
                self.begin(chunk, fold, vector);
                folds.push(*fold);
                vectors.extend_from_slice(vector);
            }
            self.with_queries(layer, output, chunk, tile, |queries| {
                let end = chunk.segments.end.min(queries.lengths[queries.lengths.len() - 1].div_ceil(SEGMENT));
                let start = chunk.segments.start.max(queries.starts.first().map_or(0, |start| start / SEGMENT));
                self.kernels.attend(queries, start..end, workspace, (&mut folds, &mut vectors));
            });
            let results = tile.members(heads).zip(folds).zip(vectors.chunks(size));
            for ((fold, vector), ((query, new_fold), new_vector)) in states().zip(results) {
                *fold = new_fold;
                vector.copy_from_slice(new_vector);
                self.end(layer, chunk, query, *fold, vector);
            }
        });
    }

    fn attend_split(&self, layer: &Attention, output: Value, chunk: &KvChunk, pool: &mut Pool<Workspace>) {
        let heads = layer.heads.queries;
        let size = layer.heads.value_size();
        let first = chunk.segments.start;
        let all_heads = self.tokens() * heads;
        let floats = segment_floats(size);
        let segments = chunk.segments.len();
        let results: Grid<f32> =
            self.slabs.grid(self.scratch(ScratchItem::Segments(output.0)), all_heads, segments * floats);
        let tiles = self.tiles(layer, chunk, Queries::MAX);
        let task_segments = (segments * tiles.len() / (8 * pool.threads())).clamp(1, segments);
        let parts = segments.div_ceil(task_segments);
        pool.run(tiles.len() * parts, &|task, workspace| {
            let tile = &tiles[task / parts];
            let range = piece(task % parts, task_segments, segments);
            self.with_queries(layer, output, chunk, tile, |queries| {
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
                let token = index / heads;
                let head = index % heads;
                let written =
                    (self.plan(layer).tokens[token].last_seen / SEGMENT + 1).saturating_sub(first).min(segments);
                // SAFETY: the last round wrote the results, and a head is in one task.
                let (results, (fold, out)) =
                    unsafe { (results.read(index, 0..written * floats), self.state(layer, output, token, head)) };
                self.begin(chunk, fold, out);
                for result in results.chunks_exact(floats) {
                    fold.add(out, Fold { maximum: result[size], sum: result[size + 1] }, &result[..size]);
                }
                self.end(layer, chunk, (token, head), *fold, out);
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
        let folds = self.slabs.grid(self.scratch(ScratchItem::Folds(output.0)), self.tokens(), layer.heads.queries);
        // SAFETY: passed on to the caller.
        unsafe {
            (
                &mut folds.write(token, span(head, 1))[0],
                self.value(output).write(token, span(head, layer.heads.value_size())),
            )
        }
    }

    fn begin(&self, chunk: &KvChunk, fold: &mut Fold, vector: &mut [f32]) {
        if chunk.segments.start == 0 {
            *fold = Fold::EMPTY;
            vector.fill(0.0);
        }
    }

    fn end(&self, layer: &Attention, chunk: &KvChunk, (token, head): (usize, usize), fold: Fold, vector: &mut [f32]) {
        if chunk.segments.contains(&(self.plan(layer).tokens[token].last_seen / SEGMENT)) {
            fold.finish(layer.heads.sinks.map(|sinks| self.vector(sinks)[head]), vector);
        }
    }

    fn tiles(&self, layer: &Attention, chunk: &KvChunk, most: usize) -> Vec<Tile> {
        let AttentionPlan { runs, sharing, .. } = self.plan(layer);
        let readers = sharing.readers(runs, chunk.segments.start);
        readers.flat_map(|readers| Tile::all(&layer.heads, readers.tokens, most)).collect()
    }

    fn with_queries(
        &self,
        layer: &Attention,
        output: Value,
        chunk: &KvChunk,
        tile: &Tile,
        attend: impl FnOnce(Queries),
    ) {
        let Heads { size, scale, .. } = layer.heads;
        let format = layer.format();
        let tokens = &self.plan(layer).tokens;
        let projected = self.value(layer.query);
        let mut lengths = Vec::new();
        let mut starts = Vec::new();
        let mut run = 0;
        let mut heads = vec![f16::ZERO; tile.queries.len() * size];
        for ((token, head), out) in tile.members(&layer.heads).zip(heads.chunks_exact_mut(size)) {
            self.prepare(layer, 0, projected, token, head, out);
            lengths.push((tokens[token].last_seen + 1).min(chunk.segments.end * SEGMENT));
            starts.extend(layer.heads.window.map(|window| (tokens[token].position + 1).saturating_sub(window)));
            run = tokens[token].run;
        }
        let page = |index: usize| {
            let staged = || {
                self.scratch(ScratchItem::staging(layer, output)).after(chunk.staging_row(run, index) * layer.bytes())
            };
            let part = self.slabs.grid(self.part(layer, run, index).unwrap_or_else(staged), 1, layer.bytes());
            // SAFETY: the round that writes pages has ended, and the staging buffer has been filled.
            unsafe { part.read(0, span(tile.kv, format.bytes())) }
        };
        attend(Queries { heads: &heads, format, lengths: &lengths, starts: &starts, scale, page: &page });
    }

    /// Normalizes and rotates one projected head. `kind` is 0 for a query, 1 for a key and 2 for a value.
    fn prepare(
        &self,
        layer: &Attention,
        kind: usize,
        projected: Grid<f32>,
        token: usize,
        head: usize,
        out: &mut [f16],
    ) {
        let rope = layer.heads.rope;
        let rotations = match kind {
            0 => self.rotations_in(token, self.graph.query_rotation_span(rope)),
            1 => self.rotations(token, rope),
            _ => &[],
        };
        let norm = layer.heads.norms[kind].map(|norm| (self.vector(norm.weight), norm));
        let prepare_part = |projected: Grid<f32>, rotations: &[f32], out: &mut [f16]| {
            // SAFETY: an earlier fused op wrote the projection.
            let part = unsafe { projected.read(token, span(head, out.len())) };
            self.kernels.prepare_head(part, norm, self.graph.ropes[rope.0].pairing, rotations, out);
        };
        let Some((query, [_, key])) = layer.rotary_query.zip(layer.appended) else {
            return prepare_part(projected, rotations, out);
        };
        let (latent, rotary) = out.split_at_mut(layer.heads.value_size());
        prepare_part(projected, &[], latent);
        prepare_part(self.value([query, key][kind]), rotations, rotary);
    }
}

pub fn span(index: usize, size: usize) -> Range<usize> {
    index * size..(index + 1) * size
}
