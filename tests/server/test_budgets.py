"""`--ram` holds whatever is asked, requests take turns, and `/health` answers. Peaks are the kernel's own count."""

import http.client
import json
import random
import resource
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness import BINARY, HELLO, REFERENCE, TINY, Endpoint, environment, outcore, wait_for

PLAIN, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "tide", "max_tokens": -1, "ignore_eos": True}
SMALL = {"prompt": "tide", "max_tokens": 1}
LOGPROBS = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 16, "ignore_eos": True}


@pytest.fixture
def serve(serve):
    """A tiny model's steps are quickest on one thread, above all on a busy machine."""
    return lambda *flags, **options: serve("--threads", 1, *flags, **options)


def least_ram(folder):
    done = outcore(folder, "plan", TINY / "qwen3", "--device", "cpu", "--threads", 1, "--parallel", 4, "--json")
    return json.loads(done.stdout)["minimum_bytes"]["ram"]


def schema(fields, salt=""):
    kind = {"type": "string", "maxLength": 20}
    properties = {f"field_{salt}_{index}": kind for index in range(fields)}
    own = {"type": "object", "properties": properties, "required": list(properties)}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": own}}}


def heavy_requests(size):
    """One of each kind whose memory is many times its body's, with bodies of about `size` bytes."""
    chance, one = random.Random(size), {"max_tokens": 1}
    words = " ".join("".join(chance.choices("abcdefgh", k=200)) for _ in range(size // 200))
    nested = {"type": "string"}
    for _ in range(50):
        nested = {"type": "array", "items": nested}
    calls = [{"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * (size // 4)})}}]
    tools = [{"function": {"name": f"f{index}", "parameters": nested}} for index in range(min(size // 1300, 1024))]
    yield "/tokenize", {"content": "the tide, " * (size // 10), "with_pieces": True}
    yield "/tokenize", {"content": words}
    yield "/tokenize", {"content": "a" * size}
    yield "/tokenize", {"content": "a " * (size // 2)}
    yield "/tokenize", {"content": "<|im_end|>" * (size // 10)}
    yield "/detokenize", {"tokens": [300] * min(size // 5, 250_000)}
    yield "/apply-template", {"messages": [{"role": "user", "content": "<|im_end|>\x01" * (size // 16)}]}
    yield "/apply-template", {"messages": HELLO, "tools": tools}
    yield "/markdown", {"text": "*[a" * (size // 3)}
    yield "/markdown", {"text": ("|a" * 400 + "\n" + "|-" * 400 + "\n" + "b\n" * 400 + "\n") * (size // 2400)}
    yield CHAT, one | {"messages": [{"role": "user", "content": "a"}] * min(size // 32, 80_000)}
    yield CHAT, one | {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *HELLO]}
    yield CHAT, one | {"messages": HELLO, "unknown": [{"a": 0}] * min(size // 10, 120_000)}
    yield PLAIN, one | {"prompt": ["tide"] * 128, "logit_bias": {f"{1:0{n % 64 + 1}}": 1 for n in range(64)}}
    yield PLAIN, SMALL | schema(min(size // 60, 2000))
    yield "/v1/responses", one | {"input": "a", "metadata": {"a": "b" * size}, "stream": True}


def outcome(server, path, body):
    """Its status, once it has been answered whole or refused with the way out."""
    response = server.send(path, body).getresponse()
    text = response.read().decode()
    if response.status == 200:
        assert body.get("stream") or json.loads(text)
    else:
        assert response.status in {400, 413, 429} and json.loads(text)["error"]["message"], text
    return response.status


@pytest.mark.parametrize("ram", ["least", 128 << 20])
def test_the_heaviest_requests_together_stay_within_the_budget(serve, tmp_path, ram):
    budget = least_ram(tmp_path) if ram == "least" else ram
    server, done = serve("--ram", budget), threading.Event()
    mix = [request for size in [20_000, 100_000, 400_000, 1_500_000, 9_000_000] for request in heavy_requests(size)]
    mix += [(CHAT, LOGPROBS | {"stream": streams}) for streams in [False, True, False]]
    mix += [(PLAIN, SMALL | schema(400, salt)) for salt in range(32)]
    mix += [(PLAIN, {"prompt": [300] * 400, "echo": True, "n": 128, "max_tokens": 1})]
    random.Random(1).shuffle(mix)

    def watch():
        while not done.wait(0.05):
            assert server.ok("/health") == {"status": "ok"}

    with ThreadPoolExecutor(25) as pool:
        watcher = pool.submit(watch)
        try:
            statuses = list(pool.map(lambda request: outcome(server, *request), mix))
        finally:
            done.set()
        watcher.result()
    # Alone, each goes further before it is refused.
    statuses += [outcome(server, *request) for size in [60_000, 250_000] for request in heavy_requests(size)]
    peak = server.memory("VmHWM")
    print(f"{peak >> 20} MiB of {budget >> 20}:", {status: statuses.count(status) for status in set(statuses)})
    assert peak <= budget and statuses.count(200) > 10 and 413 in statuses
    wait_for(lambda: server.ok("/stats")["request_bytes"] == 0)
    assert server.ok(PLAIN, SMALL | schema(3))["choices"]


def test_many_choices_with_logprobs_and_a_long_list_of_pieces_are_answered_in_128_mib(serve):
    server = serve("--ram", "128MiB")
    request = LOGPROBS | {"seed": 1, "max_tokens": 40}
    choices = server.ok(CHAT, request)["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [40] * 128
    assert {len(token["top_logprobs"]) for choice in choices for token in choice["logprobs"]["content"]} == {20}
    assert choices[0] == server.ok(CHAT, request | {"n": 1})["choices"][0]
    text = "the tide, é " * 80_000
    tokens = server.ok("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    pieces = (it["piece"].encode() if isinstance(it["piece"], str) else bytes(it["piece"]) for it in tokens)
    assert b"".join(pieces).decode() == text and server.memory("VmHWM") <= 128 << 20


def test_a_refusal_gives_the_numbers_and_the_way_out_and_a_stream_needs_no_room_for_what_it_has_sent(serve, tmp_path):
    server = serve("--ram", least_ram(tmp_path) + (6 << 20))
    status, found = server.ask("/tokenize", {"content": "a" * 500_000})
    assert status == 413 and "MiB of RAM to be read" in found["error"]["message"]
    request = {"prompt": "tide", "n": 128, "logprobs": 20, "max_tokens": 90, "ignore_eos": True}
    status, found = server.ask(PLAIN, request)
    assert status == 400 and "larger --ram" in found["error"]["message"]
    events = server.send(PLAIN, request | {"stream": True}).getresponse().read()
    assert events.count(b'"finish_reason":"length"') == 128


def test_a_queue_of_schemas_is_charged_and_leaves_room_for_a_small_request(serve):
    server = serve("--ram", "128MiB", "--ctx-size", 20_000, "--parallel", 1, "--disk", 0)
    first = server.send(PLAIN, ENDLESS)
    wait_for(lambda: server.ok("/stats")["running"])
    queued = [server.send(PLAIN, SMALL | schema(400, salt) | {"stream": True}) for salt in range(40)]
    responses = [connection.getresponse() for connection in queued]
    assert {response.status for response in responses} == {200, 429}
    small = server.send(PLAIN, SMALL | {"stream": True}).getresponse()
    assert small.status == 200
    first.close()
    assert all(b"[DONE]" in response.read() for response in [small, *responses] if response.status == 200)
    assert server.memory("VmHWM") <= 128 << 20


def test_idle_and_half_sent_connections_neither_pass_the_budget_nor_shut_others_out(serve, tmp_path):
    budget = least_ram(tmp_path)
    server = serve("--ram", budget)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    padding = b"X-Padding: " + b"a" * 30_000 + b"\r\n"
    whole, half = b"GET /health HTTP/1.1\r\n" + padding + b"\r\n", b"GET /health HTTP/1.1\r\n" + padding
    with ExitStack() as sockets:
        for sent in [whole] * 2000 + [b""] * 1000 + [half] * 80:
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(sent)
            assert sent != whole or client.recv(1000).startswith(b"HTTP/1.1 200")
        assert server.ok("/health") and server.ok(PLAIN, SMALL)
    assert server.memory("VmHWM") <= budget


def test_answers_that_would_outgrow_their_memory_together_wait_and_all_finish(serve, tmp_path):
    server = serve("--ram", least_ram(tmp_path) + (32 << 20))
    text = {"type": "string", "minLength": 200, "maxLength": 2000}
    own = {"type": "object", "properties": {"text": text, "day": {"type": "string", "format": "date"}}}
    request = {"prompt": "tide", "max_tokens": 200, "json_schema": own | {"required": ["text", "day"]}}
    streams = [server.send(PLAIN, request | {"seed": seed, "stream": True}) for seed in range(6)]
    assert len(server.ok(PLAIN, request | {"n": 3})["choices"]) == 3
    assert all(stream.getresponse().read().endswith(b"[DONE]\n\n") for stream in streams)


def test_an_agents_screenshot_and_tools_fit_the_least_ram_and_a_long_chat_is_called_too_long(serve, tmp_path):
    server = serve("--ram", least_ram(tmp_path) + (16 << 20))
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 1_800_000}}
    call = {"type": "tool_use", "id": "a", "name": "f0", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    messages = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert server.ok("/v1/messages", {"messages": messages, "max_tokens": 1})["usage"]["output_tokens"] == 1
    parameters = schema(6)["response_format"]["json_schema"]["schema"]
    tools = [{"name": f"f{index}", "input_schema": parameters} for index in range(40)]
    forced = {"messages": HELLO, "tools": tools, "tool_choice": {"type": "tool", "name": "f7"}}
    assert server.ok("/v1/messages/count_tokens", forced)["input_tokens"] > 1000
    status, found = server.ask(CHAT, {"messages": [{"role": "user", "content": "the tide turns " * 7000}] * 10})
    assert (status, found["error"]["code"]) == (400, "context_length_exceeded")


def test_more_clients_than_may_stay_connected_lose_no_request(serve, tmp_path):
    server = serve("--ram", least_ram(tmp_path))
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(200)]
    for connection in connections * 2:
        connection.request("GET", "/health")
        assert json.load(connection.getresponse()) == {"status": "ok"}


def test_a_context_that_fills_the_budget_leaves_requests_a_share_and_is_the_plans(serve, tmp_path):
    flags = ["--ram", "480MiB", "--threads", 1, "--no-packing"]
    plan = json.loads(outcore(tmp_path, "plan", REFERENCE["model"], "--device", "cpu", "--json", *flags).stdout)
    server = serve(*flags, "--parallel", 4, model=REFERENCE["model"])
    context = server.ok("/props")["default_generation_settings"]["n_ctx"]
    assert 2048 < context == plan["ctx_size"] < 8192
    assert server.ok("/stats")["request_budget_bytes"] >= (24 << 20) + 4 * (128 << 10) + 208 * context
    assert "disk" not in server.log.read_text()


def test_clients_that_need_several_times_the_pool_finish_with_their_lone_answers(serve, tmp_path):
    flags = ["--ctx-size", 600, "--disk", 0, "--temp", 0, "--parallel", 6]
    done = outcore(
        tmp_path, "plan", TINY / "qwen3", "--device", "cpu", "--threads", 1, "--json", *flags[:4], *flags[6:]
    )
    server = serve(*flags, "--ram", json.loads(done.stdout)["minimum_bytes"]["ram"])
    assert server.metrics()["outcore_pages:all"] < 2 * 600 / 16

    def ask(client):
        body = {"prompt": [client + 1] * 50, "max_tokens": 500, "ignore_eos": True}
        reply = server.ok(PLAIN, body)
        assert reply["usage"]["completion_tokens"] == 500
        return reply["choices"][0]["text"]

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(6)))
    assert together == [ask(client) for client in range(6)]


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_request_takes_its_turn_among_anothers_choices(serve, parallel):
    server = serve("--parallel", parallel, "--draft", "off")
    many = server.send(PLAIN, ENDLESS | {"n": 128, "max_tokens": 400})
    wait_for(lambda: server.ok("/stats")["running"])
    before = server.metrics()["outcore_request_seconds_count"]
    server.ok(PLAIN, SMALL)
    assert server.ok("/stats")["waiting"] > 64
    many.close()
    # The log has a line for each choice, in the order of their ends.
    ends = [line for line in server.log.read_text().splitlines() if " and wrote " in line]
    assert next(at for at, line in enumerate(ends) if " wrote 1 in" in line) <= before + 4 * parallel


def test_a_limit_on_the_address_space_is_refused_at_load_or_holds(tmp_path):
    def start(mebibytes):
        command = ["prlimit", f"--as={mebibytes << 20}", BINARY, "serve", TINY / "qwen3", "--port", "0"]
        command += ["--device", "cpu", "--threads", "1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment(tmp_path), text=True, **pipes)

    for mebibytes in range(96, 512, 8):
        process = start(mebibytes)
        if url := process.stdout.readline().strip():
            break
        assert process.wait() == 1 and "limit on the address space" in process.stderr.read()
    try:
        server = Endpoint(url)
        assert mebibytes > 96 and server.ok(PLAIN, SMALL | schema(20))["choices"]
        for request in [*heavy_requests(250_000), (CHAT, LOGPROBS)]:
            outcome(server, *request)
    finally:
        process.kill()
        process.wait()
