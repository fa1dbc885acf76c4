//! InternLM2: a Llama under other names, with one matrix for queries, keys and values.

use super::{Family, LLAMA};
use crate::safetensors::names::Transform::{Grouped, Same};
use crate::safetensors::names::{TensorName, rename};

pub(super) const INTERNLM2: Family =
    Family { model_types: &["internlm2"], architecture: "internlm2", names: &[NAMES], ..LLAMA };

const NAMES: &[TensorName] = &[
    rename("tok_embeddings", "token_embd", Same),
    rename("output", "output", Same),
    rename("attention_norm", "attn_norm", Same),
    rename("attention.wqkv", "attn_q", Grouped(0)),
    rename("attention.wqkv", "attn_k", Grouped(1)),
    rename("attention.wqkv", "attn_v", Grouped(2)),
    rename("attention.wo", "attn_output", Same),
    rename("ffn_norm", "ffn_norm", Same),
    rename("feed_forward.w1", "ffn_gate", Same),
    rename("feed_forward.w2", "ffn_down", Same),
    rename("feed_forward.w3", "ffn_up", Same),
];
