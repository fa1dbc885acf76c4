//! One file for each family of values of `general.architecture`.

pub(crate) mod deepseek2;
pub(crate) mod deepseek4;
pub(crate) mod dflash;
pub(crate) mod eagle3;
pub(crate) mod gemma3;
pub(crate) mod gemma4;
pub(crate) mod gemma4_assistant;
pub(crate) mod glm4moe;
pub(crate) mod glm5;
pub(crate) mod gpt_oss;
pub(crate) mod granitemoe;
pub(crate) mod laguna;
pub(crate) mod llama;
pub(crate) mod minimax_m2;
pub(crate) mod mistral3;
pub(crate) mod muse_glimmer;
pub(crate) mod nemotron_h;
pub(crate) mod qwen;
pub(crate) mod qwen35;
pub(crate) mod qwen4;
pub(crate) mod smollm3;
