//! Submits a recorded step part by part, and does what the host must do between the parts.

use std::collections::HashSet;

use outcore_ops::kv_chunks::{AttentionPart, AttentionTask};
use outcore_ops::{
    Attention, Error, ExpertAssignment, ExpertLayer, ExpertTask, Graph, Host, Lists, MatrixId, MatrixStrips, Misses,
    Move, Op, Path, Place, Placement, RowTask, Run, Value, WeightLoad,
};

use crate::attention::{AttentionPlan, CpuPart, SMALL_STEP};
use crate::compile::CompiledGraph;
use crate::dispatch::HostAction;
use crate::driver::{Copier, CopyOrder, Device, QueueKind, Recording, Slabs, Staging};

pub struct Submitter<'a> {
    pub graph: &'a Graph,
    pub compiled: &'a CompiledGraph,
    pub placement: &'a Placement,
    pub device: &'a Device,
    pub slabs: &'a Slabs,
    pub exchange: &'a mut [u8],
    pub copier: &'a mut Copier,
    pub staging: &'a Staging,
    pub loads: &'a mut [WeightLoad],
    pub host: &'a mut dyn Host,
    pub runs: &'a [Run<'a>],
    pub attention_plan: &'a AttentionPlan,
    /// What this step does with misses.
    pub misses: Misses,
    /// The input of the last router, until the host has seen it.
    pub router_input: Vec<f32>,
}

/// An [`ExpertAssignment`] whose weights may not be there yet.
struct CpuMiss {
    slot: usize,
    expert: usize,
    place: Place,
}

impl Submitter<'_> {
    /// As [`Self::run`], but waits for the step's end only if the host has work there. The caller must finish the recording.
    pub fn start(&mut self, recording: &mut Recording) -> Result<(), Error> {
        assert!(self.misses == Misses::None, "experts do not move between rounds");
        if self.loads.is_empty() { self.submit(recording) } else { self.run(recording) }
    }

    pub fn run(&mut self, recording: &mut Recording) -> Result<(), Error> {
        let routing = &self.compiled.routing;
        let routed_after = self.misses != Misses::None && !self.routes_first();
        if routed_after {
            for layer in 0..routing.layers.len() {
                assert!(
                    self.write_layer(layer, |_| true).is_empty(),
                    "a step that needs the pinned buffers routes first"
                );
            }
        }
        if self.misses.fetches() {
            routing.write_victims(self.exchange, self.host.expert_table(), |place| self.slabs.address_or_null(place));
        }
        // Whatever happens, kernels must have ended before the host goes on to use their memory.
        let submitted = self.submit(recording);
        let finished = recording.finish();
        let moved = if self.loads.is_empty() { Ok(()) } else { self.copier.finish() };
        submitted.and(finished).and(moved)?;
        for layer in (0..routing.layers.len()).filter(|_| routed_after) {
            self.host
                .load_routed_experts(layer, routing.choices(self.exchange, layer, self.attention_plan.shape.tokens));
            if self.misses.fetches() {
                routing.report_claims(self.exchange, layer, self.host);
            }
        }
        Ok(())
    }

    fn submit(&mut self, recording: &mut Recording) -> Result<(), Error> {
        // For each load that has started, the transfer timeline's value at its end.
        let mut arrivals = vec![None; self.loads.len()];
        for load in 0..2 {
            self.start_load(load, None, &mut arrivals)?;
        }
        // For each load, the compute timeline's value at which its staging buffer is free.
        let mut vacated = vec![0; self.loads.len() + 2];
        let mut awaited = None;
        let mut mark = 0;
        for part in 0..recording.parts() {
            let done = recording.submit(part, awaited.take())?;
            // The host looks ahead while the GPU is busy, and the CPU has no experts to compute.
            if !recording.host_actions(part).iter().any(|action| matches!(action, HostAction::CpuExperts { .. })) {
                self.look_ahead();
            }
            for host_action in recording.host_actions(part) {
                match *host_action {
                    HostAction::BetweenLayers => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.host.between_layers();
                    }
                    HostAction::ReadRows(matrix) => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.host.read_rows(matrix)?;
                    }
                    HostAction::ReadExperts { layer, router_input_bytes } => {
                        self.device.wait(QueueKind::Compute, done)?;
                        let exported = &self.exchange[self.compiled.router_input..][..router_input_bytes];
                        bytemuck::cast_slice(exported).clone_into(&mut self.router_input);
                        self.read_experts(layer)?;
                    }
                    HostAction::StageRows(rows) => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.staging.copy_by_host(self.slabs, &[rows])?;
                    }
                    HostAction::AwaitLoad(load) if self.loads_by_host() => {
                        let ready = if self.loads[load].from_disk { done } else { vacated[load] };
                        self.device.wait(QueueKind::Compute, ready)?;
                        awaited = Some(self.load_now(load)?);
                    }
                    HostAction::AwaitLoad(load) if self.is_late(&self.loads[load]) => {
                        awaited =
                            Some(self.copier.start(self.slabs, &self.loads[load].moves, CopyOrder::Any, Some(done))?);
                    }
                    HostAction::AwaitLoad(load) => awaited = arrivals[load],
                    HostAction::ReleaseLoad(load) => {
                        vacated[load + 2] = done;
                        self.start_load(load + 2, Some(done), &mut arrivals)?;
                    }
                    HostAction::Send { peer, bytes } => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.host.send(peer, &self.exchange[self.compiled.crossing..][..bytes])?;
                    }
                    HostAction::Receive { peer, bytes } => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.host.receive(peer, &mut self.exchange[self.compiled.crossing..][..bytes])?;
                    }
                    HostAction::MarkCpuInput => mark = done,
                    HostAction::CpuRows { input, ref matrices } => {
                        self.device.wait(QueueKind::Compute, mark)?;
                        self.compute_rows(input, matrices);
                    }
                    HostAction::CpuExperts { layer } => {
                        self.device.wait(QueueKind::Compute, mark)?;
                        self.compute_experts(layer)?;
                    }
                    HostAction::ReadKv { ref layer, chunk } => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.read_kv(layer, chunk)?;
                    }
                    HostAction::ReadLines { result, group } => {
                        self.device.wait(QueueKind::Compute, done)?;
                        self.read_lines(result, group)?;
                    }
                    HostAction::CpuAttention { ref layer, chunk } => {
                        self.device.wait(QueueKind::Compute, mark)?;
                        self.attend(layer, chunk);
                    }
                }
            }
        }
        Ok(())
    }

    fn routes_first(&self) -> bool {
        self.placement.routes_first(self.attention_plan.shape.tokens)
    }

    /// Whether a load cannot start before the step has got to its matrices.
    fn is_late(&self, load: &WeightLoad) -> bool {
        load.from_disk || load.layer.is_some() && self.routes_first()
    }

    /// The host copies a load's pageable part once it has submitted the work before that load, which the GPU does
    /// meanwhile. No later load may then be waiting in the transfer queue.
    fn loads_by_host(&self) -> bool {
        !self.placement.pageable.slabs.is_empty()
    }

    /// Returns the transfer timeline's value at the end of the load's pinned part. The rest has arrived.
    fn load_now(&mut self, index: usize) -> Result<u64, Error> {
        let (by_host, by_device): (Vec<Move>, Vec<Move>) =
            self.loads[index].moves.iter().partition(|it| self.slabs.needs_host(it));
        let end = self.copier.start(self.slabs, &by_device, CopyOrder::Any, None)?;
        self.staging.copy_by_host(self.slabs, &by_host).map(|()| end)
    }

    fn start_load(&mut self, index: usize, after: Option<u64>, arrivals: &mut [Option<u64>]) -> Result<(), Error> {
        if let Some(load) = self.loads.get(index).filter(|load| !self.is_late(load) && !self.loads_by_host()) {
            arrivals[index] = Some(self.copier.start(self.slabs, &load.moves, CopyOrder::Any, after)?);
        }
        Ok(())
    }

    /// Writes a layer's entries. If it has a load, that takes those of its experts in RAM that are `wanted`, the pageable
    /// ones first. Returns the moves of the other pageable ones into the pinned buffers.
    fn write_layer(&mut self, layer: usize, wanted: impl Fn(usize) -> bool) -> Vec<Move> {
        let expert_table = self.host.expert_table();
        let routing = &self.compiled.routing;
        let slabs = self.slabs;
        if self.misses.fetches() {
            let address = |expert: usize| expert_table.places[expert].map_or(0, |place| slabs.address_or_null(place));
            routing.write_layer(self.exchange, layer, expert_table, address);
            return Vec::new();
        }
        let ExpertLayer { ref experts, bytes, .. } = routing.layers[layer];
        let is_read = |expert: usize| expert_table.in_vram[expert] || self.misses != Misses::Cpu && wanted(expert);
        let mut places: Vec<Option<Place>> =
            experts.clone().map(|expert| expert_table.places[expert].filter(|_| is_read(expert))).collect();
        let in_ram = places.iter_mut().zip(experts.clone()).filter(|(_, expert)| !expert_table.in_vram[*expert]);
        let mut in_ram: Vec<&mut Place> = in_ram.flat_map(|(place, _)| place).collect();
        in_ram.sort_by_key(|place| !slabs.is_pageable(**place));

        let mut load = self.loads.iter_mut().find(|load| load.layer == Some(layer));
        load.iter_mut().for_each(|load| load.moves.clear());
        let mut pinned_slots = self.placement.pageable.expert_slots(bytes);
        let mut to_pinned = Vec::new();
        for place in in_ram {
            if let Some(staged) = load.as_mut().and_then(|load| load.add(*place, 1, bytes)) {
                *place = staged.place;
            } else if slabs.is_pageable(*place) {
                let to = pinned_slots.next().expect("the pinned buffers hold the experts that no load takes");
                to_pinned.push(Move { from: std::mem::replace(place, to), to, bytes });
            }
        }
        let address = |expert: usize| places[expert - experts.start].map_or(0, |place| slabs.address(place));
        routing.write_layer(self.exchange, layer, expert_table, address);
        to_pinned
    }

    fn read_experts(&mut self, layer: usize) -> Result<(), Error> {
        let routing = &self.compiled.routing;
        let choices = routing.choices(self.exchange, layer, self.attention_plan.shape.tokens);
        let experts = &routing.layers[layer].experts;
        self.host.load_routed_experts(layer, choices);
        let mut chosen = vec![false; experts.len()];
        choices.iter().for_each(|choice| chosen[choice.expert as usize] = true);
        let to_pinned = self.write_layer(layer, |expert| chosen[expert - experts.start]);
        // Where the CPU takes the misses, the GPU need not wait for any.
        if self.misses != Misses::Cpu && experts.clone().any(|expert| self.host.is_arriving(expert)) {
            self.await_experts()?;
        }
        self.staging.copy_by_host(self.slabs, &to_pinned)
    }

    fn look_ahead(&mut self) {
        if !self.router_input.is_empty() {
            self.host.look_ahead(&self.router_input);
            self.router_input.clear();
        }
    }

    fn await_experts(&mut self) -> Result<(), Error> {
        self.look_ahead();
        self.host.await_experts()
    }

    fn read_kv(&mut self, layer: &Attention, chunk: usize) -> Result<(), Error> {
        let rows = self.exchange[self.compiled.host_staging..].chunks_mut(self.graph.layer_page_bytes());
        let pages = self.attention_plan.chunks[chunk].staged.iter().zip(rows);
        let pages = pages
            .map(|(staged, row)| (staged.page, &mut row[..layer.bytes()]))
            .filter(|(page, _)| page.place().is_none());
        self.host.read_kv(layer.offset, pages.collect())
    }

    /// Attention for a few tokens needs only the pages that their lists have lines of.
    fn read_lines(&mut self, result: Value, group: usize) -> Result<(), Error> {
        let (before, rows) = self.exchange.split_at_mut(self.compiled.host_staging);
        let mut wanted = None;
        let cache = match &self.graph.ops[result.0] {
            Op::Index(indexer) => self.graph.line_cache(indexer.cache),
            Op::AttendSparse(layer) => {
                let lists = self.graph.lists(layer);
                let selections: &[u32] =
                    bytemuck::cast_slice(&before[self.compiled.selection..self.compiled.cpu_input]);
                wanted = (self.attention_plan.shape.tokens <= SMALL_STEP)
                    .then(|| listed_pages(lists, self.runs, selections));
                lists.cache.expect("only a cache has pages")
            }
            op => unreachable!("{op:?} reads no lines"),
        };
        let pages =
            self.attention_plan.host_pages[group].iter().zip(rows.chunks_mut(self.graph.line_cache_page_bytes()));
        let pages = pages
            .filter(|(page, _)| wanted.as_ref().is_none_or(|wanted| wanted.contains(&(page.run, page.index))))
            .map(|(page, row)| (self.runs[page.run].pages[page.index], &mut row[..cache.bytes()]));
        self.host.read_kv(cache.offset, pages.collect())
    }

    fn attend(&mut self, layer: &Attention, chunk: usize) {
        let shape = &self.attention_plan.shape;
        let width = layer.heads.queries * layer.heads.size;
        let rows = shape.full.chunks[chunk].cpu_rows.as_ref().map_or(0, |rows| rows.len());
        let part = |CpuPart { run, tokens, segments }: &CpuPart| {
            let places = segments
                .iter()
                .flat_map(|&at| self.runs[*run].segment(at))
                .filter_map(|page| page.place_in_any_memory());
            let pages = places.map(|place| self.slabs.bytes(place.after(layer.offset), layer.bytes())).collect();
            AttentionPart { tokens: tokens.clone(), pages }
        };
        let parts = self.attention_plan.cpu_parts[chunk].iter().map(part).collect();
        let (inputs, results) = self.exchange[..self.compiled.host_staging].split_at_mut(self.compiled.cpu_results);
        let queries = bytemuck::cast_slice(&inputs[self.compiled.cpu_input..][..shape.tokens * width * 2]);
        let (vectors, states) =
            bytemuck::cast_slice_mut(results).split_at_mut(rows * layer.heads.queries * layer.heads.value_size());
        self.host.attend(AttentionTask { layer, queries, parts, vectors, states });
    }

    fn input_bytes(&self, input: Value) -> std::ops::Range<usize> {
        let shape = self.graph.shape(input);
        let rows = shape.rows.count(self.attention_plan.shape.tokens, self.attention_plan.shape.outputs);
        self.compiled.cpu_input..self.compiled.cpu_input + rows * shape.width * 4
    }

    fn compute_rows(&mut self, input: Value, matrices: &[MatrixId]) {
        let mut strips = Vec::new();
        for &id in matrices {
            for run in self.placement.matrices[id.0].iter().filter(|run| run.path == Path::Cpu) {
                let weights = self.slabs.bytes(run.place, run.strips.len() * self.graph.matrices[id.0].strip_bytes());
                strips.push(MatrixStrips { id, first: run.strips.start, weights });
            }
        }
        let input = bytemuck::cast_slice(&self.exchange[self.input_bytes(input)]);
        let results: &[u8] = bytemuck::cast_slice(self.host.compute_rows(self.graph, RowTask { input, strips }));
        self.exchange[self.compiled.cpu_results..][..results.len()].copy_from_slice(results);
    }

    /// The CPU computes the misses that are in RAM while the others arrive from disk.
    fn compute_experts(&mut self, index: usize) -> Result<(), Error> {
        let routing = &self.compiled.routing;
        let layer = &routing.layers[index];
        let tokens = self.attention_plan.shape.tokens;
        let expert_table = self.host.expert_table();
        let mut present = Vec::new();
        let mut arriving = Vec::new();
        for (slot, choice) in routing.choices(self.exchange, index, tokens).iter().enumerate() {
            let expert = choice.expert as usize;
            let number = layer.experts.start + expert;
            let place = match self.misses.fetches() {
                true if !routing.is_for_cpu(self.exchange, expert) => None,
                // An earlier layer may have taken the expert's slot, which the table does not know yet.
                true => expert_table.host_copies[number],
                false => expert_table.places[number].filter(|_| !expert_table.in_vram[number]),
            };
            let misses = if self.host.is_arriving(number) { &mut arriving } else { &mut present };
            misses.extend(place.map(|place| CpuMiss { slot, expert, place }));
        }
        routing.clear_for_cpu(self.exchange);
        self.compute_misses(layer, &present);
        if !arriving.is_empty() {
            self.await_experts()?;
            self.compute_misses(layer, &arriving);
        }
        Ok(())
    }

    fn compute_misses(&mut self, layer: &ExpertLayer, misses: &[CpuMiss]) {
        if misses.is_empty() {
            return;
        }
        let assignment = |&CpuMiss { slot, expert, place }: &CpuMiss| ExpertAssignment {
            slot,
            expert,
            weights: self.slabs.bytes(place, layer.bytes),
        };
        let assignments = misses.iter().map(assignment).collect();
        let tokens = self.attention_plan.shape.tokens;
        let input = self.input_bytes(layer.input);
        let output_bytes = tokens * layer.used * self.graph.shape(layer.output).width * size_of::<f32>();
        let (inputs, results) = self.exchange.split_at_mut(self.compiled.cpu_results);
        let input = bytemuck::cast_slice_mut(&mut inputs[input]);
        let output = bytemuck::cast_slice_mut(&mut results[..output_bytes]);
        self.host.compute_experts(self.graph, ExpertTask { layer, input, assignments, output });
    }
}

/// Each run's pages that its tokens' lists have lines of. `selections` has a row for each token.
fn listed_pages(lists: Lists, runs: &[Run], selections: &[u32]) -> HashSet<(usize, usize)> {
    let chosen = lists.chosen.unwrap_or(0);
    let tokens =
        runs.iter().enumerate().flat_map(|(index, run)| (run.start..run.start + run.tokens).map(move |at| (index, at)));
    let mut pages = HashSet::new();
    for (token, (run, position)) in tokens.enumerate() {
        pages.extend(lists.pages(position, &selections[token * chosen..][..chosen]).map(|page| (run, page)));
    }
    pages
}
