"""Runs the build for Windows under Wine, and the one for Linux to compare it with."""

import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WINE = [ROOT / "tools/cross/windows", "wine"]
BUILT = ROOT / "target/x86_64-pc-windows-gnu/debug"
BINARY = BUILT / "outcore.exe"
LINUX_BINARY = ROOT / "target/release/outcore"
TINY = ROOT / "target/test-data/tiny"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 180


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def linux_path(text):
    return Path(text.removeprefix("Z:").replace("\\", "/"))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def compile_c(source, out, *flags):
    strict = ["-Wall", "-Wextra", "-Werror", "-I", ROOT / "crates/capi/include"]
    subprocess.run(["x86_64-w64-mingw32-gcc", *strict, source, *flags, "-o", out], check=True)
    return out


class User:
    """Someone with folders of their own. Paths among arguments and variables are given as Windows spells them."""

    def __init__(self, home, display):
        self.home = home
        self.cache = home / "outcore"
        self.variables = {name: home for name in ["XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"]}
        self.variables |= {"HF_HUB_OFFLINE": 1, "DISPLAY": display}

    def start(self, *args, program=BINARY, stderr=subprocess.PIPE, terminal=None, **variables):
        def spelled(value):
            return windows_path(value) if isinstance(value, Path) else str(value)

        environment = {name: spelled(it) for name, it in (self.variables | variables).items() if it is not None}
        environment |= {"PATH": os.environ["PATH"], "HOME": self.home}
        command = [*WINE, *map(spelled, [program, *args])]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr, "encoding": "utf-8"}
        if terminal is not None:
            streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal, "start_new_session": True}
        return subprocess.Popen(command, env=environment, cwd=self.home, **streams)

    def run(self, *args, status=0, **options):
        """Gives stdout, and keeps stderr as `notes`."""
        # A file, since Wine's own processes would keep a pipe open.
        with open(self.home / "notes", "w+", encoding="utf-8") as notes:
            with self.start(*args, stderr=notes, **options) as process:
                try:
                    result, _ = process.communicate(timeout=PATIENCE)
                finally:
                    process.kill()
            notes.seek(0)
            self.notes = notes.read()
        assert process.returncode == status, self.notes
        return result

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options))

    def script(self, *lines, **variables):
        """Runs lines of cmd, in which `outcore` is the binary."""
        (self.home / "script.bat").write_text("".join(f"@{line}\r\n" for line in lines))
        return self.run("/c", "script.bat", program="cmd", WINEPATH=BUILT, **variables)

    def on_linux(self, *args):
        command = [LINUX_BINARY, *map(str, args), "--json"]
        environment = {"HOME": self.home / "linux"}
        return json.loads(subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL))
