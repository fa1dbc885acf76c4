"""Random weights, of sizes at which every part of a model shows in its output.

A rule maps a pattern of names to a function from normal noise to values. The first that matches holds.
"""

import re

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # the magnitudes of MXFP4


def around(centre, spread=0.3):
    return lambda noise: centre + spread * noise


def matrix(gain):
    return lambda noise: gain * noise / noise.shape[-1] ** 0.5


def signed(noise):
    """For the last norm of a model with tied embeddings, which would otherwise repeat its input token for ever."""
    return (1 + 0.3 * noise) * noise.flip(0).sign()


def mxfp4(gain):
    """Matrices [expert, input, output] that MXFP4 holds exactly, with a scale that differs from block to block."""

    def values(noise):
        blocks = noise.mT.unflatten(-1, (-1, 32))
        levels = E2M1.to(noise.device)[(3 * blocks.abs()).long().clamp(max=7)] * blocks.sign()
        scaled = (levels * 2 ** blocks[..., :1].round().clamp(-1, 1)).flatten(-2).mT
        return scaled * 2 ** (gain / scaled.std() / noise.shape[1] ** 0.5).log2().round()

    return values


# Biases on the way to the residual are the same for every token, and larger ones would drown the rest.
BIASES = {"(v_proj|o_proj|down_proj).bias": around(0, 0.1), "bias$": around(0, 0.5)}
# Gemma 3 and Qwen3.5 add one to their norms' weights.
GEMMA3 = {r"^model\.norm": lambda noise: signed(noise) - 1, "norm": around(0)}
GEMMA4 = {
    r"^model\.norm": signed,
    # Its scores are not divided by the root of the head size, and its router's input is divided by that of the width.
    "k_norm": lambda noise: (1 + 0.3 * noise) / len(noise) ** 0.5,
    r"router\.scale": lambda noise: (1 + 0.3 * noise) * len(noise) ** 0.5,
    "layer_scalar": around(0.8, 0.1),
}
# About one in ten of the experts' activations is beyond the limit of 7.
GPT_OSS = {"sinks": around(3, 1), "gate_up_proj$": mxfp4(4), "down_proj$": mxfp4(0.1), **BIASES}
# Some heads forget within a few tokens, and some remember most of the prompt.
QWEN35 = {
    "A_log": around(-2, 1.5),
    "dt_bias": around(-1, 1),
    r"linear_attn\.norm": around(1),
    "norm": around(0),
    # With full gains, four such layers would magnify rounding until it changes the routing.
    "out_proj|down_proj": matrix(0.25),
    r"mlp\.gate\.": matrix(3),
}
LEARNT_BUFFERS = ("layer_scalar", "e_score_correction_bias", "tid2eid")
LORA = {"lora_A": matrix(1), "lora_B": matrix(0.15)}


def randomize(named_weights, rules, stored_type, seed):
    """Where no rule applies, gives each matrix outputs of about its inputs' size. Rounds all to what will be stored."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    for name, weight in sorted(named_weights):
        default = around(1) if weight.dim() == 1 else matrix(1)
        rule = next((rule for pattern, rule in rules.items() if re.search(pattern, name)), default)
        weight.copy_(rule(torch.randn(weight.shape, generator=generator)).to(stored_type))


def randomize_model(model, rules, stored_type, seed):
    # Wider logits keep the best token clear of the second.
    is_tied = model.config.get_text_config().tie_word_embeddings
    ends = {"lm_head": matrix(2), "embed_tokens": matrix(2) if is_tied else around(0)}
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(LEARNT_BUFFERS)]
    randomize([*model.named_parameters(), *scalars], rules | ends, stored_type, seed)
