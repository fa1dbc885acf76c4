//! One module for each command, with its flags.

pub mod bench;
pub mod cache;
mod chat;
pub mod doctor;
pub mod manuals;
pub mod models;
pub mod perplexity;
pub mod plan;
pub mod quantize;
pub mod run;
pub mod serve;
mod session;
pub mod tokenize;
#[cfg_attr(not(all(feature = "wrap", target_os = "linux", target_arch = "x86_64")), path = "no_wrap.rs")]
pub mod wrap;
