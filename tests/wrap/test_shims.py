"""What is particular to CUDA and HIP. The drivers are mocks, built from the makers' headers."""

import re
import sys
import time

import pytest
from rig import MIB, OUTCORE, TOOLS

each_api = pytest.mark.parametrize("api", ["cuda", "cuda:lookup", "hip"])


@each_api
@pytest.mark.parametrize("kind", ["async", "mapped", "exportable"])
def test_pools_and_the_programs_own_mappings_pass_the_cap_and_sleep(rig, api, kind):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(80, kind), guest.allocate(52, kind), guest.holds()] == [0, -1, [32, 48, 0]]
    guest.order("sleep")
    assert [rig.card.used, guest.ask("check")] == [0, 0]
    guest.order("cap", "8m")
    assert [guest.ask("check"), guest.ask("free 0"), guest.allocate(100, kind), guest.ask("check")] == [0, 0, 1, 0]
    assert [guest.ask("free 1"), guest.ask("check"), guest.ask("left"), rig.card.peak] == [0, 0, 104 * MIB, 32 * MIB]


@each_api
def test_an_allocation_across_both_tiers_looks_like_one_of_the_cards(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(41), guest.allocate(0.125), guest.ask("whole 0"), guest.ask("whole 1")] == [0, 1, 1, 1]


@each_api
def test_small_allocations_share_their_memory(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 0")
    assert [guest.allocate(3 / 1024, ["plain", "async"][index % 2]) for index in range(600)] == list(range(600))
    assert [guest.ask("check"), guest.holds()] == [0, [4, 0, 0]]
    assert [guest.ask(f"free {index}") for index in range(600)] == [0] * 600
    assert [guest.ask("check"), guest.ask("left"), rig.card.used] == [0, 32 * MIB, 0]


@each_api
def test_an_exported_segment_stays_in_vram(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(40, "exportable"), guest.ask("export 0")] == [0, 0]
    guest.order("sleep")
    assert [rig.card.used, guest.ask("check")] == [4 * MIB, 0]
    assert "cannot move" in guest.order("cap", "2m", status=1)


@each_api
def test_a_sleep_waits_out_a_capture(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(8), guest.allocate(8), guest.ask("capture")] == [0, 1, 0]
    order = rig.start(OUTCORE, "sleep", guest.process.pid)
    time.sleep(0.3)
    assert [guest.ask("free 1"), guest.allocate(4), order.process.poll(), guest.ask("end")] == [0, 2, None, 0]
    assert [order.process.wait(), rig.card.used, guest.ask("check"), guest.ask("left")] == [0, 0, 0, 116 * MIB]


@each_api
def test_a_reset_frees_the_contexts_memory(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(40), guest.ask("reset 0"), guest.holds(), rig.card.used] == [0, 0, [0, 0, 0], 0]


@each_api
def test_what_a_stream_freed_serves_the_programs_own_mappings(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 96m")
    assert [guest.allocate(80, "async"), guest.ask("free 0"), guest.ask("check"), guest.allocate(80, "mapped")] == [
        0,
        0,
        0,
        1,
    ]


def test_a_forked_child_does_not_touch_its_parents_memory(rig):
    script = """import ctypes, os
hip, address = ctypes.CDLL("libamdhip64.so.6"), ctypes.c_void_p()
hip.hipMalloc(ctypes.byref(address), 8 << 20)
if not os.fork():
    hip.hipFree(address)
    os._exit(0)
print(os.wait()[1], hip.hipFree(address))"""
    assert rig.outcore("wrap", "--vram", "32m", sys.executable, "-c", script).stdout == "0 0\n"


def test_a_child_that_is_forked_too_late_says_that_it_has_no_budgets(rig):
    script = """import ctypes, os
hip, address = ctypes.CDLL("libamdhip64.so.6"), ctypes.c_void_p()
hip.hipMalloc(ctypes.byref(address), 8 << 20)
if not os.fork():
    os._exit(hip.hipMalloc(ctypes.byref(address), 8 << 20))
os.wait()"""
    assert "runs without budgets" in rig.outcore("wrap", "--vram", "32m", sys.executable, "-c", script).stderr


def test_a_program_without_a_driver_finds_none(rig):
    script = "import ctypes; own = ctypes.CDLL(None); print([hasattr(own, it) for it in ['cuMemAlloc_v2', 'hipMalloc', 'puts']])"
    assert rig.outcore("wrap", sys.executable, "-c", script).stdout == "[False, False, True]\n"


@pytest.mark.parametrize("library", ["targets/x86_64-linux/lib/stubs/libcuda.so", "lib/libamdhip64.so"])
def test_every_launch_and_copy_of_the_real_library_has_a_hook(rig, library):
    def exports(path):
        return {
            line.split()[-1].partition("@")[0]
            for line in rig.run("nm", "-D", "--defined-only", path).stdout.splitlines()
        }

    ours = exports(rig.outcore("wrap", "printenv", "LD_PRELOAD").stdout.strip())
    work = {name for name in exports(TOOLS / "drivers" / library) if re.search("Launch(?!Host)|Memcpy|Memset", name)}
    assert len(work) > 100
    assert {name for name in work - ours if "GetParams" not in name} == set()
