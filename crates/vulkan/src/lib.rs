//! The Vulkan back end of outcore.
//!
//! [`devices`] describes the machine's devices, [`choose`] picks one, and [`Gpu`] runs graphs on it.
//!
//! - Kernels take addresses in push constants. There are no descriptor sets, and a kernel never knows a tier.
//! - `program` fuses a graph into stages, once. `kernels` turns the stages into dispatches for one shape of batch,
//!   and `driver` turns those into commands, which are replayed whenever that shape comes again. What differs
//!   between two steps of one shape is in the tables that `batch` writes.
//! - The calls into Vulkan, and so `unsafe`, are in `driver` alone.
//! - Vulkan 1.2 with buffer device addresses and timeline semaphores is required; [`Features`] lists the rest.

mod batch;
mod description;
mod driver;
mod features;
mod gpu;
mod kernels;
mod program;
mod tune;

pub use description::{Description, DeviceKind, choose};
pub use driver::devices;
pub use features::Features;
pub use gpu::Gpu;
