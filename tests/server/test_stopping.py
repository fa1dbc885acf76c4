"""Signals, and `outcore stop`."""

import signal
import subprocess

import pytest
from harness import BINARY, TINY, Endpoint, environment, outcore, wait_for


@pytest.mark.parametrize("ignored", ["HUP", "INT"])
def test_an_ignored_signal_stays_ignored(tmp_path, ignored):
    command = ["env", f"--ignore-signal={ignored}", BINARY, "serve", TINY / "qwen3", "--port", "0", "--device", "cpu"]
    process = subprocess.Popen(command, env=environment(tmp_path), stdout=subprocess.PIPE, text=True)
    try:
        server = Endpoint(process.stdout.readline().strip())
        for _ in range(3):
            process.send_signal(signal.Signals[f"SIG{ignored}"])
            assert server.ok("/v1/completions", {"prompt": "tide"})["choices"]
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()


def test_stop_ends_a_suspended_server(serve, tmp_path):
    server = serve()
    server.process.send_signal(signal.SIGSTOP)
    assert outcore(tmp_path, "stop").returncode == 0 and server.process.wait(30) == 0


def test_stop_finds_a_server_that_started_while_the_last_was_ending(serve, tmp_path):
    old = serve("--drain-timeout", 0.01)
    # The old server waits for this unfinished request after it has given up its port.
    client = old.send("/health")
    client.getresponse().read()
    client.sock.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
    wait_for(lambda: old.ok("/stats")["request_bytes"])
    old.process.terminate()

    def has_left_its_port():
        try:
            old.ask("/health")
        except ConnectionError:
            return True

    wait_for(has_left_its_port)
    old.process.send_signal(signal.SIGSTOP)
    assert old.process.poll() is None
    new = serve("--port", old.port)
    old.process.send_signal(signal.SIGCONT)
    assert old.process.wait(30) == 0
    assert outcore(tmp_path, "stop").returncode == 0 and new.process.wait(30) == 0
    assert not list((tmp_path / "outcore").glob("*.pid"))
