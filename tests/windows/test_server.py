"""A server in the background, its cache on disk, and `stop`."""

import json
import socket
import subprocess
import urllib.request
from urllib.parse import urlsplit

import pytest
from wine import BINARY, PATIENCE, TINY

QUESTION = "Answer in one sentence, and take care to be right about it. What is the capital of France?"


@pytest.fixture
def serve(user, launcher):
    """Through a launcher that reads its output to the end, which a server that inherited the pipe would never allow."""

    def start(model, *flags):
        args = ["serve", model, "--device", "cpu", "--port", 0, "-c", 4096, "--detach", *flags]
        return user.json(-1, "", BINARY, *args, program=launcher)

    yield start
    user.start("stop", "--all", stderr=subprocess.DEVNULL).communicate()


def post(server, route, **body):
    request = urllib.request.Request(server["url"] + route, json.dumps(body).encode())
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)


def chat(server):
    messages = [{"role": "user", "content": QUESTION}]
    reply = json.load(post(server, "/v1/chat/completions", messages=messages, temperature=0, max_tokens=10))
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_chat_is_cached_across_a_restart(user, serve, real_model):
    first = serve(real_model)
    answer, cached = chat(first)
    assert "Paris" in answer and cached == 0
    assert user.json("stop") == {"stopped": [first]}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(first["url"]).port))

    again, cached = chat(serve(real_model, "--port", urlsplit(first["url"]).port))
    assert again == answer and cached >= 32


def test_stop_ends_the_server_that_it_names_once_that_has_answered(user, serve):
    busy, other = serve(TINY / "qwen3"), serve(TINY / "qwen3")
    user.run("stop", status=1)
    assert "several servers" in user.notes
    user.run("serve", TINY / "qwen3", "--port", urlsplit(other["url"]).port, "--detach", status=1)
    assert "cannot listen" in user.notes

    stream = post(busy, "/v1/completions", prompt="one", max_tokens=1000, ignore_eos=True, stream=True)
    assert stream.readline()
    stopping = user.start("stop", "--port", urlsplit(busy["url"]).port, "--json")
    assert b'"finish_reason":"length"' in stream.read()
    assert json.loads(stopping.communicate()[0]) == {"stopped": [busy]}

    assert json.load(post(other, "/v1/completions", prompt="one", max_tokens=1))["choices"]
    assert user.json("stop") == {"stopped": [other]}
    assert not list((user.home / "outcore").glob("*.pid"))
