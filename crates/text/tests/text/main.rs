//! Tokenizers and templates, against transformers, SentencePiece and llama.cpp.

mod bad_input;
mod families;
mod fixtures;
mod templates;
mod tokenizers;
