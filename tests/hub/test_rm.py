"""`rm` deletes what was named, all of that, and nothing else."""

import os

import pytest
from mocks import sha256
from user import TINY, folder, gguf, ggufs


def test_quants_are_deleted_one_by_one_and_a_shared_blob_goes_last(hub, user):
    hub.publish({"m-Q8_0.gguf": gguf("own"), "m-Q4_K_M.gguf": gguf("same"), "m-Q4_0.gguf": gguf("same")})
    assert user.json("list") == {"models": [], "bytes": 0}
    pulled = [user.json("pull", f"owner/tiny:{quant}")["downloaded_bytes"] for quant in ["Q8_0", "Q4_K_M", "Q4_0"]]
    assert pulled == [len(gguf("own")), len(gguf("same")), 0]
    assert user.run("list").split()[::3] == ["owner/tiny:Q4_0", "owner/tiny:Q4_K_M", "owner/tiny:Q8_0"]

    assert "has no owner/tiny:Q4" in user.error("rm", "owner/tiny:Q4")
    assert user.json("rm", "owner/tiny:Q4_0")["freed_bytes"] == 0
    assert user.json("rm", "owner/tiny:Q8_0")["freed_bytes"] == len(gguf("own"))
    assert user.listed() == {"owner/tiny:Q4_K_M": len(gguf("same"))}
    user.run("rm", "owner/tiny:q4_k_m")
    assert not user.repository.exists()
    assert "has no owner/tiny" in user.error("rm", "owner/tiny")


@pytest.mark.parametrize("other", ["blobs/ab.12.incomplete", "blobs/ab.downloadInProgress", "blobs/ab", "notes.txt"])
def test_the_last_quant_takes_no_other_file_with_it(hub, user, other):
    hub.publish(ggufs("m-Q8_0.gguf"))
    path = user.pull()
    (user.repository / other).write_text("another program's")
    assert user.json("rm", "owner/tiny:Q8_0")["freed_bytes"] == len(gguf("m-Q8_0.gguf"))
    assert (user.repository / other).exists() and list(path.parent.iterdir()) == []
    assert user.listed() == {}


def test_another_branchs_files_stay(hub, user):
    hub.publish({"m-Q8_0.gguf": gguf("same"), "m-Q4_0.gguf": gguf("old")}, ref="v1")
    hub.publish({"m-Q8_0.gguf": gguf("same"), "m-Q4_0.gguf": gguf("new")})
    fetch = "for q in ['Q8_0', 'Q4_0']: print(hf.hf_hub_download('owner/tiny', f'm-{q}.gguf', revision='v1'))"
    kept = user.huggingface_hub(fetch).split()
    for quant, freed in [("Q8_0", 0), ("Q4_0", len(gguf("new")))]:
        assert user.pull(quant).parent.name == hub.refs["main"]
        assert user.json("rm", f"owner/tiny:{quant}")["freed_bytes"] == freed
    assert [os.path.getsize(path) for path in kept] == [len(gguf("same")), len(gguf("old"))]
    assert user.huggingface_hub("print(hf.scan_cache_dir().warnings)") == "[]"


@pytest.mark.parametrize("name", ["owner/tiny:Q8_0", "owner/tiny"])
def test_a_file_of_the_shared_store_goes_with_its_last_user(hub, user, name):
    hub.publish(ggufs("m-Q8_0.gguf"))
    contents = gguf("m-Q8_0.gguf")
    user.pull()
    user.run("pull", "owner/old-name")
    user.huggingface_hub(
        "from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store as publish\n"
        "for repo in ['tiny', 'old-name']:\n"
        f"    blob = f'{user.cache}/models--owner--{{repo}}/blobs/{sha256(contents)}'\n"
        f"    assert publish(blob_path=blob, xet_hash='c' * 64, cache_dir='{user.cache}', expected_size={len(contents)})"
    )
    assert user.listed() == {"owner/old-name:Q8_0": len(contents), "owner/tiny:Q8_0": len(contents)}
    assert user.json("rm", "owner/old-name:Q8_0")["freed_bytes"] == 0
    assert user.pull(HF_HUB_OFFLINE=1).read_bytes() == contents
    assert user.json("rm", name)["freed_bytes"] == len(contents)
    assert not (user.cache / "blobs/cc" / ("c" * 64)).exists()


def test_cached_prompts_go_with_their_model(hub, user):
    hub.publish(ggufs("m-Q8_0.gguf", "m-Q4_0.gguf") | folder(TINY / "qwen3"))

    def cached():
        return {os.path.basename(entry["model"]) for entry in user.json("cache", "list")["entries"]}

    for model in ["owner/tiny:Q8_0", "owner/tiny:Q4_0", "owner/tiny", TINY / "llama.gguf"]:
        user.run("run", model, "--raw", "-p", "a private prompt " * 12, "-n", 1, "--device", "cpu", "--disk", "64MiB")
    before = cached()
    assert len(before) == 4
    assert user.json("rm", "owner/tiny:Q8_0")["freed_context_bytes"] > 0
    assert before - cached() in [{"m-Q8_0.gguf"}, {sha256(gguf("m-Q8_0.gguf"))}]
    assert "of its cached prompts" in user.run("rm", "owner/tiny")
    assert cached() == {"llama.gguf"}


def test_nothing_outside_the_cache_is_deleted(hub, user):
    hub.publish(ggufs("m-Q4_K_M.gguf"))
    for name in ["..", "owner/..", "../hub", "/owner/tiny", "m.gguf", "owner/tiny:.."]:
        assert "not a Hugging Face name" in user.error("rm", name, status=2)
    (outside := user.home / "mine.gguf").write_text("mine")
    for name in ["m-Q2_K.gguf", "m-Q3_K.gguf"]:
        user.pull().with_name(name).symlink_to(outside)
    assert user.json("rm", "owner/tiny:Q2_K")["freed_bytes"] == 0

    moved = (user.repository / "blobs").rename(user.home / "moved")
    (user.repository / "blobs").symlink_to(moved)
    assert "leads out of the cache" in user.error("rm", "owner/tiny:Q4_K_M")
    user.run("rm", "owner/tiny")
    assert outside.exists() and len(list(moved.iterdir())) == 1 and not user.repository.exists()
