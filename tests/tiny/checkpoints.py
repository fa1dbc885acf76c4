"""Turns what transformers saves for a text model into the form in which its family is published.

Each function takes the contents of config.json and the tensors, and returns both anew.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .weights import E2M1


def rewrite(folder, publish):
    config_path, weights_path = folder / "config.json", folder / "model.safetensors"
    tensors = load_file(weights_path, str(torch.get_default_device()))
    config, tensors = publish(json.loads(config_path.read_text()), tensors)
    config_path.write_text(json.dumps(config, indent=2))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, weights_path, {"format": "pt"})


def without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}


def renamed(tensors, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


def multimodal(config, tensors, prefix, towers):
    """Nests the text model, beside a few tensors of towers that are given by their shapes."""
    outer = {
        "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": without(config, "architectures"),
        "vision_config": {"hidden_size": 48, "num_hidden_layers": 1},
    }
    towers = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in towers.items()}
    return outer, renamed(tensors, "model.", prefix) | towers


def internlm2(config, tensors):
    """From a Llama. Each group in wqkv is the queries of one key head, then that head's key and value."""
    for layer in range(config["num_hidden_layers"]):
        parts = [tensors.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv"]
        groups = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in parts]
        tensors[f"model.layers.{layer}.attention.wqkv.weight"] = torch.cat(groups, dim=1).flatten(0, 1)
    for old, new in [
        ("embed_tokens", "tok_embeddings"),
        ("lm_head", "output"),
        ("input_layernorm", "attention_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attention.wo"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
    ]:
        tensors = renamed(tensors, old, new)
    own = {
        "architectures": ["InternLM2ForCausalLM"],
        "model_type": "internlm2",
        "bias": False,
        "rope_theta": config["rope_parameters"]["rope_theta"],
        # This acts only beyond max_position_embeddings.
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    return without(config, "rope_parameters", "head_dim", "attention_bias", "mlp_bias") | own, tensors


def gemma3(config, tensors):
    """The published settings leave out what has its default value, such as the bases and the kinds of layer."""
    scaling = without(config["rope_parameters"]["full_attention"], "rope_theta")
    defaults = ["rope_parameters", "layer_types", "_sliding_window_pattern", "rms_norm_eps", "hidden_activation"]
    towers = {
        "vision_tower.vision_model.embeddings.patch_embedding.weight": (48, 3, 2, 2),
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": (48, 48),
        "multi_modal_projector.mm_input_projection_weight": (48, config["hidden_size"]),
    }
    return multimodal(without(config, *defaults) | {"rope_scaling": scaling}, tensors, "language_model.model.", towers)


def gemma4(config, tensors):
    """The published settings predate `per_layer_config`, and layers that share keys still have their own weights."""
    kinds = config["layer_types"]
    for layer in range(len(kinds) - config["num_kv_shared_layers"], len(kinds)):
        for part in ["k_proj", "v_proj", "k_norm"]:
            like = tensors[f"model.layers.{kinds.index(kinds[layer])}.self_attn.{part}.weight"]
            tensors[f"model.layers.{layer}.self_attn.{part}.weight"] = like.flip(0)
    head_size = next(iter(config["per_layer_config"].values()))["head_dim"]
    own = {"global_head_dim": head_size, "num_global_key_value_heads": None}
    towers = {
        "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": (48, 48),
        "model.vision_tower.encoder.layers.0.self_attn.q_proj.input_max": (),
        "model.embed_vision.embedding_projection.weight": (config["hidden_size"], 48),
        "model.audio_tower.output_proj.bias": (48,),
        "model.embed_audio.embedding_projection.weight": (config["hidden_size"], 48),
    }
    return multimodal(without(config, "per_layer_config") | own, tensors, "model.language_model.", towers)


def gemma4_unified(config, tensors):
    return multimodal(config, tensors, "model.language_model.", {"model.vision_embedder.pos_embedding": (4, 2, 48)})


def pack_mxfp4(weight):
    """The codes of each 32 values of a row, two to a byte, and their scale."""
    values = weight.float().unflatten(-1, (-1, 32))
    exponents = (values.abs().amax(-1) / E2M1[-1]).log2().ceil()
    levels = values.abs() / 2 ** exponents[..., None]
    codes = (torch.bucketize(levels.contiguous(), E2M1.to(levels.device)) + 8 * (values < 0)).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127).byte()


def gpt_oss(config, tensors):
    """Packs the experts, whose values MXFP4 holds exactly."""
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name)
        blocks, scales = pack_mxfp4(weight.mT)
        assert torch.equal(convert_moe_packed_tensors(blocks, scales), weight)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rope = config["rope_parameters"]
    own = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": without(rope, "rope_theta"),
        "quantization_config": {"quant_method": "mxfp4"},
    }
    return without(config, "rope_parameters") | own, tensors


def qwen3next(config, tensors):
    """Adds a multi-token block, which is one more layer of attention behind a projection."""
    width, last = config["hidden_size"], f"model.layers.{config['num_hidden_layers'] - 1}."
    block = {name: tensor.flip(0) for name, tensor in tensors.items() if name.startswith(last)}
    norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    tensors |= renamed(block, last, "mtp.layers.0.")
    tensors |= {f"mtp.{name}.weight": tensors["model.norm.weight"].roll(1 + at) for at, name in enumerate(norms)}
    tensors["mtp.fc.weight"] = tensors["lm_head.weight"][: 2 * width].T
    return config, tensors


def qwen35(config, tensors):
    config, tensors = qwen3next(config, tensors)
    towers = {"model.visual.patch_embed.proj.weight": (48, 3, 2, 2, 2), "model.visual.merger.norm.bias": (48,)}
    return multimodal(config, tensors, "model.language_model.", towers)
