"""The PyTorch program that wrap.py measures. It knows nothing of outcore.

default, expandable, graphs, async   for each line of input, runs a stack of layers, and prints a digest of all its results
weights FILE                         holds 4 GiB of that file's numbers, and prints their digest for each line of input
speed                                prints its passes a second: of large layers, and of small ones
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable

MODE = sys.argv[1]
ALLOCATORS = {"expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS.get(MODE, "")

import torch

torch.manual_seed(1)
torch.set_grad_enabled(False)


def stack(width: int, depth: int, tokens: int) -> Callable[[], torch.Tensor]:
    """Each call goes on from the last one's result."""
    make = torch.nn.TransformerEncoderLayer
    layers = [
        make(width, 16, 4 * width, batch_first=True, device="cuda", dtype=torch.half).eval() for _ in range(depth)
    ]
    model, state = torch.nn.Sequential(*layers), torch.randn(1, tokens, width, device="cuda", dtype=torch.half)
    return lambda: state.copy_(model(state) + state.roll(1, 2))


def rate(work: Callable[[], object], count: int) -> float:
    for timed in [False, True]:
        started = time.monotonic()
        for _ in range(count if timed else count // 4):
            work()
        torch.cuda.synchronize()
    return count / (time.monotonic() - started)


def digest(tensor: torch.Tensor) -> str:
    assert tensor.isfinite().all()
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()[:12]


def recorded(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        result = step()

    # A graph does not keep the weights alive.
    def replay(kept: object = step) -> torch.Tensor:
        graph.replay()
        return result

    return replay


if MODE == "speed":
    print([rate(stack(4096, 8, 2048), 40), rate(stack(256, 8, 16), 400)])
elif MODE == "weights":
    real = torch.from_file(sys.argv[2], size=os.path.getsize(sys.argv[2]) // 2, dtype=torch.half).cuda()
    # Each copy is turned, so that no two pieces of the snapshot are equal.
    copies = torch.empty((2 << 30) // len(real), len(real), device="cuda", dtype=torch.half)
    for turn, copy in enumerate(copies):
        copy.copy_(real.roll(turn))
    for _ in sys.stdin:
        print(digest(torch.stack([copy.view(torch.int16).sum() for copy in copies])), flush=True)
else:
    step = stack(4096, 12, 256)
    step = recorded(step) if MODE == "graphs" else step
    for _ in sys.stdin:
        print(digest(torch.stack([step().clone() for _ in range(4)])), flush=True)
