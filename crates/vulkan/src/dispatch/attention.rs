//! Attention: a dispatch group that prepares the heads, and one for each chunk of KV.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Attention, Heads, Op, Pairing, Value};

use super::fused_matmul::Import;
use super::{
    Arguments, Dispatch, DispatchGroup, DispatchGroups, HostAction, Kernel, Setting, Shader, Step, Work, bits,
};
use crate::attention::{AttentionShape, ChunkShape, ItemKernel, LATENT_STEP, Method, SUBGROUPS};
use crate::compile::{Form, RowOp, Source};
use crate::description::MatrixUnits;

/// So many workgroups, each thread with so many loads in flight, keep PCIe busy.
const STAGING_GROUPS: usize = 16;
const STAGING_LOADS: usize = 4;

/// The offsets of the tables that one layer of attention reads.
pub(super) struct AttentionTables {
    pub items: usize,
    pub tokens: usize,
    pub pages: usize,
}

impl Step<'_> {
    pub(super) fn attention_shape(&self, layer: &Attention) -> &AttentionShape {
        if layer.ring.is_some() { &self.shape.sliding } else { &self.shape.full }
    }

    pub(super) fn tables_of(&self, layer: &Attention) -> AttentionTables {
        let tables = self.compiled.tables;
        let Some(ring) = layer.ring.map(|ring| self.shape.state.ring(ring)) else {
            return AttentionTables { items: tables.items, tokens: tables.tokens, pages: tables.pages };
        };
        AttentionTables {
            items: tables.state + self.shape.state.items(),
            tokens: tables.state + ring.tokens,
            pages: tables.state + ring.pages,
        }
    }

    /// The offset of the table that has the last position that each token sees, and its first slot of results.
    pub(super) fn last_seen_table(&self, layer: &Attention) -> usize {
        match layer.ring {
            _ if !self.graph.is_masked(layer) => self.tables_of(layer).tokens,
            None => self.compiled.tables.seen_in_full,
            Some(_) => self.compiled.tables.seen_in_windows,
        }
    }

    /// Whether this is a result of attention that nothing in the step reads.
    pub(super) fn is_unread_attention(&self, result: Value) -> bool {
        let is_attention = matches!(self.graph.ops[result.0], Op::Attend(_));
        is_attention && self.shape.outputs == 0 && self.graph.attends_only_for_outputs(result)
    }

    fn kv_staging(&self, layer: Attention, result: Value) -> u64 {
        self.buffer(layer.ring.map_or(result, |_| layer.owner), Form::KvStaging)
    }

    pub(super) fn attend(&self, layer: Attention, result: Value, dispatch_groups: &mut DispatchGroups) {
        dispatch_groups.push(self.prepare_heads(layer, result));
        if !self.is_unread_attention(result) {
            self.attend_chunks(layer, result, dispatch_groups);
        }
        self.write_back_ring(layer, result, dispatch_groups);
    }

    fn attend_chunks(&self, layer: Attention, result: Value, dispatch_groups: &mut DispatchGroups) {
        let AttentionShape { kernel, chunks, .. } = self.attention_shape(&layer);
        let name = if matches!(kernel.method, Method::Tiles { .. }) { "attention in tiles" } else { "attention" };
        if chunks.iter().any(|chunk| chunk.cpu_rows.as_ref().is_some_and(|rows| !rows.is_empty())) {
            let queries = self.buffer(result, Form::Queries);
            let bytes = self.shape.tokens * layer.heads.queries * layer.heads.size * 2;
            dispatch_groups
                .push(DispatchGroup::of("export", self.copy(queries, self.exchange(self.compiled.cpu_input), bytes)));
            dispatch_groups.host_action(Some(HostAction::MarkCpuInput));
        }
        if let Some(dispatch) = self.stage_kv(layer, result, 0, dispatch_groups) {
            dispatch_groups.push(DispatchGroup::of("stage KV", dispatch));
        }
        for (index, chunk) in chunks.iter().enumerate() {
            let mut dispatches = Vec::from_iter(self.stage_kv(layer, result, index + 1, dispatch_groups));
            dispatches.push(self.attend_chunk(layer, result, chunk));
            dispatch_groups.push(DispatchGroup { name: name.into(), dispatches, host_actions: Vec::new() });
            let Some(rows) = &chunk.cpu_rows else { continue };
            if !rows.is_empty() {
                dispatch_groups.host_action(Some(HostAction::CpuAttention { layer, chunk: index }));
                dispatch_groups.push(self.import_attention(layer, result, rows.start, rows.len()));
            }
            if index + 1 < chunks.len() {
                dispatch_groups.push(self.end_round(layer, result, chunk));
            }
        }
    }

    fn write_back_ring(&self, layer: Attention, result: Value, dispatch_groups: &mut DispatchGroups) {
        if let Some(ring) = layer.ring.filter(|_| self.shape.state.write_backs > 0 && self.graph.is_last_reader(result))
        {
            let write_backs = self.scratch(self.compiled.tables.state + self.shape.state.ring(ring).write_backs);
            let arguments = Arguments::new(
                &[layer.offset, layer.bytes() / 16],
                &[],
                &[write_backs, self.kv_staging(layer, result)],
            );
            dispatch_groups.push(DispatchGroup::one(
                "write back ring",
                self.kernel(Shader::WriteBackRing, 256),
                [1, self.shape.state.write_backs, 1],
                arguments,
            ));
        }
    }

    fn with_heads(&self, kernel: Kernel, Attention { heads, types, .. }: Attention) -> Kernel {
        let kernel = kernel.with([(Setting::KeyBits, types[0].bits()), (Setting::ValueBits, types[1].bits())]);
        let kernel = kernel.with([(Setting::Latent, heads.latent.unwrap_or(0))]);
        kernel.with([(Setting::Heads, heads.queries), (Setting::KvHeads, heads.kv), (Setting::HeadSize, heads.size)])
    }

    fn prepare_heads(&self, layer: Attention, result: Value) -> DispatchGroup {
        let Heads { queries, kv, size, norms, rope, .. } = layer.heads;
        let together = 128 / (size / 8);
        let turned = self.graph.rotation_span(rope);
        let flags = [layer.appended.is_some(), self.graph.ropes[rope.0].query_gain.is_some()];
        let kernel = self.with_heads(self.kernel(Shader::Heads, together * size / 8), layer).with([
            (Setting::Halves, (self.graph.ropes[rope.0].pairing == Pairing::Halves).into()),
            (Setting::Turned, turned.len()),
            (Setting::Flags, bits(&[&norms.map(|norm| norm.is_some())[..], &flags].concat())),
        ]);
        let (mut weights, norms): (Vec<u64>, Vec<[f32; 2]>) =
            norms.into_iter().map(|norm| self.norm_arguments(norm)).unzip();
        if let Some(rotary_query) = layer.rotary_query {
            weights[0] = self.buffer(rotary_query, Form::Floats);
        }
        let [key, value] = layer.appended.unwrap_or([layer.query; 2]);
        let inputs = [layer.query, key, value].map(|value| self.buffer(value, Form::Floats));
        let tables = [4 * turned.start, self.tables_of(&layer).tokens].map(|offset| self.scratch(offset));
        let arguments = Arguments::new(
            &[layer.offset, 4 * self.graph.rotation_width()],
            &[&[1.0 / size as f32], norms.as_flattened()].concat(),
            &[&inputs[..], &weights, &tables, &[self.buffer(result, Form::Queries), self.kv_staging(layer, result)]]
                .concat(),
        );
        let heads = queries + layer.appended.map_or(0, |_| layer.format().sides() * kv);
        DispatchGroup::one("heads", kernel, [heads.div_ceil(together), self.shape.tokens, 1], arguments)
    }

    /// The dispatch that fills a chunk's staging buffer, if there is such a chunk and it has offloaded pages. The host
    /// may have to read some of them from disk first.
    fn stage_kv(
        &self,
        layer: Attention,
        result: Value,
        chunk: usize,
        dispatch_groups: &mut DispatchGroups,
    ) -> Option<Dispatch> {
        let from_host =
            self.attention_shape(&layer).chunks.get(chunk).filter(|chunk| chunk.has_staged_pages)?.from_host;
        dispatch_groups.host_action(from_host.then_some(HostAction::ReadKv { layer, chunk }));
        let staging = self.buffer(result, Form::KvStaging)
            + (chunk % 2 * self.limits.kv_offload.staging_pages * layer.bytes()) as u64;
        Some(self.stage_pages(layer.offset, layer.bytes(), chunk, staging, self.limits.kv_offload.staging_pages))
    }

    /// Copies so many bytes, from an offset on, of each page in one list of the table. It has at most `pages`.
    pub(super) fn stage_pages(&self, offset: usize, bytes: usize, list: usize, staging: u64, pages: usize) -> Dispatch {
        let addresses =
            [self.scratch(self.compiled.tables.starts + 4 * list), self.scratch(self.compiled.tables.staged), staging];
        let kernel = self.kernel(Shader::StageKv, 256).with([(Setting::Items, STAGING_LOADS)]);
        let arguments = Arguments::new(&[offset, bytes / 16], &[], &addresses);
        Dispatch { kernel, workgroups: [STAGING_GROUPS, 1, 1], arguments, work: self.pcie_work(pages * bytes) }
    }

    pub(super) fn attention_kernel(&self, ItemKernel { method, rows, tokens }: ItemKernel, is_split: bool) -> Kernel {
        let on_units =
            |shader, units: MatrixUnits| self.kernel(shader, SUBGROUPS * units.lanes).on(units, units.float_k);
        let kernel = match method {
            Method::Tiles { units, step, team } => on_units(Shader::AttentionTiles, units)
                .with([(Setting::Step, step), (Setting::Across, team)])
                .with([(Setting::SameLayout, self.features.matrix_layout.into())]),
            Method::MatrixUnits(units) => on_units(Shader::AttentionUnits, units),
            Method::Latent(units) => on_units(Shader::AttentionLatent, units)
                .with([(Setting::Step, LATENT_STEP), (Setting::Across, SUBGROUPS * units.m / rows)]),
            Method::Threads => {
                let teams = if rows > 4 && rows.is_multiple_of(2) { 2 } else { 1 };
                self.kernel(Shader::Attention, SEGMENT).with([(Setting::Items, teams)])
            }
        };
        kernel.with([(Setting::Rows, rows), (Setting::Split, is_split.into()), (Setting::Tokens, tokens)])
    }

    fn attend_chunk(
        &self,
        layer: Attention,
        result: Value,
        ChunkShape { segments, items, .. }: &ChunkShape,
    ) -> Dispatch {
        let Heads { queries, kv, size, scale, window, .. } = layer.heads;
        let shape = self.attention_shape(&layer);
        let mask = [(Setting::Window, window.unwrap_or(0)), (Setting::Flags, self.graph.is_masked(&layer).into())];
        let kernel = self.attention_kernel(shape.kernel, shape.split.is_some()).with(mask);
        let AttentionTables { items: first_item, pages, .. } = self.tables_of(&layer);
        let tables =
            [first_item + 16 * items.start, self.last_seen_table(&layer), pages].map(|offset| self.scratch(offset));
        let buffers = [Form::Queries, Form::Vectors, Form::States].map(|form| self.buffer(result, form));
        let counts = [layer.offset, segments.start, segments.end];
        let arguments =
            Arguments::new(&counts, &[scale], &[&tables[..], &buffers, &[self.kv_staging(layer, result)]].concat());
        let workgroups = [kv, items.len(), shape.kernel.parts(queries / kv)];
        let depth = (SEGMENT * shape.split.unwrap_or(segments.len())).min(window.map_or(usize::MAX, |it| it + SEGMENT));
        let work = Work::computing(workgroups.iter().product::<usize>() * shape.kernel.work() * depth * size);
        let bytes_read = workgroups[1] * workgroups[2] * depth / PAGE * layer.bytes();
        let over_pcie = if self.works_in_ram { bytes_read } else { bytes_read * shape.sixteenths_over_pcie / 16 };
        let work = work + self.pcie_work(over_pcie);
        Dispatch { kernel: self.with_heads(kernel, layer), workgroups, arguments, work }
    }

    /// The CPU's results are as [`outcore_ops::kv_chunks::AttentionTask`] says.
    fn import_attention(&self, layer: Attention, result: Value, first: usize, rows: usize) -> DispatchGroup {
        let width = self.graph.shape(result).width;
        let slots = self.scratch(self.compiled.tables.cpu_rows + 4 * first);
        let import = |form: Form, offset: usize, width: usize| {
            let import = self.import(Import {
                rows,
                width,
                source: self.exchange(self.compiled.cpu_results + offset),
                source_stride: width,
                target: self.buffer(result, form),
                target_stride: width,
                addresses: slots,
            });
            Dispatch { kernel: import.kernel.with([(Setting::Routed, 0), (Setting::Split, 1)]), ..import }
        };
        let vectors = import(Form::Vectors, 0, width);
        let states = import(Form::States, 4 * rows * width, 2 * layer.heads.queries);
        DispatchGroup { name: "import".into(), dispatches: vec![vectors, states], host_actions: Vec::new() }
    }

    fn end_round(&self, layer: Attention, result: Value, ChunkShape { segments, .. }: &ChunkShape) -> DispatchGroup {
        let fold = RowOp { source: Source::Fold, add: None, norm: None, result };
        let kernel = self.kernel(Shader::Fold, layer.heads.value_size()).with([(Setting::Split, 1)]);
        let (_, kernel, mut words) = self.with_row_op(kernel, fold, 1, true);
        words.extend([segments.start, segments.end].map(|segment| segment as u32));
        let workgroups = [layer.heads.queries, self.shape.tokens, 1];
        DispatchGroup::one("fold round", kernel, workgroups, Arguments::new(&[], &[], &[]).then(words))
    }
}
