//! GGUF and safetensors as one view of named tensors and settings.

mod block_type;

pub use block_type::BlockType;
