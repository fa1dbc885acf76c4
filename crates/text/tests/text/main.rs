//! Tokenizers and templates, against transformers, SentencePiece and llama.cpp.

mod bad_input;
mod chat;
mod families;
mod fixtures;
mod keys;
mod memory;
mod replies;
mod schemas;
mod templates;
mod tokenizers;
