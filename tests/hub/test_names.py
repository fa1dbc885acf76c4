"""A name means one model: online and offline, for `pull`, `list`, `rm` and the commands that open it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from user import TINY, folder, gguf, ggufs

OFFLINE = {"HF_HUB_OFFLINE": 1}
SIDECARS = [f"{kind}-Q8_0.gguf" for kind in ["draft", "eagle3-t", "mmproj", "mtp-t", "dspark", "imatrix", "t-lora"]]


def test_only_a_folders_own_files_are_fetched_and_only_once(hub, user):
    files = folder(TINY / "qwen3")
    hub.publish(files | {"model.onnx": b"other weights"})
    assert "no file or folder owner/tinny, and" in user.error("tokenize", "owner/tinny", "-p", "a")
    assert "no GGUF files" in user.error("pull", "owner/tiny:Q4_0")
    del files["expected.json"]
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == sum(map(len, files.values()))
    assert folder(user.pull(**OFFLINE)) == files
    assert user.listed() == {"owner/tiny": sum(map(len, files.values()))}

    hub.requests.clear()
    assert user.tokens("owner/tiny") == user.tokens(TINY / "qwen3")
    assert hub.requests == []
    user.run("rm", "owner/tiny")
    assert user.listed() == {}


def test_the_files_that_few_folders_have_are_fetched_too(hub, user):
    rare = dict.fromkeys(["special_tokens_map.json", "added_tokens.json", "chat_template.json"], b"{}")
    rare["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    hub.publish(folder(TINY / "qwen3") | rare)
    snapshot = user.pull()
    assert {name: (snapshot / name).read_bytes() for name in rare} == rare


def test_a_folder_with_only_a_sentencepiece_model_is_pulled(hub, user):
    hub.publish({name: contents for name, contents in folder(TINY / "internlm2").items() if name != "tokenizer.json"})
    assert user.tokens("owner/tiny") == user.tokens(TINY / "internlm2")
    assert (user.pull() / "tokenizer.model").exists()


def test_an_index_names_the_shards_unless_there_is_a_single_file(hub, user):
    files = folder(TINY / "qwen3")
    weights = files["model.safetensors"]
    names = set(json.loads(weights[8:][: int.from_bytes(weights[:8], "little")])) - {"__metadata__"}
    index = {"model.safetensors.index.json": json.dumps({"weight_map": dict.fromkeys(names, "1.safetensors")}).encode()}
    hub.publish(files | index)
    assert (user.pull() / "model.safetensors").exists()
    del files["model.safetensors"]
    hub.publish(files | index | {"1.safetensors": weights, "2.safetensors": b"unused"})
    assert [file.name for file in user.pull().glob("*.safetensors")] == ["1.safetensors"]
    assert user.pull(**OFFLINE) == user.pull()


def test_all_shards_of_a_gguf_are_fetched(hub, user, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    split = Path(os.environ["OUTCORE_TEST_LLAMA_BIN"]) / "llama-gguf-split"
    subprocess.run([split, "--split-max-tensors", "10", TINY / "qwen2.gguf", shards / "tiny-Q8_0"], check=True)
    hub.publish(folder(shards, under="Q8_0/"))
    assert "one of Q8_0" in user.error("pull", "owner/tiny:Q4_K_M")
    assert user.tokens("owner/tiny:q8_0") == user.tokens(TINY / "qwen2.gguf")
    first = user.pull(**OFFLINE)
    assert folder(first.parent) == folder(shards) and len(folder(shards)) > 1

    max(first.parent.iterdir()).unlink()
    assert user.listed() == {"owner/tiny:Q8_0": None}
    assert "lacks all or part" in user.error("pull", "owner/tiny:Q8_0", **OFFLINE)


def test_a_sidecar_is_never_the_model(hub, user):
    model = "tiny-with-a-long-name-Q8_0.gguf"
    hub.publish(ggufs(*SIDECARS, model))
    user.pull("draft-Q8_0")
    user.pull("eagle3-t-Q8_0")
    assert user.listed() == {}
    assert "lacks all or part" in user.error("tokenize", "owner/tiny:Q8_0", "-p", "a", **OFFLINE)
    assert "has no owner/tiny:Q8_0" in user.error("rm", "owner/tiny:Q8_0")

    path = user.pull("Q8_0")
    assert path.read_bytes() == gguf(model)
    assert user.pull() == user.pull("Q8_0", **OFFLINE) == path
    assert user.listed() == {"owner/tiny:Q8_0": len(gguf(model))}
    user.run("rm", "owner/tiny:Q8_0")
    assert list(folder(path.parent)) == SIDECARS[:2]


def test_a_whole_model_with_a_sidecars_word_is_listed_under_a_name_that_works(hub, user):
    hub.publish(ggufs("tiny-MTP-Q4_K_M.gguf"))
    assert "one of MTP-Q4_K_M" in user.error("pull", "owner/tiny:Q4_K_M")
    user.pull("MTP-Q4_K_M")
    assert list(user.listed()) == ["owner/tiny:MTP-Q4_K_M"]
    user.run("rm", "owner/tiny:MTP-Q4_K_M")


def test_without_the_hubs_list_a_file_that_may_be_another_model_is_named(hub, user):
    hub.publish(ggufs("tiny-tuned-Q8_0.gguf", "tiny-Q4_K_M.gguf"))
    user.pull("Q8_0"), user.pull("Q4_K_M")
    shutil.rmtree(user.repository / "listings")
    user.pull("Q8_0", **OFFLINE)
    assert "the cached tiny-tuned-Q8_0.gguf" in user.notes
    user.pull("Q4_K_M", **OFFLINE)
    assert "taken to be" not in user.notes


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_cached_variant_does_not_stand_in_for_the_plain_quant(hub, user, has_listing):
    hub.publish(ggufs("m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"))
    user.pull("UD-Q4_K_M")
    if not has_listing:
        shutil.rmtree(user.repository / "listings")
    assert "lacks all or part" in user.error("pull", "owner/tiny:Q4_K_M", **OFFLINE)
    assert "has no owner/tiny:Q4_K_M" in user.error("rm", "owner/tiny:Q4_K_M")
    assert list(user.listed()) == ["owner/tiny:UD-Q4_K_M"]

    user.tokens("owner/tiny:Q4_K_M")
    assert user.pull("Q4_K_M", **OFFLINE).read_bytes() == gguf("m-Q4_K_M.gguf")
    user.run("rm", "owner/tiny:Q4_K_M")
    assert list(user.listed()) == ["owner/tiny:UD-Q4_K_M"]


def test_no_other_cached_file_stands_in_for_one_that_the_hub_has(hub, user):
    hub.publish(ggufs("m-Q8_0.gguf", "m-tuned-Q8_0.gguf", "m-Q4_K_M.gguf"))
    user.pull("tuned-Q8_0")
    assert list(user.listed()) == ["owner/tiny:tuned-Q8_0"]
    for name in ["owner/tiny:Q8_0", "owner/tiny"]:
        assert "lacks all or part" in user.error("pull", name, **OFFLINE)
    assert "has no" in user.error("rm", "owner/tiny:Q8_0")


def test_a_variant_answers_with_a_note_where_there_is_no_plain_quant(hub, user):
    hub.publish(ggufs("m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf"))
    for variables in [{}, OFFLINE]:
        assert user.pull("Q4_K_XL", **variables).name == "m-UD-Q4_K_XL.gguf"
        assert "is taken to be owner/tiny:UD-Q4_K_XL" in user.notes
    assert "its nearest quant is UD-Q4_K_XL" in user.error("rm", "owner/tiny:Q4_K_XL")


def test_a_name_that_fits_two_models_is_refused_with_names_that_work(hub, user):
    hub.publish(ggufs("v1/m-Q8_0.gguf", "v2/m #2?%-Q8_0.gguf", "v2/m-Q8_0.gguf"))
    assert "one of v1/m-Q8_0, v2/m-Q8_0, m #2?%-Q8_0" in user.error("pull", "owner/tiny:Q8_0")
    assert user.pull("v2/m-Q8_0").read_bytes() == gguf("v2/m-Q8_0.gguf")
    assert user.pull("m #2?%-Q8_0").read_bytes() == gguf("v2/m #2?%-Q8_0.gguf")


def test_a_newer_commit_is_pulled_and_the_other_quants_stay_usable_offline(hub, user):
    files = ggufs("m-Q8_0.gguf", "m-Q4_K_M.gguf")
    hub.publish(files)
    other, old = user.pull("Q8_0"), user.pull()
    hub.publish(files | {"m-Q4_K_M.gguf": gguf("newer")})
    assert user.pull(**OFFLINE) == old
    assert user.pull() == user.pull(**OFFLINE)
    assert user.pull(**OFFLINE).read_bytes() == gguf("newer")
    assert user.pull("Q8_0", **OFFLINE) == other
    assert user.json("pull", "owner/tiny:Q8_0")["downloaded_bytes"] == 0
    assert user.json("rm", "owner/tiny:Q4_K_M")["freed_bytes"] == len(files["m-Q4_K_M.gguf"] + gguf("newer"))
