//! InternLM2: a Llama under other names, with one matrix for queries, keys and values.

use super::{Family, LLAMA};
use crate::safetensors::names::Change::{Grouped, Same};
use crate::safetensors::names::Name;

pub(super) const INTERNLM2: Family =
    Family { model_types: &["internlm2"], architecture: "internlm2", names: &[NAMES], ..LLAMA };

const NAMES: &[Name] = &[
    ("tok_embeddings", "token_embd", Same),
    ("output", "output", Same),
    ("attention_norm", "attn_norm", Same),
    ("attention.wqkv", "attn_q", Grouped(0)),
    ("attention.wqkv", "attn_k", Grouped(1)),
    ("attention.wqkv", "attn_v", Grouped(2)),
    ("attention.wo", "attn_output", Same),
    ("ffn_norm", "ffn_norm", Same),
    ("feed_forward.w1", "ffn_gate", Same),
    ("feed_forward.w2", "ffn_down", Same),
    ("feed_forward.w3", "ffn_up", Same),
];
