//! Plans a step's attention, and writes the tables that its kernels read. Nothing here calls Vulkan.
//!
//! `item_kernels` chooses the kernel, `plan` cuts the KV into chunks and work items, and `state_tables` says where the
//! rings of sliding-window layers and the heads of delta nets are. `sparse_plan` is for sparse attention.

mod item_kernels;
mod plan;
mod sparse_plan;
mod state_tables;

pub use item_kernels::{ItemKernel, ItemKernels, LATENT_STEP, Method, SUBGROUPS};
pub use plan::{AttentionPlan, AttentionPlanner, AttentionShape, ChunkShape, CpuPart};
pub use sparse_plan::{HostPage, SMALL_STEP, SparseShape, staged_line_pages};
pub use state_tables::StateTables;
