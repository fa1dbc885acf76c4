"""Makes tiny seeded models with transformers, and records what transformers computes with them.

    tiny_models.py FOLDER

Each model gets FOLDER/NAME, as transformers saves it, with a tokenizer, a chat template and `expected.json`:

    prompt, prompt_tokens  a text, and its ids with no special token added
    tokens, top_logprobs   16 greedy steps in float32, and the five best [id, logprob] of each
    rope_frequencies, rope_magnitude

The weights are random, and large enough that every part of a model shows in its output.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

STEPS = 16
PROMPT_TOKENS = 150
VOCABULARY = 512  # more rows than the tokenizer has tokens, as in real Qwen models
TOKENS = 500
START, TURN, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "The harbour wakes before the town does. At 5:30 the first boats are already past the breakwater, and by "
    "seven the market's tables hold 1200 crates of herring, crab and cod. Nobody hurries. The auctioneer, who's "
    "been there for 41 years, reads each lot once and never repeats a price.\n\nVisitors ask why the clock on the "
    "customs house runs nine minutes fast. It was set so in a winter of storms, they're told, to bring the crews "
    "home before the tide turned, and since then no council has dared to correct it. The café across the quay "
    "keeps the same time, and so does the school, the ferry and the evening train to the city."
)


def split_pattern(digits):
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def make_tokenizer(like_llama):
    """A byte-level BPE with Llama 3's pipeline, or with Qwen's."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=like_llama))
    pattern = split_pattern(r"\p{N}{1,3}" if like_llama else r"\p{N}")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=TOKENS - 3, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens([START, TURN, END])
    if like_llama:
        start = [(START, tokenizer.token_to_id(START))]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=start)
    else:
        tokenizer.normalizer = normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START if like_llama else None, eos_token=END, chat_template=TEMPLATE
    )


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# Multiples of 256, so that llama-quantize can write Q4_K and Q6_K.
QWEN = {"hidden_size": 256, "intermediate_size": 512}
# Not 8 experts: llama-quantize takes that for Mixtral, and mixes in Q5_K.
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True}
LLAMA = {"hidden_size": 192, "intermediate_size": 352}
LINEAR = rope("linear", factor=2.0)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
GRANITE = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


class Recipe(NamedTuple):
    name: str
    model_type: str
    settings: dict
    stored_type: torch.dtype
    saving: dict


RECIPES = [
    Recipe("qwen3", "qwen3", {**QWEN, **YARN, "head_dim": 128, "tie_word_embeddings": True}, torch.bfloat16, {}),
    Recipe("qwen3moe", "qwen3_moe", {**QWEN, **EXPERTS}, torch.bfloat16, {}),
    Recipe("llama", "llama", {**LLAMA, **LLAMA3}, torch.float16, {"max_shard_size": "700KB"}),
    # Saved with its experts fused, as transformers 5 holds them. The real Granite has the older names.
    Recipe("granitemoe", "granitemoe", {**GRANITE, **LINEAR}, torch.float32, {"save_original_format": False}),
    # With enough layers that weights outweigh working memory, so that a budget can cut them anywhere.
    Recipe("deep", "qwen3", {**QWEN, "head_dim": 64, "num_hidden_layers": 8}, torch.bfloat16, {}),
    Recipe("deepmoe", "qwen3_moe", {**QWEN, **EXPERTS, "num_hidden_layers": 4}, torch.bfloat16, {}),
]


def randomize(model, stored_type):
    """Gives each matrix outputs of about its inputs' size, and rounds all to what will be stored."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() == 1:
            values = 1 + 0.3 * noise
        elif "embed_tokens" in name and not model.config.tie_word_embeddings:
            values = 0.3 * noise
        else:
            # Wider logits keep the best token clear of the second.
            gain = 2 if "lm_head" in name or "embed_tokens" in name else 1
            values = gain * noise / weight.shape[-1] ** 0.5
        weight.copy_(values.to(stored_type))


def record(model, tokenizer):
    prompt_tokens = tokenizer.encode(TEXT, add_special_tokens=False)[:PROMPT_TOKENS]
    prompt = tokenizer.decode(prompt_tokens)
    assert tokenizer.encode(prompt, add_special_tokens=False) == prompt_tokens and len(prompt_tokens) == PROMPT_TOKENS
    tokens, top_logprobs = [], []
    for _ in range(STEPS):
        best = model(torch.tensor([prompt_tokens + tokens])).logits[0, -1].log_softmax(-1).topk(5)
        top_logprobs.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        tokens.append(top_logprobs[-1][0][0])
    return {
        "prompt": prompt,
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "top_logprobs": top_logprobs,
        "rope_frequencies": model.model.rotary_emb.inv_freq.tolist(),
        "rope_magnitude": model.model.rotary_emb.attention_scaling,
    }


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    for name, model_type, settings, stored_type, saving in RECIPES:
        folder = Path(sys.argv[1]) / name
        shutil.rmtree(folder, ignore_errors=True)
        tokenizer = make_tokenizer(like_llama=name == "llama")
        config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
        config.bos_token_id, config.eos_token_id = tokenizer.convert_tokens_to_ids([START, END])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        randomize(model, stored_type)
        expected = record(model, tokenizer)
        model.to(stored_type).save_pretrained(folder, **saving)
        tokenizer.save_pretrained(folder)
        (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()
