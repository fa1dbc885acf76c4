#!/usr/bin/env python3
"""Time a server as its user meets it: a long prompt, short follow-ups, and answers. Prints one JSON line.

    conversation.py [--free-gib N] [--long-answers 300,23000] [--depths 131072] [--skip turns,clients]
                    MODEL.gguf.tokens -- SERVER COMMAND ...

The command gets `--port N` added. Any server that takes ids on /v1/completions will do, such as `outcore serve` and
`llama-server`. A random model's answers have no topic, so `decode_topic` draws them from three of synth_model.py's
topics, and `decode_scattered` from all. The server's context must hold the longest prompt and its answer.
"""

import argparse
import ctypes
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from synth_model import TOPICS

GIB = 1 << 30
PROMPT_TOKENS = 16384
TURN_TOKENS = (24, 100, 400, 1600)
TURNS_OF_A_SIZE = 3
ANSWER_TOKENS = 256
LONG_ANSWER_TOKENS = 801
CLIENTS = 4
PARTS = ("conversation", "turns", "scattered", "clients")
TIMEOUT_SECONDS = 300
SLOWEST_PREFILL = 100  # tokens a second, for the time that a long prompt may add
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Answer:
    """When each token arrived, in seconds after the request."""

    times: list[float]

    def first_token_seconds(self) -> float:
        return round(self.times[0], 3)

    def rate(self) -> float:
        return round((len(self.times) - 1) / (self.times[-1] - self.times[0]), 1)

    def rate_of_each_hundred(self) -> list[float]:
        return [round(100 / (end - start), 1) for start, end in pairwise(self.times[::100])]

    def longest_gap_seconds(self) -> float:
        return round(max(end - start for start, end in pairwise(self.times)), 3)


def ask(url: str, prompt: list[int], tokens: int, topics: range = range(0)) -> Answer:
    bias = {str(row * TOPICS + topic): 100 for topic in topics for row in range(8, 108)}
    sampling = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "seed": 1, "logit_bias": bias}
    body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True} | sampling
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with OPENER.open(request, timeout=TIMEOUT_SECONDS + len(prompt) / SLOWEST_PREFILL) as reply:
        times = [time.perf_counter() - start for line in reply if line.startswith(b"data: {") and b'"choices"' in line]
    if not times:
        sys.exit("the server gave no tokens: see its log")
    # A last event may hold only the reason for stopping.
    return Answer(times[:tokens])


def conversation(url: str, stream: list[int], skip: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt_s": ask(url, stream[:PROMPT_TOKENS], 1).first_token_seconds()}
    length = PROMPT_TOKENS
    for turn in () if "turns" in skip else TURN_TOKENS:
        row[f"turn_{turn}_s"] = []
        for _ in range(TURNS_OF_A_SIZE):
            length += turn
            row[f"turn_{turn}_s"].append(ask(url, stream[:length], 1).first_token_seconds())
    row["decode_topic"] = ask(url, stream[: length + 8], ANSWER_TOKENS, range(3)).rate()
    if "scattered" not in skip:
        row["decode_scattered"] = ask(url, stream[: length + 16], ANSWER_TOKENS).rate()
    return row


def at_depth(url: str, stream: list[int], depth: int, skip: list[str]) -> dict[str, Any]:
    """The conversation's answers, after one long prompt that no other request has used."""
    own = stream[len(stream) // 4 + depth :]
    answer = ask(url, own[:depth], ANSWER_TOKENS, range(3))
    row = {"prompt_s": answer.first_token_seconds(), "decode_topic": answer.rate()}
    if "scattered" not in skip:
        row["decode_scattered"] = ask(url, own[: depth + 8], ANSWER_TOKENS).rate()
    return row


def rate_of_clients(url: str, stream: list[int]) -> float:
    """Tokens a second in all, when each client has a short prompt and three topics of its own."""
    tokens = ANSWER_TOKENS // 2

    def client(index: int) -> Answer:
        return ask(url, stream[-200 * (index + 2) :][:64], tokens, range(3 * index, 3 * index + 3))

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return round(CLIENTS * tokens / (time.perf_counter() - start), 1)


def long_answer(url: str, stream: list[int], prompt_tokens: int) -> dict[str, Any]:
    """How even an answer is, after a prompt that no other request has used."""
    start = len(stream) // 2 + prompt_tokens
    answer = ask(url, stream[start : start + prompt_tokens], LONG_ANSWER_TOKENS, range(3))
    return {"rates": answer.rate_of_each_hundred(), "longest_gap_s": answer.longest_gap_seconds()}


def hold_vram(free_gib: float) -> None:
    """Make a large NVIDIA card stand in for a small one: take all of its memory but `free_gib`, until we exit."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA's error {status}")

    context, address, free, total = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if free.value <= free_gib * GIB:
        sys.exit(f"the card has only {free.value / GIB:.1f} GiB free")
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(free.value - int(free_gib * GIB)))


def is_healthy(url: str) -> bool:
    try:
        OPENER.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def running_server(command: list[str]) -> Iterator[str]:
    """Yield the address of a server that is ready. Its log goes to standard error at the end."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.perf_counter() + TIMEOUT_SECONDS
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not is_healthy(url):
                if server.poll() is not None or time.perf_counter() > deadline:
                    sys.exit(f"{command[0]} did not become ready")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()
            server.wait()
            log.seek(0)
            print(log.read(), file=sys.stderr)


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parts(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(PARTS):
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(PARTS)}")
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--free-gib", type=float, help="hold all of the card's memory but this much")
    parser.add_argument("--long-answers", type=counts, default=[], help="time a long answer after prompts this long")
    parser.add_argument("--depths", type=counts, default=[], help="time a prompt of each length, and answers after it")
    parser.add_argument("--skip", type=parts, default=[], help=f"leave out some of {', '.join(PARTS)}")
    parser.add_argument("tokens", type=Path, help="the token stream that synth_model.py wrote")
    parser.add_argument("command", nargs="+", help="the server's command")
    args = parser.parse_args()
    stream = [int(word) for word in args.tokens.read_text().split()]
    if max(args.depths, default=0) > len(stream) // 3:
        parser.error(f"this stream of tokens allows depths up to {len(stream) // 3}")
    if args.free_gib:
        hold_vram(args.free_gib)
    start = time.perf_counter()
    with running_server(args.command) as url:
        row: dict[str, Any] = {"ready_s": round(time.perf_counter() - start, 1)}
        row["first_s"] = ask(url, stream[-64:], 16).first_token_seconds()
        if "conversation" not in args.skip:
            row |= conversation(url, stream, args.skip)
        if "clients" not in args.skip:
            row["clients_tok_s"] = rate_of_clients(url, stream)
        row |= {f"answer_after_{length}": long_answer(url, stream, length) for length in args.long_answers}
        row |= {f"depth_{depth}": at_depth(url, stream, depth, args.skip) for depth in args.depths}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
