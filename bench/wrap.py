#!/usr/bin/env python3
"""Measure `outcore wrap` on an NVIDIA machine with 80 GB of VRAM and 128 of RAM, and print a JSON line for each result.

    wrap.py --outcore PATH --guests DIR --llama DIR --models DIR [PART ...]

--guests has the programs `vulkan` and `cuda` of tests/wrap/build.sh, without its mock drivers. --llama has the folders
`vulkan` and `cuda`, each with llama-simple and llama-bench. --models has dense-32b.gguf and long-8b.gguf of
synth_model.py, and weights.f16, which is real weights as bare F16. Memory is read from nvidia-smi.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from scoreboard import GIB, vram_used_gib

TORCH = [sys.executable, str(Path(__file__).with_name("wrap_torch.py"))]
APIS = ["vulkan", "cuda"]
ROUNDS = 5


def report(part: str, **figures: object) -> None:
    print(json.dumps({"part": part} | {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}))


class Program:
    """One that runs under wrap if it has `flags`."""

    def __init__(self, command: list[Any], flags: str | None = None) -> None:
        wrap = [] if flags is None else [args.outcore, "wrap", *flags.split(), "--"]
        self.errors = Path(f"/tmp/outcore-wrap-{time.monotonic_ns()}.log")
        words = [str(word) for word in wrap + command]
        with self.errors.open("w") as log:
            self.process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, errors="replace"
            )
        self.input, self.output = cast(IO[str], self.process.stdin), cast(IO[str], self.process.stdout)
        self.peak = 0.0

    def watch(self) -> "Program":
        def look() -> None:
            while self.process.poll() is None:
                self.peak = max(self.peak, vram_used_gib())
                time.sleep(0.1)

        threading.Thread(target=look, daemon=True).start()
        return self

    def ask(self, line: str) -> str:
        print(line, file=self.input, flush=True)
        return self.output.readline().strip()

    def order(self, verb: str) -> float:
        started = time.monotonic()
        subprocess.run([args.outcore, verb, str(self.process.pid)], check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started

    def holds(self) -> dict[str, float]:
        programs = json.loads(subprocess.check_output([args.outcore, "ps", "--json"]))["programs"]
        own = [program for program in programs if program["pid"] == self.process.pid]
        return {tier: round(sum(it[f"{tier}_bytes"] for it in own) / GIB, 3) for tier in ["vram", "ram", "stored"]}

    def end(self) -> str:
        self.input.close()
        rest = self.output.read()
        if self.process.wait():
            raise RuntimeError(rest[-300:] + self.errors.read_text(errors="replace")[-900:])
        return rest


def fill(api: str, gib: int, flags: str = "") -> Program:
    """On CUDA it is one allocation."""
    guest, sizes = Program([args.guests / api], flags), [gib] if api == "cuda" else [1] * gib
    answers = [guest.ask(f"alloc plain {size << 20} ffffffff") for size in sizes]
    if answers != [str(index) for index in range(len(sizes))]:
        raise RuntimeError(f"{answers[-1]} {guest.end()}")
    return guest


def large() -> None:
    for api in APIS:
        guest = fill(api, 90)
        report("90 GiB", api=api, wrong=[guest.ask("change 0"), guest.ask("check")], **guest.holds())
        guest.end()
    for apis in [APIS, APIS[::-1]]:
        guests = [fill(api, 50) for api in apis]
        report("two of 50 GiB", apis=apis, wrong=[it.ask("check") for it in guests], held=[it.holds() for it in guests])
        for guest in guests:
            guest.end()


def sleep() -> None:
    for api in APIS:
        guest = fill(api, 15)
        for _ in range(3):
            wrong, awake, to_sleep = guest.ask("check"), vram_used_gib(), guest.order("sleep")
            asleep, held = vram_used_gib(), guest.holds()
            time.sleep(0.5)
            report(
                "sleep",
                api=api,
                wrong=wrong,
                awake=awake,
                asleep=asleep,
                sleep_s=to_sleep,
                wake_s=guest.order("wake"),
                **held,
            )
        report("sleep", api=api, wrong=guest.ask("check"), end=guest.end())


def compressed() -> None:
    torch = Program([*TORCH, "weights", args.models / "weights.f16"], "")
    before, last = torch.ask(""), torch.holds()
    held = last
    torch.order("sleep")
    started = time.monotonic()
    while last != (last := torch.holds()):
        time.sleep(1)
    seconds, wake = time.monotonic() - started, torch.order("wake")
    report("compressed", awake=held, asleep=last, compress_s=seconds, wake_s=wake, same=torch.ask("") == before)
    torch.end()


def torch_results() -> None:
    for mode in ["default", "expandable", "graphs", "async"]:
        alone = Program([*TORCH, mode])
        usual = [alone.ask("") for _ in range(3)]
        alone.end()
        torch = Program([*TORCH, mode], "--vram 2g").watch()
        found = [torch.ask("")]
        held, _, asleep = torch.holds(), torch.order("sleep"), vram_used_gib()
        found.append(torch.ask(""))
        sleeper = threading.Timer(0.2, torch.order, ["sleep"])
        sleeper.start()
        found.append(torch.ask(""))
        sleeper.join()
        torch.end()
        report("torch", mode=mode, same=found == usual, digests=usual, peak=torch.peak, asleep=asleep, **held)


def llama_results() -> None:
    for api in APIS:
        command = [
            args.llama / api / "llama-simple",
            "-m",
            args.models / "dense-32b.gguf",
            "-n",
            24,
            "Once upon a time",
        ]
        usual = Program(command).end()
        llama = Program(command, "--vram 11g").watch()
        start = llama.output.read(len("Once upon a time") + 20)
        held, _ = llama.holds(), llama.order("sleep")
        report("llama.cpp", api=api, same=start + llama.end() == usual, text=usual, peak=llama.peak, **held)


def llama_bench(api: str, model: str, flags: str | None, *steps: object) -> tuple[list[float], dict[str, float]]:
    """Each test's rate in its last repetition, and what the program held at its largest."""
    llama = Program(
        [args.llama / api / "llama-bench", "-m", args.models / model, "-fa", 1, "-o", "jsonl", *steps], flags
    )
    seen = [llama.holds()]
    while llama.process.poll() is None:
        seen.append(llama.holds())
        time.sleep(0.5)
    rates = [json.loads(line)["samples_ts"][-1] for line in llama.end().splitlines()]
    return rates, max(reversed(seen), key=lambda held: held["vram"] + held["ram"])


def by_turns(name: str, measure: Callable[[str | None], list[float]]) -> None:
    runs = [[measure(flags) for flags in [None, ""]] for _ in range(ROUNDS)]
    alone, wrapped = (
        [statistics.median(rates) for rates in zip(*side, strict=True)] for side in zip(*runs, strict=True)
    )
    report("all fits", program=name, alone=alone, wrapped=wrapped)


def cost(api: str) -> None:
    def rates(model: str, flags: str | None) -> list[float]:
        return llama_bench(api, f"{model}.gguf", flags, "-p", 512, "-n", 64, "-r", 2)[0]

    for model in ["long-8b", "dense-32b"]:
        by_turns(f"{api} {model}", functools.partial(rates, model))


def vulkan_cost() -> None:
    cost("vulkan")


def cuda_cost() -> None:
    cost("cuda")


def torch_cost() -> None:
    by_turns("torch", lambda flags: json.loads(Program([*TORCH, "speed"], flags).end()))


def link() -> None:
    doctor = json.loads(subprocess.check_output([args.outcore, "doctor", "--json"]))
    rate = max(gpu["health"]["bytes_per_second"]["link"] or 0 for gpu in doctor["gpus"])
    for api in APIS:
        (decode,), held = llama_bench(api, "dense-32b.gguf", "--vram 11g", "-p", 0, "-n", 6, "-r", 3)
        report(
            "under a cap", api=api, decode=decode, link_gb_s=rate / 1e9, share=decode * held["ram"] * GIB / rate, **held
        )


ALL = [large, sleep, compressed, torch_results, llama_results, vulkan_cost, cuda_cost, torch_cost, link]
PARTS = {part.__name__: part for part in ALL}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(PARTS))
for flag in ["outcore", "guests", "llama", "models"]:
    parser.add_argument(f"--{flag}", type=Path, required=True)
args = parser.parse_args()
for name in args.parts or PARTS:
    PARTS[name]()
