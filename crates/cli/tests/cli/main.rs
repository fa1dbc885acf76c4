//! The binary on the CPU, with the models of `outcore-test-models`.

mod cache;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod flags;
mod prompts;
