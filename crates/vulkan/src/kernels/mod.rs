//! Chooses and shapes the kernels for one step. Nothing here calls Vulkan.

mod attention;
mod experts;
mod matrix;
mod products;
mod project;
mod recur;
mod rows;
#[cfg(test)]
mod source_hash;
pub mod tables;

use std::collections::BTreeMap;

use outcore_ops::{
    Attention, ExpertLayer, Graph, Limits, MatrixId, Misses, Place, Placement, Value, VectorId, WeightLoad,
};

use crate::Features;
use crate::batch::Shape;
use crate::description::{Hardware, Units};
use crate::program::{CompiledGraph, Form};
use crate::stages::Stage;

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
    fn on(self, units: Units, k: usize) -> Self {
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
    pub groups: [usize; 3],
    pub arguments: Arguments,
    /// About how many multiply-adds it takes.
    pub work: u64,
}

/// What the host does once the waves before it have been submitted.
#[derive(Clone, Debug)]
pub enum Pause {
    /// When they have finished, tells the host that another layer is next.
    Layer,
    /// When they have finished, has a product's rows read from disk.
    Supply(MatrixId),
    /// When they have finished, has a layer's chosen experts read from disk.
    Routed(usize),
    /// Makes the next waves wait for a load of the ring.
    Enter(usize),
    /// Lets the load after next take this one's bay, once they have finished.
    Leave(usize),
    /// Notes that they end with what the CPU needs, so that it can start while later waves run.
    Mark,
    /// When those before the mark have finished, computes the CPU's rows of a product, or its experts of a layer.
    Rows(Value, Vec<MatrixId>),
    Experts(usize),
    /// When they have finished, has a layer's part of a pass's pages read from disk.
    SupplyHistory(Attention, usize),
    /// When those before the mark have finished, attends over the CPU's segments of the round that a pass ends.
    History(Attention, usize),
}

/// Dispatches that may overlap. A barrier follows.
pub struct Wave {
    /// For profiles.
    pub name: String,
    pub dispatches: Vec<Dispatch>,
    pub then: Vec<Pause>,
}

impl Wave {
    fn one(name: impl Into<String>, kernel: Kernel, groups: [usize; 3], arguments: Arguments) -> Self {
        Self::of(name, Dispatch { kernel, groups, arguments, work: 0 })
    }

    pub fn of(name: impl Into<String>, dispatch: Dispatch) -> Self {
        Self { name: name.into(), dispatches: vec![dispatch], then: Vec::new() }
    }
}

struct Waves {
    /// Never empty.
    all: Vec<Wave>,
    /// Whether the next wave needs nothing of the last.
    joins: bool,
}

impl Waves {
    fn push(&mut self, wave: Wave) {
        let joins = std::mem::take(&mut self.joins);
        match self.all.last_mut().filter(|last| joins && last.then.is_empty()) {
            Some(last) => {
                last.name += &format!(" & {}", wave.name);
                last.dispatches.extend(wave.dispatches);
            }
            None => self.all.push(wave),
        }
    }

    fn pause(&mut self, pause: Option<Pause>) {
        self.all.last_mut().expect("a step starts with its inputs").then.extend(pause);
    }
}

/// All that a step's dispatches follow from.
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub program: &'a CompiledGraph,
    pub placement: &'a Placement,
    pub loads: &'a [WeightLoad],
    pub address: &'a dyn Fn(Place) -> u64,
    /// Whether kernels read a place over the link.
    pub is_far: &'a dyn Fn(Place) -> bool,
    pub hardware: Hardware,
    pub features: Features,
    pub shape: &'a Shape,
    pub limits: Limits,
    /// Whether the CPU takes its share of a step of this size, and so what happens to misses.
    pub helped: bool,
    pub misses: Misses,
}

impl Step<'_> {
    pub fn waves(&self) -> Vec<Wave> {
        let mut waves = Waves { all: vec![self.inputs()], joins: false };
        for stages in &self.program.stages {
            let starts_layer = stages.iter().any(|stage| matches!(stage, Stage::Attend { .. } | Stage::Recur { .. }));
            waves.pause((self.shape.sliced && starts_layer).then_some(Pause::Layer));
            let before = waves.all.len();
            for stage in stages {
                waves.joins = waves.all.len() > before;
                match *stage {
                    Stage::Rows(pass) if self.count(pass.result) > 0 => waves.push(self.row_pass(pass)),
                    Stage::Project(ref product) if self.count(product.input) > 0 => self.product(product, &mut waves),
                    Stage::Attend { result } => self.attend(*self.graph.layer(result), result, &mut waves),
                    Stage::Recur { ref net, result } => self.recur(net, result, &mut waves),
                    Stage::Route { result } => self.route(result, &mut waves),
                    Stage::Rows(_) | Stage::Project(_) => {}
                }
            }
        }
        waves.all.push(self.outputs());
        waves.all
    }

    fn inputs(&self) -> Wave {
        let (&Shape { tokens, outputs, pages, state, .. }, tables) = (self.shape, self.program.tables);
        let passes = &self.shape.full.passes;
        let (last, stages) = (&passes[passes.len() - 1], usize::from(passes.iter().any(|pass| pass.stages)));
        let (routing, moving) =
            (&self.program.routing, self.misses != Misses::None && !self.placement.experts_supplied);
        let parts = [
            (0, tokens * self.graph.rotation_width() * 4),
            (tables.tokens, tokens * 16),
            (tables.picks, outputs * 4),
            (tables.items, last.items.end * 16),
            (tables.pages, pages * 8),
            (tables.staged, stages * pages * 8),
            (tables.starts, stages * (passes.len() + 1) * 4),
            (tables.helped, last.helped.as_ref().map_or(0, |rows| rows.end * 4)),
            (tables.state, state.bytes()),
            (routing.cursors, if moving { routing.bytes_read(self.misses == Misses::Fetch) } else { 0 }),
        ];
        let copy = |(offset, bytes)| self.copy(self.exchange(offset), self.scratch(offset), bytes);
        let mut dispatches = Vec::from(parts.map(copy));
        let target = self.buffer(Graph::INPUT, Form::Floats);
        dispatches.push(self.copy(self.exchange(self.program.embeddings), target, self.float_bytes(Graph::INPUT)));
        Wave { name: "copy inputs".into(), dispatches, then: Vec::new() }
    }

    fn outputs(&self) -> Wave {
        let (logits, routing) = (self.graph.logits(), &self.program.routing);
        let copy =
            self.copy(self.buffer(logits, Form::Floats), self.exchange(self.program.logits), self.float_bytes(logits));
        let mut wave = Wave::of("copy logits", copy);
        if let Some((value, bytes)) = self.graph.exported().map(|value| (value, self.float_bytes(value))) {
            let target = self.exchange(self.program.logits - bytes);
            wave.dispatches.push(self.copy(self.buffer(value, Form::Floats), target, bytes));
        }
        if self.misses != Misses::None && !self.pauses_at_routing() {
            let [start, end] = [0, routing.layers.len()].map(|layer| routing.log(layer, self.shape.tokens));
            wave.dispatches.push(self.copy(self.scratch(start), self.exchange(start), end - start));
        }
        wave
    }

    /// Copies whole quads, which the granule leaves room for.
    fn copy(&self, source: u64, target: u64, bytes: usize) -> Dispatch {
        let quads = bytes.div_ceil(16);
        let arguments = Arguments::new(&[quads], &[], &[source, target]);
        Dispatch { kernel: self.kernel(Shader::Copy, 256), groups: [1, quads.div_ceil(256), 1], arguments, work: 0 }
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
        (self.address)(self.placement.exchange.after(offset))
    }

    /// The layer of experts that a routing chooses from, with its index.
    fn layer(&self, routing: Value) -> (usize, &ExpertLayer) {
        let mut layers = self.program.routing.layers.iter().enumerate();
        layers.find(|(_, layer)| layer.routing == routing).expect("each routing has a layer")
    }

    /// Null if there is none.
    fn vector(&self, vector: Option<VectorId>) -> u64 {
        vector.map_or(0, |vector| (self.address)(self.placement.vectors[vector.0]))
    }

    /// Null if nothing reads the value in this form.
    fn buffer(&self, value: Value, form: Form) -> u64 {
        self.program.offset(value, form).map_or(0, |offset| self.scratch(offset))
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
