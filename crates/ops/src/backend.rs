//! What the engine asks of a device. A back end holds no policy: it is told where everything lives.

use std::ops::Range;
use std::sync::Arc;

use crate::{ByClass, Graph};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    Vram,
    /// Pinned and readable by kernels, when the back end is a GPU.
    Ram,
}

/// One allocation of a back end. The caller chooses the ids, and keeps them small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlabId(pub u32);

/// Where an extent starts. A back end turns this into an address, and its kernels never learn the tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub slab: SlabId,
    pub offset: usize,
}

impl Place {
    /// Every extent starts at a multiple of this.
    pub const GRANULE: usize = 256;

    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// Consecutive strips of a matrix, in one extent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowRun {
    pub strips: Range<usize>,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MatrixPlace {
    /// Runs that together cover a dense matrix.
    Rows(Vec<RowRun>),
    /// One extent for each expert of a matrix that is projected with a routing.
    Experts(Vec<Place>),
}

/// Where a graph's weights and working memory are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub matrices: Vec<MatrixPlace>,
    pub vectors: Vec<Place>,
    /// [`Needs::scratch`] bytes in the back end's fastest tier.
    pub scratch: Place,
    /// [`Needs::exchange`] bytes in RAM.
    pub exchange: Place,
}

/// The largest step that will be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub tokens: usize,
    pub outputs: usize,
    pub sequences: usize,
    /// The longest sequence.
    pub context: usize,
}

/// The working memory that a graph takes under some [`Limits`], in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    /// Values between operations.
    pub scratch: usize,
    /// What the host writes before a step and reads after it.
    pub exchange: usize,
}

/// One sequence's part of a ragged batch. A batch's tokens are those of its runs, in order.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// The position of the first token, which is also the length of the history so far.
    pub start: usize,
    /// At least 1.
    pub tokens: usize,
    /// How many of the last tokens give logits.
    pub outputs: usize,
    /// Pages for at least `start + tokens` positions. Positions not yet written may hold any bytes.
    pub pages: ByClass<&'a [Place]>,
}

/// What the host fills in before a step, a row for each token.
pub struct Inputs<'a> {
    pub embeddings: &'a mut [f32],
    /// From [`crate::Rope::rotations`].
    pub rotations: &'a mut [f32],
}

/// The time that a device spent in one kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelTime {
    pub name: String,
    pub calls: u64,
    pub seconds: f64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the system refused {bytes} bytes of {}\n  close other programs, or set a lower budget", match .tier {
        Tier::Vram => "VRAM",
        Tier::Ram => "RAM",
    })]
    OutOfMemory { tier: Tier, bytes: usize },
    #[error("the GPU stopped answering\n  check the system's log for a driver reset, or use --device cpu")]
    DeviceLost,
    #[error("{0}")]
    Device(String),
}

/// A device that runs graphs.
pub trait Backend: Send + Sync {
    /// A pure function of its arguments and the chosen kernels, which grows with each limit.
    fn needs(&self, graph: &Graph, limits: Limits) -> Needs;

    /// Makes a slab, which may hold any bytes.
    fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error>;

    /// Frees a slab. If the bound placement uses it, [`Self::bind`] must come before the next step.
    fn release(&mut self, slab: SlabId);

    /// Copies bytes into a slab. Threads may do so at once, to ranges that do not overlap.
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error>;

    /// Makes this the graph that steps run.
    fn bind(&mut self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<(), Error>;

    /// The next step's inputs, to be filled in before each step.
    fn inputs(&mut self, tokens: usize) -> Inputs<'_>;

    /// Runs the graph over a batch within the bound limits, and returns a row of logits for each output.
    fn step(&mut self, runs: &[Run]) -> Result<&[f32], Error>;

    /// Starts timing kernels, which slows steps, and returns the times since the last call.
    fn profile(&mut self) -> Vec<KernelTime>;
}
