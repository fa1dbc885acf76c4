"""The tests' side of faults.c."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

from harness import ROOT

# A longer search tells more call stacks apart, and fails each at its later turns too.
THOROUGH = "OUTCORE_TEST_THOROUGH" in os.environ


class Shared(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint32) for name in ["round", "frames", "turns", "read_only", "only_vulkan"]),
        *((name, ctypes.c_uint32) for name in ["failed_round", "objects"]),
        ("failed_call", ctypes.c_char * 40),
    ]


class Faults:
    def __init__(self, folder):
        library, path = folder / "faults.so", folder / "faults"
        flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libvulkan.so.1"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        path.write_bytes(bytes(2 << 20))
        with path.open("r+b") as file:
            self.shared = Shared.from_buffer(mmap.mmap(file.fileno(), 0))
        self.shared.frames, self.shared.turns = (64, 3) if THOROUGH else (3, 1)
        loader = ROOT / "target/test-tools/vulkan/libvulkan.so.1"
        self.variables = {"LD_PRELOAD": library, "FAULTS_FILE": path, "FAULTS_LOADER": loader}
        self.calls = []

    def during(self, work):
        """Returns what `work` does, and the call that failed meanwhile, if a site had yet to fail."""
        self.shared.failed_call = b""
        self.shared.round += 1
        result = work()
        self.shared.failed_round = self.shared.round
        call = self.shared.failed_call.decode()
        self.calls += [call] if call else []
        return result, call

    def each(self, work):
        """Repeats `work` until nothing fails in it."""
        while True:
            result, call = self.during(work)
            yield result, call
            if not call:
                return
