//! Runs steps. `gpu` is the back end, `resources` is what its programs share, `program` keeps one graph's recordings,
//! `submit` replays a recording, and `ahead` lists the kernels to compile before any step.
//!
//! No submission ever waits for the host, so a failure leaves nothing hanging.

mod ahead;
mod gpu;
mod program;
mod resources;
mod submit;

pub use gpu::Gpu;
