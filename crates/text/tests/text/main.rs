//! Tokenizers, templates, grammars and the parser of replies, on a tiny vocabulary and on templates of our own.

mod bad_input;
mod call_grammars;
mod chat;
#[path = "../common/mod.rs"]
mod common;
mod elements;
mod fixtures;
mod histories;
mod keys;
mod notations;
mod schemas;
mod slips;
