"""The commands, in folders whose names have spaces and other scripts."""

import json
import os
import shutil
import signal
import stat

import pytest
from wine import BINARY, TINY, windows_path

MODEL = TINY / "qwen3"
TEXT = "The tide comes in, and the tide goes out. Прилив. " * 8


def test_quantize_and_perplexity_give_what_they_do_on_linux(user):
    out = user.home / "小 model.gguf"
    user.run("quantize", MODEL, out.name, "--type", "q8_0")
    user.run("quantize", MODEL, out, "--type", "f16", status=1)
    assert "--force" in user.notes
    user.run("quantize", MODEL, out, "--type", "q4_0", "--force")
    assert [path.name for path in user.home.glob("*.*")] == [out.name]

    text = user.home / "текст"
    text.write_text(TEXT)
    args = ["perplexity", out, "--base", MODEL, "-f", text, "-c", 32, "--chunks", 2, "--device", "cpu"]
    found, expected = user.json(*args), user.on_linux(*args)
    assert expected["kl_divergence"] > 0
    assert [found["perplexity"], found["kl_divergence"]] == [expected["perplexity"], expected["kl_divergence"]]


def test_bench_doctor_and_the_manuals(user):
    args = ["bench", MODEL, "--device", "cpu", "--pp", 16, "--tg", 2]
    assert user.json(*args)["logits_digest"] == user.on_linux(*args)["logits_digest"]
    assert "Models run on the CPU" in user.run("doctor")
    assert "Register-ArgumentCompleter" in user.run("completions", "powershell")
    user.run("manual", "pages")
    assert (user.home / "pages/outcore-run.1").exists()


@pytest.mark.parametrize("command", ["wrap --vram 1g -- game.exe", "ps --json", "sleep 4", "wake 4", "cap 4 1g"])
def test_wrap_and_its_companions_say_that_they_are_for_linux(user, command):
    user.run(*command.split(), status=1)
    assert "only for Linux" in user.notes


def test_the_config_and_the_cache_are_in_the_users_application_data(user):
    (user.home / "Roaming/outcore").mkdir(parents=True)
    shutil.copy(TINY / "qwen3.gguf", user.home / "own.gguf")
    (user.home / "Roaming/outcore/config.toml").write_text("model = '~\\own.gguf'\r\nn-predict = 3\r\n")
    # Wine sets these three for each program that it starts itself.
    folders = {"USERPROFILE": user.home, "APPDATA": user.home / "Roaming", "LOCALAPPDATA": user.home / "Local"}
    script = [f'set "{name}=%OWN_{name}%"' for name in folders]
    script.append(f'outcore run --device cpu --json --ignore-eos -p "{"one two " * 20}"')
    variables = {f"OWN_{name}": path for name, path in folders.items()}
    reply = json.loads(user.script(*script, XDG_CONFIG_HOME=None, XDG_CACHE_HOME=None, **variables))
    assert len(reply["tokens"]) == 3
    assert (user.home / "Local/outcore/cache/context-1/usage").exists()


def test_only_its_owner_reads_the_cache(user):
    """Wine keeps an access list as the folder's mode, in which the owner's entry also stands for the group."""
    folder = user.cache / "context-1"
    for _ in range(2):
        user.run("run", MODEL, "--device", "cpu", "-n", 1, "-p", TEXT)
        assert folder.stat().st_mode & stat.S_IRWXO == 0
        folder.chmod(0o755)
        # When a list is replaced, Wine adds the parent's entries even if it is told not to.
        user.cache.chmod(0o700)


def test_the_cache_keeps_its_quota_and_is_listed_and_cleared(user):
    quota = 128 << 10
    for word in ["one ", "two ", "three "]:
        user.run("run", MODEL, "--device", "cpu", "-n", 1, "--disk", quota, "--raw", "-p", word * 100)
    listed = user.json("cache", "list")
    assert quota / 2 < listed["bytes"] <= quota
    assert [entry["model"] for entry in listed["entries"]] == [windows_path(MODEL)]
    assert user.json("cache", "clear")["freed_bytes"] == listed["bytes"]
    assert sorted(os.listdir(user.cache / "context-1")) == ["CACHEDIR.TAG", "usage"]


def test_ctrl_c_stops_an_answer(user):
    """Wine makes SIGINT a Ctrl-C."""
    args = ["run", MODEL, "--device", "cpu", "--raw", "-p", "one", "--ignore-eos", "-c", 100_000, "--seed", 1]
    with user.start(*args) as process:
        try:
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            _, notes = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, notes.splitlines()[-1]) == (130, "interrupted")


def test_a_shells_pipeline_is_waited_for_and_another_programs_silent_pipe_is_not(user, launcher):
    def ids(program, delay):
        return json.loads(user.run(delay, "two", BINARY, "tokenize", MODEL, "-f", question, program=program))

    question = user.home / "question"
    question.write_text("one ")
    alone = json.loads(user.script('outcore tokenize "%MODEL%" -f question <question', MODEL=MODEL))
    assert ids(launcher, -1) == alone
    assert "no piped input came" in user.notes and "<NUL" in user.notes

    both = json.loads(user.run("tokenize", MODEL, "-p", "one two"))
    assert ids(launcher, 0) == both != alone
    assert ids(shutil.copy(launcher, user.home / "pwsh.exe"), 3000) == both
