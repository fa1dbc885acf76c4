"""Prints the drafts that llama.cpp makes with a model's multi-token block, as a JSON list with a list for each pass.

    multi_token_drafts.py LLAMA_SERVER MODEL.gguf IDS

The block takes hidden states after the last norm. The pinned llama.cpp takes them before it, which later versions
have corrected. So this gives MODEL last norms of 1 and -1, in place, and llama.cpp a copy in which the block's own
norm has those signs: the two then compute the same.
"""

import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

DRAFTS, TOKENS = 3, 24


def give_signs(path, endings, combine):
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.endswith(endings):
            signs = np.random.default_rng(1).choice([-1, 1], tensor.data.shape)
            tensor.data[:] = combine(tensor.data, signs)
            tensor.data.flush()


def completed(address, ids):
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        if connection.sock.connect_ex(address):
            return False
        request = {"prompt": ids, "n_predict": TOKENS, "temperature": 0, "ignore_eos": True}
        connection.request("POST", "/completion", json.dumps(request))
        return connection.getresponse().status != http.HTTPStatus.SERVICE_UNAVAILABLE


def main():
    server, model, ids = sys.argv[1:]
    give_signs(model, ("output_norm.weight", "shared_head_norm.weight"), lambda _, signs: signs)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        copy, address = shutil.copy(model, folder), str(Path(folder) / "server.sock")
        give_signs(copy, ("hnorm.weight",), np.multiply)
        flags = f"--device none -t 1 -c 512 -np 1 -v --spec-type draft-mtp --spec-draft-n-max {DRAFTS}".split()
        with subprocess.Popen([server, "-m", copy, "--host", address, *flags], stdout=log, stderr=log) as process:
            try:
                while process.poll() is None and not completed(address, json.loads(ids)):
                    time.sleep(0.05)
            finally:
                process.terminate()
        log.seek(0)
        drafts = [int(id) for id in re.findall(rb"draft candidate +0, pos +\d+: +(\d+)", log.read())]
    print(json.dumps([drafts[first : first + DRAFTS] for first in range(0, len(drafts), DRAFTS)]))


if __name__ == "__main__":
    main()
