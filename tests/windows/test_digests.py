"""The same bits as on Linux."""

import os

import pytest
from wine import TINY

QUESTION = ["--device", "cpu", "--temp", 0, "-n", 8, "-c", 256, "-p", "What is the capital of France?"]


def test_a_real_model_gives_the_digest_of_linux_from_ram_and_from_disk(user, real_model):
    expected = user.on_linux("run", real_model, *QUESTION, "--disk", 0)
    assert "Paris" in expected["text"]
    assert user.json("run", real_model, *QUESTION, "--disk", 0)["logits_digest"] == expected["logits_digest"]

    budget = 200 << 20
    plan = user.json("plan", real_model, "--device", "cpu", "-c", 256, "--ram", budget)
    assert plan["weights_on_disk_bytes"] > 50 << 20
    streamed = user.json("run", real_model, *QUESTION, "--disk", 0, "--ram", budget)
    assert streamed["logits_digest"] == expected["logits_digest"]
    assert budget / 2 < streamed["peak_bytes"]["ram"] <= budget


@pytest.mark.parametrize("model", sorted(path.name for path in TINY.glob("*.gguf") if "-" not in path.name))
def test_each_architecture_samples_as_on_linux(user, model):
    args = ["run", TINY / model, "--device", "cpu", "--disk", 0, "--raw", "-p", "one two", "-n", 6, "--seed", 1]
    found, expected = user.json(*args), user.on_linux(*args)
    for field in ["tokens", "top_logprobs", "logits_digest"]:
        assert found[field] == expected[field]


def test_vulkan_on_lavapipe_gives_the_digest_of_linuxs_cpu(user):
    driver = {name: value for name, value in os.environ.items() if name.startswith(("VK_", "LD_LIBRARY_PATH"))}
    args = ["run", TINY / "qwen3", "--numerics", "portable", "--raw", "-p", "one two", "-n", 3, "--temp", 0]
    # Compiling the kernels is most of the time.
    found = user.json(*args, "--device", "vulkan:0", "--vram", "64MiB", GALLIVM_PERF="nopt", **driver)
    assert "llvmpipe" in found["device"] and "Validation Error" not in user.notes
    assert found["logits_digest"] == user.on_linux(*args, "--device", "cpu")["logits_digest"]


def test_kv_that_spills_to_disk_changes_nothing_and_leaves_nothing(user):
    ids = user.home / "ids"
    ids.write_text(" ".join(str(5 + index * 7 % 200) for index in range(1500)))
    shape = [TINY / "qwen3", "--device", "cpu", "-c", 2048, "-t", 1]
    args = ["run", *shape, "--tokens", ids, "-n", 4, "--temp", 0]
    least = user.json("plan", *shape)["minimum_bytes"]["ram"]
    spilled = user.json(*args, "--ram", least)
    assert spilled["peak_bytes"]["disk"] > 0
    assert spilled["logits_digest"] == user.on_linux(*args)["logits_digest"]
    assert not [*user.cache.glob(".tmp*"), *user.cache.glob("*/spill-*")]
