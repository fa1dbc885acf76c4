"""Tiny models as quantized safetensors. Each method takes a module's name and its matrix, and gives its tensors."""

import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from .weights import E2M1

FP8 = torch.float8_e4m3fn
PROJECTION = re.compile(r"(.*layers\..*_proj(_qkv|_z|_with_mqa)?)\.weight")


def in_words(nibbles, order=range(8)):
    """Packs along the last dimension."""
    eights = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def asymmetric(weight):
    groups = weight.unflatten(1, (-1, 128))
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half()
    zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    return codes.flatten(1), zeros, scales


def gptq(_, weight):
    codes, zeros, scales = asymmetric(weight)
    groups = torch.arange(weight.shape[1]).int() // 128
    return {"qweight": in_words(codes).T, "qzeros": in_words(zeros.T), "scales": scales.T, "g_idx": groups}


def awq(_, weight):
    codes, zeros, scales = asymmetric(weight)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": in_words(codes.T, order), "qzeros": in_words(zeros.T, order), "scales": scales.T}


def packed(_, weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1) / 7.5).bfloat16()
    codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1) + 8
    return {"weight_packed": in_words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}


def fp8_blocks(_, weight):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: weight.shape[0], : weight.shape[1]]
    return {"weight": (weight / each).to(FP8), "weight_scale_inv": scales}


def modelopt(module, weight):
    """FP8 for attention, and NVFP4 for the rest."""
    scale, input_scale = weight.abs().max() / 448, torch.tensor(0.3)
    if "attn" in module:
        return {"weight": (weight / scale).to(FP8), "weight_scale": scale, "input_scale": input_scale}
    factor, groups = scale / 6, weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6 / factor).to(FP8)
    levels = (groups / factor / scales.float()[..., None]).flatten(1)
    codes = (torch.bucketize(levels.abs(), (E2M1[1:] + E2M1[:-1]) / 2) + 8 * (levels < 0)).byte()
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": input_scale}


class Quantized(NamedTuple):
    name: str
    base: str
    method: Callable
    config: dict
    # What the converter makes of the matrices: float32, or with None the types that they have. It does not read AWQ.
    converted_type: torch.dtype | None = torch.float32
    has_gguf: bool = True


INT4 = {"bits": 4, "group_size": 128}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
PACKED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}}},
}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in range(2)},
}
QUANTIZED = [
    Quantized("qwen3moe-gptq", "qwen3moe", gptq, {"quant_method": "gptq", "checkpoint_format": "gptq_v2", **INT4}),
    Quantized("qwen3moe-awq", "qwen3moe", awq, {"quant_method": "awq", "version": "GEMM", **INT4}, has_gguf=False),
    Quantized("qwen3moe-fp8", "qwen3moe", fp8_blocks, BLOCKS),
    Quantized("qwen3moe-nvfp4", "qwen3moe", modelopt, MIXED, converted_type=None),
    # No side of its matrices is a multiple of 128.
    Quantized("llama-fp8", "llama", fp8_blocks, BLOCKS),
    # Its matrix of keys and values is cut by heads, and the keys' part is transposed.
    Quantized("deepseek2-fp8", "deepseek2", fp8_blocks, BLOCKS),
    Quantized("qwen35-packed", "qwen35", packed, PACKED),
]


def save(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def write(quantized, base, folder):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors*", "expected*"))
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": quantized.config}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor for path in base.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for found in filter(None, map(PROJECTION.fullmatch, list(tensors))):
        parts = quantized.method(found[1], tensors.pop(found[0]).float())
        tensors |= {f"{found[1]}.{part}": tensor for part, tensor in parts.items()}
    save(folder, tensors)


def add_empty_biases(folder):
    """As AutoGPTQ does. The converter cannot place those of experts."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    sizes = {name.removesuffix("qweight"): tensor.shape[1] for name, tensor in tensors.items() if "qweight" in name}
    save(folder, tensors | {f"{module}bias": torch.zeros(rows, dtype=torch.float16) for module, rows in sizes.items()})
