//! Chooses and shapes the kernels for one step. Nothing here calls Vulkan.

mod attention;
mod matrix;
mod rows;

use std::collections::BTreeMap;

pub use attention::item_rows;
use outcore_ops::{Graph, Place, Placement, Value};

use crate::Features;
use crate::batch::Shape;
use crate::description::{Hardware, Units};
use crate::program::{Form, Program, Stage};

include!(concat!(env!("OUT_DIR"), "/shaders.rs"));

/// A shader with the values of its settings, which `common.glsl` describes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub shader: Shader,
    /// The bits of the build script's switches.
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
        words.extend(addresses.iter().flat_map(|&address| [address as u32, (address >> 32) as u32]));
        Self(words)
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

/// Dispatches that may overlap. A barrier follows.
pub struct Wave {
    /// For profiles.
    pub name: String,
    pub dispatches: Vec<Dispatch>,
}

impl Wave {
    fn one(name: impl Into<String>, kernel: Kernel, groups: [usize; 3], arguments: Arguments) -> Self {
        Self { name: name.into(), dispatches: vec![Dispatch { kernel, groups, arguments, work: 0 }] }
    }
}

/// All that a step's dispatches follow from.
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub program: &'a Program,
    pub placement: &'a Placement,
    pub address: &'a dyn Fn(Place) -> u64,
    pub hardware: Hardware,
    pub features: Features,
    pub shape: Shape,
}

impl Step<'_> {
    pub fn waves(&self) -> Vec<Wave> {
        let mut waves = vec![self.inputs()];
        for stage in &self.program.stages {
            match *stage {
                Stage::Rows(pass) if self.count(pass.result) > 0 => waves.push(self.row_pass(pass)),
                Stage::Project { input, routing, ref targets } if self.count(input) > 0 => {
                    waves.push(self.project(input, routing, targets));
                }
                Stage::Attend { attention, result } => waves.extend(self.attend(attention, result)),
                Stage::Route { logits, result } => waves.extend(self.route(logits, result)),
                Stage::Rows(_) | Stage::Project { .. } => {}
            }
        }
        let logits = self.graph.logits();
        let target = (self.address)(self.placement.exchange.after(self.program.logits));
        let copy = self.copy(self.buffer(logits, Form::Floats), target, self.float_bytes(logits));
        waves.push(Wave { name: "copy logits".into(), dispatches: vec![copy] });
        waves
    }

    fn inputs(&self) -> Wave {
        let (Shape { tokens, outputs, items, pages, .. }, tables) = (self.shape, self.program.tables);
        let from = |offset| (self.address)(self.placement.exchange.after(offset));
        let parts = [
            (0, tokens * self.graph.rope.width() * 4),
            (tables.tokens, tokens * 16),
            (tables.picks, outputs * 4),
            (tables.items, items * 16),
            (tables.pages, pages * 8),
        ];
        let mut dispatches =
            Vec::from(parts.map(|(offset, bytes)| self.copy(from(offset), self.scratch(offset), bytes)));
        let target = self.buffer(Graph::INPUT, Form::Floats);
        dispatches.push(self.copy(from(self.program.embeddings), target, self.float_bytes(Graph::INPUT)));
        Wave { name: "copy inputs".into(), dispatches }
    }

    /// Copies whole quads, which the granule leaves room for.
    fn copy(&self, source: u64, target: u64, bytes: usize) -> Dispatch {
        let quads = bytes.div_ceil(16);
        let arguments = Arguments::new(&[quads], &[], &[source, target]);
        Dispatch { kernel: self.kernel(Shader::Copy, 256), groups: [1, quads.div_ceil(256), 1], arguments, work: 0 }
    }

    /// The build of a shader that suits the device.
    fn kernel(&self, shader: Shader, threads: usize) -> Kernel {
        // A software driver takes seconds to compile an unrolled tile, and minutes if it is on matrix units.
        let rolled = self.hardware.software && !matches!(shader, Shader::Matvec | Shader::MatvecFloats);
        let build = bits(&[self.features.integer_dot, rolled]);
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

    /// Null if nothing reads the value in this form.
    fn buffer(&self, value: Value, form: Form) -> u64 {
        self.program.offset(value, form).map_or(0, |offset| self.scratch(offset))
    }
}

/// Flags as the bits of one setting.
fn bits(flags: &[bool]) -> usize {
    flags.iter().enumerate().map(|(bit, &on)| usize::from(on) << bit).sum()
}
