//! Decides where a wrapped program's GPU memory is, and knows no GPU API.
//!
//! Nothing ever faults. While a program is awake, every byte that it owns is mapped, in VRAM or in RAM that the GPU
//! reads, so no submission is refused and device addresses stay valid.
//!
//! - A [`Driver`] is one card under one API. It makes blocks, copies them, and puts them behind a program's addresses.
//! - The [`Residency`] cuts allocations into chunks, gives each a block within the budgets, moves them, and puts them to
//!   sleep in a store. It changes nothing that work may touch before it has closed the gate and drained the card.
//! - The [`Program`] holds it for the hooks, with one thread that follows the card's free memory and the idle time, and
//!   one that takes requests.
#![cfg(feature = "enabled")]

mod driver;
mod error;
mod gate;
mod program;
mod residency;
mod store;

pub use driver::{Ability, Binding, Block, Copier, Driver, PIECE, Tier, Transfer, View};
pub use error::{Error, Result};
pub use gate::{CallGuard, CaptureGuard};
pub use outcore_wrap::{Settings, Usage};
pub use program::{Program, note};
pub use residency::{AllocationId, CardId, Charge, Pin, Residency};
