//! The operations of outcore, their layouts, and the scalar code that defines each result.
//!
//! A model is a [`Graph`]. A [`Backend`] runs one over ragged batches, with its weights wherever a [`Placement`]
//! says, and asks its [`Host`] for what it cannot do alone. [`layout`] fixes the bytes of weights and pages for every
//! tier, and [`scalar`] fixes the bits of every result. A [`probe::Probe`] is a small seeded model for comparing one
//! back end with another.

mod backend;
mod graph;
mod host;
pub mod layout;
pub mod packing;
mod placement;
pub mod probe;
pub mod scalar;
pub mod scratch;
mod weights;

pub use backend::{Backend, Error, Inputs, KernelTime, Limits, Needs, Run, Writer};
pub use graph::{
    Attention, ByClass, Embedding, Graph, Heads, Matrix, MatrixId, Norm, Op, PageClass, Pairing, Rope, Rows, Shape,
    Value, Vector, VectorId,
};
pub use host::{Directory, Host, Task, Victim};
pub use placement::{Misses, Move, Path, Place, Placement, Ring, RowRun, SlabId, Tier};
pub use weights::{ExpertLayer, Product};
