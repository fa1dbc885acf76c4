"""Small tokenizers of each family's kind, trained on one text."""

import io
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ROWS = 512
TOKENS = 500  # fewer than the embeddings have rows, as in real Qwen models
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

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NOT_HAN = r"&&[^\p{Han}]"
# By the name that GGUF has for the pre-tokenizer.
SPLITS = {
    "llama-bpe": [CONTRACTION, BEFORE_WORD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES],
    "qwen2": [CONTRACTION, BEFORE_WORD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES],
    "qwen35": [CONTRACTION, BEFORE_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES],
    "gpt-4o": [
        f"{BEFORE_WORD}{UPPER}*{LOWER}+{CONTRACTION}?",
        f"{BEFORE_WORD}{UPPER}+{LOWER}*{CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ],
    "tekken": [
        f"{BEFORE_WORD}{UPPER}*{LOWER}+",
        f"{BEFORE_WORD}{UPPER}+{LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ],
    "kimi-k2": [
        r"[\p{Han}]+",
        f"{BEFORE_WORD}{UPPER[:-1]}{NOT_HAN}]*{LOWER[:-1]}{NOT_HAN}]+{CONTRACTION}?",
        f"{BEFORE_WORD}{UPPER[:-1]}{NOT_HAN}]+{LOWER[:-1]}{NOT_HAN}]*{CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        SPACES,
    ],
    "deepseek-v3": [
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+",
        " ?[\\p{P}\\p{S}]+[\r\n]*",
        "\\s*[\r\n]+",
        r"\s+(?!\S)|\s+",
    ],
}
SPLITS |= dict.fromkeys(["glm4", "smaug-bpe"], SPLITS["llama-bpe"])
SPLITS |= dict.fromkeys(["llama4", "minimax-m2"], SPLITS["gpt-4o"])
SPLITS |= {"pixtral": SPLITS["tekken"], "laguna": SPLITS["qwen2"]}
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
SPLITS["tekken-num3"] = [THOUSANDS if part == r"\p{N}" else part for part in SPLITS["tekken"]]
# The cuts that come before those in SPLITS.
FIRST_SPLITS = {
    "deepseek-v3": [(r"\p{N}{1,3}", "isolated"), ("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", "isolated")],
    "laguna": [(r"(?:\r?\n)+(?!\r?\n)", "merged_with_next")],
}
WHOLE_WORDS = {"llama-bpe", "smaug-bpe", "glm4", "gpt-4o", "llama4", "tekken", "tekken-num3", "pixtral", "kimi-k2"}
COMPOSED = {"qwen2", "qwen35", "minimax-m2"}
WITH_BOS = {"llama-bpe", "llama4", "tekken"}
# The control tokens that llama.cpp's converter looks up.
MORE_CONTROLS = {"glm4": ["[gMASK]", "<|user|>", "<|observation|>"], "llama4": ["<|eot|>"]}


class Vocabulary(NamedTuple):
    tokenizer: transformers.PreTrainedTokenizerBase
    start: str
    pre: str | None = None  # for a byte-level BPE, the key in SPLITS
    pieces: bytes | None = None  # tokenizer.model

    def save(self, folder):
        self.tokenizer.save_pretrained(folder)
        if self.pieces is None:
            return
        (folder / "tokenizer.model").write_bytes(self.pieces)
        # Published checkpoints have these entries, which transformers 5 no longer writes.
        path = folder / "tokenizer_config.json"
        added = self.tokenizer.added_tokens_decoder
        listed = {index: {"content": token.content, "special": token.special} for index, token in added.items()}
        entries = {"add_bos_token": True, "added_tokens_decoder": listed}
        path.write_text(json.dumps(json.loads(path.read_text()) | entries, indent=2))


def pre_tokenizer(pre):
    words = "|".join(SPLITS[pre])
    splits = [pre_tokenizers.Split(Regex(pattern), behavior) for pattern, behavior in FIRST_SPLITS.get(pre, [])]
    if pre == "minimax-m2":
        splits.append(pre_tokenizers.Split(Regex(words), "removed", invert=True))
    else:
        splits.append(pre_tokenizers.Split(Regex(words), "isolated"))
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(pre="qwen2"):
    like_llama = pre in WITH_BOS
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre in WHOLE_WORDS))
    tokenizer.pre_tokenizer = pre_tokenizer(pre)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=TOKENS - 3, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens([START, TURN, END, *MORE_CONTROLS.get(pre, [])])
    if like_llama:
        start = [(START, tokenizer.token_to_id(START))]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=start)
    if pre in COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START if like_llama else None, eos_token=END, chat_template=TEMPLATE
    )
    return Vocabulary(wrapped, START, pre)


def train_pieces(**options):
    """A SentencePiece BPE that falls back to bytes, and leaves the text as it is."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split("\n\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=ROWS,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def from_pieces(tokenizer_class, pieces, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(pieces)
        tokenizer = tokenizer_class.from_pretrained(
            folder, add_bos_token=True, eos_token=END, extra_special_tokens=[TURN], chat_template=TEMPLATE, **options
        )
    # It would be saved with the rest.
    tokenizer.init_kwargs.pop("vocab_file", None)
    return tokenizer


def llama_pieces(space_prefix):
    """Mistral's kind, which puts a space before the text, or InternLM2's, which does not."""
    pieces = train_pieces(add_dummy_prefix=space_prefix, control_symbols=[TURN, END])
    tokenizer = from_pieces(transformers.LlamaTokenizer, pieces, add_prefix_space=space_prefix)
    return Vocabulary(tokenizer, "<s>", pieces=pieces)


def gemma_pieces(keep_model):
    """Gemma 3 comes with its SentencePiece model, and Gemma 4 with only the merges that follow from one."""
    specials = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    symbols = {"control_symbols": ["<mask>", TURN, END], "user_defined_symbols": ["\n"]}
    pieces = train_pieces(add_dummy_prefix=False, **specials, **symbols)
    tokenizer = from_pieces(transformers.GemmaTokenizer, pieces)
    return Vocabulary(tokenizer, "<bos>", pieces=pieces if keep_model else None)
