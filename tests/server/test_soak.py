"""Mixed clients that come, leave and pause. OUTCORE_TEST_SOAK is the seconds for each device."""

import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for

SECONDS = float(os.environ.get("OUTCORE_TEST_SOAK", "0"))
WORDS = ["the", "tide", "harbour", "wakes", "before", "town", "é", "one", "two", "boat"]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "boolean"}}}}
TOOLS = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}
DEVICES = [("qwen35moe.gguf", ["--device", "cpu"])]
if SECONDS:
    DEVICES += [("qwen3moe.gguf", ["--device", "vulkan:0", "--vram", "8MiB", "--gpu-features", "integer-dot"])]


def request(chance):
    """Conversations share their openings, so that the cache has work."""
    opening = random.Random(chance.randrange(6)).choices(WORDS, k=chance.randrange(60))
    text = " ".join(opening + chance.choices(WORDS, k=chance.randrange(1, 30)))
    messages = [{"role": "user", "content": text}]
    path, own = chance.choice(
        [
            ("completions", {"prompt": text, "n": 2}),
            ("chat/completions", {"messages": messages} | chance.choice([{}, {"response_format": SCHEMA}, TOOLS])),
            ("responses", {"input": text}),
            ("messages", {"messages": messages}),
        ]
    )
    sampling = {
        "seed": chance.randrange(99),
        "temperature": chance.choice([0, 1]),
        "max_tokens": chance.randrange(1, 24),
    }
    return f"/v1/{path}", own | sampling


def texts(value, found, choice=0):
    """Adds the text and the arguments in a response, or in an event that adds some, to each choice's."""
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "choices":
            for own in part:
                texts(own, found, own["index"])
        elif isinstance(part, dict | list):
            texts(part, found, choice)
        elif key in ["text", "content", "arguments", "delta"] and part:
            found[choice] = found.get(choice, "") + part
    return found


def streamed(response):
    found = {}
    for line in response:
        event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
        assert not event.get("error"), event
        if event.get("type", "delta").endswith("delta"):
            texts(event, found)
    return found


@pytest.mark.parametrize(("model", "device"), DEVICES)
def test_memory_stays_flat_and_each_answer_is_its_lone_one(serve, model, device):
    flags = ["--numerics", "portable", "--ctx-size", 512, "--ubatch-size", 64]
    server = serve(*flags, *device, "--idle-sleep", 0.2, "--disk", "8MiB", model=model)
    lone, turn = serve(*flags, "--parallel", 1, "--disk", 0, "--draft", "off", model=model), threading.Lock()

    def visit(seed):
        """Returns whether it has had a whole answer."""
        chance = random.Random(seed)
        (path, body), streams = request(chance), chance.random() < 0.5
        connection = server.send(path, body | {"stream": streams})
        if chance.random() < 0.25:
            time.sleep(chance.random() / 10)
            return bool(connection.close())
        response = connection.getresponse()
        assert response.status == 200
        found = streamed(response) if streams else texts(json.load(response), {})
        with turn:
            assert found == texts(lone.ok(path, body), {}), seed
        return bool(found)

    sizes, answers, end = [], 0, time.monotonic() + SECONDS
    with ThreadPoolExecutor(8) as pool:
        while len(sizes) < 6 or time.monotonic() < end:
            answers += sum(pool.map(visit, range(32 * len(sizes), 32 * len(sizes) + 32)))
            wait_for(lambda: server.ok("/props")["is_sleeping"])
            sizes.append(server.memory("RssAnon"))
    third, metrics = len(sizes) // 3, server.metrics()
    peaks = [max(sizes[part * third :][:third]) for part in range(3)]
    print(f"{answers} answers, {metrics['outcore_cancelled_total']} left, {len(sizes)} sleeps, peaks of {peaks} bytes")
    assert answers > 16 * len(sizes) and metrics["outcore_cancelled_total"] > 0
    assert peaks[2] < peaks[1] + (8 << 20) and metrics["outcore_bytes:disk"] <= 8 << 20
