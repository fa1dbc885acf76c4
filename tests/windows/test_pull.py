"""Downloads from the stand-in for the hub, into a cache that has no symbolic links."""

import pytest
from mocks import Hub
from user import folder, gguf
from wine import TINY, linux_path, wait_for

LARGE = gguf("large", 20 << 20)


@pytest.fixture
def hub(user):
    hub = Hub()
    user.variables |= {"HF_HUB_OFFLINE": None, "HF_ENDPOINT": hub.url}
    yield hub
    hub.close()


def test_models_are_pulled_run_listed_and_removed(user, hub):
    files = folder(TINY / "qwen3")
    hub.publish(files | {"Q4_0/tiny-Q4_0.gguf": LARGE})
    quant = linux_path(user.json("pull", "owner/tiny:Q4_0")["path"])
    assert quant.is_relative_to(user.home / "huggingface/hub") and not quant.is_symlink()
    assert quant.read_bytes() == LARGE
    hub.publish(files | {"Q4_0/tiny-Q4_0.gguf": LARGE, "README.md": b"new"})
    updated = user.json("pull", "owner/tiny:Q4_0")
    assert updated["downloaded_bytes"] == 0 and linux_path(updated["path"]) != quant
    prompt = ["--device", "cpu", "--raw", "-p", "one two", "-n", 2, "--temp", 0]
    digest = user.json("run", "owner/tiny", *prompt)["logits_digest"]
    assert digest == user.on_linux("run", TINY / "qwen3", *prompt)["logits_digest"]
    assert user.json("run", "owner/tiny:Q4_0/tiny-Q4_0.gguf", *prompt, HF_HUB_OFFLINE=1)["tokens"]

    listed = {model["name"]: model["complete"] for model in user.json("list")["models"]}
    assert listed == {"owner/tiny": True, "owner/tiny:Q4_0": True}
    assert user.json("rm", "owner/tiny:Q4_0")["freed_bytes"] == len(LARGE)
    user.run("rm", "owner/tiny")
    assert user.json("list")["models"] == []


def test_a_download_holds_its_lock_and_resumes_once_it_is_killed(user, hub):
    def stall_at_the_end(request, reply):
        if reply.headers.get("Content-Range", "").endswith(f"-{len(LARGE) - 1}/{len(LARGE)}"):
            reply.cut, reply.stalls = 0, True
        return reply

    hub.publish({"tiny-Q4_0.gguf": LARGE})
    hub.storage.fault = stall_at_the_end
    with user.start("pull", "owner/tiny:Q4_0") as first:
        try:
            wait_for(lambda: user.json("list")["bytes"] >= len(LARGE) / 2)
            user.run("rm", "owner/tiny", status=1)
            assert "is being downloaded" in user.notes
        finally:
            first.kill()
    hub.storage.fault = lambda request, reply: reply
    pulled = user.json("pull", "owner/tiny:Q4_0")
    assert 0 < pulled["downloaded_bytes"] <= len(LARGE) / 2
    assert linux_path(pulled["path"]).read_bytes() == LARGE


def test_a_file_whose_name_windows_would_misread_is_not_offered(user, hub):
    names = ["aux.Q4_0.gguf", "a:b-Q4_0.gguf", "a\\b-Q4_0.gguf", "a./b-Q4_0.gguf", "tiny-Q4_0.gguf"]
    hub.publish({name: gguf(name) for name in names})
    assert linux_path(user.json("pull", "owner/tiny:Q4_0")["path"]).name == "tiny-Q4_0.gguf"
