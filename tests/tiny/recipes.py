"""The settings of each tiny model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import transformers

from . import checkpoints, weights
from .vocabularies import ROWS, TEXT, byte_level, gemma_pieces, llama_pieces


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


COMMON = {
    "vocab_size": ROWS,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# Multiples of 256, so that llama-quantize can write Q4_K and Q6_K.
QWEN = {"hidden_size": 256, "intermediate_size": 512}
# Not 8 experts: llama-quantize takes that for Mixtral, and mixes in Q5_K.
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True}
LLAMA = {"hidden_size": 192, "intermediate_size": 352}
LINEAR = rope("linear", factor=2.0)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
GRANITE = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}

WINDOW = 40  # well inside the prompt, and no multiple of a page
SLIDING, FULL = "sliding_attention", "full_attention"
SMALL = {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 1024}
MISTRAL = {**SMALL, "head_dim": 64, "sliding_window": WINDOW}
# GGUF does not say which layers slide: llama.cpp takes every sixth for a global one.
GEMMA3 = {
    **SMALL,
    "num_hidden_layers": 6,
    "head_dim": 64,
    "query_pre_attn_scalar": 32,
    "sliding_window": WINDOW,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
GEMMA4 = {**SMALL, "sliding_window": WINDOW, "final_logit_softcapping": 12.0}
# The last two layers read the keys and values of the two before them.
GEMMA4_EDGE = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": ROWS,
}
GEMMA4_EXPERTS = {
    **GEMMA4,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 64,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
GEMMA4_UNIFIED = {**GEMMA4, "layer_types": [SLIDING, FULL], "head_dim": 32, "global_head_dim": 64}
GPT_OSS = {
    **SMALL,
    "hidden_size": 160,
    "intermediate_size": 96,
    "head_dim": 64,
    "sliding_window": WINDOW,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    **rope("yarn", factor=8.0, original_max_position_embeddings=128, beta_fast=32.0, beta_slow=1.0, truncate=False),
}
QWEN35 = {
    "hidden_size": 128,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 4,
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "mtp_num_hidden_layers": 1,
    **rope("default", partial_rotary_factor=0.25, mrope_section=[6, 5, 5], mrope_interleaved=True),
}
QWEN35_DENSE = {
    **QWEN35,
    "intermediate_size": 192,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN35_EXPERTS = {
    **QWEN35,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
# Three value heads to a key head, of a size of their own.
QWEN3NEXT = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", FULL],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    **rope("default", partial_rotary_factor=0.25),
}


class Form(NamedTuple):
    """Another folder of a recipe's model, with only its settings and weights."""

    suffix: str
    saving: dict
    publish: Callable | None = None


@dataclass
class Recipe:
    name: str
    model_type: str
    settings: dict
    stored_type: torch.dtype = torch.bfloat16
    saving: dict = field(default_factory=dict)
    vocabulary: Callable = byte_level
    rules: dict = field(default_factory=dict)  # for weights.randomize
    seed: int = 1  # one at which the greedy tokens, and the experts behind them, are clear of the next best
    publish: Callable | None = None  # one of `checkpoints`
    # What llama.cpp assumes in place of settings that its converter drops.
    gguf_settings: dict = field(default_factory=dict)
    has_gguf: bool = True
    forms: list[Form] = field(default_factory=list)
    text: str = TEXT  # which the prompt is the start of
    from_config: Callable = transformers.AutoModelForCausalLM.from_config


RECIPES = [
    Recipe("qwen3", "qwen3", {**QWEN, **YARN, "head_dim": 128, "tie_word_embeddings": True}),
    Recipe("qwen3moe", "qwen3_moe", {**QWEN, **EXPERTS}),
    Recipe(
        "llama",
        "llama",
        {**LLAMA, **LLAMA3},
        torch.float16,
        {"max_shard_size": "700KB"},
        partial(byte_level, "llama-bpe"),
    ),
    # Saved with its experts fused, as transformers 5 holds them. The real Granite has the older names.
    Recipe("granitemoe", "granitemoe", {**GRANITE, **LINEAR}, torch.float32, {"save_original_format": False}),
    # With enough layers that weights outweigh working memory, so that a budget can cut them anywhere.
    Recipe("deep", "qwen3", {**QWEN, "head_dim": 64, "num_hidden_layers": 8}),
    Recipe("deepmoe", "qwen3_moe", {**QWEN, **EXPERTS, "num_hidden_layers": 4}),
    Recipe("qwen2", "qwen2", SMALL, rules=weights.BIASES),
    Recipe(
        "mistral",
        "mistral",
        MISTRAL,
        vocabulary=partial(llama_pieces, space_prefix=True),
        seed=4,
        gguf_settings={"sliding_window": None},
    ),
    Recipe(
        "internlm2",
        "llama",
        SMALL,
        vocabulary=partial(llama_pieces, space_prefix=False),
        seed=10,
        publish=checkpoints.internlm2,
    ),
    Recipe(
        "gemma3",
        "gemma3_text",
        GEMMA3,
        vocabulary=partial(gemma_pieces, keep_model=True),
        rules=weights.GEMMA3,
        seed=5,
        publish=checkpoints.gemma3,
        gguf_settings={"query_pre_attn_scalar": GEMMA3["head_dim"]},
    ),
    Recipe(
        "gemma4",
        "gemma4_text",
        GEMMA4_EDGE,
        vocabulary=partial(gemma_pieces, keep_model=False),
        rules=weights.GEMMA4,
        seed=3,
        publish=checkpoints.gemma4,
    ),
    Recipe(
        "gemma4moe",
        "gemma4_text",
        GEMMA4_EXPERTS,
        vocabulary=partial(gemma_pieces, keep_model=False),
        rules=weights.GEMMA4,
        seed=11,
    ),
    Recipe(
        "gemma4-unified",
        "gemma4_unified_text",
        GEMMA4_UNIFIED,
        vocabulary=partial(gemma_pieces, keep_model=False),
        rules=weights.GEMMA4,
        publish=checkpoints.gemma4_unified,
    ),
    Recipe(
        "gpt-oss",
        "gpt_oss",
        GPT_OSS,
        vocabulary=partial(byte_level, "gpt-4o"),
        rules=weights.GPT_OSS,
        seed=15,
        publish=checkpoints.gpt_oss,
    ),
    # As fine-tunes are published, with experts that are not quantized.
    Recipe(
        "gpt-oss-bf16", "gpt_oss", GPT_OSS, vocabulary=partial(byte_level, "gpt-4o"), rules=weights.GPT_OSS, seed=15
    ),
    Recipe(
        "qwen35",
        "qwen3_5_text",
        QWEN35_DENSE,
        saving={"save_original_format": False},
        vocabulary=partial(byte_level, "qwen35"),
        rules=weights.QWEN35,
        publish=checkpoints.qwen35,
    ),
    Recipe(
        "qwen35moe",
        "qwen3_5_moe_text",
        QWEN35_EXPERTS,
        saving={"save_original_format": False},
        vocabulary=partial(byte_level, "qwen35"),
        rules=weights.QWEN35,
        seed=20,
        publish=checkpoints.qwen35,
    ),
    Recipe("qwen3next", "qwen3_next", QWEN3NEXT, rules=weights.QWEN35, publish=checkpoints.qwen3next),
]


class Adapter(NamedTuple):
    name: str
    base: str
    settings: dict
    has_gguf: bool = True


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*\.down_proj": 6},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "down_proj": 5},
}
ADAPTERS = [
    Adapter("llama-lora-a", "llama", {"target_modules": ATTENTION + MLP, "r": 8, "lora_alpha": 16}),
    Adapter("llama-lora-b", "llama", {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 6}),
    # The converter would drop these settings without a word.
    Adapter("llama-lora-c", "llama", {"target_modules": ATTENTION + MLP, "r": 4, "lora_alpha": 3, **PATTERNS}, False),
    Adapter("qwen35-lora", "qwen35", {"target_modules": ATTENTION + MLP + DELTA_NET, "r": 8, "lora_alpha": 16}),
    # PEFT saves the whole head beside these. Qwen3's is tied to its embedding.
    Adapter("llama-lora-head", "llama", {"target_modules": ["q_proj", "lm_head"], "r": 4, "lora_alpha": 6}, False),
    Adapter("qwen3-lora-head", "qwen3", {"target_modules": ["q_proj", "lm_head"], "r": 4, "lora_alpha": 6}, False),
]
