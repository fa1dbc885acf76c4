"""CUDA's and HIP's memory that something other than the program's own calls can reach. The drivers are mocks."""

import shutil

import pytest
from rig import MIB

FLAGS = "--vram 32m --ram 96m"
NOT_SUPPORTED = 801
STAYS = "neither moves nor sleeps"
each_api = pytest.mark.parametrize("api", ["cuda", "cuda:lookup", "hip"])


def stays(guest):
    """For two buffers, whether each has the same physical memory after a sleep and a lower cap."""
    before = [guest.ask("blocks 0"), guest.ask("blocks 1")]
    guest.order("cap", "16m")
    guest.order("sleep")
    assert guest.ask("check") == 0
    return [guest.ask(f"blocks {index}") == blocks for index, blocks in enumerate(before)]


@each_api
def test_memory_made_for_rdma_stays_and_never_lands_in_ram(rig, api):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(40), guest.allocate(12, "rdma")] == [0, 1]
    assert stays(guest) == [False, True] and STAYS in guest.notes()
    assert "cannot move" in guest.order("cap", "8m", status=1)
    assert [guest.allocate(8, "rdma"), guest.allocate(8, "mapped")] == [-1, 2]
    assert [guest.ask("free 1"), guest.order("sleep"), rig.card.used] == [0, "", 0]


@pytest.mark.parametrize(
    "api, kind, mib, step",
    [
        (api, kind, mib, step)
        for api in ["cuda", "cuda:lookup", "hip"]
        for kind, mib in [("plain", 12), ("async", 12), ("plain", 0.25), ("mapped", 4)]
        for step in ["sync", "tokens"]
        # CUDA refuses SYNC_MEMOPS for a program's own mappings.
        if api == "hip" or (kind, step) != ("mapped", "sync")
    ],
)
def test_memory_that_is_prepared_for_rdma_stays_until_it_is_freed(rig, api, kind, mib, step):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(8), guest.allocate(mib, kind), guest.ask(f"{step} 1")] == [0, 1, 0]
    assert stays(guest) == [False, True] and STAYS in guest.notes()
    assert [guest.ask("free 1"), guest.ask("check"), guest.ask("left")] == [0, 0, 104 * MIB]


@each_api
def test_a_mapping_that_the_cpu_may_reach_stays(rig, api):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(8), guest.allocate(8, "mapped"), guest.ask("host 1")] == [0, 1, 0]
    assert stays(guest) == [False, True] and STAYS in guest.notes()


@each_api
def test_an_export_does_not_move_memory_that_stays_in_ram(rig, api):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(32, "mapped"), guest.allocate(4, "exportable"), guest.ask("tokens 1")] == [0, 1, 0]
    blocks = guest.ask("blocks 1")
    assert [guest.ask("export 1") != 0, guest.ask("blocks 1"), guest.ask("check")] == [True, blocks, 0]
    assert "cannot be exported" in guest.notes()


@pytest.mark.parametrize("api", ["cuda", "cuda:lookup"])
def test_the_card_does_not_offer_rdma(rig, api):
    assert [rig.guest(api, None).ask("offers"), rig.guest(api, FLAGS).ask("offers")] == [3, 0]


@each_api
def test_only_memory_that_stays_is_shared_by_its_address(rig, api):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(8, kind) for kind in ["plain", "mapped", "rdma", "mixed"]] == [0, 1, 2, 3]
    assert [guest.ask(f"dmabuf {index}") for index in range(4)] == [NOT_SUPPORTED, NOT_SUPPORTED, 0, NOT_SUPPORTED]
    assert guest.ask("ipc 0") == NOT_SUPPORTED
    assert "GetHandleForAddressRange cannot share" in guest.notes() and "IpcGetMemHandle cannot share" in guest.notes()


@pytest.mark.parametrize("api", ["cuda", "hip"])
@pytest.mark.parametrize("name", ["uverbs0", "gdrdrv", "nvidia-fs3", "libnvoptix.so.1", "libnvidia-encode.so.1"])
def test_nothing_moves_while_a_device_or_a_library_that_wrap_cannot_follow_is_open(rig, api, name):
    rig.environment["GUEST_OPENS"] = str(shutil.copy(rig.built / "libcard.so", rig.folder / name))
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(24), guest.ask("open"), guest.allocate(24)] == [0, 0, 1]
    blocks = guest.ask("blocks 0")
    assert name in guest.order("sleep", status=1) and name in guest.order("cap", "8m", status=1)
    assert [guest.ask("blocks 0"), guest.ask("check"), guest.ask("close")] == [blocks, 0, 0]
    assert [guest.order("sleep"), rig.card.used, guest.ask("check")] == ["", 0, 0]


@each_api
def test_a_move_waits_for_a_stream_of_a_context_that_is_not_current(rig, api):
    guest = rig.guest(api, FLAGS)
    assert [guest.allocate(24), guest.ask("elsewhere")] == [0, 0]
    guest.send("churn")
    for cap in [8, 32, 0]:
        guest.order("cap", f"{cap}m")
        guest.order("sleep")
    guest.send("check")
    assert [guest.receive(), guest.receive()] == [0, 0]
