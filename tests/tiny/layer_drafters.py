"""EAGLE-3 and DFlash, in the forms in which they are published. They go in the folder `drafters`."""

import json
from functools import partial
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from . import weights
from .recipes import FULL, GPT_OSS, LLAMA3, SLIDING, WINDOW, YARN, Recipe
from .vocabularies import ROWS, byte_level

HEADS, KV_HEADS, HEAD_SIZE, INNER = 4, 2, 32, 96
DRAFT_ROWS = 200  # of a reduced vocabulary
MASK, BLOCK = 300, 8
TAPS, GROUP, RANK = 2, 16, 8
LAYER = {
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "intermediate_size": INNER,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}
RULES = {
    # With sharp attention, each position that it sees shows in its guesses.
    "q_norm": weights.around(2.5),
    "q_proj": weights.matrix(2),
    "o_proj": weights.matrix(2),
    "lm_head": weights.matrix(4),
    "embed_tokens": weights.around(0),
    r"^norm": lambda noise: 2 * weights.signed(noise),
    "base_kernel": weights.around(0.6),
    "kernel_projection": weights.matrix(0.3),
    "codebook": weights.around(0, 0.7),
}
# llama.cpp always truncates the bounds of YaRN, which gpt-oss does not. This one answers alike in both.
TRUNCATED = {"rope_parameters": YARN["rope_parameters"] | {"truncate": True}}
RECIPES = [
    Recipe(
        "gpt-oss-truncated",
        "gpt_oss",
        GPT_OSS | TRUNCATED,
        vocabulary=partial(byte_level, "gpt-4o"),
        rules=weights.GPT_OSS,
    )
]


class Drafter(NamedTuple):
    config: dict
    shapes: dict


def layer_shapes(prefix, width, attention_inputs):
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, attention_inputs),
        "self_attn.k_proj": (keys, attention_inputs),
        "self_attn.v_proj": (keys, attention_inputs),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (INNER, width),
        "mlp.up_proj": (INNER, width),
        "mlp.down_proj": (width, INNER),
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def eagle3_shapes(prefix, width, target_width):
    own = {f"{prefix}.hidden_norm.weight": (width,), "fc.weight": (width, 3 * target_width), "norm.weight": (width,)}
    return layer_shapes(prefix, width, 2 * width) | own


def eagle3(width):
    """As its authors publish it: with the target's embeddings, the usual layers and a reduced vocabulary."""
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": 1,
        "vocab_size": ROWS,
        "draft_vocab_size": DRAFT_ROWS,
        **LAYER,
        **LLAMA3,
    }
    return Drafter(config, eagle3_shapes("midlayer", width, width) | {"lm_head.weight": (DRAFT_ROWS, width)})


def eagle3_speculator(target_width):
    """As the speculators library saves it: with its own embeddings and width, and the last layer's result."""
    width = 96
    layer = {"model_type": "llama", "hidden_size": width, "num_hidden_layers": 1, "vocab_size": ROWS, **LAYER}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer | {"rope_theta": 5000.0},
        "draft_vocab_size": DRAFT_ROWS,
        "target_hidden_size": target_width,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
        "norm_before_fc": True,
    }
    own = {
        "lm_head.weight": (DRAFT_ROWS, width),
        "embed_tokens.weight": (ROWS, width),
        "input_norm.weight": (3 * target_width,),
    }
    return Drafter(config, eagle3_shapes("layers.0", width, target_width) | own)


def dflash(width, target_layers, layer_types, **settings):
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": width,
        "num_hidden_layers": len(layer_types),
        "vocab_size": ROWS,
        "rope_theta": 10000.0,
        "block_size": BLOCK,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, target_layers - 2]},
        "num_target_layers": target_layers,
        "layer_types": layer_types,
        "use_sliding_window": SLIDING in layer_types,
        "sliding_window": WINDOW if SLIDING in layer_types else None,
        **LAYER,
        **settings,
    }
    shapes = {"fc.weight": (width, 2 * width), "hidden_norm.weight": (width,), "norm.weight": (width,)}
    for layer in range(len(layer_types)):
        shapes |= layer_shapes(f"layers.{layer}", width, width)
        shapes |= {f"layers.{layer}.self_attn.{side}_norm.weight": (HEAD_SIZE,) for side in "qk"}
    return Drafter(config, shapes)


def dflash2(width, target_layers):
    config, shapes = dflash(width, target_layers, [SLIDING, FULL], is_causal=False)
    config["architectures"] = ["DFlash2DraftModel"]
    config["dflash_config"] |= {"conv_kernel_size": TAPS, "conv_group_size": GROUP}
    config["dflash_config"] |= {"selector_rank": RANK, "selector_top_k": 4}
    config["dflash_config"] |= {"output_multiplier": 0.8, "final_logit_softcapping": 20.0}
    for part in [f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")]:
        shapes[f"{part}.base_kernel"] = (2, TAPS, width)
        shapes[f"{part}.kernel_projection.weight"] = (2 * TAPS * width // GROUP, width)
    shapes |= {f"candidate_selector.{side}_codebook": (ROWS, RANK) for side in ("predecessor", "successor")}
    return Drafter(config, shapes | {"candidate_selector.hidden_projection.weight": (RANK, width)})


def muse_assistant(width, target_layers):
    own = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, target_layers - 2]}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=width, num_hidden_layers=2, sliding_window=WINDOW, **LAYER, **own, **ids
    )
    shapes = {name: weight.shape for name, weight in transformers.MuseGlimmerAssistantModel(config).named_parameters()}
    return Drafter(config.to_diff_dict() | {"architectures": ["MuseGlimmerAssistantModel"]}, shapes)


# By their models, from whose width and count of layers each is made.
DRAFTERS = {
    "deep": {"eagle3-deep": lambda width, _: eagle3(width)},
    "gpt-oss-truncated": {"eagle3-gpt-oss": lambda width, _: eagle3_speculator(width)},
    "qwen35": {"dflash-qwen35": lambda *sizes: dflash(*sizes, [FULL, FULL]), "dflash2-qwen35": dflash2},
    "gemma4": {"dflash-gemma4": lambda *sizes: dflash(*sizes, [SLIDING, FULL], is_causal=True)},
    "muse-glimmer": {"dflash-muse-glimmer": muse_assistant},
}


def write_weights(drafter, folder, stored_type):
    tensors = {name: torch.empty(shape, dtype=stored_type) for name, shape in drafter.shapes.items()}
    weights.randomize(tensors.items(), RULES, stored_type, seed=sum(folder.name.encode()))
    if "draft_vocab_size" in drafter.config:
        ids = torch.randperm(ROWS, generator=torch.Generator().manual_seed(1))[:DRAFT_ROWS].sort().values
        tensors["d2t"] = ids - torch.arange(DRAFT_ROWS)
        tensors["t2d"] = torch.zeros(ROWS, dtype=torch.bool).index_fill(0, ids, True)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def make_drafters(recipe, vocabulary, root, converter):
    """`root` has the recipe's model."""
    for name, make in DRAFTERS.get(recipe.name, {}).items():
        config = json.loads((root / recipe.name / "config.json").read_text())
        config = config.get("text_config", config)
        folder = root / "drafters" / name
        drafter = make(config["hidden_size"], config["num_hidden_layers"])
        write_weights(drafter, folder, recipe.stored_type)
        # Without a size the converter would not pad the tokens to the model's rows, and llama.cpp needs that.
        (folder / "config.json").write_text(json.dumps({"vocab_size": ROWS} | drafter.config))
        target = ["--target-model-dir", root / recipe.name]
        converter.model(folder, folder.with_suffix(".gguf"), recipe.stored_type, vocabulary.pre, *target)
        (folder / "config.json").write_text(json.dumps(drafter.config, indent=2))
