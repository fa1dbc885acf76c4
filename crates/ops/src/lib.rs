//! The operations of outcore, their layouts, and the scalar code that defines each result.
//!
//! A model is a [`Graph`]. A [`Backend`] runs one over ragged batches, with its weights wherever a [`Placement`]
//! says. [`layout`] fixes the bytes of weights and pages for every tier, and [`scalar`] fixes the bits of every
//! result. A [`probe::Probe`] is a small seeded model for comparing one back end with another.

mod backend;
mod graph;
pub mod layout;
pub mod packing;
pub mod probe;
pub mod scalar;
pub mod scratch;

pub use backend::{
    Backend, Error, Inputs, KernelTime, Limits, MatrixPlace, Needs, Place, Placement, RowRun, Run, SlabId, Tier,
};
pub use graph::{
    Attention, ByClass, Embedding, Graph, Heads, Matrix, MatrixId, Norm, Op, PageClass, Pairing, Rope, Rows, Shape,
    Value, Vector, VectorId,
};
