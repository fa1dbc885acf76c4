//! Tokenizers and templates, against transformers, SentencePiece and llama.cpp. `tools/test` sets these up.

#[path = "../common/mod.rs"]
mod common;
mod families;
mod fixtures;
mod long_replies;
mod memory;
mod ollama;
mod random_calls;
mod real_keys;
mod real_notations;
mod real_replies;
mod real_templates;
mod replies;
mod sentencepiece;
mod templates;
mod tokenizers;
mod tools;

// These run again here, where `fixtures` gives them each family's own vocabulary and template.
#[path = "../text/call_grammars.rs"]
mod call_grammars;
#[path = "../text/elements.rs"]
mod elements;
#[path = "../text/notations.rs"]
mod notations;
#[path = "../text/schemas.rs"]
mod schemas;
#[path = "../text/slips.rs"]
mod slips;
