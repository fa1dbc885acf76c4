"""Downloads go on through cuts, stalls and busy servers, in bounded ranges, and what arrives is checked."""

import contextlib
import json
import os
import pty
import threading
from dataclasses import replace

import pytest
from mocks import Huge, Reply, asked_range, sha256
from user import GGUF, TINY, folder, gguf, wait_for

MIB = 1 << 20
MODEL = gguf("several ranges", 18 * MIB)


@pytest.fixture(autouse=True)
def published(hub):
    hub.publish({"m-Q8_0.gguf": MODEL})


def is_weights(request):
    """The header is read first, in short ranges."""
    return asked_range(request)[1] > MIB


def weights_asked(hub):
    return sorted((start, end) for _, start, end in hub.storage.asked() if end > MIB)


def half(reply):
    return replace(reply, cut=len(reply.body) // 2)


def test_a_large_file_comes_in_bounded_ranges_several_at_once(hub, user):
    hub.storage.most_at_once = 8 * MIB
    together = threading.Barrier(3, timeout=30)

    def meet(reply):
        together.wait()
        return reply

    hub.storage.fail(3, meet, lambda request: asked_range(request)[0] > MIB)
    assert user.pull().read_bytes() == MODEL
    starts, ends = zip(*weights_asked(hub), strict=True)
    assert not together.broken and (*starts, len(MODEL)) == (0, *ends)
    assert [file.name for file in (user.repository / "blobs").iterdir()] == [sha256(MODEL)]


def test_a_file_over_50_gb_is_resumed_where_it_stopped(hub, user):
    """All but its end is a hole that the record calls held. The hash of so much is not waited for."""
    huge, held = Huge(GGUF, 60_000_000_000), 59_990_000_000
    hub.publish({"m-Q8_0.gguf": huge})
    part = user.repository / f"blobs/{sha256(huge)}.part"
    part.parent.mkdir(parents=True)
    part.touch()
    os.truncate(part, held)
    record = part.with_suffix(".part.ranges")
    with user.start("pull", "owner/tiny") as process:
        try:
            wait_for(lambda: record.exists() and json.loads(record.read_text()) == [{"start": 0, "end": huge.size}])
        finally:
            process.kill()
    assert weights_asked(hub) == [(held, huge.size)]
    with part.open("rb") as file:
        file.seek(held - 1)
        assert file.read() == b"\0" + b"\1" * (huge.size - held)
    assert user.json("rm", "owner/tiny:Q8_0")["freed_bytes"] == huge.size


def test_a_killed_download_is_listed_and_resumes_with_only_what_it_lacks(hub, user):
    hub.storage.fail(99, lambda reply: replace(reply, cut=MIB, stalls=True), is_weights)
    with user.start("pull", "owner/tiny") as process:
        try:
            wait_for(lambda: user.json("list")["bytes"] == 5 * MIB)
            assert "is being downloaded" in user.error("rm", "owner/tiny:Q8_0")
        finally:
            process.kill()
    assert user.listed() == {"owner/tiny:Q8_0": None} and list(user.temporary.iterdir()) == []
    assert "lacks all or part" in user.error("pull", "owner/tiny", HF_HUB_OFFLINE=1)
    hub.storage.fail(0, None)
    hub.storage.asked()
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == 13 * MIB
    assert sum(end - start for start, end in weights_asked(hub)) == 13 * MIB
    assert user.pull().read_bytes() == MODEL


def shorter(reply):
    first = int(reply.headers["Content-Range"].split()[1].split("-")[0])
    body = reply.body[:MIB]
    return Reply(206, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(MODEL)}"}, body)


@pytest.mark.parametrize(
    ("times", "fault"),
    [
        (40, half),
        (99, shorter),
        (2, lambda reply: None),
        (2, lambda reply: replace(reply, cut=0)),
        (2, lambda reply: Reply(502, {})),
        (2, lambda reply: replace(half(reply), stalls=True)),
    ],
    ids=["cut", "shorter ranges", "no answer", "no body", "502", "stalled"],
)
def test_a_download_goes_on_after_a_fault(hub, user, times, fault):
    hub.storage.fail(times, fault, is_weights)
    assert user.json("pull", "owner/tiny", HF_HUB_DOWNLOAD_TIMEOUT=0.5)["downloaded_bytes"] == len(MODEL)
    assert user.pull().read_bytes() == MODEL


@pytest.mark.parametrize("fault", [half, lambda reply: Reply(503, {"Retry-After": 0})], ids=["cut", "503"])
def test_every_kind_of_request_is_tried_again(hub, user, fault):
    hub.publish(folder(TINY / "qwen3"))
    seen = set()

    def is_first(request):
        key = request.method, request.path
        return key not in seen and not seen.add(key)

    hub.fail(99, fault, is_first)
    hub.storage.fail(99, fault, is_first)
    assert user.tokens("owner/tiny") == user.tokens(TINY / "qwen3")


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"api";r=0;t=1'}])
def test_the_wait_that_a_server_asks_for_is_kept(hub, user, headers):
    hub.fail(1, lambda reply: Reply(429, headers))
    user.pull()
    assert hub.requests[1].time - hub.requests[0].time >= 1
    assert "HTTP 429; trying again in 1 s" in user.notes


def test_a_fault_that_lasts_ends_the_download_and_loses_nothing(hub, user):
    hub.fail(1, lambda reply: Reply(429, {"Retry-After": 7200}))
    assert "a wait of 120 minutes" in user.error("pull", "owner/tiny")

    hub.storage.fail(999, lambda reply: Reply(500, {"Retry-After": 0}), lambda request: asked_range(request)[0] > MIB)
    assert "HTTP 500 (8 tries)" in user.error("pull", "owner/tiny")
    held = user.json("list")["bytes"]
    hub.storage.fail(0, None)
    assert user.json("pull", "owner/tiny")["downloaded_bytes"] == len(MODEL) - held


def test_one_refused_range_ends_those_that_have_stalled(hub, user):
    def fault(request, reply):
        if asked_range(request)[1] == len(MODEL):
            return Reply(403, {})
        return replace(half(reply), stalls=True) if is_weights(request) else reply

    hub.storage.fault = fault
    assert "HTTP 403" in user.error("pull", "owner/tiny", HF_HUB_DOWNLOAD_TIMEOUT=3600)


def test_a_server_that_ignores_ranges_sends_the_file_over_one_connection(hub, user):
    hub.storage.serves_ranges = False
    hub.storage.fail(1, half, is_weights)
    assert user.pull().read_bytes() == MODEL
    assert len(weights_asked(hub)) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda reply: replace(reply, body=reply.body[::-1]), "arrived damaged"),
        (lambda reply: Reply(200, {}, b"<html>Sign in</html>"), "not the file"),
        (lambda reply: Reply(206, {"Content-Range": "bytes 0-0/1"}, b"G"), "not the file"),
    ],
)
def test_wrong_bytes_never_become_the_model(hub, user, fault, cause):
    hub.storage.fail(1, fault, is_weights)
    assert cause in user.error("pull", "owner/tiny")
    assert "lacks all or part" in user.error("pull", "owner/tiny", HF_HUB_OFFLINE=1)
    assert user.pull().read_bytes() == MODEL


def test_two_commands_share_one_download(hub, user):
    go_on = threading.Event()
    hub.storage.fail(1, lambda reply: go_on.wait(60) and reply, is_weights)
    with user.start("pull", "owner/tiny") as first:
        wait_for(lambda: any(map(is_weights, hub.storage.requests)))
        with user.start("pull", "owner/tiny:Q8_0") as second:
            note = second.stderr.readline()
            go_on.set()
            assert "waiting for another program" in note
            assert first.communicate()[0] == second.communicate()[0] != ""
    assert sum(end - start for start, end in weights_asked(hub)) == len(MODEL)


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(user):
    user.pull("Q8_0")
    assert "of 18" in user.notes.splitlines()[0] and "m-Q8_0.gguf" in user.notes and "\x1b" not in user.notes
    user.run("rm", "owner/tiny")
    screen, terminal = pty.openpty()
    with user.start("pull", "owner/tiny:Q8_0", stderr=terminal, TERM="xterm") as process:
        os.close(terminal)
        shown = ""
        # Linux reports the end of a terminal's output as an error.
        with contextlib.suppress(OSError):
            while piece := os.read(screen, 4096):
                shown += piece.decode(errors="replace")
        assert process.wait() == 0
    os.close(screen)
    assert "m-Q8_0.gguf" in shown and "of 18.00 MiB" in shown and "left" in shown


def test_without_the_hub_a_cached_model_will_do(hub, user):
    path = user.pull()
    hub.close()
    assert user.pull() == path and "may be out of date" in user.notes
    assert "cannot be reached" in user.error("pull", "owner/tiny:Q4_0")
