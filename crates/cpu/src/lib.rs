//! The CPU back end: SIMD kernels chosen at run time, and their thread pool.
//!
//! [`Cpu`] cuts a graph into fused ops (`schedule`), cuts each fused op into tasks (`step`), and lets its threads claim
//! them (`pool`). A task calls the `kernels` of one [`Isa`], all of which give the bits of [`outcore_ops::scalar`].
//! A [`CpuShare`] uses the same kernels for the share of a step that a GPU leaves to the CPU.

mod backend;
mod expert_share;
mod isa;
mod kernels;
mod matmul;
mod pool;
mod schedule;
mod share;
mod slabs;
mod step;
#[cfg(test)]
mod tests;

pub use backend::Cpu;
pub use isa::Isa;
pub use share::CpuShare;

/// The working memory that each thread of a [`Cpu`] or a [`CpuShare`] holds.
pub const BYTES_A_THREAD: usize = kernels::Workspace::BYTES;
