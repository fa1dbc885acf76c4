//! The operations of outcore, their layouts, and the scalar code that defines each result.
//!
//! A model is a [`Graph`]. A [`Backend`] compiles one to a [`Program`], which runs ragged batches with its weights
//! wherever a [`Placement`] says, and asks its [`Host`] for what it cannot do alone. [`layout`] and [`page`] fix the
//! bytes of weights and KV for every tier, and [`scalar`] fixes the bits of every result. A [`probe::Probe`] is a small
//! seeded model for comparing one back end with another.

mod adapt;
mod backend;
mod embedding;
mod encoding;
mod graph;
mod history;
mod host;
mod journal;
pub mod kv_chunks;
pub mod layout;
mod mask;
mod memory;
mod op;
pub mod packing;
pub mod page;
mod placement;
pub mod probe;
mod random;
mod recurrence;
mod residual;
mod rounds;
mod routing;
pub mod scalar;
pub mod scratch;
mod shortlist;
mod slabs;
mod sparse;
mod split;
mod state;
mod streams;
pub mod tamper;
mod waves;
mod weights;

pub use adapt::adapter_columns;
pub use backend::{
    Backend, Capture, Error, Fence, Inputs, KernelTime, KvOffload, Limits, Needs, Program, Run, SlabIo, Workers,
};
pub use embedding::{Embedding, NgramHash};
pub use encoding::{DEFINITIONS_HASH, Encoder};
pub use graph::{Graph, Matrix, MatrixId, RopeId, Rows, Shape, Value, Vector, VectorId};
pub use history::{Convolution, History, PoolGates, PoolMember, Pooling};
pub use host::{
    CachedExpert, CpuCosts, ExpertAssignment, ExpertTable, ExpertTask, Host, KvRoute, MatrixStrips, OffloadedKv,
    RowTask, Victim,
};
pub use journal::{Journal, JournalEntry, JournalPart, Journaled};
pub use mask::{Mask, MaskedLayers};
pub use memory::{DeviceId, Memories, MemoryId, SlabId, SlabOwner, Tier};
pub use op::{Activation, Attention, Heads, Norm, NormForm, Op, Pairing, QueryGain, Rope};
pub use page::KvType;
pub use placement::{
    Misses, Move, Page, PageableWeights, Path, Place, Placement, RowRun, SpillSlot, StagedPieces, WeightLoad,
};
pub use random::Random;
pub use recurrence::{Convolved, Decay, DeltaRule, HeadOrder, Recurrence, RecurrentHeads, Rule};
pub use rounds::{Adjustment, DraftOutput, Draw};
pub use routing::{ExpertGroups, RoutingInputs, RoutingRule, Scoring};
pub use shortlist::{Candidate, Rescoring, Shortlist};
pub use slabs::{SlabTable, SlabView};
pub use sparse::{Indexer, LineCache, Listed, Lists, SparseAttention, SparseHeads};
pub use split::{FeedForward, SplitGraph};
pub use state::{RingPlace, RingStep, State, WriteBack};
pub use streams::{MixWeights, SpreadWeights, StreamOp, Weighing};
pub use waves::waves;
pub use weights::{ExpertLayer, MatMulGroup, Router};
