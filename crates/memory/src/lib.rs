//! Budgets, the planner, the expert cache and the page pool, as pure state machines.
//!
//! Every byte is charged to an [`Account`] under its memory's [`Budgets`] before it is allocated. [`plan`] lays a graph
//! out in an [`Arena`] of slabs, which do not exist yet, and leaves [`Room`] in each memory for a [`PagePool`]. Nothing
//! here touches a device: the pool acts through a [`Storage`] that the caller passes in.
//!
//! `planner` tries contexts and chunk sizes. For each, `tier_split` counts the bytes that
//! each memory holds, in `blocks` that KV can take over, `pinning` says which of those in RAM a GPU can address, and
//! `layout` gives them addresses. At run time, `experts` chooses the experts for the slots of VRAM, and
//! `pages::eviction` chooses the KV pages that make way for others.

mod accounts;
mod arena;
mod blocks;
mod experts;
mod footprint;
mod kv_needs;
mod kv_route;
mod layout;
mod miss_split;
mod pages;
mod pinning;
mod planner;
mod rates;
mod rows;
mod speed;
mod streaming;
mod tier_split;

pub use accounts::{Account, Budgets, Entry, OverBudget, Usage};
pub use arena::{Arena, Slab};
pub use experts::{ExpertCache, ExpertRead, ExpertUses, Fate, GuessedRead, Inheritance, Lookahead, Slots};
pub use kv_route::route_kv;
pub use layout::{Earlier, Layout, Phase, Transition};
pub use miss_split::{CpuWork, MissSplit, StepTime};
pub use outcore_system::{Bytes, ParseBytesError};
pub use pages::{
    Key, KvWrite, PageCounts, PageId, PagePool, PageSlabs, PageTable, PoolFull, Room, StateWrite, Storage,
};
pub use planner::{ContextSource, Demand, Plan, PlanError, plan};
pub use rates::Rates;
pub use speed::{Bottleneck, Estimate, Traffic};
pub use streaming::DoubleBuffer;
