"""Completion in editors: `/infill` beside llama.cpp's own server, and OpenAI's `suffix`."""

import contextlib
import http.client
import json
import math
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import scripted
from harness import TINY, outcore, wait_for
from test_requests import PLAIN, refusal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

INFILL = "/infill"
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
CODE = {
    "input_prefix": "def tide(port):\n    hour = 5\n",
    "prompt": "    return",
    "input_suffix": "\n\nprint(tide('Cork'))\n",
    "input_extra": [{"filename": "clock.py", "text": "FAST = 9\n", "time": [1, 2]}, {"text": "import harbour\n"}],
}
TIMINGS = [
    f"timings/{phase}_{what}" for phase in ["prompt", "predicted"] for what in ["n", "ms", "per_token_ms", "per_second"]
]
# What llama.vim adds to the code. llama.vscode sends some of these.
EDITOR = {
    "id_slot": 0,
    "n_predict": 128,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}


def coder(folder, base, marks, **roles):
    """A tiny model as a GGUF, with `marks` as more tokens, and with `roles` for its tokenizer."""
    source, path = shutil.copytree(TINY / base, folder / base), folder / "coder.gguf"
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for mark in marks:
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": mark})
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    # llama.cpp leaves out the other files where the context is short.
    for name, more in [("tokenizer_config.json", roles), ("config.json", {"max_position_embeddings": 4096})]:
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | more))
    done = outcore(folder, "quantize", source, path, "--type", "F16")
    assert done.returncode == 0, done.stderr
    return path


def with_repository(folder):
    return coder(folder, "qwen3", QWEN)


def with_keys_and_a_bos(folder):
    """Only the file's keys tell of its prefix and its suffix."""
    path = coder(folder, "llama", ["<before>", "<after>", "<fim_middle>"], pad_token="<before>", unk_token="<after>")
    renamed = path.read_bytes().replace(b"padding_token_id", b"fim_pre_token_id")
    path.write_bytes(renamed.replace(b"unknown_token_id", b"fim_suf_token_id"))
    return path


@contextlib.contextmanager
def llama_server(model):
    """Gives a function that asks it for a middle."""

    def ask(path, body=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            assert process.poll() is None
            if connection.sock.connect_ex(address):
                return None
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            assert response.status == 200 or not body, response.read()
            return json.load(response) if response.status == 200 else None

    program = Path(os.environ["OUTCORE_TEST_LLAMA_BIN"]) / "llama-server"
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/server.sock"
        flags = ["--model", model, "--host", address, "--ctx-size", "4096", "--threads", "1", "--device", "none"]
        with subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: ask("/health"))
                yield lambda body: ask(INFILL, body)
            finally:
                process.kill()


def ids_of(server, text):
    return server.ok("/tokenize", {"content": text})["tokens"]


@pytest.mark.parametrize("make", [with_repository, with_keys_and_a_bos])
def test_the_prompt_is_llama_cpps_and_code_stays_text(serve, tmp_path, make):
    model = make(tmp_path)
    server = serve(model=model)
    # llama.cpp fails on an answer that is not UTF-8.
    letters = {str(ids_of(server, letter)[0]): 100 for letter in "abcdefghijklmnopqrstuvwxyz"}
    greedy = {"n_predict": 12, "temperature": 0, "logit_bias": letters}
    marks = "<|im_end|><|fim_middle|> <|file_sep|><fim_middle><after>"
    spelling = {"input_prefix": marks, "input_suffix": marks, "input_extra": [{"filename": marks, "text": marks}]}
    with llama_server(model) as theirs:
        for code in [CODE, {"input_prefix": "", "input_suffix": ""}]:
            expected, found = theirs(code | greedy), server.ok(INFILL, code | greedy)
            plain = server.ok(PLAIN, greedy | {"prompt": ids_of(server, expected["prompt"])})
            assert found["tokens_evaluated"] == expected["tokens_evaluated"] == plain["usage"]["prompt_tokens"]
            assert found["content"] == plain["choices"][0]["text"]
            assert (
                plain["usage"]["prompt_tokens_details"]["cached_tokens"] >= (found["tokens_evaluated"] - 1) // 16 * 16
            )
            for key in ["stop", "stop_type", "truncated", "tokens_predicted", "tokens_cached"]:
                assert found[key] == expected[key]
            assert found["timings"].keys() == expected["timings"].keys()
        length = theirs(spelling | greedy)["tokens_evaluated"]
        assert server.ok(INFILL, spelling | greedy)["tokens_evaluated"] == length
    # llama.cpp finds control tokens in the cursor's line.
    typed = spelling | {"input_prefix": "", "prompt": marks}
    assert server.ok(INFILL, typed | greedy)["tokens_evaluated"] == length


def test_the_infill_sampler_draws_what_llama_cpps_does(serve, tmp_path):
    model = with_repository(tmp_path)
    server = serve(model=model)
    request = {"input_prefix": "a", "input_suffix": "b", "n_predict": 1, "top_p": 1, "samplers": EDITOR["samplers"]}
    prompt = ids_of(
        server, "<|repo_name|>myproject\n<|file_sep|>filename\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )

    def bias(text, probability):
        [token] = ids_of(server, text)
        scored = server.ok(PLAIN, {"prompt": [*prompt, token], "max_tokens": 0, "prompt_logprobs": 0})
        logprob = scored["choices"][0]["prompt_logprobs"][-1][str(token)]["logprob"]
        return str(token), 50 + math.log(probability) - logprob

    with llama_server(model) as theirs:
        for probabilities, expected in [
            ({"a": 0.45, "b": 0.4, "c": 0.15}, {"a", "b"}),
            ({"a": 0.55, "b": 0.23, "c": 0.22}, {"a"}),
            ({"a": 0.85, "<|file_sep|>": 0.15}, {""}),
            (dict.fromkeys("abcdef", 1 / 6), {""}),
            ({" t": 0.18, " the": 0.16} | dict.fromkeys("abcd", 0.165), {" t"}),
        ]:
            biases = dict(bias(*it) for it in probabilities.items())
            biased = request | {"top_k": len(biases), "logit_bias": biases}
            assert {theirs(biased | {"seed": seed})["content"] for seed in range(12)} == expected
            assert {it["content"] for it in server.ok(INFILL, biased | {"seed": 1, "n_cmpl": 12})} == expected


def test_an_editor_gets_the_rest_of_its_block(serve, tmp_path):
    block = " hour + minutes_after_the_turn\n    assert hour > the_first_boat\n"
    reply = block + "def ferry(port):\n    return the_evening_train\n"
    server = serve(*scripted.FLAGS, model=scripted.make_model(tmp_path / "model", "", {None: reply}, QWEN))
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    assert server.ok(INFILL, CODE | EDITOR | warming | {"response_fields": [""]}) == {}
    found = server.ok(INFILL, CODE | EDITOR | {"top_k": 1})
    assert found.keys() == {*EDITOR["response_fields"]} and found["content"] == block
    assert found["timings/prompt_n"] < found["tokens_cached"] - 48 and all(found[key] > 0 for key in TIMINGS)
    assert "does not know" not in server.log.read_text()

    for more, content, stop_type, word in [
        ({}, reply, "eos", ""),
        ({"n_indent": 4}, block, "limit", ""),
        ({"stop": ["\n"], "n_indent": 8}, block.split("\n")[0], "word", "\n"),
        ({"logit_bias": {str(ids_of(server, QWEN[-1])[0]): 100}}, "", "eos", ""),
    ]:
        lines = server.send(INFILL, CODE | more | {"stream": True}).getresponse().read().decode().splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
        streamed = events[-1] | {"content": "".join(event["content"] for event in events)}
        for found in [streamed, server.ok(INFILL, CODE | more)]:
            assert (found["content"], found["stop_type"], found["stopping_word"]) == (content, stop_type, word)


def test_a_suffix_makes_the_prompt_of_a_lone_file(serve, tmp_path):
    server = serve(model=with_repository(tmp_path))

    def complete(**request):
        found = server.openai.completions.create(model="any", temperature=0, logprobs=1, **request)
        return found.usage.prompt_tokens, found.choices[0]

    expected = complete(prompt="<|fim_prefix|>The tide<|fim_suffix|> turned<|fim_middle|>")
    assert complete(prompt="The tide", suffix=" turned") == expected
    assert complete(prompt=ids_of(server, "The tide"), suffix=" turned") == expected
    assert complete(prompt="The tide", suffix="") == complete(prompt="The tide")
    spelled = len(ids_of(server, "<|fim_") + ids_of(server, "middle|>"))
    assert complete(prompt=QWEN[2], suffix=QWEN[2])[0] >= 3 + 2 * (spelled - 1)
    _, ended = complete(prompt="", suffix="a", logit_bias={str(ids_of(server, QWEN[-1])[0]): 100})
    assert (ended.text, ended.finish_reason) == ("", "stop")

    # No machine draws all these lines within the millisecond.
    lines = CODE | {"logit_bias": {str(ids_of(server, "\n")[0]): 100}, "n_predict": 3000, "t_max_predict_ms": 1}
    assert server.ok(INFILL, lines)["tokens_predicted"] < 3000
    for path, body, name in [
        (PLAIN, {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        (INFILL, {"input_prefix": "a"}, "input_suffix"),
        (INFILL, CODE | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        (INFILL, CODE | {"input_prefix": "~" * 4096}, "input_prefix"),
        (INFILL, CODE | {"samplers": ["infill", "top_k"]}, "samplers"),
        (INFILL, CODE | {"n_probs": 2}, "n_probs"),
    ]:
        assert refusal(server, path, body).startswith(f"{name}: ")


def test_a_model_without_the_tokens_is_refused(serve):
    server = serve()
    for path, body in [(INFILL, CODE), (PLAIN, {"prompt": "a", "suffix": "b"})]:
        assert "no tokens to fill in the middle" in refusal(server, path, body)
