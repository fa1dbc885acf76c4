//! Budgets, the planner, the expert cache and the page pool, as pure state machines.
//!
//! Every byte is charged to an [`Account`] under a tier's [`Budgets`] before it is allocated. An [`Arena`] cuts slabs
//! into extents, for weights, scratch and pages alike. [`plan`] lays a graph out in an arena whose slabs do not exist
//! yet, and a [`PagePool`] adds slabs to it as the context grows. Nothing here touches a device: slabs are made by a
//! [`Maker`] that the caller passes in.

mod arena;
mod bytes;
mod division;
mod experts;
mod layout;
mod ledger;
mod pages;
mod planner;
mod rates;
mod rows;
mod speed;

pub use arena::{Arena, Maker};
pub use bytes::{Bytes, ParseBytesError};
pub use experts::{ExpertCache, Slots, Uses};
pub use layout::{Layout, Phase};
pub use ledger::{Account, Budgets, Entry, OverBudget, Usage};
pub use pages::{PageError, PagePool, PageTable};
pub use planner::{ContextSource, Demand, Plan, PlanError, plan};
pub use rates::Rates;
pub use speed::{Bottleneck, Estimate, Traffic};
