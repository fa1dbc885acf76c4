//! Sparse attention: its caches, its indexers, and attention over each token's list.

use std::ops::Range;

use outcore_ops::layout::SEGMENT;
use outcore_ops::scalar::SCORED_LINES;
use outcore_ops::{Indexer, LineCache, Lists, SparseAttention, SparseHeads, Value};

use super::{Arguments, Dispatch, DispatchGroup, DispatchGroups, HostAction, Kernel, Setting, Shader, Step, Work};
use crate::attention::{ItemKernels, SMALL_STEP, staged_line_pages};
use crate::compile::Form;
use crate::compile::sparse::{list_slots, score_room};

/// The tokens that a workgroup scores with the lines that it has loaded, and the most heads that it takes at once.
const SCORED_TOKENS: usize = 16;
const SCORED_HEADS: usize = 16;
/// Beyond so many lines, a small step chooses among them with all the threads that a workgroup can have.
const MANY_LINES: usize = 4096;
/// The quads that a thread gathers.
const GATHERED_QUADS: usize = 4;

/// Where attention's kernels find a list's lines, as `attention.glsl` numbers it.
#[derive(Clone, Copy)]
enum ListSource {
    InPlace = 1,
    Gathered,
}

impl Step<'_> {
    pub(super) fn cache_lines(&self, cache: LineCache) -> DispatchGroup {
        let side = |(side, input): (usize, Value)| {
            let offset = cache.offset + side * cache.line_bytes / 2;
            let dispatch = self.narrow(input, offset, self.scratch(self.compiled.tables.tokens));
            Dispatch { kernel: with_cache(dispatch.kernel, cache), ..dispatch }
        };
        let dispatches = [cache.keys].into_iter().chain(cache.values).enumerate().map(side).collect();
        DispatchGroup { name: "cache lines".into(), dispatches, host_actions: Vec::new() }
    }

    fn narrow(&self, input: Value, offset: usize, target: u64) -> Dispatch {
        let width = self.graph.shape(input).width;
        Dispatch {
            kernel: self.kernel(Shader::Narrow, 64).with([(Setting::Width, width)]),
            workgroups: [width.div_ceil(8 * 64), self.shape.tokens, 1],
            arguments: Arguments::new(&[offset], &[], &[self.buffer(input, Form::Floats), target]),
            work: Work::NONE,
        }
    }

    /// Brings a cache's part of a group's pages to where the table of pages says, for the operation with this result.
    fn fetch_lines(&self, cache: LineCache, result: Value, group: usize, dispatch_groups: &mut DispatchGroups) {
        let shape = &self.shape.sparse.groups[group];
        dispatch_groups.host_action(shape.from_host.then_some(HostAction::ReadLines { result, group }));
        if shape.has_staged_pages {
            let staging = self.buffer(result, Form::KvStaging);
            let dispatch =
                self.stage_pages(cache.offset, cache.bytes(), group, staging, staged_line_pages(self.limits));
            dispatch_groups.push(DispatchGroup::of("stage KV", dispatch));
        }
    }

    /// The work of reading so many bytes of lines.
    fn line_work(&self, bytes: usize) -> Work {
        self.pcie_work(if self.works_in_ram || self.shape.sparse.is_over_pcie { bytes } else { 0 })
    }

    pub(super) fn index(&self, indexer: Indexer, result: Value, dispatch_groups: &mut DispatchGroups) {
        let cache = self.graph.line_cache(indexer.cache);
        let lines = cache.lines(self.shape.sparse.positions - 1);
        if lines <= indexer.chosen {
            return;
        }
        let pitch = lines.next_multiple_of(SCORED_LINES);
        let at_once = score_room(self.limits, cache) / pitch;
        for (index, group) in self.shape.sparse.groups.iter().enumerate() {
            self.fetch_lines(cache, result, index, dispatch_groups);
            for first in group.tokens.clone().step_by(at_once) {
                let tokens = first..group.tokens.end.min(first + at_once);
                dispatch_groups.push(self.index_scores(indexer, result, tokens.clone(), pitch));
                let threads = if tokens.len() <= SMALL_STEP && lines > MANY_LINES {
                    1 << self.hardware.max_threads.min(1024).ilog2()
                } else {
                    256
                };
                let kernel = with_cache(self.kernel(Shader::ChooseLines, threads), cache)
                    .with([(Setting::Chosen, indexer.chosen)]);
                let buffers = [Form::Scores, Form::Floats].map(|form| self.buffer(result, form));
                let addresses = [&[self.scratch(self.compiled.tables.token_runs)], &buffers[..]].concat();
                let arguments = Arguments::new(&[first, pitch], &[], &addresses);
                // A score is read six times, with an atomic sum or a comparison.
                let work = Work::computing(256 * tokens.len() * lines);
                let dispatch = Dispatch { kernel, workgroups: [1, tokens.len(), 1], arguments, work };
                dispatch_groups.push(DispatchGroup::of("choose lines", dispatch));
            }
        }
    }

    fn index_scores(&self, indexer: Indexer, result: Value, tokens: Range<usize>, pitch: usize) -> DispatchGroup {
        let cache = self.graph.line_cache(indexer.cache);
        let size = cache.line_bytes / 2;
        let rows = (1..=SCORED_HEADS).rfind(|&rows| indexer.heads.is_multiple_of(rows)).unwrap_or(1);
        // A small step has few workgroups, which end sooner with more threads.
        let teams = if tokens.len() <= SMALL_STEP && rows.is_multiple_of(4) { 4 } else { 1 };
        let kernel = with_cache(self.kernel(Shader::IndexScores, teams * SCORED_LINES), cache).with([
            (Setting::Heads, indexer.heads),
            (Setting::HeadSize, size),
            (Setting::Rows, rows / teams),
            (Setting::Tokens, SCORED_TOKENS),
            (Setting::Chosen, indexer.chosen),
            (Setting::Flags, indexer.weights.is_some().into()),
        ]);
        let addresses = [
            self.scratch(self.compiled.tables.token_runs),
            self.scratch(self.compiled.tables.pages),
            self.buffer(result, Form::KvStaging),
            self.buffer(indexer.queries, Form::Floats),
            indexer.weights.map_or(0, |weights| self.buffer(weights, Form::Floats)),
            self.buffer(result, Form::Scores),
        ];
        let arguments = Arguments::new(&[tokens.start, tokens.len(), pitch, cache.offset], &[], &addresses);
        let tiles = tokens.len().div_ceil(SCORED_TOKENS);
        // These multiply-adds are on no matrix units.
        let work = Work::computing(4 * tokens.len() * pitch * indexer.heads * size)
            + self.line_work(tiles * pitch * cache.line_bytes);
        DispatchGroup::of(
            "index scores",
            Dispatch { kernel, workgroups: [pitch / SCORED_LINES, tiles, 1], arguments, work },
        )
    }

    /// The most segments of a list in this step, and whether each has a workgroup and a result of its own.
    pub(super) fn list_segments(&self, layer: &SparseAttention) -> (usize, bool) {
        let lists = self.graph.lists(layer);
        let segments = lists.segments(self.shape.sparse.positions);
        (segments, segments > 1 && self.shape.tokens * segments <= list_slots(self.limits, lists))
    }

    pub(super) fn attend_sparse(&self, layer: SparseAttention, result: Value, dispatch_groups: &mut DispatchGroups) {
        let lists = self.graph.lists(&layer);
        let mut dispatches = vec![self.narrow(layer.query, 0, self.buffer(result, Form::Queries))];
        dispatches.extend(layer.window.map(|window| self.narrow(window.input, 0, self.buffer(result, Form::Lines))));
        let is_few = self.shape.tokens <= SMALL_STEP;
        if let Some(selection) =
            layer.selection.filter(|_| is_few && self.shape.sparse.groups.iter().any(|it| it.from_host))
        {
            let target = self.exchange(self.compiled.selection);
            dispatches.push(self.copy(self.buffer(selection, Form::Floats), target, self.float_bytes(selection)));
        }
        dispatch_groups.push(DispatchGroup { name: "narrow queries".into(), dispatches, host_actions: Vec::new() });

        let list_bytes = self.list_segments(&layer).0 * SEGMENT * lists.line_bytes;
        let room = lists.cache.map_or(0, |cache| staged_line_pages(self.limits) * cache.bytes());
        for (index, group) in self.shape.sparse.groups.iter().enumerate() {
            lists.cache.into_iter().for_each(|cache| self.fetch_lines(cache, result, index, dispatch_groups));
            let tokens = group.tokens.clone();
            let gathers = is_few && self.shape.sparse.is_over_pcie && tokens.len() * list_bytes <= room;
            if gathers {
                let kernel = self.kernel(Shader::GatherLines, 256).with([(Setting::Items, GATHERED_QUADS)]);
                let dispatch = Dispatch {
                    kernel: with_lists(kernel, layer.heads, lists, ListSource::InPlace),
                    workgroups: [list_bytes.div_ceil(16 * 256 * GATHERED_QUADS), tokens.len(), 1],
                    arguments: self.list_arguments(layer, result, tokens.start),
                    work: self.line_work(tokens.len() * list_bytes),
                };
                dispatch_groups.push(DispatchGroup::of("gather lines", dispatch));
            }
            let source = if gathers { ListSource::Gathered } else { ListSource::InPlace };
            dispatch_groups
                .push(DispatchGroup::of("sparse attention", self.attend_lists(layer, result, tokens, source)));
        }
    }

    fn attend_lists(
        &self,
        layer: SparseAttention,
        result: Value,
        tokens: Range<usize>,
        source: ListSource,
    ) -> Dispatch {
        let SparseHeads { queries, kv, size, .. } = layer.heads;
        let lists = self.graph.lists(&layer);
        let (segments, is_split) = self.list_segments(&layer);
        let kernels = match lists.values_offset {
            0 => ItemKernels::for_latents(self.hardware, self.features, size),
            _ => ItemKernels::for_heads(self.hardware, self.features, size, true),
        };
        let item_kernel = kernels.for_one_token(queries / kv);
        let parts = item_kernel.parts(queries / kv);
        let entries = tokens.len() * parts * segments * SEGMENT;
        let bytes_read = if matches!(source, ListSource::InPlace) { entries * lists.line_bytes } else { 0 };
        Dispatch {
            kernel: with_lists(self.attention_kernel(item_kernel, is_split), layer.heads, lists, source),
            workgroups: [kv, tokens.len() * if is_split { segments } else { 1 }, parts],
            arguments: self.list_arguments(layer, result, tokens.start),
            work: Work::computing(entries * kv * item_kernel.work() * size) + self.line_work(bytes_read),
        }
    }

    /// The arguments of `attention.glsl`, with those that only lists have.
    fn list_arguments(&self, layer: SparseAttention, result: Value, first_token: usize) -> Arguments {
        let tables = self.compiled.tables;
        let offset = layer.cache.map_or(0, |cache| self.graph.line_cache(cache).offset);
        let own = |form| self.buffer(result, form);
        let addresses = [
            self.scratch(tables.token_runs),
            own(Form::Lengths),
            self.scratch(tables.pages),
            own(Form::Queries),
            own(Form::Vectors),
            own(Form::States),
            own(Form::KvStaging),
            layer.selection.map_or(0, |selection| self.buffer(selection, Form::Floats)),
            own(Form::Lines),
            self.scratch(tables.state),
        ];
        let ring = layer.window.map_or([0, 0, 1], |window| [window.first_page, window.first_row, window.rows_a_page]);
        let words = [first_token, self.shape.state.run_bytes()].into_iter().chain(ring).map(|word| word as u32);
        Arguments::new(&[offset, 0, self.list_segments(&layer).0], &[layer.heads.scale], &addresses)
            .then(words.collect())
    }
}

fn with_cache(kernel: Kernel, cache: LineCache) -> Kernel {
    kernel.with([(Setting::LineStride, cache.stride), (Setting::LineBytes, cache.line_bytes)])
}

fn with_lists(kernel: Kernel, heads: SparseHeads, lists: Lists, source: ListSource) -> Kernel {
    kernel.with([
        (Setting::Heads, heads.queries),
        (Setting::KvHeads, heads.kv),
        (Setting::HeadSize, heads.size),
        (Setting::Lists, source as usize),
        (Setting::LineStride, lists.cache.map_or(0, |cache| cache.stride)),
        (Setting::LineBytes, lists.line_bytes),
        (Setting::ListWindow, lists.window),
        (Setting::Chosen, lists.chosen.unwrap_or(0)),
        (Setting::GroupLines, lists.group_lines),
    ])
}
