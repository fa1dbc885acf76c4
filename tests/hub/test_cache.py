"""outcore and huggingface_hub keep one cache, and each reads what the other wrote."""

from pathlib import Path

import pytest
from mocks import sha256
from user import TINY, folder, gguf, ggufs

FETCH = "print(hf.hf_hub_download('owner/tiny', 'Q8_0/m-Q8_0.gguf'))"


@pytest.mark.parametrize(
    "variables",
    [
        {"HF_HOME": "~/hf"},
        {"HF_HUB_CACHE": "${HOME}/$PART/models", "PART": "some", "HF_HOME": "~/hf"},
        {"HUGGINGFACE_HUB_CACHE": "~/older"},
        {"XDG_CACHE_HOME": "~/caches"},
    ],
)
def test_the_cache_is_where_huggingface_hub_has_it(hub, user, variables):
    hub.publish(ggufs("m-Q8_0.gguf"))
    cache = user.huggingface_hub("print(hf.constants.HF_HUB_CACHE)", **variables)
    assert user.pull(**variables).parents[3] == Path(cache)
    assert not (user.home / "~").exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_huggingface_hub_reads_what_outcore_wrote(hub, user, has_links):
    hub.publish(ggufs("Q8_0/m-Q8_0.gguf"))
    path = user.pull(HF_HUB_DISABLE_SYMLINKS=int(not has_links))
    assert path.is_symlink() == has_links and len(list((user.repository / "blobs").iterdir())) == has_links
    assert (user.cache / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
    scan = "scan = hf.scan_cache_dir(); print(scan.size_on_disk, scan.warnings)"
    printed = user.huggingface_hub(f"{FETCH}\n{scan}", HF_HUB_OFFLINE=1)
    assert printed == f"{path}\n{len(gguf('Q8_0/m-Q8_0.gguf'))} []"


@pytest.mark.parametrize("has_links", [True, False])
def test_outcore_reads_what_huggingface_hub_wrote(hub, user, has_links):
    hub.publish(ggufs("Q8_0/m-Q8_0.gguf", "m-UD-Q4_K_XL.gguf") | folder(TINY / "qwen3"))
    fetch = "print(hf.snapshot_download('owner/tiny'))"
    snapshot = Path(user.huggingface_hub(fetch, HF_HUB_DISABLE_SYMLINKS=int(not has_links)))
    assert (snapshot / "config.json").is_symlink() == has_links
    assert user.tokens("owner/tiny", TRANSFORMERS_OFFLINE=1) == user.tokens(TINY / "qwen3")
    assert user.pull("Q4_K_XL", HF_HUB_OFFLINE=1) == snapshot / "m-UD-Q4_K_XL.gguf"
    for name in ["owner/tiny", "owner/tiny:Q8_0"]:
        assert user.json("pull", name)["downloaded_bytes"] == 0
    size = len(gguf("Q8_0/m-Q8_0.gguf"))
    assert user.listed()["owner/tiny:Q8_0"] == user.json("rm", "owner/tiny:Q8_0")["freed_bytes"] == size
    assert list(user.listed()) == ["owner/tiny", "owner/tiny:UD-Q4_K_XL"]


@pytest.mark.parametrize("name", ["owner/tiny", "owner/tiny:Q8_0"])
def test_without_links_a_new_commit_shares_the_weights_that_have_not_changed(hub, user, name):
    user.variables["HF_HUB_DISABLE_SYMLINKS"] = 1
    size, downloaded = len(gguf("a")), []
    for tag in "aab":
        hub.publish({"m-Q8_0.gguf": gguf(tag)})
        pulled = user.json("pull", "owner/tiny:Q8_0")
        assert Path(pulled["path"]).read_bytes() == gguf(tag)
        downloaded.append(pulled["downloaded_bytes"])
    assert downloaded == [size, 0, size]
    assert user.listed()["owner/tiny:Q8_0"] == user.json("rm", name)["freed_bytes"] == 2 * size


def test_a_folder_that_lacks_a_small_file_says_so(hub, user):
    hub.publish(folder(TINY / "qwen3"))
    (user.pull() / "generation_config.json").unlink()
    user.tokens("owner/tiny")
    assert "lacks generation_config.json" in user.notes
    assert (user.pull() / "generation_config.json").exists()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_part_that_the_first_release_left_is_listed_and_resumed(hub, user, is_damaged):
    contents = gguf("m")
    hub.publish({"m-Q8_0.gguf": contents})
    part = user.repository / f"blobs/{sha256(contents)}.part"
    link = user.repository / "downloading" / hub.refs["main"] / "m-Q8_0.gguf"
    for path in [part, link]:
        path.parent.mkdir(parents=True)
    part.write_bytes(bytes(500_000) if is_damaged else contents[:500_000])
    link.symlink_to(f"../../blobs/{part.name}")
    assert user.json("list")["models"] == [
        {"name": "owner/tiny:Q8_0", "bytes": 500_000, "complete": False, "path": None}
    ]
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == len(contents) - (0 if is_damaged else 500_000)
    assert user.pull(HF_HUB_OFFLINE=1).read_bytes() == contents
