//! The Vulkan back end of outcore.
//!
//! [`devices`] describes the machine's devices, [`choose`] selects one, and [`Gpu`] runs graphs on it. Vulkan 1.2 with
//! buffer device addresses and timeline semaphores is required; [`Features`] lists the rest.
//!
//! A graph goes through these modules in order:
//!
//! - `compile`, once for each program, fuses the graph's operations and lays out their buffers and tables.
//! - `attention`, in each step, plans how the KV is read: in which chunks, by which work items, and from where.
//! - `dispatch`, once for each shape of batch, chooses kernels and lists their dispatch groups.
//! - `exec` has [`Gpu`] and its programs. A program keeps a recording for each shape of batch, and submits it in parts,
//!   between which the host reads from disk, starts copies or computes the CPU's share.
//! - `driver` makes every call into Vulkan, and has all the `unsafe`.
//!
//! `description`, `features`, `chip`, `heaps` and `workarounds` are a device as plain data. The GLSL is in the crate's
//! `kernels` folder, and `cargo shaders` compiles it into `spirv`. Kernels take addresses in push constants, and never
//! learn a tier.

mod attention;
mod chip;
mod compile;
mod description;
mod dispatch;
mod driver;
mod exec;
mod features;
mod heaps;
mod workarounds;

pub use description::{Description, DeviceKind, choose, choose_second};
#[doc(hidden)]
pub use driver::KernelStatistics;
pub use driver::devices;
pub use exec::Gpu;
pub use features::Features;
pub use workarounds::Workaround;
