"""The published models' shapes, for `real_widths.py`, each cut to the few layers that hold every kind of block.

A setting that is not given here has transformers' default, which is that of the published model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from . import hyper_connected, latent, nemotron_h, plain_attention, recipes
from .hyper_connected import INDEXED, LINEAR
from .recipes import FULL, SLIDING, rope
from .weights import matrix

MODULES = [recipes, hyper_connected, latent, nemotron_h, plain_attention]
RECIPES = {recipe.name: recipe for module in MODULES for recipe in module.RECIPES}
# The recipes cut a multi-token block's projection from the output matrix, which must have twice the width in rows.
COMMON = {"vocab_size": 10240, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
EXPERTS = 16
# Each answer crosses a multiple of 128. After the long prompt, a budget or window of 2,048 tokens drops a quarter.
SHORT_PROMPT, LONG_PROMPT = 632, 2680


@dataclass
class Shape:
    recipe: str  # the tiny model whose weight rules, vocabulary and published form it has
    settings: dict
    wrong: dict  # settings with which the reference must no longer match
    prompt_tokens: int = SHORT_PROMPT
    rules: dict = field(default_factory=dict)  # which come before the recipe's
    amend: Callable | None = None  # for a published config.json in which the recipe has put its own sizes
    tolerance: float = 0.03  # of a logprob, as for the tiny models


QWEN3NEXT = {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_experts": EXPERTS,
    **rope("default", rope_theta=1e7, partial_rotary_factor=0.25),
}
QWEN4 = {
    "hidden_size": 2560,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": EXPERTS,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 5000,
    "split_ngram_parts": 128,
    "mtp_num_hidden_layers": 1,
    **rope("default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True),
}
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
DEEPSEEK4 = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 128, 4],
    "num_hash_layers": 1,
    "n_routed_experts": EXPERTS,
    "qk_rope_head_dim": 64,
    "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
}
GLM5 = {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, INDEXED],
    "mlp_layer_types": ["dense", "sparse"],
    "n_routed_experts": EXPERTS,
    "index_kpool": 4,
}
DEEPSEEK3 = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 24,  # so that the four groups that are chosen have more than the eight that are used
    "max_position_embeddings": 163840,
    **rope("yarn", factor=40.0, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0),
}
GLM4_FLASH = {"num_hidden_layers": 2, "n_routed_experts": EXPERTS, **rope("default", rope_theta=1e6)}
GLM4_AIR = {
    "num_hidden_layers": 2,
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": EXPERTS,
    **rope("default", rope_theta=1e6, partial_rotary_factor=0.5),
}
MINIMAX = {"num_hidden_layers": 2, "num_local_experts": EXPERTS, "rotary_dim": 64}
NEMOTRON_NANO = {
    "hidden_size": 2688,
    "layers_block_type": [LINEAR, "moe", FULL, "moe"],
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "intermediate_size": 1856,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
LAGUNA_YARN = rope("yarn", rope_theta=5e5, factor=32.0, original_max_position_embeddings=8192, beta_fast=64.0)
LAGUNA = {
    "num_hidden_layers": 2,
    "layer_types": [FULL, SLIDING],
    "num_attention_heads_per_layer": [48, 64],
    "num_experts": EXPERTS,
    "moe_routed_scaling_factor": 2.5,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        FULL: LAGUNA_YARN["rope_parameters"] | {"partial_rotary_factor": 0.5},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}


def ministral(beta):
    """The original context is 256 in place of 16,384, since queries are scaled only beyond it."""
    yarn = {"factor": 16.0, "original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}
    return {
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
        **rope("yarn", rope_theta=1e6, **yarn, llama_4_scaling_beta=beta),
    }


def distinct_experts(noise):
    """For each token, any first expert, and each further one 1 or 2 after the last."""
    draws = (1000 * noise.abs()).long()
    return torch.cat([draws[:, :1], 1 + draws[:, 1:] % 2], dim=1).cumsum(1) % EXPERTS


def amend_qwen4(config):
    config["text_config"]["full_attention_interval"] = 4


def amend_deepseek4(config):
    config |= {key: DEEPSEEK4[key] for key in ["num_hash_layers", "qk_rope_head_dim", "rope_scaling"]}
    config["compress_ratios"] = [*DEEPSEEK4["compress_ratios"], 0]


DEEPSEEK4_RULES = {
    "tid2eid": distinct_experts,
    # int8 inputs move an expert's output by about 1%. At the tiny model's gain, that would change the next routing.
    "down_proj$": hyper_connected.mxfp4(0.1),
    r"layers\.2\..*o_b_proj": matrix(2),
}
# A mean over 2,048 random values is nearly nothing. So attention behind an indexer gets a larger output matrix,
# with which the choice of tokens shows.
SHAPES = {
    "deepseek4": Shape(
        "deepseek4",
        DEEPSEEK4,
        wrong={"index_topk": 448},
        prompt_tokens=LONG_PROMPT,
        rules=DEEPSEEK4_RULES,
        amend=amend_deepseek4,
        tolerance=0.1,  # its experts are quantized, so their inputs are too
    ),
    "deepseek-v3": Shape("deepseek3", DEEPSEEK3, wrong={"topk_group": 5}),
    "glm5-next": Shape(
        "glm5-next",
        GLM5,
        wrong={"index_topk": 1792},
        prompt_tokens=LONG_PROMPT,
        rules={r"layers\.1\..*o_proj": matrix(2)},
    ),
    "qwen4exp": Shape(
        "qwen4exp",
        QWEN4,
        wrong={"indexer_budget": 1792},
        prompt_tokens=LONG_PROMPT,
        rules={r"self_attn\.o_proj": matrix(3)},
        amend=amend_qwen4,
    ),
    "muse-glimmer": Shape(
        "muse-glimmer",
        {"num_hidden_layers": 2},
        wrong={"sliding_window": 2032},
        prompt_tokens=LONG_PROMPT,
        rules={"^lm_head": matrix(10)},  # its logits are multiplied by a fifth
    ),
    "glm4moe": Shape("glm4moe", GLM4_AIR, wrong=rope("default", rope_theta=5e5, partial_rotary_factor=0.5)),
    "minimax-m2": Shape("minimax-m2", MINIMAX, wrong={"num_experts_per_tok": 7}),
    "glm-4.7-flash": Shape("glm4moe-lite", GLM4_FLASH, wrong={"rope_interleave": False}),
    "nemotron_h_moe": Shape("nemotron-h-moe", NEMOTRON_NANO, wrong={"routed_scaling_factor": 2.0}),
    "qwen3next": Shape("qwen3next", QWEN3NEXT, wrong=rope("default", rope_theta=1e7, partial_rotary_factor=0.5)),
    "laguna": Shape("laguna", LAGUNA, wrong={"sliding_window": 448}),
    "mistral3": Shape("mistral3", ministral(beta=0.1), wrong=ministral(beta=0.0)),
    "smollm3": Shape("smollm3", {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}, wrong={"no_rope_layers": [1, 1]}),
}
