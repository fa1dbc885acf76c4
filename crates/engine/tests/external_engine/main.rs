//! The engine on lavapipe, on real models and against references, and its long runs. `tools/test` sets these up.

mod adapters;
mod budgets;
#[path = "../common/mod.rs"]
mod common;
mod digests;
mod drafts;
mod fixtures;
mod grammars;
mod guesses;
mod history;
mod llama_cpp;
mod long_drafts;
mod model_files;
mod moving_blocks;
mod mutations;
mod ollama;
mod pools;
mod prefixes;
mod quantized;
mod references;
mod requests;
mod reuse;
mod runtimes;
mod saved;
mod several_cards;
mod shared_pool;
mod shortlists;
mod sleep;
mod sparse;
mod tiers;
mod trades;
mod warm_start;
