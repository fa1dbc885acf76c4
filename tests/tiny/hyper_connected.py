"""The recipes of the families with four residual streams and sparse attention: Qwen4, DeepSeek V4 and GLM-5.3.

Each indexer keeps 8 of the 37 groups of four tokens that the prompt has.
"""

import re
from functools import partial

import torch
import transformers

from . import checkpoints, weights
from .checkpoints import renamed, without
from .quantized import BLOCKS, FP8
from .recipes import QWEN35_DENSE, QWEN35_EXPERTS, WINDOW, Form, Recipe
from .vocabularies import END, TEXT, byte_level
from .weights import around, matrix

LINEAR, INDEXED = "linear_attention", "indexed_attention"
EXPERTS = 6
# About one in eight of the activations is beyond this limit.
SHARED = {
    "hidden_size": 128,
    "max_position_embeddings": 1024,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "swiglu_limit": 1.5,
    "index_n_heads": 8,
    "index_head_dim": 64,
    "pad_token_id": None,
}
QWEN4 = {
    "layer_types": [LINEAR, INDEXED, LINEAR, INDEXED],
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
FLASH_NEXT = {
    **QWEN35_EXPERTS,
    **QWEN4,
    "ple_layer_ids": [3],
    "eos_token_id": 0,  # must be given, and is then replaced by the vocabulary's
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 300,
    # More than ten, which do not sort by name, and the last is shorter.
    "split_ngram_parts": 12,
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
DEEPSEEK4 = {
    **SHARED,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": WINDOW,
    "index_topk": 8,
    "rope_scaling": YARN,
}
GLM5 = {
    **SHARED,
    "num_hidden_layers": 5,
    "layer_types": [LINEAR, INDEXED, INDEXED, LINEAR, INDEXED],
    "indexer_types": ["full", "full", "shared", "full", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse", "sparse"],
    "intermediate_size": 192,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 96,
    "linear_num_heads": 4,
    "linear_head_dim": 32,
    "index_topk": 32,
    "index_kpool": 4,
}


def distinct_experts(noise):
    """Two experts for each token."""
    draws = (1000 * noise.abs()).long()
    first = draws[:, 0] % EXPERTS
    return torch.stack([first, (first + 1 + draws[:, 1] % (EXPERTS - 1)) % EXPERTS], dim=1)


def mxfp4(gain):
    """Matrices [expert, output, input] that MXFP4 holds exactly."""
    return lambda noise: weights.mxfp4(gain)(noise.mT).mT


QWEN4_RULES = {
    # The mix halves each stream, and its two matrices' products are divided by four.
    "hc_norm": around(0.8),
    "mix_weight|inject_weight": matrix(2),
    "ngram_embedding": around(0, 0.5),
    "norm_conv": around(-0.6, 0.1),
    **weights.QWEN35,
}
SINKHORN_RULES = {
    "[._]base$": around(0, 1),
    "[._]scale$": around(1),
    "correction_bias": around(0, 0.1),
    r"mlp\.gate\.weight": matrix(2),
}
DEEPSEEK4_RULES = {
    **SINKHORN_RULES,
    "tid2eid": distinct_experts,
    "sinks": around(2, 1),
    "position_bias": around(0, 1),
    "gate_up_proj$": mxfp4(1),
    "down_proj$": mxfp4(0.5),
    "down_proj": matrix(0.5),
}
GLM5_RULES = {
    **SINKHORN_RULES,
    # Some channels forget within a few tokens, and some remember most of the prompt.
    "dt_bias": around(-4, 1.5),
    "A_log": around(0),
    "compress_ape": around(0, 1),
    r"k_norm\.bias": around(0),
    "down_proj": matrix(0.25),
    "o_proj": matrix(0.5),
}


def copy_of_layer(tensors, prefix, new_prefix):
    return renamed({name: tensor.flip(0) for name, tensor in tensors.items() if prefix in name}, prefix, new_prefix)


def qwen4(config, tensors):
    """Experts are fused, the n-gram table is in shards, and a multi-token block follows the layers."""
    for name in [name for name in tensors if name.endswith("ngram_embedding.weight")]:
        shards = tensors.pop(name).chunk(config["split_ngram_parts"])
        tensors |= {name.replace(".weight", f".shard_{at}.weight"): shard for at, shard in enumerate(shards)}
    width, mixer = config["hidden_size"], "hyper_connection_mixer."
    tensors |= copy_of_layer(tensors, f"model.layers.{config['num_hidden_layers'] - 1}.", "mtp.layers.0.")
    tensors |= copy_of_layer(tensors, f"model.{mixer}", f"mtp.{mixer}")
    norm, head = tensors[f"model.{mixer}hc_norm.weight"], tensors["lm_head.weight"]
    tensors |= {"mtp.pre_fc_norm_embedding.weight": norm[:width], "mtp.pre_fc_norm_hidden.weight": norm.roll(1)}
    tensors |= {"mtp.fc_embedding.weight": head[:width], "mtp.fc_hidden.weight": head[-width:]}
    kinds = [kind.replace(INDEXED, "full_attention") for kind in config["layer_types"]]
    own = {"layer_types": kinds, "full_attention_interval": 2, "mamba_ssm_dtype": "float32"}
    towers = {"model.visual.patch_embed.proj.weight": (48, 3, 2, 2, 2)}
    return checkpoints.multimodal(config | own, tensors, "model.language_model.", towers)


def deepseek4_block(tensors):
    """A multi-token block has attention with only a window, as the first layer does, and no table for its experts."""
    last = f"layers.{DEEPSEEK4['num_hidden_layers'] - 1}."
    block = copy_of_layer(tensors, "layers.0.attn.", "mtp.0.attn.")
    block |= {name: tensor for name, tensor in copy_of_layer(tensors, last, "mtp.0.").items() if ".attn." not in name}
    block |= copy_of_layer(tensors, "hc_head_", "mtp.0.hc_head_")
    norm, head = tensors["norm.weight"], tensors["head.weight"]
    block |= {f"mtp.0.{name}.weight": norm.roll(1 + at) for at, name in enumerate(["enorm", "hnorm", "norm"])}
    return block | {"mtp.0.e_proj.weight": head[: len(norm)], "mtp.0.h_proj.weight": head[-len(norm) :]}


def deepseek4(config, tensors):
    """DeepSeek's own names and settings, with experts in FP4. The published dense matrices are FP8, and these not."""
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    for old, new in [("embed_tokens", "embed"), ("hc_head.hc_", "hc_head_"), ("attn.norm", "attn.kv_norm")]:
        tensors = renamed(tensors, old, new)
    tensors |= deepseek4_block(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        codes, scales = checkpoints.pack_mxfp4(tensors[name])
        tensors[name] = codes.flatten(-2).view(torch.int8)
        tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
    tensors |= {name: tensor.float() for name, tensor in tensors.items() if re.search("hc_|sink|ape|bias", name)}
    own = {key: DEEPSEEK4[key] for key in ["num_hash_layers", "qk_rope_head_dim", "rope_scaling"]}
    # The last ratio is that of the multi-token block.
    own |= {"compress_ratios": [*DEEPSEEK4["compress_ratios"], 0], "expert_dtype": "fp4", "topk_method": "noaux_tc"}
    later = ["layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"]
    return without(config, *later) | own, tensors


def qwen4_fp8(config, tensors):
    """All shards of the n-gram table share one scale."""
    config, tensors = qwen4(config, tensors)
    shards = [name for name in tensors if ".shard_" in name]
    scale = max(tensors[name].abs().max() for name in shards) / 400
    tensors |= {name: (tensors[name].float() / scale).to(FP8) for name in shards}
    tensors[shards[0].replace("shard_0.weight", "weight_scale")] = scale[None]
    return config | {"quantization_config": BLOCKS}, tensors


def deepseek4_fp8(config, tensors):
    """With the dense matrices as they are published: a power of two for each block."""
    config, tensors = deepseek4(config, tensors)
    for name in [name for name in tensors if re.search(r"(attn\.w|indexer\.wq|shared_experts|[eh]_proj)", name)]:
        weight = tensors[name].float()
        scales = 2 ** (torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448).log2().ceil()
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: weight.shape[0], : weight.shape[1]]
        tensors |= {name: (weight / each).to(FP8), name.replace(".weight", ".scale"): scales.to(torch.float8_e8m0fnu)}
    return config | {"quantization_config": BLOCKS | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}}, tensors


def glm5(config, tensors):
    """The published settings have older names, and the multi-token block is one more layer."""
    text = config["text_config"]
    last, block = (f"model.language_model.layers.{text['num_hidden_layers'] - back}." for back in (1, 0))
    tensors |= {name: tensor for name, tensor in copy_of_layer(tensors, last, block).items() if ".hc_" not in name}
    norm = tensors["model.language_model.norm.weight"]
    norms = ["enorm", "hnorm", "shared_head.norm"]
    tensors |= {f"{block}{name}.weight": norm.roll(1 + at) for at, name in enumerate(norms)}
    tensors[f"{block}eh_proj.weight"] = tensors["lm_head.weight"][: 2 * len(norm)].T
    linear = {
        "num_heads": text.pop("linear_num_heads"),
        "head_dim": text.pop("linear_head_dim"),
        "short_conv_kernel_size": text.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": text.pop("linear_lower_bound"),
    }
    own = {
        "layer_types": [kind.replace(INDEXED, "deepseek_sparse_attention") for kind in text["layer_types"]],
        "linear_attn_config": linear,
        "first_k_dense_replace": text["mlp_layer_types"].count("dense"),
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "mla_use_nope": True,
        "mhc": True,
    }
    return config | {"text_config": text | own}, tensors


def with_image_tower(text_config, **options):
    """transformers has no GLM-5.3 without one."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"], 16)
    tower = {**sizes, "depth": 1, "num_heads": 1, "patch_size": 2}
    config = transformers.Glm5NextConfig(text_config=text_config, vision_config=tower)
    return transformers.AutoModelForImageTextToText.from_config(config, **options)


def glm_vocabulary():
    """The converter asks for these tokens by name."""
    vocabulary = byte_level()
    vocabulary.tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
    return vocabulary


# As transformers saves a model, and with the tensors as it holds them.
UNPUBLISHED = [Form("saved", {}), Form("held", {"save_original_format": False})]
RECIPES = [
    Recipe(
        "qwen4exp",
        "qwen4_exp_text",
        FLASH_NEXT,
        saving={"save_original_format": False},
        vocabulary=partial(byte_level, "qwen35"),
        rules=QWEN4_RULES,
        seed=28,
        publish=qwen4,
        forms=[*UNPUBLISHED, Form("fp8", {"save_original_format": False}, qwen4_fp8)],
        # No n-gram reaches back beyond this token.
        text=TEXT.replace(" Nobody", f"{END}Nobody"),
    ),
    Recipe(
        "deepseek4",
        "deepseek_v4",
        DEEPSEEK4,
        rules=DEEPSEEK4_RULES,
        seed=8,
        publish=deepseek4,
        forms=[*UNPUBLISHED, Form("fp8", {}, deepseek4_fp8)],
    ),
    Recipe("qwen4", "qwen4_text", QWEN35_DENSE | QWEN4, rules=QWEN4_RULES, has_gguf=False),
    Recipe(
        "glm5-next",
        "glm5_next_text",
        GLM5,
        vocabulary=glm_vocabulary,
        rules=GLM5_RULES,
        seed=39,
        publish=glm5,
        forms=UNPUBLISHED,
        from_config=with_image_tower,
    ),
]
