"""What outcore says of each card, and of one that fails. A driver on a shim computes nothing, so it does fail."""

from dataclasses import replace

import pytest
from machines import CARDS, GIB

RDNA3 = ["no-masking-on-units", "fewer-fragments"]
ARC = ["no-spilling-units", "few-registers"]
EXPECTED = {
    "rdna2": ("Rdna2", ["no-emulated-units"]),
    "rdna3": ("Rdna3", RDNA3),
    "rdna4": ("Rdna4", ["fewer-fragments"]),
    "strix-halo": ("Rdna3", ["heaps-from-kernel", *RDNA3]),
    "arc-a": ("Xe", ARC),
    "arc-b": ("Xe2", ARC),
}


@pytest.mark.parametrize("card", CARDS)
def test_doctor_knows_the_card_and_finds_that_it_computes_nothing(card):
    machine = CARDS[card]
    found = machine.json("doctor", "--gpu-features", "none")
    (gpu,) = found["gpus"]
    design, workarounds = EXPECTED[card]
    assert gpu["details"]["design"] == design
    assert {it["name"] for it in gpu["workarounds"]} == {"no-host-import", *workarounds}
    assert gpu["vram_bytes"] == machine.vram * GIB and not gpu["shares_ram"]
    assert gpu["details"]["copies"] == ("on the kernels' queue" if machine.is_intel else "on a second compute queue")
    assert "fail the self-check" in gpu["health"]["cause"]
    assert "MESA_SHADER_CACHE_DIR" in found["driver_variables"] and "/tmp" not in str(found)


def answer(machine, model):
    done = machine.run(
        "outcore", "run", model, "--raw", "--prompt", "Hello", "--device", "vulkan:0", "--gpu-features", "none"
    )
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_a_driver_that_computes_wrongly_is_named(models):
    said = answer(CARDS["rdna2"], models["long-8b"])
    assert "self-check: on vulkan:0 (AMD Radeon RX 6800" in said and "update its driver, or use --device cpu" in said


@pytest.mark.parametrize("submissions", [0, 1])
def test_a_card_that_is_reset_is_named(submissions, models):
    said = answer(replace(CARDS["rdna2"], variables={"POSE_LOSE_AFTER": str(submissions)}), models["long-8b"])
    assert "error: the GPU stopped answering: vulkan:0 (AMD Radeon RX 6800" in said and "another --device" in said
