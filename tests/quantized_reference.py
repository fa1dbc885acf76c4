"""Writes one small quantized matrix in each format, with a hash of the values that its maker's decoder gives.

    quantized_reference.py tests/reference/quantized

The tests read the files that are committed. To write them again, add these to the tests' Python, without their
dependencies: compressed-tensors==0.21.0, loguru, autoawq==0.2.7.post3, and the wheel of auto-gptq==0.7.1.

Decoders get their scales as float32, so that they do not round their products. Only NVFP4's cannot.
"""

import importlib.util
import json
import runpy
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

ROWS, COLUMNS = 32, 384
MODULE = "model.layers.0.mlp.down_proj."
FP8 = torch.float8_e4m3fn


def module_of(package, path):
    """One file of a package whose other files need a GPU."""
    return runpy.run_path(str(Path(importlib.util.find_spec(package).origin).parent / path))


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def scales(*shape, dtype):
    """Of both signs, and some are subnormal in float16."""
    return (torch.randn(shape) * 10 ** (-5 * torch.rand(shape))).to(dtype)


def fp8_codes(*shape):
    codes = torch.randint(0, 256, shape).byte()
    return (codes - (codes & 0x7F == 0x7F).byte()).view(FP8)


def gptq(group_size):
    decoder = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda_old.py")["QuantLinear"]
    layer = decoder(4, group_size, COLUMNS, ROWS, bias=False)
    layer.qweight, layer.qzeros = words(*layer.qweight.shape), words(*layer.qzeros.shape)
    layer.scales = scales(*layer.scales.shape, dtype=torch.float16)
    tensors = layer.state_dict()
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": False, "desc_act": group_size == -1}
    return config, tensors, layer.float()(torch.eye(COLUMNS)).T


def awq(group_size, dtype):
    groups = COLUMNS // group_size
    codes, zeros, steps = words(COLUMNS, ROWS // 8), words(groups, ROWS // 8), scales(groups, ROWS, dtype=dtype)
    values = module_of("awq", "utils/packing_utils.py")["dequantize_gemm"](codes, zeros, steps.float(), 4, group_size)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return config, {"qweight": codes, "qzeros": zeros, "scales": steps}, values.T


def compressed(form, steps, others=None, **settings):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry(form)
    sizes = steps.float().repeat_interleave(ROWS // len(steps), 0)
    sizes = sizes.reshape(ROWS, -1).repeat_interleave(COLUMNS * ROWS // sizes.numel(), 1)
    plain = {"weight": 4 * sizes * torch.randn(ROWS, COLUMNS), "weight_scale": steps, **(others or {})}
    if not scheme.weights.symmetric:
        plain["weight_zero_point"] = torch.randint(-8, 8, steps.shape).to(torch.int8)
    tensors = compressor.compress(plain, scheme)
    widened = {"weight_scale": tensors["weight_scale"].float()} if "fp4" not in form else {}
    values = compressor.decompress(tensors | widened, scheme)["weight"]
    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}, tensors, values


def packed(group_size, dtype, symmetric):
    steps = scales(ROWS, COLUMNS // group_size if group_size > 0 else 1, dtype=dtype)
    return compressed("pack-quantized", steps, num_bits=4, group_size=group_size, symmetric=symmetric)


def compressed_fp8(strategy, *shape, **settings):
    steps = scales(*shape, dtype=torch.bfloat16)
    return compressed("float-quantized", steps, type="float", strategy=strategy, **settings)


def nvfp4():
    steps = fp8_codes(ROWS, COLUMNS // 16).float().abs().clamp(min=2**-9)
    divisor = {"weight_global_scale": torch.tensor([0.7331])}
    settings = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
    return compressed("nvfp4-pack-quantized", steps, divisor, **settings)


def fine_grained(codes, steps, name="weight_scale_inv"):
    values = Fp8Dequantize(None)._dequantize_one(codes, steps, torch.float32)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 128]}
    return config, {"weight": codes, name: steps}, values


def exponents(*shape):
    return torch.randint(110, 130, shape).byte().view(torch.float8_e8m0fnu)


def fused_experts():
    config, tensors, values = fine_grained(fp8_codes(2, ROWS, 128), scales(2, 2, 1, dtype=torch.float32))
    return config, {name.replace("weight", "experts.down_proj"): tensor for name, tensor in tensors.items()}, values


CASES = {
    "gptq-128": lambda: gptq(128),
    "gptq-32": lambda: gptq(32),
    "gptq-rows": lambda: gptq(-1),
    "awq-64": lambda: awq(64, torch.float16),
    "awq-128-bf16": lambda: awq(128, torch.bfloat16),
    "packed-32": lambda: packed(32, torch.float16, symmetric=True),
    "packed-32-bf16": lambda: packed(32, torch.bfloat16, symmetric=True),
    "packed-128-asymmetric": lambda: packed(128, torch.bfloat16, symmetric=False),
    "packed-64-f32": lambda: packed(64, torch.float32, symmetric=False),
    "fp8-rows": lambda: compressed_fp8("channel", ROWS, 1),
    "fp8-tensor": lambda: compressed_fp8("tensor", 1),
    "fp8-blocks": lambda: fine_grained(fp8_codes(ROWS, 256), scales(2, 2, dtype=torch.float32)),
    "fp8-experts": fused_experts,
    "deepseek-fp8": lambda: fine_grained(fp8_codes(ROWS, 256), exponents(2, 2), "scale"),
    "deepseek-fp4": lambda: fine_grained(words(ROWS, 32).view(torch.int8), exponents(ROWS, 8), "scale"),
    "nvfp4": nvfp4,
}


def fnv1a(data):
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return digest


def main():
    for name, case in CASES.items():
        torch.manual_seed(1)
        config, tensors, values = case()
        # Adding zero gives all zeros one sign.
        digest = fnv1a((values.float() + 0.0).contiguous().numpy().tobytes())
        facts = {"config": json.dumps(config), "dtype": str(values.dtype), "digest": str(digest)}
        prefix = "model.layers.0.mlp." if values.ndim == 3 else MODULE
        tensors = {prefix + part: tensor.contiguous() for part, tensor in tensors.items()}
        save_file(tensors, Path(sys.argv[1]) / f"{name}.safetensors", {"reference": json.dumps(facts)})


if __name__ == "__main__":
    main()
