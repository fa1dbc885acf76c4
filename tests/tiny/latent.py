"""The recipes of the models with latent attention, whose architecture GGUF calls deepseek2."""

from functools import partial

import torch

from .checkpoints import multimodal, renamed, without
from .recipes import SMALL, Recipe, rope
from .vocabularies import byte_level
from .weights import BIASES, around, matrix

SHARED = {
    **SMALL,
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
YARN = partial(rope, "yarn", factor=8.0, original_max_position_embeddings=128, beta_fast=32.0, beta_slow=1.0)
# As V2-Lite, it has no low-rank queries. As V2, it has groups of experts.
V2 = {
    **SHARED,
    **YARN(mscale=0.707, mscale_all_dim=0.707),
    "q_lora_rank": None,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.0,
}
V3 = {
    **SHARED,
    **YARN(mscale=1.0, mscale_all_dim=1.0),
    "q_lora_rank": 96,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "n_group": 3,
    "topk_group": 2,
}
# It also has what no published model of these does: biases, and rotary pairs that are half a head apart.
GLM = {
    **SHARED,
    "num_hidden_layers": 2,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rope_interleave": False,
    "attention_bias": True,
}
RULES = {
    "e_score_correction_bias": around(0, 0.1),
    # YaRN raises the scores by nearly a half.
    "q_b_proj|q_proj": matrix(0.7),
    "experts.down_proj": matrix(0.4),
    **BIASES,
}


def kimi(config, tensors):
    """Nests V3 as Kimi K2.5 does, with the fields that transformers does not write."""
    own = {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    config = without(config, "head_dim", "qk_head_dim", "rope_interleave") | own
    towers = {"vision_tower.encoder.blocks.0.wo.weight": (48, 48), "mm_projector.proj.0.bias": (48,)}
    outer, tensors = multimodal(config, tensors, "language_model.model.", towers)
    outer |= {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    return outer, renamed(tensors, "lm_head", "language_model.lm_head")


def glm(config, tensors):
    """Adds a multi-token block, which is stored as one more layer."""
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    last, block = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    own = {name.removeprefix(last): tensor.flip(0) for name, tensor in tensors.items() if name.startswith(last)}
    norms = ["enorm", "hnorm", "shared_head.norm"]
    own |= {f"{name}.weight": tensors["model.norm.weight"].roll(1 + at) for at, name in enumerate(norms)}
    own |= {
        "eh_proj.weight": tensors["lm_head.weight"][: 2 * width].T,
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    config |= {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc"}
    return config, tensors | {block + name: tensor for name, tensor in own.items()}


RECIPES = [
    Recipe("deepseek2", "deepseek_v2", V2, torch.float32, rules=RULES),
    Recipe("deepseek3", "deepseek_v3", V3, vocabulary=partial(byte_level, "deepseek-v3"), rules=RULES, publish=kimi),
    Recipe(
        "glm4moe-lite",
        "glm4_moe_lite",
        GLM,
        vocabulary=partial(byte_level, "glm4"),
        rules=RULES,
        publish=glm,
        gguf_settings={"rope_interleave": True},
    ),
    # One that llama.cpp runs too. That knows the real model's scoring by its sizes.
    Recipe(
        "glm47-flash",
        "glm4_moe_lite",
        GLM | {"rope_interleave": True, "attention_bias": False, "scoring_func": "sigmoid"},
        vocabulary=partial(byte_level, "glm4"),
        rules=RULES,
        publish=glm,
    ),
]
