"""Load, clients that leave, sleep, failure, stopping, settings, and several machines."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import HELLO, TINY, Endpoint, outcore, wait_for

PLAIN = "/v1/completions"
# With so long a context, a tiny model takes minutes over these.
LONG = ["--ctx-size", 200_000, "--ubatch-size", 64, "--parallel", 1, "--disk", 0]
LONG_PROMPT = {"prompt": [7] * 190_000, "max_tokens": 1}
ENDLESS = {"prompt": "tide", "max_tokens": -1, "ignore_eos": True}
LAVAPIPE = ["--device", "vulkan:0", "--vram", "64MiB", "--ubatch-size", 32]


def sampled(index, tokens=8):
    prompt = [1 + (index * step) % 490 for step in range(3 + index % 40)]
    return {"prompt": prompt, "seed": index, "max_tokens": tokens, "ignore_eos": True, "logprobs": 1}


def test_64_clients_get_their_own_texts_and_640_an_answer_or_429_within_the_budget(serve, tmp_path):
    flags = ["--parallel", 64, "--ctx-size", 128, "--ubatch-size", 128, "--disk", 0]
    plan = outcore(tmp_path, "plan", TINY / "qwen3", "--device", "cpu", "--threads", 2, "--json", *flags)
    budget = json.loads(plan.stdout)["bytes"]["ram"]
    server = serve("--ram", budget, *flags)

    def at_once(count, tokens):
        connections = [server.send(PLAIN, sampled(index % 64, tokens)) for index in range(count)]
        return [(response.status, json.load(response)) for response in [it.getresponse() for it in connections]]

    together = [found["choices"] for _, found in at_once(64, 8)]
    assert server.metrics()["outcore_steps_total"] < 64 * 8 / 4
    assert together == [server.ok(PLAIN, sampled(index))["choices"] for index in range(64)]
    crowd = at_once(640, 48)
    assert {status for status, _ in crowd} == {200, 429}
    for index, (status, found) in enumerate(crowd):
        if status == 200:
            assert found["choices"][0]["logprobs"]["tokens"][:8] == together[index % 64][0]["logprobs"]["tokens"]
        else:
            assert found["error"]["type"] == "rate_limit_error"
    assert server.memory("VmHWM") <= budget


def test_a_long_prefill_has_headers_at_once_and_pings_and_health_answers(serve):
    server = serve(*LONG, "--sse-ping-interval", 0.05)
    stream = server.send(PLAIN, LONG_PROMPT | {"stream": True}).getresponse()
    assert [stream.readline() for _ in range(6)] == [b": ping\n", b"\n"] * 3
    queued = server.send("/v1/messages", {"messages": HELLO, "max_tokens": 1, "stream": True}).getresponse()
    assert [queued.readline() for _ in range(7)][::3] == [b"event: message_start\n", b"event: ping\n", b"event: ping\n"]
    assert server.ok("/health") == {"status": "ok"}
    assert wait_for(lambda: [it for it in server.ok("/stats")["running"] if 0 < it["read"] < it["prompt_tokens"]])


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_place(serve, streams):
    server = serve(*LONG, "--queue-size", 1)

    def wait_until(running, waiting):
        wait_for(lambda: (len((now := server.ok("/stats"))["running"]), now["waiting"]) == (running, waiting), 5)

    for request, progress in [(LONG_PROMPT, "read"), (ENDLESS, "written")]:
        first = server.send(PLAIN, request | {"stream": streams})
        wait_for(lambda key=progress: any(it[key] > 200 for it in server.ok("/stats")["running"]))
        for _ in range(2):
            second = server.send(PLAIN, ENDLESS | {"stream": streams})
            wait_until(1, 1)
            assert server.ask(PLAIN, ENDLESS)[0] == 429
            second.close()
            wait_until(1, 0)
        first.close()
        wait_until(0, 0)
    assert server.metrics()["outcore_cancelled_total"] == 6
    retried = server.ok(PLAIN, {"prompt": [7] * 200, "max_tokens": 1})
    assert retried["usage"]["prompt_tokens_details"]["cached_tokens"] == 192


def test_an_idle_server_gives_back_its_vram_and_wakes_with_the_same_bits(serve):
    server, request = serve(*LAVAPIPE, "--idle-sleep", 0.3, "--disk", 0), sampled(39, 3)
    awake = server.ok(PLAIN, request)
    wait_for(lambda: server.ok("/props")["is_sleeping"])
    assert server.ok("/health") and server.metrics()["outcore_bytes:vram"] == 0
    woken = server.ok(PLAIN, request)
    assert woken["choices"] == awake["choices"] and woken["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert server.metrics()["outcore_wake_seconds_count"] >= 1


def test_a_lost_device_fails_the_request_and_health_and_ends_the_server(serve):
    server = serve(*LONG, "--lose-device-after", 5)
    status, found = server.ask(PLAIN, LONG_PROMPT)
    assert status == 503 and "GPU stopped answering" in found["error"]["message"]
    assert server.ask("/health")[0] == 503
    assert server.process.wait(10) == 1 and "error: the GPU stopped answering" in server.log.read_text()


@pytest.mark.parametrize(
    ("path", "last"),
    [
        (PLAIN, b"data: "),
        ("/v1/chat/completions", b"data: "),
        ("/v1/responses", b"event: response.failed"),
        ("/v1/messages", b"event: error"),
    ],
)
def test_a_lost_device_ends_each_stream_with_its_apis_error(serve, path, last):
    request = {"prompt": "a", "input": "a", "messages": HELLO} | {"max_tokens": 99, "ignore_eos": True, "stream": True}
    if path == "/v1/responses":
        del request["prompt"]
    events = serve("--lose-device-after", 3, "--draft", "off").send(path, request).getresponse().read()
    event = events.strip().split(b"\n\n")[-1]
    assert event.startswith(last) and b"GPU stopped answering" in event


def test_a_client_that_leaves_costs_only_the_step_under_way(serve):
    server = serve(*LONG, "--ubatch-size", 4096)
    client = server.send(PLAIN, LONG_PROMPT)
    (seen,) = wait_for(lambda: [it["read"] for it in server.ok("/stats")["running"] if it["read"]], 60)
    client.close()
    wait_for(lambda: not server.ok("/stats")["running"], 60)
    wait_for(lambda: server.metrics()["outcore_steps_total"] == seen / 4096 + 1, 1)


def test_host_chooses_the_address(serve):
    server = serve("--host", "127.0.0.2")
    assert server.url.startswith("http://127.0.0.2:") and server.openai.models.list().data
    with pytest.raises(ConnectionRefusedError):
        server.ask("/health")


def test_a_stop_ends_what_outlasts_the_drain_with_an_error(serve):
    server = serve(*LONG, "--drain-timeout", 0.5)
    stream = server.send(PLAIN, LONG_PROMPT | {"stream": True}).getresponse()
    server.process.terminate()
    wait_for(lambda: server.ask("/health")[0] == 503)
    assert server.ask(PLAIN, ENDLESS)[0] == 503
    assert b"the server is stopping" in stream.read() and server.process.wait(10) == 0


@pytest.fixture
def detach(tmp_path):
    def start(*flags, **variables):
        done = outcore(tmp_path, "serve", *flags, "--detach", "--port", 0, "--device", "cpu", **variables)
        assert done.returncode == 0, done.stderr
        server = Endpoint(done.stdout.strip())
        assert f"`outcore stop --port {server.port}`" in done.stderr
        return server

    yield start
    outcore(tmp_path, "stop", "--all")


def test_stop_lets_a_detached_server_finish_and_keeps_its_cache(detach, tmp_path):
    server, other = detach(TINY / "qwen3"), detach(TINY / "llama")
    several = outcore(tmp_path, "stop")
    assert several.returncode == 1 and str(other.port) in several.stderr
    taken = outcore(tmp_path, "serve", TINY / "qwen3", "--detach", "--port", other.port)
    assert taken.returncode == 1 and "cannot listen" in taken.stderr
    assert outcore(tmp_path, "stop", "--port", other.port).returncode == 0

    request = sampled(39, 400) | {"n": 8}
    stream = server.send(PLAIN, request | {"stream": True}).getresponse()
    with ThreadPoolExecutor() as pool:
        events = pool.submit(stream.read)
        assert json.loads(outcore(tmp_path, "stop", "--json").stdout)["stopped"][0]["url"] == server.url
    assert events.result().count(b'"finish_reason":"length"') == 8
    with pytest.raises(ConnectionRefusedError):
        server.ask("/health")
    assert "no server is running" in outcore(tmp_path, "stop").stderr
    assert detach(TINY / "qwen3").ok(PLAIN, sampled(39))["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32


def test_flags_override_the_environment_and_that_a_profile_and_that_the_file(detach, tmp_path):
    (tmp_path / "outcore").mkdir()
    lines = ['alias = "file"', "top-k = 1", "ctx-size = 101", "queue-size = 1", "[profiles.small]"]
    lines += [f"model = '{TINY / 'qwen3'}'", "top-k = 2", "CTX_SIZE = 102", "queue-size = 2"]
    (tmp_path / "outcore/config.toml").write_text("\ufeff" + "\r\n".join(lines))
    props = detach("--queue-size", 4, OUTCORE_PROFILE="small", OUTCORE_CTX_SIZE=103, OUTCORE_QUEUE_SIZE=3).ok("/props")
    defaults = props["default_generation_settings"]
    assert (props["model_alias"], defaults["params"]["top_k"], defaults["n_ctx"], props["queue_size"]) == (
        "file",
        2,
        103,
        4,
    )
    assert json.loads(outcore(tmp_path, "plan", TINY / "qwen3", "--device", "cpu", "--json").stdout)["ctx_size"] == 101

    for text, cause in [
        ("vran = 1", "--vran"),
        ('vram = "lots"', "vram: "),
        ("\napi-key = sesame", "line 2"),
        ("[profiles.a]\nport = [1]", "in a, port"),
        ("[profiles.a]", 'no profile "b"'),
    ]:
        (tmp_path / "bad.toml").write_text(text)
        done = outcore(tmp_path, "list", "--config", tmp_path / "bad.toml", "--profile", "b")
        assert (
            done.returncode == 2 and "bad.toml" in done.stderr and cause in done.stderr and "sesame" not in done.stderr
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_behind_the_router_requests_go_on_when_a_worker_stops(serve, tmp_path):
    workers, router = [serve(), serve()], Endpoint(f"http://127.0.0.1:{free_port()}")
    command = [Path(sys.executable).with_name("vllm-router"), "--port", router.port, "--prometheus-port", free_port()]
    command += ["--prometheus-host", "127.0.0.1", "--worker-urls", *(worker.url for worker in workers)]
    command += ["--policy", "sticky_least_loaded", "--cb-failure-threshold", 2, "--worker-startup-check-interval", 1]
    client, _ = router.clients()

    def text(index):
        request = {"messages": HELLO, "max_tokens": 8, "seed": 5, "extra_headers": {"X-Session-ID": str(index)}}
        if index % 2:
            return client.chat.completions.create(model="qwen3", **request).choices[0].message.content
        parts = client.chat.completions.create(model="qwen3", stream=True, **request)
        return "".join(part.choices[0].delta.content or "" for part in parts)

    def is_ready():
        try:
            return router.send("/health").getresponse().status == 200
        except ConnectionError:
            return False

    with (tmp_path / "router.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    try:
        wait_for(is_ready)
        expected = workers[0].ok("/v1/chat/completions", {"messages": HELLO, "max_tokens": 8, "seed": 5})
        with ThreadPoolExecutor(4) as pool:
            before = set(pool.map(text, range(16)))
            assert all(worker.metrics()["outcore_request_seconds_count"] > 1 for worker in workers)
            assert outcore(tmp_path, "stop", "--port", workers[0].port).returncode == 0
            assert before == set(pool.map(text, range(24))) == {expected["choices"][0]["message"]["content"]}
        assert router.ask("/v1/chat/completions", {"model": "qwen3", "messages": HELLO, "temperature": 9})[0] == 400
    finally:
        process.kill()
        process.wait()
