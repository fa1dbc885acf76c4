"""Records the guesses that llama.cpp 1.0 makes with each tiny drafter, in `reference/guesses/NAME.json`.

    drafter_guesses.py LLAMA_SERVER TINY_MODELS [NAME…]

Run it after a change to a drafter's recipe or to its model's. The engine's test `guesses` reads every record:

    forms   pairs of a model and a drafter, or null for the model's own block, that must all guess alike
    depth   the guesses of a pass
    prompt  ids
    tokens  the model's greedy answer
    passes  for each count of that answer's tokens at which a pass began, its first guesses

A pass's guesses end before the first that is not well ahead of the second best, or that a slight change of all
weights in either direction changes, as it does where two experts nearly tie. So no rounding can change one. Of several
seeded prompts, the one with the longest runs of such guesses is kept.
"""

import http.client
import json
import math
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

RECORDS = Path(__file__).parent / "reference" / "guesses"
# Of tokens that are plain in every tiny model.
PROMPTS = [random.Random(seed).choices(range(10, 250), k=90) for seed in range(24)]
PASSES = 10
JITTER = 0.003  # of each weight: more than rounding does
MARGIN = 0.15  # between the best two logits
# Takes the worst of the tokens that are close to the best.
CONTRARY = {"samplers": ["min_p", "xtc"], "min_p": math.exp(-MARGIN / 2), "xtc_probability": 1, "xtc_threshold": 0.01}
CANDIDATE = re.compile(r"draft candidate +(\d+), pos +(\d+): +(\d+) \( *([\d.]+)\)")
BATCH_TOKEN = re.compile(r"\d+: id = +(\d+) \(")


class Case(NamedTuple):
    forms: list  # llama.cpp runs the first
    spec_type: str = "draft-mtp"
    depth: int = 3


def own_block(model, *files):
    """In the model's GGUF file, in its folder, and in these files of its own."""
    apart = [(f"{model}.gguf", f"drafters/{file}.gguf") for file in files]
    return Case([(f"{model}.gguf", None), (model, None), *apart])


def apart(model, drafter, *settings):
    """Both as GGUF files, and both as folders."""
    return Case([(f"{model}.gguf", f"drafters/{drafter}.gguf"), (model, f"drafters/{drafter}")], *settings)


CASES = {
    "qwen35": own_block("qwen35"),
    "qwen35moe": own_block("qwen35moe", "mtp-qwen35moe", "mtp-qwen35moe-shared"),
    "qwen4exp": own_block("qwen4exp", "mtp-qwen4exp"),
    "nemotron-h-moe": own_block("nemotron-h-moe"),
    "glm4moe": own_block("glm4moe"),
    "glm5-next": own_block("glm5-next"),
    "glm47-flash": own_block("glm47-flash"),
    "deepseek4": Case([("deepseek4.gguf", "drafters/mtp-deepseek4.gguf"), ("deepseek4", None)]),
    "gemma4-assistant": apart("gemma4", "gemma4-assistant"),
    "gemma4moe-assistant": apart("gemma4moe", "gemma4moe-assistant"),
    "eagle3-deep": apart("deep", "eagle3-deep", "draft-eagle3"),
    "eagle3-gpt-oss": apart("gpt-oss-truncated", "eagle3-gpt-oss", "draft-eagle3"),
    "dflash-qwen35": apart("qwen35", "dflash-qwen35", "draft-dflash", 7),
    "dflash-gemma4": apart("gemma4", "dflash-gemma4", "draft-dflash", 4),
    "dflash-muse-glimmer": apart("muse-glimmer", "dflash-muse-glimmer", "draft-dflash", 7),
    "dflash2-qwen35": apart("qwen35", "dflash2-qwen35", "draft-dflash2", 7),
}


def widened(path, folder, jitter):
    """A copy in F32. For other types of weights, llama.cpp would round the inputs too."""
    reader, copy = gguf.GGUFReader(path), folder / path.name
    writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    noise = np.random.default_rng(1)
    for tensor in reader.tensors:
        values = tensor.data
        if not tensor.tensor_type.name.startswith(("I32", "I64")):
            values = gguf.dequantize(values, tensor.tensor_type)
            values = values * (1 + jitter * noise.standard_normal(values.shape, np.float32))
        writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def complete(address, request):
    """Returns None while the server is starting."""
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        if connection.sock.connect_ex(address):
            return None
        connection.request("POST", "/completion", json.dumps(request))
        response = connection.getresponse()
        return None if response.status == http.HTTPStatus.SERVICE_UNAVAILABLE else json.load(response)


def serve(command, requests):
    """Returns the answers, and the server's log."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        address, answers = str(Path(folder) / "server.sock"), []
        flags = f"--host {address} --device none -t 1 -c 512 -np 1 -v --no-jinja --chat-template chatml".split()
        variables = {"LLAMA_BATCH_DEBUG": "1"} if "draft-dflash2" in command else {}
        with subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=os.environ | variables) as process:
            try:
                while len(answers) < len(requests) and process.poll() is None:
                    answer = complete(address, requests[len(answers)])
                    answers.append(answer) if answer else time.sleep(0.05)
            finally:
                process.terminate()
        log.seek(0)
        text = log.read()
    if len(answers) < len(requests):
        sys.exit(f"{text[-3000:]}\nThe server ended with {process.returncode}")
    return answers, text


def shared_start(*lists):
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))]


def logged_passes(log, ends):
    """Each pass's guesses, with whether each is well ahead. A drafter here stops at one of the `ends`."""
    passes = []
    for rank, depth, id, probability in CANDIDATE.findall(log):
        if rank == "0":
            passes += [[]] if depth == "0" else []
            best = int(id), float(probability)
        elif rank == "1":
            passes[-1].append((best[0], best[0] not in ends and best[1] > float(probability) * math.exp(MARGIN)))
    return passes


def checked_passes(log, ends):
    """As `logged_passes`, for DFlash2, which logs no candidates. The model's batch after each block has its guesses."""
    batches = [BATCH_TOKEN.findall(part.split("added ubatch")[0]) for part in log.split("input batch info")[1:]]
    batches = [[int(id) for id in batch] for batch in batches if batch]
    is_block = [len(batch) > 2 and len(set(batch[1:])) == 1 for batch in batches]
    checked = [batch for batch, follows_block in zip(batches[1:], is_block, strict=False) if follows_block]
    return [[(id, id not in ends) for id in batch[1:]] for batch in checked]


def clear_passes(passes, tokens):
    found, known = {}, 1
    for guesses in passes:
        if known >= min(len(tokens), PASSES + 1):
            break
        clear = next((at for at, (_, is_clear) in enumerate(guesses) if not is_clear), len(guesses))
        ids = [id for id, _ in guesses]
        found[known] = ids[:clear]
        right = next((at for at, id in enumerate(ids) if tokens[known + at : known + at + 1] != [id]), len(ids))
        if right > clear:
            break
        known += 1 + right
    return found


def run(server, case, tiny, jitter):
    """For each prompt, the first tokens that are well ahead, and the passes that begin within them."""
    settings = {"n_predict": PASSES + 2 + case.depth, "return_tokens": True, "cache_prompt": False}
    requests = [{"prompt": prompt, **settings} for prompt in PROMPTS]
    has_selector = case.spec_type == "draft-dflash2"
    passes_in = checked_passes if has_selector else logged_passes
    with tempfile.TemporaryDirectory() as folder:
        model, drafter = [file and widened(tiny / file, Path(folder), jitter) for file in case.forms[0]]
        command = [server, "-m", model]
        contrary = None if jitter else serve(command, [request | CONTRARY for request in requests])[0]
        command += ["--spec-type", case.spec_type, "--spec-draft-n-max", str(case.depth)]
        # DFlash2 then stops before a guess that is not well ahead of all others together.
        command += ["--spec-draft-p-min", str(1 / (1 + math.exp(-MARGIN)) if has_selector else 0)]
        command += ["--model-draft", drafter] if drafter else []
        greedy, log = serve(command, [request | {"temperature": 0} for request in requests])
    ends = {int(id) for id in re.findall(r"EOG token += (\d+)", log)}
    for *answers, part in zip(greedy, contrary or greedy, log.split("new prompt, n_ctx_slot")[1:], strict=True):
        # The server refuses some answers that are not UTF-8.
        tokens = shared_start(*[answer.get("tokens", []) for answer in answers])[: PASSES + 1]
        yield tokens, clear_passes(passes_in(part, ends), tokens)


def record(server, case, tiny):
    records = []
    for prompt, *runs in zip(PROMPTS, *[run(server, case, tiny, it) for it in (0, JITTER, -JITTER)], strict=True):
        tokens, all_passes = shared_start(*[tokens for tokens, _ in runs]), [passes for _, passes in runs]
        starts = [known for known in shared_start(*all_passes) if known < len(tokens)]
        passes = {known: shared_start(*[passes[known] for passes in all_passes]) for known in starts}
        records.append({"prompt": prompt, "tokens": tokens, "passes": passes})
    best = max(records, key=lambda record: sum(len(guesses) ** 2 for guesses in record["passes"].values()))
    return {"forms": case.forms, "depth": case.depth} | best


def main():
    server, tiny, *names = sys.argv[1:]
    RECORDS.mkdir(exist_ok=True)
    for name in names or CASES:
        fields = record(server, CASES[name], Path(tiny))
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fields.items())
        (RECORDS / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
        print(f"{name}: {sum(map(len, fields['passes'].values()))} guesses in {len(fields['passes'])} passes")


if __name__ == "__main__":
    main()
