"""Multi-token blocks in files of their own, and Gemma 4's assistants. They go in the folder `drafters`."""

import copy

import torch
import transformers

from . import weights
from .recipes import COMMON, FULL, SLIDING

SHARED = ("token_embd.weight", "output.weight", "output_norm.weight")
# By their models: the files of blocks, each with the tensors that it leaves to the model's.
BLOCKS = {
    "qwen35moe": {"mtp-qwen35moe": (), "mtp-qwen35moe-shared": SHARED},
    "qwen4exp": {"mtp-qwen4exp": ()},
    "deepseek4": {"mtp-deepseek4": ()},
}
# By their models. The smaller real ones have centroids.
ASSISTANTS = {
    "gemma4": {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 2},
    "gemma4moe": {},
}
ASSISTANT_LAYERS = {
    "model_type": "gemma4_text",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": None,
}


def make_assistant(recipe, vocabulary, folder):
    text = copy.deepcopy(COMMON | recipe.settings | ASSISTANT_LAYERS)
    own = {"backbone_hidden_size": recipe.settings["hidden_size"], **ASSISTANTS[recipe.name]}
    config = transformers.Gemma4AssistantConfig(text_config=text, **own)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # With sharp attention, each position that it sees shows in its guesses.
    rules = {"q_norm": weights.around(2.5), "embed_tokens": weights.matrix(4), **weights.GEMMA4}
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(weights.LEARNT_BUFFERS)]
    weights.randomize([*model.named_parameters(), *scalars], rules, recipe.stored_type, recipe.seed)
    model.to(recipe.stored_type).save_pretrained(folder)
    vocabulary.save(folder)


def make_drafters(recipe, vocabulary, root, converter):
    """`root` has the recipe's model."""
    drafters = root / "drafters"
    drafters.mkdir(exist_ok=True)
    for name, left_out in BLOCKS.get(recipe.name, {}).items():
        converter.block(root / recipe.name, drafters / f"{name}.gguf", recipe.stored_type, vocabulary.pre, left_out)
    if recipe.name in ASSISTANTS:
        folder = drafters / f"{recipe.name}-assistant"
        make_assistant(recipe, vocabulary, folder)
        converter.model(folder, folder.with_suffix(".gguf"), recipe.stored_type, vocabulary.pre)
