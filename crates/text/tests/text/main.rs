//! The real models' tokenizers and templates, against transformers and llama.cpp.

mod bad_input;
mod fixtures;
mod templates;
mod tokenizers;
