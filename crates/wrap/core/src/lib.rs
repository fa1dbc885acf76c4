//! What the `outcore` command shares with the programs that run under `wrap`.
//!
//! - [`Settings`] reach a program through its environment.
//! - A program's [`Record`] tells `outcore ps`, and the other processes under the same budgets, what it holds.
//! - A [`ControlRequest`] to sleep, wake or take a new cap reaches a program through its socket.

mod control;
mod records;
mod settings;

pub use control::{ControlRequest, listen, serve};
pub use records::{Member, Record, RecordFolder, Usage};
pub use settings::Settings;
