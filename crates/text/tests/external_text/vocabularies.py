"""Trains a small vocabulary in each family's form, and records how the family's own library encodes with it.

    vocabularies.py FOLDER

Each gets FOLDER/NAME with its tokenizer files and `expected.json`, a list of [text, ids].
"""

import base64
import io
import json
import random
import shutil
import sys
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

sys.path.append(str(Path(__file__).parents[4] / "tests"))
from tiny import vocabularies as tiny

WORDS = ["the", "tide", "turns", "There", "Harbour", "HARBOUR", "it's", "WE'LL", "1234567", ">", "</", ".", "/"]
WORDS += ["café", "cafe\u0301", "漢字", "नमस्ते"]
SPACES = [" ", " ", " ", "  ", "   ", " " * 9, "\n", "\n\n", "\r\n", "\t"]
UNSEEN = ["🥞", "Ж", "▁", "<0x41>", "\u00a0", "q"]
GEMMA3 = ["<start_of_turn>", "<end_of_turn>"]
GEMMA4 = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"]
GEMMA4 += ["<|tool_call>", "<tool_call|>", '<|"|>']
HARMONY = ["<|return|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>", "<|constrain|>"]
KIMI = ["[EOS]", "<|im_end|>", "[EOT]", "<|tool_call_begin|>"]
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


def like(pre, trained):
    """The `trained` vocabulary, under the pipeline that GGUF has this name for."""
    merges = [tuple(merge) for merge in trained["merges"]]
    tokenizer = Tokenizer(models.BPE(trained["vocab"], merges, ignore_merges=pre in tiny.WHOLE_WORDS))
    tokenizer.pre_tokenizer = tiny.pre_tokenizer(pre)
    if pre in tiny.COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def save_like(folder, pre, trained, end, controls=(), words=()):
    save_json(
        folder, transformers.TokenizersBackend(tokenizer_object=like(pre, trained), eos_token=end), controls, words
    )


def save_kimi(folder, trained):
    """transformers converts a tiktoken file to all the merges that spell a token, in the order of the tokens."""
    folder.mkdir()
    ranks = trained["vocab"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    lines = [f"{base64.b64encode(bytes(map(byte_of.get, token))).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    listed = {len(ranks) + index: {"content": it, "special": "tool" not in it} for index, it in enumerate(KIMI)}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed, "eos_token": KIMI[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    merges = generate_merges(ranks, {token: -rank for token, rank in ranks.items()})
    tokenizer = like("kimi-k2", {"vocab": ranks, "merges": merges})
    tokenizer.add_special_tokens(KIMI)
    record(folder, lambda text: tokenizer.encode(text).ids, KIMI)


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

    save_like(out / "deepseek-v3", "deepseek-v3", trained, "<｜end▁of▁sentence｜>", words=["<｜User｜>", "｜DSML｜"])
    save_like(out / "glm4", "glm4", trained, "<|endoftext|>", ["<|user|>", "<|observation|>"])
    save_like(out / "minimax-m2", "minimax-m2", trained, "[e~[")
    save_like(out / "laguna", "laguna", trained, "〈|EOS|〉", words=["</assistant>"])
    save_like(out / "llama4", "llama4", trained, "<|end_of_text|>", ["<|eom|>", "<|eot|>"])
    save_like(out / "tekken-num3", "tekken-num3", trained, "</s>")
    save_kimi(out / "kimi-k2", trained)
    # These two list the ends of a turn only here.
    for name, ends in [("glm4", [500, 501, 502]), ("laguna", [500, 501])]:
        (out / name / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


if __name__ == "__main__":
    main()
