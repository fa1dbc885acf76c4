"""Checks families at their real widths, cut to a few layers, against transformers and under a tight budget.

    real_widths.py OUTCORE [--device DEVICE] [--jobs N] [--timeout SECONDS] [NAME…]

outcore answers a random prompt twice: with everything in VRAM, and with little more than the least that it accepts.
transformers then reads the prompt and that answer in float32, on CUDA if there is one. The table has:

    worst, median  of the steps' largest differences among outcore's five best logprobs
    ties           the steps that match only with a near-tie of a router or an indexer reversed
    tokens         the steps at which the greedy tokens agree
    wrong          the worst difference from a reference with one wrong setting, which must exceed the tolerance
    digests        whether the two runs' logits have the same bits
    MiB            the two runs' peaks

The models are written to the temporary folder. A job takes up to 4 GiB there, and up to 25 GiB of VRAM.
"""

import argparse
import copy
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tiny import checkpoints, weights
from tiny.real_shapes import COMMON, RECIPES, SHAPES
from tiny.vocabularies import END
from torch.overrides import TorchFunctionMode

STEPS = 16
CONTEXT = 4096
AMPLE = 10 << 30
# As a share of the range of the chosen scores. It is a few times the step of 1/127 that int8 inputs have.
NEAR_TIE = 0.02
# Any other notice is a fault, such as a failed self-check.
HARMLESS_NOTICES = ["--numerics fast would", "are read from disk as needed"]
HEADING = f"{'':15}tolerance   worst  median  ties  tokens   wrong  digests          MiB  seconds"


class Choices(TorchFunctionMode):
    """Counts the `topk` calls that choose for each token, and gives their ties to the lower index, as outcore does.

    Rounding may settle a near-tie either way, and the other expert or keys then move the logits by far more than the
    rounding does. So in one of these calls, the compared steps can take the loser of a near-tie in place of the winner.
    """

    def __init__(self, tokens, reversed_call=None):
        super().__init__()
        self.tokens = tokens
        self.reversed_call = reversed_call
        self.calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk):
            scores, count = args[0], args[1] if len(args) > 1 else kwargs["k"]
            if scores.shape[-2] == self.tokens and count < scores.shape[-1]:
                return self.choose(scores, count)
        return function(*args, **kwargs)

    def choose(self, scores, count):
        values, indices = scores.sort(dim=-1, descending=True, stable=True)
        if self.calls == self.reversed_call:
            best, winner, loser = values[..., -STEPS:, [0, count - 1, count]].unbind(-1)
            is_near = winner - loser < NEAR_TIE * (best - loser)
            compared = indices[..., -STEPS:, :]
            compared[..., count - 1] = compared[..., count].where(is_near, compared[..., count - 1])
        self.calls += 1
        indices = indices[..., :count].contiguous()
        return torch.return_types.topk((scores.gather(-1, indices), indices))


class Comparison(NamedTuple):
    """Each has a value for each step."""

    differences: torch.Tensor
    before_ties: torch.Tensor  # the differences with no near-tie reversed
    agrees: torch.Tensor


def build(shape, vocabulary, changes):
    recipe = RECIPES[shape.recipe]
    config = transformers.AutoConfig.for_model(recipe.model_type, **copy.deepcopy(COMMON | shape.settings | changes))
    config.bos_token_id, config.eos_token_id = vocabulary.tokenizer.convert_tokens_to_ids([vocabulary.start, END])
    # The fused kernels are not all float32.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = recipe.from_config(config, dtype=torch.float32, **plain).eval()
    rules = shape.rules | checkpoints.without(recipe.rules, *shape.rules)
    weights.randomize_model(model, rules, recipe.stored_type, seed=1)
    return model


def save(shape, vocabulary, folder):
    recipe = RECIPES[shape.recipe]
    build(shape, vocabulary, {}).to(recipe.stored_type).save_pretrained(folder, **recipe.saving)
    vocabulary.save(folder)

    def publish(config, tensors):
        config, tensors = recipe.publish(config, tensors)
        if shape.amend:
            shape.amend(config)
        return config, tensors

    if recipe.publish:
        checkpoints.rewrite(folder, publish)


def compare(model, answer):
    tokens = torch.tensor([answer["prompt_tokens"] + answer["tokens"][:-1]])
    listed = torch.tensor(answer["top_logprobs"])
    ids, logprobs = listed[..., 0].long(), listed[..., 1]

    def reference(choices):
        with choices:
            return model(tokens).logits[0, -STEPS:].log_softmax(-1)

    plain = Choices(tokens.shape[1])
    references = [reference(plain)]
    references += [reference(Choices(plain.tokens, call)) for call in range(plain.calls)]
    expected = torch.stack(references)
    of_listed = (expected.gather(-1, ids.expand(len(expected), -1, -1)) - logprobs).abs().amax(-1)
    # The reference's best token may be none of those listed.
    differences = of_listed.maximum((expected.amax(-1) - logprobs[:, 0]).abs())
    return Comparison(differences.amin(0), differences[0], expected[0].argmax(-1) == ids[:, 0])


class Outcore:
    """Runs commands on one model within one time limit, and gathers their notices."""

    def __init__(self, args, folder):
        self.program = args.outcore
        self.folder = folder
        self.device = args.device
        self.tier = "ram" if args.device == "cpu" else "vram"
        self.deadline = time.monotonic() + args.timeout
        self.notices = []

    def call(self, command, budget, *flags):
        line = [self.program, command, self.folder / "model", "--json", "--device", self.device, "--draft", "off"]
        line += [f"--{self.tier}", budget, "--ctx-size", CONTEXT, "--disk", 0, "--cache-dir", self.folder, *flags]
        timeout = self.deadline - time.monotonic()
        line = [str(part) for part in line]
        done = subprocess.run(line, input="", capture_output=True, text=True, timeout=timeout, check=True)
        self.notices += [text for text in done.stderr.splitlines() if text.startswith("note:")]
        return json.loads(done.stdout)

    def answer(self, prompt, budget):
        path = self.folder / "prompt.json"
        path.write_text(json.dumps(prompt))
        return self.call("run", budget, "--tokens", path, "-n", STEPS, "--ignore-eos", "--temp", 0)


@dataclass
class Report:
    row: str
    faults: list = field(default_factory=list)

    def require(self, is_met, fault):
        if not is_met:
            self.faults.append(fault)


def check_logprobs(shape, vocabulary, answer, report):
    right = compare(build(shape, vocabulary, {}), answer)
    worst = right.differences.max()
    ties = (right.before_ties > shape.tolerance).sum()
    wrong = compare(build(shape, vocabulary, shape.wrong), answer).differences.max()
    torch.cuda.empty_cache()
    report.row += f"{shape.tolerance:9}{worst:8.4f}{right.differences.median():8.4f}"
    report.row += f"{ties:6}{right.agrees.sum():5}/{STEPS}{wrong:8.3f}"
    steps = " ".join(f"{difference:.3f}" for difference in right.differences)
    report.require(worst <= shape.tolerance, f"the steps differ by {steps}")
    report.require(wrong > shape.tolerance, f"a reference with {shape.wrong} matches too")


def check_budget(outcore, resident, report):
    prompt = resident["prompt_tokens"]
    least = outcore.call("plan", AMPLE, "--depth", len(prompt) + STEPS)["minimum_bytes"][outcore.tier]
    budget = least + (outcore.folder / "model/model.safetensors").stat().st_size // 4
    budgeted = outcore.answer(prompt, budget)
    full_peak, peak = (answer["peak_bytes"][outcore.tier] for answer in (resident, budgeted))
    is_same = resident["logits_digest"] == budgeted["logits_digest"]
    report.row += f"{'equal' if is_same else 'differ':>9}{full_peak >> 20:7}{peak >> 20:6}"
    report.require(is_same, "the digests differ")
    report.require(budgeted["cached_tokens"] == 0, "the second run took its prompt from the cache")
    report.require(peak <= budget < full_peak, f"the budget of {budget >> 20} MiB was exceeded, or was not tight")


@torch.no_grad()
def check(name, args):
    transformers.logging.disable_progress_bar()
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.allow_tf32 = False
    start = time.monotonic()
    shape = SHAPES[name]
    vocabulary = RECIPES[shape.recipe].vocabulary()
    prompt = random.Random(1).choices(range(COMMON["vocab_size"]), k=shape.prompt_tokens)
    report = Report(f"{name:15}")
    with tempfile.TemporaryDirectory() as folder:
        save(shape, vocabulary, Path(folder, "model"))
        torch.cuda.empty_cache()
        outcore = Outcore(args, Path(folder))
        try:
            resident = outcore.answer(prompt, AMPLE)
            check_logprobs(shape, vocabulary, resident, report)
            check_budget(outcore, resident, report)
            report.row += f"{time.monotonic() - start:9.0f}"
        except subprocess.SubprocessError as error:
            report.faults.append(f"{error}\n{error.stderr}")
    for notice in dict.fromkeys(outcore.notices):
        report.require(any(part in notice for part in HARMLESS_NOTICES), notice)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outcore", help="the program to check")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(SHAPES)}")
    parser.add_argument("--device", default="vulkan:0", help="with cpu, the budgets are of RAM")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to check at once")
    parser.add_argument("--timeout", type=float, default=120, help="the seconds for each model, once it is saved")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in SHAPES]:
        parser.error(f"there is no shape {unknown[0]}: choose from {', '.join(SHAPES)}")

    print(HEADING, flush=True)
    has_failed = False
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(check, name, args): name for name in args.names or SHAPES}
        for done in as_completed(names):
            error = done.exception()
            report = Report(names[done], ["".join(traceback.format_exception(error))]) if error else done.result()
            print(report.row, *(f"  FAULT: {fault}" for fault in report.faults), sep="\n", flush=True)
            has_failed |= bool(report.faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
