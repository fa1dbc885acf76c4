//! One file for each family of values of `general.architecture`.

pub(crate) mod deepseek4;
pub(crate) mod gemma3;
pub(crate) mod gemma4;
pub(crate) mod gpt_oss;
pub(crate) mod granitemoe;
pub(crate) mod llama;
pub(crate) mod qwen;
pub(crate) mod qwen35;
pub(crate) mod qwen4;
