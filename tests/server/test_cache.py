"""The cache on disk between real servers: its owners, its one quota, and a model's file that is touched."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from harness import TINY, outcore, wait_for

PLAIN = "/v1/completions"
TEXT = "the tide comes in when " * 12
LEAST = re.compile(r"needs at least ([\d.]+ MiB)")
SPILLS = re.compile(r"the last (\d+)[.\d]* MiB")


def cached(server, prompt=TEXT):
    usage = server.ok(PLAIN, {"prompt": prompt, "max_tokens": 1})["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_server_finds_only_what_servers_with_its_key_have_computed(serve, tmp_path):
    assert outcore(tmp_path, "run", TINY / "qwen3", "--device", "cpu", "--raw", "-n", 1, "-p", TEXT).returncode == 0
    for is_known in [False, True]:
        for key in [None, "sesame", "barley"]:
            server = serve(key=key)
            assert (cached(server) > 0) == is_known, key
            server.process.terminate()
            server.process.wait(60)
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not any(b"sesame" in path.read_bytes() for path in files)


def test_a_touched_model_goes_on_serving(serve, tmp_path):
    model = shutil.copy(TINY / "qwen3.gguf", tmp_path)
    server = serve(model=model)
    assert cached(server) == 0
    os.utime(model)
    assert cached(server) > 0 and server.ask("/health")[0] == 200


def test_a_model_that_is_cut_ends_the_server_with_503(serve, tmp_path):
    model = shutil.copy(TINY / "qwen3.gguf", tmp_path)
    server = serve(model=model)
    os.truncate(model, os.path.getsize(model) // 2)
    assert server.ask(PLAIN, {"prompt": TEXT})[0] == 503 and server.ask("/health")[0] == 503
    assert server.process.wait(30) == 1 and "qwen3.gguf" in server.log.read_text()


def spilled_bytes(server, folder):
    """Of the files in the folder that it has open and that have no name."""
    sizes = {}
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(link.readlink()).startswith(str(folder)) and (file := link.stat()).st_nlink == 0:
                sizes[file.st_ino] = file.st_size
    return sum(sizes.values())


def test_servers_that_spill_keep_one_quota_also_after_a_kill(serve, tmp_path):
    def start(*flags):
        return serve("--ctx-size", 6000, "--parallel", 1, "--ubatch-size", 64, *flags)

    def request(seed, tokens=2):
        prompt = [1 + (seed + index * index) % 490 for index in range(4000)]
        return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

    # The refusal of too little RAM names the least.
    flags = ["--device", "cpu", "--threads", 2, "--ctx-size", 6000, "--parallel", 1, "--ubatch-size", 64, "--port", 0]
    refusal = outcore(tmp_path, "serve", TINY / "qwen3", *flags, "--ram", "1MiB").stderr
    least = LEAST.findall(refusal)[-1].replace(" ", "")
    victim = start("--ram", least)
    connection = victim.send(PLAIN, request(0, tokens=2000))
    quota = (int(SPILLS.findall(victim.log.read_text())[0]) + 1) << 20
    wait_for(lambda: spilled_bytes(victim, tmp_path) > 0)
    victim.close()
    connection.close()

    servers = [start("--ram", least, "--disk", quota) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.ok, PLAIN, request(seed)) for seed, server in enumerate(servers, 1)]
        peak = 0
        while wait(answers, timeout=0.005).not_done:
            # Each counts with the lesser of two readings, since one may end as the other begins.
            readings = [[spilled_bytes(server, tmp_path) for server in servers] for _ in range(2)]
            peak = max(peak, sum(map(min, *readings)))
    assert all(answer.result()["choices"] for answer in answers) and quota / 2 < peak <= quota
    assert any("requests wait until" in server.log.read_text() for server in servers)
    wait_for(lambda: not list((tmp_path / "cache/context-1").glob("spill-*")))
