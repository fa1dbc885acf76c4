//! What the `outcore` command shares with the programs that run under `wrap`.
//!
//! - [`Settings`] reach a program through its environment.
//! - A program's [`Record`] tells `outcore ps`, and the other processes under the same budgets, what it holds.
//! - An [`Order`] to sleep, wake or take a new cap reaches a program through its socket.

mod control;
mod records;
mod settings;

pub use control::{Order, listen, serve};
pub use records::{Folder, Member, Record, Usage};
pub use settings::Settings;
