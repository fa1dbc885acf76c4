"""Coding agents read a file, edit it and finish, against a model that says set replies. tools/test-agents runs this."""

import json
import os
import socket
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import scripted
from harness import ROOT, Server

MODULES = ROOT / "target/agents/node_modules"
TEMPLATES = Path(os.environ["OUTCORE_TEST_LLAMA_SOURCE"]) / "models/templates"
TASK = "Correct the tide table."
OLD, NEW = "The tide is low at noon.", 'The tide is "high" at noon.'
DONE = "The tide table is correct now."
PATCH = f"*** Begin Patch\n*** Update File: tides.txt\n@@\n-{OLD}\n+{NEW}\n*** End Patch"


@dataclass
class Family:
    template: str
    marks: list[str]
    call: Callable[[str, dict], str]
    answer: str


def qwen_call(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"I will use {name}.\n\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def harmony_call(name, arguments):
    thought = f"<|channel|>analysis<|message|>Use {name}.<|end|><|start|>assistant"
    return f"{thought}<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


FAMILIES = {
    "qwen3-coder": Family("Qwen3-Coder.jinja", ["<tool_call>", "</tool_call>"], qwen_call, DONE),
    "gpt-oss": Family(
        "openai-gpt-oss-120b.jinja",
        [f"<|{name}|>" for name in ["start", "end", "channel", "message", "constrain", "call", "return"]],
        harmony_call,
        f"<|channel|>analysis<|message|>It worked.<|end|><|start|>assistant<|channel|>final<|message|>{DONE}",
    ),
}


@pytest.fixture
def project(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "agents may run only where there is no network"
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "tides.txt").write_text(f"Cork\n{OLD}\n")
    return folder


@pytest.fixture(params=FAMILIES)
def serve(request, tmp_path):
    """Starts a model that edits once it has seen the file's text, and finishes once it has seen `success`."""
    family, servers = FAMILIES[request.param], []

    def start(read, edit, success):
        replies = {None: family.call(*read), OLD: family.call(*edit), success: family.answer}
        template = (TEMPLATES / family.template).read_text()
        model = scripted.make_model(tmp_path / "model", template, replies, family.marks)
        servers.append(Server(tmp_path, model, *scripted.FLAGS, "--parallel", 1, "--disk", 0, key="made-up"))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def check_run(server, project, command, **variables):
    variables |= {"PATH": os.environ["PATH"], "HOME": project.parent, "PWD": project, "DO_NOT_TRACK": "1"}
    done = subprocess.run(
        command,
        cwd=project,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    logs = done.stdout + done.stderr + server.log.read_text()
    assert done.returncode == 0 and done.stdout.strip().endswith(DONE), logs
    assert (project / "tides.txt").read_text() == f"Cork\n{NEW}\n", logs
    assert "does not know" not in server.log.read_text()
    # Three requests, each of which starts with the one before.
    metrics = server.metrics()
    assert metrics["outcore_first_token_seconds_count"] == 3, logs
    assert metrics["outcore_cached_tokens_total"] > 0.6 * metrics["outcore_prompt_tokens_total"], logs


# Codex offers its custom tool apply_patch only to a model whose name it knows. Others patch through the shell.
@pytest.mark.parametrize(
    ("model", "edit"),
    [
        ("gpt-5.5", ("apply_patch", {"input": PATCH})),
        ("local", ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}\nEND"})),
    ],
    ids=["custom-tool", "shell"],
)
def test_codex(serve, project, model, edit):
    server = serve(("exec_command", {"cmd": "cat tides.txt"}), edit, "Success. Updated the following files")
    home = project.parent / "codex"
    home.mkdir()
    (home / "config.toml").write_text(
        f"""
        model = "{model}"
        model_provider = "outcore"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false

        [model_providers.outcore]
        name = "outcore"
        base_url = "{server.url}/v1"
        env_key = "SERVER_KEY"
        """
    )
    command = [MODULES / ".bin/codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    check_run(server, project, command, CODEX_HOME=home, SERVER_KEY=server.key)


def test_opencode(serve, project):
    path = str(project / "tides.txt")
    edit = {"filePath": path, "oldString": OLD, "newString": NEW}
    server = serve(("read", {"filePath": path}), ("edit", edit), "Edit applied successfully")
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key},
        "models": {"local": {}},
    }
    config = {"provider": {"outcore": provider}, "model": "outcore/local", "autoupdate": False, "share": "disabled"}
    (project / "opencode.json").write_text(json.dumps(config))
    offline = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]
    command = [MODULES / "opencode-linux-x64/bin/opencode", "run", "--title", "Tides", TASK]
    check_run(server, project, command, **{f"OPENCODE_DISABLE_{name}": "1" for name in offline})
