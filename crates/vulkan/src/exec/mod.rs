//! Runs steps. `gpu` is the back end, `resources` is what its programs share, `program` keeps one graph's recordings,
//! and `submit` replays a recording.
//!
//! No submission ever waits for the host, so a failure leaves nothing hanging.

mod gpu;
mod program;
mod resources;
mod submit;

pub use gpu::Gpu;
