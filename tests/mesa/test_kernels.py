"""Every kernel that would be chosen compiles, and none spills registers to memory."""

import json

import pytest
from machines import CARDS

SHAPES = ["moe-30b", "dense-32b", "f16-20b", "long-8b", "hybrid-35b-mixed", "hybrid-27b"]
# The names that RADV's compiler and ANV's give their counts.
AMD_SPILLS = ["Spilled VGPRs", "Spilled SGPRs", "Scratch size"]
INTEL_SPILLS = ["Spills", "Fills", "Scratch Memory Size"]
EVERYWHERE = {"Matvec", "MatvecFloats", "MatmulFloats", "Attention", "Recur", "Route", "Rows", "Heads", "Fold"}
ON_THREADS = {"Matmul"}
MATMUL_ON_UNITS = {"MatmulUnits", "MatmulHalves", "MatvecHalves"}
SHADERS = {
    "rdna2": ON_THREADS,
    "rdna3": MATMUL_ON_UNITS,
    "rdna4": MATMUL_ON_UNITS | {"AttentionUnits", "AttentionTiles", "AttentionLatent"},
    "strix-halo": MATMUL_ON_UNITS,
    "arc-a": ON_THREADS,
    "arc-b": ON_THREADS,
}


def spills(kernel, names):
    # One workgroup sorts a step's slots by expert. Its scalar registers spill into vector ones, not into memory.
    counted = [name for name in names if (kernel["shader"], name) != ("Group", "Spilled SGPRs")]
    return {name: kernel["counts"][name] for name in counted if kernel["counts"][name] > 0}


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_none_spills(card, models):
    machine = CARDS[card]
    done = machine.run("examples/kernel_statistics", "types", "heads", *(models[name] for name in SHAPES))
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    shaders = {kernel["shader"] for kernel in kernels}
    assert EVERYWHERE <= shaders and shaders & set().union(*SHADERS.values()) == SHADERS[card]
    names = INTEL_SPILLS if machine.is_intel else AMD_SPILLS
    spilling = [(kernel["shader"], kernel["settings"], found) for kernel in kernels if (found := spills(kernel, names))]
    assert not spilling, f"of {len(kernels)} kernels, these spill:\n" + "\n".join(map(str, spilling))
