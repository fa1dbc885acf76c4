#!/usr/bin/env python3
"""Time outcore and llama.cpp's Vulkan build with cooperative matrices off, as on an older card. A JSON line a model.

    older_cards.py --outcore PATH --llama-bench PATH MODEL.gguf ...

Each model must fit in VRAM. llama.cpp gets the better of flash attention on and off, and of two micro-batches.
"""

import argparse
import json
import os
import subprocess

TARGET = 0.8
OLDER = "integer-dot,half-conversion,host-import"
NO_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def json_lines(*command: object) -> list[dict[str, float]]:
    output = subprocess.check_output([str(word) for word in command], env=os.environ | NO_MATRICES)
    return [json.loads(line) for line in output.splitlines()]


def compare(args: argparse.Namespace, model: str) -> dict[str, object]:
    steps = ["--pp", args.pp, "--warm", 4, "--tg", args.tg]
    (ours,) = json_lines(args.outcore, "bench", model, "--json", "--gpu-features", OLDER, *steps)
    llama = [args.llama_bench, "-m", model, "-o", "jsonl", "-r", 1, "-fa", "0,1"]
    peer = {
        "prefill": json_lines(*llama, "-p", args.pp, "-n", 0, "-ub", "512,2048"),
        "decode": json_lines(*llama, "-p", 0, "-n", args.tg, "-d", args.pp),
    }
    rates = {name: [ours[f"{name}_tok_s"], max(run["avg_ts"] for run in runs)] for name, runs in peer.items()}
    faults = [f"{name} under {TARGET} of llama.cpp's" for name, (own, its) in rates.items() if own < TARGET * its]
    return {"model": model, **rates, "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--outcore", required=True, help="the release binary")
    parser.add_argument("--llama-bench", required=True, help="from a build of llama.cpp for Vulkan")
    parser.add_argument("--pp", type=int, default=2048, help="prompt tokens")
    parser.add_argument("--tg", type=int, default=32, help="timed steps")
    args = parser.parse_args()
    for model in args.models:
        print(json.dumps(compare(args, model)), flush=True)


if __name__ == "__main__":
    main()
