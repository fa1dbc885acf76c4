"""Each allocation, submission and file operation fails in turn: a clean error or the right output, and no leak."""

import json
import os
import shutil
from itertools import count

import pytest
from faults import THOROUGH, Faults
from harness import TINY, outcore, wait_for

PLAIN = "/v1/completions"
SAME_BITS = ["--numerics", "portable", "--ubatch-size", 32, "--threads", 2]
CPU, GPU = ["--device", "cpu"], ["--device", "vulkan:0", "--gpu-features", "half-conversion"]


@pytest.fixture
def faults(tmp_path):
    faults = Faults(tmp_path)
    yield faults
    print(f"{len(faults.calls)} faults")


def least(folder, model, flags):
    """Flags that send weights and context down every tier."""
    flags = [*SAME_BITS, "--ctx-size", 400, *flags]
    vram = ["--vram", "64MiB"] if "vulkan:0" in flags else []
    smallest = json.loads(outcore(folder, "plan", TINY / model, "--json", *flags, *vram).stdout)["minimum_bytes"]
    return [*flags, "--ram", smallest["ram"], *(["--vram", smallest["vram"] + (256 << 10)] if vram else [])]


def assert_clean(done, call):
    """An error has its cause and then its way out."""
    assert done.returncode == 1 and not done.stdout, (call, done.stderr)
    assert len(done.stderr[done.stderr.index("error: ") :].splitlines()) > 1, (call, done.stderr)


@pytest.mark.parametrize(
    ("model", "device", "calls"),
    [
        ("qwen3moe.gguf", CPU, {"mmap", "pread64", "pthread_create", "rename"}),
        ("qwen35", [*CPU, "--draft", "mtp", "--draft-min", 2], {"mmap", "read"}),
        ("qwen3moe.gguf", GPU, {"vkAllocateMemory", "vkCreateComputePipelines", "vkQueueSubmit"}),
    ],
)
def test_a_run(faults, tmp_path, model, device, calls):
    request = ["run", TINY / model, "--json", "--raw", "-p", "the tide " * 12, "-n", 3, "--seed", 1, "--ignore-eos"]
    expected = json.loads(outcore(tmp_path, *request, *SAME_BITS, *CPU, "--disk", 0).stdout)["logits_digest"]
    flags = least(tmp_path, model, device) if "mtp" not in device else [*SAME_BITS, *device]

    # Each load on a software driver takes a second or two.
    if device == GPU and not THOROUGH:
        faults.shared.only_vulkan, faults.shared.frames = True, 1

    def run():
        if cold:
            shutil.rmtree(tmp_path / "cache/context-1", ignore_errors=True)
        return outcore(tmp_path, *request, *flags, **faults.variables)

    for cold in [True, False]:  # noqa: B007
        for done, call in faults.each(run):
            if done.returncode == 0 or not call:
                assert json.loads(done.stdout)["logits_digest"] == expected, call
            else:
                assert_clean(done, call)
            assert faults.shared.objects == 0, call
    assert calls <= set(faults.calls)


SERVED = [("qwen3moe.gguf", GPU), ("qwen35moe.gguf", CPU)]
if THOROUGH:
    SERVED += [("qwen35moe.gguf", GPU), ("qwen3.gguf", GPU), ("gemma4.gguf", CPU), ("qwen3.gguf", CPU)]


@pytest.mark.parametrize(("model", "device"), SERVED)
@pytest.mark.parametrize("roomy", [False, True][: 1 + THOROUGH])
def test_a_server_goes_on_through_steps_spills_and_sleeps(faults, serve, tmp_path, model, device, roomy):
    flags = least(tmp_path, model, [*device, "--parallel", 2]) + ["--ram", "2GiB"] * roomy

    def start():
        faults.shared.failed_round = faults.shared.round
        return serve(*flags, "--idle-sleep", 0.05, "--disk", "4MiB", model=model, variables=faults.variables)

    faults.shared.only_vulkan = device == GPU and not THOROUGH
    server = start()
    sound = serve(*SAME_BITS, "--disk", 0, model=model)

    def request(seed):
        prompt = [1 + (seed + index * index) % 490 for index in range(100)]
        return {"prompt": prompt, "n": 2, "seed": seed, "max_tokens": 3, "ignore_eos": True, "logprobs": 1}

    def answer_and_sleep(seed):
        nonlocal server
        found = server.ask(PLAIN, request(seed))
        wait_for(lambda: server.ok("/props")["is_sleeping"] or server.ask("/health")[0] == 503)
        # Pages that could not be copied are lost, and the server ends as it does without a device.
        if server.ask("/health")[0] == 503:
            assert faults.shared.failed_call.startswith(b"vk")
            assert server.process.wait(60) == 1 and faults.shared.objects == 0
            server = start()
        return found

    def files():
        return sum(os.path.isfile(it) for it in os.scandir(f"/proc/{server.process.pid}/fd"))

    answer_and_sleep(0)
    before = files()
    assert before > 0
    for seed in count(1):
        known = len(faults.calls)
        # A new prompt, and then one that has left memory for the cache on disk.
        for own in [seed, seed - 1]:
            expected = sound.ok(PLAIN, request(own))["choices"]
            for (status, found), call in faults.each(lambda own=own: answer_and_sleep(own)):
                if status == 200 or not call:
                    assert found.get("choices") == expected, (call, found, faults.calls)
                else:
                    assert status >= 500 and found["error"]["message"], (call, found)
        if len(faults.calls) == known:
            break
    # One may be the file for spilled pages.
    assert files() <= before + 1 and ("vkQueueSubmit" if device == GPU else "rename") in faults.calls
    server.process.terminate()
    assert server.process.wait(60) == 0 and faults.shared.objects == 0


def test_quantize_leaves_a_whole_file_or_none(faults, tmp_path):
    (folder := tmp_path / "out").mkdir()
    command = ["quantize", TINY / "qwen3", folder / "model.gguf", "--type", "q8_0"]
    assert outcore(tmp_path, *command).returncode == 0
    expected = [(folder / "model.gguf").read_bytes()]
    (folder / "model.gguf").unlink()
    for done, call in faults.each(lambda: outcore(tmp_path, *command, **faults.variables)):
        assert [it.read_bytes() for it in folder.iterdir()] == (expected if done.returncode == 0 else []), call
        if done.returncode:
            assert_clean(done, call)
        (folder / "model.gguf").unlink(missing_ok=True)
    assert done.returncode == 0 and len(faults.calls) > 8


def test_a_read_only_disk_costs_only_new_pages(faults, tmp_path):
    def run(text, **variables):
        done = outcore(tmp_path, "run", TINY / "qwen3", *CPU, "--json", "-n", 2, "--seed", 1, "-p", text, **variables)
        found = json.loads(done.stdout)
        return found["cached_tokens"], found["logits_digest"], done.stderr.count("Read-only")

    old, new = "the tide " * 40, "the harbour " * 40
    _, digest, _ = run(old)
    faults.shared.read_only = True
    cached, same, _ = run(old, **faults.variables)
    assert cached > 64 and same == digest
    cached, digest, notices = run(new, **faults.variables)
    assert notices == 1 and run(new) == (cached, digest, 0)
