//! Tokenizers and templates, against transformers, SentencePiece and llama.cpp.

mod bad_input;
mod chat;
mod families;
mod fixtures;
mod histories;
mod keys;
mod memory;
mod notations;
mod reading;
mod real_replies;
mod real_templates;
mod replies;
mod schemas;
mod slips;
mod templates;
mod tokenizers;
