//! What the engine asks of a device. A back end holds no policy: it is told where everything lives.

use std::sync::Arc;

use crate::{Draw, Graph, Host, Mask, Memories, MemoryId, Move, Page, Place, Placement, SlabId, Tier};

/// The largest step that will be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub tokens: usize,
    pub outputs: usize,
    /// The most tentative tokens of a step that [`Program::keep`] can follow.
    pub drafts: usize,
    pub sequences: usize,
    /// The longest sequence.
    pub context: usize,
    /// The most tokens of a step in which the CPU may take dense rows from a GPU. Unless it is 0, the CPU may take
    /// experts in any step.
    pub cpu_tokens: usize,
    pub kv_offload: KvOffload,
}

impl Limits {
    /// The most runs in a step.
    pub fn runs(self) -> usize {
        self.sequences.min(self.tokens)
    }

    /// The pages of which a step can hold a [`crate::LineCache`]'s part, where kernels cannot address them. A token may
    /// choose any of its lines, so these are all of one sequence's.
    pub fn spilled_line_pages(self) -> usize {
        if self.kv_offload.spills { self.context.div_ceil(crate::layout::PAGE) } else { 0 }
    }
}

/// What a step has for KV that is offloaded: outside the back end's fastest tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvOffload {
    /// A KV staging buffer holds one layer's part of so many pages: none, or at least a segment's for each run.
    pub staging_pages: usize,
    /// Whether pages may be where kernels cannot address them: in pageable RAM, or on disk. That takes a staging buffer.
    pub spills: bool,
    /// The most tokens of a step in which the CPU may attend beside a GPU.
    pub cpu_tokens: usize,
}

impl KvOffload {
    pub const NONE: Self = Self { staging_pages: 0, spills: false, cpu_tokens: 0 };
}

/// The working memory that a graph takes under some [`Limits`], in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    /// Values between operations.
    pub scratch: usize,
    /// What the host writes before a step and reads after it.
    pub exchange: usize,
}

/// One sequence's part of a ragged batch. A batch's tokens are those of its runs, in order. Neighbours that
/// start with the same pages read them together.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// The position of the first token, which is also the length of the KV so far.
    pub start: usize,
    /// The run's tokens: at least 1.
    pub tokens: usize,
    /// How many of the last tokens give logits.
    pub outputs: usize,
    /// How many of the last tokens leave no trace in recurrent layers and histories, unless they are
    /// [kept](Program::keep).
    pub tentative: usize,
    pub mask: Mask<'a>,
    /// Pages for at least `start + tokens` positions. Positions not yet written may hold any bytes.
    pub pages: &'a [Page],
    /// The pages of its [`crate::State`] at that length. At position 0 they too may hold any bytes.
    pub state: &'a [Place],
    pub capture: Option<Capture<'a>>,
    /// One for each round after the first, in a GPU's step of a graph that [allows those](Graph::allow_rounds). All runs
    /// then have as many, and one output. The pages must have room for those rounds, and no expert may miss.
    pub draws: &'a [Draw],
}

/// Has a run leave a copy of its recurrent state as it is partway, so that a checkpoint need not end a step.
#[derive(Clone, Copy, Debug)]
pub struct Capture<'a> {
    /// How many of the run's tokens come before it: at least 1, and fewer than leave a trace.
    pub tokens: usize,
    pub state: &'a [Place],
}

/// What the host fills in before a step, a row for each token.
pub struct Inputs<'a> {
    pub embeddings: &'a mut [f32],
    /// The cosines and sines from [`Graph::rotations`].
    pub rotations: &'a mut [f32],
}

impl<'a> Inputs<'a> {
    /// Each token's row of both. A graph may have no rotations.
    pub fn by_token(self, graph: &Graph) -> impl Iterator<Item = Inputs<'a>> + use<'a> {
        let Self { embeddings, mut rotations } = self;
        let rotation_width = graph.rotation_width();
        embeddings.chunks_mut(graph.input_width()).map(move |embeddings| {
            let rotations = rotations.split_off_mut(..rotation_width).expect("each token has its rotations");
            Inputs { embeddings, rotations }
        })
    }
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
    #[error("the system refused {bytes} bytes of {}\n  close other programs, or set a lower budget", match .memory.tier() {
        Tier::Vram => "VRAM",
        Tier::Ram => "RAM",
    })]
    OutOfMemory { memory: MemoryId, bytes: usize },
    /// The driver ran out of memory, while it was asked to do this.
    #[error("the GPU's driver has no memory left to {0}\n  close other programs, or set a lower --vram and --ram")]
    DriverFull(&'static str),
    #[error("cannot start a thread: {0}\n  raise the limit on threads, or close other programs")]
    NoThread(std::io::Error),
    #[error("the GPU stopped answering\n  check the system's log for a driver reset, or use --device cpu")]
    DeviceLost,
    /// The same, where it is known which card it was.
    #[error(
        "the GPU stopped answering: {card}\n  \
         check the system's log for a driver reset, or use another --device, such as cpu"
    )]
    CardLost { card: String },
    /// The step has ended on a card because it has failed on another, whose error says why.
    #[error("the step has failed on another card")]
    PeerFailed,
    #[error("{0}")]
    Device(String),
    #[error("cannot use the file that context spills to, in {}: {cause}\n  free some space there, or set --cache-dir", folder.display())]
    Spill { folder: std::path::PathBuf, cause: std::io::Error },
    /// The host could not read weights that a step needs.
    #[error(transparent)]
    File(#[from] outcore_formats::Error),
}

/// Fills and reads a back end's slabs.
pub trait SlabIo: Send + Sync {
    /// Threads may write at once, and beside a step, to ranges that nothing else is using.
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error>;

    /// Threads may read at once, and beside a step, from ranges that nothing is writing.
    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error>;
}

/// The host's threads, which a back end borrows to copy from pageable RAM.
pub trait Workers: Send + Sync {
    /// Calls `work` for each of so many tasks, on up to `threads` threads with the caller's. The first error stops all.
    fn for_each(
        &self,
        threads: usize,
        tasks: usize,
        work: &(dyn Fn(usize) -> Result<(), Error> + Sync),
    ) -> Result<(), Error>;
}

/// A device that runs graphs. Any number of models may share one, each with its own [`crate::SlabOwner`].
pub trait Backend: SlabIo {
    fn memories(&self) -> Memories;

    /// A pure function of its arguments and the chosen kernels, which grows with each limit.
    fn needs(&self, graph: &Graph, limits: Limits) -> Needs;

    /// Makes a slab, which may hold any bytes, in one of [`Self::memories`] or in pageable RAM.
    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error>;

    /// Frees a slab, once no [`Program`] has it in its placement.
    fn release(&self, slab: SlabId);

    /// Starts these moves. They happen in order, after those of earlier calls, and may go on beside steps. A GPU's
    /// moves to or from pageable RAM are the host's work, and are done when this returns.
    fn copy(&self, moves: &[Move]) -> Result<Fence, Error>;

    /// The placement's slabs must have been allocated, and have one owner.
    fn compile(&self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<Box<dyn Program>, Error>;
}

/// Stands for copies that may not have ended.
#[must_use]
pub struct Fence(Option<Box<dyn FnOnce() -> Result<(), Error> + Send + Sync>>);

impl Fence {
    /// The fence of copies that have ended.
    pub fn signalled() -> Self {
        Self(None)
    }

    pub fn new(wait: impl FnOnce() -> Result<(), Error> + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(wait)))
    }

    pub fn wait(self) -> Result<(), Error> {
        self.0.map_or(Ok(()), |wait| wait())
    }
}

/// A graph with its placement, ready for steps within some [`Limits`]. It keeps what it has recorded for each shape of
/// batch. Programs whose placements share an exchange extent must take their steps by turns.
pub trait Program: Send + Sync {
    /// The next step's inputs, to be filled in before each step.
    fn inputs(&mut self, tokens: usize) -> Inputs<'_>;

    /// Runs the graph over a batch, and returns a row of logits for each output. Before those come the rows of
    /// [`Graph::exports`]. Where runs have draws, the drawn ids' bits follow, and then the next round's results.
    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error>;

    /// Has the recurrent state of each of the last step's runs take so many of its tentative tokens, as if they had not
    /// been tentative. No page may have moved since that step. A failure may leave those states half written.
    fn keep(&mut self, counts: &[usize]) -> Result<(), Error>;

    /// Notes that something else has used the scratch extent, or moved experts, since the last step.
    fn forget_scratch(&mut self);

    /// Starts timing kernels, which slows steps, and returns the times since the last call.
    fn profile(&mut self) -> Vec<KernelTime>;
}
