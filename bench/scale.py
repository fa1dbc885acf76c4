#!/usr/bin/env python3
"""Measure what the server's own work costs for a usual job and for one ten times as large. A JSON line for each.

    scale.py --outcore PATH MODEL [PART ...]

Give a tiny model, so that its arithmetic hides nothing. Times are the server's CPU seconds, and sizes its peak MiB.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

WORDS = ["the", "tide", "harbour", "wakes", "before", "town", "one", "two", "boat"]
PAGE = 16

Figures = dict[str, float]


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        self.pid, self.url = process.pid, process.stdout.readline().strip()

    def ask(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        request = urllib.request.Request(self.url + path, json.dumps(body | {"seed": 1}).encode())
        with urllib.request.urlopen(request) as response:
            return json.load(response)["usage"]

    def seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def timed(self, work: Callable[[], object], rounds: int = 1) -> float:
        before = self.seconds()
        for _ in range(rounds):
            work()
        return round((self.seconds() - before) / rounds, 4)

    def peak(self) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


@contextmanager
def serving(cache: str, *flags: object) -> Iterator[Server]:
    command = [args.outcore, "serve", args.model, "--port", 0, "--device", "cpu", "-t", 1, "--cache-dir", cache, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as it:
        try:
            yield Server(it)
        finally:
            it.terminate()


def chat(seed: int, turns: int, tokens: int) -> dict[str, Any]:
    chance, roles = random.Random(seed), ["user", "assistant"] * turns
    messages = [{"role": role, "content": " ".join(chance.choices(WORDS, k=20))} for role in roles[:-1]]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True}


def prompt(scale: int, cache: str) -> Figures:
    """A conversation that is cached, so that all which is left is the host's."""
    flags, body = ["--parallel", 1, "--ctx-size", 10_000 * scale], chat(0, 50 * scale, 1)
    with serving(cache, *flags) as server:
        tokens = server.ask("/v1/chat/completions", body)["prompt_tokens"]
        again = server.timed(lambda: server.ask("/v1/chat/completions", body), 50)
    with serving(cache, *flags) as server:
        restored = server.timed(lambda: server.ask("/v1/chat/completions", body))
        return {"tokens": tokens, "again": again, "from_disk": restored, "peak": server.peak()}


def clients(scale: int, cache: str) -> Figures:
    count = 64 * scale
    with serving(cache, "--queue-size", count, "--ctx-size", 512) as server, ThreadPoolExecutor(count) as pool:
        bodies = [chat(seed, 2, 32) for seed in range(count)]
        seconds = server.timed(lambda: list(pool.map(lambda it: server.ask("/v1/chat/completions", it), bodies)))
        return {"clients": count, "seconds": seconds, "peak": server.peak()}


def cache(scale: int, cache: str) -> Figures:
    """Fills the cache on disk, and then goes on while old pages make room."""
    pages, chance = 10_000 * scale, random.Random(0)

    def add(server: Server, pages: int) -> None:
        for _ in range(pages // 16):
            server.ask("/v1/completions", {"prompt": chance.choices(range(400), k=16 * PAGE + 1), "max_tokens": 1})

    with serving(cache, "--ctx-size", 512) as server:
        filling = server.timed(lambda: add(server, pages))
    used = json.loads(subprocess.check_output([args.outcore, "cache", "list", "--json", "--cache-dir", cache]))["bytes"]
    with serving(cache, "--ctx-size", 512, "--disk", used) as server:
        start, full = server.seconds(), server.timed(lambda: add(server, pages // 5))
        return {"pages": pages, "filling": filling, "start": start, "a_fifth_more": full, "peak": server.peak()}


PARTS = {part.__name__: part for part in [prompt, clients, cache]}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(PARTS))
parser.add_argument("--outcore", required=True, help="the release binary")
args = parser.parse_args()
for name in args.parts or PARTS:
    for scale in [1, 10]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            print(json.dumps({"part": name} | PARTS[name](scale, folder)), flush=True)
