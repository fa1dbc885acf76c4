"""Rewrites tiny GGUF files with the keys and tensor names that Ollama's converters give them.

ollama.py TINY_FOLDER OUT_FOLDER
"""

import sys
from pathlib import Path

import gguf
import numpy as np

TOWER = np.zeros((4, 32), np.float32)
F32 = gguf.GGMLQuantizationType.F32


def rename(items, old, new):
    for name in [name for name in items if old in name]:
        items[name.replace(old, new)] = items.pop(name)


def drop(keys, *endings):
    for key in [key for key in keys if key.endswith(endings)]:
        del keys[key]


def gemma3(keys, tensors):
    rename(keys, "rope.freq_base_swa", "rope.local.freq_base")
    rename(keys, "rope.freq_base", "rope.global.freq_base")
    drop(keys, "add_space_prefix")
    keys["tokenizer.ggml.add_padding_token"] = False


def gemma3_vision(keys, tensors):
    """The larger sizes have a tower, and leave all that is usual to Ollama's engine."""
    drop(keys, "freq_base", "freq_base_swa", "scaling.type", "scaling.factor", "rms_epsilon", "add_space_prefix")
    keys |= {"gemma3.context_length": 131072, "gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}
    tensors |= {"v.patch_embedding.weight": (TOWER, F32), "mm.mm_input_projection.weight": (TOWER, F32)}


def gemma4moe(keys, tensors):
    scores = [float(token) for token in range(len(keys["tokenizer.ggml.tokens"]))]
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.scores": scores}
    keys |= {"gemma4.audio.block_count": 12, "gemma4.vision.projector.scale_factor": 3}
    drop(keys, "add_space_prefix")
    rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    tensors["model.vision_tower.std_bias"] = (TOWER, F32)


def qwen3moe(keys, tensors):
    drop(keys, "expert_feed_forward_length")
    keys["qwen3moe.norm_top_k_prob"] = True


def qwen35(keys, tensors):
    layers = keys["qwen35.block_count"] - keys.pop("qwen35.nextn_predict_layers")
    recurrent = keys.pop("qwen35.attention.recurrent_layers")[:layers]
    heads = [0 if is_recurrent else keys["qwen35.attention.head_count_kv"] for is_recurrent in recurrent]
    keys |= {"qwen35.block_count": layers, "qwen35.attention.head_count_kv": heads, "qwen35.image_token_id": 7}
    keys |= {"qwen35.ssm.v_head_reordered": True, "qwen35.rope.mrope_interleaved": True}
    keys |= {f"qwen35.{key}": [6, 5, 5] for key in ["mrope_sections", "rope.mrope_section", "rope.dimension_sections"]}
    rename(tensors, "ssm_dt.bias", "ssm_dt")
    rename(tensors, f"blk.{layers}.", "mtp.layers.0.")


def qwen3next(keys, tensors):
    """Earlier files, from llama.cpp's converter too, keep one projection with each key head's inputs together."""
    key_heads = keys["qwen3next.ssm.group_count"]
    rows = key_heads * keys["qwen3next.ssm.state_size"]
    for name in [name for name in tensors if "attn_qkv" in name]:
        (mixed, kind), (gates, _) = tensors.pop(name), tensors.pop(name.replace("qkv", "gate"))
        parts = [part.reshape(key_heads, -1) for part in [*np.split(mixed, [rows, 2 * rows]), gates]]
        tensors[name.replace("attn_qkv", "ssm_in")] = (np.hstack(parts).reshape(-1, mixed.shape[1]), kind)
    rename(tensors, "ssm_dt.bias", "ssm_dt")


def gpt_oss(keys, tensors):
    drop(keys, "scaling.type", "expert_feed_forward_length", "yarn_truncate", "beta_fast", "beta_slow")
    rename(keys, "gpt-oss.", "gptoss.")
    keys["general.architecture"] = "gptoss"
    rename(tensors, "attn_output", "attn_out")
    rename(tensors, "attn_sinks.weight", "attn_sinks")
    rename(tensors, "post_attention_norm", "ffn_norm")


def gpt_oss_joined(keys, tensors):
    """Earlier files keep the alternating outputs of gate and up."""
    gpt_oss(keys, tensors)
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        joined = np.stack([gate, up], axis=2).reshape(gate.shape[0], -1, *gate.shape[2:])
        tensors[name.replace("gate", "gate_up")] = (joined, kind)


def rewrite(source, change, out):
    reader = gguf.GGUFReader(source)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(out, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


FORMS = {
    "gemma3": [gemma3, gemma3_vision],
    "gemma4moe": [gemma4moe],
    "qwen3moe": [qwen3moe],
    "qwen3next": [qwen3next],
    "qwen35": [qwen35],
    "gpt-oss": [gpt_oss, gpt_oss_joined],
}

for model, changes in FORMS.items():
    for number, form in enumerate(changes):
        rewrite(Path(sys.argv[1]) / f"{model}.gguf", form, Path(sys.argv[2]) / f"{model}.{number}")
