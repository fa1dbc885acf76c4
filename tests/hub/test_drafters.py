"""A model's drafter comes with it, is shared by its quants, and goes with the last. Its failure stops nothing."""

from dataclasses import replace
from urllib.parse import unquote

import pytest
from mocks import Huge, Reply, asked_range
from user import GGUF, TINY, folder, gguf, ggufs, wait_for

MIB = 1 << 20
OFFLINE = {"HF_HUB_OFFLINE": 1}
RUN = ["--raw", "-p", "a", "-n", 2, "--device", "cpu"]
MODEL = "m-Q4_K_M.gguf"
# Any model with the same vocabulary can draft, so most of these drafters are copies of the model.
DRAFTER = "MTP/mtp-m-Q4_0.gguf"


def cached(user):
    snapshots = (user.repository / "snapshots").glob("*")
    return {str(file.relative_to(snapshot)) for snapshot in snapshots for file in snapshot.rglob("*.gguf")}


def size(*paths):
    return sum(len(gguf(path)) for path in paths)


def is_drafters_weights(request):
    return unquote(request.path).endswith(DRAFTER) and asked_range(request)[1] > MIB


def test_quants_share_one_drafter_which_goes_with_the_last(hub, user):
    other = "Q8_0/m-Q8_0.gguf"
    unwanted = ["mtp-m-Q8_0.gguf", "mtp-m-BF16.gguf", "eagle3-m-Q4_0.gguf", "dspark-m-Q4_0.gguf", "mtp-n-Q4_K_M.gguf"]
    hub.publish(ggufs(MODEL, other, DRAFTER, *unwanted))
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == size(MODEL, DRAFTER)
    assert user.json("pull", "owner/tiny:Q8_0")["downloaded_bytes"] == size(other)
    assert cached(user) == {MODEL, other, DRAFTER}
    assert user.listed() == {"owner/tiny:Q4_K_M": size(MODEL), "owner/tiny:Q8_0": size(other, DRAFTER)}
    assert "has no Q4_0 model" in user.error("pull", "owner/tiny:Q4_0")

    assert user.json("rm", "owner/tiny:Q8_0")["freed_bytes"] == size(other)
    assert user.listed() == {"owner/tiny:Q4_K_M": size(MODEL, DRAFTER)}
    assert user.json("rm", "owner/tiny:Q4_K_M")["freed_bytes"] == size(MODEL, DRAFTER)
    assert not user.repository.exists()


def test_each_model_of_a_repository_has_its_own_drafter(hub, user):
    small, large = ["m-4B-Q8_0.gguf", "dflash-m-4B-Q8_0.gguf"], ["m-9B-Q8_0.gguf", "dflash-m-9B-Q8_0.gguf"]
    hub.publish(ggufs(*small, *large, "mtp-Q8_0.gguf"))
    user.pull("4B-Q8_0"), user.pull("9B-Q8_0")
    assert user.listed() == {"owner/tiny:4B-Q8_0": size(*small), "owner/tiny:9B-Q8_0": size(*large)}
    user.run("rm", "owner/tiny:4B-Q8_0")
    assert cached(user) == set(large)


def test_a_file_with_a_mark_inside_its_name_is_a_drafter_only_if_it_is_small(hub, user):
    large = 8 * len(GGUF)
    files = {MODEL: gguf("m", large), "m-MTP-Q4_K_M.gguf": gguf("whole", large), "m-DFlash-Q8_0.gguf": gguf("small")}
    hub.publish(files)
    user.pull()
    assert user.listed() == {"owner/tiny:Q4_K_M": large + size("small")}
    user.pull("MTP-Q4_K_M")
    user.run("rm", "owner/tiny:Q4_K_M")
    assert user.listed() == {"owner/tiny:MTP-Q4_K_M": large + size("small")}


@pytest.mark.parametrize("flags", [["--draft", "off"], ["--draft", "ngram"]])
def test_a_model_that_came_without_its_drafter_starts_without_it_until_the_next_pull(hub, user, flags):
    hub.publish(ggufs(MODEL, DRAFTER))
    user.run("run", "owner/tiny", *RUN, *flags)
    assert cached(user) == {MODEL}
    hub.requests.clear()
    user.run("run", "owner/tiny", *RUN)
    assert "`outcore pull owner/tiny` fetches it" in user.notes and hub.requests == []
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == size(DRAFTER)
    user.run("run", "owner/tiny", *RUN, **OFFLINE)
    assert "lacks" not in user.notes


@pytest.mark.parametrize("has_links", [True, False])
def test_a_new_commit_keeps_a_drafter_that_has_not_changed(hub, user, has_links):
    user.variables["HF_HUB_DISABLE_SYMLINKS"] = int(not has_links)
    hub.publish(ggufs(MODEL, DRAFTER))
    user.pull()
    hub.publish(ggufs(DRAFTER) | {MODEL: gguf("newer")})
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == size("newer")
    assert (user.pull(**OFFLINE).parent / DRAFTER).read_bytes() == gguf(DRAFTER)
    assert user.json("rm", "owner/tiny:Q4_K_M")["freed_bytes"] == size(MODEL, DRAFTER, "newer")


def test_a_quant_with_a_block_of_its_own_neither_fetches_a_drafter_nor_keeps_it(hub, user):
    whole = (TINY / "qwen35.gguf").read_bytes()
    hub.publish(ggufs(MODEL, DRAFTER) | {"m-Q8_0.gguf": whole})
    user.run("run", "owner/tiny:Q8_0", *RUN)
    assert user.json("pull", "owner/tiny:Q8_0")["downloaded_bytes"] == 0
    user.run("run", "owner/tiny:Q8_0", *RUN)
    assert "lacks" not in user.notes and DRAFTER not in {path for path, _, _ in hub.storage.asked()}
    user.pull()
    assert user.json("rm", "owner/tiny:Q4_K_M")["freed_bytes"] == size(MODEL, DRAFTER)


@pytest.mark.parametrize("ending", ["run", "rm"])
def test_a_download_that_is_killed_in_the_drafter_is_the_models_to_resume_or_remove(hub, user, ending):
    drafter = gguf("long", 3 * MIB)
    hub.publish(ggufs(MODEL) | {DRAFTER: drafter})
    hub.storage.fail(99, lambda reply: replace(reply, cut=MIB, stalls=True), is_drafters_weights)
    with user.start("pull", "owner/tiny") as process:
        try:
            wait_for(lambda: user.json("list")["bytes"] == MIB)
        finally:
            process.kill()
    assert user.listed() == {"owner/tiny:Q4_K_M": None}
    if ending == "rm":
        assert user.json("rm", "owner/tiny:Q4_K_M")["freed_bytes"] == MIB and not user.repository.exists()
        return
    hub.storage.fail(0, None)
    hub.storage.asked()
    user.run("run", "owner/tiny", *RUN)
    assert [start for path, start, end in hub.storage.asked() if path == DRAFTER and end > MIB] == [MIB]
    assert (user.pull(**OFFLINE).parent / DRAFTER).read_bytes() == drafter


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda reply: Reply(503, {"Retry-After": 0}), "503"),
        (lambda reply: replace(reply, body=bytes(len(reply.body))), "arrived damaged"),
    ],
    ids=["503", "damaged"],
)
def test_a_model_runs_although_its_drafter_does_not_arrive(hub, user, fault, cause):
    hub.publish(ggufs(MODEL) | {DRAFTER: gguf("long", 3 * MIB)})
    hub.storage.fail(99, fault, is_drafters_weights)
    user.run("run", "owner/tiny", *RUN)
    assert "comes without its drafter" in user.notes and cause in user.notes
    assert user.listed() == {"owner/tiny:Q4_K_M": size(MODEL)}
    hub.storage.fail(0, None)
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == 3 * MIB


def test_a_drafter_that_the_disk_has_no_room_for_is_left_out(hub, user):
    hub.publish(ggufs(MODEL) | {DRAFTER: Huge(GGUF, 1 << 43)})
    user.pull()
    assert "comes without its drafter: the disk has no room" in user.notes and cached(user) == {MODEL}


def test_a_drafter_that_would_be_refused_gives_way_to_the_next(hub, user):
    files = ggufs(MODEL) | {DRAFTER: b"not a drafter".ljust(3 * MIB)}
    hub.publish(files)
    user.pull()
    assert f"comes without its drafter: {DRAFTER}" in user.notes and str(user.temporary) not in user.notes
    hub.publish(files | ggufs("eagle3-m-Q8_0.gguf"))
    user.pull()
    assert cached(user) == {MODEL, "eagle3-m-Q8_0.gguf"} and "without" not in user.notes
    assert not any(map(is_drafters_weights, hub.storage.requests))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("owner/tiny", "dflash-m-Q8_0.gguf"),
        ("owner/tiny:bf16", "dflash-m-BF16.gguf"),
        ("owner/tiny:dflash-m-Q4_0.gguf", "dflash-m-Q4_0.gguf"),
    ],
)
def test_a_repository_of_drafters_has_no_model_and_serves_model_draft(hub, user, name, file):
    hub.publish(ggufs("dflash-m-BF16.gguf", "dflash-m-Q4_0.gguf", "dflash-m-Q8_0.gguf"))
    assert "one of dflash-m-BF16, dflash-m-Q4_0, dflash-m-Q8_0" in user.error("run", "owner/tiny:Q8_0", *RUN)
    for variables in [{}, OFFLINE]:
        user.run("run", TINY / "qwen2.gguf", *RUN, "--model-draft", name, **variables)
        assert cached(user) == {file}


def test_an_assistant_is_fetched_with_its_model_or_by_name_and_never_runs_alone(hub, user):
    assistant = (TINY / "drafters/gemma4-assistant.gguf").read_bytes()
    other = (TINY / "drafters/mtp-qwen35moe.gguf").read_bytes()
    hub.publish({MODEL: (TINY / "gemma4.gguf").read_bytes(), "mtp-m-Q4_K_M.gguf": other, DRAFTER: assistant})
    user.error("run", f"owner/tiny:{DRAFTER}", *RUN)
    assert cached(user) == set()
    assert user.pull(DRAFTER).read_bytes() == assistant
    user.run("rm", f"owner/tiny:{DRAFTER}")
    user.run("run", "owner/tiny", *RUN)
    assert cached(user) == {MODEL, DRAFTER}


@pytest.mark.parametrize("drafter", ["dflash-gemma4", "eagle3-gpt-oss"])
def test_the_drafter_that_comes_with_a_model_drafts_for_it(hub, user, drafter):
    model = drafter.split("-", 1)[1]
    files = {f"Q8_0/{model}-Q8_0.gguf": TINY / f"{model}.gguf", f"{drafter}.gguf": TINY / f"drafters/{drafter}.gguf"}
    hub.publish({name: path.read_bytes() for name, path in files.items()})
    user.run("run", "owner/tiny", *RUN)
    assert f"note: drafting with {user.repository}/snapshots/{hub.refs['main']}/{drafter}.gguf" in user.notes


def test_a_drafters_folder_needs_no_tokenizer_and_is_checked_before_its_download(hub, user):
    files = folder(TINY / "drafters/gemma4-assistant")
    hub.publish({name: files[name] for name in ["config.json", "model.safetensors"]})
    user.error("run", TINY / "qwen2.gguf", *RUN, "--model-draft", "owner/tiny")
    assert not user.repository.exists()
    for variables in [{}, OFFLINE]:
        user.run("run", TINY / "gemma4.gguf", *RUN, "--model-draft", "owner/tiny", **variables)
