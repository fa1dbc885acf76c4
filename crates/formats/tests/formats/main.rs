//! The readers and the writer, on files that the tests write themselves.

#[path = "../common/mod.rs"]
mod common;
mod gguf;
mod mutation;
mod quantized;
mod safetensors;
