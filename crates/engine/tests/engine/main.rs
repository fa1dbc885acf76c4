//! The engine from end to end. `tools/test` sets up the models, lavapipe and llama.cpp.

mod adapters;
mod budgets;
mod digests;
mod drafts;
mod fixtures;
mod grammars;
mod history;
mod llama_cpp;
mod model_files;
mod mutations;
mod owners;
mod prefixes;
mod quota;
mod references;
mod requests;
mod reuse;
mod saved;
mod sleep;
mod states;
mod tiers;
mod weights;
