"""Makes tiny seeded models with transformers, and records what transformers computes with them.

    tiny_models.py FOLDER LLAMA_CPP_SOURCES [NAME…]

Names choose some of the recipes. Each model or adapter gets FOLDER/NAME.gguf from llama.cpp's converter, and
FOLDER/NAME, as its family is published. A model has a tokenizer and a chat template there, and both have
`expected.json`:

    prompt, prompt_tokens             a text, and its ids with no special token added
    tokens, top_logprobs              16 greedy steps in float32, and the five best [id, logprob] of each
    rope_frequencies, rope_magnitude  of the global layers, where the kinds of layer differ
    sliding_rope_frequencies          of the others, in that case
    scales                            for an adapter, what PEFT multiplies each module's product by

Where the converter drops a setting, `expected-gguf.json` has the same for the model that the GGUF file describes.

Some models also have the quantized forms in `tiny/quantized.py`, or their recipe's `forms`, without `expected.json`.
Drafters that have files of their own are in FOLDER/drafters.

The weights are random, and large enough that every part of a model shows in its output.
"""

import copy
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from tiny import (
    checkpoints,
    hyper_connected,
    latent,
    layer_drafters,
    multi_token,
    nemotron_h,
    plain_attention,
    quantized,
    weights,
)
from tiny.converter import Converter
from tiny.recipes import ADAPTERS, COMMON, RECIPES
from tiny.vocabularies import END, TEXT

STEPS = 16
PROMPT_TOKENS = 150


def rotations(rotary):
    if hasattr(rotary, "inv_freq"):
        return {"rope_frequencies": rotary.inv_freq.tolist(), "rope_magnitude": rotary.attention_scaling}
    if hasattr(rotary, "compress_inv_freq"):
        return {
            "rope_frequencies": rotary.compress_inv_freq.tolist(),
            "rope_magnitude": rotary.compress_attention_scaling,
            "sliding_rope_frequencies": rotary.main_inv_freq.tolist(),
        }
    full = {
        "rope_frequencies": rotary.full_attention_inv_freq.tolist(),
        "rope_magnitude": rotary.full_attention_attention_scaling,
    }
    if hasattr(rotary, "sliding_attention_inv_freq"):
        return full | {"sliding_rope_frequencies": rotary.sliding_attention_inv_freq.tolist()}
    return full


def record(model, tokenizer, text=TEXT):
    prompt_tokens = tokenizer.encode(text, add_special_tokens=False)[:PROMPT_TOKENS]
    prompt = tokenizer.decode(prompt_tokens)
    assert tokenizer.encode(prompt, add_special_tokens=False) == prompt_tokens and len(prompt_tokens) == PROMPT_TOKENS
    tokens, top_logprobs = [], []
    for _ in range(STEPS):
        best = model(torch.tensor([prompt_tokens + tokens])).logits[0, -1].log_softmax(-1).topk(5)
        top_logprobs.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        tokens.append(top_logprobs[-1][0][0])
    steps = {"prompt": prompt, "prompt_tokens": prompt_tokens, "tokens": tokens, "top_logprobs": top_logprobs}
    return steps | (rotations(model.model.rotary_emb) if hasattr(model.model, "rotary_emb") else {})


def build(recipe, vocabulary, changes):
    config = transformers.AutoConfig.for_model(recipe.model_type, **copy.deepcopy(COMMON | recipe.settings | changes))
    config.bos_token_id, config.eos_token_id = vocabulary.tokenizer.convert_tokens_to_ids([vocabulary.start, END])
    model = recipe.from_config(config, dtype=torch.float32).eval()
    weights.randomize_model(model, recipe.rules, recipe.stored_type, recipe.seed)
    return model


def make_model(recipe, vocabulary, folder):
    model = build(recipe, vocabulary, {})
    expected = record(model, vocabulary.tokenizer, recipe.text)
    model.to(recipe.stored_type).save_pretrained(folder, **recipe.saving)
    vocabulary.save(folder)
    if recipe.publish:
        checkpoints.rewrite(folder, recipe.publish)
    (folder / "expected.json").write_text(json.dumps(expected))
    for form in recipe.forms:
        other = emptied(folder.with_name(f"{folder.name}-{form.suffix}"))
        model.save_pretrained(other, **form.saving)
        if form.publish:
            checkpoints.rewrite(other, form.publish)
    if recipe.gguf_settings:
        expected = record(build(recipe, vocabulary, recipe.gguf_settings), vocabulary.tokenizer)
        (folder / "expected-gguf.json").write_text(json.dumps(expected))


def make_adapter(adapter, recipe, vocabulary, folder):
    model = build(recipe, vocabulary, {})
    # This changes `model` in place.
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter.settings)).eval()
    factors = [(name, weight) for name, weight in model.named_parameters() if "lora_" in name]
    weights.randomize(factors, weights.LORA, torch.float32, seed=sum(adapter.name.encode()))
    adapted.save_pretrained(folder)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.Linear)]
    scales = {name: module.scaling["default"] for name, module in layers}
    (folder / "expected.json").write_text(json.dumps(record(model, vocabulary.tokenizer) | {"scales": scales}))


def make_quantized(form, root, converter, vocabulary):
    folder = emptied(root / form.name)
    quantized.write(form, root / form.base, folder)
    if form.has_gguf:
        converter.model(folder, root / f"{form.name}.gguf", form.converted_type, vocabulary.pre)
    if form.method is quantized.gptq:
        quantized.add_empty_biases(folder)


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    root, converter = Path(sys.argv[1]), Converter(Path(sys.argv[2]).resolve())
    names = sys.argv[3:]
    recipes = RECIPES + hyper_connected.RECIPES + plain_attention.RECIPES + latent.RECIPES + nemotron_h.RECIPES
    recipes += layer_drafters.RECIPES
    for recipe in [recipe for recipe in recipes if not names or recipe.name in names]:
        folder, vocabulary = emptied(root / recipe.name), recipe.vocabulary()
        make_model(recipe, vocabulary, folder)
        with tempfile.TemporaryDirectory() as scratch:
            # The converter knows only the published form of each family.
            if recipe.saving.get("save_original_format") is False and not recipe.publish:
                folder = Path(scratch) / recipe.name
                make_model(dataclasses.replace(recipe, saving={}), vocabulary, folder)
            if recipe.has_gguf:
                converter.model(folder, root / f"{recipe.name}.gguf", recipe.stored_type, vocabulary.pre)
        multi_token.make_drafters(recipe, vocabulary, root, converter)
        layer_drafters.make_drafters(recipe, vocabulary, root, converter)
        for form in [form for form in quantized.QUANTIZED if form.base == recipe.name]:
            make_quantized(form, root, converter, vocabulary)
        for adapter in [adapter for adapter in ADAPTERS if adapter.base == recipe.name]:
            make_adapter(adapter, recipe, vocabulary, emptied(root / adapter.name))
            if adapter.has_gguf:
                converter.adapter(root / adapter.name, root / recipe.name)


if __name__ == "__main__":
    main()
