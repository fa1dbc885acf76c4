"""Trains a small vocabulary in each family's form, and records how the family's own library encodes with it.

    vocabularies.py FOLDER

Each gets FOLDER/NAME with its tokenizer files and `expected.json`, a list of [text, ids].
"""

import io
import json
import random
import shutil
import sys
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.tokenization_utils_base import generate_merges

WORDS = ["the", "tide", "turns", "There", "Harbour", "HARBOUR", "it's", "WE'LL", "1234567", ">", "</", ".", "/"]
WORDS += ["café", "cafe\u0301", "漢字", "नमस्ते"]
SPACES = [" ", " ", " ", "  ", "   ", " " * 9, "\n", "\n\n", "\r\n", "\t"]
UNSEEN = ["🥞", "Ж", "▁", "<0x41>", "\u00a0", "q"]
GEMMA3 = ["<start_of_turn>", "<end_of_turn>"]
GEMMA4 = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"]
GEMMA4 += ["<|tool_call>", "<tool_call|>", '<|"|>']
HARMONY = ["<|return|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>", "<|constrain|>"]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ENDING}|" for word in [f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"])
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts(parts, count):
    generator = random.Random(1)
    return ["".join(generator.choices(parts, k=length % 20)) for length in range(count)]


CORPUS = texts(WORDS + SPACES, 2000)


def train(**options):
    """Some of its tokens span a space, as one of Gemma's does."""
    usual = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "split_by_whitespace": False,
        "hard_vocab_limit": False,
        "vocab_size": 500,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, num_threads=1, minloglevel=2, **(usual | options)
    )
    return model.getvalue()


def record(folder, encode, added=()):
    expected = [[text, encode(text)] for text in texts(WORDS + SPACES + UNSEEN + list(added), 300)]
    (folder / "expected.json").write_text(json.dumps(expected))


def save_model(folder, **options):
    folder.mkdir()
    model = train(**options)
    (folder / "tokenizer.model").write_bytes(model)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    record(folder, processor.encode, options.get("user_defined_symbols", []))
    return processor


def save_json(folder, tokenizer, controls=(), words=()):
    tokenizer.add_tokens(list(controls), special_tokens=True)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.save_pretrained(folder)
    record(folder, lambda text: tokenizer.encode(text, add_special_tokens=False), [tokenizer.eos_token, *controls])


def pieces(**options):
    processor = sentencepiece.SentencePieceProcessor(model_proto=train(**options))
    vocab = {processor.id_to_piece(id): id for id in range(len(processor))}
    scores = {piece: processor.get_score(id) for piece, id in vocab.items()}
    return {"vocab": vocab, "merges": generate_merges(vocab, scores)}


def byte_level(pattern, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained across words, so that every cut shows in the ids.
    tokenizer.pre_tokenizer = bytes_only
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=bytes_only.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])
    return tokenizer


def main():
    out = Path(sys.argv[1])
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)

    save_model(out / "llama2-model")
    save_model(out / "no-bytes", byte_fallback=False)
    save_model(out / "unigram", model_type="unigram")
    save_model(out / "nfkc", normalization_rule_name="nmt_nfkc")
    save_model(out / "squeezing", remove_extra_whitespaces=True)
    # InternLM2 renames a spare token in its configuration.
    internlm2 = save_model(out / "internlm2", add_dummy_prefix=False, user_defined_symbols=["[a]"], control_symbols="?")
    renamed = {internlm2.piece_to_id("?"): {"content": "<|im_end|>", "special": True}}
    config = {"added_tokens_decoder": renamed, "bos_token": "<s>", "eos_token": "</s>"}
    (out / "internlm2/tokenizer_config.json").write_text(json.dumps(config))

    llama = pieces() | {"add_bos_token": True}
    save_json(out / "mistral", transformers.LlamaTokenizer(**llama), ["[INST]"])
    save_json(out / "mistral-legacy", transformers.LlamaTokenizer(**llama, legacy=True))
    llama2 = transformers.LlamaTokenizer(**llama)
    llama2.backend_tokenizer.pre_tokenizer = None
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    llama2.backend_tokenizer.normalizer = normalizers.Sequence(marking)
    save_json(out / "llama2", llama2)

    gemma = pieces(add_dummy_prefix=False, bos_piece="<bos>", eos_piece="<eos>", user_defined_symbols=["\n", "</s>"])
    save_json(out / "gemma3", transformers.GemmaTokenizer(**gemma, add_bos_token=True), GEMMA3, ["\n\n", "</s>"])
    save_json(out / "gemma4", transformers.GemmaTokenizer(**gemma), GEMMA4)

    o200k = byte_level(O200K, ignore_merges=True)
    trained = json.loads(o200k.to_str())["model"]
    merges = [tuple(merge) for merge in trained["merges"]]
    save_json(out / "qwen35", transformers.Qwen3_5Tokenizer(vocab=trained["vocab"], merges=merges), ["<|im_end|>"])
    save_json(out / "gpt-oss", transformers.TokenizersBackend(tokenizer_object=o200k, eos_token=HARMONY[0]), HARMONY)


if __name__ == "__main__":
    main()
