"""Starts the binary as a user would, and talks to it."""

import http.client
import json
import os
import subprocess
import time
from pathlib import Path

import anthropic
import openai
from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "target/release/outcore"
TINY = ROOT / "target/test-data/tiny"
# What transformers answers with the real model.
REFERENCE = json.loads((ROOT / "tests/reference/smollm2-135m.json").read_text())
CASES = {case["name"]: case for case in REFERENCE["cases"]}
HELLO = [{"role": "user", "content": "Hello"}]


def environment(folder, **more):
    """With no settings from outside, and the user's folders in `folder`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OUTCORE_")}
    own = {"XDG_CONFIG_HOME": folder, "XDG_STATE_HOME": folder, "OUTCORE_CACHE_DIR": folder / "cache"}
    return kept | {name: str(value) for name, value in (own | {"HF_HUB_OFFLINE": 1} | more).items()}


def outcore(folder, *args, **variables):
    command = [BINARY, *map(str, args)]
    variables = environment(folder, **variables)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, check=False)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Endpoint:
    def __init__(self, url, key=None):
        self.url, self.key, self.port = url, key, int(url.rsplit(":", 1)[1])

    def clients(self):
        """They check each response against their own types."""
        options = {"api_key": self.key or "none", "max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=self.url + "/v1", **options), anthropic.Anthropic(base_url=self.url, **options)

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        own = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        connection.request(method or ("GET" if body is None else "POST"), path, data, own | (headers or {}))
        return connection

    def ask(self, path, body=None, **options):
        """Returns the status and the JSON."""
        response = self.send(path, body, **options).getresponse()
        return response.status, json.load(response)

    def ok(self, path, body=None):
        status, found = self.ask(path, body)
        assert status == 200, found
        return found

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics").getresponse().read().decode())
        return {":".join([it.name, *it.labels.values()]): it.value for family in families for it in family.samples}


class Server(Endpoint):
    def __init__(self, folder, model, *flags, key=None, variables=None):
        self.log = folder / f"{time.monotonic_ns()}.log"
        command = [BINARY, "serve", model, "--port", "0", "--device", "cpu", "--threads", "2", *map(str, flags)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command + (["--api-key", key] if key else []),
                env=environment(folder, **variables or {}),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self.process.stdout
        url = self.process.stdout.readline().strip()
        assert url, self.log.read_text()
        super().__init__(url, key)
        self.openai, self.anthropic = self.clients()

    def memory(self, name):
        """A line of the kernel's account of the process, in bytes."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))

    def close(self):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log.read_text()
