//! GGUF, versions 2 and 3: settings, a list of tensors, then their aligned bytes.

mod adapter;
mod factors;
mod fused;
mod header;
mod ollama;
mod read;
mod wire;
mod write;

pub(crate) use adapter::open as open_adapter;
pub(crate) use read::open;
pub use write::{IfExists, QUANTIZE_TYPES, write_quantized};

/// GGUF's id for the type of a table of indices.
const I32: u32 = 26;
const I64: u32 = 27;
const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: usize = 32;
