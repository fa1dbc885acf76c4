//! The CPU back end: SIMD kernels chosen at run time, and their thread pool.
//!
//! [`Cpu`] cuts a graph into stages (`schedule`), cuts each stage into tasks (`step`), and lets its threads claim
//! them (`pool`). A task calls the `kernels` of one [`Isa`], all of which give the bits of [`outcore_ops::scalar`].

mod backend;
mod isa;
mod kernels;
mod pool;
mod schedule;
mod slabs;
mod step;
mod system;
#[cfg(test)]
mod tests;

pub use backend::Cpu;
pub use isa::Isa;
