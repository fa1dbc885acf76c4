"""Runs the binary and huggingface_hub as one user would, against a stand-in for the hub."""

import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "target/release/outcore"
TINY = ROOT / "target/test-data/tiny"
GGUF = (TINY / "qwen2.gguf").read_bytes()


def gguf(tag, size=0):
    """A tiny model, whose last bytes tell it from the others and bring it to `size`."""
    tail = tag.encode() + b";"
    return GGUF + (tail * (size // len(tail) + 1))[: max(size - len(GGUF), len(tail))]


def ggufs(*paths):
    return {path: gguf(path) for path in paths}


def folder(path, under=""):
    return {under + file.name: file.read_bytes() for file in sorted(path.iterdir())}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class User:
    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.repository = self.cache / "models--owner--tiny"
        self.temporary = home / "tmp"
        self.temporary.mkdir()
        self.variables = {"HOME": home, "HF_ENDPOINT": hub.url, "TMPDIR": self.temporary}

    def environment(self, variables):
        return {name: str(value) for name, value in (self.variables | variables).items() if value is not None}

    def start(self, *args, stderr=subprocess.PIPE, **variables):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        return subprocess.Popen([BINARY, *map(str, args)], env=self.environment(variables), cwd=self.home, **streams)

    def run(self, *args, status=0, **variables):
        """Gives stdout, and keeps stderr as `notes`."""
        with self.start(*args, **variables) as process:
            try:
                result, self.notes = process.communicate(timeout=120)
            finally:
                process.kill()
        assert process.returncode == status, self.notes
        return result

    def json(self, *args, **variables):
        return json.loads(self.run(*args, "--json", **variables))

    def error(self, *args, status=1, **variables):
        """The message of a command that fails, which has a line for the way out."""
        assert self.run(*args, status=status, **variables) == ""
        error = self.notes[self.notes.index("error: ") :]
        assert len(error.splitlines()) > 1, error
        return error

    def pull(self, quant=None, **variables):
        return Path(self.json("pull", f"owner/tiny:{quant}" if quant else "owner/tiny", **variables)["path"])

    def tokens(self, model, **variables):
        return self.run("tokenize", model, "-p", "some words", **variables)

    def listed(self):
        """The bytes of each model by its name, or None for one that is not complete."""
        models = self.json("list")["models"]
        return {model["name"]: model["bytes"] if model["complete"] else None for model in models}

    def huggingface_hub(self, code, **variables):
        """What Python prints for `code`, with that package as `hf`."""
        command = [
            os.environ["OUTCORE_TEST_PYTHON"],
            "-c",
            f"import huggingface_hub as hf, huggingface_hub.constants\n{code}",
        ]
        kept = {"HF_HUB_DISABLE_XET": 1, "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX")}
        variables = self.environment(kept | variables)
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()
