"""An imitated card, and programs that run on it under `outcore wrap`."""

import contextlib
import ctypes
import enum
import json
import mmap
import os
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "target/test-tools"
OUTCORE = ROOT / "target/release/outcore"
MIB = 1 << 20
BINDS = ["nothing", "vram", "both"]
RANDOM, SMALL_NUMBERS, CONSTANT = "ffffffff", "ff", "0"


class Quirk(enum.IntFlag):
    """As in mocks/meter.h."""

    CHECKS_ROWS = 1
    CHECKS_COPIES = 2
    LEAKS = 4
    COUNTS_FROM_START = 8
    USES_CURRENT_DEVICE = 16
    HOST_IS_VRAM = 32
    HOLDS_WHILE_RESERVED = 64
    NARROW_SIZES = 128


EVERY_HIP = Quirk.CHECKS_ROWS | Quirk.NARROW_SIZES
HIP_7_1 = EVERY_HIP | Quirk.COUNTS_FROM_START | Quirk.USES_CURRENT_DEVICE | Quirk.HOST_IS_VRAM
# What hipMemCreate accepts, and the quirks. Without a version the mock has none, as no release of HIP yet does.
HIP_VERSIONS = {
    "6.1": ("vram", EVERY_HIP | Quirk.CHECKS_COPIES),
    "6.4.0": ("vram", EVERY_HIP | Quirk.LEAKS),
    "6.4.3": ("vram", EVERY_HIP),
    "7.0": ("vram", EVERY_HIP | Quirk.COUNTS_FROM_START),
    "7.1": ("both", HIP_7_1),
    "7.2": ("both", HIP_7_1 | Quirk.HOLDS_WHILE_RESERVED),
    # 7.2, with HIP's later repairs of access, host memory and freeing.
    "next": ("both", EVERY_HIP | Quirk.USES_CURRENT_DEVICE),
}


class Meter(ctypes.Structure):
    """As in mocks/meter.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ["size", "used", "peak", "taken", "binds", "sabotage", "failures", "quirks", "on_second"]
    ]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


class Rig:
    def __init__(self, built, folder):
        self.built, self.folder, self.started = built, folder, []
        (folder / "meter").write_bytes(bytes(ctypes.sizeof(Meter)))
        with open(folder / "meter", "r+b") as file:
            self.card = Meter.from_buffer(mmap.mmap(file.fileno(), 0))
        self.set_card(64)
        self.environment = os.environ | {
            "CARD_METER": str(folder / "meter"),
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "OUTCORE_CACHE_DIR": str(folder / "cache"),
            "LD_LIBRARY_PATH": f"{built}:{os.environ['LD_LIBRARY_PATH']}",
            "VK_LAYER_PATH": f"{built}:{os.environ['VK_LAYER_PATH']}",
            # The validator is between wrap and the card, so it checks wrap's calls against the card's types.
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation:VK_LAYER_TEST_card",
            "VK_KHRONOS_VALIDATION_UNIQUE_HANDLES": "false",
            "VK_KHRONOS_VALIDATION_CHECK_SHADERS": "false",
        }

    def set_card(self, mib, binds="both"):
        self.card.size, self.card.binds = mib * MIB, BINDS.index(binds)

    def set_hip(self, version):
        binds, self.card.quirks = HIP_VERSIONS[version]
        self.card.binds = BINDS.index(binds)

    def run(self, *command, status=0, timeout=200):
        words = [str(word) for word in command]
        done = subprocess.run(
            words, env=self.environment, capture_output=True, check=False, text=True, errors="replace", timeout=timeout
        )
        assert "Validation" not in done.stdout, done.stdout
        assert done.returncode == status or status is None, done.stderr
        return done

    def outcore(self, *arguments, **options):
        return self.run(OUTCORE, *arguments, **options)

    def programs(self):
        return json.loads(self.outcore("ps", "--json").stdout)["programs"]

    def start(self, *command):
        words, errors = [str(word) for word in command], self.folder / f"stderr-{len(self.started)}"
        with errors.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.started.append(
                subprocess.Popen(words, env=self.environment, errors="replace", process_group=0, **pipes)
            )
        return Program(self, self.started[-1], errors)

    def wrap(self, flags, *command):
        return self.start(OUTCORE, "wrap", *flags.split(), "--", *command)

    def guest(self, api, flags):
        """`api` is a program of build.sh, and after a colon how it finds its functions."""
        name, *way = api.split(":")
        return self.start(self.built / name, *way) if flags is None else self.wrap(flags, self.built / name, *way)

    def close(self):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        # The validator writes to stdout, where the tests read all else.
        assert not any("Validation" in process.stdout.read() for process in self.started)


class Program:
    def __init__(self, rig, process, errors):
        self.rig, self.process, self.errors = rig, process, errors

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line.strip().lstrip("-").isdigit(), line + self.rest() + self.notes()
        return int(line)

    def rest(self):
        self.process.kill()
        return self.process.stdout.read()

    def ask(self, line):
        self.send(line)
        return self.receive()

    def allocate(self, mib, kind="plain", mask=RANDOM):
        return self.ask(f"alloc {kind} {int(mib * 1024)} {mask}")

    def order(self, verb, *rest, status=0):
        return self.rig.outcore(verb, self.process.pid, *rest, status=status).stderr

    def entry(self):
        return next((entry for entry in self.rig.programs() if entry["pid"] == self.process.pid), None)

    def holds(self):
        """The MiB in VRAM, in RAM, and stored."""
        entry = self.entry()
        return [entry[f"{tier}_bytes"] / MIB for tier in ["vram", "ram", "stored"]]

    def notes(self):
        return self.errors.read_text(errors="replace")

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0, self.notes()
