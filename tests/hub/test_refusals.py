"""What cannot be used is refused before its weights are fetched, with the cause and the way out."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from mocks import Huge
from user import GGUF, TINY, folder, gguf, ggufs

LARGE = 8 << 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, '"mamba"'),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}}, "desc_act"),
    ],
)
def test_a_config_rules_a_model_out_before_any_of_its_weights_are_asked_for(hub, user, change, cause):
    files = folder(TINY / "qwen3")
    hub.publish(files | {"config.json": json.dumps(json.loads(files["config.json"]) | change).encode()})
    for command in [["pull", "owner/tiny"], ["run", "owner/tiny", "-p", "a"]]:
        error = user.error(*command)
        assert "owner/tiny/config.json" in error and cause in error
    assert hub.storage.requests == []
    assert not user.repository.exists() and list(user.temporary.iterdir()) == []


def with_weights(old, new):
    files = folder(TINY / "qwen3")
    return files | {"model.safetensors": files["model.safetensors"].replace(old, new, 1)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"m-Q8_0.gguf": gguf("m", LARGE).replace(b"qwen2", b"rwkv9")}, "rwkv9"),
        ({"m-Q8_0.gguf": gguf("m", LARGE).replace(b"blk.1.ffn_up.", b"blk.1.ffn_in.")}, "ffn_"),
        ({"m-Q8_0.gguf": gguf("m", LARGE).replace(b"gpt2", b"bert")}, "bert"),
        ({"m-Q8_0.gguf": GGUF[:-1000]}, "cut short"),
        ({"m-Q8_0.gguf": b"<html>" * (1 << 20)}, "not a GGUF"),
        (with_weights(b"layers.0.mlp.up_proj", b"layers.0.mlp.in_proj"), "in_proj"),
    ],
    ids=["architecture", "tensor", "tokenizer", "size", "format", "safetensors"],
)
def test_a_header_rules_a_model_out(hub, user, files, cause):
    hub.publish(files)
    error = user.error("pull", "owner/tiny")
    assert cause in error and str(user.temporary) not in error
    assert max(end for _, _, end in hub.storage.asked()) <= 64 << 10
    assert not user.repository.exists()


def test_no_model_that_loads_is_ruled_out(hub, user):
    for model in sorted(TINY.iterdir()):
        has_no_tokenizer = model.is_dir() and not any(model.glob("tokenizer*"))
        if has_no_tokenizer or "lora" in model.name or model.stem in ("deep", "deepmoe"):
            continue
        hub.publish(folder(model) if model.is_dir() else {model.name: model.read_bytes()})
        user.pull()


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_ropes_divisors_are_read_from_wherever_they_lie(hub, user, tmp_path, serves_ranges):
    """Loading checks their values. The converter writes them first, and llama-quantize among the weights."""
    quantize = Path(os.environ["OUTCORE_TEST_LLAMA_BIN"]) / "llama-quantize"
    subprocess.run([quantize, TINY / "llama.gguf", tmp_path / "out.gguf", "Q8_0", "1"], check=True, capture_output=True)
    contents = (tmp_path / "out.gguf").read_bytes()
    assert b"rope_freqs.weight" in contents
    hub.publish({"m-Q8_0.gguf": contents})
    hub.storage.serves_ranges = serves_ranges
    assert user.pull().read_bytes() == contents


def test_a_model_that_the_disk_has_no_room_for_is_refused(hub, user):
    hub.publish({"m-Q8_0.gguf": Huge(GGUF, 1 << 60)})
    error = user.error("pull", "owner/tiny")
    assert "no room" in error and str(user.cache) in error and "HF_HOME" in error
    assert hub.storage.requests == []


def test_a_model_that_the_budgets_cannot_hold_is_refused_before_its_download(hub, user):
    hub.publish({"m-Q8_0.gguf": gguf("m", LARGE)})
    (user.home / "text").write_text("a")
    for command in [["run", "-p", "a"], ["serve"], ["plan"], ["bench"], ["perplexity", "-f", "text"]]:
        error = user.error(*command, "owner/tiny", "--device", "cpu", "--ram", "8MiB")
        assert re.search(r"needs at least [\d.]+ MiB of RAM .* is 8(\.0+)? MiB", error), error
        assert not user.repository.exists() and list(user.temporary.iterdir()) == []
    user.run("run", "owner/tiny", "-p", "a", "--raw", "-n", "1", "--device", "cpu")


def test_a_gated_repository_says_what_is_lacking(hub, user):
    hub.publish(ggufs("m-Q8_0.gguf"))
    hub.is_gated, hub.accounts, hub.readers = True, {"waiting-secret", "allowed-secret"}, {"allowed-secret"}
    error = user.error("pull", "owner/tiny")
    assert "is gated" in error and f"{hub.url}/owner/tiny" in error and "set HF_TOKEN" in error

    error = user.error("pull", "owner/tiny", HF_TOKEN="waiting-secret")
    assert "is gated" in error and f"{hub.url}/owner/tiny" in error and "awaiting a review" in error
    assert "set HF_TOKEN" not in error and "secret" not in error

    path = user.pull(HF_TOKEN="allowed-secret")
    fetch = "print(hf.hf_hub_download('owner/tiny', 'm-Q8_0.gguf', force_download=True))"
    assert user.huggingface_hub(fetch, HF_TOKEN="allowed-secret") == str(path)
    assert len(list((user.repository / "blobs").iterdir())) == 1


def test_the_token_comes_from_a_variable_or_its_file_and_is_never_shown(hub, user):
    hub.publish(ggufs("m-Q8_0.gguf"))
    hub.accounts, hub.readers = {"other-secret", "own-secret"}, {"own-secret"}
    assert "set HF_TOKEN" in user.error("pull", "owner/tiny")
    for token, cause in [("old-secret", "not valid"), ("other-secret", "may read"), ("bro\nken-secret", "characters")]:
        error = user.error("pull", "owner/tiny", HF_TOKEN=token)
        assert "the token in HF_TOKEN" in error and cause in error and "secret" not in error

    user.cache.mkdir(parents=True)
    user.cache.with_name("token").write_text("\ufeffown-secret\r\n")
    assert "set HF_TOKEN" in user.error("pull", "owner/tiny", HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert user.pull().exists()
