"""The chat in a console, which Wine draws on a pseudo-terminal."""

import json
import os
import pty
import select
import termios
import tty

from wine import PATIENCE, TINY


def test_a_paste_that_comes_as_keys_is_one_message_and_is_recalled_after_a_restart(user):
    def chat(keys):
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 80))
        # Wine does this only at its first read, which may come after the keys.
        tty.setraw(terminal)

        def read_to(mark):
            shown = b""
            while mark not in shown:
                assert select.select([screen], [], [], PATIENCE)[0], shown
                shown += os.read(screen, 4096)

        args = ["run", TINY / "qwen3", "--device", "cpu", "-n", 2, "--ignore-eos"]
        with user.start(*args, terminal=terminal) as process:
            os.close(terminal)
            try:
                read_to(b">")
                os.write(screen, keys.encode())
                read_to(b"wrote")
                os.write(screen, b"/exit\r")
                assert process.wait(PATIENCE) == 0
            finally:
                process.kill()
                os.close(screen)

    chat("one\r\n\ttwo Прилив\r")
    chat("\x1b[A!\r")
    lines = (user.home / "outcore/chat/history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == ["one\n\n\ttwo Прилив", "one\n\n\ttwo Прилив!"]
