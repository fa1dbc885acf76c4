//! Chooses the kernels for one shape of batch, and lists their dispatch groups. Nothing here calls Vulkan.

mod attention;
pub mod codebooks;
mod experts;
mod fused_matmul;
mod history;
mod journal;
mod matmul;
mod matmul_kernels;
mod recur;
mod rows;
mod shortlist;
#[cfg(test)]
mod source_hash;
mod sparse;
mod streams;
mod work;

use std::collections::BTreeMap;

use outcore_ops::{
    Attention, ExpertLayer, Graph, Limits, MatrixId, Misses, Move, Op, Place, Placement, StreamOp, Value, VectorId,
    WeightLoad,
};

use self::fused_matmul::Import;
pub use self::shortlist::Round;
pub use self::work::Work;
use crate::Features;
use crate::compile::batch::BatchShape;
use crate::compile::{CompiledGraph, Form, FusedOp};
use crate::description::{Hardware, MatrixUnits};

include!("../../spirv/shaders.rs");

/// A shader with the values of its settings, which `common.glsl` describes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub shader: Shader,
    /// The bits of the switches that `cargo shaders` compiles each shader with.
    pub build: usize,
    pub settings: BTreeMap<Setting, u32>,
}

impl Kernel {
    pub fn code(&self) -> &'static [u8] {
        self.shader.code(self.build)
    }

    fn with<const COUNT: usize>(mut self, settings: [(Setting, usize); COUNT]) -> Self {
        self.settings.extend(settings.map(|(setting, value)| (setting, value as u32)));
        self
    }

    /// Sets the shape of the matrix units, whose depth is `k`.
    fn on(self, units: MatrixUnits, k: usize) -> Self {
        self.with([(Setting::M, units.m), (Setting::N, units.n), (Setting::K, k), (Setting::Lanes, units.lanes)])
    }
}

/// Push constants, in the order of a kernel's `ARGUMENTS`.
#[derive(Clone, Debug, Default)]
pub struct Arguments(Vec<u32>);

impl Arguments {
    /// What every device has room for.
    pub const MAX_BYTES: u32 = 128;

    fn new(counts: &[usize], floats: &[f32], addresses: &[u64]) -> Self {
        let mut words = vec![0];
        words.extend(counts.iter().map(|&count| count as u32).chain(floats.iter().map(|float| float.to_bits())));
        words.resize(words.len().next_multiple_of(2), 0);
        words.extend(addresses.iter().copied().flat_map(Self::halves));
        Self(words)
    }

    /// An address as kernels hold it.
    pub fn halves(address: u64) -> [u32; 2] {
        [address as u32, (address >> 32) as u32]
    }

    fn then(mut self, words: Vec<u32>) -> Self {
        self.0.extend(words);
        self
    }

    pub fn with_first_y(&self, first: usize) -> Vec<u32> {
        [&[first as u32], &self.0[1..]].concat()
    }
}

pub struct Dispatch {
    pub kernel: Kernel,
    pub workgroups: [usize; 3],
    pub arguments: Arguments,
    pub work: Work,
}

/// What the host does once the dispatch groups before it have been submitted.
#[derive(Clone, Debug)]
pub enum HostAction {
    /// Waits for those groups, and tells the engine that another layer is next.
    BetweenLayers,
    /// Waits for those groups, and has a matmul's rows read from disk.
    ReadRows(MatrixId),
    /// Waits for those groups, and copies rows from pageable RAM to where the next group reads them.
    StageRows(Move),
    /// Waits for those groups, and has a layer's chosen experts read from disk. The groups may have exported so many
    /// bytes of the router's input.
    ReadExperts {
        layer: usize,
        router_input_bytes: usize,
    },
    /// Waits for those groups, and has a layer's part of a chunk's pages read from pageable RAM or from disk.
    ReadKv {
        layer: Attention,
        chunk: usize,
    },
    /// Waits for those groups, and has the lines that an operation reads for a group of runs read from there too.
    ReadLines {
        result: Value,
        group: usize,
    },
    /// Waits for those groups, and passes so many bytes from the crossing to another card, or from one to the crossing.
    Send {
        peer: usize,
        bytes: usize,
    },
    Receive {
        peer: usize,
        bytes: usize,
    },
    /// Makes the next groups wait for a load of weights into its staging buffer.
    AwaitLoad(usize),
    /// Lets the load after next take this load's staging buffer, once those groups have finished.
    ReleaseLoad(usize),
    /// Notes that those groups end with the CPU's input, so that the CPU can start while later groups run.
    MarkCpuInput,
    /// Waits for the mark, and computes the CPU's rows of a matmul.
    CpuRows {
        input: Value,
        matrices: Vec<MatrixId>,
    },
    /// Waits for the mark, and computes a layer's missed experts.
    CpuExperts {
        layer: usize,
    },
    /// Waits for the mark, and attends over the CPU's segments of the round that a chunk ends.
    CpuAttention {
        layer: Attention,
        chunk: usize,
    },
}

/// Dispatches that may overlap. A barrier follows.
pub struct DispatchGroup {
    /// The name that profiles show.
    pub name: String,
    pub dispatches: Vec<Dispatch>,
    pub host_actions: Vec<HostAction>,
}

impl DispatchGroup {
    fn one(name: impl Into<String>, kernel: Kernel, workgroups: [usize; 3], arguments: Arguments) -> Self {
        Self::of(name, Dispatch { kernel, workgroups, arguments, work: Work::NONE })
    }

    pub fn of(name: impl Into<String>, dispatch: Dispatch) -> Self {
        Self { name: name.into(), dispatches: vec![dispatch], host_actions: Vec::new() }
    }
}

/// A step's dispatch groups, while they are being listed.
struct DispatchGroups {
    /// The groups so far, of which there is at least one.
    all: Vec<DispatchGroup>,
    /// Whether the next dispatch group needs nothing of the last.
    joins: bool,
    /// The results of thin matrices that the last group makes from their partial sums, while those are still there.
    being_summed: Vec<Value>,
}

impl DispatchGroups {
    fn push(&mut self, group: DispatchGroup) {
        let joins = std::mem::take(&mut self.joins);
        self.being_summed.clear();
        match self.all.last_mut().filter(|last| joins && last.host_actions.is_empty()) {
            Some(last) => {
                last.name += &format!(" & {}", group.name);
                last.dispatches.extend(group.dispatches);
            }
            None => self.all.push(group),
        }
    }

    fn host_action(&mut self, host_action: Option<HostAction>) {
        self.all.last_mut().expect("a step starts with its inputs").host_actions.extend(host_action);
    }
}

/// All that a step's dispatches follow from.
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub compiled: &'a CompiledGraph,
    pub placement: &'a Placement,
    pub loads: &'a [WeightLoad],
    pub address: &'a dyn Fn(Place) -> u64,
    /// Whether kernels read a place over PCIe.
    pub is_over_pcie: &'a dyn Fn(Place) -> bool,
    /// Whether the scratch memory is in RAM too. Kernels are then chosen as if nothing were.
    pub works_in_ram: bool,
    pub hardware: Hardware,
    pub features: Features,
    pub shape: &'a BatchShape,
    pub limits: Limits,
    /// Whether the CPU takes its share of a step of this size, and so what happens to misses.
    pub cpu_takes_share: bool,
    pub misses: Misses,
    /// For each layer of experts, whether some of its host copies are pageable. It may be empty.
    pub pageable_layers: &'a [bool],
    pub round: Round,
}

impl Step<'_> {
    pub fn dispatch_groups(&self) -> Vec<DispatchGroup> {
        let mut dispatch_groups = DispatchGroups { all: vec![self.inputs()], joins: false, being_summed: Vec::new() };
        for independent in &self.compiled.fused_ops {
            let starts_layer = independent.iter().any(|fused_op| fused_op.starts_layer(self.graph));
            dispatch_groups.host_action((self.shape.sliced && starts_layer).then_some(HostAction::BetweenLayers));
            let before = dispatch_groups.all.len();
            for fused_op in independent {
                dispatch_groups.joins = dispatch_groups.all.len() > before;
                match *fused_op {
                    FusedOp::Rows(row_op) if self.is_unread_attention(row_op.result) => {}
                    FusedOp::Rows(row_op) if self.count(row_op.result) > 0 => dispatch_groups.push(self.row_op(row_op)),
                    FusedOp::MatMul(ref matmul) if self.count(matmul.input) > 0 => {
                        self.fused_matmul(matmul, &mut dispatch_groups)
                    }
                    FusedOp::Attend { result } => self.attend(*self.graph.layer(result), result, &mut dispatch_groups),
                    FusedOp::Recur { ref net, result } => self.recur(net, result, &mut dispatch_groups),
                    FusedOp::Alone { result } => self.alone(result, &mut dispatch_groups),
                    FusedOp::Remember { result } => dispatch_groups.push(self.remember(result)),
                    FusedOp::Route { result } => self.route(result, &mut dispatch_groups),
                    FusedOp::Send { input, peer } => self.send(input, peer, &mut dispatch_groups),
                    FusedOp::Receive { result, peer } => self.receive(result, peer, &mut dispatch_groups),
                    FusedOp::Export { input, column } if self.count(input) > 0 => {
                        dispatch_groups.push(self.export_rows(input, column))
                    }
                    FusedOp::Rows(_) | FusedOp::MatMul(_) | FusedOp::Export { .. } => {}
                }
            }
            if dispatch_groups.all.len() == before {
                dispatch_groups.being_summed.clear();
            }
        }
        dispatch_groups.all.push(self.outputs());
        dispatch_groups.all
    }

    fn alone(&self, result: Value, dispatch_groups: &mut DispatchGroups) {
        match self.graph.ops[result.0] {
            _ if self.count(result) == 0 => {}
            Op::Convolve(convolution) => dispatch_groups.push(self.convolve(convolution, result)),
            Op::Pool(pooling) => dispatch_groups.push(self.pool(pooling, result)),
            Op::CacheLines(cache) => dispatch_groups.push(self.cache_lines(cache)),
            Op::Index(indexer) => self.index(indexer, result, dispatch_groups),
            Op::AttendSparse(layer) => self.attend_sparse(layer, result, dispatch_groups),
            Op::Streams { op: StreamOp::Weigh(weighing), count } => {
                dispatch_groups.push(self.weigh_streams(weighing, count, result))
            }
            Op::Streams { op: StreamOp::Match { .. }, count } => {
                dispatch_groups.push(self.match_streams(count, result))
            }
            Op::Shortlist(shortlist) => self.shortlist(shortlist, result, dispatch_groups),
            op => unreachable!("{op:?} has no kernels of its own"),
        }
    }

    fn inputs(&self) -> DispatchGroup {
        let &BatchShape { tokens, outputs, pages, state, .. } = self.shape;
        let tables = self.compiled.tables;
        let chunks = &self.shape.full.chunks;
        let last = &chunks[chunks.len() - 1];
        let groups = &self.shape.sparse.groups;
        let has_staging =
            usize::from(chunks.iter().any(|it| it.has_staged_pages) || groups.iter().any(|it| it.has_staged_pages));
        let staged_lists = if self.graph.layer_page_bytes() > 0 { chunks.len() } else { groups.len() };
        let routing = &self.compiled.routing;
        let moving = self.misses != Misses::None && !self.routes_first();
        let parts = [
            (0, tokens * self.graph.rotation_width() * 4),
            (tables.tokens, tokens * 16),
            (tables.output_tokens, outputs * 4),
            (tables.token_outputs, usize::from(tables.has_token_outputs()) * tokens * 4),
            (tables.output_ranks, usize::from(tables.has_token_outputs()) * outputs * 4),
            (tables.seen_in_full, usize::from(self.graph.masked_layers.full) * tokens * 16),
            (tables.seen_in_windows, usize::from(self.graph.masked_layers.sliding) * tokens * 16),
            (tables.items, last.items.end * 16),
            (tables.pages, pages * 8),
            (tables.staged, has_staging * pages * 8),
            (tables.starts, has_staging * (staged_lists + 1) * 4),
            (tables.cpu_rows, last.cpu_rows.as_ref().map_or(0, |rows| rows.end * 4)),
            (tables.token_runs, if groups.is_empty() { 0 } else { tokens * 16 }),
            (tables.state, state.bytes()),
            (routing.cpu_costs, if moving { routing.bytes_read(self.misses.fetches()) } else { 0 }),
        ];
        let copy = |(offset, bytes)| self.copy(self.exchange(offset), self.scratch(offset), bytes);
        let mut dispatches = Vec::from(parts.map(copy));
        let target = self.buffer(Graph::INPUT, Form::Floats);
        dispatches.push(self.copy(self.exchange(self.compiled.embeddings), target, self.float_bytes(Graph::INPUT)));
        DispatchGroup { name: "copy inputs".into(), dispatches, host_actions: Vec::new() }
    }

    fn outputs(&self) -> DispatchGroup {
        let logits = self.graph.logits();
        let routing = &self.compiled.routing;
        let copy =
            self.copy(self.buffer(logits, Form::Floats), self.exchange(self.compiled.logits), self.float_bytes(logits));
        let mut group = DispatchGroup::of(if self.round.draws { "copy logits & draw" } else { "copy logits" }, copy);
        if self.round.draws {
            group.dispatches.extend(self.draws());
        }
        if self.misses != Misses::None && !self.logs_for_host() {
            let [start, end] = [0, routing.layers.len()].map(|layer| routing.log(layer, self.shape.tokens));
            group.dispatches.push(self.copy(self.scratch(start), self.exchange(start), end - start));
        }
        group
    }

    fn export_rows(&self, input: Value, column: usize) -> DispatchGroup {
        let rows = self.count(input);
        let width = self.graph.shape(input).width;
        let target_stride = self.graph.exported_width();
        let source = self.buffer(input, Form::Floats);
        let target = self.exchange(self.compiled.logits - 4 * rows * target_stride + 4 * column);
        let copy =
            self.import(Import { rows, width, source, source_stride: width, target, target_stride, addresses: 0 });
        DispatchGroup::of("export rows", Dispatch { work: self.pcie_work(self.float_bytes(input)), ..copy })
    }

    fn send(&self, input: Value, peer: usize, dispatch_groups: &mut DispatchGroups) {
        let bytes = self.float_bytes(input);
        let copy = self.copy(self.buffer(input, Form::Floats), self.exchange(self.compiled.crossing), bytes);
        dispatch_groups.push(DispatchGroup::of("send", copy));
        dispatch_groups.host_action(Some(HostAction::Send { peer, bytes }));
    }

    fn receive(&self, result: Value, peer: usize, dispatch_groups: &mut DispatchGroups) {
        let bytes = self.float_bytes(result);
        let copy = self.copy(self.exchange(self.compiled.crossing), self.buffer(result, Form::Floats), bytes);
        dispatch_groups.host_action(Some(HostAction::Receive { peer, bytes }));
        dispatch_groups.push(DispatchGroup::of("receive", copy));
    }

    /// Copies whole quads, which the granule leaves room for.
    fn copy(&self, source: u64, target: u64, bytes: usize) -> Dispatch {
        let quads = bytes.div_ceil(16);
        let arguments = Arguments::new(&[quads], &[], &[source, target]);
        let work = self.pcie_work(bytes);
        Dispatch { kernel: self.kernel(Shader::Copy, 256), workgroups: [1, quads.div_ceil(256), 1], arguments, work }
    }

    /// The work of reading or writing so many bytes of RAM.
    fn pcie_work(&self, bytes: usize) -> Work {
        Work { multiply_adds: 0, pcie_bytes: if self.hardware.has_pcie { bytes as u64 } else { 0 } }
    }

    /// The work of reading so many bytes at a place, in whichever memory it is.
    fn reading_work(&self, place: Place, bytes: usize) -> Work {
        if self.works_in_ram || (self.is_over_pcie)(place) { self.pcie_work(bytes) } else { Work::NONE }
    }

    /// The build of a shader that suits the device.
    fn kernel(&self, shader: Shader, threads: usize) -> Kernel {
        // A software driver takes seconds to compile unrolled loops, and minutes if they are on matrix units.
        let build = bits(&[self.features.integer_dot, self.hardware.software]);
        let settings = [(Setting::Threads, threads), (Setting::HardwareHalf, self.features.half_conversion.into())];
        Kernel { shader, build, settings: BTreeMap::new() }.with(settings)
    }

    /// A value's rows in this step.
    fn count(&self, value: Value) -> usize {
        self.graph.shape(value).rows.count(self.shape.tokens, self.shape.outputs)
    }

    fn float_bytes(&self, value: Value) -> usize {
        self.count(value) * self.graph.shape(value).width * 4
    }

    fn scratch(&self, offset: usize) -> u64 {
        (self.address)(self.placement.scratch.after(offset))
    }

    fn exchange(&self, offset: usize) -> u64 {
        (self.address)(self.placement.exchange.after(self.round.side * self.compiled.side_bytes + offset))
    }

    /// The layer of experts that a routing chooses from, with its index.
    fn layer(&self, routing: Value) -> (usize, &ExpertLayer) {
        let mut layers = self.compiled.routing.layers.iter().enumerate();
        layers.find(|(_, layer)| layer.routing == routing).expect("each routing has a layer")
    }

    /// A vector's address, or null for no vector.
    fn vector(&self, vector: Option<VectorId>) -> u64 {
        vector.map_or(0, |vector| (self.address)(self.placement.vectors[vector.0]))
    }

    /// The address of a value in some form, or null if nothing reads it so.
    fn buffer(&self, value: Value, form: Form) -> u64 {
        self.compiled.offset(value, form).map_or(0, |offset| self.scratch(offset))
    }
}

/// Flags as the bits of one setting.
fn bits(flags: &[bool]) -> usize {
    flags.iter().enumerate().map(|(bit, &on)| usize::from(on) << bit).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tools/test` also compiles the GLSL again, and compares every byte.
    #[test]
    fn the_spirv_in_the_tree_is_of_these_sources() {
        let sources = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
        assert_eq!(source_hash::of(&sources).unwrap(), SOURCE_HASH, "a kernel has changed: run `cargo shaders`");
    }
}
