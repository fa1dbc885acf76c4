//! One file for each value of `general.architecture`.

pub(crate) mod granitemoe;
pub(crate) mod llama;
pub(crate) mod qwen3;
pub(crate) mod qwen3moe;
