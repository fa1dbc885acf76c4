//! What a back end asks of the engine while a step runs.

use crate::kv_chunks::AttentionTask;
use crate::scalar::Choice;
use crate::{Error, ExpertLayer, Graph, MatrixId, Page, Place, Run};

/// Where each expert is now, by its number in [`ExpertLayer::experts`].
#[derive(Clone, Debug, Default)]
pub struct ExpertTable {
    /// The copy in the highest tier, or `None` for an expert that is only on disk.
    pub places: Vec<Option<Place>>,
    /// Whether that copy is in a slot of VRAM.
    pub in_vram: Vec<bool>,
    /// Each expert's copy in RAM, if it has one.
    pub host_copies: Vec<Option<Place>>,
    /// Each expert's recent uses. A missed expert takes a victim's slot only if it has the higher score, when both count
    /// the step's own uses too, or if kernels would otherwise read it more than once.
    pub scores: Vec<f32>,
    /// For each layer, the slots of VRAM that it may fill in the next step, in order.
    pub victims: Vec<Vec<Victim>>,
    /// Set if the CPU takes a share of the next step's misses. See [`crate::Misses::Split`].
    pub cpu_costs: Option<CpuCosts>,
}

impl ExpertTable {
    /// The most victims of one layer.
    pub const MAX_VICTIMS: usize = 32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Victim {
    pub slot: Place,
    /// The expert that would lose the slot, unless it is free.
    pub holder: Option<CachedExpert>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachedExpert {
    pub expert: usize,
    /// The expert's copy in RAM.
    pub host_copy: Place,
}

/// The time that the CPU takes for a layer's misses, each [relative](Self::relative) to that of an expert over PCIe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuCosts {
    pub start: u32,
    /// For an expert with its first token, and for each further token.
    pub read: u32,
    pub further_token: u32,
    /// How many of a layer's most used misses are left to PCIe whatever they cost, so that they are cached.
    pub spared: u32,
}

impl CpuCosts {
    /// Leaves the CPU only the misses that PCIe cannot reach.
    pub const SPARE_ALL: Self = Self { start: 0, read: 0, further_token: 0, spared: u32::MAX };

    /// A time in fixed point, as `fetch.glsl` adds it up. The bound keeps a layer's sum within 32 bits.
    pub fn relative(times_pcie: f64) -> u32 {
        (256.0 * times_pcie.min(64.0)).round() as u32
    }
}

/// Whole strips of matrices that a GPU leaves to the CPU. `input` has a row for each token. The results are, for each of
/// the strips in turn, a row for each token with a value for each of their rows.
pub struct RowTask<'a> {
    pub input: &'a [f32],
    pub strips: Vec<MatrixStrips<'a>>,
}

/// Slots of a routing that a GPU leaves to the CPU.
pub struct ExpertTask<'a> {
    pub layer: &'a ExpertLayer,
    /// A row for each token.
    pub input: &'a mut [f32],
    pub assignments: Vec<ExpertAssignment<'a>>,
    /// A row for each of the routing's slots, of which the CPU writes its own.
    pub output: &'a mut [f32],
}

/// Consecutive strips of one matrix.
pub struct MatrixStrips<'a> {
    pub id: MatrixId,
    /// The index of the first of them in the matrix.
    pub first: usize,
    pub weights: &'a [u8],
}

/// A slot of a routing, and the expert that it has chosen.
pub struct ExpertAssignment<'a> {
    pub slot: usize,
    /// The expert's index in its layer.
    pub expert: usize,
    /// The expert's whole extent.
    pub weights: &'a [u8],
}

/// A step that has KV outside its GPU's VRAM, and the ways in which that GPU could reach it.
pub struct OffloadedKv<'a> {
    pub runs: &'a [Run<'a>],
    /// Whether a page is in RAM, pinned or not.
    pub is_in_ram: &'a dyn Fn(Page) -> bool,
    /// All runs' pages, and how many of them are in RAM or on disk.
    pub pages: usize,
    pub offloaded_pages: usize,
    /// The bytes of one layer's part of a page.
    pub layer_bytes: usize,
    /// Whether attention's kernels would read each page in RAM once, and in long pieces.
    pub reads_once: bool,
    /// Whether the CPU's results for some segments could be folded in.
    pub cpu_can_attend: bool,
}

/// How a step reaches its KV in RAM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KvRoute {
    /// Whether kernels read the pages where they are. Otherwise they are copied to VRAM first, a chunk at a time.
    pub in_place: bool,
    /// For each run and segment, whether the CPU attends over it. It may be empty.
    pub by_cpu: Vec<Vec<bool>>,
}

/// The engine's side of a step. A back end calls only what its [`crate::Placement`] asks for.
pub trait Host {
    fn expert_table(&self) -> &ExpertTable;

    /// Whether the host wants [`Self::between_layers`].
    fn is_sliced(&self) -> bool {
        false
    }

    /// Comes before each attention and each delta net, when all earlier work has finished. It may take any time.
    fn between_layers(&mut self) {}

    /// Puts a matrix's [`crate::Path::Disk`] rows in their places. Every earlier matmul must have finished.
    fn read_rows(&mut self, _matrix: MatrixId) -> Result<(), Error> {
        unreachable!("no rows are on disk")
    }

    /// Records a layer's routing, and starts to read any chosen expert that is only on disk. Layers come in order. If the
    /// step routes first, every earlier layer must have finished, and afterwards the expert table has a place for each
    /// choice.
    fn load_routed_experts(&mut self, _layer: usize, _choices: &[Choice]) {}

    /// Whether a chosen expert of the layer last routed is in its place only after [`Self::await_experts`].
    fn is_arriving(&self, _expert: usize) -> bool {
        false
    }

    /// Waits for the arriving experts. The layer's other experts may be in use meanwhile.
    fn await_experts(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Shows the input of the [`crate::Router`] of the layer last routed, so that the host can read later layers' experts
    /// ahead. A back end calls it where experts may be on disk, in steps of up to [`crate::Router::GUESSED_TOKENS`], and
    /// best when it would otherwise wait. The host may use the CPU's threads.
    fn look_ahead(&mut self, _router_input: &[f32]) {}

    /// Reports that an expert of the layer last routed has been fetched into the slot of one of that layer's victims.
    fn claimed(&mut self, _layer: usize, _victim: usize, _expert: usize) {
        unreachable!("no victims were offered")
    }

    fn compute_experts(&mut self, _graph: &Graph, _task: ExpertTask) {
        unreachable!("the CPU has no share")
    }

    fn compute_rows(&mut self, _graph: &Graph, _task: RowTask) -> &[f32] {
        unreachable!("the CPU has no share")
    }

    /// Reads pages that kernels cannot address, from an offset on, each into its buffer.
    fn read_kv(&mut self, _offset: usize, _pages: Vec<(Page, &mut [u8])>) -> Result<(), Error> {
        unreachable!("kernels can address all KV")
    }

    /// These two carry out [`crate::Op::Send`] and [`crate::Op::Receive`]. Only the second waits for the peer.
    fn send(&mut self, _peer: usize, _rows: &[u8]) -> Result<(), Error> {
        unreachable!("the graph is whole")
    }

    fn receive(&mut self, _peer: usize, _rows: &mut [u8]) -> Result<(), Error> {
        unreachable!("the graph is whole")
    }

    fn route_kv(&self, _kv: &OffloadedKv) -> KvRoute {
        KvRoute::default()
    }

    fn attend(&mut self, _task: AttentionTask) {
        unreachable!("the CPU has no share")
    }
}

/// A table alone is the host of a placement that needs nothing more.
impl Host for ExpertTable {
    fn expert_table(&self) -> &ExpertTable {
        self
    }
}
