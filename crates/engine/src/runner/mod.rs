//! One model on a runtime: its lease, its plan, its weights and its KV cache.
//!
//! A [`ModelRunner`] is made with a plan and nothing allocated. `tuning` improves that plan, `layout` allocates and
//! fills what it says, `rebalance` says when to change it, `step` runs batches, and `sleep` gives memory back and takes it again. `weights` moves
//! weights between memories before a step, and `step_host` serves the back end during one. `disk_experts` has experts
//! read through a `read_queue`, ahead of their layers as far as `router_copies` can guess them. `warm_start` spares the
//! first steps their stalls.

mod batch;
mod cards;
mod disk_experts;
mod kernel_check;
mod layer_permits;
mod layout;
mod lending;
mod link;
mod model_runner;
mod read_ahead;
mod read_queue;
mod rebalance;
mod router_copies;
mod sleep;
mod step;
mod step_host;
mod tuning;
mod vram_pressure;
mod warm_start;
mod weights;

pub(crate) use self::batch::SequenceInput;
pub use self::cards::CardUse;
pub(crate) use self::layer_permits::LayerPermits;
pub(crate) use self::model_runner::{Counters, ModelRunner};
pub(crate) use self::warm_start::KeptPipelines;
