//! The binary with lavapipe, Python and qemu, and its long runs. `tools/test` sets up the first two.

mod cache;
mod chat;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod devices;
