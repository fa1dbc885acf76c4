"""The recipes of GLM-4.5, MiniMax M2, Laguna, Muse Glimmer, Ministral 3 and SmolLM3."""

import math
from functools import partial

import transformers

from . import checkpoints, weights
from .checkpoints import renamed, without
from .recipes import FULL, SLIDING, SMALL, WINDOW, Recipe, rope
from .vocabularies import byte_level
from .weights import around, matrix

# Some families' own ids are beyond these vocabularies.
NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
SIZES = {**SMALL, **NO_IDS, "head_dim": 32}
# A token takes three experts from two of four groups.
GLM4 = {
    **SIZES,
    "num_hidden_layers": 3,
    "attention_bias": True,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
GLM4V = {
    **GLM4,
    "num_hidden_layers": 2,
    "norm_topk_prob": False,
    **rope("default", partial_rotary_factor=0.5, mrope_section=[2, 3, 3]),
}
MINIMAX = {**SIZES, "intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 16}
LAGUNA_YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 16.0,
    "attention_factor": 1 + 0.1 * math.log(8),
    "partial_rotary_factor": 0.5,
}
# GGUF does not say which layers slide: llama.cpp takes the first of every four for a global one.
LAGUNA = {
    **SIZES,
    "num_hidden_layers": 5,
    "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL],
    "num_attention_heads_per_layer": [4, 6, 6, 2, 6],
    "sliding_window": WINDOW,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {FULL: LAGUNA_YARN, SLIDING: {"rope_type": "default", "rope_theta": 1e4}},
}
LAGUNA_M = {
    **without(LAGUNA, "layer_types", "num_attention_heads_per_layer"),
    "num_hidden_layers": 2,
    "gating": "per-element",
    "sliding_window": 0,
    "rope_parameters": {FULL: LAGUNA_YARN | {"attention_factor": 1.1}},
}
MUSE = {**SIZES, "num_hidden_layers": 4, "sliding_window": WINDOW, "qk_scale_factor": 1.7, "output_multiplier": 0.8}
# The prompt passes the original context twice.
MINISTRAL_YARN = {"factor": 16.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = {**SIZES, **rope("yarn", **MINISTRAL_YARN, llama_4_scaling_beta=0.3)}
SMOLLM3 = {**SMALL, **NO_IDS, "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}

ROUTING = {"correction_bias": around(0, 0.1), r"mlp\.gate\.weight": matrix(2), "down_proj$": matrix(0.4)}
MUSE_RULES = {r"layers.*layernorm": around(0)}


def glm4(config, tensors):
    """The multi-token block is one more layer, with its own copies of the embeddings and the output matrix."""
    last, block = (f"model.layers.{config['num_hidden_layers'] - back}." for back in (1, 0))
    tensors |= renamed({name: tensor.flip(0) for name, tensor in tensors.items() if last in name}, last, block)
    norm, head = tensors["model.norm.weight"], tensors["lm_head.weight"]
    own = {
        "enorm": norm.roll(1),
        "hnorm": norm.roll(2),
        "shared_head.norm": norm.roll(3),
        "eh_proj": head[: 2 * len(norm)].T,
        "shared_head.head": head,
        "embed_tokens": tensors["model.embed_tokens.weight"],
    }
    tensors |= {f"{block}{name}.weight": tensor for name, tensor in own.items()}
    return config | {"num_nextn_predict_layers": 1}, tensors


def minimax(config, tensors):
    """The published settings count the values that rotate, and have fields that transformers does not read."""
    own = {
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "attn_type_list": [1] * config["num_hidden_layers"],
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
        "use_mtp": True,
        "num_mtp_modules": 3,
        "mtp_transformer_layers": 1,
    }
    return without(config, "rope_parameters", "partial_rotary_factor") | own, tensors


def laguna(config, tensors):
    """The published settings have fields that transformers does not read."""
    own = {
        "gating": "per-head",
        "gating_types": ["per_head"] * config["num_hidden_layers"],
        "mlp_only_layers": [0],
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.5,
    }
    return config | own, tensors


def ministral(config, tensors):
    towers = {"vision_tower.ln_pre.weight": (48,), "multi_modal_projector.linear_1.weight": (48, 48)}
    config, tensors = checkpoints.multimodal(config, tensors, "language_model.model.", towers)
    own = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
    }
    return config | own, renamed(tensors, "lm_head.", "language_model.lm_head.")


def with_image_tower(model_type, tower, **outer):
    def from_config(text_config, **options):
        config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=tower, **outer)
        return transformers.AutoModelForImageTextToText.from_config(config, **options)

    return from_config


TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
GLM_TOWER = {**TOWER, "out_hidden_size": 16, "depth": 1, "num_heads": 1}
MUSE_TOWER = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 1, "pos_emb_height": 2, "pos_emb_width": 2}

RECIPES = [
    Recipe(
        "glm4moe",
        "glm4_moe",
        {**GLM4, "use_qk_norm": True},
        vocabulary=partial(byte_level, "glm4"),
        rules=ROUTING | weights.BIASES,
        publish=glm4,
    ),
    Recipe(
        "glm4v-moe",
        "glm4v_moe_text",
        GLM4V,
        vocabulary=partial(byte_level, "glm4"),
        rules=ROUTING | weights.BIASES,
        from_config=with_image_tower("glm4v_moe", GLM_TOWER),
    ),
    Recipe(
        "minimax-m2",
        "minimax_m2",
        MINIMAX,
        vocabulary=partial(byte_level, "minimax-m2"),
        rules=ROUTING,
        publish=minimax,
    ),
    Recipe("laguna", "laguna", LAGUNA, vocabulary=partial(byte_level, "laguna"), rules=ROUTING, publish=laguna),
    Recipe("laguna-m", "laguna", LAGUNA_M, vocabulary=partial(byte_level, "laguna"), rules=ROUTING),
    Recipe(
        "muse-glimmer",
        "muse_glimmer_text",
        MUSE,
        vocabulary=partial(byte_level, "llama4"),
        rules=MUSE_RULES,
        from_config=with_image_tower("muse_glimmer", MUSE_TOWER, out_hidden_size=64, projector_hidden_size=16),
    ),
    Recipe("mistral3", "ministral3", MINISTRAL, vocabulary=partial(byte_level, "tekken"), publish=ministral),
    Recipe(
        "smollm3",
        "smollm3",
        SMOLLM3,
        vocabulary=partial(byte_level, "smaug-bpe"),
        rules={r"^model\.norm": weights.signed},
    ),
]
