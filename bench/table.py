#!/usr/bin/env python3
"""Turn the lines of scoreboard.py, on standard input, into the table of docs/benchmarks.md."""

import json
import math
import sys
import tomllib
from pathlib import Path
from typing import Any

from synth_shapes import SHAPES, tensors

# Operations a second that the matrix units of an H100 or H200 are rated for, without sparsity.
INT8_RATE, F16_RATE = 1979e12, 989e12
COLUMNS = ["Workload", "`--vram`, GiB", "Decode", "Of its limit", "llama.cpp", "Prefill", "Of its limit", "llama.cpp"]


def prefill_limit(work: dict[str, Any]) -> float:
    """The rate if only the layers' matrices and attention took time."""
    shape, steps = SHAPES[work["model"]], work["steps"]
    history, seconds = steps.get("depth", 0) + steps["pp"] / 2, 0.0
    for name, sides, kind in tensors(shape):
        if name.startswith("blk.") and len(sides) > 1:
            used = shape.experts_used if len(sides) == 3 else 1
            seconds += 2 * math.prod(sides[:2]) * used / (F16_RATE if kind.startswith("F") else INT8_RATE)
        if name.endswith("attn_output.weight"):
            seconds += 4 * history * shape.heads * shape.head_dim / F16_RATE
    return 1 / seconds


def rate(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.01 else f"{part:.1%}"


def main() -> None:
    workloads = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for row in map(json.loads, sys.stdin):
        if row["faults"]:
            sys.exit(f"{row['workload']}: {', '.join(row['faults'])}")
        work, ours, peer = workloads[row["workload"]], row["outcore"], row.get("peer", {})
        cells = [f"`{row['workload']}`", str(work["vram_gib"])]
        for key, limit in [("decode_tok_s", ours["limit_tok_s"]), ("prefill_tok_s", prefill_limit(work))]:
            cells += [rate(ours[key]), share(ours[key] / limit), rate(peer.get(key))]
        print(f"| {' | '.join(cells)} |".replace("|  |", "| |"))


if __name__ == "__main__":
    main()
