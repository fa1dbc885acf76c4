//! Tokenizers and templates, against transformers, SentencePiece and llama.cpp.

mod bad_input;
mod chat;
mod families;
mod fixtures;
mod replies;
mod templates;
mod tokenizers;
