"""The recipes of Nemotron-H, whose layers are each one block: Mamba-2, attention, a dense network or experts."""

from functools import partial

from .checkpoints import renamed, without
from .recipes import FULL, Recipe
from .vocabularies import byte_level
from .weights import around, matrix

MAMBA = "linear_attention"
COMMON = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "max_position_embeddings": 1024,
    "head_dim": 32,
    "n_groups": 2,
    "chunk_size": 32,
}
# The 4B and 9B models have heads of 80 too.
DENSE = {
    **COMMON,
    "layers_block_type": [MAMBA, "mlp", FULL, MAMBA, "mlp"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 80,
    "ssm_state_size": 32,
}
EXPERTS = {
    **COMMON,
    "layers_block_type": [MAMBA, "moe", MAMBA, "moe", FULL, "moe"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "ssm_state_size": 64,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "moe_latent_size": 64,
}
# Some heads forget within a few tokens, and some remember most of the prompt.
RULES = {
    "A_log": around(-2, 1.5),
    "dt_bias": around(-1, 1),
    "embeddings": around(0),
    "bias$": around(0, 0.1),
    "out_proj|down_proj": matrix(0.25),
}


def with_pattern(config, tensors):
    """The published settings have a letter for each layer, and no word of experts."""
    letters = {MAMBA: "M", FULL: "*", "mlp": "-"}
    pattern = "".join(letters[kind] for kind in config["layers_block_type"])
    own = {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "time_step_limit": [0.0, float("inf")],
    }
    of_experts = [key for key in config if any(word in key for word in ["moe", "expert", "mtp", "nextn"])]
    return without(config, "layers_block_type", *of_experts) | own, tensors


def with_multi_token_block(config, tensors):
    """The block is like the last two layers, behind a projection."""
    layers = len(config["layers_block_type"])
    for index in range(2):
        source = f"backbone.layers.{layers - 2 + index}."
        block = {name: tensor.flip(0) for name, tensor in tensors.items() if name.startswith(source)}
        tensors |= renamed(block, source, f"mtp.layers.{index}.")
    for at, name in enumerate(["0.enorm", "0.hnorm", "1.final_layernorm"]):
        tensors[f"mtp.layers.{name}.weight"] = tensors["backbone.norm_f.weight"].roll(1 + at)
    tensors["mtp.layers.0.eh_proj.weight"] = tensors["lm_head.weight"][: 2 * config["hidden_size"]].T
    return config | {"num_nextn_predict_layers": 1}, tensors


recipe = partial(Recipe, model_type="nemotron_h", vocabulary=partial(byte_level, "pixtral"), rules=RULES)
RECIPES = [
    recipe("nemotron-h", settings=DENSE, publish=with_pattern),
    recipe("nemotron-h-moe", settings=EXPERTS, publish=with_multi_token_block),
]
