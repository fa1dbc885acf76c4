//! Budgets, the planner, the expert cache and the page pool, as pure state machines.
//!
//! Every byte is charged to an [`Account`] under a tier's [`Budgets`] before it is allocated. [`plan`] lays a graph
//! out in an [`Arena`] of slabs, which do not exist yet, and leaves [`Room`] in each tier for a [`PagePool`]. Nothing
//! here touches a device: the pool acts through a [`Storage`] that the caller passes in.

mod arena;
mod context;
mod division;
mod experts;
mod far_kv;
mod layout;
mod ledger;
mod pages;
mod planner;
mod rates;
mod rows;
mod speed;
mod streaming;

pub use arena::{Arena, Slab};
pub use experts::{ExpertCache, Slots, Uses};
pub use far_kv::route_kv;
pub use layout::{Layout, Phase};
pub use ledger::{Account, Budgets, Entry, OverBudget, Usage};
pub use outcore_system::{Bytes, ParseBytesError};
pub use pages::{Key, PageCounts, PageId, PagePool, PageSlabs, PageTable, PoolFull, Room, Storage};
pub use planner::{ContextSource, Demand, Plan, PlanError, plan};
pub use rates::Rates;
pub use speed::{Bottleneck, Estimate, Traffic};
pub use streaming::DoubleBuffer;
