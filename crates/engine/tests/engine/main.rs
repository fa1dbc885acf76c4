//! The engine from end to end, on the CPU and on the models of `outcore-test-models`.

mod auto_drafts;
#[path = "../common/mod.rs"]
mod common;
mod drafts;
mod fixtures;
mod grammars;
mod model_files;
mod owners;
mod prefixes;
mod quota;
mod requests;
mod reuse;
mod rollback;
mod runtimes;
mod saved;
mod scoring;
mod states;
mod weights;
