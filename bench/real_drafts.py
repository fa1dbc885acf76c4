"""Measures speculation with real weights: how often a server's drafts are right, and its rate, on code and on prose.

    real_drafts.py [--free-gib N] [--tokens N] -- COMMAND...

The command gets `--port N` added. It is `outcore serve` or `llama-server`, with a drafter or without. Answers are greedy.
"""

import argparse
import json
import re
import time
import urllib.request
from dataclasses import dataclass
from typing import Any

from conversation import OPENER, TIMEOUT_SECONDS, hold_vram, running_server

QUESTIONS = {
    "code": [
        "Write a Python class for a least-recently-used cache, with get and put.",
        "Write a C function that reverses a singly linked list, and a main that tests it.",
        "Write a JavaScript function that groups an array of objects by a key.",
    ],
    "prose": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain to a child why the sea has tides.",
        "Write a letter that asks a neighbour to water the garden in August.",
    ],
}


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


def outcore_drafts(url: str) -> list[int]:
    """The drafts that the server has checked so far, and those that were right."""
    time.sleep(0.3)  # until its metrics have the last step
    with OPENER.open(f"{url}/metrics", timeout=TIMEOUT_SECONDS) as reply:
        text = reply.read().decode()
    return [int(re.findall(rf"{name}_tokens_total (\d+)", text)[0]) for name in ("drafted", "accepted")]


def answer(url: str, question: str, tokens: int, totals: Totals) -> None:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens, "temperature": 0}
    body |= {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with OPENER.open(request, timeout=TIMEOUT_SECONDS) as reply:
        events = [(time.perf_counter(), json.loads(line[6:])) for line in reply if line.startswith(b"data: {")]
    times = [at for at, event in events if event["choices"] and event["choices"][0]["delta"].get("content")]
    last = events[-1][1]
    totals.tokens += last["usage"]["completion_tokens"] - 1
    totals.seconds += times[-1] - times[0]
    totals.drafted += last.get("timings", {}).get("draft_n", 0)
    totals.accepted += last.get("timings", {}).get("draft_n_accepted", 0)


def measure(url: str, questions: list[str], tokens: int, is_outcore: bool) -> dict[str, Any]:
    totals = Totals()
    before = outcore_drafts(url) if is_outcore else []
    for question in questions:
        answer(url, question, tokens, totals)
    if is_outcore:
        totals.drafted, totals.accepted = (now - then for now, then in zip(outcore_drafts(url), before, strict=True))
    return {
        "decode_tok_s": round(totals.tokens / totals.seconds, 2),
        "right": round(totals.accepted / totals.drafted, 3) if totals.drafted else None,
        "tokens_a_step": round(totals.tokens / (totals.tokens - totals.accepted), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--free-gib", type=float, help="hold all of the card's memory but this much")
    parser.add_argument("--tokens", type=int, default=192, help="the most tokens of an answer")
    parser.add_argument("command", nargs="+", help="the server's command")
    args = parser.parse_args()
    if args.free_gib:
        hold_vram(args.free_gib)
    with running_server(args.command) as url:
        answer(url, "Count from one to twenty.", 24, Totals())
        rows = {kind: measure(url, asked, args.tokens, "serve" in args.command) for kind, asked in QUESTIONS.items()}
    print(json.dumps(rows), flush=True)


if __name__ == "__main__":
    main()
