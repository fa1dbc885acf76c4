"""Makes a model that says set replies, so that a test can give real clients the calls that real models write.

It is a Llama of one layer whose few weights are chosen. Each piece of a reply is a token whose embedding leads to the next.
Its one head attends evenly to the whole prompt, and so finds the cues in it. The last reply whose cue is there is said.
"""

import json
import struct
from array import array

from harness import TINY

HEAD = 16
PIECE = 24
END = "<|im_end|>"
# A server needs these to say the replies, whatever temperature its client asks for.
FLAGS = ["--top-k", 1, "--no-packing"]


def spelled(text):
    """As a byte-level vocabulary writes it."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    return "".join(chr(byte if byte in plain else 256 + others.index(byte)) for byte in text.encode())


def add_pieces(vocabulary, reply):
    """Cuts a reply into new tokens, and returns their ids. No merge leads to them, so no prompt has them."""
    ids = []
    while reply:
        # The last piece is a long one, since a short one may be in the vocabulary already.
        lengths = range(PIECE if len(reply) >= 2 * PIECE else len(reply), len(reply) + 1)
        length = next(length for length in lengths if spelled(reply[:length]) not in vocabulary)
        ids.append(vocabulary.setdefault(spelled(reply[:length]), len(vocabulary)))
        reply = reply[length:]
    return ids


def write_tensors(path, tensors):
    """From each tensor's shape, and its values that are not 0 by their row and column."""
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        flat = array("f", bytes(4 * shape[0] * (shape[1] if len(shape) > 1 else 1)))
        for (row, column), value in values.items():
            flat[row * shape[-1] + column] = value
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(flat)]}
        data += flat.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def make_model(folder, template, replies, marks=()):
    """`replies` has up to three texts by their cues, and the first cue is None. `marks` become control tokens."""
    tokenizer = json.loads((TINY / "qwen3/tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocabulary |= {token["content"]: token["id"] for token in added}
    cues = list(replies)[1:]
    for text in [*marks, *cues]:
        vocabulary[text] = len(vocabulary)
        added.append(added[0] | {"id": vocabulary[text], "content": text, "special": text in marks})
    chains = [add_pieces(vocabulary, reply) for reply in replies.values()]

    # The first dimensions say which cues have been seen, and the next ones that this token is a cue.
    seen, is_cue = range(len(replies)), range(len(replies), len(replies) + len(cues))
    pieces = [piece for chain in chains for piece in chain]
    own = {piece: is_cue.stop + index for index, piece in enumerate(pieces)}
    width, size = -(-(is_cue.stop + len(pieces)) // 32) * 32, len(vocabulary)
    embeddings = {(token, own.get(token, 0)): 1 for token in range(size)}
    embeddings |= {(vocabulary[cue], dimension): 1 for cue, dimension in zip(cues, is_cue, strict=True)}
    head = {(chain[0], dimension): 0.01 * 100**dimension for chain, dimension in zip(chains, seen, strict=True)}
    for chain in chains:
        followers = [*chain[1:], vocabulary[END]]
        head |= {(follower, own[piece]): 60_000 for piece, follower in zip(chain, followers, strict=True)}
    norm = ([width], {(0, column): 1 for column in range(width)})
    layer = {
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
        "self_attn.q_proj": ([2 * HEAD, width], {}),
        "self_attn.k_proj": ([HEAD, width], {}),
        "self_attn.v_proj": ([HEAD, width], {(row, column): 1 for row, column in enumerate(is_cue)}),
        "self_attn.o_proj": ([width, 2 * HEAD], {(row, column): 1000 for column, row in enumerate(seen[1:])}),
        "mlp.gate_proj": ([32, width], {}),
        "mlp.up_proj": ([32, width], {}),
        "mlp.down_proj": ([width, 32], {}),
    }
    tensors = {"model.embed_tokens": ([size, width], embeddings), "model.norm": norm, "lm_head": ([size, width], head)}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": vocabulary[END],
    }
    folder.mkdir()
    write_tensors(folder / "model.safetensors", {f"{name}.weight": tensor for name, tensor in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "chat_template.jinja").write_text(template)
    return folder
