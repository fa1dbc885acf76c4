"""Plans keep to the memory that a card really has, and use it."""

from dataclasses import replace

import pytest
from machines import CARDS, GIB, Machine


def plan(machine, model):
    return machine.json("plan", model, "--ctx-size", "8192")


def pinned(found):
    """All RAM that the GPU addresses, and a little more."""
    return found["bytes"]["ram"] - found["pageable_bytes"]


@pytest.mark.parametrize("card", CARDS)
def test_a_model_that_fits_is_all_in_vram(card, models):
    found = plan(CARDS[card], models["long-8b"])
    assert found["device"].startswith("vulkan:0")
    assert found["bytes_per_token"]["vram"] > 4 * GIB and found["bytes"]["ram"] < GIB


@pytest.mark.parametrize("card", [card for card in CARDS if card != "strix-halo"])
def test_a_larger_model_fills_the_card_and_pins_within_the_drivers_heap(card, models):
    machine = CARDS[card]
    found = plan(machine, models["dense-36g"])
    # The desktop's headroom stays free, and Intel's driver offers nine tenths.
    assert 0.9 * machine.vram - 1 < found["bytes"]["vram"] / GIB < machine.vram - 0.5
    assert found["weights_on_disk_bytes"] == 0 and pinned(found) < machine.ram / 2 * GIB


def test_strix_halo_puts_a_large_model_in_its_carve_out(models):
    found = plan(CARDS["strix-halo"], models["dense-36g"])
    assert 95 * GIB < found["budget_bytes"]["vram"] < 96 * GIB
    assert found["bytes"]["vram"] > 32 * GIB and found["weights_on_disk_bytes"] == 0 and found["bytes"]["ram"] < GIB


def test_strix_halo_with_no_carve_out_uses_all_of_a_large_gtt(models):
    """The driver's made-up host heap is a third of the GTT."""
    found = plan(replace(CARDS["strix-halo"], vram=0.5, ram=64, gtt=56), models["dense-36g"])
    assert found["bytes"]["vram"] == 0 and found["weights_on_disk_bytes"] == 0 and 32 * GIB < pinned(found) < 56 * GIB


@pytest.mark.parametrize(
    "machine",
    [replace(CARDS["rdna2"], gtt=32, gtt_used=24), replace(CARDS["strix-halo"], vram=16, ram=48, gtt=24, gtt_used=16)],
    ids=["rdna2", "strix-halo"],
)
def test_what_other_programs_have_pinned_is_not_pinned_again(machine, models):
    assert 4 * GIB < pinned(plan(machine, models["dense-36g"])) <= 8 * GIB


@pytest.mark.parametrize(
    ("chip", "device"),
    [("raphael_mendocino", "cpu"), ("0x4680", "cpu"), ("phoenix", "vulkan:0"), ("0x64a0", "vulkan:0")],
    ids=["Ryzen 7000", "UHD 770", "780M", "Lunar Lake"],
)
def test_auto_takes_an_integrated_gpu_only_if_it_is_large(chip, device, models):
    assert plan(Machine(chip, vram=0.5), models["long-8b"])["device"].startswith(device)
