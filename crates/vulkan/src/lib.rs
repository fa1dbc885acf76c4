//! The Vulkan back end of outcore.
//!
//! [`devices`] describes the machine's devices, [`choose`] picks one, and [`Gpu`] runs graphs on it.
//!
//! - Kernels take addresses in push constants. A kernel never knows a tier. The one descriptor set holds constant
//!   tables.
//! - `program` fuses a graph into stages, once. `kernels` turns the stages into dispatches for one shape of batch,
//!   and `driver` turns those into commands, which are replayed whenever that shape comes again. What differs
//!   between two steps of one shape is in the tables that `batch` and `directory` write.
//! - Commands are cut where the host has work: copies into the ring, reads from disk, or the CPU's share.
//!   `runner` submits the parts, and never one that waits for the host, so a failure leaves nothing hanging.
//! - The calls into Vulkan, and so `unsafe`, are in `driver` alone.
//! - Vulkan 1.2 with buffer device addresses and timeline semaphores is required; [`Features`] lists the rest.

mod batch;
mod description;
mod directory;
mod driver;
mod features;
mod gpu;
mod gpu_program;
mod history;
mod items;
mod kernels;
mod program;
mod resources;
mod runner;
mod stages;
mod state;

pub use description::{Description, DeviceKind, choose};
pub use driver::devices;
pub use features::Features;
pub use gpu::Gpu;
