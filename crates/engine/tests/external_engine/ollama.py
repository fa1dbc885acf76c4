"""Rewrites tiny GGUF files with the keys, tensor names and layouts that Ollama's converters give them.

ollama.py TINY_FOLDER OUT_FOLDER

Each file is OUT_FOLDER/MODEL/sha256-FORM, with no ending, as in Ollama's store.
"""

import sys
from pathlib import Path

import gguf
import numpy as np

TOWER = np.zeros((4, 32), np.float32)
F32, F16, BF16, MXFP4 = (gguf.GGMLQuantizationType[name] for name in ["F32", "F16", "BF16", "MXFP4"])
FIRST_MXFP4 = 4


def rename(items, old, new):
    for name in [name for name in items if old in name]:
        items[name.replace(old, new)] = items.pop(name)


def drop(keys, *endings):
    for key in [key for key in keys if key.endswith(endings)]:
        del keys[key]


def vocabulary(keys):
    """What the converter makes of a tokenizer.json whose tokenizer_config.json does not mention a BOS."""
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    scores = [float(token) for token in range(len(tokens))]
    padding = [token for token, kind in enumerate(types) if kind == gguf.TokenType.UNUSED]
    for number, token in enumerate(padding):
        tokens[token], types[token], scores[token] = f"[PAD{number}]", int(gguf.TokenType.USER_DEFINED), -1.0
    keys |= {"tokenizer.ggml.scores": scores, "tokenizer.ggml.add_bos_token": False}
    drop(keys, "chat_template", "normalizer.nfc", "add_space_prefix")


def llama(keys, tensors):
    vocabulary(keys)
    keys["llama.attention.head_dim"] = keys["llama.attention.key_length"]


def mistral3(keys, tensors):
    vocabulary(keys)
    rename(keys, "attention.temperature_scale", "rope.scaling_beta")
    rename(keys, "yarn_log_multiplier", "mscale_all_dim")
    keys |= {"mistral3.rope.scaling.beta_fast": 0.0, "mistral3.rope.scaling.beta_slow": 0.0}
    keys |= {"mistral3.rope.scaling.mscale": 1.0, "tokenizer.ggml.pre": "default"}
    keys |= {"mistral3.image_token_index": 10, "mistral3.spatial_merge_size": 2, "mistral3.mm.projector_bias": False}
    tensors |= {"v.encoder_norm.weight": (TOWER, F32), "mm.linear_1.weight": (TOWER, F32)}


def mistral_small(keys, tensors):
    """Its RoPE has no scaling, and the converter writes empty values for that."""
    rename(keys, "llama.", "mistral3.")
    keys |= {"general.architecture": "mistral3", "mistral3.rope.scaling.type": ""}
    keys |= {f"mistral3.rope.scaling.{key}": 0.0 for key in ["factor", "beta_fast", "beta_slow"]}


def gemma3(keys, tensors):
    """The first converter's file of the 1B has a cap that the model lacks, and a token with no embedding."""
    keys["gemma3.final_logit_softcapping"] = 30.0
    for key, item in [("tokens", "<image_soft_token>"), ("scores", -1000.0), ("token_type", 4)]:
        keys[f"tokenizer.ggml.{key}"].append(item)
    rename(keys, "rope.freq_base_swa", "rope.local.freq_base")
    rename(keys, "rope.freq_base", "rope.global.freq_base")
    drop(keys, "add_space_prefix")
    keys["tokenizer.ggml.add_padding_token"] = False


def gemma3_vision(keys, tensors):
    """The larger sizes have a tower, and leave all that is usual to Ollama's engine."""
    drop(keys, "freq_base", "freq_base_swa", "scaling.type", "scaling.factor", "rms_epsilon", "add_space_prefix")
    keys |= {"gemma3.context_length": 131072, "gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}
    keys["tokenizer.ggml.add_padding_token"] = False
    tensors |= {"v.patch_embedding.weight": (TOWER, F32), "mm.mm_input_projection.weight": (TOWER, F32)}


def gemma4(keys, tensors):
    vocabulary(keys)
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    keys |= {"gemma4.audio.block_count": 12, "gemma4.vision.projector.scale_factor": 3}
    rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    tensors["model.vision_tower.std_bias"] = (TOWER, F32)


def qwen3moe(keys, tensors):
    drop(keys, "expert_feed_forward_length")
    keys["qwen3moe.norm_top_k_prob"] = True


def delta_nets(keys, tensors):
    """The layers of Qwen3-Next and Qwen3.5, and their multi-token block."""
    vocabulary(keys)
    family = keys["general.architecture"]
    layers = keys[f"{family}.block_count"] - keys.pop(f"{family}.nextn_predict_layers")
    recurrent = keys.pop(f"{family}.attention.recurrent_layers")[:layers]
    heads = [0 if is_recurrent else keys[f"{family}.attention.head_count_kv"] for is_recurrent in recurrent]
    keys |= {f"{family}.block_count": layers, f"{family}.attention.head_count_kv": heads}
    drop(keys, "full_attention_interval")
    rename(tensors, "ssm_dt.bias", "ssm_dt")
    rename(tensors, f"blk.{layers}.nextn.eh_proj", "mtp.fc")
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    for old, new in norms.items():
        tensors[f"mtp.{new}.weight"] = (tensors.pop(f"blk.{layers}.nextn.{old}.weight")[0] - 1, F32)
    rename(tensors, f"blk.{layers}.", "mtp.layers.0.")


def qwen35(keys, tensors):
    delta_nets(keys, tensors)
    sections = {key: [6, 5, 5] for key in ["mrope_sections", "rope.mrope_section", "rope.dimension_sections"]}
    own = {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 7, **sections}
    keys |= {f"{keys['general.architecture']}.{key}": value for key, value in own.items()}
    for name in [name for name in tensors if "ffn_gate_inp_shexp" in name]:
        tensors[name] = (tensors[name][0].astype(np.float16), F16)
    tensors["v.patch_embed.weight"] = (TOWER, F32)


def qwen3next(keys, tensors):
    """Earlier files, from llama.cpp's converter too, keep one projection with each key head's inputs together."""
    key_heads = keys["qwen3next.ssm.group_count"]
    rows = key_heads * keys["qwen3next.ssm.state_size"]
    for name in [name for name in tensors if "attn_qkv" in name]:
        (mixed, kind), (gates, _) = tensors.pop(name), tensors.pop(name.replace("qkv", "gate"))
        parts = [part.reshape(key_heads, -1) for part in [*np.split(mixed, [rows, 2 * rows]), gates]]
        tensors[name.replace("attn_qkv", "ssm_in")] = (np.hstack(parts).reshape(-1, mixed.shape[1]), kind)
    rename(tensors, "ssm_dt.bias", "ssm_dt")


def qwen3next_as_qwen35(keys, tensors):
    """The converter gives it Qwen3.5's names, and stacks no experts of the multi-token block."""
    delta_nets(keys, tensors)
    rename(keys, "qwen3next.", "qwen35moe.")
    keys |= {"general.architecture": "qwen35moe", "tokenizer.ggml.pre": "qwen35", "qwen35moe.norm_top_k_prob": True}
    for matrix in ["gate", "up", "down"]:
        stack, kind = tensors.pop(f"mtp.layers.0.ffn_{matrix}_exps.weight")
        for index, expert in enumerate(stack):
            tensors[f"mtp.layers.0.mlp.experts.{index}.{matrix}_proj.weight"] = (expert, kind)


def gpt_oss(keys, tensors):
    vocabulary(keys)
    keys["tokenizer.ggml.pre"] = "default"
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


def gpt_oss_first(keys, tensors):
    """The first files also join Q, K and V, and have the checkpoint's order of codes and its BF16 biases."""
    gpt_oss_joined(keys, tensors)
    for name in [name for name in tensors if "attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = (np.concatenate([data for data, _ in parts]), parts[0][1])
    for name, (data, kind) in tensors.items():
        if name.endswith("_exps.bias"):
            tensors[name] = (gguf.quants.quantize(data, BF16), BF16)
        elif kind == MXFP4:
            blocks = data.reshape(-1, 17)
            codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
            blocks = np.hstack([blocks[:, :1], codes[:, 0::2] | codes[:, 1::2] << 4])
            tensors[name] = (blocks.reshape(data.shape), FIRST_MXFP4)


def rewrite(source, change, out):
    reader = gguf.GGUFReader(source)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(out, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=MXFP4 if kind == FIRST_MXFP4 else kind)
        writer.tensors[0][name].dtype = kind
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


FORMS = {
    "llama": [llama],
    "mistral": [mistral_small],
    "mistral3": [mistral3],
    "gemma3": [gemma3, gemma3_vision],
    "gemma4": [gemma4],
    "gemma4moe": [gemma4],
    "qwen3moe": [qwen3moe],
    "qwen3next": [qwen3next, qwen3next_as_qwen35],
    "qwen35": [qwen35],
    "qwen35moe": [qwen35],
    "gpt-oss": [gpt_oss, gpt_oss_joined, gpt_oss_first],
}

for model, changes in FORMS.items():
    folder = Path(sys.argv[2], model)
    folder.mkdir()
    for form in changes:
        rewrite(Path(sys.argv[1], f"{model}.gguf"), form, folder / f"sha256-{form.__name__}")
